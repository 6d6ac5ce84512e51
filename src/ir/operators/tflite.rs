//! TFLite's rows of the operator table, and the views that read its options.

use super::{DataSlots, Function, Kind, Operator};
use crate::ir::{Dim, Linear, Network, Node, Padding, ValueId, Window};
use crate::scheme::Range;
use crate::tensor::ChannelAxis;

const fn row(name: &'static str, kind: Kind) -> Operator {
    Operator::new(name, kind)
}

const fn only(slots: &'static [usize]) -> DataSlots {
    DataSlots::Only(slots)
}

/// Custom operators go by their own names.
pub const OPERATORS: &[Operator] = &[
    row("CONV_2D", Kind::Weighted),
    row("DEPTHWISE_CONV_2D", Kind::Weighted),
    row("TRANSPOSE_CONV", Kind::Weighted).data(only(&[1, 2])),
    row("FULLY_CONNECTED", Kind::Weighted),
    row("BATCH_MATMUL", Kind::Weighted),
    row("GATHER", Kind::Lookup),
    row("EMBEDDING_LOOKUP", Kind::Lookup).data(only(&[1])),
    row("ADD", Kind::Add),
    row("SUB", Kind::Sub),
    row("MUL", Kind::Mul),
    row("RELU", Kind::Clamp),
    row("RELU6", Kind::Clamp),
    row("RELU_N1_TO_1", Kind::Clamp),
    row("RELU_0_TO_1", Kind::Clamp),
    row("LOGISTIC", Kind::Function(Function::Sigmoid)),
    row("HARD_SWISH", Kind::Function(Function::HardSwish)),
    row("TANH", Kind::Function(Function::Tanh)),
    row("GELU", Kind::Function(Function::Gelu)),
    row("LEAKY_RELU", Kind::Function(Function::Homogeneous)).range(-5.0, 15.0),
    row("PRELU", Kind::Function(Function::Homogeneous)).data(DataSlots::All),
    row("ABS", Kind::Function(Function::Homogeneous)).range(0.0, 15.0),
    row("ELU", Kind::Function(Function::Other)).range(-1.0, 15.0),
    row("EXP", Kind::Function(Function::Other)).range(0.0, 15.0),
    row("RSQRT", Kind::Function(Function::Other)).range(0.0, 15.0),
    row("SQRT", Kind::Function(Function::Other)).range(0.0, 15.0),
    row("SQUARE", Kind::Function(Function::Other)).range(0.0, 15.0),
    row("LOG", Kind::Function(Function::Other)),
    row("NEG", Kind::Function(Function::Other)),
    row("SIN", Kind::Function(Function::Other)).range(-1.0, 1.0),
    row("COS", Kind::Function(Function::Other)).range(-1.0, 1.0),
    row("SIGN", Kind::Function(Function::Other)).range(-1.0, 1.0),
    row("CEIL", Kind::Function(Function::Other)),
    row("FLOOR", Kind::Function(Function::Other)),
    row("ROUND", Kind::Function(Function::Other)),
    row("TRANSPOSE", Kind::Mover),
    row("SLICE", Kind::Mover),
    row("STRIDED_SLICE", Kind::Mover),
    row("SPLIT", Kind::Mover).data(only(&[1])),
    row("SPLIT_V", Kind::Mover),
    row("UNPACK", Kind::Mover),
    row("PAD", Kind::Mover),
    row("MIRROR_PAD", Kind::Mover),
    row("TILE", Kind::Mover),
    row("BROADCAST_TO", Kind::Mover),
    row("REVERSE_V2", Kind::Mover),
    row("GATHER_ND", Kind::Mover),
    row("SPACE_TO_DEPTH", Kind::Mover),
    row("DEPTH_TO_SPACE", Kind::Mover),
    row("SPACE_TO_BATCH_ND", Kind::Mover),
    row("BATCH_TO_SPACE_ND", Kind::Mover),
    row("REDUCE_MAX", Kind::Mover),
    row("REDUCE_MIN", Kind::Mover),
    row("RESHAPE", Kind::Reshape),
    row("SQUEEZE", Kind::Reshape),
    row("EXPAND_DIMS", Kind::Reshape),
    row("MAX_POOL_2D", Kind::Resample),
    row("RESIZE_BILINEAR", Kind::Resample),
    row("RESIZE_NEAREST_NEIGHBOR", Kind::Resample),
    row("AVERAGE_POOL_2D", Kind::Average),
    row("MEAN", Kind::Average),
    row("CONCATENATION", Kind::Join),
    row("PACK", Kind::Join),
    row("MAXIMUM", Kind::Join),
    row("MINIMUM", Kind::Join),
    row("PADV2", Kind::Join).data(only(&[0, 2])),
    row("SELECT", Kind::Join).data(only(&[1, 2])),
    row("SELECT_V2", Kind::Join).data(only(&[1, 2])),
    row("SOFTMAX", Kind::Softmax),
    row("LOG_SOFTMAX", Kind::Other).range(-16.0, 0.0),
    row("L2_NORMALIZATION", Kind::Other).range(-1.0, 1.0),
    row("SQUARED_DIFFERENCE", Kind::Other).data(DataSlots::All).range(0.0, 15.0),
    row("SUM", Kind::Other),
    row("ARG_MAX", Kind::Other),
    row("ARG_MIN", Kind::Other),
    row("ADD_N", Kind::Other).data(DataSlots::All),
    row("CAST", Kind::Other),
    row("CUMSUM", Kind::Other),
    row("DIV", Kind::Other).data(DataSlots::All),
    row("EQUAL", Kind::Other).data(DataSlots::All),
    row("FLOOR_DIV", Kind::Other).data(DataSlots::All),
    row("FLOOR_MOD", Kind::Other).data(DataSlots::All),
    row("GREATER", Kind::Other).data(DataSlots::All),
    row("GREATER_EQUAL", Kind::Other).data(DataSlots::All),
    row("LESS", Kind::Other).data(DataSlots::All),
    row("LESS_EQUAL", Kind::Other).data(DataSlots::All),
    row("NOT_EQUAL", Kind::Other).data(DataSlots::All),
    row("POW", Kind::Other).data(DataSlots::All),
    row("UNIDIRECTIONAL_SEQUENCE_LSTM", Kind::Other).data(DataSlots::All),
    row("UNIDIRECTIONAL_SEQUENCE_RNN", Kind::Other).data(DataSlots::All),
    row("RNN", Kind::Other).data(DataSlots::All),
    row("COMPLEX_ABS", Kind::Other),
    row("L2_POOL_2D", Kind::Other),
    row("LOCAL_RESPONSE_NORMALIZATION", Kind::Other),
    row("REDUCE_PROD", Kind::Other),
    row("RFFT2D", Kind::Other),
    row("TOPK_V2", Kind::Other),
    row("ZEROS_LIKE", Kind::Other),
    row("READ_VARIABLE", Kind::Other).no_half(),
    row("ASSIGN_VARIABLE", Kind::Other).data(only(&[1])).no_half(),
    row("FILL", Kind::Other),
    row("ONE_HOT", Kind::Other),
    row("RANGE", Kind::Other),
    row("SHAPE", Kind::Shape),
    row("RANK", Kind::Shape),
    row("IF", Kind::Control).data(DataSlots::All),
    row("WHILE", Kind::Control).data(DataSlots::All),
    row("CALL_ONCE", Kind::Control),
    row("STABLEHLO_COMPOSITE", Kind::Control).data(DataSlots::All),
    row("QUANTIZE", Kind::Quantized),
    row("DEQUANTIZE", Kind::Quantized),
    row("FAKE_QUANT", Kind::Quantized),
    row("TFLite_Detection_PostProcess", Kind::Other).data(DataSlots::All).f32_outputs().no_half(),
];

