//! Estimates, from channel statistics, the rounding noise that reaches a reader under given factors.

use itertools::{Itertools, izip};

use crate::calibrate::Channels;
use crate::ir::Linear;
use crate::plan::ranges;
use crate::plan::weights::{Grid, Matrix, lane_sum};
use crate::scheme::{Range, Scheme};
use crate::settings::Granularity;

/// The rows that stand for all of a layer's.
const LARGEST_ROWS: usize = 8;
const OTHER_ROWS: usize = 24;
/// How much the error of small channels counts beside that of the whole, where each channel goes its own way.
const CHANNELWISE_WEIGHT: f32 = 0.1;

/// A tensor that is rounded with one step for all its channels.
#[derive(Clone)]
pub struct Point {
    pub reaches: Vec<Range>,
    variances: Vec<f32>,
    steps: f32,
    is_symmetric: bool,
}

/// Something that reads a member, and whose error counts.
#[derive(Clone)]
pub struct Reader {
    pub variances: Vec<f32>,
    /// The power that a unit of noise in each channel has in the reader's output.
    pub gains: Vec<f32>,
    /// The power of the reader's output.
    signal: f32,
    /// Each channel goes its own way, so a small one matters however large the others are.
    pub is_channelwise: bool,
    weights: Option<SampledRows>,
}

#[derive(Clone)]
struct SampledRows {
    grid: Grid,
    /// Each with the input channels that it reads, and the number of rows that it stands for.
    rows: Vec<(Vec<f32>, std::ops::Range<usize>, f32)>,
}

impl Point {
    pub fn activation(channels: &Channels, relevant: Range, scheme: Scheme) -> Self {
        let within =
            |reach: Range| Range::of(reach.min.max(relevant.min.min(0.0)), reach.max.min(relevant.max.max(0.0)));
        let (lowest, highest) = scheme.codes();
        Self {
            reaches: channels.reaches().into_iter().map(within).collect(),
            variances: channels.variances().collect(),
            steps: (highest - lowest) as f32,
            is_symmetric: scheme.is_symmetric(),
        }
    }

    /// A source's weights under one scale: their rounding is noise on the channels that they write.
    pub fn weights(linear: &Linear, grid: &Grid, matrix: &Matrix<'_>, output: &Channels) -> Self {
        let rows = matrix.strip(0..linear.rows());
        let magnitudes = rows.chunks_exact(grid.columns).map(|row| row.iter().fold(0.0, |most, w| w.abs().max(most)));
        let variances = output.variances().collect_vec();
        let input_power = grid.columns as f32 * variances.iter().sum::<f32>() / lane_sum(&rows, &rows, |w, _| w * w);
        let reaches = magnitudes.map(|magnitude: f32| Range::of(0.0, magnitude * input_power.sqrt())).collect();
        Self { reaches, variances, steps: 2.0 * grid.codes().1, is_symmetric: true }
    }

    pub fn noise(&self, factors: &[f32]) -> f32 {
        let scaled =
            self.reaches.iter().zip(factors).map(|(reach, factor)| Range::of(reach.min / factor, reach.max / factor));
        let range = scaled.fold(Range::of(0.0, 0.0), Range::union);
        let width = if self.is_symmetric { 2.0 * range.magnitude() } else { range.max - range.min };
        (width / self.steps).powi(2) / 12.0
    }
}

impl Reader {
    pub fn plain(channels: &Channels) -> Self {
        Self {
            variances: channels.variances().collect(),
            gains: vec![1.0; channels.count()],
            signal: channels.variances().sum(),
            is_channelwise: true,
            weights: None,
        }
    }

