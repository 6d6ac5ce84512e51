//! Sums each channel's gradients over a few samples, in the forms that rounding, clipping and weight errors need.

use std::collections::BTreeMap;

use fearless_simd::{Level, Simd, dispatch};
use fearless_simd_macros::simd;
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

use crate::backward::{Backward, Probe};
use crate::calibrate::{Axes, SampleRun, Tokens, channel_rows, extremes};
use crate::error::Result;
use crate::evaluate::{Judge, Judged};
use crate::ir::{Network, Node, ValueId, Wiring};
use crate::plan::Plan;
use crate::plan::weights::lane_sum;
use crate::sample::Sample;
use crate::tensor::{Tensor, View};

/// The effect of clipping is measured by cutting each channel at this share of its peak in the sample.
const TRIAL_CUT: f32 = 0.8;
/// A tensor before an operator without a gradient is judged like an output that may have this share of noise.
const BARRIER_NOISE: f32 = 3e-3;
/// The elements from which the correlation of neighbours is taken.
const CORRELATED_ELEMENTS: usize = 1 << 16;
/// Rows narrower than this are taken several at a time, to fill a vector register.
const LANES: usize = 16;

/// What errors in one channel cost, and what the channel holds.
#[derive(Debug, Clone, Copy, Default)]
pub struct Effects {
    /// The cost of independent noise of unit variance in every element.
    pub noise: f32,
    /// The same without the elements that are zero, which round exactly.
    pub rounding: f32,
    /// The cost of adding one to every element.
    pub shift: f32,
    /// The cost of cutting one off a sample's peak below and above zero, with the values around that peak.
    pub clipping: [f32; 2],
    /// In this and the variances, each position counts by its gradient. So the few tokens on which a transformer
    /// parks huge values do not hide the others.
    pub mean: f32,
    /// The variance within a sample.
    pub within: f32,
    /// The variance of the samples' means.
    pub between: f32,
    /// The correlation of neighbouring positions in the gradient and in the values, over all channels.
    pub smoothness: [f32; 2],
}

/// By value.
#[derive(Default)]
pub struct Gradients(BTreeMap<ValueId, Vec<Effects>>);

/// For each value, the number of samples that gave it a gradient, and its channels' sums over them.
#[derive(Default, Serialize, Deserialize)]
pub struct GradientSums(BTreeMap<ValueId, (f64, Vec<Sums>)>);

/// One channel's sums over samples.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Sums {
    noise: f64,
    rounding: f64,
    shift: f64,
    /// The squared effect of the trial cut, and the square of what it cut.
    cut: [[f64; 2]; 2],
    mean: f64,
    mean_square: f64,
    within: f64,
    smoothness: [f64; 2],
}

struct Collector<'a> {
    outputs: BTreeMap<ValueId, &'a Judged>,
    /// Outputs that later steps read.
    states: &'a [ValueId],
    stand_ins: &'a BTreeMap<ValueId, Option<ValueId>>,
    axes: &'a Axes,
    tokens: Tokens,
    random: fastrand::Rng,
    sums: Vec<(ValueId, Vec<Sums>)>,
}

impl GradientSums {
    pub fn collect(judge: &Judge, plan: &Plan, axes: &Axes, run: &SampleRun<'_>) -> Result<Self> {
        let (network, stand_ins) = with_rounded_copies(&judge.reference.float.network, plan);
        let backward = Backward::new(&network)?;
        // A cache's keys and values already count in the step that computes them.
        let states = judge.states.outputs(&network).filter(|_| !judge.states.is_cache).collect_vec();
        let of_sample = |index: usize, sample: &Sample| {
            let outputs = judge.outputs.values().map(|output| (output.value, output)).collect();
            let (tokens, random) =
                (judge.padding.tokens(sample), fastrand::Rng::with_seed(run.samples.key(index).1 as u64));
            let mut collector =
                Collector { outputs, states: &states, stand_ins: &stand_ins, axes, tokens, random, sums: Vec::new() };
            backward.run(sample, &mut collector).map(|()| collector.sums)
        };
        let mut totals = Self::default();
        run.each(of_sample, |sample| sample.iter().for_each(|(value, sums)| totals.add(*value, 1.0, sums)))?;
        Ok(totals)
    }

