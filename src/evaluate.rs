//! Judges a simulated network against the float one: each output as what it is, on samples that nothing was tuned on.

mod criteria;
mod kind;
mod labels;
mod metric;
mod profile;
mod reference;
mod rules;
mod seeds;
mod split;
mod sums;
mod tensor_errors;
#[cfg(test)]
pub mod tests;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use itertools::Itertools;

use crate::calibrate::{Padding, SampleRun, Statistics, channel_axes, observe};
use crate::data::States;
use crate::error::{Error, Result};
use crate::exec::Program;
use crate::ir::{GraphId, ValueId, Wiring};
use crate::sample::{Sample, Samples};
use crate::settings::{Limits, OutputKind};
use crate::tensor::Tensor;
pub use criteria::{Check, Demand};
use kind::Evidence;
pub use kind::Judged;
pub use labels::UnknownClass;
pub use metric::{Accuracy, Figure, Metric, OutputAccuracy, SampleSource, Unit, decibels};
pub use reference::Reference;
pub use rules::{Rule, rules};
pub use split::Split;
use sums::{Pair, Sums};
pub use tensor_errors::{TensorError, Watch, tensor_errors};

/// The samples, and the bytes of their outputs, from which the outputs' kinds and spreads are taken.
const PROFILED_SAMPLES: usize = 64;
const PROFILED_BYTES: usize = 64 << 20;

/// Float32 arithmetic in another order stays above this, and a wrong rewrite does not.
const UNCHANGED_DB: f64 = 45.0;

/// Knows what each output is and what it must meet.
pub struct Judge {
    pub reference: Reference,
    pub padding: Padding,
    pub states: States,
    /// By entry and position among what the entry returns.
    pub outputs: BTreeMap<(GraphId, usize), Judged>,
    rules: BTreeMap<ValueId, Rule>,
}

/// A simulation against the float network, over some samples. A sequence counts as one.
#[derive(Default)]
pub struct Comparison {
    pub samples: usize,
    /// How many of them were tuned on too.
    pub tuned_on: usize,
    /// Whether the simulation has calibrated ranges, which other samples may exceed.
    pub may_clip: bool,
    outputs: BTreeMap<(GraphId, usize), Sums>,
}

/// The figures of a comparison, and how they stand against every criterion.
#[derive(Clone)]
pub struct Verdict {
    /// Without the outputs that quantization leaves exactly as they were.
    pub outputs: Vec<OutputAccuracy>,
    pub checks: Vec<Check>,
    pub notes: Vec<String>,
}

impl Judge {
    /// Looks at the float outputs on the first samples of `run`.
    pub fn new(
        reference: Reference,
        padding: Padding,
        states: States,
        rules: BTreeMap<ValueId, Rule>,
        general: &Limits,
        run: &SampleRun<'_>,
    ) -> Result<Self> {
        let first = run.samples.get(0)?;
        let bytes: usize = reference.outputs(&run.samples, 0, &first)?.iter().map(|output| output.bytes().len()).sum();
        let run = SampleRun {
            samples: run.samples.first((PROFILED_BYTES / bytes.max(1)).clamp(4, PROFILED_SAMPLES)),
            ..run.clone()
        };
        let mut seen = Vec::new();
        let look = |index, sample: &Sample| {
            Ok((sample.graph, reference.outputs(&run.samples, index, sample)?, padding.tokens(sample)))
        };
        run.each(look, |one| seen.push(one))?;

        let (float, network) = (&reference.float, &reference.float.network);
        let (wiring, axes) = (Wiring::new(network), channel_axes(network));
        let mut outputs = BTreeMap::new();
        for &entry in &network.entries {
            let returned = float.program.outputs(entry);
            let choices: HashSet<_> = float.choices(entry).collect();
            let judged = returned
                .iter()
                .copied()
                .enumerate()
                .unique_by(|(_, value)| *value)
                .filter(|(_, value)| !choices.contains(value));
            let all_ignored = !rules.is_empty() && rules.values().all(|rule| rule.kind == Some(OutputKind::Ignored));
            let inner = Rule {
                limits: inner_limits(general, &rules),
                kind: all_ignored.then_some(OutputKind::Ignored),
                ..Rule::default()
            };
            let mut wants_classes = first.label.is_some() || general.min_agreement.or(general.max_top1_drop).is_some();
            let evidence = |(position, value): (usize, ValueId)| {
                let own = seen.iter().filter(|(graph, ..)| *graph == entry);
                let seen = own.map(|(_, outputs, tokens)| (&outputs[position], tokens)).collect_vec();
                let is_numeric = seen.iter().all(|(output, _)| output.dtype().bits().is_some());
                let rule = rules.get(&value).unwrap_or(&inner);
                (is_numeric && rule.kind != Some(OutputKind::Ignored)).then_some((
                    position,
                    rule,
                    Evidence { network, wiring: &wiring, axes: &axes, value, seen },
                ))
            };
            // Labels go to an output that is known to hold classes before they make one of another.
            let is_doubtful = |(_, rule, evidence): &(usize, &Rule, Evidence<'_>)| {
                rule.kind.unwrap_or_else(|| evidence.infer(false)) != OutputKind::Classes
            };
            for (position, rule, evidence) in judged.filter_map(evidence).sorted_by_cached_key(is_doubtful) {
                let has_own_limit =
                    ["min-agreement", "max-top1-drop"].iter().any(|key| rule.own_limits.contains_key(key));
                let output = evidence.judged(rule.kind, rule.limits.clone(), wants_classes || has_own_limit);
                wants_classes &= !output.is_labelled;
                outputs.insert((entry, position), output);
            }
        }
        Ok(Self { reference, padding, states, outputs, rules })
    }

