//! Plans for small networks: placement, encodings, weight forms and solving.

use itertools::Itertools;

use super::*;
use crate::lower;
use crate::passes::sketch::sketch;
use crate::settings::{Granularity, Override};

/// Defines the input `x` and weights for convolutions that keep its shape.
const MAP: &str = "input x 1,4,6,6; w = random 4,4,1,1";

fn settings(target: &str, scheme: Scheme) -> Settings {
    let mut settings = Settings::default();
    (settings.quantize.target, settings.quantize.scheme) = (Some(target.into()), Some(scheme));
    settings
}

fn target(settings: &Settings) -> Target {
    Target::resolve(settings.quantize.target.as_deref(), Format::Onnx).unwrap()
}

struct Planned {
    network: Network,
    plan: Plan,
    target: Target,
}

impl Planned {
    fn new(text: &str, settings: &Settings) -> Self {
        Self::adjusted(text, settings, &[])
    }

    /// With the nodes in `floats` adjusted to float activations.
    fn adjusted(text: &str, settings: &Settings, floats: &[&str]) -> Self {
        let (network, target) = (sketch(17, text), target(settings));
        let float = Adjustment { activations: Some(Activations::Float), ..Adjustment::default() };
        let nodes = network.nodes().filter(|node| floats.contains(&network.label(node)));
        let constraints =
            Constraints { adjusted: nodes.map(|node| (node.id, float.clone())).collect(), ..Constraints::default() };
        Self { plan: Plan::new(&network, settings, &target, &constraints).unwrap(), network, target }
    }

    /// A letter for each node: integer, run-time ranges, weights only, half or float.
    fn computes(&self) -> String {
        let letter = |node| match self.plan.compute(node) {
            Compute::Integer(_) => 'i',
            Compute::Runtime => 'r',
            Compute::WeightsOnly => 'w',
            Compute::Half => 'h',
            Compute::Given => 'g',
            Compute::Float => 'f',
        };
        self.network.nodes().map(letter).collect()
    }

    fn node(&self, name: &str) -> &Node {
        self.network.nodes().find(|node| self.network.label(node) == name).unwrap()
    }

    fn layer(&self, name: &str) -> &Layer {
        &self.plan.layers[&self.node(name).id]
    }

    fn stored(&self, name: &str) -> Option<EncodingId> {
        self.plan.stored.get(&self.node(name).output(0)?).copied()
    }

    fn solved(&self, range: Range) -> Quantization {
        Quantization::nearest(&self.network, &self.plan, &self.target, &|_, _| range).unwrap()
    }
}

/// The exported network, with every activation between -1 and 1.
pub fn lowered(network: &Network, settings: &Settings) -> Network {
    let target = target(settings);
    let plan = Plan::new(network, settings, &target, &Constraints::default()).unwrap();
    let quantization = Quantization::nearest(network, &plan, &target, &|_, _| Range::of(-1.0, 1.0)).unwrap();
    lower::export(network, &plan, &quantization, &target).unwrap()
}

#[test]
fn integers_run_between_layers_and_stop_before_a_float_output() {
    let cases = [
        ("onnxruntime", "a = Conv x w; s = Sigmoid a; b = Conv s w; y = Conv b w", "iiiw"),
        ("onnxruntime", "a = Conv x w; t = Tanh a; n = Sin t; b = Conv n w; y = Conv b w", "iffiw"),
        ("onnxruntime", "s = Sigmoid x; a = Conv s w; b = Conv a w; y = Sigmoid b", "fiwf"),
        ("onnxruntime", "a = Conv x w; b = Conv a w; c = Conv b w; y = Add c a", "iiwf"),
        ("onnxruntime", "a = Conv x w; y = Sigmoid a", "if"),
        ("openvino", "a = Conv x w; b = Conv a w; y = Sigmoid b", "iif"),
        ("qnn", "s = Sigmoid x; a = Conv s w; b = Conv a w; y = Sigmoid b", "iiii"),
    ];
    for (target, nodes, expected) in cases {
        let planned = Planned::new(&format!("{MAP}; {nodes}; return y"), &settings(target, Scheme::QAsymmU8));
        assert_eq!(planned.computes(), expected, "{target}: {nodes}");
    }
}

