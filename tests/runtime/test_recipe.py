"""Random networks under random settings: without samples, `build` gives the bytes that `run` gave.

QUANTLINE_RANDOM_RECIPES sets the number of cases for each format. A case's number is its seed.
"""

import os
from random import Random

import pytest
import random_onnx
import random_tflite
from onnx_support import quantline
from test_random_graphs import quantize, random_settings

CASES = int(os.environ.get("QUANTLINE_RANDOM_RECIPES", 40))


@pytest.mark.parametrize("seed", range(CASES))
@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_build_gives_the_same_bytes(kind, seed, tmp_path):
    random = Random(f"recipe {seed}")
    network, shape = (random_onnx if kind == "onnx" else random_tflite).random_network(random)
    (tmp_path / f"float.{kind}").write_bytes(network.SerializeToString() if kind == "onnx" else network)
    settings = random_settings(random, kind)
    # Without a scheme, the costs choose each node's kernel, and the recipe has to hold that too.
    if "static" not in settings and "preserve-type" not in settings and random.random() < 0.3:
        settings = "\n".join(line for line in settings.splitlines() if "scheme" not in line or "Float16" in line)
    quantize(tmp_path, kind, shape, settings, seed)
    result = tmp_path / f"out.{kind}"
    written = result.read_bytes()
    for path in [result, *tmp_path.glob("*.npy")]:
        path.unlink()
    quantline("build", "net.toml", "--avx2", "--threads=2", cwd=tmp_path)
    assert result.read_bytes() == written
    quantline("check", "net.toml", "--no-samples", cwd=tmp_path)
