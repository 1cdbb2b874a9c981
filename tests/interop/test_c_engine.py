"""`iwarp ping` and `iwarp perf` talk to siw through the C engine."""

import subprocess
import sys

import pytest

from iwarp._endpoint.transport import transport
from tests.interop import matrix
from tests.interop.namespace import TIED

LOGGING = """
import logging, sys
from iwarp._cli import main
logging.basicConfig(level=logging.DEBUG)
sys.exit(main())
"""


@matrix.tools("`rping` and the three `ib_*_bw`, on the C engine", role="initiator")
@pytest.mark.parametrize("op", ["ping", "write", "read", "send"])
def test_the_c_engine_carries_the_traffic(siw, op):
    if not transport.USES_C:
        pytest.skip("there is no C engine here")
    siw.use_ip(4)
    port = siw.new_port()
    stock = f"rping -s -a {siw.address} -S" if op == "ping" else f"ib_{op}_bw -R -F -n 600 -s"
    server = siw.serve(f"{stock} 3001 -p {port}", port)
    ours = ["ping"] if op == "ping" else ["perf", op]
    ours += [f"{siw.address}:{port}", "--size=3001", "--count=600", "--json"]
    command = [*TIED, sys.executable, "-c", LOGGING, *ours]
    log = subprocess.run(command, capture_output=True, text=True, check=True, timeout=100).stderr
    server.finish()
    assert "its engine is NativeEngine" in log
    assert "PythonEngine" not in log
