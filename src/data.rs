//! Sample sources: images, arrays, tensor files, text and sound, fitted to a network's inputs.

mod arrays;
#[cfg(feature = "audio")]
mod audio;
mod batch;
pub mod blanks;
#[cfg(feature = "images")]
mod classes;
mod entry;
#[cfg(feature = "audio")]
mod features;
mod files;
#[cfg(feature = "images")]
mod framing;
mod geometry;
mod given;
mod image_processor;
#[cfg(feature = "images")]
mod images;
mod labels;
mod manifest;
mod npy;
#[cfg(feature = "images")]
mod picture;
mod prompts;
mod role;
#[cfg(feature = "audio")]
mod sound;
mod source;
mod state;
mod store;
mod table;
mod tensor_file;
#[cfg(feature = "tokenizers")]
mod text;
#[cfg(feature = "tokenizers")]
mod tokens;

use std::path::PathBuf;

use itertools::Itertools;
use rayon::prelude::*;

use crate::error::{Result, bail};
use crate::ir::{GraphId, Network};
use crate::sample::{Place, Sample, Samples};
use crate::tensor::Tensor;
#[cfg(any(test, fuzzing))]
pub use entry::conform;
pub use entry::{Entry, conform_step};
pub use files::{has_extension, open as open_file, read_text, relative_to};
pub use geometry::Geometry;
pub use given::Given;
pub use image_processor::{PixelScale, Preprocessing};
pub use role::Role;
use source::SourceKind;
pub use source::{ChannelOrder, Column, Size, Source};
pub use state::{States, is_cache_output};
pub use store::{Region, Spool};

/// The most samples in one source.
const MAX_SAMPLES: usize = 10_000_000;
/// The most tokens that greedy decoding adds to a prompt.
const DECODED_TOKENS: usize = 24;

/// The rows of one source. A row is a sample, or one place in a network's fixed batch.
trait Reader: Send + Sync {
    fn files(&self) -> Vec<PathBuf>;
    fn count(&self) -> usize;
    fn read(&self, row: usize) -> Result<Sample>;

    /// For a network with a state, the number of the sequence that a row is a step of.
    fn sequence(&self, _row: usize) -> usize {
        0
    }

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

/// The hash of a set of samples.
#[derive(Default)]
pub struct Digest(blake3::Hasher);

impl Digest {
    /// `step` is the sample's position in its sequence.
    pub fn add(&mut self, step: usize, content: &[u8; 32], recipe: &[u8; 32], label: Option<i64>) {
        self.0.update(content).update(recipe).update(&label.unwrap_or(-1).to_le_bytes());
        self.0.update(&[1][..usize::from(step > 0)]);
    }

    pub fn finish(&self) -> blake3::Hash {
        self.0.finalize()
    }
}

#[derive(Clone, Copy)]
struct RowId {
    source: usize,
    row: usize,
}

/// The samples of some sources, read on demand.
pub struct Dataset {
    key: String,
    /// Without the inputs that `[[state]]` tables name.
    entries: Vec<Entry>,
    /// Those inputs in order, each with its entry, position and first value.
    initial_states: Vec<(GraphId, usize, Tensor)>,
    readers: Vec<(SourceKind, Box<dyn Reader>)>,
    samples: Vec<(Place, Vec<RowId>)>,
    files: Vec<PathBuf>,
    digest: blake3::Hash,
}

impl Dataset {
    /// Finds and hashes every sample. Errors blame the table `key` of the pipeline file.
    pub fn open(sources: &[Source], key: &str, network: &Network, states: &States) -> Result<Self> {
        let mut entries = Entry::all(network);
        let initial_states = states.take_out(&mut entries)?;
        let (mut readers, mut sequences) = (Vec::new(), Vec::<Vec<_>>::new());
        for (index, source) in sources.iter().enumerate() {
            let table = format!("{key}.{index}");
            let (kind, _) = source.check(&table)?;
            blanks::refuse(&source.blanks, &table)?;
            let (reader, identities) =
                scan(source, &table, &entries).map_err(|error| error.at_key(format!("{table}.{kind}")))?;
            let rows = identities.into_iter().zip((0..).map(|row| RowId { source: index, row }));
            let by_sequence =
                rows.chunk_by(|(_, id)| if states.are_named() { reader.sequence(id.row) } else { id.row });
            sequences.extend(by_sequence.into_iter().map(|(_, rows)| rows.collect()));
            readers.push((kind, reader));
        }
        sequences.sort_by(|a, b| a.iter().map(|row| &row.0).cmp(b.iter().map(|row| &row.0)));
        let mut digest = Digest::default();
        for (step, (identity, _)) in sequences.iter().flat_map(|rows| rows.iter().enumerate()) {
            digest.add(step, &identity.content, &identity.recipe, identity.label);
        }
        let place = |step: usize, id: &RowId| match sources[id.source].prompt {
            Some(_) => Place::Prompt(DECODED_TOKENS),
            None if step > 0 => Place::Next,
            None => Place::First,
        };
        let samples = if states.are_named() {
            let steps = sequences.iter().flat_map(|rows| rows.iter().enumerate());
            steps.map(|(step, (_, id))| (place(step, id), vec![*id])).collect()
        } else {
            let batches = batch::group(&sequences.into_iter().flatten().collect_vec());
            batches.into_iter().map(|ids| (place(0, &ids[0]), ids)).collect()
        };
        let files = readers.iter().flat_map(|(_, reader)| reader.files()).sorted().dedup().collect();
        Ok(Self { key: key.into(), entries, initial_states, readers, samples, files, digest: digest.finish() })
    }

