"""A small ONNX network with its samples and pipeline, written in a few lines."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx_support import outputs, quantline, sqnr_db, summary, weight_codes

FLOAT = TensorProto.FLOAT
PIPELINE = """network.path = "float.onnx"
export.path = "out/net.onnx"
calibration = [{ arrays = "samples.npz" }]
quantize.scheme = "QAsymmU8"
"""


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def weight(seed, *shape):
    """Keeps unit variance through a convolution or a square matrix product."""
    return normal(seed, *shape, scale=np.prod(shape[1:]) ** -0.5)


def node(op, inputs, output="y", **attributes):
    return helper.make_node(op, inputs.split(), output.split(), name=output.split()[0], **attributes)


def value(name, shape, dtype=FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


class Case:
    """A network with the output `y`, its samples and a default pipeline, in a folder."""

    def __init__(self, folder):
        self.folder, self.source, self.result = folder, folder / "float.onnx", folder / "out" / "net.onnx"

    def write(self, nodes, stored, samples, opset=17, listed=(), rank=None):
        self.samples = samples if isinstance(samples, dict) else {"x": samples}
        shapes = {name: (1, *array.shape[1:]) for name, array in self.samples.items()}
        inputs = [value(name, shape) for name, shape in shapes.items()] + [value(n, stored[n].shape) for n in listed]
        tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()]
        graph = helper.make_graph(nodes, "case", inputs, [value("y", [None] * (rank or len(shapes["x"])))], tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
        onnx.checker.check_model(model, full_check=True)
        onnx.save(model, self.source)
        np.savez(self.folder / "samples.npz", **self.samples)
        (self.folder / "net.toml").write_text(PIPELINE)
        return self

    def run(self, *arguments, **options):
        reported = summary("net.toml", *arguments, cwd=self.folder, **options)
        onnx.checker.check_model(self.result, full_check=True)
        return reported

    def refusal(self, *arguments):
        message = quantline("run", "net.toml", *arguments, cwd=self.folder, exits=2).stderr
        assert not self.result.exists()
        return message

    def both(self, samples=None):
        return outputs(self.source, samples or self.samples), outputs(self.result, samples or self.samples)

    def db(self, samples=None):
        return sqnr_db(*self.both(samples))

    def graph(self):
        return onnx.load(self.result).graph

    def integer_layers(self):
        return len(list(weight_codes(self.graph())))
