//! Reads a model's graphs into the IR, resolving every name to a value.

mod function;
mod scope;

use std::collections::BTreeMap;

use bytes::Bytes;

use super::field::{self, graph, model, node, opset, sparse_tensor, value_info};
use super::side_files::SideFiles;
use super::value::{self, Trust};
use super::wire::{Draft, Message};
use super::{attribute, infer_types, order, tensor};
use crate::error::{Error, Result, bail};
use crate::ir::{Attribute, Format, Graph, Network, Node, OWN_DOMAIN, TFLITE_DOMAIN, Value, ValueId};
use crate::tensor::Tensor;
use function::Functions;
use scope::Scope;

/// The deepest nesting of bodies and function calls together.
const MAX_DEPTH: usize = 64;
const LONG_MESSAGE: usize = 400;

struct Reader<'a> {
    network: Network,
    side_files: &'a mut SideFiles,
    functions: Functions,
    depth: usize,
}

pub fn network(bytes: Bytes, side_files: &mut SideFiles) -> Result<Network> {
    let model = Message::parse(bytes)?;
    let incomplete = |lack| {
        Error::new(format!("the file has no {lack}: it is cut short or not ONNX"))
            .with_help("download or export the network again")
    };
    if !model.has(model::GRAPH) {
        return Err(incomplete("graph"));
    }
    let mut network = Network::new(Format::Onnx);
    network.opsets = opsets(&model, model::OPSET_IMPORT)?;
    if network.opsets.is_empty() {
        return Err(incomplete("operator set version"));
    }
    let mut reader = Reader { network, side_files, functions: Functions::of(&model)?, depth: 0 };
    let main = reader.graph(&model.message(model::GRAPH)?, &Scope::default())?;
    let Reader { mut network, functions, .. } = reader;
    let entry = network.entries[0];
    network[entry] = main;
    network.extra = model.except(&[model::GRAPH, model::OPSET_IMPORT, model::FUNCTIONS]);
    order::sort(&mut network, entry)?;
    functions.settle(&model, &mut network);
    infer_types(&mut network);
    Ok(network)
}

/// ONNX's own domain has two spellings.
fn domain(message: &Message, number: u32) -> String {
    Some(message.text(number)).filter(|domain| domain != "ai.onnx").unwrap_or_default()
}

fn opsets(importer: &Message, number: u32) -> Result<BTreeMap<String, i64>> {
    let read = |import: Message| Ok((domain(&import, opset::DOMAIN), import.int(opset::VERSION)?));
    importer.messages(number).map(|import| read(import?)).collect()
}

/// Names the part of the network that an error is about. Of deeply nested parts, the innermost are enough.
fn at<'a>(part: &'a str, name: &'a [u8]) -> impl Fn(Error) -> Error + 'a {
    move |error| match error.to_string().len() {
        ..LONG_MESSAGE => error.within(format!("{part} `{}`", String::from_utf8_lossy(name))),
        _ => error,
    }
}

