"""One iWARP connection, from its startup frames to the record that sums it up."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from iwarp._addresses import show
from iwarp.capture._detail import Detail
from iwarp.capture._mpa import handshake as _handshake
from iwarp.capture._mpa.exchange import Exchange
from iwarp.capture._observer import Sighting
from iwarp.capture._rdmap.assembly import TITLES, Heads
from iwarp.capture._rdmap.side import Side
from iwarp.capture._rdmap.waits import Waits, is_adrift, tcp_fields
from iwarp.capture._records import (
    PEER,
    Closing,
    Connection,
    Event,
    Finding,
    Message,
    Sender,
    Stamp,
    Startup,
)
from iwarp.capture._rules import Rule
from iwarp.capture._ulp import private_data as _private_data
from iwarp.capture._ulp.upper import Upper
from iwarp.mpa import Rtr, StartupFrame
from iwarp.rdmap._headers import Opcode

MAX_REPORTS = 100  # of one rule on one connection


class _Ending(NamedTuple):
    sender: Sender
    stamp: Stamp
    reset: bool

    @property
    def how(self) -> str:
        return "reset" if self.reset else "closed"


class Conversation:
    """`earlier` is the attempt that this one repeats with revision 1, if it does."""

    def __init__(
        self,
        id: int,
        exchange: Exchange,
        detail: Detail,
        emit: Callable[[Event], None],
        hung_up: Callable[["Conversation"], None],
        earlier: "Conversation | None",
    ) -> None:
        self.id, self.exchange, self._emit = id, exchange, emit
        self._hung_up, self._earlier = hung_up, earlier
        heads = Heads()
        self._upper = upper = self._follow(detail.protocol, heads) if detail.commands else None
        self._sides = {
            sender: Side(id, sender, detail, heads, upper, emit, partial(self.report, sender))
            for sender in PEER
        }
        for sender, side in self._sides.items():
            side.peer = self._sides[PEER[sender]]
        self._waits = Waits(
            exchange, self._sides, self.report, lambda: bool(upper and upper.decoder)
        )
        self._tells_closings, self._is_timely = detail.closings, detail.is_timely
        if earlier:
            earlier._waits.stop()
        self._frames: dict[Sender, Startup] = {}
        self._findings: dict[str, int] = earlier._findings if earlier else {}
        self._first: Stamp | None = earlier._first if earlier else None
        self._last = Stamp(0, 0.0)
        self._reply_unseen = False  # there may have been one
        self.ending: _Ending | None = None
        self.suspended = False  # its story may go on in another connection
        self.over = False

    @property
    def _named_port(self) -> int:
        """The responder's, as its program named it."""
        return self.exchange.extent.asked_port or self.exchange.address("responder")[1]

    def _follow(self, protocol: str | None, heads: Heads) -> Upper:
        exchange = self.exchange
        ports = self._named_port, exchange.address("initiator")[1]
        delays = {sender: exchange.stream(sender).delays for sender in PEER}
        return Upper(self.id, protocol, ports, delays, heads, self._emit, self.report)

    def _note(self, stamp: Stamp) -> None:
        self._first = self._first or stamp
        if stamp > self._last:
            self._last = stamp

    def report(
        self, sender: Sender, stamp: Stamp, rule: Rule, text: str, duration: float | None = None
    ) -> None:
        self._note(stamp)
        if not self._is_timely(stamp.time, duration or 0.0):
            return
        count = self._findings[rule.label] = self._findings.get(rule.label, 0) + 1
        if count == MAX_REPORTS + 1:
            rule, text = Rule.REPEATED, f"from here on, {rule.label} is only counted"
            duration = None
        if count <= MAX_REPORTS + 1:
            self._emit(replace(rule.finding(text, stamp, self.id, sender), duration=duration))

    def add_earlier(self, finding: Finding) -> None:
        """One about packets that came before the connection's own."""
        if self._is_timely(finding.time, finding.duration or 0.0):
            self._findings[finding.rule] = self._findings.get(finding.rule, 0) + 1
            self._emit(finding)

    def startup(self, sender: Sender, frame: StartupFrame, wire: bytes, stamp: Stamp) -> None:
        self._note(stamp)
        shown = self._frames[sender] = self._startup(sender, frame, len(wire), stamp)
        self._emit(shown)
        self._waits.frames[sender] = stamp
        self._waits.is_storage |= bool(shown.application)
        self._sides[sender].begin()
        if self._upper:
            self._upper.startup(shown)
        if shown.application and shown.application.get("byte_swapped"):
            text = "the peer's SMB Direct IRD and ORD are byte-swapped: they should be big-endian"
            self.report(sender, stamp, Rule.SWAPPED_PRIVATE_DATA, text)
        if frame.reply:
            self._replied(frame, shown, stamp)
        elif self._earlier and (ending := self._earlier.ending):
            text = f"the {ending.sender} {ending.how} TCP in packet {ending.stamp.packet} after a"
            text += f" revision 2 Request from {show(self._earlier.exchange.address(sender))},"
            self.report(sender, stamp, Rule.FALLBACK, f"{text} so this one has revision 1")

    def _startup(self, sender: Sender, frame: StartupFrame, size: int, stamp: Stamp) -> Startup:
        enhanced, request = frame.enhanced, self._frames.get("initiator")
        asked = request.application if request else None
        return Startup(
            connection=self.id,
            sender=sender,
            packet=stamp.packet,
            time=stamp.time,
            wire_length=size,
            revision=frame.revision,
            crc=frame.crc,
            markers=frame.markers,
            rejected=frame.rejected,
            ird=enhanced.ird if enhanced else None,
            ord=enhanced.ord if enhanced else None,
            peer_to_peer=bool(enhanced and enhanced.peer_to_peer),
            rtr=tuple(kind for kind in Rtr if enhanced and kind in enhanced.rtr),
            private_data=frame.private_data,
            application=_private_data.recognise(frame, self._named_port, asked),
        )

    def _replied(self, reply: StartupFrame, shown: Startup, stamp: Stamp) -> None:
        request, initiator = self.exchange.request, self._sides["initiator"]
        for fault in _handshake.judge(request, reply, shown):
            self.report("responder", stamp, *fault)
        if initiator.whole and not initiator.totals.fpdus:
            if not self.exchange.stream("initiator").ending:  # else it had given up waiting
                initiator.rtr_due = _handshake.rtr_kinds(request, reply)
        elif initiator.whole and not self._reply_unseen:
            text = "the initiator sent an FPDU before this Reply"
            self.report("initiator", stamp, Rule.EARLY_FPDU, text)
        if request:
            for sender, side in self._sides.items():
                side.requests.ird = _handshake.read_limit(request, reply, sender)

    def fpdus(self, sender: Sender, seen: Sighting) -> None:
        side = self._sides[sender]
        if not side.totals.fpdus:
            self._first = self._first or seen.first
            self._check_turn(sender, seen)
        if seen.last > self._last:
            self._last = seen.last
        side.fpdus(seen)

    def _check_turn(self, sender: Sender, seen: Sighting) -> None:
        side, header = self._sides[sender], seen.run.header
        terminates = len(header) > 1 and header[1] & 0xF == Opcode.TERMINATE
        first = side.whole and side.peer.whole and not side.peer.totals.fpdus
        if sender == "responder" and first and not terminates:
            text = "the responder sent an FPDU before it had received one"
            self.report(sender, seen.first, Rule.RESPONDER_FIRST, text)

    def lost(self, sender: Sender, octets: int | None) -> None:
        self._reply_unseen |= sender == "responder"
        self._sides[sender].lost(octets)

    def ended(self, sender: Sender, stamp: Stamp, *, reset: bool) -> None:
        self._note(stamp)
        if self._tells_closings:
            self._emit(Closing(self.id, sender, stamp.packet, stamp.time, reset))
        if not self.ending:
            self.ending = _Ending(sender, stamp, reset)
            request = self.exchange.request
            if request and request.revision == 2 and self._unanswered and not self._earlier:
                self._hung_up(self)

    @property
    def _unanswered(self) -> bool:
        if not self.exchange.request or self.exchange.reply or self._reply_unseen:
            return False
        responder = self.exchange.stream("responder")
        in_capture = bool(responder.from_start or responder.ending)
        return in_capture and not any(side.totals.fpdus for side in self._sides.values())

    def finish(self) -> None:
        self.over = True
        if self.suspended:
            return
        end = self._waits.finish(self._last)
        for sender, side in self._sides.items():
            self._check_end(sender, side)
        if self._upper:
            self._upper.finish(self._last)
            self._check_commands(self._upper, end)
        if self.ending and self._unanswered and (request := self.exchange.request):
            by, stamp, _ = self.ending
            self.report(by, stamp, *_handshake.unanswered(request, by, self.ending.how))
        self._emit(self._record())
        if self._earlier:  # its TCP may linger, but nothing follows the record
            self._earlier._tells_closings = False

    def _check_commands(self, upper: Upper, end: float) -> None:
        """Reports the commands that are still open."""
        if any(map(is_adrift, self.exchange.streams)):
            return
        if terminate := self._first_terminate():
            stamp = Stamp(terminate.packet, terminate.time)
            upper.stalls.died(terminate.sender, stamp, "terminated")
        elif self.ending:
            upper.stalls.died(self.ending.sender, self.ending.stamp, self.ending.how)
        else:
            upper.stalls.still_open(end)
        upper.flush()

    def _check_end(self, sender: Sender, side: Side) -> None:
        message, ending = side.finish(), self.exchange.stream(sender).ending
        if not (ending and side.whole) or side.terminate or side.peer.terminate:
            return
        stamp, reset = ending
        closing = f"the {sender} {'reset' if reset else 'closed'} TCP"
        if message:
            text = f"{closing} in the middle of its {TITLES[message.op]} of packet {message.packet}"
            self.report(sender, stamp, Rule.UNFINISHED, text)
        if side.rtr_due and self.ending and self.ending.sender == sender:
            self.report(sender, stamp, Rule.MISSING_RTR, f"{closing} without sending its RTR")
        # An empty Read only asks whether the peer is still there.
        if owed := [each for each in side.peer.requests.outstanding if each.length]:
            text = f"{closing} with no response to the {TITLES[owed[0].op]} in packet"
            more = f" and {len(owed) - 1} more" if len(owed) > 1 else ""
            self.report(sender, stamp, Rule.NO_RESPONSE, f"{text} {owed[0].packet}{more}")

    def _record(self) -> Connection:
        exchange, first = self.exchange, self._first or self._last
        request, reply = exchange.request, exchange.reply
        outward, inward = (exchange.stream(sender).framing for sender in PEER)
        offered, sent = _handshake.rtr_kinds(request, reply), self._sides["initiator"].rtr
        stepped_down = request and reply and (request.revision, reply.revision) == (2, 1)
        return Connection(
            id=self.id,
            initiator=show(exchange.address("initiator")),
            responder=show(exchange.address("responder")),
            asked_port=exchange.extent.asked_port,
            packet=first.packet,
            time=first.time,
            last_packet=self._last.packet,
            duration=round(max(0.0, self._last.time - first.time), 9),
            crc=inward.crc if outward.crc is None else outward.crc,
            markers_in=request.markers if request else inward.has_markers,
            markers_out=reply.markers if reply else outward.has_markers,
            rtr=sent or (min(offered) if len(offered) == 1 else None),
            fell_back=bool(self._earlier or stepped_down),
            inferred=outward.inferred or inward.inferred,
            first_request=self._earlier._frames["initiator"] if self._earlier else None,
            request=self._frames.get("initiator"),
            reply=self._frames.get("responder"),
            totals={sender: side.totals for sender, side in self._sides.items()},
            findings=self._findings,
            **tcp_fields([self._earlier.exchange, exchange] if self._earlier else [exchange]),
            **_handshake.agreed(request, reply) | self._end(),
        )

    def _first_terminate(self) -> Message | None:
        terminates = [side.terminate for side in self._sides.values() if side.terminate]
        return min(terminates, key=lambda message: message.packet, default=None)

    def _end(self) -> dict[str, Any]:
        if first := self._first_terminate():
            return {"end": "terminated", "ended_by": first.sender}
        if self.exchange.reply and self.exchange.reply.rejected:
            return {"end": "rejected", "ended_by": "responder"}
        if not self.ending:
            return {"end": "open", "ended_by": None}
        end = "unanswered" if self._unanswered else self.ending.how
        return {"end": end, "ended_by": self.ending.sender}
