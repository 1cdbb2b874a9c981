"""Outgoing FPDUs: how large each may be, and how they are packed into records for TCP.

A record is what one `send` with MSG_EOR takes, so TCP begins a segment where a record begins.
One record for each FPDU would be simplest, but it runs at a thirtieth of a socket's speed.

The tolerance `whole-trailer` decides how many FPDUs may share one. Linux siw reports a false
CRC error if TCP cuts an FPDU inside its pad and CRC. Every FPDU is a multiple of 4 long, so
when the MSS is one too, cuts fall only on multiples of 4, and an FPDU with no pad is safe in a
record of any size. Any other FPDU goes in a record that fits one segment; but on loopback, whose
MSS is odd and can grow little further, full FPDUs go on for as long as no cut can meet a trailer.
"""

from iwarp._arguments import Octets
from iwarp.accel._backend import frame
from iwarp.accel._python import fpdu_size

MIN_MULPDU, MAX_MULPDU = 128, 64768  # RFC 5044 section 3
DEFAULT_EMSS = 1460

# Python's work for each record is then a small part of the whole, and memory stays bounded.
_LARGEST_RECORD = 512 * 1024
# Messages that share a record are copied once more, which pays only for small ones.
_LARGEST_SHARED = 128 * 1024
# Loopback's MSS moves between odd values as the window opens, so a large one is not trusted.
_UNSTEADY_EMSS = 16 * 1024
_LARGEST_MSS, _TCP_OPTIONS = 65535 - 40, 40  # options such as SACK come and go
_LONGEST_TRAILER = 3 + 4  # the pad and the CRC


def mulpdu_for(emss: int, *, markers: bool) -> int:
    """The largest ULPDU whose FPDU fits a TCP segment (RFC 5044 section 4.5)."""
    overhead = 6 + emss % 4 + (4 * -(-emss // 512) if markers else 0)
    return max(MIN_MULPDU, min(emss - overhead, MAX_MULPDU))


def _safe_span(emss: int, size: int) -> int:
    """How long a record of FPDUs of one size may be, so that TCP cannot cut a trailer."""
    shortest, longest = max(1, emss - _TCP_OPTIONS), max(emss, _LARGEST_MSS)
    for cut in range(1, _LARGEST_RECORD // shortest + 1):
        earliest, latest = cut * shortest, cut * longest
        if earliest // size != (latest + _LONGEST_TRAILER) // size:
            return max(emss, earliest)
    return _LARGEST_RECORD


class Framer:
    """Builds one record at a time: `fit` and `add` for each message, then `take`."""

    __slots__ = (
        "_cap",
        "_emss",
        "_full_size",
        "_limit",
        "_max_record",
        "_pieces",
        "_size",
        "_span",
        "_stride",
        "_strided",
        "_whole_trailers",
        "crc",
        "fpdus",
        "mulpdu",
        "phase",
    )

    def __init__(self, *, crc: bool, markers: bool, emss: int, mulpdu: int | None = None) -> None:
        self.crc = crc
        self.phase = 0 if markers else None
        self._whole_trailers = crc and not markers  # a peer that asks for markers is not siw
        self._cap = mulpdu or MAX_MULPDU
        self._pieces: list[bytes] = []
        self._size = self._stride = self._strided = 0
        self.fpdus = 0
        self.set_emss(emss)

    def set_emss(self, emss: int) -> None:
        """Follows TCP's segment size. To be called between records."""
        self._emss = emss
        self.mulpdu = min(self._cap, mulpdu_for(emss, markers=self.phase is not None))
        self._full_size = fpdu_size(self.mulpdu, None)
        self._span = _safe_span(emss, self._full_size)
        cuts_are_safe = emss % 4 == 0 and emss < _UNSTEADY_EMSS
        self._max_record = _LARGEST_RECORD if cuts_are_safe or not self._whole_trailers else emss
        self._limit = self._max_record

    def fit(self, header_size: int, left: int, uncut: bool) -> int | None:
        """How many of a message's remaining payload octets go in this record, if any FPDU does.

        If that is not all of them, the record is complete. `uncut` asks that the message's last
        FPDU lie within one TCP segment.
        """
        alone = not self._size  # a record takes at least one FPDU, however small the MSS
        if self._stride or (not alone and self._size + left > _LARGEST_SHARED):
            return None
        room, limit, full_size = self.mulpdu - header_size, self._limit, self._full_size
        full = (left - 1) // room if left > room else 0  # the FPDUs before the last
        one_segment = limit if limit < self._emss else self._emss
        if full and self._whole_trailers and (self.mulpdu + 2) % 4:
            limit = one_segment
        last_limit = one_segment if uncut or (self._whole_trailers and left % 4) else limit
        last_size = fpdu_size(header_size + left - full * room, None)
        if self._size + full * full_size + last_size <= last_limit or (alone and not full):
            self._limit = last_limit
            return left
        count = min(full, max((limit - self._size) // full_size, alone))
        if count <= 0:
            return None
        if alone and limit < _LARGEST_RECORD:  # one pass frames many small records, all alike
            count = max(count, self._span // full_size)
            self._stride = count * full_size
            count = min(full, count * (_LARGEST_RECORD // self._stride))
            self._strided = count * full_size
            if count == full:  # and the last FPDU, for a record of its own
                return left
        return count * room

    def add(self, header: bytes, payload: Octets) -> None:
        """Frames what `fit` allowed. `header` is the first segment's, with the last one's L."""
        room = self.mulpdu - len(header)
        fpdus = frame(header, payload, room, self.phase, self.crc)
        self.fpdus += -(-len(payload) // room) or 1
        self._pieces.append(fpdus)
        self._size += len(fpdus)
        if self.phase is not None:
            self.phase = (self.phase + len(fpdus)) % 512

    def take(self) -> list[Octets]:
        """The record, or the several that hold one stretch of a long message: the last first."""
        framed, stride = b"".join(self._pieces), self._stride
        self._pieces.clear()
        self._size = self._stride = 0
        self._limit = self._max_record
        if not (stride and framed):
            return [framed]
        view = memoryview(framed)
        full, last = view[: self._strided], view[self._strided :]
        records: list[Octets] = [full[at : at + stride] for at in range(0, len(full), stride)]
        return [last, *reversed(records)] if last else records[::-1]
