"""RFC 7306's atomics and Immediate Data."""

import struct
import sys

import pytest

from iwarp import RemoteBuffer, rdmap
from tests import wire
from tests.rdmap.harness import Posted, established

REMOTE = RemoteBuffer(0xABCD, 64, 8)
VALUE = 0x0102030405060708
FETCH_ADD, CMP_SWAP = 0, 2


def target():
    machine, memory = established(), bytearray(VALUE.to_bytes(8, sys.byteorder) * 2)
    return machine, memory, machine.conn.register(memory, remote_atomic=True).stag


def refusal(machine, ulpdu):
    """The code of the Terminate, which must quote the DDP header and no more."""
    machine.feed(ulpdu)
    terminate = machine.terminate()
    assert terminate.payload[2:] == b"\xc0\0" + len(ulpdu).to_bytes(2) + ulpdu[:18]
    return terminate.code


@pytest.mark.rfc(7306, "5", "5.1.1", "5.2.1", "5.2.2")
def test_a_fetch_adds_unused_fields_are_ignored():
    machine, memory, stag = target()
    machine.feed(wire.atomic_request(1, 0xFFFFFFF0, stag, 0, 0xFF, compare=5, compare_mask=0xF))
    assert machine.output() == wire.fpdu(wire.untagged(11, 3, 1, struct.pack(">IQ", 701, VALUE)))
    assert memory == struct.pack("=QQ", VALUE + 0xFF, VALUE)


@pytest.mark.rfc(7306, "5.1.1", "5.1.2", "8.1", "8.2")
@pytest.mark.parametrize("code", [FETCH_ADD, CMP_SWAP])
@pytest.mark.parametrize("offset", range(1, 8))
def test_a_misaligned_atomic_changes_nothing(code, offset):
    machine, memory, stag = target()
    request = wire.atomic_request(1, code, stag, offset, 2**64 - 1, 2**64 - 1, compare_mask=0)
    assert refusal(machine, request) == (0, 2, 7)
    assert memory == struct.pack("=QQ", VALUE, VALUE)


@pytest.mark.rfc(7306, "5.2.1", "8.1")
@pytest.mark.parametrize("code", [1, *range(3, 16)])
def test_every_other_atomic_code_is_refused(code):
    machine, _, stag = target()
    assert refusal(machine, wire.atomic_request(1, code, stag, 0, 1)) == (0, 2, 6)


@pytest.mark.rfc(7306, "5.2.1", "5.2.2", "8.1", "8.2")
@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (lambda ulpdu: ulpdu[:-1], (0, 2, 7)),
        (lambda ulpdu: ulpdu + b"x", (1, 2, 5)),
        (lambda ulpdu: ulpdu[:13] + b"\2" + ulpdu[14:], (1, 2, 3)),
        (lambda ulpdu: ulpdu[:17] + b"\1" + ulpdu[18:], (1, 2, 4)),
    ],
    ids=["short", "long", "MSN", "MO"],
)
def test_a_malformed_atomic_request_or_response(spoil, code):
    machine, _, stag = target()
    assert refusal(machine, spoil(wire.atomic_request(1, FETCH_ADD, stag, 0, 1))) == code
    machine = established()
    add = machine.post(rdmap.FetchAdd(REMOTE, 1))
    response = wire.untagged(11, 3, 1, machine.segments()[0].payload[4:8] + bytes(8))
    assert (refusal(machine, spoil(response)), add.error) == (code, machine.conn.error)


@pytest.mark.rfc(7306, "5.2.1", "5.2.2", "5.4", "7")
def test_ird_atomics_at_once_are_done_in_order_after_the_write_before_them():
    machine, memory = established(offer={"ird": 4}), bytearray(8)
    stag = machine.conn.register(memory, remote_write=True, remote_atomic=True).stag
    swaps = [wire.atomic_request(n, CMP_SWAP, stag, 0, n + 1, 2**64 - 1, n) for n in range(1, 5)]
    machine.feed(wire.write(stag, 0, struct.pack("=Q", 1)), *swaps)
    assert machine.output() == wire.stream(
        wire.untagged(11, 3, n, struct.pack(">IQ", 700 + n, n)) for n in range(1, 5)
    )
    assert memory == struct.pack("=Q", 5)


@pytest.mark.rfc(7306, "5.2.1", "5.2.2", "5.4")
def test_ord_atomics_at_once_are_each_done_only_by_their_response():
    machine = established(offer={"ord": 4})
    adds = [machine.post(rdmap.FetchAdd(REMOTE, n)) for n in range(4)]
    for n, request in enumerate(machine.segments()):
        assert (request.payload[20:28], machine.events()) == (n.to_bytes(8), [])
        machine.feed(wire.untagged(11, 3, n + 1, request.payload[4:8] + (VALUE + n).to_bytes(8)))
        assert machine.events() == [adds[n]]
    assert [add.original for add in adds] == [VALUE + n for n in range(4)]


@pytest.mark.rfc(7306, "6.3", "8.1")
@pytest.mark.parametrize("opcode", [wire.IMMEDIATE, wire.IMMEDIATE_SE])
@pytest.mark.parametrize("size", [0, 7, 9, 16])
def test_immediate_data_of_another_size(opcode, size):
    assert refusal(established(), wire.send(1, bytes(size), opcode)) == (0, 2, 7)


@pytest.mark.rfc(7306, "6.3", "6.4", "8.2")
def test_immediate_data_takes_its_turn_among_sends_and_needs_a_receive():
    receives = [rdmap.Receive() for _ in range(3)]
    machine = established(receives=Posted(receives))
    machine.feed(wire.send(1, b"a"), wire.send(2, b"12345678", wire.IMMEDIATE), wire.send(3, b"c"))
    assert [each.immediate or each.data for each in machine.events()] == [b"a", b"12345678", b"c"]
    assert refusal(machine, wire.send(4, bytes(8), wire.IMMEDIATE)) == (1, 2, 2)


@pytest.mark.rfc(7306, "6.3")
@pytest.mark.rfc(5041, "5.2")
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("cut", [0, 3, 8])
def test_immediate_data_may_come_in_segments(cut, together):
    machine, data = established(), b"12345678"
    halves = wire.send(1, data[:cut], 8, last=False), wire.send(1, data[cut:], 8, mo=cut)
    for ulpdus in [halves] if together else zip(halves):
        machine.feed(*ulpdus)
    assert [(each.immediate, each.length) for each in machine.events()] == [(data, 0)]


@pytest.mark.rfc(7306, "6.3", "8.2")
@pytest.mark.parametrize(
    ("size", "mo", "code"),
    [(3, 4, (0, 2, 7)), (5, 4, (0, 2, 7)), (4, 5, (1, 2, 4)), (4, 0, (1, 2, 4))],
)
def test_its_segments_must_make_8_octets_with_no_gap(size, mo, code):
    machine = established()
    machine.feed(wire.send(1, bytes(4), wire.IMMEDIATE, last=False))
    assert refusal(machine, wire.send(1, bytes(size), wire.IMMEDIATE, mo=mo)) == code
