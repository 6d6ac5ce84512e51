//! Writes the IR as a model that ONNX's checker and runtimes accept.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::field::{self, graph, model, node, opset};
use super::side_files::SideDraft;
use super::wire::{Draft, Message};
use super::{attribute, dtype_code, infer_types, names, tensor, value};
use crate::error::{Result, bail};
use crate::format::Encoded;
use crate::ir::{GraphId, Network, Node, Value, ValueId};

/// The first file version for each operator set version from the given one on. Before version 4,
/// every constant had to be an input too.
const OPSET_VERSIONS: [(i64, i64); 11] =
    [(0, 4), (10, 5), (11, 6), (12, 7), (15, 8), (19, 9), (21, 10), (23, 11), (24, 12), (25, 13), (28, 14)];
/// The same for the codes of element types.
const DTYPE_VERSIONS: [(i64, i64); 6] = [(17, 9), (21, 10), (23, 11), (24, 12), (25, 13), (27, 14)];

struct Writer {
    network: Network,
    /// By value; empty for those that nothing uses.
    names: Vec<String>,
    /// By graph, the constants that it stores.
    constants: Vec<Vec<ValueId>>,
}

pub fn network(network: &Network, side_file_name: &str, max_bytes: usize) -> Result<Encoded> {
    let writer = Writer::new(network.clone())?;
    let whole = writer.model(None)?;
    if whole.size() <= max_bytes {
        return Ok(Encoded { main: whole.into_chunks(), side: None });
    }
    let mut side = SideDraft::new(side_file_name);
    let main = writer.model(Some(&mut side))?;
    if main.size() > max_bytes {
        bail!("the network is too large for an ONNX file, even without its weights");
    }
    Ok(Encoded { main: main.into_chunks(), side: Some(side.into_chunks()) })
}

/// Runtimes want each output of a body to be a value of its own, so others are passed through Identity.
fn give_bodies_own_outputs(network: &mut Network) {
    for body in network.live_graphs().into_iter().skip(1) {
        let written = network[body].nodes.iter().flat_map(Node::output_values);
        let mut unclaimed: HashSet<_> = written.chain(network[body].inputs.iter().copied()).collect();
        for slot in 0..network[body].outputs.len() {
            let output = network[body].outputs[slot];
            if !unclaimed.remove(&output) {
                let copy = network.add_value(Value { constant: None, ..network[output].clone() });
                let identity = network.make_node("Identity", &[output], &[copy]);
                network[body].nodes.push(identity);
                network[body].outputs[slot] = copy;
            }
        }
    }
}

fn name_nodes(network: &mut Network) {
    let labels: Vec<_> = network.nodes().map(|node| node.name.as_str()).filter(|name| !name.is_empty()).collect();
    let mut names = names::unique(&labels).into_iter();
    for graph in network.live_graphs() {
        for (node, name) in network[graph].nodes.iter_mut().filter(|node| !node.name.is_empty()).zip(&mut names) {
            node.name = name;
        }
    }
}

/// The constants for each graph to store: those that it alone reads and, for the main one, the shared ones.
fn place_constants(network: &Network) -> Result<Vec<Vec<ValueId>>> {
    let mut has_source = vec![false; network.values.len()];
    let mut homes = vec![None; network.values.len()];
    for id in network.live_graphs() {
        let graph = &network[id];
        for value in graph.nodes.iter().flat_map(Node::output_values).chain(graph.inputs.iter().copied()) {
            has_source[value.0] = true;
        }
        for value in graph.nodes.iter().flat_map(Node::input_values).chain(graph.outputs.iter().copied()) {
            let shared = homes[value.0].is_some_and(|home| home != id);
            homes[value.0] = Some(if shared { network.entries[0] } else { id });
        }
    }
    let mut constants = vec![Vec::new(); network.graphs.len()];
    for (index, value) in network.values.iter().enumerate() {
        match homes[index].filter(|_| !has_source[index]) {
            Some(home) if value.constant.is_some() => constants[home.0].push(ValueId(index)),
            Some(_) => bail!("nothing defines the value `{}`", value.name),
            None => {}
        }
    }
    Ok(constants)
}

fn name_values(network: &Network, constants: &[Vec<ValueId>]) -> Vec<String> {
    // Callers know the main graph's inputs and outputs by name, so those choose first.
    let mut used = [&network.main().inputs[..], &network.main().outputs].concat();
    for graph in network.live_graphs() {
        used.extend(network[graph].inputs.iter().chain(&constants[graph.0]));
        used.extend(network[graph].nodes.iter().flat_map(Node::output_values));
    }
    let used: Vec<_> = used.into_iter().unique().collect();
    let label = |&value: &ValueId| if network[value].name.is_empty() { "value" } else { &network[value].name };
    let mut names = vec![String::new(); network.values.len()];
    for (value, name) in used.iter().zip(names::unique(&used.iter().map(label).collect::<Vec<_>>())) {
        names[value.0] = name;
    }
    names
}

