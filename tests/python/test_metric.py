"""The user's own metric, and pipelines that are run from Python."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import quantline
from conftest import command, rows

X, HELD = rows(64), rows(48, seed=2)


def outputs(network):
    session = onnxruntime.InferenceSession(network)
    return [{"y": session.run(None, {"x": row[None]})[0]} for row in HELD]


def closeness(calls):
    """Minus the relative error. It is only small if the outputs come in the samples' order."""
    truth = np.concatenate([one["y"] for one in outputs("net.onnx")])

    def metric(given):
        calls.append(given)
        return -np.linalg.norm(np.concatenate([one["y"] for one in given]) - truth) / np.linalg.norm(truth)

    return metric


def limit(drop):
    return {"quantize": {"integer": "everywhere"}, "accuracy": {"max-metric-drop": drop}}


def test_the_search_meets_the_limit_on_the_runtime_with_few_calls(capsys):
    calls = []
    metric = closeness(calls)
    free = quantline.quantize("net.onnx", X, evaluation=HELD, metric=metric, settings=limit(None)).summary
    assert len(calls) == 2 and free["metric"]["float"] > -1e-5 and free["metric"]["samples"] == 48

    calls.clear()
    allowed = -free["metric"]["quantized"] * 0.6
    result = quantline.quantize("net.onnx", X, evaluation=iter(HELD), metric=metric, settings=limit(allowed))
    assert len(calls) <= 7 and result.summary["raised"]
    assert "attempt 2, with" in capsys.readouterr().err
    result.save("saved.onnx")
    on_runtime = metric(outputs("saved.onnx"))
    assert -on_runtime <= allowed and on_runtime == pytest.approx(result.summary["metric"]["quantized"], rel=0.05)


def test_the_floor_holds_beside_a_metric_until_it_is_lifted():
    def summary(**limits):
        settings = limit(0.01) | {"refine": {"method": "minmax"}}
        settings["accuracy"] |= limits
        return quantline.quantize("net.onnx", [X, 300 * X[0]], evaluation=HELD, metric=len, settings=settings).summary

    assert any("To go by the metric alone" in note for note in summary()["notes"])
    lifted = summary(**{"min-sqnr-db": -np.inf})
    assert not lifted["raised"] and lifted["accuracy"]["outputs"][0]["sqnr_db"] < 15


def test_what_goes_wrong_with_a_metric_is_said():
    def attempt(metric, evaluation=HELD, drop=0.01):
        quantline.quantize("net.onnx", X, evaluation=evaluation, metric=metric, settings=limit(drop), progress=False)

    scores = iter([1] + [0] * 12)
    with pytest.raises(quantline.AccuracyError, match=r"drop is 1\.0000, which misses max-metric-drop = 0\.01"):
        attempt(lambda _: next(scores))
    with pytest.raises(ZeroDivisionError):
        attempt(lambda _: 1 / 0)
    with pytest.raises(quantline.SettingsError, match="returned NaN"):
        attempt(lambda _: float("nan"))
    with pytest.raises(quantline.SettingsError, match="one number, not a dict"):
        attempt(lambda _: {"map": 1})
    with pytest.raises(quantline.SettingsError, match="needs a metric"):
        attempt(None)
    with pytest.raises(quantline.SettingsError, match="no network can meet"):
        attempt(len, drop=-1)
    with pytest.raises(quantline.SamplesError, match="needs evaluation samples"):
        attempt(len, evaluation=None)


def test_a_pipeline_that_python_ran_is_checked_compared_and_built_without_its_samples():
    Path("net.toml").write_text(Path("net.toml").read_text() + "accuracy.max-metric-drop = 0.01\n")
    given = {"calibration": X, "evaluation": HELD, "metric": closeness([])}
    result = quantline.run("net.toml", **given)
    written = Path("out.onnx").read_bytes()
    assert result.summary["status"] == "written" and "metric " in Path("net.snap").read_text(encoding="utf-8")
    assert quantline.check("net.toml", **given).summary["status"] == "matches"
    with pytest.raises(quantline.CheckError, match="the snapshot would change"):
        quantline.check("net.toml", **given | {"calibration": rows(64, seed=3)})

    compared = json.loads(command("compare", "net.toml", "--json").stdout)["candidates"][0]
    assert compared["metric"]["quantized"] == pytest.approx(result.summary["metric"]["quantized"], rel=1e-4)
    command("check", "--no-samples", "net.toml")
    assert "only Python can give" in command("run", "net.toml", code=2).stderr
    for build in (lambda: command("build", "net.toml"), lambda: quantline.build("net.toml")):
        Path("out.onnx").unlink()
        build()
        assert Path("out.onnx").read_bytes() == written
