//! Each rule against finite differences.

use Attribute::{Float, Int};
use Input::{Indices, Mask, Omitted, Positive, Scales, Weights, X};

use super::*;
use crate::ir::{TFLITE_DOMAIN, Value};

#[derive(Debug, Clone, Copy)]
enum Input<'a> {
    /// An activation of this shape, from -4 to 4.
    X(&'a [usize]),
    /// An activation from 0.2 to 0.9.
    Positive(&'a [usize]),
    /// A constant from 0.2 to 1.2.
    Weights(&'a [usize]),
    Mask(&'a [usize]),
    /// A shape and its integers.
    Indices(&'a [usize], &'a [i64]),
    Scales(&'a [f32]),
    Omitted,
}

/// An operator, its inputs and its attributes. `outputs` and `opset` among the attributes are for the test.
type Case<'a> = (&'a str, &'a [Input<'a>], &'a [(&'a str, Attribute)]);

const MAP: Input<'_> = X(&[2, 3, 4, 5]);

fn ints(values: &[i64]) -> Attribute {
    Attribute::Ints(values.to_vec())
}

fn text(value: &str) -> Attribute {
    Attribute::Text(value.to_owned())
}

fn build(&(op, inputs, attributes): &Case<'_>, channels_last: bool) -> (Network, Vec<Tensor>) {
    let (settings, attributes): (Vec<_>, Vec<_>) =
        attributes.iter().cloned().partition(|(name, _)| ["outputs", "opset"].contains(name));
    let setting = |name, default| match settings.iter().find(|setting| setting.0 == name) {
        Some(&(_, Int(value))) => value,
        _ => default,
    };
    let (mut builder, mut rng, mut tensors) = (Builder::new(setting("opset", 21)), Rng::with_seed(7), Vec::new());
    let mut add = |input: &Input<'_>| {
        let constant = match *input {
            X(shape) | Positive(shape) => {
                let (low, high) = if let X(_) = input { (-4.0, 4.0) } else { (0.2, 0.9) };
                let (mut stored, mut order) = (shape.to_vec(), (0..shape.len() as i64).collect_vec());
                // A Transpose from channels last only changes the executor's flag.
                if channels_last && shape.len() > 2 {
                    stored[1..].rotate_left(1);
                    order[1..].rotate_right(1);
                }
                tensors.push(spaced(&mut rng, &stored, low, high));
                let stored = builder.input("stored", DType::F32, &stored);
                let input = builder.node("input", "Transpose", &[stored], &[("perm", ints(&order))]);
                builder.network[input].shape = Some(shape.iter().copied().map(crate::ir::Dim::Fixed).collect());
                return Some(input);
            }
            Weights(shape) => spaced(&mut rng, shape, 0.2, 1.2),
            Mask(shape) => spaced(&mut rng, shape, 0.0, 2.0).cast(DType::I64)?.cast(DType::Bool)?,
            Indices(shape, values) => Tensor::from_vec(shape, values.to_vec()),
            Scales(values) => Tensor::vector(values.to_vec()),
            Omitted => return None,
        };
        Some(builder.constant("constant", constant))
    };
    let inputs = inputs.iter().map(&mut add).collect();
    let mut outputs = vec![builder.node("tested", op, &[], &attributes)];
    outputs.extend((1..setting("outputs", 1)).map(|_| builder.network.add_value(Value::new("more", DType::F32))));
    let node = builder.network.graphs[0].nodes.last_mut().unwrap();
    (node.inputs, node.outputs) = (inputs, outputs.iter().copied().map(Some).collect());
    // The executor runs TFLite's layers as they are.
    if op.contains('_') {
        node.domain = TFLITE_DOMAIN.to_owned();
    }
    if let Some(own) = op.strip_prefix("com.microsoft.") {
        (node.domain, node.op) = ("com.microsoft".to_owned(), own.to_owned());
        // A norm's statistics are left out, and attention's cache leads nowhere.
        if outputs.len() == 4 {
            node.outputs[1..3].fill(None);
        }
        outputs.drain(1..outputs.len().min(3));
        builder.network.opsets.insert("com.microsoft".to_owned(), 1);
    }
    // A third output leads nowhere, and so has no gradient.
    outputs.truncate(2);
    (builder.finish(&outputs), tensors)
}

