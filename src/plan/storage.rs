//! Decides which weights are worth storing as integers where no calibrated kernel needs them to be.

use std::collections::BTreeMap;

use super::{Compute, Context, Decision, Plan, WeightForm, layers};
use crate::ir::{Network, Node, NodeId, TFLITE_DOMAIN, ValueId, WeightInput};
use crate::settings::{Activations, Granularity};

/// What a further node or constant adds to a file, besides the names that it holds.
const NODE_BYTES: usize = 40;
/// With fewer weights, taking ranges at each step costs a recurrent kernel more than its integers save.
const LEAST_RUNTIME_WEIGHTS: usize = 1 << 15;
/// With fewer rows, a scale for each column would show in the file's size.
const LEAST_BALANCED_ROWS: usize = 128;

/// One of the weights of a node that is no plain layer.
#[derive(Debug, Clone)]
pub struct StoredInput {
    pub input: WeightInput,
    pub form: WeightForm,
    /// What each column is divided by before it is rounded. Empty where the kernel could not multiply it back.
    pub column_scales: Vec<f32>,
}

/// Gives integer weights to the operators that placement left in float, and takes them from layers where they add bytes.
pub(super) fn decide(context: &Context<'_>, decisions: &mut BTreeMap<NodeId, Decision>) {
    let network = context.network;
    for node in network.nodes().filter(|node| takes_integer_weights(context, node)) {
        if let Some(decision) = decisions.get_mut(&node.id).filter(|decision| decision.compute == Compute::Float) {
            let (compute, reason) = match has_runtime_kernel(context, node) {
                true => (Compute::Runtime, "its integer kernel takes ranges at run time"),
                false => (Compute::WeightsOnly, "the target has no faster kernel for it in integers"),
            };
            let reason = context.requests.of(node).reason.as_deref().unwrap_or(reason).to_owned();
            *decision = Decision { compute, reason };
        }
    }
    let pays = |node, compute| saving(context, node, compute).is_none_or(|saving| saving > 0);
    let is_quantized = |node: &&Node| decisions.get(&node.id).is_some_and(|it| it.compute != Compute::Float);
    // Where nothing at all would shrink, the user still gets what was asked for.
    if !network.nodes().filter(is_quantized).any(|node| saving(context, node, Compute::WeightsOnly) > Some(0)) {
        return;
    }
    for node in network.nodes() {
        let is_asked =
            [&context.requests.overridden, &context.requests.overridden_bits].map(|it| it.contains(&node.id));
        let compute = decisions.get(&node.id).map(|decision| decision.compute).filter(|_| is_asked == [false; 2]);
        let Some(compute @ (Compute::WeightsOnly | Compute::Runtime)) = compute else { continue };
        let (compute, reason) = if !pays(node, compute) && !pays(node, Compute::WeightsOnly) {
            (Compute::Float, "its weights are so few that integers would take more room")
        } else if !pays(node, compute) {
            (Compute::WeightsOnly, "its weights are so few that an integer kernel would take more room")
        } else if compute == Compute::WeightsOnly && is_stored_as_floats(context, decisions, node) {
            (Compute::Float, "another node needs the same weights as floats")
        } else {
            continue;
        };
        decisions.insert(node.id, Decision { compute, reason: reason.to_owned() });
    }
}

fn takes_integer_weights(context: &Context<'_>, node: &Node) -> bool {
    context.target.all_weights
        && context.target.runs_weights_only()
        && context.requests.of(node).scheme.is_quantized()
        && !context.domain_limits.contains_key(&node.id)
        && !context.network.weight_inputs(node).is_empty()
}

fn has_runtime_kernel(context: &Context<'_>, node: &Node) -> bool {
    let (request, inputs) = (context.requests.of(node), context.network.weight_inputs(node));
    let is_unset = |name| node.int(name).unwrap_or(0) == 0;
    let has_form = match node.op.as_str() {
        "LSTM" => node.domain != TFLITE_DOMAIN && inputs.len() == 2 && is_unset("layout"),
        // The hybrid kernel would want its peepholes as integers too.
        "UNIDIRECTIONAL_SEQUENCE_LSTM" => inputs.len() >= 8 && (9..=11).all(|slot| node.input(slot).is_none()),
        "Attention" => {
            let is_known = |name: &str| ["num_heads", "unidirectional", "scale", "mask_filter_value"].contains(&name);
            let has_plain_inputs = node.input(2).is_some() && node.inputs.iter().skip(5).all(Option::is_none);
            has_plain_inputs && node.attributes.iter().all(|(name, _)| is_known(name))
        }
        _ => false,
    };
    has_form
        && context.target.runtime_kernels.contains(&node.op)
        && request.activations != Activations::Float
        && !request.scheme.is_16_bit_integer()
        && inputs.iter().map(WeightInput::count).sum::<usize>() >= LEAST_RUNTIME_WEIGHTS
}