impl Reader<'_> {
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MAX_DEPTH {
            bail!("bodies and function calls are nested past the limit of {MAX_DEPTH}");
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }

    fn define(&mut self, name: Bytes, scope: &mut Scope) -> Result<ValueId> {
        let label = scope.label(&name);
        self.functions.charge_item(&label)?;
        let value = self.network.add_value(Value { name: label, ..Value::default() });
        scope.bind(name, Some(value))?;
        Ok(value)
    }

    fn set_constant(&mut self, id: ValueId, tensor: Tensor) {
        let value = &mut self.network[id];
        *value = Value { extra: value.extra.clone(), ..Value::constant(&value.name, tensor) };
    }

    fn graph(&mut self, stored: &Message, outer: &Scope) -> Result<Graph> {
        let trust = if self.depth == 0 { Trust::Shape } else { Trust::Rank };
        let mut scope = outer.inner();
        let values = [graph::INPUT, graph::OUTPUT, graph::VALUE_INFO, graph::INITIALIZER, graph::SPARSE_INITIALIZER];
        let extra = stored.except(&[&values[..], &[graph::NAME, graph::NODE]].concat());
        let mut graph = Graph { name: stored.text(graph::NAME), extra, ..Graph::default() };
        self.initializers(stored, &mut scope, &mut graph.nodes)?;
        let first_input = ValueId(self.network.values.len());
        for info in stored.messages(graph::INPUT) {
            let info = info?;
            let name = info.bytes(value_info::NAME);
            if scope.local(&name).is_none_or(|initializer| initializer >= first_input) {
                let input = self.define(name.clone(), &mut scope)?;
                value::declare(&mut self.network[input], &info, trust).map_err(at("input", &name))?;
                graph.inputs.push(input);
            }
        }
        let first_inner = ValueId(self.network.values.len());
        let nodes: Vec<_> = stored.messages(graph::NODE).collect::<Result<_>>()?;
        for name in nodes.iter().flat_map(|node| node.all(node::OUTPUT)).filter(|name| !name.is_empty()) {
            self.define(name, &mut scope)?;
        }
        self.declare_inner(stored, graph::VALUE_INFO, &scope, first_inner)?;
        for node in &nodes {
            self.node(node, &scope, &mut graph.nodes)?;
        }
        for info in stored.messages(graph::OUTPUT) {
            let info = info?;
            let name = info.bytes(value_info::NAME);
            let Ok(Some(output)) = scope.find(&name) else {
                bail!("nothing defines the output `{}`", scope.label(&name))
            };
            if scope.local(&name).is_some() && !(first_input..first_inner).contains(&output) {
                value::declare(&mut self.network[output], &info, trust).map_err(at("output", &name))?;
            }
            graph.outputs.push(output);
        }
        Ok(graph)
    }

    /// A sparse initializer becomes a Constant node, so that every value is a constant or has a source.
    fn initializers(&mut self, stored: &Message, scope: &mut Scope, nodes: &mut Vec<Node>) -> Result<()> {
        for initializer in stored.messages(graph::INITIALIZER) {
            let initializer = initializer?;
            let name = initializer.bytes(field::tensor::NAME);
            let tensor = tensor::read(&initializer, self.side_files).map_err(at("tensor", &name))?;
            let id = self.define(name, scope)?;
            self.set_constant(id, tensor);
            value::keep_stored_notes(&mut self.network[id], &tensor::notes(&initializer));
        }
        for sparse in stored.all(graph::SPARSE_INITIALIZER) {
            let name = Message::parse(sparse.clone())?.message(sparse_tensor::VALUES)?.bytes(field::tensor::NAME);
            let contents = attribute::from_sparse(&sparse).map_err(at("tensor", &name))?;
            let id = self.define(name, scope)?;
            nodes.push(self.network.make_node("Constant", &[], &[id]).with(attribute::SPARSE_VALUE, contents));
        }
        Ok(())
    }

    /// Applies a list of declarations to the scope's values from `first` on.
    fn declare_inner(&mut self, stored: &Message, number: u32, scope: &Scope, first: ValueId) -> Result<()> {
        for info in stored.messages(number) {
            let info = info?;
            let name = info.bytes(value_info::NAME);
            if let Some(id) = scope.local(&name).filter(|&id| id >= first) {
                value::declare(&mut self.network[id], &info, Trust::Rank).map_err(at("value", &name))?;
            }
        }
        Ok(())
    }

    /// Appends what a stored node stands for: itself, the nodes of the function that it calls, or nothing.
    fn node(&mut self, stored: &Message, scope: &Scope, nodes: &mut Vec<Node>) -> Result<()> {
        let name = stored.bytes(node::NAME);
        let label = if name.is_empty() { stored.all(node::OUTPUT).next().unwrap_or_default() } else { name.clone() };
        let mut read = || {
            let mut node = self.network.make_node(&stored.text(node::OP_TYPE), &[], &[]);
            node.domain = domain(stored, node::DOMAIN);
            node.name = if name.is_empty() { String::new() } else { scope.label(&name) };
            self.functions.charge_item(&node.name)?;
            node.inputs = stored.all(node::INPUT).map(|name| scope.find(&name)).collect::<Result<_>>()?;
            node.outputs = stored.all(node::OUTPUT).map(|name| scope.find(&name)).collect::<Result<_>>()?;
            match self.functions.called_by(&node, stored) {
                Some(function) => self.nested(|reader| reader.inline(&function, &node, stored, scope, nodes)),
                None => self.operator(node, stored, scope).map(|node| nodes.extend(node)),
            }
        };
        read().map_err(at("node", &label))
    }

    fn operator(&mut self, mut node: Node, stored: &Message, scope: &Scope) -> Result<Option<Node>> {
        if node.op.is_empty() {
            bail!("it names no operator");
        }
        if [OWN_DOMAIN, TFLITE_DOMAIN].contains(&node.domain.as_str()) {
            bail!("the domain `{}` is reserved", node.domain);
        }
        let known = [node::INPUT, node::OUTPUT, node::NAME, node::OP_TYPE, node::ATTRIBUTE, node::DOMAIN];
        let mut extra = Draft::default().raw(&stored.except(&known));
        for (name, given, scope) in scope.attributes(stored)? {
            let attribute = self.attribute(&given, scope).map_err(at("attribute", name.as_bytes()))?;
            let notes = attribute::notes(&given);
            if !notes.is_empty() && !matches!(attribute, Attribute::Opaque(_)) {
                let named = Draft::default().text(field::attribute::NAME, &name);
                extra = extra.message(node::ATTRIBUTE, named.raw(&notes));
            }
            node.attributes.push((name, attribute));
        }
        node.extra = extra.into_bytes();
        if node.is("Constant")
            && let ([(_, attribute)], [Some(output)]) = (&node.attributes[..], &node.outputs[..])
            && let Some(tensor) = attribute::constant(attribute)
        {
            self.set_constant(*output, tensor);
            return Ok(None);
        }
        Ok(Some(node))
    }

    fn attribute(&mut self, given: &Message, scope: &Scope) -> Result<Attribute> {
        self.functions.note_attribute(given)?;
        let Some(body) = attribute::body(given)? else { return attribute::read(given, self.side_files) };
        let body = self.nested(|reader| reader.graph(&body, scope))?;
        Ok(Attribute::Graph(self.network.add_graph(body)))
    }
}
