//! The snapshot's format and tolerances, on a made-up record.

use super::*;
use crate::evaluate::{Accuracy, Figure, Metric, OutputAccuracy, SampleSource};
use crate::ir::Format;
use crate::plan::Compute;
use crate::record::*;
use crate::report::diff::Diff;
use crate::scheme::{Range, Scheme};
use crate::settings::{Granularity, OutputKind};

const VERSION_1: &str = include_str!("../../../tests/fixtures/version-1.snap");
const CODES: Storage = Storage::Encoded(Scheme::QAsymmU8);

const fn weights(bits: u8) -> Storage {
    Storage::Weights { bits, granularity: Granularity::Tensor, block_size: 32 }
}

fn record() -> Record {
    let range = |tensor: &str, range, origin| RangeRecord { tensor: tensor.into(), range, origin };
    let node = |name: &str, op: &str, compute, reason: &str| NodeRecord {
        name: name.into(),
        op: op.into(),
        compute,
        reason: reason.into(),
        stays_float: compute == Compute::Float,
        float_bytes: 4000,
        bytes: 1000,
        largest_constant: None,
        own_db: Some(41.2),
        accumulated_db: Some(35.4),
        error_share: None,
        time_share: None,
    };
    let tensor = |name: &str, role, storage, range: Range, offset, reason: &str| TensorRecord {
        name: name.into(),
        node: "conv".into(),
        role,
        storage,
        range: Some(range),
        scale: Some(Range::of((range.max - range.min) / 255.0, (range.max - range.min) / 255.0)),
        offset: Some(offset),
        own_db: Some(44.0),
        accumulated_db: (role == Role::Activation).then_some(35.4),
        reason: reason.into(),
        histogram: None,
    };
    let (image, features) = (Range::of(-2.2, 2.7), Range::of(-1.0, 6.123_456));
    let figures = [(Metric::Sqnr, 31.24), (Metric::Cosine, 0.999_62), (Metric::Agreement, 0.97), (Metric::Top1, 0.89)];
    let logits = OutputAccuracy {
        name: "logits".into(),
        kind: OutputKind::Classes,
        inferred: true,
        samples: 5000,
        sqnr_db: 31.24,
        cosine: 0.999_62,
        agreement: Some(0.97),
        top1: Some([0.9, 0.89]),
        lost_channels: 0,
        figures: figures.map(|(metric, value)| Figure { metric, value, uncertainty: value / 100.0 }).into(),
        margin_db: 10.0,
    };
    let pin = "[[override]]\nnodes = \"head\"\nscheme = \"Float32\"\n".into();
    let network = Input { role: InputRole::Network, hash: blake3::hash(b"network").to_string(), samples: None };
    Record {
        files: Some(Files {
            inputs: vec![network],
            format: Format::Onnx,
            float_bytes: 400_000,
            bytes: 110_000,
            hash: "made".into(),
        }),
        settings: vec![("quantize.scheme".into(), "\"QAsymmU8\"".into())],
        rewrites: vec![Rewrite { pass: "fold-batch-norm".into(), nodes: vec!["norm".into()] }],
        ranges: vec![
            range("image", image, RangeOrigin::Override(0)),
            range("features", features, RangeOrigin::Measured),
        ],
        nodes: vec![
            node("conv", "Conv", Compute::Integer(Scheme::QAsymmU8), "default"),
            node("head", "Gemm", Compute::Float, "search"),
        ],
        tensors: vec![
            tensor("image", Role::Activation, CODES, image, 114, "override.0"),
            tensor("conv.weight", Role::Weight, weights(8), Range::of(-0.5, 0.5), 0, "default"),
            tensor("features", Role::Activation, CODES, features, 36, "tied to 12"),
        ],
        integer_share: 0.9,
        accuracy: Some(Accuracy {
            samples: 5000,
            held_out: true,
            source: SampleSource::Evaluation,
            outputs: vec![logits],
        }),
        raised: vec![Raised { node: "head".into(), reason: "its own error was 9.5 dB".into(), pin }],
        notes: vec!["Scaling 14 channels gained 3.1 dB (factor 1.25).".into()],
        ..Record::default()
    }
}

type Edit = fn(&mut Record);

fn edited(edit: Edit) -> Snapshot {
    let mut record = record();
    edit(&mut record);
    Snapshot::of(&record).unwrap()
}

fn original() -> Snapshot {
    edited(|_| ())
}

fn output(record: &mut Record) -> &mut OutputAccuracy {
    &mut record.accuracy.as_mut().unwrap().outputs[0]
}

