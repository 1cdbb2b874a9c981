"""How the state of an open connection passes to the fast path, and back. One side has it at a time.

It passes as numbers, the octets of an unfinished FPDU and of an unsent record, and entries.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from iwarp.ddp._headers import L_FLAG, UNTAGGED, VERSION
from iwarp.ddp._memory import StagEntry
from iwarp.ddp._tagged import TaggedBuffers
from iwarp.ddp._untagged import MSN_MASK
from iwarp.mpa._deframer import Deframer
from iwarp.rdmap import _tolerances
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._entries import (
    BEGUN,
    FINISHED,
    ORDERED,
    OWED,
    UNDER_WAY,
    WAITING,
    Entry,
    catch_up,
    entry_of,
    work_of,
)
from iwarp.rdmap._headers import (
    READ_REQUEST,
    REQUEST_QUEUE,
    SEND_QUEUE,
    VERSION_BITS,
    Opcode,
    ReadRequest,
)
from iwarp.rdmap._receiver import Receiver
from iwarp.rdmap._responses import Response, ResponseQueue
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._sender import Sender
from iwarp.rdmap._work import READ, Read, Receive, wqe_of

END_OF_STREAM = -1
_NO_MARKERS = -1
_OPCODES = Opcode.SEND_SE_INV + 1  # those that the fast path counts
_COUNTERS = 2 + _OPCODES  # of one direction
# C's `struct numbers`, in the order in which `Handover.pack` gives them.
_NUMBERS = struct.Struct(f"{28 + 2 * _COUNTERS}q")
_FIXED = 17  # so many come first, which the fast path only reads


class Terms(NamedTuple):
    """What the endpoint adds to the protocol's numbers."""

    report_fd: int  # where the progress thread tells of news, or -1 if it is not to serve
    busy_poll: int  # in microseconds
    max_message: int
    max_unread: int  # 0 if receives are posted, or there are none
    held: int  # how much of that the unread Sends in Python's hands take up
    wanted: int  # how many callers wait in Python for a Send, which is therefore news


def _request_header(msn: int) -> bytes:
    """The only DDP header with which the fast path takes a Read Request."""
    control = VERSION_BITS | Opcode.READ_REQUEST
    return UNTAGGED.pack(L_FLAG | VERSION, control, 0, REQUEST_QUEUE, msn & MSN_MASK, 0)


