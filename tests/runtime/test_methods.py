"""Small graphs on which one accuracy method has to pay, judged on ONNX Runtime and on samples it has not seen."""

import numpy as np
from small_case import node, normal, weight


def test_a_residual_spends_no_codes_on_what_the_relu_drops(case):
    """One channel of the branch lies far below anything that the skip could lift above zero."""
    nodes = [node("Conv", "x w", "skip"), node("Conv", "skip v b", "branch"), node("Add", "skip branch", "sum")]
    nodes += [node("Relu", "sum", "active"), node("Conv", "active w", "y")]
    stored = {"w": weight(1, 8, 8, 1, 1), "v": weight(2, 8, 8, 1, 1), "b": np.float32([-300] + [0] * 7)}
    case.write(nodes, stored, normal(0, 32, 8, 8, 8)).run("--set=quantize.channel-scaling=false")
    assert case.db({"x": normal(3, 8, 8, 8, 8)}) > 28


def test_outliers_of_a_layer_norm_bypass_the_layer_beside_a_residual(case):
    """Four channels are huge and their weights are not small, so no factor can help."""
    shifts = np.float32([100, -100] * 2 + [0] * 252)
    nodes = [node("LayerNormalization", "x ones shifts", "normed"), node("MatMul", "normed w", "product")]
    nodes += [node("Add", "product normed", "sum"), node("Sub", "sum mean", "y")]
    w = weight(1, 256, 256)
    stored = {"ones": np.ones(256, np.float32), "shifts": shifts, "w": w, "mean": shifts @ w + shifts}
    case.write(nodes, stored, normal(0, 64, 8, 256)).run()
    assert case.db({"x": normal(3, 8, 8, 256)}) > 35


def unseen_db(case, samples, refit, *settings):
    """Without a search, which would make up for a poorer result."""
    case.run(
        "--set=quantize.effort=best", f"--set=quantize.refit={refit}", "--set=accuracy.min-sqnr-db=-inf", *settings
    )
    return case.db({"x": samples})


def test_refit_averages_away_the_rounding_of_redundant_features(case):
    """The 64 features have 4 causes. The layer reads mostly other directions, which hold nothing but rounding noise."""
    mixing = normal(1, 4, 64)
    case.write([node("MatMul", "x w", "y")], {"w": weight(2, 64, 64)}, normal(0, 64, 256, 4) @ mixing)
    unseen = normal(3, 4, 256, 4) @ mixing
    coarse = '--set=override=[{ input = "x", range = [-250, 250] }]'
    assert unseen_db(case, unseen, "true", coarse) > unseen_db(case, unseen, "false", coarse) + 4


def test_refit_does_not_fit_the_noise_of_few_samples(case):
    nodes = [node("MatMul", f"h{index} w{index}".replace("h0", "x"), f"h{index + 1}") for index in range(8)]
    stored = {f"w{index}": np.linalg.qr(normal(index, 64, 64))[0] for index in range(8)}
    case.write([*nodes, node("Tanh", "h8", "y")], stored, normal(9, 96, 64))
    unseen = normal(10, 512, 64)
    assert unseen_db(case, unseen, "true") > unseen_db(case, unseen, "false") - 0.2
