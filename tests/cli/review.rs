//! Snapshots as a team uses them: `check`, `diff` and the report.

use crate::project::{Project, SMALL_PIPELINE};

const FLOAT_HEAD: &str = r#"override=[{ op = "Gemm", scheme = "Float32" }]"#;

fn recorded() -> Project {
    let project = Project::small();
    project.quantline(&["run", "a.toml"]).exits(0);
    project
}

#[test]
fn a_missing_snapshot_is_a_finding_and_check_writes_nothing() {
    let project = Project::small();
    let earlier = project.files();
    project.quantline(&["check", "a.toml"]).exits(1).complains("a.snap is missing").complains("quantline run a.toml");
    assert!(project.files() == earlier && !project.path("out").exists());
}

#[test]
fn a_snapshot_that_matches_is_left_as_it_was_checked_out() {
    let project = recorded();
    let checked_out = format!("\u{feff}{}", project.read("a.snap").replace('\n', "\r\n"));
    project.write("a.snap", &checked_out);
    project.quantline(&["check", "a.toml"]).exits(0).prints("the snapshot matches");
    project.quantline(&["run", "a.toml"]).exits(0).prints("a.snap (unchanged)");
    assert_eq!(project.read("a.snap"), checked_out);
}

#[test]
fn other_weights_data_or_overrides_fail_the_check() {
    let project = recorded();
    let ran = project.quantline(&["check", "a.toml", "--set", FLOAT_HEAD]).exits(1).prints("→ Float32");
    assert!(ran.stdout.find("SQNR") < ran.stdout.find("+ setting") && ran.stdout.lines().count() < 30);

    let other_samples = Project::examples().bytes("fashion/evaluation.npz");
    project.write("other.npz", other_samples);
    let other_data = r#"calibration=[{ arrays = "other.npz" }]"#;
    project.quantline(&["check", "a.toml", "--set", other_data]).exits(1).prints("calibration  content");

    project.disturb_weights("dense", 1);
    project.quantline(&["check", "a.toml"]).exits(1).prints("network  content");
}

#[test]
fn other_kernels_and_other_last_bits_pass_at_every_effort() {
    for effort in ["fast", "balanced", "best"] {
        let project = Project::small();
        project.patch("a.toml", "fast", effort).quantline(&["run", "a.toml"]).exits(0);
        project.quantline(&["check", "a.toml", "--no-cache", "--avx2"]).exits(0);
        // This disturbs every activation, as another CPU would, and so only the hash may differ.
        project.disturb_weights("stem.conv", 144);
        let checked = project.quantline(&["check", "a.toml", "--json"]).exits(1).json();
        let changes = checked[0]["diff"]["changes"].as_array().unwrap();
        assert!(changes.len() == 1 && changes[0]["name"] == "network", "{effort}: {changes:#?}");
    }
}

#[test]
fn a_target_file_counts_by_its_content() {
    let project = Project::small();
    project.write("own.toml", "extends = \"onnxruntime\"\n");
    let with_target = |command| project.quantline(&[command, "a.toml", "--set", "quantize.target=own.toml"]);
    with_target("run").exits(0);
    project.patch("own.toml", "\n", "\r\n");
    with_target("check").exits(0);
    project.patch("own.toml", "onnxruntime", "openvino");
    with_target("check").exits(1).prints("target  content");
    assert!(!project.read("a.snap").contains(project.path("").to_str().unwrap()));
}

#[test]
fn one_override_changes_few_lines_and_diff_tells_which() {
    let project = recorded();
    let before = project.read("a.snap");
    project.write("before.snap", &before);
    project.quantline(&["diff", "before.snap", "a.snap"]).exits(0).prints("match");
    project.quantline(&["run", "a.toml", "--set", FLOAT_HEAD]).exits(0);
    let after = project.read("a.snap");
    let new_lines = after.lines().filter(|line| !before.lines().any(|old| old == *line)).count();
    assert!((1..=12).contains(&new_lines), "{new_lines} new lines in\n{after}");

    let diff = |format| project.quantline(&["diff", "before.snap", "a.snap", format]).exits(1);
    diff("--markdown").prints("| SQNR of `probabilities` |").prints("| size |").prints("| node | `/dense/Gemm` |");
    assert_eq!(diff("--json").json()["changes"][0]["section"], "settings");
}

