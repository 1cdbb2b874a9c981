"""RFC 5041's headers, order and teardown."""

import pytest

import iwarp
from iwarp import RemoteBuffer, rdmap
from tests import wire
from tests.rdmap.harness import Posted, established

DATA = bytes(range(250))
REMOTE = RemoteBuffer(0xFEDCBA98, 2**32 - 100, 1 << 33)


@pytest.mark.rfc(5041, "4.1", "4.2", "4.3", "5.2", "5.3")
@pytest.mark.rfc(5040, "4.1", "4.2", "5.1", "5.3", "5.5", "6.1")
def test_every_field_of_every_segment_in_the_order_of_posting():
    machine = established(mulpdu=128)
    machine.post(rdmap.Send(DATA, solicited=True, invalidate=0x01020304))
    machine.post(rdmap.Write(DATA, REMOTE))
    machine.post(rdmap.Send(DATA[:110]))
    assert machine.output() == wire.stream(
        [
            *(
                wire.send(1, DATA[at : at + 110], 6, stag=0x01020304, mo=at, last=at == 220)
                for at in (0, 110, 220)
            ),
            *(
                wire.write(REMOTE.stag, REMOTE.offset + at, DATA[at : at + 114], last=at == 228)
                for at in (0, 114, 228)
            ),
            wire.send(2, DATA[:110]),
        ]
    )


@pytest.mark.rfc(5041, "4.1")
@pytest.mark.rfc(5040, "4.1")
@pytest.mark.rfc(7306, "4.1")
@pytest.mark.parametrize("bits", [0x2000, 0x1000, 0x0800, 0x0400, 0x0020, 0x0010], ids=hex)
def test_reserved_bits_and_an_unused_invalidate_field_are_ignored(bits):
    machine, memory = established(), bytearray(16)
    region = machine.conn.register(memory, remote_read=True, remote_write=True, remote_atomic=True)
    read = machine.post(rdmap.Read(REMOTE[:4]))
    add = machine.post(rdmap.FetchAdd(REMOTE[4:], 1))
    read_request, atomic_request = machine.segments()

    def odd(ulpdu):
        control = (int.from_bytes(ulpdu[:2]) | bits).to_bytes(2)
        return control + (ulpdu[2:6] if ulpdu[0] & 0x80 else region.stag.to_bytes(4)) + ulpdu[6:]

    machine.feed(
        wire.write(region.stag, 0, b"ab", last=False),
        odd(wire.write(region.stag, 2, b"cd")),
        odd(wire.send(1, b"one", last=False)),
        wire.send(1, b"two", mo=3),
        odd(wire.send(2, b"", wire.SEND_SE)),
        odd(wire.send(3, b"12345678", wire.IMMEDIATE)),
        odd(wire.read_request(1, region.stag, 0, 4)),
        odd(wire.atomic_request(2, 0, region.stag, 8, 1)),
        odd(read_request.response(b"data")),
        odd(wire.untagged(11, 3, 1, atomic_request.payload[4:8] + (9).to_bytes(8))),
    )
    assert [each.payload for each in machine.segments()] == [b"abcd", (702).to_bytes(4) + bytes(8)]
    assert [(each.data, each.invalidated) for each in machine.events(rdmap.Receive)] == [
        (b"onetwo", None),
        (b"", None),
        (b"", None),
    ]
    assert (read.data, add.original, region.valid) == (b"data", 9, True)
    machine.feed(odd(wire.terminate("20020000")))
    assert (machine.conn.error.sender, machine.conn.error.code) == ("peer", 2)


@pytest.mark.rfc(5041, "4.3")
@pytest.mark.rfc(7306, "5.2")
def test_each_queue_counts_its_own_messages_from_1():
    machine = established()
    stag = machine.conn.register(bytearray(8), remote_atomic=True).stag
    for _ in range(3):
        machine.post(rdmap.Send(b""))
    machine.post(rdmap.Read(REMOTE[:1]))
    machine.feed(wire.read_request(1, 1, 0, 0))
    machine.feed(*(wire.atomic_request(msn, 0, stag, 0, 1) for msn in (2, 3)))
    sent = machine.segments()
    machine.feed(wire.send(4))
    sent.append(machine.terminate())
    untagged = [segment for segment in sent if not segment.tagged]
    msns = [[each.msn for each in untagged if each.queue == queue] for queue in range(4)]
    assert msns == [[1, 2, 3], [1], [1], [1, 2]]


@pytest.mark.rfc(5041, "4.3")
def test_the_msn_of_atomic_responses_wraps_to_0():
    machine = established()
    machine.conn._path._responses._msn.due = 2**32 - 1
    stag = machine.conn.register(bytearray(8), remote_atomic=True).stag
    machine.feed(*(wire.atomic_request(msn, 0, stag, 0, 1) for msn in (1, 2, 3)))
    assert [segment.msn for segment in machine.segments()] == [2**32 - 1, 0, 1]


