"""Compare a quantized network with the float one on ONNX Runtime, and print the figures as JSON.

judge.py FLOAT.onnx QUANTIZED.onnx SAMPLES REFERENCE.npy, where the last keeps the float outputs between calls.
"""

import json
import statistics
import sys
import tempfile
import timeit
from functools import partial
from itertools import islice
from pathlib import Path

import feeds
import numpy as np
import onnx
from catalog import FEATURE_NETWORKS
from numpy.typing import NDArray
from onnxruntime import InferenceSession, SessionOptions

MOST_SAMPLES = 400
TIMED_TURNS = 15
WEIGHTED_KERNELS = {
    "float": "Conv FusedConv NhwcFusedConv Gemm FusedGemm MatMul FusedMatMul",
    "integer": "QLinearConv ConvInteger QGemm QLinearMatMul MatMulInteger MatMulIntegerToFloat"
    " DynamicQuantizeMatMul MatMulNBits QAttention",
}


def load(path: Path, fused_copy: str = "") -> InferenceSession:
    options = SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = fused_copy
    return InferenceSession(path, options, providers=["CPUExecutionProvider"])


def integer_share(fused: str) -> float:
    operators = [node.op_type for node in onnx.load(fused).graph.node]
    counts = {kind: sum(map(operators.count, names.split())) for kind, names in WEIGHTED_KERNELS.items()}
    return counts["integer"] / max(1, sum(counts.values()))


def answers(network: InferenceSession, inputs: list[feeds.Feed]) -> NDArray[np.float64]:
    """The first output, as a row for each sample or, where it has one per token, for each real token."""
    rows = []
    for feed in inputs:
        output = network.run(None, feed)[0]
        rows.append(output[feed["attention_mask"].astype(bool)] if output.ndim == 3 else output)
    return np.concatenate(rows, dtype=np.float64)


def speedup(original: InferenceSession, quantized: InferenceSession, feed: feeds.Feed) -> float:
    """The two take turns, so that a change in the machine's speed reaches both."""
    calls = [partial(network.run, None, feed) for network in (original, quantized)]
    turns = [[timeit.timeit(call, number=1) for call in calls] for _ in range(TIMED_TURNS)]
    before, after = map(statistics.median, zip(*turns, strict=True))
    return float(before / after)


def main(network: Path, candidate: Path, samples: Path, reference: Path) -> None:
    labelled = list(islice(feeds.read(network, samples), MOST_SAMPLES))
    inputs, labels = [feed for feed, _ in labelled], [label for _, label in labelled]
    original = load(network)
    if not reference.exists():
        np.save(reference, answers(original, inputs))
    with tempfile.TemporaryDirectory() as scratch:
        fused = str(Path(scratch, "fused.onnx"))
        quantized = load(candidate, fused)
        figures = {"integer_share": integer_share(fused)}

    expected, actual = np.load(reference), answers(quantized, inputs)
    figures["sqnr_db"] = 10 * np.log10(np.square(expected).sum() / max(np.square(expected - actual).sum(), 1e-30))
    figures["speedup"] = speedup(original, quantized, inputs[0])
    if len(expected) == len(inputs) and network.stem not in FEATURE_NETWORKS:
        figures["agreement"] = np.mean(expected.argmax(1) == actual.argmax(1))
        if None not in labels:
            figures["float_top1"] = np.mean(expected.argmax(1) == labels)
            figures["top1"] = np.mean(actual.argmax(1) == labels)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
