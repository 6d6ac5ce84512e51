//! Sums, softmax and normalization along rows.

use fearless_simd::{f32x16, prelude::*};
use fearless_simd_macros::simd;

use super::pointwise::{exp, update};
use super::{LANES, load_part, with_simd};

/// Folds the vectors `$x` of a slice into `$so_far`. The last is filled up with a value that changes nothing.
macro_rules! fold {
    ($simd:ident, $data:expr, $filler:expr, $first:expr, ($so_far:ident, $x:ident) => $next:expr) => {{
        let (whole, rest) = $data.as_chunks::<LANES>();
        let mut $so_far = f32x16::splat($simd, $first);
        for lanes in whole {
            let $x = f32x16::load_array_ref($simd, lanes);
            $so_far = $next;
        }
        if !rest.is_empty() {
            let $x = load_part($simd, rest, $filler);
            $so_far = $next;
        }
        $so_far
    }};
}

/// How many elements are summed in single precision before their sum is added to a double-precision total.
const PARTIAL_SUM: usize = 4096;

#[inline(always)]
fn sum<S: Simd>(simd: S, row: &[f32]) -> f32 {
    let mut total = 0.0;
    for part in row.chunks(PARTIAL_SUM) {
        total += f64::from(fold!(simd, part, 0.0, 0.0, (sum, x) => sum + x).reduce_sum());
    }
    total as f32
}

/// Sums the middle axis of `[outer, length, inner]` and divides by `divisor`.
pub fn sum_axis(data: &[f32], length: usize, inner: usize, divisor: f32, out: &mut [f32]) {
    with_simd!(simd => sum_axis_with(simd, data, length, inner, divisor, out));
}

#[simd]
fn sum_axis_with<S: Simd>(simd: S, data: &[f32], length: usize, inner: usize, divisor: f32, out: &mut [f32]) {
    let mut partial = vec![0.0; inner];
    for (block, sums) in data.chunks(length * inner).zip(out.chunks_mut(inner)) {
        if inner == 1 {
            sums[0] = sum(simd, block);
            continue;
        }
        sums.fill(0.0);
        // Two levels of sums keep the rounding error of long axes small.
        for rows in block.chunks(256 * inner) {
            partial.fill(0.0);
            for row in rows.chunks(inner) {
                add(&mut partial, row);
            }
            add(sums, &partial);
        }
    }
    update!(simd, out, x => x / divisor);
}

#[inline(always)]
fn add(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

/// The smallest and largest finite value, with zero among them.
pub fn extent_with_zero(data: &[f32]) -> (f32, f32) {
    with_simd!(simd => extent_with(simd, data))
}

#[simd]
fn extent_with<S: Simd>(simd: S, data: &[f32]) -> (f32, f32) {
    let low = fold!(simd, data, 0.0, 0.0, (low, x) => (x.simd_lt(low) & x.is_finite()).select(x, low));
    let high = fold!(simd, data, 0.0, 0.0, (high, x) => (x.simd_gt(high) & x.is_finite()).select(x, high));
    (low.reduce_min(), high.reduce_max())
}

/// Replaces each row with its softmax.
pub fn softmax(data: &mut [f32], length: usize) {
    with_simd!(simd => softmax_with(simd, data, length));
}

#[simd]
fn softmax_with<S: Simd>(simd: S, data: &mut [f32], length: usize) {
    const LOWEST: f32 = f32::NEG_INFINITY;
    for row in data.chunks_mut(length) {
        let peak = fold!(simd, row, LOWEST, LOWEST, (peak, x) => peak.max(x)).reduce_max();
        update!(simd, row, x => exp(x - peak));
        let share = 1.0 / sum(simd, row);
        update!(simd, row, x => x * share);
    }
}

/// Gives each row a mean of zero and a variance of one.
pub fn standardize(data: &mut [f32], length: usize, epsilon: f32) {
    with_simd!(simd => standardize_with(simd, data, length, epsilon));
}

#[simd]
fn standardize_with<S: Simd>(simd: S, data: &mut [f32], length: usize, epsilon: f32) {
    for row in data.chunks_mut(length) {
        let mean = sum(simd, row) / length as f32;
        let mut squares = 0.0;
        for part in row.chunks(PARTIAL_SUM) {
            squares +=
                f64::from(fold!(simd, part, mean, 0.0, (sum, x) => (x - mean).mul_add(x - mean, sum)).reduce_sum());
        }
        let factor = 1.0 / (squares as f32 / length as f32 + epsilon).sqrt();
        update!(simd, row, x => (x - mean) * factor);
    }
}
