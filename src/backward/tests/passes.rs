//! Whole passes: which values get a gradient, and where new gradients start.

use super::*;
use crate::ir::{Graph, Value};

fn input(shape: &[usize]) -> Tensor {
    spaced(&mut Rng::with_seed(3), shape, -2.0, 2.0)
}

#[test]
fn gradients_add_up_over_readers_and_outputs_at_any_shape() {
    let mut builder = Builder::new(20);
    let x = builder.input("x", DType::F32, &[1, 3, 4, 4]);
    let weights = builder.constant("weights", input(&[3, 3, 1, 1]));
    let conv = builder.node("conv", "Conv", &[x, weights], &[]);
    let gate = builder.node("gate", "Sigmoid", &[conv], &[]);
    let swish = builder.node("swish", "Mul", &[conv, gate], &[]);
    let sum = builder.node("sum", "Add", &[swish, x], &[]);
    let twice = builder.node("twice", "Add", &[sum, sum], &[]);
    builder.node("unused", "Exp", &[sum], &[]);
    let network = builder.finish(&[twice, gate, x]);
    let backward = Backward::new(&network).unwrap();
    for inputs in [vec![input(&[1, 3, 4, 4])], vec![input(&[2, 3, 1, 5])]] {
        let mut recorder = Recorder::default();
        backward.run(&sample(inputs.clone()), &mut recorder).unwrap();
        assert_eq!(recorder.gradients.keys().copied().collect_vec(), [x, conv, gate, swish, sum, twice]);
        assert_eq!(mismatch(&network, &inputs, &recorder, 1.0 / 256.0), None);
    }
}

#[test]
fn selections_that_lead_to_an_output_are_barriers_and_masks_are_not() {
    let mut builder = Builder::new(20);
    let x = builder.input("x", DType::F32, &[4]);
    let [scores, ignored, compared] = ["Neg", "Exp", "Tanh"].map(|op| builder.node(op, op, &[x], &[]));
    let [best, worst] = ["ArgMax", "ArgMin"].map(|op| builder.node(op, op, &[scores], &[]));
    builder.node("unused", "ArgMax", &[ignored], &[]);
    let mask = builder.node("mask", "Less", &[compared, x], &[]);
    let shape = builder.node("shape", "Shape", &[compared], &[]);
    let whole = builder.node("whole", "Cast", &[compared], &[("to", Attribute::Int(7))]);
    let recorder = record(&builder.finish(&[best, worst, mask, shape, whole]), vec![input(&[4])], true);
    assert_eq!(recorder.barriers, [scores]);
    assert_eq!(recorder.gradients, BTreeMap::from([(x, vec![-1.0; 4]), (scores, vec![1.0; 4])]));
}

#[test]
fn a_value_that_a_body_captures_is_at_a_barrier() {
    let mut builder = Builder::new(20);
    let x = builder.input("x", DType::F32, &[2]);
    let captured = builder.node("captured", "Neg", &[x], &[]);
    let inner = builder.network.add_value(Value::new("inner", DType::F32));
    let nodes = vec![builder.network.make_node("Exp", &[captured], &[inner])];
    let body = Attribute::Graph(builder.network.add_graph(Graph { nodes, outputs: vec![inner], ..Graph::default() }));
    let condition = builder.constant("condition", Tensor::scalar(1u8).cast(DType::Bool).unwrap());
    let result = builder.node("if", "If", &[condition], &[("then_branch", body.clone()), ("else_branch", body)]);
    let recorder = record(&builder.finish(&[result]), vec![input(&[2])], true);
    assert_eq!((&recorder.barriers[..], &recorder.gradients[&x][..]), (&[captured][..], &[-1.0; 2][..]));
    assert!(!recorder.gradients.contains_key(&inner));
}

#[test]
fn computed_weights_are_at_a_barrier_while_the_input_gets_its_gradient() {
    let mut builder = Builder::new(20);
    let [x, weights] = ["x", "weights"].map(|name| builder.input(name, DType::F32, &[1, 1, 1]));
    let conv = builder.node("conv", "Conv", &[x, weights], &[]);
    let inputs = [5f32, 2.0].map(|value| Tensor::from_vec([1, 1, 1], vec![value]));
    let recorder = record(&builder.finish(&[conv]), inputs.to_vec(), false);
    assert_eq!((&recorder.barriers[..], recorder.gradients[&x][0]), (&[weights][..], 2.0 * output_weights(conv, 1)[0]));
}

#[test]
fn an_infinite_slope_becomes_zero_and_leaves_other_paths_alone() {
    let mut builder = Builder::new(20);
    let x = builder.input("x", DType::F32, &[2]);
    let root = builder.node("root", "Sqrt", &[x], &[]);
    let sum = builder.node("sum", "Add", &[root, x], &[]);
    let recorder = record(&builder.finish(&[sum]), vec![Tensor::vector(vec![0f32, 0.25])], false);
    let seed = output_weights(sum, 2);
    assert_eq!(recorder.gradients[&x], [seed[0], 2.0 * seed[1]]);
}

#[test]
fn rounding_and_half_precision_pass_the_gradient_on() {
    let mut builder = Builder::new(20);
    let x = builder.input("x", DType::F32, &[3]);
    let floor = builder.node("floor", "Floor", &[x], &[]);
    let half = builder.node("half", "Cast", &[floor], &[("to", Attribute::Int(10))]);
    builder.network[half].dtype = Some(DType::F16);
    let recorder = record(&builder.finish(&[half]), vec![input(&[3])], false);
    assert_eq!(recorder.gradients, BTreeMap::from([x, floor].map(|value| (value, output_weights(half, 3)))));
}

#[test]
fn tied_maxima_count_once() {
    for (op, attributes) in [("MaxPool", &[("kernel_shape", Attribute::Ints(vec![3]))][..]), ("GlobalMaxPool", &[])] {
        let mut builder = Builder::new(20);
        let x = builder.input("x", DType::F32, &[1, 1, 3]);
        let pooled = builder.node("pooled", op, &[x], attributes);
        let recorder =
            record(&builder.finish(&[pooled]), vec![Tensor::from_vec([1, 1, 3], vec![1f32, 0.0, 1.0])], false);
        assert_eq!(recorder.gradients[&x].iter().sum::<f32>(), output_weights(pooled, 1)[0], "{op}");
    }
}
