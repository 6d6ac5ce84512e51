//! The quantize stage: solves a plan, corrects it on the samples, and checks the result against float.

use std::collections::BTreeMap;

use super::refine::Refined;
use super::{Context, account, search};
use crate::calibrate::{Contest, SampleRun, TensorError, Watch};
use crate::error::Result;
use crate::exec::Program;
use crate::ir::{Network, ValueId};
use crate::lower::{self, Simulation};
use crate::plan::{EncodingId, Plan, Quantization};
use crate::record::{Accuracy, Record};
use crate::settings::Effort;
use crate::weights::layerwise::Layerwise;

/// The samples that layers are corrected on, below `best` effort and at it.
const CORRECTION_SAMPLES: [usize; 2] = [32, 512];
/// Calibration samples in a first look at the result, and in one that something depends on.
const GLANCE: usize = 8;
const CLOSE_LOOK: usize = 64;
/// Under this SQNR, a glance is not enough to say that a network is sound.
const DOUBTFUL_DB: f64 = 11.0;
/// Under this SQNR, corrections are checked against doing without, and dropped if that is clearly better.
const NOISY_DB: f64 = 14.0;
const CLEAR_GAIN_DB: f64 = 1.0;
/// Multiplications per sample below which a close look costs nothing to speak of.
const SMALL_WORK: f64 = 2e7;

/// The quantized network and the account of it.
pub struct Artifact {
    pub network: Network,
    pub record: Record,
}

/// One plan, solved and measured.
#[derive(Clone)]
pub(super) struct Attempt {
    pub plan: Plan,
    pub quantization: Quantization,
    /// Whether there were samples to correct layers on.
    pub had_samples: bool,
    pub accuracy: Option<Accuracy>,
    /// Of each watched value, as rounded by an encoding or as it is.
    pub errors: BTreeMap<(ValueId, Option<EncodingId>), TensorError>,
}

pub fn quantize(refined: &Refined, context: &Context<'_>) -> Result<Artifact> {
    let limits = &refined.optimized.settings.accuracy;
    let first = attempt(refined, refined.plan.clone(), context)?;
    limits.check_measured(first.accuracy.as_ref())?;
    let search::Outcome { attempt, raised, shortfall } = search::meet_limits(refined, first, context)?;
    let record = Record { raised, shortfall, ..account::measured(refined, &attempt) };
    let network = lower::export(&refined.network, &attempt.plan, &attempt.quantization, &refined.optimized.target)?;
    Ok(Artifact { network, record })
}

pub(super) fn nearest(refined: &Refined, plan: &Plan) -> Result<Quantization> {
    Quantization::nearest(&refined.network, plan, &refined.optimized.target, &|value, scheme| {
        refined.range(value, scheme)
    })
}

pub(super) fn attempt(refined: &Refined, plan: Plan, context: &Context<'_>) -> Result<Attempt> {
    let quantization = nearest(refined, &plan)?;
    let samples = context.calibration.filter(|_| refined.table.is_none());
    let mut plain =
        Attempt { plan, quantization, had_samples: samples.is_some(), accuracy: None, errors: BTreeMap::new() };
    let Some(float) = refined.runnable() else { return Ok(plain) };
    let settings = &refined.optimized.settings.quantize;
    let methods = settings.methods();
    let corrects = methods.bias_correction || methods.changes_weights();
    let mut corrected = None;
    if let Some(samples) = samples.filter(|_| corrects) {
        let count = samples.count().min(CORRECTION_SAMPLES[usize::from(settings.effort == Effort::Best)]);
        let pass = SampleRun { task: "Correcting layers", samples, indices: 0..count, progress: context.progress };
        let (network, budget_bytes) = (&float.network, settings.memory_budget_bytes());
        let mut attempt = plain.clone();
        let simulation = Layerwise { network, float: &float.program, plan: &attempt.plan, methods, budget_bytes, pass }
            .correct(&mut attempt.quantization)?;
        attempt.measure(refined, &simulation, context, None)?;
        if attempt.worst_db() >= NOISY_DB {
            return Ok(attempt);
        }
        corrected = Some(attempt);
    }
    // Where noise has weakened sparse features, restoring each layer's mean can weaken them further.
    let simulation = Program::new(&Simulation::new(&float.network, &plain.plan, &plain.quantization).network)?;
    let same_samples = corrected.as_ref().and_then(|attempt| Some(attempt.accuracy.as_ref()?.samples));
    plain.measure(refined, &simulation, context, same_samples)?;
    Ok(corrected.filter(|attempt| attempt.worst_db() + CLEAR_GAIN_DB > plain.worst_db()).unwrap_or(plain))
}

