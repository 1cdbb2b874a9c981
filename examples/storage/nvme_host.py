"""An NVMe over Fabrics host: identifies a target, and reads or writes its first namespace.

    python nvme_host.py 192.0.2.2 nqn.2026-01.org.example:disk identify
    python nvme_host.py 192.0.2.2 nqn.2026-01.org.example:disk write image.bin --queues 2
    python nvme_host.py 192.0.2.2 nqn.2026-01.org.example:disk read copy.bin --length 1048576

Each queue is one connection. A command is a Send that names a region of ours. The target moves the
data by an RDMA Read or Write, and its response is a Send that may invalidate the region. A
small write needs no region, since its data fits in the Send, behind the command.
"""

import argparse
import itertools
import os
import struct
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import NamedTuple, Self

import nvme
import private_file

import iwarp

HOST_ID = uuid.uuid4()
HOST_NQN = f"nqn.2014-08.org.nvmexpress:uuid:{HOST_ID}"
ADMIN_DEPTH = 31


class Request(NamedTuple):
    opcode: int
    nsid: int = 0
    words: tuple[int, ...] = ()
    data: bytes | bytearray = b""  # the target reads it, or fills it


class Queue:
    """One queue of a controller, with room for `depth` commands under way."""

    def __init__(
        self, address: tuple[str, int], number: int, controller: int, depth: int, timeout: float
    ) -> None:
        self.depth, self.timeout = depth, timeout
        self.in_capsule = 0  # how much of a write's data may go with its command
        self.conn = iwarp.connect(
            *address,
            private_data=nvme.QUEUE_REQUEST.pack(0, number, depth + 1, depth, controller),
            ird=min(depth, 128),  # each write command makes the target Read from us
            recv_size=nvme.RESPONSE.size,
            recv_depth=depth,
            send_depth=2 * depth,
            timeout=timeout,
        )

    def run(self, requests: Iterable[Request]) -> Iterator[tuple[Request, int]]:
        """Keeps the queue full, and yields each request with its result as that comes."""
        conn, waiting, free = self.conn, iter(requests), list(range(self.depth))
        under_way: dict[int, tuple[Request, iwarp.MemoryRegion | None]] = {}
        while True:
            with conn.batch() as batch:
                for request in itertools.islice(waiting, len(free)):
                    capsule, region = self._capsule(request, id := free.pop())
                    under_way[id] = request, region
                    batch.post_send(capsule, signalled=False)
            if not under_way:
                return
            for done in self._responses():
                if done.error:
                    raise done.error
                result, _, _, id, status = nvme.RESPONSE.unpack(done.data or b"")
                if id not in under_way:
                    raise ValueError(f"the target answered command {id}, which is not under way")
                request, region = under_way.pop(id)
                if region:
                    conn.deregister(region, invalidated=done.invalidated)
                elif done.invalidated is not None:
                    conn.deregister(invalidated=done.invalidated)  # which raises
                free.append(id)
                if status := status >> 1 & 0x7FF:
                    raise nvme.Failed(status)
                yield request, result

    def _capsule(self, request: Request, id: int) -> tuple[bytes, iwarp.MemoryRegion | None]:
        opcode, nsid, words, data = request
        if opcode == nvme.WRITE and (length := len(data)) <= self.in_capsule:
            return nvme.pack_command(opcode, id, nsid, None, length, *words) + data, None
        # The low two bits of an opcode say which way its data goes, if it has any.
        to_us = opcode & 3 == 2 and len(data) > 0
        region = self.conn.register(data, remote_read=not to_us, remote_write=to_us)
        return nvme.pack_command(opcode, id, nsid, region.stag, len(data), *words), region

    def _responses(self) -> list[iwarp.Completion]:
        try:
            return self.conn.cq.wait_many(self.timeout)
        except iwarp.Timeout:
            raise TimeoutError(f"the target has not answered in {self.timeout:g} s") from None

    def call(self, request: Request) -> int:
        [(_, result)] = self.run([request])
        return result


