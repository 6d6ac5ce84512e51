//! The arithmetic by which integer kernels bring codes to another scale, on the floats that those codes stand for.

use crate::error::Result;
use crate::exec::array::Array;
use crate::exec::call::{Call, Outcome};
use crate::scheme::{Rescaling, Rounding};
use crate::tensor::Tensor;

/// A 16-bit table has this many intervals, of `TABLE_STEP` codes each.
const TABLE_INTERVALS: usize = 512;
const TABLE_STEP: usize = 128;

pub fn rescale(call: &mut Call<'_>) -> Result<Outcome> {
    match call.node.rounding() {
        Some(Rounding::FixedPoint(rescaling)) => {
            let [negative, positive] = rescaling.factors().map(|factor| Multiplier::new(factor, rescaling.terms));
            on_codes(call, 0, rescaling, |code| if code < 0.0 { negative.apply(code) } else { positive.apply(code) })
        }
        Some(Rounding::ShortFactor(rescaling)) => {
            let [negative, positive] = rescaling.factors().map(|factor| (factor * 256.0).round_ties_even() / 256.0);
            on_codes(call, 0, rescaling, |code| round_up(code * if code < 0.0 { negative } else { positive }))
        }
        Some(Rounding::ExpTable(rescaling)) => {
            let table = exp_table(rescaling);
            on_codes(call, 1, rescaling, |code| {
                let position = ((code - f64::from(i16::MIN)) as usize).min(u16::MAX.into());
                let (entry, rest) = (position / TABLE_STEP, position % TABLE_STEP);
                table[entry] + round_up((table[entry + 1] - table[entry]) * rest as f64 / TABLE_STEP as f64)
            })
        }
        Some(Rounding::Gain(gain)) => each(call.input(0)?, |x| x * gain),
        _ => unreachable!("chosen by its rounding"),
    }
}

fn each(input: &Array, function: impl Fn(f32) -> f32) -> Result<Outcome> {
    let values = input.arranged(false)?.floats()?.iter().map(|&x| function(x)).collect();
    Ok(Array::from(Tensor::from_vec(input.shape(), values)).into())
}

/// Applies a kernel to the codes, or sums of codes, that an input came from. Codes count from that of zero.
fn on_codes(call: &Call<'_>, slot: usize, rescaling: Rescaling, kernel: impl Fn(f64) -> f64) -> Result<Outcome> {
    let Rescaling { from, to, slope, terms } = rescaling;
    each(call.input(slot)?, |x| {
        let step = f64::from(if x < 0.0 { from * slope } else { from });
        kernel((f64::from(x) * terms as f64 / step).round()) as f32 * to
    })
}

fn round_up(value: f64) -> f64 {
    (value + 0.5).floor()
}

/// A factor as TFLite's kernels hold it: a fraction of 31 bits, and a power of two.
#[derive(Clone, Copy)]
struct Multiplier {
    /// The fraction, with any shift to the left.
    first: f64,
    /// The shift to the right.
    second: f64,
}

impl Multiplier {
    /// For a sum of so many terms, whose mean is to be multiplied by `factor`.
    fn new(factor: f64, terms: usize) -> Self {
        let (unit, exponent) = (f64::from(1u32 << 31), factor.log2().floor() + 1.0);
        let lift = f64::from(terms.ilog2());
        let fraction = ((factor / exponent.exp2() * unit).round() * lift.exp2() / terms as f64).floor() / unit;
        Self { first: fraction * (exponent - lift).max(0.0).exp2(), second: (exponent - lift).min(0.0).exp2() }
    }

    fn apply(self, code: f64) -> f64 {
        (round_up(code * self.first) * self.second).round()
    }
}

/// Output codes at evenly spaced inputs. Each is moved by half of what interpolation misses in the interval after it.
fn exp_table(Rescaling { from, to, .. }: Rescaling) -> Vec<f64> {
    let (from, to, span) = (f64::from(from), f64::from(to), f64::from(u16::MAX));
    let at = |position: f64| {
        let input = from * (f64::from(i16::MIN) + span * position / TABLE_INTERVALS as f64);
        input.exp() / to * (span + 1.0) / span
    };
    let entry = |index: usize| {
        let [start, middle, end] = [0.0, 0.5, 1.0].map(|part| at(index as f64 + part));
        let missed = if index < TABLE_INTERVALS { start.round().midpoint(end).round() - middle.round() } else { 0.0 };
        (start.round() - (missed / 2.0).round()).min(i16::MAX.into())
    };
    (0..=TABLE_INTERVALS).map(entry).collect()
}
