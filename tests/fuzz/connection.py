"""A whole connection, in either role, on a fake socket, against a hostile model.

The input is a script, and it is played twice. The first time, the peer's octets arrive in whole
bursts. The second time they are cut, and all the memory that the peer has no right to read holds
something else. The two must come out the same.
"""

import contextlib
import dataclasses
import errno
import itertools

import iwarp
from iwarp import rdmap
from iwarp._endpoint.engine.wire import Wire
from tests import wire
from tests.fuzz import fakes, hostile
from tests.fuzz.choices import Choices, stretched

MAX_LENGTH = 400
REMOTE = iwarp.RemoteBuffer(0x77, 0x1000, 1 << 20)
ALL = {"remote_read": True, "remote_write": True, "remote_atomic": True}
SIZES = 0, 1, 8, 61, 300, 1500, 17000
GUARD = 16


def _send_later(wire):
    wire.writing = True


class Play:
    def __init__(self, data, *, cutting):
        self.choices = choices = Choices(data)
        initiator, posted, crc, markers, old, send_first, early, eager = choices.flags()
        cuts = choices.take(3).ljust(3, b"\0")
        self.cuts = itertools.cycle(cuts) if cutting else None
        # Sending between the pieces, or closing, rightly makes the result depend on the cuts.
        self.eager, self.comparable = eager and cutting, not eager
        self.secret = b"\x99" if cutting else b"\xee"
        self.trace, self.blocks, self.frozen, self.works, self.reported = [], [], [], [], []
        self.pending, self.ends, self.requests = b"", 0, None
        self.send_first, self.loan = send_first, None

        self.runtime, self.sock = fakes.Runtime(), fakes.Socket(choices.pick([1460, 537, 65483]))
        self.sock.room = 10 if cuts[0] % 8 == 7 else None  # not even the startup frame goes whole
        self.posted = posted
        self.options = (
            {"receives": "posted"} if posted else {"max_message": choices.pick([4000, 100])}
        )
        self.options["mulpdu"] = choices.pick([None, 128, 131])

        depths = {"ird": choices.pick(hostile.DEPTHS), "ord": choices.pick(hostile.DEPTHS)}
        rtr = (choices.pick(hostile.RTRS) or "").split()
        revision = 1 if old and initiator else None
        self.offer = {"revision": revision, "crc": crc, "markers": markers, "rtr": rtr, **depths}
        self.rejects = old and send_first
        self.initiator, self.early = initiator, early
        frame = hostile.startup_frame(choices, wire.REPLY_KEY if initiator else wire.REQUEST_KEY)
        self.pending, self.listener = frame, hostile.Listener(frame)
        self.crc, self.position = crc or frame[16] & wire.C, 0 if markers else None

    def run(self):
        with fakes.repeatable(self.runtime), contextlib.ExitStack() as stack:
            stack.enter_context(self.sock)
            self.conn = iwarp.Connection(timeout=5.0, **self.options)
            self.transport, on_ended = self.conn._transport, self.conn._qp.on_ended
            self.conn._qp.on_ended = lambda error: self.ended(error) or on_ended(error)
            stack.callback(self.conn.disconnect, abrupt=True)
            stack.enter_context(self.conn.pd)
            self.register(stack)
            self.talker = hostile.Talker([(1, 0, 0), *map(_numbers, self.regions)][::-1])
            if self.initiator:
                self.conn.connect(sock=self.sock, wait=False, **self.offer)
            else:
                self.requests = iwarp.listen(sock=self.sock, timeout=5.0)
                stack.callback(self.requests.close)
                stack.callback(self.runtime.advance, 1)  # so that no rejection lingers
            if not self.early:
                self.deliver()
            while self.choices and not self.sock.closed:
                if (step := self.choices.number() % 24) < 8:
                    self.frame(hostile.Talker.KINDS[step](self.talker, self.choices))
                else:
                    self.deliver(held=self.choices.number() if step == 8 else 0)
                    self.ACTIONS[step - 8](self)
                    self.settle()
            self.sock.room = None
            self.deliver()
            self.conn.disconnect(abrupt=True)
            self.settle()
        assert self.ends == 1
        assert self.reported == self.works, "work was not reported once, and in order"
        return self.trace

    # Memory

    def guarded(self, size, *, readable=False, frozen=False):
        block = bytearray(self.secret * (size + 2 * GUARD))
        if readable:
            block[GUARD:-GUARD] = stretched(b"readable!", size)
        (self.frozen if frozen else self.blocks).append((block, bytes(block), readable))
        return memoryview(block)[GUARD:-GUARD]

    def register(self, stack):
        conn, self.other_domain = self.conn, stack.enter_context(iwarp.ProtectionDomain())
        self.other = rdmap.Connection(pd=conn.pd)
        stale = conn.register(self.guarded(64, frozen=True), **ALL)
        stale.close()
        own = conn.register(self.guarded(2000, readable=True), offset=0x1000, **ALL)
        self.regions = [
            stale,
            self.other_domain.register(self.guarded(64, frozen=True), **ALL),
            self.other.register(self.guarded(64, frozen=True), **ALL),
            conn.register(self.guarded(64), remote_write=True),
            conn.register(self.guarded(64, readable=True, frozen=True), remote_read=True),
            conn.pd.register(self.guarded(64, readable=True), offset=2**64 - 65, **ALL),
            conn.window(own, 8, 40, **ALL),
            own,
        ]

    def check_memory(self):
        for block, before, _ in self.frozen:
            assert block == before, "memory changed that the peer may not write"
        for block, *_ in self.blocks:
            assert block[:GUARD] == block[-GUARD:] == self.secret * GUARD, "a guard changed"

    # The peer's octets

    def frame(self, ulpdus):
        self.append(wire.stream(ulpdus, crc=self.crc, position=self.position))

    def append(self, octets):
        self.pending += octets
        if self.position is not None:
            self.position += len(octets) & ~3

    def pieces(self, held=0):
        """Cuts up what is pending."""
        stop = max(0, len(self.pending) - held)
        burst, self.pending, count = self.pending[:stop], self.pending[stop:], 0
        while burst:
            size = ((next(self.cuts) & 0x7F if self.cuts else 0) or len(burst)) << count // 12
            yield burst[:size]
            burst, count = burst[size:], count + 1

    def deliver(self, held=0):
        if not self.sock.end:
            self.sock.incoming += self.pieces(held)
        with fakes.changed(*[] if self.eager else [(Wire, "transmit", _send_later)]):
            left = None
            while left != (left := sum(map(len, self.sock.incoming))):
                self.runtime.turn()
                self.runtime.turn()
                self.answer_request()
                self.runtime.turn()
        self.settle()

    def answer_request(self):
        if not self.requests or self.transport.peer or self.conn.error:
            return
        try:
            request = self.requests.next_request(0)
        except iwarp.Error:
            return
        if self.rejects:
            request.reject()
        else:
            self.conn.accept(request, send_first=self.send_first, **self.offer)

    # What comes out

    def ended(self, error):
        assert isinstance(error, iwarp.Error)
        self.ends += 1

    def finished(self, done):
        work, buffers = done.id
        if not isinstance(work, rdmap.Receive):
            self.reported.append(work)
        received = None
        if not done.error and isinstance(work, rdmap.Read | rdmap.Receive):
            received = done.immediate, work.data, b"".join(buffers)[: done.length]
        self.note(done.op, type(done.error), received, done.original)

    def settle(self):
        self.runtime.turn()
        for done in self.conn.cq.poll():
            self.finished(done)
        for segment in self.listener.segments(self.sock.sent):
            if segment.opcode in (wire.READ_REQUEST, wire.ATOMIC_REQUEST):
                self.talker.asked.append(segment)
                if segment.opcode == wire.READ_REQUEST:
                    self.talker.targets.append(segment.read[:3])  # its sink
            self.note(segment.ulpdu)
        while self.transport.verbs.has_message():
            self.note(self.take_message())
        self.check_memory()
        error, counters = self.conn.error, self.conn.counters
        # Once it has failed, or is refusing a Reply, it may leave the rest of a burst unread.
        if error or (self.transport.negotiated and not self.transport.stream):
            counters = dataclasses.replace(counters, bytes_received=0)
        # That one quotes as much of the wrong key as has come.
        text = None if isinstance(error, iwarp.ProtocolError) else str(error)
        self.note(type(error), text, counters, self.sock.shut, self.sock.closed)
        self.note([bytes(block[GUARD:-GUARD]) for block, _, readable in self.blocks if readable])

    def take_message(self):
        taken, lent = [], [] if self.loan is None else [self.loan]
        self.transport.verbs.take(taken, 0, *lent)
        self.loan = None
        return taken[0]._replace(data=bytes(taken[0].data))

    def note(self, *facts):
        if self.comparable:
            self.trace.append(facts)

    # What the application, TCP and the clock do

    def nothing(self):
        pass

    def post(self, work, buffers=()):
        work.context, work.fence = (work, list(buffers)), self.choices.number() == 255
        try:
            self.transport.verbs.post([work])
        except ValueError:
            is_able = self.transport.stream and self.conn.negotiated.ord
            assert not is_able, "work was refused for no reason"
        else:
            self.works.append(work)

    def data(self):
        return stretched(b"ours", self.choices.pick(SIZES))

    def buffers(self, size):
        first = self.choices.number() % (size + 1)
        return [self.guarded(first), self.guarded(size - first)]

    def send(self):
        solicited, invalidates, gathers, immediate, *_ = self.choices.flags()
        data = [self.data(), b"more"] if gathers else self.data()
        work = rdmap.Send(data, solicited=solicited, invalidate=REMOTE if invalidates else None)
        self.post(rdmap.Immediate(b"8 octets") if immediate else work)

    def drain(self):
        """The socket has room again, and the transport has yet to hear of it."""
        if self.choices.number() & 0x80:
            self.sock.room = None
        self.post(rdmap.Send(b"ours"))

    def write(self):
        self.post(rdmap.Write(self.data(), REMOTE))

    def read(self):
        size = self.choices.pick(SIZES[:-1])
        into = self.buffers(size + 1) if self.choices.number() & 1 else None
        self.post(rdmap.Read(REMOTE[:size], into=into), into or ())

    def atomic(self):
        self.post(rdmap.CmpSwap(REMOTE, 1, 2))

    def receive(self):
        size = self.choices.pick(SIZES[:-1])
        if self.posted:
            receive = rdmap.Receive(into=(into := self.buffers(size)))
            receive.context = receive, into
            self.conn._qp.post([], [receive])
        elif self.loan is None:
            self.loan = self.guarded(size)
            self.transport.verbs.take([], 0, self.loan)

    def detach(self):
        if waiting := [work for work in self.works if work not in self.reported]:
            work = self.choices.pick(waiting)
            self.transport.verbs.detach(work)
            work.context[1].clear()

    def revoke(self):
        region = self.choices.pick(self.regions[::-1])
        region.close() if self.choices.number() & 1 else region.invalidate()

    def wait(self):
        self.runtime.advance(self.choices.pick([0.003, 0.06, 0.4, 3.0, 12.0]))

    def stall(self):
        self.sock.room = self.choices.pick([0, None, 1, 21, 700, 3000])

    def close(self):
        self.comparable = False
        self.conn.disconnect()

    def hang_up(self):
        if self.sock.end or self.sock.closed:
            return
        self.sock.end = self.choices.pick(["fin", "reset"])
        if self.sock.end == "reset" and (unread := self.choices.number() % 4):
            for _ in range(unread):
                self.frame(self.talker.message(self.choices))
            self.sock.incoming += self.pieces()
            if self.transport.stream:  # a send is the first to learn of it
                self.transport.engine.fail(errno.ECONNRESET)
                self.transport.attend()
        self.deliver()

    def garble(self):
        """Octets that no CRC has been fixed up for."""
        self.append(self.choices.take(self.choices.number() % 40))

    def spoil(self):
        """An FPDU that is damaged after it was framed."""
        crc, ulpdus = self.crc and self.choices.number() & 1, self.talker.message(self.choices)
        octets = wire.stream(ulpdus, crc=crc, position=self.position)
        self.append(hostile.edit(self.choices, octets))

    ACTIONS = (
        *(nothing, nothing, send, drain, write, read, atomic, receive),
        *(detach, revoke, wait, stall, close, hang_up, garble, spoil),
    )


