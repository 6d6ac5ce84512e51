//! Sample sources: images, arrays, tensor files and text, fitted to a network's inputs.

mod arrays;
mod batch;
pub mod blanks;
mod entry;
mod files;
mod geometry;
#[cfg(feature = "images")]
mod images;
mod labels;
mod manifest;
mod npy;
#[cfg(feature = "images")]
mod picture;
mod role;
mod source;
mod store;
mod table;
#[cfg(feature = "tokenizers")]
mod text;
#[cfg(feature = "tokenizers")]
mod tokens;

use std::path::PathBuf;

use itertools::Itertools;
use rayon::prelude::*;

use crate::error::{Result, bail};
use crate::ir::{GraphId, Network};
use crate::sample::{Sample, Samples};
pub use entry::{Entry, conform};
pub use files::{has_extension, open as open_file, read_text, relative_to};
pub use geometry::Geometry;
pub use role::Role;
use source::SourceKind;
pub use source::{ChannelOrder, Interpolation, Numbers, Size, Source};

/// The most samples in one source.
const MAX_SAMPLES: usize = 10_000_000;

/// The rows of one source. A row is a sample, or one place in a network's fixed batch.
trait Reader: Send + Sync {
    fn files(&self) -> Vec<PathBuf>;
    fn count(&self) -> usize;
    fn read(&self, row: usize) -> Result<Sample>;

    fn identify(&self, row: usize, entries: &[Entry]) -> Result<Identity> {
        let sample = self.read(row)?;
        Ok(Identity {
            content: content_hash(&sample).into(),
            recipe: [0; 32],
            label: sample.label,
            graph: sample.graph,
            batch: batch::size(entry::of(entries, &sample), &sample),
        })
    }
}

/// All that a row's sample depends on. Rows sort by it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Identity {
    content: [u8; 32],
    /// The hash of what is still to be done to the content.
    recipe: [u8; 32],
    label: Option<i64>,
    graph: GraphId,
    /// How many such rows make a sample.
    batch: usize,
}

#[derive(Clone, Copy)]
struct RowId {
    source: usize,
    row: usize,
}

/// The samples of some sources, read on demand.
pub struct Dataset {
    key: String,
    entries: Vec<Entry>,
    readers: Vec<(SourceKind, Box<dyn Reader>)>,
    samples: Vec<Vec<RowId>>,
    files: Vec<PathBuf>,
    digest: blake3::Hash,
}

impl Dataset {
    /// Finds and hashes every sample. Errors blame the table `key` of the pipeline file.
    pub fn open(sources: &[Source], key: &str, network: &Network) -> Result<Self> {
        let entries = Entry::all(network);
        let mut readers = Vec::new();
        let mut rows = Vec::new();
        for (index, source) in sources.iter().enumerate() {
            let table = format!("{key}.{index}");
            let (kind, _) = source.check(&table)?;
            blanks::refuse(&source.blanks, &table)?;
            let (reader, identities) =
                scan(source, &table, &entries).map_err(|error| error.at_key(format!("{table}.{kind}")))?;
            rows.extend(identities.into_iter().zip((0..).map(|row| RowId { source: index, row })));
            readers.push((kind, reader));
        }
        rows.sort_by(|a, b| a.0.cmp(&b.0));
        let mut digest = blake3::Hasher::new();
        for (identity, _) in &rows {
            digest.update(&identity.content).update(&identity.recipe);
            digest.update(&identity.label.unwrap_or(-1).to_le_bytes());
        }
        let files = readers.iter().flat_map(|(_, reader)| reader.files()).sorted().dedup().collect();
        Ok(Self { key: key.into(), entries, readers, samples: batch::group(&rows), files, digest: digest.finalize() })
    }

    /// Every file that it reads.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }
}

impl Samples for Dataset {
    fn count(&self) -> usize {
        self.samples.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        let ids = &self.samples[index];
        let blamed = |id: &RowId| format!("{}.{}.{}", self.key, id.source, self.readers[id.source].0);
        let read = |id: &RowId| self.readers[id.source].1.read(id.row).map_err(|error| error.at_key(blamed(id)));
        let rows: Vec<Sample> = ids.iter().map(read).try_collect()?;
        batch::stack(entry::of(&self.entries, &rows[0]), rows).map_err(|error| error.at_key(blamed(&ids[0])))
    }

    fn digest(&self) -> blake3::Hash {
        self.digest
    }
}

fn scan(source: &Source, table: &str, all: &[Entry]) -> Result<(Box<dyn Reader>, Vec<Identity>)> {
    let entries =
        entry::named(all, source.signature.as_deref()).map_err(|error| error.at_key(format!("{table}.signature")))?;
    let (kind, path) = source.check(table)?;
    let reader: Box<dyn Reader> = match kind {
        #[cfg(not(feature = "images"))]
        SourceKind::Images => bail!("this quantline reads no images: it was built without the feature `images`"),
        #[cfg(feature = "images")]
        SourceKind::Images => Box::new(images::Images::open(path, source, table, entries)?),
        SourceKind::Arrays => Box::new(arrays::Arrays::open(path, source, table, entries)?),
        #[cfg(not(feature = "tokenizers"))]
        SourceKind::Text => bail!("this quantline reads no text: it was built without the feature `tokenizers`"),
        #[cfg(feature = "tokenizers")]
        SourceKind::Text => Box::new(text::Text::open(path, source, table, entries)?),
        SourceKind::Manifest => Box::new(manifest::Manifest::open(path, entries)?),
    };
    match reader.count() {
        0 => bail!("{} holds no samples", path.display()),
        count if count > MAX_SAMPLES => bail!("{} holds {count} samples; the limit is {MAX_SAMPLES}", path.display()),
        count => {
            let identities = in_parallel(count, |row| reader.identify(row, all))?;
            Ok((reader, identities))
        }
    }
}

/// Does `count` jobs on all threads. The error is the first in order, whatever the threads did.
fn in_parallel<T: Send>(count: usize, job: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let mut done = Vec::with_capacity(count);
    for jobs in &(0..count).chunks(4096) {
        let results: Vec<_> = jobs.collect_vec().into_par_iter().map(&job).collect();
        for result in results {
            done.push(result?);
        }
    }
    Ok(done)
}

/// Identifies a sample by its entry and inputs. Samples that are not images come in this order.
pub fn content_hash(sample: &Sample) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&(sample.graph.0 as u64).to_le_bytes());
    for tensor in &sample.inputs {
        hasher.update(format!("{}{:?}", tensor.dtype(), tensor.shape()).as_bytes()).update(tensor.bytes());
    }
    hasher.finalize()
}

#[cfg(test)]
pub mod tests;
