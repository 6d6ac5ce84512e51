//! A network as a TFLite file: a small flatbuffer, then the weights that it points to.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, Push, UnionWIPOffset, WIPOffset, field_index_to_field_offset};
use itertools::Itertools;

use super::kept::{Kept, KeptGraph, KeptModel, KeptOperator, KeptTensor, OperatorCode, Signature};
use super::options::{Options, OptionsKind};
use super::{IDENTIFIER, SCHEMA_VERSION, activations, attachments, codes, metadata, versions};
use crate::error::{Result, bail};
use crate::format::Encoded;
use crate::ir::{Graph, Network, Node, TFLITE_DOMAIN, Value, ValueId, Wiring};

/// SIMD kernels and NPU drivers read weights in place.
const ALIGNMENT: usize = 16;
/// A flatbuffer ends at 2 GiB. Above this many bytes of weights, they are stored outside it.
const MOST_INLINE: usize = 1900 << 20;

type Offset = WIPOffset<UnionWIPOffset>;

pub fn encode(network: &Network) -> Result<Encoded> {
    encode_within(network, MOST_INLINE)
}

pub(super) fn encode_within(network: &Network, most_inline: usize) -> Result<Encoded> {
    let kept = KeptModel::of(&network.extra);
    let wiring = Wiring::new(network);
    let mut writer = Writer {
        network,
        builder: FlatBufferBuilder::new(),
        buffers: Numbering::new(),
        codes: Numbering::new(),
        offsets: HashMap::new(),
    };
    writer.buffers.number(Bytes::new());

    // Every subgraph keeps its number, since options that we do not interpret may name it.
    let (graphs, tensors): (Vec<_>, Vec<_>) =
        network.graphs.iter().map(|graph| writer.graph(graph, &wiring)).process_results(|graphs| graphs.unzip())?;
    let signatures = kept.signatures.iter().map(|signature| writer.signature(signature, &tensors[signature.graph]));
    let signatures = signatures.collect_vec();
    let metadata = metadata::updated(network, kept.metadata).into_iter();
    let metadata = metadata.map(|(name, data)| writer.metadata(&name, data)).collect_vec();
    let nameless = kept.metadata_buffers.into_iter().map(|data| writer.buffers.number(data.into())).collect_vec();
    let codes = std::mem::take(&mut writer.codes.items).iter().map(|code| writer.code(code)).collect_vec();

    let data = std::mem::take(&mut writer.buffers.items);
    let inline = data.iter().map(|bytes| bytes.len() + 2 * ALIGNMENT).sum::<usize>() <= most_inline;
    let (buffers, pointers): (Vec<_>, Vec<_>) = data.iter().map(|bytes| writer.buffer(bytes.len(), inline)).unzip();
    let fields = [
        (0, Field::Word(SCHEMA_VERSION)),
        (1, writer.vector(&codes)),
        (2, writer.vector(&graphs)),
        (3, writer.text(&kept.description)),
        (4, writer.vector(&buffers)),
        (5, writer.unless_empty(&nameless)),
        (6, writer.unless_empty(&metadata)),
        (7, writer.unless_empty(&signatures)),
    ];
    let model = writer.table(&fields);
    writer.builder.finish(model, Some(IDENTIFIER));

    let mut head = writer.builder.finished_data().to_vec();
    let (mut chunks, mut length) = (Vec::new(), head.len());
    for (bytes, from_end) in data.into_iter().zip(pointers).filter(|(bytes, _)| !bytes.is_empty()) {
        let (pointer, start) = (head.len() - from_end, (length + 4).next_multiple_of(ALIGNMENT));
        let mut before = vec![0; start - length];
        if inline {
            head[pointer..][..4].copy_from_slice(&((start - 4 - pointer) as u32).to_le_bytes());
            before[start - length - 4..].copy_from_slice(&(bytes.len() as u32).to_le_bytes());
        } else {
            head[pointer..][..8].copy_from_slice(&(start as u64).to_le_bytes());
        }
        length = start + bytes.len();
        chunks.extend([before.into(), bytes]);
    }
    // XNNPACK's kernels read a little past the end of a tensor.
    let tail = [vec![0; ALIGNMENT], attachments::moved(&kept.attachments, length + ALIGNMENT)?].concat();
    Ok(Encoded { main: [head.into()].into_iter().chain(chunks).chain([tail.into()]).collect(), side: None })
}

/// Numbers distinct items in the order in which they come.
struct Numbering<T> {
    items: Vec<T>,
    numbers: HashMap<T, u32>,
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    fn new() -> Self {
        Self { items: Vec::new(), numbers: HashMap::new() }
    }

    fn number(&mut self, item: T) -> u32 {
        *self.numbers.entry(item).or_insert_with_key(|item| {
            self.items.push(item.clone());
            self.items.len() as u32 - 1
        })
    }
}

