"""The simulation follows the kernels that do not round to the nearest code.

Each case is built so that the kernel's way of rounding sets the figure, which must then agree to a tenth of a decibel.
"""

import numpy as np
import pytest
import tflite_runtimes
from onnx_support import sqnr_db
from target_support import Trial, kernel, onnx_model
from tflite_cases import Graph, ints, options

SHAPE = [1, 8, 8, 3]
# Exact in 4 bits, so that the weights add no error.
WEIGHTS = np.float32([[7, -3, 2], [-1, 7, 4], [5, 2, -7]]) / 8
POINTWISE = options("Conv2D", strideH=1, strideW=1)
OPERATORS = {
    **{op: lambda g, x, op=op: g.op(op, [x], SHAPE) for op in ["RELU", "RELU6", "RELU_N1_TO_1", "ABS", "EXP"]},
    "LEAKY_RELU": lambda g, x: g.op("LEAKY_RELU", [x], SHAPE, options("LeakyRelu", alpha=0.2)),
    "ADD": lambda g, x: g.op("ADD", [x, x], SHAPE, options("Add")),
    "MEAN": lambda g, x: g.op("MEAN", [x, ints([3])], [1, 8, 8, 1], options("Reducer", keepDims=True)),
    # A range for the result of a join makes the runtime convert its inputs.
    "QUANTIZE": lambda g, x: g.op("MAXIMUM", [x, x], SHAPE),
    "CONV_2D": lambda g, x: g.op("CONV_2D", [x, WEIGHTS[:, None, None], np.zeros(3, "f")], SHAPE, POINTWISE),
    "FULLY_CONNECTED": lambda g, x: g.op(
        "FULLY_CONNECTED", [x, WEIGHTS, None], SHAPE, options("FullyConnected", keepNumDims=True)
    ),
}


def assert_as_simulated(trial, reported, actual):
    real = sqnr_db(trial.outputs(trial.source), actual)
    assert reported["accuracy"]["outputs"][0]["sqnr_db"] == pytest.approx(real, abs=0.1)


@pytest.mark.parametrize(
    ("target", "op", "scheme", "limit"),
    [
        ("litert", "RELU", "QAsymmU8", 11),
        ("litert", "RELU6", "QSymmS16", 11),
        ("litert", "RELU_N1_TO_1", "QSymmS8", 11),
        ("litert", "ABS", "QSymmS16", 11),
        ("litert", "LEAKY_RELU", "QSymmS8", 11.06),
        ("litert", "LEAKY_RELU", "QSymmS16", 11),
        ("litert", "ADD", "QSymmS8", 16),
        ("litert", "MEAN", "QSymmS16", 5),
        ("litert", "QUANTIZE", "QSymmS8", 8),
        ("litert", "QUANTIZE", "QSymmS16", 11),
        ("litert", "EXP", "QSymmS16", 400),
        ("litert", "CONV_2D", "QSymmS8", 3.3),
        ("litert", "FULLY_CONNECTED", "QSymmS8", 3.3),
        ("tflite-micro", "LEAKY_RELU", "QSymmS8", 11),
        ("tflite-micro", "MEAN", "QSymmS8", 5),
        ("tflite-micro", "QUANTIZE", "QSymmS8", 11),
    ],
)
def test_a_tflite_kernel_is_simulated_with_its_own_rounding(tmp_path, target, op, scheme, limit):
    """The operator takes codes for -4..4 to codes for -limit..limit. A mean after it leaves the rounding's bias."""
    g = Graph.main()
    result = OPERATORS[op](g, g.input("x", SHAPE))
    g.returns(g.op("MEAN", [result, ints([1, 2])], [1, g.shape(result)[3]], options("Reducer")))
    ranges = {"x": 4, f"t0_{result}": limit}
    pins = ", ".join(f'{{ tensors = "{name}", range = [{-end}, {end}] }}' for name, end in ranges.items())
    trial = Trial(tmp_path, g, samples=np.random.default_rng(0).uniform(-1, 2, (128, *SHAPE)).astype(np.float32))
    bits = 4 if op in ("CONV_2D", "FULLY_CONNECTED") else 8
    reported = trial.run(f"override = [{pins}]", target=target, scheme=scheme, weight_bits=bits, preserve_type=False)
    run = tflite_runtimes.micro if target == "tflite-micro" else tflite_runtimes.litert
    assert_as_simulated(trial, reported, run(trial.result, trial.samples))


def test_a_static_softmax_is_simulated_with_its_scale_rounded_down(tmp_path):
    """ONNX Runtime takes the reciprocal of 1/255 for 254."""
    nodes = "a = Conv(x, w) s = Softmax<axis=1>(a) y = GlobalAveragePool(s)"
    model = onnx_model(f"g (float[1,4,8,8] x) => (float[1,4,1,1] y) {{ {nodes} }}", w=kernel(4, 4, 1, 1))
    trial = Trial(tmp_path, model, (1, 4, 8, 8))
    reported = trial.run('refine.strategy = "static"', scheme="QAsymmU8")
    assert_as_simulated(trial, reported, trial.outputs(trial.result))
