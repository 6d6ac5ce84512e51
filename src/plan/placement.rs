//! Decides what each node computes on.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::{Compute, Context, Decision, half, layers, masks};
use crate::ir::{Kind, Linear, Network, Node, NodeId, ValueId, operators};
use crate::scheme::Scheme;
use crate::settings::{Activations, Granularity};
use crate::target::Placement;

/// Where a value comes from, which says whether an integer kernel could read it without a new rounding.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    /// An input, a constant or the output of a kernel that writes floats. It does not sway its readers.
    Neutral,
    /// An integer layer, with nothing since that needs floats.
    Integer,
    /// Float arithmetic.
    Float,
}

/// What a node's own request, operator and target allow.
enum Candidate {
    Decided(Compute, String),
    /// It has an integer kernel, which is used only between two integer layers.
    BetweenLayers(Scheme),
}

pub(super) fn decide(context: &Context<'_>) -> BTreeMap<NodeId, Decision> {
    let network = context.network;
    let handles_floats = |node: &&Node| node.input_values().chain(node.output_values()).any(|v| network[v].is_f32());
    let mut candidates =
        network.nodes().filter(handles_floats).map(|node| (node, candidate(context, node))).collect_vec();
    keep_fusions_whole(context, &mut candidates);
    let end_to_end = context.end_to_end || !network.nodes().any(|node| network.linear(node).is_some());
    let has_integer_input = with_integer_input(context, &candidates, end_to_end);

    let mut read_as_codes: HashSet<ValueId> = context.requests.pins.keys().copied().collect();
    if end_to_end {
        read_as_codes.extend(context.boundary().1);
    }
    let mut decisions = BTreeMap::new();
    for (node, candidate) in candidates.into_iter().rev() {
        let float = |reason: &str| (Compute::Float, reason.to_owned());
        let (compute, reason) = match candidate {
            Candidate::Decided(compute, reason) => (compute, reason),
            _ if context.target.placement == Placement::Inputs => {
                float("the target quantizes only the inputs of layers")
            }
            _ if !has_integer_input.contains(&node.id) => float("its input is float"),
            _ if !context.results(node).any(|value| read_as_codes.contains(&value)) => {
                float("no integer layer reads its output")
            }
            Candidate::BetweenLayers(scheme) => (Compute::Integer(scheme), reason_of_request(context, node)),
        };
        if compute.scheme().is_some() {
            read_as_codes.extend(context.operands(node).into_iter().map(|(_, value)| value));
        }
        decisions.insert(node.id, Decision { compute, reason });
    }
    decisions
}

/// The nodes whose operands come from integer layers.
fn with_integer_input(context: &Context<'_>, candidates: &[(&Node, Candidate)], end_to_end: bool) -> HashSet<NodeId> {
    let inputs = context.boundary().0.into_iter().filter(|_| end_to_end);
    let quantized = inputs.chain(context.requests.pins.keys().copied());
    let mut origins: HashMap<_, _> = quantized.map(|value| (value, Origin::Integer)).collect();
    let mut nodes = HashSet::new();
    for (node, candidate) in candidates {
        let origin = |(_, value)| origins.get(&value).copied().unwrap_or(Origin::Neutral);
        let operands = context.operands(node).into_iter().map(origin);
        let (least, most) = operands.minmax().into_option().unwrap_or((Origin::Neutral, Origin::Neutral));
        // A product of two activations is too sensitive to round a float operand for.
        if most == Origin::Integer && (node.kind() != Kind::Weighted || least == Origin::Integer) {
            nodes.insert(node.id);
        }
        let result =
            match (candidate, node.kind()) {
                (Candidate::Decided(Compute::Integer(_), _), _) => {
                    if end_to_end || !context.target.writes_floats(node) { Origin::Integer } else { Origin::Neutral }
                }
                (Candidate::BetweenLayers(_), _) => most,
                (_, Kind::Function(_) | Kind::Average | Kind::Mover | Kind::Resample) => most,
                _ => Origin::Float,
            };
        for value in context.results(node) {
            origins.entry(value).or_insert(result);
        }
    }
    nodes
}

