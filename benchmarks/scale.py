"""Memory and time as connections and regions grow in number. It needs Linux, for /proc.

uv run python -m benchmarks.scale
"""

import asyncio
import gc
import os
import random
import resource
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import iwarp
from benchmarks import ours
from benchmarks.harness import MIB, Address, Announce, both_sides, check, median_time, payload
from iwarp import aio

_MESSAGE = payload(64)
_ROUND_TRIPS = 5000


def _resident() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


async def _echo(conn: aio.Connection) -> None:
    async for message in conn:
        await conn.send(message.data)


async def _plain_echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(64):
        writer.write(data)
    writer.close()


def echo_server(announce: Announce, count: int, plain: bool) -> tuple[float, float]:
    """Octets of memory for each idle connection, and the share of a CPU that they all use."""

    async def main() -> tuple[float, float]:
        before = _resident()
        if plain:
            streams = await asyncio.start_server(_plain_echo, "127.0.0.1")
            announce(streams.sockets[0].getsockname())
        else:
            announce((await aio.serve(_echo)).address)
        while len(asyncio.all_tasks()) < count:
            await asyncio.sleep(0.2)
        while (share := await _cpu_share()) > 0.02:  # until the client has fallen silent
            pass
        memory = (_resident() - before) / count
        while len(asyncio.all_tasks()) > 2:
            await asyncio.sleep(0.2)
        return memory, share

    return asyncio.run(main())


async def _cpu_share() -> float:
    used = time.process_time()
    await asyncio.sleep(1)
    return time.process_time() - used


def echo_clients(address: Address, count: int, plain: bool) -> float:
    """Microseconds for a round trip on a connection chosen at random, after one on each."""

    async def open_one() -> Callable[[], Awaitable[None]]:
        async def ask() -> None:
            await conn.send(_MESSAGE)
            check((await conn.recv()).data)

        async def ask_plainly() -> None:
            writer.write(_MESSAGE)
            check(await reader.readexactly(64))

        if plain:
            reader, writer = await asyncio.open_connection(*address)
            closers.append(writer.close)
            return ask_plainly
        conn = await aio.connect(*address)
        closers.append(conn.disconnect)
        return ask

    async def main() -> float:
        asks = [await open_one() for _ in range(count)]
        await asyncio.gather(*(ask() for ask in asks))
        started = time.perf_counter()
        for ask in random.Random(0).choices(asks, k=_ROUND_TRIPS):
            await ask()
        elapsed = time.perf_counter() - started
        await asyncio.sleep(3)
        for close in closers:
            close()
        await asyncio.sleep(2)
        return elapsed / _ROUND_TRIPS * 1e6

    closers: list[Callable[[], None]] = []
    return asyncio.run(main())


def region_server(announce: Announce, count: int) -> None:
    with ours.accepted(announce) as conn:
        conn.send([conn.register(_MESSAGE, remote_read=True).remote.pack() for _ in range(count)])
        list(conn)


def region_reader(address: Address, count: int) -> float:
    with iwarp.connect(*address) as conn:
        packed, choose = conn.recv().data, random.Random(0).choice
        remotes = [
            iwarp.RemoteBuffer.unpack(packed[at : at + 20]) for at in range(0, 20 * count, 20)
        ]
        return median_time(lambda: conn.read(choose(remotes)))


def large_target(announce: Announce, size: int) -> int:
    """Its peak memory beyond the application's own buffer."""
    memory = bytearray(b"\1") * size
    with ours.accepted(announce, max_message=size) as conn:
        before = _peak()
        conn.send(conn.register(memory, remote_read=True, remote_write=True).remote.pack())
        conn.recv_into(memory)
        list(conn)
    return _peak() - before


def large_source(address: Address, size: int) -> float:
    data = bytearray(b"\2") * size
    with iwarp.connect(*address) as conn:
        before, remote = _peak(), iwarp.RemoteBuffer.unpack(conn.recv().data)
        conn.write(data, remote)
        conn.read(remote, data)
        conn.send(data)
    return _peak() - before


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for count in (10, 10_000):
        for plain in (False, True):
            (memory, share), us = both_sides(echo_server, echo_clients, count=count, plain=plain)
            idle = f"; idle, {memory / 1024:.1f} KiB each and {share:.2%} of a CPU" * (count > 10)
            name = "asyncio streams" if plain else "iwarp.aio"
            print(f"{count:,} connections, {name}: {us:.0f} us a round trip{idle}", flush=True)
    for count in (10, 100_000):
        _, us = both_sides(region_server, region_reader, count=count)
        print(f"{count:,} regions: {us:.0f} us a Read", flush=True)
    target, source = both_sides(large_target, large_source, size=512 * MIB)
    print(f"512 MiB Write, Read and Send: {source / MIB:.1f} and {target / MIB:.1f} MiB extra")


if __name__ == "__main__":
    main()
