//! The refine stage: a range for every tensor, from the static table or from samples.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use super::runnable::Runnable;
use super::{Context, Optimized};
use crate::calibrate::{self, SampleRun, Statistics};
use crate::error::{Error, Result};
use crate::ir::{Network, ValueId, Wiring};
use crate::plan::{self, Adjustment, Compute, Constraints, Plan, ranges};
use crate::sample::Samples;
use crate::scheme::{Range, Scheme};
use crate::settings::{Effort, Method, Strategy};
use crate::stats::{Choice, choose_range};
use crate::transform::scaling::{self, Scaling};

/// The samples that channel scaling looks at, below `best` effort.
const SCALING_SAMPLES: usize = 128;
/// With this many samples, the range of a scaled tensor is doubled.
const FEW_SAMPLES: f32 = 8.0;

/// A network with its ranges.
pub struct Refined {
    pub(super) optimized: Optimized,
    /// The optimized network, or its form with scaled channels.
    pub(super) network: Network,
    pub(super) scaling: Scaling,
    pub(super) constraints: Constraints,
    pub(super) plan: Plan,
    pub(super) statistics: Option<Statistics>,
    /// The static table, under that strategy.
    pub(super) table: Option<BTreeMap<ValueId, Range>>,
    /// With any data: the optimized network and, if there is one, its scaled form.
    pub(super) reference: Option<Runnable>,
    pub(super) rescaled: Option<Runnable>,
    relevant: Vec<Range>,
    chosen: Mutex<BTreeMap<(ValueId, Scheme), Range>>,
}

pub fn refine(optimized: Optimized, context: &Context<'_>) -> Result<Refined> {
    refine_after(optimized, context, None)
}

/// `earlier` covers samples that are no longer at hand, measured on the optimized network.
pub fn refine_after(optimized: Optimized, context: &Context<'_>, earlier: Option<&Statistics>) -> Result<Refined> {
    let Optimized { network, settings, plan, .. } = &optimized;
    let is_static = settings.refine.strategy == Some(Strategy::Static);
    let calibration = context.calibration.filter(|_| !is_static);
    let needs_ranges = !is_static && plan.ranged_values(network).next().is_some();
    if needs_ranges && calibration.is_none() {
        let key = if settings.refine.strategy.is_some() { "refine.strategy" } else { "calibration" };
        return Err(Error::new("the activations need ranges, and there are no calibration samples")
            .at_key(key)
            .with_help(
                "add a [[calibration]] table; or, without data, write `strategy = \"static\"` under [refine], \
             or `activations = \"runtime\"` or `\"float\"` under [quantize]",
            ));
    }
    let has_data = context.calibration.or(context.evaluation).is_some();
    let mut refined = Refined {
        network: network.clone(),
        scaling: Scaling::default(),
        constraints: Constraints::default(),
        plan: plan.clone(),
        statistics: None,
        table: is_static.then(|| ranges::static_table(network, &plan.pins)),
        reference: has_data.then(|| Runnable::new(network, plan, needs_ranges)).transpose()?,
        rescaled: None,
        relevant: Vec::new(),
        chosen: Mutex::default(),
        optimized,
    };
    if let Some(samples) = calibration {
        refined.scale_channels(samples, context)?;
        let has_halves = refined.plan.nodes.values().any(|decision| decision.compute == Compute::Half);
        if needs_ranges || has_halves {
            refined.calibrate(samples, context, earlier)?;
        }
    }
    refined.keep_overflows_in_float32()?;
    Ok(refined)
}

impl Optimized {
    /// The tensors whose range method needs a histogram.
    pub fn binned(&self, network: &Network, plan: &Plan) -> BTreeSet<ValueId> {
        plan.ranged_values(network).filter(|_| self.settings.method() != Method::MinMax).collect()
    }
}

impl Refined {
    /// The float network that the plan is for, ready to run.
    pub(super) fn runnable(&self) -> Option<&Runnable> {
        self.rescaled.as_ref().or(self.reference.as_ref())
    }

    pub(super) fn plan_with(&self, constraints: &Constraints) -> Result<Plan> {
        Plan::new(&self.network, &self.optimized.settings, &self.optimized.target, constraints)
    }

    fn scale_channels(&mut self, samples: &dyn Samples, context: &Context<'_>) -> Result<()> {
        let quantize = &self.optimized.settings.quantize;
        let Some(reference) = self.reference.as_ref().filter(|r| !r.is_cut && quantize.methods().channel_scaling)
        else {
            return Ok(());
        };
        let count =
            if quantize.effort == Effort::Best { samples.count() } else { samples.count().min(SCALING_SAMPLES) };
        let pass = SampleRun { task: "Measuring channels", samples, indices: 0..count, progress: context.progress };
        let scaled = scaling::scale_channels(&self.network, &self.plan, &self.optimized.target, |axes| {
            let key = ("channels", &self.network, samples.digest(), count, axes);
            context.cache.memo(&key, || calibrate::channel_statistics(&self.network, &reference.program, axes, &pass))
        })?;
        if let Some((network, scaling)) = scaled {
            let stays_float = |&node| (node, Adjustment::to_scheme(Scheme::Float32, "channel scaling added it"));
            self.constraints.adjusted.extend(scaling.float_nodes.iter().map(stays_float));
            (self.network, self.scaling) = (network, scaling);
            self.plan = self.plan_with(&self.constraints)?;
            self.rescaled = Some(Runnable::whole(self.network.clone())?);
        }
        Ok(())
    }

