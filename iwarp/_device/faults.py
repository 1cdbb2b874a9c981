"""With `--fault`, each connection passes through the relay's code, between the endpoint and TCP."""

import asyncio
import itertools
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import iwarp._sockets as sockets
import iwarp.aio as aio
from iwarp._addresses import Address, show
from iwarp._device.network import Arrival, Listening, Network, OnArrival
from iwarp._errors import Error, SetupTimeout, Unreachable
from iwarp._mapper_answers import PortMapper
from iwarp._pcap.writer import recording
from iwarp.testing._relay.conversation import Conversation, Event
from iwarp.testing._relay.dialer import Route, Stopped, connect_mapped
from iwarp.testing._relay.faults import Side
from iwarp.testing._relay.handshake import Limits
from iwarp.testing._relay.legs import Legs
from iwarp.testing._relay.rules import Rules

_RETRY_PAUSE, _CLOSE_TIMEOUT = 0.1, 1.0


def _tcp_pair() -> tuple[socket.socket, socket.socket]:
    """A Unix socket would not do, since it cannot be reset."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        while (accepted := server.accept())[1] != client.getsockname():
            accepted[0].close()
        return client, accepted[0]


class FaultyNetwork(Network):
    def __init__(
        self, options: dict[str, Any], faults: Sequence[str], seed: int, say: Callable[[str], None]
    ) -> None:
        # The relay records both of its legs, so that the faults are seen whichever way they go.
        self._pcap = recording(options.pop("pcap", None))
        self._port_mapper: bool | None = options.pop("port_mapper", None)
        super().__init__(options)
        self._rules, self._say = Rules(faults, None, seed), say
        self._numbers = itertools.count(1)
        self._stop, self._stopper = socket.socketpair()
        self._threads: set[threading.Thread] = set()
        self._sources: set[Address] = set()  # a connection to ourselves gets its faults only once

    def _route(self, target: Address, *, asks: bool) -> Route:
        asks = asks and self._port_mapper is not False
        return Route(target, [], self.timeout, self._pcap, self._stop, asks)

    def _relay(
        self, initiator: socket.socket, responder: socket.socket, ends: list[Address]
    ) -> None:
        def report(event: Event) -> None:
            if event["type"] == "fault":
                self._say(f"connection {event['connection']}: {event['text']}")

        def run() -> None:
            try:
                legs.run(initiator, peers[0], responder)
            finally:
                self._sources.discard(ends[0])
                self._threads.discard(thread)

        peers = [sockets.peer_of(sock) for sock in (initiator, responder)]
        names: dict[Side, str] = {"initiator": show(ends[0]), "responder": show(ends[1])}
        limits = Limits(None, None, None, None)
        conversation = Conversation(next(self._numbers), names, self._rules, limits, report)
        legs = Legs(conversation, self._route(peers[1], asks=peers[1] == ends[1]))
        self._threads.add(thread := threading.Thread(target=run, daemon=True))
        thread.start()

    async def connect(
        self, conn: aio.Connection, source: Address, target: Address, retries: int
    ) -> None:
        for attempt in range(retries + 1):
            try:
                outer = await asyncio.wait_for(self._reach(source, target), self.timeout)
                break
            except TimeoutError:
                raise SetupTimeout(f"TCP connect to {show(target)} timed out") from None
            except OSError as error:
                if attempt == retries:
                    why = sockets.reason(error)
                    raise Unreachable(f"TCP connect to {show(target)} failed: {why}") from None
                await asyncio.sleep(_RETRY_PAUSE)
        ours, inner = _tcp_pair()
        self._relay(inner, outer, [sockets.short(outer.getsockname()), target])
        await conn.connect(sock=ours)

    async def _reach(self, source: Address, target: Address) -> socket.socket:
        (family, *_, here), (*_, there) = (sockets.look_up(*end)[0] for end in (source, target))  # type: ignore[index]
        sock = socket.socket(family)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(here)
            self._sources.add(source := sockets.short(sock.getsockname()))
            await asyncio.get_running_loop().sock_connect(sock, there)
            return sock
        except BaseException as error:
            self._sources.discard(source)
            sock.close()
            if isinstance(error, ConnectionRefusedError):
                route = self._route(target, asks=True)
                with suppress(Stopped):
                    asking = asyncio.to_thread(connect_mapped, route, family, there, source=here)
                    if mapped := await asking:
                        return mapped[0]
            raise

    async def listen(self, sock: socket.socket, on_arrival: OnArrival) -> Listening:
        mapper = PortMapper(sock) if self._port_mapper else None
        return _Listener(sock, mapper, lambda accepted: self._take(accepted, on_arrival))

    async def _take(self, sock: socket.socket, on_arrival: OnArrival) -> None:
        with suppress(Error, ValueError):  # the client has gone, or is no iWARP peer
            local, peer = sockets.short(sock.getsockname()), sockets.peer_of(sock)
            if (peer[0].removeprefix("::ffff:"), peer[1]) not in self._sources:
                outer, (inner, sock) = sock, _tcp_pair()
                self._relay(outer, inner, [peer, local])
            async with aio.listen(sock=sock, **self._options) as listener:
                await on_arrival(Arrival(await listener.next_request(), local, peer))

    async def close(self) -> None:
        deadline = asyncio.get_running_loop().time() + _CLOSE_TIMEOUT
        while self._threads and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.002)
        self._stopper.close()
        for thread in list(self._threads):
            thread.join()
        for text in self._rules.unmade:
            self._say(f"the fault {text} was never made")


class _Listener:
    def __init__(
        self, sock: socket.socket, mapper: PortMapper | None, take: Callable[[socket.socket], Any]
    ) -> None:
        self._sock, self._mapper, self._take = sock, mapper, take
        if mapper:
            asyncio.get_running_loop().add_reader(mapper.sock, mapper.answer)
        self._tasks = {asyncio.create_task(self._accept())}

    async def _accept(self) -> None:
        self._sock.setblocking(False)
        while True:
            sock, _ = await asyncio.get_running_loop().sock_accept(self._sock)
            self._tasks.add(task := asyncio.create_task(self._take(sock)))
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._sock.close()
        if self._mapper:
            asyncio.get_running_loop().remove_reader(self._mapper.sock)
            self._mapper.close()
