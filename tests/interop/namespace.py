"""A private network namespace, which this process visits for the length of a test."""

import ctypes
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from iwarp._blocking.service import service

_CLONE_NEWNET = 0x40000000

# Put before a command, so that it dies with pytest, however that ends.
TIED = ["setpriv", "--pdeathsig", "KILL"]


def _libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _create():
    _libc("unshare", _CLONE_NEWNET)
    return _current()


def _move(fd):
    """A namespace is a thread's own, and iwarp's service thread opens sockets too."""
    moved = Future()

    def follow():
        try:
            moved.set_result(_libc("setns", fd, _CLONE_NEWNET))
        except OSError as error:
            moved.set_exception(error)

    service().call_later(0, follow)
    _libc("setns", fd, _CLONE_NEWNET)
    moved.result(timeout=30)


class Namespace:
    """It has no name, so it is gone when this process and its children are."""

    def __init__(self):
        with ThreadPoolExecutor(1) as thread:
            self._fd = thread.submit(_create).result()

    @contextmanager
    def entered(self):
        home = _current()
        try:
            _move(self._fd)
            yield
        finally:
            _move(home)
            os.close(home)

    def close(self):
        os.close(self._fd)
