//! Samples from image files: their size, layout and normalization for a network's input.

use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::entry::{Entry, Input, first_fit};
use super::files::{self, MAX_FILE_BYTES, read_bytes};
use super::geometry::Geometry;
use super::picture::{self, Picture};
use super::source::{ChannelOrder, Interpolation, Layout, Numbers, Size, Source};
use super::{Identity, Reader, labels};
use crate::error::{Error, Result};
use crate::sample::Sample;
use crate::tensor::{DType, Tensor};

/// With the formats that cannot be decoded, so that such an image is refused and not passed over.
const EXTENSIONS: &[&str] = &["jpg", "jpeg", "jfif", "png", "bmp", "webp", "gif", "tif", "tiff", "heic", "avif"];

pub struct Images {
    paths: Vec<PathBuf>,
    labels: Option<(PathBuf, Vec<i64>)>,
    entry: Entry,
    recipe: Recipe,
    recipe_hash: blake3::Hash,
}

/// Everything that is done to an image.
#[derive(Debug)]
struct Recipe {
    geometry: Geometry,
    resize: Option<Size>,
    interpolation: Interpolation,
    /// The height and width to cut out, where they are set.
    crop: [Option<u32>; 2],
    /// `crop` is written and `resize` is not, so only an image that is too small is scaled.
    keeps_scale: bool,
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
        let crop = source.crop.map_or(geometry.size, |crop| crop.height_width().map(Some));
        let least = source.resize.map(Size::height_width).map(|size| size.map(Some));
        let misfit = |key: &str, message: String, help: &str| {
            Err(Error::new(message).with_help(help).at_key(format!("{table}.{key}")))
        };
        if geometry.size.iter().zip(&crop).any(|(fixed, crop)| fixed.is_some() && fixed != crop) {
            let help = "remove `crop`: the input's own size is the default";
            return misfit("crop", format!("`crop` gives another size than the network's: {takes}"), help);
        }
        let too_small = |axis: usize| least.is_some_and(|least| least[axis] < crop[axis]);
        let is_exact = matches!(source.resize, Some(Size::HeightWidth(_)));
        let cannot_cover = if is_exact { too_small(0) || too_small(1) } else { too_small(0) && too_small(1) };
        if cannot_cover {
            let message = format!("`resize` makes images smaller than the part to keep: {takes}");
            return misfit("resize", message, "raise `resize` to the size of `crop`, or of the input");
        }
        Ok(Self {
            geometry,
            resize: source.resize,
            interpolation: source.interpolation.unwrap_or_default(),
            crop,
            keeps_scale: source.crop.is_some() && source.resize.is_none(),
            levels: levels(source, table, geometry.channels, input.dtype)?,
            fill: fill.into_iter().map(Option::<&Numbers>::cloned).collect(),
        })
    }

    /// Equal for recipes that give equal samples, however they were written.
    fn hash(&self, entry: &Entry) -> blake3::Hash {
        let Self { geometry, resize, interpolation, crop, keeps_scale, levels, fill } = self;
        let types = entry.inputs.iter().map(|input| input.dtype.to_string()).collect_vec();
        let parts =
            (entry.graph.0, types, geometry.shape([0, 0]), resize, interpolation, crop, keeps_scale, levels, fill);
        blake3::hash(&postcard::to_vec(&parts).expect("plain data serializes"))
    }

    /// The height and width after scaling. Without `resize`, an image just covers the part to keep.
    fn scaled_size(&self, size: [u32; 2]) -> [u32; 2] {
        let ratio = match self.resize {
            Some(Size::HeightWidth(exact)) => return exact,
            Some(Size::Side(shorter)) => f64::from(shorter) / f64::from(size[0].min(size[1])),
            None => {
                let ratios =
                    self.crop.iter().zip(size).filter_map(|(&crop, side)| Some(f64::from(crop?) / f64::from(side)));
                ratios.chain(self.keeps_scale.then_some(1.0)).reduce(f64::max).unwrap_or(1.0)
            }
        };
        size.map(|side| (f64::from(side) * ratio).round_ties_even().max(1.0) as u32)
    }

    fn apply(&self, bytes: &[u8]) -> Result<(Tensor, [usize; 2])> {
        let channels = self.geometry.channels;
        let picture = Picture::decode(bytes, channels)?;
        let scaled = self.scaled_size(picture.size());
        let [height, width] = [0, 1].map(|axis| self.crop[axis].unwrap_or(scaled[axis]) as usize);
        let [full_height, full_width] = scaled.map(|side| side as usize);
        if height > full_height || width > full_width {
            let message =
                format!("scaled to {full_width}x{full_height}, it is smaller than the {width}x{height} to keep");
            return Err(Error::new(message).with_help("raise `resize`, or give it as `[height, width]`"));
        }
        let pixels = picture.scaled(scaled, self.interpolation)?;
        let (top, left) = ((full_height - height) / 2, (full_width - width) / 2);
        let rows = pixels.chunks_exact(full_width * channels).skip(top).take(height);
        let rows = rows.map(|row| row[left * channels..][..width * channels].chunks_exact(channels));
        let mut values = Vec::with_capacity(height * width * channels);
        let value = |pixel: &[u8], (channel, levels): &(usize, Vec<f32>)| levels[usize::from(pixel[*channel])];
        if self.geometry.layout == Layout::Nchw {
            for channel in &self.levels {
                rows.clone().for_each(|row| values.extend(row.map(|pixel| value(pixel, channel))));
            }
        } else {
            rows.flatten().for_each(|pixel| values.extend(self.levels.iter().map(|channel| value(pixel, channel))));
        }
        Ok((Tensor::from_vec(self.geometry.shape([height, width]), values), [height, width]))
    }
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
        let paths = files::find(pattern, EXTENSIONS)?;
        let labels = source.label_file().map(|csv| Ok((csv.to_owned(), labels::of_images(csv, &paths)?))).transpose();
        let labels = labels.map_err(|error: Error| error.at_key(format!("{table}.labels")))?;
        Ok(Self { paths, labels, entry: entry.clone(), recipe_hash: recipe.hash(entry), recipe })
    }

    fn label(&self, row: usize) -> Option<i64> {
        self.labels.as_ref().map(|(_, labels)| labels[row])
    }
}

impl Reader for Images {
    fn files(&self) -> Vec<PathBuf> {
        self.paths.iter().chain(self.labels.as_ref().map(|(csv, _)| csv)).cloned().collect()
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
