//! RoiAlign.

use itertools::iproduct;

use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::call::{Call, Outcome, sizes};
use crate::tensor::Tensor;

/// A bin is sampled at most this often along each axis.
const MOST_POINTS: usize = 1 << 10;

/// The two positions around a point and their weights. Those are zero for a point outside the map.
fn neighbours(point: f32, size: usize) -> [(usize, f32); 2] {
    if !(-1.0..=size as f32).contains(&point) {
        return [(0, 0.0); 2];
    }
    let point = point.clamp(0.0, (size - 1) as f32);
    [(point as usize, 1.0 - point.fract()), ((point as usize + 1).min(size - 1), point.fract())]
}

pub fn align(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, regions, images) = (call.input(0)?.arranged(true)?, call.input(1)?, call.input(2)?.integers()?);
    let (&[batch, channels @ (1..), height @ (1..), width @ (1..)], &[count, 4]) = (input.shape(), regions.shape())
    else {
        bail!("regions of shape {:?} do not fit a map of shape {:?}", regions.shape(), input.shape());
    };
    if images.len() != count || images.iter().any(|image| !(0..batch as i64).contains(image)) {
        bail!("the batch indices do not fit {count} regions in {batch} images");
    }
    let bins = sizes(&["output_height", "output_width"].map(|name| call.node.int(name).unwrap_or(1)))?;
    let layout = Layout::new([count, channels, bins[0], bins[1]], true);
    let is_centred =
        call.node.text("coordinate_transformation_mode").map_or(call.opset() >= 16, |it| it == "half_pixel");
    let (scale, shift) = (call.node.float("spatial_scale").unwrap_or(1.0), if is_centred { 0.5 } else { 0.0 });
    let (ratio, takes_peak) = (call.node.int("sampling_ratio").unwrap_or(0), call.node.text("mode") == Some("max"));

    let (map, corners, mut result) = (input.floats()?, regions.floats()?, Vec::with_capacity(layout.checked_count()?));
    for (&[left, top, right, bottom], image) in corners.as_chunks().0.iter().zip(images) {
        // For each bin along an axis, the positions that its points read.
        let along = |from: f32, to: f32, bins: usize, size: usize| {
            let step = ((to - from) * scale).max(if is_centred { f32::MIN } else { 1.0 }) / bins as f32;
            let points = if ratio > 0 { ratio as usize } else { step.ceil() as usize };
            if points > MOST_POINTS {
                bail!("a region's bins are past the limit of {MOST_POINTS} points along an axis");
            }
            let at = |bin, point| from * scale - shift + step * (bin as f32 + (point as f32 + 0.5) / points as f32);
            let of_bin = |bin: usize| (0..points).flat_map(|point: usize| neighbours(at(bin, point), size)).collect();
            Ok((0..bins).map(of_bin).collect::<Vec<Vec<_>>>())
        };
        let (rows, columns) = (along(top, bottom, bins[0], height)?, along(left, right, bins[1], width)?);
        for (rows, columns) in iproduct!(&rows, &columns) {
            let points = rows.len() * columns.len() / 4;
            let mut bin = vec![if takes_peak && points > 0 { f32::NEG_INFINITY } else { 0.0 }; channels];
            for (&(row, down), &(column, across)) in iproduct!(rows, columns) {
                let pixel = &map[((image as usize * height + row) * width + column) * channels..];
                for (out, value) in bin.iter_mut().zip(pixel) {
                    let term = down * across * value;
                    *out = if takes_peak { out.max(term) } else { *out + term / points as f32 };
                }
            }
            result.extend(bin);
        }
    }
    Ok(Array::from(Tensor::vector(result)).relabelled(layout).into())
}
