"""The extension's references, error paths, and behaviour when its input changes under it."""

import gc
import sys
import threading
import tracemalloc
from array import array

import pytest

from tests import wire

native = pytest.importorskip("iwarp.accel._native")

SEND = wire.fpdu(wire.send(1, bytes(100)))


class Undecided:
    def __bool__(self):
        raise ValueError("neither")


def calls():
    """Sound arguments for each function, with buffers that can tell if they are left pinned."""
    data, header = bytearray(SEND), wire.send(0)
    return {
        "crc32c": [data, 70000],
        "frame": [header, data, 1000, 500, True],
        "scan": [data, 0, len(data), None, True],
        "place": [data, 0, len(data), None, bytearray(50), 3],
        "gather": [data, 0, len(data), None, 100],
    }


def variations(sound):
    """The sound call, then each argument replaced by each awkward one, then the wrong number."""
    awkward = None, -1, 1, 101, 2**40, 2**70, "text", b"short", Undecided()
    yield sound
    for index in range(len(sound)):
        for value in (*awkward, memoryview(bytearray(200))[::2]):
            yield [*sound[:index], value, *sound[index + 1 :]]
    yield from ([], [*sound, 0])


@pytest.mark.parametrize("name", calls())
def test_no_call_keeps_a_reference_a_pin_or_memory(name):
    function, sound = getattr(native, name), calls()[name]
    every = list(variations(sound))
    objects = [each for call in every for each in call if not isinstance(each, int | None)]

    def call_all():
        refused = 0
        for arguments in every:
            try:
                function(*arguments)
            except (TypeError, ValueError, OverflowError, BufferError):
                refused += 1
        return refused

    assert 0 < call_all() < len(every)
    gc.collect()  # or what it takes to clear up after earlier tests would be counted
    references = list(map(sys.getrefcount, objects))
    tracemalloc.start()
    try:
        for _ in range(200):
            call_all()
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, __file__)])
    finally:
        tracemalloc.stop()
    assert len(ours.traces) < 100  # a leak in any one call would leave 200
    assert list(map(sys.getrefcount, objects)) == references
    for each in sound:
        if isinstance(each, bytearray):
            each.clear()


@pytest.mark.parametrize("name", [*calls(), "kernels"])
def test_a_lack_of_memory_at_any_allocation_is_a_memory_error(name):
    testing = pytest.importorskip("_testcapi")
    function, arguments = getattr(native, name), tuple(calls().get(name, ()))
    expected, failures = function(*arguments), 0
    for failing in range(8):
        try:
            testing.set_nomemory(failing, failing + 1)
            try:
                result = function(*arguments)
            finally:
                testing.remove_mem_hooks()
        except MemoryError:
            failures += 1
        else:
            assert result == expected
    assert failures or name in ("place", "scan")  # small numbers and tuples need no allocation
    for each in arguments:
        if isinstance(each, bytearray):
            each.clear()


def test_gather_refuses_a_size_before_it_allocates_it(backend):
    with pytest.raises(ValueError, match="less than that"):
        backend.gather(SEND, 0, len(SEND), None, sys.maxsize)


def test_crc32c_takes_each_keyword_once():
    assert native.crc32c(value=0, data=b"123456789") == 0xE3069283
    with pytest.raises(TypeError, match="the call is"):
        native.crc32c(b"", 0, value=0)


def test_only_a_kernel_of_this_cpu_can_be_used():
    with pytest.raises(ValueError, match="no CRC kernel 'abacus'"):
        native.use("abacus")
    with pytest.raises(TypeError, match="string"):
        native.use(1)


@pytest.mark.parametrize("phase", [None, 0])
def test_input_that_another_thread_changes_keeps_the_loops_in_bounds(phase):
    """The lengths change while the GIL is released. ASan would see a stray read."""
    one, other = (
        native.frame(wire.write(7, 0), bytes(400_000), room, phase, False)[:400_000]
        for room in (100, 65_000)
    )
    data, done = memoryview(array("B", [0]) * len(one)), threading.Event()
    block = bytearray(b"\xee" * 300_032)

    def change():
        while not done.is_set():
            for version in one, b"\xff" * len(one), other:
                data[:] = version

    thread, interval = threading.Thread(target=change), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(200):
            _, end, _, length, _ = native.scan(data, 0, len(data), phase, False)
            assert length <= end <= len(data)
            assert native.place(data, 0, len(data), phase, memoryview(block)[16:-16], 0) <= 300_000
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert block[:16] == block[-16:] == b"\xee" * 16
