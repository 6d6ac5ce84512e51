//! Finds the layers whose results must stay inside a function's domain, such as a mel filter bank before a logarithm.
//!
//! Such a layer is positive only because its weights and inputs are. Rounding a small weight to zero or shifting the
//! bias can make it zero or negative, and the network then gives NaN.

use std::collections::{HashMap, HashSet};

use crate::ir::{Kind, Network, Node, NodeId, ValueId, Wiring};

/// What a function needs of an operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Domain {
    NonNegative,
    NonZero,
}

/// Each such layer and the nodes around it whose rounding would do the same harm, with the function's operator.
pub(super) fn find<'a>(network: &'a Network, wiring: &Wiring<'a>) -> HashMap<NodeId, &'a str> {
    let mut limited = HashMap::new();
    for function in network.nodes() {
        let Some((slot, domain)) = domain_of(network, function) else { continue };
        let (mut seen, mut sources) = (HashSet::new(), vec![function]);
        let mut pending = Vec::from_iter(function.input(slot).map(|operand| (operand, domain)));
        while let Some((value, domain)) = pending.pop() {
            let Some(writer) = wiring.writer(value).filter(|_| network[value].is_f32() && seen.insert((value, domain)))
            else {
                continue;
            };
            sources.push(writer);
            if let Some(domain) = needed_of_operands(network, writer, domain) {
                pending.extend(writer.data_inputs().map(|(_, operand)| (operand, domain)));
            }
        }
        if sources.iter().any(|node| network.linear(node).is_some() || !network.weight_inputs(node).is_empty()) {
            limited.extend(sources.into_iter().map(|node| (node.id, function.op.as_str())));
        }
    }
    limited
}

/// The slot of a function that is undefined for some operands, and the operands that it takes.
fn domain_of(network: &Network, node: &Node) -> Option<(usize, Domain)> {
    match node.op.as_str() {
        "Sqrt" | "SQRT" | "Log1p" => Some((0, Domain::NonNegative)),
        "Log" | "LOG" | "RSQRT" | "Reciprocal" | "ReduceLogSum" => Some((0, Domain::NonZero)),
        "Div" | "DIV" => Some((1, Domain::NonZero)),
        "Pow" | "POW" => match network.constant_input(node, 1).map(|exponents| exponents.to_f32()) {
            Some(exponents) if exponents.iter().any(|&exponent| exponent < 0.0) => Some((0, Domain::NonZero)),
            Some(exponents) if exponents.iter().all(|exponent| exponent.fract() == 0.0) => None,
            _ => Some((0, Domain::NonNegative)),
        },
        _ => None,
    }
}

/// What a node's operands must be for its result to lie in a domain. `None` if it lies there whatever they are.
fn needed_of_operands(network: &Network, node: &Node, domain: Domain) -> Option<Domain> {
    let least = |value: ValueId| network[value].constant.as_ref()?.to_f32().iter().copied().reduce(f32::min);
    let constant = || node.data_inputs().find_map(|(_, value)| least(value));
    let unless_floored = |floor: Option<f32>| {
        let is_inside = floor.is_some_and(|floor| floor > 0.0 || floor == 0.0 && domain == Domain::NonNegative);
        (!is_inside).then_some(domain)
    };
    match (node.kind(), node.op.as_str()) {
        (Kind::Clamp, _) => unless_floored(network.clamp_bounds(node).map(|bounds| bounds.min)),
        (_, "Max" | "MAXIMUM") => unless_floored(constant()),
        (Kind::Add, _) if constant().is_some_and(|term| term > 0.0) => Some(Domain::NonNegative),
        (Kind::Mul, _) if node.input(0) == node.input(1) => None,
        (Kind::Weighted | Kind::Add | Kind::Sub | Kind::Mul | Kind::Average | Kind::Join | Kind::BatchNorm, _)
        | (Kind::Lookup | Kind::Mover | Kind::Reshape | Kind::Resample, _)
        | (_, "Div" | "DIV" | "Sum" | "SUM" | "ADD_N" | "ReduceSum" | "ReduceMax" | "ReduceMin" | "Einsum")
        | (_, "Neg" | "NEG" | "Cast" | "CAST" | "CumSum" | "CUMSUM" | "Sqrt" | "SQRT") => Some(domain),
        _ => None,
    }
}
