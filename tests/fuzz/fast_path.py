"""A connection on a real socket, against a hostile peer, with the fast path on and then off.

The input is a script of the peer's messages, cut anywhere, and of the application's calls. Both
plays must give the same memory, results, completions, counters and octets on the wire.
"""

import contextlib
import itertools
import socket
from unittest import mock

import iwarp
from iwarp._blocking import completion_queue, connection
from iwarp._endpoint.runtime.loop import READABLE
from iwarp._endpoint.transport import fast_path
from iwarp.rdmap import _entries, _work
from tests import wire
from tests.fuzz import fakes, hostile
from tests.fuzz.choices import Choices, stretched

MAX_LENGTH = 400
REMOTE = iwarp.RemoteBuffer(0x77, 0x1000, 1 << 20)
ALL = {"remote_read": True, "remote_write": True, "remote_atomic": True}
SIZES = 0, 1, 8, 61, 300, 1500, 9001
GUARD = 16
MOST_WORK = 24  # so that the socket never fills: how much it takes is not ours to repeat


def _answer_if_asked(talker, choices):
    return hostile.Talker.KINDS[5](talker, choices) if talker.asked else choices.take(2)[:0]


KINDS = *hostile.Talker.KINDS, *[hostile.Talker.KINDS[n] for n in (0, 2, 3)], _answer_if_asked


