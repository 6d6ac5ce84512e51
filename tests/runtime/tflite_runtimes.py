"""Runs TFLite files on the real runtimes. Inputs and outputs are floats, with one row for each sample."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

KERNELS = {
    "default": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
# Debian's python3-pyarmnn belongs to this interpreter.
SYSTEM_PYTHON = "/usr/bin/python3"


def parsed(path):
    return schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)


def operators(path):
    model = parsed(path)
    names = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    return [names[model.operatorCodes[op.opcodeIndex].builtinCode] for op in model.subgraphs[0].operators]


def interpreter(path, kernels="default"):
    runtime = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=KERNELS[kernels])
    runtime.allocate_tensors()
    return runtime


def encoded(values, details):
    scale, offset = details["quantization"]
    if scale:
        limits = np.iinfo(details["dtype"])
        values = np.clip(np.rint(values / scale) + offset, limits.min, limits.max)
    return values.astype(details["dtype"])


def decoded(codes, details):
    scale, offset = details["quantization"]
    return (np.asarray(codes, np.float32) - offset) * (scale or 1)


def litert_outputs(path, samples, kernels="default"):
    runtime = interpreter(path, kernels)
    (source,), sinks = runtime.get_input_details(), runtime.get_output_details()
    results = []
    for sample in encoded(samples, source):
        runtime.reset_all_variables()
        runtime.set_tensor(source["index"], sample)
        runtime.invoke()
        results.append([runtime.get_tensor(sink["index"]) for sink in sinks])
    return [decoded(rows, sink) for rows, sink in zip(zip(*results, strict=True), sinks, strict=True)]


def litert(path, samples, kernels="default"):
    return litert_outputs(path, samples, kernels)[0]


def ends(path):
    """The details of the one input and the one output."""
    runtime = Interpreter(str(path))
    return *runtime.get_input_details(), *runtime.get_output_details()


def micro(path, samples):
    from tflite_micro.python.tflite_micro import runtime as tflm

    source, sink = ends(path)
    runtime = tflm.Interpreter.from_file(str(path), arena_size=1 << 22)
    results = []
    for sample in encoded(samples, source):
        runtime.set_input(sample, 0)
        runtime.invoke()
        results.append(runtime.get_output(0))
    return decoded(results, sink)


def armnn(path, samples):
    source, sink = ends(path)
    inputs, outputs = path.with_suffix(".in.npy"), path.with_suffix(".out.npy")
    np.save(inputs, encoded(samples, source))
    subprocess.run([SYSTEM_PYTHON, Path(__file__).with_name("armnn_runner.py"), path, inputs, outputs], check=True)
    return decoded(np.load(outputs), sink).reshape(len(samples), *sink["shape"])


def vela_operators(path):
    """How many operators Vela leaves on the CPU and places on the NPU. It exits 0 either way."""
    command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config", "ethos-u55-128"]
    report = subprocess.run([*command, "--output-dir", path.parent], check=True, capture_output=True, text=True).stdout
    return tuple(int(re.search(rf"{unit} operators = (\d+)", report)[1]) for unit in ("CPU", "NPU"))
