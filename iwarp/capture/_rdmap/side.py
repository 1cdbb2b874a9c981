"""What one side of a connection sends, judged by RDMAP's rules."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from iwarp._causes import describe
from iwarp.capture._mpa import handshake as _handshake
from iwarp.capture._observer import Sighting
from iwarp.capture._rdmap import operations as _operations
from iwarp.capture._rdmap.assembly import TITLES, Assembler, Assembly, Heads, Report
from iwarp.capture._rdmap.invalidations import Invalidations
from iwarp.capture._rdmap.requests import Requests
from iwarp.capture._records import PEER, Message, Record, Sender, Stamp, Totals
from iwarp.capture._rules import Fault, Rule
from iwarp.capture._ulp.upper import Upper
from iwarp.ddp._headers import TaggedHeader, parse_header
from iwarp.mpa import Rtr
from iwarp.rdmap._headers import (
    FIXED_SIZES,
    OPERATIONS,
    RTR_OPCODES,
    SEND_QUEUE,
    Opcode,
    ReadRequest,
)
from iwarp.rdmap._terminate import Terminate
from iwarp.rdmap._tolerances import read_terminate

_RTR_KINDS = {opcode.value: kind for kind, opcode in RTR_OPCODES.items()}
_REQUESTS = {Opcode.READ_REQUEST, Opcode.ATOMIC_REQUEST}
_RESPONSES = {Opcode.READ_RESPONSE, Opcode.ATOMIC_RESPONSE}
_NO_PAYLOAD = {*FIXED_SIZES, Opcode.TERMINATE}
_SIGNALS = {Opcode.WRITE, Opcode.READ_REQUEST, Opcode.READ_RESPONSE}  # if they are empty
_RECENT = 32  # messages in which the one that a Terminate blames is looked for


class Side:
    peer: "Side"

    def __init__(
        self,
        id: int,
        sender: Sender,
        keep: int,
        heads: Heads,
        upper: Upper | None,
        emit: Callable[[Record], None],
        report: Report,
    ) -> None:
        self._sender, self._keep, self._emit, self._report = sender, keep, emit, report
        self._assembler = Assembler(id, sender, keep, heads, report)
        self._upper = upper
        self._invalidations = Invalidations()
        self._recent: deque[Message] = deque(maxlen=_RECENT)
        self.totals = Totals()
        self.requests = Requests(self.totals)
        self.whole = False  # the capture has its startup frame, and every FPDU since
        self.rtr_due: frozenset[Rtr] = frozenset()  # the first message must be one of these
        self.rtr: Rtr | None = None
        self.terminate: Message | None = None

    def begin(self) -> None:
        self.whole = self.requests.all_asked = self.peer.requests.all_answered = True
        self._assembler.begin()
        self.peer._invalidations.deaf = False

    def lost(self, octets: int | None) -> None:
        self.whole = self.requests.all_asked = self.peer.requests.all_answered = False
        self.rtr_due = frozenset()
        self._assembler.lost(octets)
        if self._upper:
            self._upper.parties[self._sender].deaf = True
        self.peer._invalidations.missed()
        self.peer._invalidations.deaf = True

    def fpdus(self, seen: Sighting) -> None:
        totals = self.totals
        totals.fpdus += seen.run.count
        totals.good_crcs += seen.run.count * seen.summed
        self.peer._invalidations.deaf = False
        for assembly in self._assembler.add(seen):
            self._take(assembly)

    def finish(self) -> Message | None:
        """Returns a message that never ended, if there is one."""
        message = None
        for assembly in self._assembler.unfinished():
            self._take(assembly)
            message = assembly.message
        return message

    def _take(self, assembly: Assembly) -> None:
        message, opcode, peer = assembly.message, assembly.opcode, self.peer
        faults = [_operations.decode(assembly)]
        if self.terminate and (message.packet > self.terminate.packet or not assembly.abandoned):
            text = f"the peer sent a message after its Terminate in packet {self.terminate.packet}"
            faults.append((Rule.AFTER_TERMINATE, text))
        if opcode == Opcode.TERMINATE:
            faults.append(self._terminate(assembly))
        elif self.rtr_due:
            faults.append(self._check_rtr(message, opcode))
        self.rtr_due = frozenset()
        if opcode in _RESPONSES:
            faults.append(peer.requests.answer(assembly))
        elif message.stag is not None and not assembly.abandoned:
            invalidates = OPERATIONS[opcode].invalidates
            faults.append(self._invalidations.use(message, invalidates=invalidates))
        if opcode in _REQUESTS:
            faults.append(self.requests.add(message))
        peer._invalidations.hear(assembly)

        message.cut |= assembly.headless and bool(message.length)
        self._count(message, opcode)
        if upper := self._upper:
            self._hand_up(upper, assembly)
        self._recent.appendleft(message)
        if self._keep and opcode not in _NO_PAYLOAD:  # a copy, so that we do not hold on to it
            self._emit(replace(message, payload=assembly.body[: self._keep]))
        else:
            self._emit(message)
        for fault in faults:
            if fault and (not message.damaged or opcode == Opcode.TERMINATE):
                self._report(Stamp(message.packet, message.time), *fault)
        if upper and upper.results:
            upper.flush()

    def _hand_up(self, upper: Upper, assembly: Assembly) -> None:
        message, opcode, party = assembly.message, assembly.opcode, upper.parties[self._sender]
        if OPERATIONS[opcode].queue == SEND_QUEUE:
            upper.send(party, assembly)
        elif not upper.decoder:
            return
        elif opcode == Opcode.READ_REQUEST:
            requests = self.requests
            upper.read_request(party, message, len(requests.outstanding) * requests.all_answered)
        elif opcode == Opcode.READ_RESPONSE:
            upper.read_response(party, assembly)
        elif opcode == Opcode.WRITE and message.length:
            upper.write(party, assembly, self.whole)

    def _count(self, message: Message, opcode: int) -> None:
        totals, op = self.totals, message.op
        totals.messages[op] = totals.messages.get(op, 0) + 1
        totals.octets[op] = totals.octets.get(op, 0) + message.length
        totals.cut += message.cut
        if message.rtr or (opcode in _SIGNALS and not (message.length or message.cut)):
            totals.empty[op] = totals.empty.get(op, 0) + 1

    def _check_rtr(self, message: Message, opcode: int) -> Fault | None:
        kind = None if message.length else _RTR_KINDS.get(opcode)
        if kind in self.rtr_due:
            self.rtr, message.rtr, self.totals.rtr = kind, True, message.op
            return None
        text = f"an empty {_handshake.kinds(self.rtr_due)} was agreed as the RTR, but the peer's"
        if kind:
            return Rule.WRONG_RTR, f"{text} is an empty {kind.title()}"
        came = f"{TITLES[message.op]} of {message.length} octets"
        return Rule.MISSING_RTR, f"{text} {came} came first"

    def _terminate(self, assembly: Assembly) -> Fault:
        message, peer = assembly.message, self.peer
        self.terminate = self.terminate or message
        if len(assembly.body) < 4:
            return Rule.TERMINATE, "the peer terminated the connection, and its reason is cut off"
        first = self.whole and not self.totals.messages
        provoked = bool(peer.totals.fpdus) or not peer.whole
        reading, *others = read_terminate(assembly.body, first=first, provoked=provoked)
        message.layer, message.etype, message.code = reading.code
        message.swapped = reading.swapped
        text = f"the peer terminated the connection: {reading.explain()}{peer._blamed(reading)}"
        if reading.swapped:
            text += "; it is in Linux siw's layout, with layer and error type swapped"
        if others:
            layout = "Linux siw's swapped" if others[0].swapped else "the RFC's"
            text += f"; in {layout} layout it would be {describe(others[0].code)}"
        return Rule.TERMINATE, text

    def _blamed(self, terminate: Terminate) -> str:
        """Which of this side's messages a Terminate quotes."""
        found = next((each for each in self._recent if _is_quoted(each, terminate)), None)
        if not found:
            return ""
        text = f", which the {self._sender} sent in packet {found.packet}"
        invalidated = found.stag is not None and self._invalidations.packet(found.stag)
        if invalidated and invalidated != found.packet:
            text += f" after invalidating that STag of the {PEER[self._sender]}'s"
            text += f" in packet {invalidated}"
        return text


def _is_quoted(message: Message, terminate: Terminate) -> bool:
    if terminate.rdma_header:  # siw puts the length where the MSN belongs, so that is no guide
        read = ReadRequest.unpack(terminate.rdma_header)
        return message.op == "read_request" and _covers(
            message, read.source_stag, read.source_offset
        )
    if not terminate.ddp_header:
        return False
    header = parse_header(terminate.ddp_header)
    operation = OPERATIONS.get(header.ulp_control & 0xF)
    if not operation or operation.title != TITLES[message.op]:
        return False
    if isinstance(header, TaggedHeader):
        return _covers(message, header.stag, header.offset)
    return message.msn == header.msn


def _covers(message: Message, stag: int, offset: int) -> bool:
    return message.stag == stag and 0 <= offset - (message.offset or 0) <= message.length
