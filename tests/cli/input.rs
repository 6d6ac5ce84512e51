//! Pipeline files and sample sources: what a user reads after each kind of mistake.

use crate::project::Project;

const HEAD: &str = "[network]\npath = \"fashion/fashion.onnx\"\n[export]\npath = \"out.onnx\"\n";
const FAST: [&str; 4] = ["--set", "quantize.effort=fast", "--set", "accuracy.min-sqnr-db=-inf"];

/// What the command says when it refuses `p.toml` with this content, under a title.
fn refusal(project: &Project, title: &str, content: &str, arguments: &[&str]) -> String {
    let said = project.write("p.toml", content).quantline(arguments).exits(2).stderr;
    let said = if cfg!(windows) { said.replace("fashion\\", "fashion/").replace("team\\", "team/") } else { said };
    format!("## {title}\n{}\n\n", said.trim_end())
}

#[test]
fn mistakes_in_a_file() {
    let after_head = [
        ("text without quotes", "[quantize]\neffort = fast"),
        ("a switch as Python writes it", "[quantize]\npreserve-type = False"),
        ("a table twice", "[network]"),
        ("backslashes that are no escapes", "report = \"out\\page.html\""),
        ("backslashes that are escapes", "report = \"out\\report.html\""),
        ("a misspelt key", "[quantize]\nshceme = \"QSymmS8\""),
        ("a misspelt table", "[quantise]"),
        ("snake case", "[quantize]\nweight_bits = 4"),
        ("a key in the wrong table", "[quantize]\nmethod = \"mse\""),
        ("extends after a table", "extends = \"base.toml\""),
        ("one pair of brackets", "[calibration]\nimages = \"photos\""),
        ("two pairs of brackets", "[[quantize]]"),
        ("a number in quotes", "[quantize]\nweight-bits = \"4\""),
        ("a wrong type", "[[calibration]]\nimages = \"photos\"\ncrop = 22.4"),
        ("a short list", "[[override]]\ninput = 0\nrange = [1]"),
        ("a bad word", "[quantize]\nscheme = \"QSymm16\""),
        ("no kind of source", "[[calibration]]\ncrop = 224"),
        ("two kinds of source", "[[calibration]]\nimages = \"photos\"\narrays = \"a.npz\""),
        ("a key of another kind", "[[calibration]]\narrays = \"a.npz\"\ncrop = 224"),
        ("no tokenizer", "[[calibration]]\ntext = \"a.txt\""),
    ];
    let whole = [
        ("no network", String::new()),
        ("a path for a table", "network = \"model.onnx\"".into()),
        ("no export path", HEAD.replace("path = \"out.onnx\"", "")),
        ("a missing network", HEAD.replace("fashion.onnx", "gone.onnx")),
        ("another format", HEAD.replace("out.onnx", "out.tflite")),
    ];
    let project = Project::examples();
    let cases = after_head.map(|(title, lines)| (title, format!("{HEAD}{lines}\n"))).into_iter().chain(whole);
    let said = cases.map(|(title, content)| refusal(&project, title, &content, &["plan", "p.toml"]));
    assert_snapshot!("errors-pipeline", said.collect::<String>());
}

#[test]
fn mistakes_in_layers() {
    let project = Project::examples();
    project.write("team/typo.toml", "[refine]\nmetod = \"mse\"\n").write("ring.toml", "extends = \"p.toml\"\n");
    let bases = ["team/gone.toml", "team/typo.toml", "ring.toml"];
    let files = bases.map(|base| refusal(&project, base, &format!("extends = \"{base}\"\n"), &["plan", "p.toml"]));
    let sets = [
        "fast",
        "effort=fast",
        "quantize.efort=fast",
        "quantize.effort=quick",
        "calibration.crop=192",
        "calibration.1.crop=192",
        "calibration.0.crop=large",
        "override.0.range=0,1,2",
        "network.path=gone.onnx",
    ];
    let sets = sets.map(|set| refusal(&project, set, HEAD, &["plan", "p.toml", "--set", set]));
    assert_snapshot!("errors-layers", files.concat() + &sets.concat());
}

#[test]
fn mistakes_in_sources() {
    let project = Project::examples();
    project.write("short.csv", "0,0,short.txt\n").write("short.txt", "1 2 3").write("labels.csv", "00.png,9\n");
    let cases = [
        ("a missing folder", "images = \"photos/*.jpg\""),
        ("an empty glob", "images = \"fashion/pictures/*.jpg\""),
        ("a crop that the network does not take", "images = \"fashion/pictures\"\ncrop = 24"),
        ("a mean for undivided pixels", "images = \"fashion/pictures\"\nmean = 127.5"),
        ("an image without a label", "images = \"fashion/pictures\"\nlabels = \"labels.csv\""),
        ("a misspelt array", "arrays = \"fashion/evaluation.npz\"\nlabels = \"label\""),
        ("the wrong array", "arrays = \"fashion/evaluation.npz\"\ninputs = { images = \"labels\" }"),
        ("a short tensor file", "manifest = \"short.csv\""),
    ];
    let said = cases.map(|(title, keys)| {
        let content = format!("{HEAD}[refine]\nstrategy = \"static\"\n[[evaluation]]\n{keys}\n");
        refusal(&project, title, &content, &["run", "p.toml"])
    });
    assert_snapshot!("errors-samples", said.concat());
}

#[test]
fn a_stage_blames_the_layer_that_holds_the_key() {
    let project = Project::examples();
    project.write("team/base.toml", "[[override]]\nnodes = \"nothing\"\nscheme = \"Float32\"\n");
    let own = "[[calibration]]\nimages = \"fashion/pictures\"\n[[override]]\ninput = 0\nrange = [0, 255]\n";
    project.write("p.toml", format!("extends = \"team/base.toml\"\n{HEAD}{own}"));
    project.quantline(&["plan", "p.toml"]).exits(2).complains("base.toml:2:9");
    project.quantline(&["plan", "p.toml", "--set", "override.0.nodes=*"]).exits(0);
}

#[test]
fn renamed_images_and_stray_files_leave_the_snapshot_matching() {
    let project = Project::examples();
    project.write("p.toml", format!("{HEAD}[[calibration]]\nimages = \"fashion/pictures\"\ndivide = 1\n"));
    let command = |verb| project.quantline(&[&[verb, "p.toml", "--no-cache"][..], &FAST].concat());
    command("run").exits(0);
    std::fs::rename(project.path("fashion/pictures/00.png"), project.path("fashion/pictures/été.PNG")).unwrap();
    project.write("fashion/pictures/.DS_Store", "").write("fashion/pictures/Thumbs.db", "");
    command("check").exits(0);
    std::fs::remove_file(project.path("fashion/pictures/01.png")).unwrap();
    command("check").exits(1);
}
