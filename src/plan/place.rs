//! Decides what each node computes on, and how each layer's weights are stored.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::weights::WeightForm;
use super::{Compute, Decision, Layer, Plan, Site};
use crate::error::{Error, Result};
use crate::format::tflite;
use crate::ir::{Format, Kind, Linear, Node, NodeId, ValueId, operators};
use crate::scheme::Scheme;
use crate::settings::{Activations, Granularity};
use crate::target::{BiasType, Placement};
use crate::tensor::ChannelAxis;

/// A constant this large beside activations is an attention mask, which no scale can hold.
const MASK_MAGNITUDE: f32 = 9e3;
/// Smaller tables save too little to be worth their error.
const LEAST_TABLE: usize = 1024;
/// In a network with more layers than this, the first and last are too few to matter for size.
const FEW_LAYERS: usize = 4;
/// Narrower feed-forward blocks belong to networks too small to have grown outliers.
const FEED_FORWARD_WIDTH: usize = 1024;

/// Whether a value would be at hand as codes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    /// Floats that cost nothing either way: inputs, constants, outputs of kernels that write floats.
    Neutral,
    /// Codes from an integer layer.
    Near,
    /// The result of real float arithmetic.
    Far,
}

enum Verdict {
    Settled(Compute, String),
    /// It has an integer kernel, and its neighbours decide.
    Open(Scheme),
}

pub(super) fn decide(site: &Site<'_>, end_to_end: bool) -> Result<BTreeMap<NodeId, Decision>> {
    let network = site.network;
    let handles_floats = |node: &&Node| node.input_values().chain(node.output_values()).any(|v| network[v].is_f32());
    let verdicts = network.nodes().filter(handles_floats).map(|node| (node, judge(site, node))).collect_vec();
    let end_to_end = end_to_end || !network.nodes().any(|node| network.linear(node).is_some());
    let (inputs, outputs) = site.boundary();

    let mut reach: HashMap<ValueId, Reach> = HashMap::new();
    let mut wanted: HashSet<ValueId> = site.wishes.pins.keys().copied().collect();
    if end_to_end {
        reach.extend(inputs.iter().map(|&input| (input, Reach::Near)));
        wanted.extend(outputs);
    }
    reach.extend(site.wishes.pins.keys().map(|&pinned| (pinned, Reach::Near)));
    let mut fed_codes = HashSet::new();
    for (node, verdict) in &verdicts {
        let reaches = site.operands(node).into_iter().map(|(_, value)| *reach.get(&value).unwrap_or(&Reach::Neutral));
        let (least, most) = reaches.minmax().into_option().unwrap_or((Reach::Neutral, Reach::Neutral));
        // A product of two activations is too sensitive to take a float operand in.
        if most == Reach::Near && (node.kind() != Kind::Weighted || least == Reach::Near) {
            fed_codes.insert(node.id);
        }
        let result = match (verdict, node.kind()) {
            (Verdict::Settled(Compute::Integer(_), _), _) if end_to_end || !writes_floats(site, node) => Reach::Near,
            (Verdict::Settled(Compute::Integer(_), _), _) => Reach::Neutral,
            (Verdict::Open(_), _) | (_, Kind::Function(_) | Kind::Average | Kind::Mover | Kind::Resample) => most,
            _ => Reach::Far,
        };
        for value in site.results(node) {
            reach.entry(value).or_insert(result);
        }
    }

    let mut decisions = BTreeMap::new();
    for (node, verdict) in verdicts.into_iter().rev() {
        let (compute, reason) = match verdict {
            Verdict::Settled(compute, reason) => (compute, reason),
            Verdict::Open(_) if site.target.placement == Placement::Inputs => {
                (Compute::Float, "the target quantizes only the inputs of layers".to_owned())
            }
            Verdict::Open(_) if !fed_codes.contains(&node.id) => (Compute::Float, "its input is float".to_owned()),
            Verdict::Open(_) if !site.results(node).any(|value| wanted.contains(&value)) => {
                (Compute::Float, "no integer layer reads its output".to_owned())
            }
            Verdict::Open(scheme) => (Compute::Integer(scheme), reason_of_wish(site, node)),
        };
        if compute.scheme().is_some() {
            wanted.extend(site.operands(node).into_iter().map(|(_, value)| value));
        }
        decisions.insert(node.id, Decision { compute, reason });
    }
    if site.target.integer_only {
        refuse_floats(site, &decisions)?;
    }
    Ok(decisions)
}

