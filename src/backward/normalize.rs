//! Gradients of softmax and the normalizations.

use super::arrays::{add, apply, collapsed, divide, map, mean_to, multiply, output, reshape, subtract, sum_to, zip};
use super::elementwise::sign;
use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::buffer::Buffer;
use crate::exec::call::Call;
use crate::exec::kernels::pointwise::Unary;
use crate::exec::ops::normalize::channel_shape;

/// Softmax and LogSoftmax.
pub fn softmax(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    // Before operator set 13, all axes from the given one on counted as one.
    let (y, is_old) = (output(call)?, call.opset() < 13);
    let given = call.axis(if is_old { 1 } else { -1 }, y.rank())?;
    let kept = collapsed(y.shape(), |axis| axis == given || is_old && axis > given);
    if call.node.is("LogSoftmax") {
        return subtract(gradient, &multiply(&apply(Unary::Exp, y.clone())?, &sum_to(gradient, &kept)?)?);
    }
    multiply(&subtract(gradient, &sum_to(&multiply(gradient, y)?, &kept)?)?, y)
}

/// An input after normalization, before the scale and bias.
struct Standardized {
    values: Array,
    /// One over the standard deviation, with ones in its shape for the normalized axes.
    factors: Array,
    /// RMS normalization does not subtract the mean.
    is_centred: bool,
}

impl Standardized {
    fn new(call: &Call<'_>, x: &Array, first_axis: usize, is_centred: bool) -> Result<Self> {
        let kept = collapsed(x.shape(), |axis| axis >= first_axis);
        let epsilon = call.node.float("epsilon").unwrap_or(1e-5);
        let x = if is_centred { subtract(x, &mean_to(x, &kept)?)? } else { x.clone() };
        let factors = map(&mean_to(&multiply(&x, &x)?, &kept)?, |variance| 1.0 / (variance + epsilon).sqrt())?;
        Ok(Self { values: multiply(&x, &factors)?, factors, is_centred })
    }

    /// From the gradient of the values, that of the input.
    fn input_gradient(&self, gradient: &Array) -> Result<Array> {
        let kept = self.factors.shape();
        let along_values = multiply(&self.values, &mean_to(&multiply(gradient, &self.values)?, kept)?)?;
        let mut rest = subtract(gradient, &along_values)?;
        if self.is_centred {
            rest = subtract(&rest, &mean_to(gradient, kept)?)?;
        }
        multiply(&rest, &self.factors)
    }
}

/// LayerNormalization and RMS normalization.
pub fn layer_norm(call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let x = call.input(0)?.arranged(gradient.layout.channels_last)?;
    let standardized = Standardized::new(call, &x, call.axis(-1, x.rank())?, call.node.is("LayerNormalization"))?;
    match slot {
        0 => standardized.input_gradient(&multiply(gradient, call.input(1)?)?),
        1 => sum_to(&multiply(gradient, &standardized.values)?, call.input(1)?.shape()),
        _ => sum_to(gradient, call.input(slot)?.shape()),
    }
}

/// SkipLayerNormalization and its RMS form. They normalize a sum, which is also their fourth output.
pub fn skip_layer_norm(call: &Call<'_>, slot: usize, gradients: &[Option<Array>]) -> Result<Option<Array>> {
    if slot > 1 {
        bail!("only the two terms of the sum have a rule");
    }
    let is_centred = call.node.op == "SkipLayerNormalization";
    let mut sum = call.input(0)?.arranged(false)?.into_owned();
    for term in call.optional(1)?.into_iter().chain(call.optional(if is_centred { 4 } else { 3 })?) {
        sum = zip(&sum, term, |x, y| x + y)?;
    }
    let given = |output: usize| gradients.get(output)?.as_ref().map(|gradient| gradient.arranged(false));
    let through_norm = given(0).map(|gradient| {
        let standardized = Standardized::new(call, &sum, sum.rank() - 1, is_centred)?;
        standardized.input_gradient(&multiply(&*gradient?, call.input(2)?)?)
    });
    let terms = through_norm.into_iter().chain(given(3).map(|gradient| Ok(gradient?.into_owned())));
    let total = terms.reduce(|first, second| add(first?, second?));
    total.map(|total| sum_to(&total?, call.input(slot)?.shape())).transpose()
}

