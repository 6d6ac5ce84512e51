//! Writes down what a run decided and measured.

mod lines;
mod settings;

use std::collections::{BTreeSet, HashSet};

use itertools::Itertools;

use super::Optimized;
use super::quantize::Attempt;
use super::refine::Refined;
use crate::calibrate::Statistics;
use crate::ir::{Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::plan::{Compute, EncodingId, Plan};
use crate::record::{RangeRecord, Record};
use crate::target::BiasType;
use lines::Account;

/// A tensor that is stored in fewer bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stored {
    Encoded(ValueId, EncodingId),
    Weights(NodeId),
    Bias(NodeId),
}

/// Every such tensor in graph order, with the node that it goes with.
fn stored<'a>(network: &'a Network, plan: &'a Plan) -> impl Iterator<Item = (Stored, Option<&'a Node>)> {
    let wiring = Wiring::new(network);
    let kept = move |value: ValueId| {
        plan.stored.get(&value).filter(|_| !plan.absorbed.contains_key(&value)).map(|&id| Stored::Encoded(value, id))
    };
    let inputs = network
        .entries
        .iter()
        .flat_map(|&entry| &network[entry].inputs)
        .filter_map(move |&input| Some((kept(input)?, None)));
    let of_node = move |node: &'a Node| {
        let read = |(slot, value): (usize, ValueId)| {
            let id = plan.reads.get(&(node.id, slot)).filter(|_| !plan.absorbed.contains_key(&value))?;
            Some((
                Stored::Encoded(value, *id),
                if network[value].constant.is_some() { Some(node) } else { wiring.writer(value) },
            ))
        };
        let layer = plan.layers.get(&node.id);
        let bias = layer.filter(|layer| layer.bias_type != BiasType::Float32).map(|_| Stored::Bias(node.id));
        let own = layer
            .map(|_| Stored::Weights(node.id))
            .into_iter()
            .chain(bias)
            .chain(node.output_values().filter_map(kept));
        node.data_inputs().filter_map(read).chain(own.map(|stored| (stored, Some(node)))).collect_vec()
    };
    inputs.chain(network.nodes().flat_map(of_node)).unique_by(|(stored, _)| *stored)
}

/// The value that shows a node's work: its output after any bias and absorbed clamp.
fn result(wiring: &Wiring<'_>, plan: &Plan, node: &Node) -> Option<(ValueId, Option<EncodingId>)> {
    let mut value = node.output(0)?;
    if plan.layers.get(&node.id).and_then(|layer| layer.bias_site).is_some_and(|(adder, _)| adder != node.id) {
        value = wiring.sole_reader(value)?.0.output(0)?;
    }
    let value = plan.absorbed.get(&value).copied().unwrap_or(value);
    Some((value, plan.stored.get(&value).copied()))
}

/// The activations whose errors the account gives.
pub(super) fn watched(network: &Network, plan: &Plan) -> Vec<(ValueId, Option<EncodingId>)> {
    let wiring = Wiring::new(network);
    let of_stored = |(stored, node): (Stored, Option<&Node>)| match stored {
        Stored::Encoded(value, id) => network[value].constant.is_none().then_some((value, Some(id))),
        _ => result(&wiring, plan, node?),
    };
    let halves = network.nodes().filter(|node| plan.compute(node) == Compute::Half && node.kind() == Kind::Weighted);
    let halves = halves.filter_map(|node| result(&wiring, plan, node));
    stored(network, plan).filter_map(of_stored).chain(halves).collect::<BTreeSet<_>>().into_iter().collect()
}

/// A weighted node's multiplications per sample or, where no shapes were measured, its weights.
pub(super) fn work(network: &Network, node: &Node, statistics: Option<&Statistics>) -> f64 {
    let measured =
        |value: Option<ValueId>| statistics.and_then(|all| all.get(value?).map(|one| (one, all.samples as f64)));
    match (network.linear(node), measured(node.output(0))) {
        (Some(linear), Some((output, samples))) => {
            output.elements as f64 / samples
                * (linear.columns() / if linear.is_transposed() { linear.groups() } else { 1 }) as f64
        }
        (Some(linear), None) => (linear.rows() * linear.columns()) as f64,
        (None, Some((output, samples))) if node.kind() == Kind::Weighted => {
            output.elements as f64 / samples * measured(node.input(0)).map_or(1, |(input, _)| input.width) as f64
        }
        _ => 0.0,
    }
}

