//! The account of one node, or of one stored tensor.

use super::{Stored, result};
use crate::calibrate::{TensorError, decibels};
use crate::ir::{Kind, Network, Node, ValueId, Wiring};
use crate::plan::{Compute, EncodingId, Layer, Plan};
use crate::record::{Bars, NodeRecord, Role, TensorRecord};
use crate::scheme::{Range, Scheme};
use crate::settings::{Activations, Granularity, Strategy};
use crate::stages::Optimized;
use crate::stages::quantize::Attempt;
use crate::stages::refine::Refined;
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

pub(super) struct Account<'a> {
    pub optimized: &'a Optimized,
    pub network: &'a Network,
    pub wiring: Wiring<'a>,
    pub plan: &'a Plan,
    pub solved: Option<(&'a Refined, &'a Attempt)>,
}

impl Account<'_> {
    /// Whether the target runs this integer layer in a float kernel all the same.
    pub fn is_unfused(&self, node: &Node) -> bool {
        let target = &self.optimized.target;
        let Some(scheme) = self.plan.compute(node).scheme().filter(|_| node.kind() == Kind::Weighted) else {
            return false;
        };
        let written =
            result(&self.wiring, self.plan, node).filter(|(_, encoding)| encoding.is_some()).map(|(value, _)| value);
        let branches = node.input(0).into_iter().chain(written).any(|value| self.wiring.readers(value).len() > 1);
        let is_signed = matches!(scheme, Scheme::QAsymmS8 | Scheme::QSymmS8);
        target.emulated_schemes.contains(&scheme) || target.signed_branches_unfused && is_signed && branches
    }

    fn error(&self, key: (ValueId, Option<EncodingId>)) -> Option<&TensorError> {
        self.solved?.1.errors.get(&key).filter(|error| error.signal > 0.0)
    }

    pub fn node(&self, node: &Node) -> Option<NodeRecord> {
        let decision = self.plan.nodes.get(&node.id)?;
        let layer = self.plan.layers.get(&node.id);
        let mut bytes = [0, 0];
        for (slot, value) in node.inputs.iter().enumerate().filter_map(|(slot, input)| Some((slot, (*input)?))) {
            let Some(constant) = &self.network[value].constant else { continue };
            let bits =
                match (layer.filter(|layer| layer.linear.weight_slot == slot), self.plan.reads.get(&(node.id, slot))) {
                    (Some(layer), _) => Some(usize::from(layer.form.bits)),
                    (_, Some(id)) => self.plan.encodings[id.0].scheme.dtype().bits(),
                    _ => (decision.compute == Compute::Half && self.network[value].is_f32()).then_some(16),
                };
            bytes[0] += constant.bytes().len() as u64;
            bytes[1] += bits.map_or(constant.bytes().len(), |bits| (constant.count() * bits).div_ceil(8)) as u64;
        }
        let error = result(&self.wiring, self.plan, node).and_then(|key| self.error(key));
        let read = self.plan.layer_input(node.id).zip(layer.and_then(|layer| node.input(layer.linear.input_slot)));
        let read = read
            .filter(|(_, input)| !self.plan.stored.contains_key(input))
            .and_then(|(id, input)| self.error((input, Some(id))));
        let weights = self.solved.and_then(|(_, attempt)| attempt.quantization.weights.get(&node.id));
        let weights =
            weights.map(|weights| weights.power).filter(|power| power[0] > 0.0).map(|[signal, noise]| noise / signal);
        let own: f64 = error.into_iter().chain(read).map(|error| error.own / error.signal).chain(weights).sum();
        let is_absorbed = node.input(0).is_some_and(|input| self.plan.absorbed.contains_key(&input));
        let quantize = &self.optimized.settings.quantize;
        let only_weights = quantize.activations != Activations::Calibrated && quantize.scheme != Some(Scheme::Float16);
        let counts = node.kind() == Kind::Weighted || !only_weights && node.kind() != Kind::Shape;
        Some(NodeRecord {
            name: self.network.label(node).to_owned(),
            op: node.op.clone(),
            compute: decision.compute.to_string(),
            reason: decision.reason.clone(),
            stays_float: decision.compute == Compute::Float && counts,
            bytes,
            own_db: (own > 0.0 && decision.compute != Compute::Float && !is_absorbed).then(|| decibels(1.0, own)),
            accumulated_db: error.map(|error| decibels(error.signal, error.accumulated)),
        })
    }

    pub fn tensor(&self, stored: Stored, node: Option<&Node>) -> Option<TensorRecord> {
        let line = |name: &str, role, storage: String, reason: String| TensorRecord {
            name: name.to_owned(),
            node: node.map_or("", |node| self.network.label(node)).to_owned(),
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
        let quantization = self.solved.map(|(_, attempt)| &attempt.quantization);
        Some(match stored {
            Stored::Encoded(value, id) => {
                let role = if self.network[value].constant.is_some() { Role::Constant } else { Role::Activation };
                let statistics = self.solved.and_then(|(refined, _)| refined.statistics.as_ref()?.get(value));
                let error = self.error((value, Some(id)));
                TensorRecord {
                    range: quantization.map(|solved| solved.ranges[id.0]),
                    scale: quantization.map(|solved| Range::of(solved[id].scale, solved[id].scale)),
                    offset: quantization.map(|solved| solved[id].offset),
                    own_db: error.map(|error| decibels(error.signal, error.own)),
                    accumulated_db: error.map(|error| decibels(error.signal, error.accumulated)),
                    histogram: match &self.network[value].constant {
                        Some(constant) => quantization.and_then(|_| bars_of_constant(constant)),
                        None => statistics
                            .and_then(|all| all.histogram.as_deref())
                            .or(error.map(|error| &error.histogram))
                            .and_then(bars),
                    },
                    ..line(
                        &self.network[value].name,
                        role,
                        self.plan.encodings[id.0].scheme.to_string(),
                        self.origin(value, id),
                    )
                }
            }
            Stored::Weights(id) => {
                let Layer { form, weight, .. } = &self.plan.layers[&id];
                let size =
                    if form.granularity == Granularity::Block { form.block_size.to_string() } else { String::new() };
                let reason = match self.plan.pins.get(weight) {
                    Some(pin) => format!("override {}", pin.index + 1),
                    None if form.saturates => "target rule: pairs fit 16 bits".to_owned(),
                    None => self.plan.nodes[&id].reason.clone(),
                };
                let weights = quantization.map(|solved| &solved.weights[&id]);
                TensorRecord {
                    range: weights.map(|weights| weights.range),
                    scale: weights.map(|weights| weights.scales()),
                    offset: weights.filter(|_| !form.zero_points).map(|_| 0),
                    histogram: weights.and_then(|_| bars_of_constant(self.network[*weight].constant.as_ref()?)),
                    own_db: weights.map(|weights| decibels(weights.power[0], weights.power[1])),
                    ..line(
                        &self.network[*weight].name,
                        Role::Weight,
                        format!("int{}/{}{size}", form.bits, form.granularity),
                        reason,
                    )
                }
            }
            Stored::Bias(id) => {
                let layer = &self.plan.layers[&id];
                let name = &self.network[layer.bias?].name;
                let scales = quantization.and_then(|solved| solved.bias_codes(self.plan, id)).map(|(_, scales)| scales);
                let storage = if layer.bias_type == BiasType::Int64 { "int64" } else { "int32" };
                TensorRecord {
                    offset: scales.as_ref().map(|_| 0),
                    scale: scales.and_then(|scales| scales.into_iter().map(|s| Range::of(s, s)).reduce(Range::union)),
                    ..line(name, Role::Bias, storage.to_owned(), "input scale times weight scale".to_owned())
                }
            }
        })
    }

    /// Where an encoded tensor's range comes from.
    fn origin(&self, value: ValueId, id: EncodingId) -> String {
        let (encoding, settings) = (&self.plan.encodings[id.0], &self.optimized.settings);
        let is_scaled = self.solved.is_some_and(|(refined, _)| refined.scaling.scaled.contains_key(&value));
        match encoding.pin {
            _ if encoding.fixed.is_some() => "target rule: fixed scale".to_owned(),
            _ if encoding.members[0] != value => format!("tied to {}", self.network[encoding.members[0]].name),
            Some(pin) => format!("override {}", pin.index + 1),
            None if self.network[value].constant.is_some() => "its own values".to_owned(),
            None if settings.refine.strategy == Some(Strategy::Static) => "static".to_owned(),
            None if is_scaled => format!("{}, channels scaled", settings.method()),
            None => settings.method().to_string(),
        }
    }
}
