//! Metadata on the example network.

use std::io::{Cursor, Read, Write};

use flatbuffers::{UnionWIPOffset, WIPOffset};

use super::*;
use crate::format::tflite::{Quantization, decode, encode, set_quantization};
use crate::scheme::Scheme;

const EXAMPLE: &[u8] = include_bytes!("../../../../pipelines/fashion/fashion.tflite");
pub const FEATURES: u8 = 1;
pub const IMAGE: u8 = 2;

type Offset = WIPOffset<UnionWIPOffset>;

/// `kind` is the type of a union in the first slot, or 0.
fn table(builder: &mut FlatBufferBuilder<'_>, kind: u8, fields: &[(u16, Offset)]) -> Offset {
    let start = builder.start_table();
    fields.iter().for_each(|&(slot, field)| builder.push_slot_always(field_index_to_field_offset(slot), field));
    builder.push_slot(field_index_to_field_offset(0), kind, 0);
    builder.end_table(start).as_union_value()
}

fn pair(builder: &mut FlatBufferBuilder<'_>, lists: [&[f32]; 2]) -> Offset {
    let [first, second] = lists.map(|list| builder.create_vector(list).as_union_value());
    table(builder, 0, &[(0, first), (1, second)])
}

fn list(builder: &mut FlatBufferBuilder<'_>, item: Offset) -> Offset {
    builder.create_vector(&[item]).as_union_value()
}

/// Describes the network's first input. It and the first output share one table of stats, from -1 to 1.
pub fn describe(network: &mut Network, kind: u8, mean: &[f32], std: &[f32]) {
    let builder = &mut FlatBufferBuilder::new();
    let (options, stats) = (pair(builder, [mean, std]), pair(builder, [&[1.0], &[-1.0]]));
    let (unit, content) = (table(builder, 1, &[(1, options)]), table(builder, kind, &[]));
    let units = list(builder, unit);
    let ends = [table(builder, 0, &[(3, content), (4, units), (5, stats)]), table(builder, 0, &[(5, stats)])];
    let [inputs, outputs] = ends.map(|end| list(builder, end));
    let graph = table(builder, 0, &[(2, inputs), (3, outputs)]);
    let graphs = list(builder, graph);
    let model = table(builder, 0, &[(3, graphs)]);
    builder.finish(model, Some("M001"));
    add(network, NAME, builder.finished_data());
}

fn add(network: &mut Network, name: &str, data: &[u8]) {
    let mut kept = KeptModel::of(&network.extra);
    kept.metadata.push((name.into(), data.into()));
    network.extra = kept.packed();
}

fn example() -> (Network, ValueId) {
    let network = decode(Bytes::from_static(EXAMPLE)).unwrap();
    let input = network.main().inputs[0];
    (network, input)
}

fn described(kind: u8, mean: &[f32], std: &[f32]) -> (Network, ValueId) {
    let (mut network, input) = example();
    describe(&mut network, kind, mean, std);
    (network, input)
}

fn make_codes(value: &mut Value, dtype: DType, offset: i64) {
    value.dtype = Some(dtype);
    set_quantization(value, Quantization { scales: vec![2.0 / 255.0], offsets: vec![offset], axis: 0 });
}

fn rewritten(network: &Network) -> Network {
    decode(encode(network).unwrap().main.concat().into()).unwrap()
}

fn names(network: &Network) -> Vec<String> {
    KeptModel::of(&network.extra).metadata.into_iter().map(|(name, _)| name).collect()
}

/// The least and greatest value of the input, and of the output.
fn stats(network: &Network) -> Vec<[f32; 2]> {
    let file = File::new(KeptModel::of(&network.extra).metadata.remove(0).1.into());
    let bounds = |stats: Table<'_>| [1, 0].map(|slot| stats.vector::<f32>(slot).unwrap()[0]);
    let tensors = described_tensors(network, &file).unwrap();
    tensors.iter().map(|(_, tensor)| bounds(tensor.table(5).unwrap().unwrap())).collect()
}

