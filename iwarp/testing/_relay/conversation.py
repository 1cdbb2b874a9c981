"""One relayed connection, with no I/O: each side's octets come in, and go to the other's outbox."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

from iwarp._causes import describe
from iwarp._errors import ProtocolError
from iwarp.accel import crc32c
from iwarp.ddp._headers import is_whole
from iwarp.mpa import Rtr, StartupFrame
from iwarp.mpa._deframer import wanted
from iwarp.rdmap._tolerances import read_terminate
from iwarp.testing import _fpdus
from iwarp.testing._peer import rtr_kind
from iwarp.testing._relay import fields, handshake
from iwarp.testing._relay.faults import SIDES, Fault, Side
from iwarp.testing._relay.outbox import Outbox
from iwarp.testing._relay.rules import Chooser, Fpdu, Rules
from iwarp.testing._relay.timing import ending_of, schedule
from iwarp.testing._segment import Segment

Event: TypeAlias = dict[str, Any]

OTHER: dict[Side, Side] = {"initiator": "responder", "responder": "initiator"}
_COPIES = {"drop": 0, "duplicate": 2}


class Direction:
    """All that one side sends."""

    def __init__(self, sender: Side) -> None:
        self.sender = sender
        self.pending = bytearray()  # the start of a frame or FPDU
        self.outbox = Outbox()  # for the other side
        self.startup: StartupFrame | None = None  # as it was passed on
        self.fpdus = 0
        self.reaction: str | None = None  # its first step to end the connection
        self.markers = self.crc = False
        self.received = self.sent = 0  # since the startup frame; a drop or a copy sets them apart

    def position(self, octets: int) -> int | None:
        return octets if self.markers else None

    def frame(self, ulpdu: bytes, like: bytes = b"") -> bytes:
        """The next FPDU to go out. If the FPDU that it is `like` had a wrong CRC, so has this."""
        crc: _fpdus.Crc = "good" if self.crc else _fpdus.crc_field(like)
        wire = _fpdus.build(ulpdu, self.position(self.sent), crc, 0, ())
        self.sent += len(wire)
        error = _fpdus.crc_field(like) ^ crc32c(like[:-4]) if self.crc else 0
        return _fpdus.flip_crc(wire, error)

    def forward(self, wire: bytes, ulpdu: bytes, came_at: int) -> bytes:
        """An FPDU as it came, unless its markers are now due in other places."""
        if self.markers and (self.sent - came_at) % _fpdus.INTERVAL:
            return self.frame(ulpdu, wire)
        self.sent += len(wire)
        return wire


class Conversation:
    def __init__(
        self,
        number: int,
        addresses: dict[Side, str],
        rules: Rules,
        limits: handshake.Limits,
        report: Callable[[Event], None],
    ) -> None:
        self.of = {side: Direction(side) for side in SIDES}
        self.is_cut_off = False  # the relay has ended it, and passes nothing more on
        self._number, self._addresses = number, addresses
        self._rules, self._limits, self._report = rules, limits, report
        self._chooser = Chooser(rules, number)
        self._is_opaque = False  # it cannot be followed, so its octets pass as they come
        self._faults = 0
        self._last_fault: tuple[str, float] | None = None

    @property
    def needs_responder(self) -> bool:
        """A responder is not troubled with a connection whose Request may yet be refused."""
        return not self._limits.refuses_revision_2 or bool(self.of["initiator"].outbox)

    @property
    def is_followed(self) -> bool:
        return not self._is_opaque

    def say(self, type: str, text: str, **details: object) -> None:
        self._report({"type": type, "connection": self._number, **details, "text": text})

    # What the sides do

    def feed(self, sender: Side, data: bytes, now: float) -> None:
        direction = self.of[sender]
        direction.pending += data
        if not (direction.startup or self._is_opaque):
            self._take_startup(direction, now)
        for each in self.of.values():
            if self._is_opaque:
                self._flush(each)
            elif self.of["initiator"].startup and self.of["responder"].startup:
                self._take_fpdus(each, now)  # only the two frames together tell of markers

    def ended(self, sender: Side, now: float, *, reset: bool) -> None:
        direction = self.of[sender]
        self._flush(direction)
        if reset or not direction.outbox.end:
            direction.outbox.end = "reset" if reset else "close"
        how = "reset" if reset else "close"
        self._react(direction, how, "reset the connection" if reset else "closed", now)

    def finish(self) -> None:
        counts = {side: direction.fpdus for side, direction in self.of.items()}
        reactions = {side: direction.reaction for side, direction in self.of.items()}
        text = "ended; FPDUs: {initiator} from the initiator, {responder} from the responder"
        text = f"{text.format(**counts)}; faults: {self._faults}"
        self.say("end", text, fpdus=counts, faults=self._faults, reactions=reactions)

    def _react(self, who: Direction, how: str, words: str, now: float, **details: object) -> None:
        who.reaction = who.reaction or how
        fault, seconds, text = None, None, f"the {who.sender} {words}"
        if self._last_fault:
            fault, seconds = self._last_fault[0], round(now - self._last_fault[1], 6)
            text += f", {seconds:.3f} s after {fault}"
        cause = {"fault": fault, "seconds": seconds}
        self.say("reaction", text, side=who.sender, reaction=how, **details, **cause)

    def _flush(self, direction: Direction) -> None:
        direction.outbox.add(bytes(direction.pending))
        direction.pending.clear()

    # The startup frames

    def _take_startup(self, direction: Direction, now: float) -> None:
        try:
            parsed = StartupFrame.parse(direction.pending, reply=direction.sender == "responder")
        except ProtocolError as error:
            self._is_opaque = True
            self.say("error", f"passing the octets on with no faults, since {error}")
            return
        if not parsed:
            return
        frame, size = parsed
        wire = bytes(direction.pending[:size])
        del direction.pending[:size]
        if self._limits.refuses_revision_2 and frame.revision == 2 and not frame.reply:
            # This is what a responder that knows only revision 1 does (RFC 6581 section 10).
            text = "closed the connection on a Request of revision 2"
            self.say("rewrite", text, sender=direction.sender)
            self._is_opaque = True
            self._cut_off("close")
            return
        direction.startup, wire = self._limits.apply(frame, wire)
        if (old := frame.enhanced) and (new := direction.startup.enhanced) and new != old:
            text = f"changed the {'Reply' if frame.reply else 'Request'}"
            text += f" from {handshake.describe(old)} to {handshake.describe(new)}"
            self.say("rewrite", text, sender=direction.sender)
        self._pass_startup(direction, direction.startup, wire, now)
        request, reply = self.of["initiator"].startup, self.of["responder"].startup
        if frame.rejected:
            self._is_opaque = True
            self._react(direction, "reject", "rejected the connection", now)
        elif request and reply and not self._is_opaque:
            self._agree(request, reply)

    def _pass_startup(
        self, direction: Direction, frame: StartupFrame, wire: bytes, now: float
    ) -> None:
        faults, copies = self._chooser.faults_for_frame(direction.sender, frame), 1
        for fault in faults:
            text = f"{fault.text} at the {direction.sender}'s {str(fault.op).title()}"
            self._note_fault(fault, text, now, sender=direction.sender, fpdu=None, op=fault.op)
            for change in fault.changes:
                wire = fields.changed_frame(wire, change)
            if fault.action == "corrupt":
                wire = fields.corrupted(wire, fault.at or 0)
            copies *= _COPIES.get(fault.action, 1)
        schedule(direction.outbox, [wire] * copies, faults, now)
        ending = ending_of(faults)
        # The receiver frames its FPDUs by what it was told, so that is the frame to follow.
        passed = handshake.usable(wire, reply=frame.reply) if copies and not ending else None
        direction.startup = passed or frame
        if faults and not passed:
            self._is_opaque = True
        if ending:
            self._cut_off(ending.action)

    def _agree(self, request: StartupFrame, reply: StartupFrame) -> None:
        crc = request.crc or reply.crc
        for side, markers in zip(SIDES, (reply.markers, request.markers), strict=True):
            self.of[side].crc, self.of[side].markers = crc, markers
        revision = min(request.revision, reply.revision)
        marking = " and the ".join(side for side in SIDES if self.of[side].markers)
        text = "{initiator} -> {responder}".format(**self._addresses)
        text += f", MPA revision {revision}, CRC {'on' if crc else 'off'}"
        text += f", markers from the {marking}" if marking else ", markers off"
        agreed = {"revision": revision, "crc": crc}
        agreed |= {"markers_in": request.markers, "markers_out": reply.markers}
        self.say("connection", text, id=self._number, **self._addresses, **agreed)

    # FPDUs

    def _take_fpdus(self, direction: Direction, now: float) -> None:
        pending = direction.pending
        while True:
            came_at = direction.received
            position = direction.position(came_at)
            if (size := wanted(pending, _fpdus.phase(position))) > len(pending):
                return
            wire = bytes(pending[:size])
            del pending[:size]
            direction.received += size
            direction.fpdus += 1
            ulpdu = _fpdus.ulpdu_of(wire, position)
            if not (is_whole(ulpdu) and self._tamper(direction, wire, ulpdu, came_at, now)):
                direction.outbox.add(direction.forward(wire, ulpdu, came_at))

    def _tamper(
        self, direction: Direction, wire: bytes, ulpdu: bytes, came_at: int, now: float
    ) -> bool:
        """Returns whether the FPDU met a fault, and so has been dealt with."""
        original = replace(Segment.unpack(ulpdu), fpdu=wire)
        if original.op == "terminate" and len(original.payload) >= 4:
            self._note_terminate(direction, original, now)
        if direction.outbox.end:
            return False
        fpdu = Fpdu(
            connection=self._number,
            sender=direction.sender,
            number=direction.fpdus,
            segment=original,
        )
        segments, faults = self._rules.ask(fpdu)
        faults += self._chooser.faults_for(fpdu, self._kind(fpdu))
        if not any(segment.payload for segment in segments):
            faults = [fault for fault in faults if fault.action != "corrupt"]
        if segments != [original]:
            self._note_fpdu_fault(fpdu, Fault(text="replace", action="replace"), now)
        elif not faults:
            return False
        for fault in faults:
            self._note_fpdu_fault(fpdu, fault, now)
            segments = _altered(segments, fault)
        if ending := ending_of(faults):
            segments = segments[: bool(ending.at)]
        wires = [
            direction.forward(wire, ulpdu, came_at)
            if segment == original
            else direction.frame(segment.pack(), wire)
            for segment in segments
        ]
        if any(fault.action == "bad-crc" for fault in faults):
            wires = [each[:-4] + (crc32c(each[:-4]) ^ 1).to_bytes(4, "little") for each in wires]
        schedule(direction.outbox, wires, faults, now)
        if ending:
            self._end(direction.sender, ending)
        return True

    def _kind(self, fpdu: Fpdu) -> str | int:
        segment, reply = fpdu.segment, self.of["responder"].startup
        is_cut = segment.op == "read_request" and not fields.width(segment, "length")
        kind = None if is_cut else rtr_kind(segment)
        is_first = (fpdu.sender, fpdu.number) == ("initiator", 1)
        if is_first and reply and reply.enhanced and kind in reply.enhanced.rtr:
            return "rtr"
        answers_empty = segment.op == "read_response" and segment.last and not segment.payload
        return "empty" if answers_empty or kind in (Rtr.WRITE, Rtr.READ) else segment.op

    def _note_terminate(self, direction: Direction, segment: Segment, now: float) -> None:
        provoked = bool(self.of[OTHER[direction.sender]].sent)
        meant, *_ = read_terminate(segment.payload, first=direction.fpdus == 1, provoked=provoked)
        words = f"sent a Terminate: {meant.explain()}" + " in siw's swapped layout" * meant.swapped
        details = dict(zip(("layer", "etype", "code"), meant.code, strict=True))
        self._react(direction, "terminate", words, now, **details)

    def _note_fault(self, fault: Fault, text: str, now: float, **place: object) -> None:
        self._faults += 1
        self._last_fault = fault.text, now
        self._rules.note_made(fault)
        self.say("fault", text, fault=fault.text, action=fault.action, **place)

    def _note_fpdu_fault(self, fpdu: Fpdu, fault: Fault, now: float) -> None:
        segment = fpdu.segment
        text = f"{fault.text} at the {fpdu.sender}'s FPDU {fpdu.number}"
        text += f" ({segment.op}, {len(segment.payload)} octets)"
        if fault.action == "bad-crc" and not self.of[fpdu.sender].crc:
            text += "; CRCs are off, so the receiver should not notice"
        elif fault.action == "terminate":
            text += f": {describe(fault.code)}"
        self._note_fault(fault, text, now, sender=fpdu.sender, fpdu=fpdu.number, op=segment.op)

    def _end(self, sender: Side, fault: Fault) -> None:
        if fault.action == "terminate":
            for name, source in (("receiver", sender), ("sender", OTHER[sender])):
                if fault.to in (name, "both"):
                    direction = self.of[source]
                    direction.outbox.add(direction.frame(Segment.terminate(*fault.code).pack()))
        self._cut_off(fault.action)

    def _cut_off(self, action: str) -> None:
        self.is_cut_off = True
        for direction in self.of.values():
            if direction.outbox.end != "reset":
                direction.outbox.end = "reset" if action == "reset" else "close"


def _altered(segments: list[Segment], fault: Fault) -> list[Segment]:
    for change in fault.changes:
        segments = [fields.changed(segment, change) for segment in segments]
    if fault.action == "corrupt":
        at = fault.at or 0
        segments = [replace(each, payload=fields.corrupted(each.payload, at)) for each in segments]
    return segments * _COPIES.get(fault.action, 1)
