//! The cost of a tensor's range: a wide one rounds coarsely, and a narrow one clips samples that were not seen.
//!
//! Past its last kept peak, a channel's peaks are taken to fall off exponentially. The gaps between the kept peaks
//! measure how fast, and allowing for the uncertainty of that gives a Pareto tail. So a channel that the samples
//! agree on gets little headroom, and one that fired in few of them gets much.

use itertools::{Itertools, izip};

use super::Effects;
use crate::calibrate::{KEPT_PEAKS, Peaks};
use crate::scheme::{Range, Scheme};

/// The most gaps that the other channels' evidence counts as, where all channels are alike.
const MOST_POOLED_GAPS: f32 = 40.0;
/// The gap that stands in for one that too few samples leave unseen, as a share of the peak.
const UNSEEN_GAP: f32 = 0.25;
/// A limit is sought between its least value and this many times that.
const WIDEST_HEADROOM: f32 = 64.0;
/// A channel whose rounding costs less than this share of the mean gets more room, up to this many times as much.
const SPARE_COST: f32 = 0.25;
const MOST_SPARE_ROOM: f32 = 4.0;
const BISECTIONS: usize = 12;

/// One tensor, by channel.
#[derive(Clone)]
pub struct RangeModel {
    /// The cost of rounding noise of unit variance.
    rounding: Vec<f32>,
    /// Below and above zero.
    tails: [Vec<Tail>; 2],
}

/// The peaks of one channel on one side of zero, as magnitudes.
#[derive(Clone, Copy)]
struct Tail {
    start: f32,
    length: f32,
    /// The number of gaps that `length` is the sum of. The more there are, the nearer the tail is to exponential.
    exponent: i32,
    largest: f32,
    /// No value goes further, or no reader could tell.
    bound: f32,
    /// The cost of cutting one off a sample's peak.
    effect: f32,
    /// The share of samples that pass `start`.
    share: f32,
}

fn median(mut values: Vec<f32>) -> f32 {
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f32::total_cmp).1
}

/// What the channels say of one another: how many gaps that is worth, and one gap as a share of a channel's peaks.
/// It is worth the more, the less the channels' gaps differ beyond what chance explains.
fn pooled(gaps: &[f32], levels: &[f32]) -> (f32, f32) {
    let own_gaps = (KEPT_PEAKS - 1) as f32;
    let logs = izip!(gaps, levels)
        .map(|(gaps, level)| (gaps / own_gaps / level).ln())
        .filter(|log| log.is_finite())
        .collect_vec();
    if logs.len() < KEPT_PEAKS {
        return (0.0, 0.0);
    }
    let mean = logs.iter().sum::<f32>() / logs.len() as f32;
    let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f32>() / (logs.len() - 1) as f32;
    let worth = (variance - own_gaps.recip()).max(MOST_POOLED_GAPS.recip()).recip();
    (worth.floor(), (mean + variance / 2.0).exp())
}

/// The topmost gaps over the typical one, pooled over channels. It is 1 for an exponential tail, and less for a thinner one.
fn thinning(peaks: &Peaks, side: usize) -> f32 {
    const TOP: usize = 3;
    let share = |sides: &[[f32; KEPT_PEAKS]; 2]| {
        let mean_gap = |count: usize| {
            sides[side][..count].iter().map(|peak| peak - sides[side][count]).sum::<f32>() / count as f32
        };
        Some(mean_gap(TOP) / mean_gap(KEPT_PEAKS - 1)).filter(|share| share.is_finite() && peaks.samples >= KEPT_PEAKS)
    };
    // A few channels that show nothing unusual keep one channel's luck from counting.
    let shares = peaks.channels.iter().filter_map(share).chain([1.0; 2 * KEPT_PEAKS]).collect_vec();
    shares.iter().sum::<f32>() / shares.len() as f32
}

fn steps(scheme: Scheme) -> f32 {
    let (lowest, highest) = scheme.codes();
    (highest - lowest) as f32
}

