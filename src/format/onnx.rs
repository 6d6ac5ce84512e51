//! ONNX files, read and written on the protobuf wire format so that nothing unknown is lost.

mod attribute;
mod field;
mod infer;
mod names;
mod order;
pub mod properties;
mod read;
mod side_files;
mod tensor;
mod value;
mod wire;
mod write;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::Encoded;
use crate::error::Result;
use crate::ir::Network;
pub use attribute::texts;
pub use infer::infer_types;
use side_files::SideFiles;
pub use tensor::{dtype_code, dtype_of_code};

/// The largest message that protobuf readers accept, less a margin for tools that add to a file.
const MAX_FILE_BYTES: usize = (2 << 30) - (16 << 20);

/// Reads a network from memory. Side files are looked for in `folder`, and refused without one.
#[cfg(any(test, fuzzing))]
pub fn decode(bytes: Bytes, folder: Option<&Path>) -> Result<Network> {
    read::network(bytes, &mut SideFiles::in_folder(folder))
}

/// Reads the contents of the file at `path`, and lists the side files that it used.
pub(super) fn decode_file(bytes: Bytes, path: &Path) -> Result<(Network, Vec<PathBuf>)> {
    let mut side_files = SideFiles::beside(path);
    Ok((read::network(bytes, &mut side_files)?, side_files.into_paths()))
}

/// Writes a network, with its weights in a side file of the given name if one file cannot hold them.
pub fn encode(network: &Network, side_file_name: &str) -> Result<Encoded> {
    write::network(network, side_file_name, MAX_FILE_BYTES)
}
