"""Every check of RFC 5041 section 7 and RFC 5040 section 7.2, with its Terminate."""

import pytest

import iwarp
from iwarp import rdmap
from tests import wire
from tests.rdmap.harness import Posted, established, responder

BASE = 0x1000


class Target:
    """A connection with one region of each kind, all over the same 64 octets."""

    def __init__(self):
        self.memory, self.landing = bytearray(64), bytearray(8)
        self.machine = established(receives=Posted([rdmap.Receive(into=self.landing)]))
        conn = self.machine.conn
        every = {"remote_read": True, "remote_write": True, "remote_atomic": True}
        self.other_pd = iwarp.ProtectionDomain()
        sibling = rdmap.Connection(pd=conn.pd)
        regions = {
            "open": conn.register(self.memory, offset=BASE, **every),
            "bare": conn.register(self.memory, offset=BASE),
            "read_only": conn.register(self.memory, offset=BASE, remote_read=True),
            "write_only": conn.register(self.memory, offset=BASE, remote_write=True),
            "top": conn.register(self.memory, offset=2**64 - 65, **every),
            "shared": conn.pd.register(self.memory, offset=BASE, **every),
            "foreign": self.other_pd.register(self.memory, offset=BASE, **every),
            "siblings": sibling.register(self.memory, offset=BASE, **every),
            "closed": conn.register(self.memory, offset=BASE, **every),
            "invalidated": conn.register(self.memory, offset=BASE, **every),
        }
        regions["window"] = conn.window(regions["shared"], 8, 8, remote_read=True)
        regions["closed"].close()
        regions["invalidated"].invalidate()
        vars(self).update({name: region.stag for name, region in regions.items()})


def write(stag, offset=BASE, size=4):
    return wire.write(stag, offset, b"x" * size)


def read(stag, offset=BASE, size=4):
    return wire.read_request(1, stag, offset, size)


def add(stag, offset=BASE):
    return wire.atomic_request(1, 0, stag, offset, 5)


def invalidate(stag):
    return wire.send(1, b"x", wire.SEND_INV, stag=stag)


