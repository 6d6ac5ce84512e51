//! Chooses a group's factors: of a few candidates, those at which rounding, clipping and the weights cost least.

use std::collections::HashMap;

use itertools::{Itertools, izip};

use super::Context;
use super::groups::{Group, Member};
use super::weight_noise::WeightNoise;
use crate::ir::{Kind, Node, ValueId, Wiring};
use crate::plan::weights::Matrix;
use crate::plan::{Compute, ranges};
use crate::scheme::Scheme;
use crate::sensitivity::RangeModel;
use crate::settings::Granularity;

/// The channels that may pass a dense layer in a small float product, where it has many more.
const BYPASSED: usize = 8;
/// Factors stay within this ratio, which float32 bears without loss.
const WIDEST_RATIO: f32 = 1e8;
/// A rewrite has to remove this share of its group's error, so that chance does not decide whether it is made.
const LEAST_GAIN: f32 = 0.05;

/// Each round of tightening costs a group's channels times its tensors. Very large groups get fewer rounds.
const MOST_TIGHTENING: usize = 1 << 22;

pub struct Problem<'a> {
    group: &'a Group<'a>,
    tensors: Vec<Tensor<'a>>,
    sinks: Vec<(&'a Member, WeightNoise<'a>)>,
    /// Only those whose weights have one scale.
    sources: Vec<(&'a Member, WeightNoise<'a>)>,
    /// With a clamp such as ReLU6 among the members, the least factor at which each variable stays under it.
    least_factors: Option<Vec<f32>>,
    /// The codes of an integer multiplication's factors, which must hold them exactly.
    factor_codes: Option<f32>,
    /// The values that a new Mul would read.
    multiplied: Vec<ValueId>,
    /// The outputs of the layers that outlier channels could pass. Empty if they cannot.
    bypassed: Vec<ValueId>,
}

/// A member that is rounded with one step for all its channels.
struct Tensor<'a> {
    member: &'a Member,
    model: &'a RangeModel,
    scheme: Scheme,
    is_runtime: bool,
    /// What each channel would choose for itself, below and above zero.
    limits: Vec<[f32; 2]>,
}

/// One way to treat a group.
pub struct Solution {
    /// By variable; `None` leaves the group as it is.
    pub factors: Option<Vec<f32>>,
    pub error: f32,
    /// For each new node, a value of the size that it works on.
    pub new_work: Vec<ValueId>,
}

impl<'a> Problem<'a> {
    pub fn new(context: Context<'a>, wiring: &Wiring<'_>, group: &'a Group<'a>) -> Self {
        let Context { network, plan, sensitivities, .. } = context;
        let members: HashMap<_, _> = group.members.iter().map(|member| (member.value, member)).collect();
        let tensor = |member: &'a Member| {
            let readers = || wiring.readers(member.value).iter();
            let scheme = match plan.stored.get(&member.value).map(|id| &plan.encodings[id.0]) {
                Some(encoding) => Some(encoding.members.contains(&member.value).then_some(encoding.scheme)?),
                None => readers()
                    .find_map(|(reader, slot)| plan.reads.get(&(reader.id, *slot)))
                    .map(|id| plan.encodings[id.0].scheme),
            };
            let is_runtime = scheme.is_none() && readers().any(|(reader, _)| plan.compute(reader) == Compute::Runtime);
            let (scheme, model) =
                (scheme.or(is_runtime.then_some(Scheme::QAsymmU8))?, sensitivities.range(member.value)?);
            Some(Tensor { member, model, scheme, is_runtime, limits: model.own_limits(scheme) })
        };
        let noise = |&(node, value): &(&Node, ValueId)| {
            let layer = plan.layers.get(&node.id)?;
            let model = sensitivities.layer(node, layer, context.corrects_bias)?;
            Some((
                members[&value],
                WeightNoise::new(model, &Matrix::stored(&layer.linear, layer.float_weights(network))),
            ))
        };
        let has_one_scale = |(node, _): &&(&Node, ValueId)| {
            plan.layers.get(&node.id).is_some_and(|layer| layer.form.granularity == Granularity::Tensor)
        };

