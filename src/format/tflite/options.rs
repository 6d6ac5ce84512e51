//! Operators' option tables: the fields that we interpret are attributes, and the others are carried over.

use std::collections::BTreeMap;

use bytemuck::{Pod, pod_collect_to_vec};
use flatbuffers::{FlatBufferBuilder, Push, UnionWIPOffset, WIPOffset, field_index_to_field_offset};
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::error::{Result, bail};
use crate::ir::{Attribute, GraphId, Node};

pub const FUSED_ACTIVATION: &str = "fused_activation";
const MOST_FIELDS: u16 = 255;

/// An option table as it is stored.
#[derive(Serialize, Deserialize)]
pub struct Options {
    pub kind: OptionsKind,
    fields: BTreeMap<u16, Field>,
}

/// A table's type, by its number in the first or the second of an operator's two unions.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum OptionsKind {
    First(u8),
    Second(u8),
}

#[derive(Serialize, Deserialize)]
enum Field {
    Scalar(Vec<u8>),
    Vector { width: usize, bytes: Vec<u8> },
}

/// How an interpreted field is stored.
#[derive(Clone, Copy)]
enum Type {
    Byte,
    Int,
    /// An integer whose default is 1.
    Factor,
    /// A flag whose default is true.
    Set,
    Float,
    Ints,
    Text,
    Graph,
}

type Fields = &'static [(&'static str, u16, Type)];

/// The type of an operator's table, and the name and slot of each field that we interpret.
#[rustfmt::skip]
fn interpreted(op: &str) -> Option<(OptionsKind, Fields)> {
    use Type::{Byte, Factor, Float, Graph, Int, Ints, Set, Text};
    const FUSED: &str = FUSED_ACTIVATION;
    let (number, fields): (u8, Fields) = match op {
        "CONV_2D" => (1, &[("padding", 0, Byte), ("stride_w", 1, Int), ("stride_h", 2, Int), (FUSED, 3, Byte),
            ("dilation_w", 4, Factor), ("dilation_h", 5, Factor)]),
        "DEPTHWISE_CONV_2D" => (2, &[("padding", 0, Byte), ("stride_w", 1, Int), ("stride_h", 2, Int),
            ("depth_multiplier", 3, Int), (FUSED, 4, Byte), ("dilation_w", 5, Factor), ("dilation_h", 6, Factor)]),
        "AVERAGE_POOL_2D" | "MAX_POOL_2D" | "L2_POOL_2D" => (5, &[("padding", 0, Byte), ("stride_w", 1, Int),
            ("stride_h", 2, Int), ("filter_w", 3, Int), ("filter_h", 4, Int), (FUSED, 5, Byte)]),
        "RNN" => (7, &[("activation", 0, Byte)]),
        "UNIDIRECTIONAL_SEQUENCE_RNN" => (31, &[("time_major", 0, Byte), ("activation", 1, Byte)]),
        "FULLY_CONNECTED" => (8, &[(FUSED, 0, Byte), ("weights_format", 1, Byte), ("keep_num_dims", 2, Byte),
            ("asymmetric_inputs", 3, Byte)]),
        "SOFTMAX" => (9, &[("beta", 0, Float)]),
        "CONCATENATION" => (10, &[("axis", 0, Int)]),
        "ADD" => (11, &[(FUSED, 0, Byte), ("power_of_two_scales", 1, Set)]),
        "LOCAL_RESPONSE_NORMALIZATION" =>
            (13, &[("radius", 0, Int), ("bias", 1, Float), ("alpha", 2, Float), ("beta", 3, Float)]),
        "RESIZE_BILINEAR" => (15, &[("align_corners", 2, Byte), ("half_pixel_centers", 3, Byte)]),
        "RESHAPE" => (17, &[("new_shape", 0, Ints)]),
        "SPACE_TO_DEPTH" => (19, &[("block_size", 0, Int)]),
        "MUL" => (21, &[(FUSED, 0, Byte)]),
        "GATHER" => (23, &[("axis", 0, Int), ("batch_dims", 1, Int)]),
        "MEAN" | "SUM" | "REDUCE_PROD" | "REDUCE_MAX" | "REDUCE_MIN" | "REDUCE_ANY" | "REDUCE_ALL" =>
            (27, &[("keep_dims", 0, Byte)]),
        "SUB" => (28, &[(FUSED, 0, Byte), ("power_of_two_scales", 1, Set)]),
        "DIV" => (29, &[(FUSED, 0, Byte)]),
        "SQUEEZE" => (30, &[("squeeze_dims", 0, Ints)]),
        "STRIDED_SLICE" => (32, &[("begin_mask", 0, Int), ("end_mask", 1, Int), ("ellipsis_mask", 2, Int),
            ("new_axis_mask", 3, Int), ("shrink_axis_mask", 4, Int), ("offset", 5, Byte)]),
        "TRANSPOSE_CONV" => (49, &[("padding", 0, Byte), ("stride_w", 1, Int), ("stride_h", 2, Int),
            (FUSED, 3, Byte)]),
        "PACK" => (59, &[("values_count", 0, Int), ("axis", 1, Int)]),
        "ONE_HOT" => (61, &[("axis", 0, Int)]),
        "UNPACK" => (64, &[("num", 0, Int), ("axis", 1, Int)]),
        "UNIDIRECTIONAL_SEQUENCE_LSTM" => (71, &[("activation", 0, Byte), ("cell_clip", 1, Float),
            ("time_major", 3, Byte), ("asymmetric_inputs", 4, Byte)]),
        "RESIZE_NEAREST_NEIGHBOR" => (74, &[("align_corners", 0, Byte), ("half_pixel_centers", 1, Byte)]),
        "LEAKY_RELU" => (75, &[("alpha", 0, Float)]),
        "MIRROR_PAD" => (77, &[("symmetric", 0, Byte)]),
        "IF" => (92, &[("then", 0, Graph), ("else", 1, Graph)]),
        "WHILE" => (93, &[("condition", 0, Graph), ("body", 1, Graph)]),
        "DEPTH_TO_SPACE" => (94, &[("block_size", 0, Int)]),
        "BATCH_MATMUL" => (101, &[("adj_x", 0, Byte), ("adj_y", 1, Byte)]),
        "CUMSUM" => (102, &[("exclusive", 0, Byte), ("reverse", 1, Byte)]),
        "CALL_ONCE" => (103, &[("body", 0, Graph)]),
        "VAR_HANDLE" => (111, &[("container", 0, Text), ("shared_name", 1, Text)]),
        "GELU" => (116, &[("approximate", 0, Byte)]),
        "STABLEHLO_COMPOSITE" => return Some((OptionsKind::Second(21), &[("body", 1, Graph)])),
        _ => return None,
    };
    Some((OptionsKind::First(number), fields))
}

