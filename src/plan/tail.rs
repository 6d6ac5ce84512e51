//! Finds the nodes whose rounding would go straight into a float output.

use std::collections::HashSet;

use super::Context;
use crate::ir::{Kind, Node, NodeId, ValueId};

/// The last layers before each output, and the nodes between them and the output.
///
/// Nothing after them averages their rounding error out, and one 8-bit scale cannot hold an output with a large
/// offset, or with scores beside pixel coordinates.
pub(super) fn find(context: &Context<'_>, scheme_is_named: bool) -> HashSet<NodeId> {
    let (network, wiring) = (context.network, context.wiring);
    let is_layer = |node: &Node| network.linear(node).is_some();
    if context.end_to_end || !context.target.has_float_kernels() || !network.nodes().any(is_layer) {
        return HashSet::new();
    }
    let is_exempt = |node: &Node| {
        let request = context.requests.of(node);
        let is_chosen = request.scheme_is_overridden || context.requests.overridden.contains(&node.id);
        request.calibrated().is_some_and(|scheme| is_chosen || scheme.is_16_bit_integer())
    };
    let feeds_layer =
        upstream(context, network.nodes().filter(|node| is_layer(node) || node.bodies().next().is_some()));

    let mut tail = HashSet::new();
    let mut pending: Vec<_> = network.entries.iter().flat_map(|&entry| network[entry].outputs.clone()).collect();
    while let Some(value) = pending.pop() {
        let Some(node) = wiring.writer(value).filter(|node| node.kind() != Kind::Shape && !is_exempt(node)) else {
            continue;
        };
        if !tail.insert(node.id) || is_layer(node) {
            continue;
        }
        if matches!(node.op.as_str(), "If" | "IF") {
            pending.extend(node.bodies().flat_map(|branch| &network[branch].outputs));
        }
        // Of several operands, one that later layers read too is a skip connection. Following it would reach far back.
        let computed: Vec<_> = node.input_values().filter(|&input| network[input].constant.is_none()).collect();
        pending.extend(computed.iter().filter(|input| computed.len() == 1 || !feeds_layer.contains(input)));
    }
    // A pipeline that names an integer scheme must get some integer kernel.
    let layers: Vec<_> = network.nodes().filter(|node| is_layer(node)).collect();
    if scheme_is_named && layers.iter().all(|layer| tail.contains(&layer.id)) {
        for layer in layers {
            tail.remove(&layer.id);
        }
    }
    tail
}

/// The values whose elements, not just their shapes, the nodes depend on.
fn upstream<'a>(context: &Context<'a>, nodes: impl Iterator<Item = &'a Node>) -> HashSet<ValueId> {
    let mut pending: Vec<_> = nodes.flat_map(Node::input_values).collect();
    let mut found = HashSet::new();
    while let Some(value) = pending.pop() {
        if found.insert(value) {
            let writer = context.wiring.writer(value).filter(|writer| writer.kind() != Kind::Shape);
            pending.extend(writer.into_iter().flat_map(Node::input_values));
        }
    }
    found
}
