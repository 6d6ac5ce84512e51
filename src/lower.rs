//! Lowering.

pub mod half;
pub mod tflite;
