//! Each method on one dense layer, graded on inputs that it has not seen.

use ndarray::{Array1, Array2, Axis};

use super::*;
use crate::passes::sketch::sketch;
use crate::plan::{Constraints, Plan, Quantization};
use crate::scheme::Range;
use crate::settings::{Activations, Settings};
use crate::target::Target;

const INPUTS: usize = 48;
const OUTPUTS: usize = 16;
const NONE: Methods = Methods {
    channel_scaling: false,
    bias_correction: false,
    refit: false,
    compensated_rounding: false,
    weight_scale_search: false,
};

/// Bell-shaped, about zero.
fn noise(seed: u64, rows: usize, columns: usize) -> Array2<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    Array2::from_shape_fn((rows, columns), |_| (0..4).map(|_| random.f32() - 0.5).sum())
}

/// Draws so many inputs from a seed.
type Draw = fn(u64, usize) -> Both<Array2<f32>>;

fn exact(float: Array2<f32>) -> Both<Array2<f32>> {
    Both { quantized: float.clone(), float }
}

fn independent(seed: u64, count: usize) -> Both<Array2<f32>> {
    exact(noise(seed, count, INPUTS))
}

/// A few causes explain nearly all of the features.
fn correlated(seed: u64, count: usize) -> Both<Array2<f32>> {
    exact(noise(seed, count, 6).dot(&noise(50, 6, INPUTS)) + 0.05 * noise(seed + 100, count, INPUTS))
}

/// Earlier layers have added noise.
fn disturbed(draw: Draw, seed: u64, count: usize) -> Both<Array2<f32>> {
    let Both { float, quantized } = draw(seed, count);
    Both { float, quantized: quantized + 0.3 * noise(seed + 200, count, INPUTS) }
}

/// The layer's SQNR on fresh inputs, after the methods have seen `count` others.
fn fresh_db(switches: Methods, bits: u8, draw: Draw, count: usize) -> f32 {
    let text = format!("input x 1,{INPUTS}; w = random {OUTPUTS},{INPUTS}; b = random {OUTPUTS}");
    let mut network = sketch(21, &format!("{text}; y = Gemm x w b transB=1; return y"));
    let (floats, node) = (noise(0, OUTPUTS, INPUTS), network.main().nodes[0].clone());
    network[node.input(1).unwrap()].constant = Some(Tensor::from_array(floats.view()));
    let (mut settings, target) = (Settings::default(), Target::resolve(None, network.format).unwrap());
    (settings.quantize.weight_bits, settings.quantize.activations) = (bits, Activations::Float);
    settings.quantize.granularity = crate::settings::Granularity::Channel;
    let plan = Plan::new(&network, &settings, &target, &Constraints::default()).unwrap();
    let mut quantization = Quantization::nearest(&network, &plan, &target, &|_, _| Range::of(-1.0, 1.0)).unwrap();
    let (layer, weights) = (&plan.layers[&node.id], quantization.weights.get_mut(&node.id).unwrap());

    let seen = draw(1, count);
    let both = |of: fn(&Array2<f32>) -> Vec<f32>| Both { float: of(&seen.float), quantized: of(&seen.quantized) };
    let input = LayerInput {
        mean: both(|inputs| inputs.mean_axis(Axis(0)).unwrap().to_vec()),
        patches: both(|inputs| inputs.iter().copied().collect()),
    };
    let mut fit = LayerFit {
        layer,
        input: &input,
        float_weights: layer.float_weights(&network),
        float_bias: layer.float_bias(&network),
        refitted: None,
        scale_floors: vec![0.0; OUTPUTS],
        is_centred: switches.bias_correction,
        weights,
        hessians: OnceLock::new(),
    };
    methods(switches).iter().for_each(|method| method.improve(&mut fit).unwrap());

    let restored = Array2::from_shape_vec(floats.dim(), fit.weights.restored(&layer.linear, &layer.grid())).unwrap();
    let shift = Array1::from(fit.weights.bias.clone().unwrap()) - Array1::from(fit.float_bias.unwrap());
    let fresh = draw(2, 2000);
    let expected = fresh.float.dot(&floats.t());
    let error = fresh.quantized.dot(&restored.t()) + shift - &expected;
    10.0 * (expected.pow2().sum() / error.pow2().sum()).log10()
}

fn gain(switches: Methods, bits: u8, draw: Draw, count: usize) -> f32 {
    fresh_db(switches, bits, draw, count) - fresh_db(NONE, bits, draw, count)
}

#[test]
fn gptq_hides_the_rounding_error_where_the_inputs_do_not_go() {
    for bits in [4, 8] {
        let gain = gain(Methods { compensated_rounding: true, ..NONE }, bits, correlated, 2000);
        assert!(gain > 6.0, "{bits} bits: {gain}");
    }
}

#[test]
fn gptq_does_not_trust_the_chance_correlations_of_few_samples() {
    let gain = gain(Methods { compensated_rounding: true, ..NONE }, 4, independent, INPUTS / 2);
    assert!(gain > -0.3, "{gain}");
}

#[test]
fn a_search_finds_better_scales_than_the_largest_weight_gives() {
    let gain = gain(Methods { weight_scale_search: true, ..NONE }, 4, independent, 2000);
    assert!(gain > 0.5, "{gain}");
}

#[test]
fn refit_averages_away_the_noise_of_earlier_layers() {
    // Six causes are seen through 48 noisy features, so at best an eighth of the noise remains: 9 dB.
    let gain = gain(Methods { refit: true, ..NONE }, 8, |seed, count| disturbed(correlated, seed, count), 8000);
    assert!(gain > 6.0, "{gain}");
}

#[test]
fn refit_does_not_fit_the_noise_of_few_samples() {
    let gain = gain(Methods { refit: true, ..NONE }, 8, |seed, count| disturbed(independent, seed, count), 2 * INPUTS);
    assert!(gain > -0.1, "{gain}");
}

#[test]
fn bias_correction_removes_the_error_that_the_inputs_mean_makes() {
    // The mean has 27 times the power of the variation, so 14.5 dB of the error is a constant.
    let offset: Draw = |seed, count| exact(noise(seed, count, INPUTS) + 3.0);
    let gain = gain(Methods { bias_correction: true, ..NONE }, 4, offset, 500);
    assert!(gain > 10.0, "{gain}");
}
