//! Puts a plan's conversions on a network's edges, whatever form a conversion takes.

use std::collections::HashMap;

use crate::ir::{GraphId, Kind, Network, Node, Value, ValueId};
use crate::plan::{EncodingId, Plan};
use crate::tensor::DType;

/// A network in which one graph's nodes are being laid anew.
pub struct Draft {
    pub network: Network,
    pub nodes: Vec<Node>,
}

/// The form that conversions and quantized nodes take.
pub trait Dialect {
    /// The codes of an activation or a constant.
    fn quantize(&mut self, draft: &mut Draft, floats: ValueId, encoding: EncodingId) -> ValueId;
    /// The floats that the codes of `original` stand for.
    fn dequantize(&mut self, draft: &mut Draft, original: ValueId, codes: ValueId, encoding: EncodingId) -> ValueId;
    /// The codes of a network input that arrives quantized.
    fn receive(&mut self, draft: &mut Draft, input: ValueId, encoding: EncodingId) -> ValueId;
    /// Whether the key of an entry in [`Plan::absorbed`] goes to its clamp without being rounded.
    fn fuses_clamp(&self, unclamped: ValueId) -> bool;
    /// Lays a node whose operands are converted already.
    fn node(&mut self, draft: &mut Draft, node: Node);
}

impl Draft {
    /// A new value with the shape of `like`, and its name plus a suffix.
    pub fn derive(&mut self, like: ValueId, suffix: &str, dtype: DType) -> ValueId {
        let Value { name, shape, .. } = &self.network[like];
        self.network.add_value(Value { shape: shape.clone(), ..Value::new(format!("{name}_{suffix}"), dtype) })
    }

    /// Appends a node. It has no name, which keeps the file small.
    pub fn emit(&mut self, op: &str, inputs: &[ValueId], outputs: &[ValueId]) -> &mut Node {
        let node = self.network.make_node(op, inputs, outputs);
        self.nodes.push_mut(node)
    }
}

struct Rewriter<'a, D> {
    plan: &'a Plan,
    dialect: &'a mut D,
    draft: Draft,
    stored_codes: HashMap<ValueId, ValueId>,
    /// For the current graph only, since a runtime fuses conversions only within one.
    rounded: HashMap<(ValueId, EncodingId), ValueId>,
}

/// Every original value keeps its id and holds the result before rounding. Entries keep their names.
pub fn rewrite(network: &Network, plan: &Plan, dialect: &mut impl Dialect) -> Network {
    let draft = Draft { network: network.clone(), nodes: Vec::new() };
    let mut rewriter = Rewriter { plan, dialect, draft, stored_codes: HashMap::new(), rounded: HashMap::new() };
    for graph in network.live_graphs() {
        rewriter.graph(graph, !plan.preserve_type && network.entries.contains(&graph));
    }
    rewriter.draft.network
}

impl<D: Dialect> Rewriter<'_, D> {
    fn graph(&mut self, graph: GraphId, ends_are_codes: bool) {
        self.rounded.clear();
        let inputs = self.draft.network[graph].inputs.clone();
        for &input in &inputs {
            match self.stored(input) {
                Some(encoding) if ends_are_codes => {
                    let codes = self.dialect.receive(&mut self.draft, input, encoding);
                    self.stored_codes.insert(input, codes);
                }
                _ => self.store(input),
            }
        }
        for mut node in std::mem::take(&mut self.draft.network[graph].nodes) {
            let (id, reads_shape) = (node.id, node.kind() == Kind::Shape);
            for (slot, input) in node.inputs.iter_mut().enumerate() {
                *input = input.map(|value| match self.stored_codes.get(&value) {
                    Some(&codes) if reads_shape => codes,
                    _ => self.read(value, self.plan.reads.get(&(id, slot)).copied()),
                });
            }
            let outputs: Vec<_> = node.output_values().collect();
            self.dialect.node(&mut self.draft, node);
            outputs.into_iter().for_each(|output| self.store(output));
        }
        let mut renamed = HashMap::new();
        for position in 0..self.draft.network[graph].outputs.len() {
            let output = self.draft.network[graph].outputs[position];
            let returned = match self.stored_codes.get(&output) {
                Some(&codes) if ends_are_codes => codes,
                _ => self.read(output, None),
            };
            self.draft.network[graph].outputs[position] = returned;
            if returned != output && !inputs.contains(&output) {
                renamed.entry(output).or_insert_with(|| self.draft.network.hand_over_name(output, returned, "float"));
            }
        }
        self.draft.network[graph].nodes = std::mem::take(&mut self.draft.nodes);
    }

    fn is_fused(&self, value: ValueId) -> bool {
        self.plan.absorbed.contains_key(&value) && self.dialect.fuses_clamp(value)
    }

    fn stored(&self, value: ValueId) -> Option<EncodingId> {
        self.plan.stored.get(&value).copied().filter(|_| !self.is_fused(value))
    }

    fn store(&mut self, value: ValueId) {
        if let Some(encoding) = self.stored(value) {
            let codes = self.dialect.quantize(&mut self.draft, value, encoding);
            self.stored_codes.insert(value, codes);
        }
    }

    /// A value as one reader sees it.
    fn read(&mut self, value: ValueId, wanted: Option<EncodingId>) -> ValueId {
        let stored = self.stored(value);
        let Some(encoding) = wanted.or(stored).filter(|_| !self.is_fused(value)) else { return value };
        if let Some(&floats) = self.rounded.get(&(value, encoding)) {
            return floats;
        }
        let codes = if stored == Some(encoding) {
            self.stored_codes[&value]
        } else {
            let floats = self.read(value, None);
            self.dialect.quantize(&mut self.draft, floats, encoding)
        };
        let floats = self.dialect.dequantize(&mut self.draft, value, codes, encoding);
        self.rounded.insert((value, encoding), floats);
        floats
    }
}