/// The account of a plan, with its numbers if it has been solved.
pub(super) fn planned(
    optimized: &Optimized,
    network: &Network,
    plan: &Plan,
    solved: Option<(&Refined, &Attempt)>,
) -> Record {
    let account = Account { optimized, network, wiring: Wiring::new(network), plan, solved };
    let statistics = solved.and_then(|(refined, _)| refined.statistics.as_ref());
    let unfused = network.nodes().filter(|node| account.is_unfused(node)).collect_vec();
    let unfused_ids: HashSet<_> = unfused.iter().map(|node| node.id).collect();
    let is_integer = |node: &&Node| {
        matches!(plan.compute(node), Compute::Integer(_) | Compute::Runtime) && !unfused_ids.contains(&node.id)
    };
    let work = |node| work(network, node, statistics);
    let total: f64 = network.nodes().map(work).sum();
    let mut notes = Vec::new();
    if let Some(first) = unfused.first() {
        notes.push(format!(
            "The target `{}` will run {} of the layers in float kernels, `{}` first: the values are right, but there is no \
             speed to gain. Its integer kernels take every layer in {}.",
            optimized.target.name,
            unfused.len(),
            network.label(first),
            optimized.target.schemes[0],
        ));
    }
    Record {
        settings: settings::listed(optimized, !plan.encodings.is_empty()),
        rewrites: optimized.rewrites.clone(),
        nodes: network.nodes().filter_map(|node| account.node(node)).collect(),
        tensors: stored(network, plan).filter_map(|(stored, node)| account.tensor(stored, node)).collect(),
        integer_share: if total > 0.0 {
            network.nodes().filter(is_integer).map(work).sum::<f64>() / total + 0.0
        } else {
            0.0
        },
        notes,
        ..Record::default()
    }
}

pub(super) fn measured(refined: &Refined, attempt: &Attempt) -> Record {
    let (network, plan) = (&refined.network, &attempt.plan);
    let mut record = planned(&refined.optimized, network, plan, Some((refined, attempt)));
    let inputs = network.entries.iter().flat_map(|&entry| network[entry].inputs.clone());
    let activations =
        inputs.chain(network.nodes().flat_map(Node::output_values)).filter(|&v| network[v].is_f32()).collect_vec();
    let statistics = refined.statistics.as_ref();
    let range = |&value: &ValueId| {
        let (range, origin) = match (plan.pins.get(&value), &refined.table) {
            (Some(pin), _) => (pin.range, format!("override {}", pin.index + 1)),
            (None, Some(table)) => (*table.get(&value)?, "static".to_owned()),
            (None, None) => (statistics?.extent(value)?, "measured".to_owned()),
        };
        Some(RangeRecord { tensor: network[value].name.clone(), range, origin })
    };
    record.ranges = activations.iter().filter_map(range).collect();
    let is_non_finite =
        |value: &&ValueId| statistics.and_then(|all| all.get(**value)).is_some_and(|one| one.extent.non_finite);
    let non_finite =
        activations.iter().filter(is_non_finite).map(|&value| format!("`{}`", network[value].name)).collect_vec();
    if !non_finite.is_empty() {
        let more = if non_finite.len() > 3 { " and others" } else { "" };
        record.notes.push(format!(
            "Non-finite values (NaN or infinity) in {}{more} were left out of the ranges.",
            non_finite.iter().take(3).join(", ")
        ));
    }
    if refined.optimized.settings.quantize.methods().changes_weights() && !attempt.had_samples {
        record.notes.push(
            "Weights were rounded to nearest: the other methods need calibration samples and the dynamic strategy."
                .to_owned(),
        );
    }
    if !plan.quantizes_anything() {
        record.notes.push("Nothing is quantized: every node stays float.".to_owned());
    }
    record.notes.extend(refined.reference.as_ref().and_then(|reference| reference.note.clone()));
    Record { accuracy: attempt.accuracy.clone(), ..record }
}