@pytest.mark.rfc(5041, "3", "4.1")
def test_what_is_framed_stays_as_it_is_when_mulpdu_changes():
    machine, data = established(), DATA * 4000
    machine.post(rdmap.Send(data))
    framed = bytes(machine.conn.data_to_send())
    machine.conn.sent(7)
    machine.conn.set_emss(536)
    stream = framed[:7] + machine.output()
    segments = wire.segments(stream)
    assert stream.startswith(framed)
    assert (len(segments[0].ulpdu), len(segments[-2].ulpdu)) == (1454, 530)
    assert [segment for segment in segments if segment.last] == segments[-1:]
    assert b"".join(segment.payload for segment in segments) == data


@pytest.mark.rfc(5041, "5.2")
@pytest.mark.rfc(5040, "4.4")
def test_a_message_is_shorter_than_4_gib():
    most = [bytes(2**16 + 1)] * (2**16 - 1)
    assert {rdmap.Send(most).length, rdmap.Read(REMOTE[: 2**32 - 1]).length} == {2**32 - 1}
    for make in (
        lambda: rdmap.Send([*most, b"x"]),
        lambda: rdmap.Write([*most, b"x"], REMOTE),
        lambda: rdmap.Read(REMOTE[: 2**32]),
    ):
        with pytest.raises(ValueError, match="at most 4294967295"):
            make()


@pytest.mark.rfc(5041, "5.2")
def test_a_writes_segments_may_come_in_any_order():
    machine, memory = established(), bytearray(6)
    stag = machine.conn.register(memory, remote_write=True).stag
    machine.feed(wire.write(stag, 4, b"ef", last=False), wire.write(stag, 0, b"abcd"))
    assert (memory, machine.conn.error) == (b"abcdef", None)


@pytest.mark.rfc(5041, "5.3")
def test_a_message_that_comes_again_is_not_delivered_again():
    machine = established()
    machine.feed(wire.send(1, b"once"), wire.send(1, b"once"))
    assert machine.conn.counters.messages_received["send"] == 1
    assert machine.terminate().code == (1, 2, 3)


@pytest.mark.rfc(5041, "4.1", "5.4")
@pytest.mark.rfc(5040, "5.3")
def test_a_send_is_delivered_with_its_last_segment_and_its_true_length():
    buffers = bytearray(b"........"), bytearray(b"........")
    receives = [rdmap.Receive(into=buffer) for buffer in buffers]
    machine = established(receives=Posted(receives))
    machine.feed(wire.send(1), wire.send(2, b"abcde", wire.SEND_SE, last=False))
    assert machine.events() == receives[:1]
    machine.feed(wire.send(2, b"", wire.SEND_SE, mo=5))
    assert machine.events() == receives[1:]
    assert [(each.length, each.solicited) for each in receives] == [(0, False), (5, True)]
    assert buffers == (b"........", b"abcde...")


@pytest.mark.rfc(5041, "5.4")
def test_a_send_in_the_midst_of_a_write_does_not_wait_for_it():
    machine = established()
    machine.feed(wire.write(1, 0, last=False), wire.send(1, b"x"))
    assert [receive.data for receive in machine.events()] == [b"x"]


@pytest.mark.rfc(5041, "6.2")
def test_a_quiet_connection_is_never_ended():
    machine = established()
    machine.post(rdmap.Read(REMOTE[:1]))
    machine.feed(wire.send(1, b"half", last=False))
    machine.output()
    machine.conn.tick(1e9)
    assert (machine.conn.error, machine.conn.finished_sending) == (None, False)


@pytest.mark.rfc(5041, "6.2.1")
def test_after_our_fin_only_what_has_a_place_is_taken():
    receive, memory = rdmap.Receive(), bytearray(4)
    machine = established(receives=Posted([receive]))
    stag = machine.conn.register(memory, remote_read=True, remote_write=True).stag
    machine.conn.close()
    assert machine.conn.finished_sending
    machine.feed(wire.write(stag, 0, b"late"), wire.send(1, b"kept"), wire.send(2, b"dropped"))
    machine.feed(wire.read_request(1, stag, 0, 4))
    assert (memory, machine.events(), receive.data) == (b"late", [receive], b"kept")
    assert machine.output() == b""
    machine.conn.receive_eof()
    assert isinstance(machine.conn.error, iwarp.Closed)


@pytest.mark.rfc(5041, "6.2.1")
@pytest.mark.rfc(5044, "7.2")
def test_the_peers_fin_lets_only_the_message_under_way_finish():
    machine = established()
    begun, waiting = (machine.post(rdmap.Send(DATA * 4000)) for _ in range(2))
    machine.conn.data_to_send()
    machine.conn.receive_eof()
    late = machine.post(rdmap.Send(b""))
    assert not machine.conn.finished_sending
    assert b"".join(segment.payload for segment in machine.segments()) == DATA * 4000
    assert (begun.error, machine.conn.finished_sending) == (None, True)
    assert {type(work.error) for work in (waiting, late)} == {iwarp.Closed}
