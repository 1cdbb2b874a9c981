"""RFC 5044's FPDUs, through a whole connection."""

import random

import pytest

from iwarp import RemoteBuffer, rdmap
from tests import wire
from tests.rdmap.harness import established, initiator, responder
from tests.wire import C, M, S

DATA = random.Random(5044).randbytes(140_000)


def summed(octets):
    return bytes(octets) + wire.crc32c(bytes(octets)).to_bytes(4, "little")


def marked():
    """A responder that has asked for markers."""
    machine = responder(offer={"markers": True})
    machine.events()
    return machine


@pytest.mark.rfc(5044, "3", "4.5")
@pytest.mark.parametrize(
    ("emss", "markers", "size"),
    [
        (1, False, 128),
        (133, True, 128),
        (1461, False, 1454),
        (1024, True, 1010),
        (1027, True, 1006),
        (65483, False, 64768),
        (1 << 20, True, 64768),
    ],
)
def test_segments_are_as_large_as_the_mss_and_the_limits_allow(emss, markers, size):
    machine = established(request=wire.request(C | S | M * markers))
    machine.conn.set_emss(emss)
    data = DATA[: 2 * size]
    machine.post(rdmap.Send(data))
    segments = wire.segments(machine.output(), position=0 if markers else None)
    assert [len(segment.ulpdu) for segment in segments] == [size, size, 18 + 36]
    assert b"".join(segment.payload for segment in segments) == data


@pytest.mark.rfc(5044, "3")
@pytest.mark.parametrize("mulpdu", [127, 64769])
def test_no_option_takes_mulpdu_out_of_its_range(mulpdu):
    with pytest.raises(ValueError, match="mulpdu"):
        rdmap.Connection(mulpdu=mulpdu)


@pytest.mark.rfc(5044, "4.1", "4.4")
@pytest.mark.parametrize("crc", [False, True])
@pytest.mark.parametrize("size", range(4))
def test_each_length_of_pad(size, crc):
    machine = established(request=wire.request(S | C * crc), offer={"crc": crc})
    machine.post(rdmap.Send(b"\xff" * size))
    assert machine.output() == wire.fpdu(wire.send(1, b"\xff" * size), crc=crc)
    machine.raw(wire.fpdu(wire.send(1, b"\xff" * size), crc=crc, pad=b"pad"))
    assert [receive.data for receive in machine.events(rdmap.Receive)] == [b"\xff" * size]


@pytest.mark.rfc(5044, "4.1", "4.2", "4.4")
@pytest.mark.parametrize(
    "at", [0, 3, 513, 515, -5], ids=["first marker", "its pointer", "marker", "pointer", "pad"]
)
def test_octets_that_are_ignored_are_still_summed(at):
    fpdu = bytearray(wire.fpdu(wire.send(1, DATA[:601]), position=0))
    fpdu[at] ^= 1
    stale, fresh = marked(), marked()
    stale.raw(fpdu)
    fresh.raw(summed(fpdu[:-4]))
    assert stale.terminate().code == (2, 0, 2)
    assert [receive.data for receive in fresh.events()] == [DATA[:601]]


@pytest.mark.rfc(5044, "4.3", "4.4", "5.1", "5.2")
@pytest.mark.parametrize("first", range(476, 496, 2))
def test_a_marker_at_each_place_around_the_end_of_an_fpdu(first):
    """It falls in the payload, before the CRC, between two FPDUs, and in the next header."""
    payloads = [DATA[:first], DATA[:1100], b"", b"x"]
    stream = wire.stream([wire.send(n + 1, each) for n, each in enumerate(payloads)], position=0)
    machine = responder(wire.request(C | S | M), offer={"markers": True})
    for octet in stream:
        machine.raw(bytes([octet]))
    assert [receive.data for receive in machine.events(rdmap.Receive)] == payloads
    for payload in payloads:
        machine.post(rdmap.Send(payload))
    assert machine.output() == stream


@pytest.mark.rfc(5044, "4.3", "8")
@pytest.mark.parametrize("marker", [0, 512, 1024])
def test_any_marker_that_points_elsewhere_gets_2_0_3(marker):
    fpdu = bytearray(wire.fpdu(wire.send(1, DATA[:1100]), position=0))
    fpdu[marker + 3] ^= 4
    machine = marked()
    machine.raw(summed(fpdu[:-4]))
    assert machine.conn.counters.messages_received["send"] == 0
    assert machine.terminate().payload.hex() == "20030000"


@pytest.mark.rfc(5044, "6", "8")
def test_nothing_is_placed_of_an_unfinished_fpdu_nor_after_a_bad_one():
    machine, memory = established(), bytearray(8)
    write = wire.write(machine.conn.register(memory, remote_write=True).stag, 0, b"12345678")
    fpdu = wire.fpdu(write)
    machine.raw(fpdu[:-1])
    assert (memory, machine.conn.error) == (bytes(8), None)
    machine.raw(bytes([fpdu[-1] ^ 1]) + fpdu)
    machine.feed(write, wire.send(1))
    assert (memory, len(machine.conn.events)) == (bytes(8), 1)
    assert machine.terminate().code == (2, 0, 2)


@pytest.mark.rfc(5044, "6")
@pytest.mark.parametrize(
    "ulpdu", [wire.send(1, b"data"), wire.terminate("1202c000", bytes(2) + wire.send(1))]
)
def test_no_other_first_fpdu_than_a_bare_terminate_may_lack_its_crc(ulpdu):
    machine = responder()
    machine.raw(wire.fpdu(ulpdu, crc=False))
    assert machine.terminate().code == (2, 0, 2)


@pytest.mark.rfc(5044, "5.1")
def test_each_full_fpdu_of_a_long_message_is_one_tcp_segment():
    machine = established()
    machine.conn.set_emss(1448)
    machine.post(rdmap.Write(DATA, RemoteBuffer(1, 0, len(DATA))))
    pieces = [
        each[at : at + 1448] for each in machine.records() for at in range(0, len(each), 1448)
    ]
    assert {len(wire.segments(piece)) for piece in pieces} == {1}


@pytest.mark.rfc(5044, "7.1", "7.1.2")
def test_fpdus_that_come_before_the_answer_wait_for_it():
    machine = initiator(wire.reply()[:-1])
    with pytest.raises(ValueError, match="not established"):
        machine.post(rdmap.Send(b"x"))
    assert (machine.output(), machine.events()) == (b"", [])

    waiting = rdmap.Connection()
    waiting.receive_data(wire.request()[:-1], 0)
    assert not waiting.events
    waiting.receive_data(wire.request()[-1:] + wire.fpdu(wire.send(1)), 0)
    assert [type(event) for event in waiting.events] == [rdmap.Requested]
    assert not waiting.data_to_send()
