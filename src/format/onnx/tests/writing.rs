//! What is written back, and what the writer puts right.

use super::*;
use crate::ir::{Attribute, Builder};

/// A file with a note starting `kept` in every place that we do not interpret.
pub(super) fn annotated() -> Draft {
    let note = |draft: Draft, place: &str| draft.text(UNKNOWN_FIELD, &format!("kept {place}"));
    let strings = setting("words", 8).text(9, "kept strings");
    let binary = setting("blob", 3).bytes(attribute::STRING, &Bytes::from_static(b"\xffkept binary"));
    let custom = with(with(note(op("z = vendor.Custom y w words sparse list"), "node"), strings), binary);
    let softmax = with(op("y = Softmax x"), note(setting("axis", 2).int(attribute::INT, 1), "attribute"));
    let sparse = Draft::default().message(sparse_tensor::VALUES, stored("sparse", &Tensor::vector(vec![1f32])));
    let sequence = Draft::default().message(value_type::SEQUENCE, note(Draft::default(), "sequence"));
    let graph = main_graph([softmax, custom], "")
        .message(graph::INPUT, note(named("list").message(value_info::TYPE, sequence), "input"))
        .message(graph::OUTPUT, note(typed("z", DType::F32, "-1 4"), "output"))
        .message(graph::VALUE_INFO, note(typed("y", DType::F32, "1 4"), "value"))
        .message(graph::INITIALIZER, note(stored("w", &Tensor::scalar(1f32)), "tensor"))
        .message(graph::INITIALIZER, header("words", DType::Other(8), &[]).text(tensor::STRING_DATA, "kept text"))
        .message(graph::SPARSE_INITIALIZER, note(sparse, "sparse"));
    note(file(note(graph, "graph")), "model").message(model::OPSET_IMPORT, import("vendor", 3))
}

#[test]
fn what_is_not_interpreted_is_written_back_once() {
    let network = read(annotated());
    let once = written(&network);
    let text = String::from_utf8_lossy(&once);
    for place in "model graph node attribute strings binary input sequence output value tensor text sparse".split(' ') {
        assert_eq!(text.matches(&format!("kept {place}")).count(), 1, "{place}");
    }
    assert_eq!(reread(&network).opsets["vendor"], 3);
    assert_eq!(written(&reread(&network)).len(), once.len());
}

#[test]
fn attributes_of_every_kind_come_back_equal() {
    let attributes = [
        ("int", Attribute::Int(-3)),
        ("zero", Attribute::Int(0)),
        ("ints", Attribute::Ints(vec![i64::MIN, 300])),
        ("none", Attribute::Ints(Vec::new())),
        ("float", Attribute::Float(0.1)),
        ("floats", Attribute::Floats(vec![1.0, f32::INFINITY])),
        ("text", Attribute::Text("größe".to_owned())),
        ("tensor", Attribute::Tensor(Tensor::from_vec([1, 2], vec![1i16, -1]))),
    ];
    let mut builder = Builder::new(17);
    let output = builder.node("y", "Custom", &[], &attributes);
    let network = builder.finish(&[output]);
    assert_eq!(reread(&network).main().nodes[0].attributes, network.main().nodes[0].attributes);
}

#[test]
fn clashing_names_give_way_to_the_networks_inputs_and_outputs() {
    let mut builder = Builder::new(17);
    let input = builder.input("x", DType::F32, &[2]);
    let output = ["x", "y", "y_2", "", "y"].iter().fold(input, |last, name| builder.node(name, "Abs", &[last], &[]));
    let network = reread(&builder.finish(&[output]));
    assert_eq!(
        listing(&network),
        ["x_2 = Abs x", "y_3 = Abs x_2", "y_2 = Abs y_3", "value = Abs y_2", "y = Abs value"]
    );
    assert_eq!(network.nodes().map(|node| &node.name).collect::<Vec<_>>(), ["x", "y", "y_2", "", "y_3"]);
}

