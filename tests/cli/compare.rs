//! Choosing among candidates: `compare`, and the search's log and bounds.

use crate::project::{Project, SMALL_PIPELINE};

/// `a.toml`, and `b.toml` with 4-bit weights. Both would write one network.
fn candidates() -> Project {
    let project = Project::small();
    let four_bits = "quantize.weight-bits = 4\nquantize.activations = 'float'\naccuracy.min-sqnr-db = -inf";
    project.write("b.toml", format!("{SMALL_PIPELINE}{four_bits}"));
    project
}

#[test]
fn pipelines_are_compared_by_what_run_would_give_and_nothing_is_written() {
    let project = candidates();
    let earlier = project.files();
    let compared = project.quantline(&["compare", "a.toml", "b.toml", "--json"]).exits(0).json();
    assert!(project.files() == earlier);
    for (candidate, file) in compared["candidates"].as_array().unwrap().iter().zip(["a.toml", "b.toml"]) {
        let ran = &project.quantline(&["run", file, "--json"]).exits(0).json()[0];
        assert_eq!((&candidate["name"], &candidate["bytes"]), (&ran["pipeline"], &ran["bytes"]["after"]));
        let [shown, measured] = [candidate, &ran["accuracy"]].map(|one| one["outputs"][0]["sqnr_db"].as_f64().unwrap());
        assert!((shown - measured).abs() <= 0.05, "{shown} {measured}");
    }
}

#[test]
fn recorded_results_serve_without_the_samples_until_the_pipeline_changes() {
    let project = candidates();
    ["a.toml", "b.toml"].iter().for_each(|file| _ = project.quantline(&["run", file]).exits(0));
    let table = |files: [&str; 2]| project.quantline(&["compare", files[0], files[1]]).exits(0).stdout;
    let of_snapshots = table(["a.snap", "b.snap"]);
    let cells = |label| of_snapshots.lines().find_map(|line| line.strip_prefix(label)).unwrap().split_whitespace();
    assert!(cells("quantize.weight-bits").eq(["8", "4"]) && cells("SQNR, probabilities").count() == 4);

    project.write("samples.npz", Project::examples().bytes("fashion/evaluation.npz"));
    assert!(table(["a.toml", "b.snap"]).contains("Different samples judged them"));
    std::fs::remove_file(project.path("samples.npz")).unwrap();
    assert_eq!(table(["a.toml", "b.toml"]).replace(".toml", ".snap"), of_snapshots);
    project.patch("b.toml", "= 4", "= 8");
    project
        .quantline(&["compare", "a.toml", "b.toml"])
        .exits(2)
        .prints("a.toml")
        .complains("samples.npz does not exist");
}

#[test]
fn a_refused_candidate_is_marked_and_names_stay_text_in_markdown() {
    let project = Project::small();
    project.patch("net.onnx", "probabilities", "<img>|@all [a");
    project.write("b.toml", format!("{SMALL_PIPELINE}accuracy.min-sqnr-db = 140"));
    let ran = project.quantline(&["compare", "a.toml", "b.toml", "--markdown"]).exits(0);
    ran.prints("| | `a.toml` | `b.toml` |\n|---|--:|--:|\n| result | – | refused |")
        .prints(r"| SQNR, `<img>\|@all [a` |");
}

#[test]
fn the_search_logs_each_attempt_and_keeps_to_its_bounds() {
    let project = Project::small();
    let run = |bound: &str| {
        let sets = ["--set", "accuracy.min-sqnr-db=34", "--set", bound];
        let ran = project.quantline(&[&["run", "a.toml", "--json"][..], &sets].concat()).exits(0);
        assert!(ran.json()[0]["accuracy"]["outputs"][0]["sqnr_db"].as_f64() >= Some(34.0));
        (ran.stderr.lines().filter(|line| line.starts_with("a.toml: attempt ")).count(), ran)
    };
    let (attempts, free) = run("quantize.max-search-attempts=10");
    assert!(attempts >= 2 && free.stderr.contains("which misses min-sqnr-db = 34"), "{}", free.stderr);
    for bound in ["quantize.max-search-attempts=1", "quantize.max-search-seconds=0"] {
        let (attempts, ran) = run(bound);
        assert_eq!(attempts, 2);
        ran.prints("ended the search for precision early");
    }
    let unmet = ["run", "a.toml", "--set=accuracy.min-sqnr-db=50", "--set=quantize.max-search-attempts=1"];
    project.quantline(&unmet).exits(1).complains("before `max-search-attempts` ended the search");
}
