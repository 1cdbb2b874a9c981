"""A connection on a real socket, against a hostile model, on the C engine and then on Python's.

The input is a script of the peer's messages, cut anywhere, and of the application's calls. Both
plays must give the same memory, results, completions, counters, errors and octets on the wire.

One thing is left out. When a region goes while its response is waiting, the Sends and Writes in the
same record are flushed, and each engine packs records in its own way.
"""

import contextlib
import itertools
import socket

import iwarp
from iwarp import rdmap
from iwarp._endpoint.cm import budget
from iwarp._endpoint.engine import queues
from iwarp._endpoint.queues import cq, rq
from iwarp._endpoint.transport import transport
from iwarp.rdmap import _work
from tests import wire
from tests.fuzz import fakes, hostile
from tests.fuzz.choices import Choices, stretched

MAX_LENGTH = 400
REMOTE = iwarp.RemoteBuffer(0x77, 0x1000, 1 << 20)
ALL = {"remote_read": True, "remote_write": True, "remote_atomic": True}
SIZES = 0, 1, 8, 61, 300, 1500, 9001
GUARD = 16
MOST_WORK = 24
LARGEST_PIECE = 16_000  # either engine takes so much in one read, even when its budget is spent
RTRS = None, "send", "write", "read"
FLAGS = (
    *("posted", "crc", "markers_in", "markers_out", "shared", "cramped", "ring", "responder"),
    *("send_first", "poor", "deaf", "twins", "early", "shallow", "small"),
)
TWINS = (
    (cq, "Completions", queues.PythonCompletions),
    (rq, "Receives", queues.PythonReceives),
    (budget, "Budget", queues.PythonBudget),
)


def _answer_if_asked(talker, choices):
    return hostile.Talker.KINDS[5](talker, choices) if talker.asked else choices.take(2)[:0]


KINDS = *hostile.Talker.KINDS, hostile.Talker.long_send, hostile.Talker.write_on, _answer_if_asked


def fill(sock):
    """Sends until the socket takes no more, and returns how much that was."""
    junk = 0
    with contextlib.suppress(OSError):
        while True:
            junk += sock.send(bytes(1 << 17))
    return junk


