"""RFC 5040's Reads, order and Terminates."""

import struct

import pytest

import iwarp
from iwarp import RemoteBuffer, rdmap
from tests import wire
from tests.rdmap.harness import Posted, established

DATA = bytes(range(250))
REMOTE = RemoteBuffer(0xFEDCBA98, 0x0102030405060708, 250)


@pytest.mark.rfc(5040, "4.2", "4.4", "5.2", "5.2.1", "5.2.2", "5.5")
@pytest.mark.rfc(5041, "4.2")
def test_a_read_is_one_request_and_is_done_with_its_whole_response():
    machine = established(mulpdu=128)
    read = machine.post(rdmap.Read(REMOTE))
    [request] = machine.segments()
    stag, offset = sink = request.read[:2]
    assert request.ulpdu == wire.read_request(1, REMOTE.stag, REMOTE.offset, 250, sink)
    machine.feed(wire.tagged(wire.READ_RESPONSE, stag, offset, DATA, last=False))
    assert machine.events() == []
    machine.feed(wire.tagged(wire.READ_RESPONSE, stag, offset + 250))
    assert (machine.events(), read.data, machine.output()) == ([read], DATA, b"")


@pytest.mark.rfc(5040, "4.4", "5.2")
@pytest.mark.parametrize("sink", [(0, 0), (2**32 - 1, 2**63 + 3), (7, 2**64 - 100)], ids=str)
def test_a_response_goes_wherever_its_request_says(sink):
    machine = established(mulpdu=128)
    source = machine.conn.register(DATA, remote_read=True, offset=2**40).stag
    machine.feed(wire.read_request(1, source, 2**40, 250, sink))
    assert machine.output() == wire.stream(
        wire.tagged(2, sink[0], (sink[1] + at) % 2**64, DATA[at : at + 114], last=at == 228)
        for at in (0, 114, 228)
    )


@pytest.mark.rfc(5040, "4.4")
def test_a_long_response_wraps_with_its_sink_offset():
    machine, size = established(), 600_000
    source = machine.conn.register(bytes(size), remote_read=True).stag
    machine.feed(wire.read_request(1, source, 0, size, (7, 2**64 - 1)))
    assert [each.offset for each in machine.segments()] == [2**64 - 1, *range(1439, size, 1440)]


@pytest.mark.rfc(5040, "5.1", "5.2.1", "5.2.2", "5.5", "6.1")
@pytest.mark.rfc(7306, "5.2.1")
def test_one_sided_operations_are_served_in_order_and_unseen():
    machine, memory = established(receives=Posted(), offer={"ird": 16}), bytearray(16)
    rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
    stag = machine.conn.register(memory, **rights).stag
    machine.feed(
        wire.write(stag, 0, DATA[:16]),
        *(wire.read_request(n + 1, stag, n, 1) for n in range(15)),
        wire.atomic_request(16, 0, stag, 0, 0),
    )
    *responses, atomic = machine.segments()
    assert b"".join(response.payload for response in responses) == DATA[:15]
    assert (atomic.opcode, machine.events()) == (wire.ATOMIC_RESPONSE, [])


@pytest.mark.rfc(5040, "5.5")
@pytest.mark.rfc(7306, "6.4")
@pytest.mark.parametrize("opcode", [wire.SEND, wire.IMMEDIATE])
def test_writes_are_in_place_before_the_next_message_even_takes_its_receive(opcode):
    memory, seen = bytearray(250), []

    class Watching:
        def take(self):
            seen.append(bytes(memory))
            return rdmap.Receive()

    machine = established(receives=Watching())
    stag = machine.conn.register(memory, remote_write=True).stag
    halves = wire.write(stag, 0, DATA[:99], last=False), wire.write(stag, 99, DATA[99:])
    machine.feed(*halves, wire.send(1, bytes(8), opcode))
    assert (seen, len(machine.events())) == ([DATA], 1)


@pytest.mark.rfc(5040, "5.3")
@pytest.mark.parametrize(
    ("use", "code"),
    [
        (lambda stag: wire.write(stag, 0, b"x"), (1, 1, 0)),
        (lambda stag: wire.read_request(1, stag, 0, 1), (0, 1, 0)),
        (lambda stag: wire.send(2, b"", wire.SEND_INV, stag=stag), (0, 1, 9)),
    ],
    ids=["write", "read", "invalidate"],
)
def test_an_stag_dies_when_its_send_is_delivered(use, code):
    machine = established()
    region = machine.conn.register(bytearray(1), remote_read=True, remote_write=True)
    machine.feed(wire.send(1, b"a", wire.SEND_INV, stag=region.stag, last=False))
    assert region.valid
    machine.feed(wire.send(1, b"b", wire.SEND_INV, stag=region.stag, mo=1), use(region.stag))
    assert machine.terminate().code == code


