"""Where integers are used and where they are not, judged on the runtimes."""

import numpy as np
import onnx_runtimes
import pytest
import tflite_runtimes
from onnx_support import FLOAT_KERNELS, kernels, sqnr_db
from target_support import Trial, kernel, matrix, normal, onnx_model
from tflite_cases import IMAGE, RELU, VALID, Graph, ints, options
from tflite_runtimes import operators

MAP = (1, 8, 8, 8)
PAD = "<pads=[1,1,1,1]>"


def lite_layer(g, x, width, activation=0, bias=0.0):
    *outer, depth = g.shape(x)
    table = options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=activation)
    operands = [x, kernel(width, 1, 1, depth, seed=x), np.full(width, bias, np.float32)]
    return g.op("CONV_2D", operands, [*outer, width], table)


def lite(build):
    g = Graph.main()
    return g.returns(build(g, g.input("x", IMAGE)))


def between_convolutions(middle, **constants):
    """`middle` computes `h` from `a`."""
    text = f"a = Conv{PAD}(x, w) {middle} b = Conv(h, u) r = Relu(b) y = Conv(r, v)"
    weights = {"w": kernel(8, 8, 3, 3), "u": kernel(8, 8, 1, 1), "v": kernel(8, 8, 1, 1, seed=1)}
    return onnx_model(f"g (float[1,8,8,8] x) => (float[1,8,8,8] y) {{ {text} }}", **weights, **constants)


def test_a_map_with_a_large_offset_keeps_its_variation(tmp_path):
    text = f"g (float[1,8,8,8] x) => (float[1,1,8,8] y) {{ a = Conv{PAD}(x, w) r = Relu(a) y = Conv{PAD}(r, v, c) }}"
    trial = Trial(tmp_path, onnx_model(text, w=kernel(32, 8, 3, 3), v=kernel(1, 32, 3, 3), c=np.float32([1013])), MAP)
    trial.run(scheme="QAsymmU8")
    assert trial.worst_channel_db(axis=2) > 25
    assert kernels(trial.result)["QLinearConv"] == 1


def test_a_lone_layer_is_integer_when_the_scheme_is_named(tmp_path):
    text = "g (float[1,8,8,8] x) => (float[1,8,8,8] y) { y = Conv(x, w) }"
    trial = Trial(tmp_path, onnx_model(text, w=kernel(8, 8, 1, 1)), MAP)
    trial.run(scheme="QAsymmU8")
    assert kernels(trial.result)["QLinearConv"] == 1


def test_a_final_clamp_is_not_rounded(tmp_path):
    text = "g (float[1,32] x) => (float[1,4] y) { a = Gemm(x, w) r = Relu(a) b = Gemm(r, v, c) y = Relu(b) }"
    trial = Trial(tmp_path, onnx_model(text, w=matrix(32, 64), v=matrix(64, 4), c=np.float32([1013] * 4)), (1, 32))
    trial.run(scheme="QAsymmU8")
    assert trial.worst_channel_db() > 25
    assert kernels(trial.result)["QGemm"] == 1


def test_litert_keeps_the_variation_about_an_offset(tmp_path):
    trial = Trial(tmp_path, lite(lambda g, x: lite_layer(g, lite_layer(g, x, 64, RELU), 1, bias=200)), IMAGE)
    trial.run(scheme="QAsymmS8")
    assert trial.worst_channel_db() > 25


def test_litert_keeps_a_score_beside_coordinates(tmp_path):
    def build(g, x):
        features = lite_layer(g, x, 32, RELU)
        places, score = (g.op("LOGISTIC", [lite_layer(g, features, width)], [1, 6, 8, width]) for width in (6, 1))
        pixels = g.op("MUL", [places, np.float32([640])], [1, 6, 8, 6], options("Mul"))
        return g.op("CONCATENATION", [pixels, score], [1, 6, 8, 7], options("Concatenation", axis=3))

    trial = Trial(tmp_path, lite(build), IMAGE)
    trial.run(scheme="QAsymmS8")
    assert trial.worst_channel_db() > 25