        let mut least_factors: Option<Vec<f32>> = None;
        for member in &group.members {
            let clamp = wiring
                .writer(member.value)
                .filter(|writer| writer.kind() == Kind::Clamp && !group.copied.contains_key(&member.value));
            let ceiling = clamp
                .and_then(|clamp| network.clamp_bounds(clamp))
                .map(|bounds| bounds.max)
                .filter(|&max| max < f32::MAX);
            let Some((ceiling, model)) = ceiling.zip(sensitivities.range(member.value)) else { continue };
            let least = least_factors.get_or_insert_with(|| vec![0.0; group.variables]);
            // Where the tensor stays float, nothing else would clip it, so it gets the headroom of a finer scheme.
            let scheme = if plan.stored.contains_key(&member.value) { Scheme::QAsymmU8 } else { Scheme::QAsymmU16 };
            for (&variable, [_, limit], largest) in izip!(&member.variables, model.own_limits(scheme), model.largest())
            {
                least[variable] = least[variable].max(limit.max(largest) / ceiling);
            }
        }
        let restored =
            group.outsiders.iter().filter_map(|(node, slot)| node.input(*slot)).chain(group.outputs.iter().copied());
        let gates = group.outsiders.iter().filter(|(node, _)| ranges::gate_span(node).is_some());
        let writes_floats = |(node, _): &(&Node, ValueId)| {
            let is_dense =
                plan.layers.get(&node.id).is_some_and(|layer| layer.linear.window.is_none()) && node.domain.is_empty();
            node.output(0).filter(|output| is_dense && !plan.stored.contains_key(output))
        };
        let can_bypass = group.members.len() == 1 && group.copied.len() == 1 && group.variables >= 32 * BYPASSED;
        Self {
            group,
            tensors: group.members.iter().filter_map(tensor).collect(),
            sinks: group.sinks.iter().filter_map(noise).collect(),
            sources: group.sources.iter().filter(has_one_scale).filter_map(noise).collect(),
            least_factors,
            factor_codes: gates
                .filter_map(|(gate, _)| plan.compute(gate).scheme())
                .map(|scheme| if scheme == Scheme::QSymmS8 { 127.0 } else { 255.0 })
                .next(),
            multiplied: restored.unique().chain(group.copied.keys().copied()).collect(),
            bypassed: group
                .sinks
                .iter()
                .map(writes_floats)
                .collect::<Option<_>>()
                .filter(|_| can_bypass)
                .unwrap_or_default(),
        }
    }

    fn error(&self, factors: &[f32]) -> f32 {
        let of_tensor = |tensor: &Tensor<'_>| {
            let (model, own) = (tensor.model, tensor.member.factors(factors));
            let range = model.best(tensor.scheme, Some(&own));
            if tensor.is_runtime {
                model.runtime_error(Some(&own))
            } else {
                model.error(tensor.scheme, range, Some(&own))
            }
        };
        let sinks = self.sinks.iter().map(|(member, noise)| noise.of_inputs(&member.factors(factors)));
        let sources = self.sources.iter().map(|(member, noise)| noise.of_outputs(&member.factors(factors)));
        Some(self.tensors.iter().map(of_tensor).chain(sinks).chain(sources).sum::<f32>())
            .filter(|error| error.is_finite())
            .unwrap_or(f32::MAX)
    }

    /// Leaving the group alone, and each rewrite that gains on that.
    pub fn solve(&self) -> Vec<Solution> {
        let before = self.error(&vec![1.0; self.group.variables]);
        let mut solutions =
            vec![Solution { factors: None, error: if before < f32::MAX { before } else { 0.0 }, new_work: Vec::new() }];
        let outliers = self.outliers();
        for left_out in [&[][..], &outliers].into_iter().dedup() {
            let scored = self
                .candidates(left_out)
                .into_iter()
                .map(|raw| self.feasible(raw, left_out))
                .map(|factors| (self.error(&factors), factors));
            let best =
                scored.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|(error, _)| *error < (1.0 - LEAST_GAIN) * before);
            // A bypass is a small product and a sum for each layer.
            let bypasses = self.bypassed.iter().chain(&self.bypassed).filter(|_| !left_out.is_empty());
            let new_work = self.multiplied.iter().chain(bypasses).copied().collect();
            solutions.extend(best.map(|(error, factors)| Solution { factors: Some(factors), error, new_work }));
        }
        solutions
    }

    /// The channels where reach times weight is largest: a factor only moves their trouble from one to the other.
    fn outliers(&self) -> Vec<usize> {
        let Some(tensor) = self.tensors.first().filter(|_| !self.bypassed.is_empty()) else { return Vec::new() };
        let mut trouble = vec![0.0; self.group.variables];
        for (_, noise) in &self.sinks {
            izip!(&mut trouble, noise.column_sizes(), &tensor.limits)
                .for_each(|(trouble, size, [below, above])| *trouble += size * below.max(*above));
        }
        (0..trouble.len()).k_largest_by_key(BYPASSED, |&channel| trouble[channel].to_bits()).collect()
    }

    /// Each variable's largest preferred factor. Preferences are first brought to a common level, as only their ratios count.
    fn widest(&self, preferences: &[(&Member, Vec<f32>)], left_out: &[usize]) -> Option<Vec<f32>> {
        let under = |levels: &[f32]| {
            let mut widest = vec![0f32; self.group.variables];
            for ((member, preferred), level) in preferences.iter().zip(levels) {
                izip!(&member.variables, preferred)
                    .for_each(|(&variable, preferred)| widest[variable] = widest[variable].max(preferred / level));
            }
            left_out.iter().for_each(|&variable| widest[variable] = 0.0);
            widest
        };
        let raw = under(&vec![1.0; preferences.len()]);
        let level = |(member, preferred): &(&Member, Vec<f32>)| {
            preferred.iter().sum::<f32>() / member.factors(&raw).iter().sum::<f32>()
        };
        let widest = under(&preferences.iter().map(level).collect_vec());
        let most = widest.iter().copied().fold(0.0, f32::max);
        (most > 0.0 && most.is_finite()).then(|| widest.into_iter().map(|preferred| preferred / most).collect())
    }

    /// Factors run from those that fill the range with every channel to those that suit the weights.
    fn candidates(&self, left_out: &[usize]) -> Vec<Vec<f32>> {
        let filling = |tensor: &Tensor<'a>| {
            let [below, above] = [0, 1].map(|side| tensor.limits.iter().map(|limits| limits[side]).sum::<f32>());
            let shares = if tensor.scheme.is_symmetric() {
                [1.0; 2]
            } else {
                [below, above].map(|side| side / below.max(above))
            };
            (
                tensor.member,
                tensor.limits.iter().map(|limits| (limits[0] / shares[0]).max(limits[1] / shares[1])).collect(),
            )
        };
        let rows = self.sources.iter().map(|(member, noise)| (*member, noise.row_sizes().to_vec()));
        let filled = self.widest(&self.tensors.iter().map(filling).chain(rows).collect_vec(), left_out);
        let balanced = self.widest(
            &self
                .sinks
                .iter()
                .filter(|(_, noise)| !noise.is_indifferent())
                .map(|(member, noise)| (*member, noise.balanced_inputs()))
                .collect_vec(),
            left_out,
        );
        let filled =
            filled.map(|filled| if self.sources.is_empty() { self.tightened(&filled, left_out) } else { filled });
        let powers = |factors: &Vec<f32>| {
            [0.25, 0.5, 0.75, 1.0].map(|exponent| factors.iter().map(|factor| factor.powf(exponent)).collect_vec())
        };
        let mut candidates = filled.iter().chain(&balanced).flat_map(powers).collect_vec();
        if let Some((filled, balanced)) = filled.zip(balanced) {
            let mix =
                |level: f32| izip!(&filled, &balanced).map(|(filled, balanced)| filled.max(level * balanced)).collect();
            candidates.extend([0.03, 0.06, 0.12, 0.2, 0.3, 0.45, 0.7, 1.0].map(mix));
        }
        candidates
    }

    /// Moves the ends of the tensors' ranges against one another, to where the channels that matter most fill them best.
    /// Each variable gets the least factor at which its channels fit all ends.
    fn tightened(&self, start: &[f32], left_out: &[usize]) -> Vec<f32> {
        let channels = |tensor: &'_ Tensor<'a>| {
            izip!(tensor.member.variables.clone(), tensor.limits.clone())
                .filter(|(variable, _)| !left_out.contains(variable))
                .collect_vec()
        };
        let channels = self.tensors.iter().map(channels).collect_vec();
        let end = |channels: &[(usize, [f32; 2])], side: usize| {
            channels.iter().map(|(variable, limits)| limits[side] / start[*variable]).fold(0.0, f32::max)
        };
        let mut ends = channels.iter().map(|channels| [0, 1].map(|side| end(channels, side))).collect_vec();
        let fitting = |ends: &[[f32; 2]]| {
            let mut factors = vec![0f32; start.len()];
            for (channels, ends) in izip!(&channels, ends) {
                let [low, high] = ends.map(|end| end.max(f32::MIN_POSITIVE).recip());
                channels.iter().for_each(|(variable, [below, above])| {
                    factors[*variable] = factors[*variable].max(below * low).max(above * high)
                });
            }
            factors
        };
        let cost = |ends: &[[f32; 2]]| {
            let factors = fitting(ends);
            let of_tensor = |(tensor, [below, above]): (&Tensor<'_>, &[f32; 2])| {
                let width = if tensor.scheme.is_symmetric() { 2.0 * below.max(*above) } else { below + above };
                width
                    * width
                    * izip!(&tensor.member.variables, tensor.model.rounding())
                        .map(|(&variable, cost)| cost * factors[variable].powi(2))
                        .sum::<f32>()
            };
            izip!(&self.tensors, ends).map(of_tensor).sum::<f32>()
        };
        let mut least = cost(&ends);
        let affordable = MOST_TIGHTENING / (channels.iter().map(Vec::len).sum::<usize>() * channels.len()).max(1);
        for change in [2.0f32, 1.4, 1.4, 1.15].into_iter().take(affordable) {
            for (tensor, side, change) in itertools::iproduct!(0..ends.len(), 0..2, [change, change.recip()]) {
                let before = ends[tensor][side];
                ends[tensor][side] *= change;
                match cost(&ends) {
                    lower if lower < 0.999 * least => least = lower,
                    _ => ends[tensor][side] = before,
                }
            }
        }
        let factors = fitting(&ends);
        let most = factors.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        factors.into_iter().map(|factor| factor / most).collect()
    }

    /// The nearest factors that clamps and integer multiplications allow.
    fn feasible(&self, mut factors: Vec<f32>, left_out: &[usize]) -> Vec<f32> {
        // A channel that was zero throughout says nothing of its reach, so it is scaled no more than the smallest other.
        let smallest = factors.iter().copied().filter(|&factor| factor > 0.0).fold(1.0, f32::min);
        factors.iter_mut().for_each(|factor| *factor = factor.max(smallest).max(WIDEST_RATIO.recip()));
        if let Some(least) = &self.least_factors {
            // A channel that reaches the clamp must stay as it is, and no other may be pushed over it.
            let at_clamp = izip!(&factors, least)
                .filter(|(_, least)| **least >= 1.0)
                .map(|(factor, _)| *factor)
                .sorted_by(f32::total_cmp)
                .collect_vec();
            let unit = at_clamp.get(at_clamp.len() / 2).copied().unwrap_or(1.0);
            izip!(&mut factors, least).for_each(|(factor, least)| *factor = (*factor / unit).max(*least).min(1.0));
        }
        for factor in &mut factors {
            *factor = match self.factor_codes {
                Some(codes) => (*factor * codes).ceil() / codes,
                // Eight significant bits lose nothing, and halve a recipe's size.
                None => f32::from_bits((factor.to_bits() + 0xffff) & !0xffff),
            };
        }
        left_out.iter().for_each(|&variable| factors[variable] = f32::INFINITY);
        factors
    }
}
