//! Which nodes stay float32, with and without measurements.

use itertools::Itertools;

use super::float32_nodes;
use crate::ir::ValueId;
use crate::passes::sketch::sketch;
use crate::scheme::Range;

const LAYER_NORM: &str =
    "input x 2,8; two = float 2; r = Relu x; m = ReduceMean r axes=[1]; d = Sub r m; p = Pow d two;
    v = ReduceMean p axes=[1]; e = Add v eps; s = Sqrt e; n = Div d s; y = Relu n; return y";

/// The outputs of the nodes that stay. With any measurement given, all other activations reach 1.
fn staying(text: &str, measured: &[(&str, f32)]) -> String {
    let network = sketch(17, text);
    let extent = |value: ValueId| {
        let size = measured.iter().find(|(name, _)| *name == network[value].name).map_or(1.0, |&(_, size)| size);
        (!measured.is_empty()).then_some(Range::of(-size, size))
    };
    let reasons = float32_nodes(&network, &extent);
    network.nodes().filter(|node| reasons.contains_key(&node.id)).map(|node| network.label(node)).join(" ")
}

#[test]
fn a_spelled_out_layer_norm_keeps_its_fragile_part() {
    let with = |epsilon: &str| format!("eps = float {epsilon}; {LAYER_NORM}");
    assert_eq!(staying(&with("1e-5"), &[("x", 1.0)]), "");
    assert_eq!(staying(&with("1e-5"), &[("r", 300.0), ("d", 300.0), ("p", 9e4), ("v", 3e4), ("e", 3e4)]), "p v e s");
    assert_eq!(staying(&with("1e-5"), &[("r", 303.0), ("m", 300.0), ("d", 3.0)]), "r m d");
    assert_eq!(staying(&with("1e-5"), &[]), "p v e s");
    assert_eq!(staying(&with("1e-12"), &[("x", 1.0)]), "e s n");
}

#[test]
fn without_data_a_variance_from_two_moments_stays_up_to_its_root() {
    let text =
        "input x 512; k = float 0.002; p = float -0.5; q = Mul x x; s = ReduceSum q; a = Mul s k; m = ReduceMean x;
        b = Mul m m; v = Sub a b; r = Pow v p; y = Mul x r; return y";
    assert_eq!(staying(text, &[]), "q s a b v r");
}

#[test]
fn without_data_huge_constants_are_followed() {
    let weight = "input x 2; w = floats 1e5,1; k = float 1e-5; a = MatMul x w; b = Relu a; c = Mul b k; y = Relu c";
    assert_eq!(staying(&format!("{weight}; return y"), &[]), "a b c");
    assert_eq!(staying(&format!("{weight}; return y"), &[("x", 1e-3)]), "a");
    let mask = |fill| {
        format!("input x 4; input m 4; k = float {fill}; a = Mul m k; b = Add x a; s = Softmax b; y = Relu s; return y")
    };
    assert_eq!(staying(&mask("-3.4e38"), &[]), "a b s");
    assert_eq!(staying(&mask("-10000"), &[]), "");
    assert_eq!(staying("input x 2; a = float 0; b = float 3.4e38; y = Clip x a b; return y", &[]), "");
}

#[test]
fn a_huge_result_of_a_body_reaches_the_nodes_after_it() {
    let text = "input x 2; input c - bool; k = float 1e9; graph t; p = Mul x k; return p; graph e; q = Abs x; return q;
        i = If c then_branch=@t else_branch=@e; s = Tanh i; y = Relu s; return y";
    assert_eq!(staying(text, &[]), "i s p");
}

#[test]
fn sizes_and_indices_stay_exact() {
    let sizes = "input x 1,1,?,?; s = Shape x; f = Cast s to=1; k = float 0.3; m = Mul f k; n = Cast m to=7;
        y = Resize x _ _ n; return y";
    assert_eq!(staying(sizes, &[]), "f m");
    let tokens = "input x 1,4; w = random 9,2; f = Flatten x; i = Cast f to=7; y = Gather w i; return y";
    assert_eq!(staying(tokens, &[]), "f");
}

#[test]
fn sequences_and_unknown_operators_stay() {
    assert_eq!(staying("input x 2; r = Relu x; y = Mystery r; return y", &[]), "y");
    assert_eq!(staying("input x 2; r = Relu x; y = SequenceConstruct r r; return y", &[]), "y");
}
