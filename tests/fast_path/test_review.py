"""Faults that a review found."""

import ctypes
import signal
import sys
import threading
import time

import pytest

from tests import wire
from tests.peer import wait_until

pytestmark = pytest.mark.parametrize("api", ["blocking"], indirect=True)


def test_a_waiting_recv_wakes_after_another_thread_took_a_send(rig):
    conn, peer = rig.against_model()
    got = []
    waiter = threading.Thread(target=lambda: got.append(conn.recv(5)))
    waiter.start()
    wait_until(lambda: conn._poller._leader)
    time.sleep(0.05)
    libc, before = ctypes.PyDLL(None), sys.getswitchinterval()  # its calls keep the GIL
    first = wire.fpdu(wire.send(1))
    sys.setswitchinterval(1000)
    try:
        libc.write(peer.sock.fileno(), first, len(first))
        libc.usleep(50_000)  # as if this thread were computing
        conn.recv(1)
    finally:
        sys.setswitchinterval(before)
    time.sleep(0.05)
    start = time.monotonic()
    peer.raw(wire.fpdu(wire.send(2)))
    waiter.join()
    assert got
    assert time.monotonic() - start < 0.04  # with no news, only the end of a slice wakes it


def test_ctrl_c_interrupts_a_busy_poll(rig):
    conn, _ = rig.against_model(busy_poll=2)
    main = threading.main_thread().ident
    threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGUSR1)).start()
    before, start = signal.signal(signal.SIGUSR1, signal.default_int_handler), time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            conn.recv(5)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert time.monotonic() - start < 1
