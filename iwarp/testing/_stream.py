"""A blocking socket whose every wait has an end, and whose failures are iwarp's errors."""

import socket
import time
from collections.abc import Callable, Iterable
from itertools import pairwise

import iwarp._sockets as sockets
from iwarp._arguments import integer
from iwarp._errors import Closed, ConnectionLost, Timeout

_EOR = getattr(socket, "MSG_EOR", 0) if sockets.LINUX else 0  # no later write joins this segment


class Stream:
    def __init__(self, sock: socket.socket) -> None:
        sockets.prepare(sock)
        self.sock = sock
        self._buffer = bytearray()
        self._lost = ""  # a socket tells of a reset only once

    def _wait_at_most(self, seconds: float) -> None:
        if self.sock.fileno() < 0:
            raise Closed("this Peer has been closed")
        self.sock.settimeout(min(max(seconds, 0), 1e6))

    def write(self, data: bytes, cuts: Iterable[int], pause: float, timeout: float) -> None:
        if not isinstance(cuts, Iterable):
            raise TypeError(f"cuts must be a list of offsets, not {cuts!r}")
        inner = sorted({integer("a cut", cut, -len(data), len(data)) for cut in cuts})
        edges = sorted({0, len(data), *(cut + len(data) * (cut < 0) for cut in inner)})
        for start, stop in pairwise(edges):
            if start:
                time.sleep(pause)
            rest, deadline = memoryview(data)[start:stop], time.monotonic() + timeout
            while rest:
                self._wait_at_most(deadline - time.monotonic())
                try:
                    rest = rest[self.sock.send(rest, _EOR) :]
                except (TimeoutError, BlockingIOError):
                    raise Timeout(f"the other side took no more within {timeout:g} s") from None
                except OSError as error:
                    if not isinstance(error, BrokenPipeError):  # which follows a FIN
                        self._lost = self._lost or _loss(error)
                    raise ConnectionLost(_loss(error)) from None

    def take(self, what: str, wanted: Callable[[bytearray], int], deadline: float) -> bytes:
        """Waits until as much has come as `wanted` says. After a timeout, nothing is lost."""
        while (size := wanted(self._buffer)) > len(self._buffer):
            self._wait_at_most(deadline - time.monotonic())
            part = f"{len(self._buffer)} octets of an {what}" if self._buffer else ""
            try:
                data = self.sock.recv(1 << 16)
            except (TimeoutError, BlockingIOError):
                raise Timeout(f"only {part} came" if part else f"no {what} came") from None
            except OSError as error:
                self._lost, data = self._lost or _loss(error), b""
            if not data:
                text = self._lost or "the connection was closed"
                text += f" after {part}" if part else ""
                raise ConnectionLost(text) if self._lost or part else Closed(text)
            self._buffer += data
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

    def close(self, *, reset: bool) -> None:
        if self.sock.fileno() >= 0:
            self.sock.setblocking(False)
            (sockets.reset if reset else sockets.close_quietly)(self.sock)


def _loss(error: OSError) -> str:
    if isinstance(error, ConnectionResetError | BrokenPipeError):
        return "the connection was reset"
    return f"the connection was lost: {sockets.reason(error)}"
