"""Small graphs of the kinds that ruin quantized networks, under default settings, judged on ONNX Runtime."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_support import (
    FLOAT_KERNELS,
    assert_cannot_saturate,
    constants,
    kernels,
    outputs,
    quantline,
    session,
    sqnr_db,
    weight_codes,
)
from small_case import FLOAT, Case, node, normal, value, weight

HALF = "--set=quantize.scheme=Float16"
# Left to itself, a convolution before a float output stays in a float kernel, so that the output is not rounded.
ALL_CONVOLUTIONS = '--set=override=[{ op = "Conv", scheme = "%s" }]'

IMAGES = normal(0, 32, 8, 8, 8)
ROWS = normal(0, 64, 32)


def two_layers(case, samples=ROWS, seed=1):
    nodes = [node("MatMul", "x w", "hidden"), node("Relu", "hidden", "active"), node("MatMul", "active v", "y")]
    return case.write(nodes, {"w": weight(seed, 32, 32), "v": weight(2, 32, 32)}, samples)


def residual(case):
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), node("Conv", "a v", "b", pads=[1] * 4), node("Add", "a b", "y")]
    return case.write(nodes, {"w": weight(1, 8, 8, 3, 3), "v": weight(2, 8, 8, 3, 3)}, IMAGES)


def channel_db(expected, actual):
    return np.array([sqnr_db(expected[:, channel], actual[:, channel]) for channel in range(expected.shape[1])])


def test_scores_survive_beside_boxes(case):
    nodes = [
        *(node("Conv", "x w", "a"), node("Sigmoid", "a", "unit"), node("Mul", "unit size", "boxes")),
        *(node("Conv", "x v", "b"), node("Sigmoid", "b", "scores"), node("Concat", "boxes scores", "y", axis=1)),
    ]
    case.write(nodes, {"w": weight(1, 4, 8, 1, 1), "v": weight(2, 6, 8, 1, 1), "size": np.float32(640)}, IMAGES).run()
    expected, actual = case.both()
    assert np.abs(expected - actual)[:, 4:].max() < 0.1
    assert channel_db(expected, actual).min() > 30
    assert case.integer_layers() == 2


@pytest.mark.parametrize("masked", [-10000, -3.4e38, -np.inf])
@pytest.mark.parametrize("mask_is_input", [False, True])
def test_a_mask_does_not_set_the_range(case, masked, mask_is_input):
    mask = np.where(np.arange(32) < 20, 0, masked).astype(np.float32)
    nodes = [node("MatMul", "x w", "scores"), node("Add", "scores mask", "sum"), node("Softmax", "sum", "p")]
    nodes.append(node("MatMul", "p v", "y"))
    stored, samples = {"w": weight(1, 32, 32), "v": np.eye(32, dtype=np.float32)}, {"x": ROWS}
    if mask_is_input:
        # A sample must be finite, so the network makes the mask's value itself.
        nodes[:0] = [node("Greater", "keep zero", "kept"), node("Where", "kept zero masked", "mask")]
        stored |= {"zero": np.float32(0), "masked": np.float32(masked)}
        samples["keep"] = np.tile(mask == 0, (len(ROWS), 1)).astype(np.float32)
    else:
        stored["mask"] = mask
    case.write(nodes, stored, samples).run()
    expected, actual = case.both()
    assert sqnr_db(expected, actual) > 28
    assert np.abs(actual[:, 20:]).max() < 2e-3
    assert case.integer_layers() == 2


@pytest.mark.parametrize("tiny", [1e-8, 0])
def test_a_bias_beside_tiny_weights_survives(case, tiny):
    w = weight(1, 8, 8, 3, 3)
    w[2] = tiny
    case.write([node("Conv", "x w b", "y")], {"w": w, "b": np.float32([0, 1, 5, 0, 0, -1, 0, 0])}, IMAGES).run()
    expected, actual = case.both()
    assert actual[:, 2] == pytest.approx(5, abs=0.05)
    assert sqnr_db(expected, actual) > 30
    assert kernels(case.result)["QLinearConv"] == 1


def test_small_channels_survive_a_huge_one(case):
    w = weight(1, 8, 8, 1, 1)
    w[3] *= 100
    nodes = [node("Conv", "x w", "a"), node("HardSwish", "a", "b"), node("Conv", "b v", "y", group=8, pads=[1] * 4)]
    case.write(nodes, {"w": w, "v": weight(2, 8, 1, 3, 3)}, IMAGES).run()
    assert channel_db(*case.both()).min() > 15


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("effort", ["fast", "balanced", "best"])
def test_products_at_their_maximum_do_not_saturate(case, sign, effort):
    samples = np.random.default_rng(0).random((32, 64), np.float32)
    samples[0] = 1
    case.write([node("MatMul", "x w", "y")], {"w": np.full((64, 16), sign, np.float32)}, samples)
    # The search would take the layer out of the integer kernel that is under test.
    case.run(f"--set=quantize.effort={effort}", "--set=accuracy.min-sqnr-db=-inf")
    assert case.both()[1][0] == pytest.approx(64 * sign, rel=0.01)
    assert_cannot_saturate(case.result)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize("effort", ["fast", "balanced", "best"])
def test_convolutions_do_not_saturate(case, channels, effort):
    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "b"), node("Conv", "b v", "y", group=2)]
    stored = {"w": 1 + weight(1, 12, channels, 3, 3), "v": np.sign(weight(2, 8, 6, 3, 3))}
    case.write(nodes, stored, IMAGES[:, :channels]).run(f"--set=quantize.effort={effort}")
    assert case.db() > 25
    assert_cannot_saturate(case.result)


def test_a_residual_block_fuses(case):
    residual(case).run(ALL_CONVOLUTIONS % "QAsymmU8")
    fused = kernels(case.result)
    assert fused["QLinearConv"] == 2
    assert not FLOAT_KERNELS & fused.keys()
    assert case.db() > 28


def test_signed_activations_say_what_will_not_fuse(case):
    reported = residual(case).run("--set=quantize.scheme=QAsymmS8", ALL_CONVOLUTIONS % "QAsymmS8")
    assert case.db() > 28
    # Both layers touch the tensor with two readers, which ONNX Runtime does not turn into unsigned codes.
    assert not kernels(case.result)["QLinearConv"]
    assert reported["integer_share"] == 0
    assert any("2 of the layers in float kernels" in note for note in reported["notes"]), reported["notes"]


def test_runtime_ranges_leave_convolutions_out(case):
    nodes = [node("Conv", "x w", "conv", pads=[1] * 4), node("Flatten", "conv", "flat"), node("MatMul", "flat v", "y")]
    case.write(nodes, {"w": weight(1, 8, 8, 3, 3), "v": weight(2, 512, 16)}, IMAGES, rank=2)
    case.run("--set=quantize.activations=runtime")
    fused = kernels(case.result)
    assert not fused["ConvInteger"]
    assert fused["DynamicQuantizeMatMul"] + fused["MatMulIntegerToFloat"] == 1
    assert case.db() > 30
    line = next(
        line for line in (case.folder / "net.snap").read_text().splitlines() if line.split()[:2] == ["conv", "Conv"]
    )
    assert "slow" in line


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 12])
def test_an_old_opset_is_converted(case, opset):
    clip = node("Clip", "c low high", "d") if opset >= 11 else node("Clip", "c", "d", min=-1.0, max=2.0)
    nodes = [
        *(node("Conv", "x w", "a"), node("Split", "a", "left right", axis=1, split=[2, 6])),
        *(node("Concat", "right left", "b", axis=1), node("Unsqueeze", "b", "tall", axes=[0])),
        *(node("Squeeze", "tall", "c", axes=[0]), clip, node("Conv", "d v", "e"), node("Softmax", "e", "y", axis=1)),
    ]
    stored = {"w": weight(1, 8, 8, 3, 3), "v": weight(2, 4, 8, 3, 3)}
    stored |= {"low": np.float32(-1), "high": np.float32(2)} if opset >= 11 else {}
    case.write(nodes, stored, IMAGES, opset).run(ALL_CONVOLUTIONS % "QAsymmU8")
    assert case.db() > 22
    assert kernels(case.result)["QLinearConv"] == 2


W = weight(1, 32, 32)
ODD_PLACES = {
    "constant": ([node("Constant", "", "w", value=numpy_helper.from_array(W))], {}, ()),
    "identity": ([node("Identity", "raw", "w")], {"raw": W}, ()),
    "transpose": ([node("Transpose", "raw", "w")], {"raw": W}, ()),
    "cast": ([node("Cast", "raw", "w", to=FLOAT)], {"raw": W.astype(np.float16)}, ()),
    "input": ([], {"w": W}, ["w"]),
    "initializer": ([], {"w": W}, ()),
}


@pytest.mark.parametrize("place", ODD_PLACES)
def test_a_weight_with_two_readers_is_found_and_stored_once(case, place):
    nodes, stored, listed = ODD_PLACES[place]
    nodes = [*nodes, node("MatMul", "x w", "a"), node("Tanh", "a", "b"), node("MatMul", "b w", "y")]
    case.write(nodes, stored, ROWS, listed=listed).run()
    assert case.db() > 28
    assert [array.dtype for array in constants(case.graph()).values() if array.size == W.size] == [np.int8]
    assert not FLOAT_KERNELS & kernels(case.result).keys()


@pytest.mark.parametrize("divisor", [np.float32(0), np.float32([0, 1] * 16)], ids=["whole", "part"])
@pytest.mark.parametrize("dividend", ["a", "zero"], ids=["infinity", "nan"])
def test_non_finite_activations_are_left_out_and_noted(case, dividend, divisor):
    nodes = [
        *(node("MatMul", "x w", "a"), node("Sub", "a a", "zero"), node("Div", f"{dividend} divisor", "wild")),
        *(node("Abs", "wild", "size"), node("Less", "size limit", "tame"), node("Where", "tame wild a", "b")),
        node("MatMul", "b v", "y"),
    ]
    stored = {"w": W, "v": weight(2, 32, 32), "divisor": divisor, "limit": np.float32(1e9)}
    reported = case.write(nodes, stored, ROWS).run()
    assert case.db() > 28
    assert any("wild" in note for note in reported["notes"]), reported["notes"]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_sample_is_named(case, bad):
    samples = ROWS.copy()
    samples[37, 3] = bad
    message = two_layers(case, samples).refusal()
    assert all(part in message for part in ("`x`", "samples.npz", "37")), message


def test_a_non_finite_output_is_named(case):
    samples = np.abs(ROWS)
    samples[37] = -1
    case.write([node("MatMul", "x w", "a"), node("Sqrt", "a", "y")], {"w": np.abs(W)}, samples)
    message = case.refusal()
    assert all(part in message for part in ("`y`", "samples.npz", "37")), message


def test_an_unvisited_branch_stays_right(case):
    def branch(name, *nodes):
        return helper.make_graph(nodes, name, [], [value(name, [1, 32])])

    visited = branch("near", node("MatMul", "x w", "near"))
    unvisited = branch("far", node("Mul", "x fifty", "large"), node("MatMul", "large w", "far"))
    nodes = [node("ReduceSum", "flag", "sum", keepdims=0), node("Cast", "sum", "taken", to=TensorProto.BOOL)]
    nodes.append(node("If", "taken", "y", then_branch=visited, else_branch=unvisited))
    flags = np.ones((len(ROWS), 1), np.float32)
    case.write(nodes, {"w": W, "fifty": np.float32(50)}, {"x": ROWS, "flag": flags}).run()
    assert case.db() > 30
    assert case.db({"x": 3 * ROWS, "flag": 0 * flags}) > 30
    assert "near" in [layer.name for layer, _ in weight_codes(case.graph())]


def test_a_loop_body_is_quantized_for_every_iteration(case):
    flag, count = TensorProto.BOOL, TensorProto.INT64
    body = helper.make_graph(
        [node("Identity", "going", "still"), node("MatMul", "state w", "change"), node("Add", "state change", "next")],
        "body",
        [value("turn", [], count), value("going", [], flag), value("state", [1, 32])],
        [value("still", [], flag), value("next", [1, 32])],
    )
    case.write([node("Loop", "turns go x", "y", body=body)], {"w": W, "turns": np.int64(4), "go": np.True_}, ROWS).run()
    assert case.db() > 24
    assert case.integer_layers() == 1


def move_weights_aside(case, location):
    onnx.save(onnx.load(case.source), case.source, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(case.source, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    case.source.write_bytes(model.SerializeToString())


def test_a_side_file_is_read_from_another_folder(case, tmp_path_factory):
    two_layers(case).run()
    inline = case.both()[1]
    case.result.unlink()
    move_weights_aside(case, "weights.bin")
    quantline("run", case.folder / "net.toml", cwd=tmp_path_factory.mktemp("elsewhere"))
    assert np.array_equal(case.both()[1], inline)


@pytest.mark.parametrize("absolute", [False, True])
def test_a_side_file_outside_the_folder_is_refused(tmp_path, absolute):
    (tmp_path / "inner").mkdir()
    case = two_layers(Case(tmp_path / "inner"))
    move_weights_aside(case, str(tmp_path / "weights.bin") if absolute else "../weights.bin")
    (case.folder / "weights.bin").rename(tmp_path / "weights.bin")
    message = case.refusal()
    assert "weights.bin" in message
    assert "folder" in message


def test_over_two_gigabytes_are_read_and_written(case):
    """An integer table passes through unchanged. It is mostly a hole in the file, with a value at either end."""
    nodes = [node("MatMul", "x w", "a"), node("Cast", "at", "index", to=TensorProto.INT64)]
    nodes += [node("Gather", "table index", "row"), node("Cast", "row", "b", to=FLOAT), node("Add", "a b", "y")]
    length = 2**29 + 2**20
    ends = np.float32([[0], [-1]] * 32)
    case.write(nodes, {"w": W, "table": np.int32([0])}, {"x": ROWS, "at": ends})
    with (case.folder / "table.bin").open("wb") as file:
        file.write(np.int32(7).tobytes())
        file.seek(4 * (length - 1))
        file.write(np.int32(-9).tobytes())
    model = onnx.load(case.source)
    table = model.graph.initializer[1]
    table.dims[0] = length
    onnx.external_data_helper.set_external_data(table, "table.bin", 0, 4 * length)
    table.ClearField("raw_data")
    case.source.write_bytes(model.SerializeToString())
    try:
        case.run("--set=quantize.activations=float", "--set=calibration=[]")
        assert case.result.stat().st_size < 10_000
        actual = outputs(case.result, case.samples)
        assert actual == pytest.approx(ROWS @ W + np.where(ends == 0, 7, -9), abs=0.1)
    finally:
        for side_file in case.result.parent.glob("*.data"):
            side_file.unlink()


def test_half_precision_keeps_the_types_that_operators_require(case):
    nodes = [
        *(node("Conv", "x w", "a"), node("Resize", "a roi scales", "b", mode="linear")),
        *(node("Greater", "x zero", "positive"), node("Cast", "positive", "ones", to=FLOAT)),
        *(node("ReduceMean", "ones", "share"), node("Shape", "b", "shape"), node("ConstantOfShape", "shape", "blank")),
        *(node("Cast", "share", "rows", to=FLOAT), node("Sum", "b rows blank", "y")),
    ]
    stored = {
        "w": weight(1, 8, 8, 3, 3),
        "roi": np.float32([]),
        "scales": np.float32([1, 1, 2, 2]),
        "zero": np.float32(0),
    }
    case.write(nodes, stored, IMAGES).run(HALF)
    assert case.db() > 50
    assert [array.dtype for array in constants(case.graph()).values() if array.shape == (8, 8, 3, 3)] == [np.float16]


def half_extremes(case):
    """The largest magnitude of each float16 activation, had it been computed in float32 as ONNX Runtime may do."""
    inferred = onnx.shape_inference.infer_shapes(onnx.load(case.result)).graph.value_info
    halves = {found.name for found in inferred if found.type.tensor_type.elem_type == TensorProto.FLOAT16}
    model = onnx.load(case.source)
    names = [name for layer in model.graph.node for name in layer.output if f"{name}_half" in halves and name != "y"]
    model.graph.output.extend(value(name, None) for name in names)
    results = session(model.SerializeToString()).run(names, {"x": case.samples["x"][:1]})
    return {name: np.abs(result).max() for name, result in zip(names, results, strict=True)}


def test_half_precision_leaves_an_overflowing_layer_norm_in_float32(case):
    nodes = [
        *(node("MatMul", "x w", "a"), node("ReduceMean", "a", "mean", axes=[-1]), node("Sub", "a mean", "centred")),
        *(node("Pow", "centred two", "square"), node("ReduceMean", "square", "variance", axes=[-1])),
        *(node("Add", "variance epsilon", "safe"), node("Sqrt", "safe", "deviation")),
        *(node("Div", "centred deviation", "normal"), node("MatMul", "normal v", "y")),
    ]
    stored = {"w": W, "v": weight(2, 32, 32), "two": np.float32(2), "epsilon": np.float32(1e-5)}
    case.write(nodes, stored, 300 * ROWS).run(HALF)
    assert case.db() > 50
    extremes = half_extremes(case)
    assert 0 < max(extremes.values()) < 65504, extremes


def test_half_precision_leaves_a_huge_weight_in_float32(case):
    w = W.copy()
    w[0, 0] = 1e5
    case.write([node("MatMul", "x w", "a"), node("MatMul", "a v", "y")], {"w": w, "v": W}, ROWS / 1000).run(HALF)
    assert case.db() > 50
    matrices = [array for array in constants(case.graph()).values() if array.ndim == 2]
    assert sorted((array.dtype.itemsize, array.max() == np.float32(1e5)) for array in matrices) == [
        (2, False),
        (4, True),
    ]


@pytest.mark.parametrize("effort", ["fast", "balanced", "best"])
def test_neither_order_nor_threads_change_the_bytes(case, effort):
    residual(case)
    results = set()
    for threads, order in [(1, IMAGES), (2, IMAGES), (5, IMAGES), (2, np.random.default_rng(1).permutation(IMAGES))]:
        np.savez(case.folder / "samples.npz", x=order)
        case.run(f"--threads={threads}", f"--set=quantize.effort={effort}")
        results.add(case.result.read_bytes())
    assert len(results) == 1


@pytest.mark.parametrize("change", [{"samples": 10 * ROWS}, {"seed": 3}], ids=["samples", "weights"])
def test_the_cache_sees_new_content_under_the_old_size_and_time(case, tmp_path_factory, change):
    cache = tmp_path_factory.mktemp("cache")
    two_layers(case).run(cache=cache)
    assert case.run(cache=cache)["cached"]
    before = {path: path.stat() for path in (case.source, case.folder / "samples.npz")}
    two_layers(case, **change)
    for path, status in before.items():
        assert path.stat().st_size == status.st_size
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not case.run(cache=cache)["cached"]
    assert case.db() > 28


def test_an_override_that_matches_nothing_names_the_nearest_node(case):
    message = two_layers(case).refusal("--set=override.0.nodes=hiden", "--set=override.0.scheme=Float32")
    assert "hiden" in message
    assert "hidden" in message


@pytest.mark.parametrize("activations", ["calibrated", "runtime", "float"])
def test_a_quantized_network_is_refused(case, activations):
    two_layers(case).run(f"--set=quantize.activations={activations}")
    case.result.replace(case.source)
    refused = json.loads(quantline("run", "net.toml", "--json", cwd=case.folder, exits=2).stdout)[0]
    assert "quantized already" in refused["error"]["message"]
    assert not case.result.exists()


def test_pixels_against_a_normalized_range_are_refused(case):
    two_layers(case, np.random.default_rng(0).integers(0, 256, ROWS.shape).astype(np.float32))
    assert "pixels of 0..255" in case.refusal("--set=override.0.input=x", "--set=override.0.range=-1,1")


def test_an_output_stays_float_before_a_transposed_layer_input(case):
    nodes = [node("Tanh", "x", "y"), node("Transpose", "y", "turned", perm=[0, 3, 1, 2]), node("Conv", "turned w", "z")]
    model = onnx.load(case.write(nodes, {"w": weight(1, 8, 8, 1, 1)}, IMAGES).source)
    model.graph.output.append(value("z", [None] * 4))
    onnx.save(model, case.source)
    case.run()
    assert case.db() > 100


@pytest.mark.parametrize(
    ("setting", "kernel"),
    [
        ("scheme=QAsymmU8", "MatMulIntegerToFloat"),
        ("scheme=QAsymmS8", "MatMulIntegerToFloat"),
        ("granularity=block", "MatMulNBits"),
    ],
)
def test_a_batched_product_of_fixed_shape_fuses_with_its_bias(case, setting, kernel):
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "y")]
    case.write(nodes, {"w": weight(1, 32, 32), "b": normal(2, 32)}, normal(0, 32, 5, 32), opset=21)
    case.run(f"--set=quantize.{setting}")
    assert case.db() > 30
    assert kernels(case.result)[kernel] == 1


def test_a_batch_norm_after_a_concatenation_keeps_its_small_gains(case):
    nodes = [node("Conv", "x w", "a"), node("Concat", "x a", "both", axis=1)]
    nodes += [node("BatchNormalization", "both gain zeros zeros ones", "normed"), node("Conv", "normed v", "y")]
    gain, v = np.float32([300] + [1] * 15), weight(2, 8, 16, 1, 1)
    stored = {"w": weight(1, 8, 8, 1, 1), "v": v / gain[:, None, None], "gain": gain}
    case.write(nodes, {**stored, "zeros": 0 * gain, "ones": gain / gain}, IMAGES).run(ALL_CONVOLUTIONS % "QAsymmU8")
    assert case.db() > 30
    assert kernels(case.result)["QLinearConv"] == 3


@pytest.mark.parametrize(
    "tail",
    [
        [node("Add", "product b", "y")],
        [node("Relu", "product", "active"), node("Sin", "active", "y")],
        [node("MatMul", "product w", "second"), node("Sub", "second product", "y")],
    ],
)
def test_a_dense_layer_runs_in_integers_whatever_reads_it(case, tail):
    case.write([node("MatMul", "x w", "product"), *tail], {"w": weight(1, 32, 32), "b": normal(2, 32)}, ROWS).run()
    assert case.db() > 30
    assert not FLOAT_KERNELS & kernels(case.result).keys()
