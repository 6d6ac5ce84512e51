//! Inlining of a model's own functions.

use super::*;

fn with_functions(graph: Draft, functions: impl IntoIterator<Item = Draft>) -> Draft {
    messages(file(graph).message(model::OPSET_IMPORT, import("local", 1)), model::FUNCTIONS, functions)
}

fn referring(node: Draft, name: &str, code: i64, reference: &str) -> Draft {
    with(node, setting(name, code).text(attribute::REFERENCE, reference))
}

#[test]
fn nested_calls_are_inlined_under_their_callers_names() {
    let inner = definition("b = Inner a low", [op("t = Clip a low"), op("b = com.microsoft.Gelu t")])
        .message(function::OPSET_IMPORT, import("com.microsoft", 1));
    let outer = definition("b = Outer a", [op("t = local.Inner a"), op("b = local.Inner t a")]);
    let call = op("y = local.Outer x").text(node::NAME, "block");
    let network = reread(&read(with_functions(main_graph([call], "y"), [outer, inner])));
    let expected = ["block/t/t = Clip x -", "block/t = Gelu block/t/t", "y/t = Clip block/t x", "y = Gelu y/t"];
    assert_eq!(listing(&network), expected);
    assert_eq!(network.opsets.keys().collect::<Vec<_>>(), ["", "com.microsoft"]);
    assert!(!Message::parse(written(&network)).unwrap().has(model::FUNCTIONS));
}

#[test]
fn a_reference_takes_the_argument_or_the_default_or_is_left_out() {
    let softmax = || referring(op("b = Softmax a"), "axis", 2, "along");
    let functions = [
        definition("b = Plain a", [softmax()]),
        definition("b = Preset a", [softmax()])
            .message(function::ATTRIBUTE_DEFAULT, setting("along", 2).int(attribute::INT, 1)),
        definition("b = Relay a", [referring(op("b = local.Preset a"), "along", 2, "which")]),
    ];
    let calls = [
        op("p = local.Plain x"),
        op("q = local.Preset x"),
        with_int(op("r = local.Preset x"), "along", 0),
        with_int(op("s = local.Relay x"), "which", -1),
        op("t = local.Relay x"),
    ];
    let network = read(with_functions(main_graph(calls, "t"), functions));
    let axes: Vec<_> = network.nodes().map(|node| node.int("axis")).collect();
    assert_eq!(axes, [None, Some(1), Some(0), Some(-1), Some(1)]);
}

#[test]
fn a_graph_passed_to_a_function_reads_the_callers_values() {
    let choice = with_body(referring(op("b = If a"), "then_branch", 5, "then"), "else_branch", body([], "x"));
    let function = definition("b = Choose a", [op("x = Not a"), choice]);
    let call = with_body(op("y = local.Choose c"), "then", body([op("t = Abs x")], "t"));
    let network = read(with_functions(main_graph([call], "y"), [function]));
    assert_eq!(listing(&network), ["y/x = Not c", "y = If c", "t = Abs x"]);
}

#[test]
fn a_function_may_return_its_input_or_one_value_twice() {
    let function = definition("a b b = Several a", [op("b = Abs a")]);
    let network = read(with_functions(main_graph([op("p q r = local.Several x")], "p q r"), [function]));
    assert_eq!(listing(&network), ["r = Abs x", "p = Identity x", "q = Identity r"]);
}

#[test]
fn overloads_are_told_apart() {
    let functions =
        ["Abs", "Neg"].map(|name| definition("b = F a", [op(&format!("b = {name} a"))]).text(function::OVERLOAD, name));
    let call = op("y = local.F x").text(node::OVERLOAD, "Abs");
    assert_eq!(listing(&read(with_functions(main_graph([call], "y"), functions))), ["y = Abs x"]);
}

#[test]
fn functions_stay_while_an_unread_graph_may_call_them() {
    let graphs = setting("bodies", 10).message(attribute::GRAPHS, body([op("t = local.F x")], "t"));
    let graph = main_graph([with(op("y = vendor.Switch x"), graphs)], "y");
    let network = read(with_functions(graph, [definition("b = F a", [op("b = Abs a")])]));
    assert!(Message::parse(written(&network)).unwrap().has(model::FUNCTIONS));
    assert!(network.opsets.contains_key("local"));
}

#[test]
fn runaway_and_mismatched_calls_are_refused() {
    let calling = |line, functions: Vec<Draft>| refusal(with_functions(main_graph([op(line)], "y"), functions));
    let recursive = || vec![definition("b = F a", [op("b = local.F a")])];
    assert!(calling("y = local.F x", recursive()).ends_with("nested past the limit of 64"));
    assert!(calling("y = local.F x x", recursive()).ends_with("more inputs or outputs than the function `F`"));
    let leaky = vec![definition("b = F a", [op("b = Abs x")])];
    assert!(calling("y = local.F x", leaky).ends_with("nothing defines the value `y/x`"));

    let doubling = |level: u32| {
        let calls =
            ["t = local.F{} a", "b = local.F{} t"].map(|line| op(&line.replace("{}", &(level + 1).to_string())));
        definition(&format!("b = F{level} a"), calls).text(UNKNOWN_FIELD, &"padding".repeat(5000))
    };
    assert!(calling("y = local.F0 x", (0..50).map(doubling).collect()).ends_with("more than the limit of 512 MiB"));
}
