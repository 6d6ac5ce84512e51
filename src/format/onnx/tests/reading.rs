//! Constants, scopes, order, and what is refused.

use super::*;
use crate::ir::Attribute;

fn with_initializer(stored: Draft) -> Draft {
    file(main_graph([], "w").message(graph::INITIALIZER, stored))
}

#[test]
fn typed_fields_read_as_raw_data_does() {
    let ints = |dtype, number, values: &[i64]| {
        values.iter().fold(header("w", dtype, &[2]), |stored, &value| stored.int(number, value))
    };
    let floats = Tensor::vector(vec![1.5f32, -2.0]);
    let doubles = floats.cast(DType::F64).unwrap();
    let cases = [
        (header("w", DType::F32, &[2]).bytes(tensor::FLOAT_DATA, floats.bytes()), [1.5, -2.0]),
        (header("w", DType::F32, &[2]).float(tensor::FLOAT_DATA, 1.5).float(tensor::FLOAT_DATA, -2.0), [1.5, -2.0]),
        (header("w", DType::F64, &[2]).bytes(tensor::DOUBLE_DATA, doubles.bytes()), [1.5, -2.0]),
        (ints(DType::F16, tensor::INT32_DATA, &[0x3e00, 0xc000]), [1.5, -2.0]),
        (ints(DType::I8, tensor::INT32_DATA, &[-128, 7]), [-128.0, 7.0]),
        (ints(DType::Bool, tensor::INT32_DATA, &[1, 0]), [1.0, 0.0]),
        (ints(DType::I4, tensor::INT32_DATA, &[0x78]), [-8.0, 7.0]),
        (ints(DType::I64, tensor::INT64_DATA, &[-1, 1 << 40]), [-1.0, 2f32.powi(40)]),
        (ints(DType::U32, tensor::UINT64_DATA, &[3, 1 << 31]), [3.0, 2f32.powi(31)]),
        (header("w", DType::I32, &[2]).bytes(tensor::INT32_DATA, &vec![0xac, 0x02, 5].into()), [300.0, 5.0]),
    ];
    for (stored, expected) in cases {
        let network = reread(&read(with_initializer(stored)));
        assert_eq!(*find(&network, "w").constant.as_ref().unwrap().to_f32(), expected);
    }
}

#[test]
fn constant_nodes_and_listed_initializers_become_constants() {
    let nodes = [with_int(op("k = Constant"), "value_int", 7), op("y = Add x w")];
    let graph = main_graph(nodes, "y k")
        .message(graph::INITIALIZER, stored("w", &Tensor::scalar(2f32)))
        .message(graph::INPUT, typed("w", DType::F32, ""));
    let network = read(file(graph));
    assert_eq!(listing(&network), ["y = Add x w"]);
    assert_eq!(network.main().inputs.len(), 2);
    assert_eq!(find(&network, "k").constant, Some(Tensor::scalar(7i64)));
    assert_eq!(find(&network, "w").constant, Some(Tensor::scalar(2f32)));
}

#[test]
fn weights_share_the_bytes_of_the_file_in_and_out() {
    let bytes = with_initializer(stored("w", &Tensor::vector(vec![1f32; 4096]))).into_bytes();
    let network = decode(bytes.clone(), None).unwrap();
    let weights = find(&network, "w").constant.as_ref().unwrap().bytes().as_ptr();
    assert!(bytes.as_ptr_range().contains(&weights));
    assert!(encode(&network, "").unwrap().main.iter().any(|chunk| chunk.as_ptr() == weights));
}

#[test]
fn old_attributes_without_a_type_code_are_read() {
    let alpha = Draft::default().text(attribute::NAME, "alpha").float(attribute::FLOAT, 0.5);
    let network = read(file(main_graph([with(op("y = ai.onnx.Elu x"), alpha)], "y")));
    let node = &network.main().nodes[0];
    assert!(node.is("Elu"));
    assert_eq!(node.attribute("alpha"), Some(&Attribute::Float(0.5)));
}

