//! Functions of one or two floats, applied in place.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;
use half::{f16, slice::HalfFloatSliceExt};

use super::{LANES, load_part, store_part, with_simd};
use crate::scheme::Params;

/// A function of one float.
#[derive(Debug, Clone, Copy)]
pub enum Unary {
    /// The bounds are in order. NaN stays NaN.
    Clamp(f32, f32),
    LeakyRelu(f32),
    Elu {
        alpha: f32,
        gamma: f32,
    },
    Sigmoid,
    HardSigmoid {
        alpha: f32,
        beta: f32,
    },
    HardSwish,
    Tanh,
    Erf,
    Gelu,
    TanhGelu,
    Exp,
    Sqrt,
    Neg,
    Abs,
    Reciprocal,
    Square,
    Cube,
    /// Fake quantization: to the nearest code and back.
    Round(Params),
    /// To half precision and back.
    Half,
    /// A function that is too rare to deserve a vector kernel, and its parameter.
    Scalar(fn(f32, f32) -> f32, f32),
}

/// A function of two floats.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,
    PRelu,
}

/// The operand of a [`Binary`] that is not overwritten.
#[derive(Clone, Copy)]
pub enum Other<'a> {
    One(f32),
    Each(&'a [f32]),
}

/// Replaces each vector `$x` of a slice with an expression.
macro_rules! update {
    ($simd:ident, $data:expr, $x:ident => $result:expr) => {{
        let (whole, rest) = $data.as_chunks_mut::<LANES>();
        let partial = usize::from(!rest.is_empty());
        let mut last = [$crate::exec::kernels::load_part($simd, rest, 0.0).to_array()];
        for vectors in [whole, &mut last[..partial]] {
            for lanes in vectors {
                let $x = f32x16::load_array_ref($simd, lanes);
                $result.store_array(lanes);
            }
        }
        $crate::exec::kernels::store_part(&last[0], rest);
    }};
}
pub(super) use update;

impl Unary {
    pub fn apply(self, data: &mut [f32]) {
        with_simd!(simd => apply_unary(simd, self, data));
    }
}

#[simd]
fn apply_unary<S: Simd>(simd: S, function: Unary, data: &mut [f32]) {
    let one = f32x16::splat(simd, 1.0);
    match function {
        Unary::Clamp(low, high) => update!(simd, data, x => x.clamp(low, high)),
        Unary::LeakyRelu(slope) => update!(simd, data, x => x.simd_lt(0.0).select(x * slope, x)),
        Unary::Elu { alpha, gamma } => {
            update!(simd, data, x => x.simd_lt(0.0).select((exp(x) - one) * alpha, x) * gamma);
        }
        Unary::Sigmoid => update!(simd, data, x => one / (one + exp(-x))),
        Unary::HardSigmoid { alpha, beta } => update!(simd, data, x => x.mul_add(alpha, beta).clamp(0.0, 1.0)),
        Unary::HardSwish => update!(simd, data, x => x * x.mul_add(1.0 / 6.0, 0.5).clamp(0.0, 1.0)),
        Unary::Tanh => update!(simd, data, x => tanh(x)),
        Unary::Erf => update!(simd, data, x => erf(x)),
        Unary::Gelu => update!(simd, data, x => x * erf(x * FRAC_1_SQRT_2).mul_add(0.5, 0.5)),
        Unary::TanhGelu => {
            let factor = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            update!(simd, data, x => x / (one + exp((x * x).mul_add(0.044715, one) * x * factor)));
        }
        Unary::Exp => update!(simd, data, x => exp(x)),
        Unary::Sqrt => update!(simd, data, x => x.sqrt()),
        Unary::Neg => update!(simd, data, x => -x),
        Unary::Abs => update!(simd, data, x => x.abs()),
        Unary::Reciprocal => update!(simd, data, x => one / x),
        Unary::Square => update!(simd, data, x => x * x),
        Unary::Cube => update!(simd, data, x => x * x * x),
        Unary::Round(Params { scheme, scale, offset }) => {
            let (lowest, highest) = scheme.codes();
            let (low, high) = ((lowest - offset) as f32, (highest - offset) as f32);
            // Adding zero turns the -0 of a small negative value into the 0 of its code.
            update!(simd, data, x => ((x / scale).round_ties_even().clamp(low, high) + 0.0) * scale);
        }
        Unary::Half => {
            for part in data.chunks_mut(256) {
                let halves = &mut [f16::ZERO; 256][..part.len()];
                halves.convert_from_f32_slice(part);
                halves.convert_to_f32_slice(part);
            }
        }
        Unary::Scalar(function, parameter) => data.iter_mut().for_each(|x| *x = function(*x, parameter)),
    }
}

impl Binary {
    /// Replaces each element with the function of it and `other` or, if `swapped`, of `other` and it.
    pub fn apply(self, data: &mut [f32], other: Other<'_>, swapped: bool) {
        match (self, other) {
            (Self::Pow, Other::One(2.0)) if !swapped => Unary::Square.apply(data),
            (Self::Pow, Other::One(3.0)) if !swapped => Unary::Cube.apply(data),
            (Self::Pow, Other::One(0.5)) if !swapped => Unary::Sqrt.apply(data),
            _ => with_simd!(simd => apply_binary(simd, self, data, other, swapped)),
        }
    }
}