/// InstanceNormalization and GroupNormalization.
pub fn group_norm(call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let (x, parameter) = (call.input(0)?, call.input(slot.max(1))?);
    let [batch, channels, ..] = *x.shape() else { bail!("the input has no channels") };
    let groups = call.node.int("num_groups").map_or(channels, |groups| groups as usize);
    let in_parts = |array: &Array, parts: usize| reshape(array, &[batch, parts, x.count() / (batch * parts)]);
    let standardized = Standardized::new(call, &in_parts(&*x.arranged(false)?, groups)?, 2, true)?;
    // Operator set 18 had parameters per group, not per channel.
    let (count, column) = (parameter.count(), [parameter.count(), 1]);
    let gradient = in_parts(gradient, count)?;
    let result = match slot {
        0 => standardized.input_gradient(&in_parts(&multiply(&gradient, &reshape(parameter, &column)?)?, groups)?)?,
        1 => sum_to(&multiply(&gradient, &in_parts(&standardized.values, count)?)?, &column)?,
        _ => sum_to(&gradient, &column)?,
    };
    reshape(&result, call.input(slot)?.shape())
}

pub fn batch_norm(call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    if slot > 0 || call.flag("training_mode", false) || gradient.rank() < 2 {
        bail!("only the input of a batch norm at inference has a rule");
    }
    let epsilon = call.node.float("epsilon").unwrap_or(1e-5);
    let factors = zip(call.input(1)?, call.input(4)?, move |scale, variance| scale / (variance + epsilon).sqrt())?;
    multiply(gradient, &reshape(&factors, &channel_shape(gradient))?)
}

/// LpNormalization.
pub fn lp_norm(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let (x, y) = (call.input(0)?, output(call)?);
    let given = call.axis(-1, x.rank())?;
    let kept = collapsed(x.shape(), |axis| axis == given);
    // The norm's own gradient. Its product with the input is the norm, for either power.
    let slope = if call.node.int("p") == Some(1) { sign(x)? } else { y.clone() };
    let along_result = multiply(&slope, &sum_to(&multiply(gradient, y)?, &kept)?)?;
    divide(&subtract(gradient, &along_result)?, &sum_to(&multiply(x, &slope)?, &kept)?)
}

/// LRN.
pub fn response_norm(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let (x, size) = (call.input(0)?, call.node.int("size").unwrap_or(1) as usize);
    let float = |name, default| call.node.float(name).unwrap_or(default);
    let (alpha, beta, bias) = (float("alpha", 1e-4) / size as f32, float("beta", 0.75), float("bias", 1.0));
    let (below, above) = ((size - 1) / 2, size / 2);
    let bases = map(&neighbour_sums(&multiply(x, x)?, below, above)?, |squares| bias + alpha * squares)?;
    let direct = zip(gradient, &bases, move |g, base| g * base.powf(-beta))?;
    let through_bases = neighbour_sums(&divide(&multiply(gradient, output(call)?)?, &bases)?, above, below)?;
    subtract(&direct, &zip(&through_bases, x, move |sum, x| 2.0 * alpha * beta * sum * x)?)
}

/// For each channel, the sum over it and so many channels below and above it.
fn neighbour_sums(array: &Array, below: usize, above: usize) -> Result<Array> {
    let (channels, mut sums) = (array.shape()[1], Buffer::scratch(array.count()));
    for (sums, pixel) in sums.chunks_mut(channels).zip(array.arranged(true)?.floats()?.chunks(channels)) {
        for (channel, sum) in sums.iter_mut().enumerate() {
            *sum = pixel[channel.saturating_sub(below)..channels.min(channel + above + 1)].iter().sum();
        }
    }
    Ok(Array::from_buffer(Layout::new(array.shape(), true), sums))
}