pub fn takes_fused_activation(op: &str) -> bool {
    interpreted(op).is_some_and(|(_, fields)| fields.iter().any(|&(name, ..)| name == FUSED_ACTIVATION))
}

impl OptionsKind {
    /// The element width of a field that is a vector or a string.
    fn vector_width(self, slot: u16) -> Option<usize> {
        match (self, slot) {
            (Self::First(8), 5) | (Self::First(111), 0 | 1) => Some(1),
            (Self::First(3), 1 | 2) | (Self::First(17 | 30 | 115), 0) => Some(4),
            (Self::Second(4), 4) | (Self::Second(5), 0 | 2 | 5) | (Self::Second(21), 0 | 2) => Some(1),
            (Self::Second(4), 16) | (Self::Second(5 | 12), 4) | (Self::Second(23), 0) => Some(4),
            (Self::Second(2 | 6 | 9 | 17), 0)
            | (Self::Second(3 | 10), 0..=2)
            | (Self::Second(4), 0..=3 | 7 | 10 | 13)
            | (Self::Second(7), 1..=3)
            | (Self::Second(12), 0..=3)
            | (Self::Second(13), 0..=4)
            | (Self::Second(16), 0..=2 | 4) => Some(8),
            _ => None,
        }
    }

    fn is_known(self) -> bool {
        matches!(self, Self::First(..=126) | Self::Second(..=23))
    }
}

impl Options {
    pub fn read(kind: OptionsKind, table: Table<'_>) -> Result<Self> {
        let mut fields = BTreeMap::new();
        for (slot, bytes) in table.fields()? {
            if slot > MOST_FIELDS {
                bail!("its options have more than {MOST_FIELDS} fields");
            }
            let field = match kind.vector_width(slot) {
                Some(width) => Field::Vector { width, bytes: table.shared(slot, width)?.to_vec() },
                None if !kind.is_known() && bytes.len() >= 4 && table.could_point(slot) => {
                    bail!("its options are of a type that is newer than quantline, and cannot be copied safely")
                }
                None => Field::Scalar(bytes.to_vec()),
            };
            table.file.charge(field.bytes().len())?;
            fields.insert(slot, field);
        }
        Ok(Self { kind, fields })
    }

