//! The quantize stage: makes an attempt, raises precision if that is not accurate enough, and lowers the result.

use itertools::Itertools;

use super::attempt::{Attempt, Tuned};
use super::refine::Refined;
use super::{Artifact, record};
use crate::cost::Workload;
use crate::error::Result;
use crate::evaluate::{Check, Demand};
use crate::plan::{Adjustment, Compute, Plan};
use crate::record::{Raised, Record, Shortfall};
use crate::scheme::Scheme;
use crate::search::{self, Allowance, Choice, Choices, Situation, Trial};
use crate::sensitivity::{ErrorSources, Quantized};
use crate::settings::Effort;
use crate::tensor::Tensor;
use crate::{exec, lower};

/// More than these are of no use to paste.
const MOST_PRINTED_OVERRIDES: usize = 12;
const ACCEPT: &str = "To accept the result as it is:\n\n[accuracy]\nmin-sqnr-db = -inf";
const FLOOR_DECIDES: &str = "The floor asks for more precision than `max-metric-drop` does. To go by the metric alone, add \
    `min-sqnr-db = -inf` under [accuracy].";

pub fn quantize(refined: &Refined<'_>) -> Result<Artifact> {
    let first = refined.attempt(&refined.constraints, 1)?;
    let has_metric_limit = first.scores.is_some();
    let mut allowance = Allowance::from_now(&refined.optimized.settings.quantize);
    let (attempt, raised, shortfall) = match refined.missed(&first).cloned() {
        Some(missed) => refined.meet(first, &missed, &mut allowance)?,
        None => (first, Vec::new(), None),
    };
    let scores = if attempt.scores.is_some() { attempt.scores } else { refined.scores(&attempt.tuned)? };
    let mut record = Record { raised, scores, ..record::measured(refined, &attempt)? };
    if let Some(key) = allowance.ended_by {
        let missed = refined.missed(&attempt).map(|missed| format!(", and {}", missed.message())).unwrap_or_default();
        record.notes.push(format!("`{key}` ended the search for precision early{missed}."));
    } else if let Some(missed) = refined.missed(&attempt).filter(|_| shortfall.is_none()) {
        record.notes.push(format!("Raising precision further does not help, and {}.", missed.message()));
    }
    let tightest = refined.tightest(&attempt).map(|check| check.criterion.demand);
    if has_metric_limit && !record.raised.is_empty() && tightest == Some(Demand::Floor) {
        record.notes.push(FLOOR_DECIDES.to_owned());
    }
    record.shortfall = shortfall.or_else(|| refined.nothing_quantized(&attempt));
    let Tuned { recipe, planned, quantization, scaled, simulation, .. } = attempt.tuned;
    drop((scaled, simulation));
    let network = lower::export(&planned.transformed.network, &planned.plan, &quantization, &refined.optimized.target)?;
    Ok(Artifact { network, recipe, record })
}

impl Attempt {
    /// The floor or limit that it misses by most.
    fn fault(&self) -> Option<&Check> {
        let missed =
            |counts: fn(Demand) -> bool| self.verdict.as_ref()?.tightest(counts).filter(|check| check.is_missed());
        missed(|demand| demand == Demand::Floor).or_else(|| missed(|demand| demand != Demand::Aim))
    }
}

