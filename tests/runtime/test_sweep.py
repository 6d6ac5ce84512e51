"""Every operator and form that a target's file allows loads on its runtime, stays on the accelerator, and gives what
the simulation promised.

The cases come from the files in src/target. QUANTLINE_SWEEP sets how many of each target's are run, or is `all`.
"""

import functools
import importlib
import itertools
import multiprocessing
import os
import tomllib
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from random import Random

import numpy as np
import onnx_runtimes
import pytest
import sweep_onnx
import sweep_tflite
import tflite_runtimes
from onnx_support import ROOT, quantline, sqnr_db
from target_support import Trial, normal
from tflite_runtimes import operators

COUNT = os.environ.get("QUANTLINE_SWEEP", "40")
SAMPLES = 32
SURROUNDINGS = ["layers", "clamp", "join", "branch"]
LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
LAYERS |= {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"}


RUNTIMES = {
    "onnxruntime": onnx_runtimes.cpu,
    "openvino": onnx_runtimes.openvino,
    "qnn": onnx_runtimes.npu,
    "litert": tflite_runtimes.litert,
    "tflite-micro": tflite_runtimes.micro,
    "armnn": tflite_runtimes.armnn,
    # Vela only compiles, so LiteRT's reference kernels give the values, where there are any.
    "ethos-u": functools.partial(tflite_runtimes.litert, kernels="reference"),
}
# The forms that `plan` refuses, naming the one that works.
REFUSED = {
    "tflite-micro": "strided_ellipsis",
    "armnn": "conv_grouped conv_relu_n1_to_1 bilinear_centres nearest_centres nearest_corners slice strided_ellipsis",
    "ethos-u": "bilinear bilinear_corners bilinear_centres nearest nearest_corners nearest_centres strided",
}


@functools.cache
def rules(target):
    own = tomllib.loads((ROOT / "src" / "target" / f"{target}.toml").read_text())
    return (rules(own["extends"]) if "extends" in own else {}) | own


def library(target):
    return sweep_onnx if rules(target)["format"] == "onnx" else sweep_tflite


def settings_for(op, rule):
    """Each scheme that has a kernel for the operator and, for a layer, each way to store its weights."""
    lacking = {"QAsymmU8": "no-unsigned", "QSymmS16": "no-16-bit", "QAsymmU16": "no-16-bit"}
    schemes = [scheme for scheme in rule["schemes"] if op not in rule.get(lacking.get(scheme), [])]
    if op not in LAYERS:
        return [{"scheme": scheme} for scheme in schemes]
    modes = [{"scheme": scheme} for scheme in schemes if scheme != "Float16"]
    modes += [{"scheme": schemes[0], "activations": mode} for mode in rule["activations"] if mode != "calibrated"]
    weights = itertools.product(modes, rule["weight-bits"], rule["granularities"])
    halves = [{"scheme": "Float16"}] * ("Float16" in schemes)
    return [mode | {"weight_bits": bits, "granularity": unit} for mode, bits, unit in weights] + halves


def cases(target):
    rule = rules(target)
    every = [
        pytest.param(target, form, place, settings, id="-".join(map(str, [target, form, place, *settings.values()])))
        for op in rule["kernels"]
        for form in library(target).forms(op)
        for settings in settings_for(op, rule)
        for place in SURROUNDINGS
        if place != "branch" or has_control_flow(target)
    ]
    return every if COUNT == "all" else Random(0).sample(every, min(int(COUNT), len(every)))


def has_control_flow(target):
    return not rules(target).get("integer-only") and not {"If", "IF"} & unsupported_operators(target)


def unsupported_operators(target):
    return {op for usage in rules(target).get("unsupported", []) for op in usage["ops"]}


def on_this_cpu(target, folder):
    """OpenVINO rounds a dense layer's float input only on CPUs with VNNI. Its target allows for that on all of them."""
    if target != "openvino" or "vnni" in Path("/proc/cpuinfo").read_text():
        return target
    (folder / "cpu.toml").write_text('extends = "openvino"\nrounds-input-blocks = false\n')
    return "cpu.toml"


@functools.cache
def child():
    """A process for the runtimes, since they may abort it. conftest turns their telemetry off."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), importlib.import_module, ("conftest",))


def in_a_child(function, *arguments):
    try:
        return child().submit(function, *arguments).result()
    except BrokenProcessPool:
        child.cache_clear()
        raise


@pytest.mark.parametrize("target", RUNTIMES)
def test_every_kernel_has_a_form_to_try(target):
    assert [op for op in rules(target)["kernels"] if not library(target).forms(op)] == []


@pytest.mark.parametrize("target", [target for target in RUNTIMES if not has_control_flow(target)])
def test_control_flow_is_refused_where_it_cannot_run(tmp_path, target):
    form = library(target).forms(rules(target)["kernels"][0])[0]
    trial = Trial(tmp_path, library(target).network(form, "branch"), library(target).SHAPE)
    trial.write(f'quantize.target = "{target}"')
    assert "if `" in quantline("plan", "net.toml", cwd=tmp_path, exits=2).stderr.lower()


@pytest.mark.parametrize(
    ("target", "form", "place", "settings"), [case for target in RUNTIMES for case in cases(target)]
)
def test_the_runtime_gives_what_was_simulated(tmp_path, target, form, place, settings):
    network, shape = library(target).network(form, place), library(target).SHAPE
    trial = Trial(tmp_path, network, samples=normal(2 * SAMPLES, *shape))
    if form in REFUSED.get(target, "").split():
        trial.write(f'quantize.target = "{target}"')
        message = quantline("plan", "net.toml", cwd=tmp_path, exits=2).stderr
        assert any(usage["instead"] in " ".join(message.split()) for usage in rules(target)["unsupported"])
        return
    reported = trial.run(target=on_this_cpu(target, tmp_path), **settings)
    if target == "ethos-u":
        assert tflite_runtimes.vela_operators(trial.result)[0] == 0, "Vela leaves operators on the CPU"
        if settings["scheme"] == "QSymmS16" and {*rules("litert")["no-16-bit"]} & {*operators(trial.result)}:
            return
    expected, actual = trial.outputs(trial.source), in_a_child(RUNTIMES[target], trial.result, trial.samples)
    if form.startswith("arg_"):
        assert np.mean(expected == actual) > 0.95
        return
    simulated, real = reported["accuracy"]["outputs"][0]["sqnr_db"], sqnr_db(expected, actual)
    # Where a runtime computes a scheme in float32, it may skip roundings.
    if settings["scheme"] in ["Float16", *rules(target).get("emulated-schemes", [])]:
        real = min(real, simulated)
    # The NPU approximates half-precision functions in ways that Qualcomm does not publish.
    if (target, settings["scheme"]) == ("qnn", "Float16"):
        assert real > 40
        return
    assert real == pytest.approx(simulated, abs=1)
