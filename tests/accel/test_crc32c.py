import array
import mmap
import random

import numpy as np
import pytest

from iwarp.accel import _python
from tests import wire

DATA = random.Random(5044).randbytes(200_000)
# Where a kernel changes its method: three lanes, folding, their longest blocks, and the GIL.
THRESHOLDS = [144, 896, 24 * 1024, 170 * 224, 170 * 224 + 896, 2 * 170 * 224, 128 * 1024]


@pytest.mark.rfc(5044, "4.4")
@pytest.mark.parametrize("vector", wire.vectors("crc32c"), ids=lambda v: v.get("name", "check"))
def test_vectors(backend, vector):
    crc = backend.crc32c(bytes.fromhex(vector["crc_input_hex"]))
    assert crc.to_bytes(4, "little").hex() == vector["computed_crc_wire_hex"]


def test_every_short_length(backend):
    for size in range(300 if backend is _python else 2600):
        assert backend.crc32c(DATA[:size]) == wire.crc32c(DATA[:size]), size


@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_every_alignment_around_each_threshold(backend, threshold):
    slow = backend is _python
    for start in range(1 if slow else 64):
        for size in [threshold] if slow else range(threshold - 9, threshold + 10):
            piece = memoryview(DATA)[start : start + size]
            assert backend.crc32c(piece) == wire.crc32c(bytes(piece)), (start, size)


def test_continues_from_a_value(backend):
    whole = wire.crc32c(DATA[:5000])
    for cut in (0, 1, 7, 150, 1000, 4999, 5000):
        first = backend.crc32c(data=DATA[:cut])
        assert backend.crc32c(DATA[cut:5000], first) == whole
        assert backend.crc32c(DATA[cut:5000], value=first) == whole


def test_takes_any_contiguous_buffer(backend):
    expected = wire.crc32c(DATA[:64])
    with mmap.mmap(-1, 64) as mapped:
        mapped.write(DATA[:64])
        matrix = np.frombuffer(DATA[:64], np.float32).reshape(4, 4)
        for buffer in (bytearray(DATA[:64]), array.array("I", DATA[:64]), matrix, mapped):
            assert backend.crc32c(buffer) == expected


@pytest.mark.parametrize(
    ("args", "kwargs", "error"),
    [
        (("text",), {}, TypeError),
        ((), {}, TypeError),
        ((), {"value": 1}, TypeError),
        ((b"", 1, 2), {}, TypeError),
        ((b"",), {"data": b""}, TypeError),
        ((b"",), {"seed": 1}, TypeError),
        ((b"", 1.5), {}, TypeError),
        ((b"", -1), {}, ValueError),
        ((b"", 1 << 32), {}, ValueError),
        ((b"", 1 << 80), {}, ValueError),
        ((memoryview(b"abcd")[::2],), {}, BufferError),
    ],
)
def test_wrong_calls(backend, args, kwargs, error):
    with pytest.raises(error):
        backend.crc32c(*args, **kwargs)
