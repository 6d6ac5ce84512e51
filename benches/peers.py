"""Quantize with another tool: peers.py PEER FLOAT.onnx SAMPLES OUT.onnx.

The whole process is timed, so each function imports only its own tool.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx
from catalog import reads_text

PER_CHANNEL_OPSET = 13


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """The peers write per-channel scales without raising an opset that lacks them."""
    if model.opset_import[0].version >= PER_CHANNEL_OPSET:
        return model
    return onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)


def prepare_for_onnxruntime(network: Path, prepared: Path) -> None:
    from onnxruntime.quantization import quant_pre_process

    if onnx.load(network).opset_import[0].version < PER_CHANNEL_OPSET:
        onnx.save(upgraded(onnx.load(network)), prepared)
        network = prepared
    quant_pre_process(network, prepared, skip_symbolic_shape=True)


def onnxruntime_static(method: str, network: Path, samples: Path, out: Path) -> None:
    """With the settings that are right on x86 without VNNI: unsigned activations and 7-bit weights."""
    import feeds
    from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType, quantize_static

    stream = feeds.read(network, samples)

    class Samples:
        def get_next(self) -> feeds.Feed | None:
            return next(stream, (None, None))[0]

    # Quantizing more of a transformer than the inputs of its weight products ruins it.
    products = ["MatMul", "Gemm"]
    transformer: dict[str, Any] = {
        "op_types_to_quantize": products,
        "extra_options": {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": products},
    }
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch, network.name)
        prepare_for_onnxruntime(network, prepared)
        quantize_static(
            prepared,
            out,
            Samples(),
            calibrate_method=CalibrationMethod[method],
            quant_format=QuantFormat.QDQ,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,
            **(transformer if reads_text(network) else {}),
        )


def onnxruntime_dynamic(network: Path, out: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(network, out, weight_type=QuantType.QUInt8, per_channel=True)


def nncf_mixed(network: Path, samples: Path, out: Path) -> None:
    os.environ["NNCF_CI"] = "1"  # Turns off its reports of use over the network.
    import feeds
    import nncf

    inputs = [feed for feed, _ in feeds.read(network, samples)]
    kind = nncf.ModelType.TRANSFORMER if reads_text(network) else None
    options = {"subset_size": len(inputs), "preset": nncf.QuantizationPreset.MIXED, "model_type": kind}
    onnx.save(nncf.quantize(upgraded(onnx.load(network)), nncf.Dataset(inputs), **options), out)


def half_precision(network: Path, out: Path) -> None:
    from onnxconverter_common.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(network), keep_io_types=True), out)


def main(peer: str, network: Path, samples: Path, out: Path) -> None:
    {
        "ort-minmax": lambda: onnxruntime_static("MinMax", network, samples, out),
        "ort-percentile": lambda: onnxruntime_static("Percentile", network, samples, out),
        "ort-dynamic": lambda: onnxruntime_dynamic(network, out),
        "nncf": lambda: nncf_mixed(network, samples, out),
        "onnxconverter-common": lambda: half_precision(network, out),
    }[peer]()


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
