"""Small networks, and the command, for the tests of the installed package."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def model(nodes, inputs, outputs, weights):
    def described(shapes):
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]

    constants = [numpy_helper.from_array(array.astype("f"), name) for name, array in weights.items()]
    nodes = [helper.make_node(op, read.split(), [name], name) for name, op, read in nodes]
    graph = helper.make_graph(nodes, "test", described(inputs), described(outputs), constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def perceptron(batch="n"):
    rng = np.random.default_rng(0)
    nodes = [
        ("a", "MatMul", "x u"),
        ("r", "Relu", "a"),
        ("b", "MatMul", "r v"),
        ("s", "Relu", "b"),
        ("y", "MatMul", "s w"),
    ]
    weights = {"u": rng.normal(size=(16, 32)), "v": rng.normal(size=(32, 32)), "w": rng.normal(size=(32, 4))}
    return model(nodes, {"x": [batch, 16]}, {"y": [batch, 4]}, weights)


def rows(count, seed=1):
    return np.random.default_rng(seed).normal(size=(count, 16)).astype("f")


def command(*arguments, code=0):
    ran = subprocess.run([sys.executable, "-m", "quantline", *arguments], capture_output=True, encoding="utf-8")
    assert ran.returncode == code, ran.stdout + ran.stderr
    return ran


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder with `net.onnx`, and a pipeline `net.toml` that names no samples."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    onnx.save(perceptron(), "net.onnx")
    (tmp_path / "net.toml").write_text(
        'network.path = "net.onnx"\nexport.path = "out.onnx"\nquantize.integer = "everywhere"\n'
    )
    return tmp_path
