from contextlib import closing

import pytest

from tests.interop import machine
from tests.interop.guest import Guest
from tests.interop.namespace import Namespace


def pytest_itemcollected(item):
    if "siw" not in item.fixturenames:
        return
    if not item.config.getoption("--siw"):
        reason = "needs --siw, which boots Linux siw in a guest (Debian 12, as root)"
        item.add_marker(pytest.mark.skip(reason=reason))
    # The first test's fixtures may build a kernel module. They have time limits of their own.
    item.add_marker(pytest.mark.timeout(func_only=True, timeout=120))


@pytest.fixture(scope="session")
def siw_machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siw")
    machine.build(folder)
    with closing(Namespace()) as namespace, machine.booted(namespace, folder) as console:
        with namespace.entered():
            Guest().kernel_log()  # the boot's
        yield namespace, console


@pytest.fixture
def siw(siw_machine):
    """The guest, with stock settings. For this test, the guest is the only network there is."""
    namespace, console = siw_machine
    seen = console.stat().st_size
    with namespace.entered():
        guest = Guest()
        yield guest
        try:
            guest.restore()
            unexpected = guest.kernel_log()
        finally:  # a kernel that has crashed says why only here
            print(console.read_bytes()[seen:].decode(errors="replace"), end="")
    assert not unexpected, "the guest's kernel logged:\n" + "\n".join(unexpected)
