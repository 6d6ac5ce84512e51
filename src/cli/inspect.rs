//! The `inspect` command: what a network file holds.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::Path;

use itertools::Itertools;
use serde::Serialize;

use super::terminal::{STRONG, shown, table};
use crate::error::{InFile, Result};
use crate::format;
use crate::ir::{Dim, Format, Network, Node, ValueId};
use crate::report::words::{bytes, counted, printable, shortest};
use crate::tensor::{DType, Tensor};

#[derive(Serialize)]
pub struct Facts {
    format: Format,
    /// Side files included.
    bytes: u64,
    opsets: BTreeMap<String, i64>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    operators: BTreeMap<String, usize>,
    /// By element type.
    constants: BTreeMap<String, Constants>,
    quantized: Vec<Quantized>,
}

#[derive(Serialize)]
struct Port {
    /// The signature that it belongs to, where a network has several.
    graph: Option<String>,
    binding: usize,
    name: String,
    /// What a TFLite signature calls it.
    alias: Option<String>,
    r#type: String,
    /// Each axis as a size, a name or null.
    shape: Option<Vec<serde_json::Value>>,
}

#[derive(Default, Serialize)]
struct Constants {
    tensors: usize,
    elements: usize,
    bytes: u64,
}

#[derive(Serialize)]
struct Quantized {
    name: String,
    r#type: String,
    scales: Vec<f32>,
    offsets: Vec<i64>,
    /// Where there are several scales.
    axis: Option<i64>,
    block_size: Option<i64>,
}

impl Facts {
    pub fn of(path: &Path) -> Result<Self> {
        let (network, files) = format::load_with_files(path)?;
        let entries = || network.entries.iter().map(|&graph| &network[graph]);
        let ports = |graph: &str, values: &[ValueId]| {
            let graph = (network.entries.len() > 1).then(|| graph.to_owned());
            values.iter().enumerate().map(|(binding, &id)| port(&network, graph.clone(), binding, id)).collect_vec()
        };
        let mut operators = BTreeMap::new();
        let mut used: BTreeSet<_> =
            entries().flat_map(|graph| graph.inputs.iter().chain(&graph.outputs)).copied().collect();
        for node in network.nodes() {
            let is_foreign = network.format == Format::Onnx && !node.domain.is_empty();
            let name = if is_foreign { format!("{}.{}", node.domain, node.op) } else { node.op.clone() };
            *operators.entry(name).or_default() += 1;
            used.extend(node.input_values().chain(node.output_values()));
        }
        let mut constants = BTreeMap::<_, Constants>::new();
        for (id, tensor) in used.iter().filter_map(|&id| Some((id, network[id].constant.as_ref()?))) {
            let dtype = stored_dtype(&network, id).unwrap_or(tensor.dtype());
            let total = constants.entry(dtype.to_string()).or_default();
            total.tensors += 1;
            total.elements = total.elements.saturating_add(tensor.count());
            total.bytes += dtype.bits().map_or(tensor.bytes().len(), |bits| (tensor.count() * bits).div_ceil(8)) as u64;
        }
        Ok(Self {
            format: network.format,
            bytes: files.iter().map(|file| Ok(fs::metadata(file).in_file(file)?.len())).sum::<Result<_>>()?,
            opsets: network.opsets.iter().map(|(domain, &version)| (opset_name(domain), version)).collect(),
            inputs: entries().flat_map(|graph| ports(&graph.name, &graph.inputs)).collect(),
            outputs: entries().flat_map(|graph| ports(&graph.name, &graph.outputs)).collect(),
            operators,
            constants,
            quantized: match network.format {
                Format::Onnx => onnx_parameters(&network),
                Format::Tflite => used.iter().filter_map(|&id| tflite_parameters(&network, id)).collect(),
            },
        })
    }

    pub fn text(&self, path: &Path) -> String {
        let mut about = vec![if self.format == Format::Onnx { "ONNX" } else { "TFLite" }.to_owned()];
        about.extend(self.opsets.iter().map(|(domain, version)| format!("{} opset {version}", printable(domain))));
        about.extend([counted(self.operators.values().sum(), "node"), bytes(self.bytes)]);
        let operators = self.operators.iter().sorted_by_key(|(_, count)| std::cmp::Reverse(**count));
        let constants = self.constants.iter().map(|(dtype, total)| {
            [dtype.clone(), counted(total.tensors, "tensor"), counted(total.elements, "value"), bytes(total.bytes)]
        });
        let sections = [
            ("Inputs", table(self.inputs.iter().map(Port::row))),
            ("Outputs", table(self.outputs.iter().map(Port::row))),
            ("Operators", table(operators.map(|(op, count)| [op.clone(), count.to_string()]))),
            ("Constants", table(constants)),
            ("Quantization parameters", table(self.quantized.iter().map(Quantized::row))),
        ];
        let section = |(title, rows): &(_, String)| {
            format!("\n{STRONG}{title}{STRONG:#}\n{}", if rows.is_empty() { "  none\n" } else { rows })
        };
        format!("{STRONG}{}{STRONG:#}: {}\n{}", shown(path), about.join(", "), sections.iter().map(section).join(""))
    }
}

