//! Finds the integer nodes that get no integer kernel, and the kernels that do not round to the nearest code.

use super::{Context, Plan};
use crate::ir::Node;
use crate::scheme::Scheme;
use crate::target::{KernelRounding, RoundingRule};
use crate::tensor::DType;

/// The operator that takes codes from one scale to another in TFLite.
const CONVERSION: &str = "QUANTIZE";

pub(super) fn assign(context: &Context<'_>, plan: &mut Plan) {
    let target = context.target;
    for node in context.network.nodes() {
        let is_absorbed = node.input(0).is_some_and(|input| plan.absorbed.contains_key(&input));
        let Some(scheme) = plan.compute(node).scheme().filter(|_| !is_absorbed) else { continue };
        if !runs_in_integers(context, plan, node, scheme) {
            plan.unfused.insert(node.id);
            continue;
        }
        let op = if plan.means.contains(&node.id) { "MEAN" } else { &node.op };
        let layer = plan.layers.get(&node.id);
        let applies = |rounding: &&KernelRounding| {
            rounding.covers(op, scheme)
                && rounding.weight_bits.is_none_or(|bits| layer.is_some_and(|layer| layer.form.bits == bits))
                && (!rounding.odd_width || layer.is_some_and(|layer| layer.linear.columns() % 2 == 1))
        };
        plan.roundings.extend(target.roundings.iter().find(applies).map(|rounding| (node.id, rounding.rule)));
    }
    let of_conversion = |&scheme: &Scheme| -> Option<(Scheme, RoundingRule)> {
        Some((scheme, target.roundings.iter().find(|rounding| rounding.covers(CONVERSION, scheme))?.rule))
    };
    plan.conversion_roundings = target.schemes.iter().filter_map(of_conversion).collect();
}

/// Whether the runtime will give an integer node its integer kernel, rather than a float one between conversions.
fn runs_in_integers(context: &Context<'_>, plan: &Plan, node: &Node, scheme: Scheme) -> bool {
    let (target, wiring) = (context.target, context.wiring);
    let branches = |value| {
        let is_returned_as_floats = plan.preserve_type && wiring.is_output(value);
        wiring.readers(value).len() + usize::from(is_returned_as_floats) > 1
            || !plan.preserve_type && (wiring.is_output(value) || wiring.writer(value).is_none())
    };
    let written = node.output(0).map(|output| plan.absorbed.get(&output).copied().unwrap_or(output));
    let is_unfused = target.signed_branches_unfused
        && scheme.dtype() == DType::I8
        && node.input(0).into_iter().chain(written.filter(|written| plan.stored.contains_key(written))).any(branches);
    !target.emulated_schemes.contains(&scheme) && !is_unfused
}
