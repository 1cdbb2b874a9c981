"""TCP's health, held to tshark's, and who is named for a wait. The peers are a model."""

import base64
import json
import pickle
import subprocess
from pathlib import Path
from random import Random

import pytest

from iwarp import capture
from tests import wire
from tests.capture import mangling, storage
from tests.capture.packets import ACK, FIN, PCAPS, Result, Talk, pcap, response, write
from tests.capture.storage import HOST, NVME_WRITE, TARGET, nvme, nvme_done, nvme_link, nvme_read
from tests.programs import require


def wait(talk, seconds):
    talk.time += seconds
    return talk


def again(talk, index, after):
    talk.segments.append(talk.segments[index].but(time=wait(talk, after).time))
    return talk


def close_window(talk, side):
    talk.segments.append(talk.raw(side).segments.pop().but(window=0))
    return talk


def said(result):
    return [(each.rule, each.sender) for each in result.findings]


def mishap(talk, msns, random):
    """Sends a few segments, of which TCP may make a mess."""
    side, first = random.randrange(2), len(talk.segments)
    for _ in range(3):
        msns[side] += 1
        talk.send(side, wire.send(msns[side], b"data"))
    asking = talk.raw(1 - side).segments.pop().but(ack=talk.segments[first].seq)
    match random.randrange(8):
        case 0:  # a timeout, twice
            again(again(talk, first, 0.2), first, 0.4)
        case 1:  # lost before the capture point
            again(talk, first, 0.2).segments.pop(first)
        case 2:  # a fast retransmission
            talk.segments += [asking] * 3
            again(talk, first, 0)
        case 3:  # needless
            again(talk.raw(1 - side), first + 2, 0.05)
        case 4:  # overtaken
            late = talk.segments.pop(first + 1)
            talk.segments.append(late.but(time=talk.segments[-1].time + 0.0001))
        case 5:  # a zero window, and a probe of it
            wait(close_window(talk, 1 - side), 0.2).raw(side)
            talk.segments[-1] = talk.segments[-1].but(seq=talk.next[side] - 1)
            close_window(talk, 1 - side)
        case 6:  # a keep-alive
            wait(talk.raw(1 - side), random.random()).raw(side)
            talk.segments[-1] = talk.segments[-1].but(seq=talk.next[side] - 1, data=b"?")
    talk.raw(1 - side)


def test_the_counts_are_tsharks(tmp_path):
    talks = [Talk(("192.0.2.1", 1000 + seed), time=100.0 * seed) for seed in range(30)]
    for seed, talk in enumerate(talks):
        msns, random = [0, 0], Random(seed)
        if seed % 3 == 1:
            talk.segments.insert(0, talk.segments[0].but(time=talk.time - 1))
        talk.start()
        for _ in range(seed):
            mishap(talk, msns, random)
        if seed % 2:
            again(talk.raw(0, flags=FIN | ACK), -1, 0.2)
    (path := tmp_path / "a.pcap").write_bytes(pcap([s for talk in talks for s in talk.segments]))
    fields = "stream", "analysis.retransmission", "analysis.zero_window", "time_delta"
    command = [require("tshark"), "-r", path, "--disable-protocol", "iwarp_mpa", "-Tfields"]
    command += [f"-etcp.{each}" for each in fields]
    theirs = [[0, 0, 0.0] for _ in talks]
    for line in subprocess.run(command, capture_output=True, check=True).stdout.splitlines():
        stream, repeated, zero, delta = line.split(b"\t")
        counts = theirs[int(stream)]
        counts[:] = counts[0] + bool(repeated), counts[1] + bool(zero), max(counts[2], float(delta))
    ours = sorted(Result(path).connections, key=lambda each: each.id)
    assert [
        [c.retransmissions, c.zero_windows, round(c.longest_silence, 6)] for c in ours
    ] == theirs
    assert min(map(sum, zip(*theirs, strict=True))) > 10


