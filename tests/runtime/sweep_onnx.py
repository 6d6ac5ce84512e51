"""Each ONNX operator in its common forms, and the surroundings that the sweep puts them in."""

import re

import numpy as np
import onnx
from target_support import kernel, matrix, normal, onnx_model

SHAPE = (1, 16, 6, 6)
PAD = "pads=[1,1,1,1]"
UNARY = """Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Gelu Elu Abs Neg Exp Softmax LogSoftmax GlobalAveragePool
    Flatten Transpose<perm=[0,2,3,1]> SpaceToDepth<blocksize=2> DepthToSpace<blocksize=2> Softmax<axis=1>
    MaxPool<kernel_shape=[2,2],strides=[2,2]> MaxPool<kernel_shape=[3,3],pads=[1,1,1,1]>
    AveragePool<kernel_shape=[2,2],strides=[2,2]> AveragePool<kernel_shape=[3,3],pads=[1,1,1,1]>"""
ROWS = "f = Reshape(a, rows)"
GELU = "d = Div(a, root) e = Erf(d) p = Add(e, one) m = Mul(a, p) h = Mul(m, half)"
LIFTED = "m = Abs(a) p = Add(m, one)"
OTHER = "o = Conv(a, pointwise)"

# Each computes `h` from `a`. Its name starts with the operator that it is there for.
FORMS = {
    **{op.replace("<", " ").rstrip(">"): f"h = {op}(a)" for op in UNARY.split()},
    **{op: f"{OTHER} h = {op}(a, o)" for op in ["Add", "Sub", "Mul", "Max", "Min"]},
    **{f"{op} constant": f"h = {op}(a, channels)" for op in ["Add", "Sub", "Mul", "Div"]},
    "Div": f"{OTHER} s = Sigmoid(o) p = Add(s, one) h = Div(a, p)",
    "Pow": "h = Pow(a, two)",
    "Sqrt": f"{LIFTED} h = Sqrt(p)",
    "Mul gate": "s = Sigmoid(a) h = Mul(a, s)",
    "Gelu spelled out": GELU,
    "Where": f"{OTHER} h = Where(stripes, a, o)",
    "Concat": f"{OTHER} h = Concat<axis=1>(a, o)",
    "Clip": "h = Clip(a, zero, two)",
    "Clip above zero": "h = Clip(a, half, two)",
    "PRelu": "h = PRelu(a, slopes)",
    "Conv": f"h = Conv<{PAD}>(a, square, bias)",
    "Conv strided": "h = Conv<strides=[2,2]>(a, square)",
    "Conv depthwise": f"h = Conv<{PAD}, group=16>(a, depthwise, bias)",
    "Conv grouped": f"h = Conv<{PAD}, group=2>(a, grouped, bias)",
    "ConvTranspose": "h = ConvTranspose<strides=[2,2]>(a, square, bias)",
    "ConvTranspose depthwise": "h = ConvTranspose<strides=[2,2], group=16>(a, depthwise, bias)",
    "ConvTranspose grouped": "h = ConvTranspose<strides=[2,2], group=2>(a, grouped, bias)",
    "Gemm": "f = Reshape(a, table) h = Gemm(f, wide, bias)",
    "Gemm transposed": "f = Reshape(a, table) h = Gemm<transB=1>(f, turned)",
    "MatMul": f"{ROWS} m = MatMul(f, uneven) h = Add(m, bias)",
    "MatMul of rows": "f = Reshape(a, table) m = MatMul(f, wide) h = Add(m, bias)",
    "MatMul of activations": f"{ROWS} t = Transpose<perm=[0,2,1]>(f) h = MatMul(f, t)",
    "ReduceMean": "h = ReduceMean(a, last)",
    "ReduceSum": "h = ReduceSum(a, last)",
    "LayerNormalization": f"{ROWS} h = LayerNormalization(f, gains, shifts)",
    "InstanceNormalization": "h = InstanceNormalization(a, factors, bias)",
    "Resize": 'h = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(a, , twice)',
    "Resize linear": 'h = Resize<mode="linear">(a, , twice)',
    "Gather": "h = Gather<axis=2>(a, picks)",
    "Gather from the end": "h = Gather<axis=2>(a, backwards)",
    "Reshape": "h = Reshape(a, rows)",
    "Squeeze": "h = Squeeze(a, first)",
    "Unsqueeze": f"{ROWS} h = Unsqueeze(f, first)",
    "Split": "rest, h = Split<axis=1, num_outputs=2>(a)",
    "Slice": "h = Slice(a, first, three, last)",
    "Pad": "h = Pad(a, pads)",
    "Pad with a value": "h = Pad(a, pads, half)",
    "Pad before a max pool": "p = Pad(a, pads, lowest) h = MaxPool<kernel_shape=[3,3]>(p)",
    "Pad reflecting": 'h = Pad<mode="reflect">(a, pads)',
    "Tile": "h = Tile(a, repeats)",
    "Expand": "s = Slice(a, first, single, last) h = Expand(s, whole)",
}
CONSTANTS = {
    **{"zero": 0, "half": 0.5, "one": 1, "two": 2, "six": 6, "root": 2**0.5, "lowest": -3.4e38},
    **{"first": [0], "single": [1], "three": [3], "last": [3], "picks": [4, 0, 2], "backwards": [-1, 0, -3]},
    **{"rows": [1, 12, 48], "table": [9, 64], "whole": [*SHAPE], "repeats": [1, 1, 2, 1], "pads": [0, 0, 1, 1] * 2},
    **{"stem": kernel(16, 16, 1, 1, seed=1), "pointwise": kernel(16, 16, 1, 1), "square": kernel(16, 16, 3, 3)},
    **{"depthwise": kernel(16, 1, 3, 3), "grouped": kernel(16, 8, 3, 3), "bias": normal(16, scale=0.3)},
    **{"wide": matrix(64, 16), "turned": kernel(16, 64), "uneven": matrix(48, 16), "twice": np.float32([1, 1, 2, 2])},
    **{"channels": normal(16, 1, 1, scale=0.2) + 1, "slopes": normal(16, 1, 1, scale=0.3)},
    **{"gains": normal(48, scale=0.2) + 1, "shifts": normal(48, scale=0.2), "factors": normal(16, scale=0.2) + 1},
    "stripes": np.arange(6) % 2 == 0,
}


