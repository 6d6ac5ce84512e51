//! How images are prepared for a network, as far as its metadata or a file beside it says.

use std::path::Path;

use super::side_files;
use crate::data::{ChannelOrder, Geometry, Interpolation, Size};
use crate::error::Result;
use crate::format::onnx::properties;
use crate::format::tflite::metadata::{self, Content, Normalization};
use crate::ir::{Format, Network};

/// What is said of an input that has an image's shape.
pub enum Described {
    Image(Preprocessing),
    NoImage,
    Nothing,
}

/// `None` stands for what is not said.
#[derive(Default)]
pub struct Preprocessing {
    /// Completes "from ...".
    pub origin: String,
    pub resize: Option<Size>,
    pub crop: Option<Size>,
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
    fn uniform(divide: f32, mean: f32, std: f32) -> Self {
        Self { divide, mean: vec![mean], std: vec![std] }
    }
}

impl Preprocessing {
    /// What does not fit the input is about another network, such as one in the same folder.
    fn fits(&self, geometry: &Geometry) -> bool {
        let size = self.crop.or(self.resize.filter(|resize| matches!(resize, Size::HeightWidth(_))));
        let mut sides = size.into_iter().flat_map(Size::height_width).zip(geometry.size);
        let mut lists = self.scale.iter().flat_map(|scale| [&scale.mean, &scale.std]);
        sides.all(|(side, fixed)| fixed.is_none_or(|fixed| fixed == side))
            && lists.all(|list| [1, geometry.channels].contains(&list.len()))
    }
}

/// Describes the network's first input. Its own metadata counts first, unless that lacks the pixels' scale.
pub fn describe(network: &Network, file: &Path, geometry: &Geometry) -> Result<Described> {
    let own = match network.format {
        Format::Onnx => from_onnx_properties(&properties::all(network)?),
        Format::Tflite => match metadata::content(network, network.main().inputs[0]) {
            Ok(Some(Content::Image(normalization))) => Some(from_tflite_metadata(normalization)),
            Ok(Some(Content::Other)) => return Ok(Described::NoImage),
            Ok(None) => None,
            Err(error) => return Err(error.within(file.display())),
        },
    };
    let mut found = own.filter(|own| own.fits(geometry));
    for read in [side_files::hugging_face, side_files::timm] {
        if found.as_ref().is_none_or(|found| found.scale.is_none()) {
            found = read(file)?.filter(|beside| beside.fits(geometry)).or(found);
        }
    }
    Ok(found.map_or(Described::Nothing, Described::Image))
}

fn from_tflite_metadata(normalization: Option<Normalization>) -> Preprocessing {
    Preprocessing {
        origin: "the network's metadata".into(),
        // The schema has no other order of colours.
        channel_order: Some(ChannelOrder::Rgb),
        scale: normalization.map(|Normalization { mean, std }| PixelScale { divide: 1.0, mean, std }),
        ..Preprocessing::default()
    }
}

/// The image properties of ONNX's specification, and those that Ultralytics' exporter writes.
fn from_onnx_properties(properties: &[(String, String)]) -> Option<Preprocessing> {
    let value = |key: &str| {
        properties.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value.to_lowercase())
    };
    let origin = "the network's metadata".to_owned();
    if value("author").as_deref() == Some("ultralytics") {
        // All of their networks take RGB from 0 to 1.
        return Some(Preprocessing {
            origin: format!("{origin}, which names Ultralytics"),
            resize: value("imgsz").and_then(|size| serde_json::from_str(&size).ok()),
            channel_order: Some(ChannelOrder::Rgb),
            scale: Some(PixelScale::uniform(255.0, 0.0, 1.0)),
            ..Preprocessing::default()
        });
    }
    let channel_order = match value("Image.BitmapPixelFormat")?.as_str() {
        "rgb8" | "rgba8" => Some(ChannelOrder::Rgb),
        "bgr8" | "bgra8" => Some(ChannelOrder::Bgr),
        _ => None,
    };
    let scale = match value("Image.NominalPixelRange").as_deref() {
        Some("nominalrange_0_255") => Some(PixelScale::uniform(1.0, 0.0, 1.0)),
        Some("normalized_0_1") => Some(PixelScale::uniform(255.0, 0.0, 1.0)),
        Some("normalized_1_1") => Some(PixelScale::uniform(255.0, 0.5, 0.5)),
        _ => None,
    };
    Some(Preprocessing { origin, channel_order, scale, ..Preprocessing::default() })
}