@pytest.mark.parametrize("mangle", [mangling.mirror, mangling.keep_alive, mangling.wrap])
def test_what_is_no_retransmission(mangle):
    talk = Talk().start()
    for msn in range(1, 60):
        talk.send(0, wire.send(msn, b"data")).send(1, wire.send(msn, b"data")).raw(0)
    result = Result(mangle(talk.close().segments, Random(1)))
    assert (result.connection.retransmissions, result.findings) == (0, [])


def test_a_mirror_does_not_hide_a_retransmission():
    talk = again(Talk().start().send(0, wire.send(1)), -1, 0.2)
    assert Result(mangling.mirror(talk.segments, None)).connection.retransmissions == 1


@pytest.mark.parametrize("path", sorted(PCAPS.glob("*.pcap")), ids=lambda path: path.name)
def test_the_shipped_captures_are_healthy(path):
    result = Result(path, commands=True)
    assert {(each.retransmissions, each.zero_windows) for each in result.connections} == {(0, 0)}
    assert result.rules == result.timeless
    assert "unanswered-commands" not in result.rules


@pytest.mark.parametrize(
    ("losses", "sent", "warned"), [(4, 80, True), (2, 80, False), (4, 800, False)]
)
def test_loss_is_a_warning_once_it_matters(losses, sent, warned):
    talk = Talk().start()
    for msn in range(1, sent):
        talk.send(0, wire.send(msn))
        if msn <= losses:
            again(talk, -1, 0.2)
    result = talk.raw(1).read()
    assert result.rules == ["stall"] * losses + ["packet-loss"] * warned
    assert not warned or "the initiator's data: 4 of its 85 segments" in result.findings[-1].text


def test_an_idle_connection_has_a_silence_and_no_finding():
    result = wait(Talk().start().send(0, wire.send(1)), 4).send(1, wire.send(1)).read()
    found = result.connection
    assert (found.longest_silence, found.silence_time) == pytest.approx((4.001, 0.006))
    assert (found.silence_ended_by, found.silence_packet, result.findings) == ("responder", 7, [])


def asked(side=0):
    return Talk().start().send(0, wire.send(1)).send(side, wire.read_request(1, 7, 0, 4))


@pytest.mark.parametrize(("side", "late"), [(0, "responder"), (1, "initiator")])
@pytest.mark.parametrize(("seconds", "rule"), [(4, "long-wait"), (0.3, "stall")])
def test_a_late_read_response_names_its_sender(side, late, seconds, rule):
    result = wait(asked(side), seconds).send(1 - side, *response(b"data")).read()
    assert said(result) == [(rule, late)]
    assert result.finding.as_dict()["duration"] == pytest.approx(seconds + 0.001)


def test_a_response_that_never_comes():
    other = Talk(("192.0.2.1", 9), time=5).segments
    assert said(Result(asked().segments + other)) == [("long-wait", "responder")]
    assert said(asked().read()) == []  # the capture ends too soon to tell


def test_a_side_is_not_blamed_for_what_tcp_held_up():
    lost = again(asked(), -1, 2).send(1, *response(b"data"))
    assert said(lost.read()) == [("stall", "initiator"), ("packet-loss", "initiator")]
    blocked = wait(close_window(asked(), 0), 2).raw(0).send(1, *response(b"data"))
    assert said(blocked.read()) == [("zero-window", "initiator")]
    unacknowledged = asked().send(1, *response(b"data", room=2)[:1])
    wait(unacknowledged, 2).raw(0).send(1, *response(b"data", room=2)[1:])
    assert said(unacknowledged.read()) == []


def test_a_side_is_not_blamed_for_what_the_capture_lacks():
    talk = asked().send(1, *response(b"data"))
    talk.segments.pop()
    assert "long-wait" not in wait(talk, 3).send(1, wire.send(1)).read().rules
    one_way = [each for each in wait(asked(), 3).close().segments if each.source == talk.ends[0]]
    assert Result(one_way).findings == []


