//! Each pass alone: it fires where it should, declines where it must, and the outputs stay the same.

use super::optimize;
use super::sketch::{assert_close, operators, run, sketch};
use crate::ir::{Format, Network, Node, TFLITE_DOMAIN};
use crate::settings::Optimize;
use crate::tensor::DType;

const IMAGE: &str = "input x 1,4,5,5; w = random 4,4,3,3; b = random 4";
const NORM: &str = "g = random 4; o = random 4; m = random 4; v = random 4";
const ROWS: &str = "input x 3,5; w = random 5,4; b = random 4";

fn only(pass: &str) -> Optimize {
    let mut table = toml::Table::try_from(Optimize::default()).unwrap();
    assert!(table.contains_key(pass));
    table.iter_mut().for_each(|(key, on)| *on = (key == pass).into());
    table.try_into().unwrap()
}

fn build(text: &str) -> Network {
    sketch(18, &text.replace("IMAGE", IMAGE).replace("NORM", NORM).replace("ROWS", ROWS))
}

/// `fires` pairs a network with the operators that are left of it.
#[track_caller]
fn check(pass: &str, fires: &[(&str, &str)], declines: &[&str]) {
    for &(text, left) in fires {
        let before = build(text);
        let mut after = before.clone();
        let rewrites = optimize(&mut after, &only(pass), &|_| false, &Default::default()).unwrap();
        assert_eq!(operators(&after), left, "{text}");
        assert_eq!(rewrites.iter().map(|rewrite| rewrite.pass.as_str()).collect::<Vec<_>>(), [pass], "{text}");
        assert_eq!((&after.main().inputs, &after.main().outputs), (&before.main().inputs, &before.main().outputs));
        assert_close(&run(&after), &run(&before), text);
    }
    for text in declines {
        assert_eq!(optimize(&mut build(text), &only(pass), &|_| false, &Default::default()).unwrap(), [], "{text}");
    }
}

#[test]
fn dead_nodes() {
    let fires = [
        ("input x 2; a = Exp x; b = Neg a; y = Relu x; return y", "Relu"),
        (
            "input x 2; input c - bool; a = Exp x; graph t; p = Neg a; return p; graph e; q = Abs a; return q;
             z = If c then_branch=@t else_branch=@e; y = Relu x; return y",
            "Relu",
        ),
    ];
    let declines = [
        "input x 4; a,b = Split x num_outputs=2; return b",
        "input x 2; input c - bool; a = Exp x; graph t; p = Neg a; return p; graph e; q = Abs x; return q;
         y = If c then_branch=@t else_branch=@e; return y",
    ];
    check("remove-dead-nodes", &fires, &declines);
}

#[test]
fn identities() {
    let fires = [
        ("input x 2; a = Identity x; b = Dropout a; c = Cast b to=1; y = Relu c; return y", "Relu"),
        ("input x 2,3; s = ints 0,-1; a = Reshape x s; b = Transpose a perm=[0,1]; y = Relu b; return y", "Relu"),
        ("input x 2; a = Relu x; b = Identity a; y = Identity b; return y", "Relu"),
        ("input x 2; a = Relu x; y = Dropout a; return a y", "Relu Identity"),
        (
            "input x 2; input c - bool; a = Identity x; graph t; p = Identity a; return p;
             graph e; q = Abs a; r = Identity q; return r; y = If c then_branch=@t else_branch=@e; return y",
            "If Identity Abs",
        ),
    ];
    let declines = [
        "input x 2; y = Identity x; return y",
        "input x 2; r = float 0.5; t = bool 1; a = Dropout x r t; y = Relu a; return y",
        "input x 2; a,mask = Dropout x; y = Relu a; return y mask",
        "input x 2,2; a = Transpose x; y = Relu a; return y",
        "input x ?,3; s = ints 2,3; a = Reshape x s; y = Relu a; return y",
    ];
    check("remove-identities", &fires, &declines);
}

