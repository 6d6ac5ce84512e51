//! The recipe: `build` without samples, and what `run` and `check` do with it.

use std::fs;
use std::io::Read;

use flate2::read::{DeflateDecoder, DeflateEncoder};

use crate::project::{Project, SMALL_PIPELINE};

const HEADER: &[u8] = b"quantline recipe 1\n\0";
const PER_TENSOR: &str = "quantize.granularity=tensor";

fn recorded() -> Project {
    let project = Project::small();
    project.quantline(&["run", "a.toml"]).exits(0);
    project
}

/// What a fresh checkout of a recorded project has.
fn without_samples() -> Project {
    let project = recorded();
    ["samples.npz", "out/a.onnx"].iter().for_each(|name| fs::remove_file(project.path(name)).unwrap());
    project
}

/// Asserts that `build` fails and writes nothing, and that a check without samples finds the same fault.
#[track_caller]
fn assert_refused(project: &Project, arguments: &[&str], cause: &str) {
    let earlier = project.files();
    project.quantline(&[&["build", "a.toml"], arguments].concat()).exits(2).complains(cause);
    project.quantline(&[&["check", "a.toml", "--no-samples"], arguments].concat()).exits(1).complains(cause);
    assert!(project.files() == earlier);
}

/// Until format 1 is released, `quantline run tests/fixtures/version-1.toml` records the recipe anew.
#[test]
fn a_frozen_recipe_of_format_1_gives_the_network_whose_hash_it_holds() {
    let (project, pipeline) = (Project::empty(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/version-1.toml"));
    let export = format!("export.path={}", project.path("frozen.onnx").display());
    let built = project.quantline(&["build", pipeline, "--set", &export, "--json"]).exits(0).json();
    assert!(fs::read(built[0]["recipe"].as_str().unwrap()).unwrap().starts_with(HEADER));
    assert_eq!(built[0]["bytes"]["after"], project.bytes("frozen.onnx").len());
}

#[test]
fn a_recipe_is_small_beside_its_network() {
    for (effort, most) in [("balanced", 0.1), ("best", 0.5)] {
        let project = Project::small();
        project.patch("a.toml", "fast", effort).quantline(&["run", "a.toml"]).exits(0);
        let share = project.bytes("a.recipe").len() as f64 / project.bytes("out/a.onnx").len() as f64;
        assert!(share <= most, "{effort}: {share}");
    }
}

#[test]
fn another_network_or_other_settings_are_named() {
    let project = without_samples();
    assert_refused(&project, &["--set", PER_TENSOR], "`quantize.granularity` was \"channel\" and is \"tensor\"");
    assert_refused(&project, &["--set", "accuracy.min-sqnr-db=30"], "`accuracy.min-sqnr-db` was not set");
    assert_refused(
        &project,
        &["--set", "calibration.0.inputs={ images = \"other\" }"],
        "`calibration.0.inputs.images`",
    );
    // Where the samples lie is no part of the result.
    project.quantline(&["build", "a.toml", "--set", "calibration.0.arrays=moved.npz"]).exits(0);
    project.disturb_weights("dense", 1);
    assert_refused(&project, &[], "another float network");
}

#[test]
fn damage_is_named_and_a_run_repairs_it() {
    let project = recorded();
    let whole = project.bytes("a.recipe");
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 4;
    let cases = [
        (&flipped[..], "checksum"),
        (&whole[..whole.len() - 1], "checksum"),
        (b"", "does not begin as a recipe"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ];
    for (content, cause) in cases {
        assert_refused(project.write("a.recipe", content), &[], cause);
        project.quantline(&["check", "a.toml"]).exits(1).complains("a.recipe is damaged");
        project.quantline(&["run", "a.toml"]).exits(0);
        assert!(project.bytes("a.recipe") == whole);
    }
}

#[test]
fn a_newer_recipe_is_neither_judged_nor_overwritten() {
    let project = recorded();
    let earlier = project.patch("a.recipe", "quantline recipe 1", "quantline recipe 2").files();
    for command in ["run", "build", "check"] {
        project.quantline(&[command, "a.toml"]).exits(2).complains("newer quantline");
    }
    assert!(project.files() == earlier);
}

/// The word after `blake3=` on the last line of the snapshot that starts with `name`.
fn recorded_hash(project: &Project, name: &str) -> String {
    let snapshot = project.read("a.snap");
    let line = snapshot.lines().rfind(|line| line.starts_with(name)).unwrap();
    line.split_once("blake3=").unwrap().1[..64].to_owned()
}

/// One project as two CPUs would record it. Dividing the pixels stands in for their arithmetic.
fn on_two_cpus(divisors: [&str; 2]) -> [Project; 2] {
    let [own, other] = divisors.map(|divide| {
        let project = Project::examples();
        let samples = r#"images = "fashion/pictures", divide = 1 }]
            evaluation = [{ arrays = "fashion/evaluation.npz""#;
        project.write("a.toml", SMALL_PIPELINE).patch("a.toml", "net.onnx", "fashion/fashion.onnx");
        project.patch("a.toml", r#"arrays = "samples.npz""#, samples);
        project.write("a.toml", project.read("a.toml") + "accuracy.min-sqnr-db = -inf");
        project.quantline(&["run", "a.toml", "--set", &format!("calibration.0.divide={divide}")]).exits(0);
        project.patch("a.toml", "divide = 1", format!("divide = {}", divisors[0]));
        project
    });
    // Both read the same samples.
    let [right, wrong] = [&own, &other].map(|project| recorded_hash(project, "calibration"));
    let (recipe, mut content) = (other.bytes("a.recipe"), Vec::new());
    DeflateDecoder::new(&recipe[HEADER.len() + blake3::OUT_LEN..]).read_to_end(&mut content).unwrap();
    let content = other.write("a.recipe", content).patch("a.recipe", &wrong, &right).bytes("a.recipe");
    let mut deflated = Vec::new();
    DeflateEncoder::new(&content[..], Default::default()).read_to_end(&mut deflated).unwrap();
    other.write("a.recipe", [HEADER, blake3::hash(&deflated).as_bytes(), &deflated].concat());
    other.patch("a.snap", &wrong, &right);
    [own, other]
}

#[test]
fn run_keeps_a_recipe_whose_snapshot_matches_and_writes_its_network() {
    let [own, other] = on_two_cpus(["1.000001", "1.000002"]);
    let (network, snapshot) = (other.bytes("out/a.onnx"), other.read("a.snap"));
    assert!(network != own.bytes("out/a.onnx"));
    other.quantline(&["check", "a.toml"]).exits(0);
    fs::remove_file(other.path("out/a.onnx")).unwrap();
    other.quantline(&["run", "a.toml"]).exits(0);
    assert!(other.bytes("out/a.onnx") == network && other.read("a.snap") == snapshot);
    other.quantline(&["run", "a.toml"]).exits(0).prints("a.recipe (unchanged)");
    other.quantline(&["run", "a.toml", "--set", PER_TENSOR]).exits(0);
    assert!(other.bytes("out/a.onnx") != network);
}

#[test]
fn a_recipe_with_other_scales_is_not_kept_although_the_snapshot_has_its_hash() {
    let [own, other] = on_two_cpus(["1", "2"]);
    let network = own.bytes("out/a.onnx");
    fs::remove_file(own.path("out/a.onnx")).unwrap();
    own.patch("a.snap", recorded_hash(&own, "network"), recorded_hash(&other, "network"));
    own.write("a.recipe", other.bytes("a.recipe"));
    own.quantline(&["check", "a.toml"]).exits(1).complains("another network");
    own.quantline(&["run", "a.toml"]).exits(0);
    assert!(own.bytes("out/a.onnx") == network);
}

#[test]
fn check_finds_an_exported_network_that_is_not_the_recipes() {
    let project = recorded();
    let whole = project.bytes("out/a.onnx");
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for check in [&["check", "a.toml"][..], &["check", "a.toml", "--no-samples"]] {
        for junk in [&b"junk"[..], &flipped] {
            project.write("out/a.onnx", junk).quantline(check).exits(1).complains("quantline build a.toml");
        }
        project.quantline(&["build", "a.toml"]).exits(0);
        assert!(project.bytes("out/a.onnx") == whole);
        project.quantline(check).exits(0);
        fs::remove_file(project.path("out/a.onnx")).unwrap();
        project.quantline(check).exits(0);
    }
}

#[test]
fn without_samples_check_still_ties_the_snapshot_to_the_recipe() {
    let (project, other) = (without_samples(), Project::small());
    let (check, snapshot) = (["check", "a.toml", "--no-samples"], project.read("a.snap"));
    project.quantline(&["check", "a.toml"]).exits(2).complains("samples.npz");
    project.quantline(&check).exits(0);
    project.patch("a.snap", "int8/channel", "int4/channel").quantline(&check).exits(1).prints("int4/channel");

    other.quantline(&["run", "a.toml", "--set", PER_TENSOR]).exits(0);
    project.write("a.snap", other.bytes("a.snap")).quantline(&check).exits(1).complains("another network");
    fs::remove_file(project.path("a.snap")).unwrap();
    project.quantline(&check).exits(1).complains("a.snap is missing");
    project.write("a.snap", snapshot).quantline(&check).exits(0);
}

#[test]
fn a_project_with_a_snapshot_of_format_1_is_told_to_run_once() {
    let (project, old) = (Project::small(), include_str!("../fixtures/version-1.snap"));
    project.write("a.snap", old).write("old.snap", old);
    project.quantline(&["check", "a.toml"]).exits(1).complains("`quantline run a.toml` once");
    assert_refused(&project, &[], "`quantline run a.toml` once");
    project.quantline(&["run", "a.toml"]).exits(0);
    project.quantline(&["check", "a.toml"]).exits(0);
    project.quantline(&["diff", "old.snap", "a.snap"]).exits(1).prints("differ");
}
