//! The one walk that puts a plan's conversions on a network's edges, whatever form a conversion takes.

use std::collections::{HashMap, HashSet};

use crate::ir::{GraphId, Kind, Network, Node, NodeId, Value, ValueId};
use crate::plan::{Compute, EncodingId, Plan};
use crate::tensor::DType;

/// A network in which one graph's nodes are being written anew.
pub struct Draft {
    pub network: Network,
    /// The current graph's nodes so far.
    pub nodes: Vec<Node>,
    /// Conversions that are dropped at the end if nothing reads them.
    optional: HashSet<NodeId>,
}

/// The form that conversions and quantized nodes take.
pub trait Dialect {
    /// The codes of an activation or a constant.
    fn quantize(&mut self, draft: &mut Draft, floats: ValueId, encoding: EncodingId) -> ValueId;
    /// The floats that the codes of `original` stand for.
    fn dequantize(&mut self, draft: &mut Draft, original: ValueId, codes: ValueId, encoding: EncodingId) -> ValueId;
    /// The codes of a network input that arrives quantized.
    fn receive(&mut self, draft: &mut Draft, input: ValueId, encoding: EncodingId) -> ValueId;
    /// What a half-precision node reads in place of a float32 activation or constant.
    fn half_operand(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId;
    /// Whether a node reads a constant through [`Self::half_operand`] although it computes in float32.
    fn keeps_half(&self, _: &Draft, _: NodeId, _constant: ValueId) -> bool {
        false
    }
    /// A new float16 network input, and the conversion that computes `input` from it.
    fn half_input(&mut self, draft: &mut Draft, input: ValueId) -> ValueId;
    /// The float16 network output for a float32 value.
    fn half_output(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId;
    /// Whether the key of an entry in [`Plan::absorbed`] goes to its clamp without being rounded.
    fn fuses_clamp(&self, unclamped: ValueId) -> bool;
    /// Appends a node whose operands are converted already.
    fn node(&mut self, draft: &mut Draft, node: Node);
}

impl Draft {
    /// A new value with the shape of `like`, and its name plus a suffix.
    pub fn derive(&mut self, like: ValueId, suffix: &str, dtype: DType) -> ValueId {
        let Value { name, shape, .. } = &self.network[like];
        self.network.add_value(Value { shape: shape.clone(), ..Value::new(format!("{name}_{suffix}"), dtype) })
    }

    /// Appends a node.
    pub fn emit(&mut self, op: &str, inputs: &[ValueId], outputs: &[ValueId]) -> &mut Node {
        let node = self.network.make_node(op, inputs, outputs);
        self.nodes.push_mut(node)
    }

    /// Keeps the last node only if something comes to read its result.
    pub fn make_last_optional(&mut self) {
        self.optional.extend(self.nodes.last().map(|node| node.id));
    }

    fn finish(mut self) -> Network {
        let graphs = self.network.graphs.iter();
        let read: HashSet<_> = graphs
            .flat_map(|graph| graph.nodes.iter().flat_map(Node::input_values).chain(graph.outputs.clone()))
            .collect();
        let is_needed =
            |node: &Node| !self.optional.contains(&node.id) || node.output_values().any(|v| read.contains(&v));
        self.network.graphs.iter_mut().for_each(|graph| graph.nodes.retain(is_needed));
        self.network
    }
}

struct Rewriter<'a, D> {
    plan: &'a Plan,
    dialect: &'a mut D,
    draft: Draft,
    stored_codes: HashMap<ValueId, ValueId>,
    /// For the current graph only, since a runtime fuses conversions only within one.
    rounded: HashMap<(ValueId, EncodingId), ValueId>,
    /// For the current graph only too.
    halves: HashMap<ValueId, ValueId>,
}

/// Every original value keeps its id and holds the result before rounding to codes. Entries keep their names.
pub fn rewrite(network: &Network, plan: &Plan, dialect: &mut impl Dialect) -> Network {
    let draft = Draft { network: network.clone(), nodes: Vec::new(), optional: HashSet::new() };
    let (stored_codes, rounded, halves) = Default::default();
    let mut rewriter = Rewriter { plan, dialect, draft, stored_codes, rounded, halves };
    for graph in network.live_graphs() {
        rewriter.graph(graph, !plan.preserve_type && network.entries.contains(&graph));
    }
    rewriter.draft.finish()
}

impl<D: Dialect> Rewriter<'_, D> {
    fn graph(&mut self, graph: GraphId, ends_are_codes: bool) {
        self.rounded.clear();
        self.halves.clear();
        let (inputs, mut half_inputs) = (self.draft.network[graph].inputs.clone(), HashMap::new());
        for (position, &input) in inputs.iter().enumerate() {
            match self.stored(input) {
                Some(encoding) if ends_are_codes => {
                    let codes = self.dialect.receive(&mut self.draft, input, encoding);
                    self.stored_codes.insert(input, codes);
                }
                _ if self.plan.half_ends.contains(&input) => {
                    let half = self.dialect.half_input(&mut self.draft, input);
                    self.hand_over_name(input, half);
                    self.draft.network[graph].inputs[position] = half;
                    half_inputs.insert(input, half);
                }
                _ => self.store(input),
            }
        }
        for node in std::mem::take(&mut self.draft.network[graph].nodes) {
            self.node(node);
        }
        let mut returned_for = half_inputs;
        for position in 0..self.draft.network[graph].outputs.len() {
            let output = self.draft.network[graph].outputs[position];
            self.draft.network[graph].outputs[position] = *returned_for.entry(output).or_insert_with(|| {
                let returned = match self.stored_codes.get(&output) {
                    Some(&codes) if ends_are_codes => codes,
                    _ if ends_are_codes && self.plan.half_ends.contains(&output) => {
                        self.dialect.half_output(&mut self.draft, output)
                    }
                    _ => self.read(output, None),
                };
                if !inputs.contains(&output) {
                    self.hand_over_name(output, returned);
                }
                returned
            });
        }
        self.draft.network[graph].nodes = std::mem::take(&mut self.draft.nodes);
    }

    fn hand_over_name(&mut self, original: ValueId, converted: ValueId) {
        if converted != original {
            self.draft.network.hand_over_name(original, converted, "float");
        }
    }

    fn node(&mut self, mut node: Node) {
        let (id, reads_shape, is_half) =
            (node.id, node.kind() == Kind::Shape, self.plan.compute(&node) == Compute::Half);
        // A Cast takes any type, so rounding its input would only lose precision.
        let takes_halves = is_half && !reads_shape && !node.is("Cast");
        let f32_inputs = node.operator().map_or(&[][..], |operator| operator.f32_inputs);
        for (slot, input) in node.inputs.iter_mut().enumerate() {
            let Some(value) = input else { continue };
            *value = match self.stored_codes.get(value) {
                Some(&codes) if reads_shape => codes,
                _ => self.read(*value, self.plan.reads.get(&(id, slot)).copied()),
            };
            let is_narrowed = takes_halves && self.draft.network[*value].is_f32() && !f32_inputs.contains(&slot);
            if is_narrowed || self.dialect.keeps_half(&self.draft, id, *value) {
                let floats = *value;
                *value =
                    *self.halves.entry(floats).or_insert_with(|| self.dialect.half_operand(&mut self.draft, floats));
            }
        }
        let outputs: Vec<_> = node.output_values().collect();
        self.dialect.node(&mut self.draft, node);
        outputs.into_iter().for_each(|output| self.store(output));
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
