//! Sums, means and the positions of extremes along axes.

use std::cmp::Ordering;

use itertools::Itertools;

use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome, axis_set};
use crate::exec::kernels::rows;
use crate::tensor::Tensor;

/// For each axis of its input, whether a reduction or global pool reduces it.
pub fn reduced_axes(call: &Call<'_>) -> Result<Vec<bool>> {
    let rank = call.input(0)?.rank();
    Ok(match call.list(1, "axes")? {
        _ if call.node.op.starts_with("Global") => (0..rank).map(|axis| axis >= 2).collect(),
        Some(axes) if !axes.is_empty() => axis_set(&axes, rank)?,
        _ => vec![!call.flag("noop_with_empty_axes", false); rank],
    })
}

/// Sums or averages axes that are neighbours in one of the two layouts.
pub fn sum(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, reduced) = (call.input(0)?, reduced_axes(call)?);
    if !input.dtype.is_float() || input.count() == 0 {
        return Ok(Outcome::Declined);
    }
    let keeps_axes = call.flag("keepdims", true);
    let kept_shape: Vec<_> =
        input.shape().iter().zip(&reduced).map(|(&size, &gone)| if gone { 1 } else { size }).collect();
    for channels_last in [input.layout.channels_last, !input.layout.channels_last] {
        let layout = Layout::new(input.shape(), channels_last);
        let axes = layout.stored(input.shape()).into_iter().zip(layout.stored(&reduced)).filter(|&(size, _)| size > 1);
        let merged: Vec<_> =
            axes.coalesce(|a, b| if a.1 == b.1 { Ok((a.0 * b.0, a.1)) } else { Err((a, b)) }).collect();
        let (length, inner) = match merged[..] {
            [] | [(_, false)] => (1, input.count()),
            [(length, true)] | [(_, false), (length, true)] => (length, 1),
            [(length, true), (inner, false)] | [(_, false), (length, true), (inner, false)] => (length, inner),
            _ => continue,
        };
        let divisor = if call.node.is("ReduceSum") { 1.0 } else { length as f32 };
        let kept = Layout::new(kept_shape, channels_last);
        let mut sums = Buffer::scratch(kept.count());
        rows::sum_axis(&input.arranged(channels_last)?.floats()?, length, inner, divisor, &mut sums);
        let sums = Array::from_buffer(kept, sums);
        if keeps_axes {
            return Ok(sums.into());
        }
        let shape: Vec<_> =
            input.shape().iter().zip(reduced).filter(|(_, gone)| !gone).map(|(&size, _)| size).collect();
        return Ok(sums.arranged(false)?.relabelled(Layout::standard(shape)).into());
    }
    Ok(Outcome::Declined)
}

/// ArgMax and ArgMin.
pub fn position_of_extreme(call: &mut Call<'_>) -> Result<Outcome> {
    fn positions<T: PartialOrd>(
        data: &[T],
        length: usize,
        inner: usize,
        better: Ordering,
        prefers_last: bool,
    ) -> Vec<i64> {
        let of_line = |(block, start): (&[T], usize)| {
            let order =
                |index: usize, best: usize| block[start + index * inner].partial_cmp(&block[start + best * inner]);
            let beats = |order: Ordering| order == better || (prefers_last && order.is_eq());
            (1..length).fold(0, |best, index| if order(index, best).is_some_and(beats) { index } else { best }) as i64
        };
        data.chunks((length * inner).max(1)).cartesian_product(0..inner).map(of_line).collect()
    }
    let input = call.input(0)?.arranged(false)?;
    let axis = call.axis(0, input.rank())?;
    let (length @ 1.., (_, inner)) = (input.shape()[axis], input.layout.around(axis)) else {
        bail!("axis {axis} is empty")
    };
    let better = if call.node.is("ArgMax") { Ordering::Greater } else { Ordering::Less };
    let prefers_last = call.flag("select_last_index", false);
    let found = match input.dtype.is_float() {
        true => positions(&input.floats()?, length, inner, better, prefers_last),
        false => positions(&input.integers()?, length, inner, better, prefers_last),
    };
    let mut shape = input.shape().to_vec();
    shape.splice(axis..=axis, call.flag("keepdims", true).then_some(1));
    Ok(Array::from(Tensor::from_vec(shape, found)).into())
}
