"""A case's connection: its set-up, what the peer must send on it, and its end."""

import socket
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from iwarp._causes import Code
from iwarp._errors import ConnectionLost, ProtocolError
from iwarp.check._channel import Channel
from iwarp.check._frames import Frame
from iwarp.check._quirks import BARE_CLOSE, Tolerance
from iwarp.check._verdicts import (
    Failed,
    HungUp,
    NoTerminate,
    Refused,
    Silence,
    Skipped,
    Unexpected,
    checked_codes,
    code_of,
    judge,
    require,
    words,
)
from iwarp.mpa import Offer, Rtr, StartupFrame
from iwarp.mpa._startup import REPLY_KEY, REQUEST_KEY, UNNEGOTIATED
from iwarp.rdmap._headers import ReadRequest
from iwarp.testing import Peer, Segment
from iwarp.testing._peer import RTRS, rtr_kind

# With STag 1, since some adapters refuse 0, and only two cases are about that rule.
EMPTY_WRITE, EMPTY_READ = RTRS[Rtr.WRITE], RTRS[Rtr.READ]
NO_STAG = 0x7A5EC3A5  # taken to be none of the peer's


class Link(Channel):
    def __init__(self, peer: Peer, usual: Frame, tolerance: Tolerance, *, initiator: bool) -> None:
        """`usual` is our Request. A Reply takes only its private data and its C flag from it."""
        super().__init__(peer, tolerance, initiator=initiator)
        self.ours = self.theirs = usual
        self.accepted = False  # both frames have passed, and neither refuses

    # The startup frames

    def receive_startup(self) -> Frame:
        error = None
        with self._waiting(self.peer.timeout):
            try:
                self.peer.recv_startup()
            except ProtocolError as caught:
                error = caught
        data = (self.peer.reply if self.initiator else self.peer.request) or b""
        if len(data) < 20 or not data.startswith(REPLY_KEY if self.initiator else REQUEST_KEY):
            raise Failed(str(error))
        self.theirs = Frame.unpack(data)
        if not self.initiator:
            self.ours = replace(
                self.theirs.answer(), private_data=self.ours.private_data, crc=self.ours.crc
            )
        elif self.theirs.rejected:
            why = self.theirs.private_data
            said = f", and the private data {why[:64]!r}{'...' * (len(why) > 64)}" * bool(why)
            raise Refused(f"a rejection: {self.theirs}{said}")
        require(not error, str(error))
        self.accepted = self.initiator
        return self.theirs

    def offer(self, *, cuts: Iterable[int] = (), **changes: Any) -> None:
        """Sends our startup frame, with changes."""
        self.ours = replace(self.ours, **changes)
        if not (self.initiator or self.ours.is_safe_reply):
            raise ValueError("a Reply with a PD_Length over 256 would crash Linux siw's kernel")
        with suppress(ConnectionLost):  # the next wait tells how it ended
            self.peer.send_startup(self.ours.pack(), cuts=cuts, pause=self.pause)
        self.accepted = not (self.initiator or self.ours.rejected)

    def shake(self, **changes: Any) -> Frame:
        """Completes the exchange of frames, and returns the peer's."""
        self.offer(**changes)
        return self.receive_startup() if self.initiator else self.theirs

    def handshake(self, **options: Any) -> StartupFrame:
        given = {name: value for name, value in options.items() if value is not None}
        offer = Offer(**given)
        changes = {name: getattr(offer, name) for name in given}
        if offer.revision:
            changes["s"] = offer.revision == 2 and (self.initiator or self.theirs.s)
        if "rtr" in given and self.initiator:
            changes["peer_to_peer"] = bool(offer.rtr)
        elif "rtr" in given:  # a Reply flags one kind
            common = replace(self.theirs, rtr=offer.rtr & self.theirs.rtr or offer.rtr).choice
            changes["rtr"] = frozenset([common] if common else [])
        self.shake(**changes)
        self.pass_rtr()
        theirs = self.peer.reply if self.initiator else self.peer.request
        parsed = StartupFrame.parse(theirs or b"", reply=self.initiator)
        assert parsed
        return parsed[0]

    def pass_rtr(self) -> None:
        """Sends the RTR, or takes the peer's, if the Reply calls for one."""
        kind = (self.theirs if self.initiator else self.ours).choice
        if kind and self.initiator:
            self.send(RTRS[kind])
            self._rtr_read = kind is Rtr.READ
        elif kind:
            with self._waiting(self.peer.timeout):
                first = self._whole(time.monotonic() + self.peer.timeout)
            if rtr_kind(first) is not kind:
                raise Unexpected(first)
            if kind is Rtr.READ:
                self.send(first.response())

    @property
    def ird(self) -> int | None:
        """How many Reads we may have outstanding, if the frames say."""
        if not (self.theirs.s and self.ours.s) or self.theirs.ird == UNNEGOTIATED:
            return None
        return min(self.theirs.ird, self.ours.ord)

    def need_reads(self, count: int = 1) -> None:
        if (1 if self.ird is None else self.ird) < count:
            raise Skipped(f"this needs an IRD of {count} or more")

    def need_crc(self) -> None:
        if not (self.ours.crc or self.theirs.crc):
            raise Skipped("neither side asks for CRCs")

    # What must come

    def expect(self, op: str, deadline: float | None = None) -> Segment:
        wanted = Segment(op).op  # which refuses a mistyped name
        if (segment := self.recv(deadline=deadline)).op != wanted:
            raise Unexpected(segment, late=self.is_late)
        return segment

    def expect_nothing(self) -> None:
        with suppress(Silence):
            raise Unexpected(self.recv(self.quiet), late=self.is_late)

    def may_close(self) -> bool:
        """Whether the close that has just come is tolerated in place of a Terminate."""
        return not self._broke_off and self._tolerance.waives(BARE_CLOSE)

    def any_terminate(self) -> Segment:
        try:
            segment = self.recv()
        except HungUp as end:
            if self.may_close():
                raise NoTerminate(f"no Terminate: {end}") from None
            raise Failed(f"no Terminate: {end}") from None
        require(segment.op == "terminate", f"no Terminate: the peer went on with {words(segment)}")
        size = len(segment.payload)
        require(code_of(segment), f"a Terminate of {size} octets, too short for a code")
        return segment

    def expect_terminate(self, *codes: Code) -> str:
        wanted = checked_codes(codes)
        try:
            return self.judge(self.any_terminate(), wanted)
        except NoTerminate as close:
            return str(close)

    def judge(self, terminate: Segment, codes: Collection[Code]) -> str:
        """Requires one of the codes, or what a tolerated quirk makes of it."""
        if self._tolerance.accepts(terminate, codes, put_right=self._put_right):
            return words(terminate, late=self.is_late)
        return judge(terminate, codes, late=self.is_late)

    def expect_tagged(self, op: str, stag: int, offset: int, most: int) -> bytes:
        """A whole tagged message. That its segments come in order is only a SHOULD."""
        pieces, size, deadline = [], 0, time.monotonic() + self.peer.timeout
        while True:
            segment = self.expect(op, deadline)
            if segment.payload:  # an empty one is placed nowhere (RFC 5041 section 5.2)
                pieces.append(segment)
            size += len(segment.payload)
            require(size <= most, f"{size} octets, where {most} are due")
            if segment.last:
                break
            require(time.monotonic() < deadline, "a tagged message that never ended")
        data = b""
        for piece in sorted(pieces, key=attrgetter("offset")):
            if (piece.stag, piece.offset) != (stag, due := offset + len(data)):
                where = f"STag {piece.stag:#010x} at {piece.offset:#x}"
                raise Failed(f"data for {where}, not STag {stag:#010x} at {due:#x}")
            data += piece.payload
        return data

    def response_to(self, request: Segment) -> bytes:
        read = ReadRequest.unpack(request.payload)
        data = self.expect_tagged("read_response", read.sink_stag, read.sink_offset, read.length)
        require(len(data) == read.length, f"{len(data)} octets, where {read.length} are due")
        return data

    def read(self, stag: int, offset: int, length: int, **sink: int) -> bytes:
        self.need_reads()
        self.send(request := Segment.read_request(stag, offset, length, **sink))
        return self.response_to(request)

    def expect_end(self) -> HungUp:
        try:
            raise Unexpected(self.recv(), late=self.is_late)
        except HungUp as end:
            return end
        except Silence:
            raise Failed(f"the connection was still open after {self.peer.timeout:g} s") from None

    def expect_close(self) -> str:
        return str(self.expect_end())

    def finish(self) -> None:
        """Sends a FIN, and goes on listening."""
        with suppress(OSError):  # the next wait tells how it ended
            self.peer.sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Lets the peer finish first: a stock rping stumbles if its connections overlap."""
        with self.peer, suppress(Failed, OSError):
            if self.initiator and self.accepted and self.ours.peer_to_peer and not self.seen:
                self._be_announced()
            self.finish()
            self._sent, deadline = False, time.monotonic() + min(self.peer.timeout, 1)
            while (left := deadline - time.monotonic()) > 0:
                self.recv_fpdu(left)

    def _be_announced(self) -> None:
        """siw's kernel can crash if a peer-to-peer connection ends before it has read an FPDU."""
        if not self._sent:
            self.pass_rtr()
        self.send(EMPTY_WRITE if self.ird == 0 else EMPTY_READ)
        with suppress(Silence):
            self.recv_fpdu(min(self.peer.timeout, 1) if self.ird == 0 else None)
