"""Runs ONNX files of one input on the real runtimes. Each function gives the first output, a row for each sample."""

import functools

import numpy as np
import onnxruntime
from onnx_support import session


def each(network, samples):
    return np.stack([network.run(None, {"x": sample})[0] for sample in samples])


def cpu(path, samples):
    return each(session(path), samples)


def unfused(path, samples):
    """The graph as written, for other targets' files. Their full 8-bit weights saturate x86 kernels without VNNI."""
    return each(session(path, disable_quant_qdq="1"), samples)


def openvino(path, samples):
    import openvino

    compiled = openvino.Core().compile_model(
        path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    )
    return np.stack([compiled([sample])[0] for sample in samples])


@functools.cache
def npu_device():
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    device = next(device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME)
    return device, qnn.get_qnn_htp_path()


def npu(path, samples):
    """Qualcomm's simulator of the Hexagon v73. It fails if any node would run on the CPU."""
    device, backend = npu_device()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    settings = {"backend_path": backend, "offload_graph_io_quantization": "0", "soc_model": "60", "htp_arch": "73"}
    options.add_provider_for_devices([device], settings)
    network = onnxruntime.InferenceSession(path, options)
    network.disable_fallback()
    return each(network, samples)
