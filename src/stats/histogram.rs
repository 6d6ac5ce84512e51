//! Counts of values on a fixed grid: a float's sign, exponent and top mantissa bits name its bin.
//!
//! Counting every activation would cost as much as computing it. A range depends on the rare extreme
//! values and only loosely on the rest, so both tails are counted exactly and the body is sampled.

use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use serde::{Deserialize, Serialize};

use super::extent::{Extent, LANES};
use crate::scheme::Range;

/// The mantissa bits that tell bins apart. A bin is 0.8% to 1.6% as wide as its values are large.
const MANTISSA_BITS: u32 = 6;
const BINS_PER_OCTAVE: usize = 1 << MANTISSA_BITS;
const DROPPED_BITS: u32 = f32::MANTISSA_DIGITS - 1 - MANTISSA_BITS;
/// One for each sign and exponent.
const OCTAVES: usize = 512;

/// The unit whose extremes locate the tails.
const CHUNK: usize = 256;
/// Values handled at a time, so that all passes after the first read from cache.
const SEGMENT: usize = 256 * CHUNK;

/// The distribution of a stream's finite values. Subnormal values count as zero.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "Sparse", from = "Sparse")]
pub struct Histogram {
    zeros: u64,
    /// By sign and exponent, allocated when first counted in.
    octaves: Vec<Option<Box<[u64; BINS_PER_OCTAVE]>>>,
}

/// The occupied bins, each as its value nearest to zero and its count.
#[derive(Serialize, Deserialize)]
struct Sparse(Vec<(f32, u64)>);

/// Counts in bins of equal width.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Bars {
    pub span: Range,
    pub counts: Vec<u64>,
}

impl From<Histogram> for Sparse {
    fn from(histogram: Histogram) -> Self {
        Self(histogram.bins().map(|(bin, count)| (if bin.min < 0.0 { bin.max } else { bin.min }, count)).collect())
    }
}

impl From<Sparse> for Histogram {
    fn from(sparse: Sparse) -> Self {
        let mut histogram = Self::default();
        for (value, count) in sparse.0 {
            histogram.count(value, count);
        }
        histogram
    }
}