/// A conversion inside a pattern would keep the runtime from fusing it, so one float node makes all of it float.
fn keep_fusions_whole(context: &Context<'_>, candidates: &mut [(&Node, Candidate)]) {
    let is_float = |candidate: &Candidate| matches!(candidate, Candidate::Decided(Compute::Float, _));
    let floats: HashSet<_> = candidates.iter().filter(|(_, it)| is_float(it)).map(|(node, _)| node.id).collect();
    let in_float = context.fusions.iter().filter(|fusion| {
        !context.target.integer_only
            && (!fusion.pattern.suits_integers() || fusion.nodes.iter().any(|node| floats.contains(&node.id)))
    });
    let patterns: HashMap<_, _> =
        in_float.flat_map(|fusion| fusion.nodes.iter().map(|node| (node.id, fusion.pattern))).collect();
    for (node, candidate) in candidates {
        let request = context.requests.of(node);
        if let Some(pattern) = patterns.get(&node.id)
            && request.calibrated().is_some()
            && !request.scheme_is_overridden
        {
            *candidate = Candidate::Decided(Compute::Float, format!("part of a {pattern}, which the runtime fuses"));
        }
    }
}

fn reason_of_request(context: &Context<'_>, node: &Node) -> String {
    context.requests.of(node).reason.clone().unwrap_or_else(|| "default".to_owned())
}

fn candidate(context: &Context<'_>, node: &Node) -> Candidate {
    let (network, target, request) = (context.network, context.target, context.requests.of(node));
    let as_requested = |compute| Candidate::Decided(compute, reason_of_request(context, node));
    let float = |reason: &str| Candidate::Decided(Compute::Float, reason.to_owned());
    match request.scheme {
        _ if context.given.contains(&node.id) => {
            return Candidate::Decided(Compute::Given, "the file has quantized it already".to_owned());
        }
        Scheme::Float32 => return as_requested(Compute::Float),
        Scheme::Float16 => {
            return half::lacks_half_form(network, node).map_or_else(|| as_requested(Compute::Half), float);
        }
        _ if layers::table(context, node).is_some() => return as_requested(Compute::WeightsOnly),
        _ => {}
    }
    if let Some(function) = context.domain_limits.get(&node.id)
        && target.has_float_kernels()
        && !context.requests.overridden.contains(&node.id)
        && !context.requests.overridden_bits.contains(&node.id)
    {
        return float(&format!("rounding could take the input of {function} out of its domain"));
    }
    if let Some(linear) = network.linear(node) {
        let (compute, reason) = layer_compute(context, node, &linear);
        return Candidate::Decided(compute, reason.unwrap_or_else(|| reason_of_request(context, node)));
    }
    match node.kind() {
        Kind::Shape => float("it reads only a shape"),
        _ if request.calibrated().is_none() => match &request.reason {
            Some(reason) => float(reason),
            None => float(&format!("activations are {}", request.activations)),
        },
        _ if node.operator().is_none() => float("unknown operator"),
        _ if !target.has_kernel(node, request.scheme) => float(&no_kernel(node, request.scheme)),
        _ if context.operands(node).is_empty() => float("it has no float32 operand"),
        _ if is_unmeasured(context, node) => float(UNMEASURED),
        _ if lacks_state(context, node) => float(STATEFUL),
        Kind::Clamp if network.clamp_bounds(node).is_none() => float("its bounds are not constant"),
        Kind::Weighted if !is_plain_product(context, node) => float("its weights or bias have an unusual form"),
        _ if request.scheme_is_overridden => as_requested(Compute::Integer(request.scheme)),
        _ if !target.integer_only && masks::meets_mask(context, node) => float("a mask would swamp its range"),
        _ if context.tail.contains(&node.id) => float("it leads to a float output, with no layer after it"),
        _ if target.placement == Placement::Everywhere => as_requested(Compute::Integer(request.scheme)),
        _ => Candidate::BetweenLayers(request.scheme),
    }
}

