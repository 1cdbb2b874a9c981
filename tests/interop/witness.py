"""Drives image/witness.c, which tells what really reached siw's side."""

import json
import zlib

import iwarp
from tests.interop.guest import PATIENCE


def digest(*messages):
    """The messages as a report lists them."""
    return [[len(message), zlib.crc32(message)] for message in messages]


def region_of(conn):
    return iwarp.RemoteBuffer.unpack(conn.negotiated.private_data)


class Witness:
    def __init__(self, siw, role, address, options):
        self.address = address
        settings = " ".join(f"{name}={value}" for name, value in options.items())
        self._process = siw.start(f"witness {role} {address[0]} {address[1]} {settings}")

    @classmethod
    def listen(cls, siw, **options):
        witness = cls(siw, "listen", (siw.address, siw.new_port()), options)
        assert witness._process.line() == "listening"
        return witness

    @classmethod
    def connect(cls, siw, listener, **options):
        return cls(siw, "connect", listener.address, options)

    def reports(self):
        """One for each connection, in the order in which they began."""
        return sorted(map(json.loads, self._process.finish()), key=lambda each: each["number"])

    def report(self):
        (report,) = self.reports()
        return report


def pair(siw, role, witness_options, **options):
    """Our connection in the given role, on which we may send first, and the witness at its end."""
    if role == "initiator":
        witness = Witness.listen(siw, **witness_options)
        return iwarp.connect(*witness.address, **options), witness
    siw.configure(peer_to_peer=True)
    with iwarp.listen(siw.host, **options) as listener:
        witness = Witness.connect(siw, listener, **witness_options)
        return listener.next_request(PATIENCE).accept(), witness
