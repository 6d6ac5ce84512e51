//! Steers around the places where a runtime's own graph rewrites would break a fusion or change the values.

use super::fusions::Pattern;
use super::{Compute, Context, Plan};
use crate::ir::{Kind, Node};
use crate::tensor::DType;

pub(super) fn apply(context: &Context<'_>, plan: &mut Plan) {
    if plan.encodings.is_empty() {
        return;
    }
    let (network, wiring, target) = (context.network, context.wiring, context.target);
    if target.copies_dequantize {
        share_reads_of_fusions(context, plan);
    }
    if target.hoists_quantize {
        let is_transposed = |output| wiring.readers(output).iter().any(|(reader, _)| reader.is("Transpose"));
        let outputs = context.boundary().1.into_iter().filter(|output| !plan.stored.contains_key(output));
        plan.shielded_outputs =
            outputs.filter(|&output| is_transposed(output) && wiring.writer(output).is_some()).collect();
    }
    let is_signed = plan.encodings.iter().any(|encoding| encoding.scheme.dtype() == DType::I8);
    let must_isolate = |node: &&Node| {
        is_signed && target.isolated_when_signed.contains(&node.op)
            || target.isolated.iter().any(|usage| usage.covers(network, node))
    };
    let float_nodes = network.nodes().filter(|node| context.results(node).next().is_some());
    plan.isolated = float_nodes.filter(must_isolate).map(|node| node.id).collect();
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
            plan.shared_reads.extend(readers.map(|(reader, slot)| (reader.id, *slot)));
        }
    }
}
