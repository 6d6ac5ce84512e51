//! Steers around the places where a runtime's own graph rewrites would break a fusion or change the values.

use std::collections::BTreeSet;
use std::iter::successors;

use super::fusions::Pattern;
use super::{Compute, Context, Plan};
use crate::ir::{Kind, Node, NodeId, ValueId};
use crate::target::RoundingRule;
use crate::tensor::DType;

pub(super) fn apply(context: &Context<'_>, plan: &mut Plan) {
    let (network, wiring, target) = (context.network, context.wiring, context.target);
    // The runtime moves a Transpose through many operators, so any of them may end up beside a convolution.
    if target.misreads_transposes && network.nodes().any(|node| node.is("Transpose")) {
        let pointwise = network.nodes().filter(|node| is_pointwise_in_floats(context, plan, node));
        plan.copied_weights = pointwise.map(|node| node.id).collect();
    }
    if plan.encodings.is_empty() {
        return;
    }
    if target.copies_dequantize {
        share_reads_of_fusions(context, plan);
    }
    if target.quantizes_float_layers {
        hide_float_layers(context, plan);
    }
    if target.hoists_quantize {
        let is_transposed = |output| wiring.readers(output).iter().any(|(reader, _)| reader.is("Transpose"));
        let outputs = context.boundary().1.into_iter().filter(|output| !plan.stored.contains_key(output));
        plan.shielded_outputs =
            outputs.filter(|&output| is_transposed(output) && wiring.writer(output).is_some()).collect();
    }
    if !context.is_static {
        let rules = || target.roundings.iter().filter(|rounding| rounding.rule == RoundingRule::WholeReciprocal);
        let is_affected =
            |node: &&Node| rules().any(|rule| rule.ops.contains(&node.op)) && plan.compute(node).scheme().is_some();
        plan.unit_fractions = network.nodes().filter(is_affected).flat_map(Node::output_values).collect();
    }
    let is_signed = plan.encodings.iter().any(|encoding| encoding.scheme.dtype() == DType::I8);
    let must_isolate = |node: &&Node| {
        is_signed && target.isolated_when_signed.contains(&node.op)
            || target.merges_bias && would_merge_with_float_add(context, plan, node)
            || target.isolated.iter().any(|usage| usage.covers(network, node))
    };
    let float_nodes = network.nodes().filter(|node| context.results(node).next().is_some());
    let mut isolated: BTreeSet<_> = float_nodes.filter(must_isolate).map(|node| node.id).collect();
    if target.merges_bias {
        isolated.extend(network.nodes().filter_map(|node| bias_in_float_kernel(context, plan, node)));
    }
    plan.isolated = isolated;
}

/// Whether a node is a 1x1 convolution on integer weights that has no integer kernel, for its scheme or for 4 bits.
fn is_pointwise_in_floats(context: &Context<'_>, plan: &Plan, node: &Node) -> bool {
    let in_floats = plan.compute(node).scheme().is_none_or(|scheme| context.target.emulated_schemes.contains(&scheme));
    plan.layers.get(&node.id).is_some_and(|layer| {
        layer.linear.window.as_ref().is_some_and(|window| window.kernel == [1, 1])
            && (in_floats || layer.form.bits == 4)
    })
}

/// A runtime that gives each reader its own DequantizeLinear no longer sees that a pattern has one input.
fn share_reads_of_fusions(context: &Context<'_>, plan: &mut Plan) {
    for fusion in &context.fusions {
        // It also takes a Mul before a GELU, such as channel scaling adds, for the GELU's own factor of a half.
        let follows_mul = fusion.pattern == Pattern::Gelu
            && context.wiring.writer(fusion.input).is_some_and(|writer| writer.kind() == Kind::Mul);
        let is_float = fusion.nodes.iter().all(|node| plan.compute(node) == Compute::Float);
        if is_float && (follows_mul || plan.stored.contains_key(&fusion.input)) {
            let is_inside = |(reader, _): &&(&Node, usize)| fusion.nodes.iter().any(|node| node.id == reader.id);
            let readers = context.wiring.readers(fusion.input).iter().filter(is_inside);
            plan.copied_reads.extend(readers.map(|(reader, slot)| (reader.id, *slot)));
        }
    }
}

