import gc
import importlib
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, find, settings, strategies

# Seeded, so that a run can be repeated. HYPOTHESIS_PROFILE=deep searches afresh, and for longer.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, **_COMMON)
settings.register_profile("deep", derandomize=False, max_examples=3000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also install into clean environments")
    parser.addoption("--python-engine", action="store_true", help="never use the C engine")
    parser.addoption("--limits", action="store_true", help="also fill each limit at its default")
    parser.addoption("--verbs", action="store_true", help="run rdma-core's programs on our device")
    add = parser.getgroup("siw", "tests against Linux siw").addoption
    add("--siw", action="store_true", help="run them in an emulated guest")
    add("--siw-ssh", metavar="COMMAND", help="run them on a real machine: 'ssh root@HOST'")
    add(
        "--siw-address",
        action="append",
        default=[],
        metavar="IP",
        help="that machine's address on siw's link, once each for IPv4 and IPv6"
        " (default: the one that ssh reaches)",
    )


def share_bytecode(config):
    """Hundreds of tests start a Python. With no cache, each would compile all that it imports."""
    folder = tempfile.TemporaryDirectory(prefix="iwarp-bytecode-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["PYTHONPYCACHEPREFIX"] = folder.name
    del os.environ["PYTHONDONTWRITEBYTECODE"]


def pytest_configure(config):
    if "PYTHONDONTWRITEBYTECODE" in os.environ:  # as it is in many containers
        share_bytecode(config)
    # A background job inherits SIGINT as ignored, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)  # likewise under nohup
    if config.getoption("--python-engine"):
        importlib.import_module("iwarp._endpoint.transport.transport").USES_C = False
    config.addinivalue_line("markers", "matrix(group, row, role=): a case of the siw matrix")
    if config.getoption("--siw") and config.getoption("--siw-ssh"):
        raise pytest.UsageError("give --siw or --siw-ssh, not both")
    if config.getoption("--siw-address") and not config.getoption("--siw-ssh"):
        raise pytest.UsageError("--siw-address needs --siw-ssh")
    if config.getoption("numprocesses") and (
        config.getoption("--siw") or config.getoption("--siw-ssh")
    ):
        raise pytest.UsageError("the siw tests share one machine, so run them without -n")


@pytest.fixture(scope="session")
def with_verbs(pytestconfig):
    if not pytestconfig.getoption("--verbs"):
        pytest.skip("needs --verbs, and the packages that .ci/run installs")


@pytest.fixture(scope="session")
def runner(with_verbs):
    """Starts `iwarp run`. pytest's own folders are private to the user who runs it."""
    with tempfile.TemporaryDirectory(prefix="iwarp-device-") as folder:
        yield importlib.import_module("tests.device.runner").Runner(Path(folder))


def pytest_runtest_setup(item):
    if item.path.parent.name == "limits" and not item.config.getoption("--limits"):
        pytest.skip("needs --limits, since it is slow")


def pytest_collection_finish():
    # The modules and the test items live to the end, so later collections need not walk them.
    # Hypothesis goes first, since it checks who refers to its generator, which a freeze would hide.
    find(strategies.none(), lambda nothing: True)
    gc.collect()
    gc.freeze()
