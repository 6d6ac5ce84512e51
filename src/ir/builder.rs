//! Builds ONNX networks in code.

use super::{Attribute, Dim, Format, GraphId, Network, Value, ValueId};
use crate::tensor::{DType, Tensor};

/// Appends to the main graph of a new network. Results are float32 until the caller says otherwise.
pub struct Builder {
    pub network: Network,
}

impl Builder {
    const MAIN: GraphId = GraphId(0);

    pub fn new(opset: i64) -> Self {
        let mut network = Network::new(Format::Onnx);
        network.opsets.insert(String::new(), opset);
        network[Self::MAIN].name = "main".to_owned();
        Self { network }
    }

    pub fn input(&mut self, name: &str, dtype: DType, shape: &[usize]) -> ValueId {
        let shape = Some(shape.iter().copied().map(Dim::Fixed).collect());
        let input = self.network.add_value(Value { shape, ..Value::new(name, dtype) });
        self.network[Self::MAIN].inputs.push(input);
        input
    }

    pub fn constant(&mut self, name: &str, tensor: Tensor) -> ValueId {
        self.network.add_constant(name, tensor)
    }

    /// Adds a node with one output. Both get the name.
    pub fn node(&mut self, name: &str, op: &str, inputs: &[ValueId], attributes: &[(&str, Attribute)]) -> ValueId {
        let output = self.network.add_value(Value::new(name, DType::F32));
        let mut node = self.network.make_node(op, inputs, &[output]);
        node.name = name.to_owned();
        node.attributes = attributes.iter().map(|(key, value)| ((*key).to_owned(), value.clone())).collect();
        self.network[Self::MAIN].nodes.push(node);
        output
    }

    pub fn finish(mut self, outputs: &[ValueId]) -> Network {
        self.network[Self::MAIN].outputs = outputs.to_vec();
        self.network
    }
}
