//! The part of a network that can be executed, with outputs wherever it has to be judged.
//!
//! Besides the user's outputs, those are the floats that go into an operator that cannot be executed, or into a
//! selection such as TopK, whose result does not show how nearly it went another way.

use std::collections::{BTreeMap, HashSet};

use itertools::Itertools;

use crate::error::{Error, Result};
use crate::exec::{self, Program};
use crate::format::tflite;
use crate::ir::{Format, GraphId, Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::sample::Samples;

/// A float network, ready to run. Each entry returns the user's outputs, then inner tensors to judge, then choices.
pub struct Runnable {
    pub network: Network,
    pub program: Program,
    /// How many of an entry's outputs are the user's.
    pub own_outputs: BTreeMap<GraphId, usize>,
    /// The nodes that choose rows. Their results are the last outputs of their entry.
    selections: HashSet<NodeId>,
}

/// What a selection does with the scores that it reads.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SelectionKind {
    /// It picks the top class. Results can be compared as they are.
    TopClass,
    /// It picks or orders rows, so that a near tie changes what every later row holds.
    Rows,
}

/// What is left out when a network runs: the nodes that cannot be executed, and unused outputs.
#[derive(Default)]
pub struct Cut {
    nodes: HashSet<NodeId>,
    /// Names each such operator. `None` if there is none.
    pub refusal: Option<Error>,
    /// So many of the main entry's last outputs are not returned, because nothing looks at them.
    pub unused_outputs: usize,
}

impl SelectionKind {
    pub fn of(node: &Node) -> Option<Self> {
        match node.op.as_str() {
            "ArgMax" | "ArgMin" | "Hardmax" | "ARG_MAX" | "ARG_MIN" => Some(Self::TopClass),
            "TopK" | "NonMaxSuppression" | "NonZero" | "Compress" | "Unique" | "TOPK_V2" => Some(Self::Rows),
            _ => None,
        }
    }
}

fn has_weights(network: &Network, node: &Node) -> bool {
    node.kind() == Kind::Weighted || !network.weight_inputs(node).is_empty()
}

/// Whether an ONNX operator after the last layers might fail only once it runs: a rare one, or one on text.
fn ends_in_rare_operator(network: &Network) -> bool {
    let (wiring, mut seen, mut pending) = (Wiring::new(network), HashSet::new(), network.main().outputs.clone());
    while let Some(value) = pending.pop() {
        let Some(node) = wiring.writer(value).filter(|node| !has_weights(network, node) && seen.insert(node.id)) else {
            continue;
        };
        let is_numeric = network[value].dtype.is_some_and(|dtype| dtype.bits().is_some());
        if !is_numeric || node.kind() == Kind::Other && node.domain != "com.microsoft" && !node.is("Cast") {
            return network.format == Format::Onnx;
        }
        pending.extend(node.data_inputs().map(|(_, input)| input));
    }
    false
}

/// The nodes that round a layer's result to a length, as a speech synthesizer does with durations.
fn length_roundings(network: &Network, wiring: &Wiring<'_>) -> HashSet<NodeId> {
    let (mut predicted, mut pending) = (HashSet::new(), Vec::new());
    for node in network.nodes().filter(|node| node.kind() != Kind::Shape) {
        if has_weights(network, node) || node.input_values().any(|input| predicted.contains(&input)) {
            predicted.extend(node.output_values());
        }
        match node.op.as_str() {
            "Range" | "ConstantOfShape" => pending.extend(node.input_values()),
            "Expand" | "Tile" => pending.extend(node.input(1)),
            _ => {}
        }
    }
    let mut roundings = HashSet::new();
    while let Some(value) = pending.pop() {
        let Some(writer) = wiring.writer(value).filter(|_| predicted.remove(&value)) else { continue };
        if ["Ceil", "Floor", "Round"].iter().any(|op| writer.is(op)) {
            roundings.insert(writer.id);
        } else if !has_weights(network, writer) && SelectionKind::of(writer).is_none() {
            pending.extend(writer.input_values());
        }
    }
    roundings
}

/// A node and every node in its bodies.
fn with_bodies<'a>(network: &'a Network, node: &'a Node) -> Vec<&'a Node> {
    let inner = node.bodies().flat_map(|body| &network[body].nodes).flat_map(|inner| with_bodies(network, inner));
    inner.chain([node]).collect()
}

/// What a node and its bodies read from the graph around it.
fn reads(network: &Network, node: &Node) -> Vec<ValueId> {
    let nodes = with_bodies(network, node);
    let fed = nodes.iter().flat_map(|node| node.bodies()).flat_map(|body| network[body].inputs.iter().copied());
    let own: HashSet<_> = nodes.iter().flat_map(|node| node.output_values()).chain(fed).collect();
    let inputs = nodes.iter().flat_map(|node| node.input_values());
    inputs.filter(|input| !own.contains(input) && network[*input].constant.is_none()).collect()
}

impl Cut {
    pub fn of(network: &Network) -> Self {
        let unrunnable = (network.format == Format::Tflite).then(|| tflite::unrunnable(network).unwrap_or_default());
        let Err(refusal) = Program::new(network) else { return Self::default() };
        let is_unknown = |node: &&Node| {
            unrunnable.as_ref().map_or_else(|| !exec::can_execute(node), |nodes| nodes.contains(&node.id))
        };
        let nodes = network.nodes().filter(is_unknown).map(|node| node.id).collect();
        Self { nodes, refusal: Some(refusal.at_key("network.path")), unused_outputs: 0 }
    }

