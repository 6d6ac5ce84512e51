//! The library's samples, in the order of their content hashes. Past a few megabytes they wait in a temporary file.

use std::collections::BTreeMap;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Mutex;

use tempfile::SpooledTempFile;

use crate::data::Digest;
use crate::error::{Error, Result};
use crate::ir::GraphId;
use crate::sample::{Place, Sample, Samples};
use crate::tensor::{DType, Tensor};

const BYTES_IN_MEMORY: usize = 16 << 20;

/// A content hash and a label.
type Step = ([u8; 32], Option<i64>);

pub struct Spool {
    /// By their steps and then their numbers, as a pipeline orders them. Without a state, each has one step.
    sequences: BTreeMap<(Vec<Step>, usize), Vec<Entry>>,
    file: Mutex<SpooledTempFile>,
    /// How many sequences have been added, those that were removed included.
    pub added: usize,
}

struct Entry {
    name: String,
    place: Place,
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
        Self { sequences: BTreeMap::new(), file: Mutex::new(SpooledTempFile::new(BYTES_IN_MEMORY)), added: 0 }
    }
}

impl Spool {
    /// Adds all of the steps or, after an error, none.
    pub fn add(&mut self, steps: impl Iterator<Item = Result<(blake3::Hash, Sample)>>) -> Result<()> {
        let file = self.file.get_mut().expect("no thread panicked");
        let (mut key, mut entries) = (Vec::new(), Vec::new());
        for step in steps {
            let (hash, Sample { name, graph, inputs, label }) = step?;
            let start = file.seek(SeekFrom::End(0)).map_err(unspooled)?;
            inputs.iter().try_for_each(|input| file.write_all(input.bytes())).map_err(unspooled)?;
            let inputs =
                inputs.iter().map(|input| (input.dtype(), input.shape().to_vec(), input.bytes().len())).collect();
            let place = if entries.is_empty() { Place::First } else { Place::Next };
            key.push((hash.into(), label));
            entries.push(Entry { name, place, graph, label, start, inputs });
        }
        self.sequences.insert((key, self.added), entries);
        self.added += 1;
        Ok(())
    }

    /// Those that were added after the first `skipped`. `None` if there are none.
    pub fn view(&self, skipped: usize) -> Option<View<'_>> {
        let (mut digest, mut entries) = (Digest::default(), Vec::new());
        for ((steps, _), own) in self.sequences.iter().filter(|((_, number), _)| *number >= skipped) {
            steps.iter().enumerate().for_each(|(step, (hash, label))| digest.add(step, hash, &[0; 32], *label));
            entries.extend(own);
        }
        (!entries.is_empty()).then(|| View { spool: self, entries, digest: digest.finish() })
    }

    /// Removes the sequence that has this sample.
    pub fn remove(&mut self, name: &str) {
        self.sequences.retain(|_, entries| entries.iter().all(|entry| entry.name != name));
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

    fn place(&self, index: usize) -> Place {
        self.entries[index].place
    }

    fn digest(&self) -> blake3::Hash {
        self.digest
    }
}
