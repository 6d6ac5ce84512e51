//! Divides the samples into those that tune a network and those that judge it.

use std::ops::Range;

use super::SampleSource;
use crate::error::Result;
use crate::sample::{Samples, Subset};

/// With fewer samples, too few would judge, so all of them take turns.
const LEAST_FOR_HOLDING_OUT: usize = 32;
const FOLDS: usize = 4;
/// More would narrow the uncertainty by less than they cost.
const MOST_HELD_OUT: usize = 128;

/// Which samples do what.
pub struct Split<'a> {
    /// What the network that is written is tuned on.
    pub tuning: Option<Subset<'a>>,
    /// What judges that network. `None` with folds, and with one sample.
    pub judging: Option<Subset<'a>>,
    /// For cross-validation, the samples that tune each fold and those that judge it.
    pub folds: Vec<(Subset<'a>, Subset<'a>)>,
    pub source: SampleSource,
}

impl<'a> Split<'a> {
    /// Holds out one sequence in `one_in`. If `tunes` is false nothing is learned from samples, so all of them can judge.
    pub fn new(
        calibration: Option<Subset<'a>>,
        evaluation: Option<Subset<'a>>,
        tunes: bool,
        one_in: usize,
    ) -> Result<Self> {
        let (tuning, judging) = (calibration.as_ref().map(Subset::drawn), evaluation);
        let split = Self { tuning, judging, folds: Vec::new(), source: SampleSource::Evaluation };
        let Some(all) = calibration.filter(|_| split.judging.is_none()) else { return Ok(split) };
        let sequences = all.sequences();
        let steps = |chosen: Range<usize>| sequences[chosen].iter().cloned().flatten();
        let (count, split) = (sequences.len(), Self { source: SampleSource::Calibration, ..split });
        let held = (count / one_in).clamp(LEAST_FOR_HOLDING_OUT / FOLDS, MOST_HELD_OUT);
        if !tunes {
            let last = count.saturating_sub(held.max(LEAST_FOR_HOLDING_OUT))..count;
            return Ok(Self { judging: (count > 1).then(|| all.select(steps(last))), ..split });
        }
        // Copies of a sequence are neighbours, and one must not judge what another has tuned.
        let is_copy = |second: usize| -> Result<bool> {
            for (a, b) in sequences[second - 1].clone().zip(sequences[second].clone()) {
                if all.get(a)?.inputs != all.get(b)?.inputs {
                    return Ok(false);
                }
            }
            Ok(true)
        };
        let after_copies = |mut border: usize| -> Result<usize> {
            while (1..count).contains(&border) && is_copy(border)? {
                border += 1;
            }
            Ok(border)
        };
        let holding_out = |part: Range<usize>| {
            (all.select(steps(0..part.start).chain(steps(part.end..count))).drawn(), all.select(steps(part)))
        };
        if count >= LEAST_FOR_HOLDING_OUT {
            let border = after_copies(count - held)?;
            if count - border > held / 2 {
                let (tuning, judging) = holding_out(border..count);
                return Ok(Self { tuning: Some(tuning), judging: Some(judging), ..split });
            }
        }
        let mut borders = (0..=FOLDS).map(|fold| after_copies(fold * count / FOLDS)).collect::<Result<Vec<_>>>()?;
        borders.dedup();
        let folds = borders.windows(2).filter(|_| borders.len() > 2).map(|ends| holding_out(ends[0]..ends[1]));
        Ok(Self { folds: folds.collect(), source: SampleSource::CrossValidation, ..split })
    }

    /// Whether some samples judge a network that was not tuned on them.
    pub fn is_measured(&self) -> bool {
        self.judging.is_some() || !self.folds.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::GraphId;
    use crate::sample::Sample;
    use crate::tensor::Tensor;

    fn samples(values: impl IntoIterator<Item = usize>) -> Vec<Sample> {
        let inputs = |value| vec![Tensor::scalar(value as f32)];
        let sample = |value| Sample { name: format!("{value}"), graph: GraphId(0), inputs: inputs(value), label: None };
        values.into_iter().map(sample).collect()
    }

    fn names(subset: &Subset<'_>) -> Vec<String> {
        (0..subset.count()).map(|index| subset.get(index).unwrap().name).collect()
    }

    #[test]
    fn no_sample_or_copy_of_it_both_tunes_and_judges() {
        for (count, copies) in [(2, 1), (3, 1), (31, 1), (32, 1), (128, 1), (128, 7), (40, 20), (1000, 3)] {
            let all = samples((0..count).map(|index| index / copies));
            let split = Split::new(Some(Subset::whole(&all)), None, true, 4).unwrap();
            assert!(split.is_measured(), "{count}");
            for (tuning, judging) in split.folds.iter().cloned().chain(split.tuning.zip(split.judging)) {
                let (tuning, judging) = (names(&tuning), names(&judging));
                assert_eq!(tuning.len() + judging.len(), count);
                assert!(!judging.is_empty() && judging.iter().all(|name| !tuning.contains(name)), "{count}");
            }
        }
    }

    #[test]
    fn one_sample_measures_nothing() {
        assert!(!Split::new(Some(Subset::whole(&samples([1]))), None, true, 4).unwrap().is_measured());
    }
}
