//! Samples, progress and errors: the library does a pipeline's work, and tells a program what went wrong.

use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use ndarray::{Array2, Axis, array, aview2};
use quantline::settings::Integer;
use quantline::{ErrorKind, Input, Network, NetworkBuilder, Progress, Quantizer, SampleSource, Settings};

fn noise(seed: u64, rows: usize, columns: usize) -> Array2<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Array2::from_shape_fn((rows, columns), |_| rng.f32() + rng.f32() - 1.0)
}

/// Two dense layers on `rows` rows of 64 features.
fn perceptron(rows: usize) -> Network {
    let mut builder = NetworkBuilder::default();
    let x = builder.input("x", &[1, rows, 64]);
    let [w, v] = [("w", noise(1, 64, 16)), ("v", noise(2, 16, 4))].map(|(name, w)| builder.constant(name, w.view()));
    let hidden = builder.node("hidden", "MatMul", &[x, w], &[]);
    let active = builder.node("active", "Relu", &[hidden], &[]);
    let y = builder.node("y", "MatMul", &[active, v], &[]);
    builder.finish(&[y]).unwrap()
}

fn everywhere() -> Settings {
    let mut settings = Settings::default();
    settings.quantize.integer = Some(Integer::Everywhere);
    settings
}

fn sample(seed: u64, rows: usize) -> [Input; 1] {
    [Input::new("x", noise(100 + seed, rows, 64).view().insert_axis(Axis(0)))]
}

fn calibrated(count: u64) -> Quantizer {
    let mut quantizer = Quantizer::new(perceptron(1), &everywhere()).unwrap();
    (0..count).for_each(|seed| quantizer.refine(sample(seed, 1)).unwrap());
    quantizer
}

fn exported(quantizer: &mut Quantizer) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    quantizer.export().unwrap().save(folder.path().join("out.onnx")).unwrap();
    std::fs::read(folder.path().join("out.onnx")).unwrap()
}

/// The last case has 20 MiB of samples, which is more than the library keeps in memory.
#[cfg(feature = "cli")]
#[test]
fn the_library_writes_the_bytes_that_a_pipeline_does() {
    use npyz::WriterBuilder;

    for (count, rows) in [(1, 8), (5, 8), (40, 8), (160, 512)] {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        perceptron(rows).save(path("float.onnx")).unwrap();
        let mut quantizer = Quantizer::new(Network::load(path("float.onnx")).unwrap(), &everywhere()).unwrap();
        let (mut content, shape) = (Vec::new(), [count, rows as u64, 64]);
        let options = npyz::WriteOptions::<f32>::new().default_dtype().shape(&shape);
        let mut writer = options.writer(&mut content).begin_nd().unwrap();
        for seed in 0..count {
            writer.extend(noise(100 + seed, rows, 64)).unwrap();
            quantizer.refine(sample(count - 1 - seed, rows)).unwrap();
        }
        writer.finish().unwrap();
        std::fs::write(path("x.npy"), content).unwrap();
        let pipeline = "network.path = 'float.onnx'\nexport.path = 'out.onnx'\ncalibration = [{ arrays = 'x.npy' }]\n";
        std::fs::write(path("a.toml"), format!("{pipeline}quantize.integer = 'everywhere'")).unwrap();
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_quantline"));
        let ran = command.args(["run", "--no-cache"]).arg(path("a.toml")).output().unwrap();
        assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
        assert!(exported(&mut quantizer) == std::fs::read(path("out.onnx")).unwrap(), "{count} samples");
    }
}

