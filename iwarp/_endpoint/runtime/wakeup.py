"""A file descriptor that can be made readable, to wake whoever polls it."""

import os
import socket


class WakeupFd:
    def __init__(self) -> None:
        self._pair: tuple[socket.socket, socket.socket] | None = None
        self._fd = -1
        if hasattr(os, "eventfd"):
            self._fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        else:
            self._pair = socket.socketpair()
            for end in self._pair:
                end.setblocking(False)
            self._fd = self._pair[0].fileno()

    def fileno(self) -> int:
        return self._fd

    def set(self) -> None:
        try:
            if self._pair:
                self._pair[1].send(b"\0")
            else:
                os.eventfd_write(self._fd, 1)
        except BlockingIOError:
            pass  # it is set many times over

    def clear(self) -> None:
        try:
            if self._pair:
                self._pair[0].recv(4096)
            else:
                os.eventfd_read(self._fd)
        except BlockingIOError:
            pass

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        for end in self._pair or ():
            end.close()
        if fd >= 0 and not self._pair:
            self._close_fd(fd)

    _close_fd = staticmethod(os.close)  # `os` may be gone by the time of `__del__`
    __del__ = close
