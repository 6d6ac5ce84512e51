//! Finds the nodes that half precision would break, each with its reason.

mod magnitudes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use super::fusions::{Fusion, Pattern};
use super::{Compute, Context, Decision, Plan, masks};
use crate::ir::{Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::passes::cast_type;
use crate::scheme::{Range, Scheme};

/// Gives half precision to what the target wants in it, and to the network's ends without `preserve-type`.
pub(super) fn assign(context: &Context<'_>, plan: &mut Plan) {
    if context.target.half_fallback && !plan.encodings.is_empty() {
        fall_back_on_half(context, plan);
    }
    let is_requested = context.requests.default.scheme == Scheme::Float16;
    if !plan.preserve_type && (is_requested || plan.nodes.values().any(|decision| decision.compute == Compute::Half)) {
        let (inputs, outputs) = context.boundary();
        let keeps_f32 = |end| context.wiring.writer(end).and_then(Node::operator).is_some_and(|it| it.f32_outputs);
        let ends = inputs.into_iter().chain(outputs);
        plan.half_ends = ends.filter(|&end| !plan.stored.contains_key(&end) && !keeps_f32(end)).collect();
    }
}

/// Float nodes become half ones, except those that the runtime merges into the integer kernel before them: a Cast
/// between the two would prevent that.
fn fall_back_on_half(context: &Context<'_>, plan: &mut Plan) {
    let mut merged: BTreeSet<_> = context.boundary().0.into_iter().collect();
    for node in context.network.nodes() {
        let is_light =
            matches!(node.kind(), Kind::Add | Kind::Sub | Kind::Mul | Kind::Clamp | Kind::Function(_) | Kind::Join)
                || matches!(node.kind(), Kind::Resample | Kind::Average | Kind::Mover | Kind::Reshape);
        let in_gelu = |fusion: &Fusion<'_>| {
            fusion.pattern == Pattern::Gelu && fusion.nodes.iter().any(|inner| inner.id == node.id)
        };
        let follows_layer = context.operands(node).iter().any(|(_, operand)| merged.contains(operand));
        if plan.compute(node).scheme().is_some() || follows_layer && (is_light || context.fusions.iter().any(in_gelu)) {
            merged.extend(context.results(node));
            continue;
        }
        let needs_f32 = context.tail.contains(&node.id)
            || context.domain_limits.contains_key(&node.id)
            || masks::applies_mask(context, node)
            || lacks_half_form(context.network, node).is_some();
        if let Some(decision) = plan.nodes.get_mut(&node.id)
            && decision.compute == Compute::Float
            && context.requests.of(node).calibrated().is_some()
            && !needs_f32
        {
            *decision = Decision { compute: Compute::Half, reason: std::mem::take(&mut decision.reason) };
        }
    }
}

/// The nodes that must stay float32. `extent` gives the measured finite range of an activation, where there is one.
pub fn float32_nodes(network: &Network, extent: &dyn Fn(ValueId) -> Option<Range>) -> BTreeMap<NodeId, String> {
    let wiring = Wiring::new(network);
    let handles_floats = |node: &&Node| interface(network, node).any(|value| network[value].is_f32());
    let formless = network
        .nodes()
        .filter(handles_floats)
        .filter_map(|node| Some((node.id, lacks_half_form(network, node)?.to_owned())));
    let mut reasons = BTreeMap::new();
    for (node, reason) in formless.chain(magnitudes::risks(network, &wiring, extent)) {
        reasons.entry(node).or_insert(reason);
    }
    for node in exact_arithmetic(network, &wiring) {
        reasons.entry(node).or_insert_with(|| "computes a size or an index, which float16 would round".to_owned());
    }
    reasons
}

/// Why a node cannot be written in float16, whatever its values are.
pub fn lacks_half_form(network: &Network, node: &Node) -> Option<&'static str> {
    match node.operator() {
        None => Some("unknown operator, which may not take float16"),
        Some(operator) if !operator.has_half || operator.kind == Kind::Quantized => Some("has no float16 form"),
        _ if node.bodies().next().is_some() => Some("passes float32 to and from its bodies"),
        // No Cast can be put on a sequence, nor safely on a value of unknown type.
        _ if interface(network, node).any(|value| network[value].dtype.is_none()) => {
            Some("handles a sequence or a value of unknown type")
        }
        _ => None,
    }
}

/// The values whose types go together with a node's: its own inputs and outputs, and those of its bodies.
fn interface<'a>(network: &'a Network, node: &'a Node) -> impl Iterator<Item = ValueId> {
    let of_bodies = node.bodies().flat_map(|body| network[body].inputs.iter().chain(&network[body].outputs));
    node.input_values().chain(node.output_values()).chain(of_bodies.copied())
}

fn only_moves(node: &Node) -> bool {
    matches!(node.kind(), Kind::Mover | Kind::Reshape | Kind::Join | Kind::Lookup)
}

/// The nodes that compute from shapes, or pass on, a float that becomes an integer or a float32 parameter.
///
/// Float16 counts exactly only up to 2048, and an error in a scale changes the shape of a Resize.
fn exact_arithmetic(network: &Network, wiring: &Wiring) -> BTreeSet<NodeId> {
    let mut from_shapes: Vec<_> = network.values.iter().map(|value| value.constant.is_some()).collect();
    let mut pending = Vec::new();
    for node in network.nodes() {
        let reads_only_shapes = node.bodies().next().is_none() && node.input_values().all(|input| from_shapes[input.0]);
        for output in node.output_values() {
            from_shapes[output.0] = reads_only_shapes || node.kind() == Kind::Shape;
        }
        if node.is("Range") || cast_type(node).is_some_and(|dtype| !dtype.is_float()) {
            pending.extend(node.input_values());
        }
        let parameters = node.operator().map_or(&[][..], |operator| operator.f32_inputs);
        pending.extend(parameters.iter().filter_map(|&slot| node.input(slot)));
    }
    let mut exact = BTreeSet::new();
    while let Some(value) = pending.pop() {
        if let Some(writer) = wiring.writer(value)
            && network[value].is_f32()
            && (from_shapes[value.0] || only_moves(writer) || writer.is("Cast"))
            && exact.insert(writer.id)
        {
            pending.extend(writer.input_values());
        }
    }
    exact
}
