//! An old network, once raised, computes what its modern spelling does.

use super::upgrade_opset;
use crate::passes::optimize;
use crate::passes::sketch::{assert_close, operators, run, sketch};
use crate::settings::Optimize;

/// The old version, the statements that both networks begin with, the old ending and the modern one.
const CASES: &[(i64, &str, &str, &str)] = &[
    (
        7,
        "input x 1,1,2,3",
        "y = Upsample x scales=[1.0,1.0,2.0,3.0]",
        "r = ints 0,0,1,1; c = ints 0,0,0,1,1,1,2,2,2; a = Gather x r axis=2; y = Gather a c axis=3",
    ),
    (
        10,
        "input x 1,1,2,5",
        "s = floats 1,1,2,0.6; y = Resize x s",
        "r = ints 0,0,1,1; c = ints 0,2,4; a = Gather x r axis=2; y = Gather a c axis=3",
    ),
    (9, "input x 8", "y = Clip x max=0.25", "k = float 0.25; y = Min x k"),
    (9, "input x 2", "y = Pad x pads=[1,0] value=7.0", "k = floats 7; y = Concat k x axis=0"),
    (9, "input x 2,4", "y = Slice x starts=[1] ends=[3] axes=[1]", "i = ints 1,2; y = Gather x i axis=1"),
    (9, "input x 2,4", "y,i = TopK x k=1", "a = ints 1; y = ReduceMax x a"),
    (9, "input x 3; i = ints 2; u = floats 5", "y = Scatter x i u", "y = ScatterElements x i u"),
    (9, "input x 3", "y,mask = Dropout x ratio=0.3", "y = Identity x"),
    (11, "input x 1,3", "a = Squeeze x axes=[0]; y = Unsqueeze a axes=[1]", "y = Transpose x"),
    (11, "input x 3", "a,y = Split x split=[1,2]", "i = ints 1,2; y = Gather x i"),
    (11, "input x 4", "a,y = Split x", "i = ints 2,3; y = Gather x i"),
    (11, "input x 2,3; a = ints 1", "y = ReduceSum x axes=[1] keepdims=0", "y = ReduceSum x a keepdims=0"),
    (11, "input x 2,3; a = ints 0", "y = ReduceMean x axes=[0]", "y = ReduceMean x a"),
    (11, "input x ?,3,4", "y = Softmax x", "e = Exp x; a = ints 1,2; s = ReduceSum e a; y = Div e s"),
    (11, "input x 2,3,1", "y = LogSoftmax x", "y = LogSoftmax x axis=1"),
    (7, "input x 1,2,1,1", "y = ImageScaler x scale=2.0 bias=[1.0,1.0]", "k = float 1; y = Sum x x k"),
    (
        7,
        "input x 1,2,3; g = random 2,3; o = random 2,3; m = random 2,3; v = random 2,3",
        "y = BatchNormalization x g o m v spatial=0 epsilon=0.0",
        "d = Sqrt v; c = Sub x m; n = Div c d; s = Mul n g; y = Add s o",
    ),
    (
        11,
        "input x 1,3; input c - bool",
        "graph t; p = Squeeze x axes=[0]; return p; graph e; q = ReduceSum x axes=[0] keepdims=0; return q;
         y = If c then_branch=@t else_branch=@e",
        "y = Squeeze x",
    ),
];

#[test]
fn raised_networks_compute_the_same() {
    for &(opset, start, old, modern) in CASES {
        let expected = run(&sketch(21, &format!("{start}; {modern}; return y")));
        for steps in [&[13][..], &[21], &[13, 21]] {
            let mut network = sketch(opset, &format!("{start}; {old}; return y"));
            for &target in steps {
                assert!(upgrade_opset(&mut network, target).unwrap().is_some());
                assert_eq!(network.opset(), target);
            }
            assert_close(&run(&network), &expected, old);
        }
    }
}

#[test]
fn changed_defaults_and_names_are_spelled_out() {
    let raised = |opset, text: &str| {
        let mut network = sketch(opset, &format!("input x 1,4,4,2; input g 1,4; {text}; return y"));
        upgrade_opset(&mut network, 21).unwrap();
        (network.main().nodes[0].clone(), network)
    };
    let (node, _) = raised(10, "b = ints 0; y = RoiAlign x g b");
    assert_eq!(node.text("coordinate_transformation_mode"), Some("output_half_pixel"));
    assert_eq!(raised(16, "y = GridSample x x mode=bicubic").0.text("mode"), Some("cubic"));
    let (node, network) = raised(17, "y = DFT x");
    assert_eq!(network.constant_input(&node, 2).unwrap().to_i64(), [1]);
}

#[test]
fn group_parameters_become_channel_parameters() {
    let mut network = sketch(18, "input x 1,4,3; s = floats 2,3; y = GroupNormalization x s s num_groups=2; return y");
    upgrade_opset(&mut network, 13).unwrap();
    optimize(&mut network, &Optimize::default(), &|_| false, &Default::default()).unwrap();
    assert_eq!((network.opset(), operators(&network).as_str()), (21, "GroupNormalization"));
    for slot in [1, 2] {
        assert_eq!(network.constant_input(&network.main().nodes[0], slot).unwrap().to_i64(), [2, 2, 3, 3]);
    }
}

#[test]
fn a_batched_scan_scans_each_item() {
    let start = "input s 2,3; input x 2,4,3";
    let scan = "graph b; input p 3; input q 3; r = Add p q; return r; y = Scan _ s x num_scan_inputs=1 body=@b";
    let mut network = sketch(8, &format!("{start}; {scan}; return y"));
    upgrade_opset(&mut network, 13).unwrap();
    let sum = sketch(13, &format!("{start}; a = ints 1; t = ReduceSum x a keepdims=0; y = Add s t; return y"));
    assert_close(&run(&network), &run(&sum), "Scan");
}

#[test]
fn a_softmax_on_the_last_axis_stays_one_node() {
    let mut network = sketch(11, "input x ?,2,?,?; y = Softmax x axis=3; return y");
    upgrade_opset(&mut network, 13).unwrap();
    assert_eq!(operators(&network), "Softmax");
    assert_eq!(upgrade_opset(&mut network, 13).unwrap(), None);
}

#[test]
fn what_cannot_be_raised_is_named() {
    for (opset, text, message) in [
        (6, "input x 2; y = Relu x; return y", "opset 6, and the oldest supported is 7"),
        (8, "input x 1,1,4,4; y = Crop x border=[1,1,1,1]; return y", "cannot raise Crop `y` from opset 8 to 10"),
        (9, "input x 1,2; p = random 2; y,m,v = BatchNormalization x p p p p; return y", "`y` from opset 9 to 14"),
    ] {
        let error = upgrade_opset(&mut sketch(opset, text), 21).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
