//! Operators that pad, repeat or regroup a tensor, built from the basic movers.

use super::movers::{concatenate, gather, permute};
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::call::{Call, Outcome, axis, sizes};
use crate::exec::kernels::copy::Walk;
use crate::tensor::Tensor;

pub fn pad(call: &mut Call<'_>) -> Result<Outcome> {
    let (mut array, pads) = (call.input(0)?.clone(), call.required_list(1, "pads")?);
    let axes = call.list(3, "")?.unwrap_or_else(|| (0..array.rank() as i64).collect());
    if pads.len() != 2 * axes.len() || pads.iter().any(|&pad| i32::try_from(pad).is_err()) {
        bail!("the pads {pads:?} do not fit the input of shape {:?}", array.shape());
    }
    let filler = match call.optional(2)?.filter(|value| value.count() == 1) {
        Some(value) => value.relabelled(Layout::standard([])),
        None => Tensor::scalar(call.node.float("value").unwrap_or(0.0)).into(),
    };
    let (filler, mode) = (filler.cast(array.dtype)?, call.node.text("mode").unwrap_or("constant"));
    for (index, &given) in axes.iter().enumerate() {
        let (along, before, after) = (axis(given, array.rank())?, pads[index], pads[axes.len() + index]);
        let crop = |array: Array| {
            let kept: Vec<_> = (-before.min(0)..array.shape()[along] as i64 + after.min(0)).collect();
            if before < 0 || after < 0 { gather(&array, along, &[kept.len()], &kept) } else { Ok(array) }
        };
        let grow = |array: Array| {
            if before > 0 || after > 0 {
                extend(&array, along, [before.max(0), after.max(0)], mode, &filler)
            } else {
                Ok(array)
            }
        };
        // A crop may reach into constant padding, while the other modes repeat what the crop leaves.
        array = if (before, after) == (0, 0) {
            array
        } else if mode == "constant" {
            crop(grow(array)?)?
        } else {
            grow(crop(array)?)?
        };
    }
    Ok(array.into())
}

fn extend(array: &Array, along: usize, [before, after]: [i64; 2], mode: &str, filler: &Array) -> Result<Array> {
    let size = array.shape()[along] as i64;
    let resized = |length: i64| {
        let mut layout = array.layout.clone();
        layout.shape[along] = length as usize;
        layout
    };
    resized(before + size + after).checked_count()?;
    let source: fn(i64, i64) -> i64 = match mode {
        "constant" => {
            return concatenate(
                &[filler.stretched(resized(before))?, array.clone(), filler.stretched(resized(after))?],
                along,
            );
        }
        _ if size == 0 => bail!("an empty axis can only be padded with a constant"),
        "edge" => |index, size| index.clamp(0, size - 1),
        "wrap" => i64::rem_euclid,
        "reflect" => |index, size| size - 1 - (index.rem_euclid((2 * size - 2).max(1)) - (size - 1)).abs(),
        other => bail!("cannot pad by `{other}`"),
    };
    let indices: Vec<_> = (-before..size + after).map(|index| source(index, size)).collect();
    gather(array, along, &[indices.len()], &indices)
}

pub fn tile(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, repeats) = (call.input(0)?, sizes(&call.input(1)?.integers()?)?);
    if repeats.len() != input.rank() {
        bail!("the repeats {repeats:?} do not fit the input of shape {:?}", input.shape());
    }
    let shape: Vec<_> = input.shape().iter().zip(&repeats).map(|(&size, &times)| size.saturating_mul(times)).collect();
    let layout = Layout::new(shape, input.layout.channels_last);
    layout.checked_count()?;
    let axes = itertools::izip!(repeats, input.shape(), input.layout.strides());
    let pairs: Vec<_> = axes.map(|(times, &size, stride)| [(times, 0), (size, stride)]).collect();
    let (sizes, strides): (Vec<_>, Vec<_>) = layout.stored(&pairs).into_iter().flatten().unzip();
    Ok(input.picked(layout, &Walk::new(0, &sizes, &strides))?.into())
}

/// DepthToSpace and SpaceToDepth.
pub fn regroup(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?.arranged(true)?;
    let side = call.node.int("blocksize").and_then(|side| u16::try_from(side).ok()).map_or(0, usize::from);
    let (&[batch, channels, height, width], 1..) = (input.shape(), side) else {
        bail!("the input of shape {:?} must have four axes, and `blocksize` be positive", input.shape());
    };
    let (fewer, is_spreading) = (channels / (side * side), call.node.is("DepthToSpace"));
    // In storage order, which has the channels last.
    let blocks = [batch, height / side, side, width / side, side, channels];
    let (split, order) = match call.node.text("mode") {
        Some("CRD") if !is_spreading => (blocks, [0, 1, 3, 5, 2, 4]),
        _ if !is_spreading => (blocks, [0, 1, 3, 2, 4, 5]),
        Some("CRD") => ([batch, height, width, fewer, side, side], [0, 1, 4, 2, 5, 3]),
        _ => ([batch, height, width, side, side, fewer], [0, 1, 3, 2, 4, 5]),
    };
    let shape = match is_spreading {
        true => [batch, fewer, height * side, width * side],
        false => [batch, channels * side * side, height / side, width / side],
    };
    if split.iter().product::<usize>() != input.count() {
        bail!("blocks of {side} do not divide the input of shape {:?}", input.shape());
    }
    let moved = permute(&input.relabelled(Layout::standard(split)), &order)?;
    Ok(moved.arranged(false)?.relabelled(Layout::new(shape, true)).into())
}
