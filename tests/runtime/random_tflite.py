"""A seeded generator of small valid TFLite networks."""

import math

import numpy as np
from tflite_cases import RELU, RELU6, SAME, VALID, Graph, ints, options

ACTIVATIONS = ["RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "TANH", "HARD_SWISH", "ABS", "NEG", "ELU"]
MOST_VALUES = 4096


class Builder:
    """Grows a network from its input. Each layer takes a tensor's number and gives that of its result."""

    def __init__(self, random):
        self.random, self.graph = random, Graph.main()
        self.weights = np.random.default_rng(random.getrandbits(32))
        image = [1, random.randint(3, 6), random.randint(3, 6), random.choice([1, 3, 4, 8])]
        self.values = [self.graph.input("x", random.choice([image] * 3 + [[1, 16], [1, 5, 12]]))]

    def add(self, op, inputs, shape, table=None):
        self.values.append(self.graph.op(op, inputs, shape, table))
        return self.values[-1]

    def normal(self, shape, scale):
        return np.asarray(self.weights.normal(0, scale, shape), np.float32)

    def fused(self, kind, **fields):
        return options(kind, fusedActivationFunction=self.random.choice([0, 0, RELU, RELU6]), **fields)

    def window(self, x):
        """A kernel's size, the options of its window, and the height and width of its result."""
        sizes, padding = self.graph.shape(x)[1:3], self.random.choice([SAME, VALID])
        kernel = [self.random.randint(1, min(3, size)) for size in sizes]
        strides = [self.random.choice([1, 1, 2]) for _ in sizes]
        axes = zip(sizes, kernel, strides, strict=True)
        result = [math.ceil((size - (width - 1) * (padding == VALID)) / stride) for size, width, stride in axes]
        return kernel, {"padding": padding, "strideH": strides[0], "strideW": strides[1]}, result

    def convolution(self, x):
        (kernel, window, sizes), width = self.window(x), self.random.randint(1, 8)
        shape = [width, *kernel, self.graph.shape(x)[3]]
        inputs = [x, self.normal(shape, math.prod(shape[1:]) ** -0.5), self.normal(width, 0.3)]
        return self.add("CONV_2D", inputs, [1, *sizes, width], self.fused("Conv2D", **window))

    def depthwise(self, x):
        (kernel, window, sizes), multiplier = self.window(x), self.random.choice([1, 1, 2])
        width = multiplier * self.graph.shape(x)[3]
        inputs = [x, self.normal([1, *kernel, width], math.prod(kernel) ** -0.5), self.normal(width, 0.3)]
        table = self.fused("DepthwiseConv2D", depthMultiplier=multiplier, **window)
        return self.add("DEPTHWISE_CONV_2D", inputs, [1, *sizes, width], table)

    def transposed_convolution(self, x):
        (_, *sizes, channels), width = self.graph.shape(x), self.random.randint(1, 6)
        kernel, stride = self.random.randint(2, 3), self.random.randint(1, 2)
        shape = [1, *(size * stride for size in sizes), width]
        inputs = [ints(shape), self.normal([width, kernel, kernel, channels], (2 * channels) ** -0.5), x]
        inputs += [self.normal(width, 0.3)] * self.random.randint(0, 1)
        return self.add("TRANSPOSE_CONV", inputs, shape, options("TransposeConv", strideH=stride, strideW=stride))

    def dense(self, x):
        shape, width, keeps = self.graph.shape(x), self.random.randint(2, 24), self.random.random() < 0.5
        depth = shape[-1] if keeps else math.prod(shape)
        inputs = [x, self.normal([width, depth], depth**-0.5), self.random.choice([None, self.normal(width, 0.3)])]
        table = self.fused("FullyConnected", keepNumDims=keeps)
        return self.add("FULLY_CONNECTED", inputs, [*shape[:-1], width] if keeps else [1, width], table)

    def pool(self, x):
        kernel, window, sizes = self.window(x)
        table = self.fused("Pool2D", filterHeight=kernel[0], filterWidth=kernel[1], **window)
        op = self.random.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"])
        return self.add(op, [x], [1, *sizes, self.graph.shape(x)[3]], table)

    def mean(self, x):
        shape = self.graph.shape(x)
        axes, keeps = list(range(1, len(shape) - 1)), self.random.random() < 0.5
        return self.add(
            "MEAN", [x, ints(axes)], [1, *[1] * len(axes) * keeps, shape[-1]], options("Reducer", keepDims=keeps)
        )

    def activation(self, x):
        if self.random.random() < 0.15:
            return self.add("LEAKY_RELU", [x], self.graph.shape(x), options("LeakyRelu", alpha=0.2))
        return self.add(self.random.choice(ACTIVATIONS), [x], self.graph.shape(x))

    def arithmetic(self, x, other):
        kind = self.random.choice(["Add", "Sub", "Mul"])
        return self.add(kind.upper(), self.random.sample([x, other], 2), self.graph.shape(x), self.fused(kind))

    def with_constant(self, x):
        return self.arithmetic(x, self.normal(self.random.choice([[], self.graph.shape(x)[-1:]]), 1))

    def sibling(self, x):
        """A tensor of the same shape: an earlier one, itself, or a new branch."""
        if self.random.random() < 0.4:
            return self.activation(x)
        return self.random.choice([other for other in self.values if self.graph.shape(other) == self.graph.shape(x)])

    def join(self, x):
        if self.random.random() < 0.2:
            return self.add(self.random.choice(["MAXIMUM", "MINIMUM"]), [x, self.sibling(x)], self.graph.shape(x))
        return self.arithmetic(x, self.sibling(x))

    def concatenation(self, x):
        shape = self.graph.shape(x)
        axis = self.random.randrange(1, len(shape))
        shape[axis] *= 2
        return self.add("CONCATENATION", [x, self.sibling(x)], shape, options("Concatenation", axis=axis))

    def pad(self, x):
        sizes = self.graph.shape(x)
        pads = [[self.random.randint(0, 1) * (axis > 0) for _ in range(2)] for axis in range(len(sizes))]
        return self.add("PAD", [x, ints(pads)], [size + sum(ends) for size, ends in zip(sizes, pads, strict=True)])

    def reshape(self, x):
        sizes = self.graph.shape(x)[1:]
        shape = self.random.choice([[1, *self.random.sample(sizes, len(sizes))], [1, math.prod(sizes)]])
        return self.add("RESHAPE", [x, ints(shape)], shape)

    def transpose(self, x):
        shape = self.graph.shape(x)
        order = [0, *self.random.sample(range(1, len(shape)), len(shape) - 1)]
        return self.add("TRANSPOSE", [x, ints(order)], [shape[axis] for axis in order])

    def softmax(self, x):
        return self.add("SOFTMAX", [x], self.graph.shape(x), options("Softmax", beta=1.0))

    def layer(self, x, weighted):
        if len(self.graph.shape(x)) > 2 and math.prod(self.graph.shape(x)) > MOST_VALUES:
            x = self.mean(x)
        rank = len(self.graph.shape(x))
        layers = [self.dense]
        layers += [self.convolution, self.convolution, self.depthwise, self.transposed_convolution] * (rank == 4)
        if not weighted:
            layers += [self.activation, self.with_constant, self.join] * 2
            layers += [self.concatenation, self.pad, self.reshape, self.softmax]
            layers += [self.mean, self.transpose] * (rank > 2) + [self.pool, self.pool] * (rank == 4)
        return self.random.choice(layers)(x)


def random_network(random):
    """A network with at least one weighted layer and one to three outputs, and the shape of its input."""
    builder = Builder(random)
    ends, depth = [*builder.values], random.randint(2, 8)
    weighted = random.randrange(depth)
    for index in range(depth):
        ends.append(builder.layer(ends[-1], index == weighted))
    extra = random.sample(ends[1:-1], min(depth - 1, random.choice([0, 0, 1, 2])))
    return builder.graph.returns(ends[-1], *extra).file(), builder.graph.shape(ends[0])
