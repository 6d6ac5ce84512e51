//! Decides what each node computes on, and how each layer's weights are stored.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::weights::WeightForm;
use super::{Compute, Context, Decision, Layer, Plan};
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

pub(super) fn decide(context: &Context<'_>, end_to_end: bool) -> Result<BTreeMap<NodeId, Decision>> {
    let network = context.network;
    let handles_floats = |node: &&Node| node.input_values().chain(node.output_values()).any(|v| network[v].is_f32());
    let verdicts = network.nodes().filter(handles_floats).map(|node| (node, judge(context, node))).collect_vec();
    let end_to_end = end_to_end || !network.nodes().any(|node| network.linear(node).is_some());
    let (inputs, outputs) = context.boundary();

    let mut reach: HashMap<ValueId, Reach> = HashMap::new();
    let mut wanted: HashSet<ValueId> = context.requests.pins.keys().copied().collect();
    if end_to_end {
        reach.extend(inputs.iter().map(|&input| (input, Reach::Near)));
        wanted.extend(outputs);
    }
    reach.extend(context.requests.pins.keys().map(|&pinned| (pinned, Reach::Near)));
    let mut fed_codes = HashSet::new();
    for (node, verdict) in &verdicts {
        let reaches =
            context.operands(node).into_iter().map(|(_, value)| *reach.get(&value).unwrap_or(&Reach::Neutral));
        let (least, most) = reaches.minmax().into_option().unwrap_or((Reach::Neutral, Reach::Neutral));
        // A product of two activations is too sensitive to take a float operand in.
        if most == Reach::Near && (node.kind() != Kind::Weighted || least == Reach::Near) {
            fed_codes.insert(node.id);
        }
        let result = match (verdict, node.kind()) {
            (Verdict::Settled(Compute::Integer(_), _), _) if end_to_end || !writes_floats(context, node) => Reach::Near,
            (Verdict::Settled(Compute::Integer(_), _), _) => Reach::Neutral,
            (Verdict::Open(_), _) | (_, Kind::Function(_) | Kind::Average | Kind::Mover | Kind::Resample) => most,
            _ => Reach::Far,
        };
        for value in context.results(node) {
            reach.entry(value).or_insert(result);
        }
    }

    let mut decisions = BTreeMap::new();
    for (node, verdict) in verdicts.into_iter().rev() {
        let (compute, reason) = match verdict {
            Verdict::Settled(compute, reason) => (compute, reason),
            Verdict::Open(_) if context.target.placement == Placement::Inputs => {
                (Compute::Float, "the target quantizes only the inputs of layers".to_owned())
            }
            Verdict::Open(_) if !fed_codes.contains(&node.id) => (Compute::Float, "its input is float".to_owned()),
            Verdict::Open(_) if !context.results(node).any(|value| wanted.contains(&value)) => {
                (Compute::Float, "no integer layer reads its output".to_owned())
            }
            Verdict::Open(scheme) => (Compute::Integer(scheme), reason_of_request(context, node)),
        };
        if compute.scheme().is_some() {
            wanted.extend(context.operands(node).into_iter().map(|(_, value)| value));
        }
        decisions.insert(node.id, Decision { compute, reason });
    }
    if context.target.integer_only {
        refuse_floats(context, &decisions)?;
    }
    Ok(decisions)
}

pub(super) fn writes_floats(context: &Context<'_>, node: &Node) -> bool {
    context.target.float_output.contains(&node.op)
}

fn reason_of_request(context: &Context<'_>, node: &Node) -> String {
    context.requests.of(node).reason.clone().unwrap_or_else(|| "default".to_owned())
}

