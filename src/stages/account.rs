//! Writes down what a run decided and measured.

use std::collections::{BTreeSet, HashSet};

use itertools::Itertools;

use super::Optimized;
use super::quantize::Attempt;
use super::refine::Refined;
use crate::ir::{Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::measure::{Statistics, TensorError, decibels};
use crate::plan::{Compute, EncodingId, Layer, Plan};
use crate::record::{Bars, NodeRecord, RangeRecord, Record, Role, TensorRecord};
use crate::scheme::{Range, Scheme};
use crate::settings::{Activations, Granularity, Method, Strategy};
use crate::stats::Histogram;
use crate::target::BiasType;
use crate::tensor::Tensor;

const BARS: usize = 48;

/// A tensor that is stored in fewer bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stored {
    Encoded(ValueId, EncodingId),
    Weights(NodeId),
    Bias(NodeId),
}

/// Every such tensor in graph order, with the node that it goes with.
fn stored<'a>(network: &'a Network, plan: &'a Plan) -> impl Iterator<Item = (Stored, Option<&'a Node>)> {
    let wiring = Wiring::new(network);
    let kept = move |value: ValueId| {
        plan.stored.get(&value).filter(|_| !plan.absorbed.contains_key(&value)).map(|&id| Stored::Encoded(value, id))
    };
    let inputs = network
        .entries
        .iter()
        .flat_map(|&entry| &network[entry].inputs)
        .filter_map(move |&input| Some((kept(input)?, None)));
    let of_node = move |node: &'a Node| {
        let read = |(slot, value): (usize, ValueId)| {
            let id = plan.reads.get(&(node.id, slot)).filter(|_| !plan.absorbed.contains_key(&value))?;
            Some((
                Stored::Encoded(value, *id),
                if network[value].constant.is_some() { Some(node) } else { wiring.writer(value) },
            ))
        };
        let layer = plan.layers.get(&node.id);
        let bias = layer.filter(|layer| layer.bias_type != BiasType::Float32).map(|_| Stored::Bias(node.id));
        let own = layer
            .map(|_| Stored::Weights(node.id))
            .into_iter()
            .chain(bias)
            .chain(node.output_values().filter_map(kept));
        node.data_inputs().filter_map(read).chain(own.map(|stored| (stored, Some(node)))).collect_vec()
    };
    inputs.chain(network.nodes().flat_map(of_node)).unique_by(|(stored, _)| *stored)
}

/// The value that shows a node's work: its output after any bias and absorbed clamp.
fn result(wiring: &Wiring<'_>, plan: &Plan, node: &Node) -> Option<(ValueId, Option<EncodingId>)> {
    let mut value = node.output(0)?;
    if plan.layers.get(&node.id).and_then(|layer| layer.bias_site).is_some_and(|(adder, _)| adder != node.id) {
        value = wiring.sole_reader(value)?.0.output(0)?;
    }
    let value = plan.absorbed.get(&value).copied().unwrap_or(value);
    Some((value, plan.stored.get(&value).copied()))
}

/// The activations whose errors the account gives.
pub(super) fn watched(network: &Network, plan: &Plan) -> Vec<(ValueId, Option<EncodingId>)> {
    let wiring = Wiring::new(network);
    let of_stored = |(stored, node): (Stored, Option<&Node>)| match stored {
        Stored::Encoded(value, id) => network[value].constant.is_none().then_some((value, Some(id))),
        _ => result(&wiring, plan, node?),
    };
    let halves = network.nodes().filter(|node| plan.compute(node) == Compute::Half && node.kind() == Kind::Weighted);
    let halves = halves.filter_map(|node| result(&wiring, plan, node));
    stored(network, plan).filter_map(of_stored).chain(halves).collect::<BTreeSet<_>>().into_iter().collect()
}

