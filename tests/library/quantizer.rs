//! Overriding, refining and exporting, on networks built in code.

use ndarray::{Array2, array, aview2};
use quantline::settings::{Effort, Integer, Quantize, Strategy};
use quantline::{Attribute, Input, Network, NetworkBuilder, Quantizer, Range, Settings};

const SAMPLES: [[f32; 3]; 3] = [[1.0, -2.0, 0.5], [3.0, 0.25, -1.0], [-0.5, 1.5, 2.0]];

/// `relu(fc(x)) + x`, which the real Arm NN calibrated on `SAMPLES`.
fn residual() -> Network {
    let mut builder = NetworkBuilder::default();
    let x = builder.input("x", &[1, 3]);
    let weights = builder.constant("w", array![[0.5f32, -1.0, 0.25], [1.5, 0.75, -0.5], [-0.25, 2.0, 1.0]].view());
    let bias = builder.constant("b", array![0.125f32, -0.75, 0.5].view());
    let fc = builder.node("fc", "Gemm", &[x, weights, bias], &[]);
    let relu = builder.node("relu", "Relu", &[fc], &[]);
    let add = builder.node("add", "Add", &[relu, x], &[]);
    builder.finish(&[add]).unwrap()
}

fn like_arm_nn() -> Settings {
    let mut settings = Settings::default();
    settings.quantize.effort = Effort::Fast;
    settings.quantize.preserve_type = Some(false);
    settings
}

fn refine(quantizer: &mut Quantizer, samples: &[[f32; 3]]) {
    samples.iter().for_each(|&sample| quantizer.refine([Input::new(0, aview2(&[sample]))]).unwrap());
}

fn bounds(quantizer: &mut Quantizer, tensor: &str) -> (f32, f32) {
    let Range { min, max } = quantizer.range(tensor).unwrap();
    (min, max)
}

#[test]
fn refining_widens_ranges_to_arm_nns_scales() {
    let mut quantizer = Quantizer::new(residual(), &like_arm_nn()).unwrap();
    refine(&mut quantizer, &SAMPLES[..1]);
    assert_eq!(bounds(&mut quantizer, "fc"), (-2.5, 2.25));
    refine(&mut quantizer, &SAMPLES[1..]);
    assert_eq!(bounds(&mut quantizer, "fc"), (-5.5625, 4.875));
    for _ in 0..2 {
        let quantized = quantizer.export().unwrap();
        let params = ["x", "relu", "add"].map(|tensor| quantized.params(tensor).map(|p| (p.scale, p.offset)).unwrap());
        assert_eq!(params, [(0.019607844, 102), (0.019117648, 0), (0.03284314, 61)]);
    }
}

#[test]
fn an_override_wins_whenever_it_is_given() {
    for before in 0..=SAMPLES.len() {
        let mut quantizer = Quantizer::new(residual(), &like_arm_nn()).unwrap();
        refine(&mut quantizer, &SAMPLES[..before]);
        quantizer.override_input_range(0, -2.0, 8.0).unwrap();
        refine(&mut quantizer, &SAMPLES[before..]);
        assert_eq!(bounds(&mut quantizer, "x"), (-2.0, 8.0));
        assert_eq!(quantizer.export().unwrap().params("x").unwrap().offset, 51);
    }
}

#[test]
fn mistakes_are_refused_and_change_nothing() {
    let mut quantizer = Quantizer::new(residual(), &like_arm_nn()).unwrap();
    assert!(quantizer.override_input_range(1, 0.0, 1.0).unwrap_err().to_string().contains("binding id 1"));
    assert!(quantizer.override_input_range("x", 1.0, 0.0).is_err());
    assert!(quantizer.refine([Input::new("x", aview2(&[[1.0f32, 2.0]]))]).is_err());
    assert!(quantizer.range("rleu").is_err());
    assert!(quantizer.export().err().unwrap().to_string().contains("no calibration samples"));
    refine(&mut quantizer, &SAMPLES);
    assert_eq!(bounds(&mut quantizer, "x"), (-2.0, 3.0));
}

#[test]
fn the_static_table_is_arm_nns_without_its_defects() {
    let mut builder = NetworkBuilder::default();
    let [a, b] = ["a", "b"].map(|name| builder.input(name, &[2, 2]));
    let [low, high] = [-1.0f32, 6.0].map(|bound| builder.constant("bound", ndarray::aview0(&bound)));
    let unary = [
        ("Relu", (0.0, 15.0)),
        ("Softplus", (0.0, 15.0)),
        ("Abs", (0.0, 15.0)),
        ("LeakyRelu", (-5.0, 15.0)),
        ("Tanh", (-1.0, 1.0)),
        ("Sigmoid", (0.0, 1.0)),
        ("Softmax", (0.0, 1.0)),
        ("Elu", (-15.0, 15.0)),
        ("Transpose", (-2.0, 7.0)),
    ];
    let mut outputs: Vec<_> = unary.iter().map(|(op, _)| builder.node(op, op, &[a], &[])).collect();
    outputs.extend(["Add", "Mul"].map(|op| builder.node(op, op, &[a, b], &[])));
    outputs.push(builder.node("Concat", "Concat", &[a, b], &[("axis", Attribute::Int(0))]));
    outputs.push(builder.node("Clip", "Clip", &[a, low, high], &[]));
    let mut settings = like_arm_nn();
    settings.refine.strategy = Some(Strategy::Static);
    let mut quantizer = Quantizer::new(builder.finish(&outputs).unwrap(), &settings).unwrap();
    assert_eq!(bounds(&mut quantizer, "a"), (-15.0, 15.0));
    quantizer.override_input_range("a", -2.0, 7.0).unwrap();
    quantizer.override_input_range("b", -9.0, 3.0).unwrap();

    let quantized = quantizer.export().unwrap();
    let others = [("Add", (-20.0, 20.0)), ("Mul", (-15.0, 15.0)), ("Concat", (-9.0, 7.0)), ("Clip", (-1.0, 6.0))];
    for (tensor, (min, max)) in unary.into_iter().chain(others) {
        assert_eq!(bounds(&mut quantizer, tensor), (min, max), "{tensor}");
        let params = quantized.params(tensor).unwrap();
        assert_eq!(params, params.scheme.params(Range { min, max }).unwrap(), "{tensor}");
    }
    assert!(quantized.accuracy().is_none());
}

