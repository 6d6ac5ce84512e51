//! Follows values that are too large or too small for float16 through a network.

use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;

use super::{interface, only_moves};
use crate::ir::operators::Function;
use crate::ir::{Attribute, GraphId, Kind, Network, Node, NodeId, ValueId, Wiring};
use crate::scheme::Range;
use crate::tensor::{DType, Tensor};

const LARGEST: f32 = half::f16::MAX.to_f32_const();
/// Leaves room for inputs that drive an activation four times as far as the samples did.
const LARGEST_ACTIVATION: f32 = LARGEST / 4.0;
/// Below this, float16 keeps fewer than six bits of a number.
const SMALLEST: f32 = 1.0 / (1 << 19) as f32;
/// A difference that is this many times smaller than its operands has lost five of eleven bits.
const CANCELLATION: f32 = 32.0;

struct Survey<'a> {
    network: &'a Network,
    wiring: &'a Wiring<'a>,
    extent: &'a dyn Fn(ValueId) -> Option<Range>,
    /// The largest finite magnitude in each float32 constant.
    constants: Vec<Option<f32>>,
    /// Estimates for the unmeasured activations that may overflow.
    large: BTreeMap<ValueId, f32>,
    /// Activations that depend on a tiny constant, such as a variance plus epsilon.
    delicate: BTreeSet<ValueId>,
    visited: BTreeSet<GraphId>,
    risks: Vec<(NodeId, String)>,
}

/// A reason for each node whose values float16 cannot hold. A node may come up more than once.
pub(super) fn risks(
    network: &Network,
    wiring: &Wiring,
    extent: &dyn Fn(ValueId) -> Option<Range>,
) -> Vec<(NodeId, String)> {
    let mut survey = Survey {
        network,
        wiring,
        extent,
        constants: network.values.par_iter().map(|value| magnitude(value.constant.as_ref()?)).collect(),
        large: BTreeMap::new(),
        delicate: BTreeSet::new(),
        visited: BTreeSet::new(),
        risks: Vec::new(),
    };
    for &entry in &network.entries {
        survey.visit(entry);
    }
    survey.risks
}

/// The largest finite magnitude in a float32 tensor. It reads the bytes, which may be unaligned, in place.
fn magnitude(tensor: &Tensor) -> Option<f32> {
    let finite_bits = |&bytes: &[u8; 4]| {
        let bits = f32::from_le_bytes(bytes).abs().to_bits() as i32;
        if bits < f32::INFINITY.to_bits() as i32 { bits } else { 0 }
    };
    let elements = (tensor.dtype() == DType::F32).then(|| tensor.bytes().as_chunks().0)?;
    let parts = elements.par_chunks(1 << 18).map(|part| part.iter().map(finite_bits).fold(0, i32::max));
    parts.max().map(|bits| f32::from_bits(bits as u32))
}