CASES = {
    "write, unknown STag": (lambda t: write(0xDEADBEEF), (1, 1, 0), "0xdeadbeef.*not registered"),
    "write, STag 0": (lambda t: write(0), (1, 1, 0), "not registered"),
    "write, deregistered": (lambda t: write(t.closed), (1, 1, 0), "no longer valid"),
    "write, invalidated": (lambda t: write(t.invalidated), (1, 1, 0), "no longer valid"),
    "write, before": (lambda t: write(t.open, BASE - 1), (1, 1, 1), "outside"),
    "write, past the end": (lambda t: write(t.open, BASE + 61), (1, 1, 1), "outside"),
    "write, beyond": (lambda t: write(t.open, BASE + 64), (1, 1, 1), "outside"),
    "write, other domain": (lambda t: write(t.foreign), (1, 1, 2), "another"),
    "write, other stream": (lambda t: write(t.siblings), (1, 1, 2), "another"),
    "write, TO wrap": (lambda t: write(t.top, 2**64 - 2), (1, 1, 3), "wrap"),
    "write, TO wrap to 0": (lambda t: write(t.top, 2**64 - 4), (1, 1, 3), "wrap"),
    "write, no rights": (lambda t: write(t.bare), (0, 1, 2), "without remote_write"),
    "write, read-only": (lambda t: write(t.read_only), (0, 1, 2), "without remote_write"),
    "write, read-only window": (lambda t: write(t.window, BASE + 8), (0, 1, 2), "without"),
    "tagged, DDP version": (
        lambda t: wire.write(t.open, BASE, b"x", ddp=0),
        (1, 1, 4),
        "version 0",
    ),
    "queue 4": (lambda t: wire.untagged(wire.SEND, 4, 1, b"x"), (1, 2, 1), "queue 4"),
    "send on queue 1": (
        lambda t: wire.untagged(wire.SEND, 1, 1, b"x"),
        (1, 2, 1),
        "queue 1, not 0",
    ),
    "MSN 0": (lambda t: wire.send(0, b"x"), (1, 2, 3), "MSN 0"),
    "MSN ahead": (lambda t: wire.send(2, b"x"), (1, 2, 3), "MSN 2, and 1 is due"),
    "read, MSN": (lambda t: wire.read_request(5, t.open, BASE, 1), (1, 2, 3), "MSN 5"),
    "MO gap": (lambda t: wire.send(1, b"x", mo=1), (1, 2, 4), "MO 1"),
    "send too long": (lambda t: wire.send(1, b"x" * 9), (1, 2, 5), "8 octets"),
    "read, too long": (lambda t: read(t.open) + b"x", (1, 2, 5), "28 octets"),
    "untagged, DDP version": (lambda t: wire.send(1, b"x", ddp=2), (1, 2, 6), "version 2"),
    "read, unknown STag": (lambda t: read(0xDEADBEEF), (0, 1, 0), "not registered"),
    "read, deregistered": (lambda t: read(t.closed), (0, 1, 0), "no longer valid"),
    "read, before": (lambda t: read(t.open, BASE - 1), (0, 1, 1), "outside"),
    "read, past the end": (lambda t: read(t.open, BASE, 65), (0, 1, 1), "outside"),
    "read, past a window": (lambda t: read(t.window, BASE + 8, 9), (0, 1, 1), "outside"),
    "read, write-only": (lambda t: read(t.write_only), (0, 1, 2), "without remote_read"),
    "read, other domain": (lambda t: read(t.foreign), (0, 1, 3), "another"),
    "read, other stream": (lambda t: read(t.siblings), (0, 1, 3), "another"),
    "read, TO wrap": (lambda t: read(t.top, 2**64 - 2), (0, 1, 4), "wrap"),
    "read, too short": (lambda t: read(t.open)[:-1], (0, 2, 7), "27 octets"),
    "invalidate, unknown": (lambda t: invalidate(0xDEADBEEF), (0, 1, 9), "not valid"),
    "invalidate, shared": (lambda t: invalidate(t.shared), (0, 1, 9), "shared"),
    "invalidate, other stream": (lambda t: invalidate(t.siblings), (0, 1, 9), "not valid"),
    "invalidate, other domain": (lambda t: invalidate(t.foreign), (0, 1, 9), "not valid"),
    "invalidate, no rights": (lambda t: invalidate(t.bare), (0, 1, 9), "not valid"),
    "RDMAP version": (lambda t: wire.send(1, b"x", rdmap=2), (0, 2, 5), "version 2"),
    "tagged, RDMAP version": (lambda t: wire.write(t.open, BASE, b"x", rdmap=0), (0, 2, 5), "0"),
    "reserved opcode": (lambda t: wire.send(1, b"x", 12), (0, 2, 6), "opcode 12"),
    "tagged send": (lambda t: wire.tagged(wire.SEND, t.open, BASE, b"x"), (0, 2, 6), "is tagged"),
    "untagged write": (lambda t: wire.send(1, b"x", wire.WRITE), (0, 2, 6), "is untagged"),
    "response unasked": (lambda t: wire.tagged(2, t.open, BASE, b"x"), (1, 1, 0), "nobody asked"),
    "empty response unasked": (lambda t: wire.tagged(2, 1, 0), (0, 2, 6), "nobody asked"),
    "atomic, misaligned": (lambda t: add(t.open, BASE + 4), (0, 2, 7), "aligned"),
    "atomic, no right": (lambda t: add(t.write_only), (0, 1, 2), "without remote_atomic"),
    "atomic, past the end": (lambda t: add(t.open, BASE + 64), (0, 1, 1), "outside"),
    "atomic, unknown STag": (lambda t: add(5), (0, 1, 0), "not registered"),
    "atomic, reserved": (lambda t: wire.atomic_request(1, 1, t.open, BASE, 5), (0, 2, 6), "1"),
    "atomic response unasked": (lambda t: wire.untagged(11, 3, 1, bytes(12)), (1, 2, 2), "nobody"),
    "immediate, 4 octets": (lambda t: wire.send(1, b"xxxx", wire.IMMEDIATE), (0, 2, 7), "8 octets"),
}


@pytest.mark.rfc(5041, "7.1", "7.2", "8.2", "8.3")
@pytest.mark.rfc(5040, "4.8", "7.1", "7.2", "8.1.1")
@pytest.mark.rfc(7306, "8.2", "9")
@pytest.mark.parametrize(("make", "code", "words"), CASES.values(), ids=CASES)
def test_each_check(make, code, words):
    target = Target()
    ulpdu = make(target)
    target.machine.feed(ulpdu, write(target.open))  # nothing after a fault is placed either
    target.machine.feed(write(target.open))

    terminate = target.machine.terminate()
    assert terminate.code == code
    # RFC 5040 figure 10: a Read Request is quoted in a protection error, and only there.
    with_request = code[:2] == (0, 1) and ulpdu[1] == 0x41
    quoted = ulpdu[: 46 if with_request else 14 if ulpdu[0] & 0x80 else 18]
    flags = b"\xe0\0" if with_request else b"\xc0\0"
    assert terminate.payload[2:] == flags + len(ulpdu).to_bytes(2) + quoted
    assert not any(target.memory + target.landing)
    with pytest.raises(iwarp.Terminated, match=words):
        raise target.machine.conn.error