/// The evaluation samples or else the last of the calibration samples, which corrections have seen least.
pub(super) fn check_pass<'a>(context: &Context<'a>, task: &'a str, most: usize) -> Option<SampleRun<'a>> {
    let samples = context.evaluation.or(context.calibration)?;
    Some(SampleRun {
        task,
        samples,
        indices: samples.count().saturating_sub(most)..samples.count(),
        progress: context.progress,
    })
}

impl Refined {
    pub(super) fn contest<'a>(&'a self, simulation: &'a Program, watches: &'a [Watch]) -> Option<Contest<'a>> {
        let (reference, rescaled) =
            (self.reference.as_ref()?, self.rescaled.as_ref().map(|rescaled| &rescaled.program));
        Some(Contest { network: &reference.network, reference: &reference.program, rescaled, simulation, watches })
    }
}

impl Attempt {
    fn worst_db(&self) -> f64 {
        self.accuracy
            .iter()
            .flat_map(|accuracy| &accuracy.outputs)
            .map(|output| output.sqnr_db)
            .fold(f64::INFINITY, f64::min)
    }

    /// Without a `count`, takes as many samples as the settings and the result call for.
    fn measure(
        &mut self,
        refined: &Refined,
        simulation: &Program,
        context: &Context<'_>,
        count: Option<usize>,
    ) -> Result<()> {
        let limits = &refined.optimized.settings.accuracy;
        let keys = account::watched(&refined.network, &self.plan);
        let watch = |&(value, encoding): &(ValueId, Option<EncodingId>)| Watch {
            value,
            params: encoding.map(|id| self.quantization[id]),
            relevant: refined.relevant(value),
        };
        let watches: Vec<_> = keys.iter().map(watch).collect();
        let Some(contest) = refined.contest(simulation, &watches) else { return Ok(()) };
        let held_out = context.evaluation.is_some();
        let is_small = refined.statistics.is_some()
            && refined
                .network
                .nodes()
                .map(|node| account::work(&refined.network, node, refined.statistics.as_ref()))
                .sum::<f64>()
                < SMALL_WORK;
        let mut count = count.unwrap_or(match held_out {
            true => usize::MAX,
            false if is_small || limits.are_set() && !limits.accept_anything() => CLOSE_LOOK,
            false => GLANCE,
        });
        while let Some(pass) = check_pass(context, "Checking accuracy", count) {
            let comparison = contest.compare(&pass)?;
            let accuracy =
                Accuracy { samples: comparison.samples, held_out, outputs: comparison.outputs(contest.network) };
            let is_doubtful = limits.miss(&accuracy, 0.0).is_some()
                || !limits.are_set() && accuracy.outputs.iter().any(|output| output.sqnr_db < DOUBTFUL_DB);
            self.errors = keys.iter().copied().zip(comparison.tensors).collect();
            self.accuracy = Some(accuracy).filter(|accuracy| !accuracy.outputs.is_empty());
            if !is_doubtful || count >= CLOSE_LOOK.min(pass.samples.count()) {
                break;
            }
            count = CLOSE_LOOK;
        }
        Ok(())
    }
}
