"""Write networks with random weights, and their samples, for wide.py to time: shapes.py FOLDER."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

SAMPLES = 32
RANDOM = np.random.default_rng(0)


class Chain:
    """A network in which each node reads the one before."""

    def __init__(self, *shape: int) -> None:
        self.shape, self.last = shape, "x"
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def add(self, op: str, *others: str, **attributes: Any) -> str:
        inputs, self.last = [self.last, *others], f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [self.last], self.last, **attributes))
        return self.last

    def weight(self, shape: Sequence[int], fan_in: float) -> str:
        values = RANDOM.normal(0, (2 / fan_in) ** 0.5, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def convolve(self, inputs: int, outputs: int, kernel: list[int], stride: int = 1) -> None:
        weight = self.weight([outputs, inputs, *kernel], inputs * float(np.prod(kernel)))
        self.add("Conv", weight, strides=[stride] * len(kernel), pads=[size // 2 for size in kernel] * 2)

    def save(self, path: Path, samples: int = SAMPLES) -> None:
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, *self.shape])
        y = helper.make_tensor_value_info(self.last, TensorProto.FLOAT, [None] * (1 + len(self.shape)))
        graph = helper.make_graph(self.nodes, path.stem, [x], [y], self.weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
        np.save(path.with_suffix(".npy"), RANDOM.standard_normal((samples, *self.shape), np.float32))


def detector() -> Chain:
    chain = Chain(3, 640, 640)
    for inputs, outputs in [(3, 16), (16, 32), (32, 64), (64, 128), (128, 256)]:
        for width, kernel, stride in [(inputs, 3, 2), (outputs, 1, 1), (outputs, 3, 1), (outputs, 3, 1)]:
            chain.convolve(width, outputs, [kernel] * 2, stride)
            before = chain.last
            chain.add("Sigmoid")
            chain.add("Mul", before)
    return chain


def audio() -> Chain:
    chain = Chain(80, 3000)
    for inputs in [80, *[256] * 5]:
        chain.convolve(inputs, 256, [5])
        chain.add("Relu")
    return chain


def decoder() -> Chain:
    chain = Chain(512, 16, 16)
    for width in [512, 256, 128, 64]:
        chain.add("ConvTranspose", chain.weight([width, width // 2, 4, 4], 4 * width), strides=[2, 2], pads=[1] * 4)
        chain.add("Relu")
    return chain


def attention() -> Chain:
    chain = Chain(2048, 256)
    for _ in range(4):
        tokens = chain.last
        turned = chain.add("Transpose", perm=[0, 2, 1])
        chain.last = tokens
        chain.add("MatMul", chain.weight([256, 256], 256**2))
        chain.add("MatMul", turned)
        chain.add("Softmax")
        chain.add("MatMul", tokens)
        chain.add("MatMul", chain.weight([256, 256], 256))
        chain.add("Add", tokens)
    return chain


def deep(nodes: int) -> Chain:
    chain = Chain(16)
    for _ in range(nodes // 2):
        chain.add("MatMul", chain.weight([16, 16], 64))
        chain.add("Tanh")
    return chain


def main(folder: Path) -> None:
    for build in (detector, audio, decoder, attention):
        build().save(folder / f"{build.__name__}.onnx")
    for nodes in (5000, 50000):
        deep(nodes).save(folder / f"nodes-{nodes}.onnx")
    (folder / "photos").mkdir(exist_ok=True)
    for index in range(SAMPLES):
        coarse = Image.fromarray(RANDOM.integers(0, 256, (300, 400, 3), np.uint8))
        coarse.resize((4000, 3000), Image.Resampling.BICUBIC).save(folder / "photos" / f"{index}.jpg", quality=90)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
