//! ONNX's QDQ form: QuantizeLinear and DequantizeLinear around float operators, which runtimes fuse.

mod constants;
mod fused;
mod half;
mod layers;

use std::collections::{BTreeSet, HashMap, HashSet};

use super::edges::{self, Dialect, Draft};
use crate::error::Result;
use crate::format::onnx::dtype_code;
use crate::ir::{Attribute, Network, Node, NodeId, Value, ValueId, Wiring};
use crate::passes::upgrade_opset;
use crate::plan::{Compute, EncodingId, Layer, Plan, Quantization};
use crate::settings::Granularity;
use crate::target::Target;
use crate::tensor::{DType, Tensor};

/// The first opset with 4-bit and 16-bit codes and with blocks. It has the bitwise operators too.
const WIDE_OPSET: i64 = 21;

struct Qdq<'a> {
    plan: &'a Plan,
    quantization: &'a Quantization,
    target: &'a Target,
    /// Inputs of clamps that the codes' own limits make needless.
    needless_clamps: BTreeSet<ValueId>,
    scales: HashMap<EncodingId, [ValueId; 2]>,
    /// Constants that must have one reader, or the runtime would not fuse it.
    private: HashSet<ValueId>,
    /// Biases for the Add after a MatMul, by that Add.
    biases: HashMap<NodeId, (usize, ValueId)>,
    /// The copy of a dequantized value that [`Plan::copied_reads`] go to.
    copies: HashMap<ValueId, ValueId>,
    /// Zero points of symmetric weights, by their type and shape. Integer layers share them.
    zeros: HashMap<(DType, Vec<usize>), ValueId>,
    halves: half::Halves,
}

pub(super) fn lower(network: &Network, plan: &Plan, quantization: &Quantization, target: &Target) -> Result<Network> {
    let wiring = Wiring::new(network);
    let is_needless = |(&unclamped, &clamped): (&ValueId, &ValueId)| {
        let clamp = wiring.writer(clamped)?;
        // A runtime that only emulates a scheme may drop its conversions, and with them their limits.
        let is_emulated = target.emulated_schemes.contains(&plan.compute(clamp).scheme()?);
        (quantization.saturates_like(network, plan, clamp) && !is_emulated).then_some(unclamped)
    };
    let needless_clamps = plan.absorbed.iter().filter_map(is_needless).collect();
    let (scales, private, biases, copies, zeros, halves) = Default::default();
    let mut qdq = Qdq { plan, quantization, target, needless_clamps, scales, private, biases, copies, zeros, halves };
    let mut lowered = edges::rewrite(network, plan, &mut qdq);
    constants::store_once(&mut lowered, &qdq.private, target);
    shield_outputs(&mut lowered, plan);
    // The QNN provider leaves a GELU among nameless nodes to the CPU. Short names keep the file small.
    for node in lowered.graphs.iter_mut().flat_map(|graph| &mut graph.nodes).filter(|node| node.name.is_empty()) {
        node.name = format!("n{}", node.id.0);
    }

    let is_narrow =
        |layer: &Layer| layer.is_nbits || layer.form.bits == 4 || layer.form.granularity == Granularity::Block;
    let is_wide = plan.encodings.iter().any(|encoding| encoding.scheme.is_16_bit_integer());
    if is_wide || plan.layers.values().any(is_narrow) {
        upgrade_opset(&mut lowered, WIDE_OPSET)?;
    }
    Ok(lowered)
}

fn shield_outputs(network: &mut Network, plan: &Plan) {
    let main = network.entries[0];
    for (position, output) in network[main].outputs.clone().into_iter().enumerate() {
        if plan.shielded_outputs.contains(&output) {
            let copy = network.add_value(network[output].clone());
            network.hand_over_name(output, copy, "inner");
            let identity = network.make_node("Identity", &[output], &[copy]);
            network[main].nodes.push(identity);
            network[main].outputs[position] = copy;
        }
    }
}

/// A constant named after another value.
fn constant(draft: &mut Draft, after: ValueId, suffix: &str, tensor: Tensor) -> ValueId {
    let name = format!("{}_{suffix}", draft.network[after].name);
    draft.network.add_constant(name, tensor)
}

