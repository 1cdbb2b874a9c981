from contextlib import ExitStack, closing

import pytest

from tests.interop import machine, matrix
from tests.interop.guest import Guest
from tests.interop.remote import Remote, Unfit


def pytest_itemcollected(item):
    # The first test's fixtures may build a kernel module. They have time limits of their own.
    if "siw_machine" in item.fixturenames and not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(timeout=120, func_only=True))


def pytest_runtest_setup(item):
    wanted = item.config.getoption("--siw") or item.config.getoption("--siw-ssh")
    if "siw_machine" in item.fixturenames and not wanted:
        pytest.skip("needs --siw, which boots Linux siw in a guest (Debian 12, as root)")


def pytest_collection_finish(session):
    session.config.stash[matrix.PLACES] = matrix.places(session.items)


def pytest_terminal_summary(terminalreporter, config):
    places = config.stash.get(matrix.PLACES, None)
    if places and (config.getoption("--siw") or config.getoption("--siw-ssh")):
        terminalreporter.section("the siw matrix")
        for line in matrix.table(places, matrix.verdicts(terminalreporter.stats)):
            terminalreporter.line(line)


@pytest.fixture(scope="session")
def siw_machine(pytestconfig, tmp_path_factory):
    if ssh := pytestconfig.getoption("--siw-ssh"):
        starting = Remote(ssh).prepared(pytestconfig.getoption("--siw-address"))
    else:
        starting = machine.emulated(tmp_path_factory.mktemp("siw"))
    with ExitStack() as stack:
        try:
            started = stack.enter_context(starting)
        except Unfit as error:
            pytest.exit(f"--siw-ssh: {error}", pytest.ExitCode.USAGE_ERROR)
        with started.entered():
            started.kernel_log()  # what came before us
        yield started


@pytest.fixture
def emulated(siw_machine):
    """The machine, for a test that needs the emulated guest's link or namespace."""
    if not isinstance(siw_machine, machine.Emulated):
        pytest.skip("needs the emulated guest's own network")
    return siw_machine


@pytest.fixture
def siw(siw_machine, request):
    """The machine, with stock settings. If emulated, it is the only network for this test."""
    if siw_machine.broken_by:  # or each later test would wait out its timeouts
        pytest.fail(f"the guest was broken by {siw_machine.broken_by}", pytrace=False)
    with siw_machine.entered(), closing(Guest(siw_machine)) as guest:
        yield guest
        siw_machine.broken_by = request.node.name
        crash = siw_machine.crash()
        assert not crash, f"the guest's kernel crashed:\n{crash}"
        guest.restore()
        unexpected = guest.kernel_log()
        if not any("Oops:" in line for line in unexpected):
            siw_machine.broken_by = None
    assert not unexpected, "the guest's kernel logged:\n" + "\n".join(unexpected)
