//! Chooses each activation's range, by the method that the settings name.

use std::collections::BTreeMap;

use itertools::Itertools;
use rayon::prelude::*;

use super::refine::{Fold, Refined};
use crate::calibrate::{Runnable, Statistics};
use crate::error::Result;
use crate::ir::{ValueId, Wiring};
use crate::plan::ranges;
use crate::recipe::Planned;
use crate::scheme::{Range, Scheme};
use crate::settings::Method;
use crate::stats::{Choice, choose_range};
use crate::transform::Transformed;

pub type Ranges = BTreeMap<(ValueId, Scheme), Range>;

/// The extent of a value of a transformed network, from the statistics of the network before.
pub fn extent(statistics: &Statistics, transformed: &Transformed, value: ValueId) -> Option<Range> {
    let (origin, factors) = transformed.origin(value);
    let Some(factors) = factors else { return statistics.extent(origin) };
    let channels = statistics.peaks(origin)?.extents().zip(factors);
    channels.map(|(extent, factor)| Range::of(extent.min / factor, extent.max / factor)).reduce(Range::union)
}

impl Refined<'_> {
    /// From a fold's tuning samples. `scaled` runs the planned network, if that is not the optimized one.
    pub(super) fn ranges(&self, fold: &Fold<'_>, planned: &Planned, scaled: Option<&Runnable>) -> Result<Ranges> {
        let (settings, transformed) = (&self.optimized.settings, &planned.transformed);
        let (method, network, wiring) = (settings.method(), &transformed.network, Wiring::new(&transformed.network));
        let by_sensitivity = method == Method::Sensitivity && self.uses_sensitivities();
        let sensitivities = if by_sensitivity { self.sensitivities(fold)? } else { None };
        // Histograms cannot be scaled channel by channel, so they are measured again.
        let again = match scaled.zip(fold.tuning.as_ref().zip(self.judge.as_ref())) {
            Some((scaled, (samples, judge))) if !matches!(method, Method::MinMax | Method::Sensitivity) => {
                let wanted = crate::calibrate::Wanted { axes: None, ..self.wanted(&planned.plan, judge.padding) };
                Some(Statistics::collect(scaled, &wanted, &self.run("Calibrating", samples.clone()), &|_, _| ())?)
            }
            _ => None,
        };
        let seen = |value| {
            [&fold.statistics, &self.covering]
                .into_iter()
                .flatten()
                .find_map(|statistics| extent(statistics, transformed, value))
        };
        let relevant = |value| {
            ranges::relevant_in_sum(network, &wiring, value, seen)
                .unwrap_or_else(|| ranges::relevant(network, &wiring, value))
        };
        let choose = |&(value, scheme): &(ValueId, Scheme)| {
            let (origin, factors) = transformed.origin(value);
            if let Some(table) = &self.table {
                return table.get(&value).copied();
            }
            if let Some(model) = sensitivities.and_then(|sensitivities| sensitivities.range(origin)) {
                // A value that was restored for a gate has no other reader, and a clamp is not scaled with its input.
                let bounds = if origin != value && factors.is_none() {
                    relevant(value)
                } else {
                    ranges::attainable(network, &wiring, value)
                };
                let best = model.best(scheme, factors);
                return Some(Range::of(best.min.max(bounds.min.min(0.0)), best.max.min(bounds.max.max(0.0))));
            }
            let Some(histogram) = again
                .as_ref()
                .or(fold.statistics.as_ref())?
                .get(value)
                .and_then(|statistics| statistics.histogram.as_ref())
            else {
                return seen(value);
            };
            let is_aware = matches!(method, Method::Mse | Method::Sensitivity) && !scheme.is_16_bit_integer();
            let relevant = if is_aware { relevant(value) } else { ranges::UNBOUNDED };
            Some(choose_range(
                histogram,
                seen(value)?,
                &Choice { method, percentile: settings.refine.percentile, scheme, relevant },
            ))
        };
        let keys = planned.ranged().collect_vec();
        Ok(keys.par_iter().map(|key| (*key, choose(key).unwrap_or(Range::of(0.0, 0.0)))).collect())
    }

    /// Plain min/max ranges cover the held-out samples too, in the end. Returns the most that a range grew by.
    pub(super) fn cover_all_samples(&self, planned: &Planned, ranges: &mut Ranges) -> f32 {
        let is_plain = self.table.is_none() && self.optimized.settings.method() == Method::MinMax;
        let Some(covering) = self.covering.as_ref().filter(|_| is_plain) else { return 1.0 };
        let width = |range: Range| range.max.max(0.0) - range.min.min(0.0);
        let widen = |((value, _), range): (&(ValueId, Scheme), &mut Range)| {
            let before = width(*range);
            *range = extent(covering, &planned.transformed, *value).unwrap_or(*range);
            width(*range) / before
        };
        ranges.iter_mut().map(widen).fold(1.0, f32::max)
    }
}