fn figure(record: &mut Record, metric: Metric) -> &mut f64 {
    &mut output(record).figures.iter_mut().find(|figure| figure.metric == metric).unwrap().value
}

fn files(record: &mut Record) -> &mut Files {
    record.files.as_mut().unwrap()
}

fn fault(text: &str) -> String {
    Snapshot::parse(text.as_bytes(), "a.snap").unwrap_err().to_string()
}

#[test]
fn a_version_1_snapshot_opens_however_it_was_checked_out() {
    let windows = format!("\u{feff}{}", VERSION_1.lines().map(|line| format!("{line} \r\n")).collect::<String>());
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for content in [VERSION_1.as_bytes(), windows.as_bytes(), &utf16] {
        let diff = Diff::between(&Snapshot::parse(content, "a.snap").unwrap(), &original());
        // Format 2 says more of outputs, and names the network. Every other line reads as it did.
        let changed: Vec<_> = diff.changes.iter().map(|change| change.name.as_str()).collect();
        assert_eq!(changed, ["network", "accuracy", "output logits"]);
        assert_eq!((diff.figures[0].before, diff.figures[0].changed), (Some(31.2), false));
    }
}

#[test]
fn noise_matches() {
    let edits: [Edit; 10] = [
        |a| a.ranges[1].range.max *= 1.015,
        |a| a.tensors[2].range = Some(Range::of(-1.1, 6.0)),
        |a| a.tensors[2].offset = Some(40),
        |a| a.nodes[0].own_db = Some(40.4),
        |a| *figure(a, Metric::Sqnr) -= 0.4,
        |a| *figure(a, Metric::Top1) -= 0.002,
        |a| *figure(a, Metric::Cosine) = 0.999_60,
        |a| (files(a).bytes, files(a).hash) = (110_100, "made on another CPU".into()),
        |a| a.raised[0].reason = "its own error was 9.9 dB".into(),
        |a| a.notes[0] = "Scaling 15 channels gained 2.9 dB (factor 1.3).".into(),
    ];
    for (index, edit) in edits.into_iter().enumerate() {
        assert!(edited(edit).matches(&original()) && original().matches(&edited(edit)), "edit {index}");
    }
}

#[test]
fn changes_do_not_match() {
    let edits: [Edit; 18] = [
        |a| files(a).inputs[0].hash.replace_range(63.., "x"),
        |a| a.settings[0].1 = "\"QAsymmS8\"".into(),
        |a| a.ranges[0].range.max = 2.700_001,
        |a| a.tensors[0].offset = Some(115),
        |a| a.ranges[1].range.max *= 1.04,
        |a| a.tensors[2].offset = Some(46),
        |a| a.tensors[1].scale = Some(Range::of(0.0045, 0.0045)),
        |a| a.tensors[1].storage = weights(4),
        |a| a.tensors[0].reason = "override.1".into(),
        |a| a.tensors[2].reason = "tied to 13".into(),
        |a| a.tensors.push(a.tensors[2].clone()),
        |a| a.nodes[0].own_db = Some(39.0),
        |a| a.raised[0].pin = a.raised[0].pin.replace("Float32", "QSymmS16"),
        |a| *figure(a, Metric::Sqnr) -= 0.9,
        |a| *figure(a, Metric::Top1) -= 0.005,
        |a| a.accuracy = None,
        |a| a.notes[0] = "Scaling 14 channels gained 6.1 dB (factor 1.25).".into(),
        |a| a.rewrites.clear(),
    ];
    for (index, edit) in edits.into_iter().enumerate() {
        assert!(!edited(edit).matches(&original()) && !original().matches(&edited(edit)), "edit {index}");
    }
}

#[test]
fn an_output_may_move_by_its_standard_error_and_by_two_after_gptq() {
    let matches = |gptq: bool, loss_db: f64| {
        let [earlier, later] = [0.0, loss_db].map(|loss_db| {
            let mut record = record();
            record.settings.push(("quantize.compensated-rounding".into(), gptq.to_string()));
            output(&mut record).figures[0] = Figure { metric: Metric::Sqnr, value: 31.0 - loss_db, uncertainty: 0.6 };
            Snapshot::of(&record).unwrap()
        });
        later.matches(&earlier)
    };
    assert_eq!([0.6, 0.8].map(|loss_db| matches(false, loss_db)), [true, false]);
    assert_eq!([1.1, 1.4].map(|loss_db| matches(true, loss_db)), [true, false]);
}