#[test]
fn constants() {
    let fires = [
        (
            "input x 3,5; w = random 20; s = ints 4,-1; a = Identity w; h = Cast a to=11; f = Cast h to=1;
             r = Reshape f s; t = Transpose r; y = MatMul x t; return y",
            "MatMul",
        ),
        ("input x 2; p = floats 1,4; q = float 3; a = Sqrt p; b = Mul a q; y = Add x b; return y", "Add"),
        (
            "input x 2,3,4; s = Shape x; i = ints 0; n = Gather s i; m = ints -1; t = Concat n m axis=0;
             y = Reshape x t; return y",
            "Reshape",
        ),
        ("input x 2,3,4; y = Shape x start=-2; z = Relu x; return y z", "Identity Relu"),
        (
            "input x 2; c = bool 0; graph t; p = Neg x; return p; graph e; q = Abs x; return q;
             y = If c then_branch=@t else_branch=@e; return y",
            "Abs Identity",
        ),
        (
            "input x 2; n = int 3; go = bool 1; w = floats 1,2; graph b; input i - int64; input c - bool; input s 2;
             d = Identity c; k = Neg w; t = Add s k; return d t; y = Loop n go x body=@b; return y",
            "Loop Identity Add",
        ),
        (
            "input x 2; w = random 2; s = float 0.1; q = QuantizeLinear w s; a = DequantizeLinear q s; y = Add x a; return y",
            "DequantizeLinear Add",
        ),
    ];
    let declines = [
        "input x 1; s = ints 1000,1000; a = ConstantOfShape s; y = Add x a; return y",
        "input x 1; c = float 1; s = ints 1000,1000; a = Expand c s; y = Add x a; return y",
        "input x 1; p = random 1000,1; q = random 1000; a = Mul p q; y = Add x a; return y",
        "input x 2; w = random 2; a = RandomUniformLike w; y = Add x a; return y",
        "input x 40,40; r = ints 0; s = ints 40,40; i = Expand r s; y = GatherElements x i; return y",
        "input x ?,3; s = Shape x; y = Reshape x s; return y",
        "input x 2; w = random 6; s = ints 4,-1; a = Reshape w s; y = Add x a; return y",
    ];
    check("fold-constants", &fires, &declines);
}

#[test]
fn gemm_becomes_a_dense_layer() {
    let fires = [
        ("ROWS; y = Gemm x w b alpha=0.5 beta=2.0; return y", "Gemm"),
        ("ROWS; c = float 3; y = Gemm x w c; return y", "Gemm"),
        ("ROWS; c = random 1,4; y = Gemm x w c beta=0.0; return y", "Gemm"),
        ("ROWS; c = random 3,1; y = Gemm x w c; return y", "Gemm Add"),
        ("ROWS; input c 3,4; y = Gemm x w c; return y", "Gemm Add"),
        ("input x 5,3; w = random 4,5; y = Gemm x w transA=1 transB=1; return y", "Transpose Gemm"),
        ("ROWS; y = Gemm x w b alpha=2.0; z = Gemm x w b beta=3.0; return y z", "Mul Gemm Gemm"),
    ];
    check("fold-constants", &fires, &["ROWS; y = Gemm x w b; return y"]);
    for (text, _) in fires {
        let mut network = build(text);
        optimize(&mut network, &Optimize::default(), &|_| false, &Default::default()).unwrap();
        assert!(network.nodes().filter(|node| node.is("Gemm")).all(|node| network.linear(node).is_some()), "{text}");
    }
}

#[test]
fn scales_and_shifts() {
    let fires = [
        ("IMAGE; NORM; c = Conv x w; y = BatchNormalization c g o m v epsilon=0.1; return y", "Conv"),
        (
            "input x 1,4,3,3; w = random 4,2,2,2; NORM; c = ConvTranspose x w group=2;
             y = BatchNormalization c g o m v; return y",
            "ConvTranspose",
        ),
        ("ROWS; NORM; c = Gemm x w b; y = BatchNormalization c g o m v; return y", "Gemm"),
        ("ROWS; NORM; c = MatMul x w; y = BatchNormalization c g o m v; return y", "MatMul Add"),
        ("ROWS; NORM; c = MatMul x w; d = Add b c; y = BatchNormalization d g o m v; return y", "MatMul Add"),
        (
            "IMAGE; p = random 4,1,1; q = random 1,4,1,1; k = float 3; c = Conv x w b; d = Mul p c; e = Sub k d;
             f = Div e q; h = Sub f p; y = Add h k; return y",
            "Conv",
        ),
        (
            "input x 2,3,5; w = random 5,4; b = random 4; c = MatMul x w; d = Add c b; y = Div d b; return y",
            "MatMul Add",
        ),
        // The weights that a second layer reads are neither changed nor copied.
        ("IMAGE; NORM; c = Conv x w b; y = BatchNormalization c g o m v; z = Conv x w b; return y z", "Conv Conv Conv"),
        ("IMAGE; NORM; c = Conv x w b; y = BatchNormalization c g o m v; return c y", "Conv Conv"),
        ("IMAGE; NORM; y = BatchNormalization x g o m v; return y", "Conv"),
        ("input x 3,4; NORM; y = BatchNormalization x g o m v; return y", "Mul Add"),
        // The batch norm's channels are the rows here, not the layer's outputs.
        (
            "input x 2,4,5; w = random 5,4; NORM; c = MatMul x w; y = BatchNormalization c g o m v; return y",
            "MatMul Conv",
        ),
    ];
    let declines = [
        "ROWS; c = MatMul x w; y = Add c b; return y",
        "input x 1,4,6,6; w = random 4,4,3,3; p = random 4; c = Conv x w; y = Mul c p; return y",
        "IMAGE; p = random 1,1,1,1,1; c = Conv x w; y = Mul c p; return y",
        "IMAGE; k = float 2; c = Conv x w; y = Div k c; return y",
        "IMAGE; k = float 0; c = Conv x w; y = Div c k; return y",
        "IMAGE; k = float 2; c = Conv x w; d = Mul c k; y = Add c d; return y",
        "IMAGE; k = float 2; c = Conv x w; y = Mul c k; z = Conv x w; return y z",
        "IMAGE; NORM; c = Conv x w; y,p,q = BatchNormalization c g o m v training_mode=1; return y",
    ];
    check("fold-batch-norm", &fires, &declines);
}

