"""The header fields that the action `set` can change, and what `corrupt` does."""

from dataclasses import replace
from typing import Any, NamedTuple

from iwarp.rdmap._headers import ATOMIC_REQUEST, READ_REQUEST, AtomicRequest, ReadRequest
from iwarp.testing._segment import Segment

BITS = {
    "stag": 32,
    "offset": 64,
    "msn": 32,
    "queue": 32,
    "last": 1,
    "opcode": 4,
    "ddp_version": 2,
    "rdmap_version": 2,
    "length": 32,
    "sink_stag": 32,
    "sink_offset": 64,
}
# A Request's or Reply's fields, by first bit and width (RFC 5044 section 7.1, RFC 6581 section 9).
OF_FRAMES = {
    "markers": (128, 1),
    "crc": (129, 1),
    "rejected": (130, 1),
    "enhanced": (131, 1),
    "revision": (136, 8),
    "pd_length": (144, 16),
    "ird": (162, 14),
    "ord": (178, 14),
}
ALL_BITS = BITS | {name: bits for name, (_, bits) in OF_FRAMES.items()}
_OF_READS = "length", "sink_stag", "sink_offset"


class Change(NamedTuple):
    field: str
    value: int
    relative: bool  # the value is added to the field


def _request(segment: Segment) -> ReadRequest | AtomicRequest | None:
    match segment.op, len(segment.payload):
        case "read_request", READ_REQUEST.size:
            return ReadRequest.unpack(segment.payload)
        case "atomic_request", ATOMIC_REQUEST.size:
            return AtomicRequest.unpack(segment.payload)
    return None


def width(segment: Segment, field: str) -> int:
    """The bits that a field has in this segment, or 0 if the segment has no such field."""
    if field in OF_FRAMES:
        return 0
    if field in _OF_READS and not isinstance(_request(segment), ReadRequest):
        return 0
    if field in ("msn", "queue") and segment.tagged:
        return 0
    is_message_offset = field == "offset" and not (segment.tagged or _request(segment))
    return 32 if is_message_offset else BITS[field]


def changed(segment: Segment, change: Change) -> Segment:
    """In a Read or Atomic Request, `stag` and `offset` are those of the memory that it names."""
    name, request = change.field, _request(segment)
    if not (bits := width(segment, name)):
        return segment

    def new(old: int) -> Any:
        return (old * change.relative + change.value) % (1 << bits)

    if request and name in ("stag", "offset", *_OF_READS):
        name = name if hasattr(request, name) else f"source_{name}"
        request = request._replace(**{name: new(getattr(request, name))})
        return replace(segment, payload=request.pack())
    if name == "opcode":
        return replace(segment, op=new(segment.pack()[1] & 0xF))
    return replace(segment, **{name: new(getattr(segment, name))})


def changed_frame(wire: bytes, change: Change) -> bytes:
    first, bits = OF_FRAMES[change.field]
    number, shift, mask = int.from_bytes(wire), 8 * len(wire) - first - bits, (1 << bits) - 1
    old = number >> shift & mask
    new = (old + change.value if change.relative else change.value) & mask
    return (number ^ (old ^ new) << shift).to_bytes(len(wire))


def corrupted(data: bytes, at: int) -> bytes:
    """With one octet inverted. An offset that lies outside moves to the nearest one inside."""
    spoilt = bytearray(data)
    if spoilt:
        spoilt[max(-len(data), min(at, len(data) - 1))] ^= 0xFF
    return bytes(spoilt)
