//! Layers, paths and places. The wording of messages is pinned by the command-line tests.

use std::fs;

use miette::Diagnostic;

use super::shape::ROOT;
use super::*;
use crate::data::tests::mutated;
use crate::scheme::Scheme;
use crate::settings::{Effort, InputId, Method};

const SMALLEST: &str = "[network]\npath = 'net.onnx'\n[export]\npath = 'out.onnx'\n";
const BASE: &str = r#"
[network]
path = "../net.onnx"
[[calibration]]
images = "photos/*.jpg"
crop = 224
[[evaluation]]
images = 'held\out'
labels = "labels.csv"
[quantize]
target = "board.toml"
scheme = "qsymms8"
effort = "FAST"
[[override]]
op = "Softmax"
scheme = "Float32"
"#;
const OWN: &str = r#"
extends = "team/base.toml"
[[calibration]]
arrays = "a.npz"
[quantize]
effort = "best"
[[override]]
input = 0
range = [-1, 2.5]
[accuracy]
min-sqnr-db = -inf
[export]
path = "out/net.onnx"
"#;

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::create_dir(folder.path("team")).unwrap();
        for (name, content) in [("net.onnx", ""), ("team/base.toml", BASE)] {
            fs::write(folder.path(name), content).unwrap();
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn load(&self, content: impl AsRef<[u8]>, sets: &[&str]) -> Result<Pipeline> {
        fs::write(self.path("own.toml"), content).unwrap();
        Pipeline::load(&self.path("own.toml"), &sets.iter().map(|set| set.to_string()).collect::<Vec<_>>())
    }
}

/// The name of the file that an error points into, and the text that it points at.
fn place(error: &Error) -> Option<(String, String)> {
    let span = *error.labels()?.next()?.inner();
    let contents = error.source_code()?.read_span(&span, 0, 0).unwrap();
    let name = Path::new(contents.name()?).file_name()?.to_string_lossy().into_owned();
    Some((name, String::from_utf8_lossy(contents.data()).into_owned()))
}

#[test]
fn later_layers_win_and_overrides_add_up() {
    let pipeline = Folder::new().load(OWN, &["refine.method=MinMax", "override.2.nodes=/head/*"]).unwrap();
    let Settings { quantize, refine, overrides, accuracy, .. } = &pipeline.settings;
    assert_eq!((quantize.scheme, quantize.effort, quantize.weight_bits), (Some(Scheme::QSymmS8), Effort::Best, 8));
    assert_eq!((refine.method, accuracy.min_sqnr_db), (Some(Method::MinMax), Some(f64::NEG_INFINITY)));
    assert_eq!((overrides[0].op.as_deref(), overrides[2].nodes.as_deref()), (Some("Softmax"), Some("/head/*")));
    assert_eq!((&overrides[1].input, overrides[1].range), (&Some(InputId::Binding(0)), Some([-1.0, 2.5])));
    assert_eq!((pipeline.calibration.len(), pipeline.calibration[0].crop, pipeline.evaluation.len()), (1, None, 1));
    assert_eq!(Folder::new().load(SMALLEST, &[]).unwrap().settings, Settings::default());
}

#[test]
fn a_path_starts_where_it_was_written() {
    let folder = Folder::new();
    let pipeline = folder.load(OWN, &["evaluation.0.crop=192", "export.report=r.html"]).unwrap();
    assert_eq!(pipeline.files(), [folder.path("team/base.toml"), folder.path("own.toml")]);
    assert_eq!(pipeline.network, folder.path("team/../net.onnx"));
    assert_eq!(pipeline.settings.quantize.target, Some(folder.path("team/board.toml")));
    assert_eq!(pipeline.calibration[0].arrays, Some(folder.path("a.npz")));
    assert_eq!(pipeline.evaluation[0].images, Some(folder.path("team/held/out")));
    assert_eq!(pipeline.evaluation[0].label_file(), Some(&*folder.path("team/labels.csv")));
    let (path, snapshot) = (folder.path("out/net.onnx"), folder.path("own.snap"));
    assert_eq!(
        pipeline.export,
        Export { path, snapshot, recipe: folder.path("own.recipe"), report: Some("r.html".into()) }
    );

    let pipeline = folder.load(OWN, &["evaluation.0.labels=l.csv", "quantize.target=qnn"]).unwrap();
    assert_eq!(pipeline.evaluation[0].label_file(), Some(Path::new("l.csv")));
    assert_eq!(pipeline.settings.quantize.target, Some("qnn".into()));
}