#[test]
fn under_the_pixel_range_each_pixel_is_its_own_code() {
    for (kind, mean, std) in [(IMAGE, 0.0, 255.0), (IMAGE, 127.5, 127.5), (IMAGE, 114.0, 58.4), (0, 0.0, 1.0)] {
        let (network, input) = described(kind, &[mean; 3], &[std]);
        let params = Scheme::QAsymmU8.params(pixel_range(&network, input).unwrap().unwrap()).unwrap();
        for pixel in 0..=255 {
            let error = params.dequantize(pixel) * std + mean - pixel as f32;
            assert!(error.abs() <= mean.fract() + 1e-3, "{mean}, {std}: pixel {pixel} is off by {error}");
        }
    }
}

#[test]
fn only_an_image_has_a_pixel_range() {
    for (network, input) in [example(), described(FEATURES, &[0.0], &[255.0])] {
        assert_eq!(pixel_range(&network, input).unwrap(), None);
    }
}

#[test]
fn a_normalization_that_no_range_stands_for_is_an_error() {
    let cases: [(&[f32], &[f32], _); _] = [
        (&[123.7, 116.3, 103.5], &[58.0], "cannot take raw pixels"),
        (&[0.0], &[58.4, 57.1, 57.4], "cannot take raw pixels"),
        (&[-10.0], &[1.0], "cannot take raw pixels"),
        (&[0.0], &[0.0], "TFLITE_METADATA: an image cannot be normalized"),
        (&[], &[1.0], "TFLITE_METADATA: an image cannot be normalized"),
    ];
    for (mean, std, expected) in cases {
        let (network, input) = described(IMAGE, mean, std);
        let message = pixel_range(&network, input).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn stats_follow_a_change_of_type_and_the_normalization_stays() {
    for (dtype, offset, codes) in [(DType::U8, 128, [0.0, 255.0]), (DType::I8, 0, [-128.0, 127.0])] {
        let (mut network, input) = described(IMAGE, &[127.5], &[127.5]);
        assert_eq!(stats(&rewritten(&network)), [[-1.0, 1.0]; 2]);
        make_codes(&mut network[input], dtype, offset);
        let written = rewritten(&network);
        assert_eq!(stats(&written), [codes, [-1.0, 1.0]]);
        assert_eq!(content(&written, written.main().inputs[0]).unwrap(), content(&network, input).unwrap());
        assert_eq!(stats(&rewritten(&written)), stats(&written), "codes are not converted again");
    }
}

#[test]
fn what_described_the_float_file_is_dropped() {
    let (mut network, input) = example();
    for name in ["min_runtime_version", "CONVERSION_METADATA", REDUCED_PRECISION, "notes", NAME] {
        add(&mut network, name, b"no flatbuffer");
    }
    assert_eq!(names(&rewritten(&network)), [REDUCED_PRECISION, "notes"]);
    make_codes(&mut network[input], DType::I8, 0);
    assert_eq!(names(&rewritten(&network)), ["notes"]);
}

#[test]
fn associated_files_survive_with_or_without_an_archive_comment() {
    for comment in ["", "packed by hand"] {
        let mut file = Cursor::new(EXAMPLE.to_vec());
        file.set_position(EXAMPLE.len() as u64);
        let mut archive = zip::ZipWriter::new(file);
        archive.start_file("labels.txt", zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(b"coat\nbag\n").unwrap();
        let mut bytes = archive.finish().unwrap().into_inner();
        bytes.truncate(bytes.len() - 2);
        bytes.extend((comment.len() as u16).to_le_bytes().into_iter().chain(comment.bytes()));

        let written = encode(&decode(bytes.into()).unwrap()).unwrap().main.concat();
        let (mut archive, mut labels) = (zip::ZipArchive::new(Cursor::new(written)).unwrap(), String::new());
        archive.by_name("labels.txt").unwrap().read_to_string(&mut labels).unwrap();
        assert_eq!(labels, "coat\nbag\n");
    }
}

#[test]
fn damaged_metadata_never_causes_a_panic() {
    let sound = KeptModel::of(&described(IMAGE, &[127.5], &[127.5]).0.extra).metadata.remove(0).1;
    let (mut plain, input) = example();
    make_codes(&mut plain[input], DType::U8, 128);
    let mut refused = 0;
    for (at, byte) in (0..sound.len()).cartesian_product([0, 1, 127, 255]) {
        let (mut network, mut data) = (plain.clone(), sound.clone());
        data[at] = byte;
        add(&mut network, NAME, &data);
        refused += usize::from(pixel_range(&network, input).is_err());
        updated(&network, vec![(NAME.into(), data)]);
    }
    assert!(refused > 100, "only {refused} were refused");
}
