"""rdma-core's own test suite, as Debian's python3-pyverbs has it, with no change."""

import gzip
import re
from pathlib import Path

import pytest

SUITE = Path("/usr/share/doc/rdma-core/tests")
FAILURES = {
    "test_qp_ex_rc_atomic_write": "iWARP has no Atomic Write, and the provider does not ask",
    "test_rdmacm_async_udp_traffic": "it needs datagrams, and does not skip at EOPNOTSUPP",
    "test_rdmacm_async_traffic_external_qp": "it waits for CONNECT_RESPONSE, which iWARP lacks",
    "test_imported_rc_ex_rdma_write": "ibv_import_device needs the kernel's ioctl interface",
}


@pytest.mark.timeout(300)
def test_the_suite(runner):
    (folder := runner.folder / "pyverbs" / "tests").mkdir(parents=True)
    for file in SUITE.iterdir():
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        (folder / file.name.removesuffix(".gz")).write_bytes(data)
    report = runner.run("/usr/bin/python3", folder / "run_tests.py").stderr
    failed = re.findall(r"^(?:ERROR|FAIL): (\w+)", report, re.M)
    assert sorted(failed) == sorted(FAILURES), report
    [ran], [skipped] = re.findall(r"^Ran (\d+)", report, re.M), re.findall(r"skipped=(\d+)", report)
    assert int(ran) - int(skipped) - len(failed) >= 60
    assert "iwarp/_device" not in report  # as a traceback of the supervisor's would have
