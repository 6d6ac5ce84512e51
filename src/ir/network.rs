//! Networks, their graphs and their values.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Node, NodeId};
use crate::tensor::{DType, Tensor};

/// A value's position in [`Network::values`]. Values are never removed, so ids outlive rewrites.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ValueId(pub usize);

/// A graph's position in [`Network::graphs`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GraphId(pub usize);

/// The file format that a network came from and goes back to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Onnx,
    Tflite,
}

/// One axis of a declared shape.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Dim {
    Fixed(usize),
    Named(String),
    Unknown,
}

/// A tensor that flows through a graph, or a constant. Its name is only a label and may clash.
#[derive(Debug, Clone, Default, Hash)]
pub struct Value {
    pub name: String,
    /// `None` where it is unknown, or the value is not a tensor.
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Dim>>,
    pub constant: Option<Tensor>,
    /// What the format's reader did not interpret, for its writer.
    pub extra: Bytes,
}

/// Nodes in an order in which they can run. A body may read the values of the graphs around it.
#[derive(Debug, Clone, Default, Hash)]
pub struct Graph {
    pub name: String,
    /// The values that a caller feeds; never constants.
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
    pub nodes: Vec<Node>,
    pub extra: Bytes,
}

/// Graphs over one table of values. Cloning shares the constants' bytes.
///
/// A constant belongs to no graph: a writer stores those that something reads.
#[derive(Debug, Clone, Hash)]
pub struct Network {
    pub format: Format,
    pub values: Vec<Value>,
    pub graphs: Vec<Graph>,
    /// The graphs that a user calls, the main one first. The others are bodies of control flow.
    pub entries: Vec<GraphId>,
    /// Operator set versions by domain; ONNX's own domain is the empty string.
    pub opsets: BTreeMap<String, i64>,
    /// Weight matrices that are the transpose of another, as a tied table is of the last layer's, with that other.
    pub transposes: BTreeMap<ValueId, ValueId>,
    /// The type in which an ONNX file held the weights that are float32 here.
    pub stored_floats: DType,
    pub extra: Bytes,
    nodes_made: usize,
}

impl Dim {
    pub fn fixed(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }
}

impl Value {
    pub fn new(name: impl Into<String>, dtype: DType) -> Self {
        Self { name: name.into(), dtype: Some(dtype), ..Self::default() }
    }

    pub fn constant(name: impl Into<String>, tensor: Tensor) -> Self {
        let shape = Some(tensor.shape().iter().copied().map(Dim::Fixed).collect());
        Self { shape, constant: Some(tensor.clone()), ..Self::new(name, tensor.dtype()) }
    }

    pub fn is_f32(&self) -> bool {
        self.dtype == Some(DType::F32)
    }

    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }
}

impl Network {
    /// A network of one empty graph.
    pub fn new(format: Format) -> Self {
        Self {
            format,
            values: Vec::new(),
            graphs: vec![Graph::default()],
            entries: vec![GraphId(0)],
            opsets: BTreeMap::new(),
            transposes: BTreeMap::new(),
            stored_floats: DType::F32,
            extra: Bytes::new(),
            nodes_made: 0,
        }
    }

    pub fn main(&self) -> &Graph {
        &self[self.entries[0]]
    }

    /// The version of ONNX's own operator set.
    pub fn opset(&self) -> i64 {
        self.opsets.get("").copied().unwrap_or_default()
    }

    pub fn add_value(&mut self, value: Value) -> ValueId {
        self.values.push(value);
        ValueId(self.values.len() - 1)
    }

    pub fn add_constant(&mut self, name: impl Into<String>, tensor: Tensor) -> ValueId {
        self.add_value(Value::constant(name, tensor))
    }

    pub fn add_graph(&mut self, graph: Graph) -> GraphId {
        self.graphs.push(graph);
        GraphId(self.graphs.len() - 1)
    }

    /// Lets `to` stand for `from` towards users. `from` gets a suffix.
    pub fn hand_over_name(&mut self, from: ValueId, to: ValueId, suffix: &str) {
        let renamed = format!("{}_{suffix}", self[from].name);
        self[to].name = std::mem::replace(&mut self[from].name, renamed);
        self[to].extra = std::mem::take(&mut self[from].extra);
    }

    /// A nameless node of ONNX's domain with a fresh id, for the caller to put in a graph.
    pub fn make_node(&mut self, op: &str, inputs: &[ValueId], outputs: &[ValueId]) -> Node {
        self.nodes_made += 1;
        Node {
            id: NodeId(self.nodes_made - 1),
            name: String::new(),
            domain: String::new(),
            op: op.to_owned(),
            inputs: inputs.iter().copied().map(Some).collect(),
            outputs: outputs.iter().copied().map(Some).collect(),
            attributes: Vec::new(),
            extra: Bytes::new(),
        }
    }

    /// The graphs that can run: the entries and, after each graph, its bodies.
    pub fn live_graphs(&self) -> Vec<GraphId> {
        let mut seen = vec![false; self.graphs.len()];
        let mut live = Vec::new();
        let mut pending: Vec<_> = self.entries.iter().rev().copied().collect();
        while let Some(graph) = pending.pop() {
            if !std::mem::replace(&mut seen[graph.0], true) {
                live.push(graph);
                pending.extend(self[graph].nodes.iter().flat_map(Node::bodies).rev());
            }
        }
        live
    }

    /// Every node that can run. A value's writer comes before its readers.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = &Node> {
        self.live_graphs().into_iter().flat_map(|graph| &self[graph].nodes)
    }

    /// The constant in one of a node's input slots.
    pub fn constant_input(&self, node: &Node, slot: usize) -> Option<&Tensor> {
        self[node.input(slot)?].constant.as_ref()
    }

    /// The weights of which a constant is the transpose, or else itself.
    pub fn original(&self, weight: ValueId) -> ValueId {
        self.transposes.get(&weight).copied().unwrap_or(weight)
    }

    /// Every constant that holds these weights, either way round.
    pub fn with_transposes(&self, weight: ValueId) -> impl Iterator<Item = ValueId> {
        let original = self.original(weight);
        self.transposes.iter().filter(move |(_, of)| **of == original).map(|(copy, _)| *copy).chain([original])
    }

    /// What users call a node: its name or, without one, its first output's.
    pub fn label<'a>(&'a self, node: &'a Node) -> &'a str {
        match node.output(0) {
            Some(output) if node.name.is_empty() => &self[output].name,
            _ => &node.name,
        }
    }
}

macro_rules! index_by {
    ($id:ty, $field:ident, $item:ty) => {
        impl Index<$id> for Network {
            type Output = $item;
            fn index(&self, id: $id) -> &$item {
                &self.$field[id.0]
            }
        }
        impl IndexMut<$id> for Network {
            fn index_mut(&mut self, id: $id) -> &mut $item {
                &mut self.$field[id.0]
            }
        }
    };
}
index_by!(ValueId, values, Value);
index_by!(GraphId, graphs, Graph);
