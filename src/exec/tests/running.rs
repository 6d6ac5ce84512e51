//! Whole programs: observing, stopping, control flow, refusals and constant folding.

use super::*;
use crate::ir::{Graph, OWN_DOMAIN};
use crate::scheme::{Range, Rounding, Scheme};

/// Every value, once for each time that it was computed, put together in standard order.
#[derive(Default)]
struct Recorder {
    whole: BTreeMap<ValueId, Vec<Tensor>>,
    partial: BTreeMap<ValueId, Vec<f32>>,
}

impl Observer for Recorder {
    fn wants(&self, _: ValueId) -> bool {
        true
    }

    fn observe(&mut self, value: ValueId, part: View<'_>) {
        let (layout, so_far) =
            (array::Layout::new(part.shape, part.channels_last), self.partial.entry(value).or_default());
        assert!(part.offset == so_far.len() && part.data.len().is_multiple_of(layout.row()));
        so_far.extend(part.data);
        if so_far.len() == layout.count() {
            let stored = array::Array::from(Tensor::vector(std::mem::take(so_far)));
            self.whole.entry(value).or_default().push(stored.relabelled(layout).to_tensor().unwrap());
        }
    }
}

fn round(builder: &mut Builder, input: ValueId, rounding: Rounding) -> ValueId {
    let output = builder.node("round", "FakeQuantize", &[input], &[("rounding", Attribute::Rounding(rounding))]);
    builder.network[GraphId(0)].nodes.last_mut().unwrap().domain = OWN_DOMAIN.to_owned();
    output
}

/// Two convolutions with SiLU, rounding, a gate and a residual.
fn block() -> (Network, Sample) {
    let (mut builder, mut rng) = (Builder::new(17), Rng::with_seed(0));
    let x = builder.input("x", DType::F32, &[1, 3, 19, 23]);
    let weights = [[24, 3, 1, 1], [24, 24, 3, 3]].map(|shape| builder.constant("w", random(&mut rng, &shape)));
    let first = builder.node("first", "Conv", &[x, weights[0]], &[]);
    let rounded = round(&mut builder, first, Rounding::Fixed(Scheme::QAsymmU8.params(Range::of(-1.0, 2.0)).unwrap()));
    let sigmoid = builder.node("sigmoid", "Sigmoid", &[rounded], &[]);
    let silu = builder.node("silu", "Mul", &[rounded, sigmoid], &[]);
    let second = builder.node("second", "Conv", &[silu, weights[1]], &[("pads", ints(&[1; 4]))]);
    let pooled = builder.node("pooled", "GlobalAveragePool", &[first], &[]);
    let gated = builder.node("gated", "Mul", &[pooled, second], &[]);
    let residual = builder.node("residual", "Sub", &[silu, gated], &[]);
    let squared = builder.node("squared", "Mul", &[residual, residual], &[]);
    let half = round(&mut builder, squared, Rounding::Half);
    let y = round(&mut builder, half, Rounding::Runtime(None));
    (builder.finish(&[y, sigmoid]), sample(vec![random(&mut rng, &[1, 3, 19, 23])]))
}

fn named<'a>(network: &'a Network, name: &str) -> &'a Node {
    network.nodes().find(|node| node.name == name).unwrap()
}

#[test]
fn fused_steps_show_the_values_of_separate_ones() {
    let ((network, sample), mut seen) = (block(), Recorder::default());
    let outputs = Program::new(&network).unwrap().run(&sample, &mut seen).unwrap();
    let mut values = BTreeMap::from([(network.main().inputs[0], sample.inputs[0].clone())]);
    for node in network.nodes() {
        let inputs: Vec<_> =
            node.input_values().map(|value| values.get(&value).or(network[value].constant.as_ref()).cloned()).collect();
        values.extend(node.output_values().zip(evaluate(&network, node, &inputs).unwrap()));
    }
    // A mean's order of summation follows the layout, so what depends on it only comes close.
    for (value, expected) in &values {
        let [got] = &seen.whole[value][..] else { panic!("{value:?} must be shown once") };
        let tolerance = if network[*value].name == "round" { 0.05 } else { 1e-5 };
        assert_close(got, &doubles(expected), tolerance, &network[*value].name);
    }
    assert_eq!(outputs, network.main().outputs.iter().map(|value| seen.whole[value][0].clone()).collect::<Vec<_>>());
}

