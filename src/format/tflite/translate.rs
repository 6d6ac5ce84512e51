//! TFLite's operators restated as ONNX's, for the executor.

mod arithmetic;
mod control;
mod movement;
mod sequences;
mod stored;
mod windows;

use std::collections::{HashMap, HashSet};

use crate::error::Result;
use crate::ir::{Attribute, Format, Graph, Kind, Network, Node, NodeId, TFLITE_DOMAIN, Value, ValueId};
use crate::tensor::{DType, Tensor};

/// The first with Gelu.
const OPSET: i64 = 20;
/// Bodies are copied for each caller, which nesting could multiply without bound.
const MOST_NODES: usize = 1 << 21;

/// A network that the executor can run, in which every value keeps its id, shape and element order.
///
/// Linear layers that are not transposed stay as they are, and so does what cannot be restated. Where
/// no layer depends on such an operator, it is left out and the values that it reads become outputs.
pub fn executable(network: &Network) -> Result<Network> {
    let mut result = network.clone();
    result.format = Format::Onnx;
    result.opsets.insert(String::new(), OPSET);
    let (nodes, complex, handles, variables) = Default::default();
    let mut translator = Translator { network: result, nodes, complex, handles, variables, room: MOST_NODES };
    let mut entries = Vec::new();
    for &entry in &network.entries {
        let mut graph = Graph { nodes: Vec::new(), ..network[entry].clone() };
        translator.variables.retain(|_, held| translator.network[*held].constant.is_some());
        let mut beyond_reach = Tail::default();
        for node in &network[entry].nodes {
            if beyond_reach.feeds(node) || !translator.translate(node) {
                beyond_reach.add(node);
            }
        }
        graph.nodes = std::mem::take(&mut translator.nodes);
        if beyond_reach.nodes.iter().any(|node| node.kind() == Kind::Weighted) {
            // The executor names the operators that it cannot run.
            beyond_reach.nodes.iter().for_each(|node| translator.translate_or_keep(node));
            graph.nodes.append(&mut translator.nodes);
        } else {
            graph.outputs.retain(|output| !beyond_reach.values.contains(output));
            graph.outputs.extend(beyond_reach.float_inputs(network));
        }
        entries.push((entry, graph));
    }
    for (entry, graph) in entries {
        translator.network[entry] = graph;
    }
    Ok(translator.network)
}

/// The nodes that keep [`executable`]'s result from running.
pub fn unrunnable(network: &Network) -> Result<HashSet<NodeId>> {
    let restated = executable(network)?;
    let is_left =
        |node: &&Node| node.domain == TFLITE_DOMAIN && restated.linear(node).is_none_or(|l| l.is_transposed());
    Ok(restated.nodes().filter(is_left).map(|node| node.id).collect())
}

/// The nodes that cannot be restated, and those that depend on them.
#[derive(Default)]
struct Tail<'a> {
    nodes: Vec<&'a Node>,
    values: HashSet<ValueId>,
}

impl<'a> Tail<'a> {
    fn feeds(&self, node: &Node) -> bool {
        node.input_values().any(|input| self.values.contains(&input))
    }

    fn add(&mut self, node: &'a Node) {
        self.nodes.push(node);
        self.values.extend(node.output_values());
    }

    /// One for each slot, so that a simulation's list lines up with the float network's.
    fn float_inputs(&self, network: &Network) -> impl Iterator<Item = ValueId> {
        let inputs = self.nodes.iter().flat_map(|node| node.input_values());
        inputs.filter(|input| {
            !self.values.contains(input) && network[*input].is_f32() && network[*input].constant.is_none()
        })
    }
}

/// A rule gives the values that hold a node's results, or `None` if it cannot restate the node.
type Results = Option<Vec<ValueId>>;

struct Translator {
    network: Network,
    /// The graph that is being written.
    nodes: Vec<Node>,
    /// The real and imaginary part of each complex value.
    complex: HashMap<ValueId, [ValueId; 2]>,
    /// The name of the resource variable that each handle stands for, and what each holds so far.
    handles: HashMap<ValueId, String>,
    variables: HashMap<String, ValueId>,
    room: usize,
}

impl Translator {
    fn translate_or_keep(&mut self, node: &Node) {
        if !self.translate(node) {
            self.nodes.push(node.clone());
        }
    }

