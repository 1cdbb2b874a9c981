"""`iwarp relay` as users run it."""

import json
import os
import signal
import socket
import subprocess

import pytest

from iwarp._addresses import show
from iwarp._cli import main
from iwarp._cli.arguments import address
from iwarp.testing import Peer, Relay
from tests import wire
from tests.capture.packets import earlier_capture
from tests.check.test_command import model
from tests.cli.commands import IWARP, complaint, iwarp, listening, records


def test_a_fault_fails_one_ping_and_the_next_gets_through(tmp_path):
    fault, never = "set:op=write,nth=2,stag=+256", "drop:op=atomic"
    options = "--fault", fault, "--fault", never, "--pcap", tmp_path / "a.pcap", "--ord", "4"
    with (
        listening("ping", "--listen", "0") as server,
        listening("relay", "--listen", "0", server.where, *options) as relay,
    ):
        assert relay.where.startswith("127.0.0.1:")
        assert "invalid STag" in complaint(iwarp("ping", relay.where), 1)
        assert records(iwarp("ping", relay.where, "--json").stdout)[0]["ord"] == 4
        relay.send_signal(signal.SIGTERM)
        out, err = relay.communicate(timeout=20)
    assert err == f"iwarp: the fault {never} was never made\n"
    events = [event for event in records(out) if event["connection"] == 1]
    [made] = [event for event in events if event["type"] == "fault"]
    assert made.items() >= {"fault": fault, "action": "set", "sender": "responder"}.items()
    reaction = events[events.index(made) + 1]
    assert reaction.items() >= {"side": "initiator", "layer": 1, "etype": 1, "code": 0}.items()
    assert events[-1]["reactions"] == {"initiator": "terminate", "responder": "close"}
    found = records(iwarp("dissect", "--json", tmp_path / "a.pcap").stdout)
    assert sum(record["type"] == "connection" for record in found) == 4


@pytest.mark.parametrize("form", [[], ["--json"]], ids=["text", "json"])
def test_a_peers_octets_stay_text_and_a_closed_pipe_ends_it(server, form):
    command = [*IWARP, "relay", "--listen", "0", show(server.getsockname()), *form]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as relay:
        try:
            port = int((relay.stderr if form else relay.stdout).readline().rpartition(":")[2])
            with Peer.connect("127.0.0.1", port) as peer:
                peer.send_raw(b"\x1b[2J")
                line = relay.stdout.readline()
                relay.stdout.close()
            assert (json.loads(line)["text"] if form else line).strip().endswith(r"b'\x1b[2J'")
            assert (relay.stderr.read(), relay.wait(20)) == ("", 141)
        finally:
            relay.kill()


def test_sigterm_ends_it_though_nobody_reads_its_output(server, stack):
    unread, full = os.pipe()
    for end in (unread, full):
        stack.callback(os.close, end)
    os.set_blocking(full, False)
    os.write(full, bytes(16 << 20))
    os.set_blocking(full, True)
    command = [*IWARP, "relay", "--listen", "0", show(server.getsockname()), "--json"]
    relay = stack.enter_context(subprocess.Popen(command, stdout=full, stderr=subprocess.PIPE))
    stack.callback(relay.kill)
    port = int(relay.stderr.readline().rpartition(b":")[2])
    with Peer.connect("127.0.0.1", port), Peer.accept(server):
        relay.terminate()
        assert relay.wait(30) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--fault=badcrc", "did you mean bad-crc?"),
        ("--fault=", "the action must be one of"),
        ("--fault=drop:ntth=3", "did you mean nth?"),
        ("--fault=drop:op=wirte", "did you mean write?"),
        ("--fault=drop:nth=0", "nth must be a whole number from 1"),
        ("--fault=drop:nth", "nth needs a value"),
        ("--fault=drop:nth=1,nth=2", "nth is given twice"),
        ("--fault=drop:sender=client", "one of initiator, responder"),
        ("--fault=drop:seconds=1", "a key of drop must be"),
        ("--fault=drop:chance=50%", "from 0 to 1"),
        ("--fault=delay:seconds=nan", "seconds must be a number"),
        ("--fault=cut:at=0", "would cut nothing"),
        ("--fault=terminate:code=2", "LAYER/TYPE/CODE"),
        ("--fault=terminate:code=16/0/0", "LAYER must be"),
        ("--fault=set:op=write", "needs a field"),
        ("--fault=set:op=write,msn=1", "op=write has no msn"),
        ("--fault=set:op=send,length=1", "op=send has no length"),
        ("--fault=set:op=send,offset=0x100000000", "only 32 bits"),
        ("--fault=set:stag=0x100000000", "stag must be"),
        ("--rtr=reed", "rtr must name"),
        ("--ird=-1", "ird must be"),
        ("--seed=-1", "seed must be"),
        ("--timeout=1", "cannot listen"),
    ],
)
def test_a_wrong_call_is_refused_before_it_listens(server, capsys, arguments, words):
    """The port is taken, so a relay that listened first would complain of that."""
    where = show(server.getsockname())
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    try:
        assert main(["relay", "--listen", where, where, arguments]) == 2
    finally:
        for number, handler in zip((signal.SIGINT, signal.SIGTERM), before, strict=True):
            signal.signal(number, handler)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("host", ["localhost", "0.0.0.0"])
def test_it_will_not_relay_to_itself(host):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert "to itself" in complaint(iwarp("relay", "--listen", port, f"{host}:{port}"), 2)


def test_a_port_alone_is_not_taken_for_a_host():
    with pytest.raises(ValueError, match=r"did you mean 127\.0\.0\.1:7174"):
        address("7174", 1)
    assert [address(text, 1) for text in ("0", "2130706433")] == [("0", 1), ("2130706433", 1)]


def test_a_relay_that_cannot_listen_leaves_the_recording_alone(server, tmp_path):
    where, path = show(server.getsockname()), tmp_path / "a.pcap"
    path.write_bytes(theirs := earlier_capture())
    assert "cannot listen" in complaint(iwarp("relay", "--listen", where, where, "--pcap", path), 2)
    assert path.read_bytes() == theirs
    done = iwarp("relay", "--listen", "0", where, "--pcap", path / "a.pcap")
    assert ("cannot record" in complaint(done, 2), done.stdout) == (True, "")


def test_a_rejection_passes(server):
    with (
        listening("relay", "--listen", "0", show(server.getsockname())) as relay,
        Peer.connect("127.0.0.1", int(relay.where.rpartition(":")[2])) as initiator,
        Peer.accept(server) as responder,
    ):
        initiator.send_startup(wire.request())
        responder.recv_startup()
        responder.send_startup(wire.reply(wire.R, 2, b"no"))
        assert initiator.recv_startup().private_data == b"no"
        assert json.loads(relay.stdout.readline())["reaction"] == "reject"


@pytest.mark.parametrize("options", [{}, {"markers": True, "crc": False}], ids=str)
def test_the_checkers_invalid_frames_and_their_answers_pass_unchanged(options):
    with model(**options) as peer, Relay(*peer.address) as relay:
        direct, relayed = (
            records(iwarp("check", show(each.address), "--json", "--timeout=2").stdout)
            for each in (peer, relay)
        )
    assert len(direct) > 100
    assert [each["verdict"] for each in relayed] == [each["verdict"] for each in direct]
