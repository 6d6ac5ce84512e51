"""Small TFLite networks that between them use every operator that quantline executes."""

import sys
from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers

sys.path.insert(0, str(Path(__file__).parents[2] / "pipelines" / "fashion"))
from tflite_builder import Graph, options

IMAGE = [1, 6, 8, 4]
SAME, VALID = 0, 1
RELU, RELU6, TANH = 1, 3, 4


def ints(values):
    return np.array(values, np.int32)


def floats(*shape, scale=0.3):
    return (np.random.default_rng(shape).normal(size=shape) * scale).astype(np.float32)


def single(op, shape=IMAGE, *operands, table=None):
    """One operator on the input, and then on constants."""
    return lambda g, x: g.op(op, [x, *operands], shape, table)


def mixed(g, x):
    """A second activation of the input's shape and of another range."""
    return g.op("CONV_2D", [x, floats(4, 1, 1, 4), floats(4)], IMAGE, options("Conv2D", strideH=1, strideW=1))


def binary(op, table=None, shape=IMAGE):
    return lambda g, x: g.op(op, [x, mixed(g, x)], shape, table)


def positive(op, *operands):
    def build(g, x):
        lifted = g.op("ADD", [g.op("ABS", [x], IMAGE), np.array([0.5], np.float32)], IMAGE, options("Add"))
        return g.op(op, [lifted, *operands], IMAGE)

    return build


def convolution(shape, kernel, **fields):
    table = options("Conv2D", **{"strideH": 1, "strideW": 1, **fields})
    return single("CONV_2D", shape, floats(*kernel), floats(kernel[0]), table=table)


