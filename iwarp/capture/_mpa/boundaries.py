"""Finding an FPDU where nothing says where one begins (RFC 5044 section 6).

Anything that looks like a DDP header is a candidate. From there the length fields are followed,
under each placement of markers that the octets allow, and what they lead to is scored.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from iwarp._arguments import Octets
from iwarp.accel._backend import crc32c
from iwarp.accel._python import fpdu_size
from iwarp.ddp._headers import TAGGED, UNTAGGED

MARKER_INTERVAL = 512
HEAD = 6 + UNTAGGED.size  # always enough of an FPDU to hold its header

# Version 1 of both protocols, no reserved bit set, and the queue that the opcode calls for.
_HEADER = re.compile(
    rb"[\x81\xc1][\x40\x42].{12}"
    rb"|[\x01\x41](?:[\x43-\x46\x48\x49].{4}\0\0\0\0|[\x41\x4a].{4}\0\0\0\x01"
    rb"|\x47.{4}\0\0\0\x02|\x4b.{4}\0\0\0\x03).{8}",
    re.DOTALL,
)
_CONTROL = re.compile(rb"[\x01\x41\x81\xc1][\x40-\x4b]")

# A point is worth very roughly 12 bits that chance would have to match.
_TAGGED, _UNTAGGED, _GOOD_CRC, _ZERO_CRC, _MARKER, _AT_START, _AT_END = 1, 2, 4, 1, 2, 1, 2
_PROOF = 4
_HINT = 2  # enough in a stream that is known to be iWARP, when no more of the FPDU will come
_LONGEST_WALK = 8
_LONG_TRAIN = 6
_EMPTY_TAGGED = fpdu_size(TAGGED.size, 0)
_MAX_CANDIDATES = 512  # in one search, whatever a payload imitates


class Boundary(NamedTuple):
    start: int
    phase: int | None


class Clues(NamedTuple):
    """What is known besides the octets."""

    is_iwarp: bool = False
    likely: int = 0  # where a segment began, or an FPDU was to; it may be outside the data
    crc: bool = False
    missing: int | None = None  # octets that the capture lacks next; None if more may yet come
    phases: Sequence[int | None] | None = None  # of the data's first octet, if that was agreed
    stag: bytes = b""  # the last that was used
    bad_markers: bool = False  # their sender is known to get them wrong


class _Walk(NamedTuple):
    points: int
    fpdus: int
    end: int
    broken: bool  # it led to something that is no FPDU
    summed: bool
    junk: dict[int, int]  # the start and header size of FPDUs whose CRC is neither right nor zero
    stags: list[bytes] | None  # None if there is more to go by than tagged headers


def is_header(header: Octets) -> bool:
    return bool(_HEADER.match(header))


def may_begin(data: Octets) -> bool:
    """Whether an FPDU could begin here, with or without a marker before it."""
    return bool(_CONTROL.match(data, 2) or (not any(data[:4]) and _CONTROL.match(data, 6)))


def advance(phase: int | None, octets: int) -> int | None:
    return None if phase is None else (phase + octets) % MARKER_INTERVAL


def marker_places(size: int, phase: int | None) -> range:
    return range(0) if phase is None else range(-phase % MARKER_INTERVAL, size, MARKER_INTERVAL)


def pointer_due(place: int, phase: int | None) -> int:
    """FPDUPTR counts from the length field, which follows a leading marker (section 4.3)."""
    return place - 4 if phase == 0 and place else place


def unmarked(wire: Octets, phase: int | None) -> bytearray:
    plain = bytearray(wire)
    for place in reversed(marker_places(len(wire), phase)):
        del plain[place : place + 4]
    return plain


def measure(data: Octets, start: int, phase: int | None) -> tuple[int, bytes] | None:
    """The size of the FPDU at `start` and its DDP header, if the data holds that much."""
    plain = unmarked(data[start : start + HEAD], phase)
    if len(plain) < 3 or len(plain) < 2 + (size := _header_size(plain[2])):
        return None
    length = int.from_bytes(plain[:2])
    return fpdu_size(length, phase), bytes(plain[2 : 2 + min(size, length)])


def _header_size(control: int) -> int:
    return TAGGED.size if control & 0x80 else UNTAGGED.size


def find(data: Octets, clues: Clues) -> Boundary | None:
    """The first place where the evidence for an FPDU suffices."""
    for _, field in zip(range(_MAX_CANDIDATES), _length_fields(data), strict=False):
        best, most = None, 0
        for boundary in _readings(data, field, clues):
            points = _score(data, boundary, clues)
            if points > most:
                best, most = boundary, points
        if best:
            return best
    return None


def standing_alone(data: bytes) -> Boundary | None:
    """How to read a segment that is whole FPDUs and nothing else."""
    if len(data) % 4 or not may_begin(data):
        return None
    found = find(data, Clues(missing=0))
    whole = found and not found.start and _walk(data, found, len(data)).end == len(data)
    return found if whole else None


def _length_fields(data: Octets) -> Iterator[int]:
    if _CONTROL.match(data, 2):  # a marker may be inside this header
        yield 0
    at = 3
    while match := _CONTROL.search(data, at):
        if _HEADER.match(data, at := match.start()):
            yield at - 2
        at += 1


def _readings(data: Octets, field: int, clues: Clues) -> Iterator[Boundary]:
    if clues.phases is not None:
        phases = [advance(phase, field) for phase in clues.phases]
    else:
        phases = [None]
        if field >= 4 and not any(data[field - 4 : field]):
            phases.append(4)
        phases += (MARKER_INTERVAL - ahead for ahead in _first_markers(data, field))
    for phase in phases:
        if phase == 4 and field >= 4:  # the marker before the length field is part of the FPDU
            yield Boundary(field - 4, 0)
        elif phase is None or (phase > 4 and not phase % 4):
            yield Boundary(field, phase)


def _first_markers(data: Octets, field: int) -> Iterator[int]:
    """How far past a length field the next marker may be. It points to its own FPDU's."""
    start = end = 0
    for ahead in range(0, min(MARKER_INTERVAL - 4, len(data) - field - 3), 4):
        word = int.from_bytes(data[field + ahead : field + ahead + 4])
        if ahead == end:
            if ahead and not word:
                yield ahead
            if word >> 16 < TAGGED.size:
                return
            start, end = ahead, ahead + fpdu_size(word >> 16, None)
        elif word == ahead - start:
            yield ahead


