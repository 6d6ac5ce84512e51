"""A seeded generator of small valid ONNX networks."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ACTIVATIONS = ["Relu", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu", "Abs", "Neg"]
MOST_VALUES = 4096


class Builder:
    """Grows a network from the input `x`. Each layer takes a tensor's name and gives that of its result."""

    def __init__(self, random):
        self.random, self.nodes, self.stored = random, [], []
        self.weights = np.random.default_rng(random.getrandbits(32))
        positions = [random.randint(3, 6) for _ in range(random.randint(0, 3))]
        self.shapes = {"x": (1, random.choice([1, 3, 4, 8] if positions else [5, 16, 40, 64]), *positions)}

    def add(self, op, inputs, shape, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        self.shapes[name] = tuple(shape)
        return name

    def constant(self, values, dtype=np.float32):
        self.stored.append(numpy_helper.from_array(np.asarray(values, dtype), f"constant{len(self.stored)}"))
        return self.stored[-1].name

    def normal(self, shape, scale):
        return self.constant(self.weights.normal(0, scale, shape))

    def parameters(self, shape, fan_in, channels):
        """A weight that keeps the signal's size and, most often, a bias."""
        return [self.normal(shape, fan_in**-0.5)] + [self.normal(channels, 0.3)] * (self.random.random() < 0.7)

    def grouping(self, channels):
        group = self.random.choice([1, 1, channels, 2 - channels % 2])
        return group, group * self.random.randint(1, max(2, 8 // group))

    def window(self, positions):
        """The attributes of a sliding window, and the positions of its result."""
        kernel = [self.random.randint(1, min(3, size)) for size in positions]
        strides = [self.random.choice([1, 1, 2]) for _ in positions]
        before, after = ([self.random.randrange(size) for size in kernel] for _ in range(2))
        axes = zip(positions, kernel, strides, before, after, strict=True)
        sizes = [(size + start + end - width) // stride + 1 for size, width, stride, start, end in axes]
        return {"kernel_shape": kernel, "strides": strides, "pads": before + after}, sizes

    def convolution(self, x):
        batch, channels, *positions = self.shapes[x]
        (group, width), (window, sizes) = self.grouping(channels), self.window(positions)
        shape = (width, channels // group, *window["kernel_shape"])
        inputs = [x, *self.parameters(shape, math.prod(shape[1:]), width)]
        return self.add("Conv", inputs, (batch, width, *sizes), group=group, **window)

    def transposed_convolution(self, x):
        batch, channels, *positions = self.shapes[x]
        group, width = self.grouping(channels)
        kernel, stride = [self.random.randint(2, 3) for _ in positions], self.random.randint(1, 2)
        inputs = [x, *self.parameters((channels, width // group, *kernel), channels // group * 2, width)]
        sizes = [(size - 1) * stride + reach for size, reach in zip(positions, kernel, strict=True)]
        return self.add("ConvTranspose", inputs, (batch, width, *sizes), group=group, strides=[stride] * len(sizes))

    def pool(self, x):
        batch, channels, *positions = self.shapes[x]
        op = self.random.choice(["MaxPool", "AveragePool", "GlobalAveragePool"])
        window, sizes = ({}, [1] * len(positions)) if op == "GlobalAveragePool" else self.window(positions)
        if op == "AveragePool":
            window["count_include_pad"] = self.random.randint(0, 1)
        return self.add(op, [x], (batch, channels, *sizes), **window)

    def gemm(self, x):
        if len(self.shapes[x]) > 2:
            x = self.add("Flatten", [x], (1, math.prod(self.shapes[x])))
        depth, width, transposed = self.shapes[x][1], self.random.randint(2, 24), self.random.randint(0, 1)
        inputs = [x, *self.parameters((width, depth) if transposed else (depth, width), depth, width)]
        factors = self.random.choice([{}, {}, {"alpha": 0.5, "beta": 2.0}])
        return self.add("Gemm", inputs, (1, width), transB=transposed, **factors)

    def matrix_product(self, x):
        (*rows, depth), width = self.shapes[x], self.random.choice([3, 8, 17, 32])
        return self.add("MatMul", [x, self.normal((depth, width), depth**-0.5)], (*rows, width))

    def activation(self, x):
        return self.add(self.random.choice(ACTIVATIONS), [x], self.shapes[x])

    def clip(self, x):
        limits = self.random.choice([(0, 6), (-1, 1), (0.1, 2), (-0.5,)])
        return self.add("Clip", [x, *map(self.constant, limits)], self.shapes[x])

    def with_constant(self, x):
        shape = self.shapes[x]
        spread = self.random.choice([(), shape[-1:], (shape[1], *[1] * (len(shape) - 2))])
        return self.add(self.random.choice(["Add", "Mul"]), self.random.sample([x, self.normal(spread, 1)], 2), shape)

    def sibling(self, x):
        """A tensor of the same shape: an earlier one, itself, or a new branch."""
        if self.random.random() < 0.4:
            return self.activation(x)
        return self.random.choice([name for name, shape in self.shapes.items() if shape == self.shapes[x]])

    def join(self, x):
        return self.add(self.random.choice(["Add", "Mul"]), [x, self.sibling(x)], self.shapes[x])

    def concatenation(self, x):
        shape = list(self.shapes[x])
        axis = self.random.randrange(1, len(shape))
        shape[axis] *= 2
        return self.add("Concat", [x, self.sibling(x)], shape, axis=self.random.choice([axis, axis - len(shape)]))

    def reshape(self, x):
        sizes = self.random.sample(self.shapes[x][1:], len(self.shapes[x]) - 1)
        shape = (1, math.prod(sizes[:2]), *sizes[2:])
        return self.add("Reshape", [x, self.constant([0, -1, *sizes[2:]], np.int64)], shape)

    def transpose(self, x):
        shape = self.shapes[x]
        order = [0, *self.random.sample(range(1, len(shape)), len(shape) - 1)]
        return self.add("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def softmax(self, x):
        return self.add("Softmax", [x], self.shapes[x], axis=self.random.choice([1, -1]))

    def layer(self, x, weighted):
        spatial = len(self.shapes[x]) > 2
        if spatial and math.prod(self.shapes[x]) > MOST_VALUES:
            x = self.add("GlobalAveragePool", [x], (*self.shapes[x][:2], *[1] * len(self.shapes[x][2:])))
        layers = [self.gemm, self.matrix_product]
        layers += [self.convolution] * 4 + [self.transposed_convolution] if spatial else []
        if not weighted:
            layers += [self.activation, self.with_constant, self.join] * 2
            layers += [self.clip, self.concatenation, self.reshape, self.softmax]
            layers += [self.pool, self.pool, self.transpose] if spatial else []
        return self.random.choice(layers)(x)

    def value(self, name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, self.shapes[name])


def random_network(random):
    """A network with at least one weighted layer and one to three outputs, and the shape of its input."""
    builder, ends = Builder(random), ["x"]
    depth = random.randint(2, 8)
    weighted = random.randrange(depth)
    for index in range(depth):
        ends.append(builder.layer(ends[-1], index == weighted))
    extra = random.sample(ends[1:-1], min(depth - 1, random.choice([0, 0, 1, 2])))
    outputs = [builder.value(name) for name in (ends[-1], *extra)]
    graph = helper.make_graph(builder.nodes, "random", [builder.value("x")], outputs, builder.stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", random.choice([14, 17, 21]))])
    model.ir_version = 10
    onnx.checker.check_model(model, full_check=True)
    return model, builder.shapes["x"]
