//! What a rule puts in the place of one node.

use bytes::Bytes;

use crate::ir::{Network, Node, NodeId, Value, ValueId};
use crate::tensor::Tensor;

/// Stands for an id that the network hands out when the patch is applied.
pub const NEW_NODE: NodeId = NodeId(usize::MAX);

/// The visited node goes, and with it whatever only that node needed.
pub struct Patch {
    /// Run in its place, and are visited in turn.
    pub nodes: Vec<Node>,
    /// Values that become constants, or whose constant changes.
    pub constants: Vec<(ValueId, Tensor)>,
    pub splice: Option<Splice>,
    pub new_values: Vec<Value>,
    first_new_value: usize,
}

/// Joins two values that are equal.
pub enum Splice {
    /// The readers of `result` read `source`.
    Forward { source: ValueId, result: ValueId },
    /// The writer of `source`, which nothing else reads, writes `result`.
    Backward { source: ValueId, result: ValueId },
}

impl Patch {
    /// Removes the node.
    pub fn new(network: &Network) -> Self {
        let first_new_value = network.values.len();
        Self { nodes: Vec::new(), constants: Vec::new(), splice: None, new_values: Vec::new(), first_new_value }
    }

    pub fn with(mut self, node: Node) -> Self {
        self.nodes.push(node);
        self
    }

    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.new_values.push(value);
        ValueId(self.first_new_value + self.new_values.len() - 1)
    }

    pub fn add_constant(&mut self, name: impl Into<String>, tensor: Tensor) -> ValueId {
        self.add_value(Value::constant(name, tensor))
    }
}

/// A new ONNX node with one output.
pub fn new_node(name: &str, op: &str, inputs: &[ValueId], output: ValueId) -> Node {
    Node {
        id: NEW_NODE,
        name: name.to_owned(),
        domain: String::new(),
        op: op.to_owned(),
        inputs: inputs.iter().copied().map(Some).collect(),
        outputs: vec![Some(output)],
        attributes: Vec::new(),
        extra: Bytes::new(),
    }
}
