//! The files that Hugging Face and timm keep beside a network.

use std::path::{Path, PathBuf};

/// `NETWORK.name` or `name` beside the network, or `name` above the `onnx` folder of a Hugging Face repository.
pub fn find(network: &Path, name: &str) -> Option<PathBuf> {
    let above = network.parent().filter(|folder| folder.ends_with("onnx")).map(|folder| folder.with_file_name(name));
    [network.with_extension(name), network.with_file_name(name)].into_iter().chain(above).find(|path| path.is_file())
}
