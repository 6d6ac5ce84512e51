"""Write a language model with random weights, in the form of onnxruntime-genai's exports, with texts and a pipeline.

The defaults give 1.1 billion parameters.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

HEAD = 64
POSITIONS = 256
PIPELINE = """network.path = "model.onnx"
export.path = "out/model.onnx"
calibration = [{ text = "text.txt", tokenizer = "tokenizer.json" }]
"""


class Decoder:
    """Its weights go straight to the side file, so that they are never all in memory."""

    def __init__(self, folder: Path, width: int) -> None:
        self.data, self.width = (folder / "model.onnx.data").open("wb"), width
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.stored: list[TensorProto] = []

    def store(self, name: str, values: NDArray[np.floating]) -> str:
        tensor = TensorProto(name=name, dims=values.shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        for key, place in [("location", "model.onnx.data"), ("offset", self.data.tell()), ("length", 4 * values.size)]:
            tensor.external_data.add(key=key, value=str(place))
        self.data.write(values.astype(np.float32).tobytes())
        self.stored.append(tensor)
        return name

    def add(self, op: str, inputs: list[str], outputs: list[str], **attributes: float) -> str:
        domain = "com.microsoft" if op.startswith(("Skip", "Group")) else ""
        self.nodes.append(helper.make_node(op, inputs, outputs, outputs[0], None, domain, None, **attributes))
        return outputs[0]

    def dense(self, name: str, source: str, rows: int, columns: int, gain: float = 1) -> str:
        weights = self.random.standard_normal((rows, columns), np.float32) * np.float32(gain * rows**-0.5)
        return self.add("MatMul", [source, self.store(f"{name}.weight", weights)], [name])

    def norm(self, name: str, stream: str, update: str) -> tuple[str, str]:
        """The normalized sum, with a few outlier channels as in trained models, and the sum itself."""
        gains = self.store(f"{name}.weight", np.where(np.arange(self.width) % 50, 1.0, 3.0))
        outputs = [name, "", "", f"{name}.sum"]
        return self.add("SkipSimplifiedLayerNormalization", [stream, update, gains], outputs, epsilon=1e-5), outputs[3]

    def block(self, index: int, stream: str, update: str) -> tuple[str, str]:
        width, heads, hidden = self.width, self.width // HEAD, self.width * 11 // 4
        normed, stream = self.norm(f"{index}.norm", stream, update)
        packed = self.dense(f"{index}.qkv", normed, width, width + 2 * HEAD)
        past, present = (
            [f"{end}.{index}.{part}" for part in ("key", "value")] for end in ("past_key_values", "present")
        )
        inputs = [packed, "", "", *past, "last", "total", "cosines", "sines"]
        mixed = self.add(
            "GroupQueryAttention", inputs, [f"{index}.mixed", *present], num_heads=heads, kv_num_heads=1, do_rotary=1
        )
        normed, stream = self.norm(f"{index}.post", stream, self.dense(f"{index}.out", mixed, width, width, 0.5))
        gate, up = (self.dense(f"{index}.{part}", normed, width, hidden) for part in ("gate", "up"))
        gated = self.add("Mul", [gate, self.add("Sigmoid", [gate], [f"{index}.sigmoid"])], [f"{index}.silu"])
        product = self.add("Mul", [gated, up], [f"{index}.product"])
        return stream, self.dense(f"{index}.down", product, hidden, width, 0.5)


def write(folder: Path, layers: int, width: int, words: int) -> None:
    model = Decoder(folder, width)
    angles = np.outer(np.arange(POSITIONS), 1e4 ** -np.linspace(0, 1, HEAD // 2))
    model.store("cosines", np.cos(angles))
    model.store("sines", np.sin(angles))
    model.stored += [numpy_helper.from_array(np.array(value), name) for name, value in [("axes", [1]), ("one", 1)]]
    model.add("ReduceSum", ["attention_mask", "axes"], ["lengths"], keepdims=0)
    model.add("Cast", [model.add("Sub", ["lengths", "one"], ["ends"])], ["last"], to=TensorProto.INT32)
    model.add("Gather", [model.add("Shape", ["attention_mask"], ["shape"]), "one"], ["length"])
    model.add("Cast", ["length"], ["total"], to=TensorProto.INT32)
    table = model.store("table", model.random.standard_normal((words, width), np.float32))
    stream = update = model.add("Gather", [table, "input_ids"], ["embedded"])
    for index in range(layers):
        stream, update = model.block(index, stream, update)
    model.dense("logits", model.norm("norm", stream, update)[0], width, words, 2)
    model.data.close()

    def caches(end: str, length: str) -> list[onnx.ValueInfoProto]:
        names = [f"{end}.{index}.{part}" for index in range(layers) for part in ("key", "value")]
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1, length, "head"]) for name in names]

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])
        for name, length in [("input_ids", "new"), ("attention_mask", "total")]
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "new", words])
    ends = [*inputs, *caches("past_key_values", "past")], [logits, *caches("present", "total")]
    graph = helper.make_graph(model.nodes, "decoder", *ends, model.stored)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    (folder / "model.onnx").write_bytes(
        helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    )

    vocabulary = {"type": "WordLevel", "unk_token": "0", "vocab": {str(word): word for word in range(words)}}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    np.savetxt(folder / "text.txt", model.random.integers(0, words, (32, 32)), "%d")
    (folder / "model.toml").write_text(PIPELINE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for name, default in [("layers", 22), ("width", 2048), ("words", 32000)]:
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    write(options.folder, options.layers, options.width, options.words)
