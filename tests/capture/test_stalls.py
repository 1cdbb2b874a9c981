"""Why a command was slow. The peers are a model."""

import struct

import pytest

from tests.capture.packets import pcap, response
from tests.capture.storage import (
    HOST,
    NVME_WRITE,
    SMB_CLOSE,
    TARGET,
    Commands,
    Link,
    call,
    nvme,
    nvme_done,
    nvme_link,
    nvme_read,
    reply,
    rpc,
    scsi,
    scsi_done,
    smb2,
    smb_link,
    smbd,
)


def warm(**options):
    link = nvme_link(**options)
    for id in range(100, 105):
        nvme_read(link, id)
    return link


def stalled(result):
    return [(each.id, each.stall) for each in result.commands if each.stall]


def trickle(link, parts=64):
    """A Read Response that takes long, though its sender never pauses."""
    for ulpdu in response(bytes(512), room=8)[:parts]:
        link.send(HOST, ulpdu)
    return link


def with_zero_windows(link, *packets):
    frames = [bytearray(each.ethernet()) for each in link.segments]
    for packet in packets:
        struct.pack_into(">H", frames[packet - 1], 48, 0)
    return Commands(pcap(frames, times=[each.time for each in link.segments]))


def test_a_slow_device_has_no_cause_in_the_capture():
    result = warm().say(HOST, nvme(1)).wait(0.5).write(0x101).say(TARGET, nvme_done(1)).read()
    assert (result.commands[-1].latency, stalled(result), result.findings) == (0.502, [], [])


def test_a_response_that_lies_behind_a_lost_segment():
    link = nvme_read(warm(), 1)
    lost = link.segments.pop(-2)
    link.segments.append(lost.but(time=link.wait(0.2).time))
    result = nvme_read(link, 2).read()
    assert (stalled(result), result.commands[-2].latency) == ([(1, "retransmission")], 0.202)
    assert (
        "the responder's data waited for a TCP retransmission for 200.0 ms" in result.finding.text
    )


def test_a_request_that_is_lost_beyond_the_capture_point():
    link = warm().say(HOST, nvme(1))
    link.segments.append(link.segments[-1].but(time=link.wait(0.2).time))
    result = link.write(0x101).say(TARGET, nvme_done(1)).read()
    assert (stalled(result), result.finding.sender) == ([(1, "retransmission")], "initiator")


def test_a_brief_retransmission_does_not_explain_a_long_wait():
    link = warm().say(HOST, nvme(1))
    link.segments.append(link.segments[-1].but(time=link.wait(0.02).time))
    result = link.wait(1).write(0x101).say(TARGET, nvme_done(1)).read()
    assert (stalled(result), result.rules) == ([], ["stall", "long-wait"])
    assert result.findings[1].sender == "responder"


def test_a_peer_that_has_gone():
    link = warm().say(HOST, nvme(1))
    link.segments += [link.segments[-1].but(time=link.time + each) for each in (0.2, 0.6, 1.4)]
    result = link.read()
    assert (stalled(result), result.commands[-1].latency) == ([(1, "retransmission")], None)
    loss, stall = result.findings
    assert "1,400.0 ms" in stall.text
    assert loss.text.endswith("for 1.400 s; the responder never acknowledged the last")


def test_a_zero_window():
    link = warm().say(HOST, nvme(1)).raw(HOST).wait(0.3).raw(HOST).write(0x101)
    result = with_zero_windows(link.say(TARGET, nvme_done(1)), 22)
    assert (stalled(result), result.finding.packet) == ([(1, "zero-window")], 22)
    assert (
        "the responder could not send: the initiator had a TCP zero window for 301.0 ms"
        in result.finding.text
    )


def test_a_window_that_never_opens():
    result = with_zero_windows(warm().say(HOST, nvme(1)).raw(HOST), 22)
    assert stalled(result) == [(1, "zero-window")]
    assert "from here to the end" in result.finding.text