#[derive(Clone, Copy)]
enum Field {
    Absent,
    /// Left out when zero, which is every such field's default.
    Byte(u8),
    Word(u32),
    Offset(Offset),
}

impl Field {
    fn optional(value: Option<i32>) -> Self {
        value.map_or(Self::Absent, |value| Self::Word(value as u32))
    }
}

struct Writer<'a> {
    network: &'a Network,
    builder: FlatBufferBuilder<'a>,
    buffers: Numbering<Bytes>,
    codes: Numbering<OperatorCode>,
    /// Vectors already written. Each channel's zero takes eight bytes, so tensors share them.
    offsets: HashMap<Vec<i64>, Field>,
}

impl Writer<'_> {
    fn table(&mut self, fields: &[(u16, Field)]) -> Offset {
        let start = self.builder.start_table();
        for &(slot, field) in fields.iter().sorted_by_key(|(_, field)| matches!(field, Field::Byte(_))) {
            let slot = field_index_to_field_offset(slot);
            match field {
                Field::Absent => {}
                Field::Byte(value) => self.builder.push_slot(slot, value, 0),
                Field::Word(value) => self.builder.push_slot_always(slot, value),
                Field::Offset(offset) => self.builder.push_slot_always(slot, offset),
            }
        }
        self.builder.end_table(start).as_union_value()
    }

    fn vector<T: Push<Output: 'static> + 'static>(&mut self, items: &[T]) -> Field {
        Field::Offset(self.builder.create_vector(items).as_union_value())
    }

    fn unless_empty<T: Push<Output: 'static> + 'static>(&mut self, items: &[T]) -> Field {
        if items.is_empty() { Field::Absent } else { self.vector(items) }
    }

    fn offsets(&mut self, offsets: Vec<i64>) -> Field {
        let write = |offsets: &Vec<i64>| Field::Offset(self.builder.create_vector(offsets).as_union_value());
        *self.offsets.entry(offsets).or_insert_with_key(write)
    }

    fn text(&mut self, text: &str) -> Field {
        if text.is_empty() { Field::Absent } else { Field::Offset(self.builder.create_string(text).as_union_value()) }
    }

    /// A buffer's table, and how far from the flatbuffer's end its pointer is to be filled in.
    fn buffer(&mut self, length: usize, inline: bool) -> (Offset, usize) {
        let start = self.builder.start_table();
        if length > 0 && inline {
            self.builder.push_slot_always(field_index_to_field_offset(0), 0u32);
        } else if length > 0 {
            self.builder.push_slot_always(field_index_to_field_offset(2), length as u64);
            self.builder.push_slot_always(field_index_to_field_offset(1), 0u64);
        }
        let pointer = self.builder.unfinished_data().len();
        (self.builder.end_table(start).as_union_value(), pointer)
    }

    fn metadata(&mut self, name: &str, data: Vec<u8>) -> Offset {
        let fields = [(0, self.text(name)), (1, Field::Word(self.buffers.number(data.into())))];
        self.table(&fields)
    }

    fn code(&mut self, code: &OperatorCode) -> Offset {
        let fields = [
            (0, Field::Byte(code.builtin.min(codes::LAST_SHORT_CODE) as u8)),
            (1, self.text(&code.custom)),
            (2, Field::Word(code.version as u32)),
            (3, Field::Word(code.builtin as u32)),
        ];
        self.table(&fields)
    }

    fn signature(&mut self, signature: &Signature, tensors: &Numbering<ValueId>) -> Offset {
        let graph = &self.network.graphs[signature.graph];
        let mut names = |named: &[(String, usize)], ends: &[ValueId]| {
            let entry = |(name, position): &(String, usize)| {
                let fields = [(0, self.text(name)), (1, Field::Word(tensors.numbers[&ends[*position]]))];
                self.table(&fields)
            };
            let entries = named.iter().map(entry).collect_vec();
            self.vector(&entries)
        };
        let (inputs, outputs) = (names(&signature.inputs, &graph.inputs), names(&signature.outputs, &graph.outputs));
        let key = Field::Offset(self.builder.create_string(&signature.key).as_union_value());
        self.table(&[(0, inputs), (1, outputs), (2, key), (4, Field::Word(signature.graph as u32))])
    }

    fn graph(&mut self, graph: &Graph, wiring: &Wiring<'_>) -> Result<(Offset, Numbering<ValueId>)> {
        let mut numbering = Numbering::new();
        let inputs = graph.inputs.iter().map(|&input| numbering.number(input)).collect_vec();
        let nodes = activations::fused(self.network, wiring, &graph.nodes);
        let operators: Vec<_> = nodes.iter().map(|node| self.operator(node, &mut numbering)).try_collect()?;
        let outputs = graph.outputs.iter().map(|&output| numbering.number(output)).collect_vec();

        let network = self.network;
        let ends: HashSet<ValueId> = graph.inputs.iter().chain(&graph.outputs).copied().collect();
        let mut taken: HashSet<String> = ends.iter().map(|&end| network[end].name.clone()).collect();
        let mut tensors = Vec::new();
        for (number, &id) in numbering.items.iter().enumerate() {
            let mut name = network[id].name.clone();
            while !ends.contains(&id) && !taken.insert(name.clone()) {
                name = format!("{name}_{number}");
            }
            tensors.push(self.tensor(&name, &network[id])?);
        }
        let kept = KeptGraph::of(&graph.extra);
        let fields = [
            (0, self.vector(&tensors)),
            (1, self.vector(&inputs)),
            (2, self.vector(&outputs)),
            (3, self.vector(&operators)),
            (4, self.text(kept.name.as_ref().unwrap_or(&graph.name))),
            (5, Field::optional(kept.debug_metadata)),
        ];
        Ok((self.table(&fields), numbering))
    }

    fn operator(&mut self, node: &Node, tensors: &mut Numbering<ValueId>) -> Result<Offset> {
        let kept = KeptOperator::of(&node.extra);
        let builtin =
            || Some(OperatorCode { builtin: codes::builtin_code(&node.op)?, custom: String::new(), version: 1 });
        let Some(mut code) = kept.code.or_else(builtin).filter(|_| node.domain == TFLITE_DOMAIN) else {
            bail!("{} is not a TFLite operator", node.op);
        };
        code.version = code.version.max(versions::required(self.network, node));
        let mut numbers = |slots: &[Option<ValueId>]| {
            slots.iter().map(|slot| slot.map_or(-1, |value| tensors.number(value) as i32)).collect_vec()
        };
        let (inputs, outputs) = (numbers(&node.inputs), numbers(&node.outputs));
        let intermediates = kept.intermediates.iter().map(|&value| tensors.number(value)).collect_vec();
        let mut fields = vec![
            (0, Field::Word(self.codes.number(code))),
            (1, self.vector(&inputs)),
            (2, self.vector(&outputs)),
            (5, self.unless_empty(&kept.custom_options)),
            (6, Field::Byte(kept.custom_options_format)),
            (7, self.unless_empty(&kept.mutating_inputs)),
            (8, self.unless_empty(&intermediates)),
            (13, Field::optional(kept.debug_metadata)),
        ];
        if let Some(options) = Options::of_node(node, kept.options) {
            let (slot, number) = match options.kind {
                OptionsKind::First(number) => (3, number),
                OptionsKind::Second(number) => (11, number),
            };
            fields.extend([(slot, Field::Byte(number)), (slot + 1, Field::Offset(options.write(&mut self.builder)))]);
        }
        Ok(self.table(&fields))
    }

    fn tensor(&mut self, name: &str, value: &Value) -> Result<Offset> {
        let kept = KeptTensor::of(&value.extra);
        let Some(dtype) = value.dtype else { bail!("the type of tensor `{name}` is unknown") };
        let dims = value.shape.iter().flatten();
        let signature = dims.map(|dim| dim.fixed().map_or(-1, |size| size as i32)).collect_vec();
        let size =
            |(axis, &size): (usize, &i32)| if size < 0 { kept.sizes.get(axis).copied().unwrap_or(1) } else { size };
        let sizes = signature.iter().enumerate().map(size).collect_vec();
        let data = value.constant.as_ref().filter(|_| !kept.variable).map(|constant| constant.bytes().clone());

        let quantization = match kept.quantization.filter(|_| !dtype.is_float()) {
            Some(given) => {
                vec![
                    (2, self.vector(&given.scales)),
                    (3, self.offsets(given.offsets)),
                    (6, Field::Word(given.axis as u32)),
                ]
            }
            None => Vec::new(),
        };
        let variant = |(sizes, dtype, has_rank): &(Vec<i32>, u8, u8)| {
            let fields = [(0, self.vector(sizes)), (1, Field::Byte(*dtype)), (2, Field::Byte(*has_rank))];
            self.table(&fields)
        };
        let variants = kept.variants.iter().map(variant).collect_vec();
        let fields = [
            (0, self.vector(&sizes)),
            (1, Field::Byte(codes::dtype_code(dtype))),
            (2, Field::Word(self.buffers.number(data.unwrap_or_default()))),
            (3, self.text(name)),
            (4, Field::Offset(self.table(&quantization))),
            (5, Field::Byte(kept.variable.into())),
            (7, if signature == sizes { Field::Absent } else { self.vector(&signature) }),
            (8, Field::Byte(value.shape.is_some().into())),
            (9, self.unless_empty(&variants)),
        ];
        Ok(self.table(&fields))
    }
}
