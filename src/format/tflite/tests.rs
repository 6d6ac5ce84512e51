//! Reading, writing and translation. What runtimes make of our files is tested in `tests/runtime`.

use bytes::Bytes;
use itertools::Itertools;

use super::*;
use crate::ir::{Attribute, GraphId};
use crate::tensor::{DType, Tensor};

const EXAMPLE: &[u8] = include_bytes!("../../../pipelines/fashion/fashion.tflite");
const MAIN: GraphId = GraphId(0);

fn example() -> Network {
    decode(Bytes::from_static(EXAMPLE)).unwrap()
}

fn written(network: &Network) -> Bytes {
    encode(network).unwrap().main.concat().into()
}

fn ops(network: &Network) -> Vec<&str> {
    network.nodes().map(|node| node.op.as_str()).collect()
}

fn constants(network: &Network) -> Vec<&Tensor> {
    network.nodes().flat_map(Node::input_values).filter_map(|input| network[input].constant.as_ref()).collect()
}

fn refusal(network: &Network) -> String {
    decode(written(network)).unwrap_err().to_string()
}

#[test]
fn activations_are_split_when_reading_and_fused_when_writing() {
    let network = example();
    assert_eq!(ops(&network)[..4], ["RESHAPE", "CONV_2D", "RELU", "MAX_POOL_2D"]);
    assert_eq!(network.label(&network.main().nodes[1]), "stem");

    let file = table::File::new(written(&network));
    let operators = file.root().unwrap().tables(2).unwrap()[0].tables(3).unwrap();
    assert_eq!((operators.len(), network.main().nodes.len()), (12, 17));
}

#[test]
fn a_written_file_reads_back_the_same() {
    let (network, again) = (example(), decode(written(&example())).unwrap());
    assert_eq!((ops(&again), constants(&again)), (ops(&network), constants(&network)));
    assert!(again.nodes().map(|node| &node.attributes).eq(network.nodes().map(|node| &node.attributes)));
    assert_eq!(again.main().name, "serving_default");
    assert_eq!(signature_name(&again[again.main().inputs[0]]).as_deref(), Some("images"));
}

#[test]
fn weights_are_aligned_and_shared_inside_and_outside_the_flatbuffer() {
    for most_inline in [usize::MAX, 0] {
        let file: Bytes = write::encode_within(&example(), most_inline).unwrap().main.concat().into();
        let network = decode(file.clone()).unwrap();
        assert_eq!(constants(&network), constants(&example()));
        for constant in constants(&network) {
            let offset = constant.bytes().as_ptr().addr() - file.as_ptr().addr();
            assert!(offset < file.len() && offset.is_multiple_of(16), "{constant:?} is at {offset}");
        }
    }
}

#[test]
fn layers_have_a_linear_view() {
    let network = example();
    let views = network.nodes().filter_map(|node| network.linear(node));
    let sizes = views.map(|linear| (linear.rows(), linear.columns(), linear.is_depthwise())).collect_vec();
    let expected =
        [(16, 9, false), (32, 144, false), (32, 9, true), (32, 32, false), (64, 288, false), (10, 64, false)];
    assert_eq!(sizes, expected);
}

#[test]
fn hybrid_weights_are_read_as_the_numbers_they_stand_for() {
    let mut network = example();
    let codes = Tensor::from_vec([16, 3, 3, 1], (0..144).map(|index| index as i8).collect());
    let mut weights = Value::constant("codes", codes);
    let scales = (1..=16u8).map(f32::from).collect();
    set_quantization(&mut weights, Quantization { scales, offsets: vec![0; 16], axis: 0 });
    let weights = network.add_value(weights);
    network[MAIN].nodes[1].set_input(1, weights);

    let network = decode(written(&network)).unwrap();
    let real = network.constant_input(&network.main().nodes[1], 1).unwrap();
    assert_eq!(stored_dtype(&network[network.main().nodes[1].input(1).unwrap()]), Some(DType::I8));
    assert_eq!((real.dtype(), &real.to_f32()[8..11]), (DType::F32, &[8.0, 18.0, 20.0][..]));
}

#[test]
fn a_tail_that_cannot_run_gives_way_to_its_inputs() {
    let mut network = example();
    let logits = network.main().nodes.last().unwrap().input(0).unwrap();
    network[MAIN].nodes.last_mut().unwrap().op = "TFLite_Detection_PostProcess".to_owned();
    assert_eq!(executable(&network).unwrap().main().outputs, [logits]);

    network[MAIN].nodes[3].op = "Mystery".to_owned();
    let kept = executable(&network).unwrap();
    assert_eq!(kept.main().outputs, network.main().outputs);
    let stuck = [3, 16].map(|position| network.main().nodes[position].id);
    assert_eq!(unrunnable(&network).unwrap(), stuck.into());
}

#[test]
fn unsound_graphs_are_refused_with_the_place() {
    let mut unordered = example();
    unordered[MAIN].nodes.swap(0, 1);
    let expected = "subgraph 0: operator 0: tensor `pixels` is read, but it has no data and nothing before writes it";
    assert_eq!(refusal(&unordered), expected);

    let mut endless = example();
    let call = make_node(&mut endless, "CALL_ONCE", &[], &[]).with("body", Attribute::Graph(MAIN));
    endless[MAIN].nodes.push(call);
    assert!(refusal(&endless).starts_with("subgraphs call themselves"));
}

#[test]
fn a_file_cut_short_is_refused() {
    for length in (0..EXAMPLE.len() - 8).step_by(997) {
        assert!(decode(Bytes::from_static(&EXAMPLE[..length])).is_err(), "{length} bytes were accepted");
    }
}

#[test]
fn damage_never_causes_a_panic() {
    let chunks = encode(&example()).unwrap().main;
    let (sound, structure) = (chunks.concat(), chunks[0].len());
    let mut random = fastrand::Rng::with_seed(6);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut bytes = sound.clone();
        for _ in 0..random.usize(1..4) {
            bytes[random.usize(..structure)] = [0, 1, 127, 255, random.u8(..)][random.usize(..5)];
        }
        if let Ok(network) = decode(bytes.into()) {
            executable(&network).unwrap();
            encode(&network).unwrap();
            accepted += 1;
        }
    }
    assert!((300..2700).contains(&accepted), "{accepted} damaged files were accepted");
}
