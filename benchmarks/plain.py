"""The peer that matters most: a plain Python socket, blocking and under asyncio."""

import asyncio
import socket
from time import perf_counter

from benchmarks.harness import (
    MIB,
    SECONDS,
    Address,
    Announce,
    check,
    median_time,
    payload,
    repeat,
)

_MORE, _LAST = 0, 1  # the first octet of a message says whether to answer it


def _tuned(sock: socket.socket) -> socket.socket:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _accept(announce: Announce) -> socket.socket:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        announce(listener.getsockname())
        return _tuned(listener.accept()[0])


def _messages() -> tuple[bytes, bytes]:
    return bytes([_MORE]) + payload(MIB - 1), bytes([_LAST]) + payload(MIB - 1)


def sink(announce: Announce) -> None:
    buffer, done = bytearray(MIB), 0
    with _accept(announce) as sock, memoryview(buffer) as view:
        while count := sock.recv_into(view[done:]):
            done = (done + count) % MIB
            if not done and buffer[0] == _LAST:
                sock.sendall(b"!")
    check(buffer[1:])


def source(address: Address) -> float:
    more, last = _messages()
    with _tuned(socket.create_connection(address)) as sock:
        return MIB * repeat(lambda: sock.sendall(more), lambda: sock.sendall(last) or sock.recv(1))


def echo(announce: Announce) -> None:
    buffer = bytearray(64)
    with _accept(announce) as sock:
        while sock.recv_into(buffer):
            sock.sendall(buffer)


def ping(address: Address) -> float:
    data, buffer = payload(64), bytearray(64)
    with _tuned(socket.create_connection(address)) as sock:
        time = median_time(lambda: sock.sendall(data) or sock.recv_into(buffer))
    check(buffer)
    return time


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
