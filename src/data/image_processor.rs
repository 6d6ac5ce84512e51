//! How images are prepared, as Hugging Face's `preprocessor_config.json` or timm's `config.json` says.

use std::num::NonZeroU32;
use std::path::Path;

use serde::Deserialize;

use super::files::read_text;
use super::geometry::Geometry;
use super::source::{ChannelOrder, Interpolation, Numbers, Size};
use crate::error::{InFile, Result};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// `None` stands for what is not said.
#[derive(Default)]
pub struct Preprocessing {
    /// Whether a file says the size. It may be that images keep theirs.
    pub has_size: bool,
    pub resize: Option<Size>,
    /// The most that `resize` may make of the longer side.
    pub longest: Option<u32>,
    pub crop: Option<Size>,
    /// transformers rounds the crop's offset down, and torchvision to the nearest even number.
    pub floors_offset: bool,
    pub letterbox: Option<u8>,
    pub interpolation: Option<Interpolation>,
    pub channel_order: Option<ChannelOrder>,
    pub scale: Option<PixelScale>,
}

/// The input is `(pixel / divide - mean) / std`.
pub struct PixelScale {
    pub divide: f32,
    pub mean: Vec<f32>,
    pub std: Vec<f32>,
}

impl PixelScale {
    pub fn uniform(divide: f32, mean: f32, std: f32) -> Self {
        Self { divide, mean: vec![mean], std: vec![std] }
    }
}

impl Preprocessing {
    /// `None` for a file that says nothing of images, such as that of a processor of sound.
    pub fn read(path: &Path, geometry: &Geometry) -> Result<Option<Self>> {
        let text = read_text(path, MAX_FILE_BYTES)?;
        if let TimmFile { pretrained_cfg: Some(config) } = serde_json::from_str(&text).in_file(path)? {
            return Ok(Some(config.preprocessing()));
        }
        let processor: ImageProcessor = serde_json::from_str(&text).in_file(path)?;
        Ok((processor.size.is_some() || processor.image_mean.is_some()).then(|| processor.preprocessing(geometry)))
    }

    /// Whether it gives images of the input's size.
    pub fn fits_size(&self, geometry: &Geometry) -> bool {
        let size = self.crop.or(self.resize.filter(|resize| matches!(resize, Size::HeightWidth(_))));
        let mut sides = size.into_iter().flat_map(Size::height_width).zip(geometry.size);
        sides.all(|(side, fixed)| fixed.is_none_or(|fixed| fixed == side))
    }

    pub fn fits(&self, geometry: &Geometry) -> bool {
        let mut lists = self.scale.iter().flat_map(|scale| [&scale.mean, &scale.std]);
        self.fits_size(geometry) && lists.all(|list| [1, geometry.channels].contains(&list.len()))
    }
}

/// Keys that are left out have the defaults of a Python class. Only those that published files rely on are known here.
#[derive(Deserialize)]
struct ImageProcessor {
    image_processor_type: Option<String>,
    feature_extractor_type: Option<String>,
    do_resize: Option<bool>,
    size: Option<ProcessorSize>,
    max_size: Option<u32>,
    resample: Option<u8>,
    do_center_crop: Option<bool>,
    crop_size: Option<ProcessorSize>,
    crop_pct: Option<f64>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<Numbers>,
    image_std: Option<Numbers>,
    do_flip_channel_order: Option<bool>,
    do_flip_channels: Option<bool>,
    /// EfficientNet's further steps, which change the scale of pixels.
    rescale_offset: Option<bool>,
    include_top: Option<bool>,
    /// Further steps that change the size.
    keep_aspect_ratio: Option<bool>,
    do_thumbnail: Option<bool>,
    pad_size: Option<serde::de::IgnoredAny>,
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
        longest_edge: Option<u32>,
    },
    Other(serde::de::IgnoredAny),
}

impl ProcessorSize {
    fn size(self) -> Option<Size> {
        let size = match self {
            Self::Number(side) | Self::Shorter { shortest_edge: side, .. } => Size::Side(side),
            Self::Exact { height, width } => Size::HeightWidth([height, width]),
            Self::Other(_) => return None,
        };
        size.height_width().iter().all(|&side| side > 0).then_some(size)
    }
}

impl ImageProcessor {
    fn is_one_of(&self, classes: &[&str]) -> bool {
        let name = self.image_processor_type.as_ref().or(self.feature_extractor_type.as_ref());
        let class = name.and_then(|name| name.split_once("ImageProcessor").or(name.split_once("FeatureExtractor")));
        class.is_some_and(|(class, _)| classes.contains(&class))
    }