#[test]
fn samples_beyond_the_memory_budget_still_count() {
    let mut settings = like_arm_nn();
    settings.quantize.memory_budget_mib = Some(0);
    let mut quantizer = Quantizer::new(residual(), &settings).unwrap();
    refine(&mut quantizer, &SAMPLES);
    let params = quantizer.export().unwrap().params("add").unwrap();
    assert_eq!((params.scale, params.offset), (0.03284314, 61));
}

#[test]
fn a_ruined_network_is_not_exported() {
    let mut quantizer = Quantizer::new(residual(), &like_arm_nn()).unwrap();
    quantizer.override_input_range("x", -1e4, 1e4).unwrap();
    refine(&mut quantizer, &SAMPLES);
    assert!(quantizer.export().is_err());
}

/// Three dense layers with correlated inputs and channels of very unlike size, judged on samples of their own.
fn sqnr_of_uneven_network(seed: u64, change: impl Fn(&mut Settings)) -> f64 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut random = |rows, columns| Array2::from_shape_fn((rows, columns), |_| rng.f32() + rng.f32() - 1.0);
    let sizes = Array2::from_shape_fn((1, 32), |(_, channel)| if channel % 8 == 0 { 30.0 } else { 1.0 });
    let mut builder = NetworkBuilder::default();
    let mut tensor = builder.input("x", &[16, 32]);
    // Trained weights have long tails, as products do.
    let mut weights = || random(32, 32) * random(32, 32) * 2.5;
    let layers = [weights() * &sizes, weights() / sizes.t(), weights()];
    for (index, weights) in layers.iter().enumerate() {
        let constants = [builder.constant("w", weights.view()), builder.constant("b", random(1, 32).row(0))];
        tensor = builder.node(&format!("fc{index}"), "Gemm", &[tensor, constants[0], constants[1]], &[]);
        tensor = builder.node(&format!("relu{index}"), "Relu", &[tensor], &[]);
    }
    let mut settings = Settings::default();
    settings.quantize.effort = Effort::Fast;
    settings.quantize.integer = Some(Integer::Everywhere);
    settings.accuracy.min_sqnr_db = Some(f64::NEG_INFINITY);
    change(&mut settings);
    let mut quantizer = Quantizer::new(builder.finish(&[tensor]).unwrap(), &settings).unwrap();
    let mixing = random(6, 32);
    for _ in 0..100 {
        quantizer.refine([Input::new("x", (random(16, 6).dot(&mixing) + 0.5).view())]).unwrap();
    }
    for _ in 0..300 {
        quantizer.evaluate([Input::new("x", (random(16, 6).dot(&mixing) + 0.5).view())], None).unwrap();
    }
    let accuracy = quantizer.export().unwrap().accuracy().unwrap().clone();
    assert!(accuracy.held_out && accuracy.samples == 300);
    accuracy.outputs[0].sqnr_db
}

#[test]
fn each_accuracy_method_lowers_the_error() {
    let scaled = |settings: &mut Settings| settings.quantize.channel_scaling = Some(true);
    assert!(sqnr_of_uneven_network(7, scaled) > sqnr_of_uneven_network(7, |_| {}) + 10.0);

    let at_4_bits = |switch: fn(&mut Quantize) -> &mut Option<bool>, seed, on| {
        sqnr_of_uneven_network(seed, |settings| {
            scaled(settings);
            settings.quantize.weight_bits = 4;
            settings.quantize.bias_correction = Some(true);
            *switch(&mut settings.quantize) = Some(on);
        })
    };
    // In so small a network, luck in rounding moves one result by several decibels.
    let gain = |switch| {
        let gains = (0..24).map(|seed| at_4_bits(switch, seed, true) - at_4_bits(switch, seed, false));
        gains.sum::<f64>() / 24.0
    };
    let gains = [
        gain(|quantize| &mut quantize.bias_correction),
        gain(|quantize| &mut quantize.weight_scale_search),
        gain(|quantize| &mut quantize.refit),
        gain(|quantize| &mut quantize.compensated_rounding),
    ];
    assert!(gains.iter().zip([0.5, 0.3, 1.0, 3.0]).all(|(gain, least)| *gain > least), "{gains:?}");
}

#[test]
fn a_limit_is_met_by_raising_precision() {
    let plain = sqnr_of_uneven_network(7, |_| {});
    assert!(sqnr_of_uneven_network(7, |settings| settings.accuracy.min_sqnr_db = Some(plain + 6.0)) >= plain + 6.0);
}
