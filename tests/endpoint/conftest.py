import contextlib
import logging

import pytest

from tests.endpoint import fronts
from tests.endpoint.rig import Rig


@pytest.fixture(params=["blocking", "asyncio"])
def api(request):
    """The front end under test, called as the blocking one is."""
    if request.param == "blocking":
        yield fronts.Blocking()
        return
    loop = fronts.Loop()
    yield fronts.Asyncio(loop)
    loop.close()
    assert loop.faults == []


@pytest.fixture(autouse=True)
def faults():
    """Exceptions that nobody could catch. A test that expects some clears them."""
    records, handler = [], logging.Handler()
    handler.emit = records.append
    logging.getLogger("iwarp.fault").addHandler(handler)
    yield records
    logging.getLogger("iwarp.fault").removeHandler(handler)
    assert [logging.Formatter().format(record) for record in records] == []


@pytest.fixture
def rig(api):
    with contextlib.ExitStack() as stack:
        yield Rig(api, stack)