/// What can be said of a node without looking at how its neighbours are placed.
fn judge(context: &Context<'_>, node: &Node) -> Verdict {
    let (network, target, request) = (context.network, context.target, context.requests.of(node));
    let as_requested = |compute| Verdict::Settled(compute, reason_of_request(context, node));
    let stays = |compute, reason: &str| Verdict::Settled(compute, reason.to_owned());
    match request.scheme {
        Scheme::Float32 => return as_requested(Compute::Float),
        Scheme::Float16 => return as_requested(Compute::Half),
        _ if table(context, node).is_some() => return as_requested(Compute::WeightsOnly),
        _ => {}
    }
    let operands = context.operands(node);
    let mut touched = operands.iter().map(|&(_, value)| value).chain(context.results(node));
    let unmeasured = touched.any(|value| context.constraints.unmeasured.contains(&value));
    let no_kernel = format!("the target has no {} kernel for {}", request.scheme.dtype(), node.op);
    if let Some(linear) = network.linear(node) {
        return match request.activations {
            Activations::Float => as_requested(Compute::WeightsOnly),
            _ if form(context, node, &linear, false).granularity == Granularity::Block => {
                stays(Compute::WeightsOnly, "weights in blocks run on float activations")
            }
            Activations::Runtime if request.reason.is_none() && ends_feed_forward(context, node, &linear) => {
                stays(Compute::WeightsOnly, "a few tokens would set one range for all of its input")
            }
            Activations::Runtime if target.runtime_kernels.contains(&node.op) => as_requested(Compute::Runtime),
            Activations::Runtime => stays(Compute::Float, "ranges at run time would slow this operator down"),
            Activations::Calibrated if unmeasured => stays(Compute::Float, "no sample gave it finite values"),
            Activations::Calibrated if target.has_kernel(node, request.scheme) => {
                as_requested(Compute::Integer(request.scheme))
            }
            Activations::Calibrated if target.activations.contains(&Activations::Float) => {
                stays(Compute::WeightsOnly, &no_kernel)
            }
            Activations::Calibrated => stays(Compute::Float, &no_kernel),
        };
    }
    let obstacle = match node.kind() {
        Kind::Shape => "it reads only a shape",
        _ if request.calibrated().is_none() => &format!("activations are {}", request.activations),
        _ if node.operator().is_none() => "unknown operator",
        _ if !target.has_kernel(node, request.scheme) => &no_kernel,
        _ if operands.is_empty() => "it has no float32 operand",
        _ if unmeasured => "no sample gave it finite values",
        Kind::Clamp if network.clamp_bounds(node).is_none() => "its bounds are not constant",
        Kind::Weighted if !is_plain_product(context, node) => "its weights or bias have an unusual form",
        _ if !target.integer_only && !request.scheme_is_overridden && meets_mask(context, node) => {
            "an attention mask would swamp its range"
        }
        _ if target.placement == Placement::Everywhere || request.scheme_is_overridden => {
            return as_requested(Compute::Integer(request.scheme));
        }
        _ => return Verdict::Open(request.scheme),
    };
    stays(Compute::Float, obstacle)
}

/// The second layer of a transformer's feed-forward block, whose wide input holds the largest outliers.
/// Only ONNX runtimes take one range for all tokens; they scale the input of a weights-only layer in blocks.
fn ends_feed_forward(context: &Context<'_>, node: &Node, linear: &Linear) -> bool {
    let is_sequence = node.input(linear.input_slot).is_some_and(|input| context.network[input].rank() == Some(3));
    let narrows = linear.window.is_none() && linear.columns() >= FEED_FORWARD_WIDTH.max(4 * linear.rows());
    context.network.format == Format::Onnx
        && context.target.activations.contains(&Activations::Float)
        && is_sequence
        && narrows
}

/// A product of two activations. With a constant operand it would need a layer's care for saturation.
fn is_plain_product(context: &Context<'_>, node: &Node) -> bool {
    let constants = node.input_values().filter(|&value| context.network[value].constant.is_some()).count();
    node.input_values().count() == 2
        && (constants == 0 || !context.target.saturates)
        && node.ints("kernel_shape").is_none()
        && operators::tflite::weight_slot(node).is_none()
}

/// Whether a node applies a mask, or reads masked scores before a softmax has brought them back to scale.
fn meets_mask(context: &Context<'_>, node: &Node) -> bool {
    let writer = |reader: &Node| context.wiring.writer(reader.input(0)?);
    let source = writer(node).filter(|_| matches!(node.kind(), Kind::Softmax | Kind::Reshape));
    let beyond = source.filter(|source| source.kind() == Kind::Reshape).and_then(writer);
    [Some(node), source, beyond].into_iter().flatten().any(|node| applies_mask(context, node))
}

fn applies_mask(context: &Context<'_>, node: &Node) -> bool {
    let is_huge = |value: ValueId| {
        let constant = context.network[value].constant.as_ref();
        constant.is_some_and(|constant| constant.to_f32().iter().any(|x| x.is_nan() || x.abs() >= MASK_MAGNITUDE))
    };
    let feeds_softmax = |value| context.wiring.readers(value).iter().any(|(reader, _)| reader.kind() == Kind::Softmax);
    let operands = context.operands(node);
    let computed = operands.iter().all(|&(_, value)| context.network[value].constant.is_none());
    operands.iter().any(|&(_, value)| is_huge(value))
        || node.kind() == Kind::Add && computed && context.results(node).any(feeds_softmax)
}

fn refuse_floats(context: &Context<'_>, decisions: &BTreeMap<NodeId, Decision>) -> Result<()> {
    let is_stuck = |node: &&Node| {
        let by_design = node.kind() == Kind::Shape || node.operator().is_some_and(|operator| operator.f32_outputs);
        !by_design && decisions.get(&node.id).is_some_and(|decision| decision.compute.scheme().is_none())
    };
    let stuck = context.network.nodes().filter(is_stuck).collect_vec();
    if stuck.is_empty() {
        return Ok(());
    }
    let describe =
        |node: &&Node| format!("{} `{}` ({})", node.op, context.network.label(node), decisions[&node.id].reason);
    let named = stuck.iter().unique_by(|node| &node.op).map(describe).join(", ");
    Err(Error::new(format!(
        "the target `{}` has no float kernels, but these would stay float: {named}",
        context.target.name
    ))
    .with_help("change those operators, or choose a target that can fall back on floats")
    .at_key("quantize.target"))
}

