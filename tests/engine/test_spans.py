"""Regions that lie in a file, on both engines."""

import ctypes
import mmap
import os
import random
import sys
import tempfile

import pytest

import iwarp
from iwarp.ddp import FileSpan, _tagged

START, SIZE, OFFSET = 1000, 700_000, 1 << 40
ALL = {"remote_read": True, "remote_write": True, "remote_atomic": True}
BEFORE = random.Random(1).randbytes(START + SIZE + 1000)


@pytest.fixture
def pair(in_c):
    with iwarp.listen() as listener:
        client = iwarp.connect(*listener.address, wait=False, on_event=lambda event: None)
        server = listener.next_request(20).accept(markers=True)
    server.send(b"")
    client.recv(20)
    yield client, server
    for conn in (client, server):
        conn.disconnect(abrupt=True)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "memory").write_bytes(BEFORE)
    with open(tmp_path / "memory", "r+b", buffering=0) as opened:
        yield opened


def contents(file):
    return os.pread(file.fileno(), 2 * SIZE, 0)


@pytest.mark.parametrize(("at", "length"), [(0, SIZE), (5, 1), (7, 8), (SIZE - 9, 9)])
def test_reads_and_writes(pair, file, at, length):
    client, server = pair
    remote = server.register(FileSpan(file, START, SIZE), offset=OFFSET, **ALL).remote
    start, data = START + at, random.Random(2).randbytes(length)
    assert client.read(remote[at : at + length]) == BEFORE[start : start + length]
    client.write(data, remote[at:])
    client.flush()
    assert contents(file) == BEFORE[:start] + data + BEFORE[start + length :]


def test_atomics_through_a_window(pair, file):
    client, server = pair
    region = server.register(FileSpan(file, START, SIZE), offset=OFFSET, **ALL)
    remote = server.window(region, 16, 8, remote_atomic=True).remote
    first = int.from_bytes(BEFORE[START + 16 : START + 24], sys.byteorder)
    assert [client.cmp_swap(remote, old, 5) for old in (first + 1, first)] == [first, first]
    assert client.fetch_add(remote, 2) == 5
    seven = (7).to_bytes(8, sys.byteorder)
    assert contents(file) == BEFORE[: START + 16] + seven + BEFORE[START + 24 :]


def test_a_write_in_small_segments(in_c, file):
    def share(conn):
        conn.send(conn.register(FileSpan(file, START, SIZE), **ALL).remote.pack())
        conn.recv()

    with iwarp.serve(share) as server, iwarp.connect(*server.address, mulpdu=1000) as client:
        client.write(
            data := random.Random(3).randbytes(SIZE), iwarp.RemoteBuffer.unpack(client.recv().data)
        )
        client.flush()
    assert contents(file)[START : START + SIZE] == data


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_write_of_which_the_file_takes_only_part(pair):
    """Where a process's memory ends, /proc/PID/mem takes what it can."""
    client, server = pair
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    with tempfile.TemporaryFile() as empty, open("/proc/self/mem", "r+b", buffering=0) as own:
        libc, fixed = ctypes.CDLL(None), 0x10
        second = ctypes.c_void_p(start + mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
        libc.mmap(
            *second, mmap.PROT_READ, mmap.MAP_SHARED | fixed, empty.fileno(), ctypes.c_long(0)
        )
        region = server.register(FileSpan(own, start, len(memory)), **ALL)
        with pytest.raises(iwarp.Terminated, match="invalid STag"):
            client.write(b"x" * 100, region.remote[mmap.PAGESIZE - 50 :])
            client.flush()
        region.close()
    assert memory[mmap.PAGESIZE - 51 : mmap.PAGESIZE] == b"\0" + b"x" * 50


def test_an_atomic_with_no_extension(monkeypatch):
    monkeypatch.setattr(_tagged, "HAS_ENGINE", False)
    with iwarp.ProtectionDomain() as pd:
        stag = pd.register(memory := bytearray(16), remote_atomic=True).stag
        entry = _tagged.TaggedBuffers(pd).check(_tagged.ATOMIC, stag, 8, 8)
        assert [_tagged.modify(entry, 8, lambda word: word + 3) for _ in range(2)] == [0, 3]
    assert memory == bytes(8) + (6).to_bytes(8, sys.byteorder)


def test_its_bounds_hold(pair, file):
    client, server = pair
    stag = server.register(FileSpan(file, START, 10), **ALL).stag
    with pytest.raises(iwarp.Terminated, match="bounds"):
        client.write(bytes(11), iwarp.RemoteBuffer(stag, 0, 11))
        client.flush()
    assert (contents(file), "go 1 octets past its end" in str(server.error)) == (BEFORE, True)


USES = {
    "read": lambda conn, remote: conn.read(remote),
    "write": lambda conn, remote: (conn.write(bytes(remote.length), remote), conn.flush()),
    "atomic": lambda conn, remote: conn.fetch_add(remote, 1),
}


@pytest.mark.parametrize(
    ("use", "mode", "position"),
    [
        *(("read", "ab", 0), ("write", "rb", 0), ("atomic", "rb", 0), ("atomic", "ab", 0)),
        *(("read", "rb", len(BEFORE) - 4), ("atomic", "r+b", len(BEFORE) - 4)),
    ],
)
def test_a_file_that_fails_ends_the_connection(pair, file, use, mode, position):
    client, server = pair
    with open(file.name, mode) as failing:
        region = server.register(FileSpan(failing, position, 16), **ALL)
        with pytest.raises(iwarp.Terminated, match="invalid STag"):
            USES[use](client, region.remote)
        region.close()
    assert ("was withdrawn" in str(server.error), contents(file)) == (True, BEFORE)


@pytest.mark.parametrize(("position", "length"), [(-1, 0), (0, -1), (1, (1 << 63) - 1)])
def test_a_span_that_no_file_has(file, position, length):
    with pytest.raises(ValueError, match=r"position|length"):
        FileSpan(file, position, length)