#[test]
fn integer_ends_the_static_strategy_and_overrides_keep_the_last_layer_integer() {
    let text = format!("{MAP}; a = Conv x w; y = Conv a w; return y");
    let changes: [fn(&mut Settings); 3] = [
        |settings| settings.quantize.preserve_type = Some(false),
        |settings| settings.refine.strategy = Some(Strategy::Static),
        |settings| {
            settings.overrides =
                vec![Override { nodes: Some("y".into()), scheme: Some(Scheme::QAsymmU8), ..Override::default() }];
        },
    ];
    for change in changes {
        let mut settings = settings("onnxruntime", Scheme::QAsymmU8);
        change(&mut settings);
        assert_eq!(Planned::new(&text, &settings).computes(), "ii");
    }
}

#[test]
fn a_node_adjusted_to_float_activations_computes_in_floats() {
    let text = format!("{MAP}; a = Conv x w; s = Sigmoid a; b = Conv s w; c = Conv b w; y = Conv c w; return y");
    for (target, expected) in [("onnxruntime", "ifwiw"), ("qnn", "iffii")] {
        assert_eq!(Planned::adjusted(&text, &settings(target, Scheme::QAsymmU8), &["s", "b"]).computes(), expected);
    }
}

#[test]
fn a_layer_before_a_limited_domain_stays_float_or_keeps_its_signs() {
    let text = |guard| {
        format!("{MAP}; e = float 0.001; a = Conv x w; {guard}; l = Log g; b = Conv l w; y = Conv b w; return y")
    };
    let cpu = settings("onnxruntime", Scheme::QAsymmU8);
    for (guard, is_at_risk) in
        [("g = Add a e", true), ("g = Relu a", true), ("g = Clip a e", false), ("g = Exp a", false)]
    {
        assert_eq!(Planned::new(&text(guard), &cpu).computes().starts_with('f'), is_at_risk, "{guard}");
        let on_npu = Planned::new(&text(guard), &settings("qnn", Scheme::QAsymmU8));
        assert_eq!((on_npu.layer("a").keeps_signs, on_npu.layer("a").bias_site.is_none()), (is_at_risk, is_at_risk));
    }
}

#[test]
fn movers_and_absorbed_clamps_share_an_encoding() {
    let nodes = "a = Conv x w; r = Relu a; p = MaxPool r kernel_shape=[2,2]; b = Conv p w; y = Conv b w";
    let planned = Planned::new(&format!("{MAP}; {nodes}; return y"), &settings("onnxruntime", Scheme::QAsymmU8));
    let [a, r, p, b, y] = ["a", "r", "p", "b", "y"].map(|name| planned.stored(name));
    assert!(a.is_some() && [a, r, p].iter().all_equal() && b.is_some() && b != a && y.is_none());
    assert_eq!(planned.plan.absorbed.len(), 1);
}

#[test]
fn a_huge_pad_value_is_in_no_encodings_range() {
    let nodes = "a = Conv x w; n = ints 0,0,1,1,0,0,1,1; v = float -3e38; p = Pad a n v;
        m = MaxPool p kernel_shape=[3,3]; b = Conv m w; y = Conv b w";
    for target in ["onnxruntime", "qnn"] {
        let planned = Planned::new(&format!("{MAP}; {nodes}; return y"), &settings(target, Scheme::QAsymmU8));
        let members = &planned.plan.encodings[planned.stored("m").unwrap().0].members;
        assert_eq!(members[..], [planned.node("a").output(0).unwrap()], "{target}");
    }
}

#[test]
fn weights_take_the_nearest_form_that_the_target_runs() {
    use Granularity::{Block, Channel, Tensor};
    let dense = |width| format!("input x 1,{width}; w = random {width},8; y = MatMul x w; return y");
    let upsampler = "input x 1,4,6,6; w = random 4,1,2,2; y = ConvTranspose x w group=4; return y".to_owned();
    let cases = [
        ("onnxruntime", dense(96), (4, Block), (4, Block)),
        ("openvino", dense(96), (4, Block), (4, Channel)),
        ("tensorrt", dense(128), (4, Block), (4, Block)),
        ("tensorrt", dense(96), (4, Block), (8, Channel)),
        ("tensorrt", dense(128), (8, Block), (8, Channel)),
        ("qnn", dense(96), (4, Channel), (4, Channel)),
        ("qnn", dense(96), (4, Tensor), (8, Tensor)),
        ("qnn", upsampler, (8, Channel), (8, Tensor)),
    ];
    for (name, text, (bits, granularity), expected) in cases {
        let mut settings = settings(name, if name == "tensorrt" { Scheme::QSymmS8 } else { Scheme::QAsymmU8 });
        (settings.quantize.weight_bits, settings.quantize.granularity, settings.quantize.block_size) =
            (bits, granularity, 64);
        let form = Planned::new(&text, &settings).layer("y").form;
        assert_eq!((form.bits, form.granularity), expected, "{name}: {text}");
    }
}

