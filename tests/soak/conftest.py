import os

import pytest

from tests.programs import require
from tests.soak import hosts


@pytest.fixture
def namespaces():
    for name in hosts.PROGRAMS:
        require(name)
    if os.getuid():
        pytest.skip("network namespaces need root")
