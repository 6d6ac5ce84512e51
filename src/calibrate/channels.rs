//! Statistics of each channel of some activations.

use std::collections::BTreeMap;

use fearless_simd::{Level, Simd, dispatch};
use fearless_simd_macros::simd;
use serde::{Deserialize, Serialize};

use super::{SampleRun, Tokens, observe};
use crate::error::Result;
use crate::exec::{Observer, Program};
use crate::ir::{Network, ValueId};
use crate::plan::ranges;
use crate::sample::Sample;
use crate::scheme::Range;
use crate::tensor::{ChannelAxis, View};

/// A token whose largest value is more than this many times the median token's is not an ordinary one.
const ORDINARY_PEAK: f32 = 2.0;

/// A reach seen in one sample is widened by this many times itself, and less as more samples confirm it.
const WIDENING: f32 = 4.0;
/// A channel that fired in no more samples than this is taken to reach as far as an ordinary one.
const FEW_FIRINGS: f32 = 5.5;
/// A maximum that this many samples share in is still doubled to be safe.
const CONFIRMING: f32 = 32.0;

/// One activation, channel by channel.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Channels {
    pub rank: usize,
    channels: Vec<Channel>,
    count: f64,
    samples: f64,
    /// The samples disagreed on the channel count, or held values that are not finite.
    spoilt: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Channel {
    extent: Range,
    /// Sums over samples of the fourth power of the sample's reach below and above zero.
    peaks: [f64; 2],
    /// The sum over samples of the square of the sample's magnitude.
    magnitudes: f64,
    sum: f64,
    squares: f64,
}

/// One sample's minima, maxima, sums and sums of squares.
#[derive(Default)]
struct Tally {
    columns: [Vec<f32>; 4],
    rank: usize,
    elements: usize,
}

struct Collector<'a> {
    axes: &'a BTreeMap<ValueId, ChannelAxis>,
    tallies: BTreeMap<ValueId, Tally>,
    tokens: Tokens,
}

/// Leaves out values whose statistics are of no use.
pub fn channel_statistics(
    network: &Network,
    program: &Program,
    axes: &BTreeMap<ValueId, ChannelAxis>,
    pass: &SampleRun<'_>,
) -> Result<BTreeMap<ValueId, Channels>> {
    let of_group = |_, samples: &[Sample]| {
        let collector = |sample| Collector { axes, tallies: BTreeMap::new(), tokens: Tokens::of(network, sample) };
        let mut collectors: Vec<_> = samples.iter().map(collector).collect();
        observe(program, samples, &mut collectors)?;
        Ok(collectors)
    };
    let mut all = BTreeMap::<ValueId, Channels>::new();
    pass.run(program.group_size(), of_group, |collector| {
        collector.tallies.into_iter().for_each(|(value, tally)| all.entry(value).or_default().add(&tally));
    })?;
    all.retain(|_, channels| !channels.spoilt);
    Ok(all)
}

impl Channels {
    fn add(&mut self, tally: &Tally) {
        let [mins, maxes, sums, squares] = &tally.columns;
        if self.samples == 0.0 {
            let empty = Channel { extent: Range::EMPTY, peaks: [0.0; 2], magnitudes: 0.0, sum: 0.0, squares: 0.0 };
            (self.channels, self.rank) = (vec![empty; mins.len()], tally.rank);
        }
        self.spoilt |= mins.len() != self.channels.len() || !squares.iter().all(|sum| sum.is_finite());
        self.count += (tally.elements / mins.len()) as f64;
        self.samples += 1.0;
        for (index, channel) in self.channels.iter_mut().enumerate().take(mins.len()) {
            channel.extent = channel.extent.union(Range::of(mins[index], maxes[index]));
            channel.peaks[0] += f64::from(mins[index].min(0.0)).powi(4);
            channel.peaks[1] += f64::from(maxes[index].max(0.0)).powi(4);
            channel.magnitudes += f64::from(Range::of(mins[index], maxes[index]).magnitude()).powi(2);
            channel.sum += f64::from(sums[index]);
            channel.squares += f64::from(squares[index]);
        }
    }

    pub fn count(&self) -> usize {
        self.channels.len()
    }

    pub fn extents(&self) -> impl Iterator<Item = Range> {
        self.channels.iter().map(|channel| channel.extent)
    }

    /// How far each channel may be expected to reach in a demanding sample.
    ///
    /// A channel that fired in only a few samples can do anything in the next, so its estimate is drawn
    /// up towards that of an ordinary channel.
    pub fn reaches(&self) -> Vec<Range> {
        let typical = |peaks: f64| (peaks / self.samples).sqrt().sqrt() as f32;
        let seen = |channel: &Channel| Range::of(-typical(channel.peaks[0]), typical(channel.peaks[1]));
        let mut magnitudes: Vec<_> = self.channels.iter().map(|channel| seen(channel).magnitude()).collect();
        let middle = magnitudes.len() / 2;
        let ordinary = *magnitudes.select_nth_unstable_by(middle, f32::total_cmp).1;
        let expected = |channel: &Channel| {
            let firing = channel.firings();
            let (seen, widening) = (seen(channel), 1.0 + WIDENING / firing.sqrt());
            let least = ordinary * (FEW_FIRINGS / firing).powi(2).min(1.0);
            Range::of(seen.min * widening, (seen.max * widening).max(least))
        };
        self.channels.iter().map(expected).collect()
    }

