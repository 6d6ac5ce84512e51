//! The one accumulator of calibration: extents, shapes, and histograms and channel peaks where they are asked for.

use std::collections::BTreeSet;

use itertools::izip;
use serde::{Deserialize, Serialize};

use super::peaks::Tally;
use super::{Axes, Padding, Peaks, Runnable, SampleRun, Tokens, observe, refuse_non_finite};
use crate::data::content_hash;
use crate::error::Result;
use crate::exec::Observer;
use crate::ir::ValueId;
use crate::sample::Sample;
use crate::scheme::Range;
use crate::stats::{Extent, Histogram};
use crate::tensor::{Tensor, View};

/// What to gather besides extents and shapes.
#[derive(Clone, Default, Hash)]
pub struct Wanted {
    pub histograms: BTreeSet<ValueId>,
    /// With these, every activation gets its peaks.
    pub axes: Option<Axes>,
    pub padding: Padding,
}

/// What the samples showed, by value. Merging is exact, so their order does not matter.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Statistics {
    values: Vec<ValueStatistics>,
    pub samples: usize,
    /// A short hash of each distinct sample.
    pub fingerprints: BTreeSet<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ValueStatistics {
    pub extent: Extent,
    pub histogram: Option<Box<Histogram>>,
    peaks: Peaks,
    /// Over all samples, padding included.
    pub elements: u64,
    /// The largest that it had.
    pub shape: Vec<usize>,
}

struct Collector<'a> {
    wanted: &'a Wanted,
    values: Vec<(ValueStatistics, Tally)>,
    tokens: Tokens,
}

impl Statistics {
    /// `keep` is handed each sample's position and outputs, which saves running it again for them.
    pub fn collect(
        float: &Runnable,
        wanted: &Wanted,
        run: &SampleRun<'_>,
        keep: &(dyn Fn(usize, Vec<Tensor>) + Sync),
    ) -> Result<Self> {
        let count = float.network.values.len();
        let of_group = |first, samples: &[Sample]| {
            let collector = |sample| Collector {
                wanted,
                values: vec![Default::default(); count],
                tokens: wanted.padding.tokens(sample),
            };
            let mut collectors: Vec<_> = samples.iter().map(collector).collect();
            for (index, sample, outputs) in izip!(first.., samples, observe(&float.program, samples, &mut collectors)?)
            {
                refuse_non_finite(float, sample, &outputs)?;
                keep(index, outputs);
            }
            Ok(collectors.into_iter().zip(samples.iter().map(Self::fingerprint)).collect())
        };
        let mut total = Self { values: vec![ValueStatistics::default(); count], ..Self::default() };
        run.in_groups(float.program.group_size(), of_group, |(collector, fingerprint): (Collector, u64)| {
            total.samples += 1;
            total.fingerprints.insert(fingerprint);
            for (id, (ours, (theirs, tally))) in total.values.iter_mut().zip(collector.values).enumerate() {
                match &wanted.axes {
                    Some(axes) if axes.contains_key(&ValueId(id)) => ours.peaks.add(&tally),
                    Some(_) if theirs.elements > 0 => ours.peaks.add(&Tally::of_extent(theirs.extent.range)),
                    _ => {}
                }
                ours.merge(&theirs);
            }
        })?;
        Ok(total)
    }

    pub fn fingerprint(sample: &Sample) -> u64 {
        bytemuck::pod_read_unaligned(&content_hash(sample).as_bytes()[..8])
    }

    pub fn merge(&mut self, other: &Self) {
        self.samples += other.samples;
        self.fingerprints.extend(&other.fingerprints);
        self.values.resize_with(self.values.len().max(other.values.len()), ValueStatistics::default);
        self.values.iter_mut().zip(&other.values).for_each(|(ours, theirs)| ours.merge(theirs));
    }

    pub fn get(&self, value: ValueId) -> Option<&ValueStatistics> {
        self.values.get(value.0).filter(|statistics| statistics.elements > 0)
    }

    /// The least and greatest finite value, if there was one.
    pub fn extent(&self, value: ValueId) -> Option<Range> {
        Some(self.get(value)?.extent.range).filter(|range| !range.is_empty())
    }

    pub fn peaks(&self, value: ValueId) -> Option<&Peaks> {
        Some(&self.get(value)?.peaks).filter(|peaks| peaks.samples > 0 && !peaks.is_unusable)
    }
}

impl ValueStatistics {
    fn merge(&mut self, other: &Self) {
        self.extent.merge(&other.extent);
        self.peaks.merge(&other.peaks);
        self.elements += other.elements;
        self.widen_shape(&other.shape);
        if let Some(theirs) = &other.histogram {
            self.histogram.get_or_insert_default().merge(theirs);
        }
    }

    fn widen_shape(&mut self, shape: &[usize]) {
        let size = |shape: &[usize]| (!shape.is_empty(), shape.iter().product::<usize>());
        if (size(shape), shape) > (size(&self.shape), &self.shape[..]) {
            self.shape = shape.to_vec();
        }
    }
}

impl Observer for Collector<'_> {
    fn wants(&self, value: ValueId) -> bool {
        value.0 < self.values.len()
    }

    fn observe(&mut self, value: ValueId, part: View<'_>) {
        let (statistics, tally) = &mut self.values[value.0];
        statistics.elements += part.data.len() as u64;
        statistics.widen_shape(part.shape);
        let axis = self.wanted.axes.as_ref().and_then(|axes| axes.get(&value));
        let is_binned = self.wanted.histograms.contains(&value);
        self.tokens.each_real(part, |real| {
            statistics.extent.add(real.data);
            if let Some(&axis) = axis {
                tally.add(real, axis);
            }
            if is_binned {
                statistics.histogram.get_or_insert_default().add(real.data);
            }
        });
    }
}
