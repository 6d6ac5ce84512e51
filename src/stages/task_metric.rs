//! The user's own measure of a network, such as mean average precision, and the limit on its fall.

use super::attempt::Tuned;
use super::refine::Refined;
use super::{Context, Optimized};
use crate::calibrate::observe;
use crate::error::{Error, Result};
use crate::evaluate::{Check, Demand, Judge, Verdict};
use crate::exec::Program;
use crate::lower::Simulation;
use crate::record::Scores;
use crate::sample::{Sample, Samples, Subset};
use crate::tensor::Tensor;

const KEY: &str = "accuracy.max-metric-drop";

/// Scores the outputs of every sample, each by its name. Higher is better.
pub type Scorer<'a> = &'a (dyn Fn(Vec<Vec<(String, Tensor)>>) -> Result<f64> + Sync);

#[derive(Clone, Copy)]
pub struct TaskMetric<'a> {
    pub score: Scorer<'a>,
    /// The evaluation samples in the user's order, which is that of the ground truth.
    pub samples: &'a dyn Samples,
}

/// Refuses a limit that nothing could be held to.
pub(super) fn validate(optimized: &Optimized, context: &Context<'_>) -> Result<()> {
    let (message, help) = match optimized.settings.accuracy.max_metric_drop {
        Some(drop) if !(0.0..f64::INFINITY).contains(&drop) => {
            ("no network can meet this limit", "write how far the metric may fall, such as 0.01")
        }
        Some(_) if context.metric.is_none() => (
            "this limit needs a metric, which only Python can give",
            "call `quantline.run(pipeline, evaluation=..., metric=...)`; `build` and `check --no-samples` need none",
        ),
        _ => return Ok(()),
    };
    Err(Error::new(message).with_help(help).at_key(KEY))
}

impl Refined<'_> {
    /// `None` without a metric. It is called once for the float network, and once here.
    pub(super) fn scores(&self, tuned: &Tuned) -> Result<Option<Scores>> {
        let Some((metric, judge)) = self.context.metric.zip(self.judge.as_ref()) else { return Ok(None) };
        if self.float_score.get().is_none() {
            _ = self.float_score.set(self.score(metric, judge, &judge.reference.float.program)?);
        }
        let simulation = match &tuned.simulation {
            Some(simulation) if !judge.reference.float.has_selections() => simulation,
            // Users get the rows that the quantized network selects itself.
            _ => {
                let (network, plan) = (&tuned.planned.transformed.network, &tuned.planned.plan);
                &Simulation::new(network, plan, &tuned.quantization).compile(|_| ())?
            }
        };
        let (quantized, samples) = (self.score(metric, judge, simulation)?, metric.samples.count());
        Ok(self.float_score.get().map(|&float| Scores { float, quantized, samples }))
    }

    /// As any limit does, this one takes the place of the aims.
    pub(super) fn hold_to_metric(&self, tuned: &Tuned, verdict: &mut Verdict) -> Result<Option<Scores>> {
        let Some(allowed) = self.optimized.settings.accuracy.max_metric_drop else { return Ok(None) };
        let scores = self.scores(tuned)?;
        verdict.checks.retain(|check| check.criterion.demand != Demand::Aim);
        verdict.checks.extend(scores.map(|scores| Check::of_metric_drop(scores.float - scores.quantized, allowed)));
        Ok(scores)
    }

    fn score(&self, metric: TaskMetric<'_>, judge: &Judge, program: &Program) -> Result<f64> {
        let network = &self.optimized.network;
        if network.entries.iter().any(|&entry| judge.reference.float.own_outputs[&entry] < network[entry].outputs.len())
        {
            return Err(Error::new("the metric needs every output, and an operator before one cannot be executed")
                .with_help("`quantline plan` names it; export the network without it, and apply it in the metric")
                .at_key("network.path"));
        }
        let is_state = |sample: &Sample, position| judge.states.of(sample.graph).any(|pair| pair.output == position);
        let of_sequence = |steps: &mut dyn Iterator<Item = Result<(usize, Sample)>>| {
            let (mut results, mut previous) = (Vec::new(), None);
            for step in steps {
                let (_, mut sample) = step?;
                previous.iter().for_each(|previous| judge.states.carry(sample.graph, previous, &mut sample.inputs));
                let outputs = observe(program, std::slice::from_ref(&sample), &mut [()])?.swap_remove(0);
                let named = network[sample.graph].outputs.iter().zip(&outputs).enumerate();
                let named = named.filter(|(position, _)| !is_state(&sample, *position));
                results
                    .push(named.map(|(_, (&value, output))| (network[value].name.clone(), output.clone())).collect());
                previous = Some((sample.inputs, outputs));
            }
            Ok(results)
        };
        let mut outputs = Vec::new();
        let run = self.run("Computing the metric", Subset::whole(metric.samples));
        run.each_sequence(of_sequence, |results| outputs.extend(results))?;
        match (metric.score)(outputs)? {
            score if score.is_finite() => Ok(score),
            score => Err(Error::new(format!("the metric returned {score}"))
                .with_help("return a finite number, also when the network finds nothing")
                .at_key(KEY)),
        }
    }
}
