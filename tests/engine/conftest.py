import pytest

from iwarp._endpoint.transport import transport
from tests.endpoint.conftest import api, faults, rig  # noqa: F401


@pytest.fixture
def c_engine():
    if not transport.USES_C:
        pytest.skip("there is no C engine here")


@pytest.fixture(params=["c", "python"])
def in_c(request, monkeypatch):
    """Runs a test on each engine."""
    if request.param == "c":
        request.getfixturevalue("c_engine")
    monkeypatch.setattr(transport, "USES_C", request.param == "c")
    return request.param == "c"
