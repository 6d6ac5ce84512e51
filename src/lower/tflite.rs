//! TFLite's form: operators on integer tensors that carry their scales, with conversions only at the borders.

mod halves;
mod layers;

use std::collections::{BTreeMap, HashMap};

use super::edges::{self, Dialect, Draft};
use super::half::to_half;
use crate::error::Result;
use crate::format::tflite::{self, make_node, set_quantization};
use crate::ir::{Attribute, Kind, Network, Node, NodeId, Value, ValueId, Wiring};
use crate::plan::{Compute, EncodingId, Plan, Quantization};
use crate::scheme::{Params, Scheme};
use crate::target::Target;
use crate::tensor::{DType, Tensor};

struct Lowering<'a> {
    plan: &'a Plan,
    quantization: &'a Quantization,
    target: &'a Target,
    /// By their inputs, the clamps that the node before them takes over.
    absorbed: HashMap<ValueId, &'a Node>,
    /// The codes that hold a float value. Integer nodes read and write these in its place.
    codes: HashMap<ValueId, ValueId>,
    params: BTreeMap<ValueId, Params>,
}

pub(super) fn lower(network: &Network, plan: &Plan, quantization: &Quantization, target: &Target) -> Result<Network> {
    let wiring = Wiring::new(network);
    let absorbable = |(&unclamped, &clamped): (&ValueId, &ValueId)| {
        let clamp = wiring.writer(clamped)?;
        let is_needless = quantization.saturates_like(network, plan, clamp);
        (is_needless || tflite::fuse(wiring.writer(unclamped)?, clamp).is_some()).then_some((unclamped, clamp))
    };
    let absorbed = plan.absorbed.iter().filter_map(absorbable).collect();
    let (codes, params) = Default::default();
    let mut lowering = Lowering { plan, quantization, target, absorbed, codes, params };
    let mut lowered = edges::rewrite(network, plan, &mut lowering);
    // This comes last, because handing an output's name over to its codes replaces their quantization.
    for (codes, Params { scale, offset, .. }) in lowering.params {
        let given = tflite::Quantization { scales: vec![scale], offsets: vec![offset.into()], axis: 0 };
        set_quantization(&mut lowered[codes], given);
    }
    Ok(lowered)
}

/// A value that a node computes, shaped like another and named after it.
fn derive(network: &mut Network, like: ValueId, suffix: &str, dtype: DType) -> ValueId {
    let name = format!("{}_{suffix}", network[like].name);
    network.add_value(Value { name, dtype: Some(dtype), constant: None, ..network[like].clone() })
}

fn emit(draft: &mut Draft, op: &str, inputs: &[ValueId], output: ValueId) -> ValueId {
    draft.nodes.push(make_node(&mut draft.network, op, inputs, &[output]));
    output
}

impl Lowering<'_> {
    fn new_codes(&mut self, draft: &mut Draft, like: ValueId, params: Params) -> ValueId {
        let codes = derive(&mut draft.network, like, "quantized", params.scheme.dtype());
        self.params.insert(codes, params);
        codes
    }

    fn convert(&mut self, draft: &mut Draft, like: ValueId, from: ValueId, params: Params) -> ValueId {
        let codes = self.new_codes(draft, like, params);
        emit(draft, "QUANTIZE", &[from], codes)
    }

    /// Makes a node read and write codes.
    fn in_integers(&mut self, draft: &mut Draft, node: &mut Node, scheme: Scheme) {
        for (slot, input) in node.inputs.iter_mut().enumerate() {
            if self.plan.reads.contains_key(&(node.id, slot)) {
                *input = input.map(|floats| self.codes[&floats]);
            }
        }
        for output in node.outputs.iter_mut().flatten() {
            if let Some(&encoding) = self.plan.stored.get(output) {
                let codes = self.new_codes(draft, *output, self.quantization[encoding]);
                self.codes.insert(std::mem::replace(output, codes), codes);
            }
        }
        if self.plan.means.contains(&node.id) {
            let axes = draft.network.add_constant("spatial_axes", Tensor::vector(vec![1i32, 2]));
            let mut mean = make_node(&mut draft.network, "MEAN", &[], &[]).with("keep_dims", Attribute::Int(1));
            (mean.inputs, mean.outputs) = (vec![node.input(0), Some(axes)], node.outputs.clone());
            *node = mean;
        }
        if scheme.is_16_bit_integer() {
            node.set_attribute("power_of_two_scales", Attribute::Int(0));
        }
    }
}

