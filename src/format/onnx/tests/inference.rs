//! Types and shapes of values that the file does not declare.

use super::*;
use crate::tensor::DType::{Bool, F16, F32, I32, I64, U8};

fn ints(node: Draft, name: &str, values: &[i64]) -> Draft {
    with(node, values.iter().fold(setting(name, 7), |list, &value| list.int(attribute::INTS, value)))
}

/// A network of `nodes` over a stock of inputs and constants.
fn stocked(nodes: impl IntoIterator<Item = Draft>) -> Draft {
    let inputs = [
        typed("image", F32, "n 6 9 8"),
        typed("ids", I64, "n s"),
        typed("three", I64, "3"),
        typed("half", F16, "3 1 1"),
        typed("fixed", F32, "2 1 6"),
    ];
    let list = |values: &[i64]| Tensor::vector(values.to_vec());
    let constants = [
        ("kernel", Tensor::from_vec([6, 3, 3, 3], vec![0f32; 162])),
        ("matrix", Tensor::from_vec([4, 5], vec![0f32; 20])),
        ("scales", Tensor::vector(vec![1f32, 1.0, 2.0, 1.5])),
        ("one", list(&[1])),
        ("last", list(&[-1])),
        ("parts", list(&[2, 4])),
        ("keep_rest", list(&[0, -1])),
        ("pads", list(&[0, 1, 0, 2])),
    ];
    let constants = constants.iter().map(|(name, tensor)| stored(name, tensor));
    file(messages(messages(main_graph(nodes, ""), graph::INPUT, inputs), graph::INITIALIZER, constants))
}

/// Nodes that write `y`, with its type and shape.
fn cases() -> Vec<(Draft, DType, &'static str)> {
    let grouped = |line| with_int(op(line), "group", 2);
    let pool = || ints(ints(op("y = MaxPool image"), "kernel_shape", &[2, 2]), "strides", &[2, 2]);
    vec![
        (ints(ints(grouped("y = Conv image kernel"), "strides", &[2, 1]), "pads", &[1, 0, 1, 0]), F32, "n 6 5 6"),
        (grouped("y = ConvTranspose image kernel"), F32, "n 6 ? ?"),
        (pool(), F32, "n 6 4 4"),
        (with_int(pool(), "ceil_mode", 1), F32, "n 6 ? ?"),
        (op("y = GlobalAveragePool image"), F32, "n 6 1 1"),
        (op("y = MatMul x matrix"), F32, "n 5"),
        (op("y = MatMul ids three"), I64, "n"),
        (with_int(op("y = Gemm matrix x"), "transB", 1), F32, "4 n"),
        (op("y = Where c half half"), F16, "3 1 1"),
        (op("y = Less ids one"), Bool, "n s"),
        (op("y = Pow half ids"), F16, "3 n s"),
        (with_int(op("y = Cast x"), "to", 6), I32, "n 4"),
        (op("y = CastLike x half"), F16, "n 4"),
        (ints(op("y = Transpose image"), "perm", &[0, 2, 3, 1]), F32, "n 9 8 6"),
        (op("y = Reshape fixed keep_rest"), F32, "2 6"),
        (op("y = Reshape image keep_rest"), F32, "n ?"),
        (op("y = Reshape x three"), F32, "? ? ?"),
        (op("y = Flatten image"), F32, "n 432"),
        (op("y = Squeeze fixed"), F32, "2 6"),
        (op("y = Squeeze x"), F32, "unknown"),
        (op("y = Squeeze fixed one"), F32, "2 6"),
        (op("y = Unsqueeze x last"), F32, "n 4 1"),
        (with_int(op("y = Concat x x"), "axis", -1), F32, "n 8"),
        (with_int(op("z y = Split image parts"), "axis", 1), F32, "n 4 9 8"),
        (op("y = Slice image one last last"), F32, "n 6 9 6"),
        (op("y = Slice image three three three"), F32, "? ? ? ?"),
        (op("y = Pad x pads"), F32, "n 7"),
        (op("y = Resize image - scales"), F32, "n 6 18 ?"),
        (op("y = Gather matrix ids"), F32, "n s 5"),
        (op("y = Expand half parts"), F16, "3 2 4"),
        (op("y = ConstantOfShape three"), F32, "? ? ?"),
        (with_int(op("y = Shape image"), "start", 1), I64, "3"),
        (with_int(op("y = ReduceSum image one"), "keepdims", 0), F32, "n 9 8"),
        (op("y = ReduceMean image"), F32, "1 1 1 1"),
        (op("y = ArgMax x"), I64, "1 4"),
        (op("z y = TopK x one"), I64, "n 1"),
        (op("z y = Dropout x"), Bool, "unknown"),
        (op("z y = LayerNormalization half half"), F32, "unknown"),
        (op("y = QuantizeLinear x scales"), U8, "n 4"),
        (op("y = com.microsoft.EmbedLayerNormalization ids ids matrix"), F32, "n s ?"),
        (op("y = com.microsoft.FastGelu half"), F16, "3 1 1"),
    ]
}

/// A file with every case in it, each in a body of its own.
pub(super) fn every_case() -> Draft {
    stocked(cases().into_iter().map(|(node, ..)| with_body(op("- = If c"), "then_branch", body([node], "y"))))
}

#[test]
fn operators_give_their_types_and_certain_shapes() {
    for (node, dtype, shape) in cases() {
        let network = read(stocked([node]));
        let result = find(&network, "y");
        assert_eq!((result.dtype, sizes(result).as_str()), (Some(dtype), shape), "{:?}", listing(&network));
    }
}

#[test]
fn types_pass_through_bodies_and_sequences() {
    let step = body([op("next = Abs state"), op("each = Equal turn turn")], "go next each");
    let step = messages(step, graph::INPUT, ["turn", "go", "state"].map(named));
    let scan = body([op("negated = Neg row")], "negated").message(graph::INPUT, named("row"));
    let network = read(stocked([
        with_body(op("final all = Loop - c half"), "body", step),
        with_body(op("rows = Scan ids"), "body", scan),
        branching("chosen = If c", body([], "x"), body([], "matrix")),
        op("list = SplitToSequence half"),
        op("same = Identity list"),
        op("item = SequenceAt same one"),
    ]));
    let dtypes = ["final", "all", "rows", "chosen", "item", "same"].map(|name| find(&network, name).dtype);
    assert_eq!(dtypes, [Some(F16), Some(Bool), Some(I64), Some(F32), Some(F16), None]);
    assert_eq!(sizes(find(&network, "chosen")), "? ?");
}

#[test]
fn an_unknown_operator_has_only_the_type_and_rank_that_are_declared() {
    let nodes = ["a = vendor.F x", "b = Relu a", "p = Novel x", "q = Relu p"].map(op);
    let network = read(file(main_graph(nodes, "").message(graph::VALUE_INFO, typed("a", F16, "1 4"))));
    assert_eq!((find(&network, "b").dtype, sizes(find(&network, "b")).as_str()), (Some(F16), "? ?"));
    assert_eq!(find(&network, "q").dtype, None);
}

#[test]
fn a_declared_output_shape_stands_unless_it_is_wrong() {
    for (declared, expected) in [("batch classes", "batch classes"), ("", "n 4"), ("n 5", "n 4")] {
        let network = read(file(main_graph([op("y = Abs x")], "").message(graph::OUTPUT, typed("y", F32, declared))));
        assert_eq!(sizes(find(&reread(&network), "y")), expected);
    }
}
