//! Operators that change only a shape or a type, or read only a shape.

use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::call::{Call, Outcome, axis, axis_set, sizes};
use crate::format;
use crate::ir::Attribute;
use crate::tensor::{DType, Tensor};

/// Also Dropout, which keeps everything outside of training.
pub fn identity(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    if call.list(2, "")?.is_some_and(|training| training != [0]) {
        bail!("cannot execute in training mode");
    }
    if call.has_one_output() {
        return Ok(input.clone().into());
    }
    let mask = Array::build(DType::Bool, Layout::standard(input.shape()), |kept, _| kept.fill(1))?;
    Ok(vec![input.clone(), mask].into())
}

pub fn cast(call: &mut Call<'_>) -> Result<Outcome> {
    let dtype = match (call.node.int("to"), call.node.input(1)) {
        (Some(code), _) => format::onnx::dtype_of_code(code),
        (None, Some(like)) => call.scope.program.dtypes[like.0].unwrap_or(call.input(1)?.dtype),
        (None, None) => bail!("`to` is missing"),
    };
    let input = call.input(0)?;
    if dtype.bits() == Some(4) && input.dtype != dtype {
        bail!("cannot convert {} to {dtype}", input.dtype);
    }
    Ok(input.cast(dtype)?.into())
}

/// The same elements in the same order. Data that is stored channels last stays so while the channels do.
fn reshaped(input: &Array, shape: Vec<usize>) -> Result<Outcome> {
    let stays = input.layout.channels_last && shape.len() > 2 && shape[..2] == input.shape()[..2];
    let layout = Layout::new(shape, stays);
    if layout.checked_count().ok() != Some(input.count()) {
        bail!("cannot reshape {:?} to {:?}", input.shape(), layout.shape);
    }
    Ok(input.arranged(stays)?.relabelled(layout).into())
}

pub fn reshape(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, given) = (call.input(0)?, call.required_list(1, "shape")?);
    let size = |(axis, &size): (usize, &i64)| match size {
        0 if !call.flag("allowzero", false) => input.shape().get(axis).copied(),
        -1 => Some(1),
        _ => usize::try_from(size).ok(),
    };
    let Some(mut shape) = given.iter().enumerate().map(size).collect::<Option<Vec<_>>>() else {
        bail!("cannot reshape {:?} to {given:?}", input.shape());
    };
    if let Some(free) = given.iter().position(|&size| size == -1) {
        let known = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        if known == 0 || !input.count().is_multiple_of(known) {
            bail!("cannot reshape {:?} to {given:?}", input.shape());
        }
        shape[free] = input.count() / known;
    }
    reshaped(input, shape)
}

pub fn flatten(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    let (given, rank) = (call.node.int("axis").unwrap_or(1), input.rank());
    let (outer, inner) = input.shape().split_at(if given == rank as i64 { rank } else { axis(given, rank)? });
    reshaped(input, vec![outer.iter().product(), inner.iter().product()])
}

pub fn squeeze(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    let dropped = match call.list(1, "axes")? {
        Some(axes) if !axes.is_empty() => axis_set(&axes, input.rank())?,
        _ => input.shape().iter().map(|&size| size == 1).collect(),
    };
    reshaped(input, input.shape().iter().zip(dropped).filter(|(_, dropped)| !dropped).map(|(&size, _)| size).collect())
}

pub fn unsqueeze(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, axes) = (call.input(0)?, call.required_list(1, "axes")?);
    let mut old = input.shape().iter().copied();
    let size = |is_new: bool| if is_new { 1 } else { old.next().unwrap_or(1) };
    reshaped(input, axis_set(&axes, input.rank() + axes.len())?.into_iter().map(size).collect())
}

pub fn shape(call: &mut Call<'_>) -> Result<Outcome> {
    let shape = call.input(0)?.shape();
    let rank = shape.len() as i64;
    let bound = |name, default| {
        let given = call.node.int(name).unwrap_or(default);
        (if given < 0 { given + rank } else { given }).clamp(0, rank) as usize
    };
    let part = shape.get(bound("start", 0)..bound("end", rank)).unwrap_or_default();
    Ok(Array::from(Tensor::vector(part.iter().map(|&size| size as i64).collect())).into())
}

pub fn size(call: &mut Call<'_>) -> Result<Outcome> {
    Ok(Array::from(Tensor::scalar(call.input(0)?.count() as i64)).into())
}

pub fn constant_of_shape(call: &mut Call<'_>) -> Result<Outcome> {
    let value = match call.node.attribute("value") {
        None => Tensor::scalar(0f32),
        Some(Attribute::Tensor(value)) if value.count() == 1 => value.reshaped([]),
        Some(_) => bail!("`value` must hold one element"),
    };
    Ok(Array::from(value).stretched(Layout::standard(sizes(&call.input(0)?.integers()?)?))?.into())
}
