//! What a starter states, and what it leaves blank.

use std::fs;

use super::*;
use crate::config::Pipeline;
use crate::format::tflite::metadata::tests::{FEATURES, IMAGE, describe};
use crate::ir::{Builder, Dim};
use crate::tensor::DType::{self, F32, I64, U8};

/// Marks an axis whose size the network leaves open.
const OPEN: usize = 0;
const UNKNOWN_PIXELS: &str = "channel-order = ?; divide = ?; mean = ?; std = ?";
const IMAGENET: &str = "channel-order = rgb; divide = 255.0; mean = [0.485, 0.456, 0.406]; std = [0.229, 0.224, 0.225]";
const TIMM: &str = r#"{"pretrained_cfg": {"input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.95,
    "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}}"#;

fn network(dtype: DType, inputs: &[&str], shape: &[usize]) -> Network {
    let mut builder = Builder::new(17);
    for name in inputs {
        let input = builder.input(name, dtype, shape);
        let dims = shape.iter().map(|&size| if size == OPEN { Dim::Unknown } else { Dim::Fixed(size) });
        builder.network[input].shape = Some(dims.collect());
    }
    builder.finish(&[])
}

/// The keys of the `[[calibration]]` table on one line, without quotes, and with those that `preprocessor`
/// gives in its place. Also checks that the file loads.
fn samples(network: &Network, beside: &[(&str, &str)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let (file, pipeline) = (folder.path().join("onnx/l'été #1.net"), folder.path().join("p.toml"));
    fs::create_dir(folder.path().join("onnx")).unwrap();
    fs::write(&file, "").unwrap();
    beside.iter().for_each(|(name, content)| fs::write(file.with_file_name(name), content).unwrap());
    let Starter { text, blanks } = starter(network, &file, folder.path()).unwrap();
    fs::write(&pipeline, &text).unwrap();
    let loaded = Pipeline::load(&pipeline, &[]).unwrap();
    assert_eq!(loaded.network, file);
    assert_eq!(loaded.calibration[0].blanks, blanks);
    let table = text.split_once("[[calibration]]").unwrap().1.split_once("[quantize]").unwrap().0;
    let preprocessor = loaded.calibration[0].preprocessor.as_ref();
    assert!(preprocessor.is_some_and(|path| path.is_file()) || !table.contains("from the preprocessor"));
    let lines = table.lines().filter(|line| !(line.starts_with("preprocessor =") && table.contains("images =")));
    let lines = lines.map(|line| if line.ends_with("from the preprocessor") { &line[2..] } else { line });
    let keys = lines.map(|line| line.split('#').next().unwrap().trim()).filter(|line| !line.is_empty());
    keys.format("; ").to_string().replace('"', "")
}

#[test]
fn a_shape_alone_says_nothing_of_pixels() {
    let cases: [(_, &[_], &[_], _); _] = [
        (F32, &["x\n[y]"], &[1, 3, 224, 224], format!("images = ?; resize = [224, 224]; {UNKNOWN_PIXELS}")),
        (F32, &["detector"], &[1, 3, OPEN, OPEN], format!("images = ?; resize = ?; {UNKNOWN_PIXELS}")),
        (U8, &["x"], &[1, 96, 128, 3], "images = ?; resize = [96, 128]; channel-order = ?".into()),
        (F32, &["spectrogram"], &[1, 49, 10, 1], "arrays = ?".into()),
        (F32, &["spectrogram"], &[1, 1, 64, 64], "arrays = ?".into()),
        (F32, &["spectrogram"], &[OPEN; 4], "arrays = ?".into()),
        (F32, &["points"], &[1, 1024, 3], "arrays = ?".into()),
        (F32, &["a", "b"], &[1, 3, 8, 8], "arrays = ?".into()),
        (I64, &["bytes"], &[1, 32], "arrays = ?".into()),
        (I64, &["attention_mask", "input_ids"], &[1, 32], "text = ?; tokenizer = ?; length = 32".into()),
    ];
    for (dtype, inputs, shape, expected) in cases {
        assert_eq!(samples(&network(dtype, inputs, shape), &[]), expected, "{inputs:?} {shape:?}");
    }
}

#[test]
fn a_tokenizer_is_found_beside_the_network_or_above_its_onnx_folder() {
    for (input, file) in [("input_ids", "../tokenizer.json"), ("x", "tokenizer.json")] {
        let expected = format!("text = ?; tokenizer = {}", format!("onnx/{file}").replace("onnx/../", ""));
        assert_eq!(samples(&network(I64, &[input], &[OPEN, OPEN]), &[(file, "")]), expected);
    }
}

#[test]
fn an_image_processor_gives_what_it_states() {
    let imagenet = r#""image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]"#;
    let cases = [
        (
            format!(r#""size": {{"shortest_edge": 256}}, "crop_size": 224, "resample": 3, {imagenet}"#),
            format!("resize = 256; crop = 224; interpolation = bicubic; {IMAGENET}"),
        ),
        (format!(r#""size": 224, "crop_pct": 0.875, {imagenet}"#), format!("resize = 256; crop = 224; {IMAGENET}")),
        (format!(r#""size": 384, "crop_pct": 0.875, {imagenet}"#), format!("resize = [384, 384]; {IMAGENET}")),
        (
            format!(r#""feature_extractor_type": "DeiTFeatureExtractor", "size": 256, "crop_size": 224, {imagenet}"#),
            format!("resize = [256, 256]; crop = 224; {IMAGENET}"),
        ),
        (format!(r#""size": 800, "max_size": 1333, {imagenet}"#), format!("resize = 800; {IMAGENET}")),
        (format!(r#""size": 800, {imagenet}"#), format!("resize = ?; {IMAGENET}")),
        (
            r#""size": {"height": 48, "width": 64}, "do_rescale": false, "do_normalize": false"#.into(),
            "resize = [48, 64]; channel-order = rgb; divide = 1.0; mean = 0.0; std = 1.0".into(),
        ),
        (
            format!(r#""size": {{"longest_edge": 9}}, "do_flip_channels": true, "include_top": true, {imagenet}"#),
            "resize = ?; channel-order = bgr; divide = ?; mean = ?; std = ?".into(),
        ),
        (r#""sampling_rate": 16000, "do_normalize": false"#.into(), format!("resize = ?; {UNKNOWN_PIXELS}")),
    ];
    for (keys, expected) in cases {
        let beside = [("preprocessor_config.json", &*format!("{{{keys}}}"))];
        let found = samples(&network(F32, &["x"], &[1, 3, OPEN, OPEN]), &beside);
        assert_eq!(found, format!("images = ?; {expected}"), "{keys}");
    }
}

#[test]
fn a_timm_config_counts_only_for_a_network_that_it_fits() {
    let cases = [
        ([1, 3, 224, 224], format!("images = ?; resize = 235; crop = 224; interpolation = bicubic; {IMAGENET}")),
        ([1, 3, 416, 416], format!("images = ?; resize = [416, 416]; {UNKNOWN_PIXELS}")),
        ([1, 1, 224, 224], "arrays = ?".into()),
    ];
    for (shape, expected) in cases {
        assert_eq!(samples(&network(F32, &["x"], &shape), &[("config.json", TIMM)]), expected);
    }
}

#[test]
fn onnx_properties_give_the_order_and_range_of_pixels() {
    let cases = [
        (
            [("Image.BitmapPixelFormat", "Bgr8"), ("image.nominalpixelrange", "NominalRange_0_255")],
            "resize = ?; channel-order = bgr; divide = 1.0; mean = 0.0; std = 1.0",
        ),
        (
            [("author", "Ultralytics"), ("imgsz", "[384, 640]")],
            "resize = [384, 640]; letterbox = 114; channel-order = rgb; divide = 255.0; mean = 0.0; std = 1.0",
        ),
    ];
    let field = |tag: &[u8], content: &[u8]| [tag, &[content.len() as u8], content].concat();
    for (properties, expected) in cases {
        let mut network = network(F32, &["x"], &[1, 3, OPEN, OPEN]);
        let entries =
            properties.map(|(key, value)| [field(&[10], key.as_ref()), field(&[18], value.as_ref())].concat());
        network.extra = entries.map(|entry| field(&[114], &entry)).concat().into();
        assert_eq!(samples(&network, &[]), format!("images = ?; {expected}"));
    }
}

#[test]
fn tflite_metadata_says_whether_an_input_is_an_image() {
    let grey = "images = ?; resize = [49, 10]; divide = 1.0; mean = 127.5; std = 64.0";
    for (kind, shape, expected) in [(IMAGE, [1, 49, 10, 1], grey), (FEATURES, [1, 32, 32, 3], "arrays = ?")] {
        let mut network = network(F32, &["x"], &shape);
        network.format = Format::Tflite;
        describe(&mut network, kind, &[127.5], &[64.0]);
        assert_eq!(samples(&network, &[]), expected);
    }
}

#[test]
fn a_state_is_told_by_its_name_or_by_a_shape_of_its_own() {
    let states = |text: &str| {
        let network = crate::passes::sketch::sketch(17, text);
        sequences::states(&network).iter().map(|(input, output)| format!("{input} {output}")).join(", ")
    };
    let two = |[h, c, next_h, next_c]: [&str; 4]| {
        states(&format!(
            "input x 1,4; input {h} 1,4; input {c} 1,4; y = Neg x; {next_h} = Neg {h}; {next_c} = Neg {c}; return y {next_c} {next_h}"
        ))
    };
    assert_eq!(two(["h0", "c0", "hn", "cn"]), "1 hn, 2 cn");
    assert_eq!(two(["state", "cache_in", "stateN", "next_cache"]), "1 stateN, 2 next_cache");
    assert_eq!(two(["r1i", "r2i", "r1o", "r2o"]), "1 r1o, 2 r2o");
    assert_eq!(two(["left", "right", "flow", "occlusion"]), "");
    assert_eq!(states("input x 1,4; input s 2,8; y = Neg x; t = Neg s; return y t"), "1 t");
    assert_eq!(states("input image 1,3; input depth 1,1; dense = Neg depth; return dense"), "");
}

#[test]
fn a_decoder_without_its_encoder_leaves_that_blank() {
    let decoder = network(I64, &["input_ids", "encoder_hidden_states"], &[1, OPEN]);
    let open_language = r#"{"decoder_start_token_id": 5, "forced_decoder_ids": [[1, null]]}"#;
    assert_eq!(samples(&decoder, &[("generation_config.json", open_language)]), "arrays = ?; encoder = ?; prompt = ?");
}
