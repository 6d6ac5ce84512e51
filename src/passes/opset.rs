//! Raises the version of ONNX's operator set, rewriting each node whose form or meaning changed on the way.

mod resize;
mod steps;
#[cfg(test)]
mod tests;

use std::mem;

use crate::error::{Error, Result};
use crate::format::onnx::infer_types;
use crate::ir::{Attribute, Format, Network, Node, Value, ValueId, Wiring};
use crate::passes::Rewrite;
use crate::tensor::{DType, Tensor};

const OLDEST: i64 = 7;

/// Does nothing to a network that is new enough already, or is not ONNX.
pub fn upgrade_opset(network: &mut Network, at_least: i64) -> Result<Option<Rewrite>> {
    let from = network.opset();
    // ONNX's checker refuses the first version of this operator, so no output may keep it.
    let is_withdrawn = (18..21).contains(&from) && network.nodes().any(|node| node.is("GroupNormalization"));
    let at_least = if is_withdrawn { at_least.max(21) } else { at_least };
    if network.format != Format::Onnx || from >= at_least {
        return Ok(None);
    }
    if from < OLDEST && network.nodes().any(|node| node.domain.is_empty()) {
        return Err(Error::new(format!("the network uses ONNX opset {from}, and the oldest supported is {OLDEST}"))
            .with_help("export it again with a newer opset, or raise it with `onnx.version_converter`"));
    }
    let wiring = Wiring::new(network);
    let is_used = |value| wiring.is_output(value) || !wiring.readers(value).is_empty();
    let used: Vec<_> = (0..network.values.len()).map(ValueId).map(is_used).collect();
    let mut changed = Vec::new();
    for graph in network.live_graphs() {
        let mut nodes = Vec::new();
        for mut node in mem::take(&mut network[graph].nodes) {
            let label = network.label(&node).to_owned();
            let mut site =
                Site { network, used: &used, label, target: at_least, before: Vec::new(), after: Vec::new() };
            if site.upgrade(&mut node, from)? {
                changed.push(site.label);
            }
            nodes.extend(site.before.into_iter().chain([node]).chain(site.after));
        }
        network[graph].nodes = nodes;
    }
    network.opsets.insert(String::new(), at_least);
    infer_types(network);
    Ok(Some(Rewrite { pass: format!("upgrade-opset {from} to {at_least}"), nodes: changed }))
}

/// One node that is being upgraded, and the nodes added around it, which must be valid in the target version.
struct Site<'a> {
    network: &'a mut Network,
    used: &'a [bool],
    label: String,
    target: i64,
    before: Vec<Node>,
    after: Vec<Node>,
}

impl Site<'_> {
    /// Returns whether any step concerned the node.
    fn upgrade(&mut self, node: &mut Node, from: i64) -> Result<bool> {
        let mut changed = false;
        for &(version, operators, step) in steps::STEPS {
            if from < version && version <= self.target && operators.iter().any(|op| node.is(op)) {
                let op = node.op.clone();
                step(self, node).map_err(|cause| {
                    Error::new(format!("cannot raise {op} `{}` from opset {from} to {version}: {cause}", self.label))
                        .with_help(format!("export the network again with opset {} or later", self.target))
                })?;
                changed = true;
            }
        }
        Ok(changed)
    }

    fn constant(&mut self, role: &str, tensor: Tensor) -> ValueId {
        self.network.add_constant(format!("{}/{role}", self.label), tensor)
    }

    /// A constant in the float type that the node works in.
    fn float_constant(&mut self, node: &Node, role: &str, tensor: Tensor) -> ValueId {
        let dtype = [node.input(0), node.output(0)].into_iter().find_map(|value| self.network[value?].dtype);
        self.constant(role, dtype.and_then(|dtype| tensor.cast(dtype)).unwrap_or(tensor))
    }

    /// A value whose type is left to inference.
    fn value(&mut self, role: &str) -> ValueId {
        self.network.add_value(Value { name: format!("{}/{role}", self.label), ..Value::default() })
    }

    /// Adds a node in front, and returns its result.
    fn compute(&mut self, role: &str, op: &str, inputs: &[ValueId], attributes: &[(&str, i64)]) -> ValueId {
        let result = self.value(role);
        let node = self.network.make_node(op, inputs, &[result]);
        self.before.push(attributes.iter().fold(node, |node, &(name, value)| node.with(name, Attribute::Int(value))));
        result
    }

    /// Passes one of the node's outputs through a new node, whose further inputs are `others`.
    fn follow(&mut self, node: &mut Node, slot: usize, op: &str, others: &[ValueId]) -> Option<&mut Node> {
        let (output, raw) = (node.output(slot)?, self.value("raw"));
        node.outputs[slot] = Some(raw);
        node.name.clone_from(&self.label);
        self.after.push(self.network.make_node(op, &[&[raw], others].concat(), &[output]));
        self.after.last_mut()
    }

    /// Turns an attribute into a constant input. An empty list counts as absent.
    fn move_to_input(&mut self, node: &mut Node, name: &str, slot: usize) {
        let constant = match node.remove_attribute(name) {
            Some(Attribute::Int(value)) => self.constant(name, Tensor::vector(vec![value])),
            Some(Attribute::Ints(values)) if !values.is_empty() => self.constant(name, Tensor::vector(values)),
            Some(Attribute::Float(value)) => self.float_constant(node, name, Tensor::scalar(value)),
            Some(Attribute::Floats(values)) => self.constant(name, Tensor::vector(values)),
            _ => return,
        };
        node.set_input(slot, constant);
    }

    fn dtype(&self, value: ValueId) -> DType {
        self.network[value].dtype.unwrap_or(DType::F32)
    }
}

/// The input in a slot that the operator requires.
fn required(node: &Node, slot: usize) -> Result<ValueId> {
    node.input(slot).ok_or_else(|| Error::new(format!("its input {slot} is missing")))
}
