"""Random networks under random settings: each result is valid, and ONNX Runtime agrees with the simulation.

QUANTLINE_RANDOM_GRAPHS sets the number of cases. A case's number is its seed.
"""

import os
from random import Random

import numpy as np
import onnx
import pytest
from onnx_support import constants, session, sqnr_db, summary
from random_graphs import random_network

CASES = int(os.environ.get("QUANTLINE_RANDOM_GRAPHS", 200))
SAMPLES = 64
# Above this, the order of float32 sums decides the figure.
EXACT_DB = 80
# Above this, the rounding of float16 inputs and outputs shows, which the simulation leaves out.
HALF_DB = 60
PIPELINE = """
network.path = "float.onnx"
evaluation = [{ arrays = "evaluation.npy" }]
accuracy.min-sqnr-db = -inf
export.path = "out.onnx"
"""


def random_settings(random):
    settings = {"effort": random.choice(["fast", "balanced", "best"])}
    mode = random.choice(["calibrated"] * 6 + ["static", "runtime", "float", "Float16"])
    if mode == "Float16":
        settings["scheme"] = mode
    else:
        settings["weight-bits"] = random.choice([8, 8, 4])
        settings["granularity"] = random.choice(["channel", "channel", "tensor"] + ["block"] * 2 * (mode == "float"))
    if mode in ("runtime", "float"):
        settings["activations"] = mode
    elif mode != "Float16":
        settings["scheme"] = random.choice(["QAsymmU8"] * 3 + ["QAsymmS8", "QSymmS8", "QSymmS16", "QAsymmU16"])
    if mode not in ("runtime", "float") and random.random() < 0.2:
        settings["preserve-type"] = "false"
    calibrates = mode == "calibrated" or (mode != "static" and random.random() < 0.5)
    lines = [f"quantize.{key} = {value if value == 'false' else repr(value)}" for key, value in settings.items()]
    lines += ['calibration = [{ arrays = "calibration.npy" }]'] * calibrates
    lines += ['refine.strategy = "static"'] * (mode == "static")
    return "\n".join(lines)


def real_outputs(path, samples):
    """Every output for all samples, converted at integer ends as the network's user would."""
    # By default, ONNX Runtime rounds the activations of a product with integer weights to 8 bits on its own.
    network = session(path, qdq_matmulnbits_accuracy_level="1")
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


@pytest.mark.parametrize("seed", range(CASES))
def test_result_is_valid_and_runs_as_simulated(seed, tmp_path):
    random = Random(seed)
    model, shape = random_network(random)
    settings = random_settings(random)
    calibration, evaluation = np.random.default_rng(seed).standard_normal((2, SAMPLES, *shape[1:]), np.float32)
    onnx.save(model, tmp_path / "float.onnx")
    np.save(tmp_path / "calibration.npy", calibration)
    np.save(tmp_path / "evaluation.npy", evaluation)
    (tmp_path / "net.toml").write_text(PIPELINE + settings)
    print(settings, *(node.name for node in model.graph.node), sep="\n")

    reported = summary("net.toml", "--threads=1", cwd=tmp_path)["accuracy"]["outputs"]
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    expected, actual = (real_outputs(tmp_path / name, evaluation) for name in ("float.onnx", "out.onnx"))
    for output, floats, results in zip(reported, expected, actual, strict=True):
        assert results.shape == floats.shape
        if np.abs(floats).max() < 1e-6:
            # Branches can cancel, and silence has no signal-to-noise ratio.
            assert np.abs(results).max() < 0.5, output["name"]
            continue
        simulated, real = min(output["sqnr_db"], EXACT_DB), min(sqnr_db(floats, results), EXACT_DB)
        if "Float16" in settings:
            # On a CPU, ONNX Runtime computes half operators in float32 and skips the roundings between them.
            assert min(simulated, HALF_DB) <= real + 1, output["name"]
        else:
            assert simulated == pytest.approx(real, abs=1), output["name"]
