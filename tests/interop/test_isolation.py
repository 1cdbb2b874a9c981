"""The guest's network is this process's only for the length of a test."""

import os
import socket
import threading

from iwarp._blocking.service import service
from tests.interop.machine import TAP


def networks():
    """Of the two threads that open iwarp's sockets."""
    service()
    threads = [each for each in threading.enumerate() if each.name == "iwarp-service"]
    tasks = [each.native_id for each in (threading.current_thread(), *threads)]
    return {os.readlink(f"/proc/self/task/{task}/ns/net") for task in tasks}


def test_both_threads_enter_the_namespace_and_leave_it(siw_machine):
    home = networks()
    with siw_machine.namespace.entered():
        away = networks()
        assert {"lo", TAP} <= {name for _, name in socket.if_nameindex()}
    assert (len(home), len(away)) == (1, 1)
    assert networks() == home != away