impl Survey<'_> {
    fn visit(&mut self, graph: GraphId) {
        let network = self.network;
        if !self.visited.insert(graph) {
            return;
        }
        for node in network[graph].nodes.iter().filter(|node| node.kind() != Kind::Shape) {
            let size = self.estimated_output(node);
            self.note_large(node.output_values(), size);
            for body in node.bodies() {
                self.note_large(network[body].inputs.iter().copied(), size);
                self.visit(body);
                let size_of = |value: &ValueId| self.large.get(value).copied().or(self.huge_constant(*value));
                let returned = network[body].outputs.iter().filter_map(size_of).reduce(f32::max);
                self.note_large(node.output_values(), returned);
            }
            let vanishing = self.tiny_constant(node);
            self.risks.extend(self.misfit(node).or(vanishing).map(|reason| (node.id, reason)));
            if self.cancels(node) {
                let writers = node.input_values().filter_map(|operand| self.wiring.writer(operand));
                let reason = format!("`{}` subtracts nearly equal values", network.label(node));
                self.risks.extend(writers.chain([node]).map(|node| (node.id, reason.clone())));
            }
        }
    }

    fn huge_constant(&self, value: ValueId) -> Option<f32> {
        self.constants[value.0].filter(|&size| size > LARGEST)
    }

    fn measured(&self, value: ValueId) -> Option<f32> {
        let is_activation = self.network[value].is_f32() && self.network[value].constant.is_none();
        is_activation.then(|| (self.extent)(value))?.filter(|range| !range.is_empty()).map(Range::magnitude)
    }

    /// The slot, name and magnitude of each constant that a node would read in float16.
    fn constants_of<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = (usize, &'a str, f32)> {
        let exempt = node.operator().map_or(&[][..], |operator| operator.f32_inputs);
        let inputs = (0..node.inputs.len()).filter(|slot| !exempt.contains(slot)).filter_map(|slot| {
            let input = node.input(slot)?;
            Some((slot, self.network[input].name.as_str(), self.constants[input.0]?))
        });
        let fill = match node.attribute("value") {
            Some(Attribute::Tensor(fill)) => magnitude(fill).map(|size| (0, "value", size)),
            _ => None,
        };
        inputs.chain(fill)
    }

    /// The first of a node's values that is out of float16's range.
    fn misfit(&self, node: &Node) -> Option<String> {
        // A bound beyond float16's range can saturate without changing any result.
        let too_large = |&(_, _, size): &(usize, &str, f32)| size > LARGEST && !node.is("Clip");
        if let Some((_, name, size)) = self.constants_of(node).find(too_large) {
            return Some(format!("the constant `{name}` reaches {size:.1e}, beyond float16"));
        }
        interface(self.network, node).find_map(|value| {
            let name = &self.network[value].name;
            match self.measured(value) {
                Some(size) if size > LARGEST_ACTIVATION => Some(format!("`{name}` is too large for float16")),
                Some(size) if size > 0.0 && size < SMALLEST => Some(format!("`{name}` is too small for float16")),
                Some(_) => None,
                None => self.large.contains_key(&value).then(|| format!("`{name}` may be too large for float16")),
            }
        })
    }

    /// Records an estimated magnitude for each unmeasured value, if it would overflow.
    fn note_large(&mut self, values: impl Iterator<Item = ValueId>, size: Option<f32>) {
        let Some(size) = size.filter(|&size| size > LARGEST_ACTIVATION) else { return };
        for value in values {
            if self.network[value].is_f32() && self.measured(value).is_none() {
                self.large.insert(value, size);
            }
        }
    }

    /// A rough magnitude for the output of a node that reads something huge, or squares on the way to a variance.
    fn estimated_output(&self, node: &Node) -> Option<f32> {
        if self.is_summed_square(node) {
            return Some(LARGEST_ACTIVATION.powi(2));
        }
        let bounds = self.network.clamp_bounds(node);
        let is_bounded = node.op.ends_with("Normalization") && node.kind() != Kind::BatchNorm
            || matches!(node.kind(), Kind::Function(Function::Sigmoid | Function::HardSigmoid | Function::Tanh))
            || ["Softmax", "SOFTMAX", "Sin", "Cos", "Erf", "Sign", "Log", "Reciprocal"].contains(&node.op.as_str())
            || bounds.is_some_and(|bounds| bounds.magnitude() <= LARGEST_ACTIVATION);
        (!is_bounded).then_some(())?;
        let large = |slot| self.large.get(&node.input(slot)?).copied();
        let activation = (0..node.inputs.len()).filter_map(large).reduce(f32::max);
        let constant = self.constants_of(node).map(|(_, _, size)| size).reduce(f32::max);
        let factor = self.constants_of(node).next().map(|(_, _, size)| size);
        let first = |tensor: &Tensor| tensor.to_f32().first().copied();
        let huge = constant.filter(|&size| size > LARGEST);
        match node.op.as_str() {
            "Sqrt" => activation.map(f32::sqrt),
            "Pow" => Some(large(0)?.powf(self.network.constant_input(node, 1).and_then(first).unwrap_or(1.0))),
            "Div" => Some(large(0)? / large(1).or(factor).unwrap_or(1.0)),
            "Clip" | "Min" | "Max" | "BatchNormalization" => activation,
            _ if matches!(node.kind(), Kind::Mul | Kind::Weighted) => {
                activation.map(|size| size * factor.unwrap_or(1.0)).into_iter().chain(huge).reduce(f32::max)
            }
            _ => activation.into_iter().chain(huge).reduce(f32::max),
        }
    }

    /// A variance is a mean of squares, from which some exporters subtract the square of the mean.
    fn is_summed_square(&self, node: &Node) -> bool {
        let squares = node.is("Mul") && node.input(0) == node.input(1)
            || node.is("Pow") && self.network.constant_input(node, 1).is_some_and(|power| *power.to_f32() == [2.0]);
        let sums = |(reader, _): &(&Node, usize)| {
            reader.op.starts_with("Reduce") || matches!(reader.kind(), Kind::Average | Kind::Sub)
        };
        squares && node.output_values().any(|square| self.wiring.readers(square).iter().any(sums))
    }

    /// Whether a node depends on a constant that float16 would round to zero. Records the outputs that inherit it.
    fn tiny_constant(&mut self, node: &Node) -> Option<String> {
        let is_needed = |slot| match node.kind() {
            Kind::Weighted => slot < 2,
            // One number is an epsilon; several are a bias that is as good as zero.
            Kind::Add | Kind::Sub => self.network.constant_input(node, slot).is_some_and(|term| term.count() == 1),
            Kind::BatchNorm => slot == 1 || slot == 4,
            _ => !node.op.ends_with("Normalization") || slot < 2,
        };
        let own = self.constants_of(node).find(|&(slot, _, size)| size > 0.0 && size < SMALLEST && is_needed(slot));
        let own = own.map(|(_, name, size)| format!("the constant `{name}`, {size:.0e}, would vanish in float16"));
        let inherited = node.input_values().find(|input| self.delicate.contains(input));
        let passes_on = only_moves(node) || ["Sqrt", "Pow", "Reciprocal", "Cast"].iter().any(|op| node.is(op));
        if own.is_some() || inherited.is_some() && passes_on {
            self.delicate.extend(node.output_values().filter(|&output| self.network[output].is_f32()));
        }
        own.or_else(|| Some(format!("`{}` depends on a constant too small for float16", self.network[inherited?].name)))
    }

    /// Whether a measured difference is far smaller than its operands, as `x - mean(x)` is for values around 300.
    fn cancels(&self, node: &Node) -> bool {
        let operands = || node.input_values().filter_map(|operand| self.measured(operand)).fold(0.0, f32::max);
        let difference = node.output(0).filter(|_| node.kind() == Kind::Sub).and_then(|output| self.measured(output));
        difference.is_some_and(|difference| difference > 0.0 && difference * CANCELLATION < operands())
    }
}
