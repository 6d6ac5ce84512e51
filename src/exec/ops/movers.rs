//! Operators that move elements of any type, in whichever layout they are stored.

use itertools::{Itertools, izip};

use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout, broadcast};
use crate::exec::call::{Call, Outcome, axis, sizes};
use crate::tensor::DType;

/// Axis `i` of the result is axis `order[i]`. Free when the result is the same storage in either layout.
pub fn permute(input: &Array, order: &[usize]) -> Result<Array> {
    let old = input.layout.strides();
    let (shape, strides): (Vec<_>, Vec<_>) = order.iter().map(|&axis| (input.shape()[axis], old[axis])).unzip();
    let (standard, last) = (Layout::standard(&shape[..]), Layout::new(shape, true));
    let is_free = |layout: &Layout| layout.walk(0, &strides).is_plain();
    let layout = if !is_free(&standard) && is_free(&last) { last } else { standard };
    let walk = layout.walk(0, &strides);
    input.picked(layout, &walk)
}

pub fn transpose(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    let order = call.node.ints("perm").map_or_else(|| Ok((0..input.rank()).rev().collect()), sizes)?;
    if !order.iter().copied().sorted().eq(0..input.rank()) {
        bail!("`perm` {order:?} does not fit the input of shape {:?}", input.shape());
    }
    Ok(permute(input, &order)?.into())
}

pub fn concat(call: &mut Call<'_>) -> Result<Outcome> {
    let parts: Vec<_> = call.node.input_values().map(|value| call.scope.array(value).cloned()).try_collect()?;
    Ok(concatenate(&parts, call.axis(0, call.input(0)?.rank())?)?.into())
}

/// There is a first part, and it has the axis.
pub fn concatenate(parts: &[Array], axis: usize) -> Result<Array> {
    // As in ONNX Runtime, an empty part may have any sizes. A decoder's first cache has, if its head size is left open.
    let filled: Vec<_> = parts.iter().filter(|part| part.count() > 0).cloned().collect();
    let parts = if filled.is_empty() || !parts.iter().map(Array::rank).all_equal() { parts } else { &filled };
    let mut shape = parts[0].shape().to_vec();
    let fits = |part: &Array| {
        part.rank() == shape.len() && (0..shape.len()).all(|other| other == axis || part.shape()[other] == shape[other])
    };
    if let Some(odd) = parts.iter().find(|part| !fits(part)) {
        bail!("cannot join the shapes {shape:?} and {:?} along axis {axis}", odd.shape());
    }
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let layout = Layout::new(shape, parts.iter().any(|part| part.layout.channels_last));
    let dtype = common_type(parts[0].dtype, parts.iter());
    let parts: Vec<_> = parts.iter().map(|part| part.arranged(layout.channels_last)?.cast(dtype)).try_collect()?;
    let (outer, _) = layout.around(axis);
    Array::build(dtype, layout, |mut out, _| {
        let pieces: Vec<_> = parts.iter().map(|part| (part.bytes(), part.bytes().len() / outer)).collect();
        for index in 0..outer {
            for &(bytes, length) in &pieces {
                let piece;
                (piece, out) = out.split_at_mut(length);
                piece.copy_from_slice(&bytes[index * length..][..length]);
            }
        }
    })
}

/// Arithmetic on any float type gives float32, so arrays of one declared type may differ here.
fn common_type<'a>(first: DType, mut arrays: impl Iterator<Item = &'a Array>) -> DType {
    if first.is_float() && arrays.any(|array| array.dtype != first) { DType::F32 } else { first }
}

pub fn gather_node(call: &mut Call<'_>) -> Result<Outcome> {
    let (table, indices) = (call.input(0)?, call.input(1)?);
    Ok(gather(table, call.axis(0, table.rank())?, indices.shape(), &indices.integers()?)?.into())
}