@pytest.mark.parametrize("value", [-3.4e38, -np.inf])
@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_a_tflite_pad_value_sets_no_scale(tmp_path, target, value):
    def build(g, x):
        stem = lite_layer(g, x, 8, RELU)
        padded = g.op("PADV2", [stem, ints([[0, 0], [1, 1], [1, 1], [0, 0]]), np.float32([value])], [1, 8, 10, 8])
        table = options("Pool2D", padding=VALID, strideH=1, strideW=1, filterHeight=3, filterWidth=3)
        parts = [g.op("MAX_POOL_2D", [padded], [1, 6, 8, 8], table), lite_layer(g, stem, 8)]
        return lite_layer(g, g.op("CONCATENATION", parts, [1, 6, 8, 16], options("Concatenation", axis=3)), 4)

    trial = Trial(tmp_path, lite(build), IMAGE)
    trial.run(target=target, scheme="QAsymmS8")
    assert trial.worst_channel_db(run=tflite_runtimes.micro if target == "tflite-micro" else None) > 22
    assert operators(trial.result).count("QUANTIZE") == (target == "litert")


@pytest.mark.parametrize("value", [-3.4e38, -np.inf])
@pytest.mark.parametrize("target", ["onnxruntime", "qnn"])
def test_an_onnx_pad_value_sets_no_scale(tmp_path, target, value):
    middle = "p = Pad(a, pads, low) h = MaxPool<kernel_shape=[3,3]>(p)"
    trial = Trial(tmp_path, between_convolutions(middle, pads=[0, 0, 1, 1] * 2, low=value), MAP)
    trial.run(target=target, scheme="QAsymmU8")
    run = onnx_runtimes.unfused if target == "qnn" else onnx_runtimes.cpu
    assert sqnr_db(trial.outputs(trial.source), run(trial.result, trial.samples)) > 25


@pytest.mark.parametrize("function", ["Log(m)", "Sqrt(m)", "Reciprocal(m)", "Pow(m, third)", "Div(third, m)"])
@pytest.mark.parametrize("settings", [{"activations": "float"}, {"scheme": "QAsymmU8", "effort": "best"}])
def test_a_filter_bank_stays_inside_the_domain_of_the_function_after_it(tmp_path, function, settings):
    """The filters have faint skirts, and the samples' levels span 80 dB."""
    bank = np.exp(-np.abs(np.arange(64)[:, None] - 8 * np.arange(8))).astype(np.float32)
    levels = 10 ** np.random.default_rng(0).uniform(-4, 0, (96, 1, 1, 1)).astype(np.float32)
    nodes = f"p = Mul(x, x) m = MatMul(p, bank) f = {function} t = Tanh(f) y = MatMul(t, w)"
    text = f"g (float[1,4,64] x) => (float[1,4,16] y) {{ {nodes} }}"
    trial = Trial(
        tmp_path, onnx_model(text, bank=bank, w=matrix(8, 16), third=0.33), samples=normal(96, 1, 4, 64) * levels
    )
    trial.run(**settings)
    assert sqnr_db(trial.outputs(trial.source), trial.outputs(trial.result)) > 25


GELU = "d = Div(a, root) e = Erf(d) p = Add(e, one) m = Mul(a, p) h = Mul(m, half)"
NORM = """mean = ReduceMean<axes=[-1]>(a) c = Sub(a, mean) s = Pow(c, two) var = ReduceMean<axes=[-1]>(s)
    l = Add(var, tiny) q = Sqrt(l) n = Div(c, q) k = Mul(n, gain) h = Add(k, shift)"""
SILU = "s = Sigmoid(a) h = Mul(a, s)"
CONSTANTS = {"root": 2**0.5, "one": 1, "half": 0.5, "two": 2, "tiny": 1e-5}
CONSTANTS |= {"gain": normal(8, scale=0.1) + 1, "shift": normal(8, scale=0.1)}


@pytest.mark.parametrize(
    ("middle", "fused", "override"),
    [
        (GELU, "Gelu", ""),
        (
            "k = Mul(a, gain) " + GELU.replace("(a,", "(k,"),
            "Gelu",
            'override = [{ tensors = "k", activations = "float" }]',
        ),
        (NORM, "LayerNormalization", ""),
        (SILU, "QuickGelu", 'override = [{ op = "Sigmoid", activations = "float" }]'),
        (SILU, "QLinearSigmoid", ""),
    ],
)
def test_fusions_stay_whole_between_integer_layers(tmp_path, middle, fused, override):
    trial = Trial(tmp_path, between_convolutions(middle, **CONSTANTS), MAP)
    trial.run(override, scheme="QAsymmU8")
    found = kernels(trial.result)
    assert (found[fused], found["QLinearConv"]) == (1, 2)
    assert not {"Erf", "Sqrt", "Sigmoid"} & found.keys()
    assert trial.worst_channel_db(axis=2) > 20


