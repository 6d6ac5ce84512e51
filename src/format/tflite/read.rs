//! A TFLite file's bytes as a checked network.

use std::collections::HashSet;

use bytes::Bytes;
use itertools::Itertools;

use super::kept::{Kept, KeptGraph, KeptModel, KeptOperator, KeptTensor, OperatorCode, Signature};
use super::options::{Options, OptionsKind};
use super::table::{File, Table};
use super::{Quantization, SCHEMA_VERSION, activations, attachments, codes, constants, is_tflite, make_node};
use crate::error::{Error, Result, bail};
use crate::ir::{Dim, Format, Graph, GraphId, Network, Node, Value, ValueId};
use crate::tensor::Tensor;

const MOST_AXES: usize = 32;
const DEEPEST_NESTING: usize = 32;

pub fn decode(bytes: Bytes) -> Result<Network> {
    if !is_tflite(&bytes) {
        bail!("this is not a TFLite network: it lacks the file identifier `TFL3`");
    }
    let file = File::new(bytes);
    let model = file.root()?;
    let version = model.scalar::<u32>(0)?;
    if version != SCHEMA_VERSION {
        bail!("the schema version is {version}, and only {SCHEMA_VERSION} can be read");
    }
    let mut reader = Reader {
        network: Network::new(Format::Tflite),
        codes: model.tables(1)?.into_iter().map(operator_code).try_collect()?,
        buffers: model.tables(4)?.into_iter().map(|buffer| inline_or_outside(buffer, 0, 1)).try_collect()?,
        tensors: Vec::new(),
    };
    let graphs = model.tables(2)?.into_iter().enumerate();
    let graphs = graphs.map(|(index, graph)| reader.graph(graph).map_err(|e| e.within(format!("subgraph {index}"))));
    reader.network.graphs = graphs.try_collect()?;
    check_nesting(&reader.network)?;

    let copied = |index| -> Result<Vec<u8>> {
        let buffer = reader.buffer(index)?;
        file.charge(buffer.len())?;
        Ok(buffer.to_vec())
    };
    let metadata = |entry: Table<'_>| -> Result<_> { Ok((entry.text(0)?, copied(entry.scalar(1)?)?)) };
    let kept = KeptModel {
        description: model.text(3)?,
        metadata: model.tables(6)?.into_iter().map(metadata).try_collect()?,
        metadata_buffers: model.vector(5)?.into_iter().map(copied).try_collect()?,
        signatures: model.tables(7)?.into_iter().map(|signature| reader.signature(signature)).try_collect()?,
        attachments: attachments::moved(&file.bytes, 0)?,
    };
    let signed = kept.signatures.iter().map(|signature| signature.graph);
    let entries = std::iter::once(0).chain(signed).unique().map(GraphId).collect();
    reader.network.entries = entries;
    reader.network.extra = kept.packed();
    Ok(reader.network)
}

fn operator_code(table: Table<'_>) -> Result<OperatorCode> {
    Ok(OperatorCode {
        builtin: table.scalar::<i32>(3)?.max(table.scalar::<i8>(0)?.into()),
        custom: table.text(1)?,
        version: table.optional(2)?.unwrap_or(1),
    })
}

/// Bytes that large files keep after the flatbuffer, at the offset in one slot and of the size in the next.
fn inline_or_outside(table: Table<'_>, inline_slot: u16, offset_slot: u16) -> Result<Bytes> {
    match table.scalar(offset_slot)? {
        0 | 1 => table.shared(inline_slot, 1),
        offset => table.file.span(offset, table.scalar(offset_slot + 1)?),
    }
}

fn quantization(table: Option<Table<'_>>, sizes: &[usize]) -> Result<Option<Quantization>> {
    let Some(table) = table else { return Ok(None) };
    if table.scalar::<u8>(4)? != 0 {
        return Err(Error::new("it is quantized already, in blocks or by a custom method")
            .with_help("start from the float network"));
    }
    let (scales, mut offsets) = (table.vector::<f32>(2)?, table.vector::<i64>(3)?);
    // Some converters give a depthwise layer's bias the axis of its weights.
    let axis = if sizes.len() == 1 { 0 } else { table.scalar::<u32>(6)? as usize };
    if scales.len() > 1 && sizes.get(axis) != Some(&scales.len()) {
        bail!("its {} scales do not fit axis {axis} of its shape {sizes:?}", scales.len());
    }
    offsets.resize(scales.len(), offsets.first().copied().unwrap_or(0));
    Ok((!scales.is_empty()).then_some(Quantization { scales, offsets, axis }))
}

