//! Calibration: every activation's extent and, where asked for, its histogram, in flat memory.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{SampleRun, Tokens, accuracy, observe};
use crate::error::Result;
use crate::exec::{Observer, Program};
use crate::ir::{Network, ValueId};
use crate::sample::Sample;
use crate::scheme::Range;
use crate::stats::{Extent, Histogram};
use crate::tensor::View;

/// What the samples showed, by value. Merging is exact, so their order does not matter.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Statistics {
    values: Vec<ValueStatistics>,
    pub samples: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ValueStatistics {
    pub extent: Extent,
    pub histogram: Option<Box<Histogram>>,
    /// Over all samples, padding included.
    pub elements: u64,
    /// The largest size of the last axis.
    pub width: usize,
}

struct Collector {
    statistics: Statistics,
    tokens: Tokens,
}

impl Statistics {
    pub fn collect(
        network: &Network,
        program: &Program,
        binned: &BTreeSet<ValueId>,
        pass: &SampleRun<'_>,
    ) -> Result<Self> {
        let mut empty = Self { values: vec![ValueStatistics::default(); network.values.len()], samples: 1 };
        binned.iter().for_each(|value| empty.values[value.0].histogram = Some(Box::default()));
        let of_group = |_, samples: &[Sample]| {
            let collector = |sample| Collector { statistics: empty.clone(), tokens: Tokens::of(network, sample) };
            let mut collectors: Vec<_> = samples.iter().map(collector).collect();
            for (sample, outputs) in samples.iter().zip(observe(program, samples, &mut collectors)?) {
                accuracy::refuse_non_finite(network, program, sample, &outputs)?;
            }
            Ok(collectors)
        };
        let mut total = Self::default();
        pass.run(program.group_size(), of_group, |collector| total.merge(collector.statistics))?;
        Ok(total)
    }

    pub fn merge(&mut self, other: Self) {
        self.samples += other.samples;
        self.values.resize_with(self.values.len().max(other.values.len()), ValueStatistics::default);
        for (ours, theirs) in self.values.iter_mut().zip(other.values) {
            ours.extent.merge(&theirs.extent);
            ours.elements += theirs.elements;
            ours.width = ours.width.max(theirs.width);
            match (&mut ours.histogram, theirs.histogram) {
                (Some(ours), Some(theirs)) => ours.merge(&theirs),
                (ours @ None, theirs) => *ours = theirs,
                (Some(_), None) => {}
            }
        }
    }

    /// Takes over what `other` knows of the values for which `is_same` holds.
    pub fn adopt(&mut self, other: &Self, is_same: impl Fn(ValueId) -> bool) {
        let pairs = self.values.iter_mut().zip(&other.values).enumerate();
        for (_, (ours, theirs)) in pairs.filter(|(id, _)| is_same(ValueId(*id))) {
            (ours.extent, ours.histogram) = (theirs.extent, theirs.histogram.clone());
        }
    }

    pub fn get(&self, value: ValueId) -> Option<&ValueStatistics> {
        self.values.get(value.0)
    }

    /// The least and greatest finite value, if there was one.
    pub fn extent(&self, value: ValueId) -> Option<Range> {
        Some(self.get(value)?.extent.range).filter(|range| !range.is_empty())
    }
}

impl Observer for Collector {
    fn wants(&self, value: ValueId) -> bool {
        value.0 < self.statistics.values.len()
    }

    fn observe(&mut self, value: ValueId, part: View<'_>) {
        let statistics = &mut self.statistics.values[value.0];
        statistics.elements += part.data.len() as u64;
        statistics.width = statistics.width.max(part.shape.last().copied().unwrap_or(1));
        self.tokens.each_real(part, |real| {
            statistics.extent.add(real.data);
            if let Some(histogram) = &mut statistics.histogram {
                histogram.add(real.data);
            }
        });
    }
}
