//! Elementwise float steps that begin a chain of their own.

use super::{Op, integers};
use crate::error::Result;
use crate::exec::array::{Array, Layout, broadcast};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome, Scope};
use crate::exec::chain::{Action, Chain, Operand};
use crate::exec::kernels::pointwise::Unary;
use crate::exec::kernels::rows;
use crate::exec::schedule::Step;
use crate::ir::ValueId;
use crate::scheme::{Params, Rounding, Scheme};
use crate::tensor::{DType, Tensor};

/// The operand whose storage an elementwise step may reuse: one that no later step reads and that has the result's shape.
pub fn overwritable(scope: Scope<'_>, step: &Step) -> Option<(usize, ValueId)> {
    let array = |slot| scope.array(step.node.input(slot)?).ok().filter(|array| array.dtype == DType::F32);
    let dying = |slot| step.node.input(slot).filter(|value| step.frees.contains(value)).map(|value| (slot, value));
    match step.op {
        Op::Unary(_) => array(0).and(dying(0)),
        Op::Binary(_) if step.node.input(0) != step.node.input(1) => {
            let operands = [array(0)?, array(1)?];
            let shape = broadcast(operands[0].shape(), operands[1].shape()).ok()?;
            (0..2).filter(|&slot| operands[slot].shape() == shape).find_map(dying)
        }
        _ => None,
    }
}

/// `reused` is the [`overwritable`] operand, which has been taken out of the scope.
pub fn elementwise(call: &mut Call<'_>, reused: Option<(usize, Array)>) -> Result<Outcome> {
    if reused.is_none() && !call.input(0)?.dtype.is_float() {
        return integers::arithmetic(call);
    }
    let (slot, first) = match reused {
        Some(reused) => reused,
        None => leading_operand(call)?,
    };
    let action = match call.step.op {
        Op::Unary(function) => Action::Unary(function),
        Op::Binary(function) => {
            Action::Binary { function, other: Operand::new(call.input(1 - slot)?, &first.layout)?, swapped: slot == 1 }
        }
        _ => Action::Nothing,
    };
    start_chain(call, first, action)
}

/// The operand that sets the result's layout, with its slot, stretched to the result's shape.
fn leading_operand(call: &Call<'_>) -> Result<(usize, Array)> {
    let first = call.input(0)?;
    let Op::Binary(_) = call.step.op else { return Ok((0, first.clone())) };
    let second = call.input(1)?;
    let shape = broadcast(first.shape(), second.shape())?;
    let (slot, leading) = if second.count() > first.count() { (1, second) } else { (0, first) };
    let channels_last = leading.layout.channels_last && leading.rank() == shape.len();
    Ok((slot, leading.stretched(Layout::new(shape, channels_last))?))
}

/// `action` turns `first` into the step's result, in place unless its storage is shared.
pub fn start_chain(call: &mut Call<'_>, first: Array, action: Action<'_>) -> Result<Outcome> {
    let layout = first.layout.clone();
    Ok(match first.into_buffer() {
        Ok(buffer) => Chain::new(call, layout, buffer, action).close(),
        Err(shared) => {
            let mut chain = Chain::new(call, layout, Buffer::scratch(shared.count()), action);
            chain.copy_from(&shared.floats()?);
            chain.close()
        }
    })
}

/// The scale and offset that DynamicQuantizeLinear chooses.
pub fn own_params(values: &[f32]) -> Params {
    let (min, max) = rows::extent_with_zero(values);
    let scale = Some((max - min) / 255.0).filter(|&scale| scale > 0.0).unwrap_or(1.0);
    Params { scheme: Scheme::QAsymmU8, scale, offset: (-min / scale).clamp(0.0, 255.0).round_ties_even() as i32 }
}

pub fn round_over_extent(values: &mut [f32]) {
    let params = own_params(values);
    values.iter_mut().for_each(|x| *x = params.dequantize(params.quantize(*x)));
}

/// Rounds to the codes that a kernel would choose at inference, as DynamicQuantizeLinear does.
pub fn round_to_own_extent(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    let Some(Rounding::Runtime(Some(run))) = call.node.rounding() else {
        return start_chain(call, input.clone(), Action::Unary(Unary::Round(own_params(&input.floats()?))));
    };
    let mut values = input.arranged(false)?.floats()?.into_owned();
    values.chunks_mut(run.max(1)).for_each(round_over_extent);
    Ok(Array::from(Tensor::from_vec(input.shape(), values)).into())
}

/// Rounds as ONNX Runtime's MatMulNBits rounds its input.
pub fn round_in_blocks(call: &mut Call<'_>) -> Result<Outcome> {
    let Some(Rounding::Blocks { width, size }) = call.node.rounding() else { unreachable!("chosen by its rounding") };
    let input = call.input(0)?;
    let mut values = input.arranged(false)?.floats()?.into_owned();
    for block in values.chunks_mut(width).flat_map(|row| row.chunks_mut(size)) {
        let (min, max) = rows::extent_with_zero(block);
        let scale = max.max(-min) / 127.0;
        if scale > 0.0 {
            block.iter_mut().for_each(|x| *x = (*x / scale).round_ties_even() * scale);
        }
    }
    Ok(Array::from(Tensor::from_vec(input.shape(), values)).into())
}

/// Moves each value away from a centre, by the second input's amount for its position on the last axis.
pub fn move_away(call: &mut Call<'_>) -> Result<Outcome> {
    let Some(Rounding::AwayFrom(centre)) = call.node.rounding() else { unreachable!("chosen by its rounding") };
    let (input, amounts) = (call.input(0)?, call.input(1)?.floats()?);
    let mut values = input.arranged(false)?.floats()?.into_owned();
    values.iter_mut().zip(amounts.iter().cycle()).for_each(|(x, amount)| *x += amount.copysign(*x - centre));
    Ok(Array::from(Tensor::from_vec(input.shape(), values)).into())
}
