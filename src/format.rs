//! Network files: bytes to the IR and back, with no policy.

pub mod onnx;
pub mod tflite;

use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::error::Result;
use crate::ir::Network;

/// A network's files as chunks to write in order. Weights are shared, not copied.
pub struct Encoded {
    pub main: Vec<Bytes>,
    pub side: Option<Vec<Bytes>>,
}

pub fn load(path: &Path) -> Result<Network> {
    Ok(load_with_files(path)?.0)
}

pub fn load_with_files(_path: &Path) -> Result<(Network, Vec<PathBuf>)> {
    todo!()
}

pub fn encode(network: &Network, side_file_name: &str) -> Result<Encoded> {
    onnx::encode(network, side_file_name)
}
