//! TFLite networks through the binary. `tests/runtime` runs the results on the real runtimes.

use crate::project::Project;

const FLOAT: &str = "fashion/fashion.tflite";

/// The example network under a quick pipeline, with more tables.
fn project(tables: &str) -> Project {
    let project = Project::examples();
    let head = format!("network.path = '{FLOAT}'\nexport.path = 'out.tflite'\nquantize.effort = 'fast'\n");
    project.write("a.toml", format!("{head}[[calibration]]\nimages = 'fashion/pictures'\ndivide = 1\n{tables}"));
    project
}

#[test]
fn an_input_goes_by_its_signature_name_or_its_tensor_name() {
    let written = ["images", "serving_default_images:0"].map(|name| {
        let project = project(&format!("[[override]]\ninput = '{name}'\nrange = [0, 510]\n"));
        project.quantline(&["run", "a.toml"]).exits(0);
        assert!(project.read("a.snap").contains("0..510"));
        project.bytes("out.tflite")
    });
    assert_eq!(written[0], written[1]);
}

#[test]
fn a_quantized_network_is_refused_even_without_conversions() {
    let project = project("");
    project.quantline(&["run", "a.toml", "--set", "quantize.preserve-type=false"]).exits(0);
    project.write(FLOAT, project.bytes("out.tflite"));
    project.quantline(&["run", "a.toml"]).exits(2).complains("quantized already");
}

#[test]
fn an_integer_only_target_refuses_a_float_node() {
    let project = project("[[override]]\nop = 'SOFTMAX'\nscheme = 'Float32'\n");
    project.quantline(&["plan", "a.toml"]).exits(0).prints("SOFTMAX");
    project.quantline(&["plan", "a.toml", "--set", "quantize.target=ethos-u"]).exits(2).complains("ethos-u");
}

#[test]
fn a_file_cut_short_is_named() {
    let project = project("");
    project.write(FLOAT, &project.bytes(FLOAT)[..5000]);
    project.quantline(&["run", "a.toml"]).exits(2).complains("fashion.tflite").complains("cut short");
}
