//! The record of one node, or of one stored tensor.

use std::collections::{BTreeMap, HashSet};

use super::{Stored, TensorErrors, result};
use crate::evaluate::{TensorError, decibels};
use crate::ir::{Kind, Node, NodeId, ValueId, Wiring};
use crate::plan::{Compute, EncodingId, Quantization};
use crate::recipe::Planned;
use crate::record::{Bars, NodeRecord, Role, Storage, TensorRecord};
use crate::scheme::{Range, Scheme};
use crate::settings::{Activations, Strategy};
use crate::stages::Optimized;
use crate::stats::Histogram;
use crate::target::BiasType;
use crate::tensor::Tensor;

const BARS: usize = 48;

fn bars(histogram: &Histogram) -> Option<Bars> {
    Some(histogram.bars(histogram.bins().map(|(bin, _)| bin).reduce(Range::union)?, BARS))
}

/// From an even draw of a float32 constant's elements.
fn bars_of_constant(constant: &Tensor) -> Option<Bars> {
    let drawn = constant.bytes().as_chunks().0.iter().step_by((constant.count() / 2048) | 1);
    let mut histogram = Histogram::default();
    drawn.for_each(|bytes| histogram.add(&[f32::from_le_bytes(*bytes)]));
    bars(&histogram)
}

pub(super) struct Recorder<'a> {
    pub optimized: &'a Optimized,
    pub planned: &'a Planned,
    pub wiring: Wiring<'a>,
    pub quantization: Option<&'a Quantization>,
    pub errors: &'a TensorErrors,
    pub error_shares: &'a BTreeMap<NodeId, f64>,
    pub time_shares: Option<&'a BTreeMap<NodeId, f64>>,
}

