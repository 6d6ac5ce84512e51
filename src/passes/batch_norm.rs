//! Rewrites a batch norm that no layer could absorb as a depthwise convolution or, on rows, a Mul and an Add.
//!
//! Those have integer kernels, and the convolution keeps a scale for each channel and a 32-bit shift.

use super::patch::{Patch, new_node};
use super::sweep::Sweep;
use crate::ir::{Attribute, Network, Node, Value};
use crate::tensor::{DType, Tensor};

pub fn split(sweep: &Sweep, node: &Node) -> Option<Patch> {
    let network = sweep.network();
    let (scale, shift) = scale_and_shift(network, node)?;
    let (input, output, channels) = (node.input(0)?, node.output(0)?, scale.len());
    let positions = network[input].rank().or(network[output].rank())?.checked_sub(2)?;
    // Runtimes convolve over three axes at most.
    (positions <= 3).then_some(())?;
    let (name, mut patch) = (network.label(node), sweep.patch());
    let shape = [vec![channels], vec![1; if positions > 0 { positions + 1 } else { 0 }]].concat();
    let scale = patch.add_constant(format!("{name}/scale"), Tensor::from_vec(shape, scale));
    let shift = patch.add_constant(format!("{name}/shift"), Tensor::vector(shift));
    if positions > 0 {
        let convolution = new_node(name, "Conv", &[input, scale, shift], output)
            .with("group", Attribute::Int(channels as i64))
            .with("kernel_shape", Attribute::Ints(vec![1; positions]));
        return Some(patch.with(Node { id: node.id, ..convolution }));
    }
    let shape = network[input].shape.clone();
    let scaled = patch.add_value(Value { shape, ..Value::new(format!("{name}/scaled"), DType::F32) });
    // Both nodes take the name, so that an override of the batch norm reaches both.
    let add = Node { id: node.id, ..new_node(name, "Add", &[scaled, shift], output) };
    Some(patch.with(new_node(name, "Mul", &[input, scale], scaled)).with(add))
}

/// What a float32 BatchNormalization with constant parameters does to each channel at inference.
pub fn scale_and_shift(network: &Network, node: &Node) -> Option<(Vec<f32>, Vec<f32>)> {
    node.is("BatchNormalization").then_some(())?;
    let inference = node.int("training_mode").unwrap_or(0) == 0 && node.output_values().count() == 1;
    (inference && network[node.input(0)?].is_f32()).then_some(())?;
    let channels = network.constant_input(node, 1)?.count();
    let parameter = |slot| {
        network
            .constant_input(node, slot)
            .filter(|p| p.shape() == [channels] && p.dtype().is_float())
            .map(Tensor::to_f32)
    };
    let (gain, offset, mean, variance) = (parameter(1)?, parameter(2)?, parameter(3)?, parameter(4)?);
    let epsilon = f64::from(node.float("epsilon").unwrap_or(1e-5));
    let channel = |c: usize| {
        let scale = f64::from(gain[c]) / (f64::from(variance[c]) + epsilon).sqrt();
        let shift = f64::from(offset[c]) - scale * f64::from(mean[c]);
        Some((scale as f32, shift as f32)).filter(|(scale, shift)| scale.is_finite() && shift.is_finite())
    };
    (0..channels).map(channel).collect()
}
