//! ONNX's rows of the operator table, and the views that read its attributes.

use super::{DataSlots, Function, Kind, Operator};
use crate::ir::{Linear, Network, Node, Padding, Window};
use crate::scheme::Range;
use crate::tensor::ChannelAxis;

const fn row(name: &'static str, kind: Kind) -> Operator {
    Operator::new(name, kind)
}

const fn function(name: &'static str, function: Function) -> Operator {
    Operator::new(name, Kind::Function(function))
}

/// Operators outside ONNX's own domain are named `domain.Operator`.
pub const OPERATORS: &[Operator] = &[
    row("Conv", Kind::Weighted),
    row("ConvTranspose", Kind::Weighted),
    row("Gemm", Kind::Weighted),
    row("MatMul", Kind::Weighted),
    row("Gather", Kind::Lookup),
    row("Add", Kind::Add),
    row("Sub", Kind::Sub),
    row("Mul", Kind::Mul),
    row("Relu", Kind::Clamp),
    row("Clip", Kind::Clamp),
    function("Sigmoid", Function::Sigmoid),
    function("HardSigmoid", Function::HardSigmoid),
    function("HardSwish", Function::HardSwish),
    function("Tanh", Function::Tanh),
    function("Gelu", Function::Gelu),
    function("LeakyRelu", Function::Homogeneous).range(-5.0, 15.0),
    function("PRelu", Function::Homogeneous).data(DataSlots::All),
    function("Abs", Function::Homogeneous).range(0.0, 15.0),
    function("Softplus", Function::Other).range(0.0, 15.0),
    row("Transpose", Kind::Mover),
    row("Slice", Kind::Mover),
    row("Split", Kind::Mover),
    row("Pad", Kind::Mover),
    row("Identity", Kind::Reshape),
    row("Reshape", Kind::Reshape),
    row("Flatten", Kind::Reshape),
    row("Squeeze", Kind::Reshape),
    row("Unsqueeze", Kind::Reshape),
    row("MaxPool", Kind::Resample),
    row("Resize", Kind::Resample).f32_inputs(&[2]),
    row("AveragePool", Kind::Average),
    row("GlobalAveragePool", Kind::Average),
    row("Concat", Kind::Join),
    row("Softmax", Kind::Softmax),
    row("BatchNormalization", Kind::BatchNorm),
    row("Shape", Kind::Shape),
    row("Size", Kind::Shape),
    row("If", Kind::Control),
    row("Loop", Kind::Control),
    row("Scan", Kind::Control),
    row("QuantizeLinear", Kind::Quantized),
    row("DequantizeLinear", Kind::Quantized),
];

pub(super) fn clamp_bounds(network: &Network, node: &Node) -> Option<Range> {
    if node.is("Relu") {
        return Some(Range::of(0.0, f32::INFINITY));
    }
    let bound = |slot, attribute, open| match node.input(slot) {
        Some(_) => network.constant_input(node, slot)?.to_f32().first().copied(),
        None => Some(node.float(attribute).unwrap_or(open)),
    };
    node.is("Clip").then_some(())?;
    Some(Range::of(bound(1, "min", f32::NEG_INFINITY)?, bound(2, "max", f32::INFINITY)?))
}

pub(in crate::ir) fn linear(network: &Network, node: &Node) -> Option<Linear> {
    let shape = network.constant_input(node, 1)?.shape();
    let dense = |axes: [usize; 2], bias_slot| {
        let (axes, channels) = (axes.to_vec(), ChannelAxis::Last);
        Some(Linear { input_slot: 0, weight_slot: 1, bias_slot, shape: shape.to_vec(), axes, channels, window: None })
    };
    match (node.op.as_str(), shape.len()) {
        ("MatMul", 2) => dense([1, 0], None),
        ("Gemm", 2) => {
            let unscaled = ["alpha", "beta"].iter().all(|factor| node.float(factor).unwrap_or(1.0) == 1.0);
            (unscaled && node.int("transA").unwrap_or(0) == 0).then_some(())?;
            dense(if node.int("transB").unwrap_or(0) == 0 { [1, 0] } else { [0, 1] }, Some(2))
        }
        ("Conv" | "ConvTranspose", 3..) => {
            let window = window(node, &shape[2..])?;
            let (output, input) = if window.transposed { (1, 0) } else { (0, 1) };
            Some(Linear {
                input_slot: 0,
                weight_slot: 1,
                bias_slot: Some(2),
                shape: shape.to_vec(),
                axes: [output].into_iter().chain(2..shape.len()).chain([input]).collect(),
                channels: ChannelAxis::Second,
                window: Some(window),
            })
        }
        _ => None,
    }
}

/// The sliding window of a convolution or pooling node, if its attributes are well formed.
pub fn window(node: &Node, kernel: &[usize]) -> Option<Window> {
    let sizes = |name, count: usize, default: usize| -> Option<Vec<usize>> {
        let Some(given) = node.ints(name) else { return Some(vec![default; count]) };
        let valid = |&size: &i64| u32::try_from(size).ok().map(|size| size as usize).filter(|&size| size >= default);
        (given.len() == count).then(|| given.iter().map(valid).collect())?
    };
    let rank = kernel.len();
    let padding = match node.text("auto_pad").unwrap_or("NOTSET") {
        "SAME_UPPER" => Padding::SameUpper,
        "SAME_LOWER" => Padding::SameLower,
        "VALID" => Padding::Explicit(vec![(0, 0); rank]),
        _ => {
            let pads = sizes("pads", 2 * rank, 0)?;
            Padding::Explicit((0..rank).map(|axis| (pads[axis], pads[rank + axis])).collect())
        }
    };
    Some(Window {
        kernel: kernel.to_vec(),
        strides: sizes("strides", rank, 1)?,
        dilations: sizes("dilations", rank, 1)?,
        padding,
        groups: usize::try_from(node.int("group").unwrap_or(1)).ok().filter(|&groups| groups > 0)?,
        transposed: node.is("ConvTranspose"),
    })
}
