"""Ways to make an allocation or a system call fail, or a copy wait."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import itertools
import os
import signal
import sys
import traceback
import warnings

import pytest

from iwarp.accel._backend import native


class Plan:
    """The extension's calls of one kind, as tests/fuzz/failures.c sees them."""

    def __init__(self, name):
        self._library = ctypes.PyDLL(native.__file__)
        self._plan = getattr(self._library, f"{name}_plan")
        self._library.set_plan.restype = self._library.count_calls.restype = ctypes.c_long
        self._first = self._library.count_calls(self._plan)

    def set(self, skipped, count, code):
        numbers = map(ctypes.c_long, (skipped, count, code))
        self._first = self._library.set_plan(self._plan, *numbers) + skipped

    def end(self):
        self._library.set_plan(self._plan, *[ctypes.c_long(0)] * 3)

    @property
    def reached(self):
        """How many calls there have been since those that were skipped."""
        return max(0, self._library.count_calls(self._plan) - self._first)


@contextlib.contextmanager
def failing(name, code, *, skipped=0, count=1 << 30):
    (plan := Plan(name)).set(skipped, count, code)
    try:
        yield plan
    finally:
        plan.end()


def held_up(name):
    """The next such call waits until the block ends."""
    return failing(name, 0, count=1)


_testcapi = importlib.util.find_spec("_testcapi") and importlib.import_module("_testcapi")
needs_testcapi = pytest.mark.skipif(not _testcapi, reason="this Python lacks _testcapi")
instrumented = pytest.mark.skipif(
    not (native.__file__.endswith(".so") and hasattr(ctypes.PyDLL(native.__file__), "set_plan")),
    reason="it needs an instrumented build (docs/fuzzing.md)",
)


def short_of_memory(point, call, *arguments):
    """Makes the call with one of Python's allocations failing. Use it only in a `forked` test."""
    gc.collect()  # which empties the free lists
    # CPython needs such a tuple to leave a `with` block. If it had none, a lock would stay held.
    spare = [(n, n, n) for n in range(8)]
    del spare
    _testcapi.set_nomemory(point, point + 1)
    try:
        return call(*arguments)
    finally:
        _testcapi.remove_mem_hooks()


def persist(call, *arguments, failures):
    """Repeats the call while each of its allocations fails in turn, and counts the failures."""
    for point in itertools.count():
        try:
            return short_of_memory(point, call, *arguments)
        except MemoryError:
            failures.append(point)


def leave(status):
    """Ends a forked child as `os._exit` does, but lets gcov write its counts."""
    ctypes.PyDLL(None).exit(status)


def forked(test):
    """Runs a test in a child, which has no other thread and no progress thread yet."""

    @functools.wraps(test)
    def parent(*arguments, **keywords):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child:
            assert os.waitpid(child, 0)[1] == 0, "the child failed, as its standard error shows"
            return
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(100)
            sys.settrace(None)  # or coverage.py would be the one to run out of memory
            gc.freeze()
            test(*arguments, **keywords)
            status = 0
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            leave(status)

    return pytest.mark.forked_child(parent)
