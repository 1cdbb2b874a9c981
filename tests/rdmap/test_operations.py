"""RFC 5040 section 5, RFC 7306"""

import struct
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwarp import RemoteBuffer, rdmap
from tests import wire
from tests.rdmap.harness import Posted, established

REMOTE = RemoteBuffer(0xABCD, 16384, 4096)
words = st.integers(0, 2**64 - 1) | st.sampled_from([0, 2**64 - 1, 0x8080808080808080])


@pytest.mark.rfc(5041, "5.2")
@pytest.mark.parametrize("vector", wire.vectors("ddp_segmentation"), ids=lambda v: v["model"])
def test_the_example_of_segmentation(vector):
    machine, data = established(mulpdu=vector["mulpdu"]), bytes(vector["message_length"])
    machine.conn.set_emss(9000)
    machine.post(rdmap.Write(data, REMOTE) if vector["model"] == "tagged" else rdmap.Send(data))
    assert [(each.offset, len(each.payload), each.last) for each in machine.segments()] == [
        (each.get("mo", each.get("to")), each["payload_length"], each is vector["segments"][-1])
        for each in vector["segments"]
    ]


@pytest.mark.rfc(5044, "4.5")
def test_mulpdu_follows_the_mss():
    machine = established()
    for emss, mulpdu in ((536, 530), (1448, 1442), (1398, 1390)):
        machine.conn.set_emss(emss)
        machine.post(rdmap.Send(bytes(3000)))
        assert len(machine.segments()[0].ulpdu) == mulpdu


@pytest.mark.rfc(5040, "4.1", "5.3")
@pytest.mark.parametrize(
    ("options", "opcode", "stag"),
    [
        ({}, 3, 0),
        ({"invalidate": REMOTE}, 4, 0xABCD),
        ({"solicited": True}, 5, 0),
        ({"solicited": True, "invalidate": 0}, 6, 0),
    ],
)
def test_sending_the_four_sends(options, opcode, stag):
    machine = established()
    machine.post(rdmap.Send(b"data", **options))
    assert machine.output() == wire.fpdu(wire.send(1, b"data", opcode, stag=stag))


@pytest.mark.rfc(5040, "4.1", "5.3")
@pytest.mark.parametrize("opcode", [3, 4, 5, 6])
def test_receiving_the_four_sends(opcode):
    machine = established()
    region = machine.conn.register(bytearray(4), remote_write=True)
    machine.feed(wire.send(1, b"data", opcode, stag=region.stag))
    [receive] = machine.events()
    assert (receive.data, receive.solicited) == (b"data", opcode >= 5)
    assert (receive.invalidated, region.valid) == (
        (region.stag, False) if opcode in (4, 6) else (None, True)
    )


@pytest.mark.rfc(5044, "5.1", "5.2")
def test_three_sends_cut_at_every_offset():
    payloads = [b"a" * 5, b"", b"c" * 30]
    stream = wire.stream([wire.send(n + 1, each) for n, each in enumerate(payloads)])
    ways = [[stream[:cut], stream[cut:]] for cut in range(len(stream))]
    for pieces in [*ways, [bytes([octet]) for octet in stream]]:
        machine = established()
        for piece in pieces:
            machine.raw(piece)
        assert [receive.data for receive in machine.events()] == payloads


@pytest.mark.rfc(5041, "5.2")
@pytest.mark.rfc(5040, "5.2.1")
@pytest.mark.parametrize("stag", [0, 0xDEADBEEF])
def test_empty_messages_have_no_stag_to_check(stag):
    machine = established()
    machine.feed(wire.write(stag, 2**64 - 1), wire.read_request(1, stag, 2**64 - 1, 0, (stag, 7)))
    assert machine.output() == wire.fpdu(wire.tagged(wire.READ_RESPONSE, stag, 7))
    assert machine.conn.error is None


