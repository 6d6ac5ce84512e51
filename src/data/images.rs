//! Samples from image files: their size, layout and normalization for a network's input.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::entry::{Entry, Input, first_fit};
use super::files::{self, MAX_FILE_BYTES, read_bytes};
use super::framing::Framing;
use super::geometry::Geometry;
use super::image_processor::Preprocessing;
use super::picture::{self, Picture};
use super::source::{ChannelOrder, Interpolation, Layout, Numbers, Source};
use super::{Identity, Reader, classes, labels};
use crate::error::{Error, Result};
use crate::sample::Sample;
use crate::tensor::{DType, Tensor};

pub struct Images {
    paths: Vec<PathBuf>,
    labels: Option<Vec<i64>>,
    /// The files that are read besides the images.
    side_files: Vec<PathBuf>,
    entry: Entry,
    recipe: Recipe,
    recipe_hash: blake3::Hash,
}

/// Everything that is done to an image.
#[derive(Debug)]
struct Recipe {
    geometry: Geometry,
    framing: Framing,
    interpolation: Interpolation,
    /// For each of the input's channels: the image's channel, and the value for each of its 256 levels.
    levels: Vec<(usize, Vec<f32>)>,
    /// For each input, its constant, or nothing for the image's.
    fill: Vec<Option<Numbers>>,
}

impl Recipe {
    fn new(source: &Source, table: &str, entry: &Entry) -> Result<Self> {
        let fill = entry.by_input(source.fill.as_ref(), &format!("{table}.fill"))?;
        let unfed = entry.inputs.iter().zip(&fill).filter(|(_, fill)| fill.is_none()).map(|(input, _)| input);
        let unfed = unfed.collect_vec();
        let [input] = unfed[..] else {
            let names = unfed.iter().map(|input| format!(" `{}`", input.name)).join(",");
            return Err(Error::new(format!("images feed one input, but {} need feeding:{names}", unfed.len()))
                .with_help("give the others constants, as in `fill = { pixel_mask = 1 }`, or use `arrays`"));
        };
        let takes = format!("input `{}` takes {}", input.name, input.described());
        let Some(geometry) = Geometry::of(input, entry.format, source.layout) else {
            return Err(Error::new(format!("{takes}, which is not an image of 1, 3 or 4 channels"))
                .with_help("save prepared samples as .npy or .npz files, and name them with `arrays`"));
        };
        let known = match &source.preprocessor {
            Some(path) => {
                preprocessing(path, &geometry).map_err(|error| error.at_key(format!("{table}.preprocessor")))?
            }
            None => Preprocessing::default(),
        };
        Ok(Self {
            geometry,
            framing: Framing::new(source, &known, &geometry, table, &takes)?,
            interpolation: source.interpolation.or(known.interpolation).unwrap_or_default(),
            levels: levels(&with_colours(source, known, table, input.dtype)?, table, geometry.channels, input.dtype)?,
            fill: fill.into_iter().map(Option::<&Numbers>::cloned).collect(),
        })
    }

    /// Equal for recipes that give equal samples, however they were written.
    fn hash(&self, entry: &Entry) -> blake3::Hash {
        let Self { geometry, framing, interpolation, levels, fill } = self;
        let types = entry.inputs.iter().map(|input| input.dtype.to_string()).collect_vec();
        let parts = (entry.graph.0, types, geometry.shape([0, 0]), framing, interpolation, levels, fill);
        blake3::hash(&postcard::to_vec(&parts).expect("plain data serializes"))
    }

    fn apply(&self, bytes: &[u8]) -> Result<(Tensor, [usize; 2])> {
        let channels = self.geometry.channels;
        let picture = Picture::decode(bytes, channels)?;
        let scaled = self.framing.scaled_size(picture.size());
        let framed = self.framing.framed_size(scaled)?;
        picture::check_size(framed)?;
        let pixels = picture.scaled(scaled, self.interpolation)?;
        let [height, width] = framed.map(|side| side as usize);
        let pixels = self.framing.frame(&pixels, channels, scaled.map(|side| side as usize), [height, width]);
        let pixels = pixels.chunks_exact(channels);
        let mut values = Vec::with_capacity(height * width * channels);
        let value = |pixel: &[u8], (channel, levels): &(usize, Vec<f32>)| levels[usize::from(pixel[*channel])];
        if self.geometry.layout == Layout::Nchw {
            for channel in &self.levels {
                values.extend(pixels.clone().map(|pixel| value(pixel, channel)));
            }
        } else {
            pixels.for_each(|pixel| values.extend(self.levels.iter().map(|channel| value(pixel, channel))));
        }
        Ok((Tensor::from_vec(self.geometry.shape([height, width]), values), [height, width]))
    }
}

fn preprocessing(path: &Path, geometry: &Geometry) -> Result<Preprocessing> {
    Preprocessing::read(path, geometry)?.ok_or_else(|| {
        Error::new(format!("{} says nothing of how to prepare images", path.display()))
            .with_help("name Hugging Face's preprocessor_config.json, or timm's config.json")
    })
}

