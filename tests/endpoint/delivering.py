"""For tests in which data is still on its way: narrow sockets, and programs that exit."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from iwarp._endpoint.transport import transport
from tests import wire
from tests.peer import Peer, wait_until

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux tells what is unacknowledged"
)

# More than a narrow model's TCP takes, and less than ours does.
MESSAGES = [bytes([number]) * 10_000 for number in range(15)]
HUGE = 4 << 20  # more than both


def narrow_model(rig, address, request=None):
    """An initiator that has had its Reply, and reads only when the test says."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)
    sock.connect(address)
    peer = rig.keep(Peer(sock))
    peer.raw(request or wire.request())
    return peer


def narrow_port():
    sock = socket.create_server(("127.0.0.1", 0))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
    return sock


def against_narrow_model(rig, **options):
    with rig.api.listen(sock=narrow_port()) as listener:
        peer = narrow_model(rig, listener.address)
        conn = rig.keep(listener.next_request(20).accept(**options))
    peer.startup()
    peer.send(wire.write(1, 0))
    wait_until(lambda: conn.counters.fpdus_received)
    return conn, peer


def whole(segments, opcode=wire.SEND):
    """The messages of one kind whose last segment has come."""
    messages, parts = [], []
    for segment in segments:
        if segment.opcode == opcode:
            parts.append(segment.payload)
            if segment.last:
                messages.append(b"".join(parts))
                parts.clear()
    return messages


class Program(subprocess.Popen):
    """A Python with the engine that is under test."""

    def __init__(self, text, *arguments, under=(), **options):
        engine = "import iwarp._endpoint.transport.transport as t; t.USES_C = False\n"
        text = text if transport.USES_C else engine + text
        command = [*under, sys.executable, "-c", text, *map(str, arguments)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        super().__init__(command, cwd=Path(__file__).parents[2], text=True, **pipes, **options)

    def result(self):
        output, errors = self.communicate(timeout=60)
        return self.returncode, output, errors

    def close(self):
        self.kill()
        self.__exit__(None, None, None)