#[test]
fn scales_and_shifts_fold_in_tflite() {
    let depthwise = |activation| {
        let mut network = build(&format!(
            "input x 1,3,3,4; w = random 1,2,2,4; p = random 4; q = random 1,1,1,4;
             c = DEPTHWISE_CONV_2D x w fused_activation={activation}; d = MUL c p; e = DIV d q; y = SUB e p; return y"
        ));
        network.format = Format::Tflite;
        network.values.iter_mut().for_each(|value| value.dtype = Some(DType::F32));
        network.graphs[0].nodes.iter_mut().for_each(|node| node.domain = TFLITE_DOMAIN.to_owned());
        for output in network.main().nodes.iter().flat_map(Node::output_values).collect::<Vec<_>>() {
            network[output].shape = network[network.main().inputs[0]].shape.clone();
        }
        network
    };
    let mut network = depthwise(0);
    optimize(&mut network, &Optimize::default(), &|_| false, &Default::default()).unwrap();
    assert_eq!(operators(&network), "DEPTHWISE_CONV_2D");
    assert_close(&run(&network), &run(&depthwise(0)), "depthwise");
    let tanh = 4;
    assert_eq!(optimize(&mut depthwise(tanh), &Optimize::default(), &|_| false, &Default::default()).unwrap(), []);
}

#[test]
fn padding() {
    let fires = [
        ("IMAGE; p = ints 0,0,1,2,0,0,3,0; a = Pad x p; y = Conv a w pads=[1,0,0,1] strides=[2,2]; return y", "Conv"),
        ("IMAGE; p = ints 0,0,1,1,0,0,1,1; a = Pad x p; y = Conv a w auto_pad=VALID; return y a", "Pad Conv"),
    ];
    let declines = [
        "IMAGE; p = ints 0,0,1,1,0,0,1,1; a = Pad x p mode=reflect; y = Conv a w; return y",
        "IMAGE; p = ints 0,0,1,1,0,0,1,1; k = float 1; a = Pad x p k; y = Conv a w; return y",
        "IMAGE; p = ints 0,0,-1,1,0,0,1,1; a = Pad x p; y = Conv a w; return y",
        "IMAGE; p = ints 1,0,1,1,0,0,1,1; a = Pad x p; y = Conv a w; return y",
        "IMAGE; p = ints 0,0,1,1,0,0,1,1; a = Pad x p; y = Conv a w auto_pad=SAME_UPPER; return y",
    ];
    check("fold-padding", &fires, &declines);

    let mut network = build("IMAGE; p = ints 1,2; z = float 0; s = ints -1; a = Pad x p z s; y = Conv a w; return y");
    optimize(&mut network, &only("fold-padding"), &|_| false, &Default::default()).unwrap();
    assert_eq!(network.main().nodes[0].ints("pads"), Some(&[0, 1, 0, 2][..]));
}

#[test]
fn transposes() {
    let fires = [
        ("input x 2,3,4; a = Transpose x perm=[1,2,0]; y = Transpose a perm=[0,2,1]; return y", "Transpose"),
        ("input x 2,3,4; a = Transpose x; y = Transpose a perm=[0,2,1]; return y", "Transpose"),
        ("input x 2,3,4; a = Transpose x perm=[1,2,0]; b = Transpose a perm=[2,0,1]; y = Relu b; return y", "Relu"),
        ("input x 2,3; r = Relu x; a = Transpose r; y = Transpose a; return a y", "Relu Transpose Identity"),
    ];
    let declines = ["input x 2,3,4; a = Transpose x perm=[1,2,0]; y = Transpose a perm=[0,2,1]; return a y"];
    check("merge-transposes", &fires, &declines);
}

