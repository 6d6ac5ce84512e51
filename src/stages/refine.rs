//! The refine stage: divides the samples, and measures the float network on them.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use itertools::Itertools;

use super::{Context, Optimized};
use crate::calibrate::{Axes, Cut, Padding, Runnable, SampleRun, Statistics, Wanted, channel_axes};
use crate::cost::Sizes;
use crate::error::{Error, Result};
use crate::evaluate::{self, Judge, Reference, SampleSource, Split};
use crate::ir::ValueId;
use crate::plan::{self, Adjustment, Compute, Constraints, Plan, ranges};
use crate::sample::{Place, Samples, Subset};
use crate::scheme::{Range, Scheme};
use crate::sensitivity::{GradientSums, Gradients, Sensitivities};
use crate::settings::{Effort, Method, OutputKind};
use crate::unroll;

/// The samples of the backward pass, below `best` effort and at it.
const GRADIENT_SAMPLES: [usize; 2] = [32, 64];
/// Where no activation needs a range, this many samples tell sizes and sensitivities.
const SURVEYED_SAMPLES: usize = 32;

/// A network and what the samples showed of it.
pub struct Refined<'a> {
    pub(super) optimized: Optimized,
    pub(super) context: Context<'a>,
    pub(super) cut: Cut,
    pub(super) axes: Axes,
    /// Where the network has a state, these are the recorded steps.
    pub(super) calibration: Option<Subset<'a>>,
    /// `None` without any samples.
    pub(super) judge: Option<Judge>,
    /// What the network that is written is tuned and judged on.
    pub(super) whole: Fold<'a>,
    /// For cross-validation.
    pub(super) folds: Vec<Fold<'a>>,
    /// Of each fold's judging samples. Every fold is tuned on those of the others, so each sample runs only once.
    part_gradients: OnceLock<Vec<GradientSums>>,
    pub(super) source: SampleSource,
    /// Of all calibration samples, those held out included.
    pub(super) covering: Option<Statistics>,
    pub(super) sizes: Option<Sizes>,
    /// What the user's metric gives the float network.
    pub(super) float_score: OnceLock<f64>,
    /// Those that hold before any search.
    pub(super) constraints: Constraints,
    /// The static table, under that strategy.
    pub(super) table: Option<BTreeMap<ValueId, Range>>,
}

/// Samples that tune a network, and others that judge it.
#[derive(Default)]
pub(super) struct Fold<'a> {
    pub tuning: Option<Subset<'a>>,
    pub judging: Option<Subset<'a>>,
    /// Of the tuning samples.
    pub statistics: Option<Statistics>,
    sensitivities: OnceLock<Sensitivities>,
}

pub fn refine<'a>(optimized: Optimized, context: Context<'a>) -> Result<Refined<'a>> {
    super::task_metric::validate(&optimized, &context)?;
    let Optimized { network, settings, plan, .. } = &optimized;
    let needs_ranges = !optimized.is_static() && plan.ranged_values(network).next().is_some();
    if needs_ranges && context.calibration.is_none() {
        let key = if settings.refine.strategy.is_some() { "refine.strategy" } else { "calibration" };
        return Err(Error::new("the activations need ranges, and there are no calibration samples")
            .at_key(key)
            .with_help(
                "add a [[calibration]] table; or, without data, write `strategy = \"static\"` under [refine], \
             or `activations = \"runtime\"` or `\"float\"` under [quantize]",
            ));
    }
    let (methods, has_halves) =
        (settings.quantize.methods(), plan.nodes.values().any(|decision| decision.compute == Compute::Half));
    let covers_all = needs_ranges || has_halves && !optimized.is_static();
    let corrects =
        !plan.layers.is_empty() && (methods.channel_scaling || methods.bias_correction || methods.changes_weights());
    let tunes = needs_ranges || corrects && !optimized.is_static();
    // At `fast`, all that is asked of the held-out samples is to show ruin.
    let has_limits = optimized.rules.values().any(|rule| rule.limits.are_set() && !rule.limits.accept_anything());
    let one_in = if settings.quantize.effort == Effort::Fast && !has_limits { 8 } else { 4 };
    let (float, cut) = match context.calibration.or(context.evaluation) {
        Some(samples) => {
            let (mut float, mut cut) = runnable(&optimized, context.metric.is_some())?;
            cut.extend_by_trial(network, &mut float, samples)?;
            (Some(float), cut)
        }
        None => Default::default(),
    };
    let as_steps = |samples: &'a dyn Samples| match float
        .as_ref()
        .filter(|_| unroll::is_needed(&optimized.states, samples))
    {
        Some(float) => {
            let run =
                SampleRun { task: "Following sequences", samples: Subset::whole(samples), progress: context.progress };
            unroll::unroll(float, &optimized.states, &run)
        }
        None => Ok(Subset::whole(samples)),
    };
    let (calibration, evaluation) =
        (context.calibration.map(as_steps).transpose()?, context.evaluation.map(as_steps).transpose()?);
    let samples = calibration.clone().or(evaluation.clone());
    let split = Split::new(calibration.clone(), evaluation, tunes, one_in)?;
    if !split.is_measured() {
        evaluate::refuse_unmeasured(&optimized.rules, &[])?;
    }
    let fold = |tuning, judging| Fold { tuning, judging, ..Fold::default() };
    let mut refined = Refined {
        context,
        cut,
        calibration,
        part_gradients: OnceLock::new(),
        axes: channel_axes(network),
        judge: None,
        whole: fold(split.tuning.filter(|_| tunes || covers_all), split.judging),
        folds: split.folds.into_iter().map(|(tuning, judging)| fold(Some(tuning), Some(judging))).collect(),
        source: split.source,
        covering: None,
        sizes: None,
        float_score: OnceLock::new(),
        constraints: Constraints::default(),
        table: optimized.is_static().then(|| ranges::static_table(network, &plan.pins)),
        optimized,
    };
    if let Some((float, samples)) = float.zip(samples) {
        refined.measure(float, &samples.drawn(), covers_all)?;
    }
    refined.constrain()?;
    refined.constraints = refined.speed_up_prompts(refined.widen_sensitive_layers(refined.constraints.clone())?)?;
    Ok(refined)
}