impl Recorder<'_> {
    fn error(&self, key: (ValueId, Option<EncodingId>)) -> Option<&TensorError> {
        self.errors.get(&key).filter(|error| error.signal > 0.0)
    }

    /// `seen` has the constants that earlier nodes have read.
    pub fn node(&self, node: &Node, seen: &mut HashSet<ValueId>) -> Option<NodeRecord> {
        let (network, plan) = (&self.planned.transformed.network, &self.planned.plan);
        let (decision, layer) = (plan.nodes.get(&node.id)?, plan.layers.get(&node.id));
        let mut constants = Vec::new();
        for (slot, value) in node.inputs.iter().enumerate().filter_map(|(slot, input)| Some((slot, (*input)?))) {
            let Some(constant) = network[value].constant.as_ref().filter(|_| seen.insert(network.original(value)))
            else {
                continue;
            };
            let bits =
                match (plan.weight_forms(node.id).find(|(own, _)| *own == slot), plan.reads.get(&(node.id, slot))) {
                    (Some((_, form)), _) => Some(usize::from(form.bits)),
                    (_, Some(id)) => plan.encodings[id.0].scheme.dtype().bits(),
                    _ => (decision.compute == Compute::Half && network[value].is_f32()).then_some(16),
                };
            let float_bytes = constant.bytes().len();
            constants.push((
                float_bytes as u64,
                bits.map_or(float_bytes, |bits| (constant.count() * bits).div_ceil(8)) as u64,
                value,
            ));
        }
        let error = result(&self.wiring, plan, node).and_then(|key| self.error(key));
        let read = plan.layer_input(node.id).zip(layer.and_then(|layer| node.input(layer.linear.input_slot)));
        let read = read
            .filter(|(_, input)| !plan.stored.contains_key(input))
            .and_then(|(id, input)| self.error((input, Some(id))));
        let power = |(slot, _)| Some(self.quantization?.weights_in(plan, node.id, slot)?.power);
        let weights = plan
            .weight_forms(node.id)
            .filter_map(power)
            .filter(|power| power.signal > 0.0)
            .map(|power| power.noise / power.signal);
        let own: f64 = error.into_iter().chain(read).map(|error| error.own / error.signal).chain(weights).sum();
        let is_absorbed = node.input(0).is_some_and(|input| plan.absorbed.contains_key(&input));
        let quantize = &self.optimized.settings.quantize;
        let only_weights = quantize.activations != Activations::Calibrated && quantize.scheme != Some(Scheme::Float16);
        let counts = node.kind() == Kind::Weighted
            || crate::cost::matrix_weights(network, node) > 0
            || !only_weights && node.kind() != Kind::Shape;
        Some(NodeRecord {
            name: network.label(node).to_owned(),
            op: node.op.clone(),
            compute: decision.compute,
            reason: decision.reason.clone(),
            stays_float: decision.compute == Compute::Float && counts,
            float_bytes: constants.iter().map(|(float_bytes, ..)| float_bytes).sum(),
            bytes: constants.iter().map(|(_, bytes, _)| bytes).sum(),
            largest_constant: constants.iter().max().map(|&(.., value)| network[value].name.clone()),
            own_db: (own > 0.0 && decision.compute != Compute::Float && !is_absorbed).then(|| decibels(1.0, own)),
            accumulated_db: error
                .filter(|error| error.accumulated > 0.0)
                .map(|error| decibels(error.signal, error.accumulated)),
            error_share: self.error_shares.get(&node.id).copied(),
            time_share: self.time_shares.and_then(|shares| shares.get(&node.id).copied()),
        })
    }

    pub fn tensor(&self, stored: Stored, node: Option<&Node>) -> Option<TensorRecord> {
        let (network, plan, quantization) = (&self.planned.transformed.network, &self.planned.plan, self.quantization);
        let line = |name: &str, role, storage, reason: String| TensorRecord {
            name: name.to_owned(),
            node: node.map_or("", |node| network.label(node)).to_owned(),
            role,
            storage,
            range: None,
            scale: None,
            offset: None,
            own_db: None,
            accumulated_db: None,
            reason,
            histogram: None,
        };
        Some(match stored {
            Stored::Encoded(value, id) => {
                let role = if network[value].constant.is_some() { Role::Constant } else { Role::Activation };
                let error = self.error((value, Some(id)));
                TensorRecord {
                    range: quantization.map(|solved| solved.ranges[id.0]),
                    scale: quantization.map(|solved| Range::of(solved[id].scale, solved[id].scale)),
                    offset: quantization.map(|solved| solved[id].offset),
                    own_db: error.filter(|error| error.own > 0.0).map(|error| decibels(error.signal, error.own)),
                    accumulated_db: error
                        .filter(|error| error.accumulated > 0.0)
                        .map(|error| decibels(error.signal, error.accumulated)),
                    histogram: match &network[value].constant {
                        Some(constant) => quantization.and_then(|_| bars_of_constant(constant)),
                        None => error.and_then(|error| bars(&error.histogram)),
                    },
                    ..line(
                        &network[value].name,
                        role,
                        Storage::Encoded(plan.encodings[id.0].scheme),
                        self.origin(value, id),
                    )
                }
            }
            Stored::Weights(id, slot) => {
                let ((_, form), weight) = (plan.weight_forms(id).find(|(own, _)| *own == slot)?, &node?.input(slot)?);
                let reason = match plan.pins.get(weight) {
                    Some(pin) => format!("override.{}", pin.index),
                    None if form.saturates => "target rule: pairs fit 16 bits".to_owned(),
                    None => plan.nodes[&id].reason.clone(),
                };
                let weights = quantization.and_then(|solved| solved.weights_in(plan, id, slot));
                TensorRecord {
                    range: weights.map(|weights| weights.range),
                    scale: weights.map(|weights| weights.scales()),
                    offset: weights.filter(|_| !form.zero_points).map(|_| 0),
                    histogram: weights.and_then(|_| bars_of_constant(network[*weight].constant.as_ref()?)),
                    own_db: weights
                        .filter(|weights| weights.power.noise > 0.0)
                        .map(|weights| decibels(weights.power.signal, weights.power.noise)),
                    ..line(
                        &network[*weight].name,
                        Role::Weight,
                        Storage::Weights {
                            bits: form.bits,
                            granularity: form.granularity,
                            block_size: form.block_size,
                        },
                        reason,
                    )
                }
            }
            Stored::Bias(id) => {
                let layer = &plan.layers[&id];
                let name = &network[layer.bias?].name;
                let scales = quantization.and_then(|solved| solved.bias_codes(plan, id)).map(|(_, scales)| scales);
                let storage = Storage::Bias { bits: if layer.bias_type == BiasType::Int64 { 64 } else { 32 } };
                TensorRecord {
                    offset: scales.as_ref().map(|_| 0),
                    scale: scales.and_then(|scales| scales.into_iter().map(|s| Range::of(s, s)).reduce(Range::union)),
                    ..line(name, Role::Bias, storage, "input scale times weight scale".to_owned())
                }
            }
        })
    }

    /// Where an encoded tensor's range comes from.
    fn origin(&self, value: ValueId, id: EncodingId) -> String {
        let (network, plan) = (&self.planned.transformed.network, &self.planned.plan);
        let (encoding, settings) = (&plan.encodings[id.0], &self.optimized.settings);
        let is_scaled = self.planned.transformed.origin(value).1.is_some();
        match encoding.pin {
            _ if encoding.fixed.is_some() => "target rule: fixed scale".to_owned(),
            _ if encoding.members[0] != value => format!("tied to {}", network[encoding.members[0]].name),
            Some(pin) => format!("override.{}", pin.index),
            None if network[value].constant.is_some() => "its own values".to_owned(),
            None if settings.refine.strategy == Some(Strategy::Static) => "static".to_owned(),
            None if is_scaled => format!("{}, channels scaled", settings.method()),
            None => settings.method().to_string(),
        }
    }
}
