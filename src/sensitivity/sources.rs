//! Each source of a quantized network's error, and what it is predicted to cost.

use std::collections::BTreeMap;

use super::Sensitivities;
use crate::ir::{Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::plan::{Compute, EncodingId, Layer, Plan, Quantization};

/// What a source is taken to cost where no gradient reached it: as much as 8 bits mostly do in a small network.
const UNKNOWN_ERROR: f64 = 0.01;
/// Nothing is free, so a search that goes far enough removes every source.
const LEAST_ERROR: f64 = 1e-9;
/// The variance of rounding to float16, as a share of a value's square.
const HALF_NOISE: f64 = 4e-8;

/// A solved plan for a network whose channels may have been scaled.
pub struct Quantized<'a> {
    pub network: &'a Network,
    pub plan: &'a Plan,
    pub quantization: &'a Quantization,
    /// The value of the float network that a value stands for, and the factors that divide its channels.
    pub origin: &'a (dyn Fn(ValueId) -> (ValueId, Option<&'a [f32]>) + Sync),
    pub corrects_bias: bool,
}

/// By the ids of the float network.
#[derive(Debug, Clone, Default)]
pub struct ErrorSources {
    /// Rounding and clipping an activation to its calibrated range.
    pub tensors: BTreeMap<ValueId, f64>,
    /// Rounding a layer's weights.
    pub weights: BTreeMap<NodeId, f64>,
    /// What else a node rounds while it is quantized: constant operands, or its inputs to float16.
    pub operands: BTreeMap<NodeId, f64>,
    /// Rounding a layer's input over a range taken at run time, whether or not it does so now.
    pub runtime: BTreeMap<NodeId, f64>,
}

fn known(error: Option<f32>) -> f64 {
    error.map(f64::from).filter(|error| error.is_finite()).map_or(UNKNOWN_ERROR, |error| error.max(LEAST_ERROR))
}

impl Sensitivities {
    /// `float` is the network on which the sensitivities were measured.
    pub fn sources(&self, float: &Network, quantized: &Quantized<'_>) -> ErrorSources {
        let Quantized { network, plan, quantization, origin, .. } = *quantized;
        let (wiring, mut sources) = (Wiring::new(network), ErrorSources::default());
        let originals: BTreeMap<_, _> = float.nodes().map(|node| (node.id, node)).collect();
        let reads = |node: &Node| {
            let slots = node.inputs.iter().enumerate();
            slots.filter_map(|(slot, input)| input.zip(plan.reads.get(&(node.id, slot)).copied())).collect::<Vec<_>>()
        };
        let mut rounded: BTreeMap<ValueId, EncodingId> = network.nodes().flat_map(reads).collect();
        rounded.extend(&plan.stored);
        for (value, id) in rounded {
            let is_moved =
                |writer: &Node| writer.kind() != Kind::Clamp && reads(writer).iter().any(|(_, read)| *read == id);
            if network[value].constant.is_none()
                && !plan.absorbed.contains_key(&value)
                && !wiring.writer(value).is_some_and(is_moved)
            {
                let (original, factors) = origin(value);
                let error = self
                    .range(original)
                    .map(|model| model.error(plan.encodings[id.0].scheme, quantization.ranges[id.0], factors));
                sources.tensors.entry(original).or_insert(known(error));
            }
        }
        for (node, &original) in network.nodes().filter_map(|node| Some((node, originals.get(&node.id)?))) {
            if let Some(layer) = plan.layers.get(&node.id) {
                sources.weights.insert(node.id, known(self.weight_error(quantized, node, original, layer)));
            }
            for (_, weights) in quantization.stored_inputs(plan, node.id) {
                let share = weights.power.noise / weights.power.signal.max(f64::MIN_POSITIVE);
                *sources.weights.entry(node.id).or_default() += known(self.relative_error(original, share));
            }
            if plan.weight_count(node.id) > 0 {
                let input =
                    node.input(plan.layers.get(&node.id).map_or(0, |layer| layer.linear.input_slot)).map(origin);
                let error = input.and_then(|(input, factors)| Some(self.range(input)?.runtime_error(factors)));
                sources.runtime.insert(node.id, known(error));
            }
            // A constant's error is taken to be as large a share of the node's result as it is of the constant.
            let share = |(value, id): (ValueId, EncodingId)| {
                let values = network[value].constant.as_ref()?.to_f32();
                let errors =
                    values.iter().map(|&x| (x - quantization[id].dequantize(quantization[id].quantize(x))) / x);
                Some(
                    errors.filter(|error| error.is_finite()).map(|error| f64::from(error).powi(2)).sum::<f64>()
                        / values.len() as f64,
                )
            };
            let half = if plan.compute(node) == Compute::Half { HALF_NOISE } else { 0.0 };
            let share = half + reads(node).into_iter().filter_map(share).sum::<f64>();
            if share > 0.0 {
                sources.operands.insert(node.id, known(self.relative_error(original, share)));
            }
        }
        sources
    }

    fn weight_error(&self, quantized: &Quantized<'_>, node: &Node, original: &Node, layer: &Layer) -> Option<f32> {
        let weights = &quantized.quantization.weights[&node.id];
        let Some(model) = self.layer(original, layer, quantized.corrects_bias) else {
            return self.relative_error(original, weights.power.noise / weights.power.signal.max(f64::MIN_POSITIVE));
        };
        let [inputs, outputs] =
            [node.input(layer.linear.input_slot), node.output(0)].map(|value| (quantized.origin)(value?).1);
        let powers = model.powers(inputs);
        let rows = weights.steps.chunks_exact(model.grid.spans.len()).enumerate();
        let factor = |row: usize| outputs.map_or(1.0, |factors| factors[row]);
        Some(
            rows.map(|(row, steps)| model.row_error(&powers, row, steps.iter().map(|step| step.scale * factor(row))))
                .sum(),
        )
    }

    /// The cost of noise in a node's result that has `share` of its power.
    fn relative_error(&self, node: &Node, share: f64) -> Option<f32> {
        let channels = self.effects(node.output(0)?)?.iter();
        Some(share as f32 * channels.map(|of| of.noise * (of.within + of.between + of.mean * of.mean)).sum::<f32>())
    }
}
