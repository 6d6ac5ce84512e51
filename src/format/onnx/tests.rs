//! Small files spelled out field by field, for the tests in the submodules.

mod files;
mod functions;
mod inference;
mod mutation;
mod reading;
mod writing;

use bytes::Bytes;

use super::field::*;
use super::wire::{Draft, Message};
use super::{decode, dtype_code, encode};
use crate::ir::{Dim, Network, Value};
use crate::tensor::{DType, Tensor};

/// A field number that no ONNX message has.
const UNKNOWN_FIELD: u32 = 999;

fn texts(draft: Draft, number: u32, words: &str) -> Draft {
    words.split_whitespace().fold(draft, |draft, word| draft.text(number, word.trim_matches('-')))
}

fn messages(draft: Draft, number: u32, parts: impl IntoIterator<Item = Draft>) -> Draft {
    parts.into_iter().fold(draft, |draft, part| draft.message(number, part))
}

/// From `y z = domain.Op a - b`, where `-` is a slot that is left out.
fn op(line: &str) -> Draft {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let (operator, inputs) = call.split_once(' ').unwrap_or((call, ""));
    let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
    let draft = Draft::default().text(node::OP_TYPE, operator).text(node::DOMAIN, domain);
    texts(texts(draft, node::INPUT, inputs), node::OUTPUT, outputs)
}

fn setting(name: &str, code: i64) -> Draft {
    Draft::default().text(attribute::NAME, name).int(attribute::TYPE, code)
}

fn with(node: Draft, attribute: Draft) -> Draft {
    node.message(node::ATTRIBUTE, attribute)
}

fn with_int(node: Draft, name: &str, value: i64) -> Draft {
    with(node, setting(name, 2).int(attribute::INT, value))
}

fn with_body(node: Draft, name: &str, body: Draft) -> Draft {
    with(node, setting(name, 5).message(attribute::GRAPH, body))
}

fn branching(line: &str, then: Draft, otherwise: Draft) -> Draft {
    with_body(with_body(op(line), "then_branch", then), "else_branch", otherwise)
}

fn named(name: &str) -> Draft {
    Draft::default().text(value_info::NAME, name)
}

/// Words that are not numbers name their sizes.
fn typed(name: &str, dtype: DType, sizes: &str) -> Draft {
    let size = |word: &str| match word.parse() {
        Ok(size) => Draft::default().int(dim::VALUE, size),
        Err(_) => Draft::default().text(dim::NAME, word),
    };
    let sizes = messages(Draft::default(), shape::DIM, sizes.split_whitespace().map(size));
    let tensor = Draft::default().int(tensor_type::ELEMENT, dtype_code(dtype)).message(tensor_type::SHAPE, sizes);
    named(name).message(value_info::TYPE, Draft::default().message(value_type::TENSOR, tensor))
}

/// A stored tensor without its data.
fn header(name: &str, dtype: DType, dims: &[i64]) -> Draft {
    let draft = Draft::default().text(tensor::NAME, name).int(tensor::DATA_TYPE, dtype_code(dtype));
    dims.iter().fold(draft, |draft, &size| draft.int(tensor::DIMS, size))
}

fn stored(name: &str, contents: &Tensor) -> Draft {
    super::tensor::write(contents, None).text(tensor::NAME, name)
}

/// A graph without inputs.
fn body(nodes: impl IntoIterator<Item = Draft>, outputs: &str) -> Draft {
    messages(messages(Draft::default(), graph::NODE, nodes), graph::OUTPUT, outputs.split_whitespace().map(named))
}

/// A graph that is fed `x`, of shape `[n, 4]`, and the boolean `c`.
fn main_graph(nodes: impl IntoIterator<Item = Draft>, outputs: &str) -> Draft {
    messages(body(nodes, outputs), graph::INPUT, [typed("x", DType::F32, "n 4"), typed("c", DType::Bool, "")])
}

fn import(domain: &str, version: i64) -> Draft {
    Draft::default().text(opset::DOMAIN, domain).int(opset::VERSION, version)
}

fn file(graph: Draft) -> Draft {
    Draft::default().int(model::IR_VERSION, 8).message(model::GRAPH, graph).message(model::OPSET_IMPORT, import("", 17))
}

/// A function of the domain `local`, from `outputs = Name inputs`.
fn definition(line: &str, nodes: impl IntoIterator<Item = Draft>) -> Draft {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let (name, inputs) = call.split_once(' ').unwrap();
    let draft = Draft::default().text(function::NAME, name).text(function::DOMAIN, "local");
    messages(texts(texts(draft, function::INPUT, inputs), function::OUTPUT, outputs), function::NODE, nodes)
}

fn read(file: Draft) -> Network {
    decode(file.into_bytes(), None).unwrap()
}

fn refusal(file: Draft) -> String {
    decode(file.into_bytes(), None).unwrap_err().to_string()
}

fn written(network: &Network) -> Bytes {
    encode(network, "unused").unwrap().main.concat().into()
}

fn reread(network: &Network) -> Network {
    decode(written(network), None).unwrap()
}

fn written_graph(network: &Network) -> Message {
    Message::parse(written(network)).unwrap().message(model::GRAPH).unwrap()
}

fn find<'a>(network: &'a Network, name: &str) -> &'a Value {
    network.values.iter().find(|value| value.name == name).unwrap_or_else(|| panic!("no value `{name}`"))
}

/// The nodes that can run, in the notation of [`op`].
fn listing(network: &Network) -> Vec<String> {
    let names = |slots: &[Option<_>]| {
        slots
            .iter()
            .map(|slot| slot.map_or("-", |id: crate::ir::ValueId| &network[id].name))
            .collect::<Vec<_>>()
            .join(" ")
    };
    network.nodes().map(|node| format!("{} = {} {}", names(&node.outputs), node.op, names(&node.inputs))).collect()
}

/// A shape in the notation of [`typed`], with `?` for an unknown size.
fn sizes(value: &Value) -> String {
    let word = |dim: &Dim| match dim {
        Dim::Fixed(size) => size.to_string(),
        Dim::Named(name) => name.clone(),
        Dim::Unknown => "?".to_owned(),
    };
    value.shape.as_ref().map_or("unknown".to_owned(), |shape| shape.iter().map(word).collect::<Vec<_>>().join(" "))
}