def network(form, surroundings):
    """The form between layers. Two follow it, since the last may compute in floats."""
    body = f"a = Conv(x, stem) {FORMS[form]}"
    shape = result_shape(body)
    width = shape[1] if len(shape) == 4 else shape[-1]

    def layer(name, inputs, outputs):
        weights[name] = kernel(outputs, inputs, 1, 1, seed=2) if len(shape) == 4 else matrix(inputs, outputs, seed=2)
        return "Conv" if len(shape) == 4 else "MatMul"

    weights, result = {}, "h"
    if surroundings == "clamp":
        body, result = f"{body} c = Clip(h, floor, six)", "c"
        weights["floor"] = -6 * form.startswith("LogSoftmax")
    if surroundings == "join":
        body += f" k = {layer('beside', width, width)}(h, beside) c = Concat<axis={1 if len(shape) == 4 else -1}>(h, k)"
        width, result = 2 * width, "c"
    body += f" u = {layer('next', width, 32)}({result}, next) y = {layer('final', 32, 16)}(u, final)"
    output = f"float[{','.join('?' * len(shape))}]"
    if surroundings == "branch":
        # Both branches read the same weights from the graph around them.
        branch = f"b () => ({output} y) {{ {body} }}"
        body = "mean = ReduceMean<keepdims=0>(x) go = Greater(mean, zero)"
        body += f" z = If<then_branch={branch}, else_branch={branch}>(go)"
        return model(f"({output} z) {{ {body} }}", **weights)
    return model(f"({output} y) {{ {body} }}", **weights)


def model(text, **weights):
    words = set(re.findall(r"\w+", text))
    constants = {name: value for name, value in CONSTANTS.items() if name in words}
    return onnx_model(f"g (float{list(SHAPE)} x) => {text}", 20, **constants, **weights)


def result_shape(body):
    inferred = onnx.shape_inference.infer_shapes(model(f"(float[] h) {{ {body} }}"), strict_mode=True)
    return [size.dim_value for size in inferred.graph.output[0].type.tensor_type.shape.dim]


def forms(op):
    return [name for name in FORMS if name.split()[0] == op]
