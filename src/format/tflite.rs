//! TFLite files.

use bytes::Bytes;

use super::Encoded;
use crate::error::Result;
use crate::ir::{Network, Value};

/// The scales and offsets that a file gives a tensor: one pair, or one for each slice along `axis`.
#[derive(Debug, Clone, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub offsets: Vec<i64>,
    pub axis: usize,
}

/// Whether the bytes carry TFLite's file identifier.
pub fn is_tflite(bytes: &[u8]) -> bool {
    bytes.get(4..8) == Some(b"TFL3")
}

pub fn decode(_file: Bytes) -> Result<Network> {
    todo!()
}

pub fn encode(_network: &Network) -> Result<Encoded> {
    todo!()
}

pub fn executable(_network: &Network) -> Result<Network> {
    todo!()
}

pub fn quantization(_value: &Value) -> Option<Quantization> {
    todo!()
}
