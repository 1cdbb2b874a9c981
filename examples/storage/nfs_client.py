"""An NFS version 4.0 client (RFC 7530) over RDMA, which copies files to and from a server.

    python nfs_client.py 192.0.2.2 put report.pdf /reports/may.pdf
    python nfs_client.py 192.0.2.2 get /reports/may.pdf copy.pdf
    python nfs_client.py 192.0.2.2 ls /reports

`put` uses Read chunks, `get` uses Write chunks, and `ls` uses a Reply chunk (RFC 8267). Version 4
needs no mount protocol, so all of it runs on the one connection.
"""

import argparse
import asyncio
import errno
import os
import secrets
import struct
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import private_file
from rpc_rdma import Client, Reader, RpcError, opaque, words

import iwarp

PORT, PROGRAM, VERSION, COMPOUND = 20049, 100003, 4, 1
CLOSE, GETATTR, GETFH, LOOKUP, OPEN, OPEN_CONFIRM = 4, 9, 10, 15, 18, 20
PUTFH, PUTROOTFH, READ, READDIR = 22, 24, 25, 26
SETCLIENTID, SETCLIENTID_CONFIRM, WRITE = 35, 36, 38
SIZE, MODE = 1 << 4, 1 << 1  # attributes, in the first and the second word of a bitmap
FILE_SYNC, ANONYMOUS, LISTING = 2, bytes(16), 32768
STATUS = {10008: "the server is busy", 10013: "the server has only just started, so try later"}


def hyper(number: int) -> bytes:
    return number.to_bytes(8)


def walk(path: str) -> list[bytes]:
    """The operations that lead from the server's root to a path."""
    names = [opaque(os.fsencode(name)) for name in path.split("/") if name]
    return [words(PUTROOTFH), *(words(LOOKUP) + name for name in names)]


