//! ONNX's rows of the operator table, and the views that read its attributes.

use super::{DataSlots, Function, Kind, Operator, StaticRange};
use crate::ir::{Linear, Network, Node, Padding, Window};
use crate::scheme::Range;
use crate::tensor::ChannelAxis;

const fn row(name: &'static str, kind: Kind) -> Operator {
    Operator::new(name, kind)
}

const fn function(name: &'static str, function: Function) -> Operator {
    Operator::new(name, Kind::Function(function))
}

const fn other(name: &'static str) -> Operator {
    Operator::new(name, Kind::Other)
}

/// An operator whose results stay within the range of its input.
const fn bounded(name: &'static str) -> Operator {
    Operator { range: StaticRange::OfInputs, ..other(name) }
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
    function("Acos", Function::Other),
    function("Acosh", Function::Other),
    function("Asin", Function::Other),
    function("Asinh", Function::Other),
    function("Atan", Function::Other),
    function("Atanh", Function::Other),
    function("Ceil", Function::Other),
    function("Cos", Function::Other),
    function("Cosh", Function::Other),
    function("Elu", Function::Other),
    function("Erf", Function::Other),
    function("Exp", Function::Other),
    function("Expm1", Function::Other),
    function("Floor", Function::Other),
    function("Log", Function::Other),
    function("Log1p", Function::Other),
    function("Mish", Function::Other),
    function("Neg", Function::Other),
    function("Reciprocal", Function::Other),
    function("Round", Function::Other),
    function("Selu", Function::Other),
    function("Shrink", Function::Other),
    function("Sign", Function::Other),
    function("Sin", Function::Other),
    function("Sinh", Function::Other),
    function("Softsign", Function::Other),
    function("Sqrt", Function::Other),
    function("Swish", Function::Other),
    function("Tan", Function::Other),
    function("ThresholdedRelu", Function::Other),
    function("Celu", Function::Other).no_half(),
    row("Transpose", Kind::Mover),
    row("Slice", Kind::Mover),
    row("Split", Kind::Mover),
    row("Expand", Kind::Mover),
    row("Tile", Kind::Mover),
    row("DepthToSpace", Kind::Mover),
    row("SpaceToDepth", Kind::Mover),
    row("GatherElements", Kind::Mover),
    row("GatherND", Kind::Mover),
    row("Compress", Kind::Mover),
    row("CenterCropPad", Kind::Mover),
    row("ReverseSequence", Kind::Mover),
    row("Trilu", Kind::Mover),
    row("Pad", Kind::Mover),
    row("Identity", Kind::Reshape),
    row("Reshape", Kind::Reshape),
    row("Flatten", Kind::Reshape),
    row("Squeeze", Kind::Reshape),
    row("Unsqueeze", Kind::Reshape),
    row("MaxPool", Kind::Resample),
    row("GlobalMaxPool", Kind::Resample),
    row("Resize", Kind::Resample).f32_inputs(&[1, 2]),
    row("Upsample", Kind::Resample).f32_inputs(&[1]),
    row("AveragePool", Kind::Average),
    row("GlobalAveragePool", Kind::Average),
    row("ReduceMean", Kind::Average),
    row("Concat", Kind::Join),
    row("Where", Kind::Join).data(DataSlots::Only(&[1, 2])),
    row("Max", Kind::Join),
    row("Min", Kind::Join),
    row("Softmax", Kind::Softmax),
    row("BatchNormalization", Kind::BatchNorm),
    row("Shape", Kind::Shape),
    row("Size", Kind::Shape),
    row("If", Kind::Control),
    row("Loop", Kind::Control),
    row("Scan", Kind::Control),
    row("SequenceMap", Kind::Control).no_half(),
    // Arithmetic, comparison and reduction.
    other("Div").data(DataSlots::All),
    other("Pow").data(DataSlots::All),
    other("Mod").data(DataSlots::All),
    other("Sum").data(DataSlots::All),
    other("Mean").data(DataSlots::All),
    other("Einsum").data(DataSlots::All),
    other("Equal").data(DataSlots::All),
    other("Greater").data(DataSlots::All),
    other("GreaterOrEqual").data(DataSlots::All),
    other("Less").data(DataSlots::All),
    other("LessOrEqual").data(DataSlots::All),
    other("GeGLU").data(DataSlots::All),
    other("SwiGLU").data(DataSlots::All),
    other("GroupedMatMul").data(DataSlots::Only(&[0, 1])),
    other("ArgMax"),
    other("ArgMin"),
    other("IsNaN"),
    other("LogCumSumExp"),
    other("CumProd"),
    other("CumSum").no_half(),
    other("Det"),
    other("TopK"),
    other("Unique"),
    other("NonZero"),
    other("ReduceL1"),
    other("ReduceL2"),
    other("ReduceLogSum"),
    other("ReduceLogSumExp"),
    other("ReduceProd"),
    other("ReduceSum"),
    other("ReduceSumSquare"),
    bounded("ReduceMax"),
    bounded("ReduceMin"),
    other("IsInf").no_half(),
    // Layers.
    other("LayerNormalization"),
    other("InstanceNormalization"),
    other("GroupNormalization"),
    other("RMSNormalization"),
    other("SimplifiedLayerNormalization"),
    other("LpNormalization"),
    other("MeanVarianceNormalization"),
    other("LRN"),
    other("LogSoftmax"),
    other("Dropout"),
    other("LpPool"),
    other("GlobalLpPool"),
    other("MaxUnpool"),
    other("Col2Im"),
    other("DeformConv"),
    other("CausalConvWithState"),
    other("RotaryEmbedding"),
    other("LSTM"),
    other("GRU"),
    other("RNN"),
    other("DFT"),
    other("STFT"),
    other("NegativeLogLikelihoodLoss"),
    other("SoftmaxCrossEntropyLoss"),
    other("Hardmax").range(0.0, 1.0),
    other("Attention").data(DataSlots::Only(&[0, 1, 2])),
    other("LinearAttention").data(DataSlots::Only(&[0, 1, 2])),
    other("Scatter").data(DataSlots::Only(&[0, 2])),
    other("ScatterElements").data(DataSlots::Only(&[0, 2])),
    other("ScatterND").data(DataSlots::Only(&[0, 2])),
    other("TensorScatter").data(DataSlots::Only(&[0, 1])),
    // Half precision is too coarse for coordinates.
    other("GridSample").no_half(),
    other("AffineGrid").no_half(),
    other("RoiAlign").no_half(),
    other("MaxRoiPool").no_half(),
    other("Range").no_half(),
    other("NonMaxSuppression").data(DataSlots::Only(&[0, 1])).no_half(),
    // An attribute or the type of another input sets the type of the result.
    other("Cast"),
    other("CastLike"),
    other("BitCast").no_half(),
    other("Constant").no_half(),
    other("ConstantOfShape"),
    other("EyeLike").no_half(),
    other("OneHot").no_half(),
    other("Bernoulli").no_half(),
    other("Multinomial").no_half(),
    other("RandomNormal").no_half(),
    other("RandomNormalLike").no_half(),
    other("RandomUniform").no_half(),
    other("RandomUniformLike").no_half(),
    other("BlackmanWindow").no_half(),
    other("HammingWindow").no_half(),
    other("HannWindow").no_half(),
    other("MelWeightMatrix").no_half(),
    // Booleans, integers, text, sequences and optionals.
    other("And").no_half(),
    other("Or").no_half(),
    other("Xor").no_half(),
    other("Not").no_half(),
    other("BitShift").no_half(),
    other("BitwiseAnd").no_half(),
    other("BitwiseNot").no_half(),
    other("BitwiseOr").no_half(),
    other("BitwiseXor").no_half(),
    other("Pack").no_half(),
    other("Unpack").no_half(),
    other("ImageDecoder").no_half(),
    other("RegexFullMatch").no_half(),
    other("StringConcat").no_half(),
    other("StringNormalizer").no_half(),
    other("StringSplit").no_half(),
    other("TfIdfVectorizer").no_half(),
    other("ConcatFromSequence").no_half(),
    other("SequenceAt").no_half(),
    other("SequenceEmpty").no_half(),
    other("SequenceErase").no_half(),
    other("SequenceLength").no_half(),
    other("SplitToSequence").no_half(),
    other("Optional").no_half(),
    other("OptionalGetElement").no_half(),
    other("OptionalHasElement").no_half(),
    other("SequenceConstruct").data(DataSlots::All).no_half(),
    other("SequenceInsert").data(DataSlots::All).no_half(),
    // ONNX Runtime's fused operators.
    function("com.microsoft.Gelu", Function::Gelu),
    function("com.microsoft.QuickGelu", Function::Other),
    other("com.microsoft.Attention"),
    other("com.microsoft.BiasGelu"),
    other("com.microsoft.FastGelu"),
    other("com.microsoft.FusedConv"),
    other("com.microsoft.FusedGemm"),
    other("com.microsoft.RotaryEmbedding"),
    other("com.microsoft.EmbedLayerNormalization"),
    other("com.microsoft.GroupNorm"),
    other("com.microsoft.BiasSplitGelu"),
    other("com.microsoft.FusedMatMul").data(DataSlots::Only(&[0, 1])),
    other("com.microsoft.SkipLayerNormalization").data(DataSlots::Only(&[0, 1])),
    other("com.microsoft.SkipSimplifiedLayerNormalization").data(DataSlots::Only(&[0, 1])),
    other("com.microsoft.MultiHeadAttention").data(DataSlots::Only(&[0, 1, 2])),
    other("com.microsoft.GroupQueryAttention").data(DataSlots::Only(&[0, 1, 2])),
    row("QuantizeLinear", Kind::Quantized).no_half(),
    row("DequantizeLinear", Kind::Quantized).no_half(),
    row("DequantizePacked", Kind::Quantized).no_half(),
    row("DynamicQuantizeLinear", Kind::Quantized).no_half(),
    row("QLinearConv", Kind::Quantized).no_half(),
    row("QLinearMatMul", Kind::Quantized).no_half(),
    row("ConvInteger", Kind::Quantized).no_half(),
    row("MatMulInteger", Kind::Quantized).no_half(),
    row("com.microsoft.QuantizeLinear", Kind::Quantized).no_half(),
    row("com.microsoft.DequantizeLinear", Kind::Quantized).no_half(),
    row("com.microsoft.QuantizeBFP", Kind::Quantized).no_half(),
    row("com.microsoft.DequantizeBFP", Kind::Quantized).no_half(),
    row("com.microsoft.QuantizeWithOrder", Kind::Quantized).no_half(),
    row("com.microsoft.DequantizeWithOrder", Kind::Quantized).no_half(),
    row("com.microsoft.DynamicQuantizeLSTM", Kind::Quantized).no_half(),
    row("com.microsoft.DynamicQuantizeMatMul", Kind::Quantized).no_half(),
    row("com.microsoft.GatherBlockQuantized", Kind::Quantized).no_half(),
    row("com.microsoft.MatMulBnb4", Kind::Quantized).no_half(),
    row("com.microsoft.MatMulFpQ4", Kind::Quantized).no_half(),
    row("com.microsoft.MatMulInteger16", Kind::Quantized).no_half(),
    row("com.microsoft.MatMulIntegerToFloat", Kind::Quantized).no_half(),
    row("com.microsoft.MatMulNBits", Kind::Quantized).no_half(),
    row("com.microsoft.MulInteger", Kind::Quantized).no_half(),
    row("com.microsoft.ReduceSumInteger", Kind::Quantized).no_half(),
    row("com.microsoft.QAttention", Kind::Quantized).no_half(),
    row("com.microsoft.QEmbedLayerNormalization", Kind::Quantized).no_half(),
    row("com.microsoft.QGemm", Kind::Quantized).no_half(),
    row("com.microsoft.QMoE", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearAdd", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearAveragePool", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearConcat", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearConv", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearGlobalAveragePool", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearLeakyRelu", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearMul", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearReduceMean", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearSigmoid", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearSoftmax", Kind::Quantized).no_half(),
    row("com.microsoft.QLinearWhere", Kind::Quantized).no_half(),
    row("com.microsoft.QOrderedAttention", Kind::Quantized).no_half(),
    row("com.microsoft.QOrderedGelu", Kind::Quantized).no_half(),
    row("com.microsoft.QOrderedLayerNormalization", Kind::Quantized).no_half(),
    row("com.microsoft.QOrderedLongformerAttention", Kind::Quantized).no_half(),
    row("com.microsoft.QOrderedMatMul", Kind::Quantized).no_half(),
];

