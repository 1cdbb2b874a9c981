"""MPA Requests and Replies as a bystander reads them, who goes on where an endpoint would stop."""

from dataclasses import replace
from typing import NamedTuple

from iwarp._arguments import Octets
from iwarp._errors import ProtocolError
from iwarp.capture._rules import Fault, Rule
from iwarp.mpa._startup import REPLY_KEY, REQUEST_KEY, StartupFrame

KEYS = REQUEST_KEY, REPLY_KEY
HEADER_SIZE = 20
ERDMA = 129
_ERDMA_EXTRA = 8  # a cookie and a congestion control algorithm, not counted in PD_Length
_REVISION = 17


class Reading(NamedTuple):
    frame: StartupFrame
    fault: Fault | None


def may_begin(data: Octets) -> bool:
    return any(key.startswith(data[: len(key)]) for key in KEYS)


def frame_size(data: Octets) -> int:
    """Takes at least the header."""
    extra = _ERDMA_EXTRA if data[_REVISION] == ERDMA else 0
    return HEADER_SIZE + extra + int.from_bytes(data[18:HEADER_SIZE])


def is_whole_frame(data: bytes) -> bool:
    return data.startswith(KEYS) and len(data) >= HEADER_SIZE and frame_size(data) == len(data)


def refusal(data: bytes, *, reply: bool) -> str | None:
    """Why an endpoint would refuse a stream that begins like this, if it would."""
    try:
        StartupFrame.parse(data, reply=reply)
    except ProtocolError as error:
        return str(error)
    return None


def read(wire: bytes) -> Reading:
    """Takes at least the header. What the capture has cut from the rest is left out."""
    reply, revision = wire.startswith(REPLY_KEY), wire[_REVISION]
    lacking = frame_size(wire) - len(wire)
    problem = refusal(wire, reply=reply)
    if not problem and (not lacking or len(wire) >= HEADER_SIZE + 4):
        frame = _parse(wire + bytes(lacking), reply)
        kept = frame.private_data[: max(0, len(frame.private_data) - lacking)]
        return Reading(replace(frame, private_data=kept), None)

    # The flags mean the same in every revision, so read it as the first.
    data = wire[HEADER_SIZE + _ERDMA_EXTRA * (revision == ERDMA) :][:512]
    frame = _parse(wire[:_REVISION] + b"\1" + len(data).to_bytes(2) + data, reply)
    frame = replace(frame, revision=revision)
    if revision == ERDMA:
        cookie, algorithm = wire[HEADER_SIZE:24].hex(), int.from_bytes(wire[27:28]) & 0xF
        text = f"revision {ERDMA} is that of Alibaba's erdma, which talks only to itself"
        return Reading(frame, (Rule.ERDMA, f"{text} (cookie {cookie}, congestion {algorithm})"))
    return Reading(frame, (Rule.BAD_STARTUP, problem) if problem else None)


def _parse(wire: bytes, reply: bool) -> StartupFrame:
    parsed = StartupFrame.parse(wire, reply=reply)
    assert parsed
    return parsed[0]
