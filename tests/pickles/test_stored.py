"""What a release pickled still loads whole.

version_1.jsonl is the output of tests.pickles.values at commit 43f4f25. It is never written again.
"""

import base64
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pickles import values

LINES = Path(__file__).with_name("version_1.jsonl").read_text().splitlines()
STORED = [json.loads(line) for line in LINES]


def load(record):
    return pickle.loads(base64.b64decode(record["pickle"]))


def without_later_fields(now, then):
    """A class may gain attributes, and may not lose or change any."""
    if isinstance(now, dict) and "class" in now and isinstance(then, dict):
        return {key: without_later_fields(now[key], then[key]) for key in then}
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_later_fields(now[key], then.get(key)) for key in now}
    return now


@pytest.mark.parametrize("record", STORED, ids=lambda record: record["group"])
def test_a_stored_value_has_all_that_it_had(record):
    assert without_later_fields(values.seen(load(record)), record["seen"]) == record["seen"]


def test_stored_work_does_what_new_work_does():
    def outcome(work):
        initiator, responder = values.connected()
        memory = bytearray(8)
        rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
        responder.register(memory, stag=values.REMOTE.stag, offset=values.REMOTE.offset, **rights)
        for each in work:
            initiator.post(each)
            values.exchange(initiator, responder)
        assert all(each.done and not each.error for each in work)
        for each in work:
            vars(each).pop("sink_stag", None)  # which is random
        return values.seen(work), values.seen(list(responder.events)), memory

    stored = [load(record) for record in STORED if record["group"] == "unposted work"]
    assert outcome(stored) == outcome(values.unposted_work())


def test_they_load_in_a_process_that_has_not_imported_iwarp():
    program = "import base64, pickle, sys\n"
    program += "for line in sys.stdin: print(type(pickle.loads(base64.b64decode(line))).__name__)"
    given = "\n".join(record["pickle"] for record in STORED)
    printed = subprocess.check_output([sys.executable, "-c", program], input=given, text=True)
    assert printed.split() == [type(load(record)).__name__ for record in STORED]
