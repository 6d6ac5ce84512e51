//! Resize and Upsample, one axis at a time.

use std::borrow::Cow;

use super::movers::gather;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome, axis, sizes};
use crate::ir::{Attribute, Node};

/// How one axis changes.
#[derive(Clone, Copy)]
struct Scaling {
    axis: usize,
    input: usize,
    output: usize,
    scale: f32,
}

/// What each output position along one axis reads.
pub enum Sources {
    Nearest(Vec<i64>),
    /// Input positions with their weights.
    Weighted(Vec<Vec<(usize, f32)>>),
}

pub fn resize(call: &mut Call<'_>) -> Result<Outcome> {
    let (mut array, mut axes) = (call.input(0)?.clone(), resized_axes(call)?);
    if axes.iter().all(|&(axis, _)| axis != 1) {
        array = array.arranged(true)?.into_owned();
    }
    // Inner axes are interpolated in short runs, which are slow, so they go first, while the tensor is small.
    axes.sort_by_key(|&(axis, _)| std::cmp::Reverse(array.layout.position(axis)));
    for (axis, sources) in axes {
        array = match sources {
            Sources::Nearest(indices) => gather(&array, axis, &[indices.len()], &indices)?,
            Sources::Weighted(taps) => interpolate(&array, axis, &taps)?,
        };
    }
    Ok(array.into())
}

/// The axes that change, each with its sources.
pub fn resized_axes(call: &Call<'_>) -> Result<Vec<(usize, Sources)>> {
    let node = call.node;
    let is_old = node.is("Upsample") || call.opset() < 11;
    let mapping =
        if is_old { "asymmetric" } else { node.text("coordinate_transformation_mode").unwrap_or("half_pixel") };
    let mut axes = Vec::new();
    for scaling in scalings(call, call.input(0)?, is_old)? {
        let sources: Vec<_> = (0..scaling.output).map(|index| scaling.source(mapping, index)).collect::<Result<_>>()?;
        let sources = if node.text("mode").unwrap_or("nearest") == "nearest" {
            let round: fn(f32) -> f32 = match node.text("nearest_mode") {
                _ if is_old && scaling.scale < 1.0 => f32::ceil,
                _ if is_old => f32::floor,
                Some("floor") => f32::floor,
                Some("ceil") => f32::ceil,
                Some("round_prefer_ceil") => |x| (x + 0.5).floor(),
                _ => |x| (x - 0.5).ceil(),
            };
            Sources::Nearest(sources.iter().map(|&x| (round(x) as i64).clamp(0, scaling.input as i64 - 1)).collect())
        } else {
            Sources::Weighted(sources.iter().map(|&source| scaling.taps(node, source)).collect())
        };
        axes.push((scaling.axis, sources));
    }
    Ok(axes)
}

/// The axes that change.
fn scalings(call: &Call<'_>, input: &Array, is_old: bool) -> Result<Vec<Scaling>> {
    let axes: Vec<_> = match call.node.ints("axes") {
        Some(axes) => axes.iter().map(|&given| axis(given, input.rank())).collect::<Result<_>>()?,
        None => (0..input.rank()).collect(),
    };
    let lengths: Vec<_> = axes.iter().map(|&axis| input.shape()[axis]).collect();
    let mut outputs = sizes(&call.list(3, "")?.unwrap_or_default())?;
    let mut scales = match (call.optional(if is_old { 1 } else { 2 })?, call.node.attribute("scales")) {
        _ if !outputs.is_empty() => outputs.iter().zip(&lengths).map(|(&to, &from)| to as f32 / from as f32).collect(),
        (Some(scales), _) => scales.floats().map(Cow::into_owned)?,
        (None, Some(Attribute::Floats(scales))) => scales.clone(),
        _ => Vec::new(),
    };
    if scales.len() != axes.len()
        || !scales.iter().all(|scale| scale.is_finite() && *scale > 0.0)
        || lengths.contains(&0)
    {
        bail!("the scales {scales:?} do not fit the input of shape {:?}", input.shape());
    }
    let common = match call.node.text("keep_aspect_ratio_policy") {
        Some("not_larger") => scales.iter().copied().reduce(f32::min),
        Some("not_smaller") => scales.iter().copied().reduce(f32::max),
        _ => None,
    };
    if outputs.is_empty() {
        outputs = lengths.iter().zip(&scales).map(|(&length, scale)| (length as f32 * scale) as usize).collect();
    } else if let Some(common) = common {
        scales.fill(common);
        outputs = lengths.iter().map(|&length| (length as f32 * common).round() as usize).collect();
    }
    Layout::standard(&outputs[..]).checked_count()?;
    let scaling = |(axis, input, output, scale)| Scaling { axis, input, output, scale };
    let all = itertools::izip!(axes, lengths, outputs, scales).map(scaling);
    Ok(all.filter(|scaling| scaling.scale != 1.0).collect())
}

