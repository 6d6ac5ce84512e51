//! Judges measured accuracy: by the user's limits or, without any, by a floor that catches ruin.

use crate::error::{Error, Result};
use crate::record::{Accuracy, OutputAccuracy};
use crate::settings::Limits;

/// An output is ruined when it is under both figures of a row: decibels, and agreement where it has one.
/// The first row spares a network that is right nine times in ten. The second catches scores whose
/// common offset flatters the ratio.
const RUIN: [(f64, f64); 2] = [(8.0, 0.9), (20.0, 0.5)];

/// A limit that is not met.
pub struct Miss {
    pub message: String,
    /// The share of the noise that may remain for it to be met, as far as can be told.
    pub remaining: f64,
}

impl Limits {
    pub(super) fn are_set(&self) -> bool {
        *self != Self::default()
    }

    pub(super) fn accept_anything(&self) -> bool {
        self.min_sqnr_db == Some(f64::NEG_INFINITY) && self.min_agreement.is_none() && self.max_top1_drop.is_none()
    }

    /// Refuses a limit on something that was not measured.
    pub(super) fn check_measured(&self, accuracy: Option<&Accuracy>) -> Result<()> {
        let outputs = accuracy.map_or(&[][..], |accuracy| &accuracy.outputs);
        let (key, lack) = if self.are_set() && !self.accept_anything() && outputs.is_empty() {
            ("accuracy", "samples: add an [[evaluation]] or [[calibration]] table")
        } else if self.min_agreement.is_some() && outputs.iter().all(|output| output.agreement.is_none()) {
            ("accuracy.min-agreement", "an output that is a row of class scores: use `min-sqnr-db`")
        } else if self.max_top1_drop.is_some() && outputs.iter().all(|output| output.top1.is_none()) {
            ("accuracy.max-top1-drop", "class scores and labels: add `labels` to an [[evaluation]] table")
        } else {
            return Ok(());
        };
        Err(Error::new("this limit cannot be measured").with_help(format!("it needs {lack}")).at_key(key))
    }

    /// The first limit missed, with `margin` decibels added to those in decibels.
    pub(super) fn miss(&self, accuracy: &Accuracy, margin: f64) -> Option<Miss> {
        let classifier = accuracy.outputs.iter().find(|output| output.agreement.is_some());
        accuracy.outputs.iter().find_map(|output| self.miss_of(output, classifier == Some(output), margin))
    }

    fn miss_of(&self, output: &OutputAccuracy, is_classifier: bool, margin: f64) -> Option<Miss> {
        let OutputAccuracy { name, sqnr_db, agreement, .. } = output;
        let short_of = |decibels: f64, message| {
            Some(Miss { message, remaining: 10f64.powf((sqnr_db - decibels - margin) / 10.0) })
        };
        let halved = |message| Some(Miss { message, remaining: 0.5 });
        if let Some(least) = self.min_sqnr_db.filter(|least| *sqnr_db < least + margin) {
            return short_of(
                least,
                format!("the output `{name}` has an SQNR of {sqnr_db:.1} dB, under min-sqnr-db = {least}"),
            );
        }
        if let Some((least, agreement)) =
            self.min_agreement.zip(*agreement).filter(|(least, is)| is_classifier && is < least)
        {
            return halved(format!(
                "the output `{name}` has an agreement of {agreement:.3}, under min-agreement = {least}"
            ));
        }
        let drop = output.top1.map(|[float, quantized]| float - quantized);
        if let Some((most, drop)) =
            self.max_top1_drop.zip(drop).filter(|(most, drop)| is_classifier && *drop > most + 1e-9)
        {
            return halved(format!(
                "the output `{name}` loses {drop:.3} of top-1 accuracy, over max-top1-drop = {most}"
            ));
        }
        if output.lost_channels > 0 && self.min_sqnr_db != Some(f64::NEG_INFINITY) {
            let lost = output.lost_channels;
            return halved(format!(
                "the output `{name}` has collapsed: {lost} of its channels are drowned by larger ones"
            ));
        }
        let is_under = |&(row, (decibels, share)): &(usize, &(f64, f64))| {
            *sqnr_db < decibels + margin && agreement.map_or(row == 0, |agreement| agreement < *share)
        };
        let (_, (decibels, _)) = RUIN.iter().enumerate().find(is_under).filter(|_| !self.are_set())?;
        let agreeing = agreement.map(|share| format!(", and {:.0}% of samples keep their class", 100.0 * share));
        short_of(
            *decibels,
            format!("the output `{name}` has collapsed: its SQNR is {sqnr_db:.1} dB{}", agreeing.unwrap_or_default()),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(limits: &Limits, sqnr_db: f64, agreement: Option<f64>, lost_channels: usize) -> bool {
        let output = OutputAccuracy { name: "y".into(), sqnr_db, cosine: 1.0, agreement, top1: None, lost_channels };
        limits.miss(&Accuracy { samples: 100, held_out: true, outputs: vec![output] }, 0.0).is_none()
    }

    #[test]
    fn the_floor_catches_ruin_and_nothing_else() {
        let floor = Limits::default();
        assert!(passes(&floor, 10.1, Some(0.88), 0));
        assert!(passes(&floor, -3.0, Some(0.9), 0));
        assert!(passes(&floor, 12.0, None, 0));
        assert!(!passes(&floor, 1.2, Some(0.67), 0));
        assert!(!passes(&floor, 15.0, Some(0.1), 0));
        assert!(!passes(&floor, 5.0, None, 0));
        assert!(!passes(&floor, 40.0, None, 80));
    }

    #[test]
    fn a_limit_replaces_the_floor_and_minus_infinity_accepts_anything() {
        let limit = |decibels| Limits { min_sqnr_db: Some(decibels), ..Limits::default() };
        assert!(passes(&limit(0.0), 1.2, Some(0.67), 0));
        assert!(!passes(&limit(30.0), 29.9, Some(1.0), 0));
        assert!(!passes(&limit(30.0), 40.0, None, 80));
        assert!(passes(&limit(f64::NEG_INFINITY), -150.0, Some(0.0), 80));
    }
}
