//! Float layers of a float16 source keep their float16 weights, so that such a file does not grow.

use super::Lowering;
use crate::format::tflite::{is_state, stored_dtype};
use crate::ir::{Node, Value};
use crate::lower::edges::{Dialect, Draft};
use crate::lower::half::to_half;
use crate::scheme::Scheme;
use crate::tensor::DType;

/// A DEQUANTIZE and its tensor take about as much room as this many elements save.
const LEAST_ELEMENTS: usize = 128;

/// Whether a constant came as float16, and is worth storing so again without any loss.
fn is_still_half(value: &Value) -> bool {
    let was_half = value.is_f32() && stored_dtype(value) == Some(DType::F16) && !is_state(value);
    let constant = value.constant.as_ref().filter(|constant| was_half && constant.count() >= LEAST_ELEMENTS);
    constant.is_some_and(|constant| to_half(constant).to_f32() == constant.to_f32())
}

impl Lowering<'_> {
    pub(super) fn keep_halves(&mut self, draft: &mut Draft, node: &mut Node) {
        if !self.target.schemes.contains(&Scheme::Float16) {
            return;
        }
        for input in node.inputs.iter_mut().flatten() {
            if !self.widened.contains_key(input) && is_still_half(&draft.network[*input]) {
                let widened = self.half_operand(draft, *input);
                self.widened.insert(*input, widened);
            }
            *input = self.widened.get(input).copied().unwrap_or(*input);
        }
    }
}