#[test]
fn a_group_gives_the_bits_of_separate_runs() {
    let (mut builder, mut rng) = (Builder::new(17), Rng::with_seed(0));
    let x = builder.input("x", DType::F32, &[1, 176, 5, 5]);
    let weights = [&[176, 176, 3, 3][..], &[176, 1500]].map(|shape| builder.constant("w", random(&mut rng, shape)));
    let active = builder.node("active", "Relu", &[x], &[]);
    let mixed = builder.node("mixed", "Conv", &[active, weights[0]], &[("pads", ints(&[1; 4]))]);
    let residual = builder.node("residual", "Add", &[mixed, x], &[]);
    let rows = builder.node("rows", "Transpose", &[residual], &[("perm", ints(&[0, 2, 3, 1]))]);
    let y = builder.node("y", "MatMul", &[rows, weights[1]], &[]);
    let program = Program::new(&builder.finish(&[y])).unwrap();
    assert_eq!(program.group_size(), 4);

    for shapes in [[[1, 176, 5, 5], [2, 176, 5, 5], [1, 176, 5, 5]], [[1, 176, 2, 3], [1, 176, 6, 1], [0, 176, 4, 4]]] {
        let (samples, mut seen) =
            (shapes.map(|shape| sample(vec![random(&mut rng, &shape)])), <[Recorder; 3]>::default());
        let together = program.run_group(&samples, &mut seen).unwrap();
        for (sample, outputs, seen) in itertools::izip!(&samples, together, seen) {
            let mut alone = Recorder::default();
            assert_eq!((program.run(sample, &mut alone).unwrap(), alone.whole), (outputs, seen.whole));
        }
    }
    let misfits = [176, 3].map(|channels| sample(vec![random(&mut rng, &[1, channels, 5, 5])]));
    let error = program.run_group(&misfits, &mut [(), ()]).unwrap_err();
    assert!(error.to_string().starts_with("node `mixed` (Conv): the input has the shape [1, 3, 5, 5]"), "{error}");
}

#[test]
fn runtime_and_half_rounding_give_known_values() {
    let rounded = |rounding, values: &[f32]| {
        let mut builder = Builder::new(17);
        let x = builder.input("x", DType::F32, &[values.len()]);
        let y = round(&mut builder, x, rounding);
        let outputs =
            Program::new(&builder.finish(&[y])).unwrap().run(&sample(vec![Tensor::vector(values.to_vec())]), &mut ());
        outputs.unwrap()[0].to_f32().to_vec()
    };
    assert_eq!(rounded(Rounding::Runtime(None), &[-110.0, 400.0, 3.0, 5.0, 0.9]), [-110.0, 400.0, 4.0, 4.0, 0.0]);
    assert_eq!(rounded(Rounding::Runtime(None), &[0.0, 0.0]), [0.0, 0.0]);
    assert_eq!(rounded(Rounding::Runtime(Some(2)), &[510.0, 3.0, 255.0, 3.0]), [510.0, 4.0, 255.0, 3.0]);
    assert_eq!(rounded(Rounding::Half, &[2049.0, 2051.0, 7e4]), [2048.0, 2052.0, f32::INFINITY]);
}

#[test]
fn a_sample_stops_at_a_layer_and_sees_new_weights() {
    let (mut network, sample) = block();
    let mut program = Program::new(&network).unwrap();
    let (first, second) = (named(&network, "first").clone(), named(&network, "second").clone());
    program.run(&sample, &mut ()).unwrap();

    let mut state = program.start(&sample).unwrap();
    program.advance(&mut state, first.id).unwrap();
    let (weights, changed) = (first.input(1).unwrap(), random(&mut Rng::with_seed(5), &[24, 3, 1, 1]));
    program.set_constant(weights, changed.clone());
    program.advance(&mut state, second.id).unwrap();
    assert!(program.advance(&mut state, first.id).is_err());

    network[weights].constant = Some(changed);
    let mut seen = Recorder::default();
    Program::new(&network).unwrap().run(&sample, &mut seen).unwrap();
    let (input, size) = (second.input(0).unwrap(), 4 * 24 * 19 * 23);
    let expected = &seen.whole[&input][0];
    assert_eq!(
        state.rows(input, ChannelAxis::Second).unwrap(),
        (expected.shape(), expected.permuted(&[0, 2, 3, 1]).to_f32())
    );
    assert_eq!(state.rows(input, ChannelAxis::Last).unwrap().1, expected.to_f32());
    assert_eq!(state.bytes() / size, 3, "only `first`, `sigmoid` and `silu` are alive");
}

