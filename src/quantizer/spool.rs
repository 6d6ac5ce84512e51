//! The library's samples, in the order of their content hashes. Past a few megabytes they wait in a temporary file.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use tempfile::SpooledTempFile;

use crate::data::content_hash;
use crate::error::{Error, Result};
use crate::ir::GraphId;
use crate::sample::{Sample, Samples};
use crate::tensor::{DType, Tensor};

const BYTES_IN_MEMORY: usize = 16 << 20;

pub struct Spool {
    /// By content hash, label and number, as a pipeline orders its samples.
    entries: BTreeMap<([u8; 32], Option<i64>, usize), Entry>,
    file: Mutex<SpooledTempFile>,
    /// How many samples have been added, those that were removed included.
    pub added: usize,
}

struct Entry {
    name: String,
    graph: GraphId,
    label: Option<i64>,
    start: u64,
    /// The type, shape and length in bytes of each.
    inputs: Vec<(DType, Vec<usize>, usize)>,
}

/// Some of a spool's samples.
pub struct View<'a> {
    spool: &'a Spool,
    entries: Vec<&'a Entry>,
    digest: blake3::Hash,
}

fn unspooled(cause: std::io::Error) -> Error {
    Error::caused_by(cause).within("cannot keep the samples in a temporary file")
}

impl Default for Spool {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), file: Mutex::new(SpooledTempFile::new(BYTES_IN_MEMORY)), added: 0 }
    }
}

impl Spool {
    pub fn add(&mut self, sample: Sample) -> Result<()> {
        let file = self.file.get_mut().expect("no thread panicked");
        let start = file.seek(SeekFrom::End(0)).map_err(unspooled)?;
        sample.inputs.iter().try_for_each(|input| file.write_all(input.bytes())).map_err(unspooled)?;
        let inputs =
            sample.inputs.iter().map(|input| (input.dtype(), input.shape().to_vec(), input.bytes().len())).collect();
        let key = (content_hash(&sample).into(), sample.label, self.added);
        self.entries.insert(key, Entry { name: sample.name, graph: sample.graph, label: sample.label, start, inputs });
        self.added += 1;
        Ok(())
    }

    /// Those that were added after the first `skipped`. `None` if there are none.
    pub fn view(&self, skipped: usize) -> Option<View<'_>> {
        let (mut hasher, mut entries) = (blake3::Hasher::new(), Vec::new());
        for ((hash, label, _), entry) in self.entries.iter().filter(|((.., number), _)| *number >= skipped) {
            hasher.update(hash).update(&label.unwrap_or(-1).to_le_bytes());
            entries.push(entry);
        }
        (!entries.is_empty()).then(|| View { spool: self, entries, digest: hasher.finalize() })
    }

    pub fn remove(&mut self, name: &str) {
        self.entries.retain(|_, entry| entry.name != name);
    }
}

impl Samples for View<'_> {
    fn count(&self) -> usize {
        self.entries.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let (entry, mut file) = (self.entries[index], self.spool.file.lock().expect("no thread panicked"));
        file.seek(SeekFrom::Start(entry.start)).map_err(unspooled)?;
        let read = |(dtype, shape, length): &(DType, Vec<usize>, usize)| {
            let mut bytes = vec![0; *length];
            file.read_exact(&mut bytes).map_err(unspooled)?;
            Tensor::from_bytes(*dtype, shape.clone(), bytes.into())
        };
        let inputs = entry.inputs.iter().map(read).collect::<Result<_>>()?;
        Ok(Sample { name: entry.name.clone(), graph: entry.graph, inputs, label: entry.label })
    }

    fn digest(&self) -> blake3::Hash {
        self.digest
    }
}