def _score(data: Octets, boundary: Boundary, clues: Clues) -> int:
    """Its points, or 0 if they are too few."""
    walk, start = _walk(data, boundary, _LONGEST_WALK, clues.bad_markers), boundary.start
    if not walk.fpdus:
        return 0
    at_start, final = start == clues.likely, clues.missing is not None
    at_end = walk.end in (len(data), len(data) + (clues.missing or 0))
    points = walk.points + _AT_START * at_start + _AT_END * at_end
    if clues.crc and start in walk.junk and not at_start:
        return 0
    if clues.is_iwarp:
        points += bool(clues.stag) and data[start + 4 : start + 8] == clues.stag
        needed = _HINT if final and not walk.broken else _PROOF
        return points if points >= needed else 0
    # Any repeated pattern can pass for a train of tagged headers.
    points -= 2 * _TAGGED * sum(size == TAGGED.size for size in walk.junk.values())
    if walk.stags is not None and not _are_stags(walk.stags, fill_segment=at_start and at_end):
        return 0
    # Other traffic may carry an FPDU, as when a capture file is copied, but not a train of them.
    train = not walk.broken and (at_start or final or walk.fpdus > 2 or walk.end - start > 1 << 14)
    return points if points >= _PROOF and (train or (at_start and walk.summed)) else 0


def _are_stags(stags: list[bytes], *, fill_segment: bool) -> bool:
    """Floating-point numbers often have a tagged header's two octets, and zeros for a CRC."""
    recur = len(set(stags)) < len(stags)
    return all(map(any, stags)) and (fill_segment or recur or len(stags) >= _LONG_TRAIN)


def _walk(data: Octets, boundary: Boundary, most: int, bad_markers: bool = False) -> _Walk:
    (at, phase), points, fpdus, summed = boundary, 0, 0, False
    junk: dict[int, int] = {}
    stags: list[bytes] | None = []
    while fpdus < most and (found := measure(data, at, phase)):
        size, header = found
        wire = data[at : at + size]
        places = marker_places(0 if bad_markers else len(wire) - 3, phase)
        pointers = [int.from_bytes(wire[place : place + 4]) & ~3 for place in places]
        if not is_header(header) or pointers != [pointer_due(place, phase) for place in places]:
            return _Walk(points, fpdus, at, True, summed, junk, stags)
        points += _TAGGED if len(header) == TAGGED.size else _UNTAGGED
        points += _MARKER * sum(map(bool, pointers))
        if len(wire) == size:
            stored = int.from_bytes(wire[-4:], "little")
            good = stored == crc32c(wire[:-4])
            points += _GOOD_CRC if good else _ZERO_CRC * (not stored)
            summed |= good
            if stored and not good:
                junk[at] = len(header)
        if summed or any(pointers) or len(header) != TAGGED.size:
            stags = None
        elif stags is not None and size > _EMPTY_TAGGED:  # an RTR's STag may well be 0
            stags.append(header[2:6])
        at, phase, fpdus = at + size, advance(phase, size), fpdus + 1
    return _Walk(points, fpdus, at, False, summed, junk, stags)
