"""Whatever happens to two connections, each posted work request completes exactly once."""

import asyncio
import contextlib
import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import iwarp
from tests.endpoint import fronts
from tests.endpoint.rig import Rig

sides = st.sampled_from([0, 1])
sizes = st.sampled_from([0, 8, 5000, 3 << 20])
verbs = st.sampled_from(["send", "write", "read", "fetch_add", "immediate", "refused write"])
posts = st.tuples(verbs, sizes, st.booleans(), st.booleans())
SIZE = 3 << 20
DATA, SCRATCH = bytes(SIZE), bytearray(SIZE)


class Model(RuleBasedStateMachine):
    def __init__(self, api):
        super().__init__()
        self.api, self.stack = api, contextlib.ExitStack()
        rig = Rig(api, self.stack)
        self.cq = rig.keep(api.CompletionQueue(depth=40))
        options = {
            "cq": self.cq,
            "receives": "posted",
            "send_depth": 12,
            "recv_depth": 12,
            "ord": 2,
        }
        self.ends = rig.pair(options, **options)
        rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
        self.regions = [end.register(SCRATCH, **rights) for end in self.ends]
        self.ids, self.steps = itertools.count(), 0
        self.posted = {}  # for each id: its queue, and whether it is signalled
        self.completed = []
        for side in (0, 1):
            self.post_receives(side, 6)

    def post_one(self, target, side, verb, size, signalled, fence):
        id, remote = next(self.ids), self.regions[1 - side].remote
        data = memoryview(DATA)[:size]
        arguments = {
            "send": (data,),
            "write": (data, remote),
            "read": (remote[:size], SCRATCH),
            "fetch_add": (remote, 1),
            "immediate": (bytes(8),),
            "refused write": (b"x", iwarp.RemoteBuffer(1, 0, 1)),
        }[verb]
        method = getattr(target, f"post_{verb.split()[-1]}")
        method(*arguments, id=id, signalled=signalled, fence=fence)
        return id, (("send", side), signalled)

    @rule(side=sides, post=posts)
    def post(self, side, post):
        with contextlib.suppress(iwarp.QueueFull):
            self.posted.update([self.post_one(self.ends[side], side, *post)])

    @rule(side=sides, batch=st.lists(posts, max_size=8))
    def post_batch(self, side, batch):
        with contextlib.suppress(iwarp.QueueFull):
            with self.ends[side].batch() as target:
                added = [self.post_one(target, side, *post) for post in batch]
            self.posted.update(added)

    @rule(side=sides, count=st.integers(1, 5))
    def post_receives(self, side, count):
        with contextlib.suppress(iwarp.QueueFull):
            for id in itertools.islice(self.ids, count):
                self.ends[side].post_recv(SCRATCH, id=id)
                self.posted[id] = ("recv", side), True

    @rule(limit=st.integers(0, 9))
    def poll(self, limit):
        self.completed += self.cq.poll(limit)

    @rule(what=st.sampled_from(["wait", "read", "send"]), side=sides, turns=st.integers(0, 3))
    def give_up_on(self, what, side, turns):
        """A cancellation under asyncio, and a timeout otherwise."""
        end, remote = self.ends[side], self.regions[1 - side].remote
        target, arguments = {
            "wait": (self.cq, ()),
            "read": (end, (remote,)),
            "send": (end, (DATA,)),
        }[what]
        method = getattr(fronts.plain(target), what)

        async def cancelled():
            task = asyncio.create_task(method(*arguments))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            return await task if await asyncio.wait([task]) and not task.cancelled() else None

        with contextlib.suppress(iwarp.Error):
            if isinstance(self.api, fronts.Asyncio):
                result = self.api.loop.call(cancelled)
            else:
                result = method(*arguments, timeout=turns / 2000)
            self.completed += [result] if isinstance(result, iwarp.Completion) else []

    @precondition(lambda self: self.steps > 8)
    @rule(side=sides, how=st.sampled_from(["close", "disconnect", "reset", "deregister"]))
    def end(self, side, how):
        if how == "close":
            with contextlib.suppress(iwarp.Error):
                self.ends[side].close()
        elif how == "deregister":
            self.regions[side].close()
        else:
            self.ends[side].disconnect(abrupt=how == "reset")

    @invariant()
    def none_is_doubled_or_out_of_order(self):
        self.steps += 1
        last = {}
        for completion in self.completed:
            queue, signalled = self.posted[completion.id]
            assert completion.id > last.get(queue, -1)
            assert completion.connection == self.ends[queue[1]]
            assert signalled or completion.error
            last[queue] = completion.id

    def teardown(self):
        with self.stack:
            for side in (0, 1):
                self.end(side, "close")
            self.poll(1000)
            self.none_is_doubled_or_out_of_order()
            signalled = {id for id, (_, signalled) in self.posted.items() if signalled}
            assert signalled <= {completion.id for completion in self.completed}
            # Every place that was reserved is free again, so no unsignalled work went missing.
            probe = self.api.Connection(cq=self.cq, receives="posted")
            for _ in range(self.cq.depth):
                probe.post_recv([])
            probe.close()


def test_no_completion_is_lost_or_doubled(api):
    run_state_machine_as_test(lambda: Model(api), settings=settings(stateful_step_count=30))