/// Fails unless there is a main graph, and bodies exist and do not call themselves.
fn check_nesting(network: &Network) -> Result<()> {
    if network.graphs.is_empty() {
        bail!("the network has no subgraph");
    }
    let mut level: Vec<_> = (0..network.graphs.len()).map(GraphId).collect();
    for _ in 0..DEEPEST_NESTING {
        level = level.iter().flat_map(|&graph| &network[graph].nodes).flat_map(Node::bodies).unique().collect();
        if let Some(missing) = level.iter().find(|graph| graph.0 >= network.graphs.len()) {
            bail!("an operator calls subgraph {}, which does not exist", missing.0);
        }
    }
    if !level.is_empty() {
        bail!("subgraphs call themselves, or are nested {DEEPEST_NESTING} deep");
    }
    Ok(())
}

struct Reader {
    network: Network,
    codes: Vec<OperatorCode>,
    buffers: Vec<Bytes>,
    /// The ids of each subgraph's tensors, as far as they are read.
    tensors: Vec<std::ops::Range<usize>>,
}

impl Reader {
    fn buffer(&self, index: u32) -> Result<Bytes> {
        match self.buffers.get(index as usize) {
            Some(buffer) => Ok(buffer.clone()),
            None if index == 0 => Ok(Bytes::new()),
            None => bail!("buffer {index} does not exist"),
        }
    }

    /// The values that a list of the latest subgraph's tensors names. -1 is one left out.
    fn slots(&self, table: Table<'_>, slot: u16) -> Result<Vec<Option<ValueId>>> {
        let ids = self.tensors.last().cloned().unwrap_or_default();
        let value = |index: i32| match usize::try_from(index).ok().and_then(|index| ids.clone().nth(index)) {
            None if index != -1 => bail!("tensor {index} does not exist"),
            id => Ok(id.map(ValueId)),
        };
        table.vector(slot)?.into_iter().map(value).collect()
    }

    fn values(&self, table: Table<'_>, slot: u16) -> Result<Vec<ValueId>> {
        Ok(self.slots(table, slot)?.into_iter().flatten().collect())
    }

    fn graph(&mut self, table: Table<'_>) -> Result<Graph> {
        let first = self.network.values.len();
        for tensor in table.tables(0)? {
            let name = tensor.text(3)?;
            let value = self.tensor(tensor).map_err(|error| error.within(format!("tensor `{name}`")))?;
            self.network.add_value(Value { name, ..value });
        }
        self.tensors.push(first..self.network.values.len());
        let (inputs, outputs) = (self.values(table, 1)?, self.values(table, 2)?);
        for &input in &inputs {
            self.network[input].constant = None;
            self.network[input].shape.get_or_insert_default();
        }

        let mut used: HashSet<ValueId> = inputs.iter().copied().collect();
        let mut nodes = Vec::new();
        for (index, operator) in table.tables(3)?.into_iter().enumerate() {
            let node = self.node(operator).and_then(|node| self.connect(node, &mut used));
            let mut node = node.map_err(|error| error.within(format!("operator {index}")))?;
            if constants::resolve(&mut self.network, &node) {
                let made = node.output(0).and_then(|output| self.network[output].constant.as_ref());
                table.file.charge(made.map_or(0, |constant| constant.bytes().len()))?;
            } else {
                constants::resolve_hybrid(&mut self.network, &mut node);
                let activation = activations::split(&mut self.network, &mut node);
                nodes.extend([node].into_iter().chain(activation));
            }
        }
        outputs.iter().try_for_each(|&output| self.require(output, &mut used))?;
        let name = table.text(4)?;
        let extra = KeptGraph { name: Some(name.clone()), debug_metadata: table.optional(5)? }.packed();
        Ok(Graph { name, inputs, outputs, nodes, extra })
    }

    fn require(&self, value: ValueId, used: &mut HashSet<ValueId>) -> Result<()> {
        if used.insert(value) && self.network[value].constant.is_none() {
            bail!("tensor `{}` is read, but it has no data and nothing before writes it", self.network[value].name);
        }
        Ok(())
    }

    /// Checks that a node reads only what exists by now, and writes only what does not.
    fn connect(&mut self, node: Node, used: &mut HashSet<ValueId>) -> Result<Node> {
        node.input_values().try_for_each(|input| self.require(input, used))?;
        for output in node.output_values() {
            if !used.insert(output) {
                bail!("tensor `{}` is written, but it has a value already", self.network[output].name);
            }
            self.network[output].constant = None;
        }
        Ok(node)
    }