    /// Every file that it reads.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Each row as a sample of its own, in the order of the tables, files and rows.
    pub fn in_given_order(&self) -> impl Samples + '_ {
        let rows = self.samples.iter().flat_map(|(place, ids)| ids.iter().map(|id| (*place, *id)));
        GivenOrder(self, rows.sorted_by_key(|(_, id)| (id.source, id.row)).collect())
    }

    fn stacked(&self, ids: &[RowId]) -> Result<Sample> {
        let blamed = |id: &RowId| format!("{}.{}.{}", self.key, id.source, self.readers[id.source].0);
        let read = |id: &RowId| self.readers[id.source].1.read(id.row).map_err(|error| error.at_key(blamed(id)));
        let rows: Vec<Sample> = ids.iter().map(read).try_collect()?;
        let stacked = batch::stack(entry::of(&self.entries, &rows[0]), rows);
        let mut sample = stacked.map_err(|error| error.at_key(blamed(&ids[0])))?;
        state::start(&self.initial_states, &mut sample);
        Ok(sample)
    }
}

struct GivenOrder<'a>(&'a Dataset, Vec<(Place, RowId)>);

impl Samples for GivenOrder<'_> {
    fn count(&self) -> usize {
        self.1.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        self.0.stacked(&[self.1[index].1])
    }

    fn place(&self, index: usize) -> Place {
        self.1[index].0
    }

    fn digest(&self) -> blake3::Hash {
        let rows = self.0.samples.iter().flat_map(|(_, ids)| ids).flat_map(|id| [id.source, id.row]).collect_vec();
        blake3::keyed_hash(self.0.digest.as_bytes(), bytemuck::cast_slice(&rows))
    }
}

impl Samples for Dataset {
    fn count(&self) -> usize {
        self.samples.len()
    }

    fn get(&self, index: usize) -> Result<Sample> {
        self.stacked(&self.samples[index].1)
    }

    fn place(&self, index: usize) -> Place {
        self.samples[index].0
    }

    fn digest(&self) -> blake3::Hash {
        self.digest
    }
}

fn scan(source: &Source, table: &str, all: &[Entry]) -> Result<(Box<dyn Reader>, Vec<Identity>)> {
    let entries =
        entry::named(all, source.signature.as_deref()).map_err(|error| error.at_key(format!("{table}.signature")))?;
    let (_, path) = source.check(table)?;
    let open = |entries: &[Entry]| open_reader(source, table, entries);
    let reader = match &source.encoder {
        Some(encoder) => Box::new(prompts::Prompts::open(encoder, source, table, entries, open)?),
        None => open(entries)?,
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

fn open_reader(source: &Source, table: &str, entries: &[Entry]) -> Result<Box<dyn Reader>> {
    let (kind, path) = source.check(table)?;
    Ok(match kind {
        #[cfg(not(feature = "images"))]
        SourceKind::Images => bail!("this quantline reads no images: it was built without the feature `images`"),
        #[cfg(feature = "images")]
        SourceKind::Images => Box::new(images::Images::open(path, source, table, entries)?),
        SourceKind::Arrays => arrays::open(path, source, table, entries)?,
        #[cfg(not(feature = "tokenizers"))]
        SourceKind::Text => bail!("this quantline reads no text: it was built without the feature `tokenizers`"),
        #[cfg(feature = "tokenizers")]
        SourceKind::Text => Box::new(text::Text::open(path, source, table, entries)?),
        #[cfg(not(feature = "audio"))]
        SourceKind::Audio => bail!("this quantline reads no sound: it was built without the feature `audio`"),
        #[cfg(feature = "audio")]
        SourceKind::Audio => Box::new(audio::Audio::open(path, source, table, entries)?),
        SourceKind::Manifest => Box::new(manifest::Manifest::open(path, entries)?),
    })
}

/// Whether a preprocessor's file describes features of sound that can be computed.
#[cfg_attr(not(feature = "audio"), expect(unused_variables))]
pub fn is_sound_preprocessor(path: &std::path::Path) -> bool {
    cfg_select! {
        feature = "audio" => features::Extractor::read(path).is_ok(),
        _ => false,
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
