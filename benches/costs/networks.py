"""Small random networks of the blocks that real ones are made of, in either format."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

sys.path.insert(0, str(Path(__file__).parents[2] / "pipelines" / "fashion"))
from tflite_builder import Graph, options

Array = NDArray[Any]
ACTIVATIONS = ["", "Relu", "Relu", "Relu6", "HardSwish", "Swish", "Sigmoid", "LeakyRelu", "PRelu", "Tanh", "Gelu"]
TFLITE_NAMES = {"Relu": "RELU", "Relu6": "RELU6", "HardSwish": "HARD_SWISH", "Sigmoid": "LOGISTIC", "Tanh": "TANH"}


class Builder:
    """Appends operators to a network. A tensor is its name, and `shapes` has it with the channels last."""

    def __init__(self, random: np.random.Generator, shape: list[int]) -> None:
        self.random, self.shapes = random, {"x": shape}
        self.layers: list[str] = []

    def weights(self, *shape: int, inputs: int = 1) -> Array:
        return (self.random.normal(size=shape) / inputs**0.5).astype(np.float32)

    def name(self, shape: list[int]) -> str:
        name = f"t{len(self.shapes)}"
        self.shapes[name] = shape
        return name


class Onnx(Builder):
    suffix = ".onnx"

    def __init__(self, random: np.random.Generator, shape: list[int]) -> None:
        super().__init__(random, shape)
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.input_shape = [shape[0], shape[3], shape[1], shape[2]] if len(shape) == 4 else shape

    def op(self, op: str, operands: list[str | Array], shape: list[int] | None = None, **attributes: Any) -> str:
        inputs = []
        for operand in operands:
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(operand, f"c{len(self.constants)}"))
            inputs.append(operand if isinstance(operand, str) else self.constants[-1].name)
        name = self.name(shape or self.shapes[inputs[0]])
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(self, x: str, width: int, side: int = 1, groups: int = 1, stride: int = 1) -> str:
        _, height, _, channels = self.shapes[x]
        kernel = self.weights(width, channels // groups, side, side, inputs=side * side * channels // groups)
        size = -(-height // stride)
        window = {"group": groups, "strides": [stride] * 2, "pads": [side // 2] * 4}
        return self.op("Conv", [x, kernel, self.weights(width)], [1, size, size, width], **window)

    def transposed(self, x: str) -> str:
        _, size, _, width = self.shapes[x]
        kernel = self.weights(width, width, 2, 2, inputs=width)
        return self.op("ConvTranspose", [x, kernel], [1, 2 * size, 2 * size, width], strides=[2, 2])

    def dense(self, x: str, width: int) -> str:
        *rows, depth = self.shapes[x]
        product = self.op("MatMul", [x, self.weights(depth, width, inputs=depth)], [*rows, width])
        return self.op("Add", [product, self.weights(width)])

    def activation(self, x: str, kind: str) -> str:
        def scalar(value: float) -> Array:
            return np.array(value, np.float32)

        if kind == "Gelu":
            gate = self.op("Add", [self.op("Erf", [self.op("Div", [x, scalar(2**0.5)])]), scalar(1)])
            return self.op("Mul", [self.op("Mul", [x, gate]), scalar(0.5)])
        if kind == "Relu6":
            return self.op("Clip", [x, scalar(0), scalar(6)])
        if kind == "PRelu":
            return self.op("PRelu", [x, self.per_channel(x)])
        return self.op("Mul", [x, self.op("Sigmoid", [x])]) if kind == "Swish" else self.op(kind, [x])

    def per_channel(self, x: str) -> Array:
        return self.weights(self.shapes[x][-1], *[1] * (2 if len(self.shapes[x]) == 4 else 0))

    def binary(self, op: str, x: str, other: str | Array) -> str:
        return self.op(op, [x, other])

    def gate(self, x: str) -> str:
        return self.op(str(self.random.choice(["Sigmoid", "HardSigmoid"])), [x])

    def mean(self, x: str) -> str:
        return self.op("GlobalAveragePool", [x], [1, 1, 1, self.shapes[x][3]])

    def pool(self, x: str, kind: str) -> str:
        _, size, _, width = self.shapes[x]
        return self.op(f"{kind}Pool", [x], [1, size // 2, size // 2, width], kernel_shape=[2, 2], strides=[2, 2])

    def resize(self, x: str, is_linear: bool) -> str:
        _, size, _, width = self.shapes[x]
        scales, mode = np.array([1, 1, 2, 2], np.float32), "linear" if is_linear else "nearest"
        return self.op("Resize", [x, "", scales], [1, 2 * size, 2 * size, width], mode=mode)

    def concat(self, x: str, other: str) -> str:
        return self.op("Concat", [x, other], [*self.shapes[x][:3], self.shapes[x][3] + self.shapes[other][3]], axis=1)

    def pad(self, x: str) -> str:
        return self.op("Pad", [x, np.array([0] * 5 + [16, 0, 0])], [*self.shapes[x][:3], self.shapes[x][3] + 16])

    def norm(self, x: str) -> str:
        return self.op("LayerNormalization", [x, self.weights(self.shapes[x][-1]), self.weights(self.shapes[x][-1])])

    def channels_last(self, x: str, block: Callable[[str], str]) -> str:
        return self.op("Transpose", [block(self.op("Transpose", [x], perm=[0, 2, 3, 1]))], perm=[0, 3, 1, 2])

    def attention(self, queries: str, keys: str, values: str) -> str:
        _, tokens, width = self.shapes[queries]

        def heads(x: str, order: list[int]) -> str:
            return self.op("Transpose", [self.op("Reshape", [x, np.array([1, tokens, -1, 32])])], perm=order)

        scores = self.op("MatMul", [heads(queries, [0, 2, 1, 3]), heads(keys, [0, 2, 3, 1])])
        mixed = self.op("MatMul", [self.op("Softmax", [scores]), heads(values, [0, 2, 1, 3])])
        return self.op("Reshape", [self.op("Transpose", [mixed], perm=[0, 2, 1, 3]), np.array([1, tokens, width])])

    def file(self, output: str) -> bytes:
        ends = [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.input_shape)]
        results = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "blocks", ends, results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return bytes(model.SerializeToString())


class Tflite(Builder):
    suffix = ".tflite"

    def __init__(self, random: np.random.Generator, shape: list[int]) -> None:
        super().__init__(random, shape)
        self.graph, self.input_shape = Graph.main(), shape
        self.numbers = {"x": self.graph.input("x", shape)}

    def op(self, op: str, operands: list[str | Array], shape: list[int] | None = None, table: Any = None) -> str:
        name = self.name(shape or self.shapes[str(operands[0])])
        inputs = [self.numbers[operand] if isinstance(operand, str) else operand for operand in operands]
        self.numbers[name] = self.graph.op(op, inputs, self.shapes[name], table, name=name)
        return name

    def conv(self, x: str, width: int, side: int = 1, groups: int = 1, stride: int = 1) -> str:
        _, height, _, channels = self.shapes[x]
        shape, window = [1, *[-(-height // stride)] * 2, width], {"strideH": stride, "strideW": stride}
        if groups == channels > 1:
            operands: list[str | Array] = [
                x,
                self.weights(1, side, side, width, inputs=side * side),
                self.weights(width),
            ]
            return self.op(
                "DEPTHWISE_CONV_2D", operands, shape, options("DepthwiseConv2D", depthMultiplier=1, **window)
            )
        kernel = self.weights(width, side, side, channels // groups, inputs=side * side * channels // groups)
        return self.op("CONV_2D", [x, kernel, self.weights(width)], shape, options("Conv2D", **window))

    def transposed(self, x: str) -> str:
        _, size, _, width = self.shapes[x]
        shape = [1, 2 * size, 2 * size, width]
        operands: list[str | Array] = [np.array(shape, np.int32), self.weights(width, 2, 2, width, inputs=width), x]
        return self.op("TRANSPOSE_CONV", operands, shape, options("TransposeConv", strideH=2, strideW=2))

    def dense(self, x: str, width: int) -> str:
        *rows, depth = self.shapes[x]
        operands: list[str | Array] = [x, self.weights(width, depth, inputs=depth), self.weights(width)]
        return self.op("FULLY_CONNECTED", operands, [*rows, width], options("FullyConnected", keepNumDims=True))

    def activation(self, x: str, kind: str) -> str:
        if kind == "Swish":
            return self.binary("Mul", x, self.gate(x))
        if kind == "PRelu":
            return self.op("PRELU", [x, self.per_channel(x)])
        if kind == "LeakyRelu":
            return self.op("LEAKY_RELU", [x], table=options("LeakyRelu", alpha=0.1))
        fused, last = {"Relu": 1, "Relu6": 3}.get(kind), self.graph.subgraph.operators[-1].builtinOptions
        if fused and hasattr(last, "fusedActivationFunction"):
            last.fusedActivationFunction = fused
            return x
        return self.op("GELU", [x], table=options("Gelu")) if kind == "Gelu" else self.op(TFLITE_NAMES[kind], [x])

    def per_channel(self, x: str) -> Array:
        return self.weights(self.shapes[x][-1])

    def binary(self, op: str, x: str, other: str | Array) -> str:
        return self.op(op.upper(), [x, other], table=options(op))

    def gate(self, x: str) -> str:
        return self.op("LOGISTIC", [x])

    def mean(self, x: str) -> str:
        shape = [1, 1, 1, self.shapes[x][3]]
        return self.op("MEAN", [x, np.array([1, 2], np.int32)], shape, options("Reducer", keepDims=True))

    def pool(self, x: str, kind: str) -> str:
        _, size, _, width = self.shapes[x]
        window = options("Pool2D", padding=1, strideH=2, strideW=2, filterHeight=2, filterWidth=2)
        return self.op(f"{kind.upper()}_POOL_2D", [x], [1, size // 2, size // 2, width], window)

    def resize(self, x: str, is_linear: bool) -> str:
        _, size, _, width = self.shapes[x]
        op, kind = ("RESIZE_BILINEAR", "Bilinear") if is_linear else ("RESIZE_NEAREST_NEIGHBOR", "NearestNeighbor")
        sizes, table = np.array([2 * size] * 2, np.int32), options(f"Resize{kind}", halfPixelCenters=True)
        return self.op(op, [x, sizes], [1, 2 * size, 2 * size, width], table)

    def concat(self, x: str, other: str) -> str:
        shape = [*self.shapes[x][:3], self.shapes[x][3] + self.shapes[other][3]]
        return self.op("CONCATENATION", [x, other], shape, options("Concatenation", axis=3))

    def pad(self, x: str) -> str:
        pads = np.array([[0, 0]] * 3 + [[0, 16]], np.int32)
        return self.op("PAD", [x, pads], [*self.shapes[x][:3], self.shapes[x][3] + 16])

    def norm(self, x: str) -> str:
        last, shape = np.array([len(self.shapes[x]) - 1], np.int32), [*self.shapes[x][:-1], 1]
        return self.binary("Sub", x, self.op("MEAN", [x, last], shape, options("Reducer", keepDims=True)))

    def channels_last(self, x: str, block: Callable[[str], str]) -> str:
        return block(x)

    def attention(self, queries: str, keys: str, values: str) -> str:
        _, tokens, _ = self.shapes[queries]
        scores = self.op("BATCH_MATMUL", [queries, keys], [1, tokens, tokens], options("BatchMatMul", adjY=True))
        shares = self.op("SOFTMAX", [scores], table=options("Softmax", beta=1.0))
        return self.op("BATCH_MATMUL", [shares, values], self.shapes[values], options("BatchMatMul"))

    def file(self, output: str) -> bytes:
        return self.graph.returns(self.numbers[output]).file()


def block(net: Onnx | Tflite, x: str, kind: str, activation: str, choice: int) -> str:
    """A block that gives a tensor of the shape that it gets."""
    width = net.shapes[x][-1]

    def active(layer: str) -> str:
        net.layers.append(layer)
        return net.activation(layer, activation) if activation else layer

    def feed_forward(x: str) -> str:
        return net.dense(active(net.dense(net.norm(x), 4 * width)), width)

    def excited(x: str) -> str:
        return net.binary("Mul", x, net.gate(net.conv(active(net.conv(net.mean(x), 16)), width)))

    def attended() -> str:
        normal = net.norm(x)
        return net.dense(net.attention(*(net.dense(normal, width) for _ in range(3))), width)

    side, wide = [3, 5, 3, 7][choice % 4], width * [1, 2, 4, 6][choice // 4 % 4]
    blocks: dict[str, Callable[[], str]] = {
        "pointwise": lambda: active(net.conv(x, width)),
        "bottleneck": lambda: net.conv(active(net.conv(x, wide)), width),
        "convolution": lambda: active(net.conv(x, width, 3)),
        "widening": lambda: net.conv(active(net.conv(x, wide, 3)), width),
        "narrowing": lambda: active(net.conv(active(net.conv(x, wide)), width, 3)),
        "grouped": lambda: active(net.conv(x, width, 3, groups=4)),
        "depthwise": lambda: active(net.conv(x, width, side, groups=width)),
        "inverted": lambda: net.conv(active(net.conv(active(net.conv(x, wide)), wide, side, groups=wide)), width),
        "normalized": lambda: net.conv(active(net.conv(net.concat(x, x), 2 * width, groups=2 * width)), width),
        "excited": lambda: excited(active(net.conv(x, width))),
        "scaled": lambda: net.binary(["Mul", "Add"][choice % 2], active(net.conv(x, width)), net.per_channel(x)),
        "pooled": lambda: net.resize(active(net.conv(net.pool(x, ["Max", "Average"][choice % 2]), width)), choice > 7),
        "strided": lambda: net.transposed(active(net.conv(x, width, 3, stride=2))),
        "joined": lambda: active(net.conv(net.concat(x, net.conv(x, width)), width)),
        "padded": lambda: active(net.conv(net.pad(x), width)),
        "mixer": lambda: net.channels_last(net.conv(x, width, 7, groups=width), feed_forward),
        "dense": lambda: active(net.dense(x, width)),
        "feed-forward": lambda: feed_forward(x),
        "attention": attended,
    }
    result = blocks[kind]()
    return net.binary("Add", result, x) if choice % 3 == 0 else result


MAP_BLOCKS = [
    *(
        "pointwise",
        "bottleneck",
        "convolution",
        "widening",
        "narrowing",
        "grouped",
        "depthwise",
        "depthwise",
        "inverted",
    ),
    *("inverted", "normalized", "excited", "scaled", "pooled", "pooled", "strided", "joined", "padded", "mixer"),
]
ROW_BLOCKS = ["dense", "dense", "feed-forward", "feed-forward", "attention"]


def network(builder: type[Onnx] | type[Tflite], seed: int) -> tuple[Onnx | Tflite, str]:
    """A first layer, one kind of block a few times, and a last layer. Returns the builder and its output."""
    random = np.random.default_rng(seed)
    kind = (MAP_BLOCKS + ROW_BLOCKS)[seed % len(MAP_BLOCKS + ROW_BLOCKS)]
    activation, choice = str(random.choice(ACTIVATIONS)), int(random.integers(16))
    if kind in ROW_BLOCKS:
        width = int(random.choice([64, 128, 192, 384, 512]))
        net = builder(random, [1, int(random.choice([1, 16, 64, 196])), width])
        x = net.dense("x", width)
    else:
        size = int(random.choice([8, 14, 28, 56, 112]))
        # Real networks have the more channels, the smaller their maps.
        width = max(8, int(random.choice([0.25, 0.5, 0.75, 1, 1.25, 2]) * 1792 / size) // 8 * 8)
        net = builder(random, [1, 2 * size, 2 * size, 3] if random.random() < 0.3 else [1, size, size, 16])
        side = int(random.choice([3, 3, 5, 7]))
        x = net.conv("x", width, side, stride=2) if net.shapes["x"][3] == 3 else net.conv("x", width)
    for _ in range(random.integers(2, 5)):
        x = block(net, x, kind, activation, choice)
    return net, net.dense(x, 16) if kind in ROW_BLOCKS else net.conv(net.conv(x, 16), 16)


def yardstick(builder: type[Onnx] | type[Tflite]) -> tuple[Onnx | Tflite, str]:
    """A network of a fraction of a millisecond, with both kinds of convolution."""
    net = builder(np.random.default_rng(0), [1, 28, 28, 32])
    return net, block(net, "x", "inverted", "Relu", 8)