    fn tensor(&self, table: Table<'_>) -> Result<Value> {
        if table.scalar::<u32>(10)? != 0 {
            bail!("its data is in another file, which cannot be read");
        }
        let dtype = codes::dtype_of_code(table.scalar(1)?);
        let (stored_sizes, signature) = (table.vector::<i32>(0)?, table.vector::<i32>(7)?);
        if stored_sizes.len() > MOST_AXES {
            bail!("it has more than {MOST_AXES} axes");
        }
        let declared = if signature.len() == stored_sizes.len() { &signature } else { &stored_sizes };
        let dim = |(&declared, &size): (&i32, &i32)| match usize::try_from(size) {
            Ok(size) if declared >= 0 => Dim::Fixed(size),
            _ => Dim::Unknown,
        };
        let has_rank = !stored_sizes.is_empty() || table.scalar::<u8>(8)? != 0;
        let shape = has_rank.then(|| declared.iter().zip(&stored_sizes).map(dim).collect());
        let sizes: Vec<_> = stored_sizes.iter().map(|&size| usize::try_from(size).unwrap_or(1)).collect();
        let Some(count) = sizes.iter().try_fold(64usize, |count, &size| count.checked_mul(size.max(1))) else {
            bail!("the shape {sizes:?} has too many elements");
        };
        let count = if sizes.contains(&0) { 0 } else { count / 64 };

        let variant = |inner: Table<'_>| -> Result<_> { Ok((inner.vector(0)?, inner.scalar(1)?, inner.scalar(2)?)) };
        let kept = KeptTensor {
            sizes: stored_sizes,
            quantization: quantization(table.table(4)?, &sizes)?,
            stored_type: Some(codes::dtype_code(dtype)),
            signature_name: None,
            variable: table.scalar::<u8>(5)? != 0,
            variants: table.tables(9)?.into_iter().map(variant).try_collect()?,
        };
        let data = self.buffer(table.scalar(2)?)?;
        table.file.charge(data.len())?;
        let constant = if let Some(sparsity) = table.table(6)? {
            Some(constants::densified(sparsity, dtype, sizes, &data)?)
        } else if data.is_empty() && kept.variable {
            let length = (count * dtype.bits().unwrap_or(0)).div_ceil(8);
            table.file.charge(length)?;
            Some(Tensor::from_bytes(dtype, sizes, vec![0; length].into())?)
        } else if data.is_empty() && count > 0 {
            None
        } else {
            Some(Tensor::from_bytes(dtype, sizes, data)?)
        };
        let value = constant.map_or(Value { shape, ..Value::new("", dtype) }, |tensor| Value::constant("", tensor));
        Ok(Value { extra: kept.packed(), ..value })
    }

    fn node(&mut self, table: Table<'_>) -> Result<Node> {
        let index = table.scalar::<u32>(0)?;
        let Some(code) = self.codes.get(index as usize).cloned() else { bail!("operator code {index} does not exist") };
        table.file.charge(code.custom.len())?;
        let op = match (code.builtin, codes::builtin_name(code.builtin)) {
            (codes::CUSTOM, _) if codes::builtin_code(&code.custom).is_none() => code.custom.clone(),
            (codes::CUSTOM, _) => format!("CUSTOM_{}", code.custom),
            (_, Some(name)) => name.to_owned(),
            (unknown, None) => format!("BUILTIN_{unknown}"),
        };
        let (kind, options) = match (table.scalar(3)?, table.scalar(11)?) {
            (0, 0) => (OptionsKind::First(0), None),
            (0, second) => (OptionsKind::Second(second), table.table(12)?),
            (first, _) => (OptionsKind::First(first), table.table(4)?),
        };
        let custom_options = inline_or_outside(table, 5, 9)?;
        table.file.charge(custom_options.len())?;
        let kept = KeptOperator {
            code: Some(code),
            options: options.map(|options| Options::read(kind, options)).transpose()?,
            custom_options: custom_options.to_vec(),
            custom_options_format: table.scalar(6)?,
            mutating_inputs: table.vector(7)?,
            intermediates: self.values(table, 8)?,
            debug_metadata: table.optional(13)?,
        };
        Ok(Node {
            inputs: self.slots(table, 1)?,
            outputs: self.slots(table, 2)?,
            attributes: Options::attributes(kept.options.as_ref(), &op),
            extra: kept.packed(),
            ..make_node(&mut self.network, &op, &[], &[])
        })
    }

    /// Also gives the signature's names to its graph and values.
    fn signature(&mut self, table: Table<'_>) -> Result<Signature> {
        let (key, graph) = (table.text(2)?, table.scalar::<u32>(4)? as usize);
        let Some(ids) = self.tensors.get(graph) else {
            bail!("signature `{key}` names subgraph {graph}, which does not exist");
        };
        let Network { graphs, values, .. } = &mut self.network;
        graphs[graph].name.clone_from(&key);
        let mut positions = |slot, ends: &[ValueId]| -> Result<Vec<_>> {
            let mut named = Vec::new();
            for entry in table.tables(slot)? {
                let (name, id) = (entry.text(0)?, ids.clone().nth(entry.scalar::<u32>(1)? as usize));
                let Some(position) = ends.iter().position(|end| Some(end.0) == id) else {
                    bail!("`{name}` of signature `{key}` is not an input or output of its subgraph");
                };
                let extra = &mut values[ends[position].0].extra;
                let mut kept = KeptTensor::of(extra);
                kept.signature_name.get_or_insert_with(|| name.clone());
                *extra = kept.packed();
                named.push((name, position));
            }
            Ok(named)
        };
        let (inputs, outputs) = (positions(0, &graphs[graph].inputs)?, positions(1, &graphs[graph].outputs)?);
        Ok(Signature { key, graph, inputs, outputs })
    }
}