/// A weighted node's multiplications per sample or, where no shapes were measured, its weights.
pub(super) fn work(network: &Network, node: &Node, statistics: Option<&Statistics>) -> f64 {
    let measured =
        |value: Option<ValueId>| statistics.and_then(|all| all.get(value?).map(|one| (one, all.samples as f64)));
    match (network.linear(node), measured(node.output(0))) {
        (Some(linear), Some((output, samples))) => {
            output.elements as f64 / samples
                * (linear.columns() / if linear.is_transposed() { linear.groups() } else { 1 }) as f64
        }
        (Some(linear), None) => (linear.rows() * linear.columns()) as f64,
        (None, Some((output, samples))) if node.kind() == Kind::Weighted => {
            output.elements as f64 / samples * measured(node.input(0)).map_or(1, |(input, _)| input.width) as f64
        }
        _ => 0.0,
    }
}

/// The account of a plan, with its numbers if it has been solved.
pub(super) fn planned(
    optimized: &Optimized,
    network: &Network,
    plan: &Plan,
    solved: Option<(&Refined, &Attempt)>,
) -> Record {
    let account = Account { optimized, network, wiring: Wiring::new(network), plan, solved };
    let statistics = solved.and_then(|(refined, _)| refined.statistics.as_ref());
    let unfused = network.nodes().filter(|node| account.is_unfused(node)).collect_vec();
    let unfused_ids: HashSet<_> = unfused.iter().map(|node| node.id).collect();
    let is_integer = |node: &&Node| {
        matches!(plan.compute(node), Compute::Integer(_) | Compute::Runtime) && !unfused_ids.contains(&node.id)
    };
    let work = |node| work(network, node, statistics);
    let total: f64 = network.nodes().map(work).sum();
    let mut notes = Vec::new();
    if let Some(first) = unfused.first() {
        notes.push(format!(
            "The target `{}` will run {} of the layers in float kernels, `{}` first: the values are right, but there is no \
             speed to gain. Its integer kernels take every layer in {}.",
            optimized.target.name,
            unfused.len(),
            network.label(first),
            optimized.target.schemes[0],
        ));
    }
    Record {
        settings: settings(optimized, !plan.encodings.is_empty()),
        rewrites: optimized.rewrites.clone(),
        nodes: network.nodes().filter_map(|node| account.node(node)).collect(),
        tensors: stored(network, plan).filter_map(|(stored, node)| account.tensor(stored, node)).collect(),
        integer_share: if total > 0.0 {
            network.nodes().filter(is_integer).map(work).sum::<f64>() / total + 0.0
        } else {
            0.0
        },
        notes,
        ..Record::default()
    }
}

pub(super) fn measured(refined: &Refined, attempt: &Attempt) -> Record {
    let (network, plan) = (&refined.network, &attempt.plan);
    let mut record = planned(&refined.optimized, network, plan, Some((refined, attempt)));
    let inputs = network.entries.iter().flat_map(|&entry| network[entry].inputs.clone());
    let activations =
        inputs.chain(network.nodes().flat_map(Node::output_values)).filter(|&v| network[v].is_f32()).collect_vec();
    let statistics = refined.statistics.as_ref();
    let range = |&value: &ValueId| {
        let (range, origin) = match (plan.pins.get(&value), &refined.table) {
            (Some(pin), _) => (pin.range, format!("override {}", pin.index + 1)),
            (None, Some(table)) => (*table.get(&value)?, "static".to_owned()),
            (None, None) => (statistics?.extent(value)?, "measured".to_owned()),
        };
        Some(RangeRecord { tensor: network[value].name.clone(), range, origin })
    };
    record.ranges = activations.iter().filter_map(range).collect();
    let is_non_finite =
        |value: &&ValueId| statistics.and_then(|all| all.get(**value)).is_some_and(|one| one.extent.non_finite);
    let non_finite =
        activations.iter().filter(is_non_finite).map(|&value| format!("`{}`", network[value].name)).collect_vec();
    if !non_finite.is_empty() {
        let more = if non_finite.len() > 3 { " and others" } else { "" };
        record.notes.push(format!(
            "Non-finite values (NaN or infinity) in {}{more} were left out of the ranges.",
            non_finite.iter().take(3).join(", ")
        ));
    }
    if refined.optimized.settings.quantize.methods().changes_weights() && !attempt.had_samples {
        record.notes.push(
            "Weights were rounded to nearest: the other methods need calibration samples and the dynamic strategy."
                .to_owned(),
        );
    }
    if !plan.quantizes_anything() {
        record.notes.push("Nothing is quantized: every node stays float.".to_owned());
    }
    record.notes.extend(refined.reference.as_ref().and_then(|reference| reference.note.clone()));
    Record { accuracy: attempt.accuracy.clone(), ..record }
}