    /// The interpreted fields of an operator. Like a runtime, it ignores a table of the wrong type.
    pub fn attributes(stored: Option<&Self>, op: &str) -> Vec<(String, Attribute)> {
        let Some((kind, fields)) = interpreted(op) else { return Vec::new() };
        let stored = stored.filter(|options| options.kind == kind);
        let attribute = |&(name, slot, stored_as): &(&str, u16, Type)| {
            let field = stored.and_then(|options| options.fields.get(&slot));
            let attribute = match stored_as {
                Type::Byte => Attribute::Int(field.map_or(0, Field::first::<u8>).into()),
                Type::Set => Attribute::Int(field.map_or(1, Field::first::<u8>).into()),
                Type::Int => Attribute::Int(field.map_or(0, Field::first::<i32>).into()),
                Type::Factor => Attribute::Int(field.map_or(1, Field::first::<i32>).into()),
                Type::Float => Attribute::Float(field.map_or(0.0, Field::first)),
                Type::Graph => Attribute::Graph(GraphId(field.map_or(0, Field::first::<u32>) as usize)),
                Type::Text => Attribute::Text(String::from_utf8_lossy(field?.bytes()).into_owned()),
                Type::Ints => {
                    Attribute::Ints(pod_collect_to_vec::<u8, i32>(field?.bytes()).into_iter().map(i64::from).collect())
                }
            };
            Some((name.to_owned(), attribute))
        };
        fields.iter().filter_map(attribute).collect()
    }

    /// The table to store for a node: what was read, under its present attributes.
    pub fn of_node(node: &Node, read: Option<Self>) -> Option<Self> {
        let Some((kind, interpreted)) = interpreted(&node.op) else { return read };
        let mut fields = read.filter(|options| options.kind == kind).map(|options| options.fields).unwrap_or_default();
        for &(name, slot, stored_as) in interpreted {
            let field = match (node.attribute(name), stored_as) {
                (Some(&Attribute::Int(value)), Type::Byte | Type::Set) => Field::Scalar(vec![value as u8]),
                (Some(&Attribute::Int(value)), _) => Field::Scalar((value as i32).to_le_bytes().to_vec()),
                (Some(Attribute::Graph(graph)), _) => Field::Scalar((graph.0 as i32).to_le_bytes().to_vec()),
                (Some(Attribute::Float(value)), _) => Field::Scalar(value.to_le_bytes().to_vec()),
                (Some(Attribute::Ints(values)), _) => {
                    Field::Vector { width: 4, bytes: values.iter().flat_map(|&x| (x as i32).to_le_bytes()).collect() }
                }
                _ => continue,
            };
            fields.insert(slot, field);
        }
        // Runtimes read an empty table of RESHAPE's as the shape of a scalar.
        (!fields.is_empty()).then_some(Self { kind, fields })
    }

    pub fn write(&self, builder: &mut FlatBufferBuilder<'_>) -> WIPOffset<UnionWIPOffset> {
        fn vector<T: Pod + Push>(builder: &mut FlatBufferBuilder<'_>, bytes: &[u8]) -> WIPOffset<UnionWIPOffset> {
            builder.create_vector(&pod_collect_to_vec::<u8, T>(bytes)).as_union_value()
        }
        let mut vectors = Vec::new();
        for (&slot, field) in &self.fields {
            match field {
                Field::Vector { width: 8, bytes } => vectors.push((slot, vector::<u64>(builder, bytes))),
                Field::Vector { width: 4, bytes } => vectors.push((slot, vector::<u32>(builder, bytes))),
                Field::Vector { bytes, .. } => vectors.push((slot, builder.create_byte_string(bytes).as_union_value())),
                Field::Scalar(_) => {}
            }
        }
        let start = builder.start_table();
        for (slot, vector) in vectors {
            builder.push_slot_always(field_index_to_field_offset(slot), vector);
        }
        for (&slot, field) in &self.fields {
            let Field::Scalar(bytes) = field else { continue };
            let slot = field_index_to_field_offset(slot);
            match bytes.len() {
                8 => builder.push_slot_always(slot, field.first::<u64>()),
                4 => builder.push_slot_always(slot, field.first::<u32>()),
                2 => builder.push_slot_always(slot, field.first::<u16>()),
                _ => builder.push_slot_always(slot, field.first::<u8>()),
            }
        }
        builder.end_table(start).as_union_value()
    }
}

impl Field {
    fn bytes(&self) -> &[u8] {
        let (Self::Scalar(bytes) | Self::Vector { bytes, .. }) = self;
        bytes
    }

    fn first<T: Pod>(&self) -> T {
        pod_collect_to_vec(self.bytes()).first().copied().unwrap_or_else(T::zeroed)
    }
}
