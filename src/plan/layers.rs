//! Decides how each layer's weights and bias are stored.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::weights::WeightForm;
use super::{Compute, Context, Layer, Plan, masks, sharing};
use crate::format::tflite::metadata;
use crate::ir::{Kind, Linear, Node, NodeId, ValueId, Window};
use crate::scheme::Rounding;
use crate::settings::{Activations, Granularity};
use crate::target::BiasType;
use crate::tensor::ChannelAxis;

/// Smaller tables save too little to be worth their error.
const LEAST_TABLE: usize = 1024;
/// In a network with more layers than this, the first and last are too few to matter for size.
const FEW_LAYERS: usize = 4;
/// Where weights are not in blocks, a dense kernel that rounds its float input takes blocks of this size.
const DEFAULT_BLOCK: usize = 32;
/// A kernel that wants whole blocks of weights still rounds a last, shorter block of inputs that fills its vectors.
const VECTOR_WIDTH: usize = 16;
/// Narrower feed-forward blocks belong to networks too small to have grown outliers.
const FEED_FORWARD_WIDTH: usize = 1024;

pub(super) fn decide<'a>(context: &Context<'a>, plan: &Plan) -> BTreeMap<NodeId, Layer> {
    let is_quantized = |node: &&Node| !matches!(plan.compute(node), Compute::Half | Compute::Float);
    let with_matrix = |node| Some((node, matrix(context, node)?));
    let nodes: Vec<_> = context.network.nodes().filter(is_quantized).filter_map(with_matrix).collect();
    let count = nodes.len();
    let with_form = |(position, (node, linear)): (usize, (&'a Node, Linear))| {
        // The first and last layer lose the most at 4 bits. Blocks are enough for the first.
        let is_end =
            position + 1 == count || position == 0 && granularity(context, node, &linear, 4) != Granularity::Block;
        let is_asked = context.requests.of(node).bits_are_overridden;
        let mut form = form(context, node, &linear, plan.compute(node), count > FEW_LAYERS && is_end && !is_asked);
        if node.kind() == Kind::Lookup {
            form = WeightForm { bits: 8, granularity: Granularity::Channel, zero_points: false, ..form };
        }
        let key = sharing::key(context.network, node.input(linear.weight_slot)?, &linear);
        // A layer for which an override asks 4 bits gets them, even if that takes a second copy.
        Some(((key, is_asked && form.bits == 4), (node, linear, form)))
    };
    let mut layers = BTreeMap::new();
    for group in nodes.into_iter().enumerate().filter_map(with_form).into_group_map().into_values() {
        let (form, is_shared) = (sharing::common_form(&group.iter().map(|it| it.2).collect_vec()), group.len() > 1);
        for (node, linear, _) in group {
            layers.extend(layer(context, plan, node, linear, form, is_shared).map(|layer| (node.id, layer)));
        }
    }
    layers
}

/// The matrix of a layer or an embedding table.
pub(super) fn matrix(context: &Context<'_>, node: &Node) -> Option<Linear> {
    table(context, node).or_else(|| context.network.linear(node))
}

fn layer(
    context: &Context<'_>,
    plan: &Plan,
    node: &Node,
    linear: Linear,
    form: WeightForm,
    is_shared: bool,
) -> Option<Layer> {
    let (target, compute, is_table) = (context.target, plan.compute(node), node.kind() == Kind::Lookup);
    let integer_bias = match compute {
        Compute::Integer(scheme) if scheme.is_16_bit_integer() => target.wide_bias,
        Compute::Integer(_) => target.bias,
        _ => BiasType::Float32,
    };
    let (bias_site, bias, bias_type) = match (linear.bias_slot, added_bias(context, plan, node, &linear)) {
        (Some(slot), _) => (Some((node.id, slot)), node.input(slot), integer_bias),
        (None, Some((site, bias))) if !is_table => {
            // The runtime merges a two-dimensional product and its Add into a Gemm, whose kernel needs an integer bias.
            let is_merged = target.merges_bias && context.network[node.output(0)?].rank() == Some(2);
            (Some(site), Some(bias), if is_merged { integer_bias } else { BiasType::Float32 })
        }
        _ => (None, None, BiasType::Float32),
    };
    let keeps_signs = context.domain_limits.contains_key(&node.id);
    let is_emulated = compute.scheme().is_some_and(|scheme| target.emulated_schemes.contains(&scheme));
    // On a dense layer, the runtime would run an emulated scheme in the kernel that rounds its input to 8 bits.
    let in_floats = compute == Compute::WeightsOnly && !is_table || is_emulated && linear.window.is_none();
    let is_folded =
        target.folds_cast_weights && in_floats && (is_emulated || !suits_block_kernel(context, node, &linear, form));
    let input_rounding = if compute == Compute::Runtime {
        let is_pointwise =
            |window: &Window| window.groups == 1 && window.kernel.iter().chain(&window.strides).all(|&size| size == 1);
        let per_row = target.runtime_range_per_row && linear.window.as_ref().is_none_or(is_pointwise);
        Some(Rounding::Runtime(per_row.then(|| linear.columns())))
    } else {
        let (width, size) =
            (linear.columns(), if form.granularity == Granularity::Block { form.block_size } else { DEFAULT_BLOCK });
        let fills_vectors = width > size && width.is_multiple_of(VECTOR_WIDTH);
        let has_blocks = target.rounds_input_blocks
            && (!target.whole_blocks || width.is_multiple_of(size) || fills_vectors)
            && !(target.exact_with_8_bit_zero_points && form.zero_points && form.bits == 8);
        (has_blocks && in_floats && !is_folded && linear.window.is_none()).then_some(Rounding::Blocks { width, size })
    };
    let has_8_bit_codes = compute.scheme().is_some_and(|scheme| !scheme.is_16_bit_integer());
    let writer = node.input(linear.input_slot).and_then(|input| context.wiring.writer(input));
    let in_body = || !context.network.main().nodes.iter().any(|other| other.id == node.id);
    let in_block_kernel = target.matmul_nbits && in_floats && !is_folded && linear.window.is_none();
    Some(Layer {
        is_table,
        keeps_weights: is_shared || context.follows_variable.contains(&node.id),
        in_block_kernel,
        is_nbits: in_block_kernel
            && (is_shared || in_body() || writer.is_some_and(|it| context.given.contains(&it.id))),
        form,
        bias_site: bias_site.filter(|_| !keeps_signs),
        weight: node.input(linear.weight_slot)?,
        bias,
        bias_type,
        keeps_signs,
        is_folded,
        input_rounding,
        largest_multiplier: target.largest_multiplier.filter(|_| has_8_bit_codes),
        linear,
    })
}

/// Whether a weights-only layer is better off in ONNX Runtime's MatMulNBits, which keeps the weights small in memory.
fn suits_block_kernel(context: &Context<'_>, node: &Node, linear: &Linear, form: WeightForm) -> bool {
    let in_blocks = form.granularity == Granularity::Block;
    // The runtime does not pick that kernel before a clamp, unless the Add of a bias stays between the two. It does not
    // in two dimensions, where it is merged. The kernel also fails on 8-bit blocks that leave a rest.
    let next = |node: &Node| context.wiring.readers(node.output(0)?).first().map(|(reader, _)| *reader);
    let is_matrix = node.output(0).is_some_and(|product| context.network[product].rank() == Some(2));
    let after_bias = next(node).filter(|add| is_matrix && add.kind() == Kind::Add).and_then(next);
    let is_clamped = next(node).into_iter().chain(after_bias).any(|reader| reader.kind() == Kind::Clamp);
    let is_ragged = in_blocks && form.bits == 8 && !linear.columns().is_multiple_of(form.block_size);
    linear.window.is_none()
        && !is_clamped
        && !is_ragged
        && (form.bits == 4 || in_blocks || context.is_decoder || has_outlier_tokens(context, node, linear))
}

/// Whether this is the second layer of a transformer's feed-forward block, whose wide input holds the largest
/// outliers, and a range taken at run time would be one for all tokens.
pub(super) fn has_outlier_tokens(context: &Context<'_>, node: &Node, linear: &Linear) -> bool {
    let (target, request) = (context.target, context.requests.of(node));
    let is_sequence = node.input(linear.input_slot).is_some_and(|input| context.network[input].rank() == Some(3));
    let narrows = linear.window.is_none() && linear.columns() >= FEED_FORWARD_WIDTH.max(4 * linear.rows());
    let has_one_range = request.activations == Activations::Runtime && !target.runtime_range_per_row;
    has_one_range && request.reason.is_none() && target.runs_weights_only() && is_sequence && narrows
}

/// A lookup of whole rows in a large constant matrix, seen as a layer.
pub(super) fn table(context: &Context<'_>, node: &Node) -> Option<Linear> {
    (node.kind() == Kind::Lookup && context.target.row_tables && node.int("axis").unwrap_or(0) == 0).then_some(())?;
    let (weight_slot, value) = node.data_inputs().next()?;
    let entries = context.network[value].constant.as_ref().filter(|_| context.network[value].is_f32())?;
    (matches!(entries.shape(), [_, (2..)]) && entries.count() >= LEAST_TABLE).then(|| Linear {
        input_slot: usize::from(weight_slot == 0),
        weight_slot,
        bias_slot: None,
        shape: entries.shape().to_vec(),
        axes: vec![0, 1],
        channels: ChannelAxis::Last,
        window: None,
    })
}

/// The requested granularity, as far as the weights and the target allow it at so many bits.
pub(super) fn granularity(context: &Context<'_>, node: &Node, linear: &Linear, bits: u8) -> Granularity {
    let (target, request, weight) = (context.target, context.requests.of(node), node.input(linear.weight_slot));
    let is_pinned = weight.is_some_and(|weight| context.requests.pins.contains_key(&weight));
    // Weights that the file held as integers get their old codes back only on the same grid.
    let stored = weight.and_then(|weight| context.stored_quantization(weight));
    let lacks_blocks = linear.window.is_some() && linear.group_inputs() < request.block_size
        || target.whole_blocks && !linear.group_inputs().is_multiple_of(request.block_size)
        || target.no_blocks.contains(&node.op)
        || target.blocks_need_four_bit && bits != 4;
    match request.granularity {
        _ if is_pinned || stored.is_some_and(|stored| stored.scales.len() == 1) => Granularity::Tensor,
        Granularity::Block if lacks_blocks => Granularity::Channel,
        granularity => granularity,
    }
}

/// Whether a layer's kernel takes only one scale for all of its weights.
fn needs_one_scale(context: &Context<'_>, node: &Node, linear: &Linear, compute: Compute) -> bool {
    let (network, target) = (context.network, context.target);
    let is_described = |&input: &ValueId| matches!(metadata::content(network, input), Ok(Some(_)));
    target.per_tensor_weights.contains(&node.op)
        || target.per_tensor_grouped.contains(&node.op) && linear.groups() > 1
        || target.per_tensor_with_metadata.contains(&node.op)
            && compute != Compute::WeightsOnly
            && network.main().inputs.iter().any(is_described)
}

fn form(context: &Context<'_>, node: &Node, linear: &Linear, compute: Compute, keeps_8_bits: bool) -> WeightForm {
    let (target, request) = (context.target, context.requests.of(node));
    let has_basic_kernel = compute.scheme().is_some_and(|scheme| target.per_tensor_schemes.contains(&scheme));
    let has_one_scale = has_basic_kernel || needs_one_scale(context, node, linear, compute);
    let at = |bits| if has_one_scale { Granularity::Tensor } else { granularity(context, node, linear, bits) };
    let has_4_bits = !has_basic_kernel
        && !target.no_4_bit.contains(&node.op)
        && target.four_bit_granularities.as_ref().is_none_or(|allowed| allowed.contains(&at(4)));
    let bits = if has_4_bits && !keeps_8_bits { request.bits } else { 8 };
    let granularity = at(bits);
    let has_8_bit_input = compute == Compute::Runtime || compute.scheme().is_some_and(|it| !it.is_16_bit_integer());
    WeightForm {
        bits,
        granularity,
        block_size: request.block_size,
        zero_points: granularity == Granularity::Block && target.block_zero_points,
        saturates: has_8_bit_input && target.saturates && bits == 8 && !linear.is_depthwise(),
        pin: node.input(linear.weight_slot).and_then(|weight| context.requests.pins.get(&weight)).map(|pin| pin.range),
    }
}

/// The float Add of a constant that serves as the bias of an operator that takes none.
fn added_bias(context: &Context<'_>, plan: &Plan, node: &Node, linear: &Linear) -> Option<((NodeId, usize), ValueId)> {
    let product = node.output(0).filter(|product| !plan.stored.contains_key(product))?;
    let (add, slot) = context.wiring.sole_reader(product)?;
    let bias_slot = usize::from(slot == 0);
    let bias = context.network.constant_input(add, bias_slot)?;
    let per_channel = bias.count() == linear.rows() && bias.shape().last() == Some(&linear.rows());
    (add.kind() == Kind::Add
        && plan.compute(add) == Compute::Float
        && per_channel
        && !masks::applies_mask(context, add))
    .then_some(((add.id, bias_slot), add.input(bias_slot)?))
}
