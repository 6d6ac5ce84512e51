//! What the targets in `fuzz/` do with their bytes. An error is a right answer; a panic is not.

use std::path::Path;

use crate::cache::Cache;
use crate::data::{Dataset, Source};
use crate::error::Result;
use crate::format::{self, Encoded};
use crate::ir::{Builder, Network};
use crate::progress::Unwatched;
use crate::recipe::RecipeFile;
use crate::report::{diff::Diff, snapshot::Snapshot};
use crate::sample::{Sample, Samples};
use crate::settings::{Effort, Settings, Strategy};
use crate::stages::{self, Context};
use crate::tensor::{DType, Tensor};

/// Larger inputs would only slow the search down.
const LARGEST_INPUT: usize = 1024;

/// Reads an ONNX file, and quantizes it with and without a sample.
pub fn onnx(bytes: &[u8]) {
    _ = format::onnx::decode(bytes.to_vec().into(), None).map(quantize);
}

/// The same for a TFLite file.
pub fn tflite(bytes: &[u8]) {
    _ = format::tflite::decode(bytes.to_vec().into()).map(quantize);
}

/// Reads the bytes as a NumPy file, as a manifest, and as a manifest's tensor file.
pub fn tensors(bytes: &[u8]) {
    let mut builder = Builder::new(17);
    builder.input("x", DType::F32, &[1, 2, 3]);
    let (network, folder) = (builder.finish(&[]), tempfile::tempdir().expect("a temporary folder"));
    let write = |name: &str, bytes: &[u8]| {
        let path = folder.path().join(name);
        std::fs::write(&path, bytes).expect("a temporary file");
        Some(path)
    };
    let sources = [
        Source { arrays: write("given.npy", bytes), ..Source::default() },
        Source { manifest: write("given.csv", bytes), ..Source::default() },
        Source { manifest: write("passes.csv", b"0,0,given.npy"), ..Source::default() },
    ];
    for source in sources {
        _ = Dataset::open(&[source], "calibration", &network, &Default::default()).and_then(|samples| samples.get(0));
    }
}

/// Reads a snapshot, and compares it with an example in both directions.
pub fn snapshot(bytes: &[u8]) {
    let example = std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/version-1.snap"));
    let example = Snapshot::parse(&example.expect("the checkout has it"), "example").expect("it is sound");
    let Ok(given) = Snapshot::parse(bytes, "given") else { return };
    for (earlier, later) in [(&example, &given), (&given, &example)] {
        let diff = Diff::between(earlier, later);
        _ = (diff.text(8), diff.markdown(8), later.text(Some(earlier)));
    }
}

/// Reads the bytes as what a recipe holds behind its checksum, and builds the example network from that.
pub fn recipe(bytes: &[u8]) {
    _ = build_example(bytes);
}

fn build_example(content: &[u8]) -> Result<Encoded> {
    let file = RecipeFile::decode(&RecipeFile::wrap(content), "given", 0)?;
    let network = format::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("pipelines/fashion/fashion.onnx"))?;
    let artifact = stages::optimize_with(network, &Settings::default(), file.folded)?.build(file.recipe)?;
    format::encode(&artifact.network, "side")
}

fn small_sample(network: &Network) -> Option<Vec<Sample>> {
    let ramp = |&input: &_| {
        let value: &crate::ir::Value = &network[input];
        let shape: Vec<_> = value.shape.as_ref()?.iter().map(|size| size.fixed().unwrap_or(1)).collect();
        let within = |count: usize, size: &usize| count.checked_mul(*size).filter(|&count| count <= LARGEST_INPUT);
        let count = shape.iter().try_fold(1, within).filter(|&count| count > 0)?;
        Tensor::from_vec(shape, (0..count).map(|index| (index % 5) as f32 - 1.0).collect()).cast(value.dtype?)
    };
    let inputs = network.main().inputs.iter().map(ramp).collect::<Option<_>>()?;
    Some(vec![Sample { name: "ramp".to_owned(), graph: network.entries[0], inputs, label: None }])
}

fn quantize(network: Network) {
    crate::exec::hide_caught_panics();
    let sample = small_sample(&network);
    let mut settings = Settings::default();
    settings.accuracy.min_sqnr_db = Some(f64::NEG_INFINITY);
    settings.quantize.effort = Effort::Best;
    for calibration in [None].into_iter().chain(sample.as_ref().map(|sample| Some(sample as &dyn Samples))) {
        settings.refine.strategy = calibration.is_none().then_some(Strategy::Static);
        let context =
            Context { calibration, evaluation: None, metric: None, cache: &Cache::disabled(), progress: &Unwatched };
        _ = stages::optimize(network.clone(), &settings)
            .and_then(|optimized| stages::quantize(&stages::refine(optimized, context)?))
            .and_then(|artifact| format::encode(&artifact.network, "side"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_recipe_targets_seed_builds() {
        let frozen = RecipeFile::decode(include_bytes!("../tests/fixtures/version-1.recipe"), "frozen", 0).unwrap();
        assert!(build_example(&frozen.content()).is_ok() && build_example(&[]).is_err());
    }

    /// `fuzz/findings/TARGET/` holds the inputs that once crashed a target.
    #[test]
    fn findings_cause_no_panic() {
        let findings = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/findings");
        let targets = [
            ("onnx", onnx as fn(&[u8])),
            ("tflite", tflite),
            ("tensors", tensors),
            ("snapshot", snapshot),
            ("recipe", recipe),
        ];
        let mut tried = 0;
        for (name, target) in targets {
            for file in std::fs::read_dir(findings.join(name)).into_iter().flatten() {
                let file = file.unwrap().path();
                println!("{}", file.display());
                target(&std::fs::read(file).unwrap());
                tried += 1;
            }
        }
        assert!(tried > 0);
    }
}
