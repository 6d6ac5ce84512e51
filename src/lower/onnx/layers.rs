//! Quantized weights, biases and embedding tables.

use super::fused::block_product;
use super::{Qdq, compute, constant, stored_as};
use crate::ir::{Attribute, Linear, Network, Node, Value, ValueId};
use crate::lower::edges::Draft;
use crate::plan::weights::WeightParams;
use crate::plan::{Compute, Layer, WeightForm, Weights};
use crate::settings::Granularity;
use crate::tensor::{DType, Tensor};

impl Qdq<'_> {
    /// Appends a node, with its quantized weights and bias if it is a layer.
    pub(super) fn with_weights(&mut self, draft: &mut Draft, mut node: Node) {
        if self.plan.stored_inputs.contains_key(&node.id) {
            return self.with_stored_inputs(draft, node);
        }
        let layer = self.plan.layers.get(&node.id);
        let ends = layer.and_then(|layer| Some((layer, [node.input(layer.linear.input_slot)?, node.output(0)?])));
        let Some((layer, ends)) = ends else { return draft.nodes.push(node) };
        if let Some((adder, slot)) = layer.bias_site.filter(|(adder, _)| *adder != node.id) {
            let bias = self.bias(draft, &node);
            self.biases.extend(bias.map(|bias| (adder, (slot, bias))));
        }
        if layer.is_table {
            self.table(draft, node, layer, ends[1]);
        } else if layer.linear.window.is_none() && !layer.is_folded && self.plan.compute(&node).scheme().is_none() {
            self.product(draft, &node, layer, ends);
        } else {
            let mut weights = self.dequantized_weights(draft, &node, &layer.linear);
            if self.plan.copied_weights.contains(&node.id) {
                weights = compute(draft, "Max", &[weights, weights], (weights, "copy"), DType::F32);
            }
            node.set_input(layer.linear.weight_slot, weights);
            if let Some((slot, bias)) = layer.linear.bias_slot.and_then(|slot| Some((slot, self.bias(draft, &node)?))) {
                node.set_input(slot, bias);
            }
            draft.nodes.push(node);
        }
    }

    /// The weights' codes as a constant, in the layout of `linear`.
    fn weight_codes(draft: &mut Draft, layer: &Layer, linear: &Linear, weights: &Weights) -> ValueId {
        let turned = || linear.to_stored(&layer.linear.to_matrix(&weights.codes));
        let codes = if *linear == layer.linear { weights.codes.clone() } else { turned() };
        constant(
            draft,
            layer.weight,
            "quantized",
            stored_as(codes, if layer.form.bits == 4 { DType::I4 } else { DType::I8 }),
        )
    }

    fn widened(draft: &mut Draft, layer: &Layer, codes: ValueId) -> ValueId {
        if layer.form.bits == 8 { codes } else { compute(draft, "Cast", &[codes], (codes, "int8"), DType::I8) }
    }

    fn weight_scales(draft: &mut Draft, layer: &Layer, linear: &Linear, weights: &Weights) -> ValueId {
        let scales = per_step(linear, layer.form, weights.steps.iter().map(|step| step.scale).collect());
        constant(draft, layer.weight, "scale", scales)
    }

    /// Float weights as a Cast and a Mul of constants.
    fn folded_weights(draft: &mut Draft, layer: &Layer, weights: &Weights) -> ValueId {
        let (linear, form) = (&layer.linear, layer.form);
        let broadcast = |draft: &mut Draft, suffix, part: fn(&WeightParams) -> f32, dtype| {
            let steps = stored_as(per_step(linear, form, weights.steps.iter().map(part).collect()), dtype);
            let mut values = match form.granularity {
                Granularity::Channel => {
                    let shape = (linear.axes[0]..linear.shape.len())
                        .map(|axis| if axis == linear.axes[0] { linear.rows() } else { 1 });
                    constant(draft, layer.weight, suffix, steps.reshaped(shape.collect::<Vec<_>>()))
                }
                _ => constant(draft, layer.weight, suffix, steps),
            };
            if dtype != DType::F32 {
                values = compute(draft, "Cast", &[values], (values, "float"), DType::F32);
            }
            if form.granularity == Granularity::Block {
                let blocks = (0..linear.group_inputs()).map(|input| (input / form.block_size) as i32).collect();
                let blocks = constant(draft, layer.weight, "blocks", Tensor::vector(blocks));
                let spread =
                    draft.network.add_value(Value::new(format!("{}s", draft.network[values].name), DType::F32));
                let axis = Attribute::Int(linear.axes[linear.axes.len() - 1] as i64);
                draft.emit("Gather", &[values, blocks], &[spread]).set_attribute("axis", axis);
                values = spread;
            }
            values
        };
        let codes = Self::weight_codes(draft, layer, linear, weights);
        let mut unscaled = compute(draft, "Cast", &[codes], (layer.weight, "codes"), DType::F32);
        if form.zero_points {
            let zeros = broadcast(draft, "zero_point", |step| step.zero, DType::I8);
            unscaled = compute(draft, "Sub", &[unscaled, zeros], (layer.weight, "centred"), DType::F32);
        }
        let scales = broadcast(draft, "scale", |step| step.scale, DType::F32);
        let floats = draft.network.add_value(Value::new(draft.network[layer.weight].name.clone(), DType::F32));
        draft.emit("Mul", &[unscaled, scales], &[floats]);
        floats
    }

    fn dequantized_weights(&mut self, draft: &mut Draft, node: &Node, linear: &Linear) -> ValueId {
        let (layer, weights) = (&self.plan.layers[&node.id], &self.quantization.weights[&node.id]);
        if layer.is_folded {
            return Self::folded_weights(draft, layer, weights);
        }
        let mut codes = Self::weight_codes(draft, layer, linear, weights);
        if self.target.widens_four_bit && self.plan.compute(node).scheme().is_some() {
            codes = Self::widened(draft, layer, codes);
        }
        let scales = Self::weight_scales(draft, layer, linear, weights);
        let zeros = per_step(linear, layer.form, weights.steps.iter().map(|step| step.zero).collect());
        let zeros = stored_as(stored_as(zeros, DType::I8), draft.network[codes].dtype.unwrap_or(DType::I8));
        let zeros = if self.plan.compute(node).scheme().is_some() {
            let (key, name) = ((zeros.dtype(), zeros.shape().to_vec()), format!("zeros_{}", zeros.count()));
            *self.zeros.entry(key).or_insert_with(|| draft.network.add_constant(name, zeros))
        } else {
            constant(draft, layer.weight, "zero_point", zeros)
        };
        let floats = draft.network.add_value(Value::new(draft.network[layer.weight].name.clone(), DType::F32));
        if layer.in_block_kernel {
            self.private.extend([codes, scales, zeros]);
        }
        let node = draft.emit("DequantizeLinear", &[codes, scales, zeros], &[floats]);
        match layer.form.granularity {
            Granularity::Tensor => {}
            Granularity::Channel => node.set_attribute("axis", Attribute::Int(linear.axes[0] as i64)),
            Granularity::Block => {
                node.set_attribute("axis", Attribute::Int(linear.axes[linear.axes.len() - 1] as i64));
                node.set_attribute("block_size", Attribute::Int(layer.form.block_size as i64));
            }
        }
        floats
    }

    fn bias(&mut self, draft: &mut Draft, node: &Node) -> Option<ValueId> {
        let layer = &self.plan.layers[&node.id];
        self.quantization.weights[&node.id].bias.as_ref()?;
        let name =
            layer.bias.map_or_else(|| format!("{}_bias", draft.network.label(node)), |b| draft.network[b].name.clone());
        let Some((codes, scales)) = self.quantization.bias_codes(self.plan, node.id) else {
            let mut floats = self.quantization.restored_bias(&draft.network, self.plan, node.id);
            if self.target.merges_bias && !layer.is_folded && is_fixed_batched_product(&draft.network, node) {
                floats = floats.reshaped([1, 1, floats.count()]);
            }
            return Some(draft.network.add_constant(name, floats));
        };
        let floats = draft.network.add_value(Value::new(name, DType::F32));
        let per_tensor = layer.form.granularity == Granularity::Tensor;
        let scales = if per_tensor { Tensor::scalar(scales[0]) } else { Tensor::vector(scales) };
        let inputs = [constant(draft, floats, "quantized", codes), constant(draft, floats, "scale", scales)];
        let dequantize = draft.emit("DequantizeLinear", &inputs, &[floats]);
        if !per_tensor {
            dequantize.set_attribute("axis", Attribute::Int(0));
        }
        Some(floats)
    }

    /// Looks up codes and scales separately, so that no runtime turns the whole table into floats.
    fn table(&mut self, draft: &mut Draft, mut node: Node, layer: &Layer, output: ValueId) {
        let weights = &self.quantization.weights[&node.id];
        let scales = Tensor::from_vec([weights.steps.len(), 1], weights.steps.iter().map(|step| step.scale).collect());
        let scales = constant(draft, layer.weight, "scale", scales);
        let indices = node.input(layer.linear.input_slot).unwrap_or(output);
        let codes = draft.derive(output, "quantized", DType::I8);
        node.set_input(layer.linear.weight_slot, Self::weight_codes(draft, layer, &layer.linear, weights));
        node.outputs = vec![Some(codes)];
        draft.nodes.push(node);
        let floats = compute(draft, "Cast", &[codes], (output, "codes"), DType::F32);
        let scales = compute(draft, "Gather", &[scales, indices], (output, "scales"), DType::F32);
        draft.emit("Mul", &[floats, scales], &[output]);
    }

    /// A dense layer as a plain product and an Add, the one form that runtimes fuse without calibrated inputs.
    fn product(&mut self, draft: &mut Draft, node: &Node, layer: &Layer, [input, output]: [ValueId; 2]) {
        let linear = Linear {
            shape: vec![layer.linear.columns(), layer.linear.rows()],
            axes: vec![1, 0],
            ..layer.linear.clone()
        };
        let bias = layer.linear.bias_slot.and_then(|_| self.bias(draft, node));
        let product = if bias.is_some() { draft.derive(output, "product", DType::F32) } else { output };
        if self.plan.compute(node) == Compute::Runtime {
            let weights = &self.quantization.weights[&node.id];
            let codes = Self::weight_codes(draft, layer, &linear, weights);
            let codes = Self::widened(draft, layer, codes);
            let weight_scales = Self::weight_scales(draft, layer, &linear, weights);
            let [quantized, scale, zero] = Self::quantize_at_runtime(draft, input);
            let scales = compute(draft, "Mul", &[scale, weight_scales], (output, "scales"), DType::F32);
            let sums = compute(draft, "MatMulInteger", &[quantized, codes, zero], (output, "sums"), DType::I32);
            draft.nodes.last_mut().into_iter().for_each(|product| product.name.clone_from(&node.name));
            let floats = compute(draft, "Cast", &[sums], (output, "unscaled"), DType::F32);
            draft.emit("Mul", &[floats, scales], &[product]);
        } else if layer.is_nbits {
            block_product(draft, layer, &self.quantization.weights[&node.id], [input, product]);
            draft.nodes.last_mut().into_iter().for_each(|product| product.name.clone_from(&node.name));
        } else {
            let weights = self.dequantized_weights(draft, node, &linear);
            draft.emit("MatMul", &[input, weights], &[product]).name.clone_from(&node.name);
        }
        if let Some(bias) = bias {
            draft.emit("Add", &[product, bias], &[output]);
        }
    }

    /// Sibling layers sit close together, so looking a little way back finds a conversion to share.
    pub(super) fn quantize_at_runtime(draft: &mut Draft, input: ValueId) -> [ValueId; 3] {
        let is_ours = |node: &&Node| node.is("DynamicQuantizeLinear") && node.input(0) == Some(input);
        let shared = draft.nodes.iter().rev().take(256).find(is_ours);
        shared.and_then(|node| Some([node.output(0)?, node.output(1)?, node.output(2)?])).unwrap_or_else(|| {
            let name = draft.network[input].name.clone();
            let outputs = [("quantized", DType::U8), ("scale", DType::F32), ("zero_point", DType::U8)]
                .map(|(suffix, dtype)| draft.network.add_value(Value::new(format!("{name}_{suffix}"), dtype)));
            draft.emit("DynamicQuantizeLinear", &[input], &outputs);
            outputs
        })
    }
}

/// Whether a MatMul has batch axes of fixed size. Only then does the runtime merge it with its bias into a Gemm.
fn is_fixed_batched_product(network: &Network, node: &Node) -> bool {
    let is_fixed = |&value: &ValueId| network[value].shape.iter().flatten().all(|size| size.fixed().is_some());
    let is_batched = |product: &ValueId| node.is("MatMul") && network[*product].rank().is_some_and(|rank| rank > 2);
    node.output(0)
        .filter(is_batched)
        .is_some_and(|product| is_fixed(&product) || network.main().inputs.iter().all(is_fixed))
}

/// A scale or zero point for each step of a layer, shaped as DequantizeLinear wants them.
fn per_step(linear: &Linear, form: WeightForm, values: Vec<f32>) -> Tensor {
    match form.granularity {
        Granularity::Tensor => Tensor::scalar(values[0]),
        Granularity::Channel => Tensor::vector(values),
        Granularity::Block => {
            let mut blocks = linear.clone();
            blocks.shape[linear.axes[linear.axes.len() - 1]] = linear.group_inputs().div_ceil(form.block_size);
            blocks.to_stored(&Tensor::vector(values))
        }
    }
}