/// Reads only the slices that it picks, so a mapped table stays on disk.
pub fn gather(table: &Array, along: usize, index_shape: &[usize], indices: &[i64]) -> Result<Array> {
    let table = table.arranged(table.layout.channels_last && index_shape.len() == 1)?;
    let (size, (_, inner)) = (table.shape()[along], table.layout.around(along));
    let position = |&index: &i64| match axis(index, size) {
        Ok(position) => Ok(position),
        Err(_) => bail!("the index {index} is outside an axis of size {size}"),
    };
    let positions: Vec<_> = indices.iter().map(position).try_collect()?;
    let shape = [&table.shape()[..along], index_shape, &table.shape()[along + 1..]].concat();
    Array::build(table.dtype, Layout::new(shape, table.layout.channels_last), |out, width| {
        let length = inner * width;
        for (out, block) in out.chunks_mut(positions.len() * length).zip(table.bytes().chunks(size * length)) {
            for (slice, position) in out.chunks_mut(length).zip(&positions) {
                slice.copy_from_slice(&block[position * length..][..length]);
            }
        }
    })
}

pub fn slice(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    let (starts, ends) = (call.required_list(1, "starts")?, call.required_list(2, "ends")?);
    let axes = call.list(3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = call.list(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) || steps.contains(&0) {
        bail!("starts, ends, axes and steps must be equally long, and no step zero");
    }
    let (mut layout, mut strides, mut offset) = (input.layout.clone(), input.layout.strides(), 0);
    for (start, end, along, step) in izip!(starts, ends, axes, steps) {
        let along = axis(along, input.rank())?;
        let size = layout.shape[along] as i64;
        let within =
            |given: i64, low: i64, high: i64| (if given < 0 { given + size } else { given }).max(low).min(high);
        let (start, span) = if step > 0 {
            let start = within(start, 0, size);
            (start, within(end, 0, size) - start)
        } else {
            let start = within(start, 0, size - 1);
            (start, start - within(end, -1, size - 1))
        };
        layout.shape[along] = (span.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        offset += start as isize * strides[along];
        strides[along] *= step.clamp(-size, size) as isize;
    }
    let walk = layout.walk(offset.max(0) as usize, &strides);
    Ok(input.picked(layout, &walk)?.into())
}

pub fn split(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    let along = call.axis(0, input.rank())?;
    let (size, count) = (input.shape()[along], call.node.outputs.len());
    let even = size.div_ceil(count.max(1));
    let lengths = match call.list(1, "split")? {
        Some(given) if !given.is_empty() => sizes(&given)?,
        _ => (0..count).map(|part| even.min(size.saturating_sub(part * even))).collect(),
    };
    if lengths.iter().try_fold(0usize, |sum, &length| sum.checked_add(length)) != Some(size) {
        bail!("cannot split an axis of size {size} into {lengths:?}");
    }
    let (strides, mut start) = (input.layout.strides(), 0);
    let part = |length| {
        let mut layout = input.layout.clone();
        layout.shape[along] = length;
        let walk = layout.walk(start * strides[along] as usize, &strides);
        start += length;
        input.picked(layout, &walk)
    };
    Ok(lengths.into_iter().map(part).collect::<Result<Vec<_>>>()?.into())
}

pub fn expand(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    let shape = broadcast(input.shape(), &sizes(&call.input(1)?.integers()?)?)?;
    let channels_last = input.layout.channels_last && shape.len() == input.rank();
    Ok(input.stretched(Layout::new(shape, channels_last))?.into())
}

/// Where.
pub fn choose(call: &mut Call<'_>) -> Result<Outcome> {
    fn select<const WIDTH: usize>(condition: &[u8], yes: &[u8], no: &[u8], out: &mut [u8]) {
        let (yes, no, out) = (yes.as_chunks::<WIDTH>().0, no.as_chunks().0, out.as_chunks_mut().0);
        for (out, &condition, &yes, &no) in izip!(out, condition, yes, no) {
            *out = std::hint::select_unpredictable(condition != 0, yes, no);
        }
    }
    let (condition, yes, no) = (call.input(0)?, call.input(1)?, call.input(2)?);
    let layout = Layout::standard(broadcast(&broadcast(yes.shape(), no.shape())?, condition.shape())?);
    let dtype = common_type(yes.dtype, [no].into_iter());
    let whole = |array: &Array, dtype| array.cast(dtype)?.stretched(layout.clone());
    let (condition, yes, no) = (whole(condition, DType::Bool)?, whole(yes, dtype)?, whole(no, dtype)?);
    let chosen = Array::build(dtype, layout, |out, width| {
        let select = match width {
            1 => select::<1>,
            2 => select::<2>,
            4 => select::<4>,
            _ => select::<8>,
        };
        select(condition.bytes(), yes.bytes(), no.bytes(), out);
    });
    Ok(chosen?.into())
}
