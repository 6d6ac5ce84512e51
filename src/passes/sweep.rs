//! Visits every node once, in running order, and applies the patches that rules return for it.
//!
//! Rules only look back, from a node to the writers of its inputs, and so see the earlier patches.
//! A patch costs time in proportion to its own size, which keeps a sweep linear on chains of any length.

use std::mem;

use super::FoldedConstants;
use super::duplicates::may_be_shared;
use super::patch::{NEW_NODE, Patch, Splice, new_node};
use crate::ir::{Dim, GraphId, Network, Node, NodeId, TFLITE_DOMAIN, Value, ValueId};
use crate::tensor::Tensor;

/// Returns what should replace the node, or declines.
pub type Rule = fn(&Sweep, &Node) -> Option<Patch>;

/// A network part of the way through a sweep.
pub struct Sweep<'a> {
    network: &'a mut Network,
    keep: &'a dyn Fn(&str) -> bool,
    pub folded: &'a FoldedConstants,
    passes: &'a [&'a [Rule]],
    links: Vec<Link>,
    /// The visited nodes of the current graph and, below `floor`, of the graphs around it.
    placed: Vec<Option<Node>>,
    floor: usize,
    in_body: bool,
    visited: Vec<bool>,
    constant_elements: usize,
    constant_elements_at_start: usize,
    changes: Vec<(usize, String)>,
}

/// How one value is connected.
#[derive(Clone, Default)]
struct Link {
    /// A position in `placed`.
    writer: Option<usize>,
    /// Input slots and graph outputs.
    uses: usize,
    is_output: bool,
    replaced_by: Option<ValueId>,
}

/// Returns the position of a pass and the name of a node for everything that was removed or changed.
pub fn sweep(
    network: &mut Network,
    passes: &[&[Rule]],
    keep: &dyn Fn(&str) -> bool,
    folded: &FoldedConstants,
) -> Vec<(usize, String)> {
    let mut links = vec![Link::default(); network.values.len()];
    for graph in network.live_graphs() {
        let graph = &network[graph];
        for value in graph.nodes.iter().flat_map(Node::input_values).chain(graph.outputs.iter().copied()) {
            links[value.0].uses += 1;
        }
    }
    let constant_elements = network.values.iter().filter_map(|value| value.constant.as_ref()).map(Tensor::count).sum();
    let entries = network.entries.clone();
    let mut sweep = Sweep {
        visited: vec![false; network.graphs.len()],
        network,
        keep,
        folded,
        passes,
        links,
        placed: Vec::new(),
        floor: 0,
        in_body: false,
        constant_elements,
        constant_elements_at_start: constant_elements,
        changes: Vec::new(),
    };
    for entry in entries {
        sweep.visit(entry, false);
    }
    sweep.changes
}

