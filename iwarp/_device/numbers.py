"""Queue pair numbers. Each is a TCP port times 256 plus an index, so it says where to connect."""

import socket
import struct
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple, Self

from iwarp._device.network import Arrival, Listening, Network
from iwarp._errors import Error

_PER_PORT = 256
_GREETING = struct.Struct("!4sIIIB")
_MAGIC = b"iwQP"


class Greeting(NamedTuple):
    """The private data of a connection between queue pairs that no connection manager joined."""

    dest_qp_num: int
    qp_num: int
    psn: int
    rnr_retry: int

    def pack(self) -> bytes:
        return _GREETING.pack(_MAGIC, *self)

    @classmethod
    def unpack(cls, data: bytes) -> Self | None:
        is_one = len(data) == _GREETING.size and data.startswith(_MAGIC)
        return cls(*_GREETING.unpack(data)[1:]) if is_one else None


# It accepts the request, or else returns why not.
Welcome = Callable[[Arrival, Greeting], Coroutine[Any, Any, str | None]]


def port_of(number: int) -> int:
    return number // _PER_PORT


class QpNumbers:
    """A port is only reserved until one of its queue pairs expects a connection."""

    def __init__(
        self, host: str, network: Network, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self._host, self._network, self._spawn = host, network, spawn
        self.owners: dict[int, Any] = {}
        self._free: deque[int] = deque()  # oldest first, so that a number is not soon used again
        self._reserved: dict[int, socket.socket] = {}
        self._listeners: list[Listening] = []
        self._expected: dict[int, Welcome] = {}

    def take(self, owner: object) -> int:
        if not self._free:
            sock = socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET)
            sock.bind((self._host, 0))
            self._reserved[port := sock.getsockname()[1]] = sock
            self._free += range(port * _PER_PORT, (port + 1) * _PER_PORT)
        self.owners[number := self._free.popleft()] = owner
        return number

    def free(self, number: int) -> None:
        del self.owners[number]
        self._free.append(number)

    def expect(self, number: int, welcome: Welcome | None) -> None:
        if not welcome:
            self._expected.pop(number, None)
            return
        self._expected[number] = welcome
        if sock := self._reserved.pop(port_of(number), None):
            sock.listen(socket.SOMAXCONN)
            self._spawn(self._listen(sock))

    async def _listen(self, sock: socket.socket) -> None:
        self._listeners.append(await self._network.listen(sock, self._on_arrival))

    async def _on_arrival(self, arrival: Arrival) -> None:
        greeting = Greeting.unpack(arrival.request.private_data)
        welcome = self._expected.get(greeting.dest_qp_num) if greeting else None
        with suppress(Error):  # it has timed out
            why: str | None = "no such queue pair is ready to receive"
            if greeting and welcome:
                why = await welcome(arrival, greeting)
            if why:
                await arrival.request.reject(why.encode())

    async def close(self) -> None:
        for listener in self._listeners:
            await listener.close()
