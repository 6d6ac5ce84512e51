//! Samples from sound files. A recording that is longer than the input takes is cut into clips.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use itertools::Itertools;

use super::entry::{Entry, Input, first_fit};
use super::features::{Extractor, Waveform};
use super::files::{self, MAX_FILE_BYTES, read_bytes};
use super::role::Role;
use super::source::{Numbers, Source};
use super::store::{Region, Spool};
use super::{Identity, Reader, batch, in_parallel, sound};
use crate::error::{Error, InFile, Result};
use crate::sample::Sample;
use crate::tensor::Tensor;

/// With the formats that cannot be decoded, so that such a file is refused and not passed over.
const EXTENSIONS: &[&str] = &["wav", "wave", "flac", "mp3", "m4a", "ogg", "opus"];
/// The longest clip for an input of any length, in seconds. Attention takes time by the square of that.
const LONGEST_SECONDS: usize = 30;

pub struct Audio {
    paths: Vec<PathBuf>,
    preprocessor: Option<PathBuf>,
    entry: Entry,
    feeds: Vec<Feed>,
    extractor: Extractor,
    /// The frames of each clip, where those are fixed.
    length: Option<usize>,
    clips: Vec<Clip>,
}

/// What an input gets.
#[derive(PartialEq, serde::Serialize)]
enum Feed {
    Sound,
    /// Ones where there is sound, and zeros on padding.
    Mask,
    Constant(Numbers),
}

/// A part of a decoded file.
struct Clip {
    file: usize,
    /// Of the file's bytes.
    hash: blake3::Hash,
    waveform: Region,
    frames: std::ops::Range<usize>,
}

impl Audio {
    pub fn open(pattern: &Path, source: &Source, table: &str, entries: &[Entry]) -> Result<Self> {
        let (entry, feeds) = first_fit(entries, |entry| feeds(source, table, entry))?;
        let input = &entry.inputs[feeds.iter().position(|feed| *feed == Feed::Sound).unwrap_or(0)];
        let extractor = extractor(source, table)?;
        let length = clip_length(source, &extractor, input).map_err(|error| error.at_key(format!("{table}.length")))?;
        let (paths, spool) = (files::find(pattern, EXTENSIONS)?, Arc::<Spool>::default());
        let cut = |file: usize| {
            let (path, longest) = (&paths[file], length.unwrap_or(LONGEST_SECONDS * extractor.rate() as usize));
            let bytes = read_bytes(path, MAX_FILE_BYTES)?;
            let hash = blake3::hash(&bytes);
            let decoded = sound::decode(bytes, extractor.rate()).map_err(|error| error.within(path.display()))?;
            let waveform = Region::reserve(&spool, size_of_val(&decoded[..]) as u64).in_file(path)?;
            waveform.write(0, bytemuck::cast_slice(&decoded)).in_file(path)?;
            // A rest of less than half a clip would be mostly padding, or too short for the network.
            let count = ((decoded.len() + longest / 2) / longest).max(1);
            let frames = |clip: usize| clip * longest..decoded.len().min((clip + 1) * longest);
            Ok((0..count)
                .map(|clip| Clip { file, hash, waveform: waveform.clone(), frames: frames(clip) })
                .collect_vec())
        };
        let clips = in_parallel(paths.len(), cut)?.into_iter().flatten().collect();
        Ok(Self {
            paths,
            preprocessor: source.preprocessor.clone(),
            entry: entry.clone(),
            feeds,
            extractor,
            length,
            clips,
        })
    }
}

fn feeds(source: &Source, table: &str, entry: &Entry) -> Result<Vec<Feed>> {
    let fill = entry.by_input(source.fill.as_ref(), &format!("{table}.fill"))?;
    let feed = |(input, fill): (&Input, Option<&Numbers>)| match fill {
        Some(numbers) => Feed::Constant(numbers.clone()),
        None if Role::of(&input.short_name) == Some(Role::Mask) => Feed::Mask,
        None => Feed::Sound,
    };
    let feeds = entry.inputs.iter().zip(fill).map(feed).collect_vec();
    match feeds.iter().positions(|feed| *feed == Feed::Sound).map(|at| &entry.inputs[at]).collect_vec()[..] {
        [input] if input.dtype.is_float() => Ok(feeds),
        ref unfed => {
            let names = unfed.iter().take(8).map(|input| format!(" `{}`", input.name)).join(",");
            Err(Error::new(format!("sound feeds one float input, but these need feeding:{names}")).with_help(
                "for a decoder, add `encoder` and `prompt`; name a state in a [[state]] table, and give a constant with `fill`",
            ))
        }
    }
}