/// What a convolution or dense layer computes on, and why if that is not what was requested.
fn layer_compute(context: &Context<'_>, node: &Node, linear: &Linear) -> (Compute, Option<String>) {
    let (target, request) = (context.target, context.requests.of(node));
    let because = |compute, reason: &str| (compute, Some(reason.to_owned()));
    let in_floats = if target.runs_weights_only() { Compute::WeightsOnly } else { Compute::Float };
    match request.activations {
        Activations::Float => (in_floats, None),
        _ if layers::granularity(context, node, linear, request.bits) == Granularity::Block => {
            because(Compute::WeightsOnly, "weights in blocks run on float activations")
        }
        Activations::Runtime if layers::has_outlier_tokens(context, node, linear) => {
            because(Compute::WeightsOnly, "a few tokens would set one range for all of its input")
        }
        Activations::Runtime if target.runtime_kernels.contains(&node.op) => (Compute::Runtime, None),
        Activations::Runtime => because(in_floats, "ranges at run time would slow this operator down"),
        Activations::Calibrated if is_unmeasured(context, node) => because(in_floats, UNMEASURED),
        Activations::Calibrated if lacks_state(context, node) => {
            because(if target.runtime_kernels.contains(&node.op) { Compute::Runtime } else { in_floats }, STATEFUL)
        }
        Activations::Calibrated if !target.has_kernel(node, request.scheme) => {
            because(in_floats, &no_kernel(node, request.scheme))
        }
        Activations::Calibrated if target.runs_weights_only() && would_round_output(context, node) => {
            because(Compute::WeightsOnly, "an integer kernel would round the network's output")
        }
        Activations::Calibrated => (Compute::Integer(request.scheme), None),
    }
}

/// A kernel that can write floats still writes codes if a clamp or an integer node reads its result.
fn would_round_output(context: &Context<'_>, layer: &Node) -> bool {
    let mut readers = context.results(layer).flat_map(|result| context.wiring.readers(result));
    let may_read_codes = |(reader, _): &(&Node, usize)| {
        let scheme = context.requests.of(reader).calibrated();
        let is_in_tail = context.tail.contains(&reader.id) && context.network.linear(reader).is_none();
        reader.kind() == Kind::Clamp
            || !is_in_tail && scheme.is_some_and(|scheme| context.target.has_kernel(reader, scheme))
    };
    context.tail.contains(&layer.id) && (!context.target.writes_floats(layer) || readers.any(may_read_codes))
}

const UNMEASURED: &str = "no calibration sample reached it with finite values";

const STATEFUL: &str = "its range depends on a variable that earlier inferences fill";

/// The nodes that read a resource variable, or what is computed from one.
pub(super) fn following_variables(network: &Network) -> HashSet<NodeId> {
    let (mut nodes, mut values) = (HashSet::new(), HashSet::new());
    for node in network.nodes() {
        if node.op == "READ_VARIABLE" || node.input_values().any(|input| values.contains(&input)) {
            nodes.insert(node.id);
            let fed = node.bodies().flat_map(|body| network[body].inputs.iter().copied());
            values.extend(node.output_values().chain(fed));
        }
    }
    nodes
}

/// The static table's ranges hold whatever a variable does.
fn lacks_state(context: &Context<'_>, node: &Node) -> bool {
    !context.is_static && context.follows_variable.contains(&node.id)
}

fn is_unmeasured(context: &Context<'_>, node: &Node) -> bool {
    let mut values = context.operands(node).into_iter().map(|(_, value)| value).chain(context.results(node));
    values.any(|value| context.constraints.unmeasured.contains(&value))
}

fn no_kernel(node: &Node, scheme: Scheme) -> String {
    format!("the target has no {} kernel for {}", scheme.dtype(), node.op)
}

/// A product of two activations. With a constant operand it would need a layer's care for saturation.
fn is_plain_product(context: &Context<'_>, node: &Node) -> bool {
    let constants = node.input_values().filter(|&value| context.network[value].constant.is_some()).count();
    node.input_values().count() == 2
        && (constants == 0 || !context.target.saturates)
        && node.ints("kernel_shape").is_none()
        && operators::tflite::weight_slot(node).is_none()
}