class Play:
    """A `with` block connects it, and at its end aborts it and checks that nothing is left over."""

    def __init__(self, data, *, in_c):
        self.choices, self.in_c = Choices(data), in_c
        self.runtime, self.trace, self.blocks = fakes.Runtime(), [], []
        self.pending, self.output, self.ids, self.calls = b"", bytearray(), itertools.count(), []
        self.due, self.completions, self.sent = set(), [], []
        self.sink_stag, self.loan, self.srq = 0x5100, None, None
        self.stalled, self.junk = False, 0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.connect(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind, *exception):
        with self._stack:
            if kind is None:
                self.finish()
        for block in self.blocks if kind is None else ():
            block.clear()  # it raises if the buffer is still pinned

    def follow_script(self):
        while self.choices and self.transport.sock:
            if (step := self.choices.number() % (len(KINDS) + len(self.ACTIONS))) < len(KINDS):
                self.frame(KINDS[step](self.talker, self.choices))
                continue
            action = self.ACTIONS[step - len(KINDS)]
            self.deliver(held=self.choices.number() if action is Play.deliver_most else 0)
            self.attempt(action, self)
            self.settle()

    def finish(self):
        self.unstall()
        self.deliver()
        self.conn.disconnect(abrupt=True)
        self.end_loan()
        if self.srq:
            self.srq.close()
        self.settle()
        while self.attempt(self.conn.recv, 0):
            pass
        assert not self.calls, "a call is left hanging"
        assert not self.due, "posted work is left hanging"

    # Set-up

    def connect(self, stack):
        choices = self.choices
        self.flags = flags = dict(zip(FLAGS, choices.flags() + choices.flags(), strict=False))
        self.cuts = itertools.cycle(choices.take(3).ljust(3, b"\0"))
        ird, ord = choices.pick(hostile.DEPTHS[:4]), choices.pick(hostile.DEPTHS[:4])
        mulpdu, rtr = choices.pick([None, 128, 131]), choices.pick(RTRS)
        stack.enter_context(fakes.repeatable(self.runtime))
        stack.enter_context(
            fakes.changed(
                (transport, "USES_C", self.in_c),
                (_work, "random_stag", lambda: self.sink_stag),
                *(TWINS if flags["twins"] and not self.in_c else ()),
            )
        )
        self.ours, self.peer = map(stack.enter_context, socket.socketpair())
        self.peer.setblocking(False)
        self.cq = iwarp.CompletionQueue(depth=6 if flags["shallow"] else 4096)
        self.conn = conn = iwarp.Connection(
            cq=self.cq, mulpdu=mulpdu, send_depth=MOST_WORK, **self.receiving()
        )
        stack.callback(conn.disconnect, abrupt=True)
        self.transport = conn._transport
        self.register(stack)

        key = wire.REQUEST_KEY if flags["responder"] else wire.REPLY_KEY
        frame = wire.startup(
            key, wire.S | wire.M * flags["markers_out"], 2, wire.block(ord, ird, rtr)
        )
        self.crc, self.position = flags["crc"], 0 if flags["markers_in"] else None
        self.listener = hostile.Listener(frame)
        if flags["early"]:
            self.frame(self.talker.message(choices))
        self.peer.sendall(frame + self.pending[:1000])
        self.pending = self.pending[1000:]
        offer = {
            "crc": self.crc,
            "markers": flags["markers_in"],
            "rtr": rtr,
            "ird": ird,
            "ord": ord,
        }
        if flags["responder"]:
            most = 3000 if flags["poor"] else 1 << 30
            with iwarp.listen(sock=self.ours, max_buffered=most) as listener:
                conn.accept(listener.next_request(0), send_first=flags["send_first"], **offer)
        else:
            conn.connect(sock=self.ours, wait=False, **offer)
        self.settle()
        assert not self.transport.stream or hasattr(self.engine, "refusal") == self.in_c

    def receiving(self):
        flags = self.flags
        size = (100 if flags["small"] else 4000) if flags["ring"] else None
        if flags["shared"]:
            self.srq = iwarp.SharedReceiveQueue(self.cq, depth=6, size=size)
            return {"srq": self.srq}
        if flags["posted"] or flags["ring"]:
            return {"receives": "posted", "recv_depth": 6, "recv_size": size}
        return {
            "receives": "none" if flags["deaf"] else "auto",
            "max_message": 100 if flags["small"] else 40_000,
            "max_unread": 1500 if flags["cramped"] else 1 << 30,
        }

    @property
    def engine(self):
        return self.transport.engine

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
            conn.register(self.guarded(64), remote_atomic=True),
        ]
        stack.callback(other.disconnect)  # and until then it is kept
        remotes = [region.remote for region in self.regions]
        self.talker = hostile.Talker([(each.stag, each.offset, each.length) for each in remotes])

    # The peer's octets

    def frame(self, ulpdus):
        self.append(wire.stream(ulpdus, crc=self.crc, position=self.position))

    def append(self, octets):
        self.pending += octets
        if self.position is not None:
            self.position += len(octets) & ~3

    def say(self, *ulpdus):
        self.frame(ulpdus)
        self.deliver()

    @property
    def paused(self):
        return bool(self.transport.stream and self.engine.paused)

    def deliver(self, held=0):
        stop = max(0, len(self.pending) - held)
        burst, self.pending = self.pending[:stop], self.pending[stop:]
        for count in itertools.count():
            size = min((next(self.cuts) & 0x7F or len(burst)) << count // 12, LARGEST_PIECE)
            if not burst or self.paused:
                break
            with contextlib.suppress(OSError):  # one of the two ends has closed
                self.peer.sendall(burst[:size])
            burst = burst[size:]
            self.progress()
        self.pending = burst + self.pending
        self.settle()

    def progress(self):
        self.runtime.turn()
        while not self.stalled and self.listen():
            self.runtime.turn()

    def listen(self):
        """Returns whether anything came."""
        try:
            data = self.peer.recv(1 << 20)
        except OSError:
            return False
        self.output += data[self.junk :]
        self.junk = max(0, self.junk - len(data))
        return bool(data)

    # What comes out

    def note(self, *facts):
        self.trace.append(facts)

    def attempt(self, call, *arguments):
        try:
            self.note(result := call(*arguments))
        except (iwarp.Error, ValueError, MemoryError) as error:
            self.note(type(error), str(error))
            return None
        return result

    def settle(self):
        self.progress()
        for segment in self.listener.segments(self.output):
            if segment.opcode in (wire.READ_REQUEST, wire.ATOMIC_REQUEST):
                self.talker.asked.append(segment)
            self.sent.append(segment)
            self.note(segment.ulpdu)
        # A response whose region has gone flushes the Sends and Writes in its record, and each
        # engine packs records in its own way.
        is_vague = "withdrawn during" in str(self.conn.error) and "Write" not in str(
            self.conn.error
        )
        vague = ("send", "write", "immediate") if is_vague else ()
        for done in self.cq.poll():
            assert done.id is None or done.id not in [each.id for each in self.completions]
            self.completions.append(done)
            self.due.discard(done.id)
            if done.op not in vague:
                self.note(done.id, done.op, done.length, repr(done.error), done.solicited)
                self.note(done.invalidated, done.immediate, done.original, done.data)
                self.note(done.connection is self.conn)
        for work in [each for each in self.calls if each.done]:
            self.calls.remove(work)
            if work.op not in vague:
                results = getattr(work, "data", None), getattr(work, "original", None)
                self.note(repr(work.error) if work.error else results)
        self.note(len(self.output), repr(self.conn.error), self.conn.counters)
        if self.transport.stream and self.transport.sock and not is_vague:
            self.note({name: getattr(self.engine, name) for name in self.STATE})
        self.note([bytes(block) for block in self.blocks], [each.valid for each in self.regions])
        for block in self.blocks:
            clean = stretched(b"before!", len(block))
            assert (block[:GUARD], block[-GUARD:]) == (clean[:GUARD], clean[-GUARD:])

    STATE = (
        *("paused", "starved", "holding", "heard", "spoken", "idle", "eof", "told"),
        *("posted", "unread"),
    )

    # The application

    def buffers(self, size):
        if self.choices.number() % 8 == 7:
            return [self.guarded(size // 3), self.guarded(0), self.guarded(size - size // 3)]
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

    def post_to(self, to):
        """Returns the ids of the completions that must come."""
        unsignalled, fence, solicited, *_ = self.choices.flags()
        how = {"id": next(self.ids), "signalled": not unsignalled, "fence": fence}
        match self.choices.number() % 10:
            case 0 | 1 | 2:
                to.post_read(remote := self.remote(), self.buffers(len(remote) + 1), **how)
            case 3 | 4:
                to.post_send(self.data(), **self.kind_of_send(), **how)
            case 5:
                to.post_write(self.data(), REMOTE, **how)
            case 6:
                to.post_immediate(b"8 octets", solicited=solicited, **how)
            case 7:
                to.post_fetch_add(REMOTE, 1, mask=0x80, **how)
            case 8:
                to.post_cmp_swap(REMOTE, 1, 2, compare_mask=3, swap_mask=4, **how)
            case 9:
                return self.post_recv_to(to)
        return [] if unsignalled else [how["id"]]

    def post_recv_to(self, to):
        to.post_recv(self.buffers(self.choices.pick(SIZES[::-1])), id=(id := next(self.ids)))
        return [id]

    def post(self):
        self.due.update(self.post_to(self.conn))

    def post_recv(self):
        self.due.update(self.post_recv_to(self.conn))

    def batch(self):
        with self.conn.batch() as batch:
            ids = [id for _ in range(self.choices.number() % 5) for id in self.post_to(batch)]
        self.due.update(ids)

    def send(self):
        self.conn.send(self.data(), **self.kind_of_send(), timeout=0)

    def write(self):
        self.conn.write(self.data(), REMOTE, timeout=0)

    def read_and_time_out(self):
        remote = self.remote()
        self.conn.read(remote, self.buffers(len(remote)), timeout=0)

    def call_elsewhere(self):
        """As another thread or task does, whose call stays open while the script goes on."""
        match self.choices.number() % 4:
            case 0:
                work = rdmap.Read(self.remote())
            case 1:
                work = rdmap.Read(remote := self.remote(), into=self.buffers(len(remote)))
            case 2:
                work = rdmap.FetchAdd(REMOTE, 5)
            case 3:
                work = rdmap.Send(self.data())
        self.transport.verbs.perform(work, 0)
        self.calls.append(work)
        self.transport.attend()

    def cancel(self):
        """The work is withdrawn, or else goes on without its buffers."""
        if self.calls:
            self.conn._calls.abandon(self.calls.pop(self.choices.number() % len(self.calls)))

    def recv(self):
        return self.conn.recv(0)

    def recv_into(self):
        buffer = bytearray(self.choices.pick(SIZES[::-1]))
        return buffer[: self.conn.recv_into(buffer, 0)]

    def recv_elsewhere(self):
        """One turn of a `recv_into` that waits, and whose buffer stays lent in between."""
        size, taken = self.choices.pick([*SIZES[::-1], 40_000]), []
        self.loan = memoryview(bytearray(size)) if self.loan is None else self.loan
        self.transport.verbs.take(taken, 0, self.loan)
        self.transport.attend()
        for message in taken:
            self.note(type(message.data), bytes(message.data), *message[1:])
            self.end_loan()

    def end_loan(self):
        if (loan := self.loan) is not None:
            self.transport.verbs.end_loan(loan)
            self.loan, loan[:] = None, b"\xff" * len(loan)

    def revoke(self):
        region = self.choices.pick(self.regions)
        region.close() if self.choices.number() & 1 else region.invalidate()

    def register_again(self):
        """Other memory takes the place of the first region, under the same STag."""
        (old := self.regions[0]).close()
        self.regions[0] = self.conn.register(
            self.guarded(2000), offset=0x1000, stag=old.stag, **ALL
        )

    def stall(self):
        """Fills the socket, and gives the engine one small record that it cannot send.

        Whatever comes after that waits unframed, however an engine would pack it.
        """
        if self.stalled or self.conn.error:
            return
        self.junk += fill(self.ours)
        self.conn.post_write(b"plug", REMOTE, signalled=False)
        self.stalled = self.engine.writing

    def unstall(self):
        self.stalled = False
        self.progress()

    def wait(self):
        self.runtime.advance(self.choices.pick([0.003, 5.0, 0.06]))

    def end(self):
        match self.choices.number() % 7:
            case 0:
                self.conn.disconnect()
            case 1:
                with contextlib.suppress(OSError):
                    self.peer.shutdown(socket.SHUT_WR)
            case 2:  # octets that no CRC has been fixed up for
                self.append(self.choices.take(self.choices.number() % 40))
            case 3:  # an FPDU that is damaged after it was framed
                ulpdus = self.talker.message(self.choices)
                octets = wire.stream(ulpdus, crc=self.crc, position=self.position)
                self.append(hostile.edit(self.choices, octets))
            case 4:  # which is a reset if the socket is stalled
                self.peer.close()
            case 5:  # a close that is interrupted as it waits
                with self.transport.waitq.lock:
                    next(steps := self.conn._qp.close(None), None)
                    steps.close()
            case 6 if self.srq:
                self.srq.close()

    def nothing(self):
        pass

    def deliver_most(self):
        pass

    ACTIONS = (
        *(nothing, deliver_most, post, post, batch, post_recv, post_recv, send, write),
        *(read_and_time_out, call_elsewhere, cancel, recv, recv_into, recv_elsewhere, end_loan),
        *(revoke, register_again, stall, unstall, wait, end),
    )


def check(data, then=None):
    """`then` is given each play at the end of its script. Returns the C engine's play."""
    plays = Play(data, in_c=True), Play(data, in_c=False)
    for play in plays:
        with play:
            play.follow_script()
            if then:
                then(play)
    for one, other in itertools.zip_longest(*(play.trace for play in plays)):
        assert one == other, f"the C engine gave\n{one}\nand Python's\n{other}"
    assert plays[0].output == plays[1].output
    return plays[0]


def step(action, *choices):
    return [len(KINDS) + Play.ACTIONS.index(action), *choices]


_DELIVER = step(Play.nothing)
_ANSWER = [*_DELIVER, 10, 0, 0]
# Scripts are made of these. Each is valid, unless what came before rules it out.
_PEER = {
    "send": [0, 40, 1, 2, 0],
    "send in pieces": [0, 230, 3, 4, 2, 90, 200],
    "long send": [8],
    "solicited send": [1, 1, 0, 9, 5, 6, 0],
    "invalidating send": [1, 0, 4, 9, 5, 6, 1, 4],
    "solicited invalidating send": [1, 2, 9, 0, 5, 6, 0],
    "immediate data": [1, 3, 0, 8, 5, 6, 0],
    "solicited immediate data in pieces": [1, 4, 0, 8, 5, 6, 2, 3, 0],
    "write": [2, 0, 0, 8, 100, 1, 2, 1, 50],
    "write at the top": [2, 2, 0, 0, 64, 1, 2, 0],
    "write that goes on": [9, 0, *_DELIVER, 9, 1],
    "read": [3, 0, 0, 4, 0, 0, 200, 0],
    "long read": [3, 0, 0, 0, 1, 1, 7, 0, 0],
    "empty read": [3, 8, 0, 0, 0, 0, 0, 0],
    "read of the window": [3, 1, 0, 0, 0, 0, 40, 0],
    "fetch_add": [4, 0, 0, 8, 0, 1, 2, 3, 4, 0],
    "cmp_swap that fails": [4, 0, 0, 16, 1, 1, 2, 3, 255, 1, 20],
    "cmp_swap": [4, 0, 0, 16, 1, 1, 15, 3, 0, 0],
    "answer": _ANSWER,
    "answer in pieces": [*_DELIVER, 10, 0, 1, 5],
}
_OURS = {
    "deliver": _DELIVER,
    "deliver most": step(Play.deliver_most, 30),
    "post_read": step(Play.post, 0, 0, 4, 0),
    "fenced scattered post_read": step(Play.post, 2, 0, 5, 7),
    "post_send": step(Play.post, 0, 3, 3, 0, 0),
    "unsignalled post_write": step(Play.post, 1, 5, 6, 1),
    "fenced post_send": step(Play.post, 2, 3, 5, 2, 0, 3),
    "gathered post_write": step(Play.post, 0, 5, 6, 2, 7),
    "post_immediate": step(Play.post, 4, 6),
    "unsolicited post_immediate": step(Play.post, 0, 6),
    "every other send": [n for kind in (1, 2, 3) for n in step(Play.send, 1, 0, kind)],
    "post_fetch_add": step(Play.post, 0, 7),
    "post_cmp_swap": step(Play.post, 0, 8),
    "batch": step(Play.batch, 3, 0, 0, 2, 0, 1, 3, 3, 0, 1, 0, 5, 4, 1),
    "batch with a receive": step(Play.batch, 2, 0, 6, 0, 9, 0, 0),
    "post_recv": step(Play.post_recv, 0, 0),
    "scattered post_recv": step(Play.post_recv, 1, 7),
    "call send": step(Play.send, 4, 0, 2),
    "call write": step(Play.write, 6, 1),
    "read that times out": step(Play.read_and_time_out, 3, 0),
    "read elsewhere": step(Play.call_elsewhere, 0, 5),
    "scattered read elsewhere": step(Play.call_elsewhere, 1, 4, 7),
    "atomic elsewhere": step(Play.call_elsewhere, 2),
    "send elsewhere": step(Play.call_elsewhere, 3, 6, 2, 7),
    "cancel": [*step(Play.call_elsewhere, 1, 3, 0), *step(Play.cancel, 0)],
    "recv": step(Play.recv),
    "recv_into": step(Play.recv_into, 0),
    "cramped recv_into": step(Play.recv_into, 5),
    "recv_into elsewhere": step(Play.recv_elsewhere, 0),
    "cramped recv_into elsewhere": step(Play.recv_elsewhere, 2),
    "end of recv_into": step(Play.end_loan),
    "stall": step(Play.stall),
    "register again": step(Play.register_again),
    "unstall": step(Play.unstall),
    "wait": step(Play.wait, 1),
    "wait a little": step(Play.wait, 0),
}
PHRASES = {name: bytes(phrase) for name, phrase in (_PEER | _OURS).items()}
ENDINGS = {
    name: bytes(step(Play.end, number))
    for name, number in {"disconnect": 0, "fin": 1, "gone": 4, "close": 5, "no srq": 6}.items()
}
FIRST_FPDUS = {
    None: bytes([2, 0, 0, 0, 0, 0, 0, 0]),
    "write": bytes([2, 0, 0, 0, 0, 0, 0, 0]),
    "send": bytes([0, 0, 0, 0, 0]),
    "read": PHRASES["empty read"],
}


def script(*names):
    return b"".join((PHRASES | ENDINGS)[name] for name in names)


def opening(*flags, cuts=b"\0\0\0", ird=0, ord=0, mulpdu=0, rtr=None, heard=True):
    """With `heard`, it ends with the peer's first FPDU, which is an empty message."""
    bits = sum(1 << FLAGS.index(flag) for flag in set(flags))
    start = bits.to_bytes(2, "little") + cuts + bytes([ird, ord, mulpdu, RTRS.index(rtr)])
    first = FIRST_FPDUS[rtr if "responder" in flags else None]
    if "early" in flags:
        return start + first
    return start + first + PHRASES["deliver"] if heard else start


def seeds():
    variants = [
        [],
        ["crc", "twins"],
        ["crc", "posted"],
        ["crc", "markers_in", "responder", "early"],
        ["markers_out", "posted", "twins", "shallow"],
        ["crc", "markers_in", "markers_out", "shared"],
        ["crc", "cramped"],
        ["responder", "poor"],
        ["ring", "twins"],
        ["ring", "shared", "responder"],
    ]
    for number, flags in enumerate(variants):
        start = opening(
            *flags, cuts=bytes([0, 7 * number, 41]), mulpdu=number, rtr=RTRS[number % 4]
        )
        start += script("post_recv") * 6
        peer = [name for name in _PEER if name != "long send" or number in (0, 1, 3, 7)]
        yield start + script(*peer, "wait", *["recv"] * 8, "wait", "disconnect", "post_send", "fin")
        yield start + script(*_OURS, *["answer", "answer in pieces"] * 6, "send", "fin")
        yield start + script("post_fetch_add", "answer") + bytes([6, 4, 0x11, 1, 0, 0, 0])
        yield start + script("stall", "read", "fetch_add", "register again", "unstall")
        yield start + script("recv_into elsewhere", "send", "send", "recv", "close", "read", "gone")
    for role, rtr in itertools.product([[], ["responder"], ["responder", "send_first"]], RTRS):
        start = opening("crc", *role, rtr=rtr, heard=False) + script("call send", "call write") * 2
        yield start + script("wait a little", "wait", "wait", "wait")
        yield start + FIRST_FPDUS[rtr] + script("answer", "answer", "disconnect", "answer")
    for target in range(10):  # a Write, a Read, an atomic and a Send with Invalidate on each region
        for each in [2, target, 0, 0, 8], [3, target, 0, 0, 0, 0, 8], [4, target], [1, 0, target]:
            yield opening("crc") + bytes(each)
