"""Small files that stand for huge work are refused by name, within a cap on memory and processor time."""

import io
import resource
import struct
import subprocess
import zipfile
import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_support import BINARY
from small_case import node, value

CAPS = {resource.RLIMIT_AS: 3 << 30, resource.RLIMIT_CPU: 30}
PIPELINE = 'network.path = "net.onnx"\nexport.path = "out.onnx"\n'
ARRAYS = 'calibration = [{ arrays = "samples.npz" }]\n'
HUGE = 1 << 17


def ints(*values):
    return np.array(values, np.int64)


def write(folder, nodes, stored=None, functions=(), shape=(1, 4), tables=ARRAYS):
    """A dense layer from `x` to `a`, which calls for calibration, and then the nodes, which end in `y`."""
    stored = {"w": np.eye(shape[-1], dtype=np.float32), **(stored or {})}
    tensors = [t if isinstance(t, TensorProto) else numpy_helper.from_array(t, name) for name, t in stored.items()]
    graph = helper.make_graph(
        [node("MatMul", "x w", "a"), *nodes], "g", [value("x", shape)], [value("y", None)], tensors
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("local", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, functions=functions), folder / "net.onnx")
    np.savez(folder / "samples.npz", x=np.ones(shape, np.float32))
    (folder / "net.toml").write_text(PIPELINE + tables)


def capped(folder, command="run", exits=2):
    def cap():
        for kind, most in CAPS.items():
            resource.setrlimit(kind, (most, most))

    arguments = [BINARY, command, "net.toml", "--no-cache", "--threads=2"]
    ran = subprocess.run(arguments, cwd=folder, preexec_fn=cap, capture_output=True, text=True, check=False)
    assert ran.returncode == exits, ran.stderr
    assert len(ran.stderr) < 1500
    return " ".join(ran.stderr.replace("│", " ").split())


def functions(count, calls):
    """Each calls the next, `calls` times in a row."""
    for index in range(count):
        callee = {"op": f"F{index + 1}", "domain": "local"} if index + 1 < count else {"op": "Abs"}
        body = [node(inputs=f"t{call}", output=f"t{call + 1}", **callee) for call in range(calls)]
        yield helper.make_function("local", f"F{index}", ["t0"], [f"t{calls}"], body, [helper.make_opsetid("", 23)])


@pytest.mark.parametrize(("count", "calls", "cause"), [(100, 1, "limit of 64"), (40, 2, "limit of 512 MiB")])
def test_nested_functions(tmp_path, count, calls, cause):
    write(tmp_path, [node("F0", "a", domain="local")], functions=list(functions(count, calls)))
    assert cause in capped(tmp_path)


def test_a_stored_tensor_that_claims_a_huge_shape(tmp_path):
    claimed = TensorProto(name="c", data_type=TensorProto.FLOAT, dims=[1 << 30] * 3, raw_data=b"1234")
    write(tmp_path, [node("Add", "a c")], {"c": claimed})
    assert "`c`" in capped(tmp_path)


def test_huge_constants_are_not_folded(tmp_path):
    doubled = [node("Concat", f"c{index} c{index}", f"c{index + 1}", axis=0) for index in range(40)]
    nodes = [node("ConstantOfShape", "size", "c"), *doubled, node("Sum", "a c c40")]
    write(tmp_path, nodes, {"size": ints(HUGE, HUGE, 1), "c0": np.ones((1, 4), np.float32)})
    capped(tmp_path, "plan", exits=0)


# Each makes billions of elements of `tall` and `wide`, or of a few numbers.
GROWING = {
    "Expand": ([node("Expand", "a n")], {"n": ints(HUGE, HUGE, 4)}),
    "Tile": ([node("Tile", "a n")], {"n": ints(HUGE, HUGE)}),
    "Pad": ([node("Pad", "a n")], {"n": ints(HUGE, HUGE, 0, 0)}),
    "Resize": ([helper.make_node("Resize", ["a", "", "", "n"], ["y"])], {"n": ints(HUGE, HUGE)}),
    "Mul": ([node("Mul", "tall wide")], {}),
    "MatMul": ([node("MatMul", "tall wide")], {}),
    "Sum": ([node("Sum", "tall wide wide")], {}),
    "Einsum": ([node("Einsum", "tall wide", equation="ik,kj->ij")], {}),
    "Gather": ([node("Gather", "wide i")], {"i": np.zeros(HUGE, np.int64)}),
    "GatherND": ([node("GatherND", "wide i")], {"i": np.zeros((HUGE, 1), np.int64)}),
    "OneHot": ([node("OneHot", "tall n v")], {"n": ints(1 << 30), "v": np.float32([0, 1])}),
    "DFT": ([node("Reshape", "a s", "r"), node("DFT", "r n")], {"s": ints(2, 2, 1), "n": np.array(2 * 10**9)}),
}


@pytest.mark.parametrize("op", GROWING)
def test_huge_activations(tmp_path, op):
    nodes, stored = GROWING[op]
    long = [node("Tile", "a repeats", "wide"), node("Transpose", "wide", "tall")]
    # An operator that no layer follows would be left out.
    nodes[-1].output[0] = "grown"
    last = [node("Reshape", "grown rows", "flat"), node("MatMul", "flat w")]
    write(tmp_path, [*long, *nodes, *last], {"repeats": ints(1, HUGE // 4), "rows": ints(-1, 4), **stored})
    assert "past the limit of 1073741824 elements" in capped(tmp_path)


def test_an_endless_loop(tmp_path):
    inputs = [value("turn", [], TensorProto.INT64), value("go", [], TensorProto.BOOL), value("s", None)]
    steps = [node("Identity", "go", "again"), node("Neg", "s", "t")]
    body = helper.make_graph(steps, "body", inputs, [value("again", [], TensorProto.BOOL), value("t", None)])
    write(tmp_path, [node("Loop", "n yes a", body=body)], {"n": np.array(1 << 62), "yes": np.array(True)})
    assert "limit of 100000 iterations" in capped(tmp_path)


def test_an_archive_that_unpacks_to_too_much(tmp_path):
    write(tmp_path, [node("Relu", "a")])
    header, rows = io.BytesIO(), 1 << 31
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, 4)})
    with zipfile.ZipFile(tmp_path / "samples.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(1 << 20))
        archive.filelist[0].file_size = header.tell() + 16 * rows
    assert "limit of 16 GiB" in capped(tmp_path)


def test_an_image_of_too_many_pixels(tmp_path):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    write(tmp_path, [node("Relu", "a")], shape=(1, 3, 8, 8), tables='calibration = [{ images = "huge.png" }]')
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(bytes(1 << 20))))
    message = capped(tmp_path)
    assert "huge.png" in message
    assert "limit" in message


def test_a_long_chain_of_extended_files(tmp_path):
    write(tmp_path, [node("Relu", "a")], tables='extends = "0.toml"')
    for index in range(100):
        (tmp_path / f"{index}.toml").write_text(f'extends = "{index + 1}.toml"')
    assert "16" in capped(tmp_path)