/// The settings that had an effect, as dotted keys.
fn settings(optimized: &Optimized, has_ranges: bool) -> Vec<(String, String)> {
    let mut resolved = optimized.settings.clone();
    let (methods, method) = (resolved.quantize.methods(), resolved.method());
    let strategy = resolved.refine.strategy.unwrap_or(Strategy::Dynamic);
    resolved.refine.strategy = has_ranges.then_some(strategy);
    resolved.refine.method = (has_ranges && strategy == Strategy::Dynamic).then_some(method);
    let quantize = &mut resolved.quantize;
    quantize.target = Some(optimized.target.name.clone().into());
    quantize.scheme.get_or_insert(optimized.target.schemes[0]);
    quantize.preserve_type = Some(optimized.plan.preserve_type);
    quantize.channel_scaling = Some(methods.channel_scaling);
    quantize.bias_correction = Some(methods.bias_correction);
    quantize.refit = Some(methods.refit);
    quantize.compensated_rounding = Some(methods.compensated_rounding);
    quantize.weight_scale_search = Some(methods.weight_scale_search);

    fn flatten(key: String, value: toml::Value, lines: &mut Vec<(String, String)>) {
        let under =
            |inner: &dyn std::fmt::Display| if key.is_empty() { inner.to_string() } else { format!("{key}.{inner}") };
        match value {
            toml::Value::Table(table) => {
                table.into_iter().for_each(|(inner, value)| flatten(under(&inner), value, lines))
            }
            toml::Value::Array(tables) if tables.iter().all(toml::Value::is_table) => {
                tables.into_iter().enumerate().for_each(|(index, table)| flatten(under(&(index + 1)), table, lines));
            }
            toml::Value::Array(ends) => {
                let mut ends = ends.iter().filter_map(toml::Value::as_float).map(|end| format!("{:?}", end as f32));
                lines.push((key, format!("[{}]", ends.join(", "))));
            }
            value => lines.push((key, value.to_string())),
        }
    }
    let mut lines = Vec::new();
    flatten(String::new(), toml::Value::try_from(&resolved).expect("settings are plain data"), &mut lines);
    let has_blocks = optimized.plan.layers.values().any(|layer| layer.form.granularity == Granularity::Block);
    lines.retain(|(key, value)| match key.as_str() {
        "refine.percentile" => resolved.refine.method == Some(Method::Percentile),
        "quantize.block-size" => has_blocks,
        _ => !(key.starts_with("optimize.") && value == "true"),
    });
    lines
}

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

struct Account<'a> {
    optimized: &'a Optimized,
    network: &'a Network,
    wiring: Wiring<'a>,
    plan: &'a Plan,
    solved: Option<(&'a Refined, &'a Attempt)>,
}

impl Account<'_> {
    /// Whether the target runs this integer layer in a float kernel all the same.
    fn is_unfused(&self, node: &Node) -> bool {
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

    fn node(&self, node: &Node) -> Option<NodeRecord> {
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

    fn tensor(&self, stored: Stored, node: Option<&Node>) -> Option<TensorRecord> {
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
