"""Whatever form the samples take, the result is the command's."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import quantline
from conftest import command, model, perceptron, rows
from onnxruntime.quantization import CalibrationDataReader

EVERYWHERE = {"quantize": {"integer": "everywhere"}}


class Reader(CalibrationDataReader):
    def __init__(self, samples):
        self.rest = iter(samples)

    def get_next(self):
        return next(self.rest, None)


class Tensor:
    """As a PyTorch tensor that has a gradient, it converts only once it is detached."""

    def __init__(self, array, is_detached=False):
        self.array, self.dtype, self.is_detached = array, array.dtype, is_detached

    def detach(self):
        return Tensor(self.array, is_detached=True)

    def cpu(self):
        return self

    def __array__(self, dtype=None, copy=None):
        assert self.is_detached
        return self.array


def saved(result):
    result.save("saved.onnx")
    return Path("saved.onnx").read_bytes()


def by_command(*sets):
    sets = [f"--set={key}" for key in ('calibration=[{ arrays = "*.npy" }]', *sets)]
    summary = json.loads(command("run", "net.toml", "--json", "--no-cache", *sets).stdout)[0]
    return Path("out.onnx").read_bytes(), summary


def test_every_form_of_samples_gives_the_commands_bytes_and_summary():
    x = rows(40)
    np.save("x.npy", x)
    expected, summary = by_command()
    forms = {
        "generator": ({"x": row[None], "file": "a.png"} for row in x[::-1]),
        "array": x,
        "dict": {"x": x},
        "lists": x.tolist(),
        "other types": [np.asfortranarray(x[:20]), x[20:].astype(">f8")],
        "loader": ([Tensor(batch), Tensor(np.arange(len(batch)))] for batch in np.split(x, [16, 32])),
        "reader": Reader({"x": row[None]} for row in x),
    }
    for name, samples in forms.items():
        result = quantline.quantize("net.onnx", samples, settings=EVERYWHERE, cache=False)
        assert saved(result) == expected, name
    assert result.summary.keys() == summary.keys()
    assert all(result.summary[key] == summary[key] for key in ("accuracy", "bytes", "inputs", "speed"))
    for network in (Path("net.onnx"), Path("net.onnx").read_bytes(), perceptron()):
        assert saved(quantline.quantize(network, x, settings=EVERYWHERE, threads=1, cache=False)) == expected


def test_a_fixed_batch_is_filled_as_the_command_fills_it():
    onnx.save(perceptron(batch=4), "net.onnx")
    np.save("x.npy", rows(42))
    assert saved(quantline.quantize("net.onnx", rows(42), settings=EVERYWHERE)) == by_command()[0]


def test_sequences_run_on_their_own_state():
    rng = np.random.default_rng(0)
    nodes = [("sum", "Add", "x state"), ("next", "MatMul", "sum u"), ("y", "MatMul", "next w")]
    weights = {"u": rng.normal(size=(16, 16)) / 8, "w": rng.normal(size=(16, 4))}
    onnx.save(model(nodes, {"state": [1, 16], "x": [1, 16]}, {"y": [1, 4], "next": [1, 16]}, weights), "net.onnx")
    sequences = [rows(6, seed) for seed in range(6)]
    for index, steps in enumerate(sequences):
        np.save(f"{index}.npy", steps)
    settings = EVERYWHERE | {"state": [{"input": "state", "output": "next"}]}
    steps = [[{"x": step[None]} for step in steps] for steps in sequences]
    expected, _ = by_command('state=[{ input = "state", output = "next" }]')
    assert saved(quantline.quantize("net.onnx", steps, settings=settings)) == expected

    seen = []
    quantline.quantize(
        "net.onnx", steps[2:], evaluation=steps[:2], metric=lambda y: seen.append(y) or 0, settings=settings
    )
    u, w = weights.values()
    assert len(seen[0]) == 12 and seen[0][0].keys() == {"y"}
    assert np.allclose(seen[0][7]["y"], (sequences[1][0] @ u + sequences[1][1]) @ u @ w, atol=1e-4)


def test_labels_come_from_a_dict_or_on_demand_from_a_tuple():
    x, held = rows(32), rows(40, seed=2)
    u, v, w = map(onnx.numpy_helper.to_array, perceptron().graph.initializer)
    classes = (((held @ u).clip(0) @ v).clip(0) @ w).argmax(1)

    def top1(evaluation, **limits):
        result = quantline.quantize("net.onnx", x, evaluation=evaluation, settings={"accuracy": limits})
        return result.summary["accuracy"]["outputs"][0]["top1"]

    assert top1([{"x": held, "labels": classes}])[0] == 1
    assert top1([(held, classes)]) is None
    assert top1(zip(held, classes, strict=True), **{"max-top1-drop": 0.5})[0] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_memory_does_not_grow_with_the_samples():
    nodes, weights = [("y", "MatMul", "x u")], {"u": np.ones((16, 1))}
    onnx.save(model(nodes, {"x": [1, 16], "unread": [1, 1 << 18]}, {"y": [1, 1]}, weights), "net.onnx")
    script = """
import numpy as np, quantline, re
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
def samples():
    for index in range(200):
        yield {"x": np.ones((1, 16)), "unread": np.full((1, 1 << 18), index, "f")}
        peaks.append(peak())
    raise SystemExit(peaks[-1] - peaks[10] > 20)
peaks = []
quantline.quantize("net.onnx", samples())
raise SystemExit(2)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
