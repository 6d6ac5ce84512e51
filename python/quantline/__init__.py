"""A post-training quantizer for ONNX and TFLite networks.

result = quantline.quantize("model.onnx", calibration=({"images": x} for x in photos))
result.save("model.int8.onnx")
"""

from __future__ import annotations

import html
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat, TypeAlias

from . import _native
from ._errors import AccuracyError, CheckError, Error, FileError, NetworkError, SamplesError, SettingsError
from ._settings import as_toml

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = [
    "AccuracyError",
    "CheckError",
    "Error",
    "FileError",
    "Metric",
    "NetworkError",
    "Result",
    "Samples",
    "SamplesError",
    "SettingsError",
    "build",
    "check",
    "quantize",
    "run",
]
__version__ = _native.VERSION

_native.loaded_from(_native.__file__)


class _Reader(Protocol):
    """ONNX Runtime's `CalibrationDataReader`."""

    def get_next(self) -> Any: ...


class _Model(Protocol):
    """An `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


Samples: TypeAlias = Iterable[Any] | _Reader
Metric: TypeAlias = Callable[[list[dict[str, "NDArray[Any]"]]], SupportsFloat]


class Result:
    """A quantized network. It prints as the command's summary, and a notebook shows its report."""

    def __init__(self, finished: _native.Finished) -> None:
        self._finished = finished
        self._scratch = ""

    @property
    def summary(self) -> dict[str, Any]:
        """What `quantline run --json` prints for one pipeline."""
        summary: dict[str, Any] = json.loads(self._finished.json())
        return summary

    @property
    def report(self) -> str:
        """The report, as one HTML page."""
        return self._finished.html() or ""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the network, in the format that it came in. The file appears whole or not at all."""
        self._finished.save(path)

    def __repr__(self) -> str:
        return self._finished.text().removeprefix(self._scratch)

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" title="quantline report" style="width: 100%; height: 720px; border: 0"'
        # In a frame without an address, a link to a part of the page would load the notebook's.
        page = self.report.replace("<head>", '<head><base href="about:srcdoc">', 1)
        return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def quantize(
    network: str | os.PathLike[str] | bytes | _Model,
    calibration: Samples | None = None,
    *,
    evaluation: Samples | None = None,
    metric: Metric | None = None,
    settings: Mapping[str, Any] | None = None,
    threads: int | None = None,
    cache: bool = True,
    progress: bool = True,
) -> Result:
    """Quantizes a network. Nothing is written until the result is saved.

    Args:
        network: The path or the bytes of an ONNX or TFLite file, or an `onnx.ModelProto`.
        calibration: An iterable of dicts of arrays by input name, of arrays, or of tuples as a DataLoader yields them;
            or a `CalibrationDataReader`. The first axis counts samples. It is read once.
        evaluation: Likewise, the samples that judge the result. Without them, calibration samples are held out.
        metric: Takes a list with a dict of outputs for each evaluation sample, in their order. Higher is better.
            `{"accuracy": {"max-metric-drop": 0.01}}` in `settings` holds the result to it.
        settings: The pipeline file's tables and keys, such as `{"quantize": {"effort": "fast"}}`.
        threads: How many threads to work on. The default is one per core. The result is the same.
        cache: Whether to use the command's cache.
        progress: Whether to show progress on standard error.

    Raises:
        Error: One of its subclasses, such as `AccuracyError` for a result that is under the floor or a limit.
    """
    if isinstance(network, str | os.PathLike):
        return _work("quantize", network, calibration, evaluation, metric, settings, threads, cache, progress)
    content = network.SerializeToString() if hasattr(network, "SerializeToString") else network
    if not isinstance(content, bytes | bytearray | memoryview):
        raise NetworkError(
            f"a network is a path, bytes or an onnx.ModelProto, not a {type(network).__name__}. "
            "Export it to ONNX or TFLite first, for example with `torch.onnx.export`"
        )
    folder = tempfile.mkdtemp(prefix="quantline-")
    try:
        (file := Path(folder, "network")).write_bytes(content)
        del content
        result = _work("quantize", file, calibration, evaluation, metric, settings, threads, cache, progress)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    # A large network's result still reads weights from the file.
    weakref.finalize(result, shutil.rmtree, folder, ignore_errors=True)
    result._scratch = folder + os.sep
    return result


def run(
    pipeline: str | os.PathLike[str],
    calibration: Samples | None = None,
    *,
    evaluation: Samples | None = None,
    metric: Metric | None = None,
    settings: Mapping[str, Any] | None = None,
    threads: int | None = None,
    cache: bool = True,
    progress: bool = True,
) -> Result:
    """Runs a pipeline file, and writes its network, recipe, snapshot and report, as `quantline run` does.

    The arguments are those of `quantize`. Samples take the place of the file's, and `settings` win over its keys.
    """
    return _work("run", pipeline, calibration, evaluation, metric, settings, threads, cache, progress)


def check(
    pipeline: str | os.PathLike[str],
    calibration: Samples | None = None,
    *,
    evaluation: Samples | None = None,
    metric: Metric | None = None,
    settings: Mapping[str, Any] | None = None,
    threads: int | None = None,
    cache: bool = True,
    progress: bool = True,
) -> Result:
    """As `run`, but writes nothing, and raises `CheckError` with the difference if the snapshot would change."""
    return _work("check", pipeline, calibration, evaluation, metric, settings, threads, cache, progress)


def build(pipeline: str | os.PathLike[str], *, settings: Mapping[str, Any] | None = None) -> Result:
    """Writes a pipeline's network from its float network and its recipe, without samples or metric."""
    return _work("build", pipeline, None, None, None, settings, None, False, False)


def _work(
    command: str,
    file: str | os.PathLike[str],
    calibration: Samples | None,
    evaluation: Samples | None,
    metric: Metric | None,
    settings: Mapping[str, Any] | None,
    threads: int | None,
    cache: bool,
    progress: bool,
) -> Result:
    # NumPy takes longer to import than many commands take to run.
    from ._worker import work

    job = _native.Job(file, command == "quantize", as_toml(settings or {}))
    sets = {"calibration": calibration, "evaluation": evaluation}
    finished = work(job, command, sets, metric, threads, cache, progress)
    if not finished.is_done():
        raise CheckError(finished.text())
    return Result(finished)
