//! The range of least squared error.

use super::distribution::{Distribution, Reach, Side};
use crate::scheme::Scheme;

/// Clipping errs always in one direction and hits the values that matter most, so it harms a network
/// more than rounding noise of the same energy does.
pub(super) const CLIPPING_WEIGHT: f64 = 4.0;
/// How many times the search halves the full range.
const HALVINGS: i32 = 20;

/// Searches the step, and for each step the best place for zero among the codes.
///
/// The offset is not rounded here. Rounding moves the ends by at most half a step, which clips no
/// value by more than rounding would have moved it, and it would make the result jump with the data.
pub(super) fn least_error(values: &Distribution, scheme: Scheme) -> Reach {
    let full = values.reach();
    let (lowest, highest) = scheme.codes();
    let (steps, widest) = if scheme.is_symmetric() {
        (f64::from(2 * highest), 2.0 * full.below.max(full.above))
    } else {
        (f64::from(highest - lowest), full.width())
    };
    let clipping = |reach: Reach| clipped(&values.negative, reach.below) + clipped(&values.positive, reach.above);
    let place = |width: f64| {
        let with_below = |below: f64| Reach { below, above: width - below };
        if scheme.is_symmetric() {
            return with_below(width / 2.0);
        }
        let most = width.min(full.below);
        with_below(minimize((width - full.above).clamp(0.0, most), most, |below| clipping(with_below(below))))
    };
    let error = |width: f64| {
        let step = width / steps;
        rounded(&values.negative, step) + rounded(&values.positive, step) + CLIPPING_WEIGHT * clipping(place(width))
    };

    // Outliers can give the error a second valley, so a coarse scan comes first.
    let widths = (0..=HALVINGS).map(|halvings| widest * 0.5_f64.powi(halvings));
    let coarse = widths.map(|width| (width, error(width))).min_by(|a, b| a.1.total_cmp(&b.1));
    let coarse = coarse.map_or(widest, |(width, _)| width);
    let fine = minimize(coarse / 2.0, widest.min(coarse * 2.0), error);
    place(if error(fine) < error(coarse) { fine } else { coarse })
}

/// Values within half a step of zero are lost whole; the others get uniform noise.
fn rounded(side: &Side, step: f64) -> f64 {
    let [lost, kept] = side.split(step / 2.0);
    lost.squares + kept.count * step * step / 12.0
}

fn clipped(side: &Side, end: f64) -> f64 {
    let [_, beyond] = side.split(end);
    beyond.squares - 2.0 * end * beyond.sum + end * end * beyond.count
}

/// Golden-section search, to a millionth of the interval.
fn minimize(mut low: f64, mut high: f64, cost: impl Fn(f64) -> f64) -> f64 {
    const RATIO: f64 = 0.618_033_988_749_895;
    if low >= high {
        return low;
    }
    let probe = |at: f64| (at, cost(at));
    let (mut left, mut right) = (probe(high - RATIO * (high - low)), probe(low + RATIO * (high - low)));
    for _ in 0..28 {
        if left.1 < right.1 {
            (high, right) = (right.0, left);
            left = probe(high - RATIO * (high - low));
        } else {
            (low, left) = (left.0, right);
            right = probe(low + RATIO * (high - low));
        }
    }
    (low + high) / 2.0
}
