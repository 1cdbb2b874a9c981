import array
import ctypes
import itertools
import mmap

import numpy as np
import pytest

import iwarp
from iwarp import ProtectionDomain, RemoteBuffer, rdmap
from iwarp.ddp import _stags


@pytest.mark.rfc(5040, "8.1.1")
def test_stags_are_spread_over_their_whole_range():
    """RFC 5040 section 8.1.1, rule 8"""
    with ProtectionDomain() as pd:
        stags = [pd.register(b"").stag for _ in range(2000)]
    assert len({b - a for a, b in itertools.pairwise(stags)}) > 1990
    for bit in range(32):
        assert 800 < sum(stag >> bit & 1 for stag in stags) < 1200


def test_an_stag_is_not_drawn_while_live_or_lately_retired(monkeypatch):
    with ProtectionDomain() as pd:
        live, retired = pd.register(b""), pd.register(b"")
        retired.close()
        draws = iter([live.stag, retired.stag, 0x7E57])
        monkeypatch.setattr(_stags, "random_stag", lambda: next(draws))
        assert pd.register(b"").stag == 0x7E57


@pytest.mark.parametrize(
    ("buffer", "size"),
    [
        (bytearray(5), 5),
        (array.array("d", [1, 2]), 16),
        (np.zeros((3, 4), ">u2"), 24),
        (np.zeros(2, [("Odd", "i4"), ("b", "c16")]), 40),
        (np.zeros((0, 3)), 0),
        (np.array(1.5), 8),
        ((ctypes.c_int32 * 3)(), 12),
        (mmap.mmap(-1, 4096), 4096),
    ],
)
def test_lengths_count_octets(buffer, size):
    with ProtectionDomain() as pd:
        region = pd.register(buffer, remote_write=True, offset=2**40)
        assert region.remote == RemoteBuffer(region.stag, 2**40, size)


@pytest.mark.rfc(5042, "7.3")
@pytest.mark.parametrize(
    ("buffer", "error", "words"),
    [
        (np.array([None, 1]), TypeError, "object pointers"),
        (np.zeros(2, [("a", "i8"), ("b", "O")]), TypeError, "object pointers"),
        (memoryview(np.array([None, 1])).cast("B"), TypeError, "object pointers"),
        ((ctypes.py_object * 2)(), TypeError, "object pointers"),
        ("text", TypeError, "not str"),
        (b"read-only", TypeError, "writable"),
        (np.zeros((3, 4)).T, ValueError, "contiguous"),
        (memoryview(bytearray(8))[::2], ValueError, "contiguous"),
    ],
)
def test_buffers_that_are_refused(buffer, error, words):
    with pytest.raises(error, match=words):
        ProtectionDomain().register(buffer, remote_write=True)


def test_a_region_must_end_within_64_bits():
    with pytest.raises(ValueError, match="offset"):
        ProtectionDomain().register(bytes(8), offset=2**64 - 7)


@pytest.mark.parametrize("closing", ["region", "domain"])
def test_a_buffer_is_pinned_until_the_close(closing):
    buffer, pd = bytearray(8), ProtectionDomain()
    region = pd.register(buffer, remote_read=True)
    window = region.window(2, 4, remote_read=True)
    with pytest.raises(BufferError):
        buffer.clear()
    for _ in range(2):
        (region if closing == "region" else pd).close()
    buffer.clear()
    assert (region.valid, window.valid) == (False, False)


def test_a_closed_domain_takes_nothing():
    with ProtectionDomain() as pd:
        pass
    with pytest.raises(ValueError, match="closed"):
        pd.register(b"")


def test_a_window_has_its_regions_offsets_and_an_stag_of_its_own():
    region = ProtectionDomain().register(bytearray(100), remote_read=True, offset=1000)
    with region.window(10, 20, remote_read=True) as window:
        assert window.remote == RemoteBuffer(window.stag, 1010, 20)
        assert window.stag != region.stag
    assert region.valid


@pytest.mark.rfc(5042, "7.3")
def test_a_window_grants_no_more_than_its_region():
    region = ProtectionDomain().register(bytearray(100), remote_read=True)
    with pytest.raises(ValueError, match="right"):
        region.window(0, 10, remote_write=True)
    with pytest.raises(ValueError, match="length"):
        region.window(95, 6)
    window = region.window(0, 10)
    region.invalidate()
    assert window.valid
    with pytest.raises(ValueError, match="invalidated"):
        region.window(0, 10)


def test_dead_windows_are_forgotten_but_not_their_live_ones():
    region = ProtectionDomain().register(bytearray(8), remote_read=True)
    outer = region.window(0, 8)
    inner = outer.window(0, 4)
    outer.invalidate()
    for _ in range(10):
        region.window(0, 8).invalidate()
    assert (len(region._entry.windows), inner.valid) == (1, True)
    region.close()
    assert (len(region._entry.windows), inner.valid) == (0, False)


def test_a_window_opens_only_on_a_region_of_its_own_domain_and_connection():
    pd = iwarp.ProtectionDomain()
    one, other = rdmap.Connection(pd=pd), rdmap.Connection(pd=pd)
    for region in other.register(bytes(8)), iwarp.ProtectionDomain().register(bytes(8)):
        with pytest.raises(ValueError, match="another protection domain or connection"):
            one.window(region, 0, 8)
    with pytest.raises(TypeError, match="not bytes"):
        one.window(bytes(8), 0, 8)


def test_a_region_shows_where_it_is_and_whether_it_is_valid():
    with iwarp.ProtectionDomain().register(bytes(8), offset=16) as region:
        where = f"RemoteBuffer(stag={region.stag:#010x}, offset=0x10, length=8)"
        assert repr(region) == f"<MemoryRegion {where}>"
    assert repr(region) == f"<MemoryRegion {where} invalid>"


def test_the_quarantine_of_stags_is_bounded(monkeypatch):
    draws = iter([1, 2, 3, 3, 2, 1])
    monkeypatch.setattr(_stags, "random_stag", lambda: next(draws))
    monkeypatch.setattr(_stags, "_QUARANTINE", 2)
    table = _stags.StagTable()
    for _ in range(3):
        table.retire(table.allocate({}))
    assert table.allocate({}) == 1


def test_a_chosen_stag_is_one_regions_at_a_time_in_each_domain():
    with ProtectionDomain() as pd, ProtectionDomain() as other:
        first = pd.register(b"", stag=7)
        assert (first.stag, other.register(b"", stag=7).stag) == (7, 7)
        with pytest.raises(ValueError, match="already in use"):
            pd.register(b"", stag=7)
        first.close()
        assert (pd.register(b"", stag=7).valid, first.valid) == (True, False)
