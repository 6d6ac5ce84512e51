"""Runs a TFLite network of one input and one output on Arm NN's reference backend.

Usage: armnn_runner.py NETWORK INPUTS.npy OUTPUTS.npy, under the Python that has pyarmnn.
"""

import sys

import numpy as np
import pyarmnn as armnn


def main(path: str, inputs: str, outputs: str) -> None:
    parser = armnn.ITfLiteParser()
    network = parser.CreateNetworkFromBinaryFile(path)
    source = parser.GetNetworkInputBindingInfo(0, parser.GetSubgraphInputTensorNames(0)[0])
    sink = parser.GetNetworkOutputBindingInfo(0, parser.GetSubgraphOutputTensorNames(0)[0])
    runtime = armnn.IRuntime(armnn.CreationOptions())
    backends = [armnn.BackendId("CpuRef")]
    optimized, _ = armnn.Optimize(network, backends, runtime.GetDeviceSpec(), armnn.OptimizerOptions())
    loaded, _ = runtime.LoadNetwork(optimized)
    results = []
    for sample in np.load(inputs):
        written = armnn.make_output_tensors([sink])
        runtime.EnqueueWorkload(loaded, armnn.make_input_tensors([source], [sample]), written)
        results.append(armnn.workload_tensors_to_ndarray(written)[0].copy())
    np.save(outputs, np.array(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
