//! Builds small ONNX networks from a line of text, and runs them, for tests.
//!
//! Statements are separated by `;`:
//!
//! - `input x 1,?,4` is a float input; `input i 2 int64` has another type.
//! - `w = random 4,3` is a positive constant. `float`, `floats`, `int`, `ints` and `bool` spell one out.
//! - `y,z = Split x _ axis=1 pads=[0,1] alpha=0.5 mode=edge body=@b` is a node, with `_` for an omitted input.
//! - `graph b` opens a body. `return y z` closes it, and at last the main graph.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::exec::Program;
use crate::format::onnx::infer_types;
use crate::ir::{Attribute, Dim, Format, Graph, GraphId, Network, Value, ValueId};
use crate::sample::Sample;
use crate::tensor::{DType, Tensor};

fn list<T: std::str::FromStr>(text: &str) -> Vec<T> {
    text.split(',').filter_map(|item| item.parse().ok()).collect()
}

fn noise(shape: Vec<usize>, seed: usize, low: f32) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let values = (0..shape.iter().product()).map(|_: usize| low + (1.0 - low) * random.f32()).collect();
    Tensor::from_vec(shape, values)
}

fn constant(kind: &str, text: &str, seed: usize) -> Option<Tensor> {
    Some(match kind {
        "random" => noise(list(text), seed, 0.2),
        "float" => Tensor::scalar(list::<f32>(text)[0]),
        "floats" => Tensor::vector(list::<f32>(text)),
        "int" => Tensor::scalar(list::<i64>(text)[0]),
        "ints" => Tensor::vector(list::<i64>(text)),
        "bool" => Tensor::scalar(list::<u8>(text)[0]).cast(DType::Bool)?,
        _ => return None,
    })
}

fn attribute(text: &str, graphs: &BTreeMap<&str, GraphId>) -> Attribute {
    match (text.strip_prefix('@'), text.strip_prefix('[').map(|items| items.trim_end_matches(']'))) {
        (Some(graph), _) => Attribute::Graph(graphs[graph]),
        (_, Some(items)) if items.contains('.') => Attribute::Floats(list(items)),
        (_, Some(items)) => Attribute::Ints(list(items)),
        _ => (text.parse().map(Attribute::Int))
            .or_else(|_| text.parse().map(Attribute::Float))
            .unwrap_or_else(|_| Attribute::Text(text.to_owned())),
    }
}

fn input(name: &str, shape: &str, dtype: Option<&&str>) -> Value {
    let dtype = [DType::I64, DType::Bool].into_iter().find(|known| Some(&known.to_string().as_str()) == dtype);
    let sizes = shape.split(',').filter(|&size| size != "-").map(|size| size.parse().map_or(Dim::Unknown, Dim::Fixed));
    Value { shape: Some(sizes.collect()), ..Value::new(name, dtype.unwrap_or(DType::F32)) }
}

pub fn sketch(opset: i64, text: &str) -> Network {
    let mut network = Network::new(Format::Onnx);
    network.opsets.insert(String::new(), opset);
    let (mut values, mut graphs, mut open) = (BTreeMap::<&str, ValueId>::new(), BTreeMap::new(), vec![GraphId(0)]);
    for statement in text.split(';') {
        let graph = open[open.len() - 1];
        match statement.split_whitespace().collect_vec()[..] {
            ["input", name, shape, ref dtype @ ..] => {
                values.insert(name, network.add_value(input(name, shape, dtype.first())));
                network[graph].inputs.push(values[name]);
            }
            ["graph", name] => {
                graphs.insert(name, network.add_graph(Graph { name: name.to_owned(), ..Graph::default() }));
                open.push(graphs[name]);
            }
            ["return", ref names @ ..] => {
                network[graph].outputs = names.iter().map(|name| values[name]).collect();
                open.pop();
            }
            [name, "=", kind, text] if let Some(tensor) = constant(kind, text, network.values.len()) => {
                values.insert(name, network.add_constant(name, tensor));
            }
            [names, "=", op, ref arguments @ ..] => {
                let mut node = network.make_node(op, &[], &[]);
                for argument in arguments {
                    match argument.split_once('=') {
                        Some((key, text)) => node.set_attribute(key, attribute(text, &graphs)),
                        None => node.inputs.push((*argument != "_").then(|| values[argument])),
                    }
                }
                for name in names.split(',') {
                    values.insert(name, network.add_value(Value { name: name.to_owned(), ..Value::default() }));
                    node.outputs.push(Some(values[name]));
                }
                network[graph].nodes.push(node);
            }
            _ => panic!("cannot read `{statement}`"),
        }
    }
    infer_types(&mut network);
    network
}

/// The operators of all graphs, the main one first.
pub fn operators(network: &Network) -> String {
    network.nodes().map(|node| &node.op).join(" ")
}

/// The outputs for seeded inputs between -1 and 1. An open axis has size 2.
pub fn run(network: &Network) -> Vec<Tensor> {
    let feed = |(seed, &input): (usize, &ValueId)| {
        let shape = network[input].shape.iter().flatten().map(|size| size.fixed().unwrap_or(2)).collect();
        noise(shape, seed, -1.0).cast(network[input].dtype.unwrap()).unwrap()
    };
    let inputs = network.main().inputs.iter().enumerate().map(feed).collect();
    let sample = Sample { name: "noise".to_owned(), graph: network.entries[0], inputs, label: None };
    Program::new(network).unwrap().run(&sample, &mut ()).unwrap()
}

#[track_caller]
pub fn assert_close(actual: &[Tensor], expected: &[Tensor], case: &str) {
    for (actual, expected) in actual.iter().zip_eq(expected) {
        assert_eq!((actual.dtype(), actual.shape()), (expected.dtype(), expected.shape()), "{case}");
        for (a, b) in actual.to_f32().iter().zip(expected.to_f32().iter()) {
            assert!(a == b || (a - b).abs() <= 1e-4 * (1.0 + b.abs()), "{a} is not {b} in {case}");
        }
    }
}