#[test]
fn a_rewrite_keeps_matching_lines_unless_the_inputs_changed() {
    let mut record = record();
    record.nodes[0].accumulated_db = Some(36.4);
    record.nodes[1].reason = "override.1".into();
    let changed_lines = |record: &Record| {
        let text = Snapshot::of(record).unwrap().text(Some(&original()));
        text.lines().zip(original().text(None).lines()).filter(|(a, b)| a != b).count()
    };
    assert_eq!(changed_lines(&record), 1);
    files(&mut record).inputs[0].hash = "other".into();
    assert_eq!(changed_lines(&record), 3);
}

#[test]
fn hostile_names_round_trip() {
    let names = ["", " ", "a b", "#", "[export]", "\"", "\\", "x=1", "a~b", "=======", "\n[export]\r", "\x1b[2J\u{9b}"];
    for name in names.into_iter().chain(["\u{202e}é名", "\u{a0}", "\u{2028}", r"\u0041", "<<<<<<< HEAD"]) {
        let mut record = record();
        output(&mut record).name = name.into();
        (record.nodes[0].name, record.nodes[0].op, record.nodes[0].reason) = (name.into(), name.into(), name.into());
        (record.raised[0].node, record.raised[0].pin, record.notes[0]) = (name.into(), name.into(), name.into());

        let text = Snapshot::of(&record).unwrap().text(None);
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{name:?}");
        let read = Snapshot::parse(text.as_bytes(), "a.snap").unwrap();
        let node = read.lines.iter().find(|line| line.section == Section::Nodes).unwrap();
        assert_eq!((node.name.as_str(), node.words().next()), (name, Some(name)));
        assert_eq!(read.text(None), text);
    }
}

#[test]
fn faults_are_named() {
    assert!(fault(&VERSION_1.replace("snapshot 1", "snapshot 3")).contains("format 3"));
    assert!(fault("").contains("a.snap is not a snapshot"));
    assert!(fault(&VERSION_1[..VERSION_1.find("[export]").unwrap()]).contains("ends before"));
    assert!(fault(&VERSION_1.replace("[inputs]", "<<<<<<< HEAD")).contains("line 4 is a merge conflict marker"));
    assert!(fault(&VERSION_1.replace("[refine]", "[inputs]")).contains("out of order"));
    assert!(fault(&VERSION_1.replace("\nconv ", "\n\"conv ")).contains("broken quoting"));
}

#[test]
fn no_mutation_causes_a_panic() {
    let pieces = ["\"", "\n", "~", "=", "..", "#", "\\", " ", "NaN", "inf", "1e999", "-", "é", "[notes]\n", "dB", "0"];
    let (mut random, original, mut opened) = (fastrand::Rng::with_seed(1), original(), 0);
    for _ in 0..1500 {
        let mut bytes = VERSION_1.as_bytes().to_vec();
        for _ in 0..random.usize(1..5) {
            let start = random.usize(..bytes.len());
            let end = (start + random.usize(..6)).min(bytes.len());
            bytes.splice(start..end, random.choice(pieces).unwrap().bytes());
        }
        if let Ok(mutant) = Snapshot::parse(&bytes, "a.snap") {
            let diff = Diff::between(&mutant, &original);
            assert_eq!(diff.changes.is_empty(), original.matches(&mutant));
            assert!(!diff.text(3).is_empty() && !diff.markdown(3).is_empty());
            assert!(Snapshot::parse(original.text(Some(&mutant)).as_bytes(), "a.snap").unwrap().matches(&original));
            opened += 1;
        }
    }
    assert!(opened > 500, "only {opened} mutants got past the parser");
}

#[test]
fn a_diff_puts_causes_and_decisions_before_measurements() {
    let later = edited(|a| {
        a.tensors[1].own_db = Some(40.0);
        a.tensors[2].own_db = Some(20.0);
        a.nodes[1].compute = Compute::Integer(Scheme::QAsymmU8);
        a.settings.push(("override.2.nodes".into(), "\"head\"".into()));
        *figure(a, Metric::Sqnr) = 20.0;
    });
    let diff = Diff::between(&original(), &later);
    let names: Vec<_> = diff.changes.iter().map(|change| change.name.as_str()).collect();
    assert_eq!(names, ["override.2.nodes", "output logits", "head", "features", "conv.weight"]);
    let markdown = diff.markdown(2);
    assert!(markdown.contains("| SQNR of `logits` | 31.2 dB | 20.0 dB | **-11.2 dB** |"), "{markdown}");
    assert!(markdown.contains("| node | `head` | `Float32` | `QAsymmU8` |") && markdown.contains("And 1 more change."));
}
