"""An open device file: the supervisor's end of what preload.c sends.

A request is one message: an octet for its kind, and then what the program wrote, or the offset that
it is mapping. All but a doorbell bring a socket for the reply, and the sender's /proc/PID/mem. The
file itself carries nothing back but one octet, which keeps it readable while it has an event.
"""

import array
import asyncio
import errno
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from iwarp._device.process import Process

_WRITE, _MAP, _DOORBELL = b"wmd"
_REPLY = struct.Struct("=iIQ")
_CREDENTIALS = struct.Struct("=iII")
_ANCILLARY = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(8)
_LARGEST_REQUEST, _TURN = 4096, 256


class Reply(NamedTuple):
    response: bytes = b""
    address: int = 0  # where the response goes, in the caller's memory
    fd: int | None = None  # it is given away, and its new number begins the response


class Call(NamedTuple):
    data: bytes
    process: Process
    channel: socket.socket


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def require(condition: object, number: int = errno.EINVAL) -> None:
    if not condition:
        raise refusal(number)


class File:
    def __init__(self, sock: socket.socket, on_close: Callable[["File"], None]) -> None:
        self._sock, self._on_close = sock, on_close
        self._processes: dict[int, Process] = {}
        self._is_readable = False
        sock.setblocking(False)
        asyncio.get_running_loop().add_reader(sock, self.read)

    # For each kind of file to define

    def write(self, call: Call) -> None:
        """Answers the call, now or later."""
        raise NotImplementedError

    def map(self, offset: int) -> Reply:
        raise refusal(errno.ENODEV)

    def ring(self, doorbell: bytes) -> None:
        pass

    def has_event(self) -> bool:
        return False

    def release(self) -> None:
        raise NotImplementedError

    # Requests

    def read(self) -> None:
        doorbells: dict[bytes, None] = {}  # those that come together are answered once
        for _ in range(_TURN):
            try:
                data, ancillary, _, _ = self._sock.recvmsg(_LARGEST_REQUEST, _ANCILLARY)
            except BlockingIOError:
                break
            except ConnectionError:  # it was closed with an event unread
                data, ancillary = b"", []
            if data and data[0] == _DOORBELL and len(ancillary) == 1:
                doorbells[data[1:]] = None
                continue
            self._ring_all(doorbells)
            if not data:
                self.close()
                return
            self._take(data, {kind: value for _, kind, value in ancillary})
        self._ring_all(doorbells)

    def _ring_all(self, doorbells: dict[bytes, None]) -> None:
        for doorbell in doorbells:
            self.ring(doorbell)
        doorbells.clear()

    def _take(self, data: bytes, ancillary: dict[int, bytes]) -> None:
        if not (fds := array.array("i", ancillary.get(socket.SCM_RIGHTS, b"")).tolist()):
            return  # we are out of descriptors, and the caller gets EIO
        pid, _, _ = _CREDENTIALS.unpack(ancillary[socket.SCM_CREDENTIALS])
        process = self._process(pid, fds[1] if fds[1:] else -1)
        call = Call(data[1:], process, socket.socket(fileno=fds[0]))
        if data[0] == _WRITE:
            self.write(call)
        else:
            self.answer(call, lambda: self.map(*struct.unpack("=q", call.data)))

    def _process(self, pid: int, memory: int) -> Process:
        if (known := self._processes.get(pid)) and not known.has_gone:
            if memory >= 0:
                os.close(memory)
            return known
        self._processes = {its: each for its, each in self._processes.items() if not each.has_gone}
        self._processes[pid] = Process(pid, memory)
        return self._processes[pid]

    def answer(self, call: Call, outcome: Callable[[], Reply]) -> None:
        with call.channel:
            try:
                error, reply = 0, outcome()
            except OSError as refused:
                error, reply = refused.errno or errno.EIO, Reply()
            except struct.error:  # the command is too short
                error, reply = errno.EINVAL, Reply()
            is_drained = self._is_readable and not self.has_event()
            self._is_readable = self._is_readable and not is_drained
            message = _REPLY.pack(error, is_drained, reply.address) + reply.response
            fds = [] if reply.fd is None else [reply.fd]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
            with suppress(OSError):  # the caller has died
                call.channel.sendmsg([message], rights, socket.MSG_DONTWAIT)
            for fd in fds:
                os.close(fd)

    def make_readable(self) -> None:
        if not self._is_readable:
            self._is_readable = True
            with suppress(OSError):
                self._sock.send(b"!")

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._sock)
        self._sock.close()
        try:
            self.release()
            self._processes.clear()
        finally:
            self._on_close(self)