impl Dialect for Lowering<'_> {
    fn quantize(&mut self, draft: &mut Draft, floats: ValueId, encoding: EncodingId) -> ValueId {
        let params = self.quantization[encoding];
        if let Some(values) = &draft.network[floats].constant {
            let codes = self.quantization.constant_codes(values, encoding);
            let codes = draft.network.add_constant(draft.network[floats].name.clone(), codes);
            self.params.insert(codes, params);
            return codes;
        }
        let from = match self.codes.get(&floats).map(|codes| (*codes, self.params[codes])) {
            None => floats,
            Some((codes, held)) if held == params => return codes,
            // No kernel goes from 16 bits straight to unsigned 8.
            Some((codes, held)) if held.scheme.is_16_bit_integer() && params.scheme == Scheme::QAsymmU8 => {
                let signed = Params { scheme: Scheme::QAsymmS8, offset: params.offset - 128, ..params };
                self.convert(draft, floats, codes, signed)
            }
            Some((codes, _)) => codes,
        };
        self.convert(draft, floats, from, params)
    }

    fn dequantize(&mut self, draft: &mut Draft, original: ValueId, codes: ValueId, _: EncodingId) -> ValueId {
        let floats = derive(&mut draft.network, original, "dequantized", DType::F32);
        self.codes.insert(floats, codes);
        emit(draft, "DEQUANTIZE", &[codes], floats);
        draft.make_last_optional();
        floats
    }

    /// Only constants are stored in half precision. A delegate may then compute in it.
    fn half_operand(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        let value = &draft.network[floats];
        let Some(constant) = value.constant.as_ref().filter(|_| !tflite::is_state(value)) else { return floats };
        let stored = draft.network.add_constant(value.name.clone(), to_half(constant));
        let widened = derive(&mut draft.network, stored, "dequantized", DType::F32);
        emit(draft, "DEQUANTIZE", &[stored], widened)
    }

    fn keeps_half(&self, draft: &Draft, node: NodeId, constant: ValueId) -> bool {
        self.target.schemes.contains(&Scheme::Float16)
            && self.plan.weight_count(node) == 0
            && halves::is_still_half(&draft.network[constant])
    }

    fn half_input(&mut self, draft: &mut Draft, input: ValueId) -> ValueId {
        let half = derive(&mut draft.network, input, "half", DType::F16);
        emit(draft, "CAST", &[half], input);
        half
    }

    fn half_output(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        let half = derive(&mut draft.network, floats, "half", DType::F16);
        emit(draft, "CAST", &[floats], half)
    }

    fn receive(&mut self, draft: &mut Draft, input: ValueId, encoding: EncodingId) -> ValueId {
        let params = self.quantization[encoding];
        draft.network[input].dtype = Some(params.scheme.dtype());
        self.params.insert(input, params);
        input
    }

    fn fuses_clamp(&self, unclamped: ValueId) -> bool {
        self.absorbed.contains_key(&unclamped)
    }

    fn node(&mut self, draft: &mut Draft, mut node: Node) {
        if node.input(0).is_some_and(|input| self.fuses_clamp(input)) {
            return;
        }
        if let Some(clamp) = node.output(0).and_then(|output| self.absorbed.get(&output)) {
            node = tflite::fuse(&node, clamp).unwrap_or_else(|| Node { outputs: clamp.outputs.clone(), ..node });
        }
        // A rewrite may have made this node without options, and Arm NN's parser crashes on a missing table.
        if matches!(node.kind(), Kind::Add | Kind::Sub | Kind::Mul) && node.attributes.is_empty() {
            node.set_attribute("fused_activation", Attribute::Int(0));
        }
        if let Compute::Integer(scheme) = self.plan.compute(&node) {
            self.in_integers(draft, &mut node, scheme);
        }
        let output = node.output(0).and_then(|output| self.params.get(&output)).copied();
        match self.plan.layers.contains_key(&node.id) {
            true => layers::append(draft, node, output, self.plan, self.quantization),
            false => layers::append_other(draft, node, self.plan, self.quantization),
        }
    }
}
