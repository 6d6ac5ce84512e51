"""Fixtures that several test files share."""

import os
import sys

import pytest

# The runtimes must not report to their makers. This has to come before they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None

from small_case import Case  # noqa: E402


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)
