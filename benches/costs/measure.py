"""Measure a runtime's kernel times on this CPU, and print them as a table for a target's `costs`.

Random networks are timed in float and in several quantized forms. quantline says how much of each kind of work each
form holds, and a non-negative fit finds the time per unit of work. Run it on an idle machine, with the packages of
.ci/requirements.txt.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import networks
import numpy as np
from numpy.typing import NDArray

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Terms = dict[str, float]
TURNS = 7
# Where the fit starts, in nanoseconds. It stays near these for work that the networks hardly tell apart.
FIRST_RATES = {"products": 0.01, "elements": 0.1, "patches": 0.005, "weights": 0.02, "calls": 300.0}
OVERHEAD = "session.call.calls"


def load(runtime: str, path: Path, sample: NDArray[Any]) -> Callable[[], object]:
    if runtime == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(path, options)
        return lambda: session.run(None, {"x": sample})
    if runtime == "openvino":
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda: request.infer(sample, share_inputs=True, share_outputs=True)
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample)
    return interpreter.invoke


class Stopwatch:
    """Times each network in turn with a fixed one, since a shared CPU changes its speed from moment to moment."""

    def __init__(self, runtime: str, folder: Path) -> None:
        net, output = networks.yardstick(builder_of(runtime))
        path = folder / f"yardstick{net.suffix}"
        path.write_bytes(net.file(output))
        self.yardstick = load(runtime, path, net.weights(*net.input_shape))
        self.unit = min(self.once(self.yardstick) for _ in range(5000))

    @staticmethod
    def once(run: Callable[[], object]) -> int:
        start = time.perf_counter_ns()
        run()
        return time.perf_counter_ns() - start

    def nanoseconds(self, run: Callable[[], object]) -> float:
        """As at the CPU's best. The first run of each pair only fills the caches."""
        turns = [[self.once(each) for each in (run, run, self.yardstick, self.yardstick)] for _ in range(TURNS)]
        return float(np.median([own / fixed for _, own, _, fixed in turns])) * self.unit


def builder_of(runtime: str) -> type[networks.Onnx] | type[networks.Tflite]:
    return networks.Tflite if runtime == "litert" else networks.Onnx


def forms(net: networks.Builder, runtime: str) -> Iterator[str]:
    """Settings that give the network in integers, partly so, and in each other kind of kernel."""
    yield ""
    floated = [name for name in net.layers if net.random.random() < 0.5]
    if floated:
        yield "".join(f'[[override]]\ntensors = "{name}"\nscheme = "Float32"\n' for name in floated)
    if len(net.shapes["x"]) == 3 and runtime != "openvino":
        yield 'quantize.activations = "runtime"'
        blocks = "block" if runtime == "onnxruntime" else "channel"
        yield f'quantize.activations = "float"\nquantize.weight-bits = 4\nquantize.granularity = "{blocks}"'


def measurements(
    options: argparse.Namespace, seed: int, folder: Path, watch: Stopwatch
) -> Iterator[tuple[Terms, float]]:
    net, output = networks.network(builder_of(options.runtime), seed)
    source, result, pipeline = folder / f"float{net.suffix}", folder / f"out{net.suffix}", folder / "net.toml"
    source.write_bytes(net.file(output))
    sample = net.weights(*net.input_shape)
    np.save(folder / "x.npy", sample[None])
    start = f'network.path = "{source.name}"\nexport.path = "{result.name}"\ncalibration = [{{ arrays = "x.npy" }}]\n'
    start += f'quantize.target = "{options.runtime}"\nquantize.integer = "everywhere"\nquantize.effort = "fast"\n'
    for index, settings in enumerate(forms(net, options.runtime)):
        pipeline.write_text(f"{start}accuracy.min-sqnr-db = -inf\n{settings}")
        run = subprocess.run([options.quantline, "run", "--json", "--no-cache", pipeline], capture_output=True, env={})
        work = json.loads(run.stdout)[0].get("work")
        if run.returncode == 0 and work["quantized"]:
            yield work["quantized"], watch.nanoseconds(load(options.runtime, result, sample))
            if index == 0:
                yield work["float"], watch.nanoseconds(load(options.runtime, source, sample))


def fit(rows: list[tuple[Terms, float]]) -> tuple[Terms, NDArray[Any]]:
    """The rates of least relative error, by multiplicative updates, and each row's estimate over its time."""
    keys = sorted({key for terms, _ in rows for key in terms} | {OVERHEAD})
    amounts = np.array([[(terms | {OVERHEAD: 1}).get(key, 0) / time for key in keys] for terms, time in rows])
    rates = np.array([FIRST_RATES[key.rpartition(".")[2]] for key in keys])
    for _ in range(1500):
        ratios = amounts @ rates
        # A few networks meet a slow path that no term describes, and must not pull the others along.
        weights = 1 / (1 + (np.log(ratios) / 0.25) ** 2)
        rates *= (amounts.T @ (weights / ratios)) / (amounts.T @ weights)
    return {key: float(rate) for key, rate in zip(keys, rates, strict=True) if key != OVERHEAD}, amounts @ rates


def table(on: str, rates: Terms, ratios: NDArray[Any]) -> Iterator[str]:
    error = np.exp(np.quantile(np.abs(np.log(ratios)), [0.5, 0.9])) - 1
    yield f"# Written by benches/costs/measure.py from {len(ratios)} timings."
    yield f"# Half of them are fitted within {error[0]:.0%}, and nine in ten within {error[1]:.0%}."
    yield f"on = {json.dumps(on)}"
    classes: dict[str, dict[str, Terms]] = defaultdict(lambda: defaultdict(dict))
    for key, rate in rates.items():
        form, name, unit = key.split(".")
        classes[form][name][unit] = rate
    for form, named in classes.items():
        # A kernel that was not timed counts as a typical one, or in integers as a slow one.
        share = 0.8 if form == "integer" else 0.5
        known = {unit: [own[unit] for own in named.values() if unit in own] for unit in FIRST_RATES}
        if form != "border":
            named["other"] = {unit: float(np.quantile(seen, share)) for unit, seen in known.items() if seen}
        yield f"\n[nanoseconds.{form}]"
        for name, own in named.items():
            kept = (f"{unit} = {float(f'{rate:.3g}')}" for unit, rate in own.items() if rate > 1e-3 * FIRST_RATES[unit])
            yield f"{name} = {{ {', '.join(kept)} }}".replace("{  }", "{}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=["onnxruntime", "openvino", "litert"])
    parser.add_argument("on", help="the runtime and CPU, as summaries should name them")
    parser.add_argument("--networks", type=int, default=480)
    parser.add_argument("--quantline", type=Path, default=Path("target/release/quantline"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        watch = Stopwatch(options.runtime, Path(folder))
        rows = [row for seed in range(options.networks) for row in measurements(options, seed, Path(folder), watch)]
    print("\n".join(table(options.on, *fit(rows))))


if __name__ == "__main__":
    main()