#[cfg(feature = "cli")]
#[test]
fn sequences_give_the_bytes_that_a_pipeline_with_a_state_does() {
    use npyz::WriterBuilder;

    let mut builder = NetworkBuilder::default();
    let [state, x] = ["state", "x"].map(|name| builder.input(name, &[1, 64]));
    let [w, v] =
        [("w", noise(1, 64, 64) / 4.0), ("v", noise(2, 64, 4))].map(|(name, w)| builder.constant(name, w.view()));
    let sum = builder.node("sum", "Add", &[state, x], &[]);
    let next = builder.node("next", "MatMul", &[sum, w], &[]);
    let y = builder.node("y", "MatMul", &[next, v], &[]);
    let (network, folder) = (builder.finish(&[y, next]).unwrap(), tempfile::tempdir().unwrap());
    let path = |name: &str| folder.path().join(name);
    network.save(path("float.onnx")).unwrap();

    let steps =
        |seed| noise(seed, 12, 64).outer_iter().map(|x| [Input::new("x", x.insert_axis(Axis(0)))]).collect::<Vec<_>>();
    let mut settings = everywhere();
    assert_eq!(
        Quantizer::new(network.clone(), &settings).unwrap().refine_sequence(steps(0)).unwrap_err().kind(),
        ErrorKind::Settings
    );
    settings.states.push(Default::default());
    (settings.states[0].input, settings.states[0].output) = (Some("state".into()), Some("next".into()));
    let mut quantizer = Quantizer::new(Network::load(path("float.onnx")).unwrap(), &settings).unwrap();
    for seed in 0..8 {
        let (mut content, options) = (Vec::new(), npyz::WriteOptions::<f32>::new().default_dtype().shape(&[12, 64]));
        let mut writer = options.writer(&mut content).begin_nd().unwrap();
        writer.extend(noise(seed, 12, 64)).and_then(|()| writer.finish()).unwrap();
        std::fs::write(path(&format!("{seed}.npy")), content).unwrap();
        if seed < 6 { quantizer.refine_sequence(steps(5 - seed)) } else { quantizer.evaluate_sequence(steps(seed)) }
            .unwrap();
    }
    assert!(quantizer.range("state").unwrap().max > 0.1);
    let pipeline = "network.path = 'float.onnx'\nexport.path = 'out.onnx'\nquantize.integer = 'everywhere'
        calibration = [{ arrays = '[0-5].npy' }]\nevaluation = [{ arrays = '[67].npy' }]
        state = [{ input = 'state', output = 'next' }]";
    std::fs::write(path("a.toml"), pipeline).unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_quantline"));
    let ran = command.args(["run", "--no-cache"]).arg(path("a.toml")).output().unwrap();
    assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    assert!(exported(&mut quantizer) == std::fs::read(path("out.onnx")).unwrap());
}

#[test]
fn evaluation_samples_judge_in_place_of_held_out_ones() {
    assert!(calibrated(1).export().unwrap().accuracy().is_none());
    let judged = |quantizer: &mut Quantizer| quantizer.export().unwrap().accuracy().unwrap().clone();
    assert_eq!(judged(&mut calibrated(8)).source, SampleSource::CrossValidation);
    let mut quantizer = calibrated(64);
    let accuracy = judged(&mut quantizer);
    assert_eq!((accuracy.source, accuracy.samples), (SampleSource::Calibration, 16));

    for seed in 1000..1040 {
        let scores = noise(100 + seed, 1, 64).dot(&noise(1, 64, 16)).mapv(|x| x.max(0.0)).dot(&noise(2, 16, 4));
        let top = (0..4).max_by(|&a, &b| scores[(0, a)].total_cmp(&scores[(0, b)])).unwrap();
        quantizer.evaluate(sample(seed, 1), Some(if seed % 4 == 0 { (top + 1) % 4 } else { top })).unwrap();
    }
    let accuracy = judged(&mut quantizer);
    assert_eq!((accuracy.source, accuracy.samples, accuracy.held_out), (SampleSource::Evaluation, 40, true));
    assert_eq!(accuracy.outputs[0].top1.unwrap()[0], 0.75);
}

/// Cancels from a given step on.
#[derive(Clone, Default)]
struct Watcher {
    tasks: Arc<Mutex<Vec<String>>>,
    steps: Arc<AtomicUsize>,
    patience: usize,
}

impl Progress for Watcher {
    fn begin(&self, task: &str, _: usize) {
        self.tasks.lock().unwrap().push(task.to_owned());
    }

