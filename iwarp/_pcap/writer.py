"""The option `pcap`: an endpoint's own traffic, written down as it passes through its socket.

The octets, their order and their times are real. The TCP and IP around them are made up, with
one startup frame or FPDU in each packet, since only so does Wireshark decode them all.
"""

import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import iwarp._log as log
import iwarp._pcap_format as pcap_format
import iwarp._sockets as sockets
from iwarp._addresses import Address
from iwarp._forks import after_fork
from iwarp._locks import RLock
from iwarp._outputs import CAPTURE, Output, refusing
from iwarp._pcap.frames import Transcript, datagram

_FILE_HEADER = pcap_format.file_header(pcap_format.ETHERNET)
_EXCERPT = 1 << 20

_files: dict[str, "_File"] = {}
_files_lock = threading.Lock()


@after_fork
def _renew_locks() -> None:
    """At a fork, another thread may have held them."""
    global _files_lock
    _files_lock = threading.Lock()
    for file in _files.values():
        file.lock = RLock()


def recording(option: object, *, begin: bool = True) -> "Recording | None":
    """A process's first use of a path replaces the capture there, and its later ones add to it.

    Without `begin`, the file is checked and kept. That is for a call that may yet be refused,
    over its other arguments or over a port whose holder is recording to the same file.
    """
    if option is None or isinstance(option, Recording):
        return option
    if not isinstance(option, str | os.PathLike):
        raise TypeError(f"pcap must be a path, not {type(option).__name__}")
    path = os.path.abspath(option)
    with _files_lock, refusing(f"record to {os.fspath(option)}"):
        file = _files.get(path) or _File(path)
        if begin:
            file.open().close()
        else:
            file.output.check()
        return _files.setdefault(path, file)


def forget(path: os.PathLike[str]) -> None:
    """Makes the next use of a path a first one again."""
    with _files_lock:
        _files.pop(os.path.abspath(path), None)


def is_empty(path: os.PathLike[str]) -> bool:
    return not os.path.exists(path) or os.path.getsize(path) <= len(_FILE_HEADER)


class Recording:
    def __init__(self) -> None:
        self.lock = RLock()
        self.connections: set[frozenset[Address]] = set()

    def begin(self) -> None:
        """Does what `recording(begin=False)` has put off."""

    def write(self, frames: list[bytes], nanoseconds: int) -> None:
        raise NotImplementedError

    def remove(self, ends: frozenset[Address]) -> None:
        self.connections.discard(ends)

    def add_datagrams(self, datagrams: Iterable[tuple[Address, Address, bytes]]) -> None:
        """For the exchange with a port mapper, by which a reader knows the port that was named."""
        with self.lock:
            self.write([datagram(*each) for each in datagrams], time.time_ns())
            self.remove(frozenset())  # which closes a file that has no connections

    def tap(
        self, sock: socket.socket, peer: Address, *, initiator: bool, received: bytes = b""
    ) -> socket.socket:
        """Returns the socket to use in place of `sock`. `received` has already been read."""
        local = sockets.short(sock.getsockname())
        if not (local[1] and peer[1]):  # the caller's own socket need not be TCP
            ends = [("127.0.0.1", 7471), ("127.0.0.1", 49152 + sock.fileno() % 16384)]
            local, peer = ends[initiator], ends[not initiator]
        key = frozenset([local, peer])
        with self.lock:
            # Its listener may record it already, or the other end, if that is in this process.
            if key in self.connections:
                return sock
            self.connections.add(key)
        tapped = sock if isinstance(sock, _TappedSocket) else _TappedSocket(sock)
        tapped.taps.append(tap := _Tap(self, key, Transcript(local, peer)))
        tap.write(tap.transcript.open(outward=initiator))
        tap.write(tap.transcript.data(received, outward=False))
        return tapped


def _records(frames: list[bytes], nanoseconds: int) -> bytes:
    return b"".join(pcap_format.record(frame, nanoseconds) for frame in frames)


