"""iwarp's side of each measurement, through the public API alone."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import iwarp
from benchmarks.harness import (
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
from iwarp import aio

_READS_AT_ONCE = 4
_BATCH = 128


def _memory(op: str, size: int) -> bytearray:
    return bytearray(payload(size) if op == "read" else size)


@contextlib.contextmanager
def accepted(announce: Announce, **options: Any) -> Iterator[iwarp.Connection]:
    with iwarp.listen(**options) as listener:
        announce(listener.address)
        with listener.next_request(60).accept() as conn:
            yield conn


def target(announce: Announce, op: str, size: int, busy: bool = False, **options: Any) -> None:
    """Takes Sends until an empty one, which it answers. The rest is one-sided."""
    memory = _memory(op, size)
    with accepted(announce, **options) as conn, contextlib.suppress(iwarp.Closed):
        rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
        conn.send(conn.register(memory, **rights).remote.pack())
        while busy and not conn.error:
            sum(range(100))
        while True:
            if not conn.recv_into(memory):
                conn.send(b"")
    if op != "fetch_add":  # whose client checks the count
        check(memory)


def _posted_read(
    conn: iwarp.Connection, remote: iwarp.RemoteBuffer, sink: bytearray, depth: int
) -> Callable[[], None]:
    """A step that posts one Read and waits for the oldest of the `depth` then under way."""

    def read() -> None:
        conn.post_read(remote, sink)
        if error := conn.cq.wait().error:
            raise error

    for _ in range(depth - 1):
        conn.post_read(remote, sink)
    return read


def stream(address: Address, op: str, size: int, busy: bool = False, **options: Any) -> float:
    """Octets a second."""
    data, sink = payload(size), bytearray(size)
    with iwarp.connect(*address, **options) as conn:
        remote = iwarp.RemoteBuffer.unpack(conn.recv().data)
        if op == "write":
            return size * repeat(lambda: conn.write(data, remote), conn.flush)
        if op == "send":
            return size * repeat(lambda: conn.send(data), lambda: (conn.send(b""), conn.recv()))
        rate = size * repeat(_posted_read(conn, remote, sink, _READS_AT_ONCE))
    check(sink)
    return rate


def one_at_a_time(address: Address, op: str, size: int, busy: bool = False) -> float:
    """Microseconds until a Read or an atomic has come back, or a Write is known to be placed."""
    data, sink = payload(size), bytearray(size)
    with iwarp.connect(*address) as conn:
        remote = iwarp.RemoteBuffer.unpack(conn.recv().data)
        if op == "write":
            return median_time(lambda: (conn.write(data, remote), conn.flush()))
        if op == "fetch_add":
            seen: list[int] = []
            time = median_time(lambda: seen.append(conn.fetch_add(remote, 1)))
            if seen != list(range(len(seen))):
                raise AssertionError("the counter skipped or repeated a value")
            return time
        time = median_time(lambda: conn.read(remote, sink))
    check(sink)
    return time


def posted(address: Address, op: str, size: int, depth: int = 1) -> float:
    """Microseconds from posting a Read to its completion; or at a greater depth, Reads a second."""
    sink = bytearray(size)
    with iwarp.connect(*address) as conn:
        remote = iwarp.RemoteBuffer.unpack(conn.recv().data)
        figure = (median_time if depth == 1 else repeat)(_posted_read(conn, remote, sink, depth))
    check(sink)
    return figure


def echo(announce: Announce, **options: Any) -> None:
    with accepted(announce, **options) as conn:
        for message in conn:
            conn.send(message.data)


def ping(address: Address, **options: Any) -> float:
    data = payload(64)
    with iwarp.connect(*address, **options) as conn:
        time = median_time(lambda: conn.send(data) or conn.recv())
        conn.send(data)
        check(conn.recv().data)
    return time


def batches(address: Address, op: str, size: int) -> float:
    """Sends a second."""
    data = payload(size)
    with iwarp.connect(*address) as conn:
        conn.recv()

        def post() -> None:
            with conn.batch() as batch:
                for _ in range(_BATCH - 1):
                    batch.post_send(data, signalled=False)
                batch.post_send(data)
            if error := conn.cq.wait().error:
                raise error

        return _BATCH * repeat(post, lambda: (conn.send(b""), conn.recv()))


def doorman(announce: Announce) -> None:
    with iwarp.listen() as listener:
        announce(listener.address)
        for _ in range(VISITS):
            with listener.next_request(60).accept() as conn:
                for message in conn:
                    conn.send(message.data)


def visitor(address: Address) -> float:
    data = payload(64)

    def visit() -> bytes:
        with iwarp.connect(*address) as conn:
            conn.send(data)
            return conn.recv().data

    return median_visit(visit)


def asyncio_target(announce: Announce, op: str) -> None:
    async def main() -> None:
        async with aio.listen() as listener:
            announce(listener.address)
            async with (await listener.next_request(60)).accept() as conn:
                region = conn.register(memory, remote_read=True, remote_write=True)
                await conn.send(region.remote.pack())
                while True:
                    if not await conn.recv_into(memory):
                        await conn.send(b"")

    memory = _memory(op, MIB)
    with contextlib.suppress(iwarp.Closed):
        asyncio.run(main())
    check(memory)


def asyncio_stream(address: Address, op: str) -> float:
    async def main() -> float:
        data, sink = payload(MIB), bytearray(MIB)
        async with aio.connect(*address) as conn:
            remote = iwarp.RemoteBuffer.unpack((await conn.recv()).data)
            started, count = perf_counter(), 0

            async def keep_going() -> None:
                nonlocal count
                while perf_counter() < started + SECONDS:
                    if op == "read":
                        await conn.read(remote, sink)
                    else:
                        await (conn.write(data, remote) if op == "write" else conn.send(data))
                    count += 1

            await asyncio.gather(
                *(keep_going() for _ in range(_READS_AT_ONCE if op == "read" else 1))
            )
            await conn.send(b"")
            await conn.recv()
            rate = MIB * count / (perf_counter() - started)
        check(sink if op == "read" else data)
        return rate

    return asyncio.run(main())


def asyncio_echo(announce: Announce) -> None:
    async def main() -> None:
        async with aio.listen() as listener:
            announce(listener.address)
            async with (await listener.next_request(60)).accept() as conn:
                async for message in conn:
                    await conn.send(message.data)

    asyncio.run(main())


def asyncio_ping(address: Address) -> float:
    async def main() -> float:
        data = payload(64)
        async with aio.connect(*address) as conn:

            async def exchange() -> bytes:
                await conn.send(data)
                return (await conn.recv()).data

            time = await median_awaited(exchange)
            check(await exchange(), 64)
        return time

    return asyncio.run(main())
