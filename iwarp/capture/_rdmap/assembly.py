"""One side's segments, joined into messages and checked as its peer's DDP would check them."""

import struct
from collections.abc import Callable, Iterator

from iwarp._causes import Violation
from iwarp.capture._observer import Sighting
from iwarp.capture._records import Message, Sender, Stamp
from iwarp.capture._rules import Rule
from iwarp.ddp._headers import L_FLAG, T_FLAG, TAGGED, UNTAGGED, VERSION, check_header
from iwarp.ddp._untagged import MSN_MASK, UntaggedQueue
from iwarp.mpa._deframer import Run
from iwarp.rdmap._headers import OPERATIONS, TERMINATE_QUEUE, VERSION_BITS, Opcode, check_operation

Report = Callable[[Stamp, Rule, str], None]

HEAD = 512  # how much of an untagged message is kept for the rules, if no payload is wanted
OPS = {opcode.value: opcode.name.lower() for opcode in Opcode}
TITLES = {OPS[opcode]: operation.title for opcode, operation in OPERATIONS.items()}
_QUEUE_NAMES = "Send", "Read or Atomic Request", "Terminate", "Atomic Response"
_ANY = 1 << 32
# By the two control octets of a last segment: the opcode, its name, its queue, the header's size.
_LAST = {
    bytes([L_FLAG | VERSION | T_FLAG * (each.queue is None), VERSION_BITS | opcode]): (
        int(opcode),
        OPS[opcode],
        each.queue,
        (TAGGED if each.queue is None else UNTAGGED).size,
    )
    for opcode, each in OPERATIONS.items()
}
INVALIDATING = frozenset(int(opcode) for opcode, each in OPERATIONS.items() if each.invalidates)
_CHEAP = 8192  # a payload of this size is copied sooner than its start is picked out
_SEQUENCE = struct.Struct(">6xIII").unpack  # an untagged header's queue, MSN and MO
_new = object.__new__


def _head(run: Run, size: int) -> bytes:
    if size >= run.length:
        return run.payload()
    run.place(memoryview(piece := bytearray(size)))
    return bytes(piece)


class Heads:
    """How much of each message's payload the rules need, whether or not the caller wants it."""

    __slots__ = "tagged", "untagged"

    def __init__(self) -> None:
        self.tagged, self.untagged = 0, HEAD


class Assembly:
    """A message, and what is known of it beyond what users see."""

    __slots__ = "abandoned", "body", "ended", "headless", "message", "opcode", "request"
    message: Message
    opcode: int
    ended: float  # the time of its last packet

    def __init__(self) -> None:
        self.body = b""  # the payload, up to its first hole
        self.request: Message | None = None  # that it answers
        self.headless = False  # it may have begun in a gap
        self.abandoned = False  # its end never came, so it is handed on after later messages


class _Open(Assembly):
    """One whose segments are still arriving."""

    __slots__ = "due", "holed", "keep", "kept", "slack"

    def __init__(self, message: Message, opcode: int, keep: int) -> None:
        super().__init__()
        self.message, self.opcode, self.keep = message, opcode, keep
        self.kept = bytearray()
        self.due = message.offset or 0  # the TO or MO of the next segment
        self.slack = 0  # how far beyond that it may be, for what the capture lacks
        self.ended = message.time
        self.holed = False


