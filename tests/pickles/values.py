"""A sample of every public value and error, and what a user can see of one.

`python -m tests.pickles.values > FILE` stores them, for a new version of the format.
"""

import base64
import dataclasses
import enum
import json
import pickle
from pathlib import Path

import iwarp
import iwarp.scapy
from iwarp import capture, check, mpa, rdmap, testing
from iwarp.check._verdicts import Refused, Silence

PCAPS = Path(__file__).parents[2] / "pcaps"
REMOTE = iwarp.RemoteBuffer(7, 64, 8)


def errors():
    waiting = rdmap.Connection()
    waiting.initiate(mpa.Offer(), 0.0, timeout=1)
    waiting.tick(2.0)
    plain = iwarp.Error, iwarp.Closed, iwarp.ConnectionLost, iwarp.ProtocolError, iwarp.Timeout
    of_cases = check.Failed, check.Skipped, Refused, Silence
    return [
        *(kind("why") for kind in (*plain, *of_cases, iwarp.QueueFull, capture.Unreadable)),
        iwarp.ListenError(98, "why"),
        iwarp.Unreachable("why", stage="resolve"),
        iwarp.Rejected("why", private_data=b"no", revision=2, crc=True, markers=True, ird=1, ord=2),
        iwarp.Terminated("why", layer=1, etype=2, code=3, sender="peer", alternative=(2, 1, 3)),
        waiting.error,  # both an Unreachable and a Timeout
    ]


def exchange(one, other):
    while one.data_to_send() or other.data_to_send():
        for sender, receiver in (one, other), (other, one):
            if data := bytes(sender.data_to_send()):
                sender.sent(len(data))
                receiver.receive_data(data, 0.0)


def connected():
    initiator, responder = rdmap.Connection(), rdmap.Connection()
    initiator.initiate(mpa.Offer(private_data=b"hello"), 0.0)
    exchange(initiator, responder)
    responder.accept(mpa.Offer(private_data=b"welcome"), 0.0)
    exchange(initiator, responder)
    return initiator, responder


def unposted_work(remote=REMOTE):
    return [
        rdmap.Send(b"plain"),
        rdmap.Send([]),
        rdmap.Immediate(b"12345678", solicited=True),
        rdmap.Write(b"written!", remote),
        rdmap.FetchAdd(remote, 5, mask=0x80),
        rdmap.CmpSwap(remote, 1, 2, compare_mask=3, swap_mask=4),
        rdmap.Read(remote),
        rdmap.Send(b"marked", solicited=True, invalidate=remote),
    ]


def protocol_values():
    initiator, responder = connected()
    rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
    remote = responder.register(bytearray(8), **rights).remote
    *work, invalidating = unposted_work(remote)
    for each in *work, rdmap.Read(remote, into=bytearray(8)), invalidating:
        each.context = "mine"
        initiator.post(each)
        exchange(initiator, responder)
    initiator.post(rdmap.Read(remote))  # which is flushed, since the STag is no longer valid
    exchange(initiator, responder)
    return [
        *initiator.events,
        *responder.events,
        initiator.counters,
        initiator.negotiated,
        rdmap.Receive(limit=9),
        rdmap.FallBack("why"),
        mpa.Offer(revision=2, markers=True, rtr="read", ird=1, ord=2, private_data=b"hello"),
        mpa.Enhanced(ird=1, ord=2, peer_to_peer=True, rtr=frozenset(mpa.Rtr)),
        mpa.StartupFrame(reply=True, revision=1, crc=True, rejected=True, private_data=b"no"),
        REMOTE,
    ]


def endpoint_values():
    error = iwarp.Closed("why")
    segment = testing.Segment("send", b"data", stag=1, offset=2, last=False, msn=3, fpdu=b"all")
    return [
        *iwarp.Op,
        *iwarp.Status,
        *iwarp.EventKind,
        *iwarp.Rtr,
        iwarp.Message(b"data", True, 7, b"12345678"),
        iwarp.Completion("id", iwarp.Op.RECV, None, 4, error, True, 7, b"12345678", 9, b"data"),
        iwarp.Event(kind=iwarp.EventKind.ERROR, private_data=b"hello", ird=1, ord=2, error=error),
        segment,
        testing.Fpdu(connection=1, sender="responder", number=2, segment=segment),
    ]


def capture_records():
    """The last record of each kind, and of each operation."""
    found = {}
    for name in "self-atomics", "self-fallback", "self-terminate-read", "siw-nvme-target":
        for record in capture.dissect(PCAPS / f"{name}.pcap", commands=True, max_payload=8):
            found[type(record), getattr(record, "op", name)] = record
    connection = found[capture.Connection, "self-atomics"]
    return [*found.values(), connection.request, connection.totals["initiator"]]


def packets():
    layers = iwarp.scapy
    kinds = [getattr(layers, name) for name in layers.__all__ if name != "MPASession"]
    marked = layers.FPDU(phase=8) / layers.DDPUntagged(msn=1) / layers.RDMASend(data=b"hello")
    return [*(kind() for kind in kinds), marked]


def samples():
    return {
        "errors": errors(),
        "unposted work": unposted_work(),
        "protocol": protocol_values(),
        "endpoint": endpoint_values(),
        "capture": capture_records(),
        "packets": packets(),
        "check": [check.Memory(0x1000, 7, 64, exact=False)],
    }


def seen(value):
    """Its class and its public attributes, as JSON can hold them."""
    kind = type(value)
    if isinstance(value, enum.Enum) or kind in (type(None), bool, int, float, str, bytes):
        return repr(value)
    if kind in (list, tuple):
        return [seen(each) for each in value]
    if kind is frozenset:
        return sorted(map(seen, value))
    if kind is dict:
        return {key: seen(each) for key, each in value.items()}
    if hasattr(kind, "fields_desc"):  # a scapy layer
        return {"class": kind.__name__, "octets": bytes(value).hex()}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        names = [name for name in dir(value) if not name.startswith("_")]
    found = {name: getattr(value, name) for name in names if hasattr(value, name)}
    fields = {name: seen(each) for name, each in found.items() if not callable(each)}
    return {"class": kind.__name__, **fields}


if __name__ == "__main__":
    for group, values in samples().items():
        for value in values:
            stored = base64.b64encode(pickle.dumps(value)).decode()
            print(json.dumps({"group": group, "seen": seen(value), "pickle": stored}))
