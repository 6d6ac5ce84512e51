//! Gradients of activation functions and of broadcasting arithmetic.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::arrays::{apply, divide, equal, map, masked, multiply, output, scale, sum_to, zip};
use crate::error::{Result, bail};
use crate::exec::array::Array;
use crate::exec::call::Call;
use crate::exec::kernels::pointwise::Unary;
use crate::exec::ops::Op;

/// A function of each element alone.
pub fn function(call: &Call<'_>, gradient: &Array) -> Result<Array> {
    let (x, y) = (call.input(0)?, output(call)?);
    let kernel = match call.step.op {
        Op::Unary(kernel) => kernel,
        _ if call.node.op == "Gelu" => Unary::Gelu,
        _ => return multiply(gradient, &rare_derivative(call, x, y)?),
    };
    match kernel {
        Unary::Clamp(low, high) => zip(gradient, x, move |g, x| if (x > low) & (x < high) { g } else { 0.0 }),
        Unary::LeakyRelu(slope) => zip(gradient, x, move |g, x| if x < 0.0 { g * slope } else { g }),
        Unary::Elu { alpha, gamma } => {
            multiply(gradient, &zip(y, x, move |y, x| if x < 0.0 { y + alpha * gamma } else { gamma })?)
        }
        Unary::Sigmoid => zip(gradient, y, |g, y| g * y * (1.0 - y)),
        Unary::HardSigmoid { alpha, .. } => {
            zip(gradient, y, move |g, y| if (y > 0.0) & (y < 1.0) { g * alpha } else { 0.0 })
        }
        Unary::HardSwish => zip(gradient, x, |g, x| {
            let slope = if x < 3.0 { x * (1.0 / 3.0) + 0.5 } else { 1.0 };
            if x > -3.0 { g * slope } else { 0.0 }
        }),
        Unary::Tanh => zip(gradient, y, |g, y| g * (1.0 - y * y)),
        Unary::Erf => zip(gradient, &apply(Unary::Exp, map(x, |x| -x * x)?)?, |g, bell| g * bell * FRAC_2_SQRT_PI),
        Unary::Gelu => {
            let erf = apply(Unary::Erf, scale(x, FRAC_1_SQRT_2)?)?;
            let bell = multiply(&apply(Unary::Exp, map(x, |x| -0.5 * x * x)?)?, x)?;
            multiply(gradient, &zip(&erf, &bell, |erf, bell| 0.5 * (1.0 + erf + SQRT_2_OVER_PI * bell))?)
        }
        Unary::TanhGelu => {
            const CUBIC: f32 = 0.044715;
            let gate = apply(Unary::Sigmoid, map(x, |x| 2.0 * SQRT_2_OVER_PI * x * (1.0 + CUBIC * x * x))?)?;
            let inner_slope = |x: f32| 2.0 * SQRT_2_OVER_PI * (1.0 + 3.0 * CUBIC * x * x);
            multiply(gradient, &zip(&gate, x, move |gate, x| gate * (1.0 + x * (1.0 - gate) * inner_slope(x)))?)
        }
        Unary::Exp => multiply(gradient, y),
        Unary::Sqrt => zip(gradient, y, |g, y| 0.5 * g / y),
        Unary::Neg => scale(gradient, -1.0),
        Unary::Abs => multiply(gradient, &sign(x)?),
        Unary::Reciprocal => zip(gradient, y, |g, y| -g * y * y),
        _ => multiply(gradient, &rare_derivative(call, x, y)?),
    }
}

const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// The derivative of the absolute value.
pub fn sign(x: &Array) -> Result<Array> {
    map(x, |x| f32::from(x > 0.0) - f32::from(x < 0.0))
}

