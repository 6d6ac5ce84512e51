"""Quantizes a small network of either format, and runs it on a target's own runtime."""

import numpy as np
import onnx
import tflite_runtimes
from onnx import numpy_helper, parser
from onnx_support import session, summary

SAMPLES = 128
NO_FLOOR = "accuracy.min-sqnr-db = -inf"


def normal(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def kernel(*shape, seed=0):
    return normal(*shape, scale=np.prod(shape[1:]) ** -0.5, seed=seed)


def matrix(rows, columns, seed=0):
    return normal(rows, columns, scale=rows**-0.5, seed=seed)


def onnx_model(text, opset=17, **constants):
    """A network in ONNX's text form. Python numbers become float32 scalars, and lists int64 vectors."""
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')
    for name, value in constants.items():
        dtype = getattr(value, "dtype", np.int64 if isinstance(value, list) else np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
    return model


class Trial:
    """A network with the one input `x`, calibration samples and others, in a folder."""

    def __init__(self, folder, network, shape=None, samples=None):
        suffix = "onnx" if isinstance(network, onnx.ModelProto) else "tflite"
        self.folder, self.source, self.result = folder, folder / f"float.{suffix}", folder / f"out.{suffix}"
        self.source.write_bytes(network.SerializeToString() if suffix == "onnx" else network.file())
        calibration, self.samples = np.split(normal(2 * SAMPLES, *shape) if samples is None else samples, 2)
        np.savez(folder / "calibration.npz", x=calibration)
        np.savez(folder / "evaluation.npz", x=self.samples)

    def write(self, *lines):
        paths = [f'network.path = "{self.source.name}"', f'export.path = "{self.result.name}"']
        sources = [f'{name} = [{{ arrays = "{name}.npz" }}]' for name in ("calibration", "evaluation")]
        (self.folder / "net.toml").write_text("\n".join([*paths, *sources, NO_FLOOR, *lines]) + "\n")

    def run(self, *lines, **quantize):
        """Keywords are keys of `[quantize]`. Gives the summary."""
        words = {key.replace("_", "-"): repr(value).replace("False", "false") for key, value in quantize.items()}
        self.write(*(f"quantize.{key} = {value}" for key, value in words.items()), *lines)
        return summary("net.toml", "--threads=1", cwd=self.folder)

    def outputs(self, path):
        """The first output for each of the samples that calibration has not seen."""
        if path.suffix == ".tflite":
            return tflite_runtimes.litert(path, self.samples)
        network = session(path)
        return np.stack([network.run(None, {"x": sample})[0] for sample in self.samples])

    def worst_channel_db(self, axis=-1, run=None):
        """The least SQNR of any output channel, about that channel's mean."""
        results = self.outputs(self.source), run(self.result, self.samples) if run else self.outputs(self.result)
        expected, actual = (np.moveaxis(y, axis, -1).reshape(-1, y.shape[axis]).astype(np.float64) for y in results)
        return np.min(10 * np.log10(expected.var(0) / (np.mean((expected - actual) ** 2, 0) + 1e-30)))