    fn add(&mut self, value: ValueId, samples: f64, sums: &[Sums]) {
        let (count, total) = self.0.entry(value).or_insert_with(|| (0.0, vec![Sums::default(); sums.len()]));
        *count += samples;
        total.iter_mut().zip(sums).for_each(|(total, sums)| total.add(sums));
    }
}

impl Gradients {
    /// Over the samples of all parts together.
    pub fn new<'a>(parts: impl IntoIterator<Item = &'a GradientSums>) -> Self {
        let mut totals = GradientSums::default();
        parts.into_iter().flat_map(|part| &part.0).for_each(|(value, (count, sums))| totals.add(*value, *count, sums));
        Self(totals.0.into_iter().filter_map(|(value, (count, sums))| Some((value, effects(&sums, count)?))).collect())
    }

    pub fn of(&self, value: ValueId) -> Option<&[Effects]> {
        self.0.get(&value).map(Vec::as_slice)
    }
}

/// Where a float tensor is rounded for some readers alone, as a residual stream is for the layers that read it, only
/// their gradient counts. Gives those readers a copy, and maps the copy to the tensor and the tensor to nothing.
fn with_rounded_copies(float: &Network, plan: &Plan) -> (Network, BTreeMap<ValueId, Option<ValueId>>) {
    let (wiring, mut network, mut stand_ins) = (Wiring::new(float), float.clone(), BTreeMap::new());
    let rounds = |&(reader, slot): &(&Node, usize)| {
        plan.reads.contains_key(&(reader.id, slot))
            || plan.layers.get(&reader.id).is_some_and(|layer| layer.linear.input_slot == slot)
    };
    let is_shared = |value: &ValueId| {
        let is_float = float[*value].is_f32() && float[*value].constant.is_none() && !plan.stored.contains_key(value);
        let is_layer_output = wiring.writer(*value).is_some_and(|writer| plan.layers.contains_key(&writer.id));
        is_float && !is_layer_output && !wiring.readers(*value).iter().all(rounds)
    };
    for &entry in &float.entries {
        let (mut nodes, mut copies) = (Vec::new(), BTreeMap::new());
        for node in &float[entry].nodes {
            let mut rewired = node.clone();
            for (_, input) in rewired.inputs.iter_mut().enumerate().filter(|(slot, _)| rounds(&(node, *slot))) {
                let Some(value) = input.filter(is_shared) else { continue };
                *input = Some(*copies.entry(value).or_insert_with(|| {
                    let copy = network.add_value(float[value].clone());
                    nodes.push(network.make_node("Identity", &[value], &[copy]));
                    stand_ins.extend([(value, None), (copy, Some(value))]);
                    copy
                }));
            }
            nodes.push(rewired);
        }
        network[entry].nodes = nodes;
    }
    (network, stand_ins)
}

/// `None` where the gradient was zero throughout, or too large to square.
fn effects(channels: &[Sums], samples: f64) -> Option<Vec<Effects>> {
    let noise: f64 = channels.iter().map(|sums| sums.noise).sum();
    let measured = |sums: &Sums, side: usize| sums.cut[side][0] / sums.cut[side][1].max(f64::MIN_POSITIVE);
    // A few samples say little of one channel's peaks, so half of its figure comes from how the others' relate to noise.
    let per_noise = [0, 1].map(|side| channels.iter().map(|sums| measured(sums, side)).sum::<f64>() / noise);
    let of_channel = |sums: &Sums| Effects {
        noise: (sums.noise / samples) as f32,
        rounding: (sums.rounding / samples) as f32,
        shift: (sums.shift / samples) as f32,
        clipping: [0, 1].map(|side| measured(sums, side).midpoint(per_noise[side] * sums.noise) as f32),
        mean: (sums.mean / samples) as f32,
        within: (sums.within / samples) as f32,
        smoothness: sums.smoothness.map(|sum| (sum / samples) as f32),
        between: (sums.mean_square / samples - (sums.mean / samples).powi(2)).max(0.0) as f32,
    };
    let all = channels.iter().map(of_channel).collect_vec();
    let is_finite =
        |of: &Effects| (of.noise + of.shift + of.clipping[0] + of.clipping[1] + of.within + of.between).is_finite();
    (noise > 0.0 && all.iter().all(is_finite)).then_some(all)
}

