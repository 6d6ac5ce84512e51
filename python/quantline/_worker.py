"""Runs a job on another thread, so that the caller's can show progress, call the metric and hear Ctrl-C."""

import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from . import _samples
from ._errors import SettingsError
from ._native import Finished, Job
from ._progress import SECONDS_BETWEEN_BARS, Display

Outputs = list[list[tuple[str, str, list[int], bytearray]]]


def work(
    job: Job,
    command: str,
    sets: dict[str, Any],
    metric: Callable[[Any], Any] | None,
    threads: int | None,
    cache: bool,
    progress: bool,
) -> Finished:
    if threads is not None and not 1 <= threads <= 1024:
        raise SettingsError(f"`threads` is a number from 1 to 1024, not {threads}")
    if metric is not None and not callable(metric):
        raise SettingsError("`metric` is a function that takes a list with a dict of outputs for each sample")
    display = Display(progress)
    try:
        for name, samples in sets.items():
            if samples is not None:
                _samples.feed(job, name, samples, display)
        return _wait(job, command, metric, threads or 0, cache, display)
    finally:
        display.clear()


def _wait(
    job: Job, command: str, metric: Callable[[Any], Any] | None, threads: int, cache: bool, display: Display
) -> Finished:
    # The worker asks for a score with outputs, and says with None that it has ended.
    requests: queue.SimpleQueue[Outputs | None] = queue.SimpleQueue()
    scores: queue.SimpleQueue[float | None] = queue.SimpleQueue()

    def ask(outputs: Outputs) -> float | None:
        requests.put(outputs)
        return scores.get()

    def show() -> None:
        task, done, steps, lines = job.status()
        for line in lines:
            display.log(line)
        display.show(task, done, steps)

    with ThreadPoolExecutor(1, "quantline") as executor:
        try:
            result: Future[Finished] = executor.submit(
                job.run, command, None if metric is None else ask, threads, cache
            )
            result.add_done_callback(lambda _: requests.put(None))
            while True:
                try:
                    outputs = requests.get(timeout=SECONDS_BETWEEN_BARS)
                except queue.Empty:
                    show()
                    continue
                show()
                if outputs is None or metric is None:
                    return result.result()
                # The metric may print.
                display.clear()
                scores.put(_score(metric, outputs))
                del outputs
        finally:
            job.cancel()
            scores.put(None)


def _score(metric: Callable[[Any], Any], outputs: Outputs) -> float:
    score = metric(
        [{name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in one} for one in outputs]
    )
    try:
        return float(score)
    except (TypeError, ValueError):
        raise SettingsError(f"the metric must return one number, not a {type(score).__name__}") from None
