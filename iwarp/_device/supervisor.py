"""The process that plays the kernel's driver, for a program and all of its descendants."""

import asyncio
import logging
import os
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import iwarp._log as log
from iwarp._device.cm.channel import EventChannel
from iwarp._device.config import Config, Sockets
from iwarp._device.device import Device
from iwarp._device.files import File
from iwarp._device.native import keep_freed_memory
from iwarp._device.verbs.commands import Uverbs

_LINGER = 10.0  # for a descendant that has outlived the program, and has yet to open the device
_REST = 0.1  # between looks for one, and after `accept` has failed

Opener = Callable[[socket.socket, Callable[[File], None], Device], File]


class Supervisor:
    def __init__(self, root: Path, sockets: Sockets, config: Config) -> None:
        self._loop, self._device = asyncio.get_running_loop(), Device(config)
        self._root, self._sockets = root, sockets
        self._files: set[File] = set()
        self._changed = asyncio.Event()
        for sock in sockets:
            sock.setblocking(False)
        self._listen(sockets.uverbs, Uverbs)
        self._listen(sockets.rdma_cm, EventChannel)

    def _listen(self, listener: socket.socket, kind: Opener) -> None:
        self._loop.add_reader(listener, self._accept, listener, kind)

    def _accept(self, listener: socket.socket, kind: Opener) -> None:
        try:
            sock, _ = listener.accept()
        except OSError as error:
            self._device.say_once(f"the device cannot be opened for now: {error.strerror}")
            self._loop.remove_reader(listener)
            self._loop.call_later(_REST, self._listen, listener, kind)
            return
        credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("=iII", credentials)[1] != os.geteuid():
            sock.close()
            return
        self._files.add(kind(sock, self._on_close, self._device))

    def _on_close(self, file: File) -> None:
        self._files.discard(file)
        self._changed.set()

    async def run(self) -> None:
        try:
            ending = await self._loop.sock_recv(self._sockets.launcher, 1)
            for file in list(self._files):  # whose closing may not have been noticed yet
                file.read()
            if ending == b"\1" or self._files:
                if not self._files:
                    await self._device.settle()
                self._sockets.launcher.close()
                await self._serve_descendants()
        finally:
            for file in list(self._files):
                file.close()
            await self._device.close()

    async def _serve_descendants(self) -> None:
        while True:
            deadline = self._loop.time() + _LINGER
            while not self._files:
                # One look could miss a process that forks and exits meanwhile.
                is_wanted = _has_descendants(self._root) or _has_descendants(self._root)
                if not is_wanted or self._loop.time() > deadline:
                    return
                await asyncio.sleep(_REST)
            while self._files:
                self._changed.clear()
                await self._changed.wait()


def _has_descendants(root: Path) -> bool:
    """They are nobody's children by now, but their environment names our folder."""
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if os.fsencode(root) in environment.read_bytes():
                return True
    return False


def supervise(root: Path, sockets: Sockets, config: Config) -> None:
    async def main() -> None:
        running = asyncio.create_task(Supervisor(root, sockets, config).run())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        with suppress(asyncio.CancelledError):
            await running

    log.faults.addHandler(handler := logging.StreamHandler())
    handler.setLevel(logging.ERROR)
    keep_freed_memory()
    asyncio.run(main())
