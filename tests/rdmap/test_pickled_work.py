"""Work requests can be copied and pickled, and those of the first release still load.

first_release_work.pickle is `pickle.dumps(work())` as commit 18c8eea wrote it.
"""

import copy
import pickle
from pathlib import Path

import iwarp
from iwarp import rdmap
from tests import wire
from tests.rdmap import harness

STORED = Path(__file__).with_name("first_release_work.pickle")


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


def test_the_first_releases_work_keeps_its_data_and_can_be_posted():
    def posted(requests):
        machine = harness.established()
        for each in requests:
            machine.post(each)
        *others, read = machine.segments()
        assert read.payload[:4] != bytes(4)
        return others, read.opcode, read.payload[4:]  # the sink's STag is drawn at random

    read, receive, *unposted = pickle.loads(STORED.read_bytes())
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
    fields = vars(pickle.loads(STORED.read_bytes())[2]) | {"_request": "GET /"}
    del fields["_wqe"]
    old.__setstate__((fields, {"tag": 3}))
    for each in (copy.deepcopy(new), pickle.loads(pickle.dumps(new)), old):
        assert (each.tag, each._request) == (3, "GET /")
        (machine := harness.established()).post(each)
        assert [(sent.opcode, sent.payload) for sent in machine.segments()] == [
            (wire.SEND, b"plain")
        ]