pub(super) fn writes_floats(site: &Site<'_>, node: &Node) -> bool {
    site.target.float_output.contains(&node.op)
}

fn reason_of_wish(site: &Site<'_>, node: &Node) -> String {
    site.wishes.of(node).reason.clone().unwrap_or_else(|| "default".to_owned())
}

/// What can be said of a node without looking at how its neighbours are placed.
fn judge(site: &Site<'_>, node: &Node) -> Verdict {
    let (network, target, wish) = (site.network, site.target, site.wishes.of(node));
    let as_wished = |compute| Verdict::Settled(compute, reason_of_wish(site, node));
    let stays = |compute, reason: &str| Verdict::Settled(compute, reason.to_owned());
    match wish.scheme {
        Scheme::Float32 => return as_wished(Compute::Float),
        Scheme::Float16 => return as_wished(Compute::Half),
        _ if table(site, node).is_some() => return as_wished(Compute::WeightsOnly),
        _ => {}
    }
    let operands = site.operands(node);
    let mut touched = operands.iter().map(|&(_, value)| value).chain(site.results(node));
    let unmeasured = touched.any(|value| site.findings.unmeasured.contains(&value));
    let no_kernel = format!("the target has no {} kernel for {}", wish.scheme.dtype(), node.op);
    if let Some(linear) = network.linear(node) {
        return match wish.activations {
            Activations::Float => as_wished(Compute::WeightsOnly),
            _ if form(site, node, &linear, false).granularity == Granularity::Block => {
                stays(Compute::WeightsOnly, "weights in blocks run on float activations")
            }
            Activations::Runtime if wish.reason.is_none() && ends_feed_forward(site, node, &linear) => {
                stays(Compute::WeightsOnly, "a few tokens would set one range for all of its input")
            }
            Activations::Runtime if target.runtime_kernels.contains(&node.op) => as_wished(Compute::Runtime),
            Activations::Runtime => stays(Compute::Float, "ranges at run time would slow this operator down"),
            Activations::Calibrated if unmeasured => stays(Compute::Float, "no sample gave it finite values"),
            Activations::Calibrated if target.has_kernel(node, wish.scheme) => as_wished(Compute::Integer(wish.scheme)),
            Activations::Calibrated if target.activations.contains(&Activations::Float) => {
                stays(Compute::WeightsOnly, &no_kernel)
            }
            Activations::Calibrated => stays(Compute::Float, &no_kernel),
        };
    }
    let obstacle = match node.kind() {
        Kind::Shape => "it reads only a shape",
        _ if wish.calibrated().is_none() => &format!("activations are {}", wish.activations),
        _ if node.operator().is_none() => "unknown operator",
        _ if !target.has_kernel(node, wish.scheme) => &no_kernel,
        _ if operands.is_empty() => "it has no float32 operand",
        _ if unmeasured => "no sample gave it finite values",
        Kind::Clamp if network.clamp_bounds(node).is_none() => "its bounds are not constant",
        Kind::Weighted if !is_plain_product(site, node) => "its weights or bias have an unusual form",
        _ if !target.integer_only && !wish.scheme_is_overridden && meets_mask(site, node) => {
            "an attention mask would swamp its range"
        }
        _ if target.placement == Placement::Everywhere || wish.scheme_is_overridden => {
            return as_wished(Compute::Integer(wish.scheme));
        }
        _ => return Verdict::Open(wish.scheme),
    };
    stays(Compute::Float, obstacle)
}

/// The second layer of a transformer's feed-forward block, whose wide input holds the largest outliers.
/// Only ONNX runtimes take one range for all tokens; they scale the input of a weights-only layer in blocks.
fn ends_feed_forward(site: &Site<'_>, node: &Node, linear: &Linear) -> bool {
    let is_sequence = node.input(linear.input_slot).is_some_and(|input| site.network[input].rank() == Some(3));
    let narrows = linear.window.is_none() && linear.columns() >= FEED_FORWARD_WIDTH.max(4 * linear.rows());
    site.network.format == Format::Onnx
        && site.target.activations.contains(&Activations::Float)
        && is_sequence
        && narrows
}