impl Writer {
    fn new(mut network: Network) -> Result<Self> {
        // The checker wants a type and a rank for each output, which a network built in code may lack.
        let untyped = |&output: &ValueId| network[output].dtype.is_none() || network[output].shape.is_none();
        if network.main().outputs.iter().any(untyped) {
            infer_types(&mut network);
        }
        give_bodies_own_outputs(&mut network);
        name_nodes(&mut network);
        let constants = place_constants(&network)?;
        Ok(Self { names: name_values(&network, &constants), constants, network })
    }

    fn file_version(&self, as_read: i64) -> i64 {
        let needed = |table: &[(i64, i64)], used| table.iter().rfind(|row| row.0 <= used).map_or(0, |row| row.1);
        let used = self.network.values.iter().zip(&self.names).filter(|(_, name)| !name.is_empty());
        let newest_dtype = used.filter_map(|(value, _)| value.dtype).map(dtype_code).max().unwrap_or(0);
        as_read.max(needed(&OPSET_VERSIONS, self.network.opset())).max(needed(&DTYPE_VERSIONS, newest_dtype))
    }

    fn model(&self, side: Option<&mut SideDraft>) -> Result<Draft> {
        let extra = Message::parse(self.network.extra.clone())?;
        let mut draft = Draft::default()
            .int(model::IR_VERSION, self.file_version(extra.int(model::IR_VERSION)?))
            .raw(&extra.except(&[model::IR_VERSION]))
            .message(model::GRAPH, self.graph(self.network.entries[0], side)?);
        let mut opsets = self.network.opsets.clone();
        for domain in self.network.nodes().map(|node| &node.domain).filter(|domain| !domain.is_empty()) {
            opsets.entry(domain.clone()).or_insert(1);
        }
        for (domain, version) in opsets {
            let import = Draft::default().text(opset::DOMAIN, &domain).int(opset::VERSION, version);
            draft = draft.message(model::OPSET_IMPORT, import);
        }
        Ok(draft)
    }

    fn graph(&self, id: GraphId, mut side: Option<&mut SideDraft>) -> Result<Draft> {
        let (network, graph) = (&self.network, &self.network[id]);
        let mut draft = Draft::default();
        for node in &graph.nodes {
            draft = draft.message(graph::NODE, self.node(node, side.as_deref_mut())?);
        }
        draft = draft.text(graph::NAME, if graph.name.is_empty() { "graph" } else { &graph.name });
        for (id, constant) in self.constants[id.0].iter().filter_map(|&id| Some((id, network[id].constant.as_ref()?))) {
            let stored = tensor::write(constant, side.as_deref_mut()).text(field::tensor::NAME, &self.names[id.0]);
            draft = draft.message(graph::INITIALIZER, stored.raw(&value::stored_notes(&network[id])));
        }
        for (number, ports) in [(graph::INPUT, &graph.inputs), (graph::OUTPUT, &graph.outputs)] {
            for &port in ports {
                draft = draft.message(number, value::write_port(&network[port], &self.names[port.0]));
            }
        }
        let outputs: HashSet<_> = graph.outputs.iter().collect();
        for node in &graph.nodes {
            for inner in node.output_values().filter(|value| !outputs.contains(value)) {
                if let Some(info) = value::write_inner(&network[inner], &self.names[inner.0], node.domain.is_empty()) {
                    draft = draft.message(graph::VALUE_INFO, info);
                }
            }
        }
        Ok(draft.raw(&graph.extra))
    }

    fn node(&self, node: &Node, mut side: Option<&mut SideDraft>) -> Result<Draft> {
        let mut draft = Draft::default();
        for (number, slots) in [(node::INPUT, &node.inputs), (node::OUTPUT, &node.outputs)] {
            for slot in slots {
                draft = draft.text(number, slot.map_or("", |value| &self.names[value.0]));
            }
        }
        for (number, text) in [(node::NAME, &node.name), (node::OP_TYPE, &node.op), (node::DOMAIN, &node.domain)] {
            if !text.is_empty() {
                draft = draft.text(number, text);
            }
        }
        // The reader leaves an attribute's notes in the node's extra fields, under the attribute's name.
        let extra = Message::parse(node.extra.clone())?;
        let named = |noted: Message| (noted.text(field::attribute::NAME), attribute::notes(&noted));
        let mut notes: HashMap<_, _> = extra.messages(node::ATTRIBUTE).map_ok(named).try_collect()?;
        for (name, value) in &node.attributes {
            let encoded = attribute::write(name, value, side.as_deref_mut(), |body, side| self.graph(body, side))?;
            draft = draft.message(node::ATTRIBUTE, encoded.raw(&notes.remove(name).unwrap_or_default()));
        }
        Ok(draft.raw(&extra.except(&[node::ATTRIBUTE])))
    }
}
