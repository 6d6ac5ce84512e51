//! Float16 as TFLite has it: constants are stored in half precision, and a delegate may compute in it.

use std::collections::{HashMap, HashSet};

use super::derive;
use crate::format::tflite::{is_state, make_node};
use crate::ir::{GraphId, Network, Node, ValueId};
use crate::plan::{Compute, Plan};
use crate::tensor::DType;

pub fn convert(network: &mut Network, plan: &Plan) {
    let is_half = |node: &Node| plan.compute(node) == Compute::Half;
    if !network.nodes().any(is_half) {
        return;
    }
    for graph in network.live_graphs() {
        let mut widened = HashMap::new();
        for mut node in std::mem::take(&mut network[graph].nodes) {
            if is_half(&node) {
                for input in node.inputs.iter_mut().flatten() {
                    *input = *widened.entry(*input).or_insert_with(|| through_half(network, graph, *input));
                }
            }
            network[graph].nodes.push(node);
        }
    }
    if !plan.preserve_type {
        network.entries.clone().into_iter().for_each(|entry| narrow_ends(network, entry));
    }
}

/// What stands for a value once it is stored in half precision, if it is a float32 constant.
fn through_half(network: &mut Network, graph: GraphId, value: ValueId) -> ValueId {
    let constant = network[value].constant.as_ref().filter(|_| network[value].is_f32() && !is_state(&network[value]));
    let Some(halves) = constant.and_then(|constant| constant.cast(DType::F16)) else { return value };
    let stored = network.add_constant(network[value].name.clone(), halves);
    let floats = derive(network, stored, "dequantized", DType::F32);
    let node = make_node(network, "DEQUANTIZE", &[stored], &[floats]);
    network[graph].nodes.push(node);
    floats
}

/// Makes float16 of an entry's float32 inputs and outputs, except those that an operator keeps float32.
fn narrow_ends(network: &mut Network, entry: GraphId) {
    let keeps_f32 = |node: &&Node| node.operator().is_some_and(|operator| operator.f32_outputs);
    let kept: HashSet<_> = network[entry].nodes.iter().filter(keeps_f32).flat_map(Node::output_values).collect();
    let (mut halves, mut before, mut after) = (HashMap::new(), Vec::new(), Vec::new());
    let mut narrow = |network: &mut Network, end: ValueId, is_input: bool| {
        if !network[end].is_f32() || kept.contains(&end) {
            return end;
        }
        *halves.entry(end).or_insert_with(|| {
            let half = derive(network, end, "half", DType::F16);
            network.hand_over_name(end, half, "float");
            match is_input {
                true => before.push(make_node(network, "CAST", &[half], &[end])),
                false => after.push(make_node(network, "CAST", &[end], &[half])),
            }
            half
        })
    };
    network[entry].inputs = network[entry].inputs.clone().into_iter().map(|end| narrow(network, end, true)).collect();
    network[entry].outputs =
        network[entry].outputs.clone().into_iter().map(|end| narrow(network, end, false)).collect();
    network[entry].nodes.splice(0..0, before);
    network[entry].nodes.append(&mut after);
}
