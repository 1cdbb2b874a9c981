"""Each command's latency, and what held up the slow ones, where the capture shows it."""

from collections import Counter
from collections.abc import Callable
from math import inf

from iwarp.capture._records import PEER, Command, Message, Sender, Stamp, elapsed
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import Delay, Delays
from iwarp.capture._ulp.parties import PATIENT, READABLE, Entry, Party

Report = Callable[[Sender, Stamp, Rule, str], None]

# A wait is a stall if it is four times the connection's usual latency, within these bounds.
_TIMES, _LEAST, _AT_FIRST, _MOST = 4, 0.001, 0.01, 0.1


def _span(began: Stamp, ended: Stamp) -> str:
    return f"for {(ended.time - began.time) * 1e3:,.1f} ms, until packet {ended.packet}"


class Stalls:
    def __init__(self, delays: dict[Sender, Delays], report: Report) -> None:
        self._delays, self._report = delays, report
        self._outward, self._inward = delays.values()
        self._threshold = _AT_FIRST
        self._counted = 0  # TCP's delays when they were last reviewed, or -1 to review again
        self._reported: set[tuple[Sender, str, Stamp]] = set()
        self._horizon = 0  # the packet of the latest retransmission
        self._ord_told = -inf  # when a command last waited for the ORD
        self._closed = False  # a window is, at the end
        self.shortage = "had no credits"

    def answered(self, entry: Entry, responder: Party, response: Message, ended: float) -> None:
        command, outward, inward = entry.command, self._outward, self._inward
        count = outward.retransmissions + outward.zero_windows
        count += inward.retransmissions + inward.zero_windows
        if count != self._counted:
            self._counted = count
            self._review(None)
        if response.last_packet < self._horizon:
            ended = self._released(response, ended)
        command.latency = latency = elapsed(command.time, ended)
        threshold = self._threshold
        if latency >= threshold:
            self._explain(entry, responder, ended)
            latency = threshold  # so that one stall does not hide the next
        threshold += (_TIMES * latency - threshold) / 8
        self._threshold = (
            _LEAST if threshold < _LEAST else _MOST if threshold > _MOST else threshold
        )

    def unanswered(self, entry: Entry, responder: Party, last: Stamp) -> None:
        command = entry.command
        if not command.transfers and any(buffer[3] & READABLE for buffer in entry.buffers):
            entry.ord_wait = responder.reads.until(last.time) - entry.ord_mark
        if last.time - command.time >= self._threshold:
            self._explain(entry, responder, last.time)
        if self._closed and not command.stall and command.name not in PATIENT:
            command.stall = "zero-window"  # which never opened

    def resumed(self, party: Party, command: Command, message: Message) -> None:
        """Takes the first request or response that a party sends after it was out of credits."""
        assert party.credits.last
        (began, ended), party.credits.last = party.credits.last, None
        if command.sender != party.sender:  # it had nothing to answer until then
            began = max(began, Stamp(command.packet, command.time))
        wait = ended.time - began.time
        # Only a Send that follows the new credit at once shows that it was waiting for it.
        if wait >= self._threshold and message.time - ended.time <= max(self._threshold, wait / 10):
            command.stall = "credits"
            text = f"the peer {self.shortage} {_span(began, ended)}, so {command.name}"
            self._report(party.sender, began, Rule.STALL, f"{text} {command.id:#x} had to wait")

    def finish(self, parties: list[Party], last: Stamp) -> Stamp:
        """Takes the last message, and returns the last that is known of the connection."""
        for delays in self._delays.values():
            for delay in delays.during(-inf, inf):
                last = max(last, delay.ended or delay.began)
                self._counted, self._closed = -1, self._closed or not delay.ended
        self._review(last)
        for party in parties:
            since, waiting = party.credits.since, party.open or party.peer.open
            if since and waiting and last.time - since.time >= self._threshold:
                text = f"the peer {self.shortage} {_span(since, last)}, and got no more"
                self._report(party.sender, since, Rule.STALL, text)
        return last

    def _review(self, last: Stamp | None) -> None:
        """Reports TCP's new delays, which may have struck where no command's latency shows it."""
        reported: set[tuple[Sender, str, Stamp]] = set()
        for sender, delays in self._delays.items():
            for delay in sorted(delays.during(-inf, inf), key=lambda each: each.began):
                if not (ended := delay.ended or last):
                    self._counted = -1  # the window is still closed, so look again
                    continue
                if delay.cause == "retransmission":
                    self._horizon = max(self._horizon, ended.packet)
                if (key := (sender, delay.cause, delay.began)) in self._reported:
                    reported.add(key)
                elif not delay.ended or ended.time - delay.began.time >= self._threshold:
                    reported.add(key)
                    self._report(sender, delay.began, Rule.STALL, _words(sender, delay, ended))
        self._reported = reported

    def _released(self, response: Message, ended: float) -> float:
        """A response that lies behind a lost segment arrives only when that is sent again."""
        for delay in self._delays[response.sender].during(ended, ended):
            until = delay.ended if delay.cause == "retransmission" else None
            if until and delay.began.packet <= response.last_packet < until.packet:
                return until.time
        return ended

    def _explain(self, entry: Entry, responder: Party, ended: float) -> None:
        """A cause has to account for half of the latency. TCP's come first: they cause the rest."""
        command = entry.command
        if command.name in PATIENT:
            return
        half, waits = (ended - command.time) / 2, Counter[str]()
        if self._counted:
            for delays in self._delays.values():
                for delay in delays.during(command.time, ended):
                    waits[delay.cause] += round(delay.overlap(command.time, ended) * 1e9)
        if waits.total() >= half * 1e9:
            [(command.stall, _)] = waits.most_common(1)
        elif entry.ord_wait >= half:
            command.stall = "ord"
            if command.time > self._ord_told:  # else it is the same stall
                self._ord_told = ended
                text = f"the peer had used up its ORD of {responder.ord}, so the Read for"
                text += f" {command.name} {command.id:#x} waited {entry.ord_wait * 1e3:,.1f} ms"
                stamp = Stamp(command.packet, command.time)
                self._report(responder.sender, stamp, Rule.STALL, text)


def _words(sender: Sender, delay: Delay, ended: Stamp) -> str:
    span = _span(delay.began, ended) if delay.ended else "from here to the end"
    if delay.cause == "retransmission":
        return f"the peer's data waited for a TCP retransmission {span}"
    return f"the peer could not send: the {PEER[sender]} had a TCP zero window {span}"