@pytest.mark.parametrize(("ord", "wanted"), [(1, [(2, "ord")]), (2, [])])
def test_the_ord(ord, wanted):
    link = warm(ord=ord).say(HOST, nvme(1, NVME_WRITE)).say(HOST, nvme(2, NVME_WRITE))
    trickle(link.ask(0x101)).ask(0x102).answer()
    result = link.say(TARGET, nvme_done(1)).say(TARGET, nvme_done(2)).read()
    assert (stalled(result), result.rules) == (wanted, ["stall"] * len(wanted))
    assert all("the responder had used up its ORD of 1" in each.text for each in result.findings)


def test_an_ord_that_stays_used_up():
    link = warm(ord=1).say(HOST, nvme(1, NVME_WRITE)).say(HOST, nvme(2, NVME_WRITE)).ask(0x101)
    assert stalled(trickle(link, parts=60).reset(HOST).read()) == [(2, "ord")]


def test_an_ord_that_a_late_client_has_used_up_is_not_blamed():
    link = warm(ord=1).say(HOST, nvme(1, NVME_WRITE)).say(HOST, nvme(2, NVME_WRITE))
    link.ask(0x101).wait(0.05).answer().ask(0x102).answer()
    result = link.say(TARGET, nvme_done(1)).say(TARGET, nvme_done(2)).read()
    assert (stalled(result), result.rules) == ([(1, "read-response"), (2, "read-response")], [])


def rpc_out_of_credits(pause):
    link = Link().say(HOST, rpc(1, call(1))).say(TARGET, rpc(1, reply(1), credits=1))
    link.say(HOST, rpc(2, call(2))).wait(0.2).say(TARGET, rpc(2, reply(2), credits=1))
    return link.wait(pause).say(HOST, rpc(3, call(3))).say(TARGET, rpc(3, reply(3), credits=1))


def nvme_out_of_credits(pause):
    link = (
        nvme_link(depth=3).say(HOST, nvme(1)).say(HOST, nvme(2)).wait(0.2).say(TARGET, nvme_done(1))
    )
    return link.say(TARGET, nvme_done(2)).wait(pause).say(HOST, nvme(3)).say(TARGET, nvme_done(3))


def smb_out_of_credits(pause):
    link = (
        smb_link(1)
        .say(HOST, smbd(smb2(SMB_CLOSE, 2)))
        .say(TARGET, smbd(smb2(SMB_CLOSE, 2, status=0), 0))
    )
    return link.wait(0.2).say(TARGET, smbd()).wait(pause).say(HOST, smbd(smb2(SMB_CLOSE, 3)))


def iser_out_of_credits(pause):
    link = Link().say(HOST, scsi(2)).say(TARGET, scsi_done(2, most=2)).wait(0.2)
    return link.say(TARGET, scsi_done(9, opcode=0x32)).wait(pause).say(HOST, scsi(3))


@pytest.mark.parametrize(
    "talk", [rpc_out_of_credits, nvme_out_of_credits, smb_out_of_credits, iser_out_of_credits]
)
def test_no_credits(talk):
    result = talk(0).read()
    assert (stalled(result), result.finding.rule) == ([(3, "credits")], "stall")
    assert "no credits for 20" in result.finding.text
    idle = talk(1).read()  # it had nothing to send
    assert (stalled(idle), idle.findings) == ([], [])


def test_a_response_that_waits_for_a_credit():
    link = smb_link().say(HOST, smbd(smb2(SMB_CLOSE, 1), granted=0)).wait(0.2).say(HOST, smbd())
    result = link.say(TARGET, smbd(smb2(SMB_CLOSE, 1, status=0))).read()
    assert (stalled(result), result.finding.sender) == ([(1, "credits")], "responder")


def test_credits_that_never_come():
    link = nvme_link(depth=2).say(HOST, nvme(1)).wait(30).reset(HOST)
    assert "had a full queue and so no credits for 30,001.0 ms" in link.read().findings[0].text
