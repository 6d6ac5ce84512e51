//! Weights outside the network's file: read only from its folder, and written when it is too large.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::mem;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;

use super::field::{entry, tensor::EXTERNAL_DATA};
use super::wire::{Draft, Message};
use crate::error::{Error, Result, bail};
use crate::format::file;

/// The side files of one network, each mapped once.
#[derive(Default)]
pub struct SideFiles {
    folder: Option<PathBuf>,
    /// Where a Hugging Face cache really keeps the network. Its snapshots are links into that folder.
    blobs: Option<PathBuf>,
    mapped: BTreeMap<PathBuf, Bytes>,
}

impl SideFiles {
    pub fn in_folder(folder: Option<&Path>) -> Self {
        Self { folder: folder.map(Path::to_owned), ..Self::default() }
    }

    pub fn beside(network: &Path) -> Self {
        let real_folder = network.canonicalize().ok().and_then(|real| Some(real.parent()?.to_owned()));
        Self { blobs: real_folder.filter(|folder| folder.ends_with("blobs")), ..Self::in_folder(network.parent()) }
    }

    pub fn into_paths(self) -> Vec<PathBuf> {
        self.mapped.into_keys().collect()
    }

    /// The data of a stored tensor. `size` stands in where it gives no length.
    pub fn read(&mut self, stored: &Message, size: Option<usize>) -> Result<Bytes> {
        let mut entries = BTreeMap::new();
        for entry in stored.messages(EXTERNAL_DATA) {
            let entry = entry?;
            entries.insert(entry.text(entry::KEY), entry.text(entry::VALUE));
        }
        let Some(location) = entries.get("location").filter(|location| !location.is_empty()) else {
            bail!("its data is in a side file that it does not name");
        };
        let number = |key: &str| {
            let invalid = |text| Error::new(format!("the {key} `{text}` is not a number of bytes"));
            entries.get(key).map(|text| text.parse::<usize>().map_err(|_| invalid(text))).transpose()
        };
        let (offset, length) = (number("offset")?.unwrap_or(0), number("length")?.filter(|&length| length > 0));
        let in_side_file = |error: Error| error.within(format!("side file `{location}`"));
        let bytes = self.open(Path::new(location)).map_err(in_side_file)?;
        let end = length.or(size).map_or(bytes.len().max(offset), |length| offset.saturating_add(length));
        if end > bytes.len() {
            let short = Error::new(format!("it ends at byte {}, and the data reaches to {end}", bytes.len()));
            return Err(in_side_file(short.with_help("download or export the network again")));
        }
        Ok(bytes.slice(offset..end))
    }

    fn open(&mut self, location: &Path) -> Result<Bytes> {
        let outside = || {
            Error::new("it is outside the network's folder")
                .with_help("keep side files in that folder or below it, as real files and under relative names")
        };
        let Some(folder) = &self.folder else { bail!("a network that is read from memory has no folder") };
        if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let path = folder.join(location);
        if let Some(bytes) = self.mapped.get(&path) {
            return Ok(bytes.clone());
        }
        let real = path.canonicalize().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => Error::new("it is missing")
                .with_help(format!("it holds the network's weights; copy it to {}", path.display())),
            _ => Error::new(cause),
        })?;
        let real_folder = folder.join(".").canonicalize().map_err(Error::new)?;
        if !real.starts_with(real_folder) && self.blobs.as_deref().is_none_or(|blobs| real.parent() != Some(blobs)) {
            return Err(outside());
        }
        let bytes = file::map(&real)?;
        if let Some(error) = file::lfs_pointer(&bytes) {
            return Err(error);
        }
        self.mapped.insert(path, bytes.clone());
        Ok(bytes)
    }
}

/// A side file being written.
pub struct SideDraft {
    name: String,
    contents: Draft,
}

impl SideDraft {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), contents: Draft::default() }
    }

    /// Appends the data, and tells `tensor` where it is.
    pub fn store(&mut self, data: &Bytes, tensor: Draft) -> Draft {
        // Runtimes map large tensors, which Windows can do only at multiples of 64 KiB.
        let alignment = if data.len() >= 1 << 20 { 1 << 16 } else { 64 };
        let offset = self.contents.size().next_multiple_of(alignment);
        let padding = vec![0; offset - self.contents.size()].into();
        self.contents = mem::take(&mut self.contents).raw(&padding).raw(data);
        let place =
            [("location", self.name.clone()), ("offset", offset.to_string()), ("length", data.len().to_string())];
        place.iter().fold(tensor, |tensor, (key, value)| {
            tensor.message(EXTERNAL_DATA, Draft::default().text(entry::KEY, key).text(entry::VALUE, value))
        })
    }

    pub fn into_chunks(self) -> Vec<Bytes> {
        self.contents.into_chunks()
    }
}
