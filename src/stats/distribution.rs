//! A histogram as a continuous distribution, with running sums that answer each question in logarithmic time.
//!
//! Values are taken to be spread evenly over their bin, so every answer is continuous in its argument.

use super::{Histogram, clamp};
use crate::scheme::Range;

/// A range that contains zero, as the distances of its ends from zero.
#[derive(Debug, Clone, Copy)]
pub(super) struct Reach {
    pub below: f64,
    pub above: f64,
}

impl Reach {
    pub fn width(self) -> f64 {
        self.below + self.above
    }
}

/// A tensor's values, by sign.
pub(super) struct Distribution {
    pub negative: Side,
    pub positive: Side,
    zeros: f64,
}

impl Distribution {
    /// The histogram's values, clamped to `bounds`.
    pub fn new(histogram: &Histogram, bounds: Range) -> Self {
        let (mut negative, mut positive, mut zeros) = (Vec::new(), Vec::new(), 0.0);
        for (bin, count) in histogram.bins() {
            let Range { min, max } = clamp(bin, bounds);
            let (min, max, count) = (f64::from(min), f64::from(max), count as f64);
            if max > 0.0 {
                positive.push(Bin { inner: min, outer: max, count });
            } else if min < 0.0 {
                negative.push(Bin { inner: -max, outer: -min, count });
            } else {
                zeros += count;
            }
        }
        negative.reverse();
        Self { negative: Side::new(negative), positive: Side::new(positive), zeros }
    }

    pub fn nonzero(&self) -> f64 {
        self.negative.count() + self.positive.count()
    }

    pub fn total(&self) -> f64 {
        self.nonzero() + self.zeros
    }

    /// The reach of all values.
    pub fn reach(&self) -> Reach {
        self.reach_without(0.0)
    }

    /// The reach that leaves out `count` values at either end.
    pub fn reach_without(&self, count: f64) -> Reach {
        Reach { below: self.negative.end_without(count), above: self.positive.end_without(count) }
    }
}

#[derive(Clone, Copy)]
struct Bin {
    inner: f64,
    outer: f64,
    count: f64,
}

impl Bin {
    /// The parts up to and beyond `cut`, which is less than the outer edge.
    fn split(self, cut: f64) -> [Moments; 2] {
        if cut <= self.inner {
            return [Moments::default(), self.moments()];
        }
        let within = self.count * (cut - self.inner) / (self.outer - self.inner);
        [Self { outer: cut, count: within, ..self }, Self { inner: cut, count: self.count - within, ..self }]
            .map(Self::moments)
    }

    fn moments(self) -> Moments {
        let Self { inner, outer, count } = self;
        let squares = count * (inner * inner + inner * outer + outer * outer) / 3.0;
        Moments { count, sum: count * (inner + outer) / 2.0, squares }
    }
}

/// How many magnitudes there are, their sum, and the sum of their squares.
#[derive(Clone, Copy, Default)]
pub(super) struct Moments {
    pub count: f64,
    pub sum: f64,
    pub squares: f64,
}

impl std::ops::Add for Moments {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, sum: self.sum + other.sum, squares: self.squares + other.squares }
    }
}

/// The magnitudes of the values of one sign.
pub(super) struct Side {
    /// From zero outwards.
    bins: Vec<Bin>,
    /// Of the bins before each index. Kept apart from `from`, as subtracting from a total would lose the small values.
    before: Vec<Moments>,
    /// Of the bins from each index on.
    from: Vec<Moments>,
}

impl Side {
    fn new(bins: Vec<Bin>) -> Self {
        let mut before = vec![Moments::default(); bins.len() + 1];
        let mut from = before.clone();
        for (rising, falling) in (0..bins.len()).zip((0..bins.len()).rev()) {
            before[rising + 1] = before[rising] + bins[rising].moments();
            from[falling] = from[falling + 1] + bins[falling].moments();
        }
        Self { bins, before, from }
    }

    pub fn count(&self) -> f64 {
        self.from[0].count
    }

    /// The magnitudes up to `cut`, and those beyond it.
    pub fn split(&self, cut: f64) -> [Moments; 2] {
        let index = self.bins.partition_point(|bin| bin.outer <= cut);
        match self.bins.get(index).map(|bin| bin.split(cut)) {
            Some([within, beyond]) => [self.before[index] + within, self.from[index + 1] + beyond],
            None => [self.before[index], Moments::default()],
        }
    }

    /// The magnitude that `count` values exceed, or zero if there are no more than that.
    fn end_without(&self, count: f64) -> f64 {
        let Some(index) = self.from.partition_point(|moments| moments.count > count.max(0.0)).checked_sub(1) else {
            return 0.0;
        };
        let bin = self.bins[index];
        bin.outer - (bin.outer - bin.inner) * (count - self.from[index + 1].count) / bin.count
    }
}