@pytest.mark.rfc(5041, "4.4")
@pytest.mark.parametrize("ulpdu", [b"", b"\x41", wire.send(1)[:17], wire.write(1, 0)[:13]])
def test_a_ulpdu_too_short_for_its_header(ulpdu):
    machine = established()
    machine.feed(ulpdu)
    assert machine.terminate().payload == bytes.fromhex("02078000") + len(ulpdu).to_bytes(2)


@pytest.mark.rfc(5044, "6", "8")
@pytest.mark.rfc(5040, "4.8")
def test_a_bad_crc_places_nothing_and_quotes_nothing():
    target = Target()
    target.machine.raw(wire.fpdu(write(target.open))[:-4] + bytes(4))
    assert (
        target.machine.output().hex() == "0016414700000000000000020000000100000000200200007fe42585"
    )
    assert not any(target.memory)


@pytest.mark.rfc(5044, "8")
def test_a_bad_marker():
    machine = responder(wire.request(wire.S), offer={"crc": False, "markers": True})
    machine.raw(b"\0\0\0\4" + wire.fpdu(wire.send(1), crc=False))
    assert machine.terminate().payload.hex() == "20030000"


@pytest.mark.rfc(5041, "7.1")
@pytest.mark.rfc(5040, "5.3")
@pytest.mark.parametrize("payload", [b"", bytes(24)])
def test_a_send_with_no_receive(payload):
    machine = established(receives=Posted())
    machine.feed(wire.send(1, payload))
    quoted = (18 + len(payload)).to_bytes(2) + wire.send(1)
    assert machine.terminate().payload == bytes.fromhex("1202c000") + quoted
    assert "no receive was posted" in str(machine.conn.error)


@pytest.mark.rfc(5041, "7.1")
@pytest.mark.rfc(5040, "7.1")
def test_the_very_segment_at_fault_is_quoted_from_within_a_run():
    target = Target()
    segments = [wire.write(target.open, BASE + 20 * n, b"x" * 20, last=n == 5) for n in range(6)]
    target.machine.feed(*segments)
    assert target.machine.terminate().payload[4:] == (34).to_bytes(2) + segments[3][:14]
    assert target.memory == b"x" * 60 + bytes(4)


@pytest.mark.rfc(5041, "7.1")
def test_the_segment_that_makes_a_send_too_long_is_quoted():
    target = Target()
    segments = [wire.send(1, b"xxx", mo=3 * n, last=n == 4) for n in range(5)]
    target.machine.feed(*segments)
    assert target.machine.terminate().payload == bytes.fromhex("1205c0000015") + segments[2][:18]


@pytest.mark.rfc(5041, "7.1")
@pytest.mark.parametrize(
    ("second", "code"),
    [
        (wire.send(1, b"x", mo=3), (1, 2, 4)),
        (wire.send(1, b"x", mo=1), (1, 2, 4)),
        (wire.send(2, b"x"), (1, 2, 3)),
        (wire.send(1, bytes(8), wire.IMMEDIATE, mo=2), (0, 2, 7)),
    ],
    ids=["gap", "overlap", "next message", "immediate"],
)
def test_a_send_must_go_on_where_it_stopped(second, code):
    machine = established()
    machine.feed(wire.send(1, b"ab", last=False), second)
    assert [receive.error for receive in machine.conn.events if isinstance(receive, rdmap.Receive)]
    assert machine.terminate().code == code


@pytest.mark.rfc(5041, "5.4", "7.1")
def test_whole_messages_before_a_fault_are_delivered():
    machine = established()
    machine.feed(wire.send(1, b"one"), wire.send(2, b"two"), wire.send(9, b"bad"), wire.send(3))
    assert [receive.data for receive in machine.events(rdmap.Receive)] == [b"one", b"two"]


@pytest.mark.rfc(5041, "6.2.2")
@pytest.mark.rfc(5040, "7.1")
def test_a_terminate_waits_behind_a_half_sent_fpdu():
    machine = established()
    work = machine.post(rdmap.Send(bytes(600_000)))
    begun = bytes(machine.conn.data_to_send()[:1000])
    machine.conn.sent(1000)
    machine.feed(write(0xDEADBEEF))
    *whole, terminate = wire.segments(begun + machine.output())
    assert terminate.code == (1, 1, 0)
    assert {(segment.opcode, segment.last) for segment in whole} == {(wire.SEND, False)}
    assert work.error is machine.conn.error