/// What rules may ask.
impl Sweep<'_> {
    /// Its values are up to date. The graphs that are being visited have lent out their nodes.
    pub fn network(&self) -> &Network {
        self.network
    }

    pub fn patch(&self) -> Patch {
        Patch::new(self.network)
    }

    pub fn uses(&self, value: ValueId) -> usize {
        self.links[value.0].uses
    }

    /// Whether something else reads a constant or a duplicate of it, so that changing it for one reader adds a copy.
    pub fn is_shared(&self, weight: ValueId) -> bool {
        let Some(own) = &self.network[weight].constant else { return false };
        let is_duplicate = |(id, other): (usize, &Value)| {
            other.constant.as_ref().is_some_and(|other| may_be_shared(own, other))
                && id != weight.0
                && self.links[id].uses > 0
        };
        self.uses(weight) > 1 || self.network.values.iter().enumerate().any(is_duplicate)
    }

    pub fn is_output(&self, value: ValueId) -> bool {
        self.links[value.0].is_output
    }

    /// Whether the value must survive under its own name.
    pub fn keeps_value(&self, value: ValueId) -> bool {
        self.is_output(value) || (self.keep)(&self.network[value].name)
    }

    pub fn keeps_name(&self, node: &Node) -> bool {
        !node.name.is_empty() && (self.keep)(&node.name)
    }

    /// The node of the current graph that writes a value.
    pub fn writer(&self, value: ValueId) -> Option<&Node> {
        self.placed[self.links[value.0].writer.filter(|&position| position >= self.floor)?].as_ref()
    }

    /// The writer of a value that has one reader and may disappear.
    pub fn private_writer(&self, value: ValueId) -> Option<&Node> {
        self.writer(value).filter(|_| self.uses(value) == 1 && !self.keeps_value(value))
    }

    /// The writer of a node's first input, unless an override needs it or its result.
    pub fn bypassable_writer(&self, node: &Node) -> Option<&Node> {
        let input = node.input(0)?;
        self.writer(input).filter(|writer| !self.keeps_name(writer) && !(self.keep)(&self.network[input].name))
    }

    /// The shape that a value has on every run.
    ///
    /// What a file declares for outputs and inside bodies may be true of one traced run only.
    pub fn known_shape(&self, value: ValueId) -> Option<Vec<usize>> {
        let Value { shape, constant, .. } = &self.network[value];
        let is_certain = constant.is_some() || !self.in_body && !self.is_output(value);
        shape.as_ref().filter(|_| is_certain)?.iter().map(Dim::fixed).collect()
    }

    /// The elements of all constants, when the sweep began and now.
    pub fn constant_elements(&self) -> (usize, usize) {
        (self.constant_elements_at_start, self.constant_elements)
    }

    /// Replaces a node whose first output equals `source`.
    pub fn bypass(&self, node: &Node, source: ValueId) -> Option<Patch> {
        let result = node.output(0).filter(|_| !self.keeps_name(node))?;
        let mut patch = self.patch();
        if !self.keeps_value(result) {
            patch.splice = Some(Splice::Forward { source, result });
        } else if node.input(0) == Some(source) && self.private_writer(source).is_some() {
            patch.splice = Some(Splice::Backward { source, result });
        } else if node.is("Identity") {
            return None;
        } else {
            patch.nodes.push(Node { id: node.id, ..new_node(&node.name, "Identity", &[source], result) });
        }
        Some(patch)
    }

    /// Gives a node another constant in one slot. A constant that something else reads stays as it is.
    pub fn set_constant_input(&self, patch: &mut Patch, node: &mut Node, slot: usize, role: &str, tensor: Tensor) {
        match node.input(slot) {
            Some(old) if self.uses(old) == 1 => patch.constants.push((old, tensor)),
            _ => {
                let name = format!("{}/{role}", self.network.label(node));
                node.set_input(slot, patch.add_constant(name, tensor));
            }
        }
    }
}

/// Whether a node does nothing but compute its outputs. TFLite's variables and bodies may hold state.
pub fn is_pure(node: &Node) -> bool {
    node.output_values().next().is_some() && (node.domain != TFLITE_DOMAIN || node.bodies().next().is_none())
}

