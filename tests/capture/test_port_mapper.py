"""Exchanges with a port mapper, which is a model here. tests/interop has a capture of iwpmd's."""

import json
import struct

import pytest

from iwarp.capture import _mapper
from tests.capture.packets import CLIENT, SERVER, Talk, ethernet, ip, pcap
from tests.capture.storage import HOST, Commands, Link, nvme
from tests.cli.commands import complaint, iwarp
from tests.mapper import ACCEPT, ACKNOWLEDGE, REJECT, REQUEST, answer, message

NAMED, REAL = 4420, 39123
ODD = bytes([0xC1, 0x80]) + nvme(1)[2:]  # it is taken for NVMe only on NVMe's port


def udp(data, *, back=False, ends=(CLIENT[0], SERVER[0])):
    hosts, ports = (ends[::-1], (3935, 40000)) if back else (ends, (40000, 3935))
    return ethernet(ip(*hosts, 17, struct.pack(">HHHH", *ports, 8 + len(data), 0) + data))


def request(port=NAMED, connecting=CLIENT, handle=b"a handle"):
    return message(REQUEST, (SERVER[0], port), connecting, handle)


def accepted(asking, port=REAL):
    answers = (answer(asking, kind, port) for kind in (ACCEPT, ACKNOWLEDGE))
    return [udp(asking), udp(next(answers), back=True), udp(next(answers))]


def capture(datagrams, *talks, wait=0.0):
    segments = [each for talk in talks for each in talk.segments]
    times = [n / 1e6 for n in range(len(datagrams))] + [each.time + wait for each in segments]
    return pcap([*datagrams, *segments], times=times)


def test_a_mapped_connection_is_known_by_the_port_that_was_asked_for():
    link = Link(port=REAL).say(HOST, ODD)
    assert Commands(capture([], link)).names == []
    result = Commands(capture(accepted(request()), link))
    assert (result.names, result.connection.asked_port) == (["opcode 0xc1"], NAMED)
    [finding] = result.findings
    assert (finding.rule, finding.connection, finding.packet) == ("port-mapper", 1, 1)
    assert finding.text == (
        "the initiator asked the port mapper of 192.0.2.2 for port 4420, and was given port 39123"
    )
    assert (result.connection.findings, result.connection.packet) == ({"port-mapper": 1}, 7)


def test_over_ipv6():
    client, server = ("2001:db8::1", 50000), ("2001:db8::2", REAL)
    asking, ends = message(REQUEST, (server[0], NAMED), client), (client[0], server[0])
    datagrams = [udp(asking, ends=ends), udp(answer(asking, ACCEPT, REAL), back=True, ends=ends)]
    assert Commands(capture(datagrams, Talk(client, server).start())).connection.asked_port == NAMED


def test_each_connection_gets_its_own_query_and_a_later_one_needs_none():
    clients = [(CLIENT[0], port) for port in (50001, 50002, 50003)]
    datagrams = [
        *accepted(request(connecting=clients[1])),
        *accepted(request(connecting=clients[0])),
    ]
    result = Commands(capture(datagrams, *(Link(port=REAL, client=each) for each in clients)))
    assert [(each.connection, each.packet) for each in result.findings] == [(1, 4), (2, 1)]
    assert [each.asked_port for each in result.connections] == [NAMED] * 3


@pytest.mark.parametrize("side", [0, 1])
def test_a_capture_of_one_direction(side):
    link = Link(port=REAL)
    link.segments = [each for each in link.segments if each.source == link.ends[side]]
    assert Commands(capture(accepted(request()), link)).connection.asked_port == NAMED


def test_a_reject_leaves_the_port_as_named():
    datagrams = [udp(request()), udp(answer(request(), REJECT), back=True)]
    result = Commands(capture(datagrams, Link(port=NAMED)))
    assert (result.rules, result.connection.asked_port) == (["port-mapper"], None)
    assert "no RDMA listener has it" in result.findings[0].text


@pytest.mark.parametrize(("wait", "rule"), [(10, "silent-port-mapper"), (0.01, "port-mapper")])
def test_a_wait_for_an_answer_that_never_comes(wait, rule):
    """The adapter's own port is not the one in the request."""
    asking = request(connecting=(CLIENT[0], 33333))
    [finding] = Commands(capture([udp(asking)] * 10, Link(port=NAMED), wait=wait)).findings
    assert (finding.rule, finding.connection) == (rule, 1)
    if wait > 1:
        assert (finding.severity, finding.sender) == ("warning", "responder")
        assert finding.duration == pytest.approx(10, abs=0.01)


def test_a_second_try_is_one_query():
    datagrams = [udp(request(handle=b"the lost")), *accepted(request())]
    [finding] = Commands(capture(datagrams, Link(port=REAL))).findings
    assert (finding.connection, finding.text[-10:]) == (1, f"port {REAL}")


def test_bad_datagrams_are_ignored():
    good = request()
    noise = [b"", good[:47], good + b"x", b"\x44" + good[1:], answer(good, ACKNOWLEDGE)]
    assert Commands(capture(list(map(udp, noise)), Link(port=NAMED))).findings == []


def test_queries_that_lead_nowhere_are_shown_and_bounded(tmp_path):
    many = [udp(request(handle=n.to_bytes(8))) for n in range(2 * _mapper.MAX_QUERIES)]
    result = Commands(capture(many))
    assert result.rules == ["port-mapper"] * _mapper.MAX_UNUSED + ["repeated"]
    (path := tmp_path / "a.pcap").write_bytes(capture(accepted(request())))
    said = complaint(iwarp("dissect", path), 1)
    assert "3 of the iWARP port mapper" in said
    assert f"was given port {REAL} (packet 1); no iWARP connection followed" in said


def test_the_command_finds_it_by_the_named_port_and_saves_the_exchange(tmp_path):
    other = Link(client=(CLIENT[0], 50009))
    (path := tmp_path / "a.pcap").write_bytes(
        capture(accepted(request()), Link(port=REAL).say(HOST, ODD), other)
    )
    shown = iwarp("dissect", path, "--port", NAMED, "--write", tmp_path / "part.pcap").stdout
    assert ("Mapped     the port mapper gave" in shown, "50009" in shown) == (True, False)
    lines = iwarp("dissect", tmp_path / "part.pcap", "--json").stdout.splitlines()
    [connection] = [each for each in map(json.loads, lines) if each["type"] == "connection"]
    assert connection["asked_port"] == NAMED


def test_queries_from_one_port_for_two_listeners_are_kept_apart():
    datagrams, links = [], []
    for n, port in enumerate([NAMED, 20049]):
        datagrams += accepted(request(port, (CLIENT[0], 0), b"handle %d" % n), REAL + n)
        links.append(Link(port=REAL + n, client=(CLIENT[0], 50000 + n)))
    result = Commands(capture(datagrams, *links))
    assert [(each.connection, each.packet) for each in result.findings] == [(1, 1), (2, 4)]


@pytest.mark.parametrize(("connects", "later"), [(True, 1), (True, 100), (False, 100)])
def test_a_later_query_may_have_the_same_handle_and_port(connects, later):
    first = accepted(request(), REAL + 1) + (
        Link(port=REAL + 1).close().segments if connects else []
    )
    frames = [*first, *accepted(request()), *Link(port=REAL).segments]
    times = [n / 1e3 + (later if n >= len(first) else 0) for n in range(len(frames))]
    result = Commands(pcap(frames, times=times))
    assert (result.connections[-1].asked_port, result.rules) == (NAMED, ["port-mapper"] * 2)
