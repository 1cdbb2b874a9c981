"""Public objects pickle under public names, and what the first release pickled still loads.

first_release.pickle is `pickle.dumps(samples())` as commit 18c8eea wrote it, and
first_release_work.pickle is `pickle.dumps(work())`.
"""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import iwarp
from iwarp import capture, mpa, rdmap, testing
from tests import wire
from tests.rdmap import harness
from tests.test_public_api import modules

STORED = Path(__file__).with_name("first_release.pickle")
STORED_WORK = STORED.with_name("first_release_work.pickle")


def samples():
    machine = harness.established()
    waiting = rdmap.Connection()
    waiting.initiate(mpa.Offer(), 0.0, timeout=1)
    waiting.tick(2.0)
    return [
        iwarp.Message(b"data", True, 7, None),
        iwarp.Completion("id", iwarp.Op.READ, None, 4),
        iwarp.Status.FLUSHED,
        iwarp.Event(kind=iwarp.EventKind.REQUEST, private_data=b"hello", ird=1),
        iwarp.RemoteBuffer(1, 2, 3),
        machine.conn.counters,
        rdmap.Established(machine.conn.negotiated),
        mpa.Offer(private_data=b"hello"),
        testing.Segment("send", b"data"),
        capture.Totals(),
        iwarp.Terminated("why", layer=1, etype=2, code=3),
        waiting.error,
    ]


def work():
    """Two requests that are done, and then one of each kind that has yet to be posted."""
    remote = iwarp.RemoteBuffer(7, 64, 8)
    machine = harness.established()
    read = machine.post(rdmap.Read(remote))
    sink = machine.segments()[0].payload[:4]
    machine.feed(wire.tagged(wire.READ_RESPONSE, int.from_bytes(sink), 0, b"fetched!"))
    machine.feed(wire.send(1, b"received"))
    return [
        read,
        *machine.events(rdmap.Receive),
        rdmap.Send(b"plain"),
        rdmap.Send(b"marked", solicited=True, invalidate=9),
        rdmap.Immediate(b"12345678"),
        rdmap.Write(b"written", remote),
        rdmap.FetchAdd(remote, 5),
        rdmap.CmpSwap(remote, 1, 2),
        rdmap.Read(remote),
    ]


def comparable(things):
    return [
        (type(each), each.args, vars(each)) if isinstance(each, Exception) else each
        for each in things
    ]


def test_what_the_first_release_pickled_loads():
    assert comparable(pickle.loads(STORED.read_bytes())) == comparable(samples())


def test_the_first_releases_work_keeps_its_data_and_can_be_posted():
    def posted(requests):
        machine = harness.established()
        for each in requests:
            machine.post(each)
        *others, read = machine.segments()
        assert read.payload[:4] != bytes(4)
        return others, read.opcode, read.payload[4:]  # the sink's STag is drawn at random

    read, receive, *unposted = pickle.loads(STORED_WORK.read_bytes())
    assert (read.done, read.data, receive.data) == (True, b"fetched!", b"received")
    expected = posted(work()[2:])
    assert len(expected[0]) == 6
    assert posted(unposted) == expected
    assert posted(pickle.loads(pickle.dumps(work()))[2:]) == expected


class Tagged(rdmap.Send):
    __slots__ = ("tag",)


def test_a_subclass_keeps_its_own_fields():
    (new := Tagged(b"plain")).tag = 3
    new._request = "GET /"  # the first release's atomics had a field of this name
    old = Tagged.__new__(Tagged)
    fields = vars(pickle.loads(STORED_WORK.read_bytes())[2]) | {"_request": "GET /"}
    del fields["_wqe"]
    old.__setstate__((fields, {"tag": 3}))
    for each in (copy.deepcopy(new), pickle.loads(pickle.dumps(new)), old):
        assert (each.tag, each._request) == (3, "GET /")
        (machine := harness.established()).post(each)
        assert [(sent.opcode, sent.payload) for sent in machine.segments()] == [
            (wire.SEND, b"plain")
        ]


def test_it_loads_in_a_process_that_has_not_imported_iwarp():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[0].data)"
    done = subprocess.check_output([sys.executable, "-c", program], input=STORED.read_bytes())
    assert done.strip() == b"b'data'"


def test_a_pickle_names_no_private_module():
    stored = pickle.dumps(samples(), protocol=2)
    names = [text for code, text, _ in pickletools.genops(stored) if code.name == "GLOBAL"]
    assert "iwarp Message" in names
    assert [name for name in names if "._" in name] == []
    assert comparable(pickle.loads(stored)) == comparable(samples())


def test_every_public_class_has_a_public_module():
    things = [getattr(module, name) for module in modules() for name in module.__all__]
    assert [each for each in things if isinstance(each, type) and "._" in each.__module__] == []
