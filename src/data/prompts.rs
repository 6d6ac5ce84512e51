//! Samples for a decoder: what its encoder makes of each sample, and the tokens that decoding starts from.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::entry::{Entry, Input, first_fit};
use super::role::Role;
use super::source::{Numbers, Source};
use super::{Identity, Reader};
use crate::cache::disk;
use crate::error::{Error, Result};
use crate::exec::Program;
use crate::format;
use crate::ir::Network;
use crate::sample::Sample;
use crate::tensor::Tensor;

pub struct Prompts {
    /// Samples for the encoder.
    inner: Box<dyn Reader>,
    encoder_entries: Vec<Entry>,
    encoder_files: Vec<PathBuf>,
    encoder: Program,
    entry: Entry,
    feeds: Vec<Feed>,
    /// Of the encoder and the prompt.
    hash: blake3::Hash,
}

/// What one of the decoder's inputs gets.
enum Feed {
    Fixed(Tensor),
    /// By its position among those that the encoder's program returns.
    EncoderOutput(usize),
    EncoderInput(usize),
}

impl Prompts {
    /// `open` reads the source for the encoder's entries.
    pub fn open(
        path: &Path,
        source: &Source,
        table: &str,
        entries: &[Entry],
        open: impl FnOnce(&[Entry]) -> Result<Box<dyn Reader>>,
    ) -> Result<Self> {
        let blame = |error: Error| error.at_key(format!("{table}.encoder"));
        let (mut network, encoder_files) = format::load_with_files(path).map_err(blame)?;
        let encoder_entries = vec![Entry::all(&network).swap_remove(0)];
        let prompt = source.prompt.as_deref().unwrap_or_default();
        let feeds_of = |entry: &Entry| -> Result<Vec<_>> {
            entry.inputs.iter().map(|input| feed(input, prompt, &network, &encoder_entries[0])).collect()
        };
        let (entry, feeds) = first_fit(entries, feeds_of).map_err(blame)?;
        // Exporters add attention maps, which are far larger than what the decoder reads.
        let used =
            feeds.iter().map(|feed| if let Feed::EncoderOutput(position) = feed { position + 1 } else { 0 }).max();
        let main = network.entries[0];
        network[main].outputs.truncate(used.unwrap_or(0));
        let hash = blake3::keyed_hash(disk::hash_files(&encoder_files)?.as_bytes(), bytemuck::cast_slice(prompt));
        let (encoder, inner) = (Program::new(&network).map_err(blame)?, open(&encoder_entries)?);
        Ok(Self { inner, encoder_entries, encoder_files, encoder, entry: entry.clone(), feeds, hash })
    }
}

fn feed(input: &Input, prompt: &[u32], encoder: &Network, entry: &Entry) -> Result<Feed> {
    let per_token = |value: &dyn Fn(usize) -> i64| {
        let shape = [vec![1; input.rank().unwrap_or(2).saturating_sub(1)], vec![prompt.len()]].concat();
        Tensor::from_vec(shape, (0..prompt.len()).map(value).collect())
    };
    let named = encoder.main().outputs.iter().position(|&output| encoder[output].name == input.name);
    let mask = entry.inputs.iter().position(|own| Role::of(&own.short_name) == Some(Role::Mask));
    Ok(match (Role::in_decoder(&input.short_name), named) {
        (_, Some(position)) => Feed::EncoderOutput(position),
        (Some(Role::Ids), _) => Feed::Fixed(per_token(&|at| prompt[at].into())),
        (Some(Role::Mask), _) => Feed::Fixed(per_token(&|_| 1)),
        (Some(Role::Types), _) => Feed::Fixed(per_token(&|_| 0)),
        (Some(Role::Positions), _) => Feed::Fixed(per_token(&|at| at as i64)),
        (Some(_), _) => Feed::Fixed(input.filled(&Numbers::All(0.0), &[0; 3])?),
        (None, _) if input.dtype.is_float() && input.rank().is_none_or(|rank| rank > 2) => Feed::EncoderOutput(0),
        (None, _) => {
            Feed::EncoderInput(mask.filter(|_| Role::of(&input.short_name) == Some(Role::Mask)).ok_or_else(|| {
                Error::new(format!("neither the encoder nor the prompt gives input `{}`", input.name))
                    .with_help("save the decoder's inputs in Python, and name the files with `arrays`")
            })?)
        }
    })
}

impl Reader for Prompts {
    fn files(&self) -> Vec<PathBuf> {
        [self.inner.files(), self.encoder_files.clone()].concat()
    }

    fn count(&self) -> usize {
        self.inner.count()
    }

    fn read(&self, row: usize) -> Result<Sample> {
        let sample = super::batch::stack(&self.encoder_entries[0], vec![self.inner.read(row)?])?;
        let outputs = self.encoder.run(&sample, &mut ());
        let outputs = outputs.map_err(|error| error.within(format!("in the encoder, on {}", sample.name)))?;
        let tensor = |feed: &Feed| match feed {
            Feed::Fixed(tensor) => Some(tensor.clone()),
            Feed::EncoderOutput(position) => outputs.get(*position).cloned(),
            Feed::EncoderInput(position) => Some(sample.inputs[*position].clone()),
        };
        let tensors = self.feeds.iter().map(|feed| tensor(feed).ok_or_else(|| Error::new("the encoder has no output")));
        self.entry.sample(sample.name.clone(), tensors.try_collect()?, None)
    }

    /// Without running the encoder.
    fn identify(&self, row: usize, _: &[Entry]) -> Result<Identity> {
        let inner = self.inner.identify(row, &self.encoder_entries)?;
        let recipe = blake3::keyed_hash(self.hash.as_bytes(), &inner.recipe).into();
        Ok(Identity { recipe, label: None, graph: self.entry.graph, batch: 1, ..inner })
    }
}