impl Refined<'_> {
    /// At `fast` effort and under the static strategy, only a limit makes quantline raise precision by itself.
    fn pursues_aim(&self) -> bool {
        self.optimized.settings.quantize.effort > Effort::Fast && self.table.is_none()
    }

    fn tightest<'a>(&self, attempt: &'a Attempt) -> Option<&'a Check> {
        attempt.verdict.as_ref()?.tightest(|demand| demand != Demand::Aim || self.pursues_aim())
    }

    fn missed<'a>(&self, attempt: &'a Attempt) -> Option<&'a Check> {
        attempt.fault().or(self.tightest(attempt).filter(|check| check.is_missed()))
    }

    /// What each rounding in a tuned network is predicted to cost.
    pub(super) fn error_sources(&self, tuned: &Tuned) -> Result<ErrorSources> {
        let Some(sensitivities) = self.sensitivities(&self.whole)? else { return Ok(ErrorSources::default()) };
        let (transformed, corrects_bias) =
            (&tuned.planned.transformed, self.optimized.settings.quantize.methods().bias_correction);
        let (network, plan, quantization) = (&transformed.network, &tuned.planned.plan, &tuned.quantization);
        let quantized =
            Quantized { network, plan, quantization, origin: &|value| transformed.origin(value), corrects_bias };
        Ok(sensitivities.sources(&self.optimized.network, &quantized))
    }

    /// Searches for an attempt that meets what `first` has missed. `errors` are those of `first`, whose plan is `plan`.
    fn search(
        &self,
        first: Attempt,
        plan: &Plan,
        errors: &ErrorSources,
        reason: &str,
        allowance: &mut Allowance,
    ) -> Result<Trial<Attempt>> {
        let (network, target) = (&self.optimized.network, &self.optimized.target);
        let tables = &self.optimized.search_tables();
        let workload = &Workload::new(network, self.sizes.as_ref().expect("samples give sizes"), target);
        let situation = Situation { network, plan, target, workload, tables, errors };
        let trial = |choice: Choice, mut attempt: Attempt| {
            // Programs hold packed weights, and only the attempt that is written needs them again.
            (attempt.tuned.scaled, attempt.tuned.simulation) = (None, None);
            // In a large network the codes are too much to hold for two attempts. The recipe gives them back.
            if exec::is_large(network) {
                attempt.tuned.quantization.weights.values_mut().for_each(|it| it.codes = Tensor::vector(vec![0i8; 0]));
            }
            let margin_db = self.tightest(&attempt).map_or(f64::INFINITY, |check| check.margin_db);
            Trial { choice, margin_db, is_acceptable: attempt.fault().is_none(), result: attempt }
        };
        let mut looks = 1;
        let mut attempt = |choice: Choice| {
            let mut constraints = self.constraints.clone();
            for (node, adjustment) in &choice.adjustments {
                let own = constraints.adjusted.entry(*node).or_default();
                *own = Adjustment {
                    scheme: adjustment.scheme.or(own.scheme),
                    activations: adjustment
                        .activations
                        .or(own.activations.filter(|_| adjustment.scheme != Some(Scheme::Float32))),
                    weight_bits: adjustment.weight_bits.or(own.weight_bits),
                    reason: reason.to_owned(),
                };
            }
            looks += 1;
            let attempt = self.attempt(&constraints, looks)?;
            self.log(looks, choice.adjustments.len(), &attempt);
            Ok(trial(choice, attempt))
        };
        self.log(1, 0, &first);
        let choices = Choices::new(&situation);
        let first = trial(choices.unchanged(), first);
        // A small file is promised and a faster network is not, so float weights wait until all else has been measured.
        let Some(keeping_size) = choices.keeping_size() else {
            return search::raise(&choices, first, allowance, attempt);
        };
        let mut found = search::raise(&keeping_size, first, allowance, &mut attempt)?;
        if found.margin_db >= 0.0 {
            return Ok(found);
        }
        // Between float kernels, channel scaling serves the weights alone, which changes what each layer's rounding costs.
        let mut errors = errors.clone();
        for (node, error) in self.error_sources(&found.result.tuned)?.weights {
            let is_widened = found.choice.adjustments.get(&node).is_some_and(|raised| raised.weight_bits.is_some());
            if let Some(earlier) = errors.weights.get_mut(&node).filter(|_| !is_widened) {
                found.choice.error += error - std::mem::replace(earlier, error);
            }
        }
        search::raise(&Choices::new(&Situation { errors: &errors, ..situation }), found, allowance, attempt)
    }

    fn log(&self, number: usize, raised: usize, attempt: &Attempt) {
        let standing =
            self.missed(attempt).or(self.tightest(attempt)).map_or("nothing is missed".into(), Check::standing);
        let score = attempt
            .scores
            .map(|scores| format!("; the metric is {:.4}, against {:.4}", scores.quantized, scores.float));
        let score = score.unwrap_or_default();
        self.context.progress.log(&format!("attempt {number}, with {raised} of the nodes raised: {standing}{score}"));
    }

    /// Gives the attempt to write, with the nodes that it raises, or the reason to write none.
    fn meet(
        &self,
        first: Attempt,
        missed: &Check,
        allowance: &mut Allowance,
    ) -> Result<(Attempt, Vec<Raised>, Option<Shortfall>)> {
        let network = &self.optimized.network;
        let (plan, errors) = (self.plan_with(&self.constraints)?, self.error_sources(&first.tuned)?);
        let reason = format!("search: {} missed {}", missed.subject(), missed.demand());
        let mut found = self.search(first, &plan, &errors, &reason, allowance)?;
        if exec::is_large(network) {
            let tuned = &mut found.result.tuned;
            tuned.quantization = tuned.recipe.solve(&tuned.planned, &self.optimized.target)?;
        }
        let adjusted = &found.result.tuned.recipe.constraints.adjusted;
        let raised = network.nodes().filter(|node| found.choice.adjustments.contains_key(&node.id));
        let raised = raised.map(|node| Raised {
            node: network.label(node).to_owned(),
            reason: reason.clone(),
            pin: record::override_table("nodes", network.label(node), &adjusted[&node.id]),
        });
        let (raised, at_fault) = (
            raised.collect_vec(),
            record::costliest(&self.optimized, &plan, &errors)
                .take(3)
                .map(|source| format!("`{}`", source.name))
                .join(", "),
        );

        let has_limits = self.optimized.rules.values().any(|rule| rule.limits.are_set());
        if let Some(fault) = found.result.fault() {
            let way = if fault.criterion.demand == Demand::Floor {
                ACCEPT
            } else {
                "Lower the limit, add samples, or try `effort = \"best\"`."
            };
            let reach = match allowance.ended_by {
                Some(key) => &format!("That is the best figure reached before `{key}` ended the search."),
                None => {
                    "That is the best figure reached by raising precision as far as the target and the overrides allow."
                }
            };
            let shortfall = Shortfall {
                message: fault.message(),
                help: format!("{reach}\nThe tensors most at fault: {at_fault}.\n{way}"),
            };
            return Ok((found.result, Vec::new(), Some(shortfall)));
        }
        if self.pursues_aim() || has_limits {
            return Ok((found.result, raised, None));
        }
        let better = if self.table.is_some() {
            "calibration samples instead of the static strategy"
        } else {
            "`effort = \"balanced\"`"
        };
        let fix = match raised.len() {
            ..=MOST_PRINTED_OVERRIDES => format!("or add:\n\n{}", raised.iter().map(|raised| &raised.pin).join("\n\n")),
            count => format!("or set a limit under [accuracy]. {count} nodes need more precision."),
        };
        let help = format!("The tensors at fault: {at_fault}.\nTo fix it, use {better}, {fix}\n\n{ACCEPT}");
        Ok((self.attempt(&self.constraints, 1)?, Vec::new(), Some(Shortfall { message: missed.message(), help })))
    }

    /// A result without any quantized node is refused, unless the pipeline asks for float.
    fn nothing_quantized(&self, attempt: &Attempt) -> Option<Shortfall> {
        let (network, plan) = (&attempt.tuned.planned.transformed.network, &attempt.tuned.planned.plan);
        let is_asked = |node: &&crate::ir::Node| {
            plan.overridden.contains(&node.id) || self.optimized.settings.quantize.scheme == Some(Scheme::Float32)
        };
        let mut nodes = network.nodes().filter(|node| plan.nodes.contains_key(&node.id)).collect_vec();
        if nodes.iter().any(|node| plan.compute(node) != Compute::Float) || !plan.stored.is_empty() {
            return None;
        }
        let weights = |node: &crate::ir::Node| crate::cost::matrix_weights(network, node);
        if nodes.iter().any(|node| weights(node) > 0) {
            nodes.retain(|node| weights(node) > 0);
        }
        if !nodes.is_empty() && nodes.iter().all(is_asked) {
            return None;
        }
        nodes.sort_by_key(|node| std::cmp::Reverse(weights(node)));
        let causes = nodes.iter().filter(|node| !is_asked(node)).unique_by(|node| &plan.nodes[&node.id].reason).take(3);
        let causes = causes
            .map(|node| format!("{} `{}` stays float: {}", node.op, network.label(node), plan.nodes[&node.id].reason))
            .join("; ");
        let causes =
            if causes.is_empty() { "the network has no node that computes on float32".to_owned() } else { causes };
        let help = "`quantline plan` gives the reason for every node. To write the network all the same:\n\n[quantize]\nscheme = \"Float32\"";
        Some(Shortfall { message: format!("nothing was quantized: {causes}"), help: help.to_owned() })
    }
}