/// Fills in the keys for colours from the preprocessor's file. An integer input takes pixels as they are.
fn with_colours(source: &Source, known: Preprocessing, table: &str, dtype: DType) -> Result<Source> {
    let mut filled = Source { channel_order: source.channel_order.or(known.channel_order), ..source.clone() };
    match known.scale.filter(|_| dtype.is_float()) {
        Some(scale) => {
            filled.divide.get_or_insert(scale.divide);
            filled.mean.get_or_insert(Numbers::Each(scale.mean));
            filled.std.get_or_insert(Numbers::Each(scale.std));
        }
        None if source.preprocessor.is_some() && dtype.is_float() && source.mean.is_none() => {
            return Err(Error::new("the scale of pixels cannot be told from this file")
                .with_help("add `divide`, `mean` and `std`")
                .at_key(format!("{table}.preprocessor")));
        }
        None => {}
    }
    filled.check(table)?;
    Ok(filled)
}

/// What each level of each channel becomes. Integer inputs get pixels as they are, less 128 for int8.
fn levels(source: &Source, table: &str, channels: usize, dtype: DType) -> Result<Vec<(usize, Vec<f32>)>> {
    let per_channel = |key: &str, numbers: &Option<Numbers>, default: f32| match numbers.as_ref().map(Numbers::as_slice)
    {
        None => Ok(vec![default; channels]),
        Some(&[all]) => Ok(vec![all; channels]),
        Some(each) if each.len() == channels => Ok(each.to_vec()),
        Some(each) => {
            Err(Error::new(format!("`{key}` has {} numbers, but the input has {channels} channel(s)", each.len()))
                .with_help("write one number, or one for each channel")
                .at_key(format!("{table}.{key}")))
        }
    };
    let divide = source.divide.unwrap_or(if dtype.is_float() { 255.0 } else { 1.0 });
    let mean = per_channel("mean", &source.mean, if dtype == DType::I8 && divide == 1.0 { 128.0 } else { 0.0 })?;
    let std = per_channel("std", &source.std, 1.0)?;
    for (key, numbers) in [("mean", &mean), ("std", &std)] {
        if source.divide.is_none() && dtype.is_float() && numbers.iter().any(|&number| number > 2.0) {
            return Err(Error::new(format!("`{key}` suits pixels of 0..255, but they are first divided by 255"))
                .with_help("add `divide = 1`, or `divide = 255` if this is meant")
                .at_key(format!("{table}.{key}")));
        }
    }
    let is_reversed = source.channel_order == Some(ChannelOrder::Bgr) && channels >= 3;
    let channel = |index: usize| {
        let values = (0..=255u8).map(|level| (f32::from(level) / divide - mean[index]) / std[index]);
        let values = values.map(|value| if dtype.is_float() { value } else { value.round_ties_even() });
        (if is_reversed && index < 3 { 2 - index } else { index }, values.collect())
    };
    Ok((0..channels).map(channel).collect())
}

impl Images {
    pub fn open(pattern: &Path, source: &Source, table: &str, entries: &[Entry]) -> Result<Self> {
        let (entry, recipe) = first_fit(entries, |entry| Recipe::new(source, table, entry))?;
        let paths = files::find(pattern, files::IMAGE_EXTENSIONS)?;
        let labels = || {
            let [own, all] = match source.label_file() {
                Some(csv) => labels::of_table(csv, &paths)?,
                None => labels::of_folders(pattern, &paths)?,
            };
            let indices = classes::indices(&all, source.classes.as_deref(), entry)?;
            Ok(own.iter().map(|name| indices[name]).collect())
        };
        let labels = source.labels.is_some().then(labels).transpose();
        let labels = labels.map_err(|error: Error| error.at_key(format!("{table}.labels")))?;
        let side_files = [source.label_file(), source.classes.as_deref(), source.preprocessor.as_deref()];
        let side_files = side_files.into_iter().flatten().map(Path::to_owned).collect();
        Ok(Self { paths, labels, side_files, entry: entry.clone(), recipe_hash: recipe.hash(entry), recipe })
    }

    fn label(&self, row: usize) -> Option<i64> {
        self.labels.as_ref().map(|labels| labels[row])
    }
}

impl Reader for Images {
    fn files(&self) -> Vec<PathBuf> {
        self.paths.iter().chain(&self.side_files).cloned().collect()
    }

    fn count(&self) -> usize {
        self.paths.len()
    }

    fn read(&self, row: usize) -> Result<Sample> {
        let name = self.paths[row].display().to_string();
        let bytes = read_bytes(&self.paths[row], MAX_FILE_BYTES)?;
        let (image, size) = self.recipe.apply(&bytes).map_err(|error| error.within(&name))?;
        let feed = |(input, fill): (&Input, &Option<Numbers>)| match fill {
            Some(numbers) => input.filled(numbers, &size),
            None => Ok(image.clone()),
        };
        let tensors = self.entry.inputs.iter().zip(&self.recipe.fill).map(feed).try_collect()?;
        self.entry.sample(name, tensors, self.label(row))
    }

    /// Hashes the file and not its pixels, so that a cached run decodes nothing.
    fn identify(&self, row: usize, _: &[Entry]) -> Result<Identity> {
        let bytes = read_bytes(&self.paths[row], MAX_FILE_BYTES)?;
        picture::decoder(&bytes).map_err(|error| error.within(self.paths[row].display()))?;
        let fed = self.recipe.fill.iter().position(Option::is_none).filter(|_| self.recipe.geometry.has_batch_axis);
        Ok(Identity {
            content: blake3::hash(&bytes).into(),
            recipe: self.recipe_hash.into(),
            label: self.label(row),
            graph: self.entry.graph,
            batch: fed.and_then(|position| self.entry.inputs[position].size(0)).unwrap_or(1),
        })
    }
}
