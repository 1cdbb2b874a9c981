"""A port mapper's messages, written out again, and a scripted mapper, which is a model."""

import os
import socket
import threading
from ipaddress import ip_address

REQUEST, ACCEPT, ACKNOWLEDGE, REJECT = range(4)
OWN_HOST = str(ip_address("127.128.0.0") + os.getpid())  # where no other test takes a port


def message(kind, accepting, connecting=None, handle=b"a handle"):
    """Each address is a host and a port."""
    connecting = connecting or (accepting[0], 50000)
    hosts = [ip_address(end[0]).packed.ljust(16, b"\0") for end in (connecting, accepting)]
    mapped_port = connecting[1] if kind == REQUEST else 0
    ports = b"".join(port.to_bytes(2) for port in (mapped_port, accepting[1], connecting[1]))
    first = bytes([kind << 4 | ip_address(accepting[0]).version, 0])
    return first + ports + handle + b"".join(hosts) + (hosts[0] if kind == REQUEST else b"")


def answer(request, kind, port=None, host=None):
    data = bytearray(request[:48])
    data[0], data[2:4] = data[0] & 0x0F | kind << 4, bytes(2)
    if port is not None:
        data[4:6] = port.to_bytes(2)
    if host:
        data[32:48] = ip_address(host).packed.ljust(16, b"\0")
    return bytes(data)


def kind_of(data):
    return data[0] >> 4 & 3


class Mapper:
    """`ports` has the real port for each that is named. `script` gives the answers to a request."""

    def __init__(self, host, port):
        self.sock = socket.socket(
            socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM
        )
        self.sock.bind((host, port))
        self.port = self.sock.getsockname()[1]
        self.ports, self.received, self.script = {}, [], self.look_up
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def look_up(self, request):
        port = self.ports.get(int.from_bytes(request[4:6]))
        return [answer(request, ACCEPT, port) if port else answer(request, REJECT)]

    def _serve(self):
        while (got := self.sock.recvfrom(4096))[0] != b"stop":
            self.received.append(got[0])
            for data in self.script(got[0]) if kind_of(got[0]) == REQUEST else ():
                self.sock.sendto(data, got[1])

    def close(self):
        """Afterwards, `received` has all that had been sent to it."""
        if self._thread.is_alive():
            self.sock.sendto(b"stop", self.sock.getsockname())
            self._thread.join()
        self.sock.close()

    def kinds(self):
        self.close()
        return [kind_of(data) for data in self.received]