    /// `candidate` takes the float network's choices as further inputs if `shares_choices`. `tuned` has the
    /// fingerprints of the samples that it was tuned on. Along a sequence, each network runs on its own state.
    pub fn compare(
        &self,
        candidate: &Program,
        shares_choices: bool,
        run: &SampleRun<'_>,
        tuned: &BTreeSet<u64>,
    ) -> Result<Comparison> {
        let of_sequence = |steps: &mut dyn Iterator<Item = Result<(usize, Sample)>>| {
            let (mut one, mut previous) = (Comparison { samples: 1, tuned_on: 1, ..Comparison::default() }, None);
            for step in steps {
                let (index, sample) = &step?;
                let expected = self.reference.outputs(&run.samples, *index, sample)?;
                let mut fed = if shares_choices { self.with_choices(sample, &expected) } else { sample.clone() };
                previous.iter().for_each(|previous| self.states.carry(sample.graph, previous, &mut fed.inputs));
                let actual = observe(candidate, std::slice::from_ref(&fed), &mut [()])?.swap_remove(0);
                let tokens = self.padding.tokens(sample);
                one.tuned_on &= usize::from(!tuned.is_empty() && tuned.contains(&Statistics::fingerprint(sample)));
                for (&key, output) in self.outputs.iter().filter(|((entry, _), _)| *entry == sample.graph) {
                    let pair = Pair { float: &expected[key.1], quantized: &actual[key.1], sample, tokens: &tokens };
                    one.outputs.entry(key).or_default().merge(Sums::of(output, &pair)?);
                }
                previous = Some((fed.inputs, actual));
            }
            one.outputs.values_mut().for_each(Sums::pool);
            Ok(one)
        };
        let mut total = Comparison::default();
        run.each_sequence(of_sequence, |one| total.merge(one))?;
        Ok(total)
    }

    /// Whether a transformed float network gives what the float network does, far more exactly than any aim asks.
    pub fn keeps_outputs(&self, transformed: &Program, run: &SampleRun<'_>) -> Result<bool> {
        let comparison = self.compare(transformed, false, run, &BTreeSet::new())?;
        // Behind a selection, a last bit can swap rows. What goes into the selection is compared in any case.
        let own_outputs =
            |entry| if self.reference.float.has_selections() { self.reference.float.own_outputs[entry] } else { 0 };
        let floats = comparison
            .outputs
            .iter()
            .filter(|(key, _)| self.outputs[key].kind != OutputKind::Ids && key.1 >= own_outputs(&key.0));
        let mut figures =
            floats.flat_map(|(_, sums)| sums.figures()).filter(|figure| figure.metric.unit() == Unit::Decibels);
        Ok(figures.all(|figure| figure.value >= UNCHANGED_DB))
    }

    /// A sample for a simulation, followed by what the float network's selections chose on it.
    fn with_choices(&self, sample: &Sample, float_outputs: &[Tensor]) -> Sample {
        let choices = &float_outputs[float_outputs.len() - self.reference.float.choices(sample.graph).count()..];
        Sample { inputs: [&sample.inputs, choices].concat(), ..sample.clone() }
    }