/// Moves the main graph's nodes into a body.
fn enclose(builder: &mut Builder, inputs: &[ValueId], outputs: &[ValueId]) -> Attribute {
    let nodes = std::mem::take(&mut builder.network[GraphId(0)].nodes);
    Attribute::Graph(builder.network.add_graph(Graph {
        inputs: inputs.to_vec(),
        outputs: outputs.to_vec(),
        nodes,
        ..Graph::default()
    }))
}

/// Multiplies `x` by `-x` of the graph around the loop, `trips` times. Also returns the value in the body.
fn powers(trips: i64) -> (Network, ValueId) {
    let mut builder = Builder::new(17);
    let x = builder.input("x", DType::F32, &[2]);
    let [count, going, carried, outer] = [DType::I64, DType::Bool, DType::F32, DType::F32]
        .map(|dtype| builder.network.add_value(Value::new("v", dtype)));
    let product = builder.node("product", "Mul", &[carried, outer], &[]);
    let body = enclose(&mut builder, &[count, going, carried], &[going, product]);
    let negate = builder.network.make_node("Neg", &[x], &[outer]);
    builder.network[GraphId(0)].nodes.push(negate);
    let (trips, truth) = (Tensor::scalar(trips), Tensor::scalar(1u8).cast(DType::Bool).unwrap());
    let inputs = [builder.constant("trips", trips), builder.constant("true", truth), x];
    let y = builder.node("loop", "Loop", &inputs, &[("body", body)]);
    (builder.finish(&[y]), product)
}

#[test]
fn a_body_reads_outer_values_and_is_observed_on_every_iteration() {
    let ((network, product), mut seen) = (powers(2), Recorder::default());
    let outputs =
        Program::new(&network).unwrap().run(&sample(vec![Tensor::vector(vec![2f32, 3.0])]), &mut seen).unwrap();
    assert_eq!(seen.whole[&product], [vec![-4f32, -9.0], vec![8.0, 27.0]].map(Tensor::vector));
    assert_eq!(outputs[0], seen.whole[&product][1]);
}

#[test]
fn an_endless_loop_is_an_error() {
    let program = Program::new(&powers(i64::MAX).0).unwrap();
    let error = program.run(&sample(vec![Tensor::vector(vec![1f32, 1.0])]), &mut ()).unwrap_err();
    assert_eq!(error.to_string(), "node `loop` (Loop): one sample's loops are past the limit of 100000 iterations");
}

#[test]
fn every_unknown_operator_is_named_before_any_work() {
    let mut builder = Builder::new(17);
    let x = builder.input("x", DType::F32, &[1]);
    let y = ["Det", "Sin", "Mystery"].iter().fold(x, |input, op| builder.node(&op.to_lowercase(), op, &[input], &[]));
    let network = builder.finish(&[y]);
    assert_eq!(network.nodes().map(can_execute).collect::<Vec<_>>(), [false, true, false]);
    assert_eq!(
        Program::new(&network).err().unwrap().to_string(),
        "cannot execute `Det` (node `det`: no such operator), `Mystery` (node `mystery`: no such operator)"
    );
}

#[test]
fn inputs_of_any_shape_give_a_result_or_an_error_that_names_the_node() {
    let ops = "Conv ConvTranspose Gemm MatMul Add PRelu MaxPool AveragePool GlobalAveragePool ReduceMean ReduceMax Softmax \
        LayerNormalization BatchNormalization InstanceNormalization LRN Transpose Concat Gather GatherND Slice Split Expand \
        Where Reshape Flatten Squeeze Unsqueeze ConstantOfShape Range Mod Equal Resize Pad Tile DepthToSpace SpaceToDepth \
        NonMaxSuppression LSTM GRU TopK ArgMax CumSum Trilu";
    let mut rng = Rng::with_seed(0);
    for op in ops.split_whitespace().flat_map(|op| [op; 150]) {
        let draw = |slot| {
            let is_list = slot > 0 && rng.bool();
            let shape: Vec<_> = (0..if is_list { 1 } else { rng.usize(..=4) }).map(|_| rng.usize(..=4)).collect();
            let numbers = (0..shape.iter().product()).map(|_: usize| rng.i64(-2..=3)).collect();
            Tensor::from_vec(shape, numbers).cast(if is_list { DType::I64 } else { DType::F32 }).unwrap()
        };
        let tensors: Vec<_> = (0..5).map(draw).collect();
        let fed: Vec<_> = tensors[..rng.usize(1..=5)].iter().map(|tensor| Fed::Live(tensor, true)).collect();
        let attributes = match op {
            "MaxPool" | "AveragePool" => vec![("kernel_shape", ints(&[2, 2])), ("ceil_mode", Attribute::Int(1))],
            "DepthToSpace" | "SpaceToDepth" => vec![("blocksize", Attribute::Int(2))],
            "LRN" => vec![("size", Attribute::Int(3))],
            _ => Vec::new(),
        };
        if let Err(error) = try_node(op, &fed, &attributes) {
            assert!(error.to_string().contains("node `tested`"), "{error}");
        }
    }
}

