//! Chooses a group's factors by the error that its measured channel statistics give for each candidate.

use std::collections::BTreeMap;

use itertools::{Itertools, izip};

use super::groups::Group;
use crate::ir::{Format, Kind, Linear, Network, Node, ValueId, Wiring};
use crate::measure::Channels;
use crate::plan::weights::{Grid, Matrix, lane_sum};
use crate::plan::{Compute, Plan, ranges};
use crate::scheme::{Range, Scheme};
use crate::settings::Granularity;

/// The rows that stand for all of a layer's.
const LARGEST_ROWS: usize = 8;
const OTHER_ROWS: usize = 24;
/// The widest ratio of two factors. Beyond it a channel is as good as dead, and its statistics are chance.
const WIDEST_RATIO: f32 = 255.0;
/// A channel that comes this close to a clamp's bound is taken to reach it on other samples.
const NEAR_CEILING: f32 = 0.8;
/// The share of the error that must go for a rewrite to be worth making.
const LEAST_GAIN: f32 = 0.1;
/// The same for rectified features that layers mix. Such a feature may answer to one class alone, and once
/// it is scaled up, the first sample of a class that calibration lacked is clipped.
const LEAST_RECTIFIED_GAIN: f32 = 0.94;

/// A new node costs time at inference, so it has to remove this much noise for each unit of signal.
const NODE_PRICE: f32 = 1e-4;
/// The channels that a bypass carries.
const BYPASSED: usize = 16;
/// How much the error of small channels counts beside that of the whole, where each channel goes its own way.
const CHANNELWISE_WEIGHT: f32 = 0.1;

/// A tensor that is rounded with one step for all its channels.
#[derive(Clone)]
struct Point {
    reaches: Vec<Range>,
    variances: Vec<f32>,
    steps: f32,
    is_symmetric: bool,
}

/// Something that reads a member, and whose error counts.
#[derive(Clone)]
struct Reader {
    variances: Vec<f32>,
    /// The power that a unit of noise in each channel has in the reader's output.
    gains: Vec<f32>,
    /// The power of the reader's output.
    signal: f32,
    /// Each channel goes its own way, so a small one matters however large the others are.
    is_channelwise: bool,
    weights: Option<SampledRows>,
}

#[derive(Clone)]
struct SampledRows {
    grid: Grid,
    /// Each with the input channels that it reads, and the number of rows that it stands for.
    rows: Vec<(Vec<f32>, std::ops::Range<usize>, f32)>,
}

#[derive(Clone)]
pub struct Model {
    points: Vec<Point>,
    readers: Vec<Reader>,
    /// For each channel, its share of the tightest clamp above it.
    ceiling_shares: Option<Vec<f32>>,
    /// The codes of an integer multiplication's factors, which must hold them exactly.
    factor_codes: Option<f32>,
    multiplications: usize,
    /// Channels could go round the layers that read them, in a small float product.
    can_bypass: bool,
    least_gain: f32,
}

impl Point {
    fn activation(channels: &Channels, relevant: Range, scheme: Scheme) -> Self {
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
    fn weights(linear: &Linear, grid: &Grid, matrix: &Matrix<'_>, output: &Channels) -> Self {
        let rows = matrix.strip(0..linear.rows());
        let magnitudes = rows.chunks_exact(grid.columns).map(|row| row.iter().fold(0.0, |most, w| w.abs().max(most)));
        let variances = output.variances().collect_vec();
        let input_power = grid.columns as f32 * variances.iter().sum::<f32>() / lane_sum(&rows, &rows, |w, _| w * w);
        let reaches = magnitudes.map(|magnitude: f32| Range::of(0.0, magnitude * input_power.sqrt())).collect();
        Self { reaches, variances, steps: 2.0 * grid.codes().1, is_symmetric: true }
    }

    fn noise(&self, factors: &[f32]) -> f32 {
        let scaled =
            self.reaches.iter().zip(factors).map(|(reach, factor)| Range::of(reach.min / factor, reach.max / factor));
        let range = scaled.fold(Range::of(0.0, 0.0), Range::union);
        let width = if self.is_symmetric { 2.0 * range.magnitude() } else { range.max - range.min };
        (width / self.steps).powi(2) / 12.0
    }
}

impl Reader {
    fn plain(channels: &Channels) -> Self {
        Self {
            variances: channels.variances().collect(),
            gains: vec![1.0; channels.count()],
            signal: channels.variances().sum(),
            is_channelwise: true,
            weights: None,
        }
    }