@pytest.mark.parametrize("cut", [0, 100])
def test_a_sender_that_stops_inside_a_message(cut):
    first, second = map(wire.fpdu, write(7, 0, bytes(2000)))
    talk = Talk().start().raw(0, first + second[:cut]).raw(1)
    assert said(wait(talk, 2).raw(0, second[cut:]).read()) == [("long-wait", "initiator")]


def test_a_slow_reply_is_a_note_and_one_that_is_still_awaited_a_warning():
    talk = wait(Talk().raw(0, wire.request()), 2)
    other = Talk(("192.0.2.1", 9), time=5).segments
    assert said(Result(talk.segments + other)) == [("long-wait", "responder")]
    assert said(talk.raw(1, wire.reply()).read()) == [("stall", "responder")]


def test_a_client_that_answers_a_read_late_is_named_and_the_server_is_not():
    link = nvme_link().say(HOST, nvme(1, NVME_WRITE)).ask(0x101).wait(3).answer()
    result = link.say(TARGET, nvme_done(1)).read()
    assert (said(result), result.command.stall) == ([("long-wait", "initiator")], "read-response")


def test_a_server_that_is_slow_after_its_read_is_named():
    link = nvme_link().say(HOST, nvme(1, NVME_WRITE)).ask(0x101).answer().wait(3)
    result = link.say(TARGET, nvme_done(1)).read()
    assert (said(result), result.command.stall) == ([("long-wait", "responder")], None)


def test_a_server_is_named_once_though_it_answers_other_commands_meanwhile():
    link = nvme_link().say(HOST, nvme(1)).say(HOST, nvme(2))
    for id in range(3, 30):
        nvme_read(link.wait(0.1), id)
    result = link.say(TARGET, nvme_done(1)).say(TARGET, nvme_done(2)).read()
    assert said(result) == [("long-wait", "responder")]
    assert "owed the response to Read 0x1 of packet 6" in result.finding.text


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda link: link.reset(TARGET), "the responder reset"),
        (lambda link: link.close(HOST), "the initiator closed"),
        (lambda link: link.send(TARGET, wire.terminate("02070000")), "the responder terminated"),
    ],
)
def test_a_connection_that_dies_with_commands_unanswered(end, words):
    link = nvme_read(nvme_link(), 1).say(HOST, nvme(2)).say(HOST, nvme(3)).wait(0.5)
    assert link.read().findings == []
    found = end(link).read().findings[-1]
    assert (found.rule, found.severity) == ("unanswered-commands", "warning")
    assert found.text == (
        f"{words} the connection with 2 commands unanswered; the oldest, Read 0x2 of packet 9,"
        " had waited 0.502 s for the responder"
    )


def test_a_command_that_waits_for_an_event_may_die_unanswered():
    link = nvme_link(queue=0).say(HOST, nvme(1, 0x0C, length=0)).wait(9)
    result = link.close().read()
    assert (result.names, result.findings) == (["Asynchronous Event Request"], [])


def test_a_lock_that_waits_for_another_client_is_not_the_servers_fault():
    link = storage.smb_link().say(HOST, storage.smbd(storage.smb2(0x0A, 1))).wait(20)
    result = link.say(TARGET, storage.smbd(storage.smb2(0x0A, 1, status=0))).read()
    assert (result.names, result.findings) == (["LOCK"], [])


def test_records_that_were_pickled_without_the_new_fields_are_whole():
    lines = (Path(__file__).parents[1] / "pickles/version_1.jsonl").read_text().splitlines()
    stored = [each["pickle"] for each in map(json.loads, lines) if each["group"] == "capture"]
    loaded = {type(each): each for each in map(pickle.loads, map(base64.b64decode, stored))}
    assert loaded[capture.Connection].as_dict()["retransmissions"] == 0
    assert "duration=None" in repr(loaded[capture.Finding])
