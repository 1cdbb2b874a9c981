"""The guest's network is this process's only for the length of a test."""

import os
import socket
from concurrent.futures import Future

from iwarp._blocking.service import service
from tests.interop.machine import TAP


def network():
    return os.readlink("/proc/thread-self/ns/net")


def networks():
    """Of the two threads that open iwarp's sockets."""
    found = Future()
    service().call_later(0, lambda: found.set_result(network()))
    return {network(), found.result(timeout=30)}


def test_both_threads_enter_the_namespace_and_leave_it(emulated):
    home = networks()
    with emulated.namespace.entered():
        away = networks()
        assert {"lo", TAP} <= {name for _, name in socket.if_nameindex()}
    assert (len(home), len(away)) == (1, 1)
    assert networks() == home != away
