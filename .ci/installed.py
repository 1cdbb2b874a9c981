"""The conftest.py of a run of .ci/pythons, which holds that run to what it claims to test."""

import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import pytest

import iwarp


@pytest.fixture(scope="session", autouse=True)
def installed() -> Iterator[None]:
    assert Path(iwarp.__file__).is_relative_to(sys.prefix), "iwarp is not the installed wheel"
    assert iwarp.accel.BACKEND.startswith("c-"), "the extension is not in use"
    yield
    # Any import can turn the GIL on, and it then stays on.
    if sys.version_info >= (3, 13) and sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled(), "the GIL was turned on"