    /// What each channel is very unlikely to exceed: far more than was seen, unless many samples agree on that.
    pub fn safe_maxima(&self) -> impl Iterator<Item = f32> {
        let safe = |(channel, reach): (&Channel, Range)| {
            channel.extent.max.max(reach.max) * (1.0 + CONFIRMING / channel.firings())
        };
        self.channels.iter().zip(self.reaches()).map(safe)
    }

    /// The share of samples in which the median channel fires, beyond the few that chance would give it.
    pub fn steadiness(&self) -> f32 {
        let mut shares: Vec<_> = self
            .channels
            .iter()
            .filter(|c| c.magnitudes > 0.0)
            .map(|channel| (channel.firings() - FEW_FIRINGS) / self.samples as f32)
            .collect();
        shares.sort_by(f32::total_cmp);
        shares.get(shares.len() / 2).copied().unwrap_or(1.0)
    }

    pub fn variances(&self) -> impl Iterator<Item = f32> {
        self.channels
            .iter()
            .map(|channel| (channel.squares / self.count - (channel.sum / self.count).powi(2)).max(0.0) as f32)
    }
}

impl Channel {
    /// How many samples effectively share in its largest values.
    fn firings(&self) -> f32 {
        (self.magnitudes.powi(2) / (self.peaks[0] + self.peaks[1])).max(1.0) as f32
    }
}

impl Observer for Collector<'_> {
    fn wants(&self, value: ValueId) -> bool {
        self.axes.contains_key(&value)
    }

    fn observe(&mut self, value: ValueId, part: View<'_>) {
        let (channels, run) = part.channel_layout(self.axes[&value]);
        if part.data.is_empty() {
            return;
        }
        let tally = self.tallies.entry(value).or_insert_with(|| Tally {
            columns: [f32::INFINITY, f32::NEG_INFINITY, 0.0, 0.0].map(|start| vec![start; channels]),
            rank: part.shape.len(),
            elements: 0,
        });
        let is_sequence = part.shape.len() <= 3 && self.axes[&value] == ChannelAxis::Last;
        self.tokens.each_real(part, |real| {
            if run == 1 && real.offset.is_multiple_of(channels) && real.data.len().is_multiple_of(channels) {
                return if is_sequence { tally.add_tokens(real.data) } else { tally.add_rows(real.data, 1.0) };
            }
            tally.elements += real.data.len();
            let [mins, maxes, sums, squares] = &mut tally.columns;
            for (position, &x) in (real.offset..).zip(real.data) {
                let channel = position / run % mins.len();
                (mins[channel], maxes[channel]) = (mins[channel].min(x), maxes[channel].max(x));
                sums[channel] += x;
                squares[channel] += x * x;
            }
        });
    }
}

impl Tally {
    fn add_rows(&mut self, rows: &[f32], weight: f32) {
        self.elements += if weight > 0.0 { rows.len() } else { 0 };
        dispatch!(Level::new(), simd => add_rows(simd, rows, weight, &mut self.columns));
    }

    /// A transformer parks huge values on a few tokens. They set the ranges, but would also hide the
    /// variance of all the other tokens, which is the signal that rounding must not drown.
    fn add_tokens(&mut self, rows: &[f32]) {
        let rows = rows.chunks_exact(self.columns[0].len());
        let peaks: Vec<_> = rows.map(|row| (row, ranges::of_values(row).magnitude())).collect();
        let mut sorted: Vec<_> = peaks.iter().map(|(_, peak)| *peak).collect();
        sorted.sort_by(f32::total_cmp);
        let most = sorted.get(sorted.len() / 2).map_or(0.0, |median| ORDINARY_PEAK * median);
        peaks.into_iter().for_each(|(row, peak)| self.add_rows(row, f32::from(peak <= most)));
    }
}

#[simd]
fn add_rows<S: Simd>(_: S, rows: &[f32], weight: f32, [mins, maxes, sums, squares]: &mut [Vec<f32>; 4]) {
    for row in rows.chunks_exact(mins.len()) {
        for (&x, min, max, sum, square) in itertools::izip!(row, &mut *mins, &mut *maxes, &mut *sums, &mut *squares) {
            *min = if x < *min { x } else { *min };
            *max = if x > *max { x } else { *max };
            *sum += weight * x;
            *square += weight * x * x;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One channel, with these values in as many samples.
    fn seen(values: impl IntoIterator<Item = f32>) -> Channels {
        let mut channels = Channels::default();
        for x in values {
            channels.add(&Tally { columns: [x, x, x, x * x].map(|x| vec![x]), rank: 2, elements: 1 });
        }
        channels
    }

    #[test]
    fn only_many_samples_that_agree_make_a_channel_steady_and_its_maximum_safe() {
        let (many, few, rare) = (seen([1.0; 128]), seen([1.0; 3]), seen((0..128).map(|at| f32::from(at < 3))));
        let safe = |channels: &Channels| channels.safe_maxima().next().unwrap();
        assert!(many.steadiness() > 0.9 && (1.0..2.0).contains(&safe(&many)));
        for doubtful in [few, rare] {
            assert!(doubtful.steadiness() <= 0.0 && safe(&doubtful) > 10.0);
        }
    }
}
