"""A socket that remembers what passed through it, and reads that as iWARP, for the demo."""

import socket
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from iwarp.ddp._headers import TaggedHeader, parse_header
from iwarp.mpa import Negotiated, StartupFrame
from iwarp.mpa._deframer import Deframer, Run
from iwarp.rdmap._headers import OPERATIONS, Opcode, ReadRequest


class Crossing(NamedTuple):
    sender: str
    title: str
    octets: int  # on the wire
    contents: str
    fields: dict[str, Any]  # for --json; empty for a startup frame


class Wiretap(socket.socket):
    """The initiator's socket."""

    passed: list[tuple[str, bytes]]

    @classmethod
    def connected_to(cls, address: tuple[str, int]) -> Self:
        tap = cls()
        tap.passed = []
        tap.connect(address)
        return tap

    def send(self, data: Any, flags: int = 0, /) -> int:
        count = super().send(data, flags)
        self.passed.append(("initiator", bytes(data[:count])))
        return count

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        count = super().recv_into(buffer, nbytes, flags)
        self.passed.append(("responder", bytes(buffer[:count])))
        return count

    def crossings(self, negotiated: Negotiated) -> list[Crossing]:
        sides = {
            "initiator": _Side("initiator", negotiated, negotiated.markers_out),
            "responder": _Side("responder", negotiated, negotiated.markers_in),
        }
        return [each for sender, data in self.passed for each in sides[sender].feed(data)]


class _Side:
    def __init__(self, sender: str, negotiated: Negotiated, markers: bool) -> None:
        self._sender = sender
        self._startup: bytes | None = b""
        self._rtr_is_next = sender == "initiator" and negotiated.rtr is not None
        self._deframer = Deframer(crc=negotiated.crc, markers=markers)

    def feed(self, data: bytes) -> Iterator[Crossing]:
        if self._startup is not None:
            self._startup += data
            parsed = StartupFrame.parse(self._startup, reply=self._sender == "responder")
            if not parsed:
                return
            frame, size = parsed
            data, self._startup = self._startup[size:], None
            title = "MPA Reply" if frame.reply else "MPA Request"
            yield Crossing(self._sender, title, size, _startup_contents(frame), {})
        for run in self._deframer.feed(data):
            yield self._message(run)

    def _message(self, run: Run) -> Crossing:
        header, payload = parse_header(run.header), run.payload()
        opcode = Opcode(header.ulp_control & 0xF)
        fields: dict[str, Any] = {"op": opcode.name.lower(), "length": len(payload)}
        text = payload.decode("latin-1")
        contents = repr(text) if text.isascii() and text.isprintable() else payload.hex()
        if isinstance(header, TaggedHeader):
            fields |= {"stag": header.stag, "offset": header.offset}
            contents += f" to STag {header.stag:#010x} + {header.offset}"
        else:
            fields["msn"] = header.msn
        if opcode is Opcode.READ_REQUEST:
            read = ReadRequest.unpack(payload)
            fields |= {
                "length": read.length,
                "stag": read.source_stag,
                "offset": read.source_offset,
            }
            contents = (
                f"{read.length} octets from STag {read.source_stag:#010x} + {read.source_offset}"
            )
        if not fields["length"]:
            contents = "empty: the ready-to-receive signal" if self._rtr_is_next else "empty"
        self._rtr_is_next = False
        return Crossing(self._sender, OPERATIONS[opcode].title, run.wire_size, contents, fields)


def _startup_contents(frame: StartupFrame) -> str:
    parts = [f"revision {frame.revision}", *["CRC"] * frame.crc, *["markers"] * frame.markers]
    if enhanced := frame.enhanced:
        parts.append(f"IRD {enhanced.ird}, ORD {enhanced.ord}")
        parts += [f"RTR {'/'.join(sorted(enhanced.rtr))}"] * enhanced.peer_to_peer
    parts += [f"{len(frame.private_data)} octets of private data"] * bool(frame.private_data)
    return ", ".join(parts)