@dataclass(slots=True)
class Handover:
    """The parts of a connection whose state is lent."""

    buffers: TaggedBuffers
    deframer: Deframer
    receiver: Receiver
    responses: ResponseQueue
    queue: SendQueue
    sender: Sender
    sent: DirectionCounters
    received: DirectionCounters

    @property
    def fpdus(self) -> int:
        return self.sent.fpdus + self.received.fpdus

    # To the fast path

    def entries(self) -> list[Entry] | None:
        """All work under way, unless there is some that only Python can go on with."""
        if self.sender.records or self.queue.internal or self.receiver.queues[REQUEST_QUEUE].sink:
            return None
        entries = []
        for entry in self._entries():
            if entry is None:
                return None
            entries.append(entry)
        return entries

    def _entries(self) -> Iterator[Entry | None]:
        queue, sender, receiver = self.queue, self.sender, self.receiver
        if queue.outstanding or queue.waiting or sender.framed or sender.work:
            ordered = set(queue.unreported)
            begun = list(takewhile(lambda work: wqe_of(work).begun, queue.unreported))
            others = dict.fromkeys([*queue.outstanding, *sender.framed, sender.work])
            begun += [work for work in others if work and work not in ordered]
            if [w for w in begun if isinstance(w, Read) and not w.done] != queue.outstanding:
                yield None  # no one order is that of both the answers and the reports
            for work in [*begun, *queue.waiting]:
                yield entry_of(work, ORDERED * (work in ordered))
        first = receiver.queues[REQUEST_QUEUE].msn.due - len(self.responses.owed)
        for msn, response in enumerate(self.responses.owed, first):
            yield self._owed(response, msn, under_way=msn == first and not sender.work)
        if receive := receiver.arriving:
            is_plain = receiver.queues[SEND_QUEUE].sink is wqe_of(receive).sink
            yield entry_of(receive, UNDER_WAY) if is_plain else None

    def _owed(self, response: Response, msn: int, *, under_way: bool) -> Entry | None:
        request, message = response.request, self.sender.message if under_way else None
        is_plain = response.quoted == (_request_header(msn), UNTAGGED.size + READ_REQUEST.size)
        if not (is_plain and isinstance(request, ReadRequest)):
            return None
        flags, done = (UNDER_WAY, message.done) if message else (0, 0)
        source = request.length, request.source_stag, request.source_offset
        sink_stag, sink_offset = request.sink_stag, request.sink_offset
        return None, flags, Opcode.READ_RESPONSE, b"", *source, sink_stag, OWED, done, sink_offset

    def pack(self, terms: Terms) -> tuple[bytes, bytes, bytes]:
        """The numbers, the unfinished FPDU, and what TCP has yet to take of the record."""
        sender, framer, queues = self.sender, self.sender.framer, self.receiver.queues
        numbers = _NUMBERS.pack(
            *self.buffers.identity,
            *terms,
            *(framer.crc, self.queue.ord, self.responses.limit),
            *framer.limits(uncut_requests=_tolerances.UNCUT_REQUESTS),
            *(0, 0),  # the errors
            _NO_MARKERS if self.deframer.phase is None else self.deframer.phase,
            _NO_MARKERS if framer.phase is None else framer.phase,
            *(queues[SEND_QUEUE].msn.due, queues[REQUEST_QUEUE].msn.due),
            *(self.queue.msns[SEND_QUEUE].due, self.queue.msns[REQUEST_QUEUE].due),
            *(self.receiver.writing, sender.responded, sender.work_end),
            *(self.sent.octets, self.sent.fpdus, *self.sent.messages[:_OPCODES]),
            *(self.received.octets, self.received.fpdus, *self.received.messages[:_OPCODES]),
        )
        return numbers, bytes(self.deframer.unfinished), bytes(sender.unsent)

    def forget(self) -> None:
        """Drops what the fast path now has."""
        queue, sender, receiver = self.queue, self.sender, self.receiver
        for works in (queue.waiting, queue.unreported, queue.outstanding, sender.framed):
            works.clear()
        self.responses.forget()
        sender.message = sender.work = receiver.arriving = receiver.queues[SEND_QUEUE].sink = None
        sender.unsent = b""
        self.deframer.unfinished.clear()

    # Back from it

    def count(self, numbers: bytes) -> None:
        """Takes the counters alone."""
        both = _NUMBERS.unpack(numbers)[-2 * _COUNTERS :]
        for counters, its in ((self.sent, both[:_COUNTERS]), (self.received, both[_COUNTERS:])):
            counters.octets, counters.fpdus, counters.messages[:_OPCODES] = *its[:2], its[2:]

    def unpack(self, numbers: bytes) -> tuple[int, int]:
        """Takes the numbers. Returns the errors of a read and of a send: an errno, or 0."""
        sender, receiver, msns = self.sender, self.receiver, self.queue.msns
        read_error, send_error, phase_in, phase_out, *rest = _NUMBERS.unpack(numbers)[_FIXED:]
        self.deframer.phase = None if phase_in == _NO_MARKERS else phase_in
        sender.framer.phase = None if phase_out == _NO_MARKERS else phase_out
        receiver.queues[SEND_QUEUE].msn.due, receiver.queues[REQUEST_QUEUE].msn.due = rest[:2]
        msns[SEND_QUEUE].due, msns[REQUEST_QUEUE].due, writing, responded = rest[2:6]
        receiver.writing, sender.responded, sender.work_end = (
            bool(writing),
            bool(responded),
            rest[6],
        )
        self.count(numbers)
        sender.framer.fpdus = self.sent.fpdus
        return read_error, send_error

    def restore(self, entries: list[Entry], arriving: Receive | None, unsent: bytes) -> None:
        """To be called after `unpack`. If it is interrupted, it can be called again."""
        self.forget()
        self.sender.unsent = unsent
        owed = [entry for entry in entries if entry[8] == OWED]
        for msn, entry in enumerate(owed, self.receiver.queues[REQUEST_QUEUE].msn.due - len(owed)):
            self._restore_response(entry, msn)
        for entry in entries:
            if entry[8] in (BEGUN, WAITING):
                self._restore_work(entry)
        if arriving:
            self.receiver.arriving = arriving
            sink = wqe_of(arriving).sink
            begun = entries[-1][1] & UNDER_WAY  # or the miss was its first segment
            self.receiver.queues[SEND_QUEUE].sink = sink if begun else None

    def _restore_response(self, entry: Entry, msn: int) -> None:
        _, flags, _, _, length, stag, offset, sink_stag, _, done, sink_offset = entry
        request = ReadRequest(sink_stag, sink_offset, length, stag, offset)
        source = self.buffers.find(stag) or StagEntry.withdrawn(stag) if length else None
        self.responses.add(Response(request, source, _request_header(msn), READ_REQUEST.size))
        if flags & UNDER_WAY:
            self.sender.opcode, self.sender.message = self.responses.begin()
            self.sender.message.done = done

    def _restore_work(self, entry: Entry) -> None:
        queue, sender, work = self.queue, self.sender, work_of(entry)
        wqe, flags, stage, done = wqe_of(work), entry[1], entry[8], entry[9]
        catch_up(work, entry)
        if flags & ORDERED:
            queue.unreported.append(work)
        if stage == WAITING:
            queue.waiting.append(work)
            return
        wqe.begun = True
        if flags & UNDER_WAY:
            wqe.begin(0 if wqe.queue is None else queue.msns[wqe.queue].due - 1 & MSN_MASK)
            assert wqe.message
            wqe.message.done = done
            sender.opcode, sender.message, sender.work = wqe.opcode, wqe.message, work
        else:
            wqe.framed()
        if isinstance(work, Read) and not flags & FINISHED:
            queue.outstanding.append(work)
        elif wqe.opcode != READ and not flags & (FINISHED | UNDER_WAY):
            sender.framed.append(work)
