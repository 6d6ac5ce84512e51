//! What a language model's layers get before any attempt, by how much each would lose for its size.

use itertools::Itertools;

use super::Optimized;
use super::refine::Refined;
use crate::error::Result;
use crate::ir::{Node, NodeId};
use crate::plan::{Constraints, Quantization};
use crate::scheme::Range;
use crate::sensitivity::Quantized;
use crate::settings::{Activations, Granularity, OutputKind};

/// The share of the 4-bit weights that may get 8 bits before any figure asks for it.
const WIDENED_SHARE: f64 = 0.08;
/// A layer is worth its bytes if each of its weights costs this many times the mean.
const LEAST_EXCESS: f64 = 1.5;
/// The share of a decoder's 8-bit weights that run in integers. Without VNNI, the others take up to half as long
/// again as floats on a prompt, and these about half as long.
const RUNTIME_SHARE: f64 = 2.0 / 3.0;

impl Refined<'_> {
    /// Takes ranges at run time in the layers of a decoder that lose the least by it, so that prompts are read faster.
    pub(super) fn speed_up_prompts(&self, mut constraints: Constraints) -> Result<Constraints> {
        let Optimized { network, settings, plan, target, has_default_floats, .. } = &self.optimized;
        let has_kernels = settings.quantize.weight_bits == 8 && target.activations.contains(&Activations::Runtime);
        if !(*has_default_floats && has_kernels && self.uses_sensitivities()) {
            return Ok(constraints);
        }
        let Some(sensitivities) = self.sensitivities(&self.whole)? else { return Ok(constraints) };
        let candidate = |node: &Node| {
            let layer = plan.layers.get(&node.id).filter(|layer| layer.form.granularity != Granularity::Block)?;
            (target.runtime_kernels.contains(&node.op) && !plan.overridden.contains(&node.id)).then_some(())?;
            let error = sensitivities.range(node.input(layer.linear.input_slot)?)?.runtime_error(None).into();
            Some(Candidate { node: node.id, error, weights: plan.weight_count(node.id) as f64 })
        };
        for node in cheapest(network.nodes().filter_map(candidate).collect()) {
            let adjustment = constraints.adjusted.entry(node).or_default();
            adjustment.activations = Some(Activations::Runtime);
            "it loses little in integers, which read a prompt faster".clone_into(&mut adjustment.reason);
        }
        Ok(constraints)
    }

    /// Gives 8 bits to the 4-bit layers that lose the most.
    pub(super) fn widen_sensitive_layers(&self, mut constraints: Constraints) -> Result<Constraints> {
        let (network, target) = (&self.optimized.network, &self.optimized.target);
        let mut outputs = self.judge.iter().flat_map(|judge| judge.outputs.values());
        let has_4_bits = self.optimized.settings.quantize.weight_bits == 4 && target.weight_bits.contains(&8);
        if !(has_4_bits && self.uses_sensitivities() && outputs.any(|output| output.kind == OutputKind::Tokens)) {
            return Ok(constraints);
        }
        let Some(sensitivities) = self.sensitivities(&self.whole)? else { return Ok(constraints) };
        let plan = &self.plan_with(&constraints)?;
        let extent = |value, _| self.covering.as_ref().and_then(|all| all.extent(value)).unwrap_or(Range::of(0.0, 0.0));
        let quantization = &Quantization::nearest(network, plan, target, &extent)?;
        let quantized = Quantized { network, plan, quantization, origin: &|value| (value, None), corrects_bias: false };
        let errors = sensitivities.sources(network, &quantized).weights;
        let narrow =
            plan.layers.iter().filter(|(node, layer)| layer.form.bits == 4 && !plan.overridden_bits.contains(node));
        let narrow = narrow.filter_map(|(node, _)| {
            Some(Candidate { node: *node, error: *errors.get(node)?, weights: plan.weight_count(*node) as f64 })
        });
        for node in costliest(narrow.collect()) {
            let adjustment = constraints.adjusted.entry(node).or_default();
            adjustment.weight_bits = Some(8);
            "it is among the layers that lose the most at 4 bits".clone_into(&mut adjustment.reason);
        }
        Ok(constraints)
    }
}

struct Candidate {
    node: NodeId,
    error: f64,
    weights: f64,
}

impl Candidate {
    fn density(&self) -> f64 {
        self.error / self.weights
    }
}

fn costliest(layers: Vec<Candidate>) -> Vec<NodeId> {
    let weights: f64 = layers.iter().map(|layer| layer.weights).sum();
    let least = LEAST_EXCESS * layers.iter().map(|layer| layer.error).sum::<f64>() / weights;
    let outstanding = layers.into_iter().filter(|layer| layer.density() > least);
    fitting(outstanding.sorted_by(|a, b| b.density().total_cmp(&a.density())), WIDENED_SHARE * weights)
}

fn cheapest(layers: Vec<Candidate>) -> Vec<NodeId> {
    let weights: f64 = layers.iter().map(|layer| layer.weights).sum();
    fitting(layers.into_iter().sorted_by(|a, b| a.density().total_cmp(&b.density())), RUNTIME_SHARE * weights)
}

/// Each layer in turn whose weights still find room.
fn fitting(ranked: impl Iterator<Item = Candidate>, mut room: f64) -> Vec<NodeId> {
    let fits = |layer: &Candidate| {
        let fits = layer.weights <= room;
        room -= if fits { layer.weights } else { 0.0 };
        fits
    };
    ranked.filter(fits).map(|layer| layer.node).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_outstanding_layers_that_fit_are_widened() {
        let chosen = |layers: &[(f64, f64)]| {
            let candidate =
                |(at, &(error, weights)): (usize, &(f64, f64))| Candidate { node: NodeId(at), error, weights };
            costliest(layers.iter().enumerate().map(candidate).collect()).iter().map(|node| node.0).collect_vec()
        };
        assert_eq!(chosen(&[(1.0, 1.0); 20]), [0usize; 0]);
        // The second is the costliest for its size but too large, and the last finds no room left.
        assert_eq!(chosen(&[(10.0, 77.0), (200.0, 12.0), (50.0, 4.0), (40.0, 3.0), (20.0, 4.0)]), [3, 2]);
    }
}