@pytest.mark.rfc(5040, "4.1", "7.2")
@pytest.mark.rfc(7306, "4.1", "8.2")
@pytest.mark.parametrize("opcode", range(16))
def test_each_opcode_has_one_buffer_model_and_one_queue(opcode):
    homes = [None, 1, None, 0, 0, 0, 0, 2, 0, 0, 1, 3]
    for queue in (None, 0, 1, 2, 3):
        if opcode < 12 and queue == homes[opcode]:
            continue
        machine = established()
        tagged = queue is None
        machine.feed(wire.tagged(opcode, 1, 0) if tagged else wire.untagged(opcode, queue, 1))
        misplaced = opcode < 12 and not tagged and homes[opcode] is not None
        assert machine.terminate().code == ((1, 2, 1) if misplaced else (0, 2, 6)), queue


@pytest.mark.rfc(5041, "4.1")
@pytest.mark.rfc(5040, "4.1", "7.2")
@pytest.mark.rfc(7306, "4.1", "8.2")
@pytest.mark.parametrize("version", [0, 2, 3])
def test_every_message_has_its_versions_checked(version):
    queues = {1: 1, 7: 2, 10: 1, 11: 3}
    for opcode in range(12):
        tagged = opcode in (wire.WRITE, wire.READ_RESPONSE)
        fields = (opcode, 1, 0) if tagged else (opcode, queues.get(opcode, 0), 1)
        for layer, code in (("ddp", (1, 1, 4) if tagged else (1, 2, 6)), ("rdmap", (0, 2, 5))):
            machine = established()
            machine.feed((wire.tagged if tagged else wire.untagged)(*fields, **{layer: version}))
            assert machine.terminate().code == code, opcode


@pytest.mark.rfc(5040, "5.4", "6.2.1", "7", "7.1")
@pytest.mark.rfc(5041, "6.2.2", "7.1")
def test_the_first_fault_gets_the_one_terminate_and_nothing_follows_it():
    machine = established()
    stag = machine.conn.register(DATA, remote_read=True).stag
    waiting = machine.post(rdmap.Send(b"never"))
    first = wire.write(0xBAD, 0, b"x")
    machine.feed(wire.read_request(1, stag, 0, 4), first, wire.send(9))
    machine.raw(wire.fpdu(wire.send(1), crc=False))
    late = machine.post(rdmap.Send(b"late"))
    assert machine.output() == wire.fpdu(wire.terminate("1100c000000f", first[:14]))
    machine.feed(wire.read_request(2, stag, 0, 4), wire.send(9))
    machine.conn.close()
    assert (machine.output(), machine.run_until(1000)) == (b"", [])
    assert waiting.error is late.error is machine.conn.error


@pytest.mark.rfc(5040, "5.4", "6.2.1")
def test_a_terminate_needs_no_receive_and_fails_all_work():
    machine = established(receives=Posted(), offer={"ird": 0, "ord": 1})
    work = [machine.post(rdmap.Read(REMOTE)) for _ in range(2)] + [machine.post(rdmap.Send(b""))]
    machine.output()
    machine.feed(wire.terminate("1101c000", bytes(2) + wire.write(1, 0)))
    error = machine.conn.error
    assert (error.layer, error.etype, error.code, error.sender) == (1, 1, 1, "peer")
    assert machine.events() == [*work, rdmap.Ended(error)]
    assert ([each.error for each in work], machine.output()) == ([error] * 3, b"")


def reported(terminate):
    machine = established()
    machine.feed(terminate)
    assert (machine.output(), machine.conn.ended) == (b"", True)
    return machine.conn.error


@pytest.mark.rfc(5040, "4.8")
@pytest.mark.parametrize("bit", range(13))
@pytest.mark.parametrize(
    ("control", "quoted", "code"),
    [(0x0206C000, bytes(2) + wire.send(1), (0, 2, 6)), (0x20020000, b"", (2, 0, 2))],
)
def test_a_terminates_reserved_bits_are_ignored(control, quoted, code, bit):
    error = reported(wire.terminate(struct.pack(">I", control | 1 << bit).hex(), quoted))
    assert (error.layer, error.etype, error.code, error.alternative) == (*code, None)


@pytest.mark.rfc(6580, "3.1")
@pytest.mark.rfc(5040, "4.8")
def test_rdmaps_local_catastrophic_error_may_have_any_code():
    for code in range(256):
        assert f"catastrophic error in RDMAP (0/0/{code})" in str(
            reported(wire.terminate(f"00{code:02x}0000"))
        )


@pytest.mark.rfc(5040, "7.2")
@pytest.mark.parametrize(("msn", "last"), [(0, True), (2, True), (1, False)])
def test_a_terminate_is_believed_whatever_its_msn_and_last_flag(msn, last):
    error = reported(wire.untagged(wire.TERMINATE, 2, msn, b"\x20\x02\0\0", last=last))
    assert (error.layer, error.etype, error.code, error.sender) == (2, 0, 2, "peer")


@pytest.mark.rfc(5040, "5.4", "7.2")
def test_no_reason_is_read_from_the_middle_of_a_terminate():
    error = reported(wire.untagged(wire.TERMINATE, 2, 1, b"\x20\x02\0\0", mo=4))
    assert (type(error), "Terminate" in str(error)) == (iwarp.ConnectionLost, True)