class Excerpt(Recording):
    """Keeps the first and the last MiB in memory, and passes everything on to a `whole` one."""

    def __init__(self, whole: Recording | None = None) -> None:
        super().__init__()
        self._whole = whole
        self.clear()

    def clear(self) -> None:
        self._head, self._tail, self._tail_size = bytearray(_FILE_HEADER), deque[bytes](), 0

    def pcap(self) -> bytes:
        return b"".join([self._head, *self._tail])

    def write(self, frames: list[bytes], nanoseconds: int) -> None:
        if self._whole:
            self._whole.write(frames, nanoseconds)
        records = _records(frames, nanoseconds)
        if len(self._head) < _EXCERPT:
            self._head += records
            return
        self._tail.append(records)
        self._tail_size += len(records)
        while self._tail_size - len(self._tail[0]) >= _EXCERPT:
            self._tail_size -= len(self._tail.popleft())

    def remove(self, ends: frozenset[Address]) -> None:
        super().remove(ends)
        if self._whole:
            self._whole.remove(ends)


class _File(Recording):
    """It is open only while it has connections, and unbuffered, so that a crash loses nothing."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.output = Output(path, CAPTURE, private=True)  # it holds the payloads
        self._file: Any = None
        self._failed = False
        self._begun = False  # what an earlier process left in it is gone

    def begin(self) -> None:
        with _files_lock:
            try:
                if not self._begun:
                    self.open().close()
            except OSError as error:  # it has changed since it was checked
                self._stop(error)

    def open(self) -> Any:
        file = self.output.open(replace=not self._begun)
        self._begun = True
        try:
            if not file.tell():
                file.write(_FILE_HEADER)
                self._failed = False
        except OSError:
            file.close()
            raise
        return file

    def write(self, frames: list[bytes], nanoseconds: int) -> None:
        rest = _records(frames, nanoseconds)
        try:
            while rest and not self._failed:
                self._file = self._file or self.open()
                rest = rest[self._file.write(rest) :]
        except OSError as error:  # a full disk is no reason to end a connection
            self._stop(error)

    def _stop(self, error: OSError) -> None:
        self._failed = True
        log.faults.error("stopped recording to %s: %s", self.output.path, sockets.reason(error))

    def remove(self, ends: frozenset[Address]) -> None:
        super().remove(ends)
        if self._file and not self.connections:
            self._file.close()
            self._file = None


class _Tap:
    def __init__(
        self, recording: Recording, key: frozenset[Address], transcript: Transcript
    ) -> None:
        self._recording, self._key, self.transcript = recording, key, transcript

    def write(self, frames: list[bytes]) -> None:
        if frames:
            with self._recording.lock:
                self._recording.write(frames, time.time_ns())

    def close(self) -> None:
        with self._recording.lock:
            self._recording.remove(self._key)


class _TappedSocket(socket.socket):
    """So a connection that is not recorded pays nothing, not even an `if`."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock.family, sock.type, sock.proto, sock.detach())
        self.setblocking(False)
        self.taps: list[_Tap] = []

    def _passed(self, data: bytes, *, outward: bool) -> None:
        for tap in self.taps:
            tap.write(tap.transcript.data(data, outward=outward))

    def _ended(self, *, outward: bool, reset: bool) -> None:
        for tap in self.taps:
            tap.write(tap.transcript.end(outward=outward, reset=reset))

    def send(self, data: Any, flags: int = 0, /) -> int:
        try:
            count = super().send(data, flags)
        except ConnectionError:
            for tap in self.taps:  # what came before the reset is still to be read
                tap.transcript.was_reset = True
            raise
        self._passed(bytes(data[:count]), outward=True)
        return count

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        try:
            count = super().recv_into(buffer, nbytes, flags)
        except ConnectionError:
            self._ended(outward=False, reset=True)
            raise
        if count:
            self._passed(bytes(buffer[:count]), outward=False)
        else:
            self._ended(outward=False, reset=False)
        return count

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        buffer = memoryview(bytearray(size))
        return bytes(buffer[: self.recv_into(buffer, size, flags)])

    def shutdown(self, how: int, /) -> None:
        super().shutdown(how)
        self._ended(outward=True, reset=False)

    def close(self) -> None:
        if self.taps:
            linger = self.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8)
            half = len(linger) // 2
            self._ended(outward=True, reset=any(linger[:half]) and not any(linger[half:]))
        while self.taps:
            self.taps.pop().close()
        super().close()
