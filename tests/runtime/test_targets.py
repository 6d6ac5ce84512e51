"""What single targets need, beyond what the sweep tries."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_runtimes
import pytest
import tflite_runtimes
from onnx_support import FLOAT_KERNELS, attribute, constants, kernels, quantline, session, sqnr_db
from target_support import Trial, kernel, matrix, normal, onnx_model
from tflite_cases import IMAGE, RELU, VALID, Graph, ints, mixed, network, options

MAP = (1, 8, 8, 8)
PAD = "<pads=[1,1,1,1]>"
# .ci/run makes this environment beside the one that runs the tests.
MEDIAPIPE = [
    Path(sys.prefix).with_name("mediapipe") / "bin" / "python",
    Path(__file__).with_name("mediapipe_runner.py"),
]


def maps(nodes, batch=1, **weights):
    return onnx_model(f"g (float[{batch},8,8,8] x) => (float[{batch},8,8,8] y) {{ {nodes} }}", **weights)


def test_micro_gives_relu6_the_scale_of_its_input(tmp_path):
    def build(g, x):
        joined = g.op("CONCATENATION", [x, mixed(g, x)], [1, 6, 8, 8], options("Concatenation", axis=3))
        return g.op("RELU6", [joined], [1, 6, 8, 8])

    trial = Trial(tmp_path, network(build), IMAGE)
    trial.run(target="tflite-micro", scheme="QAsymmS8")
    assert trial.worst_channel_db(run=tflite_runtimes.micro) > 20


def test_openvino_keeps_a_relu_between_unsigned_16_bit_layers(tmp_path):
    model = maps(f"a = Conv{PAD}(x, w) r = Relu(a) y = Conv(r, v)", w=kernel(16, 8, 3, 3), v=kernel(8, 16, 1, 1))
    trial = Trial(tmp_path, model, MAP)
    trial.run(target="openvino", scheme="QAsymmU16")
    assert trial.worst_channel_db(2, onnx_runtimes.openvino) > 30


@pytest.mark.parametrize("scheme", ["QSymmS8", "QAsymmS8"])
def test_openvino_joins_signed_branches(tmp_path, scheme):
    nodes = f"a = Conv{PAD}(x, w) b = Conv{PAD}(x, u) c = Concat<axis=1>(a, b) y = Conv{PAD}(c, v)"
    model = maps(nodes, w=kernel(8, 8, 3, 3), u=kernel(8, 8, 3, 3, seed=1), v=kernel(8, 16, 3, 3))
    trial = Trial(tmp_path, model, MAP)
    trial.run(target="openvino", scheme=scheme)
    assert trial.worst_channel_db(2, onnx_runtimes.openvino) > 25


def test_an_open_axis_on_the_npu_is_refused_with_the_key_that_fixes_it(tmp_path):
    trial = Trial(tmp_path, maps(f"y = Conv{PAD}(x, w)", batch="n", w=kernel(8, 8, 3, 3)), samples=normal(32, *MAP))
    trial.write('quantize.target = "qnn"')
    assert 'input-shapes = { "x" = [?, 8, 8, 8] }' in quantline("plan", "net.toml", cwd=tmp_path, exits=2).stderr
    trial.run("optimize.input-shapes = { x = [1, 8, 8, 8] }", target="qnn", scheme="QAsymmU8")
    assert trial.worst_channel_db(2, onnx_runtimes.npu) > 25


def test_the_npu_gets_a_scale_for_each_column_of_a_product(tmp_path):
    weights = matrix(32, 16) * np.float32([1] * 15 + [100])
    model = onnx_model("g (float[1,8,32] x) => (float[1,8,16] y) { y = MatMul(x, w) }", w=weights)
    trial = Trial(tmp_path, model, samples=normal(32, 1, 8, 32))
    trial.run(target="qnn", scheme="QAsymmU16", effort="fast")
    assert trial.worst_channel_db(run=onnx_runtimes.npu) > 25


@pytest.mark.parametrize("settings", [{"activations": "runtime"}, {"activations": "float"}, {"scheme": "QSymmS16"}])
def test_branches_can_share_the_weights_of_a_feed_forward_block(tmp_path, settings):
    branch = "b () => (float[1,2,16] z) { a = MatMul(x, w) r = Relu(a) z = MatMul(r, v) }"
    nodes = f"m = ReduceMean<keepdims=0>(x) c = Greater(m, zero) y = If<then_branch={branch}, else_branch={branch}>(c)"
    text = f"g (float[1,2,16] x) => (float[1,2,16] y) {{ {nodes} }}"
    trial = Trial(tmp_path, onnx_model(text, w=matrix(16, 1024), v=matrix(1024, 16), zero=0), (1, 2, 16))
    trial.run(**settings, effort="fast")
    assert trial.worst_channel_db() > 25
    assert trial.result.stat().st_size < 0.45 * trial.source.stat().st_size


def tensorrt_graph(trial, **settings):
    """The written graph, and for each value the operator that writes it."""
    trial.run(target="tensorrt", scheme="QSymmS8", **settings)
    onnx.checker.check_model(trial.result, full_check=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(trial.result)).graph
    return graph, {output: node.op_type for node in graph.node for output in node.output}


def test_tensorrt_can_merge_each_convolution_with_its_add_and_relu(tmp_path):
    """The first skip edge is the input of a layer too. The second comes from a projection, and the third is read by
    nothing else."""
    nodes = """s = Conv(x, w) r = Relu(s) a = Conv(r, w) p = Add(a, r) q = Relu(p)
        b = Conv(q, w) d = Conv(q, v) e = Add(b, d) f = Relu(e)
        m = MaxPool<kernel_shape=[1,1]>(f) c = Conv(f, v) h = Add(m, c) k = Relu(h) y = Conv(k, w)"""
    trial = Trial(tmp_path, maps(nodes, w=kernel(8, 8, 1, 1), v=kernel(8, 8, 1, 1, seed=1)), MAP)
    graph, writers = tensorrt_graph(trial)
    sources = {
        op: [sorted(writers[x] for x in node.input) for node in graph.node if node.op_type == op]
        for op in ("Add", "Relu")
    }
    assert sources == {"Add": [["Conv", "DequantizeLinear"]] * 3, "Relu": [["Conv"], ["Add"], ["Add"], ["Add"]]}
    assert all(
        writers[x] == "DequantizeLinear" for node in graph.node if node.op_type == "Conv" for x in node.input[:2]
    )
    stored = constants(graph)
    assert not any(stored[node.input[2]].any() for node in graph.node if node.op_type.endswith("quantizeLinear"))
    assert trial.worst_channel_db(2, onnx_runtimes.unfused) > 20


def test_tensorrt_computes_in_float16_what_is_not_int8(tmp_path):
    nodes = """n = LayerNormalization(x, gain) k = MatMul(n, w) t = Transpose<perm=[0,2,1]>(k) s = MatMul(k, t)
        p = Softmax(s) o = MatMul(p, k) y = MatMul(o, w)"""
    model = onnx_model(
        f"g (float[1,4,32] x) => (float[1,4,32] y) {{ {nodes} }}", w=matrix(32, 32), gain=np.ones(32, "f") / 2
    )
    trial = Trial(tmp_path, model, (1, 4, 32))
    graph, _ = tensorrt_graph(trial)
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    written = {node.op_type: types.get(node.output[0]) for node in graph.node}
    assert written["Softmax"] == written["LayerNormalization"] == onnx.TensorProto.FLOAT16
    assert trial.worst_channel_db(run=onnx_runtimes.unfused) > 20


def test_tensorrt_gets_blocks_only_on_4_bit_dense_layers_that_they_divide(tmp_path):
    nodes = "a = Conv(x, k) f = Flatten(a) b = MatMul(f, w) c = MatMul(b, v) y = MatMul(c, u)"
    weights = {"k": kernel(128, 128, 1, 1), "w": matrix(128, 96), "v": matrix(96, 64), "u": matrix(64, 8)}
    trial = Trial(
        tmp_path, onnx_model(f"g (float[1,128,1,1] x) => (float[1,8] y) {{ {nodes} }}", **weights), (1, 128, 1, 1)
    )
    graph, _ = tensorrt_graph(trial, activations="float", weight_bits=4, granularity="block", block_size=64)
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    forms = [(types[node.input[0]], attribute(node, "block_size", 0)) for node in graph.node if node.input[0] in types]
    assert forms == [(onnx.TensorProto.INT8, 0), (onnx.TensorProto.INT4, 64)] * 2


@pytest.mark.parametrize(
    "settings", [{"scheme": "QAsymmS8"}, {"activations": "runtime"}, {"scheme": "QAsymmU8", "preserve_type": False}]
)
def test_a_network_with_metadata_works_in_mediapipe_tasks(tmp_path, settings):
    """The pictures leave out the darkest and brightest levels, so that their own range is not the pixels'."""
    g = Graph.main()
    table = options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=RELU)
    features = g.op(
        "CONV_2D", [g.input("x", [1, 4, 4, 3]), kernel(4, 3, 3, 3), normal(4, scale=0.1)], [1, 4, 4, 4], table
    )
    rows = g.op("RESHAPE", [features, ints([1, 64])], [1, 64])
    hidden = g.op("FULLY_CONNECTED", [rows, kernel(32, 64), normal(32, scale=0.1)], [1, 32], options("FullyConnected"))
    g.returns(g.op("FULLY_CONNECTED", [hidden, kernel(8, 32), np.ones(8, "f")], [1, 8], options("FullyConnected")))
    pixels = np.random.default_rng(0).integers(70, 230, (128, 1, 4, 4, 3), np.uint8)
    trial = Trial(tmp_path, g, samples=((pixels - 127.5) / 127.5).astype(np.float32))
    subprocess.run([*MEDIAPIPE, "describe", trial.source], check=True)
    trial.run(**settings)
    np.save(tmp_path / "pixels.npy", pixels[64:, 0])
    subprocess.run([*MEDIAPIPE, "classify", trial.result, tmp_path / "pixels.npy", tmp_path / "scores.npy"], check=True)
    expected, actual = trial.outputs(trial.source)[:, 0], np.load(tmp_path / "scores.npy")
    assert sqnr_db(expected - expected.mean(0), actual - expected.mean(0)) > 20