impl Scaling {
    /// Where an output position lies on the input.
    fn source(self, mapping: &str, index: usize) -> Result<f32> {
        let (x, input, exact) = (index as f32, self.input as f32, self.input as f32 * self.scale);
        let centred = (x + 0.5) / self.scale - 0.5;
        Ok(match mapping {
            "pytorch_half_pixel" | "align_corners" if self.output == 1 => 0.0,
            "half_pixel" | "pytorch_half_pixel" => centred,
            "half_pixel_symmetric" => centred + input / 2.0 * (1.0 - self.output as f32 / exact),
            "align_corners" if (exact - self.output as f32).abs() > 1e-5 * exact => {
                bail!(
                    "cannot align corners at a length of {exact}, since versions of ONNX disagree on whether it is rounded first"
                )
            }
            "align_corners" => x * (input - 1.0) / (self.output - 1) as f32,
            "asymmetric" => x / self.scale,
            "tf_half_pixel_for_nn" => (x + 0.5) / self.scale,
            other => bail!("cannot resize by `{other}`"),
        })
    }

    /// The input positions around `source`, with their weights.
    fn taps(self, node: &Node, source: f32) -> Vec<(usize, f32)> {
        let (is_cubic, a) = (node.text("mode") == Some("cubic"), node.float("cubic_coeff_a").unwrap_or(-0.75));
        let weight = |distance: f32| match distance {
            _ if !is_cubic => 1.0 - distance,
            ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            _ => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
        };
        let narrowing = if node.int("antialias").unwrap_or(0) != 0 { self.scale.min(1.0) } else { 1.0 };
        let reach = if is_cubic { 2.0 } else { 1.0 } / narrowing;
        let (last, excludes) = (self.input as i64 - 1, node.int("exclude_outside").unwrap_or(0) != 0);
        let positions = (source - reach).floor() as i64 + 1..(source + reach).ceil() as i64;
        let positions = positions.filter(|position| !excludes || (0..=last).contains(position));
        let tap =
            |position: i64| (position.clamp(0, last) as usize, weight((position as f32 - source).abs() * narrowing));
        let taps: Vec<_> = positions.map(tap).collect();
        let total: f32 = taps.iter().map(|tap| tap.1).sum();
        taps.into_iter().map(|(position, weight)| (position, weight / total)).collect()
    }
}

/// `taps` has the weighted input positions for each output position along the axis.
pub fn interpolate(input: &Array, axis: usize, taps: &[Vec<(usize, f32)>]) -> Result<Array> {
    let (mut layout, (_, inner)) = (input.layout.clone(), input.layout.around(axis));
    layout.shape[axis] = taps.len();
    let mut result = Buffer::scratch(layout.checked_count()?);
    if !result.is_empty() {
        for (out, block) in
            result.chunks_mut(taps.len() * inner).zip(input.floats()?.chunks(input.shape()[axis] * inner))
        {
            for (sums, taps) in out.chunks_mut(inner).zip(taps) {
                sums.fill(0.0);
                for &(position, weight) in taps {
                    sums.iter_mut().zip(&block[position * inner..]).for_each(|(sum, value)| *sum += value * weight);
                }
            }
        }
    }
    let result = Array::from_buffer(layout, result);
    if input.dtype.is_float() { Ok(result) } else { result.cast(input.dtype) }
}
