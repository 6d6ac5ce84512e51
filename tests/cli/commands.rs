//! What each command prints and writes, and its exit code.

use crate::project::{Project, SMALL_PIPELINE};

#[test]
fn run_sums_up_on_standard_output_alone() {
    let project = Project::small();
    let ran = project.quantline(&["run", "a.toml"]).exits(0).prints("108 kB → ").prints("probabilities: SQNR");
    let ran = ran.prints("held out of calibration").prints("(load ").prints(", quantize ");
    assert_eq!((ran.stderr.as_str(), ran.stdout.contains('\x1b')), ("", false));
    assert_eq!(
        Vec::from_iter(project.files().keys()),
        ["a.recipe", "a.snap", "a.toml", "net.onnx", "out/a.onnx", "samples.npz"]
    );

    project.write("other.npz", Project::examples().bytes("fashion/evaluation.npz"));
    for (file, judged) in [("other", "on 256 held-out samples"), ("samples", "128 evaluation samples, not held out")] {
        let evaluation = format!(r#"evaluation=[{{ arrays = "{file}.npz", labels = "labels" }}]"#);
        project.quantline(&["run", "a.toml", "--set", &evaluation]).exits(0).prints(judged).prints("top-1");
    }
    let without_data = ["--set", "calibration=[]", "--set", "quantize.activations=float"];
    project.quantline(&[&["run", "a.toml"], &without_data[..]].concat()).exits(0).prints("not measured");
}

#[test]
fn json_tells_of_every_pipeline() {
    let project = Project::small();
    let results = project.quantline(&["run", "a.toml", "absent.toml", "--json"]).exits(2).json();
    assert_eq!([&results[0]["status"], &results[1]["status"]], ["written", "failed"]);
    assert_eq!(results[0]["bytes"]["after"], project.bytes("out/a.onnx").len());
    assert_eq!(results[0]["accuracy"]["held_out"], true);
    assert!(results[1]["error"]["message"].as_str().unwrap().contains("absent.toml"));
}

#[test]
fn a_missed_limit_is_a_finding_and_changes_no_file() {
    let project = Project::small();
    project.quantline(&["run", "a.toml"]).exits(0);
    let earlier = project.files();
    for command in ["run", "check", "run"] {
        let ruin = r#"override=[{ input = "images", range = [0, 100000] }]"#;
        let ran = project.quantline(&[command, "a.toml", "--set", ruin, "--set", "export.report=r.html"]);
        ran.exits(1).prints("nothing was written").complains("min-sqnr-db");
        assert!(project.files() == earlier);
    }
}

#[test]
fn plan_reads_no_samples_and_gives_reasons() {
    let project = Project::small();
    project.write("samples.npz", "not an archive");
    project.write("a.toml", format!("{SMALL_PIPELINE}[[override]]\nop = \"Gemm\"\nscheme = \"Float32\"\n"));
    project.quantline(&["plan", "a.toml"]).exits(0).prints("/dense/Gemm: override");
    let plan = project.quantline(&["plan", "a.toml", "--json"]).exits(0).json();
    let dense = plan["nodes"].as_array().unwrap().iter().find(|node| node["op"] == "Gemm").unwrap();
    assert_eq!(dense["compute"], "Float32");
    assert!(!project.cache().exists() && !project.path("out").exists());
}

#[test]
fn a_tiny_layer_is_planned_in_float_kernels_and_wide_convolutions_in_integer_ones() {
    let project = Project::empty();
    project.write("a.toml", "network.path = 'net.onnx'\nexport.path = 'out.onnx'");
    for (channels, size, layers, least, most) in [(2, 3, 1, 0.0, 0.0), (128, 40, 6, 0.8, 1.0)] {
        let mut builder = quantline::NetworkBuilder::default();
        let mut map = builder.input("x", &[1, channels, size, size]);
        for index in 0..layers {
            let weights = builder.constant("w", ndarray::Array4::from_elem((channels, channels, 3, 3), 0.1f32).view());
            map = builder.node(&format!("conv{index}"), "Conv", &[map, weights], &[]);
        }
        builder.finish(&[map]).unwrap().save(project.path("net.onnx")).unwrap();
        let plan = project.quantline(&["plan", "a.toml", "--json"]).exits(0).json();
        assert!((least..=most).contains(&plan["integer_share"].as_f64().unwrap()), "{plan}");
    }
}

#[test]
fn inspect_shows_a_float_and_a_quantized_network() {
    let project = Project::small();
    assert_snapshot!("inspect", project.quantline(&["inspect", "net.onnx"]).exits(0).stdout);
    project.quantline(&["run", "a.toml"]).exits(0);
    project.quantline(&["inspect", "out/a.onnx"]).exits(0).prints("64 channels on axis 0");
    let facts = project.quantline(&["inspect", "out/a.onnx", "--json"]).exits(0).json();
    let images = facts["quantized"].as_array().unwrap().iter().find(|tensor| tensor["name"] == "images").unwrap();
    // Pixels of 0 to 255 are their own codes.
    assert_eq!(
        (&images["type"], &images["scales"][0], &images["offsets"][0]),
        (&"uint8".into(), &1.0.into(), &0.into())
    );
}

#[test]
fn inspect_gives_tflite_weights_the_type_that_the_file_stores() {
    let project = Project::examples();
    for (pipeline, stored) in [("tflite-float16.toml", "float16"), ("tflite-runtime.toml", "int8")] {
        project.quantline(&["run", pipeline, "--set", "export.path=small.tflite"]).exits(0);
        let facts = project.quantline(&["inspect", "small.tflite", "--json"]).exits(0).json();
        // The largest layer alone has 64 x 32 x 3 x 3 weights.
        assert!(facts["constants"][stored]["elements"].as_u64() >= Some(18_432), "{pipeline}: {}", facts["constants"]);
    }
}

#[test]
fn schema_completions_and_help_print() {
    let project = Project::empty();
    assert!(project.quantline(&["schema"]).exits(0).json()["properties"]["network"].is_object());
    project.quantline(&["completions", "bash"]).exits(0).prints("--no-cache");
    for command in ["init", "plan", "run", "build", "check", "diff", "inspect", "schema", "completions"] {
        project.quantline(&[command, "--help"]).exits(0).prints(&format!("quantline {command} ")).prints("Example");
    }
    project.quantline(&["run"]).exits(2);
    project.quantline(&["run", "a.toml", "--threads", "0"]).exits(2).complains("from 1 to");
}

#[test]
fn a_long_path_stays_whole_in_a_message() {
    let path = "a-long-folder name/".repeat(9) + "absent.onnx";
    Project::empty().quantline(&["inspect", &path]).exits(2).complains(&path);
}

#[test]
fn threads_and_the_working_folder_change_no_byte() {
    let results = [("1", "", "a.toml"), ("3", "out", "../a.toml")].map(|(threads, folder, file)| {
        let project = Project::small();
        project.write("out/keep", "");
        let arguments = ["run", file, "--threads", threads, "--set", "quantize.effort=balanced"];
        let mut command = project.command(&arguments);
        assert!(command.current_dir(project.path(folder)).output().unwrap().status.success());
        project.files()
    });
    assert!(results[0] == results[1]);
}
