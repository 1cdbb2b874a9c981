"""The protocol of rdma-core's `rping`.

In each round the client names a source buffer, which the server Reads, and then a sink buffer, to
which the server Writes what it read. The server acknowledges each step with a Send.

No client reads what those two Sends hold, and the stock server leaves them zero. Ours names two
spare buffers in them, so that `iwarp check` has memory to try: one with every right, one with none.
"""

import itertools
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import iwarp

PORT = 7174
MAX_SIZE = 64 << 20  # the stock rping stops at 65,535
STACK_SIZE = 512 * 1024  # of a thread. The usual 8 MiB would soon use up a limited address space.
MAX_SEND = 1024  # every Send of the protocol has 16 octets

_DESCRIPTOR = struct.Struct(">QII")  # offset, STag, length
_SPARE_SIZE = 2048
_BASE = 0x1000  # so that there are offsets below a buffer too, as with the stock rping
_EVERY_RIGHT = {"remote_read": True, "remote_write": True, "remote_atomic": True}
_LETTERS = bytes(range(65, 123))


_large_rounds = threading.Semaphore(4)  # of more than a stock client's size, for all clients


class PingFailed(iwarp.Error):
    """The peer is no rping, or the data came back changed."""


def pattern(round: int, size: int) -> bytes:
    """What the stock client sends: a label, a ramp of letters, and a zero octet."""
    shift = round % len(_LETTERS)
    ramp = (_LETTERS[shift:] + _LETTERS[:shift]) * (size // len(_LETTERS) + 1)
    return (b"rdma-ping-%d: " % round + ramp)[: size - 1] + b"\0"


def _name(conn: iwarp.Connection, remote: iwarp.RemoteBuffer, timeout: float) -> None:
    conn.send(_DESCRIPTOR.pack(remote.offset, remote.stag, remote.length), timeout=timeout)


def _advertise(conn: iwarp.Connection, remote: iwarp.RemoteBuffer, timeout: float) -> None:
    _name(conn, remote, timeout)
    _receive(conn, timeout)


def _receive(conn: iwarp.Connection, timeout: float | None) -> bytes:
    while (message := conn.recv(timeout)).immediate is not None:
        pass  # no part of the protocol, but `iwarp check` sends it
    data = message.data
    if len(data) != _DESCRIPTOR.size:
        raise PingFailed(f"the peer is no rping: it sent {len(data)} octets in place of 16")
    return data


def _receive_buffer(conn: iwarp.Connection, timeout: float | None) -> iwarp.RemoteBuffer:
    offset, stag, length = _DESCRIPTOR.unpack(_receive(conn, timeout))
    if length > MAX_SIZE or offset + length >> 64:
        raise PingFailed(f"the client's buffer of {length} octets at {offset:#x} is too large")
    return iwarp.RemoteBuffer(stag, offset, length)


def client_rounds(conn: iwarp.Connection, size: int, timeout: float) -> Iterator[None]:
    """Yields after each round whose data came back unchanged."""
    source, sink = bytearray(size), bytearray(size)
    readable = conn.register(source, remote_read=True).remote
    writable = conn.register(sink, offset=_BASE, **_EVERY_RIGHT).remote
    for round in itertools.count():
        source[:] = pattern(round, size)
        sink[:] = b"\xff" * size  # no octet of a pattern, so one that is not written shows
        _advertise(conn, readable, timeout)
        _advertise(conn, writable, timeout)
        if sink != source:
            first = next(at for at in range(size) if sink[at] != source[at])
            raise PingFailed(f"the data came back changed, first at octet {first} of {size}")
        yield


@contextmanager
def _room_for(size: int, timeout: float) -> Iterator[None]:
    if (large := size > 0xFFFF) and not _large_rounds.acquire(timeout=min(timeout, 86400)):
        raise PingFailed("other clients' large rounds have taken all the memory that is allowed")
    try:
        yield
    finally:
        if large:
            _large_rounds.release()


def _echo(
    conn: iwarp.Connection, source: iwarp.RemoteBuffer, spare: iwarp.RemoteBuffer, timeout: float
) -> None:
    text, zero, _ = conn.read(source, timeout=timeout).partition(b"\0")
    _name(conn, spare, timeout)
    sink = _receive_buffer(conn, timeout)
    if len(text + zero) > sink.length:
        raise PingFailed(f"the client's sink of {sink.length} octets is less than its source")
    conn.write(text + zero, sink, timeout=timeout)


def server_rounds(conn: iwarp.Connection, timeout: float) -> Iterator[int]:
    """Yields each round's size. Ends when the client closes between rounds."""
    spare = conn.register(bytearray(_SPARE_SIZE), offset=_BASE, **_EVERY_RIGHT).remote
    closed = conn.register(bytearray(8)).remote
    for round in itertools.count():
        try:
            source = _receive_buffer(conn, None if round else timeout)
        except iwarp.Closed:
            return
        if not conn.negotiated.ord:
            raise PingFailed("rping needs a Read, and the ORD agreed with this client is 0")
        with _room_for(source.length, timeout):
            _echo(conn, source, spare, timeout)
        _name(conn, closed, timeout)
        yield source.length
