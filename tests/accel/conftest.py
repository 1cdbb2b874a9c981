import pytest

from iwarp import accel
from iwarp.accel import _python

try:
    from iwarp.accel import _native
except ImportError:
    _native = None


@pytest.fixture(scope="module", params=["python", *(_native.kernels() if _native else [])])
def backend(request):
    """The twin, then the extension with each CRC kernel that this CPU can run."""
    if request.param == "python":
        yield _python
        return
    _native.use(request.param)
    yield _native
    if accel.BACKEND != "python":
        _native.use(accel.BACKEND.removeprefix("c-"))