class Nfs:
    def __init__(self, rpc: Client, io_size: int, depth: int, timeout: float) -> None:
        self._rpc, self._io_size, self._depth, self._timeout = rpc, io_size, depth, timeout

    async def _run(self, steps: list[bytes], *last: bytes, **chunks: Any) -> tuple[Reader, int]:
        """Makes one call. `steps` have no results, and the reader is left at those of `last`."""
        arguments = words(0, 0, len(steps) + len(last)) + b"".join([*steps, *last])
        try:
            async with asyncio.timeout(self._timeout):
                results, written = await self._rpc.call(COMPOUND, arguments, **chunks)
        except TimeoutError:
            raise RpcError(f"the server has not answered in {self._timeout:g} s") from None
        if status := results.word():  # the small numbers are the usual ones of Unix
            known = os.strerror(status) if status <= errno.EROFS else STATUS.get(status, "failed")
            raise RpcError(f"{known} (NFS status {status})")
        results.opaque(), results.word(), results.take(8 * len(steps) + 8 * bool(last))
        return results, written

    async def _in_parallel(self, size: int, move: Callable[[int, int], Awaitable[int]]) -> None:
        """Calls `move(offset, length)`, which may move less, until all of the file has moved."""
        starts = iter(range(0, size, self._io_size))

        async def work() -> None:
            for at in starts:
                end = min(at + self._io_size, size)
                while at < end:
                    if not (count := await move(at, end - at)):
                        raise RpcError("the file changed size while it was being copied")
                    at += count

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._depth):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def get(self, path: str, local: str) -> int:
        results, _ = await self._run(walk(path), words(GETFH), words(GETATTR, 1, SIZE))
        file = [words(PUTFH) + opaque(results.opaque())]
        results.take(8), results.take(4 * results.word())
        size = int.from_bytes(results.opaque())

        async def read(at: int, length: int) -> int:
            sink, operation = bytearray(length), words(READ) + ANONYMOUS + hyper(at) + words(length)
            _, written = await self._run(file, operation, sink=sink)
            output.seek(at)
            return output.write(sink[:written])

        with private_file.create(local) as output:
            await self._in_parallel(size, read)
        return size

    async def _introduce(self) -> bytes:
        """Returns a client id. We give no address for callbacks, and so get no delegations."""
        name = secrets.token_bytes(8) + opaque(b"iwarp-" + secrets.token_hex(8).encode())
        callback = words(0) + opaque(b"tcp") + opaque(b"") + words(0)
        results, _ = await self._run([], words(SETCLIENTID) + name + callback)
        client, verifier = results.take(8), results.take(8)
        await self._run([words(SETCLIENTID_CONFIRM) + client + verifier])
        return client

    async def _create(self, path: str) -> tuple[list[bytes], bytes, int]:
        """Opens a file, emptied or new. Returns its handle, its state, and the next seqid."""
        folder, _, name = path.rpartition("/")
        owner = await self._introduce() + opaque(b"put")
        attributes = words(2, SIZE, MODE) + opaque(hyper(0) + words(0o644))
        how = words(1, 0) + attributes + words(0) + opaque(os.fsencode(name))
        results, _ = await self._run(walk(folder), words(OPEN, 0, 2, 0) + owner + how, words(GETFH))
        state, _, must_confirm = results.take(16), results.take(20), results.word() & 2
        results.take(4 * results.word() + 4 + 8)  # what was set, "no delegation", and GETFH
        file = [words(PUTFH) + opaque(results.opaque())]
        if not must_confirm:
            return file, state, 1
        results, _ = await self._run(file, words(OPEN_CONFIRM) + state + words(1))
        return file, results.take(16), 2

    async def put(self, local: str, path: str) -> int:
        async def write(at: int, length: int) -> int:
            data = os.pread(source.fileno(), length, at)
            operation = words(WRITE) + state + hyper(at) + words(FILE_SYNC, len(data))
            results, _ = await self._run(file, operation, source=data)
            count, committed = results.word(), results.word()
            if committed != FILE_SYNC:
                raise RpcError("the server has not committed a write to stable storage")
            return count

        with open(local, "rb") as source:
            size = source.seek(0, os.SEEK_END)
            file, state, seqid = await self._create(path)
            await self._in_parallel(size, write)
        await self._run(file, words(CLOSE, seqid) + state)
        return size

    async def ls(self, path: str) -> AsyncIterator[tuple[str, int]]:
        cookie, verifier, ended = bytes(8), bytes(8), 0
        while not ended:
            operation = words(READDIR) + cookie + verifier + words(LISTING, LISTING, 1, SIZE)
            results, _ = await self._run(walk(path), operation, long_reply=LISTING + 1024)
            verifier = results.take(8)
            while results.word():
                cookie, name = results.take(8), results.opaque()
                results.take(4 * results.word())
                yield os.fsdecode(name), int.from_bytes(results.opaque())
            ended = results.word()


async def run(options: argparse.Namespace) -> None:
    rpc = await Client.connect(options.host, options.port, PROGRAM, VERSION, options.depth)
    nfs = Nfs(rpc, options.io_size, options.depth, options.timeout)
    try:
        if options.action == "ls":
            async for name, size in nfs.ls(options.paths[0]):
                print(f"{size:>12} {name if name.isprintable() else ascii(name)}")
        else:
            copy = nfs.get if options.action == "get" else nfs.put
            print(f"{options.action}: {await copy(*options.paths)} octets")
    finally:
        await rpc.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description="An NFS client over RDMA.", usage=argparse.SUPPRESS
    )
    parser.add_argument("host")
    parser.add_argument("action", choices=["get", "put", "ls"])
    parser.add_argument("paths", nargs="+", metavar="path", help="from and to; for ls, a folder")
    parser.add_argument("--port", type=int, default=PORT)
    parser.add_argument("--io-size", type=int, default=128 * 1024)
    parser.add_argument("--depth", type=int, default=16, help="how many credits to ask for")
    parser.add_argument("--timeout", type=float, default=30, help="seconds to wait for an answer")
    options = parser.parse_intermixed_args()
    if len(options.paths) != (1 if options.action == "ls" else 2):
        parser.error("get and put take two paths, and ls takes one")
    if not (0 < options.io_size <= 1 << 20 and 0 < options.depth <= 1024):
        parser.error("--io-size is from 1 to 1048576, and --depth from 1 to 1024")
    try:
        asyncio.run(run(options))
    except (iwarp.Error, RpcError, OSError, ValueError, struct.error) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
