"""What one side of a connection sends, judged by RDMAP's rules."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from iwarp._causes import describe
from iwarp.capture._detail import Detail
from iwarp.capture._mpa import handshake as _handshake
from iwarp.capture._observer import Sighting
from iwarp.capture._rdmap import operations as _operations
from iwarp.capture._rdmap.assembly import INVALIDATING, TITLES, Assembler, Assembly, Heads, Report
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
# Plain numbers, since an enum's members are slow to look up.
_WRITE, _READ_REQUEST, _READ_RESPONSE, _TERMINATE = map(
    int, (Opcode.WRITE, Opcode.READ_REQUEST, Opcode.READ_RESPONSE, Opcode.TERMINATE)
)
_REQUESTS = {_READ_REQUEST, Opcode.ATOMIC_REQUEST.value}
_RESPONSES = {_READ_RESPONSE, Opcode.ATOMIC_RESPONSE.value}
_SEND_QUEUE = {int(opcode) for opcode, each in OPERATIONS.items() if each.queue == SEND_QUEUE}
_ONLY_DATA = {_WRITE} | _SEND_QUEUE - {Opcode.IMMEDIATE, Opcode.IMMEDIATE_SE}
_NO_PAYLOAD = {*FIXED_SIZES, _TERMINATE}
_SIGNALS = {_WRITE, _READ_REQUEST, _READ_RESPONSE}  # if they are empty
_RECENT = 32  # messages in which the one that a Terminate blames is looked for


class Side:
    peer: "Side"

    def __init__(
        self,
        id: int,
        sender: Sender,
        detail: Detail,
        heads: Heads,
        upper: Upper | None,
        emit: Callable[[Record], None],
        report: Report,
    ) -> None:
        self._sender, self._emit, self._report = sender, emit, report
        self._keep, self._wanted = detail.keep, detail.messages
        self._assembler = Assembler(id, sender, detail.keep, heads, report)
        self._upper = upper
        self._invalidations = Invalidations()
        self._recent: deque[Message | tuple[bytes, int, Stamp]] = deque(maxlen=_RECENT)
        # While neither the caller nor a rule needs them, whole Writes and Sends are only counted.
        # These are the kinds for which that holds now, by their two control octets.
        self._counted: dict[bytes, str] = {}
        self._may_count = not detail.messages
        self.totals = Totals()
        self.requests = Requests(self.totals)
        self.whole = False  # the capture has its startup frame, and every FPDU since
        self.rtr_due: frozenset[Rtr] = frozenset()  # the first message must be one of these
        self.rtr: Rtr | None = None
        self.terminate: Message | None = None

    @property
    def is_inside_message(self) -> bool:
        return self._assembler.has_open

    def begin(self) -> None:
        self.whole = self.requests.all_asked = self.peer.requests.all_answered = True
        self._assembler.begin()
        self.peer._invalidations.deaf = False

    def lost(self, octets: int | None) -> None:
        self.whole = self.requests.all_asked = self.peer.requests.all_answered = False
        self.rtr_due = frozenset()
        self._assembler.lost(octets)
        self._counted.clear()
        if self._upper:
            self._upper.lost(self._sender)
        self.peer._invalidations.heard += 1
        self.peer._invalidations.deaf = True

    def fpdus(self, seen: Sighting) -> None:
        totals, run = self.totals, seen.run
        totals.fpdus += run.count
        if seen.summed:
            totals.good_crcs += run.count
        if self._counted and run.length and not seen.damaged and seen.present is None:
            header = run.header
            op = self._counted.get(header[:2])
            if op == "write" or (op and self._assembler.take_if_due(header, SEND_QUEUE)):
                totals.messages[op] += 1
                totals.octets[op] += run.length
                self._recent.appendleft((header, run.length, seen.first))
                return
        self.peer._invalidations.deaf = False
        if assembly := self._assembler.whole(seen):
            self._take(assembly)
        else:
            self._counted.clear()
            for each in self._assembler.add(seen):
                self._take(each)
        if self._may_count:
            self._review_counting(run.header, assembly)

    def _review_counting(self, header: bytes, whole: Assembly | None) -> None:
        upper = self._upper
        if self.terminate or self._invalidations.stags or (upper and upper.decoder):
            for side in self, self.peer:
                side._counted.clear()
                side._may_count = False
        elif whole and whole.opcode in (
            _ONLY_DATA if not upper or upper.has_given_up else {_WRITE}
        ):
            self._counted[header[:2]] = whole.message.op

    def finish(self) -> Message | None:
        """Returns a message that never ended, if there is one."""
        message = None
        for assembly in self._assembler.unfinished():
            self._take(assembly)
            message = assembly.message
        return message

    def _take(self, assembly: Assembly) -> None:
        message, opcode, upper = assembly.message, assembly.opcode, self._upper
        own, theirs = self._invalidations, self.peer._invalidations
        faults: tuple[Fault | None, ...] = ()
        if opcode not in _ONLY_DATA or self.terminate or self.rtr_due:
            faults = self._judge(assembly)
        invalidates = opcode in INVALIDATING
        if (invalidates or message.stag in own.stags) and opcode not in _RESPONSES:
            faults += (None if assembly.abandoned else own.use(message, invalidates),)
        if theirs.stags and (message.length or opcode not in _SIGNALS):
            theirs.heard += 1
        if assembly.headless and message.length:
            message.cut = True

        totals, op, length = self.totals, message.op, message.length
        if op in totals.messages:
            totals.messages[op] += 1
            totals.octets[op] += length
        else:
            totals.messages[op], totals.octets[op] = 1, length
        if message.cut:
            totals.cut += 1
        elif not length and (message.rtr or opcode in _SIGNALS):
            totals.empty[op] = totals.empty.get(op, 0) + 1
        if upper and opcode in _SEND_QUEUE:
            upper.send(assembly)
        elif upper and upper.decoder:
            self._transfer(upper, assembly)
        self._recent.appendleft(message)
        if self._keep and opcode not in _NO_PAYLOAD:  # a copy, so that we do not hold on to it
            message = replace(message, payload=assembly.body[: self._keep])
        if self._wanted:
            self._emit(message)
        for fault in faults:
            if fault and (not message.damaged or opcode == _TERMINATE):
                self._report(Stamp(message.packet, message.time), *fault)
        if upper and upper.results:
            upper.flush()

    def _judge(self, assembly: Assembly) -> tuple[Fault | None, ...]:
        message, opcode = assembly.message, assembly.opcode
        faults = [_operations.decode(assembly)]
        if self.terminate and (message.packet > self.terminate.packet or not assembly.abandoned):
            text = f"the peer sent a message after its Terminate in packet {self.terminate.packet}"
            faults.append((Rule.AFTER_TERMINATE, text))
        if opcode == _TERMINATE:
            faults.append(self._terminate(assembly))
        elif self.rtr_due:
            faults.append(self._check_rtr(message, opcode))
        self.rtr_due = frozenset()
        if opcode in _RESPONSES:
            faults.append(self.peer.requests.answer(assembly))
        elif opcode in _REQUESTS:
            faults.append(self.requests.add(message))
        return tuple(faults)

    def _transfer(self, upper: Upper, assembly: Assembly) -> None:
        opcode, requests = assembly.opcode, self.requests
        if opcode == _WRITE and assembly.message.length:
            upper.write(assembly, self.whole)
        elif opcode == _READ_REQUEST:
            upper.read_request(assembly.message, len(requests.outstanding) * requests.all_answered)
        elif opcode == _READ_RESPONSE:
            upper.read_response(assembly)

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
        recall = self._assembler.recall
        recent = (each if isinstance(each, Message) else recall(*each) for each in self._recent)
        found = next((each for each in recent if _is_quoted(each, terminate)), None)
        if not found:
            return ""
        text = f", which the {self._sender} sent in packet {found.packet}"
        invalidated = found.stag is not None and self._invalidations.packet(found.stag)
        # After any other complaint, the STag was valid, so it had been registered again.
        if invalidated and invalidated != found.packet and "STag" in describe(terminate.code):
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
