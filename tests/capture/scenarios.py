"""Connections that are recorded into pcaps/, and what the analyser has to make of each.

`IWARP_RECORD_PCAPS=1 pytest --siw -k record` renews the files, their index and expected.json.
"""

import collections
import contextlib
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp
from tests import wire
from tests.capture.packets import PCAPS, Result, segments
from tests.peer import PATIENCE

OPS = "write read_request read_response send send_inv send_se send_se_inv terminate immediate"
OPS = [*OPS.split(), "immediate_se", "atomic_request", "atomic_response"]
DATA = bytes(range(250)) * 6


@contextlib.contextmanager
def connected(client, server):
    with iwarp.listen(**server) as listener, ThreadPoolExecutor() as pool:
        accepting = pool.submit(lambda: listener.next_request(PATIENCE).accept())
        with iwarp.connect(*listener.address, **client) as ours, accepting.result() as theirs:
            yield ours, theirs


def transfers(client, server):
    remote = server.register(bytearray(2000), remote_read=True, remote_write=True).remote
    client.send(b"hello")
    server.recv(PATIENCE)
    client.write(DATA, remote)
    assert client.read(remote[: len(DATA)], timeout=PATIENCE) == DATA
    server.send(DATA, solicited=True)
    client.recv(PATIENCE)


def extensions(client, server):
    remote = server.register(bytearray(8), remote_atomic=True).remote
    assert client.fetch_add(remote, 5, timeout=PATIENCE) == 0
    assert client.cmp_swap(remote, 5, 9, timeout=PATIENCE) == 5
    client.send_immediate(b"12345678")
    client.send_immediate(b"abcdefgh", solicited=True)
    server.recv(PATIENCE), server.recv(PATIENCE)


def refused(act):
    def play(client, server):
        remote = server.register(bytearray(64), remote_read=True, remote_write=True).remote
        with pytest.raises(iwarp.Terminated):
            act(client, remote)
            client.recv(PATIENCE)
        with pytest.raises(iwarp.Terminated):
            list(server)

    return play


def write_after_invalidating(client, remote):
    client.send(b"done", invalidate=remote)
    client.write(b"late", remote)


def read_too_far(client, remote):
    client.read(iwarp.RemoteBuffer(remote.stag, remote.offset, 65), timeout=PATIENCE)


def between(play=transfers, both=None, server=None, **client):
    def record(path, side):
        options = [{"mulpdu": 700, **(both or {}), **own} for own in (client, server or {})]
        options[side]["pcap"] = path
        with connected(*options) as ends:
            play(*ends)

    return record


def rejection(path, side):
    options = [{}, {}]
    options[side]["pcap"] = path
    with iwarp.listen(**options[1]) as listener, ThreadPoolExecutor() as pool:
        pool.submit(lambda: listener.next_request(PATIENCE).reject(b"not today"))
        with pytest.raises(iwarp.Rejected):
            iwarp.connect(*listener.address, **options[0])


Scenario = collections.namedtuple(
    "Scenario", "about connection findings record connections", defaults=[1]
)
OURS = {
    "revision-1": Scenario(
        "Revision 1, with no CRC",
        {"revision": 1, "crc": False},
        [],
        between(both={"crc": False}, revision=1),
    ),
    "client-server": Scenario(
        "Revision 2, with no RTR",
        {"revision": 2, "rtr": None, "ird": 16, "ord": 4},
        [],
        between(rtr=None, server={"ird": 4}),
    ),
    "rtr-send": Scenario("A Send as the RTR", {"rtr": "send"}, [], between(rtr="send")),
    "rtr-write": Scenario("A Write as the RTR", {"rtr": "write"}, [], between(rtr="write")),
    "rtr-read": Scenario(
        "A Read as the RTR", {"rtr": "read", "crc": True}, [], between(rtr="read")
    ),
    "markers": Scenario(
        "Markers both ways",
        {"markers_in": True, "markers_out": True},
        [],
        between(both={"markers": True}),
    ),
    "fallback": Scenario(
        "A reset, then revision 1",
        {"revision": 1, "fell_back": True},
        ["fallback"],
        between(server={"revision": 1}),
    ),
    "rejection": Scenario(
        "A rejection with private data",
        {"end": "rejected", "private_data": b"not today".hex()},
        ["rejected"],
        rejection,
    ),
    "atomics": Scenario(
        "FetchAdd, CmpSwap and Immediate Data", {"end": "closed"}, [], between(extensions)
    ),
    "terminate-write": Scenario(
        "A Write to an invalidated STag: 1/1/0",
        {"end": "terminated"},
        ["invalidated-stag", "terminate"],
        between(refused(write_after_invalidating)),
    ),
    "terminate-read": Scenario(
        "A Read out of bounds: 0/1/1",
        {"end": "terminated"},
        ["terminate"],
        between(refused(read_too_far)),
    ),
}


def by_the_model(path):
    """The DDP segments of each direction in a capture, as tests/wire.py reads them."""
    streams = collections.defaultdict(dict)
    for each in segments(path):
        streams[each.source, each.sink].update(enumerate(each.data, each.seq))
    streams = {ends: bytes(octets[at] for at in sorted(octets)) for ends, octets in streams.items()}
    for ends, data in streams.items():
        if data and (answer := streams[ends[::-1]]):
            crc, position = (data[16] | answer[16]) & wire.C, 0 if answer[16] & wire.M else None
            rest = data[20 + int.from_bytes(data[18:20]) :]
            # With CRCs off, siw may leave old octets in the pad of a short FPDU from the kernel.
            any_pad = ends[0][0] == "192.0.2.2" and not crc
            yield from wire.segments(rest, crc=bool(crc), position=position, any_pad=any_pad)


def check(source, expected, live=False):
    result = Result(source)
    rules = result.timeless if live else result.rules
    assert (result.ops, rules) == (expected["messages"], expected["findings"])
    assert len(result.connections) == expected.get("connections", 1)
    for connection in result.connections:
        assert connection.as_dict().items() >= expected["connection"].items()
    return result


def check_and_keep(name, path, scenario):
    """What is expected comes from the scenario and from the model, never from the analyser."""
    ops = collections.Counter(OPS[each.opcode] for each in by_the_model(path) if each.last)
    expected = {"about": scenario.about, "connection": scenario.connection}
    expected |= {"messages": dict(sorted(ops.items())), "findings": scenario.findings}
    if scenario.connections > 1:
        expected["connections"] = scenario.connections
    result = check(path, expected, live=True)
    if os.environ.get("IWARP_RECORD_PCAPS"):
        shutil.copyfile(path, PCAPS / f"{name}.pcap")
        everything = dict(sorted((kept() | {f"{name}.pcap": expected}).items()))
        (PCAPS / "expected.json").write_text(json.dumps(everything, indent=1) + "\n")
        preface = (PCAPS / "README.md").read_text().partition("|")[0]
        rows = [f"| {file} | {each['about']} |\n" for file, each in everything.items()]
        (PCAPS / "README.md").write_text("".join([preface, "| File | What |\n|---|---|\n", *rows]))
    return result


def kept():
    return json.loads((PCAPS / "expected.json").read_text())
