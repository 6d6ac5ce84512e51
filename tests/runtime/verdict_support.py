"""A small network of either format under a default pipeline, judged on its runtime and on samples kept from it."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_support import session, summary
from small_case import FLOAT, node, normal, value
from tflite_runtimes import litert_outputs

FRESH = 96
EVERYWHERE = 'quantize.integer = "everywhere"'
FAST = 'quantize.effort = "fast"'
ANY_ACCURACY = "accuracy.min-sqnr-db = -inf"


def matrix(seed, rows, columns):
    """Keeps unit variance through a MatMul."""
    return normal(seed, rows, columns, scale=rows**-0.5)


def perceptron(inputs, outputs, result="y", source="x", seed=1):
    """The nodes and constants of two dense layers."""
    first, second, hidden, active = (f"{result}_{part}" for part in ("w", "v", "hidden", "active"))
    nodes = [node("MatMul", f"{source} {first}", hidden), node("Relu", hidden, active)]
    nodes.append(node("MatMul", f"{active} {second}", result))
    return nodes, {first: matrix(seed, inputs, 96), second: matrix(seed + 1, 96, outputs)}


def channel_db(expected, actual, axis=-1):
    """Each channel's SQNR about its own mean."""
    expected, actual = (
        np.moveaxis(side, axis, -1).reshape(-1, side.shape[axis]).astype(np.float64) for side in (expected, actual)
    )
    return 10 * np.log10(expected.var(axis=0) / (np.mean((expected - actual) ** 2, axis=0) + 1e-30))


def figures(output):
    return {figure["metric"]: figure["value"] for figure in output["figures"]}


def by_name(reported):
    return {output["name"]: output for output in reported["accuracy"]["outputs"]}


class Job:
    """The last `FRESH` samples never reach quantline."""

    def __init__(self, folder):
        self.folder = folder

    def onnx(self, nodes, stored, samples, outputs=None, domain=None):
        """`outputs` has each output's element type. Each sample gets a batch axis."""
        self._keep("onnx", samples)
        inputs = [
            value(name, (1, *rows.shape[1:]), helper.np_dtype_to_tensor_dtype(rows.dtype))
            for name, rows in self.fresh.items()
        ]
        results = [value(name, None, dtype) for name, dtype in (outputs or {"y": FLOAT}).items()]
        tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in stored.items()]
        opsets = [helper.make_opsetid("", 17), *([helper.make_opsetid(domain, 1)] if domain else [])]
        graph = helper.make_graph(nodes, "job", inputs, results, tensors)
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), self.source)
        return self

    def tflite(self, graph, samples):
        self._keep("tflite", samples)
        self.source.write_bytes(graph.file())
        return self

    def _keep(self, suffix, samples):
        samples = samples if isinstance(samples, dict) else {"x": samples}
        self.source, self.result = self.folder / f"float.{suffix}", self.folder / f"out.{suffix}"
        self.fresh = {name: rows[-FRESH:] for name, rows in samples.items()}
        self.save("calibration", **{name: rows[:-FRESH] for name, rows in samples.items()})

    def save(self, name, **arrays):
        np.savez(self.folder / f"{name}.npz", **arrays)
        return self

    def configure(self, *lines):
        head = [f'network.path = "{self.source.name}"', f'export.path = "{self.result.name}"']
        (self.folder / "net.toml").write_text(
            "\n".join([*head, 'calibration = [{ arrays = "calibration.npz" }]', *lines])
        )
        return self

    def run(self, *lines, exits=0):
        """Runs the pipeline with these further lines. Only a success may leave a network."""
        self.result.unlink(missing_ok=True)
        reported = summary("net.toml", cwd=self.configure(*lines).folder, exits=exits)
        assert self.result.exists() == (exits == 0)
        return reported

    def refusal(self, *lines, exits=1):
        return self.run(*lines, exits=exits)["error"]["message"]

    def outputs(self, path):
        """Each output, for all fresh samples along its first axis."""
        if path.suffix == ".tflite":
            return [np.concatenate(rows) for rows in litert_outputs(path, self.fresh["x"][:, None])]
        network = session(path)
        feeds = ({name: rows[[index]] for name, rows in self.fresh.items()} for index in range(FRESH))
        return [np.concatenate(rows) for rows in zip(*(network.run(None, feed) for feed in feeds), strict=True)]

    def both(self, position=0):
        return self.outputs(self.source)[position], self.outputs(self.result)[position]

    def worst_db(self, position=0, axis=-1):
        return channel_db(*self.both(position), axis).min()

    def snapshot(self):
        return (self.folder / "net.snap").read_text()