/// A node's weights, each with its number of elements and of rows.
fn matrices(context: &Context<'_>, node: &Node) -> Vec<(ValueId, usize, usize)> {
    match layers::matrix(context, node) {
        Some(linear) => Vec::from_iter(
            node.input(linear.weight_slot).map(|it| (it, linear.rows() * linear.columns(), linear.rows())),
        ),
        None => context.network.weight_inputs(node).iter().map(|it| (it.weight, it.count(), it.rows())).collect(),
    }
}

/// The bytes that 8-bit weights save, less their scales and the nodes that turn them back. `None` without weights.
fn saving(context: &Context<'_>, node: &Node, compute: Compute) -> Option<isize> {
    let additions = match compute {
        // TFLite's hybrid kernels read the codes themselves.
        Compute::Runtime if node.domain == TFLITE_DOMAIN => 0,
        Compute::Runtime => 6,
        _ => 3,
    };
    let of_matrix = |(weight, count, rows): (ValueId, usize, usize)| {
        let added = size_of::<f32>() * rows + additions * (NODE_BYTES + 2 * context.network[weight].name.len());
        ((context.network.stored_floats.bits().unwrap_or(32) / 8 - 1) * count) as isize - added as isize
    };
    matrices(context, node).into_iter().map(of_matrix).reduce(|a, b| a + b)
}

/// Whether the file holds a node's weights as floats in any case, and integers would give it no other kernel.
fn is_stored_as_floats(context: &Context<'_>, decisions: &BTreeMap<NodeId, Decision>, node: &Node) -> bool {
    let reads_floats =
        |(reader, _): &(&Node, usize)| decisions.get(&reader.id).is_some_and(|it| it.compute == Compute::Float);
    let is_read_so = |&(weight, ..): &(ValueId, usize, usize)| {
        context.network.with_transposes(weight).any(|value| context.wiring.readers(value).iter().any(reads_floats))
    };
    let matrices = matrices(context, node);
    !matrices.is_empty()
        && context.requests.of(node).bits == 8
        && !context.is_decoder
        && matrices.iter().all(is_read_so)
}

/// The forms of the weights that [`decide`] chose to store as integers. They always have 8 bits.
pub(super) fn inputs(context: &Context<'_>, plan: &Plan) -> BTreeMap<NodeId, Vec<StoredInput>> {
    let of_node = |node: &Node| {
        let (compute, request) = (plan.compute(node), context.requests.of(node));
        matches!(compute, Compute::WeightsOnly | Compute::Runtime).then_some(())?;
        let is_hybrid = compute == Compute::Runtime && node.domain == TFLITE_DOMAIN;
        let stored = |input: WeightInput| {
            let pin = context.requests.pins.get(&input.weight).map(|pin| pin.range);
            let had_one_scale = context.stored_quantization(input.weight).is_some_and(|it| it.scales.len() == 1);
            let has_one_scale =
                is_hybrid || had_one_scale || pin.is_some() || request.granularity == Granularity::Tensor;
            let form = WeightForm {
                bits: 8,
                granularity: if has_one_scale { Granularity::Tensor } else { Granularity::Channel },
                block_size: request.block_size,
                zero_points: false,
                saturates: compute == Compute::Runtime && context.target.saturates,
                pin,
            };
            let is_balanced = compute == Compute::WeightsOnly
                && !has_one_scale
                && input.slot == 1
                && input.rows() >= LEAST_BALANCED_ROWS
                && ["LSTM", "GRU", "RNN"].iter().any(|op| node.is(op));
            let column_scales = if is_balanced { mean_magnitudes(context.network, &input) } else { Vec::new() };
            StoredInput { input, form, column_scales }
        };
        let inputs: Vec<_> = context.network.weight_inputs(node).into_iter().map(stored).collect();
        (!inputs.is_empty()).then_some((node.id, inputs))
    };
    context.network.nodes().filter_map(of_node).collect()
}

/// Of each column. A recurrent layer's features, such as the bins of a spectrum, can differ a thousandfold in size, and
/// training gives the large ones small weights, which one step for the whole row would round away.
fn mean_magnitudes(network: &Network, input: &WeightInput) -> Vec<f32> {
    let mut sums = vec![0.0; input.columns()];
    let matrix = input.to_matrix(network[input.weight].constant.as_ref().expect("weights are constant"));
    for row in matrix.to_f32().chunks_exact(input.columns()) {
        sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight.abs());
    }
    sums.into_iter()
        .map(|sum| sum / input.rows() as f32)
        .map(|mean| if mean.is_normal() { mean } else { 1.0 })
        .collect()
}