/// A lookup of whole rows in a large constant matrix, seen as a layer.
fn table(context: &Context<'_>, node: &Node) -> Option<Linear> {
    (node.kind() == Kind::Lookup && context.target.row_tables && node.int("axis").unwrap_or(0) == 0).then_some(())?;
    let (weight_slot, value) = node.data_inputs().next()?;
    let entries = context.network[value].constant.as_ref().filter(|_| context.network[value].is_f32())?;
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

fn form(context: &Context<'_>, node: &Node, linear: &Linear, integer_input: bool) -> WeightForm {
    let (target, request) = (context.target, context.requests.of(node));
    let pin = node.input(linear.weight_slot).and_then(|weight| context.requests.pins.get(&weight)).map(|pin| pin.range);
    let is_old_kernel = request.calibrated().is_some_and(|scheme| target.per_tensor_schemes.contains(&scheme));
    let kernel_has_one_scale = is_old_kernel || target.per_tensor_weights.contains(&node.op);
    // Weights that the file held as integers find their old codes again on the same grid.
    let in_tflite = node.input(linear.weight_slot).filter(|_| context.network.format == Format::Tflite);
    let stored = in_tflite.and_then(|weight| tflite::quantization(&context.network[weight]));
    let granularity = match request.granularity {
        _ if pin.is_some() || kernel_has_one_scale || stored.is_some_and(|q| q.scales.len() == 1) => {
            Granularity::Tensor
        }
        Granularity::Block if linear.window.is_some() && linear.group_inputs() < request.block_size => {
            Granularity::Channel
        }
        granularity => granularity,
    };
    WeightForm {
        bits: if target.no_4_bit.contains(&node.op) || is_old_kernel { 8 } else { request.bits },
        granularity,
        block_size: request.block_size,
        zero_points: granularity == Granularity::Block && target.block_zero_points,
        saturates: integer_input && target.saturates && request.bits == 8 && !linear.is_depthwise(),
        pin,
    }
}

pub(super) fn layers(context: &Context<'_>, plan: &Plan) -> BTreeMap<NodeId, Layer> {
    let mut layers = Vec::new();
    for node in context.network.nodes() {
        let compute = plan.compute(node);
        let table = table(context, node);
        let is_table = table.is_some();
        let Some(linear) = table.or_else(|| context.network.linear(node)) else { continue };
        let Some(weight) = node.input(linear.weight_slot) else { continue };
        let (eight_bit_input, bias_type) = match compute {
            Compute::Integer(scheme) if scheme.is_16_bit_integer() => (false, context.target.wide_bias),
            Compute::Integer(_) => (true, context.target.bias),
            Compute::Runtime => (true, BiasType::Float32),
            Compute::WeightsOnly => (false, BiasType::Float32),
            Compute::Half | Compute::Float => continue,
        };
        let mut form = form(context, node, &linear, eight_bit_input);
        if is_table {
            form = WeightForm { bits: 8, granularity: Granularity::Channel, zero_points: false, ..form };
        }
        let (bias_site, bias, bias_type) = match linear.bias_slot {
            Some(slot) => (Some((node.id, slot)), node.input(slot), bias_type),
            None => {
                let added = added_bias(context, plan, node, &linear).filter(|_| !is_table);
                // On plain rows the runtime merges the two into a Gemm, which is an integer one only with such a bias.
                let is_merged = context.target.merges_bias
                    && added.is_some()
                    && node.output(0).is_some_and(|product| context.network[product].rank() == Some(2));
                (
                    added.map(|(context, _)| context),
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
            let narrow = layer.form.bits == 4 && !context.requests.of(node).bits_are_overridden;
            if narrow && (position > 0 || layer.form.granularity != Granularity::Block) {
                let integer_input = plan.compute(node) != Compute::WeightsOnly;
                layer.form.bits = 8;
                layer.form.saturates = integer_input && context.target.saturates && !layer.linear.is_depthwise();
            }
        }
    }
    layers.into_iter().map(|(node, layer)| (node.id, layer)).collect()
}

/// The float Add of a constant that serves as the bias of an operator that takes none.
fn added_bias(context: &Context<'_>, plan: &Plan, node: &Node, linear: &Linear) -> Option<((NodeId, usize), ValueId)> {
    let product = node.output(0).filter(|product| !plan.stored.contains_key(product))?;
    let (add, slot) = context.wiring.sole_reader(product)?;
    let bias_slot = usize::from(slot == 0);
    let bias = context.network.constant_input(add, bias_slot)?;
    let per_channel = bias.count() == linear.rows() && bias.shape().last() == Some(&linear.rows());
    (add.kind() == Kind::Add && plan.compute(add) == Compute::Float && per_channel && !applies_mask(context, add))
        .then_some(((add.id, bias_slot), add.input(bias_slot)?))
}
