//! Channel scaling: divides each channel of an activation by a factor that the layers around it absorb,
//! so that small channels get more codes. The float network's outputs stay as they were.
//!
//! Cross-layer equalization, SmoothQuant and scaling through gated activations are all this one rewrite.

mod apply;
mod factors;
mod groups;
#[cfg(test)]
mod tests;
mod weight_noise;

use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::calibrate::{Axes, Statistics};
use crate::cost::Sizes;
use crate::ir::{Network, Node, NodeId, ValueId, Wiring};
use crate::plan::{Plan, ranges};
use crate::sensitivity::Sensitivities;
use crate::target::Target;
use factors::Problem;
use groups::Group;

/// A new node is added if, for each percent of time that it takes, it removes this many percent of the error.
const ERROR_PER_TIME: f32 = 1.0;
/// A layer does this many multiplications in the time that an elementwise node takes for one element.
const PRODUCTS_PER_ELEMENT: f64 = 40.0;

/// The edits that scale a network's channels. Each names its factors by their position in `factors`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scaling {
    /// An infinite factor takes its channel out of a tensor, to pass the dense layers that read it in floats.
    factors: Vec<Vec<f32>>,
    /// Activations that are divided where they are computed.
    divided: Vec<(ValueId, usize)>,
    /// Layers whose columns are multiplied and whose rows are divided.
    layers: BTreeMap<NodeId, LayerFactors>,
    /// Constants with one element per channel, by the node and slot that read them.
    constants: Vec<((NodeId, usize), usize)>,
    multiplications: Vec<Multiplication>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct LayerFactors {
    inputs: Option<usize>,
    outputs: Option<usize>,
}

/// A new Mul node, which gives some readers a divided copy of a value, or the true values of a divided one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Multiplication {
    value: ValueId,
    factors: usize,
    restores: bool,
    /// The axes that follow the channels.
    inner_axes: usize,
    readers: Vec<(NodeId, usize)>,
    /// Its result takes the value's place among the network's outputs.
    is_output: bool,
    /// It may run in integers, since only a gate reads it.
    feeds_gate: bool,
}

/// What is known of the float network and of how it will be quantized.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub network: &'a Network,
    pub plan: &'a Plan,
    pub target: &'a Target,
    pub axes: &'a Axes,
    pub statistics: &'a Statistics,
    pub sensitivities: &'a Sensitivities,
    pub corrects_bias: bool,
}

impl Scaling {
    /// Scales the channels where that is predicted to lower the outputs' error. `None` if it is nowhere.
    pub fn choose(context: Context<'_>) -> Option<Self> {
        let wiring = Wiring::new(context.network);
        let groups = groups::find(context, &wiring);
        let solutions: Vec<_> = groups.par_iter().map(|group| Problem::new(context, &wiring, group).solve()).collect();
        let least =
            |solution: &Vec<factors::Solution>| solution.iter().map(|one| one.error).fold(f32::INFINITY, f32::min);
        let sizes = Sizes::measured(context.network, context.statistics);
        let elements_of = |node: &Node| {
            sizes.products(context.network, node) / PRODUCTS_PER_ELEMENT
                + node.output_values().map(|output| sizes.elements(output)).sum::<f64>()
        };
        let time: f64 = context.network.nodes().map(elements_of).sum();
        let per_element = ERROR_PER_TIME * solutions.iter().map(least).sum::<f32>() / time.max(1.0) as f32;

        let mut scaling = Self::default();
        for (group, solutions) in groups.iter().zip(solutions) {
            let price = |solution: &factors::Solution| {
                solution.error
                    + per_element * solution.new_work.iter().map(|&value| sizes.elements(value) as f32).sum::<f32>()
            };
            let best = solutions.into_iter().min_by(|a, b| price(a).total_cmp(&price(b)));
            best.and_then(|best| best.factors).into_iter().for_each(|factors| scaling.add(context, group, &factors));
        }
        (!scaling.factors.is_empty()).then_some(scaling)
    }

    fn add(&mut self, context: Context<'_>, group: &Group<'_>, factors: &[f32]) {
        let first = self.factors.len();
        let mut of_member = BTreeMap::new();
        for member in &group.members {
            let own = member.factors(factors);
            let known = self.factors[first..].iter().rposition(|known| *known == own).map(|position| first + position);
            let position = known.unwrap_or(self.factors.len());
            self.factors.extend(known.is_none().then_some(own));
            of_member.insert(member.value, position);

            let rank = context.statistics.get(member.value).map_or(0, |statistics| statistics.shape.len());
            let inner_axes = rank.saturating_sub(member.axis.position(rank) + 1);
            let mut multiply = |restores, readers: &[&groups::Port<'_>], is_output| {
                let feeds_gate = restores && readers.iter().any(|(reader, _)| ranges::gate_span(reader).is_some());
                let readers = readers.iter().map(|(reader, slot)| (reader.id, *slot)).collect();
                let (value, factors) = (member.value, position);
                self.multiplications.push(Multiplication {
                    value,
                    factors,
                    restores,
                    inner_axes,
                    readers,
                    is_output,
                    feeds_gate,
                });
            };
            let outsiders =
                group.outsiders.iter().filter(|(node, slot)| node.input(*slot) == Some(member.value)).collect_vec();
            if !outsiders.is_empty() || group.outputs.contains(&member.value) {
                multiply(true, &outsiders, group.outputs.contains(&member.value));
            }
            match group.copied.get(&member.value) {
                Some(readers) => multiply(false, &readers.iter().collect_vec(), false),
                None => self.divided.push((member.value, position)),
            }
        }
        for (node, member) in &group.sinks {
            self.layers.entry(node.id).or_default().inputs = Some(of_member[member]);
        }
        for (node, member) in &group.sources {
            self.layers.entry(node.id).or_default().outputs = Some(of_member[member]);
        }
        self.constants
            .extend(group.constants.iter().map(|((node, slot), member)| ((node.id, *slot), of_member[member])));
    }
}