@pytest.mark.rfc(5041, "7.1")
@pytest.mark.rfc(5040, "5.2.2")
@pytest.mark.parametrize(
    ("respond", "code"),
    [
        (lambda stag, at: [wire.tagged(2, stag ^ 1, at, b"xxxx")], (1, 1, 0)),
        (lambda stag, at: [wire.tagged(2, stag, at + 1, b"xxx")], (1, 1, 1)),
        (lambda stag, at: [wire.tagged(2, stag, 2**64 - 1, b"xxx")], (1, 1, 3)),
        (lambda stag, at: [wire.tagged(2, stag, at, b"xxxxx")], (1, 1, 1)),
        (lambda stag, at: [wire.tagged(2, stag, at, b"xxx")], (1, 1, 1)),
        (lambda stag, at: [wire.tagged(2, stag, at)], (1, 1, 1)),
        (lambda stag, at: [wire.write(stag, at, b"xxxx")], (1, 1, 0)),
        (lambda stag, at: [wire.untagged(11, 3, 1, bytes(12))], (1, 2, 2)),
    ],
    ids=["STag", "offset", "wrap", "long", "short", "empty", "a Write", "an Atomic Response"],
)
def test_a_reads_sink_is_open_to_its_response_and_nothing_else(respond, code):
    machine, sink = established(), bytearray(16)
    work = machine.post(rdmap.Read(iwarp.RemoteBuffer(1, 0, 4), into=sink))
    machine.feed(*respond(*machine.segments()[0].read[:2]))
    assert machine.terminate().code == code
    assert (work.error, sink) == (machine.conn.error, bytes(16))


@pytest.mark.rfc(5042, "6.2.2")
def test_a_reads_sink_closes_with_its_response():
    machine, sink = established(), bytearray(4)
    machine.post(rdmap.Read(iwarp.RemoteBuffer(1, 0, 4), into=sink))
    [request] = machine.segments()
    machine.feed(request.response(b"good"), request.response(b"evil"))
    assert (machine.terminate().code, sink) == ((1, 1, 0), b"good")


@pytest.mark.rfc(5042, "6.2.2")
def test_memory_withdrawn_during_a_write():
    machine, memory = established(), bytearray(8)
    with machine.conn.register(memory, remote_write=True) as region:
        machine.feed(wire.write(region.stag, 0, b"abcd", last=False))
    machine.feed(wire.write(region.stag, 4, b"efgh"))
    assert (machine.terminate().code, memory) == ((1, 1, 0), b"abcd\0\0\0\0")


@pytest.mark.rfc(5040, "4.8")
@pytest.mark.parametrize("emss", [1460, 1461, 65483])
def test_memory_withdrawn_during_a_read_quotes_what_was_left(emss):
    machine, size = established(), 800_000
    machine.conn.set_emss(emss)
    with machine.conn.register(bytes(size), remote_read=True, offset=BASE) as region:
        machine.feed(wire.read_request(1, region.stag, BASE, size, sink=(77, 5000)))
        machine.conn.data_to_send()
    *responses, terminate = machine.segments()
    done = sum(len(segment.payload) for segment in responses)
    assert 0 < done < size
    left = wire.read_request(1, region.stag, BASE + done, size - done, sink=(77, 5000 + done))
    assert terminate.payload == bytes.fromhex("0100e000002e") + left


@pytest.mark.rfc(5040, "5.2.2", "6.1")
@pytest.mark.parametrize(("ird", "served"), [(0, 0), (1, 1), (2, 2), (3, 4), (16, 16), (17, 32)])
def test_ird_is_enforced_once_rounded_up(ird, served):
    """The tolerance `rounded-ird`"""
    machine = established(offer={"ird": ird})
    stag = machine.conn.register(b"data", remote_read=True).stag
    for turn in range(2):  # a slot is free again once its response has gone
        machine.feed(*(wire.read_request(turn * served + n + 1, stag, 0, 4) for n in range(served)))
        assert [segment.payload for segment in machine.segments()] == [b"data"] * served
    machine.feed(*(wire.read_request(2 * served + n + 1, stag, 0, 4) for n in range(served + 1)))
    assert machine.terminate().code == (1, 2, 2)
    assert f"IRD of {ird}" in str(machine.conn.error)


def test_one_empty_read_is_served_beyond_ird():
    """The tolerance `free-empty-read`"""
    machine = established(request=wire.request(wire.C, 1), offer={"ird": 0})
    for msn in (1, 2):
        machine.feed(wire.read_request(msn, 0, 0, 0))
        assert [segment.opcode for segment in machine.segments()] == [wire.READ_RESPONSE]
    machine.feed(wire.read_request(3, 0, 0, 0), wire.read_request(4, 0, 0, 0))
    assert machine.terminate().code == (1, 2, 2)