#[test]
fn check_goes_through_every_pipeline_and_exits_with_the_worst() {
    let project = recorded();
    project.write("b.toml", SMALL_PIPELINE.replace("fast", "balanced")).write("b.snap", project.bytes("a.snap"));
    project.write("c.toml", "network = 1");
    project.quantline(&["check", "b.toml", "a.toml"]).exits(1).prints("1 of 2 pipelines passed");
    let ran = project.quantline(&["check", "c.toml", "b.toml", "a.toml"]).exits(2).prints("c.toml: could not run");
    ran.prints("b.toml: the snapshot would change").prints("a.toml: the snapshot matches");
}

#[test]
fn run_repairs_a_damaged_snapshot_but_leaves_a_newer_one() {
    let project = recorded();
    let whole = project.read("a.snap");
    project.patch("a.snap", "[refine]", "<<<<<<< HEAD");
    project.quantline(&["check", "a.toml"]).exits(1).complains("merge conflict");
    project.quantline(&["diff", "a.snap", "a.snap"]).exits(2).complains("a.snap is damaged");
    project.quantline(&["run", "a.toml"]).exits(0);
    assert_eq!(project.read("a.snap"), whole);

    project.patch("a.snap", "snapshot 2", "snapshot 3");
    for command in ["check", "run"] {
        project.quantline(&[command, "a.toml"]).exits(2).complains("newer quantline");
    }
    assert!(project.read("a.snap").starts_with("quantline snapshot 3"));
}

#[test]
fn names_in_the_report_stay_text() {
    let project = Project::small();
    project.patch("net.onnx", "/depthwise/conv", "\"><img src=x>&'");
    project.quantline(&["run", "a.toml", "--set", "export.report=out/r.html"]).exits(0).prints("r.html");
    let page = project.read("out/r.html");
    assert!(page.contains("&quot;&gt;&lt;img src=x&gt;&amp;") && !page.contains("<img"));
}

#[test]
fn a_snapshot_names_an_override_as_set_does() {
    let project = Project::small();
    project.quantline(&["run", "a.toml", "--set", FLOAT_HEAD]).exits(0);
    let snapshot = project.read("a.snap");
    assert!(snapshot.contains("# override.0\n"), "{snapshot}");
    let sets = snapshot.lines().filter(|line| line.starts_with("override.")).flat_map(|line| ["--set", line]);
    project.quantline(&["check", "a.toml"].into_iter().chain(sets).collect::<Vec<_>>()).exits(0);

    let format_1 = snapshot.replace("snapshot 2", "snapshot 1").replace("# override.0", "# override 1");
    project.write("old.snap", format_1.replace("override.0", "override.1"));
    project.quantline(&["diff", "old.snap", "a.snap"]).exits(0);
}

#[test]
fn a_printed_override_can_be_pasted_whatever_the_name_holds() {
    let project = Project::small();
    project.patch("net.onnx", "/conv/", "\t\n\"\\\x7f/").patch("net.onnx", "/dense/", "/\r\n\t'\x1b/");
    project.write("a.toml", format!("{SMALL_PIPELINE}accuracy.min-sqnr-db = 45\n"));
    let printed = project.quantline(&["run", "a.toml", "--all"]).exits(0).stdout;
    let is_of_override = |line: &&str| line.starts_with("[[") || line.split(' ').nth(1) == Some("=");
    let pasted = printed.lines().map(str::trim).filter(is_of_override).collect::<Vec<_>>().join("\n");
    assert!(pasted.contains(r"\t\n"), "{printed}");
    project.write("a.toml", project.read("a.toml") + &pasted);
    assert_eq!(project.quantline(&["run", "a.toml", "--json"]).exits(0).json()[0]["raised"], serde_json::json!([]));
    project.quantline(&["check", "a.toml"]).exits(0);
}
