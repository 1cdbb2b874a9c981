"""Drives image/witness.c, which tells what really reached siw's side."""

import json
import random
import zlib

import iwarp
from tests.interop.guest import PATIENCE

GREETING = "write:"  # an empty Write, after which a responder may send (RFC 5044 section 7.1.2)


def digest(*messages):
    """The messages as a report lists them."""
    return [[len(message), zlib.crc32(message)] for message in messages]


def region_of(conn):
    return iwarp.RemoteBuffer.unpack(conn.negotiated.private_data)


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class Witness:
    def __init__(self, siw, role, address, options):
        self.address = address
        settings = [f"{name}={value}" for name, value in options.items() if name != "steps"]
        arguments = [role, *map(str, address[:2]), *settings, *options.get("steps", ())]
        self._process = siw.start(f"witness {' '.join(arguments)}")
        self.pid = self._process.pid

    @classmethod
    def listen(cls, siw, **options):
        witness = cls(siw, "listen", (siw.address, siw.new_port()), options)
        assert witness._process.line() == "listening"
        return witness

    @classmethod
    def connect(cls, siw, listener, **options):
        return cls(siw, "connect", listener.address, options)

    def reports(self, status=0):
        """One for each connection, in the order in which they began."""
        lines = self._process.finish(status)
        return sorted(map(json.loads, lines), key=lambda each: each["number"])

    def report(self):
        (report,) = self.reports()
        return report


def join(siw, role, conn, witness_options, *, greet=True, **options):
    """Connects `conn` in the given role, so that it may send first, and returns the witness."""
    if role == "initiator":
        witness = Witness.listen(siw, **witness_options)
        conn.connect(*witness.address, **options)
        return witness
    steps = [GREETING] * greet + witness_options.get("steps", [])
    with iwarp.listen(siw.host) as listener:
        witness = Witness.connect(siw, listener, **witness_options | {"steps": steps})
        conn.accept(listener.next_request(PATIENCE), **options)
        return witness


def pair(siw, role, witness_options, **options):
    """Our connection in the given role, on which we may send first, and the witness at its end."""
    conn = iwarp.Connection(**options)
    return conn, join(siw, role, conn, witness_options)


def expose(conn, memory):
    """Returns the private data that opens this memory to the witness."""
    return conn.register(memory, remote_read=True, remote_write=True).remote.pack()


def exchange(siw, role, size=200_003, *, greet=True, **options):
    """Each side Sends, Writes and Reads `size` octets. Returns our connection, now closed."""
    written, sent, offered = (noise(size, seed) for seed in range(3))
    steps = ["await:1", f"write:0+{size}", "echo", "await:2", "read:1", "disconnect"]
    theirs = {"region": size, "size": size, "receives": 2, "steps": steps}
    memory = bytearray(size)
    with iwarp.Connection(**options) as conn:
        witness = join(siw, role, conn, theirs, greet=greet, private_data=expose(conn, memory))
        conn.write(written, region_of(conn), timeout=PATIENCE)
        assert digest(conn.read(region_of(conn), timeout=PATIENCE)) == digest(written)
        conn.send(sent, timeout=PATIENCE)
        assert digest(conn.recv(PATIENCE).data, memory) == digest(sent, written)
        memory[:] = offered
        conn.send(b"read it", timeout=PATIENCE)
        report = witness.report()
    assert report["messages"] == digest(sent, b"read it")
    assert (report["reads"], report["region"]) == (1, zlib.crc32(offered))
    return conn
