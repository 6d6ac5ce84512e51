//! Which channels are scaled, that the outputs stay, and that a wrong patch is caught.

use super::*;
use crate::calibrate::{Wanted, channel_axes};
use crate::evaluate::tests::{judge, over, samples};
use crate::exec::Program;
use crate::passes::sketch::{assert_close, operators, run, sketch};
use crate::sensitivity::Gradients;
use crate::settings::Settings;
use crate::stages;
use crate::transform::{Transform, Transformed};

/// Channel 0 of `a` is 60 times as large as the others.
const UNEVEN: &str = "input x 1,4,4,3; w = random 4,4,1,1; sizes = floats 60,1,1,1; shape = ints 4,1,1,1; \
    column = Reshape sizes shape; uneven = Mul w column; a = Conv x uneven";
/// A layer that reads `b`, and to which each of those channels matters alike.
const READER: &str = "v = random 4,4,1,1; row = ints 1,4,1,1; across = Reshape sizes row; even = Div v across; \
    y = Conv b even; return y";

fn value(network: &Network, name: &str) -> ValueId {
    network.nodes().flat_map(Node::output_values).find(|&value| network[value].name == name).unwrap()
}

fn applied(network: &Network, scaling: &Scaling) -> crate::error::Result<Transformed> {
    Transformed::new(network, &[Transform::ChannelScaling(scaling.clone())])
}

/// The optimized network, and the scaling that is chosen for it, after checking that it keeps the outputs.
fn chosen(text: &str) -> (Network, Scaling) {
    let settings = Settings::default();
    let stages::Optimized { network, plan, .. } = stages::optimize(sketch(17, text), &settings).unwrap();
    let (samples, axes) = (samples(&network, 32), channel_axes(&network));
    let (judge, wanted) =
        (judge(&network, &samples, &settings), Wanted { axes: Some(axes.clone()), ..Wanted::default() });
    let statistics = Statistics::collect(&judge.reference.float, &wanted, &over(&samples), &|_, _| ()).unwrap();
    let gradients =
        Gradients::new([&crate::sensitivity::GradientSums::collect(&judge, &plan, &axes, &over(&samples)).unwrap()]);
    let context = Context {
        network: &network,
        plan: &plan,
        target: &Target::resolve(None, network.format).unwrap(),
        axes: &axes,
        statistics: &statistics,
        sensitivities: &Sensitivities::new(&network, &statistics, gradients),
        corrects_bias: true,
    };
    let scaling = Scaling::choose(context).unwrap_or_default();
    assert_close(&run(&applied(&network, &scaling).unwrap().network), &run(&network), text);
    (network, scaling)
}

/// How much more the first channel of a value is divided by than any other.
fn first_factor(network: &Network, scaling: &Scaling, name: &str) -> f32 {
    let transformed = applied(network, scaling).unwrap();
    let factors = transformed.origin(value(network, name)).1.unwrap_or_else(|| panic!("`{name}` is not scaled"));
    factors[0] / factors[1..].iter().copied().fold(0.0, f32::max)
}

#[test]
fn a_large_channel_is_levelled_through_a_relu_without_new_nodes() {
    let (network, scaling) = chosen(&format!("{UNEVEN}; b = Relu a; {READER}"));
    assert!((20.0..120.0).contains(&first_factor(&network, &scaling, "b")));
    assert_eq!(operators(&applied(&network, &scaling).unwrap().network), operators(&network));
}

#[test]
fn scaling_passes_through_a_concat_and_a_batch_norm() {
    let (network, scaling) = chosen(&format!(
        "{UNEVEN}; other = Conv x w; both = Concat a other axis=1; gain = floats 0.02,1,1,1,1,1,1,1; shift = random 8; \
         one = floats 1,1,1,1,1,1,1,1; normed = BatchNormalization both gain shift shift one; active = Relu normed; \
         v = random 4,8,1,1; y = Conv active v; return y"
    ));
    assert!(first_factor(&network, &scaling, "a") > 15.0 && first_factor(&network, &scaling, "both") > 15.0);
    assert_eq!(operators(&applied(&network, &scaling).unwrap().network), operators(&network));
}

#[test]
fn a_constant_per_row_is_not_divided_although_rows_are_as_many_as_channels() {
    for shape in ["4,1", "1,1,4,1"] {
        let (network, scaling) = chosen(&format!("{UNEVEN}; rows = random {shape}; b = Add a rows; {READER}"));
        assert!(operators(&network).contains("Add") && scaling.constants.is_empty(), "{shape}");
    }
}

/// A layer, the addition of a constant, and another layer, with a patch that takes the constant for one per channel.
fn patched(constant_shape: &str) -> (Network, Scaling) {
    let text = format!("input x 1,4,4,3; w = random 4,4,1,1; c = random {constant_shape}");
    let network = sketch(17, &format!("{text}; a = Conv x w; b = Add a c; y = Conv b w; return y"));
    let [first, add, last] = network.nodes().map(|node| node.id).collect_array().unwrap();
    let layers = [(first, None, Some(0)), (last, Some(0), None)];
    let scaling = Scaling {
        factors: vec![vec![1.5, 1.0, 1.0, 1.0]],
        layers: layers.map(|(node, inputs, outputs)| (node, LayerFactors { inputs, outputs })).into(),
        constants: vec![((add, 1), 0)],
        ..Scaling::default()
    };
    (network, scaling)
}

#[test]
fn the_judge_catches_a_patch_that_changes_the_function() {
    for (shape, is_right) in [("4,1,1", true), ("4,1", false)] {
        let (network, scaling) = patched(shape);
        let (samples, scaled) = (samples(&network, 2), applied(&network, &scaling).unwrap().network);
        let judge = judge(&network, &samples, &Settings::default());
        assert_eq!(judge.keeps_outputs(&Program::new(&scaled).unwrap(), &over(&samples)).unwrap(), is_right);
    }
}

#[test]
fn factors_that_do_not_fit_are_refused() {
    let (network, scaling) = patched("4,1,1");
    let vectors = [vec![1.0; 3], vec![], vec![1.0, 0.0, 1.0, 1.0], vec![-1.0; 4], vec![f32::NAN; 4]];
    for factors in vectors.map(|vector| vec![vector]).into_iter().chain([vec![]]) {
        assert!(applied(&network, &Scaling { factors: factors.clone(), ..scaling.clone() }).is_err(), "{factors:?}");
    }
}
