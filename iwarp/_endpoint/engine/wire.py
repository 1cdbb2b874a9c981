"""Python's data path, joined to a non-blocking socket."""

import errno
import socket
from collections import deque

import iwarp._sockets as sockets
from iwarp._sockets import SEND_FLAGS
from iwarp.rdmap._data_path import DataPath

READ_SIZE = 512 * 1024
_TURN = 2 << 20  # octets sent in one go, before other threads and connections have their turn
_CALL_COST = 8192  # a system call costs about as much as so many octets

# Input is placed straight from the buffer that it was read into, so connections can share a few.
_read_buffers: deque[memoryview] = deque(maxlen=4)


class Wire:
    def __init__(self, sock: socket.socket, path: DataPath) -> None:
        self._sock, self._path = sock, path
        self.eof = self.writing = False
        self.failure = 0
        self._sent, self._mss_due = 0, 32768

    def receive(self, size: int) -> None:
        try:
            if not self._read(size):
                self._end_of_stream()
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno is None:  # it is not the socket's, but a signal handler's
                raise
            self.failure = error.errno

    def _read(self, size: int) -> int:
        """Reads once, and returns how much. Raises what the socket does."""
        try:
            buffer = _read_buffers.pop()
        except IndexError:
            buffer = memoryview(bytearray(READ_SIZE))
        try:
            if count := self._sock.recv_into(buffer[:size]):
                self._path.receive_data(buffer[:count])
            return count
        finally:
            _read_buffers.append(buffer)

    def _end_of_stream(self) -> None:
        self.eof = True
        self._path.receive_eof()

    def fail(self, code: int) -> None:
        """What came before the failure may be whole messages, or a Terminate that explains it."""
        try:
            while self._path.is_listening and not self._path.is_waiting and self._read(READ_SIZE):
                pass
        except OSError as error:
            if error.errno is None:
                raise
        if code == errno.EPIPE:  # the peer's FIN came before its reset
            self._end_of_stream()
        self.failure, self.writing = code, False

    def transmit(self) -> None:
        self.writing = not self.failure and self._send_for_a_turn()

    def _send_for_a_turn(self) -> bool:
        """Returns whether there is more to send."""
        path, turn = self._path, _TURN
        while data := path.data_to_send():
            if turn <= 0:
                return True
            try:
                count = self._sock.send(data, SEND_FLAGS)
            except BlockingIOError:
                return True
            except OSError as error:
                if error.errno is None:
                    raise
                self.fail(error.errno)
                return False
            path.sent(count)
            turn -= count + _CALL_COST
            self._follow_mss(count)
            if count < len(data):
                return True
            del data  # or two records would be held at once
        return False

    def _follow_mss(self, count: int) -> None:
        """The MSS grows with the peer's window, so it is read again: soon at first, then seldom."""
        self._sent += count
        if self._sent > self._mss_due:
            self._mss_due = self._sent + min(self._sent + 32768, 1 << 20)
            self._path.set_emss(sockets.emss(self._sock))
