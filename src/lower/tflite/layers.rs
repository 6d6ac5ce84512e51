//! Quantized weights, biases and embedding tables.

use super::{derive, emit};
use crate::format::tflite::{self, set_quantization};
use crate::ir::{Attribute, Dim, Node, Value, ValueId};
use crate::lower::edges::Draft;
use crate::plan::{Compute, Layer, Plan, Quantization, StoredInput, Weights};
use crate::scheme::{Params, Scheme};
use crate::settings::Granularity;
use crate::target::BiasType;
use crate::tensor::{DType, Tensor};

/// The code of zero in unsigned weights.
const UNSIGNED_ZERO: i64 = 128;

/// Appends a layer whose input and output are of the right type already. `output` is how it writes codes, if it does.
pub fn append(draft: &mut Draft, mut node: Node, output: Option<Params>, plan: &Plan, quantization: &Quantization) {
    let (layer, weights, compute) = (&plan.layers[&node.id], &quantization.weights[&node.id], plan.compute(&node));
    if layer.is_table {
        return table(draft, &node, layer, weights);
    }
    // Convolutions that quantize their input at run time insist on a scale for each channel.
    let per_channel =
        layer.form.granularity != Granularity::Tensor || compute == Compute::Runtime && layer.linear.window.is_some();
    let scaled = |name, codes, mut scales: Vec<f32>, zero, axis| {
        scales.truncate(if per_channel { scales.len() } else { 1 });
        let (mut value, axis) = (Value::constant(name, codes), if per_channel { axis } else { 0 });
        set_quantization(&mut value, tflite::Quantization { offsets: vec![zero; scales.len()], scales, axis });
        value
    };

    let (codes, zero) = match compute {
        Compute::Integer(Scheme::QAsymmU8) => {
            let shifted = weights.codes.bytes().iter().map(|code| code ^ UNSIGNED_ZERO as u8).collect();
            (Tensor::from_vec(weights.codes.shape(), shifted), UNSIGNED_ZERO)
        }
        _ if layer.form.bits == 4 => (weights.codes.cast(DType::I4).expect("codes are numbers"), 0),
        _ => (weights.codes.clone(), 0),
    };
    let input_scale = plan.layer_input(node.id).map(|input| quantization[input].scale);
    let scales = quantization.kernel_scales(plan, node.id, output);
    let name = draft.network[layer.weight].name.clone();
    let mut stored = draft.network.add_value(scaled(name, codes, scales.clone(), zero, layer.linear.axes[0]));
    if compute == Compute::WeightsOnly {
        let floats = derive(&mut draft.network, stored, "dequantized", DType::F32);
        stored = emit(draft, "DEQUANTIZE", &[stored], floats);
    }
    node.set_input(layer.linear.weight_slot, stored);
    if compute == Compute::Runtime {
        node.set_attribute("asymmetric_inputs", Attribute::Int(1));
    }

    let name =
        layer.bias.map_or_else(|| format!("{}_bias", draft.network[stored].name), |b| draft.network[b].name.clone());
    let bias = match input_scale.filter(|_| layer.bias_type != BiasType::Float32) {
        Some(input) => {
            // Some integer kernels need a bias even where it is zero.
            let zeros = || match layer.bias_type {
                BiasType::Int64 => Tensor::vector(vec![0i64; scales.len()]),
                _ => Tensor::vector(vec![0i32; scales.len()]),
            };
            let codes = quantization.bias_codes(plan, node.id).map_or_else(zeros, |(codes, _)| codes);
            Some(scaled(name, codes, scales.iter().map(|scale| scale * input).collect(), 0, 0))
        }
        None => weights.bias.clone().map(|bias| Value::constant(name, Tensor::vector(bias))),
    };
    if let Some((slot, bias)) = layer.linear.bias_slot.zip(bias) {
        node.set_input(slot, draft.network.add_value(bias));
    }
    draft.nodes.push(node);
}

/// Appends a node that is no plain layer, with its weights as integers if the plan says so.
pub fn append_other(draft: &mut Draft, mut node: Node, plan: &Plan, quantization: &Quantization) {
    for (StoredInput { input, form, .. }, weights) in quantization.stored_inputs(plan, node.id) {
        let mut value = Value::constant(draft.network[input.weight].name.clone(), input.to_stored(&weights.codes));
        let kept = (0..input.shape.len()).find(|axis| !input.summed.contains(axis));
        let (axis, count) =
            kept.filter(|_| form.granularity == Granularity::Channel).map_or((0, 1), |it| (it, input.rows()));
        let scales = weights.steps[..count].iter().map(|step| step.scale).collect();
        set_quantization(&mut value, tflite::Quantization { scales, offsets: vec![0; count], axis });
        let mut stored = draft.network.add_value(value);
        if plan.compute(&node) == Compute::Runtime {
            node.set_attribute("asymmetric_inputs", Attribute::Int(1));
        } else {
            let floats = derive(&mut draft.network, stored, "dequantized", DType::F32);
            stored = emit(draft, "DEQUANTIZE", &[stored], floats);
        }
        node.set_input(input.slot, stored);
    }
    draft.nodes.push(node);
}

/// Looks up codes and scales separately, since GATHER knows only one scale for a whole table.
fn table(draft: &mut Draft, node: &Node, layer: &Layer, weights: &Weights) {
    let (Some(indices), Some(output)) = (node.input(layer.linear.input_slot), node.output(0)) else { return };
    let mut rows = |suffix: &str, table: Tensor| -> ValueId {
        let picked = derive(&mut draft.network, output, suffix, table.dtype());
        if let Some(width) = draft.network[picked].shape.as_mut().and_then(|shape| shape.last_mut()) {
            *width = Dim::Fixed(table.shape()[1]);
        }
        let table = draft.network.add_constant(format!("{}_{suffix}", draft.network[layer.weight].name), table);
        emit(draft, "GATHER", &[table, indices], picked)
    };
    let codes = rows("codes", weights.codes.clone());
    let scales = rows(
        "scales",
        Tensor::from_vec([weights.steps.len(), 1], weights.steps.iter().map(|step| step.scale).collect()),
    );
    let unscaled = derive(&mut draft.network, output, "unscaled", DType::F32);
    emit(draft, "CAST", &[codes], unscaled);
    emit(draft, "MUL", &[unscaled, scales], output);
}
