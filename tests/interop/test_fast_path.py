"""`iwarp ping` and `iwarp perf` leave next to nothing of their talk with siw to Python."""

import re
import subprocess
import sys

import pytest

from iwarp._endpoint.transport import fast_path
from tests.interop import matrix
from tests.interop.namespace import TIED

LOGGING = """
import logging, sys
from iwarp._cli import main
logging.basicConfig(level=logging.DEBUG)
sys.exit(main())
"""


@matrix.tools("`rping` and the three `ib_*_bw`, on the fast path", role="initiator")
@pytest.mark.parametrize("op", ["ping", "write", "read", "send"])
def test_the_fast_path_carries_the_traffic(siw, op):
    if not fast_path.ENABLED:
        pytest.skip("there is no fast path here")
    siw.use_ip(4)
    port = siw.new_port()
    stock = f"rping -s -a {siw.address} -S" if op == "ping" else f"ib_{op}_bw -R -F -n 600 -s"
    server = siw.serve(f"{stock} 3001 -p {port}", port)
    ours = ["ping"] if op == "ping" else ["perf", op]
    ours += [f"{siw.address}:{port}", "--size=3001", "--count=600", "--json"]
    command = [*TIED, sys.executable, "-c", LOGGING, *ours]
    log = subprocess.run(command, capture_output=True, text=True, check=True, timeout=100).stderr
    server.finish()
    shares = re.findall(r"the fast path carried (\d+) of (\d+) FPDUs", log)
    carried, total = max((int(carried), int(total)) for carried, total in shares)
    assert carried >= 0.9 * total >= 500
