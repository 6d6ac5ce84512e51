//! The size to which an image is scaled, and the part of it that an input gets.

use serde::Serialize;

use super::geometry::Geometry;
use super::image_processor::Preprocessing;
use super::source::{Anchor, Size, Source};
use crate::error::{Error, Result};

#[derive(Debug, Serialize)]
pub enum Framing {
    Crop {
        resize: Option<Size>,
        longest: Option<u32>,
        /// The height and width to cut out, where they are set.
        crop: [Option<u32>; 2],
        /// `crop` is written and `resize` is not, so only an image that is too small is scaled.
        keeps_scale: bool,
        floors_offset: bool,
    },
    Letterbox {
        size: [u32; 2],
        level: u8,
        anchor: Anchor,
    },
}

impl Framing {
    /// The keys of `source` win over what `known` says. `takes` describes the input.
    pub fn new(source: &Source, known: &Preprocessing, geometry: &Geometry, table: &str, takes: &str) -> Result<Self> {
        let misfit = |key: &str, message: String, help: &str| {
            Err(Error::new(message).with_help(help).at_key(format!("{table}.{key}")))
        };
        let differs = |size: [Option<u32>; 2]| {
            geometry.size.iter().zip(size).any(|(fixed, side)| fixed.is_some() && *fixed != side)
        };
        if let Some(level) = source.letterbox {
            let size = source.resize.map_or(geometry.size, |size| size.height_width().map(Some));
            return match size {
                _ if differs(size) => {
                    let help = "remove `resize`: the input's own size is the default";
                    misfit("resize", format!("`resize` gives another size than the network's: {takes}"), help)
                }
                [Some(height), Some(width)] => {
                    Ok(Self::Letterbox { size: [height, width], level, anchor: source.anchor.unwrap_or_default() })
                }
                _ => misfit("letterbox", format!("`letterbox` needs a size: {takes}"), "add `resize = [640, 640]`"),
            };
        }
        if source.preprocessor.is_some() && source.resize.is_none() {
            let help = "add `resize` and, if need be, `crop`; keys in this table win over the file";
            if !known.has_size {
                return misfit("preprocessor", "the size of images cannot be told from this file".into(), help);
            }
            if source.crop.is_none() && !known.fits_size(geometry) {
                return misfit("preprocessor", format!("this file is for images of another size: {takes}"), help);
            }
        }
        let resize = source.resize.or(known.resize);
        let written_crop = source.crop.or(known.crop.filter(|_| known.fits_size(geometry)));
        let crop = written_crop.map_or(geometry.size, |crop| crop.height_width().map(Some));
        if differs(crop) {
            let help = "remove `crop`: the input's own size is the default";
            return misfit("crop", format!("`crop` gives another size than the network's: {takes}"), help);
        }
        let too_small = |axis: usize| resize.is_some_and(|least| Some(least.height_width()[axis]) < crop[axis]);
        let is_exact = matches!(resize, Some(Size::HeightWidth(_)));
        let cannot_cover = if is_exact { too_small(0) || too_small(1) } else { too_small(0) && too_small(1) };
        if cannot_cover {
            let message = format!("`resize` makes images smaller than the part to keep: {takes}");
            return misfit("resize", message, "raise `resize` to the size of `crop`, or of the input");
        }
        Ok(Self::Crop {
            resize,
            longest: known.longest,
            crop,
            keeps_scale: written_crop.is_some() && resize.is_none(),
            floors_offset: known.floors_offset,
        })
    }

    /// The height and width after scaling. Each case rounds as the library that it follows does.
    pub fn scaled_size(&self, size: [u32; 2]) -> [u32; 2] {
        let sides = size.map(f64::from);
        let (shorter, longer) = (sides[0].min(sides[1]), sides[0].max(sides[1]));
        let scaled = match *self {
            Self::Crop { resize: Some(Size::HeightWidth(exact)), .. } => return exact,
            Self::Crop { resize: Some(Size::Side(asked)), longest, .. } => {
                let length =
                    longest.map_or(f64::MAX, |longest| f64::from(longest) * shorter / longer).min(asked.into());
                let rounded = length.round_ties_even();
                let longer_side = if rounded == shorter { longer } else { (length * longer / shorter).trunc() };
                sides.map(|side| if side == shorter { rounded } else { longer_side })
            }
            // Without `resize`, an image just covers the part to keep.
            Self::Crop { crop, keeps_scale, .. } => {
                let ratios = crop.iter().zip(sides).filter_map(|(&crop, side)| Some(f64::from(crop?) / side));
                let ratio = ratios.chain(keeps_scale.then_some(1.0)).reduce(f64::max).unwrap_or(1.0);
                sides.map(|side| (side * ratio).round_ties_even())
            }
            Self::Letterbox { size: frame, anchor, .. } => {
                let ratio = (f64::from(frame[0]) / sides[0]).min(f64::from(frame[1]) / sides[1]);
                // Ultralytics centres and rounds. YOLOX keeps to the corner and truncates.
                let whole = if anchor == Anchor::Centre { f64::round_ties_even } else { f64::trunc };
                sides.map(|side| whole(side * ratio))
            }
        };
        scaled.map(|side| side.max(1.0) as u32)
    }

    /// The height and width that the input gets of an image that was scaled to `scaled`.
    pub fn framed_size(&self, scaled: [u32; 2]) -> Result<[u32; 2]> {
        let ([height, width], [full_height, full_width]) = match *self {
            Self::Letterbox { size, .. } => return Ok(size),
            Self::Crop { crop, .. } => ([0, 1].map(|axis| crop[axis].unwrap_or(scaled[axis])), scaled),
        };
        if height > full_height || width > full_width {
            let message =
                format!("scaled to {full_width}x{full_height}, it is smaller than the {width}x{height} to keep");
            return Err(Error::new(message).with_help("raise `resize`, or give it as `[height, width]`"));
        }
        Ok([height, width])
    }

    /// Crops or pads the pixels of a scaled image.
    pub fn frame(&self, pixels: &[u8], channels: usize, scaled: [usize; 2], framed: [usize; 2]) -> Vec<u8> {
        let spare = [0, 1].map(|axis| scaled[axis].abs_diff(framed[axis]));
        let (from, to, level) = match *self {
            Self::Crop { floors_offset: true, .. } => (spare.map(|spare| spare / 2), [0, 0], 0),
            Self::Crop { .. } => (spare.map(|spare| (spare as f64 / 2.0).round_ties_even() as usize), [0, 0], 0),
            Self::Letterbox { level, anchor: Anchor::Centre, .. } => ([0, 0], spare.map(|spare| spare / 2), level),
            Self::Letterbox { level, anchor: Anchor::TopLeft, .. } => ([0, 0], [0, 0], level),
        };
        let mut page = vec![level; framed[0] * framed[1] * channels];
        let length = scaled[1].min(framed[1]) * channels;
        let rows = pixels.chunks_exact(scaled[1] * channels).skip(from[0]);
        for (line, row) in page.chunks_exact_mut(framed[1] * channels).skip(to[0]).zip(rows) {
            line[to[1] * channels..][..length].copy_from_slice(&row[from[1] * channels..][..length]);
        }
        page
    }
}