    /// Appends nodes that write what `node` does. Says whether it could.
    fn translate(&mut self, node: &Node) -> bool {
        let linear = self.network.linear(node).filter(|linear| !linear.is_transposed());
        if node.domain != TFLITE_DOMAIN || linear.is_some_and(|_| self.keeps_own_shape(node)) {
            self.nodes.push(node.clone());
            return true;
        }
        let start = self.nodes.len();
        let rules: &[fn(&mut Self, &Node) -> Results] =
            match node.input_values().chain(node.output_values()).any(|value| self.holds_codes(value)) {
                true => &[Self::on_codes],
                false => {
                    &[Self::sequence, Self::window, Self::arithmetic, Self::movement, Self::control, Self::variable]
                }
            };
        let results = rules.iter().find_map(|rule| {
            self.nodes.truncate(start);
            rule(self, node)
        });
        self.room = self.room.saturating_sub(self.nodes.len() - start);
        let Some(results) = results.filter(|results| results.is_empty() || results.len() == node.outputs.len()) else {
            self.nodes.truncate(start);
            return false;
        };
        for (result, output) in results.into_iter().zip(&node.outputs) {
            let Some(output) = *output else { continue };
            match self.nodes[start..].last_mut() {
                Some(last) if last.outputs == [Some(result)] && node.outputs.len() == 1 => {
                    last.outputs[0] = Some(output)
                }
                _ => self.copy(result, output),
            }
        }
        if let Some(first) = self.nodes.get_mut(start) {
            first.id = node.id;
        }
        let label = self.network.label(node);
        self.nodes[start..].iter_mut().for_each(|part| part.name = label.to_owned());
        true
    }

    fn copy(&mut self, from: ValueId, to: ValueId) {
        self.nodes.push(self.network.make_node("Identity", &[from], &[to]));
    }

    fn value(&mut self, dtype: DType) -> ValueId {
        self.network.add_value(Value::new(format!("translated_{}", self.network.values.len()), dtype))
    }

    fn dtype(&self, value: ValueId) -> DType {
        self.network[value].dtype.unwrap_or(DType::F32)
    }

    /// Appends a node with one result of the given type.
    fn typed(&mut self, dtype: DType, op: &str, inputs: &[ValueId], attributes: &[(&str, Attribute)]) -> ValueId {
        let output = self.value(dtype);
        let node = self.network.make_node(op, inputs, &[output]);
        self.nodes.push(attributes.iter().fold(node, |node, (name, value)| node.with(name, value.clone())));
        output
    }

    /// Appends a node whose result has the type of its first input.
    fn with(&mut self, op: &str, inputs: &[ValueId], attributes: &[(&str, Attribute)]) -> ValueId {
        self.typed(self.dtype(inputs[0]), op, inputs, attributes)
    }

    fn op(&mut self, op: &str, inputs: &[ValueId]) -> ValueId {
        self.with(op, inputs, &[])
    }

    fn along(&mut self, op: &str, inputs: &[ValueId], axis: i64) -> ValueId {
        self.with(op, inputs, &[("axis", Attribute::Int(axis))])
    }

    /// Appends a node whose second input is a constant list, such as a shape or axes.
    fn listed(&mut self, op: &str, input: ValueId, list: &[i64]) -> ValueId {
        let list = self.list(list);
        self.op(op, &[input, list])
    }

    fn transposed(&mut self, input: ValueId, axes: &[i64]) -> ValueId {
        self.with("Transpose", &[input], &[("perm", Attribute::Ints(axes.to_vec()))])
    }

    fn cast(&mut self, input: ValueId, dtype: DType) -> ValueId {
        if self.dtype(input) == dtype {
            return input;
        }
        match self.network[input].constant.as_ref().and_then(|constant| constant.cast(dtype)) {
            Some(constant) => self.constant(constant),
            None => {
                self.typed(dtype, "Cast", &[input], &[("to", Attribute::Int(crate::format::onnx::dtype_code(dtype)))])
            }
        }
    }

    fn constant(&mut self, tensor: Tensor) -> ValueId {
        self.network.add_constant(format!("translated_{}", self.network.values.len()), tensor)
    }

    fn list(&mut self, values: &[i64]) -> ValueId {
        self.constant(Tensor::vector(values.to_vec()))
    }

    fn number(&mut self, value: f32) -> ValueId {
        self.constant(Tensor::scalar(value))
    }

    /// An input of shapes or indices, in the type that ONNX wants for them.
    fn index_input(&mut self, node: &Node, slot: usize) -> Option<ValueId> {
        Some(self.cast(node.input(slot)?, DType::I64))
    }

    fn constant_ints(&self, node: &Node, slot: usize) -> Option<Vec<i64>> {
        self.network.constant_input(node, slot).map(Tensor::to_i64)
    }

    fn constant_int(&self, node: &Node, slot: usize) -> Option<i64> {
        self.constant_ints(node, slot)?.first().copied()
    }

    fn size(&self, value: ValueId, axis: usize) -> Option<i64> {
        i32::try_from(self.network[value].shape.as_ref()?.get(axis)?.fixed()?).ok().map(i64::from)
    }
}

fn is_set(node: &Node, option: &str) -> bool {
    node.int(option).unwrap_or(0) != 0
}