    fn layer(linear: &Linear, grid: Option<Grid>, matrix: &Matrix<'_>, input: &Channels) -> Self {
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

    /// Noise over signal in the reader's output.
    fn error(&self, points: &[(&Point, f32)], factors: &[f32]) -> f32 {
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

impl Model {
    /// `None` where the measured shapes show that the members' channels are not the same ones.
    pub fn new(
        network: &Network,
        wiring: &Wiring<'_>,
        plan: &Plan,
        group: &Group<'_>,
        statistics: &BTreeMap<ValueId, Channels>,
    ) -> Option<Self> {
        let count = statistics.get(&group.members[0].0)?.count();
        let constant_fits =
            |&(node, slot): &(&Node, usize)| network.constant_input(node, slot).is_some_and(|c| c.count() == count);
        let keeps_rank = |&(member, _): &(ValueId, _)| {
            let writer =
                wiring.writer(member).filter(|writer| matches!(writer.kind(), Kind::Add | Kind::Sub | Kind::Mul));
            let mut inputs = writer.into_iter().flat_map(Node::input_values).filter_map(|input| statistics.get(&input));
            inputs.all(|input| statistics.get(&member).is_some_and(|output| output.rank == input.rank))
        };
        let is_sound = count > 1
            && group.members.iter().all(|(member, _)| statistics.get(member).is_some_and(|c| c.count() == count))
            && group.members.iter().all(keeps_rank)
            && group.sinks.iter().all(|(_, linear)| linear.group_inputs() * linear.groups() == count)
            && group.constants.iter().all(constant_fits);
        is_sound.then_some(())?;

        let matrix = |node: &Node, linear: &Linear| {
            Some(Matrix::stored(linear, network.constant_input(node, linear.weight_slot)?))
        };
        let mut points = Vec::new();
        for (member, _) in &group.members {
            let read = |(reader, slot): &(&Node, usize)| match plan.compute(reader) {
                Compute::Runtime => Some(Scheme::QAsymmU8),
                _ => plan.reads.get(&(reader.id, *slot)).map(|id| plan.encodings[id.0].scheme),
            };
            let scheme = match plan.stored.get(member).map(|id| &plan.encodings[id.0]) {
                Some(encoding) => encoding.members.contains(member).then_some(encoding.scheme),
                None => wiring.readers(*member).iter().find_map(read),
            };
            let relevant = ranges::relevant(network, wiring, *member);
            points.extend(scheme.map(|scheme| Point::activation(&statistics[member], relevant, scheme)));
        }
        for (node, linear) in &group.sources {
            if let Some(layer) = plan.layers.get(&node.id).filter(|layer| layer.form.granularity == Granularity::Tensor)
            {
                points.push(Point::weights(
                    linear,
                    &layer.grid(),
                    &matrix(node, linear)?,
                    &statistics[&node.output(0)?],
                ));
            }
        }
        let mut readers = Vec::new();
        for (node, linear) in &group.sinks {
            let grid = plan.layers.get(&node.id).map(|layer| layer.grid());
            readers.push(Reader::layer(
                linear,
                grid,
                &matrix(node, linear)?,
                &statistics[&node.input(linear.input_slot)?],
            ));
        }
        let (gates, others): (Vec<_>, Vec<_>) =
            group.outsiders.iter().partition(|(node, _)| ranges::gate_span(node).is_some());
        let read_by =
            |ports: &[&(&Node, usize)]| ports.iter().filter_map(|(node, slot)| node.input(*slot)).collect_vec();
        let restored = read_by(&others).into_iter().chain(group.outputs.iter().copied()).unique().collect_vec();
        let rounded_first = restored.iter().filter(|value| plan.stored.contains_key(value));
        readers.extend(rounded_first.map(|value| Reader::plain(&statistics[value])));

        let share_of =
            |(member, ceiling): &(ValueId, f32)| statistics[member].extents().map(|e| e.max / ceiling).collect_vec();
        let larger = |a: Vec<f32>, b: Vec<f32>| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect();
        let integer_gate = gates.iter().find_map(|(gate, _)| plan.compute(gate).scheme());
        let writes_floats = |(node, linear): &(&Node, Linear)| {
            linear.window.is_none()
                && plan.layers.contains_key(&node.id)
                && node.output_values().all(|v| !plan.stored.contains_key(&v))
        };
        let is_copy = group.members.len() == 1 && group.copied.len() == 1;
        let is_rectified = group
            .members
            .iter()
            .any(|(member, _)| wiring.writer(*member).is_some_and(|writer| writer.kind() == Kind::Clamp));
        // GELU and its like rectify too, in whatever form they are spelled.
        let hull = statistics[&group.members[0].0].extents().fold(Range::EMPTY, Range::union);
        let is_rectified =
            is_rectified || is_copy && group.sinks.iter().all(writes_floats) && -hull.min < 0.2 * hull.max;
        let is_mixed = readers.iter().all(|reader| !reader.is_channelwise);
        Some(Self {
            least_gain: if is_rectified && is_mixed { LEAST_RECTIFIED_GAIN } else { LEAST_GAIN },
            can_bypass: is_copy
                && network.format == Format::Onnx
                && count >= 16 * BYPASSED
                && group.sinks.iter().all(writes_floats),
            points,
            readers,
            ceiling_shares: group.ceilings.iter().map(share_of).reduce(larger),
            factor_codes: integer_gate.map(|scheme| if scheme == Scheme::QSymmS8 { 127.0 } else { 255.0 }),
            multiplications: group.copied.len() + read_by(&gates).into_iter().chain(restored).unique().count(),
        })
    }

    fn error(&self, factors: &[f32]) -> f32 {
        let points = self.points.iter().map(|point| (point, point.noise(factors))).collect_vec();
        self.readers.iter().map(|reader| reader.error(&points, factors)).sum()
    }

    /// The factors of least error, unless they gain too little. An infinite one takes its channel out of the
    /// tensor, to bypass the readers.
    pub fn best_factors(&self) -> Option<Vec<f32>> {
        let before = self.error(&vec![1.0; self.readers.first()?.gains.len()]);
        let (mut after, mut factors) = self.least_error()?;
        if self.can_bypass {
            let outliers = self.outliers()?;
            let (error, mut others) = self.without(&outliers).least_error()?;
            let price = self.readers.len() as f32 * NODE_PRICE;
            if error + price < after {
                outliers.iter().for_each(|&channel| others[channel] = f32::INFINITY);
                (after, factors) = (error + price, others);
            }
        }
        (before - after > LEAST_GAIN * before + self.multiplications as f32 * NODE_PRICE).then_some(factors)
    }

    fn least_error(&self) -> Option<(f32, Vec<f32>)> {
        let scored =
            self.candidates().into_iter().map(|raw| self.feasible(raw)).map(|factors| (self.error(&factors), factors));
        let best = scored.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let ones = vec![1.0; best.1.len()];
        let unscaled = self.error(&ones);
        Some(if best.0 < (1.0 - self.least_gain) * unscaled { best } else { (unscaled, ones) })
    }

    /// The channels where reach times weight is largest: a factor only moves their trouble from one to the other.
    fn outliers(&self) -> Option<Vec<usize>> {
        let reaches = &self.points.first()?.reaches;
        let gain = |channel: usize| self.readers.iter().map(|reader| reader.gains[channel]).sum::<f32>();
        let trouble = |&channel: &usize| (reaches[channel].magnitude() * gain(channel).sqrt()).to_bits();
        Some((0..reaches.len()).k_largest_by_key(BYPASSED, trouble).collect())
    }

    fn without(&self, channels: &[usize]) -> Self {
        let mut model = self.clone();
        for &channel in channels {
            model.points.iter_mut().for_each(|point| point.reaches[channel] = Range::of(0.0, 0.0));
            for reader in &mut model.readers {
                reader.variances[channel] = 0.0;
                reader
                    .weights
                    .iter_mut()
                    .flat_map(|weights| &mut weights.rows)
                    .for_each(|(row, ..)| row[channel] = 0.0);
            }
        }
        model
    }

    /// Factors run from those that even out the activations to those that suit the weights.
    fn candidates(&self) -> Vec<Vec<f32>> {
        let count = self.readers[0].gains.len();
        let normalized = |values: Vec<f32>| {
            let most = values.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            values.into_iter().map(|value| value / most).collect_vec()
        };
        let of_point =
            |point: &Point, below: f32| normalized(point.reaches.iter().map(|r| r.max.max(-below * r.min)).collect());
        let widest = |all: &mut dyn Iterator<Item = Vec<f32>>| {
            all.fold(vec![0.0; count], |a, b| a.into_iter().zip(b).map(|(a, b): (f32, f32)| a.max(b)).collect_vec())
        };
        // Weight noise is least where a channel's deviation and its weights are in balance.
        let balance = |reader: &Reader| {
            let typical = reader.gains.iter().sum::<f32>() / count as f32;
            normalized(
                izip!(&reader.variances, &reader.gains)
                    .map(|(v, gain)| (v / (gain + 1e-3 * typical)).sqrt().sqrt())
                    .collect(),
            )
        };
        let balanced = widest(&mut self.readers.iter().map(balance));
        let mut candidates = vec![balanced.clone(), balanced.iter().map(|factor| factor.sqrt()).collect()];
        let has_negatives = self.points.iter().flat_map(|point| &point.reaches).any(|reach| reach.min < 0.0);
        for &below in if has_negatives { &[1.0, 3.0][..] } else { &[1.0][..] } {
            let even = widest(&mut self.points.iter().map(|point| of_point(point, below)));
            for exponent in [0.25, 0.5, 0.75, 1.0] {
                candidates.push(even.iter().map(|reach| reach.powf(exponent)).collect());
            }
            for level in [0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.7, 1.0] {
                candidates.push(izip!(&even, &balanced).map(|(even, balanced)| even.max(level * balanced)).collect());
            }
        }
        candidates
    }

    /// The nearest factors that clamps and integer multiplications allow.
    fn feasible(&self, mut factors: Vec<f32>) -> Vec<f32> {
        let most = factors.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        factors.iter_mut().for_each(|factor| *factor = (*factor / most).max(1.0 / WIDEST_RATIO));
        if let Some(shares) = &self.ceiling_shares {
            // A channel that reaches the bound must stay as it is, and no other may be pushed over it.
            let at_bound =
                izip!(&factors, shares).filter(|(_, share)| **share >= NEAR_CEILING).map(|(factor, _)| *factor);
            let at_bound = at_bound.sorted_by(f32::total_cmp).collect_vec();
            let unit = at_bound.get(at_bound.len() / 2).copied().unwrap_or(1.0);
            for (factor, &share) in factors.iter_mut().zip(shares) {
                *factor = if share >= NEAR_CEILING { 1.0 } else { (*factor / unit).max(share / NEAR_CEILING).min(1.0) };
            }
        }
        if let Some(codes) = self.factor_codes {
            factors.iter_mut().for_each(|factor| *factor = (*factor * codes).round().max(1.0) / codes);
        }
        factors
    }
}
