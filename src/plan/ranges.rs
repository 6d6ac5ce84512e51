//! Ranges that follow from the graph alone: the static table, and the values that readers can tell apart.

use std::collections::BTreeMap;

use super::{RangeOverride, masks};
use crate::ir::operators::{DEFAULT_RANGE, Function, StaticRange};
use crate::ir::{Kind, Network, Node, ValueId, Wiring};
use crate::scheme::Range;
use crate::stats::Extent;
use crate::tensor::Tensor;

/// Every real number.
pub const UNBOUNDED: Range = Range::of(f32::NEG_INFINITY, f32::INFINITY);
/// Beyond this, a sigmoid is within half an 8-bit step of 0 or 1.
const SIGMOID_REACH: f32 = 6.5;

/// The least range that holds a constant's finite values.
pub fn of_constant(constant: &Tensor) -> Range {
    of_values(&constant.to_f32())
}

pub fn of_values(values: &[f32]) -> Range {
    let mut extent = Extent::default();
    extent.add(values);
    if extent.range.is_empty() { Range::of(0.0, 0.0) } else { extent.range }
}

/// The static strategy: a range for every float activation. Pinned ranges flow on through data movers.
pub fn static_table(network: &Network, pins: &BTreeMap<ValueId, RangeOverride>) -> BTreeMap<ValueId, Range> {
    let mut ranges = BTreeMap::new();
    let pinned_or = |value, range| (value, pins.get(&value).map_or(range, |pin| pin.range));
    for graph in network.live_graphs() {
        let inputs = network[graph].inputs.iter().filter(|&&input| network[input].is_f32());
        ranges.extend(inputs.map(|&input| pinned_or(input, DEFAULT_RANGE)));
        for node in &network[graph].nodes {
            let range = match node.operator().map(|operator| operator.range) {
                Some(StaticRange::Fixed(min, max)) => Range::of(min, max),
                Some(StaticRange::OfInputs) => {
                    let of_input = |(_, value): (usize, ValueId)| match &network[value].constant {
                        Some(constant) => network[value].is_f32().then(|| of_constant(constant)),
                        None => ranges.get(&value).copied(),
                    };
                    // A huge pad value sets no scale, here or in the nodes that inherit this range.
                    let count = if masks::pads_with_mask(network, node) { 1 } else { usize::MAX };
                    node.data_inputs().take(count).filter_map(of_input).reduce(Range::union).unwrap_or(DEFAULT_RANGE)
                }
                Some(StaticRange::OfBounds) => {
                    let bounds = network.clamp_bounds(node).unwrap_or(UNBOUNDED);
                    // Exporters write the largest float for a bound that is left out.
                    let or_default = |bound: f32, default| if bound.abs() < f32::MAX { bound } else { default };
                    let (min, max) =
                        (or_default(bounds.min, DEFAULT_RANGE.min), or_default(bounds.max, DEFAULT_RANGE.max));
                    Range::of(min.min(max), max.max(min))
                }
                None => DEFAULT_RANGE,
            };
            ranges.extend(node.output_values().filter(|&v| network[v].is_f32()).map(|value| pinned_or(value, range)));
        }
    }
    ranges
}

/// The interval outside which no reader of a value can tell, at 8 bits, that it was clipped.
pub fn relevant(network: &Network, wiring: &Wiring<'_>, value: ValueId) -> Range {
    let of_reader = |&(reader, slot): &(&Node, usize)| match reader.kind() {
        Kind::Shape => Range::EMPTY,
        Kind::Clamp if slot == 0 => network.clamp_bounds(reader).unwrap_or(UNBOUNDED),
        Kind::Function(Function::Tanh) => Range::of(-SIGMOID_REACH / 2.0, SIGMOID_REACH / 2.0),
        Kind::Function(Function::HardSwish) => Range::of(-3.0, f32::INFINITY),
        Kind::Function(Function::Gelu) => Range::of(-4.0, f32::INFINITY),
        Kind::Mul => {
            let gate = gate_of(wiring, reader, slot).and_then(gate_span);
            gate.map_or(UNBOUNDED, |span| Range::of(span.min, f32::INFINITY))
        }
        _ => gate_span(reader).unwrap_or(UNBOUNDED),
    };
    let hull = wiring.readers(value).iter().map(of_reader).fold(Range::EMPTY, Range::union);
    if wiring.is_output(value) || hull.is_empty() { UNBOUNDED } else { hull }
}

/// [`relevant`] for a term of a sum that is rectified: what the other term cannot lift above zero is all the same.
pub fn relevant_in_sum(
    network: &Network,
    wiring: &Wiring<'_>,
    value: ValueId,
    extent: impl Fn(ValueId) -> Option<Range>,
) -> Option<Range> {
    let (add, slot) = wiring.sole_reader(value).filter(|(add, _)| add.kind() == Kind::Add && add.inputs.len() == 2)?;
    let (sum, other) = (relevant(network, wiring, add.output(0)?), extent(add.input(1 - slot)?)?);

    (sum.min == 0.0 && other.max > 0.0).then(|| Range::of(-other.max, f32::INFINITY))
}

/// In `x * gate(x)`, with `x` in `slot` of the Mul, the gate.
pub fn gate_of<'a>(wiring: &Wiring<'a>, mul: &Node, slot: usize) -> Option<&'a Node> {
    wiring.writer(mul.input(usize::from(slot == 0))?).filter(|gate| gate.input(0) == mul.input(slot))
}

/// The inputs over which a gate rises from 0 to 1.
pub fn gate_span(gate: &Node) -> Option<Range> {
    match gate.kind() {
        Kind::Function(Function::Sigmoid) => Some(Range::of(-SIGMOID_REACH, SIGMOID_REACH)),
        Kind::Function(Function::HardSigmoid) => {
            let (slope, at_zero) = (gate.float("alpha").unwrap_or(0.2), gate.float("beta").unwrap_or(0.5));
            (slope > 0.0).then(|| Range::of(-at_zero / slope, (1.0 - at_zero) / slope))
        }
        _ => None,
    }
}

/// The interval that a value's writer can give at all.
pub fn attainable(network: &Network, wiring: &Wiring<'_>, value: ValueId) -> Range {
    let Some(writer) = wiring.writer(value) else { return UNBOUNDED };
    match writer.kind() {
        Kind::Clamp => network.clamp_bounds(writer).unwrap_or(UNBOUNDED),
        Kind::Softmax | Kind::Function(Function::Sigmoid | Function::HardSigmoid) => Range::of(0.0, 1.0),
        Kind::Function(Function::Tanh) => Range::of(-1.0, 1.0),
        _ => UNBOUNDED,
    }
}
