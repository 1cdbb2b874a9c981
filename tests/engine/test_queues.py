"""The C queue types and their Python twins, held to the same tests and to each other."""

import contextlib
import select
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import iwarp
from iwarp import Completion
from iwarp._endpoint.engine.queues import PythonBudget, PythonCompletions, PythonReceives
from iwarp._endpoint.queues.rq import posted_receive
from iwarp._endpoint.runtime.wakeup import WakeupFd
from iwarp.accel._backend import HAS_ENGINE, native
from iwarp.rdmap._work import Op, Receive, prepare

TWINS = SimpleNamespace(Completions=PythonCompletions, Receives=PythonReceives, Budget=PythonBudget)
ERROR = iwarp.Closed("flushed")
needs_c = pytest.mark.skipif(not HAS_ENGINE, reason="there is no C engine here")


@pytest.fixture(
    params=[pytest.param(native, id="c", marks=needs_c), pytest.param(TWINS, id="python")]
)
def types(request):
    return request.param


def done(id, **fields):
    return Completion(id, Op.RECV, None, **fields)


def taken(completions, *arguments):
    completions.take(found := [], *arguments)
    return [each.id for each in found]


def test_a_place_is_held_until_its_completion_is_taken(types):
    completions = types.Completions(2, Completion)
    assert [completions.reserve(n) for n in (3, 2, 1)] == [False, True, False]
    completions.push(done("first"))
    completions.insert(done("put back", solicited=True), True)
    assert (completions.reserved, completions.arm(), completions.solicited) == (3, 2, 1)
    assert taken(completions, 9) == ["put back", "first"]
    assert (completions.reserved, completions.count, completions.solicited) == (1, 0, 0)
    completions.close()
    assert (completions.closed, completions.reserve(1)) == (True, False)


def test_receives_are_posted_together_or_not_at_all(types):
    completions = types.Completions(3, Completion)
    one, other = (types.Receives(completions, 2, None) for _ in range(2))
    buffers = [bytearray(n) for n in range(5)]

    def post(queue, *sizes):
        return queue.post([posted_receive(buffers[size], size) for size in sizes])

    assert [post(one, 0, 1, 2), post(one, 3, 4)] == ["receive", None]
    assert (post(other, 0, 1), one.count, other.count) == ("receive completion", 2, 0)
    for buffer in buffers[:3]:
        buffer += b"it is not pinned"
    assert (prepare(receive := one.take()).sink.capacity, receive.context) == (3, 3)


def test_a_ring_gets_a_receive_back_when_its_completion_is_taken(types):
    completions = types.Completions(1, Completion)
    ring = types.Receives(completions, 1, partial(Receive, limit=7))
    assert (ring.take().limit, ring.take()) == (7, None)
    completions.push(done(None), ring)
    assert (ring.take(), taken(completions, 1), ring.take().limit) == (None, [None], 7)
    ring.repost()
    ring.close()
    assert (ring.take(), completions.reserved) == (None, 0)


def test_a_budget_can_be_overdrawn(types):
    budget = types.Budget(10)
    assert [budget.charge(octets) or budget.left for octets in (4, 9, -13)] == [6, -3, 10]


class Bench:
    """Each method is a step, and returns what can be seen of it."""

    def __init__(self, types, wakeup):
        self.cq, self.wakeup = types.Completions(5, Completion), wakeup
        self.rq = types.Receives(self.cq, 3, None)
        self.ring = types.Receives(self.cq, 2, partial(Receive, limit=7))

    def push(self, n):
        if self.cq.reserve(1):
            self.cq.push(done(n, solicited=n == 1, error=ERROR if n == 2 else None))

    def insert(self, n):
        self.cq.insert(done(n), n > 1)

    def reserve(self, n):
        return self.cq.reserve(n) and self.cq.unreserve(n // 2)

    def take(self, n):
        return taken(self.cq, n)

    def take_by_id(self, n):
        return taken(self.cq, 1, n)

    def post(self, n):
        return self.rq.post([posted_receive([bytearray(1)] * size, size) for size in range(n)])

    def receive(self, n):
        if receive := self.rq.take():
            self.cq.push(done(receive.context, length=prepare(receive).sink.capacity))

    def receive_in_ring(self, n):
        if self.ring.take():
            self.cq.push(done(None), self.ring) if n else self.ring.repost()

    def signal(self, n):
        self.cq.signal(self.wakeup if n else None)
        if not n:
            self.wakeup.clear()

    def close(self, n):
        if n < 3:
            [self.cq, self.rq, self.ring][n].close()

    def state(self):
        cq, is_readable = self.cq, bool(select.select([self.wakeup], [], [], 0)[0])
        return cq.ids(), cq.count, cq.solicited, cq.reserved, self.rq.count, is_readable


STEPS = [name for name in vars(Bench) if not name.startswith("_") and name != "state"]


@needs_c
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 3)), min_size=20, max_size=60))
def test_the_twins_agree(steps):
    with contextlib.closing(WakeupFd()) as one, contextlib.closing(WakeupFd()) as other:
        ours, twin = Bench(native, one), Bench(TWINS, other)
        for name, n in steps:
            assert getattr(ours, name)(n) == getattr(twin, name)(n)
            assert ours.state() == twin.state()