@pytest.mark.rfc(5041, "4.4", "5.2")
@pytest.mark.rfc(5040, "5.1")
def test_an_empty_message_is_one_segment():
    machine = established()
    machine.post(rdmap.Send(b""))
    machine.post(rdmap.Write([], REMOTE))
    assert machine.output() == wire.stream([wire.send(1), wire.write(REMOTE.stag, REMOTE.offset)])


@pytest.mark.rfc(5044, "4.1")
@pytest.mark.parametrize("size", [65474, 65535])
def test_any_16_bit_ulpdu_is_taken(size):
    machine = established()
    machine.feed(wire.send(1, b"x" * (size - 18)))
    assert machine.events()[0].data == b"x" * (size - 18)


@pytest.mark.rfc(5041, "4.3")
def test_msns_wrap_to_0():
    machine, msns = established(), [2**32 - 1, 0, 1]
    path = machine.conn._path
    for msn in [*path._queue.msns, *(each.msn for each in path._receiver.queues)]:
        msn.due = 2**32 - 1
    for msn in msns:
        machine.feed(wire.send(msn, b"x"), wire.read_request(msn, 1, 0, 0))
        machine.conn.post(rdmap.Send(b""), report=False)
        machine.conn.post(rdmap.Read(REMOTE), report=False)
    assert len(machine.events(rdmap.Receive)) == 3
    sent = [each.msn for each in machine.segments() if not each.tagged]
    assert sent == [msn for msn in msns for _ in range(2)]


def test_a_write_and_a_send_may_interleave():
    machine, memory = established(), bytearray(4)
    stag = machine.conn.register(memory, remote_write=True).stag
    machine.feed(
        wire.write(stag, 0, b"ab", last=False),
        wire.send(1, b"12", last=False),
        wire.write(stag, 2, b"cd"),
        wire.send(1, b"34", mo=2),
    )
    assert (memory, machine.events()[0].data) == (b"abcd", b"1234")


@pytest.mark.rfc(5041, "5.2")
def test_a_read_request_may_come_in_segments():
    machine = established()
    body = wire.read_request(1, machine.conn.register(b"data", remote_read=True).stag, 1, 3)[18:]
    machine.feed(wire.untagged(1, 1, 1, body[:9], last=False))
    machine.feed(wire.untagged(1, 1, 1, body[9:], mo=9))
    assert machine.output() == wire.fpdu(wire.tagged(wire.READ_RESPONSE, 0x5151, 0x1000, b"ata"))


@pytest.mark.rfc(5040, "5.2.1", "6.1")
def test_ord_is_kept_and_reads_complete_in_order():
    machine = established(offer={"ord": 2})
    reads = [machine.post(rdmap.Read(REMOTE[n : n + 1])) for n in range(10)]
    held = machine.segments()
    for n in range(10):
        assert [request.msn for request in held] == list(range(n + 1, min(n + 3, 11)))
        machine.feed(held.pop(0).response(bytes([n])))
        held += machine.segments()
    assert machine.events() == reads
    assert [read.data for read in reads] == [bytes([n]) for n in range(10)]


@pytest.mark.rfc(5040, "5.5")
def test_a_send_behind_a_read_goes_at_once_but_completes_after_it():
    """RFC 5040 section 5.5, rule 15"""
    machine = established()
    work = [machine.post(rdmap.Read(REMOTE[:1])), machine.post(rdmap.Send(b"x"))]
    request, _ = machine.segments()
    assert machine.events() == []
    machine.feed(request.response(b"y"))
    assert machine.events() == work


@pytest.mark.rfc(5041, "5.4")
@pytest.mark.rfc(5040, "5.5")
def test_a_send_completes_only_when_tcp_has_taken_it():
    machine = established()
    send = machine.post(rdmap.Send(b"data"))
    machine.conn.sent(len(machine.conn.data_to_send()) - 1)
    assert machine.events() == []
    machine.conn.sent(1)
    assert machine.events() == [send]