#[simd]
fn apply_binary<S: Simd>(simd: S, function: Binary, data: &mut [f32], other: Other<'_>, swapped: bool) {
    let (whole, rest) = data.as_chunks_mut::<LANES>();
    let splat;
    // A lone value is read as one vector, again and again.
    let (others, step, last_other): (&[[f32; LANES]], usize, _) = match other {
        Other::One(value) => {
            splat = [[value; LANES]];
            (&splat, 0, splat)
        }
        Other::Each(values) => {
            let (others, rest) = values.as_chunks();
            (others, 1, [load_part(simd, rest, 1.0).to_array()])
        }
    };
    let mut last = [load_part(simd, rest, 1.0).to_array()];
    for (vectors, others) in [(whole, others), (&mut last[..usize::from(!rest.is_empty())], &last_other)] {
        macro_rules! combine {
            ($x:ident, $y:ident => $result:expr) => {
                for (index, lanes) in vectors.iter_mut().enumerate() {
                    let $x = f32x16::load_array_ref(simd, lanes);
                    let $y = f32x16::load_array_ref(simd, &others[index * step]);
                    $result.store_array(lanes);
                }
            };
        }
        match (function, swapped) {
            (Binary::Add, _) => combine!(x, y => x + y),
            (Binary::Mul, _) => combine!(x, y => x * y),
            (Binary::Sub, false) => combine!(x, y => x - y),
            (Binary::Sub, true) => combine!(x, y => y - x),
            (Binary::Div, false) => combine!(x, y => x / y),
            (Binary::Div, true) => combine!(x, y => y / x),
            (Binary::Min, _) => combine!(x, y => (y.simd_lt(x) | y.is_nan()).select(y, x)),
            (Binary::Max, _) => combine!(x, y => (y.simd_gt(x) | y.is_nan()).select(y, x)),
            (Binary::PRelu, false) => combine!(x, y => x.simd_lt(0.0).select(x * y, x)),
            (Binary::PRelu, true) => combine!(x, y => y.simd_lt(0.0).select(x * y, y)),
            (Binary::Pow, _) => {
                for (index, lanes) in vectors.iter_mut().enumerate() {
                    for (x, &y) in lanes.iter_mut().zip(&others[index * step]) {
                        *x = if swapped { y.powf(*x) } else { x.powf(y) };
                    }
                }
            }
        }
    }
    store_part(&last[0], rest);
}

/// Horner's scheme, from the highest power down.
macro_rules! polynomial {
    ($x:expr; $highest:expr $(, $lower:expr)*) => { f32x16::splat($x.simd, $highest)$(.mul_add($x, $lower))* };
}

/// Within a few units in the last place. Results too small for a normal float are zero, since subnormals are slow.
#[inline(always)]
pub(super) fn exp<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this leaves a whole number, plus the exponent's bias less one, in the lowest bits.
    const SHIFT: f32 = 12_582_912.0 + 126.0;
    const LOWEST: f32 = -86.5;
    let bounded = x.clamp(LOWEST, 89.0);
    let shifted = bounded.mul_add(LOG2_E, SHIFT);
    let twos = shifted - SHIFT;
    // The logarithm of two, in two parts, of which the first multiplies exactly.
    let rest = twos.mul_add(2.121_944_4e-4, twos.mul_add(-355.0 / 512.0, bounded));
    // The power of two is halved so that it cannot overflow, and Taylor's series is doubled to make up for it.
    // Its even and odd terms are summed apart, since two short dependency chains run faster than a long one.
    let square = rest * rest;
    let (even, odd) = (
        polynomial!(square; 1.0 / 360.0, 1.0 / 12.0, 1.0, 2.0),
        polynomial!(square; 1.0 / 2520.0, 1.0 / 60.0, 1.0 / 3.0, 2.0),
    );
    let series = odd.mul_add(rest, even);
    x.simd_lt(LOWEST).select(f32x16::splat(x.simd, 0.0), series * f32x16::from_bits(shifted.to_bits() << 23))
}

#[inline(always)]
fn tanh<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let (square, decay) = (x * x, exp(x.abs() * -2.0));
    let series = x * polynomial!(square; 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0);
    square.simd_lt(0.0625).select(series, ((decay - 1.0) / (decay + 1.0)).copysign(x))
}

/// Formula 7.1.26 of Abramowitz and Stegun, and Taylor's series near zero, where that loses digits.
#[inline(always)]
fn erf<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let (one, square) = (f32x16::splat(x.simd, 1.0), x * x);
    let t = one / x.abs().mul_add(0.327_591_1, one);
    let tail = t * polynomial!(t; 1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6) * exp(-square);
    let series = x * FRAC_2_SQRT_PI * polynomial!(square; 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0);
    square.simd_lt(0.125).select(series, (one - tail).copysign(x))
}