/// Gives a copy of its input to each float layer that the runtime would otherwise make an integer one.
fn hide_float_layers(context: &Context<'_>, plan: &mut Plan) {
    let wiring = context.wiring;
    // The runtime moves conversions through these, or merges them into the layer.
    let is_transparent = |node: &&Node| {
        matches!(node.kind(), Kind::Mover | Kind::Reshape | Kind::Resample | Kind::Clamp)
            || node.kind() == Kind::Add && node.input_values().any(|value| context.network[value].constant.is_some())
    };
    let before = |value: &ValueId| wiring.writer(*value).filter(is_transparent)?.input(0);
    let after = |value: &ValueId| Some(wiring.readers(*value).first()?.0).filter(is_transparent)?.output(0);
    let is_quantized = |value: ValueId| {
        plan.stored.contains_key(&value)
            || wiring.readers(value).iter().any(|(reader, slot)| plan.reads.contains_key(&(reader.id, *slot)))
    };
    for node in context.network.nodes() {
        let Some(linear) = context.network.linear(node) else { continue };
        let has_float_weights = plan.layers.get(&node.id).is_none_or(|layer| layer.is_folded);
        let reads_codes = plan.reads.contains_key(&(node.id, linear.input_slot))
            || successors(node.input(linear.input_slot), before).any(|value| plan.stored.contains_key(&value));
        // It would also move signed codes into the Reshape that it adds before a Gemm, and then refuse its own nodes.
        let is_signed = context.requests.of(node).scheme.dtype() == DType::I8;
        let is_reshaped = context.target.signed_branches_unfused && is_signed && node.is("MatMul");
        let is_requantized = has_float_weights && (is_reshaped || successors(node.output(0), after).any(is_quantized));
        // And it would take a weights-only product of two dequantized operands for an integer one, which has no blocks.
        let looks_integer = !has_float_weights && plan.compute(node) == Compute::WeightsOnly;
        if reads_codes && (is_requantized || looks_integer) {
            plan.copied_reads.insert((node.id, linear.input_slot));
        }
    }
}

/// Whether the runtime would merge an integer MatMul and the Add of a float matrix after it into a float Gemm.
fn would_merge_with_float_add(context: &Context<'_>, plan: &Plan, node: &Node) -> bool {
    let product = node.output(0).filter(|product| node.is("MatMul") && !plan.stored.contains_key(product));
    let Some((add, slot)) = product.and_then(|product| context.wiring.sole_reader(product)) else { return false };
    let adds_bias = plan.layers.get(&node.id).is_some_and(|layer| layer.bias_site.is_some());
    let other_rank = || context.network[add.input(usize::from(slot == 0))?].rank();
    plan.compute(node).scheme().is_some()
        && add.kind() == Kind::Add
        && !adds_bias
        && matches!(other_rank(), Some(1 | 2))
}

/// The Add that the runtime merges with an integer MatMul, if its readers would keep the result in a float kernel.
/// They do if only some of them round it. So does a clamp, unless it is at zero and the codes after it start there too.
fn bias_in_float_kernel(context: &Context<'_>, plan: &Plan, node: &Node) -> Option<NodeId> {
    let scheme = plan.compute(node).scheme()?;
    let (site, _) = plan.layers.get(&node.id)?.bias_site.filter(|(site, _)| *site != node.id)?;
    let (add, _) = context.wiring.sole_reader(node.output(0)?)?;
    let sum = add.output(0).filter(|_| node.output(0).and_then(|it| context.network[it].rank()) == Some(2))?;
    let rounds = |&(reader, slot): &(&Node, usize)| plan.reads.contains_key(&(reader.id, slot));
    let readers = context.wiring.readers(sum);
    if readers.iter().any(rounds) && !plan.stored.contains_key(&sum) {
        return (context.wiring.is_output(sum) || !readers.iter().all(rounds)).then_some(site);
    }
    let (clamp, _) = context.wiring.sole_reader(sum)?;
    let bounds = context.network.clamp_bounds(clamp)?;
    let is_rounded = context.wiring.sole_reader(clamp.output(0)?).is_some_and(|next| rounds(&next));
    let is_needless = is_rounded && bounds.min == 0.0 && !scheme.is_symmetric();
    (!is_needless).then_some(site)
}
