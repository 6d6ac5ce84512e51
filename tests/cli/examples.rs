//! The example pipelines, against their snapshots and recipes.
//!
//! insta keeps a binary snapshot's content in a file of its own, `snapshots/NAME.snap.txt`, and each
//! pipeline names that file as its snapshot. `run` leaves it and the recipe beside it untouched while it matches
//! within the tolerances, so these tests pass on any CPU. `quantline run pipelines/*.toml` accepts a change.

use std::fs;
use std::path::Path;

use crate::project::{Project, files_under};

const SNAPSHOTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots");

/// The names of the pipelines at the top of `pipelines/`.
fn examples(project: &Project) -> Vec<String> {
    let names = project.files().into_keys().filter(|file| !file.contains('/'));
    names.filter_map(|file| Some(file.strip_suffix(".toml")?.to_owned())).collect()
}

/// The examples, with the snapshots and recipes that are committed.
fn checkout() -> Project {
    let project = Project::examples();
    for (name, content) in files_under(Path::new(SNAPSHOTS)) {
        project.write(&format!("../snapshots/{name}"), content);
    }
    project
}

fn remove_samples(project: &Project) {
    let is_network = |name: &str| name.ends_with(".onnx") || name.ends_with(".tflite");
    for name in project.files().into_keys().filter(|name| name.starts_with("fashion/") && !is_network(name)) {
        fs::remove_file(project.path(&name)).unwrap();
    }
}

#[test]
fn every_example_matches_its_snapshot() {
    let project = checkout();
    let (names, before) = (examples(&project), project.files());
    for name in &names {
        let (pipeline, snapshot) = (format!("{name}.toml"), format!("../snapshots/{name}.snap.txt"));
        let check = project.quantline(&["check", &pipeline]);
        // insta shows no diff of a binary snapshot. The test harness shows this one on failure.
        println!("{}{}", check.stdout, check.stderr);
        project.quantline(&["run", &pipeline]).exits(0);
        insta::with_settings!({ snapshot_path => SNAPSHOTS, prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_binary_snapshot!(format!("{name}.txt").as_str(), project.bytes(&snapshot));
        });
        check.exits(0);
    }

    let written: Vec<_> = project.files().into_keys().filter(|file| !before.contains_key(file)).collect();
    assert!(written.iter().all(|file| file.starts_with("out/")), "git would see some of {written:?}");

    for ending in [".snap.txt", ".snap.recipe"] {
        let recorded = files_under(Path::new(SNAPSHOTS)).into_keys().filter(|file| file.ends_with(ending));
        let mut expected: Vec<_> = names.iter().map(|name| format!("{name}{ending}")).collect();
        expected.sort();
        assert_eq!(recorded.collect::<Vec<_>>(), expected, "each example has one snapshot and one recipe");
    }
}

#[test]
fn every_committed_recipe_gives_the_network_of_its_snapshot() {
    let project = checkout();
    remove_samples(&project);
    for name in examples(&project) {
        project.quantline(&["build", &format!("{name}.toml")]).exits(0);
        project.quantline(&["check", &format!("{name}.toml"), "--no-samples"]).exits(0);
    }
}

#[test]
fn without_samples_build_gives_the_bytes_that_run_gave() {
    let project = Project::examples();
    let run = |name| {
        let pipeline = format!("{name}.toml");
        let ran = project.quantline(&["run", &pipeline, "--json"]).exits(0).json();
        (pipeline, ran[0]["network"].as_str().unwrap().to_owned())
    };
    let written: Vec<_> = examples(&project).into_iter().map(run).collect();
    remove_samples(&project);
    for (pipeline, network) in written {
        let expected = project.bytes(&network);
        for options in [&[][..], &["--avx2", "--no-cache"]] {
            fs::remove_file(project.path(&network)).unwrap();
            project.quantline(&[&["build", &pipeline], options].concat()).exits(0);
            assert!(project.bytes(&network) == expected, "{pipeline} {options:?}");
        }
        project.quantline(&["check", &pipeline, "--no-samples"]).exits(0);
    }
}
