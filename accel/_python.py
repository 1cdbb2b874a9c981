"""The pure-Python twin of the C extension: the same functions, giving the same bytes.

A `phase` is the position in the stream modulo 512, or None when there are no markers.
"""

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from typing_extensions import Buffer

Octets = bytes | bytearray | memoryview

BAD_CRC, BAD_MARKER = 2, 3  # RFC 5044 section 8
_T_FLAG, _L_FLAG = 0x80, 0x40
_OFFSET_WIDTH = {14: 8, 18: 4}  # a DDP header ends in its TO or its MO


def _table_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_TABLE = [_table_entry(octet) for octet in range(256)]


def crc32c(data: "Buffer", value: int = 0) -> int:
    """The CRC32c of data, continuing from that of what came before."""
    if not 0 <= operator.index(value) <= 0xFFFFFFFF:
        raise ValueError("value must fit in 32 bits")
    view = memoryview(data)
    if not view.c_contiguous:
        raise BufferError("the buffer is not C-contiguous")
    crc, table = int(value) ^ 0xFFFFFFFF, _TABLE
    for octet in view.cast("B") if view.nbytes else b"":
        crc = table[crc & 0xFF ^ octet] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def fpdu_size(ulpdu_length: int, phase: int | None) -> int:
    """The stream octets that an FPDU takes up. A marker belongs to what follows it."""
    size = (ulpdu_length + 5 & ~3) + 4
    return size if phase is None else size + 4 * len(range(-phase % 512, size, 508))


def frame(header: bytes, payload: Octets, room: int, phase: int | None, crc: bool, /) -> bytes:
    """Cuts `payload` into DDP segments of `room` octets, and returns their FPDUs.

    `header` is that of the first segment, with the L flag that the last is to have. With an
    empty header, the payload is one whole ULPDU.
    """
    _check_phase(phase)
    if len(header) not in _OFFSET_WIDTH and (header or len(payload) > room):
        raise ValueError("not a DDP header")
    if not 0 < room <= 0xFFFF - len(header):
        raise ValueError("room does not fit a ULPDU")
    out = bytearray()
    for done in range(0, len(payload) or 1, room):
        head = _advanced(header, done) if done else header
        if done + room < len(payload):
            head = _without_last(head)
        out += _fpdu(head + payload[done : done + room], _after(phase, len(out)), crc)
    return bytes(out)


def scan(
    data: Octets, start: int, stop: int, phase: int | None, crc: bool, /
) -> tuple[int, int, bytes, int, int] | None:
    """Checks the run of FPDUs at `start`: those that hold contiguous segments of one message.

    Returns None if the first is not whole. Otherwise: its fault or 0, where the run ends, the
    first header with the L flag of the last, the payload's length, and the number of FPDUs.
    A later FPDU with a fault ends the run, and is reported when it comes first.
    """
    fpdus = _split(data, start, stop, phase)
    first = next(fpdus, None)
    if first is None:
        return None
    fault, header = _fault(first, crc), first.header
    end, length, count = start + len(first.wire), len(first.payload), 1
    while not fault and _is_open(header) and (fpdu := next(fpdus, None)):
        wraps = _offset(header) + length >> 8 * _OFFSET_WIDTH[len(header)]
        continues = fpdu.header and _without_last(fpdu.header) == _advanced(header, length)
        if wraps or not continues or _fault(fpdu, crc):
            break
        header = fpdu.header[:1] + header[1:]
        end, length, count = end + len(fpdu.wire), length + len(fpdu.payload), count + 1
    return fault, end, header, length, count


def place(
    data: Octets, start: int, stop: int, phase: int | None, out: memoryview, skip: int, /
) -> int:
    """Copies a run's payload, less `skip` octets, until `out` is full. Returns how many."""
    if skip < 0:
        raise ValueError("negative size")
    payload = _payload(data, start, stop, phase)[skip : skip + len(out)]
    out[: len(payload)] = payload
    return len(payload)


def gather(data: Octets, start: int, stop: int, phase: int | None, size: int, /) -> bytes:
    """The first `size` octets of a run's payload."""
    payload = _payload(data, start, stop, phase)
    if not 0 <= size <= len(payload):
        raise ValueError("the FPDUs hold less than that")
    return payload[:size]


class _Fpdu(NamedTuple):
    wire: bytes
    phase: int | None
    header: bytes
    payload: bytes


def _check_phase(phase: int | None) -> None:
    if phase is not None and phase not in range(0, 512, 4):
        raise ValueError("not a phase")


def _after(phase: int | None, size: int) -> int | None:
    return None if phase is None else (phase + size) % 512


def _markers(size: int, phase: int | None) -> list[tuple[int, int]]:
    """The position and FPDUPTR of each marker in an FPDU (RFC 5044 section 4.3)."""
    if phase is None:
        return []
    length_field = 4 if phase == 0 else 0
    return [(at, at and at - length_field & 0xFFFF) for at in range(-phase % 512, size, 512)]


def _fpdu(ulpdu: bytes, phase: int | None, crc: bool) -> bytearray:
    fpdu = bytearray(len(ulpdu).to_bytes(2) + ulpdu)
    fpdu += bytes(-len(fpdu) % 4)
    for at, pointer in _markers(fpdu_size(len(ulpdu), phase), phase):
        fpdu[at:at] = pointer.to_bytes(4)
    return fpdu + (crc32c(fpdu) if crc else 0).to_bytes(4, "little")


def _split(data: Octets, start: int, stop: int, phase: int | None) -> Iterator[_Fpdu]:
    _check_phase(phase)
    if not 0 <= start <= stop <= len(data):
        raise ValueError("start or stop is outside the data")
    while (length_field := start + (4 if phase == 0 else 0)) + 2 <= stop:
        length = int.from_bytes(data[length_field : length_field + 2])
        size = fpdu_size(length, phase)
        if start + size > stop:
            return
        wire = bytes(data[start : start + size])
        plain = bytearray(wire)
        for at, _ in reversed(_markers(size, phase)):
            del plain[at : at + 4]
        ulpdu = bytes(plain[2 : 2 + length])
        header_size = 14 if plain[2] & _T_FLAG else 18
        yield _Fpdu(wire, phase, ulpdu[:header_size], ulpdu[header_size:])
        start, phase = start + size, _after(phase, size)


def _payload(data: Octets, start: int, stop: int, phase: int | None) -> bytes:
    return b"".join(fpdu.payload for fpdu in _split(data, start, stop, phase))


def _fault(fpdu: _Fpdu, crc: bool) -> int:
    if crc and crc32c(fpdu.wire[:-4]) != int.from_bytes(fpdu.wire[-4:], "little"):
        return BAD_CRC
    for at, pointer in _markers(len(fpdu.wire), fpdu.phase):
        # The reserved half and the low two bits are ignored (RFC 5044 section 4.2).
        if int.from_bytes(fpdu.wire[at + 2 : at + 4]) & ~3 != pointer:
            return BAD_MARKER
    return 0


def _is_open(header: bytes) -> bool:
    whole = len(header) == (14 if header and header[0] & _T_FLAG else 18)
    return whole and not header[0] & _L_FLAG


def _without_last(header: bytes) -> bytes:
    return bytes([header[0] & ~_L_FLAG]) + header[1:]


def _offset(header: bytes) -> int:
    return int.from_bytes(header[-_OFFSET_WIDTH[len(header)] :])


def _advanced(header: bytes, octets: int) -> bytes:
    width = _OFFSET_WIDTH[len(header)]
    return header[:-width] + ((_offset(header) + octets) % (1 << 8 * width)).to_bytes(width)
