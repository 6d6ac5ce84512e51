//! What the reader keeps in the IR's `extra` fields for the writer.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Quantization;
use super::options::Options;
use crate::ir::ValueId;

/// Goes into and comes out of an `extra` field. What was made after reading has the default.
pub trait Kept: Serialize + DeserializeOwned + Default {
    fn of(extra: &Bytes) -> Self {
        postcard::from_bytes(extra).unwrap_or_default()
    }

    fn packed(&self) -> Bytes {
        postcard::to_vec(self).expect("plain data serializes").into()
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct KeptModel {
    pub description: String,
    pub metadata: Vec<(String, Vec<u8>)>,
    /// The nameless metadata of early files.
    pub metadata_buffers: Vec<Vec<u8>>,
    pub signatures: Vec<Signature>,
    /// A zip archive, or nothing.
    pub attachments: Vec<u8>,
}

/// Names positions among a subgraph's inputs and outputs, so it holds when those are replaced.
#[derive(Serialize, Deserialize)]
pub struct Signature {
    pub key: String,
    pub graph: usize,
    pub inputs: Vec<(String, usize)>,
    pub outputs: Vec<(String, usize)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct KeptGraph {
    /// The IR's name for an entry is its signature's key.
    pub name: Option<String>,
    pub debug_metadata: Option<i32>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct KeptTensor {
    /// The sizes that a runtime starts with, also where the IR's shape is open.
    pub sizes: Vec<i32>,
    /// The type in the file, also of a constant that has been made float32.
    pub stored_type: Option<u8>,
    pub quantization: Option<Quantization>,
    pub signature_name: Option<String>,
    pub variable: bool,
    /// The shape, type and rank flag of each tensor inside a variant.
    pub variants: Vec<(Vec<i32>, u8, u8)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OperatorCode {
    pub builtin: i32,
    pub custom: String,
    pub version: i32,
}

#[derive(Default, Serialize, Deserialize)]
pub struct KeptOperator {
    pub code: Option<OperatorCode>,
    pub options: Option<Options>,
    pub custom_options: Vec<u8>,
    pub custom_options_format: u8,
    pub mutating_inputs: Vec<u8>,
    pub intermediates: Vec<ValueId>,
    pub debug_metadata: Option<i32>,
}

impl Kept for KeptModel {}
impl Kept for KeptGraph {}
impl Kept for KeptTensor {}
impl Kept for KeptOperator {}
