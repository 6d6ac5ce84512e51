//! Fused activations, as nodes of their own and back.

use super::make_node;
use super::options::{FUSED_ACTIVATION, takes_fused_activation};
use crate::ir::{Attribute, Network, Node, NodeId, Value, Wiring};

/// The activations that every runtime applies, with their codes.
const FUSIBLE: [(i64, &str); 3] = [(1, "RELU"), (2, "RELU_N1_TO_1"), (3, "RELU6")];

/// Takes the activation out of a float node, and returns the node to run after it.
pub fn split(network: &mut Network, node: &mut Node) -> Option<Node> {
    let code = node.int(FUSED_ACTIVATION)?;
    let (_, op) = FUSIBLE.into_iter().find(|&(known, _)| known == code)?;
    let output = node.output(0).filter(|&output| network[output].is_f32())?;
    node.name = network[output].name.clone();
    let before = network.add_value(Value { name: format!("{}/before_{op}", node.name), ..network[output].clone() });
    node.outputs[0] = Some(before);
    node.set_attribute(FUSED_ACTIVATION, Attribute::Int(0));
    Some(make_node(network, op, &[before], &[output]))
}

/// The node that does the work of `node` and of the `activation` after it, if one operator can.
pub fn fuse(node: &Node, activation: &Node) -> Option<Node> {
    let (code, _) = FUSIBLE.into_iter().find(|&(_, op)| op == activation.op)?;
    // Runtimes from before 2023 ignore the activation of a transposed convolution.
    let free =
        takes_fused_activation(&node.op) && node.op != "TRANSPOSE_CONV" && node.int(FUSED_ACTIVATION).unwrap_or(0) == 0;
    free.then(|| {
        Node { outputs: activation.outputs.clone(), ..node.clone() }.with(FUSED_ACTIVATION, Attribute::Int(code))
    })
}

/// A graph's nodes, with every float activation fused that can be.
pub fn fused(network: &Network, wiring: &Wiring<'_>, nodes: &[Node]) -> Vec<Node> {
    let mut absorbed = std::collections::HashSet::<NodeId>::new();
    let mut result = Vec::with_capacity(nodes.len());
    for node in nodes {
        let float_output = node.output(0).filter(|&output| network[output].is_f32());
        let reader = float_output.and_then(|output| wiring.sole_reader(output));
        if let Some((reader, _)) = reader
            && let Some(both) = fuse(node, reader)
        {
            absorbed.insert(reader.id);
            result.push(both);
        } else if !absorbed.contains(&node.id) {
            result.push(node.clone());
        }
    }
    result
}
