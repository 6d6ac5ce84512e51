//! Carries out one set of constraints: scales channels, chooses ranges, optimizes weights, and judges the result.

use std::collections::BTreeMap;

use super::refine::{Fold, Refined};
use crate::calibrate::Runnable;
use crate::error::Result;
use crate::evaluate::{Comparison, Demand, Judge, Verdict};
use crate::exec::Program;
use crate::ir::NodeId;
use crate::lower::Simulation;
use crate::plan::{Constraints, Quantization};
use crate::recipe::{Planned, Recipe};
use crate::record::Scores;
use crate::settings::Method;
use crate::transform::Transform;
use crate::transform::scaling::{self, Scaling};
use crate::weights::layerwise::Layerwise;

/// The samples that layers are corrected on: for their biases alone, and for their weights.
const CORRECTION_SAMPLES: [usize; 2] = [32, 512];
/// A transform is verified on this many samples.
const VERIFYING_SAMPLES: usize = 2;
/// Fewer samples under plain min/max ranges are a statement of those ranges, as in Arm NN, and no draw from the inputs
/// to come. Their figures are still cross-validated, but the floor is judged inside the ranges.
const FEW_SAMPLES: usize = 8;
/// Ranges that grow by more than this to cover the held-out samples round so much more coarsely that it has to be measured.
const NOTABLE_WIDENING: f32 = 1.5;

/// A network that was tuned on some samples.
pub(super) struct Tuned {
    pub recipe: Recipe,
    pub planned: Planned,
    pub quantization: Quantization,
    /// The transformed network, ready to run, where it is not the optimized one.
    pub scaled: Option<Runnable>,
    /// `None` without samples.
    pub simulation: Option<Program>,
    pub notes: Vec<String>,
}

pub(super) struct Attempt {
    pub tuned: Tuned,
    /// With one sample, it is of the sample that was tuned on, which can still show ruin.
    pub verdict: Option<Verdict>,
    /// How many samples were compared, and how many of those were tuned on as well.
    pub samples: usize,
    pub tuned_on: usize,
    /// Only where a limit needs them.
    pub scores: Option<Scores>,
}

impl Tuned {
    fn float<'a>(&'a self, judge: &'a Judge) -> &'a Runnable {
        self.scaled.as_ref().unwrap_or(&judge.reference.float)
    }
}