def depthwise(shape, **fields):
    table = options("DepthwiseConv2D", **{"strideH": 1, "strideW": 1, "depthMultiplier": shape[3] // 4, **fields})
    return single("DEPTHWISE_CONV_2D", shape, floats(1, 3, 3, shape[3]), floats(shape[3]), table=table)


def transposed(shape, kernel, padding, *bias):
    table = options("TransposeConv", padding=padding, strideH=2, strideW=2)
    return lambda g, x: g.op("TRANSPOSE_CONV", [ints(shape), floats(3, kernel, kernel, 4), x, *bias], shape, table)


def pool(op, shape, padding):
    return single(
        op, shape, table=options("Pool2D", padding=padding, strideH=2, strideW=2, filterHeight=3, filterWidth=2)
    )


def resize(op, kind, **fields):
    return single(op, [1, 9, 13, 4], ints([9, 13]), table=options(kind, **fields))


def reduction(op):
    return single(op, [1, 4], ints([1, 2]), table=options("Reducer"))


def strided(shape, begin, end, steps, **masks):
    return single("STRIDED_SLICE", shape, ints(begin), ints(end), ints(steps), table=options("StridedSlice", **masks))


def parts(op, shapes, operands, table):
    def build(g, x):
        outputs = [g.tensor(shape) for shape in shapes]
        g.operator(op, operands(x), outputs, table)
        return outputs[-1]

    return build


def selection(comparison, op="SELECT_V2"):
    def build(g, x):
        other = mixed(g, x)
        return g.op(op, [g.op(comparison, [x, other], IMAGE, dtype=bool), x, other], IMAGE)

    return build


def attention(g, x):
    tokens = g.op("RESHAPE", [x, ints([2, 6, 16])], [2, 6, 16])
    table = options("FullyConnected", keepNumDims=True)
    keys = g.op("FULLY_CONNECTED", [tokens, floats(16, 16, scale=0.1), floats(16)], [2, 6, 16], table)
    scores = g.op("BATCH_MATMUL", [tokens, keys], [2, 6, 6], options("BatchMatMul", adjY=True))
    shares = g.op("SOFTMAX", [scores], [2, 6, 6], options("Softmax", beta=0.25))
    return g.op("BATCH_MATMUL", [shares, tokens], [2, 6, 16], options("BatchMatMul"))


def layer_norm(g, x):
    def mean(values):
        return g.op("MEAN", [values, ints([2, 3])], [1, 6, 1, 1], options("Reducer", keepDims=True))

    centre = mean(x)
    variance = mean(g.op("SQUARED_DIFFERENCE", [x, centre], IMAGE))
    lifted = g.op("ADD", [variance, np.array([1e-3], np.float32)], [1, 6, 1, 1], options("Add"))
    centred = g.op("SUB", [x, centre], IMAGE, options("Sub"))
    return g.op("MUL", [centred, g.op("RSQRT", [lifted], [1, 6, 1, 1])], IMAGE, options("Mul"))


def lookup(op):
    def build(g, x):
        ids, table = g.op("RANGE", [ints(1), ints(7), ints(1)], [6], dtype=np.int32), floats(300, 4)
        rows = g.op(op, [table, ids] if op == "GATHER" else [ids, table], [6, 4])
        return g.op("ADD", [x, g.op("RESHAPE", [rows, ints([6, 1, 4])], [6, 1, 4])], IMAGE, options("Add"))

    return build


def dilation_by_batches(g, x):
    batches = g.op("SPACE_TO_BATCH_ND", [x, ints([2, 2]), ints([[1, 1], [2, 0]])], [4, 4, 5, 4])
    kernel = [batches, floats(4, 3, 3, 4), floats(4)]
    features = g.op("CONV_2D", kernel, [4, 4, 5, 4], options("Conv2D", strideH=1, strideW=1))
    return g.op("BATCH_TO_SPACE_ND", [features, ints([2, 2]), ints([[1, 1], [2, 0]])], IMAGE)


def computed_shape(g, x):
    shape = g.op("SHAPE", [x], [4], options("Shape", outType=2), np.int32)
    table = options("StridedSlice", shrinkAxisMask=1)
    height = g.op("STRIDED_SLICE", [shape, ints([1]), ints([2]), ints([1])], [], table, np.int32)
    rows = g.op("FLOOR_DIV", [height, ints(2)], [], dtype=np.int32)
    wanted = g.op("PACK", [rows, ints(-1)], [2], options("Pack", valuesCount=2), np.int32)
    ones = g.op("FILL", [shape, np.array(1, np.float32)], IMAGE)
    total = g.op("ADD_N", [x, ones, g.op("ZEROS_LIKE", [x], IMAGE)], IMAGE)
    return g.op("RESHAPE", [total, wanted], [3, 64])


def one_hot(g, x):
    best = g.op("ARG_MAX", [x, ints(3)], IMAGE[:3], options("ArgMax", outputType=2), np.int32)
    values = [np.array(value, np.float32) for value in (2, -1)]
    return g.op("ONE_HOT", [best, ints(4), *values], IMAGE, options("OneHot", axis=-1))


def top_two(g, x):
    values = g.tensor([1, 6, 8, 2])
    g.operator("TOPK_V2", [x, ints(2)], [values, g.tensor([1, 6, 8, 2], np.int32)])
    return values


def spectrum(g, x):
    frames = g.op("RESHAPE", [x, ints([16, 1, 12])], [16, 1, 12])
    bins = g.op("RFFT2D", [frames, ints([1, 16])], [16, 1, 9], dtype=np.complex64)
    return g.op("COMPLEX_ABS", [g.op("RESHAPE", [bins, ints([16, 9])], [16, 9], dtype=np.complex64)], [16, 9])


def lstm(g, x):
    steps = g.op("RESHAPE", [x, ints([2, 6, 16])], [2, 6, 16])
    states = [g.tensor([2, 5]), g.tensor([2, 5])]
    for state in states:
        g.subgraph.tensors[state].isVariable = True
    operands = [steps, *floats(4, 5, 16), *floats(4, 5, 5), None, None, None, *floats(4, 5), None, None, *states]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    return g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [*operands, None, None, None, None], [2, 6, 5], table)


def body(g, build):
    graph = Graph(g.model)
    return graph.returns(build(graph, graph.input(f"argument{graph.index}", IMAGE))).index


def branches(g, x):
    peak = g.op("REDUCE_MAX", [x, ints([1, 2, 3])], [1], options("Reducer"))
    condition = g.op("GREATER", [peak, np.array([3.35], np.float32)], [1], dtype=bool)
    table = options("If", thenSubgraphIndex=body(g, mixed), elseSubgraphIndex=body(g, single("TANH")))
    return g.op("IF", [condition, x], IMAGE, table)


def loop(g, x):
    test, step = Graph(g.model), Graph(g.model)
    count, _ = test.input("count", [1], np.int32), test.input("state", IMAGE)
    test.returns(test.op("LESS", [count, ints([3])], [1], dtype=bool))
    count, state = step.input("step", [1], np.int32), step.input("carried", IMAGE)
    step.returns(step.op("ADD", [count, ints([1])], [1], options("Add"), np.int32), mixed(step, state))
    outputs = [g.tensor([1], np.int32), g.tensor(IMAGE)]
    g.operator(
        "WHILE", [ints([0]), x], outputs, options("While", condSubgraphIndex=test.index, bodySubgraphIndex=step.index)
    )
    return outputs[1]


def composite(g, x):
    table = options("StableHLOComposite", name="test.mix", decompositionSubgraphIndex=body(g, mixed))
    table.compositeAttributes = list(flexbuffers.Dumps({"unused": 1}))
    return g.op("STABLEHLO_COMPOSITE", [x], IMAGE, table)


def half_weights(g, x):
    kernel = g.op("DEQUANTIZE", [floats(5, 3, 3, 4).astype(np.float16)], [5, 3, 3, 4])
    return g.op("CONV_2D", [x, kernel, floats(5)], [1, 6, 8, 5], options("Conv2D", strideH=1, strideW=1))


def turned_weights(g, x):
    matrix = g.op("DEQUANTIZE", [floats(4, 5).astype(np.float16)], [4, 5])
    weights = g.op("TRANSPOSE", [matrix, ints([1, 0])], [5, 4])
    return g.op("FULLY_CONNECTED", [x, weights, None], [48, 5], options("FullyConnected"))


def computed_weights(g, x):
    weights = g.op("RESHAPE", [mixed(g, x), ints([48, 4])], [48, 4])
    return g.op("FULLY_CONNECTED", [x, weights, None], [48, 48], options("FullyConnected"))


def masked_softmax(g, x):
    masked = g.op("ADD", [x, np.array([0, 0, -1e4, 0], np.float32)], IMAGE, options("Add"))
    return g.op("SOFTMAX", [masked], IMAGE, options("Softmax", beta=1.0))


def steep_channel(g, x):
    """One unit of a channel's sum is worth more than the whole range of the output."""
    kernel = floats(4, 1, 1, 4) * np.array([1, 1, 1, 1e6], np.float32)[:, None, None, None]
    table = options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=RELU6)
    features = g.op("CONV_2D", [x, kernel, floats(4)], IMAGE, table)
    return g.op("SLICE", [features, ints([0, 0, 0, 0]), ints([1, 6, 8, 3])], [1, 6, 8, 3])


