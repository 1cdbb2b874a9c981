"""An NVMe over Fabrics target with one namespace, which is a file.

    truncate --size 1G disk.img
    python nvme_target.py disk.img nqn.2026-01.org.example:disk --listen 192.0.2.1
    nvme connect -t rdma -a 192.0.2.1 -s 4420 -n nqn.2026-01.org.example:disk    # on a Linux host

Each of a host's queues is one connection. They all share one ring of receives and one completion
queue, so a single thread serves every command. Any host that knows the name may connect.
"""

import argparse
import hashlib
import itertools
import os
import signal
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import nvme
from nvme import Command, Failed, Status
from nvme_disk import BLOCK, Disk
from nvme_features import MAX_IO_QUEUES, Features

import iwarp

IN_CAPSULE = 4096  # a write of up to this size comes in the same Send as its command
MAX_TRANSFER = 1 << 20
MAX_DEPTH, MAX_CONNECTIONS = 128, 64
RECEIVES = MAX_DEPTH * MAX_CONNECTIONS  # so no host that keeps to its depth finds the ring empty
# Work finishes in order, so the answers to later commands keep their places in the send queue
# until an earlier Read has been answered. Meanwhile the host has sent new commands in their stead.
SEND_DEPTH = 8 * MAX_DEPTH
BATCH = 8  # a host works on these answers while we make the next, and does not wait for them all
VERSION = 0x10300


@dataclass
class Controller:
    """One host's association with us: its admin queue, and any I/O queues."""

    id: int
    features: Features
    configuration: int = 0
    io_queues: list["Queue"] = field(default_factory=list)

    @property
    def is_running(self) -> bool:
        return self.configuration & (nvme.ENABLE | nvme.SHUTDOWN) == nvme.ENABLE

    def delete_io_queues(self) -> None:
        queues, self.io_queues = self.io_queues, []
        for queue in queues:
            queue.conn.disconnect()
            queue.controller = None  # so its commands that have already arrived are not executed


@dataclass
class Queue:
    conn: iwarp.Connection
    number: int
    size: int
    controller: Controller | None = None
    head: int = 0  # how far we have come in the host's submission queue


class Fetch(NamedTuple):
    """A command that waits for our Read of its data."""

    queue: Queue
    command: Command
    data: bytearray


