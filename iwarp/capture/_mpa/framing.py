"""The FPDUs of one direction: followed by their lengths, and searched for when that fails."""

from typing import Protocol

from iwarp.accel._backend import scan
from iwarp.accel._python import BAD_CRC, BAD_MARKER
from iwarp.capture._mpa import boundaries as _boundaries
from iwarp.capture._mpa.boundaries import MARKER_INTERVAL, Clues, is_header
from iwarp.capture._mpa.damage import explain
from iwarp.capture._observer import Observer, Sighting
from iwarp.capture._records import Sender, Stamp
from iwarp.capture._rules import Fault, Rule
from iwarp.capture._tcp.window import Window
from iwarp.ddp._headers import L_FLAG, T_FLAG
from iwarp.mpa._deframer import Run

_SEARCHED = 140 * 1024  # a search keeps enough for two of the largest FPDUs
_CHEAP = 4096  # a search of more than this is repeated only when it has grown by half
_DOUBTS = 8  # CRC fields that match nothing, after which CRCs are taken to be off


class Direction(Protocol):
    """The stream whose FPDUs are followed."""

    sender: Sender
    window: Window


class Connection(Protocol):
    """The TCP connection of that stream."""

    @property
    def is_iwarp(self) -> bool: ...

    def confirm(self) -> Observer: ...


