"""Random networks under random settings: each result is valid, and the runtime agrees with the simulation.

QUANTLINE_RANDOM_GRAPHS sets the number of cases for each format. A case's number is its seed.
"""

import os
from random import Random

import numpy as np
import onnx
import pytest
import random_onnx
import random_tflite
from onnx_support import FLOAT_KERNELS, constants, session, sqnr_db, summary
from tflite_runtimes import interpreter, litert_outputs

CASES = int(os.environ.get("QUANTLINE_RANDOM_GRAPHS", 200))
SAMPLES = 64
# Above this, the order of float32 sums decides the figure.
EXACT_DB = 80
PIPELINE = """
evaluation = [{ arrays = "evaluation.npy" }]
accuracy.min-sqnr-db = -inf
"""
SCHEMES = {
    "onnx": ["QAsymmU8"] * 3 + ["QAsymmS8", "QSymmS8", "QSymmS16", "QAsymmU16"],
    "tflite": ["QAsymmS8"] * 3 + ["QAsymmU8", "QSymmS8", "QSymmS16"],
}


def random_settings(random, kind):
    settings = {"effort": random.choice(["fast", "balanced", "best"])}
    mode = random.choice(["calibrated"] * 6 + ["static", "runtime", "float", "Float16"])
    if mode == "Float16":
        settings["scheme"] = mode
    else:
        settings["weight-bits"] = random.choice([8, 8, 4])
        blocks = ["block"] * 2 * (mode == "float" and kind == "onnx")
        settings["granularity"] = random.choice(["channel", "channel", "tensor", *blocks])
    if mode in ("runtime", "float"):
        settings["activations"] = mode
    elif mode != "Float16":
        settings["scheme"] = random.choice(SCHEMES[kind])
    if mode not in ("runtime", "float") and random.random() < 0.2:
        settings["preserve-type"] = "false"
    calibrates = mode == "calibrated" or (mode != "static" and random.random() < 0.5)
    lines = [f"quantize.{key} = {value if value == 'false' else repr(value)}" for key, value in settings.items()]
    lines += ['calibration = [{ arrays = "calibration.npy" }]'] * calibrates
    lines += ['refine.strategy = "static"'] * (mode == "static")
    return "\n".join(lines)


def onnx_outputs(path, samples):
    """Every output for all samples, converted at integer ends as the network's user would."""
    network = session(path)
    graph = onnx.load(path).graph
    stored = constants(graph)

    def grid(name):
        conversions = (node for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear"))
        node = next(node for node in conversions if name in (node.input[0], node.output[0]))
        return [stored[parameter].astype(np.float32) for parameter in node.input[1:]]

    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.input[0].type.tensor_type.elem_type)
    if dtype.kind != "f":
        scale, offset = grid("x")
        samples = np.clip(np.rint(samples / scale) + offset, np.iinfo(dtype).min, np.iinfo(dtype).max)
    results = [network.run(None, {"x": sample[None].astype(dtype)}) for sample in samples]
    for output, rows in zip(graph.output, zip(*results, strict=True), strict=True):
        values = np.concatenate(rows)
        scale, offset = (1, 0) if values.dtype.kind == "f" else grid(output.name)
        yield (values.astype(np.float32) - offset) * scale


def float_layers(path):
    """The layers that ONNX Runtime runs in float kernels.

    It also has such kernels for a Mul by a factor for each channel, and for the few outlier channels that go around a
    layer. Those are no layers of the network.
    """
    fused = path.with_name("fused.onnx")
    session(path, fused)
    nodes = (node for node in onnx.load(fused).graph.node if node.op_type in FLOAT_KERNELS)
    return [node.name for node in nodes if not (node.name.endswith("_mul_nchwc") or "_bypass_weights" in node.input[1])]


def quantize(folder, kind, shape, settings, seed):
    """Runs a pipeline on `float.KIND`. Gives the evaluation samples, and the summary."""
    calibration, evaluation = np.random.default_rng(seed).standard_normal((2, SAMPLES, *shape[1:]), np.float32)
    np.save(folder / "calibration.npy", calibration)
    np.save(folder / "evaluation.npy", evaluation)
    paths = f'network.path = "float.{kind}"\nexport.path = "out.{kind}"'
    (folder / "net.toml").write_text(paths + PIPELINE + settings)
    print(settings)
    return evaluation, summary("net.toml", "--threads=1", cwd=folder)


def assert_as_simulated(reported, names, expected, runs, settings):
    """`runs` has the outputs for each set of kernels that the runtime may choose from."""
    # On a CPU, both runtimes compute half operators in float32 and skip the roundings between them.
    may_be_better = "Float16" in settings
    # The summary leaves out the outputs that nothing has changed.
    figures = {output["name"]: output["sqnr_db"] for output in (reported["accuracy"] or {"outputs": []})["outputs"]}
    for name, floats, *results in zip(names, expected, *runs, strict=True):
        assert results[0].shape == floats.shape
        if np.abs(floats).max() < 1e-6:
            # Branches can cancel, and silence has no signal-to-noise ratio.
            assert np.abs(results[0]).max() < 0.5, name
            continue
        simulated = min(figures.get(name, EXACT_DB), EXACT_DB)
        default, *others = (min(sqnr_db(floats, result), EXACT_DB) for result in results)
        # Kernels break ties in different ways. Where that sets them over 1 dB apart, no simulation can match them all.
        candidates = [default, *(other for other in others if abs(other - default) > 1)]
        real = min(candidates, key=lambda candidate: abs(candidate - simulated))
        assert simulated == pytest.approx(min(real, simulated) if may_be_better else real, abs=1), name


@pytest.mark.parametrize("seed", range(CASES))
def test_onnx_result_is_valid_and_runs_as_simulated(seed, tmp_path):
    random = Random(seed)
    model, shape = random_onnx.random_network(random)
    onnx.save(model, tmp_path / "float.onnx")
    print(*(node.name for node in model.graph.node))
    settings = random_settings(random, "onnx")
    samples, reported = quantize(tmp_path, "onnx", shape, settings, seed)
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    if reported["integer_share"] == 1 and "QAsymmU8" in settings:
        assert float_layers(tmp_path / "out.onnx") == []
    expected, actual = (onnx_outputs(tmp_path / name, samples) for name in ("float.onnx", "out.onnx"))
    assert_as_simulated(reported, [output.name for output in model.graph.output], expected, [actual], settings)


@pytest.mark.parametrize("seed", range(CASES))
def test_tflite_result_runs_as_simulated(seed, tmp_path):
    random = Random(seed)
    content, shape = random_tflite.random_network(random)
    (tmp_path / "float.tflite").write_bytes(content)
    settings = random_settings(random, "tflite")
    samples, reported = quantize(tmp_path, "tflite", shape, settings, seed)
    expected = litert_outputs(tmp_path / "float.tflite", samples[:, None])
    runs = [litert_outputs(tmp_path / "out.tflite", samples[:, None], kernels) for kernels in ("default", "builtin")]
    names = [output["name"] for output in interpreter(tmp_path / "float.tflite").get_output_details()]
    assert_as_simulated(reported, names, expected, runs, settings)
