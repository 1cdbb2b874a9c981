"""The peer that matters most: a plain Python socket, blocking and under asyncio."""

import asyncio
import socket
from time import perf_counter

from benchmarks.harness import (
    DEPTH,
    MIB,
    SECONDS,
    VISITS,
    Address,
    Announce,
    check,
    median_awaited,
    median_time,
    median_visit,
    payload,
    repeat,
)

_MORE, _LAST = 0, 1  # the first octet of a message says whether to answer it
_REQUEST = bytes(16)  # room for an offset and a length


def tuned(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def accept(announce: Announce) -> socket.socket:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        announce(listener.getsockname())
        return tuned(listener.accept()[0])


def _messages() -> tuple[bytes, bytes]:
    return bytes([_MORE]) + payload(MIB - 1), bytes([_LAST]) + payload(MIB - 1)


def sink(announce: Announce) -> None:
    buffer, done = bytearray(MIB), 0
    with accept(announce) as sock, memoryview(buffer) as view:
        while count := sock.recv_into(view[done:]):
            done = (done + count) % MIB
            if not done and buffer[0] == _LAST:
                sock.sendall(b"!")
    check(buffer[1:])


def source(address: Address) -> float:
    more, last = _messages()
    with tuned(socket.create_connection(address)) as sock:
        return MIB * repeat(lambda: sock.sendall(more), lambda: sock.sendall(last) or sock.recv(1))


def echo(announce: Announce) -> None:
    buffer = bytearray(64)
    with accept(announce) as sock:
        while sock.recv_into(buffer):
            sock.sendall(buffer)


def ping(address: Address) -> float:
    data, buffer = payload(64), bytearray(64)
    with tuned(socket.create_connection(address)) as sock:
        time = median_time(lambda: sock.sendall(data) or sock.recv_into(buffer))
    check(buffer)
    return time


def store(announce: Announce, size: int) -> None:
    """Answers all the requests that have arrived with one call."""
    answers, buffer, part = memoryview(payload(size) * DEPTH), bytearray(len(_REQUEST) * DEPTH), 0
    with accept(announce) as sock:
        while count := sock.recv_into(buffer):
            whole, part = divmod(part + count, len(_REQUEST))
            sock.sendall(answers[: whole * size])


def pipeline(address: Address, size: int) -> float:
    """Answers a second."""
    buffer = bytearray(size)
    with tuned(socket.create_connection(address)) as sock:

        def fetch() -> None:
            sock.sendall(_REQUEST)
            if sock.recv_into(buffer, size, socket.MSG_WAITALL) < size:
                raise EOFError("an answer was cut short")

        sock.sendall(_REQUEST * (DEPTH - 1))
        rate = repeat(fetch)
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(MIB):  # to close with answers unread would reset the server
            pass
    check(buffer)
    return rate


def doorman(announce: Announce) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        announce(listener.getsockname())
        for _ in range(VISITS):
            with tuned(listener.accept()[0]) as sock:
                while data := sock.recv(64):
                    sock.sendall(data)


def visitor(address: Address) -> float:
    data = payload(64)

    def visit() -> bytes:
        with tuned(socket.socket()) as sock:
            sock.connect(address)
            sock.sendall(data)
            return sock.recv(64)

    return median_visit(visit)


class _Sink(asyncio.BufferedProtocol):
    def __init__(self, ended: asyncio.Future[bytearray]) -> None:
        self._ended, self._buffer, self._done = ended, bytearray(MIB), 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self._transport = transport

    def get_buffer(self, sizehint: int) -> memoryview:
        return memoryview(self._buffer)[self._done :]

    def buffer_updated(self, nbytes: int) -> None:
        self._done = (self._done + nbytes) % MIB
        if not self._done and self._buffer[0] == _LAST:
            self._transport.write(b"!")

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set_result(self._buffer)


def asyncio_sink(announce: Announce) -> None:
    async def main() -> bytearray:
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[bytearray] = loop.create_future()
        async with await loop.create_server(lambda: _Sink(ended), "127.0.0.1") as server:
            announce(server.sockets[0].getsockname())
            return await ended

    check(asyncio.run(main())[1:])


def asyncio_source(address: Address) -> float:
    async def main() -> float:
        (more, last), (reader, writer) = _messages(), await asyncio.open_connection(*address)
        started, count = perf_counter(), 1
        while perf_counter() < started + SECONDS:
            writer.write(more)
            await writer.drain()
            count += 1
        writer.write(last)
        await reader.read(1)
        rate = MIB * count / (perf_counter() - started)
        writer.close()
        await writer.wait_closed()
        return rate

    return asyncio.run(main())


def _warm_allocator() -> None:
    """Streams read into 256 KiB, which glibc maps afresh each time until it has freed as much."""
    bytearray(MIB)


def asyncio_echo(announce: Announce) -> None:
    async def main() -> None:
        async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            while data := await reader.read(64):
                writer.write(data)
                await writer.drain()
            writer.close()
            ended.set()

        ended = asyncio.Event()
        async with await asyncio.start_server(echo, "127.0.0.1") as server:
            announce(server.sockets[0].getsockname())
            await ended.wait()

    _warm_allocator()
    asyncio.run(main())


def asyncio_ping(address: Address) -> float:
    async def main() -> float:
        data, (reader, writer) = payload(64), await asyncio.open_connection(*address)

        async def exchange() -> bytes:
            writer.write(data)
            await writer.drain()
            return await reader.readexactly(64)

        time = await median_awaited(exchange)
        check(await exchange(), 64)
        writer.close()
        await writer.wait_closed()
        return time

    _warm_allocator()
    return asyncio.run(main())
