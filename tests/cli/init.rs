//! `quantline init`, and the way from its file to a run.

use crate::project::Project;

const RUN: [&str; 4] = ["run", "p.toml", "--set", "quantize.effort=fast"];

/// The example's starter, in which the user has taken the lines for images in place of `arrays`.
fn started_with_images(network: &str) -> Project {
    let project = Project::examples();
    project.quantline(&["init", network, "--output", "p.toml"]).exits(0);
    project.patch("p.toml", "arrays =", "# arrays =");
    for key in ["images", "resize", "divide", "mean", "std"] {
        project.patch("p.toml", format!("\n# {key} ="), format!("\n{key} ="));
    }
    project
}

#[test]
fn init_points_at_the_network_and_never_overwrites() {
    let project = Project::small();
    project.quantline(&["init", "net.onnx"]).exits(0).prints("Fill in `arrays`").prints("quantline run net.toml");
    project.quantline(&["plan", "net.toml"]).exits(0);
    project.quantline(&["init", "net.onnx", "-o", "deep/er/p.toml"]).exits(0);
    project.quantline(&["plan", "deep/er/p.toml"]).exits(0);
    let earlier = project.files();
    for taken in ["a.toml", "net.onnx"] {
        project.quantline(&["init", "net.onnx", "--output", taken]).exits(2).complains("exists already");
    }
    assert!(project.files() == earlier);
}

#[test]
fn a_starter_plans_at_once_and_runs_when_every_blank_is_filled() {
    for network in ["fashion/fashion.onnx", "fashion/fashion.tflite"] {
        let project = started_with_images(network);
        for (key, value) in [("images", "'fashion/pictures'"), ("divide", "1"), ("mean", "0"), ("std", "1")] {
            project.quantline(&["plan", "p.toml"]).exits(0);
            let blank = format!("{key} = \"?\"");
            let line = project.read("p.toml").lines().position(|line| line.starts_with(&blank)).unwrap() + 1;
            let refused = project.quantline(&RUN).exits(2).complains(&format!("`{key}` is not filled in"));
            refused.complains(&format!("p.toml:{line}:")).complains("replace \"?\" with");
            assert!(!project.path("out").exists());
            project.patch("p.toml", blank, format!("{key} = {value}"));
        }
        project.quantline(&RUN).exits(0);
    }
}

#[test]
fn a_later_layer_fills_or_replaces_blanks() {
    let project = started_with_images("fashion/fashion.onnx");
    let run = |sets: &[&str]| {
        let sets: Vec<_> = sets.iter().map(|set| format!("--set=calibration{set}")).collect();
        project.quantline(&RUN.into_iter().chain(sets.iter().map(String::as_str)).collect::<Vec<_>>())
    };
    run(&[".0.images=fashion/pictures", ".0.divide=1"]).exits(2).complains("`mean` is not").complains("0 to 255");
    run(&[".0.images=fashion/pictures", ".0.divide=1", ".0.mean=0", ".0.std=1"]).exits(0);
    run(&["=[{ arrays = 'fashion/calibration.npz' }]"]).exits(0);
    run(&[".0={ images = 'fashion/pictures', divide = '?' }"]).exits(2).complains("`divide` is not filled in");

    project.write("own.toml", "extends = 'p.toml'\ncalibration = [{ arrays = 'fashion/calibration.npz' }]");
    project.quantline(&["run", "own.toml", "--set", "quantize.effort=fast"]).exits(0);
}

#[test]
fn a_file_beside_the_network_fills_in_the_pixels() {
    let project = Project::examples();
    let processor = "\u{feff}{\r\n\"size\": 28, \"do_rescale\": false,\r\n\"do_normalize\": false}";
    project.write("fashion/preprocessor_config.json", processor.replace("false}", "False}"));
    let init = ["init", "fashion/fashion.onnx", "--output", "p.toml"];
    project.quantline(&init).exits(2).complains("preprocessor_config.json").complains("line 3");
    project.write("fashion/preprocessor_config.json", processor);
    project.quantline(&init).exits(0).prints("Fill in `images` in it");
    assert!(project.read("p.toml").contains("\npreprocessor = \"fashion/preprocessor_config.json\""));
    project.patch("p.toml", "images = \"?\"", "images = 'fashion/pictures'").quantline(&RUN).exits(0);
}