impl Sweep<'_> {
    fn visit(&mut self, graph: GraphId, in_body: bool) {
        if mem::replace(&mut self.visited[graph.0], true) {
            return;
        }
        for output in &self.network[graph].outputs {
            self.links[output.0].is_output = true;
        }
        let outer = (mem::replace(&mut self.floor, self.placed.len()), mem::replace(&mut self.in_body, in_body));
        let mut pending = mem::take(&mut self.network[graph].nodes);
        pending.reverse();
        while let Some(mut node) = pending.pop() {
            for input in node.inputs.iter_mut().flatten() {
                *input = self.resolve(*input);
            }
            if let Some((pass, patch)) = self.first_patch(&node) {
                pending.extend(self.apply(pass, &node, patch).into_iter().rev());
                continue;
            }
            for body in node.bodies() {
                self.visit(body, true);
            }
            for output in node.output_values() {
                self.links[output.0].writer = Some(self.placed.len());
            }
            self.placed.push(Some(node));
        }
        let nodes: Vec<_> = self.placed.drain(self.floor..).flatten().collect();
        for output in nodes.iter().flat_map(Node::output_values) {
            self.links[output.0].writer = None;
        }
        self.network[graph].nodes = nodes;
        self.network[graph].outputs = self.network[graph].outputs.iter().map(|&output| self.resolve(output)).collect();
        (self.floor, self.in_body) = outer;
    }

    /// One step is enough, because a replacement comes from a visited node and is itself never replaced.
    fn resolve(&self, value: ValueId) -> ValueId {
        self.links[value.0].replaced_by.unwrap_or(value)
    }

    fn first_patch(&self, node: &Node) -> Option<(usize, Patch)> {
        let attempt = |(pass, rules): (usize, &&[Rule])| Some((pass, rules.iter().find_map(|rule| rule(self, node))?));
        self.passes.iter().enumerate().find_map(attempt)
    }

    /// Returns the nodes that take the place of `node`.
    fn apply(&mut self, pass: usize, node: &Node, mut patch: Patch) -> Vec<Node> {
        for value in patch.new_values {
            self.constant_elements += value.constant.as_ref().map_or(0, Tensor::count);
            self.network.add_value(value);
            self.links.push(Link::default());
        }
        for (value, tensor) in patch.constants {
            self.drop_constant(value);
            self.constant_elements += tensor.count();
            self.network[value] = Value::constant(mem::take(&mut self.network[value].name), tensor);
        }
        for new in &mut patch.nodes {
            if new.id == NEW_NODE {
                new.id = self.network.make_node("", &[], &[]).id;
            }
            for value in self.reads(new) {
                self.links[value.0].uses += 1;
            }
        }
        self.changes.push((pass, self.network.label(node).to_owned()));
        match patch.splice {
            Some(Splice::Forward { source, result }) => {
                self.links[source.0].uses += mem::take(&mut self.links[result.0].uses);
                self.links[result.0].replaced_by = Some(source);
            }
            Some(Splice::Backward { source, result }) => {
                let position = self.links[source.0].writer.take();
                self.links[result.0].writer = position;
                let writer = position.and_then(|position| self.placed[position].as_mut());
                for output in writer.into_iter().flat_map(|writer| writer.outputs.iter_mut().flatten()) {
                    *output = if *output == source { result } else { *output };
                }
            }
            None => {}
        }
        self.release(pass, node, patch.nodes.first().map(|new| new.id));
        patch.nodes
    }

    /// Forgets what a node read, and removes the nodes and constants that are left without a use.
    ///
    /// `moved` is a node that the patch puts back, which is therefore not reported as removed.
    fn release(&mut self, pass: usize, node: &Node, moved: Option<NodeId>) {
        let mut released = self.reads(node);
        while let Some(value) = released.pop() {
            self.links[value.0].uses -= 1;
            if self.uses(value) > 0 {
                continue;
            }
            self.drop_constant(value);
            let Some(position) = self.links[value.0].writer else { continue };
            let links = &self.links;
            let is_unused = |node: &mut Node| is_pure(node) && node.output_values().all(|out| links[out.0].uses == 0);
            if let Some(orphan) = self.placed[position].take_if(is_unused) {
                released.extend(self.reads(&orphan));
                if moved != Some(orphan.id) {
                    self.changes.push((pass, self.network.label(&orphan).to_owned()));
                }
            }
        }
    }

    fn drop_constant(&mut self, value: ValueId) {
        self.constant_elements -= self.network[value].constant.take().map_or(0, |tensor| tensor.count());
    }

    /// A value for each use by the node and its bodies.
    fn reads(&self, node: &Node) -> Vec<ValueId> {
        let mut reads = Vec::new();
        let mut pending = vec![node];
        while let Some(node) = pending.pop() {
            reads.extend(node.input_values());
            for body in node.bodies() {
                reads.extend(&self.network[body].outputs);
                pending.extend(&self.network[body].nodes);
            }
        }
        reads.into_iter().map(|value| self.resolve(value)).collect()
    }
}