/// The part of the network that can be executed. Fails if ranges are needed behind it.
fn runnable(optimized: &Optimized, returns_all: bool) -> Result<(Runnable, Cut)> {
    let network = &optimized.network;
    // Attention maps can be far larger than the rest. Only the last outputs can go, since the others are known by position.
    let is_unused = |output: &&ValueId| {
        !returns_all
            && optimized.rules[output].kind == Some(OutputKind::Ignored)
            && !optimized.states.outputs(network).contains(*output)
    };
    let mut whole = Cut::default();
    whole.unused_outputs = network.main().outputs.iter().skip(1).rev().take_while(is_unused).count();
    if let Ok(float) = Runnable::new(network, &whole) {
        return Ok((float, whole));
    }
    let cut = Cut::of(network);
    let missing = optimized.ranges_behind(&cut);
    let Some(refusal) = cut.refusal.clone().filter(|_| !missing.is_empty()) else {
        return Ok((Runnable::new(network, &cut).map_err(|error| error.at_key("network.path"))?, cut));
    };
    let names = missing.iter().take(8).map(|&value| format!("`{}`", network[value].name)).join(", ");
    Err(refusal.with_help(format!(
        "calibration has to run the network; these need not:\n\
         - the static strategy: `strategy = \"static\"` under [refine]\n\
         - weights only: `activations = \"float\"` under [quantize]\n\
         - a range override for each quantized tensor behind the operator: {names}"
    )))
}

