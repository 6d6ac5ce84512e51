//! What the cache reuses, and that it never changes a result.

use std::fs;

use crate::project::{Project, files_under};

fn was_cached(project: &Project, arguments: &[&str]) -> bool {
    let ran = project.quantline(&[&["run", "a.toml", "--json"], arguments].concat()).exits(0);
    ran.json()[0]["cached"].as_bool().unwrap()
}

#[test]
fn only_a_change_that_bears_on_the_result_repeats_work() {
    let project = Project::small();
    project.quantline(&["check", "a.toml"]).exits(1);
    assert!(was_cached(&project, &[]));
    assert!(was_cached(&project, &["--set", "export.path=b.onnx", "--set", "export.report=r.html"]));
    assert!(project.bytes("b.onnx") == project.bytes("out/a.onnx"));
    assert!(!was_cached(&project, &["--set", "quantize.granularity=tensor"]));
    project.disturb_weights("dense", 1);
    assert!(!was_cached(&project, &[]));
    project.write("samples.npz", Project::examples().bytes("fashion/evaluation.npz"));
    assert!(!was_cached(&project, &[]));
}

#[test]
fn no_cache_neither_reads_nor_writes() {
    let project = Project::small();
    assert!(!was_cached(&project, &["--no-cache"]) && !project.cache().exists());
    was_cached(&project, &[]);
    assert!(!was_cached(&project, &["--no-cache"]));
}

#[test]
fn any_damaged_entry_gives_the_same_files() {
    let project = Project::small();
    was_cached(&project, &[]);
    let expected = project.files();
    for (name, mut content) in files_under(&project.cache()) {
        *content.last_mut().unwrap() ^= 1;
        fs::write(project.cache().join(&name), content).unwrap();
        fs::remove_file(project.path("out/a.onnx")).unwrap();
        was_cached(&project, &[]);
        assert!(project.files() == expected, "{name}");
    }
    assert!(was_cached(&project, &[]));
}

#[test]
fn a_cache_that_cannot_keep_anything_is_no_failure() {
    let project = Project::small();
    for arguments in [["--cache-dir", "net.onnx/cache"], ["--cache-limit-mib", "0"]] {
        assert_eq!([was_cached(&project, &arguments), was_cached(&project, &arguments)], [false, false]);
    }
}