impl Sums {
    fn add(&mut self, other: &Self) {
        self.noise += other.noise;
        self.rounding += other.rounding;
        self.shift += other.shift;
        izip!(self.cut.as_flattened_mut(), other.cut.as_flattened()).for_each(|(ours, theirs)| *ours += theirs);
        self.mean += other.mean;
        self.mean_square += other.mean_square;
        self.within += other.within;
        izip!(&mut self.smoothness, other.smoothness).for_each(|(ours, theirs)| *ours += theirs);
    }
}

impl Probe for Collector<'_> {
    fn seed_output(&mut self, value: ValueId, output: &Tensor) -> Option<Vec<f32>> {
        match self.outputs.get(&value) {
            Some(judged) => judged.seed(output, &self.tokens, &mut self.random),
            // No gradient comes back from later steps, so a state is like the input of an operator without a rule.
            None if self.states.contains(&value) => self.seed_barrier(value, output),
            None => None,
        }
    }

    fn seed_barrier(&mut self, value: ValueId, input: &Tensor) -> Option<Vec<f32>> {
        let values = (!self.outputs.contains_key(&value)).then_some(input)?.to_f32();
        let power: f32 = values.iter().filter(|x| x.is_finite()).map(|x| x * x).sum();
        let size = Some((power * BARRIER_NOISE).sqrt().recip()).filter(|size| size.is_finite())?;
        Some(values.iter().map(|_| if self.random.bool() { size } else { -size }).collect())
    }

    fn observe(&mut self, value: ValueId, activation: View<'_>, gradient: View<'_>) {
        let Some(value) = self.stand_ins.get(&value).copied().unwrap_or(Some(value)) else { return };
        let axis = self.axes.get(&value).copied();
        let (values, channels) = channel_rows(activation, axis, &self.tokens);
        if !values.is_empty() {
            self.sums.push((value, of_sample(&values, &channel_rows(gradient, axis, &self.tokens).0, channels)));
        }
    }
}

fn of_sample(values: &[f32], gradients: &[f32], channels: usize) -> Vec<Sums> {
    let width = if channels < LANES && values.len() >= 4 * LANES * channels { channels * LANES } else { channels };
    let fold =
        |lanes: &[f32], channel: usize| lanes[channel..].iter().step_by(channels).map(|&x| f64::from(x)).sum::<f64>();
    let spread = |of: &dyn Fn(usize) -> f32| (0..width).map(|lane| of(lane % channels)).collect_vec();
    let [mins, maxes] = extremes(values, channels);
    let (mut totals, mut weights) = (vec![0.0; width], Vec::new());
    dispatch!(Level::new(), simd => add_weighted_rows(simd, values, gradients, &mut totals, &mut weights));
    // A row holds several positions, and the last may hold fewer.
    let positions = values.chunks(width).map(|row| (row.len() / channels) as f64);
    let weight: f64 = izip!(&weights, positions).map(|(&weight, positions)| f64::from(weight) * positions).sum();
    let weight = weight.max(f64::MIN_POSITIVE);
    let means = (0..channels).map(|channel| fold(&totals, channel) / weight).collect_vec();
    let offsets = means.iter().map(|mean| mean * mean).sum::<f64>() / channels as f64;
    let smoothness =
        [neighbour_correlation(gradients, channels, 0.0), neighbour_correlation(values, channels, offsets)];
    let marks =
        [spread(&|at| TRIAL_CUT * mins[at]), spread(&|at| TRIAL_CUT * maxes[at]), spread(&|at| means[at] as f32)];
    let mut lanes: [Vec<f32>; 6] = std::array::from_fn(|_| vec![0.0; width]);
    dispatch!(Level::new(), simd => add_products(simd, values, gradients, &weights, &marks, &mut lanes));
    let of_channel = |channel: usize| {
        let [noise, rounding, shift, below, above, within] = [0, 1, 2, 3, 4, 5].map(|kind| fold(&lanes[kind], channel));
        let cut = |effect: f64, peak: f32| [effect * effect, f64::from((1.0 - TRIAL_CUT) * peak).powi(2)];
        Sums {
            noise,
            rounding,
            shift: shift * shift,
            cut: [cut(below, mins[channel]), cut(above, maxes[channel])],
            mean: means[channel],
            mean_square: means[channel].powi(2),
            within: within / weight,
            smoothness,
        }
    };
    (0..channels).map(of_channel).collect()
}