impl Tail {
    /// The expected cost of clipping a fresh sample at `limit`.
    fn cost(&self, limit: f32) -> f32 {
        let beyond = 2.0 * self.length * self.length / ((self.exponent - 1) * (self.exponent - 2)) as f32;
        match limit - self.start {
            _ if limit >= self.bound => 0.0,
            room if room >= 0.0 => self.effect * self.share * beyond * self.fading(room).powi(self.exponent - 2),
            lack => self.effect * (self.share * beyond + lack * lack),
        }
    }

    /// How fast that cost falls as a limit past `start` rises.
    fn relief(&self, limit: f32) -> f32 {
        let at_start = 2.0 * self.effect * self.share * self.length / (self.exponent - 1) as f32;
        if limit >= self.bound {
            0.0
        } else {
            at_start * self.fading((limit - self.start).max(0.0)).powi(self.exponent - 1)
        }
    }

    fn fading(&self, room: f32) -> f32 {
        self.length / (self.length + room).max(f32::MIN_POSITIVE)
    }

    /// No limit is set lower: what lies under the kept peaks is not known.
    fn least(&self) -> f32 {
        self.start.max(self.length / self.exponent as f32 / 8.0).min(self.bound)
    }
}

/// The limit from `least` upwards at which `is_too_low` ends.
fn bisect(least: f32, is_too_low: impl Fn(f32) -> bool) -> f32 {
    if least <= 0.0 || !is_too_low(least) {
        return least;
    }
    let (mut low, mut high) = (least, least * WIDEST_HEADROOM);
    for _ in 0..BISECTIONS {
        let middle = low * (high / low).sqrt();
        if is_too_low(middle) { low = middle } else { high = middle }
    }
    high
}

impl RangeModel {
    pub fn new(peaks: &Peaks, effects: &[Effects], bounds: Range) -> Option<Self> {
        (peaks.channels.len() == effects.len()).then_some(())?;
        let kept = peaks.samples.min(KEPT_PEAKS);
        let side = |side: usize, bound: f32| {
            let gaps = |peaks: &[f32; KEPT_PEAKS]| {
                let seen: f32 = peaks[..kept].iter().map(|peak| peak - peaks[kept - 1]).sum();
                seen + (KEPT_PEAKS - kept) as f32 * UNSEEN_GAP * peaks[0]
            };
            let own = peaks.channels.iter().map(|sides| gaps(&sides[side])).collect_vec();
            let levels =
                peaks.channels.iter().map(|sides| sides[side][..kept].iter().sum::<f32>() / kept as f32).collect_vec();
            let (pooled_gaps, relative_gap) = pooled(&own, &levels);
            // Fresh peaks lie as far beyond the topmost gaps as those do beyond the typical one.
            let thinning = thinning(peaks, side).powi(2);
            let roots = effects.iter().map(|effects| effects.clipping[side].sqrt()).collect_vec();
            // A channel that never fired may yet do as others do: reach as far, or matter as much, whichever is less.
            let (typical, typical_effect) =
                (median(own.clone()), median(izip!(&own, &roots).map(|(gaps, root)| gaps * root).collect()));
            let tail = |(sides, gaps, level, root): (&[[f32; KEPT_PEAKS]; 2], &f32, &f32, &f32)| Tail {
                start: sides[side][kept - 1],
                length: thinning
                    * (gaps
                        + pooled_gaps * relative_gap * level
                        + typical.min(typical_effect / root) / (KEPT_PEAKS - 1) as f32),
                exponent: KEPT_PEAKS as i32 + pooled_gaps as i32,
                largest: sides[side][0],
                bound: bound.max(0.0),
                effect: root * root,
                share: kept as f32 / (peaks.samples + 1) as f32,
            };
            izip!(&peaks.channels, &own, &levels, &roots).map(tail).collect()
        };
        let rounding = effects.iter().map(|effects| effects.rounding).collect();
        Some(Self { rounding, tails: [side(0, -bounds.min), side(1, bounds.max)] })
    }

    pub fn channels(&self) -> usize {
        self.rounding.len()
    }

