//! The example pipelines, against their snapshots.
//!
//! insta keeps a binary snapshot's content in a file of its own, `snapshots/NAME.snap.txt`, and each
//! pipeline names that file as its snapshot. `run` leaves it untouched while it matches within the
//! tolerances, so these tests pass on any CPU. `quantline run pipelines/*.toml` accepts a change.

use std::fs;
use std::path::Path;

use crate::project::{Project, files_under};

/// The names of the pipelines at the top of `pipelines/`.
fn examples(project: &Project) -> Vec<String> {
    let names = project.files().into_keys().filter(|file| !file.contains('/'));
    names.filter_map(|file| Some(file.strip_suffix(".toml")?.to_owned())).collect()
}

#[test]
fn every_example_matches_its_snapshot() {
    let (project, snapshots) = (Project::examples(), Path::new(env!("CARGO_MANIFEST_DIR")).join("snapshots"));
    let (names, before) = (examples(&project), project.files());
    for name in &names {
        let (pipeline, snapshot) = (format!("{name}.toml"), format!("../snapshots/{name}.snap.txt"));
        project.write(&snapshot, fs::read(snapshots.join(&snapshot)).unwrap_or_default());
        let check = project.quantline(&["check", &pipeline]);
        // insta shows no diff of a binary snapshot. The test harness shows this one on failure.
        println!("{}{}", check.stdout, check.stderr);
        project.quantline(&["run", &pipeline]).exits(0);
        insta::with_settings!({ snapshot_path => &snapshots, prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_binary_snapshot!(format!("{name}.txt").as_str(), project.bytes(&snapshot));
        });
    }

    let written: Vec<_> = project.files().into_keys().filter(|file| !before.contains_key(file)).collect();
    assert!(written.iter().all(|file| file.starts_with("out/")), "git would see some of {written:?}");

    let recorded = files_under(&snapshots).into_keys().filter(|file| file.ends_with(".snap.txt"));
    let mut expected: Vec<_> = names.iter().map(|name| format!("{name}.snap.txt")).collect();
    expected.sort();
    assert_eq!(recorded.collect::<Vec<_>>(), expected, "each example has one snapshot");
}
