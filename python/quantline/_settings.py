"""Writes settings as TOML, so that they are checked as a pipeline file is."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from ._errors import SettingsError


def as_toml(settings: Mapping[str, Any]) -> str:
    if not isinstance(settings, Mapping):
        raise SettingsError('`settings` is a dict of tables, such as {"quantize": {"effort": "fast"}}')
    return "\n".join(_pairs(settings))


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(str(key))} = {_value(value)}" for key, value in table.items() if value is not None]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    # NumPy's and PyTorch's numbers and arrays.
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool | str | os.PathLike):
        plain = value if isinstance(value, bool) else os.fspath(value)
        return json.dumps(plain, ensure_ascii=False).replace("\x7f", "\\u007f")
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    raise SettingsError(f"a setting cannot be {value!r}: write text, numbers, lists and dicts, as in a pipeline file")
