//! The smallest and largest finite value of a stream of floats.

use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use serde::{Deserialize, Serialize};

use crate::scheme::Range;

/// Floats in the vector type that the statistics use on every CPU.
pub(super) const LANES: usize = 16;

/// What a stream of floats spans.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// Of the finite values; [`Range::EMPTY`] until there is one.
    pub range: Range,
    /// Whether there was a NaN or an infinity.
    pub non_finite: bool,
}

impl Default for Extent {
    fn default() -> Self {
        Self { range: Range::EMPTY, non_finite: false }
    }
}

impl Extent {
    pub fn add(&mut self, values: &[f32]) {
        self.merge(&dispatch!(Level::new(), simd => Self::of(simd, values)));
    }

    pub fn merge(&mut self, other: &Self) {
        let Range { min, max } = self.range.union(other.range);
        // Which of 0 and -0 is the minimum depends on the order; adding zero makes both 0.
        self.range = Range::of(min + 0.0, max + 0.0);
        self.non_finite |= other.non_finite;
    }

    #[inline(always)]
    pub(super) fn of<S: Simd>(simd: S, values: &[f32]) -> Self {
        let (pairs, rest) = values.as_chunks::<{ 2 * LANES }>();
        let mut min = f32x16::splat(simd, f32::INFINITY);
        let mut max = f32x16::splat(simd, f32::NEG_INFINITY);
        let mut sum = f32x16::splat(simd, 0.0);
        for pair in pairs {
            let (a, b) = (f32x16::from_slice(simd, &pair[..LANES]), f32x16::from_slice(simd, &pair[LANES..]));
            min = min.min(a.min(b));
            max = max.max(a.max(b));
            sum += a + b;
        }
        // Any NaN or infinity reaches the sum. So does an overflow, which only costs the slower path.
        if !sum.is_finite().all_true() {
            return Self::default().with_each(values);
        }
        Self { range: Range::of(min.reduce_min(), max.reduce_max()), non_finite: false }.with_each(rest)
    }

    #[inline(always)]
    fn with_each(mut self, values: &[f32]) -> Self {
        for &value in values {
            if value.is_finite() {
                self.range = self.range.union(Range::of(value, value));
            } else {
                self.non_finite = true;
            }
        }
        self
    }
}
