"""How the device makes and takes TCP connections."""

import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

import iwarp.aio as aio
from iwarp._addresses import Address
from iwarp._endpoint.options import Settings
from iwarp._endpoint.queues.events import Event


class Arrival(NamedTuple):
    request: aio.Request
    local: Address
    peer: Address


class Listening(Protocol):
    async def close(self) -> None: ...


OnArrival = Callable[[Arrival], Awaitable[None]]


class Network:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self.timeout = options, Settings(options).timeout

    async def connect(
        self, conn: aio.Connection, source: Address, target: Address, retries: int
    ) -> None:
        """Tries again, a tenth of a second later, if TCP does not connect."""
        each = self.timeout / (retries + 1)
        await conn.connect(*target, source=source, connect_retries=retries, connect_timeout=each)

    async def listen(self, sock: socket.socket, on_arrival: OnArrival) -> Listening:
        async def on_event(event: Event) -> None:
            if request := event.request:
                await on_arrival(Arrival(request, request.address, request.peer))

        return await aio.listen(sock=sock, on_event=on_event, **self._options)

    async def close(self) -> None:
        pass
