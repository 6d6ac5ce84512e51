//! Works out the types and shapes of values from those of the network's inputs and constants.

mod dtype;
mod shape;

use super::tensor::MAX_RANK;
use super::value::{MAX_SIZE, contained_dtype};
use crate::ir::{Attribute, Dim, GraphId, Network, Node, ValueId};
use crate::tensor::DType;
use dtype::Type;

struct Inference<'a> {
    network: &'a mut Network,
    /// By value.
    types: Vec<Option<Type>>,
    /// By value: whether it is an output of the network with a declared shape, which stands unless it is wrong.
    promised: Vec<bool>,
}

/// Sets the type of every value that can be told, and its shape as far as that is certain.
/// What cannot be told stays as it was.
pub fn infer_types(network: &mut Network) {
    let types = network
        .values
        .iter()
        .map(|value| value.dtype.map(Type::Tensor).or_else(|| contained_dtype(value).map(Type::Container)));
    let mut promised = vec![false; network.values.len()];
    for &output in &network.main().outputs {
        promised[output.0] = network[output].shape.is_some();
    }
    let main = network.entries[0];
    Inference { types: types.collect(), promised, network }.graph(main);
}

impl Inference<'_> {
    fn graph(&mut self, graph: GraphId) {
        let (nodes, opset) = (std::mem::take(&mut self.network[graph].nodes), self.network.opset());
        for node in &nodes {
            for body in node.bodies() {
                self.feed(node, body);
                self.graph(body);
            }
            for (slot, output) in node.outputs.iter().enumerate() {
                let Some(output) = *output else { continue };
                let found = self.returned(node, slot).or_else(|| dtype::of_output(node, slot, &self.types, opset));
                self.set_type(output, found);
                let shape = shape::of_output(self.network, node, slot);
                self.set_shape(output, shape);
            }
        }
        self.network[graph].nodes = nodes;
    }

    fn set_type(&mut self, value: ValueId, found: Option<Type>) {
        if let Some(found) = found {
            self.types[value.0] = Some(found);
            self.network[value].dtype = if let Type::Tensor(dtype) = found { Some(dtype) } else { None };
        }
    }

    fn set_shape(&mut self, value: ValueId, found: Option<Vec<Dim>>) {
        let Some(mut found) = found.filter(|found| found.len() <= MAX_RANK) else { return };
        let shape = &mut self.network[value].shape;
        let earlier = shape.take().filter(|earlier| earlier.len() == found.len()).unwrap_or_default();
        let clash = |(a, b): (&Dim, &Dim)| a.fixed().zip(b.fixed()).is_some_and(|(a, b)| a != b);
        if self.promised[value.0] && earlier.len() == found.len() && !earlier.iter().zip(&found).any(clash) {
            *shape = Some(earlier);
            return;
        }
        for (axis, dim) in found.iter_mut().enumerate() {
            if matches!(*dim, Dim::Unknown) || dim.fixed().is_some_and(|size| size > MAX_SIZE) {
                *dim = earlier.get(axis).cloned().unwrap_or(Dim::Unknown);
            }
        }
        *shape = Some(found);
    }

    /// Gives a body's inputs the types of what its node feeds them.
    fn feed(&mut self, node: &Node, body: GraphId) {
        for (slot, input) in self.network[body].inputs.clone().into_iter().enumerate() {
            let fed = |slot| self.types[node.input(slot)?.0];
            let found = match (node.op.as_str(), slot) {
                _ if !node.domain.is_empty() => None,
                ("Loop", 0) => Some(Type::Tensor(DType::I64)),
                ("Loop", 1) => Some(Type::Tensor(DType::Bool)),
                // The first version of Scan starts with an input that its body does not get.
                ("Scan", _) if self.network.opset() < 9 => fed(slot + 1),
                ("Loop" | "Scan", _) => fed(slot),
                ("SequenceMap", _) => fed(slot).map(|fed| Type::Tensor(fed.element())),
                _ => None,
            };
            self.set_type(input, found);
        }
    }

    /// The type of an output that comes from a body.
    fn returned(&self, node: &Node, slot: usize) -> Option<Type> {
        let from = |name, slot: usize| match node.attribute(name)? {
            Attribute::Graph(body) => self.types[self.network[*body].outputs.get(slot)?.0],
            _ => None,
        };
        match node.op.as_str() {
            _ if !node.domain.is_empty() => None,
            "If" => from("then_branch", slot).or_else(|| from("else_branch", slot)),
            "Loop" => from("body", slot + 1),
            "Scan" => from("body", slot),
            "SequenceMap" => from("body", slot).map(|each| Type::Container(each.element())),
            _ => None,
        }
    }
}
