"""The relay between siw and our endpoints, and between the kernel's NVMe host and our target."""

import json
from collections import defaultdict
from contextlib import ExitStack
from itertools import takewhile

import pytest
from scapy.layers.inet import TCP
from scapy.utils import rdpcap

import iwarp
from iwarp.testing import Relay
from tests.interop import commands, storage
from tests.interop.guest import PATIENCE
from tests.interop.storage import fio, logging_only
from tests.interop.test_storage import MIB, digest, digest_in, disk
from tests.interop.witness import Witness, exchange, expose, join

__all__ = ["disk"]

roles = pytest.mark.parametrize("role", ["initiator", "responder"])


@pytest.fixture
def interpose(siw, monkeypatch):
    """Puts a relay in front of the responder of each witness's connection."""
    relays, start_witness = [], Witness.__init__

    def interpose(**options):
        def start(witness, siw, role, address, settings):
            host = siw.host if role == "connect" else "127.0.0.1"
            relays.append(
                relay := stack.enter_context(Relay(*address, listen=(host, 0), **options))
            )
            start_witness(
                witness, siw, role, relay.address if role == "connect" else address, settings
            )
            witness.address = relay.address

        monkeypatch.setattr(Witness, "__init__", start)
        return relays

    with ExitStack() as stack:
        yield interpose


def assert_both_legs_are_alike(pcap, least):
    """scapy reads what the relay's sockets took in and gave out."""
    streams = defaultdict(bytes)
    for tcp in (packet[TCP] for packet in rdpcap(str(pcap))):
        streams[tcp.sport, tcp.dport] += bytes(tcp.payload)
    first, second, third, fourth = sorted(streams.values())
    assert (first == second, third == fourth) == (True, True)
    assert min(len(first), len(third)) > least


@roles
@pytest.mark.parametrize(("revision", "crc"), [(2, True), (1, True), (2, False)])
def test_with_no_fault_no_octet_changes(siw, interpose, tmp_path, role, revision, crc):
    """Our leg is on loopback, so its FPDUs are far longer than a TCP segment on siw's leg."""
    siw.configure(mpa_version=revision)
    relays = interpose(pcap=tmp_path / "a.pcap")
    negotiated = exchange(siw, role, revision=revision, crc=crc).negotiated
    assert (negotiated.revision, negotiated.crc) == (revision, crc)
    relays[0].close()
    assert_both_legs_are_alike(tmp_path / "a.pcap", 400_000)


def test_between_two_stock_rpings(siw, tmp_path):
    siw.configure(mpa_crc_required=True, peer_to_peer=True)
    port = siw.new_port()
    server = siw.serve(f"rping -s -a {siw.address} -p {port} -S 5001 -C 20", port)
    with Relay(siw.address, port, listen=(siw.host, 0), pcap=tmp_path / "a.pcap") as relay:
        siw.run(f"rping -c -V -a {siw.host} -p {relay.address[1]} -S 5001 -C 20")
        server.finish()
    assert_both_legs_are_alike(tmp_path / "a.pcap", 100_000)


def test_siw_gets_revision_1_after_the_refusal(siw, interpose):
    interpose(revision=1)
    assert exchange(siw, "initiator").negotiated.fell_back


def test_siw_does_not_fall_back(siw, interpose):
    relays = interpose(revision=1)
    with iwarp.listen(siw.host) as listener:
        assert Witness.connect(siw, listener).report()["end"] in ("REJECTED", "CONNECT_ERROR")
        with pytest.raises(iwarp.Timeout):
            listener.next_request(0.2)
    relays[0].close()
    assert {event["connection"] for event in relays[0].events} == {1}


@roles
@pytest.mark.parametrize("kind", ["write", "read"])
def test_siw_uses_the_rtr_that_is_left(siw, interpose, role, kind):
    siw.configure(peer_to_peer=role == "responder")
    relays = interpose(rtr=kind, faults="delay:op=rtr,seconds=0.05")
    assert exchange(siw, role, 5000).negotiated.rtr == kind
    assert relays[0].wait_for("fault")["op"] == {"write": "write", "read": "read_request"}[kind]