#[test]
fn a_network_built_in_code_gets_its_output_shapes() {
    let mut builder = Builder::new(17);
    let input = builder.input("x", DType::F32, &[2, 3]);
    let output = builder.node("y", "Transpose", &[input], &[]);
    let declared = written_graph(&builder.finish(&[output])).bytes(graph::OUTPUT);
    assert_eq!(declared, typed("y", DType::F32, "3 2").into_bytes());
}

#[test]
fn the_file_version_rises_with_the_operator_set_and_the_types() {
    for (opset, dtype, expected) in [(7, DType::F32, 4), (13, DType::I8, 7), (21, DType::F32, 10), (13, DType::I4, 10)]
    {
        let mut builder = Builder::new(opset);
        let output = builder.constant("w", Tensor::scalar(1f32).cast(dtype).unwrap());
        let model = Message::parse(written(&builder.finish(&[output]))).unwrap();
        assert_eq!(model.int(model::IR_VERSION).unwrap(), expected);
    }
}

#[test]
fn declarations_follow_changed_types_or_are_dropped() {
    let declared = ["a", "b", "c2"].map(|name| typed(name, DType::F32, "n 4"));
    let nodes = ["a = Abs x", "b = vendor.F a", "c2 = vendor.F b", "y = Abs c2"].map(op);
    let mut network = read(file(messages(main_graph(nodes, "y"), graph::VALUE_INFO, declared)));
    for value in network.values.iter_mut().filter(|value| ["x", "a", "b"].contains(&value.name.as_str())) {
        value.dtype = Some(DType::F16);
    }
    let graph = written_graph(&network);
    assert_eq!(graph.all(graph::INPUT).next().unwrap(), typed("x", DType::F16, "n 4").into_bytes());
    assert_eq!(graph.all(graph::VALUE_INFO).collect::<Vec<_>>(), [typed("c2", DType::F32, "n 4").into_bytes()]);
}

#[test]
fn outputs_may_be_inputs_constants_or_repeated() {
    let graph =
        main_graph([op("y = Abs x")], "x w y y").message(graph::INITIALIZER, stored("w", &Tensor::scalar(1f32)));
    let network = reread(&read(file(graph)));
    assert_eq!(network.main().outputs.iter().map(|&id| &network[id].name).collect::<Vec<_>>(), ["x", "w", "y", "y"]);
}

#[test]
fn a_body_returns_values_of_its_own() {
    let choice = branching("p q = If c", body([op("t = Abs x")], "t t"), body([], "x w"));
    let graph = main_graph([choice], "p q").message(graph::INITIALIZER, stored("w", &Tensor::scalar(1f32)));
    let expected = ["p q = If c", "t = Abs x", "t_2 = Identity t", "x_2 = Identity x", "w_2 = Identity w"];
    assert_eq!(listing(&reread(&read(file(graph)))), expected);
}

#[test]
fn a_constant_is_stored_once_where_its_readers_see_it() {
    let choice = branching("y = If c", body([op("t = Add own shared")], "t"), body([op("t = Abs shared")], "t"));
    let constants = ["own", "shared", "unread"].map(|name| stored(name, &Tensor::scalar(1f32)));
    let network = read(file(messages(main_graph([choice], "y"), graph::INITIALIZER, constants)));
    let graph = written_graph(&network);
    let in_main: Vec<_> = graph.messages(graph::INITIALIZER).map(|it| it.unwrap().text(tensor::NAME)).collect();
    assert_eq!(in_main, ["shared"]);
    assert_eq!(reread(&network).values.iter().filter(|value| value.constant.is_some()).count(), 2);
}

#[test]
fn a_value_without_a_source_is_not_written() {
    let mut network = read(file(main_graph([op("a = Abs x"), op("y = Neg a")], "y")));
    network.graphs[0].nodes.remove(0);
    assert_eq!(encode(&network, "").err().unwrap().to_string(), "nothing defines the value `a`");
}