def faint_channels(g, x):
    """Weights near zero under a large bias, which overflows 32 bits at the weights' own scale."""
    kernel = floats(3, 1, 1, 4) * np.array([1, 1e-9, 0], np.float32)[:, None, None, None]
    operands = [x, kernel, np.array([0, 2, -2], np.float32)]
    return g.op("CONV_2D", operands, [1, 6, 8, 3], options("Conv2D", strideH=1, strideW=1))


def joined_heads(g, x):
    """One part has the scale that LOGISTIC fixes, and the other has not."""
    heads = [g.op("LOGISTIC", [x], IMAGE), mixed(g, x)]
    return g.op("CONCATENATION", heads, [1, 6, 8, 8], options("Concatenation", axis=-1))


PADS = ints([[0, 0], [1, 2], [2, 0], [0, 1]])
PADDED = [1, 9, 10, 5]
SMOOTH = "ABS COS ELU EXP HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SIN SQUARE TANH"

# Each takes a graph and its input, of shape IMAGE, and gives its result.
CASES = {
    **{op.lower(): single(op) for op in SMOOTH.split()},
    **{op.lower(): positive(op) for op in ["LOG", "SQRT", "RSQRT"]},
    **{op.lower(): binary(op) for op in ["MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"]},
    **{op.lower(): reduction(op) for op in ["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"]},
    "add": binary("ADD", options("Add", fusedActivationFunction=RELU)),
    "sub": binary("SUB", options("Sub")),
    "mul": binary("MUL", options("Mul", fusedActivationFunction=RELU6)),
    "div": single("DIV", IMAGE, floats(4) + 2, table=options("Div")),
    "pow": positive("POW", np.array([1.5], np.float32)),
    "gelu": single("GELU", table=options("Gelu")),
    "gelu_tanh": single("GELU", table=options("Gelu", approximate=True)),
    "leaky_relu": single("LEAKY_RELU", table=options("LeakyRelu", alpha=0.2)),
    "prelu": single("PRELU", IMAGE, floats(1, 1, 4)),
    "softmax": single("SOFTMAX", table=options("Softmax", beta=1.0)),
    "l2_normalization": single("L2_NORMALIZATION", table=options("L2Norm")),
    "local_response": single(
        "LOCAL_RESPONSE_NORMALIZATION",
        table=options("LocalResponseNormalization", radius=1, bias=1, alpha=0.3, beta=0.75),
    ),
    "cumsum": single("CUMSUM", IMAGE, ints(2), table=options("Cumsum", exclusive=True)),
    "conv_same": convolution([1, 3, 4, 5], (5, 3, 3, 4), strideH=2, strideW=2, fusedActivationFunction=RELU6),
    "conv_dilated": convolution([1, 2, 7, 5], (5, 3, 2, 4), padding=VALID, dilationHFactor=2),
    "conv_grouped": convolution([1, 6, 8, 6], (6, 3, 3, 2)),
    "depthwise": depthwise([1, 3, 4, 4], strideH=2, strideW=2, fusedActivationFunction=RELU),
    "depthwise_multiplied": depthwise([1, 4, 6, 8], padding=VALID),
    "transposed_same": transposed([1, 12, 16, 3], 3, SAME, floats(3)),
    "transposed_valid": transposed([1, 14, 18, 3], 4, VALID),
    "dense_flattening": single("FULLY_CONNECTED", [1, 7], floats(7, 192), floats(7), table=options("FullyConnected")),
    "dense_rows": single("FULLY_CONNECTED", [48, 7], floats(7, 4), None, table=options("FullyConnected")),
    "constant_matmul": single("BATCH_MATMUL", [1, 6, 8, 3], floats(4, 3), table=options("BatchMatMul")),
    "max_pool": pool("MAX_POOL_2D", [1, 3, 4, 4], SAME),
    "average_pool": pool("AVERAGE_POOL_2D", [1, 3, 4, 4], SAME),
    "global_pool": single(
        "AVERAGE_POOL_2D",
        [1, 1, 1, 4],
        table=options("Pool2D", padding=VALID, strideH=1, strideW=1, filterHeight=6, filterWidth=8),
    ),
    "l2_pool": pool("L2_POOL_2D", [1, 2, 4, 4], VALID),
    "bilinear": resize("RESIZE_BILINEAR", "ResizeBilinear"),
    "bilinear_corners": resize("RESIZE_BILINEAR", "ResizeBilinear", alignCorners=True),
    "bilinear_centres": resize("RESIZE_BILINEAR", "ResizeBilinear", halfPixelCenters=True),
    "nearest": resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
    "nearest_corners": resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", alignCorners=True),
    "nearest_centres": resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", halfPixelCenters=True),
    "concatenation": binary("CONCATENATION", options("Concatenation", axis=2), [1, 6, 16, 4]),
    "pack": binary("PACK", options("Pack", valuesCount=2, axis=1), [1, 2, 6, 8, 4]),
    "unpack": parts("UNPACK", [[1, 6, 8]] * 4, lambda x: [x], options("Unpack", num=4, axis=3)),
    "split": parts("SPLIT", [[1, 6, 4, 4]] * 2, lambda x: [ints(2), x], options("Split", numSplits=2)),
    "split_v": parts(
        "SPLIT_V", [[1, 1, 8, 4], [1, 5, 8, 4]], lambda x: [x, ints([1, -1]), ints(1)], options("SplitV", numSplits=2)
    ),
    "reshape_by_option": single("RESHAPE", [12, 16], table=options("Reshape", newShape=[12, -1])),
    "squeeze": single("SQUEEZE", IMAGE[1:], table=options("Squeeze", squeezeDims=[0])),
    "expand_dims": single("EXPAND_DIMS", [*IMAGE, 1], ints(-1)),
    "transpose": single("TRANSPOSE", [1, 4, 8, 6], ints([0, 3, 2, 1])),
    "pad": single("PAD", PADDED, PADS),
    "pad_with_value": single("PADV2", PADDED, PADS, np.array(-1.5, np.float32)),
    "reflect": single("MIRROR_PAD", PADDED, PADS, table=options("MirrorPad", mode=0)),
    "mirror": single("MIRROR_PAD", PADDED, PADS, table=options("MirrorPad", mode=1)),
    "slice": single("SLICE", [1, 3, 6, 2], ints([0, 1, 2, 1]), ints([1, 3, -1, 2])),
    "strided": strided([1, 3, 4], [0, 4, -1, 0], [1, 0, 0, 0], [1, -2, 1, 1], endMask=10, shrinkAxisMask=4),
    "strided_ellipsis": strided([1, 6, 8, 1, 2], [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    "reverse": single("REVERSE_V2", IMAGE, ints([2])),
    "tile": single("TILE", [1, 12, 8, 8], ints([1, 2, 1, 2])),
    "broadcast": single("BROADCAST_TO", [2, 6, 8, 4], ints([2, 6, 8, 4])),
    "gather": single("GATHER", [1, 6, 3, 4], ints([5, 0, 2]), table=options("Gather", axis=2)),
    "gather_batched": single("GATHER", [1, 2, 8, 4], ints([[5, 0]]), table=options("Gather", axis=1, batchDims=1)),
    "gather_nd": single("GATHER_ND", [2, 8, 4], ints([[0, 5], [0, 1]])),
    "space_to_depth": single("SPACE_TO_DEPTH", [1, 3, 4, 16], table=options("SpaceToDepth", blockSize=2)),
    "depth_to_space": single("DEPTH_TO_SPACE", [1, 12, 16, 1], table=options("DepthToSpace", blockSize=2)),
    "table_gather": lookup("GATHER"),
    "embedding_lookup": lookup("EMBEDDING_LOOKUP"),
    "select": selection("LESS_EQUAL", "SELECT"),
    "select_v2": selection("GREATER_EQUAL"),
    **{
        build.__name__: build
        for build in [
            *(attention, layer_norm, dilation_by_batches, computed_shape, spectrum, lstm, top_two),
            *(branches, loop, composite, half_weights, turned_weights, computed_weights),
            *(masked_softmax, faint_channels, joined_heads),
        ]
    },
}

# A rounding error before these changes the result by a whole step.
STEPS = {
    **{op.lower(): single(op) for op in ["CEIL", "FLOOR", "ROUND", "SIGN"]},
    "floor_mod": single("FLOOR_MOD", IMAGE, np.array([0.7], np.float32)),
    "not_equal": selection("NOT_EQUAL"),
    "one_hot": one_hot,
}


def network(build):
    graph = Graph.main()
    return graph.returns(build(graph, graph.input("x", IMAGE)))


def detector():
    """A single-shot detector with 12 anchors and 2 classes."""
    g = Graph.main()
    features = convolution([1, 3, 4, 8], (8, 3, 3, 4), strideH=2, strideW=2, fusedActivationFunction=RELU6)
    x = features(g, g.input("x", IMAGE))

    def head(width):
        maps = convolution([1, 3, 4, width], (width, 1, 1, 8))(g, x)
        return g.op("RESHAPE", [maps, ints([1, 12, width])], [1, 12, width])

    boxes, scores = head(4), g.op("LOGISTIC", [head(3)], [1, 12, 3])
    anchors = np.array([[(y + 0.5) / 3, (x + 0.5) / 4, 0.2, 0.2] for y in range(3) for x in range(4)], np.float32)
    settings = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    settings |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.5}
    settings |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    outputs = [g.tensor([], name=name) for name in ["boxes", "classes", "scores", "count"]]
    g.operator("TFLite_Detection_PostProcess", [boxes, scores, anchors], outputs, flexbuffers.Dumps(settings))
    return g.returns(*outputs)
