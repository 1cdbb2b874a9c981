"""No sequence of frames reads or changes an octet outside what was granted.

Regions, receives and sinks lie in one arena of random octets, with guards between them. After each
step the whole arena, and all that the peer or the application was given, must be as the model says.
"""

import random
from collections import Counter
from functools import partial

import pytest

import iwarp
from iwarp import rdmap
from tests import wire
from tests.rdmap import harness
from tests.safety.model import Grant, Model, Refused, Sink

RIGHTS = "read", "write", "atomic"
STEPS, SEEDS, GUARD = 250, 24, 9


class World:
    def __init__(self, seed, markers, tally):
        self.random, self.markers, self.tally = random.Random(seed), markers, tally
        self.arena = bytearray(self.random.randbytes(80_000))
        self.model, self.used = Model(self.arena), 0
        self.domains = {"ours": iwarp.ProtectionDomain(), "other": iwarp.ProtectionDomain()}
        self.regions, self.sinks = {}, []
        self.connect()

    def connect(self):
        self.receives = harness.Posted()
        options = {"pd": self.domains["ours"], "receives": self.receives, "mulpdu": 128}
        self.machine = harness.responder(offer={"markers": self.markers}, **options)
        self.position = 0 if self.markers else None
        self.send_msn = self.request_msn = 1
        self.feed([wire.write(1, 0)])
        self.machine.events()
        self.register(), self.register(), self.post_receive()

    def chance(self, probability):
        return self.random.random() < probability

    def near(self, number, probability=0.15):
        return number + self.random.choice([-1, 1, -8, 8]) * self.chance(probability)

    # The application

    def allocate(self, size):
        start = self.used + GUARD
        self.used = start + size
        assert self.used < len(self.arena)
        return memoryview(self.arena)[start : self.used], list(range(start, self.used))

    def some(self, rights):
        chosen = {right for right in RIGHTS if right in rights and self.chance(0.8)}
        return chosen, {f"remote_{right}": True for right in chosen}

    def register(self):
        size = self.random.choice([0, 1, 8, 24, 64, 64, 200])
        offset = self.random.choice(
            [0, 0, 3, 4096, 2**32 - 8, 2**63, 2**64 - 1 - size, 2**64 - max(size, 1)]
        )
        (view, span), (rights, options) = self.allocate(size), self.some(RIGHTS)
        domain, bound = self.random.choice([("ours", 1)] * 3 + [("ours", 0), ("other", 0)])
        owner = self.machine.conn if bound else self.domains[domain]
        connection = self.model.connection if bound else None
        region = owner.register(view, offset=offset, **options)
        self.keep(region, Grant(span, offset, rights, domain, connection))

    def keep(self, region, grant):
        self.regions[region.stag], self.model.grants[region.stag] = region, grant

    def open_window(self):
        region = self.regions[self.recent(self.regions)]
        whole = self.model.grants[region.stag]
        if whole.live:
            start = self.random.randint(0, len(whole.span))
            span = whole.span[start : self.random.randint(start, len(whole.span))]
            rights, options = self.some(whole.rights)
            offset = (whole.offset + start) % 2**64  # of an empty one at the very end
            grant = Grant(span, offset, rights, whole.domain, whole.connection, whole)
            self.keep(region.window(start, len(span), **options), grant)

    def withdraw(self, stag=None):
        stag = stag or self.recent(self.regions)
        if self.chance(0.5):
            self.regions[stag].close()
            self.model.close(stag)
        else:
            self.regions[stag].invalidate()
            self.model.grants[stag].live = False

    def buffers(self, size):
        if self.chance(0.25):
            return None, []
        first = self.random.randint(0, size)
        (one, span), (other, more) = self.allocate(first), self.allocate(size - first)
        return [one, other], span + more

    def post_receive(self):
        into, span = self.buffers(size := self.random.choice([0, 5, 40, 100]))
        self.receives.append(receive := rdmap.Receive(into=into, limit=size))
        receive.context = into
        self.model.receives.append(Sink(span, size))

    def post_read(self):
        if len(self.model.reads) < 4:
            size = self.random.choice([0, 1, 30, 90])
            into, span = self.buffers(size + 10)  # the last ten are not the peer's
            read = self.machine.post(rdmap.Read(iwarp.RemoteBuffer(5, 0, size), into=into))
            read.context = into
            [request] = self.machine.segments()
            self.sinks.append(stag := request.read[0])
            self.model.sink_stags.add(stag)
            self.model.reads.append(Sink(span, size, stag))

    # The peer

    def recent(self, stags):
        return self.random.choice(list(stags)[-self.random.choice([2, 2, 4, 12]) :])

    def any_stag(self):
        if self.sinks and self.chance(0.08):
            return self.recent(self.sinks)
        return self.recent(self.regions) ^ self.chance(0.03)

    def target(self, length=None):
        """An STag, an offset and a length, mostly at or just past the edges of a region."""
        stag = self.any_stag()
        grant = self.model.grants.get(stag)
        base, size = (grant.offset, len(grant.span)) if grant else (0, 1)
        if length is None:
            length = self.random.choice([size, self.random.randint(0, size), 1])
        start = self.random.choice([0, size - length, self.random.randint(0, size) & ~7])
        if self.chance(0.06):  # it ends inside the region if the sum is taken in 64 bits
            return stag, 2**64 - 8, base + 9 if base < 5000 else 16
        return stag, self.near(base + start) % 2**64, max(0, self.near(length))

    def pieces(self, length):
        """The offset, payload and L flag of each segment. Some leave gaps, or overlap."""
        payload = self.random.randbytes(max(0, length))
        cuts = sorted(self.random.randint(0, len(payload)) for _ in range(self.random.randrange(3)))
        edges = list(zip([0, *cuts], [*cuts, len(payload)], strict=True))
        return [
            (self.near(start, 0.08), payload[start:stop], index == len(cuts))
            for index, (start, stop) in enumerate(edges)
        ]

    def write(self):
        stag, offset, length = self.target()
        pieces = [((offset + at) % 2**64, data, last) for at, data, last in self.pieces(length)]
        ulpdus = [wire.write(stag, at, data, last=last) for at, data, last in pieces]
        self.play("write", ulpdus, [partial(self.model.write, stag, *each[:2]) for each in pieces])

    def send(self):
        if self.chance(0.7):
            self.post_receive()
        room = self.model.receives[0].length if self.model.receives else 4
        pieces = self.pieces(self.near(self.random.choice([room, room // 2])))
        pieces = [(at % 2**32, data, last) for at, data, last in pieces]
        stag = self.any_stag() if self.chance(0.4) else None
        opcode, msn = wire.SEND if stag is None else wire.SEND_INV, self.send_msn
        ulpdus = [
            wire.send(msn, data, opcode, mo=at, last=last, stag=stag or 0)
            for at, data, last in pieces
        ]
        self.send_msn += 1
        self.play("send", ulpdus, [partial(self.model.send, *each, stag) for each in pieces])

    def respond(self):
        if self.chance(0.7):
            self.post_read()
        sink = self.model.reads[0] if self.model.reads else None
        stag = sink.stag if sink and self.chance(0.9) else self.any_stag()
        pieces = self.pieces(self.near(sink.length, 0.3) if sink else 1)
        pieces = [(at % 2**64, data, last) for at, data, last in pieces]
        ulpdus = [wire.tagged(wire.READ_RESPONSE, stag, *each[:2], last=each[2]) for each in pieces]
        rules = [partial(self.model.read_response, stag, *each) for each in pieces]
        self.play("response", ulpdus, rules)

    def request(self, kind, ulpdu, rule, stag):
        """At times the region goes after the request has come, and before it is answered."""
        self.request_msn += 1
        self.feed([ulpdu])
        if stag in self.regions and self.chance(0.1):
            self.withdraw(stag)
        return self.play(kind, [], [rule])

    def read(self):
        target = self.target()
        ulpdu = wire.read_request(self.request_msn, *target)
        if played := self.request("read", ulpdu, partial(self.model.read, *target), target[0]):
            segments, data = played
            assert {each.opcode for each in segments} == {wire.READ_RESPONSE}
            assert b"".join(each.payload for each in segments) == data

    def fetch_add(self):
        stag, offset, _ = self.target(8)
        value = self.random.getrandbits(64)
        ulpdu = wire.atomic_request(self.request_msn, 0, stag, offset, value)
        rule = partial(self.model.fetch_add, stag, offset, value)
        if played := self.request("atomic", ulpdu, rule, stag):
            [response], original = played
            assert response.payload[4:] == original.to_bytes(8)

    def feed(self, ulpdus):
        stream = wire.stream(ulpdus, position=self.position)
        if self.markers:
            self.position += len(stream)
        cut = self.random.choice([0, self.random.randint(0, len(stream))])
        self.machine.raw(stream[:cut])
        self.machine.raw(stream[cut:])

    # The judgement

    def play(self, kind, ulpdus, rules):
        """Unless it was refused, returns what the peer was sent and what the model returned."""
        self.feed(ulpdus)
        segments, verdict = self.machine.segments(), "done"
        try:
            results = [rule() for rule in rules]
        except Refused as refusal:
            verdict = str(refusal)
        self.tally[kind, verdict] += 1
        assert self.arena == self.model.arena, (kind, verdict)
        works = self.machine.events(rdmap.Receive | rdmap.Read)
        assert [received(work) for work in works if not work.error] == self.model.finished
        self.model.finished.clear()
        assert {stag for stag, region in self.regions.items() if region.valid} == {
            stag for stag, grant in self.model.grants.items() if grant.live
        }
        if verdict == "done":
            assert not self.machine.conn.error
            assert bool(segments) == (kind in ("read", "atomic"))
            return segments, results[-1]
        assert [each.opcode for each in segments] == [wire.TERMINATE], (kind, verdict)
        assert len(segments[0].payload) <= 4 + 2 + 18 + 28  # it quotes only the peer's headers
        self.feed(
            [wire.write(stag, self.model.grants[stag].offset, b"!") for stag in self.regions][-4:]
        )
        assert self.arena == self.model.arena, "a Write was placed after the Terminate"
        self.model.reconnect()
        self.connect()
        return None

    def run(self):
        application = [self.register, self.open_window, self.withdraw, self.post_read]
        peer = [self.write, self.read, self.fetch_add, self.send, self.respond]
        for _ in range(STEPS):
            self.random.choice(application + 2 * peer)()


def received(work):
    return b"".join(work.context)[: work.length] if work.context else work.data


STAG_FAULTS = "unknown STag", "stale STag", "another domain", "another connection", "a Read's sink"
TAGGED = "done", "no right", "wrap", "before the start", "past the end", *STAG_FAULTS
VERDICTS = {
    "write": TAGGED,
    "read": TAGGED,
    "atomic": (*TAGGED, "misaligned"),
    "send": (
        *("done", "no receive", "gap", "overlap", "too long", "not the peer's to invalidate"),
        *STAG_FAULTS,
    ),
    "response": ("done", "not asked for", "not the sink", "gap", "too long", "too short"),
}


@pytest.mark.parametrize("markers", [False, True], ids=["plain", "markers"])
def test_no_frames_reach_beyond_what_was_granted(markers):
    tally = Counter()
    for seed in range(SEEDS):
        World(2 * seed + markers, markers, tally).run()
    assert set(tally) == {(kind, each) for kind, verdicts in VERDICTS.items() for each in verdicts}
