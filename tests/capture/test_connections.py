"""What is said of a whole connection."""

import pytest

from tests import wire
from tests.capture.packets import ACK, CLIENT, FIN, Result, Talk, response
from tests.wire import C, M, R, S, block


def test_reads_are_paired_and_timed():
    sent = Talk().start().send(0, wire.read_request(1, 9, 0, 1500), wire.read_request(2, 9, 0, 1))
    sent.time += 0.010
    for ulpdu in *response(bytes(1500)), *response(b"a"):
        sent.send(1, ulpdu)
    result = sent.read()
    answers = [
        (each.request_packet, each.request_msn, each.latency) for each in result.messages[2:]
    ]
    assert answers == [(6, 1, 0.012), (6, 2, 0.013)]
    totals = result.connection.totals["initiator"]
    assert (totals.most_reads_outstanding, totals.reads_timed) == (2, 2)
    times = totals.min_read_latency, totals.mean_read_latency, totals.max_read_latency
    assert times == pytest.approx((0.012, 0.0125, 0.013))


def test_what_was_agreed():
    request = wire.request(M | S, 2, block(8, 32, "read write") + b"hi")
    sent = Talk().start(request, wire.reply(C | S, 2, block(4, 2, "read write") + b"ho"))
    result = sent.send(0, wire.write(1, 0)).reset(1).read()
    wanted = {"revision": 2, "crc": True, "markers_in": True, "markers_out": False, "rtr": "write"}
    wanted |= {"ird": 8, "ord": 4, "peer_ird": 4, "peer_ord": 2, "private_data": "686f"}
    wanted |= {"fell_back": False, "end": "reset", "ended_by": "responder"}
    assert result.connection.as_dict().items() >= wanted.items()
    assert (result.connection.request.private_data, result.messages[0].rtr) == (b"hi", True)


@pytest.mark.parametrize("hang_up", [lambda talk: talk.reset(1), lambda talk: talk.close(1)])
@pytest.mark.parametrize(
    ("host", "delay", "same"),
    [(CLIENT[0], 0, True), (CLIENT[0], 60, False), ("10.0.0.9", 0, False)],
)
def test_a_fallback_is_one_story(hang_up, host, delay, same):
    first = hang_up(Talk().raw(0, wire.request()))
    second = Talk((host, 50001), time=1 + delay).start(wire.request(C, 1), wire.reply(C, 1))
    result = Result(first.segments + second.send(0, wire.send(1)).close().segments)
    stories = sorted((each.id, each.fell_back, each.end) for each in result.connections)
    if same:
        assert (stories, result.rules) == ([(1, True, "closed")], ["fallback"])
        assert (result.connection.first_request.revision, result.connection.revision) == (2, 1)
    else:
        assert stories == [(1, False, "unanswered"), (2, False, "closed")]
        assert result.rules == ["no-reply"]


def test_a_half_close_still_lets_the_peer_answer():
    sent = (
        Talk()
        .start()
        .send(0, wire.read_request(1, 9, 0, 1))
        .raw(0, flags=FIN | ACK)
        .send(1, *response(b"a"))
    )
    assert (len(sent.read().messages), sent.read().findings) == (2, [])


NVME = bytes.fromhex("0000 0100 8000 7f00 0200") + bytes(22)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (
            "00000010 00000000",
            {"protocol": "SMB Direct", "ird": 16, "ord": 0, "byte_swapped": False},
        ),
        (
            "10000000 00000000",
            {"protocol": "SMB Direct", "ird": 16, "ord": 0, "byte_swapped": True},
        ),
        (
            "ff f6ab0e18 01 01 03 07",
            {
                "protocol": "RPC-over-RDMA",
                "version": 1,
                "remote_invalidation": True,
                "send_size": 4096,
                "receive_size": 8192,
            },
        ),
        (
            NVME.hex(),
            {"protocol": "NVMe-oF", "qid": 1, "hrqsize": 128, "hsqsize": 127, "cntlid": 2},
        ),
        (b"passive\0".hex(), None),
        ("00" * 8, None),
        ("00" * 32, None),
    ],
)
def test_private_data(data, said):
    result = Talk().start(wire.request(C, 1, bytes.fromhex(data)), wire.reply(C, 1)).read()
    assert result.connection.request.application == said
    assert result.rules == ["swapped-private-data"] * bool(said and said.get("byte_swapped"))


def test_nvme_says_why_it_rejects():
    result = Talk().start(wire.request(C, 1, NVME), wire.reply(R, 1, b"\0\0\3\0")).read()
    assert "the queue ID is invalid" in result.finding.text
