//! Softmax and the normalizations.

use super::movers::permute;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::{Call, Outcome};
use crate::exec::chain::{Operand, block_length};
use crate::exec::kernels::copy::Walk;
use crate::exec::kernels::pointwise::Binary;
use crate::exec::kernels::rows;
use crate::tensor::Tensor;

pub fn softmax(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    // Before operator set 13, all axes from the given one on counted as one.
    if call.opset() < 13 {
        let length = input.shape()[call.axis(1, input.rank())?..].iter().product();
        return transform(call, &*input.arranged(false)?, |data| rows::softmax(data, length), length, &[]);
    }
    let (axis, last) = (call.axis(-1, input.rank())?, input.rank() - 1);
    let length = input.shape()[axis];
    if axis == last || axis == 1 {
        return transform(call, &*input.arranged(axis != last)?, |data| rows::softmax(data, length), length, &[]);
    }
    let mut order: Vec<_> = (0..=last).collect();
    order.swap(axis, last);
    let turned = permute(input, &order)?;
    let turned = turned.arranged(false)?;
    let mut result = Buffer::scratch(input.count());
    result.copy_from_slice(&turned.floats()?);
    rows::softmax(&mut result, length.max(1));
    Ok(permute(&Array::from_buffer(turned.layout.clone(), result), &order)?.into())
}

pub fn layer_norm(call: &mut Call<'_>) -> Result<Outcome> {
    if !call.has_one_output() {
        return Ok(Outcome::Declined);
    }
    let input = call.input(0)?.arranged(false)?;
    let length = input.shape()[call.axis(-1, input.rank())?..].iter().product();
    let epsilon = call.node.float("epsilon").unwrap_or(1e-5);
    let steps = [(Binary::Mul, call.optional(1)?), (Binary::Add, call.optional(2)?)];
    transform(call, &input, |data| rows::standardize(data, length, epsilon), length, &steps)
}

/// InstanceNormalization and GroupNormalization.
pub fn group_norm(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?.arranged(false)?;
    let channels = input.shape().get(1).copied().unwrap_or(0);
    let groups = call.node.int("num_groups").map_or(channels, |groups| usize::try_from(groups).unwrap_or(0));
    // Operator set 18 had parameters per group, not per channel.
    let per_channel = |slot| {
        let given = call.input(slot)?;
        if channels == 0 || !channels.is_multiple_of(groups) || ![channels, groups].contains(&given.count()) {
            bail!("{} parameters in {groups} groups do not fit the input of shape {:?}", given.count(), input.shape());
        }
        let walk = Walk::new(0, &[given.count(), channels / given.count()], &[1, 0]);
        given.picked(Layout::standard(channel_shape(&input)), &walk)
    };
    let (scale, bias) = (per_channel(1)?, per_channel(2)?);
    let length = input.shape()[1..].iter().product::<usize>() / groups;
    let epsilon = call.node.float("epsilon").unwrap_or(1e-5);
    let steps = [(Binary::Mul, Some(&scale)), (Binary::Add, Some(&bias))];
    transform(call, &input, |data| rows::standardize(data, length, epsilon), length, &steps)
}

/// LRN.
pub fn response_norm(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?.arranged(true)?;
    let (Some(&channels), Some(size @ 1..)) = (input.shape().get(1), call.node.int("size")) else {
        bail!("it needs a channel axis and a positive `size`");
    };
    let float = |name, default| call.node.float(name).unwrap_or(default);
    let (alpha, beta, bias, size) =
        (float("alpha", 1e-4) / size as f32, float("beta", 0.75), float("bias", 1.0), size as usize);
    let normalize = |pixels: &mut [f32]| {
        for pixel in pixels.chunks_mut(channels) {
            let squares: Vec<_> = pixel.iter().map(|value| value * value).collect();
            for (channel, value) in pixel.iter_mut().enumerate() {
                let near = &squares[channel.saturating_sub((size - 1) / 2)..channels.min(channel + size / 2 + 1)];
                *value /= (bias + alpha * near.iter().sum::<f32>()).powf(beta);
            }
        }
    };
    transform(call, &input, normalize, channels, &[])
}

/// The shape of an operand with a value for each channel of the input.
pub fn channel_shape(input: &Array) -> Vec<usize> {
    let mut shape = vec![1; input.rank() - 1];
    shape[0] = input.shape()[1];
    shape
}

pub fn batch_norm(call: &mut Call<'_>) -> Result<Outcome> {
    let input = call.input(0)?;
    if !call.has_one_output() || call.flag("training_mode", false) || !call.flag("spatial", true) || input.rank() < 2 {
        return Ok(Outcome::Declined);
    }
    let channels = input.shape()[1];
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|slot| call.input(slot)?.floats());
    let (scale, bias, mean, variance) = (scale?, bias?, mean?, variance?);
    if [&scale, &bias, &mean, &variance].iter().any(|values| values.len() != channels) {
        bail!("the input of shape {:?} needs {channels} of each parameter", input.shape());
    }
    let epsilon = call.node.float("epsilon").unwrap_or(1e-5);
    let factors: Vec<_> = (0..channels).map(|c| scale[c] / (variance[c] + epsilon).sqrt()).collect();
    let shifts: Vec<_> = (0..channels).map(|c| bias[c] - mean[c] * factors[c]).collect();
    let [factors, shifts] = [factors, shifts].map(|values| Array::from(Tensor::from_vec(channel_shape(input), values)));
    let steps = [(Binary::Mul, Some(&factors)), (Binary::Add, Some(&shifts))];
    transform(call, input, |_| {}, 1, &steps)
}

/// Copies the input, lets `prepare` change it in whole runs of `run` elements, and then applies each of `steps`
/// that has an operand, such as a scale and a bias.
fn transform(
    call: &mut Call<'_>,
    input: &Array,
    prepare: impl Fn(&mut [f32]),
    run: usize,
    steps: &[(Binary, Option<&Array>)],
) -> Result<Outcome> {
    let (layout, data) = (&input.layout, input.floats()?);
    let present = steps.iter().filter_map(|&(function, array)| Some((function, array?)));
    let mut operands: Vec<_> =
        present.map(|(function, array)| Ok((function, Operand::new(array, layout)?))).collect::<Result<_>>()?;
    let block = block_length(layout);
    call.produce(layout.clone(), |sink| {
        let mut prepared = 0;
        for offset in (0..data.len()).step_by(block) {
            let end = data.len().min(offset + block);
            let fresh = prepared..end.next_multiple_of(run);
            let out = sink.data();
            out[fresh.clone()].copy_from_slice(&data[fresh.clone()]);
            prepare(&mut out[fresh.clone()]);
            for (function, operand) in &mut operands {
                function.apply(&mut out[offset..end], operand.part(offset, end - offset), false);
            }
            prepared = fresh.end;
            sink.finished(end);
        }
    })
}
