//! Random operators. A node draws the same numbers on every run, so a float network and its simulation agree.

use std::f32::consts::TAU;

use fastrand::Rng;

use crate::error::{Result, bail};
use crate::exec::array::{Array, Layout};
use crate::exec::call::{Call, Outcome, sizes};
use crate::exec::kernels::rows;
use crate::format::onnx::dtype_of_code;
use crate::tensor::{DType, Tensor};

fn generator(call: &Call<'_>) -> Rng {
    let seed = call.node.float("seed").map_or(0, f32::to_bits);
    Rng::with_seed((call.node.id.0 as u64) << 32 | u64::from(seed))
}

/// The executor holds every float type as float32.
fn result(call: &Call<'_>, shape: &[usize], values: Vec<f32>, default: DType) -> Result<Outcome> {
    let dtype = call.node.int("dtype").map_or(default, dtype_of_code);
    Ok(Array::from(Tensor::from_vec(shape, values)).cast(if dtype.is_float() { DType::F32 } else { dtype })?.into())
}

/// RandomNormal and RandomUniform, of a given shape or of their input's.
pub fn draw(call: &mut Call<'_>) -> Result<Outcome> {
    let shape = match call.optional(0)? {
        Some(like) => like.shape().to_vec(),
        None => sizes(call.node.ints("shape").unwrap_or_default())?,
    };
    let (mut random, float) = (generator(call), |name, default| call.node.float(name).unwrap_or(default));
    let (mean, scale, low, high) = (float("mean", 0.0), float("scale", 1.0), float("low", 0.0), float("high", 1.0));
    let is_normal = call.node.op.starts_with("RandomNormal");
    let next = |_| match is_normal {
        // The Box-Muller transform.
        true => mean + scale * (-2.0 * libm::logf(1.0 - random.f32())).sqrt() * libm::cosf(TAU * random.f32()),
        false => low + (high - low) * random.f32(),
    };
    result(call, &shape, (0..Layout::standard(&shape[..]).checked_count()?).map(next).collect(), DType::F32)
}

pub fn bernoulli(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, mut random) = (call.input(0)?.arranged(false)?, generator(call));
    let draws = input.floats()?.iter().map(|&chance| f32::from(random.f32() < chance)).collect();
    result(call, input.shape(), draws, DType::F32)
}

pub fn multinomial(call: &mut Call<'_>) -> Result<Outcome> {
    let (input, count) = (call.input(0)?, sizes(&[call.node.int("sample_size").unwrap_or(1)])?[0]);
    let &[batch, classes @ (1..)] = input.shape() else {
        bail!("the input must have a row of classes for each sample")
    };
    Layout::standard([batch, count]).checked_count()?;
    let (mut chances, mut random, mut draws) = (input.floats()?.into_owned(), generator(call), Vec::new());
    rows::softmax(&mut chances, classes);
    for row in chances.chunks(classes) {
        for _ in 0..count {
            let mut left = random.f32();
            let reaches = |chance: &f32| {
                left -= chance;
                left < 0.0
            };
            draws.push(row.iter().position(reaches).unwrap_or(classes - 1) as f32);
        }
    }
    result(call, &[batch, count], draws, DType::I32)
}
