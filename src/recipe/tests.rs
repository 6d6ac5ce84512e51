//! A recipe gives its network back, and no recipe, however it was changed, causes a panic.

use itertools::{Itertools, iproduct};

use super::*;
use crate::cache::Cache;
use crate::evaluate::tests::samples;
use crate::format;
use crate::passes::sketch::sketch;
use crate::progress::Unwatched;
use crate::settings::{Activations, Effort, Integer};
use crate::stages::{self, Context};

/// It has a constant to fold, channels to scale, a gate, and layers of three kinds.
const NETWORK: &str = "input x 1,2,3,3; raw = random 4,2,1,1; sizes = floats 4,0,0,0; shape = ints 4,1,1,1; \
    column = Reshape sizes shape; grown = Exp column; w = Mul raw grown; b = random 4; a = Conv x w b; \
    gated = HardSwish a; v = random 4,1,2,2; small = Div v grown; c = Conv gated small group=4; active = Relu c; \
    flat = Flatten active; u = random 16,3; y = MatMul flat u; return y";

fn settings() -> Settings {
    let mut settings = Settings::default();
    (settings.quantize.effort, settings.quantize.integer) = (Effort::Best, Some(Integer::Everywhere));
    settings.accuracy.min_sqnr_db = Some(f64::NEG_INFINITY);
    settings
}

fn bytes(network: &Network) -> Result<Vec<u8>> {
    Ok(format::encode(network, "side")?.main.concat())
}

/// A recipe, and the network that its run made.
fn recorded() -> (RecipeFile, Vec<u8>) {
    let optimized = stages::optimize(sketch(17, NETWORK), &settings()).unwrap();
    let (samples, folded, cache) = (samples(&optimized.network, 40), optimized.folded.clone(), Cache::disabled());
    let context =
        Context { calibration: Some(&samples), evaluation: None, metric: None, cache: &cache, progress: &Unwatched };
    let artifact = stages::quantize(&stages::refine(optimized, context).unwrap()).unwrap();
    let (inputs, settings, sources, network_hash) = Default::default();
    let file = RecipeFile { inputs, settings, sources, network_hash, folded, recipe: artifact.recipe };
    (file, bytes(&artifact.network).unwrap())
}

fn build(encoded: &[u8]) -> Result<Vec<u8>> {
    let file = RecipeFile::decode(encoded, "a.recipe", 0)?;
    bytes(&stages::optimize_with(sketch(17, NETWORK), &settings(), file.folded)?.build(file.recipe)?.network)
}

#[test]
fn a_recipe_gives_the_network_of_its_run() {
    let (file, network) = recorded();
    assert!(!file.recipe.transforms.is_empty() && !file.recipe.parameters.layers.is_empty());
    assert!(build(&file.encode()).unwrap() == network);
}

#[test]
fn constants_that_another_cpu_folded_are_taken_from_the_recipe() {
    let (file, network) = recorded();
    let mut folded = BTreeMap::from(file.folded.clone());
    folded.values_mut().exactly_one().ok().unwrap()[1] *= 2.0;
    assert!(build(&RecipeFile { folded: folded.into(), ..file }.encode()).unwrap() != network);
}

#[test]
fn no_changed_content_causes_a_panic() {
    let (content, mut random) = (recorded().0.content(), fastrand::Rng::with_seed(0));
    let numbers = [f32::NAN, f32::INFINITY, f32::MAX, -1.0, 0.0, 1e-44];
    let built = (0..4000).filter(|_| {
        let mut content = content.clone();
        for _ in 0..random.usize(1..3) {
            let at = random.usize(..content.len() - 4);
            match random.u8(..5) {
                0 => content[at] = random.u8(..),
                1 => content[at] = random.u8(..24),
                2 => content[at] ^= 1 << random.u8(..8),
                3 => content[at..at + 4].copy_from_slice(&random.choice(numbers).unwrap().to_le_bytes()),
                _ => _ = content.splice(at..=at, [255; 9].into_iter().chain([1])),
            }
        }
        build(&RecipeFile::wrap(&content)).is_ok()
    });
    assert!((400..3600).contains(&built.count()), "the changes should reach both outcomes");
}

#[test]
fn no_adjustment_causes_a_panic() {
    let file = recorded().0;
    let network = stages::optimize(sketch(17, NETWORK), &settings()).unwrap().network;
    let schemes = [None, Some(Scheme::Float16), Some(Scheme::Float32), Some(Scheme::QSymmS16), Some(Scheme::QAsymmS8)];
    let modes = [None, Some(Activations::Runtime), Some(Activations::Float)];
    for (node, scheme, activations, bits) in iproduct!(network.nodes().collect_vec(), schemes, modes, [0, 4, 8, 200]) {
        let mut file = file.clone();
        let adjustment = Adjustment { scheme, activations, weight_bits: Some(bits), reason: String::new() };
        file.recipe.constraints.adjusted.insert(node.id, adjustment);
        let built = build(&file.encode());
        assert!(built.is_err() || [4, 8].contains(&bits), "weights of {bits} bits were accepted");
    }
}

#[test]
fn content_that_inflates_past_what_the_network_could_need_is_refused() {
    let file = RecipeFile { network_hash: "0".repeat(17 << 20), ..recorded().0 }.encode();
    assert!(RecipeFile::decode(&file, "a.recipe", 1 << 20).is_ok());
    assert!(RecipeFile::decode(&file, "a.recipe", 1000).unwrap_err().to_string().contains("too large"));
}

#[test]
fn a_network_that_is_worked_on_a_layer_at_a_time_is_simulated_and_rebuilt() {
    let network = sketch(
        21,
        "input x 1,4,64; w = random 64,20000; v = random 20000,64; h = MatMul x w; y = MatMul h v; return y",
    );
    assert!(crate::exec::is_large(&network));
    let mut settings = Settings::default();
    (settings.quantize.weight_bits, settings.quantize.granularity) = (4, crate::settings::Granularity::Block);
    settings.accuracy.min_sqnr_db = Some(f64::NEG_INFINITY);
    let (optimized, cache) = (stages::optimize(network, &settings).unwrap(), Cache::disabled());
    let samples = samples(&optimized.network, 32);
    let context =
        Context { calibration: Some(&samples), evaluation: None, metric: None, cache: &cache, progress: &Unwatched };
    let run = stages::quantize(&stages::refine(optimized.clone(), context).unwrap()).unwrap();
    // Float weights that were left in the simulation would show only the rounding of its input.
    let layers = run.record.nodes.iter().filter_map(|node| node.accumulated_db).collect_vec();
    assert!(!layers.is_empty() && (20.0..35.0).contains(&layers[0]), "{layers:?}");
    assert!(bytes(&optimized.build(run.recipe).unwrap().network).unwrap() == bytes(&run.network).unwrap());
}
