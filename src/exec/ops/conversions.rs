//! QuantizeLinear and its kin, for networks that are partly quantized already.

use super::elementwise::own_params;
use super::movers::gather;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::call::{Call, Outcome};
use crate::format::onnx::dtype_of_code;
use crate::tensor::{DType, Tensor};

/// The scale or zero point in a slot, for each element of the input in standard order.
fn spread(call: &Call<'_>, slot: usize) -> Result<Vec<f32>> {
    let input = call.input(0)?;
    let Some(given) = call.optional(slot)? else { return Ok(vec![0.0; input.count()]) };
    let given = given.cast(DType::F32)?;
    let shaped = match call.node.int("block_size").filter(|&size| size > 0) {
        _ if given.count() == 1 => given.relabelled(Layout::standard([])),
        Some(size) if given.rank() == input.rank() => {
            let axis = call.axis(1, input.rank())?;
            let blocks: Vec<_> = (0..input.shape()[axis] as i64).map(|index| index / size).collect();
            gather(&given, axis, &[blocks.len()], &blocks)?
        }
        _ => {
            let mut shape = vec![1; input.rank()];
            shape[call.axis(1, input.rank())?] = given.count();
            given.relabelled(Layout::standard(shape))
        }
    };
    Ok(shaped.stretched(Layout::standard(input.shape()))?.floats()?.into_owned())
}

/// Applies `convert` to each element with its scale and zero point.
fn each(call: &Call<'_>, convert: impl Fn(f32, f32, f32) -> f32) -> Result<Array> {
    let input = call.input(0)?.arranged(false)?;
    let (values, scales, zeros) = (input.floats()?, spread(call, 1)?, spread(call, 2)?);
    let converted = itertools::izip!(values.iter(), scales, zeros).map(|(&x, scale, zero)| convert(x, scale, zero));
    Ok(Tensor::from_vec(input.shape(), converted.collect()).into())
}

pub fn quantize(call: &mut Call<'_>) -> Result<Outcome> {
    let named = call.node.int("output_dtype").filter(|&code| code > 0).map(dtype_of_code);
    let dtype = call.optional(2)?.map(|zero| zero.dtype).or(named).unwrap_or(DType::U8);
    let (lowest, highest) = match dtype {
        DType::U4 => (0.0, 15.0),
        DType::I4 => (-8.0, 7.0),
        DType::U8 => (0.0, 255.0),
        DType::I8 => (-128.0, 127.0),
        DType::U16 => (0.0, 65535.0),
        DType::I16 => (-32768.0, 32767.0),
        _ => bail!("cannot quantize to {dtype}"),
    };
    Ok(each(call, |x, scale, zero| ((x / scale).round_ties_even() + zero).clamp(lowest, highest))?.cast(dtype)?.into())
}

pub fn dequantize(call: &mut Call<'_>) -> Result<Outcome> {
    Ok(each(call, |code, scale, zero| (code - zero) * scale)?.into())
}

pub fn quantize_over_extent(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?.arranged(false)?;
    let values = input.floats()?;
    let params = own_params(&values);
    let codes = Tensor::from_vec(input.shape(), values.iter().map(|&x| params.quantize(x) as u8).collect());
    Ok(Vec::from([codes, Tensor::scalar(params.scale), Tensor::scalar(params.offset as u8)].map(Array::from)).into())
}