/// Checks each case with its inputs in both layouts.
fn check(step: f32, cases: &[Case<'_>]) {
    let failure = |(case, channels_last)| {
        let (network, inputs) = build(case, channels_last);
        if let Err(error) = Program::new(&network).and_then(|program| program.run(&sample(inputs.clone()), &mut ())) {
            return Some(format!("{case:?}: {error}"));
        }
        let recorder = record(&network, inputs.clone(), false);
        let barrier = (!recorder.barriers.is_empty()).then(|| "it is a barrier".to_owned());
        Some(format!(
            "{case:?}, {channels_last}: {}",
            barrier.or_else(|| mismatch(&network, &inputs, &recorder, step))?
        ))
    };
    let failures = cases.iter().cartesian_product([false, true]).filter_map(failure).join("\n");
    assert!(failures.is_empty(), "{failures}");
}

/// A linear operator's differences are exact at any step, and a long one hides rounding errors.
const LONG: f32 = 8.0;
const SHORT: f32 = 1.0 / 256.0;

#[test]
#[rustfmt::skip]
fn convolutions() {
    let (pads, strides, dilations) = (|v| ("pads", ints(v)), |v| ("strides", ints(v)), |v| ("dilations", ints(v)));
    let (wide, narrow) = (X(&[2, 20, 7, 6]), X(&[2, 4, 7, 6]));
    check(LONG, &[
        ("Conv", &[wide, Weights(&[5, 20, 1, 1]), Weights(&[5])], &[]),
        ("Conv", &[wide, Weights(&[5, 20, 1, 1])], &[strides(&[2, 2])]),
        ("Conv", &[wide, Weights(&[5, 20, 1, 1])], &[pads(&[1, 0, 0, 2])]),
        ("Conv", &[wide, Weights(&[17, 20, 3, 3])], &[pads(&[1, 0, 2, 1])]),
        ("Conv", &[wide, Weights(&[3, 20, 2, 3])], &[dilations(&[2, 1]), ("auto_pad", text("SAME_LOWER"))]),
        ("Conv", &[wide, Weights(&[3, 20, 3, 3])], &[pads(&[3, 0, 0, 4])]),
        ("Conv", &[X(&[1, 32, 4, 4]), Weights(&[6, 16, 3, 2])], &[("group", Int(2))]),
        ("Conv", &[narrow, Weights(&[6, 4, 3, 3])], &[pads(&[1, 1, 1, 1])]),
        ("Conv", &[narrow, Weights(&[6, 2, 3, 3])], &[("group", Int(2)), strides(&[2, 3]), pads(&[1, 1, 0, 1])]),
        ("Conv", &[wide, Weights(&[20, 1, 3, 5])], &[("group", Int(20)), pads(&[1, 2, 0, 2])]),
        ("Conv", &[narrow, Weights(&[4, 1, 3, 3])], &[("group", Int(4)), dilations(&[2, 2])]),
        ("Conv", &[wide, Weights(&[20, 1, 3, 3])], &[("group", Int(20)), strides(&[2, 2]), pads(&[1, 1, 1, 1])]),
        ("Conv", &[narrow, Weights(&[12, 1, 3, 3])], &[("group", Int(4))]),
        ("Conv", &[X(&[2, 16, 9]), Weights(&[4, 16, 3])], &[dilations(&[2]), pads(&[4, 0])]),
        ("Conv", &[X(&[2, 3, 9]), Weights(&[4, 3, 3])], &[strides(&[2])]),
        ("Conv", &[X(&[1, 2, 4, 5, 3]), Weights(&[3, 2, 2, 3, 2])], &[strides(&[2, 1, 1])]),
        ("ConvTranspose", &[narrow, Weights(&[4, 3, 2, 2]), Weights(&[3])], &[strides(&[2, 2])]),
        ("ConvTranspose", &[wide, Weights(&[20, 16, 3, 3])], &[pads(&[1, 0, 3, 1])]),
        ("ConvTranspose", &[wide, Weights(&[20, 16, 3, 3])], &[("output_shape", ints(&[10, 9]))]),
        ("ConvTranspose", &[narrow, Weights(&[4, 1, 4, 4])], &[("group", Int(4)), strides(&[2, 2]), pads(&[1; 4])]),
        ("ConvTranspose", &[narrow, Weights(&[4, 3, 3, 3])],
            &[("group", Int(2)), strides(&[2, 3]), dilations(&[2, 1]), ("output_padding", ints(&[1, 2]))]),
        ("CONV_2D", &[X(&[1, 5, 6, 16]), Weights(&[4, 3, 2, 16]), Weights(&[4])], &[]),
        ("CONV_2D", &[X(&[1, 5, 6, 3]), Weights(&[4, 3, 3, 3])], &[("stride_h", Int(2)), ("stride_w", Int(2))]),
        ("DEPTHWISE_CONV_2D", &[X(&[1, 5, 6, 3]), Weights(&[1, 3, 2, 3])], &[]),
        ("DEPTHWISE_CONV_2D", &[X(&[1, 5, 6, 3]), Weights(&[1, 3, 3, 6])], &[("stride_w", Int(2))]),
    ]);
}

#[test]
#[rustfmt::skip]
fn products() {
    check(LONG, &[
        ("MatMul", &[MAP, Weights(&[5, 7])], &[]),
        ("MatMul", &[Weights(&[6, 4]), MAP], &[]),
        ("MatMul", &[MAP, X(&[3, 5, 2])], &[]),
        ("MatMul", &[X(&[2, 1, 3, 4]), X(&[1, 5, 4, 2])], &[]),
        ("MatMul", &[X(&[4]), MAP], &[]),
        ("MatMul", &[MAP, X(&[5])], &[]),
        ("MatMul", &[X(&[5]), X(&[5])], &[]),
        ("Gemm", &[X(&[3, 4]), Weights(&[5, 4]), Weights(&[5])], &[("transB", Int(1))]),
        ("Gemm", &[X(&[4, 3]), X(&[5, 4]), X(&[3, 1])],
            &[("transA", Int(1)), ("transB", Int(1)), ("alpha", Float(0.5)), ("beta", Float(2.0))]),
        ("FULLY_CONNECTED", &[MAP, Weights(&[7, 20])], &[]),
        ("Einsum", &[MAP, X(&[2, 3, 6, 5])], &[("equation", text("bhqd, bhkd -> bhqk"))]),
        ("Einsum", &[MAP, Weights(&[5, 2])], &[("equation", text("...i,ij->...j"))]),
    ]);
}

#[test]
fn functions() {
    let anywhere = "Relu LeakyRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish Tanh Erf Gelu Exp Neg Abs Softplus \
        Softsign Mish ThresholdedRelu Sin Cos Sinh Cosh Atan Asinh Sign Identity Dropout";
    check(SHORT, &anywhere.split(' ').map(|op| (op, &[MAP][..], &[][..])).collect_vec());
    let small = [Positive(&[2, 3, 4])];
    let limited = "Sqrt Log Reciprocal Tan Asin Acos Atanh";
    check(SHORT, &limited.split(' ').map(|op| (op, &small[..], &[][..])).collect_vec());
    check(SHORT, &[("Gelu", &[MAP], &[("approximate", text("tanh"))]), ("Celu", &[MAP], &[("alpha", Float(2.0))])]);
}

#[test]
#[rustfmt::skip]
fn arithmetic() {
    for op in ["Add", "Sub", "Mul", "Min", "Max", "Sum", "Mean", "PRelu"] {
        check(SHORT, &[(op, &[MAP, MAP], &[]), (op, &[MAP, X(&[3, 1, 1])], &[]), (op, &[MAP, X(&[])], &[])]);
    }
    check(SHORT, &[
        ("Mul", &[X(&[2, 1, 4, 1]), X(&[3, 1, 5])], &[]),
        ("Sub", &[X(&[5]), MAP], &[]),
        ("Div", &[MAP, Positive(&[2, 3, 1, 5])], &[]),
        ("Div", &[X(&[4, 1]), Positive(&[2, 3, 4, 5])], &[]),
        ("Pow", &[MAP, Scales(&[2.0])], &[]),
        ("Pow", &[MAP, Scales(&[3.0])], &[]),
        ("Pow", &[Positive(&[3, 1, 5]), Positive(&[2, 1, 4, 5])], &[]),
        ("Max", &[MAP, X(&[4, 5]), X(&[5])], &[]),
        ("Clip", &[MAP, Omitted, Weights(&[])], &[]),
        ("Clip", &[MAP, Scales(&[-1.0]), Positive(&[])], &[]),
        ("Where", &[Mask(&[3, 1, 5]), MAP, X(&[4, 1])], &[]),
    ]);
}

#[test]
#[rustfmt::skip]
fn pools_and_resizing() {
    let window = [("kernel_shape", ints(&[3, 2])), ("strides", ints(&[2, 2])), ("pads", ints(&[1, 0, 1, 0]))];
    let with = |name| [&window[..], &[(name, Int(1))]].concat();
    let mapping = |name| ("coordinate_transformation_mode", text(name));
    check(SHORT, &[
        ("MaxPool", &[MAP], &window),
        ("MaxPool", &[MAP], &with("ceil_mode")),
        ("MaxPool", &[X(&[1, 17, 6])], &[("kernel_shape", ints(&[2])), ("dilations", ints(&[2]))]),
        ("GlobalMaxPool", &[MAP], &[]),
    ]);
    check(LONG, &[
        ("AveragePool", &[MAP], &with("ceil_mode")),
        ("AveragePool", &[MAP], &with("count_include_pad")),
        ("GlobalAveragePool", &[MAP], &[]),
        ("Resize", &[MAP, Omitted, Scales(&[1.0, 1.0, 2.0, 0.6])], &[]),
        ("Resize", &[MAP, Omitted, Scales(&[1.0, 2.0, 1.5, 1.0])], &[("mode", text("linear"))]),
        ("Resize", &[MAP, Omitted, Omitted, Indices(&[4], &[2, 3, 7, 3])],
            &[("mode", text("cubic")), mapping("align_corners")]),
        ("Upsample", &[MAP, Scales(&[1.0, 1.0, 2.0, 2.0])], &[("opset", Int(9))]),
    ]);
}

#[test]
#[rustfmt::skip]
fn reductions() {
    for op in ["Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp", "Prod"] {
        let (op, input) = (&format!("Reduce{op}"), if ["LogSum", "Prod"].contains(&op) { Positive } else { X });
        let input = input(&[2, 3, 2, 4]);
        check(SHORT, &[
            (op, &[input, Indices(&[2], &[1, -1])], &[]),
            (op, &[input, Indices(&[1], &[2])], &[("keepdims", Int(0))]),
        ]);
    }
    check(LONG, &[
        ("ReduceMean", &[MAP], &[("keepdims", Int(0))]),
        ("CumSum", &[MAP, Indices(&[], &[2])], &[("exclusive", Int(1))]),
    ]);
}

#[test]
#[rustfmt::skip]
fn normalizations() {
    let channel = Weights(&[3]);
    check(SHORT, &[
        ("Softmax", &[MAP], &[]),
        ("Softmax", &[MAP], &[("axis", Int(1))]),
        ("Softmax", &[MAP], &[("axis", Int(2)), ("opset", Int(11))]),
        ("LogSoftmax", &[MAP], &[("axis", Int(2))]),
        ("LayerNormalization", &[MAP, Weights(&[5]), Weights(&[5])], &[]),
        ("LayerNormalization", &[MAP, X(&[4, 5]), X(&[4, 5])], &[("axis", Int(2)), ("epsilon", Float(0.5))]),
        ("RMSNormalization", &[MAP, X(&[5])], &[("opset", Int(23))]),
        ("InstanceNormalization", &[MAP, X(&[3]), X(&[3])], &[]),
        ("GroupNormalization", &[X(&[2, 6, 5]), X(&[6]), X(&[6])], &[("num_groups", Int(2))]),
        ("GroupNormalization", &[X(&[2, 6, 5]), X(&[2]), X(&[2])], &[("num_groups", Int(2)), ("opset", Int(18))]),
        ("BatchNormalization", &[MAP, channel, channel, channel, channel], &[]),
        ("LpNormalization", &[MAP], &[("axis", Int(1))]),
        ("LpNormalization", &[MAP], &[("p", Int(1))]),
        ("LRN", &[X(&[1, 7, 2, 2])], &[("size", Int(4)), ("alpha", Float(0.5))]),
    ]);
}

#[test]
#[rustfmt::skip]
fn movers() {
    let pads = Indices(&[8], &[0, 1, 2, -1, 0, 0, 1, 2]);
    check(LONG, &[
        ("Transpose", &[MAP], &[("perm", ints(&[2, 0, 3, 1]))]),
        ("Transpose", &[MAP], &[]),
        ("Reshape", &[MAP, Indices(&[3], &[2, 3, 20])], &[]),
        ("Reshape", &[MAP, Indices(&[3], &[4, -1, 3])], &[]),
        ("Flatten", &[MAP], &[]),
        ("Unsqueeze", &[MAP, Indices(&[1], &[1])], &[]),
        ("Squeeze", &[X(&[2, 1, 3, 1])], &[]),
        ("Concat", &[MAP, Weights(&[2, 1, 4, 5]), X(&[2, 2, 4, 5])], &[("axis", Int(1))]),
        ("Concat", &[X(&[2, 3, 4, 0]), MAP, MAP], &[("axis", Int(-1))]),
        ("Split", &[MAP, Indices(&[3], &[1, 2, 2])], &[("axis", Int(3)), ("outputs", Int(3))]),
        ("Expand", &[X(&[3, 1, 5]), Indices(&[4], &[2, 1, 4, 1])], &[]),
        ("Tile", &[MAP, Indices(&[4], &[1, 2, 1, 3])], &[]),
        ("Slice", &[MAP, Indices(&[2], &[1, -1]), Indices(&[2], &[9, 0]), Indices(&[2], &[1, 3]),
            Indices(&[2], &[1, -2])], &[]),
        ("Gather", &[MAP, Indices(&[2, 2], &[0, 3, -1, 0])], &[("axis", Int(2))]),
        ("GatherElements", &[X(&[2, 3]), Indices(&[2, 2], &[0, 0, 2, 1])], &[("axis", Int(1))]),
        ("GatherND", &[MAP, Indices(&[2, 2], &[1, 2, 0, 1])], &[]),
        ("ScatterND", &[MAP, Indices(&[1, 2], &[1, 2]), X(&[1, 4, 5])], &[]),
        ("Trilu", &[MAP], &[]),
        ("Pad", &[MAP, pads, X(&[])], &[]),
        ("Pad", &[MAP, pads], &[("mode", text("reflect"))]),
        ("Pad", &[MAP], &[("pads", ints(&[0, 0, 1, 1, 0, 0, 1, 1])), ("value", Float(3.0)), ("opset", Int(10))]),
        ("DepthToSpace", &[X(&[1, 8, 2, 3])], &[("blocksize", Int(2)), ("mode", text("CRD"))]),
        ("SpaceToDepth", &[X(&[1, 3, 4, 6])], &[("blocksize", Int(2))]),
    ]);
}

#[test]
#[rustfmt::skip]
fn fused_operators_of_language_models() {
    let (row, gains, angles, all) = (X(&[1, 3, 8]), Weights(&[8]), Weights(&[9, 2]), ("outputs", Int(4)));
    let (packed, narrow, past) = (Positive(&[1, 3, 32]), Positive(&[1, 3, 8]), Weights(&[1, 2, 2, 4]));
    let heads = [("num_heads", Int(4)), ("kv_num_heads", Int(2)), ("outputs", Int(3))];
    let with = |more: &[(&'static str, Attribute)]| [&heads[..], more].concat();
    let (attention, turns) = ("com.microsoft.GroupQueryAttention", ("do_rotary", Int(1)));
    let prompt = [packed, Omitted, Omitted, Omitted, Omitted, Indices(&[1], &[2]), Indices(&[], &[3]), angles, angles];
    let later = [Positive(&[1, 3, 16]), narrow, narrow, past, past, Indices(&[1], &[4]), Indices(&[], &[5]), angles, angles];
    check(SHORT, &[
        ("com.microsoft.SkipLayerNormalization", &[row, row, gains, gains, gains], &[all.clone(), ("epsilon", Float(1e-5))]),
        ("com.microsoft.SkipSimplifiedLayerNormalization", &[row, row, gains], &[all, ("epsilon", Float(1e-5))]),
        ("com.microsoft.RotaryEmbedding", &[row, Indices(&[1, 3], &[2, 3, 4]), angles, angles], &[]),
        (attention, &prompt[..7], &heads),
        (attention, &prompt, &with(&[turns.clone(), ("scale", Float(2.0))])),
        (attention, &later, &with(&[turns, ("rotary_interleaved", Int(1))])),
        (attention, &later[..7], &with(&[("softcap", Float(0.5)), ("local_window_size", Int(2))])),
    ]);
}