pub(super) fn clamp_bounds(node: &Node) -> Option<Range> {
    Some(match node.op.as_str() {
        "RELU" => Range::of(0.0, f32::INFINITY),
        "RELU6" => Range::of(0.0, 6.0),
        "RELU_N1_TO_1" => Range::of(-1.0, 1.0),
        "RELU_0_TO_1" => Range::of(0.0, 1.0),
        _ => return None,
    })
}

/// Where an operator takes weights that may be integers while it computes in float.
pub fn weight_slot(node: &Node) -> Option<usize> {
    let ops = ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "EMBEDDING_LOOKUP"];
    ops.contains(&node.op.as_str()).then_some(1)
}

pub(in crate::ir) fn linear(network: &Network, node: &Node) -> Option<Linear> {
    layer(network, node, network.constant_input(node, 1)?.shape())
}

/// The layout of a layer whose weights, constant or not, have this shape.
pub fn layer(network: &Network, node: &Node, shape: &[usize]) -> Option<Linear> {
    let channels = || network[node.input(0)?].shape.as_ref()?.last()?.fixed();
    let sliding = |groups: usize| (groups > 0).then_some(Window { groups, ..window(node, &shape[1..3])? });
    let (input_slot, axes, window) = match (node.op.as_str(), shape) {
        ("FULLY_CONNECTED", [_, _]) if node.int("weights_format").unwrap_or(0) == 0 => (0, vec![0, 1], None),
        ("CONV_2D", &[_, _, _, inputs]) => {
            (0, vec![0, 1, 2, 3], Some(sliding(channels().unwrap_or(inputs).checked_div(inputs)?)?))
        }
        ("DEPTHWISE_CONV_2D", &[1, _, _, outputs]) => {
            let by_option = || outputs.checked_div(usize::try_from(node.int("depth_multiplier")?).ok()?);
            (0, vec![3, 1, 2, 0], Some(sliding(channels().or_else(by_option)?)?))
        }
        ("TRANSPOSE_CONV", [_, _, _, _]) => (2, vec![0, 1, 2, 3], Some(Window { transposed: true, ..sliding(1)? })),
        _ => return None,
    };
    let bias_slot = Some(input_slot.max(1) + 1);
    Some(Linear {
        input_slot,
        weight_slot: 1,
        bias_slot,
        shape: shape.to_vec(),
        axes,
        channels: ChannelAxis::Last,
        window,
    })
}