/// Whether a Resize can give values beyond those of its input, and so is no [`Kind::Resample`].
pub(super) fn overshoots(node: &Node) -> bool {
    let fills = node.text("coordinate_transformation_mode") == Some("tf_crop_and_resize");
    node.is("Resize") && (fills || node.text("mode") == Some("cubic"))
}

/// The order in which a FusedMatMul takes the axes of the operand in a slot.
pub fn fused_order(node: &Node, slot: usize, rank: usize) -> Vec<usize> {
    let is_set = |names: [&str; 2]| rank > 1 && node.int(names[slot]).unwrap_or(0) != 0;
    let mut order: Vec<_> = (0..rank).collect();
    if is_set(["transBatchA", "transBatchB"]) {
        order[..rank - 1].rotate_left(1);
    }
    if is_set(["transA", "transB"]) {
        order.swap(rank - 2, rank - 1);
    }
    order
}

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

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::ir::{Attribute, Format};

    #[test]
    fn no_operator_has_two_rows() {
        assert_eq!(OPERATORS.iter().map(|row| row.name).duplicates().collect_vec(), [""; 0]);
    }

    #[test]
    fn only_some_resizing_overshoots() {
        let resize = Network::new(Format::Onnx).make_node("Resize", &[], &[]);
        let with = |name, text: &str| overshoots(&resize.clone().with(name, Attribute::Text(text.to_owned())));
        assert!(with("mode", "cubic") && with("coordinate_transformation_mode", "tf_crop_and_resize"));
        assert!(!with("mode", "linear"));
    }
}