/// Appends a node whose one output, of a shape that we need not know, is named after another value.
fn compute(draft: &mut Draft, op: &str, inputs: &[ValueId], (after, suffix): (ValueId, &str), dtype: DType) -> ValueId {
    let output = draft.network.add_value(Value::new(format!("{}_{suffix}", draft.network[after].name), dtype));
    let node = draft.emit(op, inputs, &[output]);
    if op == "Cast" {
        node.set_attribute("to", Attribute::Int(dtype_code(dtype)));
    }
    output
}

fn stored_as(tensor: Tensor, dtype: DType) -> Tensor {
    tensor.cast(dtype).expect("codes are numbers")
}

impl Qdq<'_> {
    fn scale_and_offset(&mut self, draft: &mut Draft, value: ValueId, encoding: EncodingId) -> [ValueId; 2] {
        let params = self.quantization[encoding];
        *self.scales.entry(encoding).or_insert_with(|| {
            let offset = stored_as(Tensor::scalar(params.offset), params.scheme.dtype());
            [
                constant(draft, value, "scale", Tensor::scalar(params.scale)),
                constant(draft, value, "zero_point", offset),
            ]
        })
    }
}

impl Dialect for Qdq<'_> {
    fn quantize(&mut self, draft: &mut Draft, floats: ValueId, encoding: EncodingId) -> ValueId {
        if let Some(values) = &draft.network[floats].constant {
            let codes = self.quantization.constant_codes(values, encoding);
            return constant(draft, floats, "quantized", codes);
        }
        let [scale, offset] = self.scale_and_offset(draft, floats, encoding);
        let codes = draft.derive(floats, "quantized", self.quantization[encoding].scheme.dtype());
        draft.emit("QuantizeLinear", &[floats, scale, offset], &[codes]);
        codes
    }

    fn dequantize(&mut self, draft: &mut Draft, original: ValueId, codes: ValueId, encoding: EncodingId) -> ValueId {
        let [scale, offset] = self.scale_and_offset(draft, original, encoding);
        let floats = draft.derive(original, "dequantized", DType::F32);
        draft.emit("DequantizeLinear", &[codes, scale, offset], &[floats]);
        floats
    }

    fn receive(&mut self, draft: &mut Draft, input: ValueId, encoding: EncodingId) -> ValueId {
        draft.network[input].dtype = Some(self.quantization[encoding].scheme.dtype());
        input
    }

    fn half_operand(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        self.halves.operand(draft, floats)
    }

    fn half_input(&mut self, draft: &mut Draft, input: ValueId) -> ValueId {
        self.halves.input(draft, input)
    }

    fn half_output(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        self.halves.operand(draft, floats)
    }

    fn fuses_clamp(&self, unclamped: ValueId) -> bool {
        self.needless_clamps.contains(&unclamped)
    }

    fn node(&mut self, draft: &mut Draft, mut node: Node) {
        if node.input(0).is_some_and(|input| self.fuses_clamp(input)) {
            return;
        }
        for output in node.outputs.iter_mut().flatten().filter(|output| self.fuses_clamp(**output)) {
            *output = self.plan.absorbed[output];
        }
        for (slot, input) in node.inputs.iter_mut().enumerate() {
            if let Some(floats) = input.filter(|_| self.plan.copied_reads.contains(&(node.id, slot))) {
                // ONNX Runtime would remove an Identity, but keeps a Sum of one term.
                let copy = || compute(draft, "Sum", &[floats], (floats, "copy"), DType::F32);
                *input = Some(*self.copies.entry(floats).or_insert_with(copy));
            }
        }
        if let Some((slot, bias)) = self.biases.remove(&node.id) {
            node.set_input(slot, bias);
        }
        if self.plan.compute(&node) == Compute::Half {
            return self.halves.node(draft, node);
        }
        let Some(output) = node.output(0).filter(|_| self.plan.isolated.contains(&node.id)) else {
            return self.with_weights(draft, node);
        };
        // A runtime would remove an Identity, but keeps the maximum of a value and itself.
        let inner = draft.derive(output, "inner", DType::F32);
        node.outputs[0] = Some(inner);
        self.with_weights(draft, node);
        draft.emit("Max", &[inner, inner], &[output]);
    }
}
