"""Networks that one pooled SQNR on the tuning samples would pass although they are ruined. Each has to come out fit."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_support import sqnr_db
from small_case import FLOAT, node, normal, weight
from tflite_cases import SAME, VALID, Graph, options
from verdict_support import EVERYWHERE, FAST, FRESH, Job, by_name, channel_db, matrix, perceptron

COUNT = 128 + FRESH
FLOOR_DB = 15
# Readings of six instruments, each in a unit of its own.
CENTRES = np.float32([0.004, 310, 87_000, 1.2, 6400, 0.25])
DEVIATIONS = np.float32([0.001, 6, 25_000, 0.4, 15, 0.05])
READINGS = CENTRES + DEVIATIONS * normal(0, COUNT, 6)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(params=["", EVERYWHERE], ids=["default", "everywhere"])
def integer(request):
    return request.param


def on_raw_readings(outputs, result):
    """Two layers, of which the first normalizes too. One scale for its input would leave only the largest reading."""
    w = matrix(1, 6, 192) / DEVIATIONS[:, None]
    nodes = [node("Gemm", "x w b", "hidden"), node("Relu", "hidden", "active"), node("MatMul", "active v", result)]
    return nodes, {"w": w, "b": -CENTRES @ w, "v": matrix(2, 192, outputs)}


def dense(graph, x, weights, bias=0, relu=False):
    """`weights` has a column for each output. On a feature map it is a pointwise convolution."""
    shape, biases = [*graph.shape(x)[:-1], weights.shape[1]], np.full(weights.shape[1], bias, np.float32)
    if len(shape) == 4:
        table = options("Conv2D", padding=SAME, strideH=1, strideW=1, fusedActivationFunction=int(relu))
        return graph.op("CONV_2D", [x, weights.T[:, None, None].copy(), biases], shape, table)
    table = options("FullyConnected", fusedActivationFunction=int(relu), keepNumDims=True)
    return graph.op("FULLY_CONNECTED", [x, weights.T.copy(), biases], shape, table)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def test_a_map_keeps_its_variation_beside_a_large_offset(job, integer):
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), node("Relu", "a", "b"), node("Conv", "b v level", "y")]
    stored = {"w": weight(1, 24, 4, 3, 3), "v": weight(2, 2, 24, 3, 3), "level": np.float32([900, -700])}
    job.onnx(nodes, stored, normal(0, COUNT, 4, 10, 10)).run(integer)
    assert job.worst_db(axis=1) > 20


def test_an_offset_hides_no_drowned_input(job, integer):
    nodes, stored = on_raw_readings(1, "change")
    job.onnx([*nodes, node("Add", "change level")], {**stored, "level": np.float32([800])}, READINGS).run(integer)
    assert job.worst_db() > FLOOR_DB


def test_a_tflite_regression_with_an_offset_does_not_become_a_constant(job, integer):
    graph = Graph.main()
    centred = graph.op("SUB", [graph.input("x", [1, 6]), CENTRES], [1, 6], options("Sub"))
    normalized = graph.op("MUL", [centred, 1 / DEVIATIONS], [1, 6], options("Mul"))
    hidden = dense(graph, normalized, matrix(1, 6, 192), relu=True)
    job.tflite(graph.returns(dense(graph, hidden, matrix(2, 192, 1), bias=25)), READINGS).run(integer)
    assert job.worst_db() > FLOOR_DB


def test_one_score_survives_among_many_coordinates(job, integer):
    graph = Graph.main()
    hidden = dense(graph, graph.input("x", [1, 12, 24]), matrix(1, 24, 48), relu=True)
    units, score = (graph.op("LOGISTIC", [dense(graph, hidden, matrix(n, 48, n))], [1, 12, n]) for n in (42, 1))
    pixels = graph.op("MUL", [units, np.float32([512])], [1, 12, 42], options("Mul"))
    joined = graph.op("CONCATENATION", [score, pixels], [1, 12, 43], options("Concatenation", axis=2))
    job.tflite(graph.returns(joined), normal(0, COUNT, 12, 24)).run(integer)
    assert job.worst_db() > FLOOR_DB


def test_the_lowest_float_as_padding_sets_no_scale(job, integer):
    graph = Graph.main()
    stem = dense(graph, graph.input("x", [1, 6, 6, 8]), matrix(1, 8, 24), relu=True)
    border, lowest = np.int32([[0, 0], [0, 1], [0, 1], [0, 0]]), np.float32([np.finfo(np.float32).min])
    window = options("Pool2D", padding=VALID, strideH=1, strideW=1, filterHeight=2, filterWidth=2)
    pooled = graph.op("MAX_POOL_2D", [graph.op("PADV2", [stem, border, lowest], [1, 7, 7, 24])], [1, 6, 6, 24], window)
    branches = [dense(graph, stem, matrix(2, 24, 8)), pooled]
    joined = graph.op("CONCATENATION", branches, [1, 6, 6, 32], options("Concatenation", axis=3))
    graph.returns(dense(graph, joined, matrix(3, 32, 3), bias=50))
    job.tflite(graph, normal(0, COUNT, 6, 6, 8)).run(integer)
    assert job.worst_db() > 20


def test_background_logits_far_below_zero_leave_the_scores_their_codes(job, integer):
    """The first channel flags the background, and one hidden channel carries that to the logit."""
    samples, first, last = normal(0, COUNT, 6, 6, 12), matrix(1, 12, 40), 2 * matrix(2, 40, 1)
    samples[..., 0] = 2.5 * np.sign(samples[..., 0] - 0.4)
    first[0], first[:, 0], first[0, 0], last[0] = 0, 0, 1, -220
    graph = Graph.main()
    graph.returns(dense(graph, dense(graph, graph.input("x", [1, 6, 6, 12]), first, relu=True), last))
    job.tflite(graph, samples).run(integer)
    assert channel_db(*map(sigmoid, job.both())).min() > FLOOR_DB


def test_ids_are_compared_for_equality(job, integer):
    """Ids so far from zero have a high SQNR even when each of them is wrong."""
    nodes, stored = on_raw_readings(8, "scores")
    nodes += [node("ArgMax", "scores", "best", axis=1), node("Add", "best first")]
    job.onnx(nodes, {**stored, "first": np.int64(5000)}, READINGS, {"y": TensorProto.INT64})
    assert by_name(job.run(integer))["y"]["kind"] == "ids"
    assert np.equal(*job.both()).mean() >= 0.95


def clips(length):
    """Two tones in noise, from a whisper to a shout."""
    random = np.random.default_rng(0)
    tones = np.sin(random.uniform(0.03, 1.2, (2, COUNT, 1, 1)) * np.arange(length)).sum(axis=0)
    loudness = 10 ** random.uniform(-2.5, -0.5, (COUNT, 1, 1))
    return (loudness * (tones + normal(1, COUNT, 1, length, scale=0.4))).astype(np.float32)


def test_quiet_sounds_survive_before_a_normalization(job, integer):
    nodes = [node("Conv", "x w", "frames", strides=[24])]
    nodes += [node("InstanceNormalization", "frames gain shift", "even", epsilon=1e-10), node("Relu", "even", "active")]
    stored = {"w": weight(1, 48, 1, 48), "v": weight(2, 12, 48, 3)}
    stored |= {"gain": np.ones(48, np.float32), "shift": np.zeros(48, np.float32)}
    job.onnx([*nodes, node("Conv", "active v")], stored, clips(768)).run(integer)
    assert job.worst_db(axis=1) > FLOOR_DB


@pytest.mark.parametrize("setting", ["", EVERYWHERE, 'quantize.activations = "float"\nquantize.effort = "best"'])
def test_a_filter_bank_before_a_logarithm_gives_no_nan(job, setting):
    bank = np.maximum(0, 1 - np.abs(np.arange(64)[:, None] - np.linspace(2, 61, 20)) / 3).astype(np.float32)
    nodes, stored = perceptron(20, 6, source="levels")
    nodes[:0] = [node("MatMul", "x bank", "bands"), node("Log", "bands", "levels")]
    job.onnx(nodes, {**stored, "bank": bank}, np.exp(normal(0, COUNT, 5, 64, scale=3))).run(setting)
    assert job.worst_db() > FLOOR_DB


def test_a_constant_per_row_is_not_scaled_as_one_per_channel(job, integer):
    """There are as many rows as channels, and one channel is large enough to call for scaling."""
    sizes = np.float32([1] * 11 + [6])
    nodes = [node("Conv", "x w", "a"), node("Add", "a rows", "b"), node("Conv", "b v")]
    stored = {"w": weight(1, 12, 12, 1, 1) * sizes[:, None, None, None], "rows": normal(2, 12, 1)}
    stored["v"] = weight(3, 12, 12, 1, 1) / sizes[:, None, None]
    reported = job.onnx(nodes, stored, normal(0, COUNT, 12, 12, 5)).run(integer)
    assert job.worst_db(axis=1) > 22
    assert not any("not scaled" in note for note in reported["notes"])


def test_an_input_that_is_only_named_mask_hides_nothing(job, integer):
    """The positions that it would mark as padding hold the largest values."""
    flags = np.tile(np.float32([1] * 5 + [0] * 7), (COUNT, 1))
    samples = {"x": normal(0, COUNT, 12, 24) * np.where(flags, 1, 12)[..., None].astype(np.float32)}
    nodes = [node("Unsqueeze", "attention_mask last", "column"), node("Add", "x column", "a"), node("MatMul", "a w")]
    job.onnx(nodes, {"w": matrix(1, 24, 24), "last": np.int64([2])}, {**samples, "attention_mask": flags})
    assert job.run(integer)["padding_mask"] is None
    assert job.worst_db() > 25


@pytest.mark.parametrize("real", [0, 1])
def test_padding_is_found_from_the_graph_and_recorded(job, integer, real):
    """Padded positions hold huge values, which must set no range."""
    is_real = np.arange(10) < np.random.default_rng(0).integers(3, 10, (COUNT, 1))
    samples = {"x": normal(0, COUNT, 10, 16) * np.where(is_real, 1, 60)[..., None].astype(np.float32)}
    samples["second"] = (is_real == real).astype(np.float32)
    nodes = [
        *(node("MatMul", "x w", "keys"), node("Transpose", "keys", "turned", perm=[0, 2, 1])),
        *(node("MatMul", "x turned", "scores"), node("Equal", "second real", "kept")),
        *(node("Unsqueeze", "kept one", "row"), node("Where", "row scores lowest", "masked")),
        *(node("Softmax", "masked", "shares"), node("MatMul", "shares keys", "mixed"), node("MatMul", "mixed v")),
    ]
    stored = {"w": matrix(1, 16, 16) / 4, "v": matrix(2, 16, 16), "real": np.float32(real), "one": np.int64([1])}
    reported = job.onnx(nodes, {**stored, "lowest": np.float32(-1e9)}, samples).run(integer)
    assert reported["padding_mask"] == "second"
    assert ["padding", "second"] in [line.split() for line in job.snapshot().splitlines()]
    assert channel_db(*(side[is_real[-FRESH:]] for side in job.both())).min() > 18


def with_huge_samples(job, factor):
    """Every sixteenth sample is that much larger. Gives which of the fresh ones are not."""
    sizes = np.where(np.arange(COUNT) % 16 == 0, factor, 1).astype(np.float32)
    job.onnx(*perceptron(24, 8), normal(0, COUNT, 4, 24) * sizes[:, None, None])
    return sizes[-FRESH:] == 1


def test_huge_samples_hide_no_ruin_in_the_rest(job, integer):
    is_typical = with_huge_samples(job, 400)
    job.run(integer)
    assert channel_db(*(side[is_typical] for side in job.both())).min() > FLOOR_DB


@pytest.mark.parametrize("kind", ["values", "classes"])
def test_huge_samples_condemn_no_sound_network(job, kind):
    """Only the evaluation samples have huge ones among them. Those are clipped, and all others are served well."""
    is_typical = with_huge_samples(job, 400)
    job.save("calibration", x=normal(5, 128, 4, 24)).save("evaluation", **job.fresh)
    tables = ['evaluation = [{ arrays = "evaluation.npz" }]', f'output = [{{ name = "y", kind = "{kind}" }}]']
    assert by_name(job.run(EVERYWHERE, FAST, *tables))["y"]["sqnr_db"] < 3
    assert channel_db(*(side[is_typical] for side in job.both())).min() > 20


def test_top_k_is_judged_by_the_scores_before_it(job, integer):
    nodes, stored = perceptron(16, 5, result="rows")
    nodes += [node("ReduceMax", "rows", "scores", axes=[2], keepdims=0), node("TopK", "scores k", "best at")]
    nodes.append(node("Gather", "rows at", axis=1))
    outputs = {"y": FLOAT, "best": FLOAT, "at": TensorProto.INT64}
    reported = job.onnx(nodes, {**stored, "k": np.int64([40])}, normal(0, COUNT, 200, 16), outputs).run(integer)
    assert sqnr_db(*job.both(0)) < FLOOR_DB, "no rows were swapped, so this shows nothing"
    assert sqnr_db(*job.both(1)) > 30
    assert "scores" in by_name(reported)
    assert not reported["raised"]


def test_non_max_suppression_is_judged_by_its_boxes_and_scores(job, integer):
    (nodes, stored), (more, others) = perceptron(16, 4, result="boxes"), perceptron(16, 1, result="logits", seed=3)
    nodes += [*more, node("Sigmoid", "logits", "column"), node("Transpose", "column", "scores", perm=[0, 2, 1])]
    nodes.append(node("NonMaxSuppression", "boxes scores most overlap"))
    stored |= {**others, "most": np.int64([12]), "overlap": np.float32([0.5])}
    job.onnx(nodes, stored, normal(0, COUNT, 150, 16), {"y": TensorProto.INT64})
    reported = job.run(integer)
    assert {"boxes", "scores"} <= by_name(reported).keys()
    assert not reported["raised"]
    expected, actual = (side[:, 2].reshape(FRESH, 12) for side in job.both())
    assert np.mean([np.isin(a, b).mean() for a, b in zip(expected, actual, strict=True)]) > 0.9
    assert "collapsed" in job.refusal(integer, 'override = [{ input = "x", range = [-900, 900] }]')


def test_the_reported_figure_holds_on_fresh_samples_where_tuning_could_flatter_it(job):
    """Each layer has more inputs than there are samples to fit it on."""
    job.onnx(*perceptron(160, 32), normal(0, 48 + FRESH, 160))
    settings = ['quantize.effort = "best"', "quantize.weight-bits = 4", "accuracy.min-sqnr-db = -inf"]
    assert by_name(job.run(EVERYWHERE, *settings))["y"]["sqnr_db"] == pytest.approx(sqnr_db(*job.both()), abs=1.5)
