//! TFLite files.
//!
//! Reading leaves a plain float graph: fused activations become nodes of their own, and float16,
//! sparse and hybrid weights become float32 constants. Writing fuses the activations again.

mod activations;
mod attachments;
mod codes;
mod constants;
mod kept;
pub mod metadata;
mod options;
mod read;
mod table;
mod translate;
mod versions;
mod write;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::ir::{Network, Node, TFLITE_DOMAIN, Value, ValueId};
use crate::tensor::DType;
pub use activations::fuse;
use kept::{Kept, KeptTensor};
pub use read::decode;
pub use translate::{executable, unrunnable};
pub use write::encode;

const IDENTIFIER: &str = "TFL3";
const SCHEMA_VERSION: u32 = 3;

/// The scales and offsets that a file gives a tensor: one pair, or one for each slice along `axis`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub offsets: Vec<i64>,
    pub axis: usize,
}

/// Whether the bytes carry TFLite's file identifier.
pub fn is_tflite(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(IDENTIFIER.as_bytes())
}

/// How a value's codes map to real numbers. Of a float32 constant, how the file stored it.
pub fn quantization(value: &Value) -> Option<Quantization> {
    KeptTensor::of(&value.extra).quantization
}

/// The type that a value had in its file. Float16 and integer weights of float operators are read as float32.
pub fn stored_dtype(value: &Value) -> Option<DType> {
    KeptTensor::of(&value.extra).stored_type.map(codes::dtype_of_code)
}

pub fn set_quantization(value: &mut Value, quantization: Quantization) {
    value.extra = KeptTensor { quantization: Some(quantization), ..KeptTensor::of(&value.extra) }.packed();
}

/// What a signature calls an entry's input or output.
pub fn signature_name(value: &Value) -> Option<String> {
    KeptTensor::of(&value.extra).signature_name
}

/// Whether a constant is only the initial state of a recurrent operator, which overwrites it.
pub fn is_state(value: &Value) -> bool {
    KeptTensor::of(&value.extra).variable
}

/// A node of a builtin operator, for the caller to put in a graph.
pub fn make_node(network: &mut Network, op: &str, inputs: &[ValueId], outputs: &[ValueId]) -> Node {
    Node { domain: TFLITE_DOMAIN.to_owned(), ..network.make_node(op, inputs, outputs) }
}