    /// `looks` counts the results that have been compared on the same samples, this one included.
    pub fn verdict(&self, comparison: &Comparison, looks: usize) -> Result<Verdict> {
        let mut verdict = Verdict { outputs: Vec::new(), checks: Vec::new(), notes: Vec::new() };
        let (mut measured, is_changed) = (Vec::new(), !comparison.outputs.values().all(Sums::is_exact));
        for (output, sums) in
            comparison.outputs.iter().map(|(key, sums)| (&self.outputs[key], sums)).filter(|(_, sums)| sums.samples > 0)
        {
            let (name, figures) = (&output.name, sums.figures());
            if !output.limits.waive_floor() {
                labels::refuse_chance(name, sums, &figures)?;
            }
            verdict.notes.extend(labels::one_class_note(name, sums));
            measured.extend(figures.iter().map(|figure| (output.value, figure.metric)));
            // Ids that all agree although their scores moved are a finding. Floats that are all the same were never touched.
            let is_touched = output.kind == OutputKind::Ids
                && output.depends_on_floats
                && is_changed
                && !self.reference.float.has_selections();
            if sums.is_exact() && !is_touched {
                continue;
            }
            let figure = |metric| figures.iter().copied().find(|figure| figure.metric == metric);
            let doubt = criteria::Doubt {
                confidence: criteria::confidence(sums.samples, looks),
                rare_sample_db: if comparison.may_clip { criteria::rare_sample_db(sums.samples) } else { 0.0 },
                near_ties: sums.near_ties(),
            };
            let check = |criterion: criteria::Criterion| {
                Some(criterion.check(name, output.kind, figure(criterion.metric)?, doubt))
            };
            verdict.checks.extend(criteria::all(output.kind, &output.limits, &figures).into_iter().filter_map(check));
            verdict.checks.extend(
                (output.decides_ids && !output.limits.are_set()).then(|| check(criteria::DECIDING_SCORES)).flatten(),
            );
            let value = |metric| figure(metric).map(|figure| figure.value);
            verdict.outputs.push(OutputAccuracy {
                name: name.clone(),
                kind: output.kind,
                inferred: output.inferred,
                samples: sums.samples,
                sqnr_db: value(Metric::Sqnr).unwrap_or_default(),
                cosine: value(Metric::Cosine).unwrap_or_default(),
                agreement: value(Metric::Agreement),
                top1: value(Metric::FloatTop1).zip(value(Metric::Top1)).map(<[f64; 2]>::from),
                lost_channels: sums.lost_channels(),
                margin_db: criteria::aims(output.kind)
                    .filter_map(check)
                    .map(|check| check.margin_db)
                    .fold(metric::MOST_DECIBELS, f64::min),
                // Without any noise there is no ratio to give.
                figures: figures
                    .iter()
                    .copied()
                    .filter(|one| !sums.is_exact() || one.metric == Metric::Agreement)
                    .collect(),
            });
        }
        refuse_unmeasured(&self.rules, &measured)?;
        Ok(verdict)
    }
}

/// An inner tensor stands in for the outputs behind it, so it has the general limit on noise, and no floor if none has.
fn inner_limits(general: &Limits, rules: &BTreeMap<ValueId, Rule>) -> Limits {
    let is_waived = !rules.is_empty() && rules.values().all(|rule| rule.limits.waive_floor());
    Limits { min_sqnr_db: is_waived.then_some(f64::NEG_INFINITY).or(general.min_sqnr_db), ..Limits::default() }
}

/// Refuses a limit on something that was not measured: on its own output for an `[[output]]` table's, or else on any.
pub fn refuse_unmeasured(rules: &BTreeMap<ValueId, Rule>, measured: &[(ValueId, Metric)]) -> Result<()> {
    for (output, rule) in rules.iter().filter(|(_, rule)| rule.kind != Some(OutputKind::Ignored)) {
        for limit in criteria::of_limits(&rule.limits) {
            let key = limit.demand.key().unwrap_or_default();
            let table = rule.own_limits.get(key);
            let is_own = |value: &ValueId| table.is_none() || value == output || limit.metric == Metric::Sqnr;
            if !measured.iter().any(|(value, metric)| *metric == limit.metric && is_own(value)) {
                let lack = match limit.metric {
                    _ if measured.is_empty() => "two or more samples: add an [[evaluation]] or [[calibration]] table",
                    Metric::Top1Drop => "class scores and labels: add `labels` to an [[evaluation]] table",
                    Metric::Kl => "an output of kind `tokens`: name one in an [[output]] table",
                    _ => {
                        "an output of class scores, tokens or ids: name one in an [[output]] table, or use `min-sqnr-db`"
                    }
                };
                let key = table.map_or(format!("accuracy.{key}"), |index| format!("output.{index}.{key}"));
                return Err(Error::new("this limit cannot be measured")
                    .with_help(format!("it needs {lack}"))
                    .at_key(key));
            }
        }
    }
    Ok(())
}

impl Comparison {
    pub fn merge(&mut self, other: Self) {
        self.samples += other.samples;
        self.tuned_on += other.tuned_on;
        self.may_clip |= other.may_clip;
        other.outputs.into_iter().for_each(|(output, sums)| self.outputs.entry(output).or_default().merge(sums));
    }
}

impl Verdict {
    pub fn with_floor_of(mut self, other: Self) -> Self {
        self.checks.retain(|check| check.criterion.demand != Demand::Floor);
        self.checks.extend(other.checks.into_iter().filter(|check| check.criterion.demand == Demand::Floor));
        self
    }

    pub fn or_worse(self, other: Self) -> Self {
        let margin =
            |verdict: &Self| verdict.outputs.iter().map(|output| output.margin_db).fold(f64::INFINITY, f64::min);
        let checks = [&self.checks[..], &other.checks].concat();
        Self { checks, ..if margin(&other) < margin(&self) { other } else { self } }
    }

    /// The check that is missed by most or, if none is, met by least, among those that `counts` accepts.
    pub fn tightest(&self, counts: impl Fn(Demand) -> bool) -> Option<&Check> {
        self.checks
            .iter()
            .filter(|check| counts(check.criterion.demand))
            .min_by(|a, b| a.margin_db.total_cmp(&b.margin_db))
    }
}
