//! Gives 8 bits to the layers of a 4-bit language model that lose the most for their size.

use itertools::Itertools;

use super::refine::Refined;
use crate::error::Result;
use crate::ir::NodeId;
use crate::plan::{Constraints, Quantization};
use crate::scheme::Range;
use crate::sensitivity::Quantized;
use crate::settings::OutputKind;

/// The share of the 4-bit weights that may get 8 bits before any figure asks for it.
const WIDENED_SHARE: f64 = 0.08;
/// A layer is worth its bytes if each of its weights costs this many times the mean.
const LEAST_EXCESS: f64 = 1.5;

impl Refined<'_> {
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
        let narrow = narrow.filter_map(|(node, layer)| {
            Some(Candidate {
                node: *node,
                error: *errors.get(node)?,
                weights: (layer.linear.rows() * layer.linear.columns()) as f64,
            })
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

fn costliest(layers: Vec<Candidate>) -> Vec<NodeId> {
    let weights: f64 = layers.iter().map(|layer| layer.weights).sum();
    let least = LEAST_EXCESS * layers.iter().map(|layer| layer.error).sum::<f64>() / weights;
    let (mut room, density) = (WIDENED_SHARE * weights, |layer: &Candidate| layer.error / layer.weights);
    let ranked = layers.into_iter().filter(|layer| density(layer) > least);
    let fits = |layer: &Candidate| {
        let fits = layer.weights <= room;
        room -= if fits { layer.weights } else { 0.0 };
        fits
    };
    ranked.sorted_by(|a, b| density(b).total_cmp(&density(a))).filter(fits).map(|layer| layer.node).collect()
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
