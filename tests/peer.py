"""A scripted peer on a real socket. It is a model: it does what a test says, and nothing else."""

import socket
import struct
import time

from tests import wire

PATIENCE = 20


class Peer:
    def __init__(self, sock):
        self.sock = sock
        sock.settimeout(PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.crc = True
        self.buffer = bytearray()

    @classmethod
    def connect(cls, address):
        return cls(socket.create_connection(address))

    def _more(self):
        data = self.sock.recv(1 << 20)
        if not data:
            raise EOFError
        self.buffer += data

    def startup(self):
        """The next startup frame, whole."""
        while len(self.buffer) < 20 or len(self.buffer) < 20 + int.from_bytes(self.buffer[18:20]):
            self._more()
        size = 20 + int.from_bytes(self.buffer[18:20])
        frame, self.buffer = bytes(self.buffer[:size]), self.buffer[size:]
        return frame

    def raw(self, data):
        self.sock.sendall(data)

    def send(self, *ulpdus):
        self.raw(wire.stream(ulpdus, crc=self.crc))

    def next(self, *, wake_ups=False):
        while True:
            while not (found := wire.take_fpdu(self.buffer, crc=self.crc)):
                self._more()
            del self.buffer[: found[1]]
            if wake_ups or not wire.Segment(found[0]).is_wake_up:
                return wire.Segment(found[0])

    def during(self, seconds, **options):
        """The segments that come within that time."""
        found, end = [], time.monotonic() + seconds
        try:
            while (left := end - time.monotonic()) > 0:
                self.sock.settimeout(left)
                found.append(self.next(**options))
        except TimeoutError:
            pass
        finally:
            self.sock.settimeout(PATIENCE)
        return found

    def until_end(self, **options):
        """The segments up to the other side's FIN. A reset raises."""
        found = []
        try:
            while True:
                found.append(self.next(**options))
        except EOFError:
            assert not self.buffer, "the stream ended inside an FPDU"
            return found

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()

    def close(self):
        self.sock.close()


class PeerListener:
    def __init__(self, host="127.0.0.1"):
        self.sock = socket.create_server((host, 0))
        self.sock.settimeout(PATIENCE)
        self.address = self.sock.getsockname()
        self.peers = []

    def accept(self):
        self.peers.append(Peer(self.sock.accept()[0]))
        return self.peers[-1]

    def has_client(self, within):
        self.sock.settimeout(within)
        try:
            return bool(self.accept())
        except TimeoutError:
            return False
        finally:
            self.sock.settimeout(PATIENCE)

    def close(self):
        for each in (self.sock, *self.peers):
            each.close()


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.002)
    return result