    fn preprocessing(&self, geometry: &Geometry) -> Preprocessing {
        use Interpolation::{Bicubic, Bilinear, Lanczos, Nearest};
        let pillow_filters = [Nearest, Lanczos, Bilinear, Bicubic, Interpolation::Box];
        let sizes = self.resize_and_crop(geometry);
        let (resize, crop) = sizes.unwrap_or_default();
        let is_bgr = self.do_flip_channel_order.or(self.do_flip_channels).unwrap_or(self.is_one_of(&["MobileViT"]));
        Preprocessing {
            has_size: sizes.is_some(),
            resize,
            longest: self.longest(),
            crop,
            floors_offset: true,
            letterbox: None,
            interpolation: self.resample.and_then(|code| pillow_filters.get(usize::from(code)).copied()),
            channel_order: Some(if is_bgr { ChannelOrder::Bgr } else { ChannelOrder::Rgb }),
            scale: self.scale(),
        }
    }

    fn longest(&self) -> Option<u32> {
        if let Some(ProcessorSize::Shorter { longest_edge, .. }) = self.size { longest_edge } else { self.max_size }
    }

    /// `None` where the file leaves the size open, or has steps that are not understood.
    fn resize_and_crop(&self, geometry: &Geometry) -> Option<(Option<Size>, Option<Size>)> {
        if self.keep_aspect_ratio == Some(true) || self.do_thumbnail == Some(true) || self.pad_size.is_some() {
            return None;
        }
        let crop = self.crop_size.filter(|_| self.do_center_crop != Some(false)).and_then(ProcessorSize::size);
        if self.do_resize == Some(false) {
            return Some((None, crop));
        }
        let size = self.size?.size()?;
        let square = Size::HeightWidth(size.height_width());
        let is_number = matches!(self.size, Some(ProcessorSize::Number(_))) && self.longest().is_none();
        let share = self.crop_pct.or(self.is_one_of(&["ConvNext", "Levit"]).then_some(0.875));
        Some(match (size, share) {
            // ConvNeXt's processor, which ResNets share, stretches large images and does not crop them.
            (Size::Side(384..), Some(_)) if crop.is_none() => (Some(square), None),
            (_, Some(share)) => (Some(enlarged(size, share)), crop.or(Some(size))),
            _ if is_number && self.is_one_of(&["Beit", "DeiT", "DPT", "Segformer", "ViT"]) => (Some(square), crop),
            // Without a crop, only stretching gives every image the size of a fixed input.
            _ if is_number && crop.is_none() => {
                (Some(geometry.size.iter().all(Option::is_some).then_some(square)?), None)
            }
            _ => (Some(size), crop),
        })
    }

    fn scale(&self) -> Option<PixelScale> {
        let factor = self.rescale_factor.unwrap_or(1.0 / 255.0);
        let divide = if self.do_rescale == Some(false) { 1.0 } else { factor.recip() as f32 };
        let (mean, std) = match self.do_normalize.unwrap_or(!self.is_one_of(&["MobileViT"])) {
            false => (vec![0.0], vec![1.0]),
            true => (self.image_mean.as_ref()?.as_slice().to_vec(), self.image_std.as_ref()?.as_slice().to_vec()),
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

/// `config.json`, which other libraries write too.
#[derive(Deserialize)]
struct TimmFile {
    pretrained_cfg: Option<TimmConfig>,
}

#[derive(Deserialize)]
struct TimmConfig {
    /// Channels, height and width.
    input_size: [NonZeroU32; 3],
    interpolation: Option<Interpolation>,
    crop_pct: Option<f64>,
    crop_mode: Option<String>,
    mean: Vec<f32>,
    std: Vec<f32>,
}

impl TimmConfig {
    fn preprocessing(self) -> Preprocessing {
        let [_, height, width] = self.input_size.map(NonZeroU32::get);
        let keeps_aspect = height == width && self.crop_mode.as_deref() != Some("squash");
        let crop = if keeps_aspect { Size::Side(height) } else { Size::HeightWidth([height, width]) };
        Preprocessing {
            has_size: true,
            resize: Some(enlarged(crop, self.crop_pct.unwrap_or(0.875))),
            crop: Some(crop),
            interpolation: self.interpolation,
            channel_order: Some(ChannelOrder::Rgb),
            scale: Some(PixelScale { divide: 255.0, mean: self.mean, std: self.std }),
            ..Preprocessing::default()
        }
    }
}
