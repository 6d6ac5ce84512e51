//! Chooses each node's precision: the fastest plan whose measured accuracy meets every criterion.

mod allowance;
mod choices;
mod min_cut;
#[cfg(test)]
mod tests;

use crate::error::Result;
pub use allowance::Allowance;
pub use choices::{Choice, Choices, Situation, rounders};

/// Each attempt costs as much as the first did, and is another look at the same samples.
const MOST_ATTEMPTS: usize = 6;
/// How far above a criterion an attempt aims, in decibels. Until one passes, it grows with each miss.
const SPARE_DB: f64 = 0.75;
/// A result that meets its criteria is tried with less precision only for this share of the cost, or more.
const LEAST_SAVING: f64 = 0.03;
/// Where no attempt meets the aim, more precision is not taken for less than this gain.
const WORTHWHILE_DB: f64 = 1.0;

/// One choice, carried out and measured.
pub struct Trial<T> {
    pub choice: Choice,
    /// How much more noise all criteria would bear, in decibels. Negative where one is missed.
    pub margin_db: f64,
    /// Whether it meets the floor and the limits, and so may be written.
    pub is_acceptable: bool,
    pub result: T,
}

/// Raises precision from `first`, which misses a criterion. Predicted errors say what to raise, and measured ones how
/// much.
///
/// Returns the cheapest trial that meets everything. Failing that, it returns the cheapest that is about as good as any.
pub fn raise<T>(
    choices: &Choices<'_>,
    first: Trial<T>,
    allowance: &mut Allowance,
    mut attempt: impl FnMut(Choice) -> Result<Trial<T>>,
) -> Result<Trial<T>> {
    let mut missed = first.choice.clone();
    let (mut latest, mut misses) = ((first.choice.error, first.margin_db), 1.0);
    let mut best = first;
    for attempts in 2..=MOST_ATTEMPTS {
        let has_met = best.margin_db >= 0.0;
        let (error, margin_db) = latest;
        let spare_db = if has_met { SPARE_DB } else { SPARE_DB * misses };
        let aimed = error * 10f64.powf((margin_db - spare_db) / 10.0);
        let budget = match () {
            // Between a miss and a pass, a step that leaves the gap would learn nothing.
            () if has_met && !(best.choice.error..missed.error).contains(&aimed) => {
                (best.choice.error * missed.error).sqrt()
            }
            () if !has_met && attempts == MOST_ATTEMPTS => 0.0,
            () => aimed,
        };
        let choice = choices.within(budget);
        if choice.error >= missed.error || has_met && choice.cost > (1.0 - LEAST_SAVING) * best.choice.cost {
            break;
        }
        let Some(is_last) = allowance.take(!has_met) else { break };
        let trial = attempt(if is_last && !has_met { choices.within(0.0) } else { choice })?;
        latest = (trial.choice.error, trial.margin_db);
        if trial.margin_db < 0.0 {
            (missed, misses) = (trial.choice.clone(), misses + 1.0);
        }
        let is_better = trial.is_acceptable && !best.is_acceptable
            || trial.is_acceptable == best.is_acceptable && trial.margin_db > best.margin_db + WORTHWHILE_DB;
        if trial.margin_db >= 0.0 || !has_met && is_better {
            best = trial;
        }
        if (0.0..2.0 * SPARE_DB).contains(&best.margin_db) {
            break;
        }
    }
    Ok(best)
}