@pytest.mark.parametrize("form", [{}, {"weight_bits": 4}, {"granularity": "block", "block_size": 16}])
def test_weights_only_convolutions_run_in_the_float_networks_kernels(tmp_path, form):
    nodes = f"a = Conv{PAD}(x, w, b) r = Relu(a) c = Conv{PAD}(r, v, b) s = Add(c, a) y = Relu(s)"
    text = f"g (float[1,32,8,8] x) => (float[1,32,8,8] y) {{ {nodes} }}"
    model = onnx_model(text, w=kernel(32, 32, 3, 3), v=kernel(32, 32, 3, 3, seed=1), b=normal(32))
    trial = Trial(tmp_path, model, (1, 32, 8, 8))
    promised = trial.run(activations="float", **form)["accuracy"]["outputs"][0]["sqnr_db"]
    assert kernels(trial.result) == kernels(trial.source)
    assert sqnr_db(trial.outputs(trial.source), trial.outputs(trial.result)) == pytest.approx(promised, abs=0.1)
    assert trial.result.stat().st_size < 0.4 * trial.source.stat().st_size


def test_weights_only_dense_layers_run_in_the_float_networks_kernels(tmp_path):
    nodes = f"""i = MatMul(x, w) a = Add(i, b) {GELU} o = MatMul(h, v) z = Add(o, x)
        n = LayerNormalization(z, gain, shift) f = Flatten(n) g = Gemm<transB=1>(f, u, shift) y = Relu(g)"""
    weights = {"w": matrix(8, 32), "b": normal(32), "v": matrix(32, 8), "u": kernel(8, 32)}
    model = onnx_model(f"g (float[1,4,8] x) => (float[1,8] y) {{ {nodes} }}", **weights, **CONSTANTS)
    trial = Trial(tmp_path, model, (1, 4, 8))
    trial.run(activations="float", channel_scaling=False)
    assert kernels(trial.result) == kernels(trial.source)
    assert FLOAT_KERNELS & kernels(trial.result).keys()
    assert 30 < sqnr_db(trial.outputs(trial.source), trial.outputs(trial.result)) < 60


@pytest.mark.parametrize("change", ['activations = "float"', 'scheme = "Float32"'])
def test_the_runtime_leaves_a_float_layer_between_integer_ones_in_float(tmp_path, change):
    model = between_convolutions("m = Conv(a, k, shift) h = Relu(m)", k=kernel(8, 8, 1, 1, seed=2), **CONSTANTS)
    trial = Trial(tmp_path, model, MAP)
    trial.run(f'override = [{{ nodes = "m", {change} }}]', scheme="QAsymmU8")
    assert kernels(trial.result)["QLinearConv"] == 2


def test_a_dense_layer_before_a_float_residual_runs_in_integers(tmp_path):
    text = "g (float[1,32] x) => (float[1,32] y) { a = MatMul(x, w) y = Add(a, x) }"
    trial = Trial(tmp_path, onnx_model(text, w=matrix(32, 32)), (1, 32))
    trial.run(scheme="QAsymmU8")
    assert not FLOAT_KERNELS & kernels(trial.result).keys()


@pytest.mark.parametrize("clamp", ["Relu(b)", "Clip(b, low, one)"])
def test_a_dense_layer_with_a_bias_and_a_clamp_runs_in_integers(tmp_path, clamp):
    text = f"g (float[1,32] x) => (float[1,32] y) {{ a = MatMul(x, w) b = Add(a, c) r = {clamp} y = MatMul(r, w) }}"
    trial = Trial(tmp_path, onnx_model(text, w=matrix(32, 32), c=normal(32), low=-0.5, one=9), (1, 32))
    trial.run(scheme="QAsymmU8")
    assert not FLOAT_KERNELS & kernels(trial.result).keys()
