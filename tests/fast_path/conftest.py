import pytest

from iwarp._endpoint.transport import fast_path
from tests.endpoint.conftest import api, faults, rig  # noqa: F401


@pytest.fixture(autouse=True)
def _needs_the_fast_path():
    if not fast_path.ENABLED:
        pytest.skip("there is no fast path here")