    /// Adds the operators that fail on a sample, such as those on text, as long as no layer follows them.
    pub fn extend_by_trial(&mut self, network: &Network, float: &mut Runnable, samples: &dyn Samples) -> Result<()> {
        if !ends_in_rare_operator(network) || samples.count() == 0 {
            return Ok(());
        }
        let sample = samples.get(0)?;
        while let Some((node, cause)) = float.program.first_failure(&sample) {
            let alone = Self { nodes: [node].into(), ..Self::default() };
            if !alone.before_layers(network).is_empty() || !self.nodes.insert(node) {
                break;
            }
            self.refusal.get_or_insert_with(|| Error::new(format!("cannot execute {cause}")).at_key("network.path"));
            *float = Runnable::new(network, self)?;
        }
        Ok(())
    }

    /// [`Self::behind`] if a layer is among those nodes. Otherwise nothing there has to be measured.
    pub fn before_layers(&self, network: &Network) -> HashSet<ValueId> {
        let behind = self.behind(network);
        let is_lost = |node: &Node| has_weights(network, node) && node.output_values().any(|it| behind.contains(&it));
        if network.nodes().any(is_lost) { behind } else { HashSet::new() }
    }

    /// The values that depend on a node that cannot be executed.
    pub fn behind(&self, network: &Network) -> HashSet<ValueId> {
        let mut behind = HashSet::new();
        for node in network.entries.iter().flat_map(|&entry| &network[entry].nodes).filter(|_| !self.nodes.is_empty()) {
            let nodes = with_bodies(network, node);
            let is_lost = |node: &&Node| {
                self.nodes.contains(&node.id) || node.input_values().any(|input| behind.contains(&input))
            };
            if nodes.iter().any(is_lost) {
                behind.extend(nodes.iter().flat_map(|node| node.output_values()));
            }
        }
        behind
    }
}

impl Runnable {
    /// A network whose channels were scaled gives the same outputs, in the same order, as the one it came from.
    pub fn new(whole: &Network, cut: &Cut) -> Result<Self> {
        let (wiring, behind) = (Wiring::new(whole), cut.behind(whole));
        let (mut network, mut own_outputs, mut selections) = (whole.clone(), BTreeMap::new(), HashSet::new());
        let lengths = length_roundings(whole, &wiring);
        for &entry in &whole.entries {
            let (mut inner, mut choices) = (Vec::new(), Vec::new());
            network[entry].nodes.retain(|node| !node.output_values().any(|output| behind.contains(&output)));
            for node in &whole[entry].nodes {
                let mut kinds = with_bodies(whole, node).into_iter().filter_map(SelectionKind::of).collect_vec();
                kinds.extend(lengths.contains(&node.id).then_some(SelectionKind::Rows));
                if node.output_values().any(|output| behind.contains(&output)) {
                    inner.extend(reads(whole, node).into_iter().filter(|v| whole[*v].is_f32() && !behind.contains(v)));
                } else if !kinds.is_empty() {
                    let scores = float_sources(whole, &wiring, node);
                    if kinds.contains(&SelectionKind::Rows) && !scores.is_empty() {
                        selections.insert(node.id);
                        choices.extend(node.output_values());
                    }
                    inner.extend(scores);
                }
            }
            let unused = if entry == whole.entries[0] { cut.unused_outputs } else { 0 };
            let mut outputs = whole[entry]
                .outputs
                .iter()
                .copied()
                .dropping_back(unused)
                .filter(|output| !behind.contains(output))
                .collect_vec();
            own_outputs.insert(entry, outputs.len());
            outputs.extend(inner.into_iter().chain(choices));
            network[entry].outputs = outputs;
        }
        let program = Program::new(&network)?;
        for &entry in &whole.entries {
            // TFLite's last operators may be custom ones. The executor then returns what they read.
            if program.outputs(entry) != network[entry].outputs {
                let returned = program.outputs(entry);
                let own = returned.iter().take_while(|output| whole[entry].outputs.contains(output)).count();
                own_outputs.insert(entry, own);
                selections.clear();
            }
        }
        Ok(Self { network, program, own_outputs, selections })
    }

    /// The results of an entry's selections.
    pub fn choices(&self, entry: GraphId) -> impl Iterator<Item = ValueId> {
        self.network[entry].nodes.iter().filter(|node| self.selections.contains(&node.id)).flat_map(Node::output_values)
    }

    /// Makes the selections' results further inputs of a simulation, to be fed the float network's. Both then
    /// compute on the same rows, so that the layers behind a selection can be judged too.
    pub fn share_choices(&self, simulation: &mut Network) {
        for &entry in &self.network.entries {
            simulation[entry].nodes.retain(|node| !self.selections.contains(&node.id));
            simulation[entry].inputs.extend(self.choices(entry));
        }
    }

    pub fn has_selections(&self) -> bool {
        !self.selections.is_empty()
    }
}

/// The nearest computed floats on which a node's result depends, through comparisons and casts.
fn float_sources(network: &Network, wiring: &Wiring<'_>, node: &Node) -> Vec<ValueId> {
    let (mut pending, mut seen, mut sources) = (reads(network, node), HashSet::new(), Vec::new());
    while let Some(value) = pending.pop() {
        let Some(writer) = wiring.writer(value).filter(|_| seen.insert(value)) else { continue };
        if network[value].is_f32() {
            sources.push(value);
        } else if writer.kind() != Kind::Shape && SelectionKind::of(writer).is_none() {
            pending.extend(reads(network, writer));
        }
    }
    sources.reverse();
    sources
}
