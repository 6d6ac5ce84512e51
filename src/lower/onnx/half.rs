//! Nodes that compute in float16, with Casts where the precision changes.

use std::collections::HashMap;

use half::f16;

use crate::format::onnx::dtype_code;
use crate::ir::{Attribute, Kind, Node, ValueId};
use crate::lower::edges::Draft;
use crate::lower::half::to_half;
use crate::tensor::{DType, Tensor};

/// The float16 forms that every later node can read: those of constants, inputs and half nodes' results.
#[derive(Default)]
pub struct Halves(HashMap<ValueId, ValueId>);

impl Halves {
    pub fn operand(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        if let Some(&half) = self.0.get(&floats) {
            return half;
        }
        if let Some(constant) = &draft.network[floats].constant {
            let half = draft.network.add_constant(draft.network[floats].name.clone(), to_half(constant));
            self.0.insert(floats, half);
            return half;
        }
        let half = draft.derive(floats, "half", DType::F16);
        cast(draft, floats, half, DType::F16);
        half
    }

    pub fn input(&mut self, draft: &mut Draft, input: ValueId) -> ValueId {
        let half = self.add(draft, input);
        cast(draft, half, input, DType::F32);
        half
    }

    /// Appends a half node. Its results are also cast back, for any reader that needs float32.
    pub fn node(&mut self, draft: &mut Draft, mut node: Node) {
        if node.is("Cast") || node.kind() == Kind::Shape {
            // These take whichever type was written.
            node.inputs.iter_mut().flatten().for_each(|input| *input = self.0.get(input).copied().unwrap_or(*input));
        }
        let keeps_f32 = node.operator().is_some_and(|operator| operator.f32_outputs);
        // The further outputs of LayerNormalization are statistics, in the type that it sums in.
        let count = if node.is("LayerNormalization") { 1 } else { node.outputs.len() };
        let is_narrowed = |&(_, output): &(usize, ValueId)| draft.network[output].is_f32() && !keeps_f32;
        let results: Vec<_> =
            (0..count).filter_map(|slot| Some((slot, node.output(slot)?))).filter(is_narrowed).collect();
        if let (true, Some(source), &[(_, output)]) = (node.is("Cast"), node.input(0), &results[..]) {
            // Going through float16 would round for nothing where the reader needs float32.
            let half = self.add(draft, output);
            cast(draft, source, half, DType::F16);
            return cast(draft, source, output, DType::F32);
        }
        if node.is("ConstantOfShape") && !results.is_empty() {
            let fill = match node.attribute("value") {
                Some(Attribute::Tensor(fill)) => to_half(fill),
                _ => Tensor::vector(vec![f16::ZERO]),
            };
            node.set_attribute("value", Attribute::Tensor(fill));
        }
        for &(slot, output) in &results {
            node.outputs[slot] = Some(self.add(draft, output));
        }
        draft.nodes.push(node);
        for (_, output) in results {
            cast(draft, self.0[&output], output, DType::F32);
        }
    }

    fn add(&mut self, draft: &mut Draft, floats: ValueId) -> ValueId {
        *self.0.entry(floats).or_insert_with(|| draft.derive(floats, "half", DType::F16))
    }
}

fn cast(draft: &mut Draft, from: ValueId, to: ValueId, dtype: DType) {
    draft.emit("Cast", &[from], &[to]).set_attribute("to", Attribute::Int(dtype_code(dtype)));
    draft.make_last_optional();
}
