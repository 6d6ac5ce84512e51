"""Fixtures that several test files share."""

import pytest
from small_case import Case


@pytest.fixture
def case(tmp_path):
    return Case(tmp_path)