class Controller:
    """A connection to a target's subsystem, and what it says of its first namespace."""

    def __init__(self, address: tuple[str, int], nqn: str, timeout: float = 30) -> None:
        self._address, self._nqn, self._timeout = address, nqn, timeout
        self._connections: list[iwarp.Connection] = []
        self._id = nvme.ANY_CONTROLLER
        try:
            self._enable()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise

    def _enable(self) -> None:
        self._admin = self._connect(0, ADMIN_DEPTH)
        self.max_depth = self._get(nvme.CAP, wide=True) & 0xFFFF
        self._set(nvme.CC, 4 << 20 | 6 << 16 | 1)  # the sizes of queue entries, and "enable"
        if not any(self._get(nvme.CSTS) & 1 for _ in range(1000)):
            raise ValueError("the controller did not become ready")
        about = self._identify(nvme.CONTROLLER)
        self.serial, self.model = (
            about[a:b].decode("latin-1").strip() for a, b in [(4, 24), (24, 64)]
        )
        self.max_transfer = min(4096 << about[77], 1 << 23) if about[77] else 1 << 23
        capsule, offset = struct.unpack_from("<I4xH", about, 1792)  # in units of 16 octets
        has_room = about[538] & 0x10 and not offset
        self._in_capsule = max(16 * capsule - nvme.COMMAND.size, 0) if has_room else 0
        if not (nsid := int.from_bytes(self._identify(nvme.NAMESPACE_LIST)[:4], "little")):
            raise ValueError("the subsystem has no namespace")
        self.nsid, about = nsid, self._identify(nvme.NAMESPACE, nsid)
        self.block_size: int = 1 << about[128 + 4 * (about[26] & 0xF) + 2]
        self.size = self.block_size * int.from_bytes(about[:8], "little")

    def _connect(self, number: int, depth: int) -> Queue:
        queue = Queue(self._address, number, self._id if number else 0, depth, self._timeout)
        self._connections.append(queue.conn)
        names = self._nqn.encode(), HOST_NQN.encode()
        data = nvme.CONNECT_DATA.pack(HOST_ID.bytes, self._id, *names)
        result = queue.call(Request(nvme.FABRICS, nvme.CONNECT, (number << 16, depth), data))
        self._id = self._id if number else result & 0xFFFF
        return queue

    def _get(self, offset: int, *, wide: bool = False) -> int:
        return self._admin.call(Request(nvme.FABRICS, nvme.PROPERTY_GET, (wide, offset)))

    def _set(self, offset: int, value: int) -> None:
        self._admin.call(Request(nvme.FABRICS, nvme.PROPERTY_SET, (0, offset, value)))

    def _identify(self, what: int, nsid: int = 0) -> bytearray:
        self._admin.call(Request(nvme.IDENTIFY, nsid, (what,), data := bytearray(4096)))
        return data

    def open_queues(self, count: int, depth: int) -> list[Queue]:
        """The target may grant fewer queues, or shallower ones."""
        wanted = (min(count, 0xFFFF) - 1) * 0x10001  # of each kind, counted from 0
        words = nvme.Feature.NUMBER_OF_QUEUES, wanted
        granted = self._admin.call(Request(nvme.SET_FEATURES, 0, words))
        count = min(count, (granted & 0xFFFF) + 1)
        queues = [self._connect(1 + index, min(depth, self.max_depth)) for index in range(count)]
        for queue in queues:
            queue.in_capsule = self._in_capsule
        return queues

    def io(self, opcode: int, offset: int, data: bytes | bytearray) -> Request:
        block, count = offset // self.block_size, len(data) // self.block_size
        return Request(opcode, self.nsid, (block & 0xFFFFFFFF, block >> 32, count - 1), data)

    def offset_of(self, request: Request) -> int:
        return (request.words[0] | request.words[1] << 32) * self.block_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        """After an error the target may be dead, so we do not wait for it to close each queue."""
        for conn in reversed(self._connections):
            conn.disconnect(abrupt=kind is not None)
            with suppress(iwarp.Error):  # a response has confirmed all that matters
                conn.close()


def copy(disk: Controller, options: argparse.Namespace) -> int:
    """Shares the I/Os out among the queues, each of which has a thread. Returns the length."""
    writing, start = options.action == "write", options.offset
    length = options.length or disk.size - start
    if writing:
        with open(options.file, "rb") as source:
            whole = source.seek(0, os.SEEK_END)  # this measures a block device too
        if (length := options.length or whole) > whole:
            raise ValueError(f"{options.file} has only {whole} octets")
    step = min(options.io_size, disk.max_transfer)
    if any(number % disk.block_size for number in (start, length, step)):
        raise ValueError(f"offsets and sizes must be multiples of the block, {disk.block_size}")
    if start >= disk.size or start + length > disk.size:
        raise ValueError(f"the namespace ends at {disk.size} octets")
    queues, stop = disk.open_queues(options.queues, options.depth), threading.Event()

    def requests(index: int) -> Iterator[Request]:
        for at in range(index * step, length, len(queues) * step):
            size = min(step, length - at)
            data = os.pread(file.fileno(), size, at) if writing else bytearray(size)
            yield disk.io(nvme.WRITE if writing else nvme.READ, start + at, data)

    def serve(index: int) -> None:
        for request, _ in queues[index].run(requests(index)):
            if stop.is_set():
                return
            if not writing:
                with lock:
                    file.seek(disk.offset_of(request) - start)
                    file.write(request.data)

    lock, pool = threading.Lock(), ThreadPoolExecutor(len(queues))
    with open(options.file, "rb") if writing else private_file.create(options.file) as file, pool:
        try:
            for served in as_completed(pool.submit(serve, index) for index in range(len(queues))):
                served.result()
        finally:
            stop.set()  # after an error or Ctrl-C, the other queues stop too
    if writing:
        queues[0].call(Request(nvme.FLUSH, disk.nsid))
    return int(length)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="An NVMe over Fabrics host.", usage=argparse.SUPPRESS
    )
    parser.add_argument("host")
    parser.add_argument("nqn", help="the name of the target's subsystem")
    parser.add_argument("action", choices=["identify", "read", "write"])
    parser.add_argument("file", nargs="?", help="where the data comes from, or goes to")
    parser.add_argument("--port", type=int, default=nvme.PORT)
    parser.add_argument("--offset", type=int, default=0, help="in the namespace, in octets")
    parser.add_argument("--length", type=positive, help="how much to copy (default: to the end)")
    parser.add_argument("--io-size", type=positive, default=128 * 1024)
    parser.add_argument("--queues", type=positive, default=1)
    parser.add_argument("--depth", type=positive, default=32)
    parser.add_argument("--timeout", type=float, default=30, help="seconds to wait for an answer")
    options = parser.parse_intermixed_args()
    if (options.action == "identify") != (options.file is None) or options.offset < 0:
        parser.error("read and write need a file, identify takes none, and no offset is negative")
    try:
        with Controller((options.host, options.port), options.nqn, options.timeout) as disk:
            if options.action == "identify":
                print(f"model {disk.model!a}, serial {disk.serial!a}")
                print(f"namespace {disk.nsid}: {disk.size} octets in blocks of {disk.block_size}")
            else:
                print(f"{options.action}: {copy(disk, options)} octets")
    except (iwarp.Error, nvme.Failed, OSError, ValueError, struct.error) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