    fn calibrate(&mut self, samples: &dyn Samples, context: &Context<'_>, earlier: Option<&Statistics>) -> Result<()> {
        let Some(Runnable { network, program, .. }) = self.runnable() else { return Ok(()) };
        let binned = self.optimized.binned(&self.network, &self.plan);
        let pass = SampleRun { task: "Calibrating", samples, indices: 0..samples.count(), progress: context.progress };
        let key = ("ranges", network, samples.digest(), &binned);
        let statistics = match earlier {
            Some(earlier) if self.scaling.scaled.is_empty() => earlier.clone(),
            _ => {
                let mut own = context.cache.memo(&key, || Statistics::collect(network, program, &binned, &pass))?;
                earlier.inspect(|earlier| own.adopt(earlier, |value| !self.scaling.scaled.contains_key(&value)));
                own
            }
        };
        let activations = self.network.nodes().flat_map(|node| node.input_values().chain(node.output_values()));
        let activations =
            activations.filter(|&value| self.network[value].is_f32() && self.network[value].constant.is_none());
        // Behind an operator that cannot run, overrides have supplied what the plan needs.
        let is_cut = self.reference.as_ref().is_some_and(|reference| reference.is_cut);
        let is_unmeasured =
            |value: &ValueId| statistics.extent(*value).is_none() && !self.plan.pins.contains_key(value);
        self.constraints.unmeasured = activations.filter(is_unmeasured).filter(|_| !is_cut).collect();
        if !self.constraints.unmeasured.is_empty() {
            self.plan = self.plan_with(&self.constraints)?;
        }
        let wiring = Wiring::new(&self.network);
        let relevant = |value| {
            let extent = |other| self.plan.pins.get(&other).map(|pin| pin.range).or(statistics.extent(other));
            ranges::relevant_in_sum(&self.network, &wiring, value, extent)
                .or(self.scaling.scaled.get(&value).copied())
                .unwrap_or_else(|| ranges::relevant(&self.network, &wiring, value))
        };
        self.relevant = (0..self.network.values.len()).map(ValueId).map(relevant).collect();
        self.refuse_raw_pixels(&statistics)?;
        self.statistics = Some(statistics);
        Ok(())
    }

    /// An override wins over the samples, but not one that shows they were never normalized.
    fn refuse_raw_pixels(&self, statistics: &Statistics) -> Result<()> {
        let inputs = self.network.entries.iter().flat_map(|&entry| &self.network[entry].inputs);
        for &input in inputs.filter(|_| !self.optimized.settings.accuracy.accept_anything()) {
            let Some((pin, seen)) = self.plan.pins.get(&input).zip(statistics.extent(input)) else { continue };
            if seen.min >= 0.0 && (100.0..=255.0).contains(&seen.max) && pin.range.magnitude() < 5.0 {
                let (name, Range { min, max }) = (&self.network[input].name, pin.range);
                let message =
                    format!("the samples of `{name}` look like pixels of 0..255, but its range is {min}..{max}");
                let help = "normalize the samples as the network expects (`divide`, `mean`, `std`), or write `range = [0, 255]`";
                return Err(Error::new(message).with_help(help).at_key(format!("override.{}.range", pin.index)));
            }
        }
        Ok(())
    }

    /// The interval outside which no reader can tell that a value was clipped.
    pub(super) fn relevant(&self, value: ValueId) -> Range {
        self.relevant.get(value.0).copied().unwrap_or(ranges::UNBOUNDED)
    }

    fn keep_overflows_in_float32(&mut self) -> Result<()> {
        let is_half = |node: &_| self.plan.nodes.get(node).is_some_and(|decision| decision.compute == Compute::Half);
        if !self.plan.nodes.keys().any(is_half) {
            return Ok(());
        }
        let extent =
            |value| self.plan.pins.get(&value).map(|pin| pin.range).or_else(|| self.statistics.as_ref()?.extent(value));
        let kept = plan::half::float32_nodes(&self.network, &extent).into_iter().filter(|(node, _)| is_half(node));
        self.constraints.adjusted.extend(
            kept.map(|(node, reason)| (node, Adjustment::to_scheme(Scheme::Float32, reason))).collect::<Vec<_>>(),
        );
        self.plan = self.plan_with(&self.constraints)?;
        Ok(())
    }

    /// Scaling brings every channel up to the edge of what the samples showed. If they were few, others go further.
    fn with_headroom(&self, value: ValueId, range: Range) -> Range {
        let Some((relevant, statistics)) = self.scaling.scaled.get(&value).zip(self.statistics.as_ref()) else {
            return range;
        };
        let room = (1.0 + (FEW_SAMPLES / statistics.samples as f32).powi(2)).min(3.0);
        let widened = Range::of((room * range.min).max(relevant.min), (room * range.max).min(relevant.max));
        range.union(widened)
    }

    /// The range to quantize an activation over.
    pub(super) fn range(&self, value: ValueId, scheme: Scheme) -> Range {
        if let Some(range) = self.table.as_ref().and_then(|table| table.get(&value)) {
            return *range;
        }
        let measured =
            self.statistics.as_ref().and_then(|statistics| statistics.extent(value).zip(statistics.get(value)));
        let Some((extent, statistics)) = measured else { return Range::of(0.0, 0.0) };
        let Some(histogram) = &statistics.histogram else { return self.with_headroom(value, extent) };
        if let Some(&range) = self.chosen.lock().expect("no thread panicked").get(&(value, scheme)) {
            return range;
        }
        let settings = &self.optimized.settings;
        let is_aware = settings.method() == Method::Mse && !scheme.is_16_bit_integer();
        let relevant = if is_aware { self.relevant(value) } else { ranges::UNBOUNDED };
        let choice = Choice { method: settings.method(), percentile: settings.refine.percentile, scheme, relevant };
        let range = self.with_headroom(value, choose_range(histogram, extent, &choice));
        self.chosen.lock().expect("no thread panicked").insert((value, scheme), range);
        range
    }
}
