//! Carries a plan out on a copy of the network: for export, or for simulation. It decides nothing.

pub mod edges;
mod half;
mod onnx;
mod simulate;
pub mod tflite;

use crate::error::Result;
use crate::ir::{Format, Network};
use crate::plan::{Plan, Quantization};
use crate::target::Target;
pub use simulate::{Simulation, fixed_point_offsets, restored_weights};

/// The quantized network, in the form that its format's runtimes expect.
pub fn export(network: &Network, plan: &Plan, quantization: &Quantization, target: &Target) -> Result<Network> {
    match network.format {
        Format::Onnx => onnx::lower(network, plan, quantization, target),
        Format::Tflite => tflite::lower(network, plan, quantization, target),
    }
}
