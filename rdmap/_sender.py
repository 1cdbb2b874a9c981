"""The outgoing half: our work and our responses become records, one whole message at a time."""

from iwarp._arguments import Octets
from iwarp._causes import Violation
from iwarp._errors import Error
from iwarp.ddp._segmentation import Outbound
from iwarp.ddp._sources import Source
from iwarp.mpa._framer import Framer
from iwarp.rdmap._counters import DirectionCounters
from iwarp.rdmap._headers import TERMINATE_QUEUE, VERSION_BITS, Opcode
from iwarp.rdmap._responses import ResponseQueue
from iwarp.rdmap._send_queue import SendQueue
from iwarp.rdmap._work import ReadOrAtomic, SendWork, wqe_of


def terminate_message(header: bytes) -> Outbound:
    return Outbound.untagged(VERSION_BITS | Opcode.TERMINATE, 0, TERMINATE_QUEUE, 1, Source(header))


class Sender:
    def __init__(
        self,
        framer: Framer,
        queue: SendQueue,
        responses: ResponseQueue,
        counters: DirectionCounters,
    ) -> None:
        self.framer = framer
        self._queue = queue
        self._responses = responses
        self._counters = counters
        self.message: Outbound | None = None  # the one being framed
        self.opcode = 0  # its opcode
        self.work: SendWork | None = None  # its work, unless it is a response or a Terminate
        self.responded = False  # the last message was a response, so work has the next turn
        self.framed: list[SendWork] = []  # those that end in the unsent record
        self.unsent: Octets = b""  # what TCP has yet to take of the record
        self.records: list[Octets] = []  # framed already, and to follow it
        self.held = False  # no FPDU may be sent yet
        self.work_end = 0  # where in the stream the application's last Send or Write ended

    @property
    def at_rest(self) -> bool:
        """No message is under way, though some may be waiting for their turn."""
        return not (self.unsent or self.message)

    @property
    def idle(self) -> bool:
        return not (self.message or self.unsent or self._responses.owed or self._queue.has_waiting)

    def build_record(self) -> None:
        """Makes the next record. Raises if the memory that a response needs was withdrawn."""
        framer = self.framer
        try:
            while (message := self.message or self._begin()) and message.frame(framer):
                self._finish()
        except Violation as violation:
            self._responses.owed[0].blame(violation, self.message.done if self.message else 0)
            raise
        finally:
            self.records = framer.take()
            self.unsent = self.records.pop()
            self._counters.fpdus = framer.fpdus

    def _begin(self) -> Outbound | None:
        owed = self._responses.owed
        work = self.work = self._queue.begin() if self.responded or not owed else None
        if work:
            wqe = wqe_of(work)
            self.opcode, self.message = wqe.opcode, wqe.message
        elif owed:
            self.opcode, self.message = self._responses.begin()
        self.responded = not work
        return self.message

    def _finish(self) -> None:
        self._counters.messages[self.opcode] += 1
        if work := self.work:
            wqe_of(work).framed()
            if not isinstance(work, ReadOrAtomic):
                self.framed.append(work)
        elif self.opcode != Opcode.TERMINATE:
            self._responses.finish()
        self.message = self.work = None

    def sent(self, count: int) -> None:
        """A Send or Write is done once TCP has taken it all (RFC 5041 section 5.4)."""
        self._counters.octets += count
        if count < len(self.unsent):
            self.unsent = memoryview(self.unsent)[count:]
            return
        if self.records:
            self.unsent = self.records.pop()
            return
        self.unsent = b""
        if framed := self.framed:
            for work in framed:
                if not wqe_of(work).internal:
                    self.work_end = self._counters.octets
            self._queue.finish_all(framed)
            framed.clear()

    def stop(self, error: Error, terminate: bytes | None) -> None:
        """Fails all work. Only a Terminate is still sent, behind the rest of the record."""
        for work in [*self.framed, self.work] if self.work else self.framed:
            self._queue.finish(work, error)
        self.framed.clear()
        self._responses.clear()
        self.message = self.work = None
        if terminate is None:
            self.unsent, self.records = b"", []
            return
        self.held, self.opcode = False, Opcode.TERMINATE
        self.message = terminate_message(terminate)
