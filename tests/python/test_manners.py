"""Errors, progress, Ctrl-C and notebooks."""

import _thread
import html
import re
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import quantline
from conftest import command, perceptron, rows
from quantline import AccuracyError, FileError, NetworkError, SamplesError, SettingsError

X = rows(8)


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        ({"network": "absent.onnx"}, NetworkError, "absent.onnx does not exist"),
        ({"network": b"PK\x03\x04"}, NetworkError, "a zip archive"),
        ({"network": object()}, NetworkError, "torch.onnx.export"),
        ({"settings": {"quantize": {"efort": "fast"}}}, SettingsError, "the nearest valid key is `effort`"),
        ({"settings": {"override": [{"nodes": "a\n", "scheme": "Float32"}]}}, SettingsError, "no node matches"),
        ({"settings": {"export": {"path": Path("a.onnx")}}}, SettingsError, "applies only to a pipeline file"),
        ({"settings": {"accuracy": {"min-sqnr-db": np.float32(149)}}}, AccuracyError, "misses min-sqnr-db = 149"),
        ({"calibration": None}, SamplesError, "there are no calibration samples"),
        ({"calibration": iter([])}, SamplesError, "gave no samples"),
        ({"calibration": "photos"}, SamplesError, "takes an iterable of arrays"),
        ({"calibration": [{"image": X}]}, SamplesError, "item 0 has no array `x`"),
        ({"calibration": [X, X[:, :3]]}, SamplesError, "item 1, array `x`: input `x` takes float32[n, 16]"),
        ({"calibration": [X, X * np.nan]}, SamplesError, "item 1, sample 0: input `x` has NaN"),
        ({"calibration": [X, ["a.png"]]}, SamplesError, "item 1: a value of type list is not an array"),
    ],
)
def test_a_mistake_raises_its_kind_with_the_diagnostic(arguments, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        quantline.quantize(**{"network": "net.onnx", "calibration": X} | arguments)


def test_a_wrong_first_sample_stops_the_generator():
    samples = iter([X[:, :3]] * 5)
    with pytest.raises(SamplesError):
        quantline.quantize("net.onnx", samples)
    assert len(list(samples)) == 4


def test_a_result_outlives_its_float_network_and_never_overwrites_it():
    result = quantline.quantize("net.onnx", X, cache=False)
    with pytest.raises(FileError, match="is the float network"):
        result.save("net.onnx")
    Path("net.onnx").write_bytes(b"")
    result.save("deep/saved.onnx")
    onnx.checker.check_model("deep/saved.onnx")


def test_a_result_shows_its_summary_and_its_report():
    network = perceptron()
    network.graph.node[0].name = '"><script>alert(1)</script>'
    result = quantline.quantize(network, X)
    assert repr(result).startswith("network: quantized\n  size") and "\x1b" not in repr(result)
    page = html.unescape(re.fullmatch(r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', result._repr_html_())[1])
    assert "SQNR against float" in page and "alert(1)" in page and "<script>alert" not in page


def test_other_threads_run_meanwhile_and_ctrl_c_stops_the_work(monkeypatch):
    """The interrupt comes from another thread, once progress shows that calibration is under way."""

    class Terminal:
        text = ""

        def write(self, text):
            self.text += text
            if re.search("━|─", text) and not interrupt.ident:
                interrupt.start()

        def flush(self):
            pass

        def isatty(self):
            return True

    interrupt = threading.Thread(target=_thread.interrupt_main)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        quantline.run("net.toml", [rows(100_000)], cache=False, threads=1)
    interrupt.join()
    assert threading.active_count() == threads and terminal.text.endswith(" \r")
    assert not Path("out.onnx").exists() and not Path("net.snap").exists()


def test_the_command_has_its_version_and_exit_codes():
    assert command("--version").stdout == f"quantline {quantline.__version__}\n"
    assert "Usage: quantline run" in command("run", code=2).stderr