    fn step(&self) {
        self.steps.fetch_add(1, Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.steps.load(Ordering::Relaxed) >= self.patience
    }
}

#[test]
fn work_is_reported_and_can_be_cancelled_anywhere_without_loss() {
    let (mut quantizer, patient) = (calibrated(40), Watcher { patience: usize::MAX, ..Watcher::default() });
    quantizer.set_progress(patient.clone());
    let expected = exported(&mut quantizer);
    let (steps, tasks) = (patient.steps.load(Ordering::Relaxed), patient.tasks.lock().unwrap().join(", "));
    assert!(steps > 40 && tasks.contains("Calibrating") && tasks.contains("Checking accuracy"), "{steps}: {tasks}");
    for patience in (1..steps).step_by(3) {
        quantizer.set_progress(Watcher { patience, ..Watcher::default() });
        assert_eq!(quantizer.export().err().map(|error| error.kind()), Some(ErrorKind::Cancelled), "step {patience}");
    }
    assert_eq!(quantizer.range("y").unwrap_err().kind(), ErrorKind::Cancelled);
    quantizer.set_progress(patient);
    assert_eq!(quantizer.range("y").unwrap(), calibrated(40).range("y").unwrap());
    assert!(exported(&mut quantizer) == expected);
}

#[test]
fn errors_have_kinds_and_sources() {
    let folder = tempfile::tempdir().unwrap();
    let absent = Network::load(folder.path().join("absent.onnx")).err().unwrap();
    let cause = absent.source().and_then(|source| source.downcast_ref::<std::io::Error>());
    assert_eq!((absent.kind(), cause.map(std::io::Error::kind)), (ErrorKind::Io, Some(std::io::ErrorKind::NotFound)));
    let junk = folder.path().join("junk.onnx");
    std::fs::write(&junk, "junk").unwrap();
    assert_eq!(Network::load(&junk).err().unwrap().kind(), ErrorKind::Network);
    assert_eq!(calibrated(8).export().unwrap().save(junk.join("out.onnx")).unwrap_err().kind(), ErrorKind::Io);
    let mut builder = NetworkBuilder::default();
    let x = builder.input("x", &[1]);
    let y = builder.node("y", "Rleu", &[x], &[]);
    assert_eq!(builder.finish(&[y]).err().unwrap().kind(), ErrorKind::Network);

    let mut settings = everywhere();
    settings.quantize.weight_bits = 3;
    assert_eq!(Quantizer::new(perceptron(1), &settings).err().unwrap().kind(), ErrorKind::Settings);
    let mut quantizer = calibrated(0);
    assert_eq!(quantizer.override_input_range("z", 0.0, 1.0).unwrap_err().kind(), ErrorKind::Settings);
    assert_eq!(quantizer.refine(sample(0, 2)).unwrap_err().kind(), ErrorKind::Samples);
    assert_eq!(quantizer.export().err().unwrap().kind(), ErrorKind::Samples);
    let mut quantizer = calibrated(40);
    quantizer.override_input_range("x", -1e4, 1e4).unwrap();
    assert_eq!(quantizer.export().err().unwrap().kind(), ErrorKind::Accuracy);
}

/// The square root of a product, which is NaN for a negative sample. `bad` is the position of one.
fn with_bad_sample(bad: Option<usize>) -> Quantizer {
    let mut builder = NetworkBuilder::default();
    let x = builder.input("x", &[1, 2]);
    let weights = builder.constant("w", array![[1.0f32, 0.5], [0.25, 2.0]].view());
    let root = builder.node("root", "Sqrt", &[x], &[]);
    let y = builder.node("y", "MatMul", &[root, weights], &[]);
    let mut quantizer = Quantizer::new(builder.finish(&[y]).unwrap(), &everywhere()).unwrap();
    for index in 0..40 {
        let good = [index as f32, ((7 * index) % 40) as f32];
        for sample in (bad == Some(index)).then_some([-1.0, 900.0]).into_iter().chain([good]) {
            quantizer.refine([Input::new("x", aview2(&[sample]))]).unwrap();
        }
    }
    quantizer
}

#[test]
fn a_bad_sample_is_named_and_drops_only_itself() {
    let expected = exported(&mut with_bad_sample(None));
    for asks_range in [false, true] {
        let mut quantizer = with_bad_sample(Some(17));
        let error = if asks_range { quantizer.range("y").err() } else { quantizer.export().err() }.unwrap();
        assert!(error.kind() == ErrorKind::Samples && error.to_string().contains("refine call 18"), "{error}");
        assert_eq!(quantizer.range("x").unwrap().max, 39.0);
        assert!(exported(&mut quantizer) == expected);
    }
}

#[test]
fn a_label_outside_the_classes_drops_only_its_sample() {
    let mut quantizer = calibrated(40);
    for seed in 0..8 {
        quantizer.evaluate(sample(1000 + seed, 1), Some(if seed == 5 { 4 } else { 0 })).unwrap();
    }
    let error = quantizer.export().err().unwrap();
    assert!(error.kind() == ErrorKind::Samples && error.to_string().contains("evaluate call 6"), "{error}");
    assert_eq!(quantizer.export().unwrap().accuracy().unwrap().samples, 7);
}
