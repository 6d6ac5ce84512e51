//! The cost of rounding a layer's weights.
//!
//! A weight's error meets every position of its input channel. What varies between positions reaches the output as
//! noise, and what a sample has in all of them as a shift of the whole output channel, which mostly costs more.

use itertools::{Itertools, izip};

use super::{Effects, Sensitivities};
use crate::ir::Node;
use crate::plan::Layer;
use crate::plan::weights::Grid;

/// Correlation falls off faster in real maps than that of next neighbours suggests.
const MOST_SMOOTHNESS: f32 = 0.6;

pub struct LayerModel<'a> {
    pub grid: Grid,
    pub inputs: &'a [Effects],
    pub outputs: &'a [Effects],
    groups: usize,
    /// How many neighbouring positions have errors that add up rather than cancel.
    patch: f32,
    /// Whether a corrected bias takes up the error that all samples share.
    is_centred: bool,
}

/// For each group and span of columns, the input's power as noise and as a shift.
pub struct Powers(Vec<Vec<[f32; 2]>>);

impl Sensitivities {
    /// `None` for a table, a transposed convolution, or a layer whose channels were not measured as it sees them.
    pub fn layer(&self, node: &Node, layer: &Layer, corrects_bias: bool) -> Option<LayerModel<'_>> {
        let linear = Some(&layer.linear).filter(|linear| !layer.is_table && !linear.is_transposed())?;
        let (inputs, outputs) = (self.effects(node.input(linear.input_slot)?)?, self.effects(node.output(0)?)?);
        let shared = (outputs[0].smoothness[0] * inputs[0].smoothness[1]).clamp(0.0, MOST_SMOOTHNESS);
        let patch = ((1.0 + shared) / (1.0 - shared))
            .powi(linear.window.as_ref().map_or(1, |window| window.kernel.len() as i32));
        let is_centred = corrects_bias && layer.bias_site.is_some();
        (inputs.len() == linear.group_inputs() * linear.groups() && outputs.len() == linear.rows())
            .then(|| LayerModel { grid: layer.grid(), inputs, outputs, groups: linear.groups(), patch, is_centred })
    }
}

impl LayerModel<'_> {
    pub fn group_of(&self, row: usize) -> usize {
        row / (self.outputs.len() / self.groups)
    }

    pub fn power(&self, channel: usize) -> [f32; 2] {
        let Effects { within, between, mean, .. } = self.inputs[channel];
        [self.patch * within, between + if self.is_centred { 0.0 } else { mean * mean }]
    }

    /// With the input's channels divided by `factors`.
    pub fn powers(&self, factors: Option<&[f32]>) -> Powers {
        let run = self.inputs.len() / self.groups;
        let scaled = |channel: usize| {
            self.power(channel).map(|power| power / factors.map_or(1.0, |factors| factors[channel].powi(2)))
        };
        let of_group = |group: usize| {
            let powers = (group * run..(group + 1) * run).map(scaled).collect_vec();
            let sum = |powers: &[[f32; 2]], taps: usize| {
                [0, 1].map(|kind| taps as f32 * powers.iter().map(|power| power[kind]).sum::<f32>())
            };
            // A span is a whole row, or a block within one tap.
            let of_span = |span: &std::ops::Range<usize>| {
                sum(&powers[span.start % run..][..span.len().min(run)], span.len().div_ceil(run))
            };
            self.grid.spans.iter().map(of_span).collect()
        };
        Powers((0..self.groups).map(of_group).collect())
    }

    /// The cost of one row, given the step of each of its spans.
    pub fn row_error(&self, powers: &Powers, row: usize, steps: impl Iterator<Item = f32>) -> f32 {
        let Effects { noise, shift, .. } = self.outputs[row];
        let spans = izip!(steps, &powers.0[self.group_of(row)]);
        spans.map(|(step, [within, between])| step * step / 12.0 * (noise * within + shift * between)).sum()
    }
}