impl<'a> Refined<'a> {
    pub(super) fn run<'b>(&'b self, task: &'b str, samples: Subset<'b>) -> SampleRun<'b> {
        SampleRun { task, samples, progress: self.context.progress }
    }

    pub(super) fn plan_with(&self, constraints: &Constraints) -> Result<Plan> {
        Plan::new(&self.optimized.network, &self.optimized.settings, &self.optimized.target, constraints)
    }

    /// Whether ranges or channel scaling go by sensitivities, so that they are measured in any case.
    pub(super) fn uses_sensitivities(&self) -> bool {
        let settings = &self.optimized.settings;
        self.whole.tuning.is_some()
            && self.table.is_none()
            && (settings.method() == Method::Sensitivity || settings.quantize.methods().channel_scaling)
    }

    fn measure(&mut self, float: Runnable, samples: &Subset<'a>, covers_all: bool) -> Result<()> {
        let network = &self.optimized.network;
        let padding = Padding::find(&float, samples)?;
        let reference = Reference::new(float);
        let wanted = self.wanted(&self.optimized.plan, padding);
        let collect = |samples: &Subset<'_>, is_judging: bool| {
            let samples = samples.first(if covers_all { usize::MAX } else { SURVEYED_SAMPLES });
            let keep = |index, outputs| _ = is_judging.then(|| reference.keep(&samples, index, outputs));
            let key = ("statistics", &reference.float.network, samples.digest(), &wanted);
            self.context.cache.memo(&key, || {
                Statistics::collect(&reference.float, &wanted, &self.run("Calibrating", samples.clone()), &keep)
            })
        };
        let parts = self.folds.iter().filter_map(|fold| Some(collect(&fold.judging.as_ref()?.drawn(), true)));
        let parts: Vec<_> = parts.try_collect()?;
        let without = |left_out: usize| {
            let mut merged = Statistics::default();
            parts.iter().enumerate().filter(|(at, _)| *at != left_out).for_each(|(_, part)| merged.merge(part));
            Some(merged)
        };
        let whole = match &self.whole.tuning {
            Some(tuning) if parts.is_empty() => Some(collect(tuning, false)?),
            Some(_) => without(parts.len()),
            None => None,
        };
        let statistics = [whole].into_iter().chain((0..parts.len()).map(without)).collect_vec();
        let mut covering = statistics[0].clone();
        let is_set_aside = self.whole.tuning.as_ref().is_some_and(|tuning| tuning.count() < samples.count());
        if let Some((covering, held_out)) = covering.as_mut().zip(self.whole.judging.as_ref()).filter(|_| is_set_aside)
        {
            covering.merge(&collect(&held_out.drawn(), true)?);
        }
        // A decoder's speed is that of its cached steps.
        let steps = self.calibration.as_ref().filter(|_| self.optimized.states.is_cache);
        let cached = steps.map(|all| all.select((0..all.count()).filter(|&at| all.place(at) == Place::Next).take(2)));
        let surveyed = match (cached.filter(|steps| steps.count() > 0), &covering) {
            (Some(steps), _) => &collect(&steps, false)?,
            (None, Some(statistics)) => statistics,
            (None, None) => &collect(&samples.first(2), false)?,
        };
        self.sizes = Some(Sizes::measured(network, surveyed));
        let profiled = self.whole.judging.as_ref().unwrap_or(samples).drawn();
        let (rules, limits) = (self.optimized.rules.clone(), &self.optimized.settings.accuracy);
        self.judge = Some(Judge::new(
            reference,
            padding,
            self.optimized.states.clone(),
            rules,
            limits,
            &self.run("Looking at the outputs", profiled),
        )?);
        [&mut self.whole]
            .into_iter()
            .chain(&mut self.folds)
            .zip(statistics)
            .for_each(|(fold, statistics)| fold.statistics = statistics);
        self.covering = covering;
        self.refuse_unfit_samples(samples)
    }

    /// What calibration has to gather on a network with this plan.
    pub(super) fn wanted(&self, plan: &Plan, padding: Padding) -> Wanted {
        let network = &self.optimized.network;
        let free = plan.encodings.iter().flat_map(|encoding| encoding.members.iter().copied());
        let histograms = match self.optimized.settings.method() {
            Method::MinMax => Default::default(),
            // No gradient reaches into control flow, so those tensors get the range of least error of their own.
            Method::Sensitivity => {
                let bodies = network.live_graphs().into_iter().filter(|graph| !network.entries.contains(graph));
                bodies.flat_map(|body| &network[body].nodes).flat_map(|node| node.output_values()).collect()
            }
            _ => free.collect(),
        };
        Wanted { histograms, axes: self.uses_sensitivities().then(|| self.axes.clone()), padding }
    }

    /// Measured when they are first needed. Without tuning samples, those that judge serve to rank what to raise.
    pub(super) fn sensitivities<'b>(&self, fold: &'b Fold<'_>) -> Result<Option<&'b Sensitivities>> {
        let Some((judge, samples)) = self.judge.as_ref().zip(fold.tuning.as_ref().or(fold.judging.as_ref())) else {
            return Ok(None);
        };
        if fold.sensitivities.get().is_none() {
            let (settings, float) = (&self.optimized.settings, &judge.reference.float);
            let statistics = match fold.statistics.as_ref().filter(|_| self.uses_sensitivities()) {
                Some(statistics) => statistics,
                None => {
                    let wanted = Wanted { axes: Some(self.axes.clone()), padding: judge.padding, ..Wanted::default() };
                    &Statistics::collect(
                        float,
                        &wanted,
                        &self.run("Measuring channels", samples.first(SURVEYED_SAMPLES)),
                        &|_, _| (),
                    )?
                }
            };
            let most = GRADIENT_SAMPLES[usize::from(settings.quantize.effort == Effort::Best)];
            let gradients = if self.folds.is_empty() {
                Gradients::new([&self.gradient_sums(judge, samples.drawn().first(most))?])
            } else {
                if self.part_gradients.get().is_none() {
                    let parts = self.folds.iter().filter_map(|fold| fold.judging.as_ref());
                    let sums = parts.map(|part| self.gradient_sums(judge, part.drawn().first(most / 2)));
                    _ = self.part_gradients.set(sums.try_collect()?);
                }
                let parts = self.folds.iter().zip(self.part_gradients.get().into_iter().flatten());
                Gradients::new(parts.filter(|(other, _)| !std::ptr::addr_eq(*other, fold)).map(|(_, sums)| sums))
            };
            _ = fold.sensitivities.set(Sensitivities::new(&self.optimized.network, statistics, gradients));
        }
        Ok(fold.sensitivities.get())
    }

    fn gradient_sums(&self, judge: &Judge, samples: Subset<'_>) -> Result<GradientSums> {
        let Optimized { settings, plan, .. } = &self.optimized;
        // The seeds depend on what the outputs were like on the samples that judge.
        let profiled = self.whole.judging.as_ref().map(Samples::digest);
        let judged_as =
            format!("{:?}", (&settings.accuracy, &settings.outputs, &plan.reads, plan.layers.keys(), profiled));
        let key = ("gradients", &judge.reference.float.network, samples.digest(), judged_as);
        let run = self.run("Finding what matters", samples.clone());
        self.context.cache.memo(&key, || GradientSums::collect(judge, plan, &self.axes, &run))
    }

    /// Refuses calibration samples that show a broken loader.
    fn refuse_unfit_samples(&self, samples: &dyn Samples) -> Result<()> {
        let Optimized { network, plan, rules, .. } = &self.optimized;
        let Some(statistics) =
            self.covering.as_ref().filter(|_| !rules.values().all(|rule| rule.limits.accept_anything()))
        else {
            return Ok(());
        };
        let is_flat = |tensor: &crate::tensor::Tensor| tensor.count() > 1 && tensor.to_f32().iter().all_equal();
        if statistics.fingerprints.len() == 1 && (statistics.samples > 1 || samples.get(0)?.inputs.iter().all(is_flat))
        {
            return Err(Error::new(
                "the calibration samples are constant, so they show nothing of the ranges that real inputs have",
            )
            .with_help("check the code that saved them; a hundred varied samples are best")
            .at_key("calibration"));
        }
        // An override wins over the samples, but not one that shows they were never normalized.
        for &input in network.entries.iter().flat_map(|&entry| &network[entry].inputs) {
            let Some((pin, seen)) = plan.pins.get(&input).zip(statistics.extent(input)) else { continue };
            if seen.min >= 0.0 && (100.0..=255.0).contains(&seen.max) && pin.range.magnitude() < 5.0 {
                let (name, Range { min, max }) = (&network[input].name, pin.range);
                let message =
                    format!("the samples of `{name}` look like pixels of 0..255, but its range is {min}..{max}");
                let help = "normalize the samples as the network expects (`divide`, `mean`, `std`), or write `range = [0, 255]`";
                return Err(Error::new(message).with_help(help).at_key(format!("override.{}.range", pin.index)));
            }
        }
        Ok(())
    }

    /// Keeps in float what has no range, what would overflow float16, and what is faster there.
    fn constrain(&mut self) -> Result<()> {
        let (Optimized { network, plan, .. }, mut constraints) = (&self.optimized, Constraints::default());
        if let Some(statistics) = self.covering.as_ref().filter(|_| self.table.is_none()) {
            // Behind an operator that cannot run, overrides have supplied what the plan needs.
            let behind = self.cut.before_layers(network);
            let values = network.nodes().flat_map(|node| node.input_values().chain(node.output_values()));
            let activations = values.filter(|value| {
                network[*value].is_f32() && network[*value].constant.is_none() && !behind.contains(value)
            });
            constraints.unmeasured = activations
                .filter(|value| statistics.extent(*value).is_none() && !plan.pins.contains_key(value))
                .collect();
        }
        let is_half = |node: &_| plan.nodes.get(node).is_some_and(|decision| decision.compute == Compute::Half);
        if plan.nodes.keys().any(is_half) {
            let extent =
                |value| plan.pins.get(&value).map(|pin| pin.range).or_else(|| self.covering.as_ref()?.extent(value));
            let kept = plan::half::float32_nodes(network, &extent).into_iter().filter(|(node, _)| is_half(node));
            constraints
                .adjusted
                .extend(kept.map(|(node, reason)| (node, Adjustment::to_scheme(Scheme::Float32, reason))));
        }
        self.sizes = self.sizes.take().or_else(|| Sizes::declared(network));
        self.constraints = match &self.sizes {
            Some(sizes) => self.optimized.where_faster(constraints, sizes)?,
            None => constraints,
        };
        Ok(())
    }
}
