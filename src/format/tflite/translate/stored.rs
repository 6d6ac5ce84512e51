//! Operators on what a file stores besides floats: resource variables, and tensors that are quantized already.

use super::{Results, Translator};
use crate::format::tflite::{activations, constants, make_node, quantization};
use crate::ir::{Node, Value, ValueId};
use crate::tensor::{DType, Tensor};

impl Translator {
    /// Each run starts from the variables' first values, and sees its own assignments.
    pub(super) fn variable(&mut self, node: &Node) -> Results {
        match node.op.as_str() {
            "VAR_HANDLE" => {
                let name = ["container", "shared_name"].map(|part| node.text(part).unwrap_or_default()).join("/");
                self.handles.insert(node.output(0)?, name);
            }
            "ASSIGN_VARIABLE" => _ = self.variables.insert(self.handles.get(&node.input(0)?)?.clone(), node.input(1)?),
            "READ_VARIABLE" => {
                if let Some(&held) = self.variables.get(self.handles.get(&node.input(0)?)?) {
                    return Some(vec![held]);
                }
                let output = node.output(0)?;
                let shape: Option<Vec<_>> =
                    (0..self.network[output].rank()?).map(|axis| self.size(output, axis)).collect();
                let zero = self.constant(Tensor::scalar(0u8).cast(self.dtype(output))?);
                return Some(vec![self.listed("Expand", zero, &shape?)]);
            }
            _ => return None,
        }
        Some(Vec::new())
    }

    /// The scale and offset of an activation that is held as codes.
    fn grid(&mut self, codes: ValueId) -> Option<[ValueId; 2]> {
        let given = quantization(&self.network[codes]).filter(|given| given.scales.len() == 1)?;
        let offset = Tensor::scalar(given.offsets[0]).cast(self.dtype(codes))?;
        Some([self.number(given.scales[0]), self.constant(offset)])
    }

    pub(super) fn holds_codes(&self, value: ValueId) -> bool {
        !self.dtype(value).is_float() && quantization(&self.network[value]).is_some()
    }

    /// An operator on codes, as its float form between conversions.
    pub(super) fn on_codes(&mut self, node: &Node) -> Results {
        let mut float = Node { id: make_node(&mut self.network, "", &[], &[]).id, ..node.clone() };
        let floats_like = |this: &mut Self, codes: ValueId| {
            let shape = this.network[codes].shape.clone();
            this.network.add_value(Value { shape, ..Value::new(this.network[codes].name.clone(), DType::F32) })
        };
        for input in float.inputs.iter_mut().flatten() {
            if !self.holds_codes(*input) {
                continue;
            }
            *input = match constants::real(&self.network[*input]) {
                Some(weights) => self.constant(weights),
                None => {
                    let ([scale, offset], floats) = (self.grid(*input)?, floats_like(self, *input));
                    self.nodes.push(self.network.make_node("DequantizeLinear", &[*input, scale, offset], &[floats]));
                    floats
                }
            };
        }
        for output in float.outputs.iter_mut().flatten() {
            *output =
                if self.holds_codes(*output) { floats_like(self, *output) } else { self.value(self.dtype(*output)) };
        }
        let results: Vec<_> = if matches!(node.op.as_str(), "QUANTIZE" | "DEQUANTIZE") {
            vec![float.input(0)?]
        } else {
            let results = float.output_values().collect();
            let activation = activations::split(&mut self.network, &mut float);
            [float].iter().chain(&activation).all(|part| self.translate(part)).then_some(results)?
        };
        let stored = |(result, output): (ValueId, ValueId)| {
            if !self.holds_codes(output) {
                return Some(result);
            }
            let [scale, offset] = self.grid(output)?;
            Some(self.typed(self.dtype(output), "QuantizeLinear", &[result, scale, offset], &[]))
        };
        results.into_iter().zip(node.output_values()).map(stored).collect()
    }
}
