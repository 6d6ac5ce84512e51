"""Running the binary, and judging what it writes on ONNX Runtime."""

import json
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("QUANTLINE", ROOT / "target" / "release" / "quantline")).resolve()
FLOAT_KERNELS = {"Conv", "FusedConv", "NhwcFusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def quantline(*arguments, cwd, exits=0, cache=None):
    caching = ["--cache-dir", cache] if cache else ["--no-cache"]
    ran = subprocess.run([BINARY, *arguments, *caching], cwd=cwd, capture_output=True, text=True, check=False)
    assert ran.returncode == exits, ran.stdout + ran.stderr
    return ran


def summary(*arguments, **options):
    """Runs one pipeline and returns what `--json` prints for it."""
    return json.loads(quantline("run", *arguments, "--json", **options).stdout)[0]


def session(path, optimized_copy=None, **config):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if optimized_copy:
        options.optimized_model_filepath = str(optimized_copy)
    for key, value in config.items():
        options.add_session_config_entry(f"session.{key}", value)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def kernels(path, **config):
    """How often each operator occurs once ONNX Runtime has fused the network."""
    with tempfile.TemporaryDirectory() as scratch:
        session(path, Path(scratch) / "fused.onnx", **config)
        return Counter(node.op_type for node in onnx.load(Path(scratch) / "fused.onnx").graph.node)


def outputs(path, samples, **config):
    """The first output for each row of the arrays in `samples`, stacked."""
    network = session(path, **config)
    rows = zip(*samples.values(), strict=True)
    feeds = ({name: value[None] for name, value in zip(samples, row, strict=True)} for row in rows)
    return np.concatenate([network.run(None, feed)[0] for feed in feeds])


def sqnr_db(expected, actual):
    expected = expected.astype(np.float64)
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - actual) ** 2), 1e-30))


def constants(graph):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


def attribute(node, name, default):
    return next((onnx.helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def is_conversion(node, stored):
    """Whether a node is a step from integer constants to the floats that they stand for."""
    steps = ("DequantizeLinear", "Cast", "Sub", "Mul")
    return node.op_type in steps and node.input[0] in stored and stored[node.input[0]].dtype.kind != "f"


def weight_codes(graph, outer=None):
    """Each node with integer weights, and their codes: a row per output channel, with input channels innermost."""
    stored = {**(outer or {}), **constants(graph)}
    for node in graph.node:
        if is_conversion(node, stored):
            stored[node.output[0]] = stored[node.input[0]]
        for body in (found.g for found in node.attribute if found.HasField("g")):
            yield from weight_codes(body, stored)
        codes = stored.get(node.input[1]) if node.op_type in ("Conv", "Gemm", "MatMul", "MatMulInteger") else None
        if codes is None or codes.dtype.kind == "f":
            continue
        if node.op_type == "Conv":
            yield node, np.moveaxis(codes, 1, -1).reshape(len(codes), -1)
        else:
            yield node, codes if attribute(node, "transB", 0) else codes.T


def assert_cannot_saturate(path):
    """x86 without VNNI sums each aligned pair of u8 x s8 products in 16 bits, except in depthwise kernels."""
    graph = onnx.load(path).graph
    folded = {node.output[0] for node in graph.node if node.op_type == "Mul"}
    layers = [(node, codes) for node, codes in weight_codes(graph) if node.input[1] not in folded]
    assert layers
    for node, codes in layers:
        if attribute(node, "group", 1) == len(codes) > 1 or codes.dtype == np.uint8:
            continue
        pairs = codes[:, : codes.shape[1] // 2 * 2].astype(np.int32).reshape(len(codes), -1, 2)
        assert 255 * np.abs(pairs.sum(axis=2)).max(initial=0) <= 32767, node.name