fn opset_name(domain: &str) -> String {
    if domain.is_empty() { "ai.onnx" } else { domain }.to_owned()
}

/// The type in the file, which for weights that the TFLite reader widens is not the value's own.
fn stored_dtype(network: &Network, id: ValueId) -> Option<DType> {
    let narrow = (network.format == Format::Tflite).then(|| format::tflite::stored_dtype(&network[id]));
    narrow.flatten().or(network[id].dtype)
}

fn type_name(dtype: Option<DType>) -> String {
    dtype.map_or("unknown".to_owned(), |dtype| dtype.to_string())
}

fn port(network: &Network, graph: Option<String>, binding: usize, id: ValueId) -> Port {
    let value = &network[id];
    let axis = |dim: &Dim| match dim {
        Dim::Named(name) => name.as_str().into(),
        other => other.fixed().into(),
    };
    let shape = value.shape.as_ref().map(|shape| shape.iter().map(axis).collect());
    let alias = (network.format == Format::Tflite).then(|| format::tflite::signature_name(value)).flatten();
    Port { graph, binding, name: value.name.clone(), alias, r#type: type_name(value.dtype), shape }
}

impl Port {
    fn row(&self) -> [String; 4] {
        let axis = |axis: &serde_json::Value| match axis {
            serde_json::Value::Number(size) => size.to_string(),
            other => other.as_str().unwrap_or("?").to_owned(),
        };
        let shape = self.shape.as_ref().map(|shape| format!("[{}]", shape.iter().map(axis).join(", ")));
        let binding = self.graph.iter().cloned().chain([self.binding.to_string()]).join(" ");
        let name = self.alias.as_ref().map_or(self.name.clone(), |alias| format!("{} ({alias})", self.name));
        [binding, name, self.r#type.clone(), shape.unwrap_or("any shape".to_owned())]
    }
}

/// One entry for each tensor of codes whose scales are constants.
fn onnx_parameters(network: &Network) -> Vec<Quantized> {
    let mut seen = HashSet::new();
    let parameters = |node: &Node| {
        // The tensor of codes, the tensor that names it, and the slots of its scales and offsets.
        let (codes, named, scales, offsets) = match node.op.as_str() {
            "QuantizeLinear" => (node.output(0)?, node.input(0)?, 1, 2),
            "DequantizeLinear" => (node.input(0)?, node.input(0)?, 1, 2),
            "MatMulNBits" => (node.input(1)?, node.input(1)?, 2, 3),
            _ => return None,
        };
        let scales = network.constant_input(node, scales).filter(|_| seen.insert(codes))?.to_f32().into_owned();
        let offsets = network.constant_input(node, offsets);
        let dtype = network[codes].dtype.or(offsets.map(Tensor::dtype));
        let mut quantized = Quantized {
            name: network[named].name.clone(),
            r#type: type_name(dtype),
            axis: (scales.len() > 1).then(|| node.int("axis").unwrap_or(1)),
            scales,
            offsets: offsets.map_or(vec![0], Tensor::to_i64),
            block_size: node.int("block_size").filter(|&size| size > 0),
        };
        if node.op == "MatMulNBits" {
            // Its codes and offsets are packed into bytes, and an absent offset is the middle code.
            let bits = node.int("bits").unwrap_or(4).clamp(1, 8);
            let unpack = |byte: i64| (0..8 / bits).map(move |index| byte >> (index * bits) & ((1 << bits) - 1));
            quantized.r#type = format!("uint{bits}");
            match offsets.map(Tensor::dtype) {
                None => quantized.offsets = vec![1 << (bits - 1)],
                Some(DType::U8) => quantized.offsets = quantized.offsets.into_iter().flat_map(unpack).collect(),
                Some(_) => {}
            }
        }
        Some(quantized)
    };
    network.nodes().filter_map(parameters).collect()
}

fn tflite_parameters(network: &Network, id: ValueId) -> Option<Quantized> {
    let value = &network[id];
    let format::tflite::Quantization { scales, offsets, axis } = format::tflite::quantization(value)?;
    let axis = (scales.len() > 1).then_some(axis as i64);
    Some(Quantized {
        name: value.name.clone(),
        r#type: type_name(stored_dtype(network, id)),
        scales,
        offsets,
        axis,
        block_size: None,
    })
}

impl Quantized {
    fn row(&self) -> [String; 5] {
        let span = |ends: Option<(String, String)>| ends.map(|(min, max)| [min, max].iter().dedup().join(".."));
        let scales = self.scales.iter().copied().minmax_by(f32::total_cmp).into_option();
        let offsets = self.offsets.iter().minmax().into_option();
        let sharing = match (self.block_size, self.axis) {
            (Some(size), _) => format!("{} of {size}", counted(self.scales.len(), "block")),
            (None, Some(axis)) => format!("{} on axis {axis}", counted(self.scales.len(), "channel")),
            (None, None) => String::new(),
        };
        [
            self.name.clone(),
            self.r#type.clone(),
            format!("scale {}", span(scales.map(|(min, max)| (shortest(min), shortest(max)))).unwrap_or_default()),
            format!(
                "offset {}",
                span(offsets.map(|(min, max)| (min.to_string(), max.to_string()))).unwrap_or("0".into())
            ),
            sharing,
        ]
    }
}