/// A product of two activations. With a constant operand it would need a layer's care for saturation.
fn is_plain_product(site: &Site<'_>, node: &Node) -> bool {
    let constants = node.input_values().filter(|&value| site.network[value].constant.is_some()).count();
    node.input_values().count() == 2
        && (constants == 0 || !site.target.saturates)
        && node.ints("kernel_shape").is_none()
        && operators::tflite::weight_slot(node).is_none()
}

/// Whether a node applies a mask, or reads masked scores before a softmax has brought them back to scale.
fn meets_mask(site: &Site<'_>, node: &Node) -> bool {
    let writer = |reader: &Node| site.wiring.writer(reader.input(0)?);
    let source = writer(node).filter(|_| matches!(node.kind(), Kind::Softmax | Kind::Reshape));
    let beyond = source.filter(|source| source.kind() == Kind::Reshape).and_then(writer);
    [Some(node), source, beyond].into_iter().flatten().any(|node| applies_mask(site, node))
}

fn applies_mask(site: &Site<'_>, node: &Node) -> bool {
    let is_huge = |value: ValueId| {
        let constant = site.network[value].constant.as_ref();
        constant.is_some_and(|constant| constant.to_f32().iter().any(|x| x.is_nan() || x.abs() >= MASK_MAGNITUDE))
    };
    let feeds_softmax = |value| site.wiring.readers(value).iter().any(|(reader, _)| reader.kind() == Kind::Softmax);
    let operands = site.operands(node);
    let computed = operands.iter().all(|&(_, value)| site.network[value].constant.is_none());
    operands.iter().any(|&(_, value)| is_huge(value))
        || node.kind() == Kind::Add && computed && site.results(node).any(feeds_softmax)
}

fn refuse_floats(site: &Site<'_>, decisions: &BTreeMap<NodeId, Decision>) -> Result<()> {
    let is_stuck = |node: &&Node| {
        let by_design = node.kind() == Kind::Shape || node.operator().is_some_and(|operator| operator.f32_outputs);
        !by_design && decisions.get(&node.id).is_some_and(|decision| decision.compute.scheme().is_none())
    };
    let stuck = site.network.nodes().filter(is_stuck).collect_vec();
    if stuck.is_empty() {
        return Ok(());
    }
    let describe =
        |node: &&Node| format!("{} `{}` ({})", node.op, site.network.label(node), decisions[&node.id].reason);
    let named = stuck.iter().unique_by(|node| &node.op).map(describe).join(", ");
    Err(Error::new(format!(
        "the target `{}` has no float kernels, but these would stay float: {named}",
        site.target.name
    ))
    .with_help("change those operators, or choose a target that can fall back on floats")
    .at_key("quantize.target"))
}

/// A lookup of whole rows in a large constant matrix, seen as a layer.
fn table(site: &Site<'_>, node: &Node) -> Option<Linear> {
    (node.kind() == Kind::Lookup && site.target.row_tables && node.int("axis").unwrap_or(0) == 0).then_some(())?;
    let (weight_slot, value) = node.data_inputs().next()?;
    let entries = site.network[value].constant.as_ref().filter(|_| site.network[value].is_f32())?;
    (entries.shape().len() == 2 && entries.count() >= LEAST_TABLE).then(|| Linear {
        input_slot: usize::from(weight_slot == 0),
        weight_slot,
        bias_slot: None,
        shape: entries.shape().to_vec(),
        axes: vec![0, 1],
        channels: ChannelAxis::Last,
        window: None,
    })
}

