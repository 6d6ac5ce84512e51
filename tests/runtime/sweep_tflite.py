"""Each TFLite operator in its common forms, and the surroundings that the sweep puts them in."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from target_support import kernel, normal
from tflite_cases import CASES, IMAGE, RELU6, Graph, body, convolution, ints, mixed, options, single, strided

SHAPE = IMAGE
# These are whole networks, or need operators that no integer target has.
COMPOUND = """layer_norm computed_shape spectrum lstm top_two branches loop composite half_weights turned_weights
    computed_weights masked_softmax table_gather embedding_lookup attention select select_v2 faint_channels
    dilation_by_batches"""


def selection(op):
    stripes = np.broadcast_to(np.arange(4) % 2 == 0, IMAGE).copy()
    return lambda g, x: g.op(op, [stripes, x, mixed(g, x)], IMAGE)


def position(op, kind):
    return lambda g, x: g.op(op, [x, ints(3)], IMAGE[:3], options(kind, outputType=2), np.int32)


def product(g, x):
    return g.op("BATCH_MATMUL", [x, mixed(g, x)], [1, 6, 8, 8], options("BatchMatMul", adjY=True))


FORMS = {name: build for name, build in CASES.items() if name not in COMPOUND.split()} | {
    "select": selection("SELECT"),
    "select_v2": selection("SELECT_V2"),
    "arg_max": position("ARG_MAX", "ArgMax"),
    "arg_min": position("ARG_MIN", "ArgMin"),
    "product": product,
    **{
        f"{kind.lower()}_constant": single(kind.upper(), IMAGE, normal(4, scale=0.2) + 1, table=options(kind))
        for kind in ["Add", "Sub", "Mul"]
    },
    "bilinear_doubled": single("RESIZE_BILINEAR", [1, 12, 16, 4], ints([12, 16]), table=options("ResizeBilinear")),
    "nearest_doubled": single(
        "RESIZE_NEAREST_NEIGHBOR", [1, 12, 16, 4], ints([12, 16]), table=options("ResizeNearestNeighbor")
    ),
    "slice_sized": single("SLICE", [1, 3, 6, 2], ints([0, 1, 2, 1]), ints([1, 3, 6, 2])),
    "strided_forwards": strided([1, 3, 4, 4], [0, 0, 0, 0], [1, 6, 8, 4], [1, 2, 2, 1]),
    "conv_relu_n1_to_1": convolution([1, 6, 8, 5], (5, 3, 3, 4), fusedActivationFunction=2),
    "batch_to_space": lambda g, x: g.op(
        "BATCH_TO_SPACE_ND",
        [g.op("RESHAPE", [x, ints([4, 3, 4, 4])], [4, 3, 4, 4]), ints([2, 2]), ints([[0, 0], [0, 0]])],
        IMAGE,
    ),
    "space_to_batch": single("SPACE_TO_BATCH_ND", [4, 3, 4, 4], ints([2, 2]), ints([[0, 0], [0, 0]])),
}


def dense(g, x, width, activation=0):
    *outer, depth = g.shape(x)
    operands = [x, kernel(width, depth, seed=x), normal(width, scale=0.3)]
    if len(outer) == 3 and outer[0] == 1:
        operands[1] = operands[1][:, None, None]
        table = options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=activation)
        return g.op("CONV_2D", operands, [*outer, width], table)
    rows = int(np.prod(outer))
    operands[0] = x if len(outer) == 1 else g.op("RESHAPE", [x, ints([rows, depth])], [rows, depth])
    return g.op(
        "FULLY_CONNECTED", operands, [rows, width], options("FullyConnected", fusedActivationFunction=activation)
    )


def network(form, surroundings):
    """The form between layers. Two follow it, since the last may compute in floats."""

    def chain(g, x):
        result = FORMS[form](g, dense(g, x, 4))
        if form.startswith("arg_"):
            return result
        shape = g.shape(result)
        if surroundings == "clamp" and form != "log_softmax":
            result = g.op("RELU6", [result], shape)
        if surroundings == "join":
            beside = dense(g, result, shape[-1], RELU6)
            if g.shape(beside) != shape:
                beside = g.op("RESHAPE", [beside, ints(shape)], shape)
            table = options("Concatenation", axis=len(shape) - 1)
            result = g.op("CONCATENATION", [result, beside], [*shape[:-1], 2 * shape[-1]], table)
        return dense(g, dense(g, result, 32), 16)

    g = Graph.main()
    x = g.input("x", IMAGE)
    if surroundings != "branch":
        return g.returns(chain(g, x))
    peak = g.op("REDUCE_MAX", [x, ints([1, 2, 3])], [1], options("Reducer"))
    condition = g.op("GREATER", [peak, np.float32([2.7])], [1], dtype=bool)
    branches = [body(g, chain) for _ in range(2)]
    branch = g.model.subgraphs[branches[0]]
    result = branch.tensors[branch.outputs[0]]
    table = options("If", thenSubgraphIndex=branches[0], elseSubgraphIndex=branches[1])
    return g.returns(g.op("IF", [condition, x], result.shape, table, np.int32 if result.type else np.float32))


def last_operator(form):
    g = Graph.main()
    FORMS[form](g, g.input("x", IMAGE))
    return g.model.operatorCodes[-1].builtinCode


def forms(op):
    return [form for form in FORMS if last_operator(form) == getattr(schema.BuiltinOperator, op)]
