from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.interop import machine
from tests.interop.guest import Guest
from tests.interop.namespace import Namespace


def pytest_itemcollected(item):
    # The first test's fixtures may build a kernel module. They have time limits of their own.
    if "siw_machine" in item.fixturenames:
        item.add_marker(pytest.mark.timeout(timeout=120, func_only=True))


def pytest_runtest_setup(item):
    if "siw_machine" in item.fixturenames and not item.config.getoption("--siw"):
        pytest.skip("needs --siw, which boots Linux siw in a guest (Debian 12, as root)")


@pytest.fixture(scope="session")
def siw_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siw")
    machine.build(folder)
    with closing(Namespace()) as namespace, machine.booted(namespace, folder) as console:
        with namespace.entered():
            Guest().kernel_log()  # the boot's
        yield SimpleNamespace(namespace=namespace, console=console, broken_by=None)


@pytest.fixture
def siw(siw_machine, request):
    """The guest, with stock settings. For this test, the guest is the only network there is."""
    if siw_machine.broken_by:  # or each later test would wait out its timeouts
        pytest.fail(f"the guest was broken by {siw_machine.broken_by}", pytrace=False)
    seen = siw_machine.console.stat().st_size
    with siw_machine.namespace.entered(), closing(Guest()) as guest:
        yield guest
        siw_machine.broken_by = request.node.name
        console = siw_machine.console.read_bytes()[seen:].decode(errors="replace")
        assert "Oops:" not in console, f"the guest's kernel crashed:\n{console}"
        guest.restore()
        unexpected = guest.kernel_log()
        if not any("Oops:" in line for line in unexpected):
            siw_machine.broken_by = None
    assert not unexpected, "the guest's kernel logged:\n" + "\n".join(unexpected)
