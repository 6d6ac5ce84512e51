//! Streaming statistics of activations, and the choice of a range from them.
//!
//! The accumulators merge exactly, so a result depends on neither the thread count nor the order of samples.

mod extent;
mod histogram;
mod distribution;
mod entropy;
mod mse;
#[cfg(test)]
mod tests;

pub use extent::Extent;
pub use histogram::{Bars, Histogram};

use crate::scheme::{Range, Scheme};
use crate::settings::Method;
use distribution::Distribution;

/// How to choose one tensor's range.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Choice {
    pub method: Method,
    /// The share of values, in percent, that [`Method::Percentile`] keeps inside the range.
    pub percentile: f64,
    pub scheme: Scheme,
    /// Values beyond it act as if they were clamped to it, since the tensor's readers cannot tell them apart.
    pub relevant: Range,
}

impl Default for Choice {
    fn default() -> Self {
        Self {
            method: Method::Mse,
            percentile: crate::settings::Refine::default().percentile,
            scheme: Scheme::QAsymmU8,
            relevant: Range::of(f32::NEG_INFINITY, f32::INFINITY),
        }
    }
}

/// The range to quantize over. It lies within `extent`, once that is clamped to the relevant values.
///
/// An empty extent is returned as it is, and an empty histogram gives the whole extent.
pub fn choose_range(histogram: &Histogram, extent: Range, choice: &Choice) -> Range {
    if extent.is_empty() {
        return extent;
    }
    let bounds = clamp(extent, choice.relevant);
    if choice.method == Method::MinMax || !choice.scheme.is_integer() || bounds.min == bounds.max {
        return bounds;
    }
    let values = Distribution::new(histogram, bounds);
    if values.nonzero() == 0.0 {
        return bounds;
    }
    let reach = match choice.method {
        Method::MinMax => values.reach(),
        Method::Percentile => values.reach_without(values.total() * (1.0 - choice.percentile / 100.0) / 2.0),
        Method::Entropy => entropy::least_divergence(&values, choice.scheme),
        Method::Mse | Method::Sensitivity => mse::least_error(&values, choice.scheme),
    };
    // A percentile of a very sparse tensor holds nothing but zeros.
    if reach.width() == 0.0 { bounds } else { clamp(Range::of(-reach.below as f32, reach.above as f32), bounds) }
}

/// Moves both ends of `range` into `limits`. Adding zero turns -0 into 0.
fn clamp(range: Range, limits: Range) -> Range {
    let inside = |end: f32| end.max(limits.min).min(limits.max) + 0.0;
    Range::of(inside(range.min), inside(range.max))
}