fn extractor(source: &Source, table: &str) -> Result<Extractor> {
    let blame = |key: &str, error: Error| error.at_key(format!("{table}.{key}"));
    let (key, extractor) = match (&source.preprocessor, source.sample_rate) {
        (Some(path), None) => ("preprocessor", Extractor::read(path).map_err(|error| blame("preprocessor", error))?),
        (None, Some(sampling_rate)) => {
            ("sample-rate", Extractor::Waveform(Waveform { sampling_rate, do_normalize: false }))
        }
        _ => {
            let error = Error::new("sound needs one of `preprocessor` and `sample-rate`").with_help(
                "name the model's `preprocessor_config.json`, or for a plain waveform write `sample-rate = 16000`",
            );
            return Err(blame("audio", error));
        }
    };
    if !sound::RATES.contains(&extractor.rate()) {
        let message = format!("the rate must be {} to {} Hz", sound::RATES.start(), sound::RATES.end());
        return Err(blame(key, Error::new(message).with_help("write it in hertz, such as 16000")));
    }
    Ok(extractor)
}

/// The frames in a clip, if the features, the input or the table fix them.
fn clip_length(source: &Source, extractor: &Extractor, input: &Input) -> Result<Option<usize>> {
    let fixed = match extractor {
        Extractor::LogMel(mel) => Some(mel.length()),
        Extractor::Waveform(_) => {
            input.rank().and_then(|rank| input.size(rank.checked_sub(1)?)).filter(|&size| size > 0)
        }
    };
    match (source.length, fixed) {
        (Some(asked), Some(fixed)) if asked != fixed => {
            Err(Error::new(format!("`length` is {asked}, but input `{}` takes clips of {fixed} frames", input.name))
                .with_help("remove `length`: the input's own is the default"))
        }
        (asked, fixed) => Ok(asked.or(fixed)),
    }
}

impl Reader for Audio {
    fn files(&self) -> Vec<PathBuf> {
        self.paths.iter().chain(&self.preprocessor).cloned().collect()
    }

    fn count(&self) -> usize {
        self.clips.len()
    }

    fn sequence(&self, row: usize) -> usize {
        self.clips[row].file
    }

    /// By the file, since the last bits of a Fourier transform differ between CPUs.
    fn identify(&self, row: usize, _: &[Entry]) -> Result<Identity> {
        let (clip, batch) = (&self.clips[row], batch::size(&self.entry, &self.read(row)?));
        let recipe = postcard::to_vec(&(&clip.frames, &self.extractor, self.length, &self.feeds))
            .expect("plain data serializes");
        let (content, recipe) = (clip.hash.into(), blake3::hash(&recipe).into());
        Ok(Identity { content, recipe, label: None, graph: self.entry.graph, batch })
    }

    fn read(&self, row: usize) -> Result<Sample> {
        let Clip { file, waveform, frames, .. } = &self.clips[row];
        let (path, mut clip) = (&self.paths[*file], vec![0f32; frames.len()]);
        waveform
            .gather((frames.start * size_of::<f32>()) as u64, 0, 1, bytemuck::cast_slice_mut(&mut clip))
            .in_file(path)?;
        let features = self.extractor.extract(clip, self.length);
        let steps = features.shape()[features.shape().len() - 1];
        let sounding = (frames.len() * steps).div_ceil(self.length.unwrap_or(frames.len()));
        let batched = |input: &Input, tensor: &Tensor| {
            let added = input.rank().map_or(1, |rank| rank.saturating_sub(tensor.shape().len()));
            tensor.reshaped([&vec![1; added], tensor.shape()].concat())
        };
        let feed = |(input, feed): (&Input, &Feed)| match feed {
            Feed::Sound => Ok(batched(input, &features)),
            Feed::Mask => Ok(batched(input, &Tensor::vector((0..steps).map(|at| i64::from(at < sounding)).collect()))),
            Feed::Constant(numbers) => input.filled(numbers, &[steps]),
        };
        let name = format!("{}, from {:.2} s", path.display(), frames.start as f64 / f64::from(self.extractor.rate()));
        self.entry.sample(name, self.entry.inputs.iter().zip(&self.feeds).map(feed).try_collect()?, None)
    }
}
