//! Maps files, and recognizes those that people take for a network.

use std::path::Path;

use bytes::Bytes;

use crate::cache::disk;
use crate::error::{Error, InFile, Result, bail};

/// Files up to this size are copied, so that rewriting one harms no program that holds its network. The weights of a
/// larger one stay on disk until they are needed.
const MOST_COPIED_BYTES: u64 = 256 << 20;

pub(super) fn map(path: &Path) -> Result<Bytes> {
    // Asked before opening, which would wait for ever on a named pipe.
    let about = path.metadata().in_file(path)?;
    if !about.is_file() {
        bail!("{}: this is a folder or a device, not a file", path.display());
    }
    if about.len() <= MOST_COPIED_BYTES { std::fs::read(path).map(Bytes::from).in_file(path) } else { disk::map(path) }
}

/// Says so if the bytes stand in for a file that Git LFS has not fetched.
pub(super) fn lfs_pointer(bytes: &[u8]) -> Option<Error> {
    bytes.starts_with(b"version https://git-lfs").then(|| {
        Error::new("this is a Git LFS pointer, not the file that it stands for").with_help("run `git lfs pull`")
    })
}

/// What a file that failed to load really is, if its first bytes tell.
pub(super) fn mistaken_for(bytes: &[u8]) -> Option<Error> {
    const EXPORT: &str = "export the network to ONNX or TFLite first, for example with `torch.onnx.export`";
    const FETCH: &str = "download or export the network again";
    let (what, help) = match bytes {
        [] => ("an empty file", FETCH),
        [b'P', b'K', 3, 4, ..] => ("a zip archive, such as a PyTorch or Keras checkpoint", EXPORT),
        [0x80, 2..=5, ..] => ("a Python pickle, such as a PyTorch checkpoint", EXPORT),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => ("a safetensors file of weights", EXPORT),
        [0x89, b'H', b'D', b'F', ..] => ("an HDF5 file, such as a Keras checkpoint", EXPORT),
        [b'G', b'G', b'U', b'F', ..] => ("a GGUF file", EXPORT),
        [_, _, _, _, b'O', b'R', b'T', b'M', ..] => ("ONNX Runtime's own format", "use the `.onnx` file behind it"),
        [0x1f, 0x8b, ..] => ("a gzip archive", "unpack it first"),
        _ if bytes.trim_ascii_start().starts_with(b"<") => ("a web page", FETCH),
        _ => return lfs_pointer(bytes),
    };
    Some(Error::new(format!("this is {what}, not an ONNX or TFLite network")).with_help(help))
}
