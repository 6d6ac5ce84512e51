"""How each output is judged, what limits do, and how the search meets them. Results run on ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx_support import constants, quantline, sqnr_db
from small_case import FLOAT, node, normal
from verdict_support import ANY_ACCURACY, EVERYWHERE, FAST, FRESH, Job, by_name, figures, matrix, perceptron

COUNT = 128 + FRESH
ROWS = normal(0, COUNT, 24)
# Leaves `z` a single code.
DROWNED = 'override = [{ input = "z", range = [-5000, 5000] }]'


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def table(name, *lines):
    return "\n".join(["[[output]]", f'name = "{name}"', *lines])


def with_caches(job):
    """Class scores from `x`, and two other outputs from `z`."""
    nodes, stored = perceptron(24, 6, result="logits")
    nodes += [node("MatMul", "z k", "cache.key"), node("MatMul", "z v", "cache.value")]
    stored |= {"k": matrix(3, 24, 8), "v": matrix(4, 24, 8)}
    outputs = dict.fromkeys(["logits", "cache.key", "cache.value"], FLOAT)
    return job.onnx(nodes, stored, {"x": ROWS, "z": normal(1, COUNT, 6, 24)}, outputs)


def chain(job, depth=4):
    nodes = [node("MatMul", f"h{index} w{index}".replace("h0", "x"), f"h{index + 1}") for index in range(depth)]
    stored = {f"w{index}": np.linalg.qr(normal(index, 64, 64))[0] for index in range(depth)}
    return job.onnx([*nodes, node("Tanh", f"h{depth}")], stored, normal(9, COUNT, 4, 64))


def test_a_row_of_regression_values_is_not_classes(job):
    """As classes it would pass, for the largest value is always the same one."""
    nodes, stored = perceptron(24, 4, result="plain")
    stored |= {"units": np.float32([300, 1, 0.01, 20]), "levels": np.float32([2000, 0, 0, 50])}
    job.onnx([*nodes, node("Mul", "plain units", "sized"), node("Add", "sized levels")], stored, ROWS)
    output = by_name(job.run(EVERYWHERE))["y"]
    assert (output["kind"], output["inferred"], output["agreement"]) == ("values", True, None)
    assert job.worst_db() > 20


@pytest.mark.parametrize(
    ("last", "kind"), [("Softmax", "classes"), ("LpNormalization", "embedding"), ("Sin", "values")]
)
def test_the_kind_is_inferred_from_the_graph_and_shown(job, last, kind):
    nodes, stored = perceptron(24, 12, result="a")
    assert (
        by_name(job.onnx([*nodes, node(last, "a", axis=1) if last != "Sin" else node(last, "a")], stored, ROWS).run())[
            "y"
        ]["kind"]
        == kind
    )
    assert kind in next(line for line in job.snapshot().splitlines() if line.startswith("output"))


def centred(scores):
    return scores - scores.mean(axis=1, keepdims=True)


def cosine(a, b):
    return np.mean((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def about_means(a, b):
    return -10 * np.log10(np.mean(np.mean((a - b) ** 2, axis=0) / a.var(axis=0)))


def after_sigmoid(a, b):
    a, b = 1 / (1 + np.exp(-a)), 1 / (1 + np.exp(-b))
    return sqnr_db(a - a.mean(), b - a.mean())


MEASURES = {
    "classes": ("centred", lambda a, b: sqnr_db(centred(a), centred(b)), 0.5),
    "logits": ("after-sigmoid", after_sigmoid, 0.5),
    "embedding": ("cosine", cosine, 5e-5),
    "values": ("centred", about_means, 0.5),
}


@pytest.mark.parametrize("kind", MEASURES)
def test_a_given_kind_is_measured_as_the_runtime_shows(job, kind):
    nodes, stored = perceptron(24, 12, result="a")
    job.onnx([*nodes, node("Add", "a level")], {**stored, "level": np.full(12, 1.5, np.float32)}, ROWS)
    job.save("evaluation", **job.fresh)
    output = by_name(
        job.run(EVERYWHERE, 'evaluation = [{ arrays = "evaluation.npz" }]', table("y", f'kind = "{kind}"'))
    )["y"]
    metric, measure, tolerance = MEASURES[kind]
    assert (output["kind"], output["inferred"], output["samples"]) == (kind, False, FRESH)
    assert figures(output)[metric] == pytest.approx(measure(*job.both()), abs=tolerance)


def language_model(job):
    nodes, stored = perceptron(32, 120, result="logits", source="embedded")
    stored |= {"table": normal(5, 120, 32, scale=3)}
    ids = np.random.default_rng(0).integers(0, 120, (COUNT, 8))
    return job.onnx([node("Gather", "table ids", "embedded"), *nodes], stored, {"ids": ids}, {"logits": FLOAT})


def log_softmax(scores):
    return scores - np.log(np.exp(scores.astype(np.float64)).sum(axis=-1, keepdims=True))


def divergence(job):
    expected, actual = map(log_softmax, job.both())
    return (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()


def test_tokens_are_judged_by_divergence_and_perplexity(job):
    language_model(job).save("evaluation", **job.fresh)
    output = by_name(job.run(EVERYWHERE, 'evaluation = [{ arrays = "evaluation.npz" }]'))["logits"]
    assert output["kind"] == "tokens"
    assert figures(output)["kl"] == pytest.approx(divergence(job), rel=0.1)
    for metric, logits in zip(["float-perplexity", "perplexity"], job.both(), strict=True):
        surprise = -np.take_along_axis(log_softmax(logits)[:, :-1], job.fresh["ids"][:, 1:, None], axis=2).mean()
        assert figures(output)[metric] == pytest.approx(np.exp(surprise), rel=2e-3)


def test_max_kl_is_met_on_fresh_tokens(job):
    settings = [EVERYWHERE, FAST, "quantize.weight-bits = 4"]
    language_model(job).run(*settings)
    limit = divergence(job) / 8
    assert "max-kl" in job.run(*settings, f"accuracy.max-kl = {limit}")["raised"][0]["reason"]
    assert divergence(job) <= limit


@pytest.mark.parametrize("limit", ["max-kl = 0.1", "max-top1-drop = 0.01"])
def test_a_limit_that_nothing_measures_is_refused(job, limit):
    assert "cannot be measured" in chain(job).refusal(f"accuracy.{limit}", exits=2)


def test_a_wildcard_ignores_outputs_and_no_others(job):
    assert "`cache." in with_caches(job).refusal(DROWNED)
    assert "`cache.value`" in job.refusal(DROWNED, table("*.key", 'kind = "ignored"'))
    assert by_name(job.run(DROWNED, table("cache.*", 'kind = "ignored"'))).keys() == {"logits"}
    assert job.worst_db() > 20


def test_a_table_that_matches_no_output_names_the_nearest(job):
    error = with_caches(job).run(table("logit", 'kind = "classes"'), exits=2)["error"]
    assert "`logits`" in f"{error['message']} {error['help']}"


def test_an_own_limit_raises_only_what_its_output_needs(job):
    reported = with_caches(job).run(EVERYWHERE, table("cache.key", "min-sqnr-db = 60"))
    raised = {raised["node"] for raised in reported["raised"]}
    assert "cache.key" in raised
    assert not any(name.startswith("logits") for name in raised)
    assert sqnr_db(*job.both(1)) >= 60 > sqnr_db(*job.both(2))


@pytest.mark.parametrize("integer", ["", EVERYWHERE])
@pytest.mark.parametrize(
    "limit", ["accuracy.min-agreement = 0.8", "accuracy.min-sqnr-db = -20", table("logits", "min-sqnr-db = -inf")]
)
def test_a_limit_leaves_the_floor_in_place(job, integer, limit):
    assert "collapsed" in with_caches(job).refusal(integer, FAST, DROWNED, limit)


@pytest.mark.parametrize("waiver", [ANY_ACCURACY, table("cache.*", "min-sqnr-db = -inf")])
def test_only_minus_infinity_waives_the_floor_and_the_worst_output_comes_first(job, waiver):
    assert by_name(with_caches(job).run(DROWNED, waiver))["cache.key"]["sqnr_db"] < 3
    assert job.worst_db(1) < 3
    text = quantline("run", "net.toml", cwd=job.folder).stdout
    assert max(text.index("cache.key: "), text.index("cache.value: ")) < text.index("logits: ")


@pytest.mark.parametrize("limit", [33, 40])
def test_a_limit_holds_on_fresh_samples_and_is_named_as_the_cause(job, limit):
    reported = chain(job).run(EVERYWHERE, f"accuracy.min-sqnr-db = {limit}")
    assert sqnr_db(*job.both()) >= limit
    assert {raised["reason"] for raised in reported["raised"]} == {
        f"search: the SQNR of `y` missed min-sqnr-db = {limit}"
    }


def weight_types(job):
    """Of the chain's layers, in the order of their names."""
    tensors = sorted(onnx.load(job.result).graph.initializer, key=lambda tensor: tensor.name)
    return [onnx.TensorProto.DataType.Name(t.data_type) for t in tensors if np.prod(t.dims) == 64 * 64]