#[test]
fn reshapes() {
    let fires = [
        ("input x ?,3,4; a = Flatten x axis=2; s = ints -1,6; y = Reshape a s; return y", "Reshape"),
        ("input x ?,3,4; s = ints 0,2,6; a = Reshape x s; t = ints 0,0,-1,2; y = Reshape a t; return y", "Reshape"),
        ("input x 2,3,4; a = Flatten x axis=2; s = ints 0,2,2; y = Reshape a s; return y", "Reshape"),
        ("input x 2,3; s = ints -1,0; a = Unsqueeze x s; y = Flatten a axis=-2; return y", "Reshape"),
    ];
    let declines = [
        "input x ?,3,4; a = Flatten x axis=2; s = ints 0,2,2; y = Reshape a s; return y",
        "input x ?,3,4; input s 3 int64; a = Flatten x axis=2; y = Reshape a s; return y",
        "input x 2,3,4; a = Flatten x; s = ints 24; y = Reshape a s; return a y",
    ];
    check("merge-reshapes", &fires, &declines);
}

#[test]
fn means() {
    let fires = [
        (
            "IMAGE; c = Conv x w; s = Sigmoid c; m = Mul c s; a = ints -1,2; y = ReduceMean m a; return y",
            "Conv Sigmoid Mul GlobalAveragePool",
        ),
        (
            "IMAGE; c = Conv x w; a = ints 2,3; y = ReduceMean c a keepdims=0; return y",
            "Conv GlobalAveragePool Flatten",
        ),
    ];
    let declines = [
        "IMAGE; c = Conv x w; a = ints 1,2; y = ReduceMean c a; return y",
        "IMAGE; c = Conv x w; a = ints 3; y = ReduceMean c a; return y",
        "input x 2,3,5; w = random 5,4; c = MatMul x w; a = ints -1; y = ReduceMean c a; return y",
    ];
    check("merge-means", &fires, &declines);
}

#[test]
fn conversions() {
    let fires = [
        ("input x 4; a = Cast x to=11; b = Cast a to=1; y = Relu b; return y", "Relu"),
        ("input x 4 bool; a = Cast x to=1; b = Cast a to=9; y = Not b; return y", "Not"),
    ];
    let declines = [
        "input x 4; a = Cast x to=10; b = Cast a to=1; y = Relu b; return y",
        "input x 4; a = Cast x to=7; b = Cast a to=1; y = Relu b; return y",
        "input x 4 int64; a = Cast x to=11; b = Cast a to=7; y = Neg b; return y",
    ];
    check("cancel-conversions", &fires, &declines);
}

#[test]
fn names_in_overrides_survive() {
    let optimized = |kept: &[&str]| {
        let mut network = build(
            "IMAGE; NORM; c = Conv x w; n = BatchNormalization c g o m v; i = Identity n;
                                 y = Relu i; return y",
        );
        for (node, name) in network.graphs[0].nodes.iter_mut().zip(["conv", "norm"]) {
            node.name = name.to_owned();
        }
        optimize(&mut network, &Optimize::default(), &|name| kept.contains(&name), &Default::default()).unwrap();
        let line = |node: &Node| format!("{}>{}", node.name, network[node.output(0).unwrap()].name);
        network.nodes().map(line).collect::<Vec<_>>()
    };
    assert_eq!(optimized(&[]), ["conv>n", ">y"]);
    assert_eq!(optimized(&["norm", "i"]), ["norm>i", ">y"]);
    assert_eq!(optimized(&["c"]), ["conv>c", "norm>n", ">y"]);
}

#[test]
fn long_chains_collapse() {
    for (start, step, left) in [
        ("a = Relu x", "a = Identity a", "Relu Add"),
        ("a = Relu x", "a = Transpose a perm=[1,0]", "Relu Add"),
        ("a = Relu x", "a = Flatten a", "Relu Add"),
        ("a = random 2,2", "a = Transpose a; a = Cast a to=1", "Add"),
    ] {
        let steps = vec![step; 50_000].join(";");
        let mut network = build(&format!("input x 2,2; {start}; {steps}; y = Add a x; return y"));
        optimize(&mut network, &Optimize::default(), &|_| false, &Default::default()).unwrap();
        assert_eq!(operators(&network), left);
    }
}

#[test]
fn weights_behind_a_reshape_are_not_copied() {
    let mut network = build("input x 3,5; w = random 20; s = ints 5,4; r = Reshape w s; y = MatMul x r; return y");
    let stored = network.constant_input(&network.main().nodes[0], 0).unwrap().clone();
    optimize(&mut network, &Optimize::default(), &|_| false, &Default::default()).unwrap();
    assert_eq!(network.constant_input(&network.main().nodes[0], 1).unwrap().bytes().as_ptr(), stored.bytes().as_ptr());
}