#[test]
fn only_8_bit_kernels_limit_pairs_of_weights_and_only_float_layers_are_folded() {
    let text = format!(
        "{MAP}; d = random 4,1,3,3; v = random 4,4,1,1; a = Conv x w; b = Conv a d group=4; y = Conv b v; return y"
    );
    let planned = Planned::new(&text, &settings("onnxruntime", Scheme::QAsymmU8));
    let forms = ["a", "b", "y"].map(|name| (planned.layer(name).form.saturates, planned.layer(name).is_folded));
    assert_eq!(forms, [(true, false), (false, false), (false, true)]);
}

#[test]
fn solving_covers_the_range_and_leaves_room_for_the_bias() {
    let text = format!("{MAP}; c = floats 1e9,0,0,0; a = Conv x w c; y = Conv a w; return y");
    let planned = Planned::new(&text, &settings("onnxruntime", Scheme::QAsymmU8));
    let (solved, layer) = (planned.solved(Range::of(-1.0, 4.1)), planned.node("a").id);
    let params = solved[planned.stored("a").unwrap()];
    assert!((params.scale - 0.02).abs() < 1e-7 && params.offset == 50);
    let bias = solved.restored_bias(&planned.network, &planned.plan, layer);
    assert!((bias.to_f32()[0] / 1e9 - 1.0).abs() < 1e-6);
    assert!(solved.weights[&layer].steps[0].scale > 100.0 * solved.weights[&layer].steps[1].scale);
}

#[test]
fn solving_keeps_fixed_scales_and_widens_tiny_ranges() {
    let text = format!("{MAP}; a = Conv x w; s = Sigmoid a; y = Conv s w; return y");
    let planned = Planned::new(&text, &settings("qnn", Scheme::QAsymmU16));
    let solved = planned.solved(Range::of(0.0, 1e-7));
    assert_eq!(solved[planned.stored("s").unwrap()].scale, 1.0 / 65536.0);
    assert_eq!(solved.ranges[planned.stored("a").unwrap().0], Range::of(0.0, 1e-4));
}

#[test]
fn a_table_and_the_layer_that_reads_it_too_get_equal_codes() {
    let mut settings = settings("onnxruntime", Scheme::QAsymmU8);
    (settings.quantize.activations, settings.quantize.weight_bits) = (Activations::Float, 4);
    settings.quantize.granularity = Granularity::Block;
    let text = "input i 2 int64; t = random 64,32; e = Gather t i; y = Gemm e t transB=1; return y";
    let planned = Planned::new(text, &settings);
    let (table, last) = (planned.layer("e"), planned.layer("y"));
    assert_eq!((last.form, last.form.bits, last.form.granularity), (table.form, 8, Granularity::Channel));
    assert!(table.keeps_weights && last.keeps_weights);
    let solved = Quantization::nearest(&planned.network, &planned.plan, &planned.target, &|_, _| Range::EMPTY).unwrap();
    assert!(solved.weights.values().map(|weights| &weights.codes).all_equal());
}

#[test]
fn the_fewer_weights_a_layer_has_the_fewer_nodes_it_may_add() {
    let mut settings = settings("onnxruntime", Scheme::QAsymmU8);
    settings.quantize.activations = Activations::Runtime;
    let text = "input x 1,64; u = random 64,16; v = random 16,5; w = random 5,4; \
                a = MatMul x u; b = MatMul a v; y = MatMul b w; return y";
    assert_eq!(Planned::new(text, &settings).computes(), "rwf");
}

#[test]
fn what_the_file_has_quantized_stays_and_lends_its_scale() {
    let text = "input x 1,64; s = float 0.25; w = random 64,64; q = QuantizeLinear x s; d = DequantizeLinear q s; \
                y = MatMul d w; return y";
    let planned = Planned::new(text, &settings("onnxruntime", Scheme::QAsymmS8));
    assert_eq!(planned.computes(), "ggi");
    let input = planned.plan.layer_input(planned.node("y").id).unwrap();
    assert_eq!(
        planned.plan.encodings[input.0].fixed,
        Some(Params { scheme: Scheme::QAsymmS8, scale: 0.25, offset: -128 })
    );
}