#[test]
fn a_set_needs_no_quotes_and_equals_the_same_key_in_the_file() {
    let cases = [
        ("quantize.preserve-type=False", "[quantize]\npreserve-type = false"),
        ("quantize.scheme = \"Float16\"", "[quantize]\nscheme = 'float16'"),
        ("accuracy.min-sqnr-db=-inf", "[accuracy]\nmin-sqnr-db = -inf"),
        ("refine.percentile=99", "[refine]\npercentile = 99.0"),
        ("override.0.tensors=191", "[[override]]\ntensors = '191'"),
        ("override.0.nodes=a=b", "[[override]]\nnodes = 'a=b'"),
        ("override.0.input=1", "[[override]]\ninput = 1"),
        ("override.0.input='1'", "[[override]]\ninput = '1'"),
        ("override.0.range=[0,1]", "[[override]]\nrange = [0, 1]"),
        ("override.0.range=-1,1", "[[override]]\nrange = [-1, 1]"),
        ("override.0={ op = 'Add' }", "[[override]]\nop = 'Add'"),
    ];
    let folder = Folder::new();
    for (set, lines) in cases {
        let written = folder.load(format!("{SMALLEST}{lines}"), &[]).unwrap().settings;
        assert_ne!(written, Settings::default());
        assert_eq!(folder.load(SMALLEST, &[set]).unwrap().settings, written, "{set}");
    }
    let pipeline = folder.load(OWN, &["calibration.0.inputs.input.1=x", "evaluation=[]"]).unwrap();
    assert_eq!((&*pipeline.calibration[0].inputs.as_ref().unwrap()["input.1"], pipeline.evaluation.len()), ("x", 0));
}

#[test]
fn a_blamed_key_is_found_in_the_layer_that_holds() {
    let folder = Folder::new();
    let pipeline = folder.load(OWN, &["override.1.scheme=Float16"]).unwrap();
    let cases = [
        ("override.0.op", "base.toml", "\"Softmax\""),
        ("override.1.range", "own.toml", "[-1, 2.5]"),
        ("override.1.scheme", "command line", "Float16"),
        ("override.1.nodes", "own.toml", "[[override]]"),
        ("quantize.scheme", "base.toml", "\"qsymms8\""),
        ("quantize.effort", "own.toml", "\"best\""),
        ("calibration.0.crop", "own.toml", "[[calibration]]"),
    ];
    for (key, file, text) in cases {
        assert_eq!(place(&pipeline.locate(Error::new("bad").at_key(key))), Some((file.into(), text.into())), "{key}");
    }
    let unwritten = pipeline.locate(Error::new("bad").at_key("refine.strategy"));
    assert_eq!(unwritten.to_string(), format!("{}: bad", folder.path("own.toml").display()));
}

#[test]
fn line_endings_and_a_byte_order_mark_change_nothing() {
    let folder = Folder::new();
    let saved = format!("\u{feff}{}", OWN.replace('\n', "\r\n"));
    assert_eq!(folder.load(&saved, &[]).unwrap().settings, folder.load(OWN, &[]).unwrap().settings);
    assert_eq!(place(&folder.load(saved.replace("range", "rnage"), &[]).unwrap_err()).unwrap().1, "rnage");
}

#[test]
fn extends_goes_as_deep_as_its_limit() {
    let folder = Folder::new();
    fs::write(folder.path("1.toml"), SMALLEST).unwrap();
    for depth in 2..=layer::MAX_EXTENDS + 1 {
        fs::write(folder.path(&format!("{depth}.toml")), format!("extends = '{}.toml'", depth - 1)).unwrap();
    }
    let load = |depth: usize| folder.load(format!("extends = '{depth}.toml'"), &[]);
    assert_eq!(load(layer::MAX_EXTENDS).unwrap().files().len(), layer::MAX_EXTENDS + 1);
    assert!(load(layer::MAX_EXTENDS + 1).unwrap_err().to_string().contains("deeper than the limit"));
}

#[test]
fn damaged_text_causes_no_panic_and_every_error_can_be_shown() {
    let folder = Folder::new();
    let mut random = fastrand::Rng::with_seed(11);
    let mut placed = 0;
    for round in 0..1500 {
        let set = String::from_utf8_lossy(&mutated(b"evaluation.0.resize=[256, 300]", &mut random)).into_owned();
        let loaded = match round % 3 {
            0 => folder.load(OWN, &[&set]),
            _ => folder.load(mutated(OWN.as_bytes(), &mut random), &[]),
        };
        placed += usize::from(loaded.err().and_then(|error| place(&error)).is_some());
    }
    assert!(placed > 750, "{placed}");
}

fn manual(page: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(page)).unwrap().replace("\r\n", "\n")
}

#[test]
fn the_checked_in_schema_is_current() {
    assert!(manual("pipeline.schema.json") == schema(), "run `quantline schema > docs/pipeline.schema.json`");
}

#[test]
fn the_reference_names_every_key() {
    let page = manual("pipeline.md");
    for (key, _) in ROOT.keys().iter().flat_map(|(_, table)| table.keys()) {
        assert!(page.contains(&format!("`{key}`")), "docs/pipeline.md lacks `{key}`");
    }
}