def test_four_bits_are_raised_to_eight_before_float(job):
    settings = ['quantize.activations = "float"', "quantize.weight-bits = 4"]
    reported = chain(job).run(*settings, "accuracy.min-sqnr-db = 30")
    assert sqnr_db(*job.both()) >= 30
    assert {raised["pin"].splitlines()[-1] for raised in reported["raised"]} == {"weight-bits = 8"}
    assert weight_types(job) == ["INT8"] * 4


def test_the_search_keeps_an_override_of_bits(job):
    pinned = 'override = [{ nodes = "h2", weight-bits = 4 }]'
    assert "min-sqnr-db" in chain(job).refusal(EVERYWHERE, pinned, "accuracy.min-sqnr-db = 35")
    job.run(EVERYWHERE, "accuracy.min-sqnr-db = 35")


def test_the_search_keeps_an_override_of_a_range(job):
    reported = chain(job).run(
        EVERYWHERE, 'override = [{ input = "x", range = [-5.1, 5.1] }]', "accuracy.min-sqnr-db = 35"
    )
    assert reported["raised"]
    graph = onnx.load(job.result).graph
    rounding = next(found for found in graph.node if found.op_type == "QuantizeLinear" and found.input[0] == "x")
    assert constants(graph)[rounding.input[1]] == pytest.approx(0.04)


