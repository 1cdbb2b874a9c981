"""`iwarp perf` against a model of `ib_read_lat -R`, with each size that its records have had."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp as library
from tests.cli.commands import iwarp, listening, records

sizes = pytest.mark.parametrize("size", [56, 64])
OPENING = b"6.28".ljust(16, b"\0"), (4096).to_bytes(4), (64).to_bytes(4), b"3\0"


def model(control, connect_data, size, *, client):
    """Returns the lengths of our records. Like perftest, it has room for one of its own."""
    lengths = []

    def exchange(data):
        if client:
            control.send(data)
        theirs = control.recv(20).data
        if not client:
            control.send(data)
        return theirs

    def record(remote):
        theirs = exchange(struct.pack(">16xI4xQ", remote.stag, remote.offset).ljust(size, b"\xee"))
        lengths.append(len(theirs))
        return library.RemoteBuffer(*struct.unpack_from(">16xI4xQ", theirs), 2)

    for data in OPENING:
        exchange(data)
    record(nothing := library.RemoteBuffer(0, 0, 0))
    with connect_data() as data:
        record(nothing)
        ours = data.register(bytes(4096), remote_read=True, offset=0x7000).remote
        for _ in range(4):
            theirs = record(ours)
        if client:
            assert len(data.read(theirs)) == 2
        record(ours)
    return lengths


@sizes
def test_as_its_server(size):
    with listening("perf", "read", "--latency", "--listen", "0") as server:
        address = "127.0.0.1", int(server.where.split(":")[1])
        with library.connect(*address, max_message=size) as control:
            lengths = model(control, lambda: library.connect(*address), size, client=True)
    assert lengths == [size] * 7


@sizes
def test_as_its_client(size):
    def serve():
        with listener.next_request(20).accept(max_message=size) as control:
            return model(control, lambda: listener.next_request(20).accept(), size, client=False)

    with library.listen() as listener, ThreadPoolExecutor() as pool:
        serving, where = pool.submit(serve), "{}:{}".format(*listener.address)
        done = iwarp("perf", "read", where, "--latency", "--count", 5, "--json")
    assert (done.returncode, done.stderr, records(done.stdout)[-1]["count"]) == (0, "", 5)
    assert serving.result() == [56] + [size] * 6
