//! The largest peaks of each channel, one peak a sample. They show how far the next sample may reach.

use fearless_simd::{Level, Simd, dispatch};
use fearless_simd_macros::simd;
use itertools::izip;
use serde::{Deserialize, Serialize};

use crate::scheme::Range;
use crate::tensor::{ChannelAxis, View};

/// Enough to estimate a tail's length, and few enough to lie in the tail.
pub const KEPT_PEAKS: usize = 8;
/// Rows narrower than this are taken several at a time, to fill a vector register.
const LANES: usize = 16;

/// One activation, channel by channel. Merging is exact, so the order of samples does not matter.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Peaks {
    /// How far samples reached below and above zero, the furthest first.
    pub channels: Vec<[[f32; KEPT_PEAKS]; 2]>,
    pub samples: usize,
    /// The samples disagreed on the number of channels, or held infinities.
    pub is_unusable: bool,
}

/// One sample's least and greatest value in each channel, so far.
#[derive(Clone, Default)]
pub(super) struct Tally {
    mins: Vec<f32>,
    maxes: Vec<f32>,
    is_ragged: bool,
}

impl Tally {
    pub fn add(&mut self, part: View<'_>, axis: ChannelAxis) {
        let (channels, run) = part.channel_layout(axis);
        if self.mins.is_empty() {
            (self.mins, self.maxes) = (vec![0.0; channels], vec![0.0; channels]);
        }
        self.is_ragged |= channels != self.mins.len();
        if self.is_ragged {
            return;
        }
        if run == 1 && part.offset.is_multiple_of(channels) && part.data.len().is_multiple_of(channels) {
            return widen(part.data, &mut self.mins, &mut self.maxes);
        }
        let (head, rest) = part.data.split_at(part.data.len().min(part.offset.next_multiple_of(run) - part.offset));
        let runs = (!head.is_empty()).then_some(head).into_iter().chain(rest.chunks(run));
        for (values, index) in runs.zip(part.offset / run..) {
            let channel = index % channels;
            widen(values, &mut self.mins[channel..=channel], &mut self.maxes[channel..=channel]);
        }
    }

    /// A tensor that counts as one channel.
    pub fn of_extent(extent: Range) -> Self {
        Self { mins: vec![extent.min.min(0.0)], maxes: vec![extent.max.max(0.0)], is_ragged: false }
    }
}

/// The least and the greatest value in each channel of some rows, zero included.
pub fn extremes(rows: &[f32], channels: usize) -> [Vec<f32>; 2] {
    let (mut mins, mut maxes) = (vec![0.0; channels], vec![0.0; channels]);
    widen(rows, &mut mins, &mut maxes);
    [mins, maxes]
}

fn widen(rows: &[f32], mins: &mut [f32], maxes: &mut [f32]) {
    let channels = mins.len();
    if channels >= LANES || rows.len() < 4 * LANES * channels {
        return dispatch!(Level::new(), simd => widen_lanes(simd, rows, mins, maxes));
    }
    let [wide_mins, wide_maxes] = extremes(rows, channels * LANES);
    widen(&wide_mins, mins, maxes);
    widen(&wide_maxes, mins, maxes);
}

#[simd]
fn widen_lanes<S: Simd>(_: S, rows: &[f32], mins: &mut [f32], maxes: &mut [f32]) {
    for row in rows.chunks(mins.len()) {
        for (&x, min, max) in izip!(row, &mut *mins, &mut *maxes) {
            *min = if x < *min { x } else { *min };
            *max = if x > *max { x } else { *max };
        }
    }
}

impl Peaks {
    pub(super) fn add(&mut self, tally: &Tally) {
        if tally.mins.is_empty() || !self.admit(tally.mins.len(), 1, tally.is_ragged) {
            return;
        }
        for ([below, above], min, max) in izip!(&mut self.channels, &tally.mins, &tally.maxes) {
            self.is_unusable |= !(min.is_finite() && max.is_finite());
            insert(below, -min);
            insert(above, *max);
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        if other.samples > 0 && self.admit(other.channels.len(), other.samples, other.is_unusable) {
            for (ours, theirs) in self.channels.iter_mut().flatten().zip(other.channels.iter().flatten()) {
                theirs.iter().for_each(|&peak| insert(ours, peak));
            }
        }
    }

    /// Counts further samples, and says whether their peaks are of use.
    fn admit(&mut self, channels: usize, samples: usize, is_unusable: bool) -> bool {
        if self.samples == 0 {
            self.channels = vec![Default::default(); channels];
        }
        self.samples += samples;
        self.is_unusable |= is_unusable || channels != self.channels.len();
        !self.is_unusable
    }

    /// Each channel's extent, zero included.
    pub fn extents(&self) -> impl Iterator<Item = Range> {
        self.channels.iter().map(|[below, above]| Range::of(-below[0], above[0]))
    }
}

fn insert(peaks: &mut [f32; KEPT_PEAKS], peak: f32) {
    if peak > peaks[KEPT_PEAKS - 1] {
        let position = peaks.partition_point(|&kept| kept >= peak);
        peaks[position..].rotate_right(1);
        peaks[position] = peak;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_in_either_layout_give_each_channels_extent() {
        let data: Vec<_> = (0..600).map(|at| (at as f32 - 100.0) * if at % 2 == 0 { 1.0 } else { 0.5 }).collect();
        for (channels_last, expected) in
            [(false, [(-100.0, 198.0), (0.0, 498.0)]), (true, [(-100.0, 498.0), (-49.5, 249.5)])]
        {
            let mut tally = Tally::default();
            for (offset, end) in [(0, 250), (250, 600)] {
                let part = View { shape: &[1, 2, 300], channels_last, offset, data: &data[offset..end] };
                tally.add(part, ChannelAxis::Second);
            }
            let mut peaks = Peaks::default();
            peaks.add(&tally);
            assert_eq!(peaks.extents().map(|extent| (extent.min, extent.max)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn merging_keeps_the_furthest_peaks_whatever_the_order() {
        let of = |values: &[f32]| {
            let mut peaks = Peaks::default();
            values.iter().for_each(|&x| peaks.add(&Tally::of_extent(Range::of(x, x))));
            peaks
        };
        let mut merged = of(&[3.0, 9.0, 1.0, 7.0, 5.0]);
        merged.merge(&of(&[10.0, 2.0, 8.0, 4.0, 6.0, -2.0]));
        assert_eq!(merged.channels[0][1], [10.0, 9.0, 8.0, 7.0, 6.0, 5.0, 4.0, 3.0]);
        assert_eq!((merged.channels[0][0][0], merged.samples), (2.0, 11));
    }
}