@pytest.mark.parametrize("setting", [EVERYWHERE, f"{EVERYWHERE}\nquantize.weight-bits = 4", ""])
def test_pasted_pins_meet_the_limit_without_a_search(job, setting):
    settings = [setting, "accuracy.min-sqnr-db = 40"]
    pins = [raised["pin"] for raised in chain(job).run(*settings)["raised"]]
    assert pins
    assert not job.run(*settings, *pins)["raised"]
    assert sqnr_db(*job.both()) >= 40


def test_pasted_advice_gains_about_what_it_predicts(job):
    """The input has a few huge features that the layer hardly reads, so its rounding is most of the error."""
    sizes = np.float32([20] * 2 + [1] * 22)
    nodes, stored = perceptron(24, 12)
    job.onnx(nodes, {**stored, "y_w": stored["y_w"] / sizes[:, None]}, ROWS * sizes)
    settings = [EVERYWHERE, ANY_ACCURACY, "quantize.channel-scaling = false"]
    advice, before = job.run(*settings)["advice"], sqnr_db(*job.both())
    assert advice[0]["tensor"] == "x"
    job.run(*settings, advice[0]["table"])
    assert sqnr_db(*job.both()) - before == pytest.approx(advice[0]["gain_db"], abs=3)
    for other in advice[1:]:
        job.run(*settings, other["table"])


def test_a_row_of_sigmoids_is_not_classes_whatever_its_name(job):
    nodes, stored = perceptron(24, 12, result="a")
    job.onnx([*nodes, node("Sigmoid", "a", "speech_probs")], stored, ROWS, {"speech_probs": FLOAT})
    assert by_name(job.run())["speech_probs"]["kind"] == "values"


def test_a_detectors_anchors_are_not_channels(job):
    """Most anchors see next to nothing, and as channels of their own they would count as drowned."""
    images = normal(0, COUNT, 8, 12, 12) * np.where(np.arange(12) < 6, 1, 1e-3).astype(np.float32)
    nodes = [node("Conv", "x w", "h"), node("Conv", "h v", "map"), node("Reshape", "map shape")]
    stored = {"w": normal(1, 16, 8, 1, 1), "v": normal(2, 1, 16, 1, 1), "shape": np.int64([1, 144, 1])}
    reported = job.onnx(nodes, stored, images).run(EVERYWHERE)
    assert reported["raised"] == [] and job.worst_db() > 25
