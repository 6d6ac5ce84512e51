"""What the ONNX example pipelines write, judged by the ONNX checker, ONNX Runtime and OpenVINO."""

import functools
import shutil
import sys

import numpy as np
import onnx
import pytest
from onnx_support import (
    FLOAT_KERNELS,
    ROOT,
    assert_cannot_saturate,
    attribute,
    constants,
    kernels,
    outputs,
    sqnr_db,
    summary,
)

PIPELINES = ROOT / "pipelines"
EXAMPLES = sorted(path.stem for path in PIPELINES.glob("*.toml") if not path.stem.startswith("tflite"))
# For the default target, with 8-bit activations throughout.
INTEGER = ["best", "dynamic", "images", "integer-ends", "manifest", "qasymm-u8", "static", "weights-4-bit"]
LEAST_DB = {"float16": 50, "runtime": 38, "static": 25, "weights-4-bit": 28, "accuracy-limit": 36.5}
IMAGES = np.load(PIPELINES / "fashion" / "evaluation.npz")["images"].astype(np.float32)
LABELS = np.load(PIPELINES / "fashion" / "evaluation.npz")["labels"]
FLOAT = outputs(PIPELINES / "fashion" / "fashion.onnx", {"images": IMAGES})


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Runs an example, once, in a copy of the folder. Gives its network's path and its summary."""
    folder = shutil.copytree(PIPELINES, tmp_path_factory.mktemp("examples") / "pipelines")

    @functools.cache
    def run(name, integer=None):
        path = folder / "out" / f"{name}-{integer}.onnx"
        settings = [f"--set=export.path={path}", *([f"--set=quantize.integer={integer}"] if integer else [])]
        return path, summary(f"{name}.toml", *settings, cwd=folder)

    return run


def probabilities(path):
    """Converts at the ends of a network that takes and gives integers, as its user would."""
    graph = onnx.load(path).graph
    if graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
        # The full 8-bit weights of the example for Arm would saturate x86 kernels without VNNI.
        unfused = {"disable_quant_qdq": "1"} if path.name.startswith("qasymm-s8") else {}
        return outputs(path, {"images": IMAGES}, **unfused)
    first = next(node for node in graph.node if node.input[0] == "images")
    last = next(node for node in graph.node if node.output[0] == "probabilities")
    (scale, offset), (out_scale, out_offset) = ([constants(graph)[name] for name in n.input[1:]] for n in (first, last))
    codes = np.clip(np.rint(IMAGES / scale) + offset, 0, 255).astype(np.uint8)
    return (outputs(path, {"images": codes}).astype(np.float32) - out_offset) * out_scale


@pytest.mark.parametrize("name", EXAMPLES)
def test_output_is_valid_and_close_to_float(example, name):
    path, _ = example(name)
    onnx.checker.check_model(path, full_check=True)
    actual = probabilities(path)
    assert sqnr_db(FLOAT, actual) >= LEAST_DB.get(name, 33)
    lost = np.mean(FLOAT.argmax(1) == LABELS) - np.mean(actual.argmax(1) == LABELS)
    assert lost <= 0.02


@pytest.mark.parametrize("name", EXAMPLES)
def test_simulation_is_within_a_decibel_of_onnx_runtime(example, name):
    path, reported = example(name)
    simulated, real = reported["accuracy"]["outputs"][0]["sqnr_db"], sqnr_db(FLOAT, probabilities(path))
    assert reported["accuracy"]["samples"] == len(IMAGES)
    if name == "float16":
        # On a CPU, ONNX Runtime computes half operators in float32 and skips the roundings between them.
        assert simulated <= real + 1
    else:
        assert simulated == pytest.approx(real, abs=1)


@pytest.mark.parametrize("name", INTEGER)
def test_every_layer_fuses_to_an_integer_kernel(example, name):
    path, reported = example(name, "everywhere")
    fused = kernels(path)
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"]) == (5, 1, 1), fused
    assert not FLOAT_KERNELS & fused.keys()
    assert reported["integer_share"] == 1
    assert_cannot_saturate(path)


def test_signed_activations_fuse_where_arm_kernels_are_allowed(example):
    fused = kernels(example("qasymm-s8")[0], qdqisint8allowed="1")
    assert (fused["QLinearConv"], fused["QGemm"]) == (5, 1), fused


def test_overrides_reach_the_network(example):
    path, _ = example("overrides", "everywhere")
    graph = onnx.load(path).graph
    stored, writers = constants(graph), {node.output[0]: node for node in graph.node}
    depthwise = next(node for node in graph.node if attribute(node, "group", 1) > 1)
    assert stored[writers[depthwise.input[1]].input[1]].size == 1
    scales = [stored[node.input[1]].item() for node in graph.node if node.op_type == "QuantizeLinear"]
    assert scales[0] == 1
    assert np.float32(32 / 255) in scales
    fused = kernels(path)
    assert (fused["QLinearConv"], fused["Gemm"]) == (5, 1), fused


def test_runtime_activations_fuse_in_the_dense_layer(example):
    fused = kernels(example("runtime")[0])
    assert fused["DynamicQuantizeMatMul"] + fused["MatMulIntegerToFloat"] == 1, fused
    assert not fused["ConvInteger"]
    # The convolutions run in floats, but store integer weights.
    assert example("runtime")[0].stat().st_size < (PIPELINES / "fashion" / "fashion.onnx").stat().st_size / 3


def test_openvino_runs_its_target_in_integers(example, monkeypatch):
    # Importing OpenVINO reports its use over the network, unless this module is missing.
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    from openvino import Core

    path, reported = example("openvino", "everywhere")
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    network = Core().compile_model(path, "CPU", settings)
    actual = np.concatenate([network(image[None])[0] for image in IMAGES])
    assert sqnr_db(FLOAT, actual) == pytest.approx(reported["accuracy"]["outputs"][0]["sqnr_db"], abs=1)
    layers = [operator.get_rt_info() for operator in network.get_runtime_model().get_ops()]
    weighted = [layer for layer in layers if layer["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    assert len(weighted) >= 5
    assert {layer["runtimePrecision"].astype(str) for layer in weighted} <= {"u8", "i8"}
