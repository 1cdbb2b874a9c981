"""Public objects pickle under public names, and what the first release pickled still loads.

first_release.pickle is `pickle.dumps(samples())` as commit 18c8eea wrote it.
"""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import iwarp
from iwarp import capture, mpa, rdmap, testing
from tests.rdmap import harness
from tests.test_public_api import modules

STORED = Path(__file__).with_name("first_release.pickle")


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


def comparable(things):
    return [
        (type(each), each.args, vars(each)) if isinstance(each, Exception) else each
        for each in things
    ]


def test_what_the_first_release_pickled_loads():
    assert comparable(pickle.loads(STORED.read_bytes())) == comparable(samples())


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