@roles
def test_siw_keeps_to_a_lowered_depth(siw, interpose, role):
    """Its 16 Reads are posted at once, and their Responses are held up."""
    outstanding = [0]

    def count_reads(fpdu):
        if fpdu.segment.op == "read_request" and fpdu.sender != role:
            outstanding.append(outstanding[-1] + 1)
        elif fpdu.segment.op == "read_response" and fpdu.sender == role:
            outstanding.append(outstanding[-1] - 1)

    depth = {"ird" if role == "initiator" else "ord": 2}
    interpose(rule=count_reads, faults="delay:op=read,seconds=0.05", **depth)
    with iwarp.Connection() as conn:
        theirs = {"steps": ["await:1", "read:16", "disconnect"]}
        witness = join(siw, role, conn, theirs, private_data=expose(conn, bytearray(4096)))
        conn.send(b"read it", timeout=PATIENCE)
        assert witness.report()["reads"] == 16
    assert max(outstanding) == 2


def test_the_command_reads_siws_swapped_terminate(siw):
    port, address = siw.new_port(), f"127.0.0.1:{siw.new_port()}"
    siw.serve(f"rping -s -a {siw.address} -p {port} >/dev/null 2>&1", port)
    fault = "--fault=bad-crc:op=send,sender=initiator,nth=2"
    with (
        logging_only(siw, "siw: crc error"),
        commands.listening(address, "relay", f"{siw.address}:{port}", fault) as events,
    ):
        assert "CRC error" in commands.run("ping", address).stderr
        seen = list(takewhile(lambda event: event["type"] != "end", events))
    wanted = {"side": "responder", "reaction": "terminate", "layer": 2, "etype": 0, "code": 2}
    assert [event["type"] for event in seen[:3]] == ["connection", "fault", "reaction"]
    assert seen[2].items() >= wanted.items(), json.dumps(seen)


# The kernel is the initiator: it Sends commands and answers Reads. Each fault has the side that is
# to notice it, and what that side does first.
FATAL = [
    ("bad-crc", "write", "initiator", "terminate"),
    ("bad-crc", "read_response", "responder", "terminate"),
    ("drop", "read", "initiator", "terminate"),
    ("duplicate", "read", "initiator", "terminate"),
    ("set:stag=0xbad00", "write", "initiator", "terminate"),
    ("set:offset=+0x1000000", "read", "initiator", "terminate"),
    ("reset:at=100", "read_response", "responder", None),
    ("close", "read", "initiator", "close"),
    ("terminate", "read", "initiator", "close"),
    ("stall", "read_response", "initiator", "close"),
]
# Linux can fail with EIO a command that is posted just as its connection dies. So fio waits for
# each whole batch, and a pause before the fault lets it finish posting the one that is hit.
BATCHES = "--iodepth=16", "--iodepth_batch_submit=16", "--iodepth_batch_complete_min=16"


@pytest.mark.parametrize(("action", "op", "side", "reaction"), FATAL)
def test_the_kernel_reconnects_and_the_data_verifies(
    siw, emulated, disk, action, op, side, reaction
):
    siw.widen_link()
    siw.configure(mpa_crc_required=True)
    place = f"op={op},nth=40"
    faults = f"stall:seconds=0.5,{place}", f"{action}{',' if ':' in action else ':'}{place}"
    with (
        logging_only(siw, "Key type", "nvme ", "siw: ", "block nvme"),
        storage.our_target(disk, "127.0.0.1", 0) as target,
        Relay("127.0.0.1", target.port, listen=(siw.host, 0), faults=faults) as relay,
        storage.kernel_host(siw, relay.address[1]) as device,
    ):
        queue = f"/sys/block/{device.removeprefix('/dev/')}/queue"
        # With no merging, the 40th message is mid-batch, so a later one shows that it is missing.
        siw.run(f"echo 2 >{queue}/nomerges")
        if action == "stall":  # which only this timeout ends
            siw.run(f"echo 4000 >{queue}/io_timeout")
        assert "fault" not in [event["type"] for event in relay.events]
        siw.run(fio(device, "--bs=32k", "--size=4m", *BATCHES))
        made = relay.wait_for("fault", fault=faults[1], timeout=0)
        end = relay.wait_for("end", connection=made["connection"])
        assert end["reactions"][side] == reaction, relay.events
        assert any("Successfully reconnected" in line for line in siw.run("dmesg"))
        theirs = digest_in(siw, f"dd if={device} bs=1M count=4 iflag=direct status=none")
    assert theirs == digest(disk.read_bytes()[: 4 * MIB]) != digest(bytes(4 * MIB))