class Target:
    def __init__(self, disk: int, nqn: str) -> None:
        self.disk, self.nqn = Disk(disk), nqn.encode()
        self.cq = iwarp.CompletionQueue(depth=SEND_DEPTH * MAX_CONNECTIONS)
        self.srq = iwarp.SharedReceiveQueue(self.cq, depth=RECEIVES, size=64 + IN_CAPSULE)
        self.queues: dict[iwarp.Connection, Queue] = {}
        self.controllers: dict[int, Controller] = {}
        self.controller_ids = itertools.cycle(range(1, 0xFFF0))

    # Connections. These run on iwarp's handler threads.

    def on_event(self, event: iwarp.Event) -> None:
        if event.request:
            self.answer(event.request)
        elif event.error and event.connection in self.queues:  # in set-up, or at any later time
            self.forget(event.connection)

    def answer(self, request: iwarp.Request) -> None:
        if len(request.private_data) < nvme.QUEUE_REQUEST.size:
            request.reject(struct.pack("<HH", 0, 1))  # "invalid private data length"
            return
        _, number, _, depth, _ = nvme.QUEUE_REQUEST.unpack_from(request.private_data)
        if not 0 < depth < MAX_DEPTH:
            request.reject(struct.pack("<HH", 0, 4))  # "invalid host send queue size"
            return
        # The queue must be known before its first command can complete, so accept last.
        conn = iwarp.Connection(cq=self.cq, srq=self.srq, send_depth=SEND_DEPTH)
        self.queues[conn] = Queue(conn, number, depth + 1)
        try:
            conn.accept(request, private_data=nvme.QUEUE_REPLY.pack(0, depth + 1))
        except iwarp.Error:  # the host has given up
            del self.queues[conn]
            conn.close()  # or the completion queue would keep it

    def forget(self, conn: iwarp.Connection) -> None:
        queue = self.queues.pop(conn)
        if not isinstance(conn.error, iwarp.Closed):
            print(f"queue {queue.number} of {conn.peer and conn.peer[0]}: {conn.error}", flush=True)
        if queue.number == 0 and queue.controller:  # the controller goes with its admin queue
            self.controllers.pop(queue.controller.id).delete_io_queues()
            try:
                self.disk.sync()  # the host may have died before it could flush
            except OSError as error:
                print(f"cannot flush the disk: {error}", flush=True)
        with suppress(iwarp.Error):
            conn.close()

    # Commands

    def serve_forever(self) -> None:
        while True:
            completions = self.cq.wait_many(limit=BATCH)
            for conn, its in itertools.groupby(completions, lambda done: done.connection):
                try:
                    with conn.batch() as batch:  # so that its answers share system calls
                        for done in its:
                            self.on_completion(done, batch)
                except (iwarp.QueueFull, ValueError, struct.error) as error:
                    print(f"dropping {conn.peer[0]}, which broke the rules: {error}", flush=True)
                    conn.disconnect(abrupt=True)

    def on_completion(self, done: iwarp.Completion, batch: iwarp.Batch) -> None:
        if done.error or not done.connection:  # its connection has ended
            return
        if isinstance(done.id, Fetch):
            self.execute(*done.id, batch)
        elif done.data is not None and (queue := self.queues.get(done.connection)):
            command = Command.unpack(done.data)
            queue.head = (queue.head + 1) % queue.size
            sends_data = (command.nsid if command.opcode == nvme.FABRICS else command.opcode) & 1
            if command.kind == nvme.IN_CAPSULE:
                self.execute(queue, command, done.data[64 + command.address :], batch)
            elif sends_data and 0 < command.length <= MAX_TRANSFER:
                data = bytearray(command.length)
                batch.post_read(command.remote, data, id=Fetch(queue, command, data))
            else:
                self.execute(queue, command, b"", batch)

    def execute(
        self, queue: Queue, command: Command, data: bytes | bytearray, batch: iwarp.Batch
    ) -> None:
        status, result = 0, 0
        handler: Callable[[Queue, Command, bytes | bytearray], bytes | int | None]
        handler = (
            self.fabrics
            if command.opcode == nvme.FABRICS
            else self.io
            if queue.number
            else self.admin
        )
        try:
            if not (
                queue.controller or (command.opcode, command.nsid) == (nvme.FABRICS, nvme.CONNECT)
            ):
                raise Failed(Status.COMMAND_SEQUENCE_ERROR)
            if (outcome := handler(queue, command, data)) is None:
                return
            if isinstance(outcome, int):
                result = outcome
            elif len(outcome) == command.length and command.kind != nvme.IN_CAPSULE:
                batch.post_write(outcome, command.remote, signalled=False)
            else:
                raise Failed(Status.INVALID_DATA_LENGTH)
        except Failed as failure:
            status = failure.status | 1 << 14  # "do not retry"
        except OSError:
            status = Status.INTERNAL_ERROR
        response = nvme.RESPONSE.pack(result, queue.head, queue.number, command.id, status << 1)
        invalidate = command.stag if command.kind == nvme.KEYED_INVALIDATE else None
        batch.post_send(response, invalidate=invalidate, signalled=False)

    # Each of these returns the data for the host, or a result, or None to stay silent.

    def io(self, queue: Queue, command: Command, data: bytes | bytearray) -> bytes | int:
        controller = queue.controller
        if not controller or not controller.is_running:  # nothing would flush a later write
            raise Failed(Status.COMMAND_SEQUENCE_ERROR)
        if command.nsid != 1:
            raise Failed(Status.INVALID_NAMESPACE)
        if command.opcode == nvme.FLUSH:
            self.disk.sync()
            return 0
        if command.opcode not in (nvme.READ, nvme.WRITE):
            raise Failed(Status.INVALID_OPCODE)
        block, count = command.cdw10 | command.cdw11 << 32, (command.cdw12 & 0xFFFF) + 1
        if block + count > self.disk.blocks:
            raise Failed(Status.LBA_OUT_OF_RANGE)
        if count * BLOCK > MAX_TRANSFER:
            raise Failed(Status.INVALID_FIELD)
        is_forced = command.cdw12 & nvme.FORCE_UNIT_ACCESS
        if command.opcode == nvme.READ:
            if is_forced:  # the host must see only what would outlive the power
                self.disk.sync()
            return self.disk.read(block, count)
        if len(data) != count * BLOCK:
            raise Failed(Status.INVALID_DATA_LENGTH)
        # The response follows the write, so what we have acknowledged outlives this process.
        self.disk.write(block, data)
        if is_forced or not controller.features.caches_writes:
            self.disk.sync()
        return 0

    def fabrics(self, queue: Queue, command: Command, data: bytes | bytearray) -> int:
        if not (controller := queue.controller):
            return self.connect(queue, command, data)
        properties = {
            nvme.CAP: 1 << 37 | 15 << 24 | MAX_DEPTH - 1,  # NVM commands, a timeout, the depth
            nvme.VS: VERSION,
            nvme.CC: controller.configuration,
            nvme.CSTS: self.status(controller),
        }
        if command.nsid == nvme.PROPERTY_GET and command.cdw11 in properties:
            return properties[command.cdw11]
        if (command.nsid, command.cdw11) != (nvme.PROPERTY_SET, nvme.CC):
            raise Failed(Status.INVALID_FIELD)
        self.configure(controller, command.cdw12)
        return 0

    def status(self, controller: Controller) -> int:
        ready = nvme.READY if controller.configuration & nvme.ENABLE else 0
        if self.disk.has_lost_writes:
            return ready | nvme.FATAL
        return ready | (nvme.SHUTDOWN_COMPLETE if controller.configuration & nvme.SHUTDOWN else 0)

    def configure(self, controller: Controller, configuration: int) -> None:
        is_reset = controller.configuration & nvme.ENABLE and not configuration & nvme.ENABLE
        controller.configuration = configuration
        if is_reset:
            controller.delete_io_queues()
            controller.features = controller.features.after_reset()
        if is_reset or configuration & nvme.SHUTDOWN:  # the host may cut the power next
            self.disk.sync()

    def connect(self, queue: Queue, command: Command, data: bytes | bytearray) -> int:
        _, id, nqn, _ = nvme.CONNECT_DATA.unpack(data)
        if queue.number:
            controller = self.controllers.get(id)
        else:
            controller = Controller(next(self.controller_ids), Features(keep_alive=command.cdw12))
        if not controller or nqn.rstrip(b"\0") != self.nqn or queue.number > MAX_IO_QUEUES:
            raise Failed(Status.INVALID_CONNECT_PARAMETERS)
        self.controllers[controller.id] = queue.controller = controller
        if queue.number:
            controller.io_queues.append(queue)
        return controller.id

    def admin(self, queue: Queue, command: Command, data: bytes | bytearray) -> bytes | int | None:
        assert queue.controller
        features = queue.controller.features
        match command.opcode, command.cdw10 & 0xFF:
            case nvme.IDENTIFY, what:
                return self.identify(what, command.nsid, queue.controller)
            case nvme.GET_FEATURES, _:
                return features.get(command)
            case nvme.SET_FEATURES, feature:
                result = features.set(command)
                if feature == nvme.Feature.WRITE_CACHE and not features.caches_writes:
                    self.disk.sync()  # a host that has turned the cache off sends no more Flushes
                return result
            case nvme.KEEP_ALIVE, _:
                return 0
            case nvme.GET_LOG, _ if command.length <= MAX_TRANSFER:
                return bytes(command.length)
            case nvme.ASYNC_EVENT, _:  # it is answered when there is an event, and we have none
                return None
        raise Failed(Status.INVALID_OPCODE)

    def identify(self, what: int, nsid: int, controller: Controller) -> bytes:
        page, name = bytearray(4096), hashlib.sha256(self.nqn)  # which a restart does not change
        if what == nvme.CONTROLLER:
            texts = name.hexdigest()[:20].encode(), b"iwarp example target".ljust(40), b"1".ljust(8)
            struct.pack_into("<20s40s8s", page, 4, *texts)
            struct.pack_into(
                "<BHI", page, 77, (MAX_TRANSFER >> 13).bit_length(), controller.id, VERSION
            )
            struct.pack_into("<H", page, 320, 10)  # keep-alive is counted in whole seconds
            struct.pack_into("<BBHI", page, 512, 0x66, 0x44, MAX_DEPTH, 1)  # sizes; one namespace
            struct.pack_into("<B", page, 525, 1)  # there is a write cache, so hosts send Flush
            struct.pack_into("<I", page, 536, 1 << 20 | 1 << 2 | 1)  # in-capsule and keyed data
            struct.pack_into("<256s", page, 768, self.nqn)
            struct.pack_into("<IIHBB", page, 1792, (64 + IN_CAPSULE) // 16, 1, 0, 0, 1)
        elif what == nvme.NAMESPACE_LIST:
            struct.pack_into("<I", page, 0, nsid < 1)
        elif what not in (nvme.NAMESPACE, nvme.NAMESPACE_IDS):
            raise Failed(Status.INVALID_FIELD)
        elif nsid != 1:
            raise Failed(Status.INVALID_NAMESPACE)
        elif what == nvme.NAMESPACE:
            struct.pack_into("<3Q", page, 0, *[self.disk.blocks] * 3)
            struct.pack_into("<B", page, 130, BLOCK.bit_length() - 1)
        else:
            struct.pack_into("<BB2x16s", page, 0, 3, 16, name.digest())  # a UUID
        return bytes(page)

    def listen(self, host: str, port: int) -> iwarp.Listener:
        # A host offers to serve as many Reads as its queue is deep, so take it at its word.
        return iwarp.listen(
            host,
            port,
            on_event=self.on_event,
            ord="peer",
            max_connections=MAX_CONNECTIONS,
            keepalive=60,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description="An NVMe over Fabrics target.", usage=argparse.SUPPRESS
    )
    parser.add_argument("file", help="the namespace: a file or a block device, which must exist")
    parser.add_argument("nqn", help="the name of the subsystem")
    parser.add_argument("--listen", default="127.0.0.1", metavar="HOST")
    parser.add_argument("--port", type=int, default=nvme.PORT)
    options = parser.parse_args()
    if not 0 < len(options.nqn.encode()) <= 223:
        parser.error("a name has from 1 to 223 octets")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The file stays open until the exit, since a handler's thread may still be flushing it.
        target = Target(os.open(options.file, os.O_RDWR), options.nqn)
        if not target.disk.blocks:
            raise ValueError(f"{options.file} is smaller than one block of {BLOCK} octets")
        try:
            with target.listen(options.listen, options.port) as listener:
                host, port = listener.address
                print(f"listening on {host}:{port}", flush=True)
                target.serve_forever()
        finally:
            target.disk.sync()
    except (iwarp.Error, OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