class Assembler:
    def __init__(
        self, connection: int, sender: Sender, keep: int, heads: Heads, report: Report
    ) -> None:
        self._connection, self._sender, self._keep, self._report = connection, sender, keep, report
        self._heads = heads
        self._whole = Assembly()
        self._queues = [UntaggedQueue(name) for name in _QUEUE_NAMES]
        self._unsure = set(range(len(self._queues)))  # the queues whose next MSN is unknown
        self._last_msn = 0  # on any queue
        self._shares_msns = False
        self._numbers_apart = False  # it has shown that each queue has its own sequence
        self._open: dict[int, _Open] = {}  # by queue, or by the complement of a tagged opcode
        self._after_gap = True  # the capture's own start is one

    def begin(self) -> None:
        """The stream is seen from its first FPDU."""
        self._unsure.clear()
        self._after_gap = False

    def lost(self, octets: int | None) -> None:
        self._unsure.update(range(len(self._queues)))
        self._after_gap = True
        for assembly in self._open.values():
            assembly.slack = _ANY if octets is None else octets

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def unfinished(self) -> Iterator[Assembly]:
        while self._open:
            yield self._abandon(next(iter(self._open)))

    def whole(self, seen: Sighting) -> Assembly | None:
        """The usual case, quickly: one run that is all of the message that is due.

        For anything else this changes nothing, and leaves the run to `add`. What it returns is
        valid until the next call.
        """
        run = seen.run
        header, length = run.header, run.length
        kind = _LAST.get(header[:2])
        if not kind or self._open or self._after_gap or seen.damaged or seen.present is not None:
            return None
        opcode, op, queue, size = kind
        if len(header) != size:
            return None
        message = _new(Message)  # the fields that are not set keep their defaults
        if queue is None:
            _, _, message.stag, message.offset = TAGGED.unpack(header)
            keep = self._heads.tagged
        else:
            if not self.take_if_due(header, queue):
                return None
            message.msn = self._last_msn
            if opcode in INVALIDATING:
                message.stag = int.from_bytes(header[2:6])
            keep = self._heads.untagged
        assembly = self._whole
        assembly.message, assembly.opcode = message, opcode
        message.connection, message.sender, message.op = self._connection, self._sender, op
        message.length, message.fpdus, message.wire_length = length, run.count, run.wire_size
        message.packet, message.time = seen.first
        message.last_packet, assembly.ended = seen.last
        if keep or self._keep:
            keep = self._keep if self._keep > keep else keep
            assembly.body = run.payload()[:keep] if length <= _CHEAP else _head(run, keep)
        else:
            assembly.body = b""
        return assembly

    def take_if_due(self, header: bytes, queue: int) -> bool:
        """Takes the header of a whole untagged message, if it is the next one on that queue."""
        named, msn, offset = _SEQUENCE(header)
        counter = self._queues[queue].msn
        if offset or named != queue or msn != counter.due or queue in self._unsure:
            return False
        if msn <= self._last_msn and queue != TERMINATE_QUEUE:
            self._numbers_apart = True
        counter.due, self._last_msn = msn + 1 & MSN_MASK, msn
        return True

    def recall(self, header: bytes, length: int, stamp: Stamp) -> Message:
        """A message that was only counted, with the fields by which a Terminate may quote it."""
        op, (packet, time) = OPS[header[1] & 0xF], stamp
        message = Message(
            connection=self._connection,
            sender=self._sender,
            packet=packet,
            time=time,
            op=op,
            length=length,
        )
        if header[0] & T_FLAG:
            _, _, message.stag, message.offset = TAGGED.unpack(header)
        else:
            _, message.msn, _ = _SEQUENCE(header)
        return message

    def add(self, seen: Sighting) -> list[Assembly]:
        """Returns the messages that have ended, whole or not."""
        header = seen.run.header
        if not self._is_legible(seen):
            self.lost(None)
            return []
        opcode = header[1] & 0xF
        done: list[Assembly] = []
        if header[0] & T_FLAG:
            _, _, stag, offset = TAGGED.unpack(header)
            key = ~opcode
            assembly = self._tagged(seen, key, opcode, stag, offset, done)
        else:
            _, _, stag, key, msn, offset = UNTAGGED.unpack(header)
            assembly = self._untagged(seen, key, opcode, stag, msn, offset, done)
        self._extend(assembly, seen, offset)
        if header[0] & L_FLAG:
            done.append(self._close(key))
        self._after_gap = False
        if seen.damaged:  # its header may have misled us
            self._unsure.update(range(len(self._queues)))
        return done

    def _is_legible(self, seen: Sighting) -> bool:
        header, rule = seen.run.header, Rule.BAD_DDP_HEADER
        try:
            check_header(header)
            rule = Rule.BAD_RDMAP_HEADER
            check_operation(header[1], None if header[0] & T_FLAG else int.from_bytes(header[6:10]))
        except Violation as violation:
            self._blame(seen, rule, str(violation))
            return False
        return True

    def _blame(self, seen: Sighting, rule: Rule, text: str) -> None:
        if not seen.damaged:
            self._report(seen.first, rule, text)

    def _close(self, key: int) -> Assembly:
        assembly = self._open.pop(key)
        assembly.body = bytes(assembly.kept)
        return assembly

    def _abandon(self, key: int) -> Assembly:
        assembly = self._close(key)
        assembly.message.cut = assembly.abandoned = True
        return assembly

    def _start(self, seen: Sighting, key: int, opcode: int, offset: int | None) -> _Open:
        message = _new(Message)
        message.connection, message.sender, message.op = self._connection, self._sender, OPS[opcode]
        (message.packet, message.time), message.offset = seen.first, offset
        keep = max(self._keep, self._heads.tagged if key < 0 else self._heads.untagged)
        assembly = self._open[key] = _Open(message, opcode, keep)
        return assembly

    def _tagged(
        self, seen: Sighting, key: int, opcode: int, stag: int, offset: int, done: list[Assembly]
    ) -> _Open:
        if assembly := self._open.get(key):
            message, empty = assembly.message, not seen.run.length
            follows = stag == message.stag and 0 <= offset - assembly.due <= assembly.slack
            if follows or (empty and not assembly.slack):  # RFC 5041 section 5.2
                if 0 < assembly.slack < _ANY:  # it may be a later message to the same buffer
                    message.cut = assembly.holed = True
                return assembly
            if not assembly.slack:
                text = f"a segment of the peer's {TITLES[message.op]} is for STag {stag:#010x}"
                text += f" at {offset:#x}, and {message.stag:#010x} at {assembly.due:#x} is due"
                self._blame(seen, Rule.WRONG_OFFSET, text)
                assembly.due = offset
                return assembly
            done.append(self._abandon(key))
        assembly = self._start(seen, key, opcode, offset)
        assembly.message.stag, assembly.headless = stag, self._after_gap
        return assembly

    def _untagged(
        self,
        seen: Sighting,
        queue: int,
        opcode: int,
        stag: int,
        msn: int,
        offset: int,
        done: list[Assembly],
    ) -> _Open:
        assembly, unsure = self._open.get(queue), queue in self._unsure
        if not assembly or assembly.message.msn != msn:
            if assembly:
                self._queues[queue].msn.due = assembly.message.msn or 0
                done.append(self._abandon(queue))
            if not unsure and queue != TERMINATE_QUEUE:
                self._check_msn(seen, queue, msn)
            self._queues[queue].msn.due, self._last_msn = msn + 1 & MSN_MASK, msn
            assembly = self._start(seen, queue, opcode, None)
            assembly.message.msn, assembly.slack = msn, _ANY if unsure else 0
        self._unsure.discard(queue)
        if OPERATIONS[opcode].invalidates:
            assembly.message.stag = stag
        if not 0 <= offset - assembly.due <= assembly.slack:
            title = TITLES[assembly.message.op]
            text = f"a segment of the peer's {title} has MO {offset}, and {assembly.due} is due"
            self._blame(seen, Rule.WRONG_OFFSET, text)
            assembly.due = offset
        return assembly

    def _check_msn(self, seen: Sighting, queue: int, msn: int) -> None:
        try:
            self._queues[queue].check_msn(msn)
        except Violation as violation:
            if (
                self._numbers_apart
                or msn != self._last_msn + 1
                or msn < self._queues[queue].msn.due
            ):
                self._blame(seen, Rule.WRONG_MSN, str(violation))
            elif not self._shares_msns:  # early software stacks did, and understood each other
                self._shares_msns = True
                text = f"{violation}: it numbers all of its queues in one sequence"
                self._blame(seen, Rule.SHARED_MSN, text)
        else:
            self._numbers_apart |= msn <= self._last_msn

    def _extend(self, assembly: _Open, seen: Sighting, offset: int) -> None:
        run, message = seen.run, assembly.message
        skipped = offset - assembly.due if run.length else 0
        if skipped:
            message.cut = assembly.holed = True
        wanted = assembly.keep - len(assembly.kept)
        if wanted > 0 and not assembly.holed:
            size = min(wanted, run.length if seen.present is None else seen.present)
            assembly.kept += _head(run, size)
        if seen.present is not None:
            message.cut = assembly.holed = True
        message.length += skipped + run.length
        message.fpdus += run.count
        message.wire_length += run.wire_size
        message.damaged |= seen.damaged
        message.last_packet, assembly.ended = seen.last
        assembly.due += skipped + run.length
        assembly.slack = 0