#[test]
fn a_tensor_past_the_limit_is_refused() {
    let (one, huge) = (Tensor::scalar(1f32), Tensor::vector(vec![1i64 << 40; 2]));
    let error = try_node("Expand", &[Fed::Live(&one, false), Fed::Constant(&huge)], &[]).unwrap_err();
    assert!(error.to_string().ends_with("is past the limit of 1073741824 elements"), "{error}");
}

#[test]
fn edge_cases_give_the_standard_values() {
    let floats = |shape: &[usize], values: &[f32]| Tensor::from_vec(shape, values.to_vec());
    let run = |op, inputs: &[Tensor], attributes: &[_]| {
        try_node(op, &inputs.iter().map(|input| Fed::Live(input, false)).collect::<Vec<_>>(), attributes).unwrap()
    };
    let tied = [floats(&[3], &[2.0, 1.0, 2.0])];
    assert_eq!(run("ArgMax", &tied, &[]).to_i64(), [0]);
    assert_eq!(run("ArgMax", &tied, &[("select_last_index", Attribute::Int(1))]).to_i64(), [2]);
    assert_eq!(run("Sign", &[floats(&[2], &[0.0, -3.0])], &[]), floats(&[2], &[0.0, -1.0]));
    assert_eq!(run("Pad", &[tied[0].clone(), Tensor::vector(vec![-4i64, 2])], &[]), floats(&[1], &[0.0]));
    assert_eq!(run("MatMul", &[floats(&[2, 1, 3], &[1.0; 6]), tied[0].clone()], &[]), floats(&[2, 1], &[5.0; 2]));
    let crossed = [&tied[0], &Tensor::scalar(5f32), &Tensor::scalar(3f32)].map(Tensor::clone);
    assert_eq!(try_node("Clip", &crossed.each_ref().map(Fed::Constant), &[]).unwrap(), floats(&[3], &[3.0; 3]));

    // With unit weights and no bias, one step gives tanh(x); the second step lies past the sequence's length.
    let one = floats(&[1, 1, 1], &[1.0]);
    let inputs =
        [floats(&[2, 1, 1], &[20.0, -20.0]), one.clone(), one, floats(&[1, 2], &[0.0; 2]), Tensor::vector(vec![1i32])];
    assert_eq!(run("RNN", &inputs, &[]), floats(&[2, 1, 1, 1], &[1.0, 0.0]));
}

#[test]
fn integers_are_exact_or_refused() {
    let fold = |op, inputs: &[&[i64]]| {
        let tensors: Vec<_> = inputs.iter().map(|list| Tensor::vector(list.to_vec())).collect();
        try_node(op, &tensors.iter().map(Fed::Constant).collect::<Vec<_>>(), &[]).map(|result| result.to_i64()).ok()
    };
    assert_eq!(fold("Add", &[&[(1 << 60) + 1], &[2]]), Some(vec![(1 << 60) + 3]));
    assert_eq!(fold("Mod", &[&[-7, 7], &[3, -3]]), Some(vec![2, -2]));
    assert_eq!(fold("Div", &[&[1], &[0]]), None);
    assert_eq!(fold("ReduceProd", &[&[4097, 4097]]), Some(vec![16_785_409]));
    assert_eq!(fold("ReduceProd", &[&[1 << 20, 1 << 20]]), None);
    assert_eq!(fold("ReduceMax", &[&[1 << 40]]), None);
}