def test_the_npu_rescales_across_a_clip(tmp_path):
    nodes = "a = Conv(x, w) b = Clip(a, zero, two) c = Clip(b, zero, six) y = Conv(c, w)"
    trial = Trial(tmp_path, maps(nodes, w=kernel(8, 8, 1, 1), zero=0, two=2, six=6), samples=normal(32, *MAP))
    trial.run('override = [{ tensors = "c", range = [0, 3] }]', target="qnn", scheme="QAsymmU8")
    assert trial.worst_channel_db(2, onnx_runtimes.npu) > 25


@pytest.mark.parametrize("raised", ["a", "y"])
def test_the_npu_keeps_a_gelu_between_8_and_16_bits(tmp_path, raised):
    gelu = "d = Div(a, root) e = Erf(d) p = Add(e, one) m = Mul(a, p) h = Mul(m, half)"
    model = maps(f"[a] a = Conv(x, w) {gelu} [y] y = Conv(h, w)", w=kernel(8, 8, 1, 1), root=2**0.5, one=1, half=0.5)
    trial = Trial(tmp_path, model, samples=normal(32, *MAP))
    trial.run(f'override = [{{ nodes = "{raised}", scheme = "QAsymmU16" }}]', target="qnn", effort="fast")
    assert trial.worst_channel_db(2, onnx_runtimes.npu) > 20


