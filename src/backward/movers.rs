//! Gradients of operators that only move elements. Each element's gradient goes back to where it came from.

use itertools::Itertools;

use super::arrays::{reshape, sum_to, zeros};
use crate::error::{Result, bail};
use crate::exec::Program;
use crate::exec::array::Array;
use crate::exec::call::{Call, sizes};
use crate::exec::ops::movers::{concatenate, permute};
use crate::ir::{Kind, Node};
use crate::tensor::DType;

/// An operator that keeps every element, in order.
pub fn reshaped(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    reshape(gradient, call.input(0)?.shape())
}

pub fn expand(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    sum_to(gradient, call.input(0)?.shape())
}

pub fn transpose(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let order = call.node.ints("perm").map_or_else(|| Ok((0..gradient.rank()).rev().collect()), sizes)?;
    permute(gradient, &(0..order.len()).sorted_by_key(|&axis| order[axis]).collect_vec())
}

pub fn concat(call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let axis = call.axis(0, gradient.rank())?;
    let start = (0..slot).map(|earlier| Ok(call.input(earlier)?.shape()[axis])).sum::<Result<usize>>()?;
    let (mut layout, strides) = (gradient.layout.clone(), gradient.layout.strides());
    layout.shape[axis] = call.input(slot)?.shape()[axis];
    let walk = layout.walk(start * strides[axis] as usize, &strides);
    gradient.picked(layout, &walk)
}

pub fn split(call: &Call<'_>, gradients: &[Option<Array>]) -> Result<Array> {
    let part = |(output, gradient): (&Option<_>, &Option<Array>)| match (*output, gradient) {
        (_, Some(gradient)) => Ok(gradient.clone()),
        (Some(output), None) => {
            let layout = &call.scope.array(output)?.layout;
            Ok(Array::from_buffer(layout.clone(), zeros(layout.count())))
        }
        (None, None) => bail!("an output is left out"),
    };
    let parts: Vec<_> = call.node.outputs.iter().zip(gradients).map(part).try_collect()?;
    concatenate(&parts, call.axis(0, call.input(0)?.rank())?)
}

/// Whether each element of the node's result is a copy of an input element, or a constant.
pub fn only_moves(node: &Node) -> bool {
    let scatters = ["Scatter", "ScatterElements", "ScatterND"].iter().any(|op| node.is(op));
    matches!(node.kind(), Kind::Mover | Kind::Lookup) || scatters && node.text("reduction").unwrap_or("none") == "none"
}

/// The rule for any operator that [`only_moves`] elements. `mover` runs the node on the elements' numbers, counted
/// from one, and so shows where each element of the result came from.
pub fn scatter_back(mover: &Program, call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let numbered = |(index, value): (usize, &Option<_>)| {
        Some(call.scope.array((*value)?).and_then(|input| {
            if !input.dtype.is_float() {
                return Ok(input.clone());
            }
            Array::build(DType::I32, input.layout.clone(), |bytes, _| {
                if index == slot {
                    bytemuck::cast_slice_mut(bytes).iter_mut().zip(1..).for_each(|(to, number): (_, i32)| *to = number);
                } else {
                    bytes.fill(0);
                }
            })
        }))
    };
    let inputs: Vec<_> = call.node.inputs.iter().enumerate().filter_map(numbered).try_collect()?;
    let mut origins = mover.apply(inputs)?.cast(DType::I32)?.stretched(gradient.layout.clone())?;
    if !origins.bytes().as_ptr().cast::<i32>().is_aligned() {
        origins.settle();
    }
    let layout = &call.input(slot)?.layout;
    let mut sums = zeros(layout.count());
    let slots = &mut *sums;
    for (&origin, g) in bytemuck::cast_slice::<_, u32>(origins.bytes()).iter().zip(&*gradient.floats()?) {
        if let Some(sum) = slots.get_mut((origin as usize).wrapping_sub(1)) {
            *sum += g;
        }
    }
    Ok(Array::from_buffer(layout.clone(), sums))
}