fn form(site: &Site<'_>, node: &Node, linear: &Linear, integer_input: bool) -> WeightForm {
    let (target, wish) = (site.target, site.wishes.of(node));
    let pin = node.input(linear.weight_slot).and_then(|weight| site.wishes.pins.get(&weight)).map(|pin| pin.range);
    let is_old_kernel = wish.calibrated().is_some_and(|scheme| target.per_tensor_schemes.contains(&scheme));
    let kernel_has_one_scale = is_old_kernel || target.per_tensor_weights.contains(&node.op);
    // Weights that the file held as integers find their old codes again on the same grid.
    let in_tflite = node.input(linear.weight_slot).filter(|_| site.network.format == Format::Tflite);
    let stored = in_tflite.and_then(|weight| tflite::quantization(&site.network[weight]));
    let granularity = match wish.granularity {
        _ if pin.is_some() || kernel_has_one_scale || stored.is_some_and(|q| q.scales.len() == 1) => {
            Granularity::Tensor
        }
        Granularity::Block if linear.window.is_some() && linear.group_inputs() < wish.block_size => {
            Granularity::Channel
        }
        granularity => granularity,
    };
    WeightForm {
        bits: if target.no_4_bit.contains(&node.op) || is_old_kernel { 8 } else { wish.bits },
        granularity,
        block_size: wish.block_size,
        zero_points: granularity == Granularity::Block && target.block_zero_points,
        saturates: integer_input && target.saturates && wish.bits == 8 && !linear.is_depthwise(),
        pin,
    }
}

pub(super) fn layers(site: &Site<'_>, plan: &Plan) -> BTreeMap<NodeId, Layer> {
    let mut layers = Vec::new();
    for node in site.network.nodes() {
        let compute = plan.compute(node);
        let table = table(site, node);
        let is_table = table.is_some();
        let Some(linear) = table.or_else(|| site.network.linear(node)) else { continue };
        let Some(weight) = node.input(linear.weight_slot) else { continue };
        let (eight_bit_input, bias_type) = match compute {
            Compute::Integer(scheme) if scheme.is_16_bit_integer() => (false, site.target.wide_bias),
            Compute::Integer(_) => (true, site.target.bias),
            Compute::Runtime => (true, BiasType::Float32),
            Compute::WeightsOnly => (false, BiasType::Float32),
            Compute::Half | Compute::Float => continue,
        };
        let mut form = form(site, node, &linear, eight_bit_input);
        if is_table {
            form = WeightForm { bits: 8, granularity: Granularity::Channel, zero_points: false, ..form };
        }
        let (bias_site, bias, bias_type) = match linear.bias_slot {
            Some(slot) => (Some((node.id, slot)), node.input(slot), bias_type),
            None => {
                let added = added_bias(site, plan, node, &linear).filter(|_| !is_table);
                // On plain rows the runtime merges the two into a Gemm, which is an integer one only with such a bias.
                let is_merged = site.target.merges_bias
                    && added.is_some()
                    && node.output(0).is_some_and(|product| site.network[product].rank() == Some(2));
                (
                    added.map(|(site, _)| site),
                    added.map(|(_, bias)| bias),
                    if is_merged { bias_type } else { BiasType::Float32 },
                )
            }
        };
        layers.push((node, Layer { linear, is_table, form, bias_site, weight, bias, bias_type }));
    }
    // These two lose the most at 4 bits. Blocks are enough for the first.
    if layers.len() > FEW_LAYERS {
        for position in [0, layers.len() - 1] {
            let (node, layer) = &mut layers[position];
            let narrow = layer.form.bits == 4 && !site.wishes.of(node).bits_are_overridden;
            if narrow && (position > 0 || layer.form.granularity != Granularity::Block) {
                let integer_input = plan.compute(node) != Compute::WeightsOnly;
                layer.form.bits = 8;
                layer.form.saturates = integer_input && site.target.saturates && !layer.linear.is_depthwise();
            }
        }
    }
    layers.into_iter().map(|(node, layer)| (node.id, layer)).collect()
}

/// The float Add of a constant that serves as the bias of an operator that takes none.
fn added_bias(site: &Site<'_>, plan: &Plan, node: &Node, linear: &Linear) -> Option<((NodeId, usize), ValueId)> {
    let product = node.output(0).filter(|product| !plan.stored.contains_key(product))?;
    let (add, slot) = site.wiring.sole_reader(product)?;
    let bias_slot = usize::from(slot == 0);
    let bias = site.network.constant_input(add, bias_slot)?;
    let per_channel = bias.count() == linear.rows() && bias.shape().last() == Some(&linear.rows());
    (add.kind() == Kind::Add && plan.compute(add) == Compute::Float && per_channel && !applies_mask(site, add))
        .then_some(((add.id, bias_slot), add.input(bias_slot)?))
}
