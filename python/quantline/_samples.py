"""Turns what people iterate over into named arrays."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import SamplesError
from ._native import Job
from ._progress import Display

LABEL_KEYS = ("labels", "label")
Arrays = dict[str, NDArray[Any]]


def feed(job: Job, name: str, samples: Any, display: Display) -> None:
    """Reads the samples once, and holds one item at a time. `name` is "calibration" or "evaluation"."""
    count = 0
    for count, item in enumerate(_items(name, samples), 1):
        try:
            arrays, labels = _sequence(job, item) if job.takes_sequences else _split(job, item)
        except (TypeError, ValueError) as cause:
            raise SamplesError(f"{name} item {count - 1}: {cause}") from cause
        classes = _classes(labels) if name == "evaluation" else None
        plain = [_plain(key, array) for key, array in arrays.items()]
        job.add(name == "evaluation", plain, None if classes is None else _plain("", classes))
        display.show(f"Reading {name} samples", count)
    if not count:
        raise SamplesError(f"`{name}` gave no samples. A generator or a reader that has been used once is empty")


def _items(name: str, samples: Any) -> Iterator[Any]:
    if isinstance(samples, str | bytes | os.PathLike):
        table = f'settings={{"{name}": [{{"images": ...}}]}}'
        raise SamplesError(f'`{name}` takes an iterable of arrays. To read files, write {table}, or "arrays"')
    if hasattr(samples, "get_next"):
        while item := samples.get_next():
            yield item
    elif isinstance(samples, Mapping):
        yield samples
    else:
        yield from samples


def _split(job: Job, item: Any) -> tuple[Arrays, Any]:
    """An item's inputs, and what may be its labels."""
    if isinstance(item, Mapping):
        return _named(job, item), next((item[key] for key in LABEL_KEYS if key in item), None)
    names = [name for name, _ in job.inputs[0]]
    if not (isinstance(item, list | tuple) and item and (isinstance(item[0], Mapping) or _is_array(item[0]))):
        item = [item]
    elif len(item) > len(names) + 1 and all(_is_array(part) and np.shape(part) == np.shape(item[0]) for part in item):
        raise ValueError(f"it is a list of {len(item)} arrays of one shape. Stack them, or give them one by one")
    if isinstance(item[0], Mapping):
        arrays, rest = _named(job, item[0]), item[1:]
    else:
        arrays, rest = {name: _array(part) for name, part in zip(names, item, strict=False)}, item[len(names) :]
    # What a DataLoader yields after the inputs may as well be an index, or a class that the network does not predict.
    return arrays, rest[0] if rest and job.needs_labels else None


def _sequence(job: Job, item: Any) -> tuple[Arrays, None]:
    """A list of steps, or arrays whose first axis counts steps."""
    if isinstance(item, Mapping) or _is_array(item):
        return _split(job, item)[0], None
    steps = [_split(job, step)[0] for step in item]
    if not steps or any(step.keys() != steps[0].keys() for step in steps):
        raise ValueError("a sequence needs steps that all feed the same inputs")
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}, None


def _named(job: Job, item: Mapping[str, Any]) -> Arrays:
    """Other keys are passed over. Where an input is missing, other arrays stay for the message to name."""
    known = {name for entry in job.inputs for names in entry for name in names}
    is_complete = any(all(any(name in item for name in names) for names in entry) for entry in job.inputs)
    others = {} if is_complete else {str(key): np.zeros(1) for key in item}
    return others | {key: _array(item[key]) for key in item if key in known}


def _is_array(value: Any) -> bool:
    return not isinstance(value, np.generic) and (hasattr(value, "__array__") or hasattr(value, "__array_interface__"))


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a value of type {type(value).__name__} is not an array of real numbers")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _classes(labels: Any) -> NDArray[Any] | None:
    """Labels count only if they are a class index for each sample, and not tokens, masks or boxes."""
    try:
        array = _array(labels)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "iu" and array.ndim <= 1 else None


def _plain(name: str, array: NDArray[Any]) -> tuple[str, str, list[int], bytes]:
    return name, array.dtype.name, list(array.shape), array.tobytes()