@pytest.mark.parametrize("settings", [{"activations": "float"}, {"scheme": "QSymmS16"}, {"weight_bits": 4}])
@pytest.mark.parametrize(
    "nodes", ["t = {}(x) a = Conv(t, w) y = Conv(a, w)", "a = Conv(x, w) t = {}(a) y = Conv(t, w)"]
)
def test_openvino_keeps_a_transpose_beside_a_pointwise_convolution(tmp_path, nodes, settings):
    trial = Trial(tmp_path, maps(nodes.format("Transpose<perm=[0,1,3,2]>"), w=kernel(8, 8, 1, 1)), MAP)
    trial.run(target="openvino", integer="everywhere", **settings)
    assert trial.worst_channel_db(2, onnx_runtimes.openvino) > 10


def test_onnx_runtime_loads_a_float_transpose_of_a_signed_output(tmp_path):
    nodes = "a = Conv(x, w) y = Sin(a) t = Transpose<perm=[0,1,3,2]>(y) z = Cos(t)"
    text = f"g (float[1,8,8,8] x) => (float[1,8,8,8] y, float[1,8,8,8] z) {{ {nodes} }}"
    trial = Trial(tmp_path, onnx_model(text, 21, w=kernel(8, 8, 1, 1)), MAP)
    trial.run(scheme="QAsymmS8", preserve_type=False)
    y, _ = session(trial.result).run(None, {"x": np.zeros(MAP, np.int8)})
    assert y.dtype == np.int8


def test_onnx_runtime_fuses_a_product_whose_sum_is_both_returned_and_rounded(tmp_path):
    nodes = "m = MatMul(x, w) s = Add(m, b) y = Gemm(s, v)"
    text = f"g (float[1,16] x) => (float[1,8] y, float[1,16] s) {{ {nodes} }}"
    trial = Trial(tmp_path, onnx_model(text, w=matrix(16, 16), b=normal(16), v=matrix(16, 8)), (1, 16))
    assert trial.run(scheme="QAsymmU8")["integer_share"] == 1
    assert not FLOAT_KERNELS & kernels(trial.result).keys()


def test_a_pad_value_stays_out_of_the_static_range_of_a_later_join(tmp_path):
    def build(g, x):
        padded = g.op("PADV2", [x, ints([[0, 0], [1, 1], [1, 1], [0, 0]]), np.float32([-3.4e38])], [1, 8, 10, 4])
        window = options("Pool2D", padding=VALID, strideH=1, strideW=1, filterHeight=3, filterWidth=3)
        parts = [g.op("MAX_POOL_2D", [padded], IMAGE, window), mixed(g, x)]
        return g.op("CONCATENATION", parts, [1, 6, 8, 8], options("Concatenation", axis=3))

    trial = Trial(tmp_path, network(build), IMAGE)
    trial.run('refine.strategy = "static"', scheme="QAsymmS8")
    assert trial.worst_channel_db() > 15


def test_the_snapshot_lists_input_shapes(tmp_path):
    trial = Trial(tmp_path, maps("y = Conv(x, w)", batch="n", w=kernel(8, 8, 1, 1)), samples=normal(32, *MAP))
    trial.run("optimize.input-shapes = { x = [1, 8, 8, 8] }")
    assert "optimize.input-shapes.x = [1, 8, 8, 8]" in (tmp_path / "net.snap").read_text().splitlines()