class Play:
    def __init__(self, data, *, fast):
        self.choices, self.fast = Choices(data), fast
        self.runtime, self.trace, self.blocks = fakes.Runtime(), [], []
        self.pending, self.output, self.ids, self.calls = b"", bytearray(), itertools.count(), []
        self.sink_stag = 0x5100

    def run(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(fakes.repeatable(self.runtime))
            for module, name, value in (
                (fast_path, "ENABLED", self.fast),
                (fast_path, "_MOST_SKIPPED", 0),
                (connection, "service", lambda: self.runtime),
                (completion_queue, "service", lambda: self.runtime),
                (_entries, "random_stag", lambda: self.sink_stag),
                (_work, "random_stag", lambda: self.sink_stag),
            ):
                stack.enter_context(mock.patch.object(module, name, value))
            self.connect(stack)
            while self.choices and self.transport.sock:
                if (step := self.choices.number() % 32) < 12:
                    self.frame(KINDS[step](self.talker, self.choices))
                else:
                    self.deliver(held=self.choices.number() if step == 12 else 0)
                    self.attempt(self.ACTIONS[step - 12], self)
                    self.settle()
            self.deliver()
            self.conn.disconnect(abrupt=True)
            self.settle()
            while self.attempt(self.conn.recv, 0):
                pass
            assert not self.calls, "a call is left hanging"
        for block in self.blocks:
            block.clear()  # it raises if the buffer is still pinned
        return self.trace

    def connect(self, stack):
        choices = self.choices
        posted, crc, markers_in, markers_out, shared, cramped, *_ = choices.flags()
        self.cuts = itertools.cycle(choices.take(3).ljust(3, b"\0"))
        ours, self.peer = map(stack.enter_context, socket.socketpair())
        self.peer.setblocking(False)
        self.cq = iwarp.CompletionQueue()
        options = {"receives": "posted"} if posted else {"max_message": choices.pick([4000, 100])}
        if posted and shared:
            options["srq"] = stack.enter_context(iwarp.SharedReceiveQueue(self.cq))
        ird, ord = choices.pick(hostile.DEPTHS[:4]), choices.pick(hostile.DEPTHS[:4])
        self.conn = conn = iwarp.Connection(
            cq=self.cq,
            mulpdu=choices.pick([None, 128, 131]),
            max_unread=1500 if cramped else 1 << 30,
            send_depth=MOST_WORK,
            **options,
        )
        self.transport = conn._transport
        self.register(stack)
        conn.connect(sock=ours, wait=False, crc=crc, markers=markers_in, rtr=None, ird=ird, ord=ord)
        reply = wire.reply(wire.S | wire.M * markers_out, data=wire.block(ord, ird))
        self.crc, self.position = crc, 0 if markers_in else None
        self.pending, self.listener = reply, hostile.Listener(reply)
        self.deliver()

    # Memory

    def guarded(self, size):
        self.blocks.append(block := bytearray(stretched(b"before!", size + 2 * GUARD)))
        return memoryview(block)[GUARD:-GUARD]

    def register(self, stack):
        conn, other_domain = self.conn, stack.enter_context(iwarp.ProtectionDomain())
        other = iwarp.Connection(pd=stack.enter_context(conn.pd))
        stale = conn.register(self.guarded(64), **ALL)
        stale.close()
        own = conn.register(self.guarded(2000), offset=0x1000, **ALL)
        self.regions = [
            own,
            conn.window(own, 8, 40, **ALL),
            conn.pd.register(self.guarded(64), offset=2**64 - 64, **ALL),
            conn.register(self.guarded(64), remote_read=True),
            conn.register(self.guarded(64), remote_write=True),
            conn.register(self.guarded(64)),
            other.register(self.guarded(64), **ALL),
            other_domain.register(self.guarded(64), **ALL),
            stale,
        ]
        remotes = [region.remote for region in self.regions]
        self.talker = hostile.Talker([(each.stag, each.offset, each.length) for each in remotes])

    # The peer's octets

    def frame(self, ulpdus):
        self.append(wire.stream(ulpdus, crc=self.crc, position=self.position))

    def append(self, octets):
        self.pending += octets
        if self.position is not None:
            self.position += len(octets) & ~3

    def deliver(self, held=0):
        stop = max(0, len(self.pending) - held)
        burst, self.pending = self.pending[:stop], self.pending[stop:]
        for count in itertools.count():
            size = (next(self.cuts) & 0x7F or len(burst)) << count // 12
            if not burst or self.transport.paused:
                break
            with contextlib.suppress(BrokenPipeError):
                self.peer.sendall(burst[:size])
            burst = burst[size:]
            self.progress()
        self.pending = burst + self.pending
        self.settle()

    def progress(self):
        with self.transport.waitq.lock:
            self.transport.progress(READABLE)
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            while data := self.peer.recv(1 << 20):
                self.output += data

    # What comes out

    def note(self, *facts):
        self.trace.append(facts)

    def attempt(self, call, *arguments):
        try:
            self.note(result := call(*arguments))
        except (iwarp.Error, ValueError) as error:
            self.note(type(error), str(error))
            return None
        return result

    def settle(self):
        self.progress()
        for segment in self.listener.segments(self.output):
            if segment.opcode in (wire.READ_REQUEST, wire.ATOMIC_REQUEST):
                self.talker.asked.append(segment)
            self.note(segment.ulpdu)
        for done in self.cq.poll():
            self.note(done.id, done.op, done.length, str(done.error), done.solicited)
            self.note(done.invalidated, done.immediate, done.original)
        for work, steps in [call for call in self.calls if call[0].done]:
            self.note(work.data, str(work.error))
            self.calls.remove((work, steps))
        self.note(len(self.output), str(self.conn.error), self.conn.counters, self.transport.paused)
        self.note([bytes(block) for block in self.blocks], [each.valid for each in self.regions])
        for block in self.blocks:
            assert block[:GUARD] == stretched(b"before!", GUARD), "a guard changed"

    # The application

    def buffers(self, size):
        if self.choices.number() % 8 == 7:
            return [self.guarded(size // 3), self.guarded(size - size // 3)]
        return self.guarded(size)

    def data(self):
        size, kind = self.choices.pick(SIZES), self.choices.pick([bytes, bytearray, self.buffers])
        return kind(size) if kind == self.buffers else kind(stretched(b"payload", size))

    def remote(self):
        self.sink_stag += 1
        return REMOTE[: self.choices.pick(SIZES)]

    def kind_of_send(self):
        solicited, invalidates, *_ = self.choices.flags()
        return {"solicited": solicited, "invalidate": 0x1234 if invalidates else None}

    def post(self, to=None):
        to, (unsignalled, fence, *_) = to or self.conn, self.choices.flags()
        how = {"id": next(self.ids), "signalled": not unsignalled, "fence": fence}
        match self.choices.number() % 8:
            case 0 | 1 | 2:
                to.post_read(remote := self.remote(), self.buffers(len(remote) + 1), **how)
            case 3 | 4:
                to.post_send(self.data(), **self.kind_of_send(), **how)
            case 5 | 6:
                to.post_write(self.data(), REMOTE, **how)
            case 7:
                to.post_fetch_add(REMOTE, 1, **how)

    def batch(self):
        with self.conn.batch() as batch:
            for _ in range(self.choices.number() % 5):
                self.post(batch)

    def post_recv(self):
        self.conn.post_recv(self.buffers(self.choices.pick(SIZES[::-1])), id=next(self.ids))

    def send(self):
        self.conn.send(self.data(), **self.kind_of_send(), timeout=0)

    def write(self):
        self.conn.write(self.data(), REMOTE, timeout=0)

    def read_and_time_out(self):
        remote = self.remote()
        self.conn.read(remote, self.buffers(len(remote)), timeout=0)

    def read_elsewhere(self):
        """As another thread or task does, whose call stays open while the script goes on."""
        steps = self.conn._calls.perform(work := iwarp.rdmap.Read(self.remote()), None)
        with self.transport.waitq.lock:
            next(steps)
        self.calls.append((work, steps))

    def cancel(self):
        if self.calls:
            with self.transport.waitq.lock:
                self.calls.pop()[1].close()

    def recv(self):
        return self.conn.recv(0)

    def recv_into(self):
        buffer = bytearray(self.choices.pick(SIZES[::-1]))
        return buffer[: self.conn.recv_into(buffer, 0)]

    def reclaim(self):
        with self.transport.waitq.lock:
            self.transport.reclaim()

    def revoke(self):
        region = self.choices.pick(self.regions)
        region.close() if self.choices.number() & 1 else region.invalidate()

    def wait(self):
        self.runtime.advance(self.choices.pick([0.003, 5.0]))

    def end(self):
        match self.choices.number() % 4:
            case 0:
                self.conn.disconnect()
            case 1:
                self.peer.shutdown(socket.SHUT_WR)
            case 2:  # octets that no CRC has been fixed up for
                self.append(self.choices.take(self.choices.number() % 40))
            case 3:  # an FPDU that is damaged after it was framed
                ulpdus = self.talker.message(self.choices)
                octets = wire.stream(ulpdus, crc=self.crc, position=self.position)
                self.append(hostile.edit(self.choices, octets))

    def nothing(self):
        pass

    ACTIONS = (
        *(nothing, nothing, post, post, post, batch, post_recv, post_recv, send, write),
        *(read_and_time_out, read_elsewhere, cancel, recv, recv_into, reclaim, reclaim),
        *(revoke, wait, end),
    )


def check(data):
    """Returns how many FPDUs the fast path carried."""
    fast, slow = Play(data, fast=True), Play(data, fast=False)
    for one, other in itertools.zip_longest(fast.run(), slow.run()):
        assert one == other, f"with the fast path, it gave\n{one}\nand without\n{other}"
    assert fast.output == slow.output
    assert slow.transport.fast.fpdus == 0
    return fast.transport.fast.fpdus


_ANSWERS = [13, 11, 0, 0] * 4  # for work that keeps the state in Python until it is answered
# Scripts are made of these. Each is valid, unless what came before rules it out.
PHRASES = {
    "send": [0, 40, 1, 2, 0],
    "long send": [0, 230, 3, 4, 2, 90, 200],
    "solicited send": [1, 1, 0, 9, 5, 6, 0],
    "invalidating send": [1, 0, 4, 9, 5, 6, 1, 4],
    "immediate data": [1, 3, 0, 8, 5, 6, 0],
    "write": [2, 0, 0, 8, 100, 1, 2, 1, 50],
    "write at the top": [2, 2, 0, 0, 64, 1, 2, 0],
    "read": [3, 0, 0, 4, 0, 0, 200, 0],
    "long read": [3, 0, 0, 0, 1, 1, 7, 0, 0],
    "empty read": [3, 8, 0, 0, 0, 0, 0, 0],
    "read of the window": [3, 1, 0, 0, 0, 0, 40, 0],
    "atomic": [4, 0, 0, 8, 0, 1, 2, 3, 4, 0],
    "answer": [13, 11, 0, 0],
    "answer in pieces": [13, 11, 0, 1, 13],
    "deliver": [13],
    "deliver most": [12, 30],
    "post_read": [14, 0, 0, 4, 0],
    "fenced post_read": [14, 2, 0, 5, 0],
    "post_send": [14, 0, 3, 3, 0, 0],
    "unsignalled post_write": [14, 1, 5, 6, 1],
    "fenced post_send": [14, 2, 3, 5, 2, 0, 3],
    "gathered post_write": [14, 0, 5, 4, 2, 7],
    "post_fetch_add": [14, 0, 7, *_ANSWERS],
    "batch": [17, 3, 0, 0, 2, 0, 1, 3, 3, 0, 1, 0, 5, 4, 1],
    "post_recv": [18, 0, 0],
    "scattered post_recv": [18, 1, 7],
    "call send": [20, 4, 0, 2],
    "call write": [21, 6, 1],
    "read that times out": [22, 3, 0, *_ANSWERS],
    "read elsewhere": [23, 5],
    "cancel": [24, *_ANSWERS],
    "recv": [25],
    "recv_into": [26, 0],
    "cramped recv_into": [26, 5],
    "reclaim": [27],
    "wait": [30, 1],
}


def opening(flags, cuts=b"\0\0\0", ird=0, ord=0, mulpdu=0):
    """Ends with the peer's first FPDU, which is an empty Write."""
    max_message = [] if flags & 1 else [0]
    return bytes([flags, *cuts, *max_message, ird, ord, mulpdu, 2, 0, 0, 0, 0, 0, 0, 0, 13])


def seeds():
    phrases = [bytes(phrase) for phrase in PHRASES.values()]
    receives = bytes(PHRASES["post_recv"]) * 5
    for number, flags in enumerate([0, 2, 3, 6, 10, 15, 19, 34]):
        start = opening(flags, bytes([0, 7 * number, 41]), mulpdu=number) + receives
        yield start + b"".join(phrases[:12] + phrases[14:] + phrases[12:14] * 4)
        yield start + b"".join(phrases[16:] + phrases[12:14] * 3 + phrases[:12])
    for target in range(9):  # a Write, a Read and a Send with Invalidate on each region
        for script in [2, target, 0, 0, 8], [3, target, 0, 0, 0, 0, 8], [1, 0, target]:
            yield opening(2) + bytes(script)
