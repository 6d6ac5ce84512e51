//! The files that Hugging Face and timm keep beside a network.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::preprocessing::{PixelScale, Preprocessing};
use crate::data::{ChannelOrder, Interpolation, Numbers, Size, read_text};
use crate::error::{InFile, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// `NETWORK.name` or `name` beside the network, or `name` above the `onnx` folder of a Hugging Face repository.
pub fn find(network: &Path, name: &str) -> Option<PathBuf> {
    let above = network.parent().filter(|folder| folder.ends_with("onnx")).map(|folder| folder.with_file_name(name));
    [network.with_extension(name), network.with_file_name(name)].into_iter().chain(above).find(|path| path.is_file())
}

/// A JSON file's name and content, if it is there.
fn read<T: DeserializeOwned>(network: &Path, name: &str) -> Result<Option<(String, T)>> {
    let Some(path) = find(network, name) else { return Ok(None) };
    let content = read_text(&path, MAX_FILE_BYTES).and_then(|text| serde_json::from_str(&text).in_file(&path));
    let content = content.map_err(|error| error.with_help("repair this file, or move it away from the network"))?;
    Ok(Some((path.file_name().unwrap_or_default().to_string_lossy().into(), content)))
}

/// `preprocessor_config.json`. Keys that are left out have the defaults of a Python class, which we do not know.
#[derive(Deserialize)]
struct ImageProcessor {
    do_resize: Option<bool>,
    size: Option<ProcessorSize>,
    resample: Option<u8>,
    do_center_crop: Option<bool>,
    crop_size: Option<ProcessorSize>,
    crop_pct: Option<f64>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<Numbers>,
    image_std: Option<Numbers>,
    #[serde(alias = "do_flip_channels")]
    do_flip_channel_order: Option<bool>,
    /// EfficientNet's further steps, which change the scale of pixels.
    rescale_offset: Option<bool>,
    include_top: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum ProcessorSize {
    /// A square's side or the shorter side, depending on the class.
    Number(u32),
    Exact {
        height: u32,
        width: u32,
    },
    Shorter {
        shortest_edge: u32,
    },
    Other(serde::de::IgnoredAny),
}

impl ProcessorSize {
    fn size(self) -> Option<Size> {
        match self {
            Self::Number(side) | Self::Shorter { shortest_edge: side } => Some(Size::Side(side)),
            Self::Exact { height, width } => Some(Size::HeightWidth([height, width])),
            Self::Other(_) => None,
        }
    }
}

impl ImageProcessor {
    fn resize_and_crop(&self) -> (Option<Size>, Option<Size>) {
        let size = self.size.filter(|_| self.do_resize != Some(false));
        let crop = self.crop_size.filter(|_| self.do_center_crop != Some(false)).and_then(ProcessorSize::size);
        match (size.and_then(ProcessorSize::size), self.crop_pct) {
            // ConvNeXt's processor, which ResNets share, stretches large images and does not crop them.
            (Some(Size::Side(side @ 384..)), Some(_)) if crop.is_none() => (Some(Size::HeightWidth([side; 2])), None),
            (Some(size), Some(share)) => (Some(enlarged(size, share)), crop.or(Some(size))),
            (_, None) if crop.is_none() && matches!(size, Some(ProcessorSize::Number(_))) => (None, None),
            (size, _) => (size, crop),
        }
    }

    fn scale(&self) -> Option<PixelScale> {
        let factor = self.rescale_factor.unwrap_or(1.0 / 255.0);
        let divide = if self.do_rescale == Some(false) { 1.0 } else { factor.recip() as f32 };
        let (mean, std) = match self.do_normalize {
            Some(false) => (vec![0.0], vec![1.0]),
            _ => (self.image_mean.as_ref()?.as_slice().to_vec(), self.image_std.as_ref()?.as_slice().to_vec()),
        };
        let has_further_steps = self.rescale_offset == Some(true) || self.include_top == Some(true);
        (!has_further_steps).then_some(PixelScale { divide, mean, std })
    }
}

/// The size of which `crop` is the given share.
fn enlarged(crop: Size, share: f64) -> Size {
    let enlarged = |side: u32| side.max((f64::from(side) / share) as u32);
    match crop {
        Size::Side(side) => Size::Side(enlarged(side)),
        Size::HeightWidth(sides) => Size::HeightWidth(sides.map(enlarged)),
    }
}

pub fn hugging_face(network: &Path) -> Result<Option<Preprocessing>> {
    use Interpolation::{Bicubic, Bilinear, Lanczos, Nearest};
    let found = read::<ImageProcessor>(network, "preprocessor_config.json")?;
    // Processors of sound have a file of the same name.
    let found = found.filter(|(_, processor)| processor.size.is_some() || processor.image_mean.is_some());
    Ok(found.map(|(origin, processor)| {
        let (resize, crop) = processor.resize_and_crop();
        let pillow_filters = [Nearest, Lanczos, Bilinear, Bicubic, Interpolation::Box];
        let is_bgr = processor.do_flip_channel_order == Some(true);
        Preprocessing {
            origin,
            resize,
            crop,
            interpolation: processor.resample.and_then(|code| pillow_filters.get(usize::from(code)).copied()),
            channel_order: Some(if is_bgr { ChannelOrder::Bgr } else { ChannelOrder::Rgb }),
            scale: processor.scale(),
        }
    }))
}

/// `config.json`, which other libraries write too.
#[derive(Deserialize)]
struct Config {
    pretrained_cfg: Option<TimmConfig>,
}

#[derive(Deserialize)]
struct TimmConfig {
    /// Channels, height and width.
    input_size: [u32; 3],
    interpolation: Option<Interpolation>,
    crop_pct: Option<f64>,
    crop_mode: Option<String>,
    mean: Vec<f32>,
    std: Vec<f32>,
}

pub fn timm(network: &Path) -> Result<Option<Preprocessing>> {
    let Some((origin, Config { pretrained_cfg: Some(config) })) = read(network, "config.json")? else {
        return Ok(None);
    };
    let [_, height, width] = config.input_size;
    let keeps_aspect = height == width && config.crop_mode.as_deref() != Some("squash");
    let crop = if keeps_aspect { Size::Side(height) } else { Size::HeightWidth([height, width]) };
    Ok(Some(Preprocessing {
        origin,
        resize: Some(enlarged(crop, config.crop_pct.unwrap_or(0.875))),
        crop: Some(crop),
        interpolation: config.interpolation,
        channel_order: Some(ChannelOrder::Rgb),
        scale: Some(PixelScale { divide: 255.0, mean: config.mean, std: config.std }),
    }))
}
