"""Each command's latency, and what held up the slow ones, where the capture shows it."""

from collections import Counter
from math import inf
from typing import Protocol

from iwarp.capture._records import PEER, Command, Message, Sender, Stamp, elapsed
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import LONG, NOTABLE, Delay, Delays
from iwarp.capture._ulp.parties import PATIENT, READABLE, Entry, Party

# A wait is a stall if it is four times the connection's usual latency, within these bounds.
_TIMES, _LEAST, _AT_FIRST, _MOST = 4, 0.001, 0.01, NOTABLE
_LOCK = "LOCK"  # an SMB lock may wait for another client (MS-SMB2 section 2.2.26.1)


class Report(Protocol):
    def __call__(
        self, sender: Sender, stamp: Stamp, rule: Rule, text: str, duration: float = ..., /
    ) -> None: ...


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
        self._server_told = -inf  # and for its server
        self._open: list[Entry] = []  # at the end, those that are surely unanswered
        self._closed = False  # a window is, at the end
        self.shortage = "had no credits"

    def answered(self, entry: Entry, responder: Party, response: Message, ended: float) -> None:
        command, count = entry.command, self._outward.changes + self._inward.changes
        if count != self._counted:
            self._counted = count
            self._review(None)
        if response.last_packet < self._horizon:
            ended = self._released(response, ended)
        command.latency = latency = elapsed(command.time, ended)
        threshold = self._threshold
        if latency >= threshold:
            self._explain(entry, responder, ended)
            if latency >= LONG:
                self._check_server(entry, ended, f"until packet {response.packet}")
            latency = threshold  # so that one stall does not hide the next
        threshold += (_TIMES * latency - threshold) / 8
        self._threshold = (
            _LEAST if threshold < _LEAST else _MOST if threshold > _MOST else threshold
        )

    def unanswered(self, entry: Entry, responder: Party, last: Stamp) -> None:
        command = entry.command
        if _is_patient(entry):
            return
        self._open.append(entry)
        if not command.transfers and _needs_reads(entry):
            entry.ord_wait = responder.reads.until(last.time) - entry.ord_mark
        if last.time - command.time >= self._threshold:
            self._explain(entry, responder, last.time)
        if self._closed and not command.stall:
            command.stall = "zero-window"  # which never opened

    def died(self, sender: Sender, stamp: Stamp, how: str) -> None:
        """Takes the connection's end, after `unanswered` has had each command that is left."""
        if not self._open:
            return
        oldest = min((entry.command for entry in self._open), key=lambda each: each.packet)
        number = f"{len(self._open):,} commands" if len(self._open) > 1 else "a command"
        text = (
            f"the peer {how} the connection with {number} unanswered; the oldest, {_title(oldest)},"
        )
        text += f" had waited {elapsed(oldest.time, stamp.time):,.3f} s"
        if not oldest.stall:
            text += f" for the {PEER[oldest.sender]}"
        elif oldest.stall == "read-response":
            text += f" for the {oldest.sender}'s Read Response"
        self._report(sender, stamp, Rule.UNANSWERED_COMMANDS, text)

    def still_open(self, end: float) -> None:
        """Takes the time at which the capture ends, if the connection outlives it."""
        for entry in self._open:
            self._check_server(entry, end, "up to the end")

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
            text += f" {command.id:#x} had to wait"
            self._report(party.sender, began, Rule.STALL, text, elapsed(began.time, ended.time))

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
                self._report(party.sender, since, Rule.STALL, text, elapsed(since.time, last.time))
        return last

    def _review(self, last: Stamp | None) -> None:
        """Reports TCP's new delays, which may have struck where no command's latency shows it."""
        reported: set[tuple[Sender, str, Stamp]] = set()
        for sender, delays in self._delays.items():
            for delay in sorted(delays.during(-inf, inf), key=lambda each: each.began):
                if delay.cause == "read-response":  # this and a long zero window have been reported
                    continue
                if not (ended := delay.ended or last):
                    self._counted = -1  # the window is still closed, so look again
                    continue
                if delay.cause == "retransmission":
                    self._horizon = max(self._horizon, ended.packet)
                key, seconds = (
                    (sender, delay.cause, delay.began),
                    elapsed(delay.began.time, ended.time),
                )
                if key in self._reported or (delay.cause == "zero-window" and seconds >= LONG):
                    reported.add(key)
                elif not delay.ended or seconds >= self._threshold:
                    reported.add(key)
                    self._report(sender, delay.began, Rule.STALL, describe(sender, delay), seconds)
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
        if _is_patient(entry):
            return
        half, waits = (ended - command.time) / 2, self._waits(command, ended)
        if not _needs_reads(entry):
            del waits["read-response"]
        if waits.total() >= half * 1e9:
            [(command.stall, _)] = waits.most_common(1)
        elif entry.ord_wait >= half:
            command.stall = "ord"
            if command.time > self._ord_told:  # else it is the same stall
                self._ord_told = ended
                text = f"the peer had used up its ORD of {responder.ord}, so the Read for"
                text += f" {command.name} {command.id:#x} waited {entry.ord_wait * 1e3:,.1f} ms"
                stamp = Stamp(command.packet, command.time)
                self._report(responder.sender, stamp, Rule.STALL, text, entry.ord_wait)

    def _waits(self, command: Command, ended: float) -> Counter[str]:
        """Nanoseconds of the command's time, by cause."""
        waits = Counter[str]()
        if self._counted:
            for delays in self._delays.values():
                for delay in delays.during(command.time, ended):
                    waits[delay.cause] += round(delay.overlap(command.time, ended) * 1e9)
        return waits

    def _check_server(self, entry: Entry, ended: float, until: str) -> None:
        """What neither TCP nor the command's Reads account for is the server's own time."""
        command = entry.command
        is_owed = not (command.stall or command.name == _LOCK or _is_patient(entry))
        if not is_owed or command.time <= self._server_told:
            return
        others = self._waits(command, ended).total() / 1e9 + entry.read_wait + entry.ord_wait
        seconds = elapsed(command.time + others, ended)
        if seconds >= max(LONG, others):
            self._server_told = ended  # the commands that waited beside it are the same wait
            text = f"the peer owed the response to {_title(command)} for {seconds:,.3f} s, {until}"
            stamp = Stamp(command.packet, command.time)
            self._report(PEER[command.sender], stamp, Rule.LONG_WAIT, text, seconds)


def _is_patient(entry: Entry) -> bool:
    return entry.patient or entry.command.name in PATIENT


def _needs_reads(entry: Entry) -> bool:
    return any(buffer[3] & READABLE for buffer in entry.buffers)


def _title(command: Command) -> str:
    return f"{command.name} {command.id:#x} of packet {command.packet}"


def describe(sender: Sender, delay: Delay) -> str:
    span = _span(delay.began, delay.ended) if delay.ended else "from here to the end"
    if delay.cause == "retransmission":
        return f"the peer's data waited for a TCP retransmission {span}"
    return f"the peer could not send: the {PEER[sender]} had a TCP zero window {span}"
