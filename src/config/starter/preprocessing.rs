//! How images are prepared for a network, as far as its metadata or a file beside it says.

use std::path::{Path, PathBuf};

use super::side_files;
use crate::data::{ChannelOrder, Geometry, PixelScale, Preprocessing, Size};
use crate::error::Result;
use crate::format::onnx::properties;
use crate::format::tflite::metadata::{self, Content, Normalization};
use crate::ir::{Format, Network};

/// What is said of an input that has an image's shape.
pub enum Described {
    /// With the file that says it, unless the network does.
    Image(Preprocessing, Option<PathBuf>),
    NoImage,
    Nothing,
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
    // What does not fit the input is about another network, such as one in the same folder.
    let mut found = own.filter(|own| own.fits(geometry)).map(|own| (own, None));
    for path in ["preprocessor_config.json", "config.json"].into_iter().filter_map(|name| side_files::find(file, name))
    {
        if found.as_ref().is_none_or(|(found, _)| found.scale.is_none()) {
            let beside = Preprocessing::read(&path, geometry)
                .map_err(|error| error.with_help("repair this file, or move it away from the network"))?;
            found = beside.filter(|beside| beside.fits(geometry)).map(|beside| (beside, Some(path))).or(found);
        }
    }
    Ok(found.map_or(Described::Nothing, |(known, path)| Described::Image(known, path)))
}

fn from_tflite_metadata(normalization: Option<Normalization>) -> Preprocessing {
    Preprocessing {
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
    if value("author").as_deref() == Some("ultralytics") {
        // All of their networks take RGB from 0 to 1. Classifiers get the image's centre, and the others all of it.
        let size = value("imgsz").and_then(|size| serde_json::from_str::<Size>(&size).ok());
        let side = size.filter(|_| value("task").as_deref() == Some("classify")).map(|size| size.height_width()[0]);
        return Some(Preprocessing {
            resize: side.map(Size::Side).or(size),
            crop: side.and(size),
            letterbox: side.is_none().then_some(114),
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
    Some(Preprocessing { channel_order, scale, ..Preprocessing::default() })
}
