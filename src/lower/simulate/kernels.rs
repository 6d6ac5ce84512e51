//! Simulates the integer kernels that do not round to the nearest code.

use super::{Simulator, round, round_into, with_rounded_results};
use crate::ir::{Kind, Network, Node, ValueId};
use crate::lower::edges::Draft;
use crate::plan::{Plan, Quantization};
use crate::scheme::{Params, Rescaling, Rounding};
use crate::target::RoundingRule;
use crate::tensor::{DType, Tensor};

/// A share of a step that is above float32's noise, and too small to move anything but a tie.
const TIE_BREAK: f32 = 1e-3;
const UPWARDS: Rounding = Rounding::AwayFrom(f32::NEG_INFINITY);

impl Simulator<'_> {
    /// Appends a node, with what makes the rounding after it give the codes that its kernel does.
    pub(super) fn as_its_kernel(&mut self, draft: &mut Draft, mut node: Node) {
        let input = self.plan.layer_input(node.id).or_else(|| self.plan.reads.get(&(node.id, 0)).copied());
        let output = node.output(0).and_then(|output| self.plan.stored.get(&output).copied());
        let (Some(&rule), Some(input), Some(output)) = (self.plan.roundings.get(&node.id), input, output) else {
            return draft.nodes.push(node);
        };
        let (input, output) = (self.quantization[input], self.quantization[output]);
        let rescaling = Rescaling { from: input.scale, to: output.scale, slope: 1.0, terms: 1 };
        let weights = self.quantization.weights.get(&node.id);
        let mut by = |amounts| Some(draft.network.add_constant("offsets", Tensor::vector(amounts)));
        let (rounding, parameter) = match (rule, weights) {
            (RoundingRule::TiesAway, _) => (Rounding::AwayFrom(output.dequantize(0)), by(tie_break(output))),
            (RoundingRule::TiesUp, _) => (UPWARDS, by(tie_break(output))),
            (RoundingRule::Twice | RoundingRule::TwiceUp, Some(_)) => {
                let offsets = by(fixed_point_offsets(self.plan, self.quantization, &node));
                self.layers.entry(node.id).and_modify(|layer| layer.offsets = offsets);
                (if rule == RoundingRule::Twice { Rounding::AwayFrom(0.0) } else { UPWARDS }, offsets)
            }
            // The kernel clamps last, so a bound is rounded only once.
            (RoundingRule::Twice, None) if node.kind() == Kind::Clamp => {
                node.inputs[0] = node.input(0).map(|codes| round(draft, codes, Rounding::FixedPoint(rescaling)));
                return draft.nodes.push(node);
            }
            (RoundingRule::Twice | RoundingRule::ShortMultiplier, None) => {
                let slope = node.float("alpha").unwrap_or(1.0);
                let Some(terms) = terms(&draft.network, &node).filter(|_| slope > 0.0) else {
                    return draft.nodes.push(node);
                };
                let rounding = if rule == RoundingRule::Twice { Rounding::FixedPoint } else { Rounding::ShortFactor };
                (rounding(Rescaling { slope, terms, ..rescaling }), None)
            }
            (RoundingRule::ExpTable, _) => (Rounding::ExpTable(rescaling), node.input(0)),
            (RoundingRule::WholeReciprocal, _) => {
                let gain = (1.0 / output.scale).floor() * output.scale;
                (Rounding::Gain(gain), None)
            }
            _ => return draft.nodes.push(node),
        };
        with_rounded_results(draft, node, rounding, parameter);
    }

    /// What to round in place of codes that the runtime converts to another scale.
    pub(super) fn as_converted(&self, draft: &mut Draft, codes: ValueId, to: Params) -> ValueId {
        let Some(from) = self.held.get(&codes).filter(|from| from.scheme == to.scheme) else { return codes };
        match self.plan.conversion_roundings.get(&to.scheme) {
            Some(RoundingRule::Twice) => round(
                draft,
                codes,
                Rounding::FixedPoint(Rescaling { from: from.scale, to: to.scale, slope: 1.0, terms: 1 }),
            ),
            Some(RoundingRule::TiesUp) => {
                let amount = draft.network.add_constant("offset", Tensor::vector(tie_break(to)));
                let moved = draft.derive(codes, "moved", DType::F32);
                round_into(draft, &[codes, amount], moved, UPWARDS);
                moved
            }
            _ => codes,
        }
    }
}

fn tie_break(output: Params) -> Vec<f32> {
    vec![TIE_BREAK * output.scale]
}

/// For each of a layer's weight scales, how far a fixed-point kernel's first rounding moves a result.
///
/// The kernel multiplies a sum by a factor between 0.5 and 1 and rounds. It then shifts right and rounds again,
/// so a value within half a unit of the first rounding below a tie counts as that tie.
pub fn fixed_point_offsets(plan: &Plan, quantization: &Quantization, layer: &Node) -> Vec<f32> {
    let output = layer.output(0).and_then(|output| plan.stored.get(&output).copied());
    let Some((input, output)) = plan.layer_input(layer.id).zip(output) else { return vec![0.0] };
    let (input, output) = (quantization[input].scale, quantization[output].scale);
    let offset = |weight: f32| {
        let shift = -((weight * input / output).log2().floor() + 1.0);
        if shift > 0.0 { output * (-shift - 1.0).exp2() } else { 0.0 }
    };
    quantization.weights[&layer.id].steps.iter().map(|step| offset(step.scale)).collect()
}

/// How many inputs each result is the mean of, if the shapes tell.
fn terms(network: &Network, node: &Node) -> Option<usize> {
    if node.kind() != Kind::Average {
        return Some(1);
    }
    let count = |value: Option<ValueId>| -> Option<usize> {
        network[value?].shape.as_ref()?.iter().map(|size| size.fixed()).product()
    };
    count(node.input(0))?.checked_div(count(node.output(0))?).filter(|&terms| terms > 0)
}
