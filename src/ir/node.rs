//! Nodes and their attributes.

use std::hash::{Hash, Hasher};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{GraphId, ValueId};
use crate::scheme::Rounding;
use crate::tensor::Tensor;

/// The domain of TFLite's operators, which keep their own names, such as `CONV_2D`.
pub const TFLITE_DOMAIN: &str = "tflite";
/// The domain of `FakeQuantize`, the one operator that exists only in simulations.
pub const OWN_DOMAIN: &str = "quantline";
/// The attribute of a simulated LSTM whose kernel rounds the hidden state to 8 bits at each step.
pub const ROUNDS_STATE: &str = "rounds_state";

/// Unique within a network, and kept through rewrites.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub usize);

/// A setting of a node.
#[derive(Debug, Clone, PartialEq)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Tensor(Tensor),
    Graph(GraphId),
    Rounding(Rounding),
    /// As the format stores it.
    Opaque(Bytes),
}

/// One use of an operator. An omitted optional input or output is `None`.
#[derive(Debug, Clone, Hash)]
pub struct Node {
    pub id: NodeId,
    pub name: String,
    /// Empty for ONNX's own operators.
    pub domain: String,
    pub op: String,
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    pub attributes: Vec<(String, Attribute)>,
    /// What the format's reader did not interpret, for its writer.
    pub extra: Bytes,
}

impl Hash for Attribute {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Tensor(tensor) => tensor.hash(state),
            // Floats have no `Hash`, and their debug form is exact.
            other => format!("{other:?}").hash(state),
        }
    }
}

impl Node {
    /// Whether this is the operator `op` of ONNX's own domain.
    pub fn is(&self, op: &str) -> bool {
        self.op == op && self.domain.is_empty()
    }

    pub fn input(&self, slot: usize) -> Option<ValueId> {
        self.inputs.get(slot).copied().flatten()
    }

    pub fn output(&self, slot: usize) -> Option<ValueId> {
        self.outputs.get(slot).copied().flatten()
    }

    pub fn input_values(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().copied()
    }

    pub fn output_values(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }

    /// Fills a slot, leaving out any optional ones before it.
    pub fn set_input(&mut self, slot: usize, value: ValueId) {
        self.inputs.resize(self.inputs.len().max(slot + 1), None);
        self.inputs[slot] = Some(value);
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, attribute)| attribute)
    }

    pub fn remove_attribute(&mut self, name: &str) -> Option<Attribute> {
        let position = self.attributes.iter().position(|(key, _)| key == name)?;
        Some(self.attributes.remove(position).1)
    }

    pub fn set_attribute(&mut self, name: &str, attribute: Attribute) {
        self.remove_attribute(name);
        self.attributes.push((name.to_owned(), attribute));
    }

    pub fn with(mut self, name: &str, attribute: Attribute) -> Self {
        self.set_attribute(name, attribute);
        self
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        if let Attribute::Int(value) = self.attribute(name)? { Some(*value) } else { None }
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        if let Attribute::Ints(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        if let Attribute::Float(value) = self.attribute(name)? { Some(*value) } else { None }
    }

    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        if let Attribute::Floats(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        if let Attribute::Text(value) = self.attribute(name)? { Some(value) } else { None }
    }

    /// The graphs that this node runs.
    pub fn bodies(&self) -> impl DoubleEndedIterator<Item = GraphId> {
        let body = |(_, attribute): &(String, Attribute)| match attribute {
            Attribute::Graph(graph) => Some(*graph),
            _ => None,
        };
        self.attributes.iter().filter_map(body)
    }

    /// How a simulation's `FakeQuantize` node rounds its one input.
    pub fn rounding(&self) -> Option<Rounding> {
        if let Attribute::Rounding(rounding) = self.attribute("rounding")? { Some(*rounding) } else { None }
    }
}
