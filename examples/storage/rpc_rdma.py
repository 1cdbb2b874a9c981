"""An ONC RPC client (RFC 5531) on RPC-over-RDMA version 1 (RFC 8166), for asyncio.

A call and its reply are each one small Send. Bulk data goes in chunks, which are regions of ours:
the server fetches an argument from a Read chunk, and puts a result in a Write chunk. A reply that
is too long for a Send goes whole in a Reply chunk.
"""

import asyncio
import itertools
import os
import secrets
import struct
from contextlib import suppress
from typing import NamedTuple, Self

import iwarp
from iwarp import aio

INLINE = 1024  # the longest Send that either side must be able to take
RDMA_MSG, RDMA_NOMSG, RDMA_ERROR = 0, 1, 4
# RFC 8797: version 1, the server may invalidate our regions, and both sizes are 1024.
PRIVATE_DATA = struct.pack(">I4B", 0xF6AB0E18, 1, 1, 0, 0)


class RpcError(Exception):
    """The server refused a call, or its reply makes no sense."""


def words(*numbers: int) -> bytes:
    return struct.pack(f">{len(numbers)}I", *numbers)


def opaque(data: bytes) -> bytes:
    return words(len(data)) + data + bytes(-len(data) % 4)


class Reader:
    """Takes XDR items (RFC 4506) from the front of some octets."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            raise RpcError("the server's reply is cut short")
        start, self._at = self._at, self._at + size + -size % 4
        return self._data[start : start + size]

    def word(self) -> int:
        return int.from_bytes(self.take(4))

    def opaque(self) -> bytes:
        return self.take(self.word())

    def chunk(self) -> int:
        """How much the server has written to a chunk, whose segments it lists."""
        return sum(struct.unpack(">IIQ", self.take(16))[1] for _ in range(self.word()))


class Reply(NamedTuple):
    results: Reader
    written: int  # to the Write chunk


def _segment(region: iwarp.MemoryRegion) -> bytes:
    remote = region.remote
    return struct.pack(">IIQ", remote.stag, remote.length, remote.offset)


class Client:
    """Any number of tasks may call at once. The server's credits say how many calls go ahead."""

    def __init__(self, conn: aio.Connection, program: int, version: int, credits: int) -> None:
        self._conn, self._program, self._wanted = conn, (program, version), credits
        self._granted = 1  # until the first reply (RFC 8166 section 3.3.3)
        self._room = asyncio.Condition()
        self._calls: dict[int, asyncio.Future[iwarp.Message]] = {}
        self._xids = itertools.count(secrets.randbits(31))
        self._receiving = asyncio.create_task(self._receive())

    @classmethod
    async def connect(cls, host: str, port: int, program: int, version: int, credits: int) -> Self:
        conn = await aio.connect(host, port, private_data=PRIVATE_DATA, max_message=INLINE, ird=128)
        return cls(conn, program, version, credits)

    async def close(self) -> None:
        self._receiving.cancel()
        with suppress(iwarp.Error):  # every call that it cut short has said so
            await self._conn.close(timeout=2)

    async def _receive(self) -> None:
        try:
            while True:
                message = await self._conn.recv()
                header = Reader(message.data)
                xid, _, granted = header.word(), header.word(), header.word()
                if not (call := self._calls.pop(xid, None)):
                    raise RpcError(f"the server answered call {xid:#x}, which we have not made")
                if not call.cancelled():
                    call.set_result(message)
                async with self._room:
                    self._granted = max(granted, 1)
                    self._room.notify(self._granted - len(self._calls))
        except (iwarp.Error, RpcError) as error:
            self._conn.disconnect(abrupt=True)
            for call in self._calls.values():
                if not call.cancelled():
                    call.set_exception(error)
            async with self._room:
                self._room.notify_all()

    async def call(
        self,
        procedure: int,
        arguments: bytes,
        *,
        source: bytes | None = None,
        sink: bytearray | None = None,
        long_reply: int = 0,
    ) -> Reply:
        """`source` is the octets of the last argument, and `sink` takes those of the first bulk
        result. `long_reply` is how long the reply may be, if that is more than a Send holds."""
        conn, xid, spare = self._conn, next(self._xids), bytearray(long_reply)
        identity = words(0) + opaque(b"iwarp") + words(os.getuid(), os.getgid(), 0)  # AUTH_SYS
        body = words(xid, 0, 2, *self._program, procedure, 1) + opaque(identity) + words(0, 0)
        body += arguments
        header, regions = words(xid, 1, self._wanted, RDMA_MSG), []
        if source is not None:
            regions.append(conn.register(source, remote_read=True))
            header += words(1, len(body)) + _segment(regions[-1])  # its place in the call
        header += words(0)
        if sink is not None:
            regions.append(conn.register(sink, remote_write=True))
            header += words(1, 1) + _segment(regions[-1])
        header += words(0, bool(long_reply))
        if long_reply:
            regions.append(conn.register(spare, remote_write=True))
            header += words(1) + _segment(regions[-1])
        invalidated = None
        try:
            message = await self._exchange(xid, header + body)
            invalidated = message.invalidated
        finally:  # the buffers are ours again before we look at them, and if we are cancelled
            conn.deregister(*regions, invalidated=invalidated)
        return self._parse(Reader(message.data), spare)

    async def _exchange(self, xid: int, message: bytes) -> iwarp.Message:
        if len(message) > INLINE:
            raise ValueError(f"the call is longer than {INLINE} octets")
        reply: asyncio.Future[iwarp.Message] = asyncio.Future()
        async with self._room:
            await self._room.wait_for(lambda: len(self._calls) < self._granted or self._conn.error)
            self._calls[xid] = reply
        try:
            await self._conn.send(message)
            return await reply
        finally:
            reply.cancel()

    @staticmethod
    def _parse(reply: Reader, spare: bytearray) -> Reply:
        reply.take(12)
        if (kind := reply.word()) == RDMA_ERROR:
            raise RpcError(f"the server refused our RPC-over-RDMA header (error {reply.word()})")
        if reply.word():
            raise RpcError("the server's reply has a Read list")
        written = sum(reply.chunk() for _ in iter(reply.word, 0))
        length = reply.chunk() if reply.word() else 0
        if kind == RDMA_NOMSG:
            reply = Reader(bytes(spare[:length]))
        reply.take(8)  # the XID again, and "this is a reply"
        if reply.word():
            raise RpcError("the server denied the call: it may not export to this address")
        reply.word(), reply.opaque()  # its verifier
        if status := reply.word():
            raise RpcError(f"the server could not run the call (RPC status {status})")
        return Reply(reply, written)