/// The derivative of a function that has no vector kernel in the executor.
fn rare_derivative(call: &Call<'_>, x: &Array, y: &Array) -> Result<Array> {
    fn sigmoid(x: f32) -> f32 {
        1.0 / (1.0 + (-x).exp())
    }
    let alpha = call.node.float("alpha").unwrap_or(if call.node.op == "QuickGelu" { 1.702 } else { 1.0 });
    let derivative: fn(f32, f32, f32) -> f32 = match call.node.op.as_str() {
        "Log" => |x, _, _| 1.0 / x,
        "Softplus" => |x, _, _| sigmoid(x),
        "Softsign" => |x, _, _| (1.0 + x.abs()).powi(-2),
        "Mish" => |x, y, _| {
            // The gate is tanh(softplus(x)), which is 0.6 at zero.
            let gate = if x.abs() < 1e-20 { 0.6 } else { y / x };
            gate + x * sigmoid(x) * (1.0 - gate * gate)
        },
        "Swish" | "QuickGelu" => |x, y, alpha| alpha * y + sigmoid(alpha * x) * (1.0 - alpha * y),
        "Celu" => |x, y, alpha| if x < 0.0 { y / alpha + 1.0 } else { 1.0 },
        "ThresholdedRelu" => |x, _, alpha| f32::from(x > alpha),
        "Sin" => |x, _, _| x.cos(),
        "Cos" => |x, _, _| -x.sin(),
        "Tan" => |_, y, _| 1.0 + y * y,
        "Sinh" => |x, _, _| x.cosh(),
        "Cosh" => |x, _, _| x.sinh(),
        "Asin" => |x, _, _| 1.0 / (1.0 - x * x).sqrt(),
        "Acos" => |x, _, _| -1.0 / (1.0 - x * x).sqrt(),
        "Atan" => |x, _, _| 1.0 / (1.0 + x * x),
        "Asinh" => |x, _, _| 1.0 / (x * x + 1.0).sqrt(),
        "Acosh" => |x, _, _| 1.0 / (x * x - 1.0).sqrt(),
        "Atanh" => |x, _, _| 1.0 / (1.0 - x * x),
        other => bail!("`{other}` has no derivative"),
    };
    zip(x, y, move |x, y| derivative(x, y, alpha))
}

/// Arithmetic, PRelu and Where.
pub fn arithmetic(call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let whole = |slot| call.input(slot)?.stretched(gradient.layout.clone());
    let term = match (call.node.op.as_str(), slot) {
        ("Add" | "Sum", _) | ("Sub", 0) => gradient.clone(),
        ("Sub", _) => return scale(&sum_to(gradient, call.input(slot)?.shape())?, -1.0),
        ("Mean", _) => scale(gradient, 1.0 / call.node.inputs.len() as f32)?,
        ("Mul", 0 | 1) => multiply(gradient, call.input(1 - slot)?)?,
        ("Div", 0) => divide(gradient, call.input(1)?)?,
        ("Div", 1) => {
            let divisor = call.input(1)?;
            return zip(&sum_to(&multiply(gradient, output(call)?)?, divisor.shape())?, divisor, |sum, x| -sum / x);
        }
        ("Pow", 0) => match *call.input(1)?.floats()? {
            [2.0] => zip(gradient, call.input(0)?, |g, x| 2.0 * g * x)?,
            [3.0] => zip(gradient, call.input(0)?, |g, x| 3.0 * g * x * x)?,
            _ => multiply(gradient, &zip(&whole(0)?, call.input(1)?, |x, power| power * x.powf(power - 1.0))?)?,
        },
        ("Pow", 1) => {
            let slope = zip(output(call)?, call.input(0)?, |y, x| if x > 0.0 { y * x.ln() } else { 0.0 })?;
            multiply(gradient, &slope)?
        }
        ("PRelu", 0) => {
            multiply(gradient, &zip(&whole(0)?, call.input(1)?, |x, slope| if x < 0.0 { slope } else { 1.0 })?)?
        }
        ("PRelu", 1) => zip(gradient, call.input(0)?, |g, x| g * x.min(0.0))?,
        ("Where", 1) => masked(gradient, call.input(0)?)?,
        ("Where", 2) => without(gradient, call.input(0)?)?,
        _ => bail!("input {slot} has no rule"),
    };
    sum_to(&term, call.input(slot)?.shape())
}

/// Min, Max, and Clip with computed bounds. The gradient goes to the first input that equals the result.
pub fn extreme(call: &Call<'_>, slot: usize, gradient: &Array) -> Result<Array> {
    let (input, result) = (call.input(slot)?, output(call)?);
    let mut term = masked(gradient, &equal(result, input)?)?;
    for earlier in 0..slot {
        if let Some(earlier) = call.optional(earlier)? {
            term = without(&term, &equal(result, earlier)?)?;
        }
    }
    sum_to(&term, input.shape())
}

/// `gradient` where `mask` is zero, and zero elsewhere.
fn without(gradient: &Array, mask: &Array) -> Result<Array> {
    zip(gradient, mask, |g, mask| if mask == 0.0 { g } else { 0.0 })
}