impl Refined<'_> {
    /// `looks` counts the attempts that the same samples have judged, this one included.
    pub(super) fn attempt(&self, constraints: &Constraints, looks: usize) -> Result<Attempt> {
        let mut tuned = self.tune(&self.whole, constraints)?;
        let Some(judge) = &self.judge else {
            return Ok(Attempt { tuned, verdict: None, samples: 0, tuned_on: 0, scores: None });
        };
        let mut comparison = Comparison::default();
        for fold in &self.folds {
            comparison.merge(self.compare(judge, fold, &self.tune(fold, constraints)?)?);
        }
        if self.folds.is_empty() {
            comparison = self.compare(judge, &self.whole, &tuned)?;
        }
        let mut verdict = judge.verdict(&comparison, looks)?;
        if !self.folds.is_empty()
            && comparison.samples < FEW_SAMPLES
            && self.optimized.settings.method() == Method::MinMax
        {
            if let Some(missed) = verdict.tightest(|demand| demand == Demand::Floor).filter(|check| check.is_missed()) {
                tuned.notes.push(format!(
                    "{} samples are too few to show the ranges that `{}` needs, so other inputs will be clipped.",
                    comparison.samples, missed.output
                ));
            }
            verdict = verdict.with_floor_of(judge.verdict(&self.compare(judge, &self.whole, &tuned)?, looks)?);
        }
        let widening = self.cover_all_samples(&tuned.planned, &mut tuned.recipe.parameters.ranges);
        if widening > 1.0 {
            tuned.quantization = tuned.recipe.solve(&tuned.planned, &self.optimized.target)?;
        }
        if widening > NOTABLE_WIDENING {
            tuned.simulation = Some(self.simulate(tuned.float(judge), &tuned)?);
            verdict = verdict.or_worse(judge.verdict(&self.compare(judge, &self.whole, &tuned)?, looks)?);
        }
        let scores = self.hold_to_metric(&tuned, &mut verdict)?;
        Ok(Attempt {
            tuned,
            verdict: Some(verdict),
            samples: comparison.samples,
            tuned_on: comparison.tuned_on,
            scores,
        })
    }

    fn compare(&self, judge: &Judge, fold: &Fold<'_>, tuned: &Tuned) -> Result<Comparison> {
        let samples = fold.judging.clone().or(self.calibration.clone());
        let Some((samples, simulation)) = samples.zip(tuned.simulation.as_ref()) else {
            return Ok(Comparison::default());
        };
        let tuned_on = fold
            .statistics
            .as_ref()
            .filter(|_| self.context.evaluation.is_some())
            .map(|statistics| &statistics.fingerprints);
        let run = self.run("Checking accuracy", samples);
        let mut comparison = judge.compare(simulation, true, &run, tuned_on.unwrap_or(&Default::default()))?;
        comparison.may_clip = self.table.is_none() && tuned.planned.ranged().next().is_some();
        Ok(comparison)
    }

    /// `float` runs the tuned network's float form.
    pub(super) fn simulate(&self, float: &Runnable, tuned: &Tuned) -> Result<Program> {
        Simulation::new(&float.network, &tuned.planned.plan, &tuned.quantization)
            .compile(|network| float.share_choices(network))
    }

    fn tune(&self, fold: &Fold<'_>, constraints: &Constraints) -> Result<Tuned> {
        let (basis, mut notes) = (self.optimized.basis(), Vec::new());
        let mut recipe = Recipe { constraints: constraints.clone(), ..Recipe::default() };
        let (mut planned, mut scaled) = (recipe.plan(basis)?, None);
        if let Some(((scaling, judge), samples)) =
            self.choose_scaling(fold, &planned)?.zip(self.judge.as_ref()).zip(fold.tuning.as_ref())
        {
            let candidate = Recipe { transforms: vec![Transform::ChannelScaling(scaling)], ..recipe.clone() };
            let replanned = candidate.plan(basis)?;
            let float = Runnable::new(&replanned.transformed.network, &self.cut)?;
            if judge.keeps_outputs(
                &float.program,
                &self.run("Verifying channel scaling", samples.first(VERIFYING_SAMPLES)),
            )? {
                (recipe, planned, scaled) = (candidate, replanned, Some(float));
            } else {
                notes.push("Channels were not scaled, because that changed the float network's outputs.".to_owned());
            }
        }
        recipe.parameters.ranges = self.ranges(fold, &planned, scaled.as_ref())?;
        let quantization = recipe.solve(&planned, basis.target)?;
        let mut tuned = Tuned { recipe, planned, quantization, scaled, simulation: None, notes };
        if let Some(judge) = &self.judge {
            let corrected = self.correct(judge, fold, &mut tuned)?.filter(|_| !judge.reference.float.has_selections());
            tuned.simulation = Some(corrected.map_or_else(|| self.simulate(tuned.float(judge), &tuned), Ok)?);
        }
        Ok(tuned)
    }

    fn choose_scaling(&self, fold: &Fold<'_>, planned: &Planned) -> Result<Option<Scaling>> {
        let (optimized, methods) = (&self.optimized, self.optimized.settings.quantize.methods());
        if !(methods.channel_scaling && self.uses_sensitivities() && self.cut.refusal.is_none()) {
            return Ok(None);
        }
        let Some((statistics, sensitivities)) = fold.statistics.as_ref().zip(self.sensitivities(fold)?) else {
            return Ok(None);
        };
        self.context.progress.begin("Scaling channels", 0);
        let (network, plan, target, axes) = (&optimized.network, &planned.plan, &optimized.target, &self.axes);
        Ok(Scaling::choose(scaling::Context {
            network,
            plan,
            target,
            axes,
            statistics,
            sensitivities,
            corrects_bias: methods.bias_correction,
        }))
    }

    /// Runs the weight methods that are on, and returns the simulation that they leave.
    fn correct(&self, judge: &Judge, fold: &Fold<'_>, tuned: &mut Tuned) -> Result<Option<Program>> {
        let settings = &self.optimized.settings.quantize;
        let methods = settings.methods();
        let is_on = self.table.is_none()
            && !tuned.planned.plan.layers.is_empty()
            && (methods.bias_correction || methods.changes_weights());
        let Some(samples) = fold.tuning.as_ref().filter(|_| is_on) else { return Ok(None) };
        let float = tuned.scaled.as_ref().unwrap_or(&judge.reference.float);
        let layerwise = Layerwise {
            network: &float.network,
            float: &float.program,
            plan: &tuned.planned.plan,
            methods,
            budget_bytes: settings.memory_budget_bytes(),
            padding: judge.padding,
            coherence: &if methods.changes_weights() { self.coherence(fold)? } else { BTreeMap::new() },
            run: self
                .run("Correcting layers", samples.first(CORRECTION_SAMPLES[usize::from(methods.changes_weights())])),
        };
        let simulation = layerwise.correct(&mut tuned.quantization)?;
        tuned.recipe.record_layers(&tuned.planned, &tuned.quantization)?;
        Ok(Some(simulation))
    }

    /// For each layer, the cost of a shift of its output over that of as much noise.
    fn coherence(&self, fold: &Fold<'_>) -> Result<BTreeMap<NodeId, f32>> {
        let Some(sensitivities) = self.sensitivities(fold)? else { return Ok(BTreeMap::new()) };
        let of_node = |node: &crate::ir::Node| {
            let channels = sensitivities.effects(node.output(0)?)?;
            let ratio =
                channels.iter().map(|of| of.shift).sum::<f32>() / channels.iter().map(|of| of.noise).sum::<f32>();
            Some((node.id, ratio.sqrt()))
        };
        Ok(self.optimized.network.nodes().filter_map(of_node).collect())
    }
}