#[test]
fn nodes_are_sorted_by_what_they_and_their_bodies_read() {
    let choice = branching("y = If c", body([op("t = Abs b")], "t"), body([], "a"));
    let network = read(file(main_graph([choice, op("b = Neg a"), op("a = Relu x")], "y")));
    assert_eq!(listing(&network), ["a = Relu x", "b = Neg a", "y = If c", "t = Abs b"]);
}

#[test]
fn a_long_reversed_chain_is_sorted() {
    let chain = (0..20_000).rev().map(|link| op(&format!("v{} = Neg v{link}", link + 1)));
    let network = read(file(main_graph(chain.chain([op("v0 = Abs x")]), "v20000")));
    assert!(network.main().nodes.windows(2).all(|pair| pair[0].outputs == pair[1].inputs));
}

#[test]
fn a_name_in_a_body_hides_the_outer_one() {
    let hiding = body([op("a = Abs x"), op("t = Neg a")], "t");
    let choice = branching("y = If c", hiding, body([op("t = Neg a")], "t"));
    let network = reread(&read(file(main_graph([op("a = Relu x"), choice], "y"))));
    assert_eq!(listing(&network), ["a = Relu x", "y = If c", "a_2 = Abs x", "t = Neg a_2", "t_2 = Neg a"]);
}

#[test]
fn a_broken_graph_is_refused_with_the_place() {
    let graph = |lines: &[&str], outputs| file(main_graph(lines.iter().map(|line| op(line)), outputs));
    let in_branch = |line| file(main_graph([branching("y = If c", body([op(line)], "t"), body([], "x"))], "y"));
    let cases = [
        (graph(&["y = Add x z"], "y"), "node `y`: nothing defines the value `z`"),
        (graph(&["y = Abs x"], "z"), "nothing defines the output `z`"),
        (graph(&["y = Abs x", "y = Neg x"], "y"), "the value `y` is defined twice"),
        (graph(&["x = Abs c"], "x"), "the value `x` is defined twice"),
        (graph(&["y = Abs z", "z = Neg y"], "y"), "node `y` depends on its own output: the graph has a cycle"),
        (graph(&["y = quantline.Round x"], "y"), "node `y`: the domain `quantline` is reserved"),
        (graph(&["y = . x"], "y"), "node `y`: it names no operator"),
        (in_branch("t = Abs y"), "node `y` depends on its own output: the graph has a cycle"),
        (in_branch("t = Abs z"), "node `y`: attribute `then_branch`: node `t`: nothing defines the value `z`"),
    ];
    for (file, expected) in cases {
        assert_eq!(refusal(file), expected);
    }
}

#[test]
fn a_tensor_whose_data_does_not_fit_is_refused() {
    let cases = [
        (
            header("w", DType::F32, &[2]).text(tensor::RAW_DATA, "1234"),
            "4 bytes of data do not fit float32 of shape [2]",
        ),
        (header("w", DType::I64, &[2]).int(tensor::INT64_DATA, 1), "8 bytes of data do not fit int64 of shape [2]"),
        (
            header("w", DType::Other(17), &[2]).text(tensor::RAW_DATA, "1"),
            "1 bytes of data do not fit type17 of shape [2]",
        ),
        (header("w", DType::Other(8), &[2]).text(tensor::STRING_DATA, "a"), "1 strings do not fit the shape [2]"),
        (header("w", DType::Other(0), &[]), "it has no element type"),
        (header("w", DType::F32, &[-1]), "the shape [-1] has a negative size"),
        (header("w", DType::F32, &[1; 65]), "it has 65 axes, and the limit is 64"),
        (header("w", DType::F32, &[0, 1 << 41]), "the shape [0, 2199023255552] is past the limit of 2^40 elements"),
    ];
    for (stored, expected) in cases {
        assert_eq!(refusal(with_initializer(stored)), format!("tensor `w`: {expected}"));
    }
}

#[test]
fn bodies_nest_up_to_the_limit() {
    let nest = |depth| {
        let inner = (1..depth).fold(body([], "x"), |inner, _| body([branching("y = If c", inner, body([], "x"))], "y"));
        file(main_graph([branching("y = If c", inner, body([], "x"))], "y"))
    };
    assert_eq!(reread(&read(nest(64))).live_graphs().len(), 129);
    assert!(refusal(nest(65)).ends_with("nested past the limit of 64"));
}
