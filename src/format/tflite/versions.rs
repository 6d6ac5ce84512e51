//! The operator versions that tell an older runtime to refuse what it would compute wrongly.

use super::quantization;
use crate::ir::operators::tflite::weight_slot;
use crate::ir::{Network, Node, ValueId};
use crate::tensor::DType::{self, F16, F32, I4, I8, I16, U8};

/// The lowest version of a node's operator that takes its types and options.
pub fn required(network: &Network, node: &Node) -> i32 {
    let data = if node.op == "QUANTIZE" { node.output(0) } else { node.data_inputs().next().map(|(_, value)| value) };
    let Some((data, dtype)) = data.and_then(|data| Some((data, network[data].dtype?))) else { return 1 };
    if let Some(version) = weighted(network, node) {
        return version;
    }
    let scales = quantization(&network[data]).map_or(0, |quantization| quantization.scales.len());
    let (for_int8, for_int16) = match (node.op.as_str(), dtype) {
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", F32) if node.input(2).is_some_and(|it| network[it].dtype == Some(I8)) => {
            return 3;
        }
        ("DEQUANTIZE", I4) => return 6,
        ("DEQUANTIZE", _) if scales > 1 => return 5,
        ("DEQUANTIZE", F16) => return 3,
        ("CAST", _) if dtype == F16 || node.output_values().any(|cast| network[cast].dtype == Some(F16)) => return 5,
        ("CAST", I8) => return 3,
        ("MUL", I8 | U8) if magnifies(network, node) == Some(true) => return 3,
        ("ABS" | "GELU" | "RELU" | "UNPACK", U8) => return 2,
        (op, _) => integer_versions(op),
    };
    match dtype {
        I8 => for_int8,
        I16 if scales > 0 => for_int16,
        _ => 1,
    }
}

/// Whether one step of a product's codes is worth a step or more of its output's.
fn magnifies(network: &Network, product: &Node) -> Option<bool> {
    let scale = |value: Option<ValueId>| quantization(&network[value?])?.scales.first().copied();
    Some(scale(product.input(0))? * scale(product.input(1))? >= scale(product.output(0))?)
}

/// The first versions with int8 and with int16 data.
#[rustfmt::skip]
fn integer_versions(op: &str) -> (i32, i32) {
    match op {
        "ABS" | "ADD" | "AVERAGE_POOL_2D" | "BATCH_MATMUL" | "CONCATENATION" | "DEQUANTIZE" | "LOGISTIC"
        | "MAX_POOL_2D" | "MEAN" | "MIRROR_PAD" | "PACK" | "PAD" | "PADV2" | "REDUCE_MAX" | "REDUCE_MIN" | "RELU"
        | "RELU6" | "RSQRT" | "SOFTMAX" | "TANH" => (2, 3),
        "BATCH_TO_SPACE_ND" | "GATHER" | "MAXIMUM" | "MINIMUM" | "MUL" | "RESIZE_BILINEAR"
        | "RESIZE_NEAREST_NEIGHBOR" | "SLICE" | "SPACE_TO_BATCH_ND" | "SPLIT" | "UNPACK" => (2, 4),
        "SUB" | "TRANSPOSE" => (2, 5),
        "ARG_MAX" | "ARG_MIN" | "DEPTH_TO_SPACE" | "EXP" | "GELU" | "L2_NORMALIZATION" | "LOG" | "LOG_SOFTMAX"
        | "SPACE_TO_DEPTH" | "SPLIT_V" | "SQRT" | "SQUARED_DIFFERENCE" | "STRIDED_SLICE" | "SUM" => (2, 2),
        "LEAKY_RELU" | "QUANTIZE" => (1, 2),
        "GATHER_ND" => (1, 3),
        "BROADCAST_TO" | "REVERSE_V2" => (3, 3),
        "TILE" => (3, 1),
        _ => (1, 1),
    }
}

fn weighted(network: &Network, node: &Node) -> Option<i32> {
    let weights = &network[node.input(weight_slot(node)?)?];
    let types: (DType, DType) = (network[node.output(0)?].dtype?, weights.dtype?);
    let per_channel = quantization(weights).is_some_and(|quantization| quantization.scales.len() > 1);
    let is_set = |option| node.int(option).unwrap_or(0) != 0;
    Some(match (node.op.as_str(), types) {
        ("CONV_2D", (_, I4)) => 7,
        ("CONV_2D", (F32, I8)) if per_channel => 5,
        ("CONV_2D", (I16, _)) => 4,
        ("CONV_2D" | "DEPTHWISE_CONV_2D", (I8, _)) => 3,
        ("CONV_2D", (F32, I8)) => 2,
        ("DEPTHWISE_CONV_2D", (F32, I8)) if per_channel => 6,
        ("DEPTHWISE_CONV_2D", (I16, _)) => 5,
        ("DEPTHWISE_CONV_2D", (F32, I8)) => 4,
        ("FULLY_CONNECTED", (I16, I4)) => 13,
        ("FULLY_CONNECTED", (F32, I8 | I4)) if per_channel => 12,
        ("FULLY_CONNECTED", (_, I4)) => 10,
        ("FULLY_CONNECTED", (F32, I8)) if is_set("asymmetric_inputs") => 9,
        ("FULLY_CONNECTED", (I16, _)) => 7,
        ("FULLY_CONNECTED", (I8, _)) => 4,
        ("FULLY_CONNECTED", (F32, I8)) => 3,
        ("TRANSPOSE_CONV", _) if node.input(3).is_some() => 3,
        ("TRANSPOSE_CONV", (_, I8)) => 2,
        _ => 1,
    })
}
