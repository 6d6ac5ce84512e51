//! Where the Casts go, and what becomes of constants and attributes.

use half::f16;
use itertools::Itertools;

use super::to_half;
use crate::ir::{Attribute, Network, Node, ValueId};
use crate::passes::sketch::sketch;
use crate::plan::tests::lowered;
use crate::scheme::Scheme;
use crate::settings::{Override, Settings};
use crate::tensor::{DType, Tensor};

/// Converts every node but those that write one of `except`.
fn converted(text: &str, except: &[&str], preserve_type: bool) -> Network {
    let (network, mut settings) = (sketch(17, text), Settings::default());
    (settings.quantize.scheme, settings.quantize.preserve_type) = (Some(Scheme::Float16), Some(preserve_type));
    let in_float =
        |&name: &&str| Override { nodes: Some(name.into()), scheme: Some(Scheme::Float32), ..Override::default() };
    settings.overrides = except.iter().map(in_float).collect();
    let result = lowered(&network, &settings);
    let names = |it: &Network| it.main().inputs.iter().chain(&it.main().outputs).map(|&end| &it[end].name).join(" ");
    assert_eq!(names(&result), names(&network));
    result
}

/// Each node with the types that it reads and writes: `h` for float16, `f` for float32 and `.` for any other.
fn typed(network: &Network) -> String {
    let letter = |value: ValueId| match network[value].dtype {
        Some(DType::F16) => 'h',
        Some(DType::F32) => 'f',
        _ => '.',
    };
    let line = |node: &Node| {
        format!(
            "{}({}>{})",
            node.op,
            node.input_values().map(letter).join(""),
            node.output_values().map(letter).join("")
        )
    };
    network.nodes().map(line).join(" ")
}

#[test]
fn casts_stand_only_where_the_precision_changes() {
    let layers = "input x 2,2; w = random 2,2; a = MatMul x w; b = MatMul a w; y = Add a b; return y";
    let cases: &[(&str, &[&str], bool, &str)] = &[
        (layers, &[], true, "Cast(f>h) MatMul(hh>h) MatMul(hh>h) Add(hh>h) Cast(h>f)"),
        (layers, &[], false, "MatMul(hh>h) MatMul(hh>h) Add(hh>h)"),
        (layers, &["b"], false, "MatMul(hh>h) Cast(h>f) MatMul(ff>f) Cast(f>h) Add(hh>h)"),
        (layers, &["a", "y"], true, "MatMul(ff>f) Cast(f>h) MatMul(hh>h) Cast(h>f) Add(ff>f)"),
        ("input x 2; a = Relu x; y = Neg a; return a y", &[], true, "Cast(f>h) Relu(h>h) Cast(h>f) Neg(h>h) Cast(h>f)"),
        (
            "input x 2; i = Cast x to=7; f = Cast i to=1; y = Neg f; return y",
            &[],
            true,
            "Cast(f>.) Cast(.>h) Neg(h>h) Cast(h>f)",
        ),
        ("input i 2 int64; y = Cast i to=1; return y", &[], true, "Cast(.>f)"),
        ("input x 1,2; s = floats 1,2; y = Resize x _ s; return y", &[], false, "Resize(hf>h)"),
        ("input x 2; y = Celu x; return y", &[], false, "Cast(h>f) Celu(f>f) Cast(f>h)"),
        ("input x 2; y = SequenceConstruct x; return y", &[], false, "Cast(h>f) SequenceConstruct(f>.)"),
        (
            "input x 2; s = float 0.1; q = QuantizeLinear x s; d = DequantizeLinear q s; y = Mul d s; return y",
            &["q", "d"],
            true,
            "QuantizeLinear(ff>.) DequantizeLinear(.f>f) Cast(f>h) Mul(hh>h) Cast(h>f)",
        ),
    ];
    for &(text, except, preserve_type, expected) in cases {
        assert_eq!(typed(&converted(text, except, preserve_type)), expected, "{text}");
    }
}

#[test]
fn a_body_takes_and_returns_float32() {
    let text = "input x 2; n = int 3; go = bool 1; graph b; input i - int64; input c - bool; input s 2;
        d = Identity c; t = Add s x; return d t; y = Loop n go x body=@b; return y";
    assert_eq!(
        typed(&converted(text, &[], false)),
        "Cast(h>f) Loop(..f>f) Cast(f>h) Identity(.>.) Cast(f>h) Add(hh>h) Cast(h>f)"
    );
}

#[test]
fn attributes_name_the_type_that_is_written() {
    let text = "input s 1 int64; a = ConstantOfShape s; b = RandomNormal shape=[2]; c = Cast s to=1; y = Sum a b c;
        return y";
    let network = converted(text, &[], false);
    assert_eq!(typed(&network), "ConstantOfShape(.>h) RandomNormal(>f) Cast(.>h) Cast(f>h) Sum(hhh>h)");
    let nodes = &network.main().nodes;
    assert_eq!(nodes[0].attribute("value"), Some(&Attribute::Tensor(Tensor::vector(vec![f16::ZERO]))));
    assert_eq!(nodes[2].int("to"), Some(10));
}

#[test]
fn constants_round_to_even_and_stay_finite() {
    let pairs =
        [(2049.0, 2048.0), (2051.0, 2052.0), (-3.4e38, -65504.0), (f32::NEG_INFINITY, f32::NEG_INFINITY), (2e-8, 0.0)];
    let (singles, halves): (Vec<f32>, Vec<f32>) = pairs.into_iter().cycle().take(10_001).unzip();
    assert_eq!(*to_half(&Tensor::vector(singles)).to_f32(), *halves);
}
