"""Write fashion.tflite with the weights of fashion.onnx, laid out as the TFLite converter would.

Needs onnx, numpy and ai-edge-litert. Batch norms are folded and activations fused. The input keeps the
ONNX network's shape, so that both read the same samples.
"""

from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.numpy_helper import to_array
from tflite_builder import Graph, options

HERE = Path(__file__).parent
VALID = 1
RELU = 1
EPSILON = 1e-5

Weights = dict[str, NDArray[np.float32]]


def convolution(graph: Graph, weights: Weights, name: str, x: int, activation: int = RELU) -> int:
    gain, shift, mean, variance = (
        weights[f"{name}.norm.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
    )
    factor = gain / np.sqrt(variance + EPSILON)
    kernel = weights[f"{name}.conv.weight"] * factor[:, None, None, None]
    fields = {"strideH": 1, "strideW": 1, "fusedActivationFunction": activation}
    if kernel.shape[1] < graph.shape(x)[3]:
        op, table, axes = "DEPTHWISE_CONV_2D", options("DepthwiseConv2D", depthMultiplier=1, **fields), (1, 2, 3, 0)
    else:
        op, table, axes = "CONV_2D", options("Conv2D", **fields), (0, 2, 3, 1)
    stored = graph.constant(kernel.transpose(axes), f"{name}/weights")
    bias = graph.constant(shift - mean * factor, f"{name}/bias")
    return graph.op(op, [x, stored, bias], [*graph.shape(x)[:3], len(factor)], table, name=name)


def halved(graph: Graph, name: str, x: int) -> int:
    batch, height, width, channels = graph.shape(x)
    table = options("Pool2D", padding=VALID, strideH=2, strideW=2, filterHeight=2, filterWidth=2)
    return graph.op("MAX_POOL_2D", [x], [batch, height // 2, width // 2, channels], table, name=name)


def classifier(weights: Weights) -> Graph:
    graph = Graph.main()
    images = graph.input("serving_default_images:0", [1, 1, 28, 28])
    shape = [1, 28, 28, 1]
    x = graph.op(
        "RESHAPE", [images, np.array(shape, np.int32)], shape, options("Reshape", newShape=shape), name="pixels"
    )
    x = halved(graph, "stem_pool", convolution(graph, weights, "stem", x))
    x = convolution(graph, weights, "widen", x)
    branch = convolution(graph, weights, "pointwise", convolution(graph, weights, "depthwise", x), activation=0)
    x = graph.op("ADD", [x, branch], graph.shape(x), options("Add", fusedActivationFunction=RELU), name="residual")
    x = convolution(graph, weights, "features", halved(graph, "residual_pool", x))
    x = graph.op("MEAN", [x, np.array([1, 2], np.int32)], [1, graph.shape(x)[3]], options("Reducer"), name="average")
    matrix = graph.constant(weights["dense.weight"], "dense/weights")
    bias = graph.constant(weights["dense.bias"], "dense/bias")
    x = graph.op("FULLY_CONNECTED", [x, matrix, bias], [1, 10], options("FullyConnected"), name="dense")
    graph.returns(graph.op("SOFTMAX", [x], [1, 10], options("Softmax", beta=1.0), name="probabilities"))
    graph.sign("serving_default", ["images"], ["probabilities"])
    return graph


def main() -> None:
    weights = {tensor.name: to_array(tensor) for tensor in onnx.load(HERE / "fashion.onnx").graph.initializer}
    (HERE / "fashion.tflite").write_bytes(classifier(weights).file())


if __name__ == "__main__":
    main()