    /// Each channel's tail on one side, with the factor that divides it. An infinite factor takes a channel out.
    fn scaled<'a>(&'a self, side: usize, factors: Option<&'a [f32]>) -> impl Iterator<Item = (&'a Tail, f32)> {
        let factor = move |channel: usize| factors.map_or(1.0, |factors| factors[channel]);
        self.tails[side]
            .iter()
            .enumerate()
            .map(move |(at, tail)| (tail, factor(at)))
            .filter(|(_, factor)| factor.is_finite())
    }

    /// The cost of rounding with a step of one.
    fn rounding_cost(&self, factors: Option<&[f32]>) -> f32 {
        let scaled = |(cost, factor): (&f32, &f32)| if factor.is_finite() { cost * factor * factor } else { 0.0 };
        factors.map_or_else(
            || self.rounding.iter().sum(),
            |factors| self.rounding.iter().zip(factors).map(scaled).sum::<f32>(),
        ) / 12.0
    }

    fn least_limits(&self, factors: Option<&[f32]>) -> [f32; 2] {
        [0, 1].map(|side| self.scaled(side, factors).map(|(tail, factor)| tail.least() / factor).fold(0.0, f32::max))
    }

    /// The range of least cost for the tensor once its channels are divided by `factors`.
    pub fn best(&self, scheme: Scheme, factors: Option<&[f32]>) -> Range {
        let per_width = 2.0 * self.rounding_cost(factors) / steps(scheme).powi(2);
        let relief = |side, limit: f32| {
            self.scaled(side, factors).map(|(tail, factor)| factor * tail.relief(factor * limit)).sum::<f32>()
        };
        let [below, above] = self.least_limits(factors);
        let most = |side| self.scaled(side, factors).map(|(tail, factor)| tail.bound / factor).fold(0.0, f32::max);
        let (low, high) = if scheme.is_symmetric() {
            let limit = bisect(below.max(above), |limit| relief(0, limit) + relief(1, limit) > 4.0 * limit * per_width);
            (if below > 0.0 { limit } else { 0.0 }, limit)
        } else {
            let high = bisect(above, |limit| relief(1, limit) > (limit + below) * per_width);
            (bisect(below, |limit| relief(0, limit) > (limit + high) * per_width), high)
        };
        Range::of(-low.min(most(0)), high.min(most(1)))
    }

    /// The cost of rounding to a scheme's codes over `range`, and of clipping to it.
    pub fn error(&self, scheme: Scheme, range: Range, factors: Option<&[f32]>) -> f32 {
        let span = scheme.params_of_valid(range).span();
        // An offset is a whole number of steps, which moves the ends by up to half a step.
        let step = (span.max - span.min) / steps(scheme);
        let clipping = |side, limit: f32| {
            self.scaled(side, factors).map(|(tail, factor)| tail.cost(factor * (limit + step / 2.0))).sum::<f32>()
        };
        self.rounding_cost(factors) * step * step + clipping(0, -span.min) + clipping(1, span.max)
    }

    /// The cost of 8 bits over each sample's own range, which clips nothing.
    pub fn runtime_error(&self, factors: Option<&[f32]>) -> f32 {
        let [below, above] = self.least_limits(factors);
        self.rounding_cost(factors) * ((below + above) / steps(Scheme::QAsymmU8)).powi(2)
    }

    /// For each channel, the limits below and above zero that it would choose if it had a scale of its own.
    pub fn own_limits(&self, scheme: Scheme) -> Vec<[f32; 2]> {
        let typical = self.rounding.iter().sum::<f32>() / self.channels() as f32;
        let of_channel = |channel: usize| {
            let tails = [0, 1].map(|side| &self.tails[side][channel]);
            // A channel that was zero on the few samples of the backward pass has no measured cost of rounding.
            let rounding = if self.rounding[channel] > 0.0 { self.rounding[channel] } else { typical };
            let per_width = 2.0 * rounding / 12.0 / steps(scheme).powi(2);
            [0, 1].map(|side| {
                let (tail, other) = (tails[side], tails[1 - side].least());
                bisect(tail.least(), |limit| tail.relief(limit) > (limit + other) * per_width).min(tail.bound)
            })
        };
        let mut limits = (0..self.channels()).map(of_channel).collect_vec();
        // A channel that seldom fires may fire far harder on the one input that it is tuned to, which no tail shows.
        // Its zeros round exactly, so more room costs little, and it gets what a small share of the usual cost buys.
        let cost = |limits: &[f32; 2], rounding: f32| rounding * (limits[0] + limits[1]).powi(2);
        let usual =
            izip!(&limits, &self.rounding).map(|(limits, &of)| cost(limits, of)).sum::<f32>() / limits.len() as f32;
        for (channel, limits) in limits.iter_mut().enumerate() {
            let room = (SPARE_COST * usual / cost(limits, self.rounding[channel])).sqrt();
            let room = if room.is_nan() { 1.0 } else { room.clamp(1.0, MOST_SPARE_ROOM) };
            *limits = [0, 1].map(|side| (limits[side] * room).min(self.tails[side][channel].bound));
        }
        limits
    }

    /// Each channel's cost of rounding noise of unit variance.
    pub fn rounding(&self) -> &[f32] {
        &self.rounding
    }

    /// Each channel's greatest value on the samples.
    pub fn largest(&self) -> impl Iterator<Item = f32> {
        self.tails[1].iter().map(|tail| tail.largest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNBOUNDED: Range = Range::of(f32::NEG_INFINITY, f32::INFINITY);

    /// One rectified channel whose kept peaks fall from 10 by `gap` each.
    fn model(gap: f32, samples: usize, rounding: f32, bounds: Range) -> RangeModel {
        let peaks = [[0.0; KEPT_PEAKS], std::array::from_fn(|rank| 10.0 - gap * rank as f32)];
        let effects = Effects { rounding, clipping: [1.0; 2], ..Effects::default() };
        RangeModel::new(&Peaks { channels: vec![peaks], samples, is_unusable: false }, &[effects], bounds).unwrap()
    }

    fn limit(model: &RangeModel) -> f32 {
        model.best(Scheme::QAsymmU8, None).max
    }

    #[test]
    fn headroom_grows_with_doubt_and_with_the_effect_of_clipping() {
        assert_eq!(limit(&model(0.0, 100, 1.0, UNBOUNDED)), 10.0);
        let pooled = limit(&model(0.5, 100, 1.0, UNBOUNDED));
        assert!(pooled > 15.0, "{pooled}");
        assert!(limit(&model(1.0, 100, 1.0, UNBOUNDED)) > pooled);
        assert!(limit(&model(0.5, 10, 1.0, UNBOUNDED)) > pooled);
        // In a large map, one peak is little beside the rounding of all the other elements.
        assert!(limit(&model(0.5, 100, 1e5, UNBOUNDED)) < 10.0);
        assert_eq!(limit(&model(0.5, 100, 1.0, Range::of(0.0, 12.0))), 12.0);
    }

    #[test]
    fn a_channel_that_seldom_fires_gets_spare_room() {
        let peaks = [[0.0; KEPT_PEAKS], [10.0; KEPT_PEAKS]];
        let effects = [1.0, 1.0, 1e-4].map(|rounding| Effects { rounding, clipping: [1.0; 2], ..Effects::default() });
        let peaks = Peaks { channels: vec![peaks; 3], samples: 100, is_unusable: false };
        let limits = RangeModel::new(&peaks, &effects, UNBOUNDED).unwrap().own_limits(Scheme::QAsymmU8);
        assert_eq!(limits, [[0.0, 10.0], [0.0, 10.0], [0.0, 40.0]]);
    }

    #[test]
    fn the_best_range_costs_less_than_its_neighbours() {
        for (rounding, scheme) in [(1.0, Scheme::QAsymmU8), (300.0, Scheme::QAsymmU8), (30.0, Scheme::QSymmS8)] {
            let model = model(0.5, 100, rounding, UNBOUNDED);
            let cost =
                |widening: f32| model.error(scheme, Range::of(0.0, widening * model.best(scheme, None).max), None);
            assert!(cost(1.0) < cost(0.9) && cost(1.0) < cost(1.1), "{rounding}");
        }
    }
}
