//! Network files: bytes to the IR and back, with no policy.

mod file;
pub mod onnx;
pub mod tflite;

use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::error::Result;
use crate::ir::{Format, Network};

/// A network's files as chunks to write in order. Weights are shared, not copied.
pub struct Encoded {
    pub main: Vec<Bytes>,
    pub side: Option<Vec<Bytes>>,
}

/// Reads and validates a network. Its constants share the bytes of the mapped file.
pub fn load(path: &Path) -> Result<Network> {
    Ok(load_with_files(path)?.0)
}

/// As [`load`], with every file that was read, the network's own first.
pub fn load_with_files(path: &Path) -> Result<(Network, Vec<PathBuf>)> {
    let bytes = file::map(path)?;
    let named_tflite = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("tflite"));
    let decoded = if tflite::is_tflite(&bytes) || named_tflite {
        tflite::decode(bytes.clone()).map(|network| (network, Vec::new()))
    } else {
        onnx::decode_file(bytes.clone(), path)
    };
    let (network, side_files) =
        decoded.map_err(|error| file::mistaken_for(&bytes).unwrap_or(error).within(path.display()))?;
    Ok((network, [vec![path.to_owned()], side_files].concat()))
}

/// Encodes a network in its own format. Only one that is too large for a single file gets a side file.
pub fn encode(network: &Network, side_file_name: &str) -> Result<Encoded> {
    match network.format {
        Format::Onnx => onnx::encode(network, side_file_name),
        Format::Tflite => tflite::encode(network),
    }
}
