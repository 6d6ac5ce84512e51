//! Chooses a group's factors by the error that its measured channel statistics give for each candidate.

use std::collections::BTreeMap;

use itertools::{Itertools, izip};

use super::groups::Group;
use super::noise::{Point, Reader};
use crate::calibrate::Channels;
use crate::ir::{Format, Kind, Linear, Network, Node, ValueId, Wiring};
use crate::plan::weights::Matrix;
use crate::plan::{Compute, Plan, ranges};
use crate::scheme::{Range, Scheme};
use crate::settings::Granularity;

/// The widest ratio of two factors. Beyond it a channel is as good as dead, and its statistics are chance.
const WIDEST_RATIO: f32 = 255.0;
/// A channel that may come this close to a clamp's bound is taken to reach it.
const NEAR_CEILING: f32 = 0.8;
/// The share of the error that must go for a rewrite to be worth making.
const LEAST_GAIN: f32 = 0.1;
/// The same for rectified features that layers mix, and for those of them that fire in few samples. Such a one
/// may answer to one class alone, and once it is scaled up, a class that calibration lacked is clipped.
const LEAST_RECTIFIED_GAIN: f32 = 0.3;
const LEAST_SELECTIVE_GAIN: f32 = 0.99;
/// The share of samples in which features must fire to be no such ones.
const STEADY: f32 = 0.26;

/// A new node costs time at inference, so it has to remove this much noise for each unit of signal.
const NODE_PRICE: f32 = 1e-4;
/// The channels that a bypass carries, and its price for each layer that it goes round.
const BYPASSED: usize = 8;
const BYPASS_PRICE: f32 = 2.0 * NODE_PRICE;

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

        let share_of = |(member, ceiling): &(ValueId, f32)| {
            statistics[member].safe_maxima().map(|max| max / ceiling).collect_vec()
        };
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
        let is_steady = group.members.iter().all(|(member, _)| statistics[member].steadiness() >= STEADY);
        Some(Self {
            least_gain: match (is_rectified && is_mixed, is_steady) {
                (false, _) => LEAST_GAIN,
                (true, true) => LEAST_RECTIFIED_GAIN,
                (true, false) => LEAST_SELECTIVE_GAIN,
            },
            can_bypass: is_copy
                && network.format == Format::Onnx
                && count >= 32 * BYPASSED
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
            let price = self.readers.len() as f32 * BYPASS_PRICE;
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
            model.readers.iter_mut().for_each(|reader| reader.silence(channel));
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
