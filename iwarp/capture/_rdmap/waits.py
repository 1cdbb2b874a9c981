"""Who kept a connection waiting, and how its TCP fared, whatever the connection carries.

A wait is laid at the door of the side that owed the next message, and only for the time in which
TCP would have carried that message.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Literal, NamedTuple

from iwarp.capture._mpa.exchange import Exchange
from iwarp.capture._mpa.stream import Stream
from iwarp.capture._rdmap.assembly import TITLES
from iwarp.capture._rdmap.side import Side
from iwarp.capture._rdmap.turns import Turns
from iwarp.capture._records import PEER, Sender, Stamp, elapsed
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import LONG, NOTABLE
from iwarp.capture._tcp.health import QUIET
from iwarp.capture._ulp.stalls import Report, describe

# Losing this share of the segments is worth a warning: after a few losses if they cost notable
# time, and after many even if each was soon made good.
_LOSS_RATE, _FEW_LOSSES, _MANY_LOSSES = 0.01, 3, 50


class _Debt(NamedTuple):
    since: Stamp
    what: str
    kind: Literal["read", "startup", "rest", "turn"]


class Waits:
    """`has_commands` says whether the stage that follows commands reports TCP's short delays."""

    def __init__(
        self,
        exchange: Exchange,
        sides: dict[Sender, Side],
        report: Report,
        has_commands: Callable[[], bool],
    ) -> None:
        self._sides, self._report = sides, report
        self._has_commands = has_commands
        self._streams = {sender: exchange.stream(sender) for sender in PEER}
        self._reviewed = dict.fromkeys(PEER, 0)  # the packet that began the last delay reported
        self._changes = dict.fromkeys(PEER, 0)  # of the delays, when they were last reviewed
        self._turns = Turns(sides["initiator"].totals, sides["responder"].totals)
        self.frames: dict[Sender, Stamp] = {}  # the startup frames
        self.is_storage = False  # their private data names such a protocol
        for sender, stream in self._streams.items():
            stream.health.on_resume = partial(self._resumed, sender)

    def _resumed(self, sender: Sender, now: Stamp, ending: bool) -> None:
        stream, peer = self._streams[sender], PEER[sender]
        if stream.delays.changes != self._changes[sender]:
            self._changes[sender] = stream.delays.changes
            self._review(sender, now.time)
        since, until = stream.health.unsent, f"until packet {now.packet}"
        quiet = now.time - self._last_data().time
        debt = self._debt(sender, since)
        if not debt and quiet >= LONG and not ending:
            debt = self._turn(sender, resumed=True)
        if debt:
            self._waited(sender, debt, max(since, debt.since), now, until, pending=False)
        elif quiet >= LONG and ending and (debt := self._turn(peer, resumed=False)):
            self._waited(peer, debt, debt.since, now, f"until the {sender} gave up", pending=False)
        self._turns.note_quiet(quiet)

    def stop(self) -> None:
        for stream in self._streams.values():
            stream.health.on_resume = None

    def finish(self, last: Stamp) -> float:
        """Takes the last message or ending, and returns until when the connection was watched."""
        resets = [
            each.ending[0] for each in self._streams.values() if each.ending and each.ending[1]
        ]
        until = min(resets).time if resets else self._streams["initiator"].health.until
        end = Stamp(last.packet, until)
        self.stop()
        is_open = not any(stream.ending for stream in self._streams.values())
        for sender, stream in self._streams.items():
            health = stream.health
            self._review(sender, end.time, final=True)
            self._check_losses(sender)
            if health.delivered and (debt := self._debt(sender, health.unsent, final=True)):
                self._waited(
                    sender,
                    debt,
                    max(health.unsent, debt.since),
                    end,
                    "up to the end",
                    pending=is_open,
                )
            elif sender == "responder" and (debt := self._turn(sender, resumed=False)):
                self._waited(sender, debt, debt.since, end, "up to the end", pending=is_open)
        return end.time

    # What a side owed

    def _debt(self, sender: Sender, since: Stamp, *, final: bool = False) -> _Debt | None:
        side, stream = self._sides[sender], self._streams[sender]
        if stream.ending or side.terminate or side.peer.terminate or is_adrift(stream):
            return None
        if (asked := side.peer.requests).all_answered:
            for request in asked.outstanding:
                if request.cut or request.damaged:  # its response cannot be known for such
                    return None
                if request.length or not final:  # an empty Read may just precede a close
                    what = f"the response to the {TITLES[request.op]} of packet {request.packet}"
                    return _Debt(Stamp(request.packet, request.time), what, "read")
        if sender == "responder" and self._awaits_reply():
            return _Debt(self.frames["initiator"], "its MPA Reply", "startup")
        if side.rtr_due:
            return _Debt(self.frames["responder"], "its RTR", "startup")
        if side.whole and (stream.framing.inside_fpdu or side.is_inside_message):
            return _Debt(since, "the rest of a message", "rest")
        return None

    def _last_data(self) -> Stamp:
        return max(stream.health.fresh for stream in self._streams.values())

    def _turn(self, sender: Sender, *, resumed: bool) -> _Debt | None:
        """What habit expects of a side, while nothing is known to be owed by either."""
        since, other = self._last_data(), self._streams[PEER[sender]].health
        if self.is_storage or self._has_commands():  # some commands rightly get no answer
            return None
        if other.last_loss > other.fresh and not other.delivered:
            return None
        for each, stream in self._streams.items():
            if stream.ending or self._sides[each].terminate or is_adrift(stream):
                return None
            if self._debt(each, since):
                return None
        what = self._turns.owed(sender, spoke_last=since != other.fresh, resumed=resumed)
        return _Debt(since, what, "turn") if what else None

    def _awaits_reply(self) -> bool:
        responder = self._streams["responder"]
        unheard = responder.from_start and not responder.window.offset
        return unheard and self.frames.keys() == {"initiator"}

    def _waited(
        self, sender: Sender, debt: _Debt, began: Stamp, ended: Stamp, until: str, *, pending: bool
    ) -> None:
        """With `pending`, the capture ends while the connection is still waiting."""
        for stream in self._streams.values():
            for delay in stream.delays.during(began.time, ended.time):
                if delay.cause == "retransmission" and delay.ended:
                    began = max(began, delay.ended)
                elif delay.cause == "zero-window":
                    began = max(began, delay.ended or ended)
        seconds = elapsed(began.time, ended.time)
        if debt.kind == "read" and seconds > QUIET:
            self._streams[sender].delays.answered_late(began, ended)
        if seconds >= (NOTABLE if debt.kind == "read" else LONG):
            text = f"the peer owed {debt.what}, and sent nothing for {seconds:,.3f} s, {until}"
            # A slow startup harms nothing if it completes, and has a rule of its own if it fails.
            is_grave = seconds >= LONG and (debt.kind != "startup" or pending)
            self._report(sender, began, Rule.LONG_WAIT if is_grave else Rule.STALL, text, seconds)

    # What TCP did

    def _review(self, sender: Sender, now: float, *, final: bool = False) -> None:
        delays = self._streams[sender].delays.during(-inf, inf)
        for delay in sorted(delays, key=lambda each: each.began):
            if delay.cause == "read-response" or delay.began.packet <= self._reviewed[sender]:
                continue
            seconds = elapsed(delay.began.time, delay.ended.time if delay.ended else now)
            if seconds < NOTABLE or not (delay.ended or final):
                continue
            self._reviewed[sender] = delay.began.packet
            if delay.cause == "zero-window" and seconds >= LONG:
                until = f"until packet {delay.ended.packet}" if delay.ended else "up to the end"
                text = f"the peer stopped reading: its TCP window was zero for {seconds:,.3f} s,"
                self._report(
                    PEER[sender], delay.began, Rule.ZERO_WINDOW, f"{text} {until}", seconds
                )
            elif not self._has_commands():
                self._report(sender, delay.began, Rule.STALL, describe(sender, delay), seconds)

    def _check_losses(self, sender: Sender) -> None:
        stream = self._streams[sender]
        health, held = stream.health, stream.delays.retransmitting
        enough = _FEW_LOSSES if held >= NOTABLE else _MANY_LOSSES
        is_lossy = health.losses >= max(enough, _LOSS_RATE * health.segments)
        if not (is_lossy or (health.losses and held >= LONG)):
            return
        share = health.retransmissions / health.segments
        text = f"TCP lost the peer's data: {health.retransmissions:,} of its {health.segments:,}"
        text += f" segments ({share:.1%}) were retransmissions, which held it up for {held:,.3f} s"
        if not health.delivered and health.last_loss > health.unsent:
            text += f"; the {PEER[sender]} never acknowledged the last"
        span = elapsed(health.first_loss.time, health.last_loss.time)
        self._report(sender, health.first_loss, Rule.PACKET_LOSS, text, span)


def is_adrift(stream: Stream) -> bool:
    """Whether its latest octets could not be read, and so may have held what it owed."""
    framing = stream.framing
    return framing.skipped > 0 or (bool(stream.window.data) and not framing.inside_fpdu)


def tcp_fields(attempts: list[Exchange]) -> dict[str, Any]:
    """Those of a `Connection`, which after a fallback has had two TCP connections."""
    streams = [stream for exchange in attempts for stream in exchange.streams]
    breaker = max(streams, key=lambda stream: stream.health.silence)
    seconds, ended = breaker.health.silence
    fields = {
        "retransmissions": sum(stream.health.retransmissions for stream in streams),
        "zero_windows": sum(stream.health.zero_windows for stream in streams),
        "longest_silence": round(seconds, 9),
    }
    if not seconds:
        return fields
    return fields | {
        "silence_time": ended.time - seconds,
        "silence_ended_by": breaker.sender,
        "silence_packet": ended.packet,
    }
