//! Float layers of a float16 source keep their float16 weights, so that such a file does not grow.

use crate::format::tflite::{is_state, stored_dtype};
use crate::ir::Value;
use crate::lower::half::to_half;
use crate::tensor::DType;

/// A DEQUANTIZE and its tensor take about as much room as this many elements save.
const LEAST_ELEMENTS: usize = 128;

/// Whether a constant came as float16, and is worth storing so again without any loss.
pub fn is_still_half(value: &Value) -> bool {
    let was_half = value.is_f32() && stored_dtype(value) == Some(DType::F16) && !is_state(value);
    let constant = value.constant.as_ref().filter(|constant| was_half && constant.count() >= LEAST_ELEMENTS);
    constant.is_some_and(|constant| to_half(constant).to_f32() == constant.to_f32())
}