def _numbers(region):
    return region.remote.stag, region.remote.offset, region.remote.length


def check(data):
    whole, cut = Play(data, cutting=False).run(), Play(data, cutting=True).run()
    for one, other in itertools.zip_longest(whole, cut):
        assert one == other, f"whole, it gave\n{one}\nand cut\n{other}"


def seeds():
    first = bytes([2, 0, 0, 0, 0, 0, 0, 0, 9])  # an empty Write, delivered
    send, receive = bytes([0, 40, 1, 2, 0]), bytes([15, 4, 7])
    scripts = [
        receive + send + receive + bytes([0, 40, 1, 2, 2, 9, 9]) + bytes([8, 5, 11, 3]),
        bytes([2, 0, 0, 8, 100, 1, 2, 1, 50, 3, 0, 0, 0, 0, 0, 200, 0, 9]),
        bytes([4, 0, 0, 8, 0, 1, 2, 3, 4, 0]) + receive + bytes([1, 0, 0, 5, 1, 2, 0]),
        bytes([13, 4, 1, 90, 0, 14, 0, 5, 0, 1, 70, 5, 0, 0, 10, 4, 5, 0, 20, 18, 3, 21, 0]),
        bytes([19, 3, 12, 6, 0, 3, 0, 0, 0, 0, 1, 7, 0, 0, 17, 0, 1, 16, 0, 19, 1]),
        bytes([6, 4, 0x11, 1, 0, 0, 0]),
    ]
    for flags, script in itertools.product([0, 1, 2, 4, 5, 7, 12, 13, 0x84], scripts):
        ours = bytes([flags, 3, 0x85, 41, 0]) + b"\0" * (not flags & 2) + bytes(4)
        yield ours + bytes([flags >> 2 & 3, 0, 0, 0]) + first + script
    for target in range(8):  # a Write, a Read, an atomic and a Send with Invalidate on each region
        for script in [2, target, 0, 0, 8], [3, target, 0, 0, 0, 0, 8], [4, target], [1, 0, target]:
            yield bytes([4, 3, 0x85, 41, *[0] * 6, 1, 0, 0, 0, *script])
    # A plain Send while our Reply is half sent, and a reset behind two Sends of different kinds.
    rest = [*[0] * 6, 1, 0, 0, 0, *first]
    yield bytes([0x44, 7, 0x85, 41, *rest, 11, 0x80])
    yield bytes([4, 28, 28, 28, *rest, 21, 1, 2, 1, 1, 0, 4, 1, 2, 0, 0, 4, 3, 4, 0])
    silent = bytes([11, 3, 18, 0, 12, 6, 0, 18, 1, 20, 18, 2]), bytes([18, 4]), bytes([21, 0])
    rtrs = bytes([0, 0, 0, 0, 0]), first, bytes([3, 0, 0, 0, 0, 0, 0, 0])
    for flags, rtr in itertools.product([4, 5, 0x25, 0x34, 0x45], range(1, 5)):
        for script in silent if flags & 1 else (*rtrs, silent[1]):
            yield bytes([flags, 3, 0x85, 41, 0, 0, 0, 0, 0, rtr, 1, 0, 0, rtr]) + script