/// Of elements that lie one row apart. `offsets` is the part of their mean square that is not variation.
fn neighbour_correlation(rows: &[f32], channels: usize, offsets: f64) -> f64 {
    let count = (rows.len() - channels).min(CORRELATED_ELEMENTS);
    let middle = &rows[(rows.len() - channels - count) / 2..];
    let mean_product = |lag: usize| {
        f64::from(lane_sum(&middle[..count], &middle[lag..][..count], |a, b| a * b)) / count as f64 - offsets
    };
    Some(mean_product(channels) / mean_product(0))
        .filter(|ratio| ratio.is_finite())
        .map_or(0.0, |ratio| ratio.clamp(-1.0, 1.0))
}

/// Each row's weight is the power of its gradient.
#[simd]
fn add_weighted_rows<S: Simd>(_: S, values: &[f32], gradients: &[f32], totals: &mut [f32], weights: &mut Vec<f32>) {
    for (values, gradients) in values.chunks(totals.len()).zip(gradients.chunks(totals.len())) {
        let weight = *weights.push_mut(lane_sum(gradients, gradients, |g, _| g * g));
        izip!(&mut *totals, values).for_each(|(total, x)| *total += weight * x);
    }
}

#[simd]
fn add_products<S: Simd>(
    _: S,
    values: &[f32],
    gradients: &[f32],
    weights: &[f32],
    marks: &[Vec<f32>; 3],
    lanes: &mut [Vec<f32>; 6],
) {
    let ([lows, highs, means], [noise, rounding, shift, below, above, within]) = (marks, lanes);
    for (values, gradients, &weight) in izip!(values.chunks(means.len()), gradients.chunks(means.len()), weights) {
        for (&x, &g, noise, rounding, shift) in izip!(values, gradients, &mut *noise, &mut *rounding, &mut *shift) {
            *noise += g * g;
            *rounding += if x == 0.0 { 0.0 } else { g * g };
            *shift += g;
        }
        for (&x, &g, &low, &high, below, above) in izip!(values, gradients, lows, highs, &mut *below, &mut *above) {
            *below += g * if x < low { x - low } else { 0.0 };
            *above += g * if x > high { x - high } else { 0.0 };
        }
        for (&x, mean, within) in izip!(values, means, &mut *within) {
            *within += weight * (x - mean) * (x - mean);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_channel_gets_the_costs_that_its_gradients_imply() {
        // Two channels over 100 positions. The first is zero but for one peak; the second has a steady gradient.
        let values = (0..100).flat_map(|at| [if at == 7 { 10.0 } else { 0.0 }, (at % 2) as f32]).collect_vec();
        let gradients = (0..100).flat_map(|at| [if at % 2 == 0 { 2.0 } else { -2.0 }, 1.0]).collect_vec();
        let [sparse, steady] = of_sample(&values, &gradients, 2)[..] else { panic!("two channels") };
        assert_eq!([sparse.noise, sparse.rounding, sparse.shift], [400.0, 4.0, 0.0]);
        assert_eq!([steady.noise, steady.rounding, steady.shift, steady.mean], [100.0, 50.0, 10_000.0, 0.5]);
        let per_unit = |sums: Sums| sums.cut[1][0] / sums.cut[1][1];
        assert!((per_unit(sparse) - 4.0).abs() < 1e-3 && (per_unit(steady) - 2500.0).abs() < 1.0);
    }
}
