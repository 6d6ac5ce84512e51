"""Which samples judge a network, which are refused, and that the summary says only what is true."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_support import constants, quantline, sqnr_db
from small_case import FLOAT, node, normal
from verdict_support import ANY_ACCURACY, EVERYWHERE, FAST, FRESH, Job, by_name, matrix, perceptron

ROWS = normal(0, 128 + FRESH, 24)
LABELLED = 'evaluation = [{ arrays = "evaluation.npz", labels = "labels" }]'


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def classifier(job, samples=ROWS, bias=0):
    nodes, stored = perceptron(24, 6, result="plain")
    nodes += [node("Add", "plain bias", "logits"), node("Softmax", "logits")]
    return job.onnx(nodes, {**stored, "bias": np.float32([0, 0, bias, 0, 0, 0])}, samples)


def notes(reported):
    return " ".join(reported["notes"])


def printed(job):
    return quantline("run", "net.toml", cwd=job.folder).stdout


@pytest.mark.parametrize(("count", "source", "judging"), [(128, "calibration", 32), (12, "cross-validation", 12)])
def test_samples_are_held_out_or_take_turns(job, count, source, judging):
    job.onnx(*perceptron(24, 16), normal(0, count + FRESH, 16, 24))
    reported = job.run(EVERYWHERE)
    accuracy, output = reported["accuracy"], by_name(reported)["y"]
    assert (accuracy["source"], accuracy["samples"], accuracy["held_out"]) == (source, judging, True)
    assert output["sqnr_db"] == pytest.approx(sqnr_db(*job.both()), abs=2)
    assert 0 < output["figures"][0]["uncertainty"] < 2


def test_one_sample_measures_nothing(job):
    reported = job.onnx(*perceptron(24, 16), normal(0, 1 + FRESH, 64, 24)).run(EVERYWHERE)
    assert reported["accuracy"] is None
    assert "not measured" in notes(reported)
    assert " dB" not in printed(job)
    assert "cannot be measured" in job.refusal("accuracy.min-sqnr-db = 20", exits=2)


def test_evaluation_samples_that_also_calibrate_are_not_called_held_out(job):
    reported = classifier(job).run('evaluation = [{ arrays = "calibration.npz" }]')
    assert not reported["accuracy"]["held_out"]
    assert "flatters" in notes(reported)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_min_max_ranges_cover_every_sample(job, effort):
    """Whichever sample holds the extreme, and so whether it is held out or not."""
    for extreme in range(12):
        samples = ROWS[-32 - FRESH :].clip(-3, 3)
        samples[extreme, 0] = 3.375
        job.onnx(*perceptron(24, 6), samples)
        job.run(
            EVERYWHERE,
            f'quantize.effort = "{effort}"',
            'refine.method = "minmax"',
            "quantize.channel-scaling = false",
            ANY_ACCURACY,
        )
        graph = onnx.load(job.result).graph
        rounding = next(found for found in graph.node if found.input[0] == "x")
        assert constants(graph)[rounding.input[1]] == pytest.approx((3.375 - samples[:32].min()) / 255)


@pytest.mark.parametrize("integer", ["", EVERYWHERE])
@pytest.mark.parametrize("sample", [np.zeros(24, np.float32), ROWS[0]], ids=["zeros", "copies"])
def test_constant_samples_are_refused(job, integer, sample):
    assert "constant" in classifier(job, np.tile(sample, (len(ROWS), 1))).refusal(integer, exits=2)


def float_classes(job):
    return job.outputs(job.source)[0].argmax(axis=1)


@pytest.mark.parametrize("integer", ["", EVERYWHERE])
def test_labels_outside_the_classes_are_refused(job, integer):
    classifier(job).save("evaluation", **job.fresh, labels=np.arange(FRESH) % 6 + 1)
    assert "the label 6, but the output `y` has 6 classes" in job.refusal(integer, LABELLED, exits=2)


def test_labels_that_the_float_network_only_guesses_are_refused(job):
    labels = float_classes(classifier(job))
    assert by_name(job.save("evaluation", **job.fresh, labels=labels).run(LABELLED))["y"]["top1"][0] == 1
    job.save("evaluation", **job.fresh, labels=np.random.default_rng(0).permutation(labels))
    assert "at chance" in job.refusal(LABELLED, exits=2)


def test_it_is_noted_when_all_samples_get_one_class(job):
    assert "one class" not in notes(classifier(job).run())
    assert "one class (class 2 of `y`)" in notes(classifier(job, bias=5).run())


def test_the_integer_share_counts_a_recurrent_layer(job):
    nodes = [node("MatMul", "x w", "a"), node("Transpose", "a", "steps", perm=[1, 0, 2])]
    nodes += [node("LSTM", "steps input recurrent", "states", hidden_size=48), node("Tanh", "states")]
    stored = {
        "w": matrix(1, 24, 24),
        "input": normal(2, 1, 192, 24, scale=0.2),
        "recurrent": normal(3, 1, 192, 48, scale=0.1),
    }
    reported = job.onnx(nodes, stored, normal(0, 64 + FRESH, 5, 24)).run(EVERYWHERE)
    assert reported["integer_share"] == pytest.approx(24 * 24 / (24 * 24 + 192 * 72), abs=0.01)
    assert "The file" not in notes(reported)
    reported = job.run(EVERYWHERE, 'override = [{ op = "LSTM", scheme = "Float32" }]')
    assert "hardly shrank" in notes(reported) or "grew" in notes(reported)
    assert "`recurrent`" in notes(reported)


def test_no_figure_is_given_for_an_input_or_an_empty_output(job):
    nodes, stored = perceptron(24, 6)
    nodes += [node("Slice", "y zero zero one", "empty"), node("Identity", "z", "same"), node("Identity", "n", "count")]
    samples = {"x": ROWS, "z": ROWS[::-1], "n": np.arange(len(ROWS))[:, None]}
    outputs = {"y": FLOAT, "empty": FLOAT, "same": FLOAT, "count": TensorProto.INT64}
    job.onnx(nodes, {**stored, "zero": np.int64([0]), "one": np.int64([1])}, samples, outputs)
    assert by_name(job.run(EVERYWHERE)).keys() == {"y"}


def test_an_untouched_network_gets_no_figures(job):
    nodes, stored = perceptron(24, 6)
    job.onnx([*nodes, node("ArgMax", "y", "best", axis=1)], stored, ROWS, {"y": FLOAT, "best": TensorProto.INT64})
    assert "Nothing is quantized" in notes(job.run('quantize.scheme = "Float32"'))
    assert " dB" not in printed(job)


def test_ids_that_all_agree_get_no_decibels(job):
    nodes, stored = perceptron(24, 6, result="scores")
    job.onnx([*nodes, node("ArgMax", "scores", axis=1)], stored, ROWS, {"y": TensorProto.INT64})
    assert by_name(job.run('quantize.scheme = "Float16"'))["y"]["agreement"] == 1
    assert "150.0" not in printed(job) + job.snapshot()


def test_a_run_that_quantizes_nothing_is_a_finding(job):
    nodes = [node("LSTM", "x input recurrent", hidden_size=8)]
    job.onnx(nodes, {"input": normal(1, 1, 32, 24), "recurrent": normal(2, 1, 32, 8)}, ROWS[:, None])
    message = job.refusal('quantize.target = "tensorrt"')
    assert "nothing was quantized" in message
    assert "LSTM" in message


def test_a_file_that_grew_is_said_to_have(job):
    reported = job.onnx([node("MatMul", "x w")], {"w": matrix(1, 3, 2)}, ROWS[:, :3]).run(EVERYWHERE, FAST)
    assert job.result.stat().st_size > job.source.stat().st_size
    assert "The file grew" in notes(reported)
    assert "The file" not in notes(job.onnx(*perceptron(24, 96), ROWS).run(EVERYWHERE))


def test_plan_names_every_operator_that_run_refuses(job):
    nodes, stored = perceptron(24, 6, source="b")
    nodes[:0] = [node("Twist", "x", "a", domain="vendor"), node("Wring", "a", "b", domain="vendor")]
    job.onnx(nodes, stored, ROWS, domain="vendor")
    message = job.refusal(EVERYWHERE, exits=2)
    planned = notes(json.loads(quantline("plan", "net.toml", "--json", cwd=job.folder).stdout))
    assert all(op in text for op in ("Twist", "Wring") for text in (message, planned))
    assert "`run` will refuse" in planned
