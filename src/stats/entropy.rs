//! The range whose codes describe the values with the least Kullback-Leibler divergence.
//!
//! The usual form of this method collapses on ReLU outputs and on values with spikes, because a spike
//! costs less the finer the step. Here zeros, which every range holds exactly, are left out; a step is
//! always judged in the same number of cells; and at most a thousandth of the values is clipped at an end.

use super::distribution::{Distribution, Reach, Side};
use crate::scheme::Scheme;

const MOST_CLIPPED: f64 = 1e-3;
const CANDIDATES: usize = 16;
const CELLS_PER_STEP: usize = 4;
/// Candidates within about this share of the least divergence are averaged, so that a near tie cannot flip the result.
const NEAR_TIE: f64 = 0.03;

pub(super) fn least_divergence(values: &Distribution, scheme: Scheme) -> Reach {
    let full = values.reach();
    // Its steps are far finer than the histogram's bins, so only clipping could diverge.
    if scheme.is_16_bit_integer() {
        return full;
    }
    let narrowest = values.reach_without(values.nonzero() * MOST_CLIPPED);
    let (lowest, highest) = scheme.codes();
    // Each end is searched alone, so that an outlier at one does not drag the other inwards.
    let end = |side: &Side, full: f64, narrow: f64| {
        if narrow == 0.0 {
            return full;
        }
        let steps = if scheme.is_symmetric() {
            f64::from(highest)
        } else {
            f64::from(highest - lowest) * narrow / narrowest.width()
        };
        best_end(side, full, narrow, steps.ceil() as usize)
    };
    Reach {
        below: end(&values.negative, full.below, narrowest.below),
        above: end(&values.positive, full.above, narrowest.above),
    }
}

fn best_end(side: &Side, full: f64, narrowest: f64, steps: usize) -> f64 {
    let end = |share: f64| full * (narrowest / full).powf(share);
    let scored: [(f64, f64); CANDIDATES] = std::array::from_fn(|index| {
        let share = index as f64 / (CANDIDATES - 1) as f64;
        (share, divergence(side, end(share), steps))
    });
    let least = scored.iter().fold(f64::INFINITY, |least, (_, divergence)| least.min(*divergence));
    let weight = |divergence: f64| ((least - divergence) / (NEAR_TIE * least.max(1.0))).exp();
    let total: f64 = scored.iter().map(|&(_, divergence)| weight(divergence)).sum();
    end(scored.iter().map(|&(share, divergence)| share * weight(divergence)).sum::<f64>() / total)
}

/// The divergence, times the count of values, of steps that are even within from the values' own
/// cells. The clipped values pile up in the last cell, where the steps do not account for them.
fn divergence(side: &Side, end: f64, steps: usize) -> f64 {
    let beyond = |cell: usize| side.split(end * cell as f64 / (steps * CELLS_PER_STEP) as f64)[1].count;
    let mut remaining = side.count();
    let mut sum = 0.0;
    for index in 0..steps {
        let mut cells: [f64; CELLS_PER_STEP] = std::array::from_fn(|cell| {
            let before = std::mem::replace(&mut remaining, beyond(index * CELLS_PER_STEP + cell + 1));
            before - remaining
        });
        let mut modelled: f64 = cells.iter().sum();
        if index + 1 == steps {
            cells[CELLS_PER_STEP - 1] += remaining;
            // An empty last step would make any clipping infinitely bad.
            modelled = modelled.max(remaining.min(1.0));
        }
        let even = modelled / CELLS_PER_STEP as f64;
        sum +=
            cells.iter().filter(|&&cell| cell > 0.0 && even > 0.0).map(|cell| cell * (cell / even).ln()).sum::<f64>();
    }
    sum
}
