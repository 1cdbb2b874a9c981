"""The NVMe-oF examples' host against their target, beside the same I/O over a plain socket.

uv run python -m benchmarks.storage [--rounds N]
"""

import argparse
import importlib
import itertools
import os
import random
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.harness import (
    MIB,
    SECONDS,
    Address,
    Announce,
    compare,
    digits,
    measure,
    payload,
    ratio_of,
)
from benchmarks.plain import accept, tuned

sys.path.append(str(Path(__file__).parents[1] / "examples" / "storage"))
nvme, host, target = map(importlib.import_module, ["nvme", "nvme_host", "nvme_target"])

NQN, DISK, BLOCK = "nqn.2026-01.org.example:benchmark", 16 * MIB, 512


@contextmanager
def _disk() -> Iterator[int]:
    """A file that stays in the page cache."""
    with tempfile.TemporaryFile() as file:
        file.write(payload(DISK))
        file.flush()
        yield file.fileno()


class _Load:
    """Random I/O for a fixed time. A write puts back what is there, so reads can be checked."""

    def __init__(self, op: str, size: int) -> None:
        self.opcode, self._size = nvme.READ if op == "read" else nvme.WRITE, size
        self._disk, self._count, self._started = payload(DISK), 0, 0.0

    def __iter__(self) -> Iterator[tuple[int, bytes | bytearray]]:
        size, reading = self._size, self.opcode == nvme.READ
        offsets = random.Random(1).sample(range(0, DISK, size), DISK // size)
        self._started = perf_counter()
        for at in itertools.cycle(offsets):
            if perf_counter() > self._started + SECONDS:
                return
            yield at, bytearray(size) if reading else self._disk[at : at + size]

    def done(self, at: int, data: bytes | bytearray) -> None:
        self._count += 1
        if not self._count % 64 and data != self._disk[at : at + self._size]:
            raise AssertionError("the data arrived changed")

    @property
    def rate(self) -> float:
        return self._count / (perf_counter() - self._started)


def our_target(announce: Announce, **unused: Any) -> None:
    with _disk() as disk, (server := target.Target(disk, NQN)).listen("127.0.0.1", 0) as listener:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        forget, gone = server.forget, threading.Event()
        server.forget = lambda conn: (forget(conn), server.queues or gone.set())
        announce(listener.address)
        gone.wait(60)


def our_host(address: Address, op: str, size: int, depth: int) -> float:
    with host.Controller(address, NQN) as disk:
        [queue], load = disk.open_queues(1, depth), _Load(op, size)
        for request, _ in queue.run(disk.io(load.opcode, at, data) for at, data in load):
            load.done(disk.offset_of(request), request.data)
        return load.rate


def plain_target(announce: Announce, **unused: Any) -> None:
    """A write's data follows its command, and a read's data follows its response."""
    with _disk() as disk, accept(announce) as sock, sock.makefile("rb") as stream:
        while capsule := stream.read(nvme.COMMAND.size):
            command = nvme.Command.unpack(capsule)
            response = nvme.RESPONSE.pack(0, 0, 1, command.id, 0)
            if command.opcode == nvme.READ:
                sock.sendall(response + os.pread(disk, command.length, command.cdw10 * BLOCK))
            else:
                os.pwrite(disk, stream.read(command.length), command.cdw10 * BLOCK)
                sock.sendall(response)


def plain_host(address: Address, op: str, size: int, depth: int) -> float:
    load, free, under_way = _Load(op, size), list(range(depth)), {}
    waiting, reading = iter(load), op == "read"
    with tuned(socket.create_connection(address)) as sock, sock.makefile("rb") as stream:
        while True:
            for at, data in itertools.islice(waiting, len(free)):
                under_way[id := free.pop()] = at, data
                words = at // BLOCK, 0, size // BLOCK - 1
                command = nvme.pack_command(load.opcode, id, 1, 0, size, *words)
                sock.sendall(command if reading else command + data)
            if not under_way:
                return load.rate
            free.append(id := nvme.RESPONSE.unpack(stream.read(nvme.RESPONSE.size))[3])
            at, data = under_way.pop(id)
            if reading:
                stream.readinto(data)
            load.done(at, data)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="NVMe over Fabrics, beside a plain socket.", allow_abbrev=False
    )
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| I/O | Depth | iwarp, k/s | Socket, k/s | Ratio |\n|---|---|---|---|---|")
    for size, op, depth in itertools.product((4096, 128 * 1024), ("read", "write"), (1, 32)):
        io = {"op": op, "size": size, "depth": depth}
        plain = partial(measure, plain_target, plain_host, **io)
        ours, peers = compare(partial(measure, our_target, our_host, **io), {"": plain}, rounds)
        shown = digits(ours / 1e3, 3), digits(peers[""] / 1e3, 3)
        cells = f"{size >> 10} KiB {op}", str(depth), *shown, ratio_of(*shown)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