/// The sliding window of a convolution or pooling node, if its options are well formed.
pub fn window(node: &Node, kernel: &[usize]) -> Option<Window> {
    let is_same = node.int("padding").unwrap_or(0) == 0;
    Some(Window {
        kernel: kernel.to_vec(),
        strides: height_and_width(node, "stride")?,
        dilations: height_and_width(node, "dilation")?,
        padding: if is_same { Padding::SameUpper } else { Padding::Explicit(vec![(0, 0); 2]) },
        groups: 1,
        transposed: false,
    })
}

/// A pair of positive options such as `stride_h` and `stride_w`. An operator without them has ones.
pub fn height_and_width(node: &Node, option: &str) -> Option<Vec<usize>> {
    let size = |axis| usize::try_from(node.int(&format!("{option}_{axis}")).unwrap_or(1)).ok().filter(|&size| size > 0);
    ["h", "w"].into_iter().map(size).collect()
}

/// Whether a node averages whole feature maps. It can be written as MEAN, whose output has a scale of its own.
pub fn is_global_pool(network: &Network, node: &Node) -> bool {
    let area = |value: Option<ValueId>| -> Option<Vec<usize>> {
        network[value?].shape.as_ref()?.get(1..3)?.iter().map(Dim::fixed).collect()
    };
    node.op == "AVERAGE_POOL_2D"
        && area(node.output(0)) == Some(vec![1, 1])
        && area(node.input(0)).is_some_and(|area| Some(area) == height_and_width(node, "filter"))
}
