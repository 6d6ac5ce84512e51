//! What rounding a layer's weights costs once they have absorbed some factors, from a sample of its rows.

use itertools::{Itertools, izip};

use crate::plan::ranges;
use crate::plan::weights::Matrix;
use crate::sensitivity::LayerModel;
use crate::settings::Granularity;

/// The costliest rows all count, and a few others stand for the rest.
const COSTLIEST_ROWS: usize = 8;
const OTHER_ROWS: usize = 24;

pub struct WeightNoise<'a> {
    model: LayerModel<'a>,
    /// Each with its number, and the number of rows that it stands for.
    rows: Vec<(Vec<f32>, usize, f32)>,
    /// The largest weight of every row.
    magnitudes: Vec<f32>,
    /// For each input channel, the sum of the squares of its weights.
    gains: Vec<f32>,
}

impl<'a> WeightNoise<'a> {
    pub fn new(model: LayerModel<'a>, matrix: &Matrix<'_>) -> Self {
        let (count, columns) = (model.outputs.len(), model.grid.columns);
        let run = model.inputs.len() / (model.group_of(count - 1) + 1);
        let all = matrix.strip(0..count);
        let magnitudes = all.chunks_exact(columns).map(|row| ranges::of_values(row).magnitude()).collect_vec();
        let mut gains = vec![0.0; model.inputs.len()];
        for (index, row) in all.chunks_exact(columns).enumerate() {
            let gains = &mut gains[model.group_of(index) * run..][..run];
            row.chunks_exact(run).for_each(|tap| izip!(&mut *gains, tap).for_each(|(gain, w)| *gain += w * w));
        }
        let powers = model.powers(None);
        let cost = |&row: &usize| {
            std::cmp::Reverse(model.row_error(&powers, row, std::iter::repeat(magnitudes[row])).to_bits())
        };
        let by_cost = (0..count).sorted_by_cached_key(cost).collect_vec();
        // Rows of different groups read different channels, so none stands for another.
        let (costliest, rest) =
            by_cost.split_at(if run < model.inputs.len() { count } else { count.min(COSTLIEST_ROWS) });
        let runs = costliest.chunks(1).chain(rest.chunks(rest.len().div_ceil(OTHER_ROWS).max(1)));
        let sample = |run: &[usize]| {
            (all[run[run.len() / 2] * columns..][..columns].to_vec(), run[run.len() / 2], run.len() as f32)
        };
        Self { rows: runs.map(sample).collect(), model, magnitudes, gains }
    }

    pub fn has_one_scale(&self) -> bool {
        self.model.grid.form.granularity == Granularity::Tensor
    }

    /// Each row of a depthwise layer reads one channel, so with a scale of its own it absorbs any factor for free.
    pub fn is_indifferent(&self) -> bool {
        self.model.group_of(self.model.outputs.len() - 1) + 1 == self.model.inputs.len() && !self.has_one_scale()
    }

    /// With the layer's input divided by `factors`, and so its columns multiplied.
    pub fn of_inputs(&self, factors: &[f32]) -> f32 {
        let (model, powers) = (&self.model, self.model.powers(Some(factors)));
        let run = factors.len() / (model.group_of(model.outputs.len() - 1) + 1);
        let absorbed = factors.iter().map(|&factor| if factor.is_finite() { factor } else { 0.0 }).collect_vec();
        let mut scaled = vec![0.0; model.grid.columns];
        let steps_of = |(weights, row, _): &(Vec<f32>, usize, f32)| {
            for (scaled, tap) in scaled.chunks_exact_mut(run).zip(weights.chunks_exact(run)) {
                izip!(scaled, tap, &absorbed[model.group_of(*row) * run..])
                    .for_each(|(scaled, w, factor)| *scaled = w * factor);
            }
            model.grid.spans.iter().map(|span| model.grid.fit(&scaled[span.clone()], 0.0, [1.0; 2]).scale).collect_vec()
        };
        let steps = self.rows.iter().map(steps_of).collect_vec();
        let shared = if self.has_one_scale() { steps.iter().flatten().copied().fold(0.0, f32::max) } else { 0.0 };
        let rows = izip!(&self.rows, steps);
        rows.map(|((_, row, count), steps)| {
            count * model.row_error(&powers, *row, steps.iter().map(|step| step.max(shared)))
        })
        .sum()
    }

    /// With the layer's rows divided by `factors`. That changes the cost only where they all share one scale.
    pub fn of_outputs(&self, factors: &[f32]) -> f32 {
        let step = izip!(&self.magnitudes, factors).map(|(magnitude, factor)| magnitude / factor).fold(0.0, f32::max)
            / self.model.grid.codes().1;
        let powers = self.model.powers(None);
        factors
            .iter()
            .enumerate()
            .map(|(row, factor)| self.model.row_error(&powers, row, std::iter::once(step * factor)))
            .sum()
    }

    /// The input factors that suit the weights best: those at which each channel's deviation and weights are in balance.
    pub fn balanced_inputs(&self) -> Vec<f32> {
        let [noise, shift] =
            [0, 1].map(|kind| self.model.outputs.iter().map(|of| [of.noise, of.shift][kind]).sum::<f32>());
        let balance = |(channel, gain): (usize, &f32)| {
            let [within, between] = self.model.power(channel);
            ((within + between * shift / noise) / gain.max(1e-30)).sqrt().sqrt()
        };
        self.gains.iter().enumerate().map(balance).collect()
    }

    /// How large each input channel's weights are.
    pub fn column_sizes(&self) -> impl Iterator<Item = f32> {
        self.gains.iter().map(|gain| gain.sqrt())
    }

    pub fn row_sizes(&self) -> &[f32] {
        &self.magnitudes
    }
}