class Framing:
    __slots__ = (
        "_bad_markers",
        "_doubts",
        "_exchange",
        "_marker",
        "_next",
        "_origin",
        "_probation",
        "_retry",
        "_searching",
        "_seen",
        "_stream",
        "_tagged",
        "_unread",
        "_vetted",
        "crc",
        "found",
        "inferred",
        "markers",
        "steady",
    )

    def __init__(self, stream: Direction, exchange: Connection, seen: Sighting) -> None:
        self._stream, self._exchange = stream, exchange
        self.crc: bool | None = None
        self.markers: bool | None = None  # as the peer's startup frame asked
        self.found = self.inferred = False
        # These are offsets in the stream.
        self._origin: int | None = None  # where the startup frame ended
        self._next = 0  # where the next FPDU begins, or was to have begun
        self._unread = 0  # where the present search, or the last gap in it, began
        self._marker: int | None = None  # of any one marker, if markers have been inferred
        self._vetted = -1  # the last FPDU that a search has vouched for
        self._probation = 0  # until here, markers that were not announced may yet show
        self._retry = 0  # the size at which the window is worth another search
        self._searching = True
        self._bad_markers = False
        self._tagged = b""  # the last tagged header
        self._seen = seen
        self.steady = False  # the next octet begins an FPDU, and no doubt or marker is in the way
        self._doubts: list[tuple[Stamp, Fault]] = []

    @property
    def skipped(self) -> int:
        return self._stream.window.offset - self._next

    @property
    def inside_fpdu(self) -> bool:
        return not self._searching and bool(self._stream.window.data)

    @property
    def has_markers(self) -> bool | None:
        return self._phase(0) is not None if self.found else self.markers

    @property
    def _agreed(self) -> bool:
        return self._origin is not None and self.markers is not None

    def begin(self, origin: int) -> None:
        self._origin = self._next = self._unread = origin
        self._searching = False

    def passed_gap(self) -> None:
        self._unread, self._retry, self.steady = self._stream.window.offset, 0, False
        if self.skipped > 0 and not self._searching:
            self._searching = True
            self._exchange.confirm().lost(self._stream.sender, None)

    def take(self, payload: bytes, stamp: Stamp, observer: Observer) -> int:
        """The usual case, in a steady stream: whole messages, read in the segment that has them.

        Returns how many octets that was. Anything else is left for the window.
        """
        seen, start, size, summed = self._seen, 0, len(payload), self.crc is True
        seen.data, seen.phase, seen.first = payload, None, stamp
        seen.summed, seen.damaged, seen.last = summed, False, stamp
        run = seen.run
        while start + 2 < size and (control := payload[start + 2]) & L_FLAG:
            if (scanned := scan(payload, start, size, None, summed)) is None:
                break
            fault, stop, header, _, _ = scanned
            if fault or not (summed or is_header(header)):
                break
            if control >= T_FLAG:
                self._tagged = header
            # Setting up the old run again takes half as long as making a new one.
            Run.__init__(run, payload, start, None, scanned)
            seen.start, start = start, stop
            observer.fpdus(self._stream.sender, seen)
        self._next += start
        return start

    def read(self, missing: int | None) -> None:
        self._read(missing)
        window = self._stream.window
        at_boundary = not (window.data or self._searching) and self._next == window.offset
        settled = self.found and self.crc is not None and self._next >= self._probation
        self.steady = at_boundary and settled and missing is None and self._phase(0) is None

    def _read(self, missing: int | None) -> None:
        window = self._stream.window
        while window.data:
            if self._next == self._origin and not (self.found or self._searching):
                if len(window.data) < 8 and missing is None:
                    return
                self._check_first()
            if self._searching and not self._search(missing):
                return
            self._follow(missing)
            window.drop((self._unread if self._searching else self._next) - window.offset)
            if not self._searching:
                return

    def _check_first(self) -> None:
        """A sender that is wrong about markers would otherwise show only as garbage."""
        window, sender = self._stream.window, self._stream.sender
        if self.markers is None:
            self._searching = True
            return
        marked = not any(window.data[:4])
        if marked != self.markers and _boundaries.may_begin(window.data):
            how = "markers that were not" if marked else "no markers, though they were"
            self._report(window.stamp(0), (Rule.BAD_MARKER, f"the {sender} sends {how} asked for"))
            self.markers = marked

    def _phase(self, offset: int) -> int | None:
        marker = (self._origin if self.markers else None) if self._agreed else self._marker
        return None if marker is None else (offset - marker) % MARKER_INTERVAL

    def _report(self, stamp: Stamp, fault: Fault) -> None:
        self._exchange.confirm().report(self._stream.sender, stamp, *fault)

    # With a boundary

    def _follow(self, missing: int | None) -> None:
        window = self._stream.window
        data, seen = window.data, self._seen
        while (start := self._next - window.offset) < len(data):
            phase = self._phase(self._next)
            scanned = scan(data, start, len(data), phase, self.crc is not False)
            if not scanned:
                if missing is not None:
                    self._take_cut(start, phase)
                return
            fault, stop, header = scanned[:3]
            summed = self.crc is not False and not fault
            sound = summed or (not fault and is_header(header))
            doubtful = not sound or (not summed and self._next < self._probation)
            if doubtful and not self._agreed and self._next != self._vetted:
                self._lose(self._next)
                return
            first, damaged = window.stamp(start), self._bad_markers and not sound
            if fault:
                damaged = self._take_fault(fault, bytes(data[start:stop]), phase, first)
            elif summed and self.crc is None:
                self._turn_crc_on()
            seen.run, seen.data, seen.start = Run(data, start, phase, scanned), data, start
            seen.phase, seen.first, seen.last = phase, first, window.stamp(stop - 1)
            seen.summed, seen.damaged = summed, damaged
            self._hand_on(seen)
            self._next = window.offset + stop
            if damaged or not (sound or is_header(header)):
                # If its length is wrong too, the next FPDU may be anywhere.
                sure = fault == BAD_MARKER or (is_header(header) and self._is_boundary(stop))
                self._lose(self._next if sure else window.offset + start + 4)
                return

    def _is_boundary(self, at: int) -> bool:
        """Whether a segment ends at that place in the window, or a header follows it.

        That vouches for a damaged FPDU's length, so its payload is not searched. A Terminate
        quotes a length and a header, which would pass for an FPDU.
        """
        window = self._stream.window
        if window.offset + at in window.ends:
            return True
        following = _boundaries.measure(window.data, at, self._phase(window.offset + at))
        return following is not None and is_header(following[1])

    def _hand_on(self, seen: Sighting) -> None:
        header = seen.run.header
        if header and header[0] & T_FLAG:
            self._tagged = header
        self.found = True
        self._exchange.confirm().fpdus(self._stream.sender, seen)

    def _take_fault(self, fault: int, wire: bytes, phase: int | None, stamp: Stamp) -> bool:
        """Returns whether the FPDU is damaged."""
        rule, text = explain(fault, wire, phase, first=not self.found)
        if fault == BAD_CRC and self.crc is None:
            # With CRCs off the field may hold anything (RFC 5044 section 4.1).
            self._doubts.append((stamp, (rule, text)))
            if not any(wire[-4:]) or len(self._doubts) == _DOUBTS:
                self.crc = False
            return False
        self._report(stamp, (rule, text))
        self._bad_markers |= rule is Rule.BAD_MARKER
        return rule is not Rule.UNSUMMED_TERMINATE

    def _turn_crc_on(self) -> None:
        self.crc = True
        for stamp, fault in self._doubts:
            self._report(stamp, fault)

    def _take_cut(self, start: int, phase: int | None) -> None:
        """The last FPDU before a gap. Its length still tells where the next one is."""
        window = self._stream.window
        measured = _boundaries.measure(window.data, start, phase)
        if not measured:
            return
        size, header = measured
        sound = is_header(header)
        # Where the boundary is certain, a wrong header is the sender's doing.
        if not sound and (self.inferred or self._bad_markers or not self._agreed):
            self._lose(self._next + 4)
            return
        part = window.data[start:]
        padded = part + bytes(size - len(part))
        scanned = scan(padded, 0, size, phase, False)
        assert scanned
        seen = Sighting()
        seen.run, seen.data, seen.start, seen.phase = Run(padded, 0, phase, scanned), part, 0, phase
        seen.first, seen.last = window.stamp(start), window.stamp(len(window.data) - 1)
        plain = _boundaries.unmarked(part, phase)
        seen.present = min(seen.run.length, len(plain) - 2 - len(header))
        self._hand_on(seen)
        if sound:
            self._next += size
        else:
            self._lose(self._next + 4)

    # Without one

    def _lose(self, offset: int) -> None:
        """Begins a search there."""
        self._searching, self._unread, self._retry = True, offset, 0

    def _search(self, missing: int | None) -> bool:
        window, exchange = self._stream.window, self._exchange
        if missing is None and len(window.data) < self._retry:
            return False
        clues = Clues(
            is_iwarp=exchange.is_iwarp,
            likely=max(self._unread, self._next) - window.offset,
            crc=bool(self.crc),
            missing=missing,
            phases=[self._phase(window.offset)] if self._agreed else None,
            stag=self._tagged[2:6],
            bad_markers=self._bad_markers,
        )
        boundary = _boundaries.find(window.data, clues)
        if not boundary:
            window.drop(max(0, len(window.data) - _SEARCHED))
            self._retry = len(window.data) * 3 // 2 if len(window.data) > _CHEAP else 0
            return False

        offset, stamp = window.offset + boundary.start, window.stamp(boundary.start)
        skipped, sender = offset - self._next, self._stream.sender
        observer = exchange.confirm()
        if skipped:
            observer.lost(sender, skipped if skipped > 0 else None)
        if not self.inferred and (skipped or self._origin is None):
            self.inferred = True
            why = f"after {skipped} octets" if skipped > 0 else "inside an FPDU"
            why += " that could not be followed"
            why = why if self._origin is not None else "since the capture lacks its startup frame"
            text = f"the {sender}'s FPDU boundaries are inferred from here, {why}"
            observer.report(sender, stamp, Rule.INFERRED, text)
        if not self.found:
            self._probation = offset + 2 * MARKER_INTERVAL
        self._marker = None if boundary.phase is None else offset - boundary.phase
        self._next = self._vetted = offset
        self._searching, self._retry = False, 0
        return True