impl Histogram {
    /// Counts `values`: all of a short slice, and of a long one about the outermost thousandth at
    /// either end and a weighted sample of the rest. The counts depend on nothing but the slice.
    pub fn add(&mut self, values: &[f32]) {
        for segment in values.chunks(SEGMENT) {
            if segment.len() <= CHUNK {
                self.count_each(segment, 1);
            } else {
                dispatch!(Level::new(), simd => self.add_segment(simd, segment));
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.zeros += other.zeros;
        for (index, theirs) in other.octaves.iter().enumerate() {
            if let Some(theirs) = theirs {
                self.octave(index).iter_mut().zip(theirs.iter()).for_each(|(ours, theirs)| *ours += theirs);
            }
        }
    }

    /// The occupied bins in rising order. Zeros have a bin of their own, without width.
    pub fn bins(&self) -> impl Iterator<Item = (Range, u64)> {
        let zeros = (self.zeros > 0).then_some((Range::of(0.0, 0.0), self.zeros));
        let negative = self.bins_of(OCTAVES / 2..OCTAVES).rev();
        negative.chain(zeros).chain(self.bins_of(0..OCTAVES / 2))
    }

    /// The counts regrouped into `count` bars of equal width. The outer bars take what lies beyond `span`.
    pub fn bars(&self, span: Range, count: usize) -> Bars {
        let width = (f64::from(span.max) - f64::from(span.min)) / count as f64;
        let mut heights = vec![0.0; count];
        if let Some(last_bar) = count.checked_sub(1) {
            let position = |value: f32| {
                let offset = f64::from(value) - f64::from(span.min);
                if width > 0.0 { (offset / width).clamp(0.0, count as f64) } else { 0.0 }
            };
            for (bin, values) in self.bins() {
                let (from, to) = (position(bin.min), position(bin.max));
                let (first, last) = ((from as usize).min(last_bar), (to as usize).min(last_bar));
                for (bar, height) in (first..).zip(&mut heights[first..=last]) {
                    let overlap = to.min(bar as f64 + 1.0) - from.max(bar as f64);
                    *height += values as f64 * if first == last { 1.0 } else { overlap / (to - from) };
                }
            }
        }
        // Rounding the running total keeps the sum, and with it a lone outlier that straddles two bars.
        let mut total = 0.0_f64;
        let rounded = |height: f64| {
            let before = total.round();
            total += height;
            (total.round() - before) as u64
        };
        Bars { span, counts: heights.into_iter().map(rounded).collect() }
    }

    fn bins_of(&self, octaves: std::ops::Range<usize>) -> impl DoubleEndedIterator<Item = (Range, u64)> {
        let present = octaves.filter_map(|index| Some((index, self.octaves.get(index)?.as_deref()?)));
        present.flat_map(|(index, counts)| {
            counts.iter().enumerate().filter(|(_, count)| **count > 0).map(move |(bin, &count)| {
                let edge = |bin: usize| f32::from_bits(((index * BINS_PER_OCTAVE + bin) as u32) << DROPPED_BITS);
                let (inner, outer) = (edge(bin), edge(bin + 1).clamp(f32::MIN, f32::MAX));
                (Range::of(inner.min(outer), inner.max(outer)), count)
            })
        })
    }

    #[inline(always)]
    fn add_segment<S: Simd>(&mut self, simd: S, values: &[f32]) {
        let mut extents = [Range::EMPTY; SEGMENT / CHUNK];
        for (extent, chunk) in extents.iter_mut().zip(values.chunks(CHUNK)) {
            *extent = Extent::of(simd, chunk).range;
        }
        let extents = &extents[..values.len().div_ceil(CHUNK)];
        let body = body_of(extents);
        if body.is_empty() {
            return self.count_each(values, 1);
        }

        let (chunks, rest) = values.as_chunks::<CHUNK>();
        // The padding fails every comparison.
        let mut last = [f32::NAN; CHUNK];
        last[..rest.len()].copy_from_slice(rest);
        // Values that tie with an end of the body can be most of all values, as zeros are after a ReLU.
        let mut ties = [0, 0];
        for (extent, chunk) in extents.iter().zip(chunks.iter().chain([&last])) {
            if extent.min <= body.min {
                ties[0] += self.count_tail::<S, false>(simd, chunk, body.min);
            }
            if extent.max >= body.max {
                ties[1] += self.count_tail::<S, true>(simd, chunk, body.max);
            }
        }
        self.count(body.min, ties[0]);
        if body.min < body.max {
            self.count(body.max, ties[1]);
            // Parts of one tensor have one length, so a fixed start would sample the same channels of each.
            // The top bits of the extremes differ between parts, and hardly ever between CPUs.
            let seed =
                extents.iter().fold(0_u32, |seed, extent| seed.wrapping_add(extent.max.to_bits() >> DROPPED_BITS));
            self.sample_body(values, body, seed);
        }
    }

    /// Counts the values beyond `end`, and returns how many equal it.
    #[inline(always)]
    fn count_tail<S: Simd, const UPPER: bool>(&mut self, simd: S, chunk: &[f32; CHUNK], end: f32) -> u64 {
        let mut ties = 0;
        for word in chunk.as_chunks::<{ u64::BITS as usize }>().0 {
            let (mut beyond, mut equal) = (0, 0);
            for (index, lanes) in word.as_chunks::<LANES>().0.iter().enumerate() {
                let lanes = f32x16::from_slice(simd, lanes);
                let outside = if UPPER { lanes.simd_gt(end) } else { lanes.simd_lt(end) };
                beyond |= outside.to_bitmask() << (index * LANES);
                equal |= lanes.simd_eq(end).to_bitmask() << (index * LANES);
            }
            ties += u64::from(equal.count_ones());
            while beyond != 0 {
                self.count(word[beyond.trailing_zeros() as usize], 1);
                beyond &= beyond - 1;
            }
        }
        ties
    }

    /// Counts one value of every run, for the whole run, if it lies strictly inside `body`.
    fn sample_body(&mut self, values: &[f32], body: Range, seed: u32) {
        const GOLDEN_RATIO: u32 = 0x9E37_79B9;
        const BATCH: usize = 64;
        let run_bits = if values.len() <= 4 * CHUNK { 4 } else { 5 };
        let mut phase = seed.wrapping_mul(GOLDEN_RATIO);
        for batch in values.chunks(BATCH << run_bits) {
            let mut picked = [0.0; BATCH];
            let mut length = 0;
            for run in batch.chunks(1 << run_bits) {
                // The place in the run follows an irrational rotation, which no channel count keeps step with.
                phase = phase.wrapping_add(GOLDEN_RATIO);
                let value = run.get((phase >> (u32::BITS - run_bits)) as usize).copied().unwrap_or(f32::NAN);
                // Without a branch, which zeros would make unpredictable.
                picked[length] = value;
                length += usize::from((value > body.min) & (value < body.max));
            }
            self.count_each(&picked[..length], 1 << run_bits);
        }
    }

    fn count_each(&mut self, values: &[f32], weight: u64) {
        for &value in values {
            self.count(value, weight);
        }
    }

    #[inline(always)]
    fn count(&mut self, value: f32, weight: u64) {
        if value.is_normal() {
            let bin = (value.to_bits() >> DROPPED_BITS) as usize;
            self.octave(bin / BINS_PER_OCTAVE)[bin % BINS_PER_OCTAVE] += weight;
        } else if value.is_finite() {
            self.zeros += weight;
        }
    }

    #[inline(always)]
    fn octave(&mut self, index: usize) -> &mut [u64; BINS_PER_OCTAVE] {
        if self.octaves.is_empty() {
            self.octaves.resize(OCTAVES, None);
        }
        self.octaves[index].get_or_insert_with(|| Box::new([0; BINS_PER_OCTAVE]))
    }
}

/// The range that a quarter of the chunks reach below, and a quarter above.
fn body_of(extents: &[Range]) -> Range {
    let outermost = |end: fn(&Range) -> f32| {
        let mut ends = [0.0; SEGMENT / CHUNK];
        let ends = &mut ends[..extents.len()];
        ends.iter_mut().zip(extents).for_each(|(slot, extent)| *slot = end(extent));
        *ends.select_nth_unstable_by(extents.len() / 4, f32::total_cmp).1
    };
    Range::of(outermost(|extent| extent.min), -outermost(|extent| -extent.max))
}