def test_a_fence_waits_for_earlier_reads():
    machine, fenced = established(), rdmap.Write(b"x", REMOTE)
    fenced.fence = True
    machine.post(rdmap.Read(REMOTE[:1]))
    machine.post(fenced)
    [request] = machine.segments()
    machine.feed(request.response(b"y"))
    assert [segment.payload for segment in machine.segments()] == [b"x"]


def test_responses_pass_work_that_waits_for_ord():
    machine = established(offer={"ord": 1})
    machine.post(rdmap.Read(REMOTE[:1]))
    machine.post(rdmap.Read(REMOTE[:1]))
    assert len(machine.segments()) == 1
    machine.feed(wire.read_request(1, 1, 0, 0))
    assert [segment.opcode for segment in machine.segments()] == [wire.READ_RESPONSE]


def test_responses_and_work_take_turns_by_whole_messages():
    machine = established(mulpdu=128)
    stag = machine.conn.register(bytes(200), remote_read=True).stag
    machine.feed(*(wire.read_request(msn, stag, 0, 200) for msn in (1, 2)))
    for _ in range(2):
        machine.post(rdmap.Write(bytes(200), REMOTE))
    assert [segment.opcode for segment in machine.segments()] == [2, 2, 0, 0, 2, 2, 0, 0]


def test_ord_0_allows_no_read():
    with pytest.raises(ValueError, match="ORD is 0"):
        established(offer={"ord": 0}).post(rdmap.Read(REMOTE))


@given(st.lists(st.binary(max_size=300), max_size=6), st.lists(st.integers(0, 200), max_size=5))
def test_gather_and_scatter(pieces, sizes):
    data, buffers = b"".join(pieces), [bytearray(size) for size in [*sizes, 1800]]
    machine = established(mulpdu=130, receives=Posted([rdmap.Receive(into=buffers)]))
    machine.post(rdmap.Send(pieces))
    stream = machine.output()
    segments = wire.segments(stream)
    assert b"".join(segment.payload for segment in segments) == data
    assert all(len(segment.ulpdu) == 130 for segment in segments[:-1])
    machine.raw(stream)
    assert b"".join(buffers) == data.ljust(sum(sizes) + 1800, b"\0")


@pytest.mark.rfc(7306, "4.1", "6.3")
def test_immediate_data_takes_a_receive_but_not_its_buffer():
    buffer = bytearray(8)
    machine = established(receives=Posted([rdmap.Receive(into=buffer), rdmap.Receive(into=[])]))
    machine.post(rdmap.Immediate(b"12345678"))
    machine.post(rdmap.Immediate(b"abcdefgh", solicited=True))
    stream = machine.output()
    assert stream == wire.stream([wire.send(1, b"12345678", 8), wire.send(2, b"abcdefgh", 9)])
    machine.raw(stream)
    assert [(r.immediate, r.solicited, r.length) for r in machine.events(rdmap.Receive)] == [
        (b"12345678", False, 0),
        (b"abcdefgh", True, 0),
    ]
    assert buffer == bytes(8)


def serve_atomic(original, code, *operands):
    machine, memory = established(), bytearray(original.to_bytes(8, sys.byteorder))
    stag = machine.conn.register(memory, remote_atomic=True).stag
    machine.feed(wire.atomic_request(1, code, stag, 0, *operands))
    assert machine.output() == wire.fpdu(wire.untagged(11, 3, 1, struct.pack(">IQ", 701, original)))
    return int.from_bytes(memory, sys.byteorder)


@pytest.mark.rfc(7306, "5.1.1", "5.2.2")
def test_fetch_add_of_5_on_9():
    assert serve_atomic(9, 0, 5) == 14