    pub fn layer(linear: &Linear, grid: Option<Grid>, matrix: &Matrix<'_>, input: &Channels) -> Self {
        let (run, rows_per_group) = (linear.group_inputs(), linear.rows() / linear.groups());
        let all = matrix.strip(0..linear.rows());
        let row = |index: usize| {
            (
                &all[index * linear.columns()..][..linear.columns()],
                index / rows_per_group * run..(index / rows_per_group + 1) * run,
            )
        };
        let mut gains = vec![0.0; input.count()];
        for (row, channels) in (0..linear.rows()).map(row) {
            for tap in row.chunks_exact(run) {
                gains[channels.clone()].iter_mut().zip(tap).for_each(|(gain, w)| *gain += w * w);
            }
        }
        // The rows with the largest weights lose the most, so they all count; a few others stand for the rest.
        let by_size = (0..linear.rows())
            .sorted_by_cached_key(|&index| std::cmp::Reverse(ranges::of_values(row(index).0).magnitude().to_bits()))
            .collect_vec();
        let (largest, rest) =
            by_size.split_at(if linear.groups() > 1 { by_size.len() } else { by_size.len().min(LARGEST_ROWS) });
        let runs = largest.chunks(1).chain(rest.chunks(rest.len().div_ceil(OTHER_ROWS).max(1)));
        let sample = |run: &[usize]| {
            let (row, channels) = row(run[run.len() / 2]);
            (row.to_vec(), channels, run.len() as f32)
        };
        let weights = grid.map(|grid| SampledRows { grid, rows: runs.map(sample).collect() });
        let signal = input.variances().zip(&gains).map(|(variance, gain)| variance * gain).sum();
        Self { variances: input.variances().collect(), signal, gains, is_channelwise: linear.is_depthwise(), weights }
    }

    /// Takes a channel out, as a bypass does.
    pub fn silence(&mut self, channel: usize) {
        self.variances[channel] = 0.0;
        self.weights.iter_mut().flat_map(|weights| &mut weights.rows).for_each(|(row, ..)| row[channel] = 0.0);
    }

    /// Noise over signal in the reader's output.
    pub fn error(&self, points: &[(&Point, f32)], factors: &[f32]) -> f32 {
        let signal = self.signal;
        let (mut noise, mut channelwise) = (0.0, 0.0);
        for (channel, (&variance, gain, factor)) in izip!(&self.variances, &self.gains, factors).enumerate() {
            // What shrinks a channel between a point and here shrinks the point's noise as well.
            let arriving = |(point, noise): &(&Point, f32)| noise * (variance / point.variances[channel]).min(1.0);
            let own = (points.iter().map(arriving).sum::<f32>() * factor * factor).min(variance) * gain;
            noise += own;
            channelwise += own / (variance * gain * factors.len() as f32 + 1e-5 * signal);
        }
        let weights = self.weights.as_ref().map_or(0.0, |weights| weights.noise(&self.variances, factors));
        let error =
            (noise + weights) / signal + if self.is_channelwise { CHANNELWISE_WEIGHT * channelwise } else { 0.0 };
        if error.is_finite() { error } else { 0.0 }
    }
}

impl SampledRows {
    fn noise(&self, variances: &[f32], factors: &[f32]) -> f32 {
        let powers = variances.iter().zip(factors).map(|(variance, factor)| variance / (factor * factor)).collect_vec();
        let (mut separate, mut widest, mut all_power) = (0.0, 0.0f32, 0.0);
        let (mut scaled, mut power) = (vec![0.0; self.grid.columns], vec![0.0; self.grid.columns]);
        for (row, channels, count) in &self.rows {
            let run = channels.len();
            for (scaled, power, tap) in
                izip!(scaled.chunks_exact_mut(run), power.chunks_exact_mut(run), row.chunks_exact(run))
            {
                izip!(scaled, tap, &factors[channels.clone()]).for_each(|(scaled, w, factor)| *scaled = w * factor);
                power.copy_from_slice(&powers[channels.clone()]);
            }
            for span in &self.grid.spans {
                let step = self.grid.fit(&scaled[span.clone()], 0.0, [1.0; 2]).scale;
                let power = count * lane_sum(&power[span.clone()], &power[span.clone()], |power, _| power);
                (separate, widest, all_power) = (separate + step * step * power, widest.max(step), all_power + power);
            }
        }
        let shared = self.grid.form.granularity == Granularity::Tensor;
        (if shared { widest * widest * all_power } else { separate }) / 12.0
    }
}