@pytest.mark.rfc(7306, "5.1.1")
@given(words, words, words)
def test_fetch_add_drops_the_carry_out_of_each_masked_bit(original, value, mask):
    expected = carry = 0
    for bit in range(64):
        carry, digit = divmod((original >> bit & 1) + (value >> bit & 1) + carry, 2)
        expected |= digit << bit
        carry &= ~mask >> bit
    assert serve_atomic(original, 0, value, mask) == expected


@pytest.mark.rfc(7306, "5", "5.1.2")
@pytest.mark.parametrize(
    ("swap", "swap_mask", "compare", "compare_mask", "expected"),
    [
        (7, 2**64 - 1, 0x1234, 2**64 - 1, 7),
        (7, 2**64 - 1, 0x1235, 2**64 - 1, 0x1234),
        (0xABCD, 0xFF00, 0xFF34, 0x00FF, 0xAB34),
        (0xABCD, 0xFF00, 0x1235, 0x00FF, 0x1234),
        (7, 0xF, 0, 0, 0x1237),
    ],
)
def test_cmp_swap(swap, swap_mask, compare, compare_mask, expected):
    assert serve_atomic(0x1234, 2, swap, swap_mask, compare, compare_mask) == expected


@pytest.mark.rfc(7306, "7")
def test_an_atomic_follows_the_reads_before_it():
    machine, memory = established(), bytearray(8)
    stag = machine.conn.register(memory, remote_read=True, remote_atomic=True).stag
    add = wire.atomic_request(2, 0, stag, 0, 1)
    machine.feed(wire.read_request(1, stag, 0, 8), add, wire.read_request(3, stag, 0, 8))
    before, _, after = machine.segments()
    assert (before.payload, after.payload) == (bytes(8), (1).to_bytes(8, sys.byteorder))


@pytest.mark.rfc(7306, "4.1", "5.2", "5.2.1")
def test_atomics_share_the_msns_and_ord_of_reads():
    machine = established(offer={"ord": 2})
    machine.post(rdmap.Read(REMOTE[:0]))
    add = machine.post(rdmap.FetchAdd(REMOTE, -1, mask=3))
    machine.post(rdmap.CmpSwap(REMOTE[8:], 4, 5, compare_mask=6, swap_mask=7))
    read, first = machine.segments()
    assert (first.opcode, first.queue, first.msn) == (10, 1, 2)
    assert struct.unpack(">I4xIQQQQQ", first.payload) == (
        0,
        0xABCD,
        16384,
        2**64 - 1,
        3,
        0,
        2**64 - 1,
    )
    machine.feed(read.response(), wire.untagged(11, 3, 1, first.payload[4:8] + (9).to_bytes(8)))
    assert (add.done, add.original) == (True, 9)
    [second] = machine.segments()
    assert struct.unpack(">I4xIQQQQQ", second.payload) == (2, 0xABCD, 16392, 5, 7, 4, 6)
    machine.feed(wire.untagged(11, 3, 2, first.payload[4:8] + bytes(8)))  # the wrong identifier
    assert machine.terminate().code == (0, 2, 7)


@pytest.mark.rfc(7306, "5.2")
def test_atomics_count_against_ird():
    machine = established(offer={"ird": 1})
    stag = machine.conn.register(bytearray(8), remote_read=True, remote_atomic=True).stag
    machine.feed(wire.read_request(1, stag, 0, 8), wire.atomic_request(2, 0, stag, 0, 1))
    assert machine.terminate().code == (1, 2, 2)


def test_what_answers_an_empty_read_is_dropped():
    """The tolerance `swollen-empty-read`"""
    machine, buffer = established(), bytearray(8)
    reads = [machine.post(rdmap.Read(REMOTE[:0], into=into)) for into in (buffer, None)]
    for request in machine.segments():
        machine.feed(wire.tagged(2, request.read[0], 0, b"ju", last=False))
        machine.feed(wire.tagged(2, request.read[0], 2, b"nk"))
    assert (machine.events(), machine.conn.error) == (reads, None)
    assert (buffer, reads[1].data) == (bytes(8), b"")
