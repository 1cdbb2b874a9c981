"""Captures that see traffic in several places: at both ends of a link, or on several networks."""

import io
import subprocess
from random import Random

import pytest

import iwarp
from iwarp.capture._net import paths
from tests import wire
from tests.capture import mangling, test_command
from tests.capture.packets import ACK, CLIENT, SERVER, SYN, Result, Talk, ip, pcap
from tests.capture.storage import HOST, TARGET, Commands, nvme, nvme_done, nvme_link, nvme_read
from tests.capture.test_files import section
from tests.programs import require

dissect = test_command.dissect


def reads(count=20):
    link = nvme_link().wait(5000)
    for id in range(count):
        nvme_read(link, id)
    return link


def with_a_loss():
    link = reads(3).say(HOST, nvme(9))
    link.segments.append(link.segments[-1].but(time=link.wait(0.2).time))
    return link.write(0x109).say(TARGET, nvme_done(9), 0x109).close().segments


def later(segments, seconds):
    return [each.but(time=each.time + seconds) for each in segments]


def merged(*files):
    return Commands(iter([io.BytesIO(pcap(each)) for each in files]))


def gist(result):
    return (
        [(each.connection, each.sender, each.op, each.length) for each in result.messages],
        [
            (each.id, each.latency and round(each.latency, 5), each.stall)
            for each in result.commands
        ],
        [each.end for each in result.connections],
        result.rules,
    )


# One link, captured at both ends


@pytest.mark.parametrize("skew", [0, 0.0004, 0.005, 0.15, 3, 86400])
@pytest.mark.parametrize(
    "segments", [reads().close().segments, with_a_loss()], ids=["clean", "loss"]
)
def test_a_second_copy_changes_nothing(segments, skew):
    assert gist(merged(later(segments, skew), segments)) == gist(Commands(segments))


def test_the_loss_is_found():
    assert Commands(with_a_loss()).commands[-1].stall == "retransmission"


@pytest.mark.parametrize("seed", range(5))
def test_the_ends_may_cut_the_stream_differently(seed):
    segments = reads().close().segments
    recut = later(mangling.recut(segments, Random(seed)), 0.05)
    assert gist(merged(segments, recut)) == gist(Commands(segments))


@pytest.mark.parametrize("lacking", [slice(20, 24), slice(40, None), slice(6, 7)], ids=str)
def test_one_copy_supplies_what_the_other_lacks(lacking):
    segments = reads().close().segments
    first = list(segments)
    del first[lacking]
    result = merged(first, later(segments, 0.01))
    assert gist(result)[0] == gist(Commands(segments))[0]
    assert set(result.rules) <= {"stall"}


def test_a_retransmission_may_open_the_next_file_of_a_ring():
    segments = with_a_loss()
    for at in range(1, len(segments)):
        assert merged(segments[:at], segments[at:]).records == Commands(segments).records


def test_ports_that_are_used_again_before_the_copy_shows_their_first_use():
    talks = [Talk(isn=(n * 7000, n * 9000), time=n).start() for n in (1, 2, 3)]
    segments = [each for talk in talks for each in talk.send(0, wire.send(1)).close().segments]
    assert gist(merged(segments, later(segments, 1.5))) == gist(Commands(segments))


def test_two_interfaces_of_one_file():
    frames = [each.ethernet() for each in reads().close().segments]
    result = Commands(section([1, 1], [(n, frame) for n in (0, 1) for frame in frames]))
    assert (len(result.connections), len(result.commands), result.rules) == (1, 20, [])


def test_each_ends_own_recording_is_a_connection(tmp_path):
    """Their sequence numbers are made up, so nothing shows that they are one."""
    with (
        iwarp.serve(list, pcap=tmp_path / "server") as server,
        iwarp.connect(*server.address, pcap=tmp_path / "client") as conn,
    ):
        conn.send(b"hello")
    result = Result(iter([tmp_path / "server", tmp_path / "client"]), max_payload=9)
    assert [each.payload for each in result.messages if each.length] == [b"hello"] * 2
    assert (len(result.connections), result.errors) == (2, [])


# Equal addresses on different networks


def vlan(frame, number):
    return frame[:12] + b"\x81\0" + number.to_bytes(2) + frame[12:]


def outer(protocol, payload, host=1):
    return bytes(12) + b"\x08\0" + ip(f"198.51.100.{host}", "198.51.100.99", protocol, payload)


NETWORKS = {
    "vlan": vlan,
    "the native vlan": lambda frame, n: frame if n == 1 else vlan(frame, n),
    "the outer tag": lambda frame, n: vlan(vlan(frame, 7), n),
    "vxlan": lambda frame, n: outer(
        17, bytes.fromhex(f"c00012b5 00000000 08000000 {n:06x}00") + frame
    ),
    "gre's key": lambda frame, n: outer(47, bytes.fromhex(f"20006558 {n:08x}") + frame),
    "erspan": lambda frame, n: outer(
        47, bytes.fromhex(f"100088be 00000000 1000{n:04x} 00000000") + frame
    ),
    "ip in ip": lambda frame, n: outer(4, frame[14:], n),
    "mpls": lambda frame, n: bytes(12) + bytes.fromhex(f"8847 {n + 99:05x}140") + frame[14:],
}


def tenants(network, ends=(CLIENT, SERVER), skip=0):
    columns = []
    for n in 1, 2, 3:
        talk = Talk(*ends, isn=(n << 28, n << 27)).start()
        for msn in range(1, 6):
            talk.send(0, wire.send(msn, b"tenant %d" % n)).send(1, wire.send(msn))
        columns.append([NETWORKS[network](each.ethernet(), n) for each in talk.close().segments])
    return [frame for row in list(zip(*columns, strict=True))[skip:] for frame in row]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("skip", [0, 5], ids=["whole", "no handshake"])
@pytest.mark.parametrize(
    "ends", [(CLIENT, SERVER), (("::1", 50000), ("::2", 7471))], ids=["v4", "v6"]
)
def test_tenants_stay_apart(network, skip, ends):
    result = Result(tenants(network, ends, skip), max_payload=99)
    assert [(each.end, each.responder[-5:]) for each in result.connections] == [
        ("closed", ":7471")
    ] * 3
    for n in 1, 2, 3:
        sent = [each.payload for each in result.messages if each.connection == n and each.length]
        assert sent == [b"tenant %d" % n] * 5
    assert set(result.rules) <= {"inferred"}


def test_tshark_finds_each_tenants_packets_in_what_is_written(dissect, tmp_path):
    (tmp_path / "all").write_bytes(pcap(frames := tenants("vlan")))
    dissect(tmp_path / "all", "--connection", "2", "--write", tmp_path / "one")
    command = [require("tshark"), "-r", tmp_path / "one", "-Tfields", "-evlan.id"]
    assert subprocess.check_output(command).split() == [b"2"] * (len(frames) // 3)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("skip", [0, 5], ids=["whole", "no handshake"])
@pytest.mark.parametrize("how", ["a network for each direction", "routed", "moved"])
def test_one_connection_may_be_on_two(network, skip, how):
    segments, frames = reads().close().segments[skip:], []
    for at, each in enumerate(segments):
        numbers = {"routed": [1, 2], "moved": [1 if at < 30 else 2]}
        for n in numbers.get(how, [1 if each.source == CLIENT else 2]):
            frames.append(NETWORKS[network](each.ethernet(), n))
    result, plain = Commands(frames), Commands(segments)
    assert (gist(result)[0], result.rules) == (gist(plain)[0], plain.rules)


def test_what_is_remembered_has_a_limit(monkeypatch):
    monkeypatch.setattr(paths, "MAX_VIEWS", 100)
    table = paths.Paths()
    for n in range(1000):
        for flags in SYN, ACK:
            assert table.take((n.to_bytes(12), 5, 0, flags, 1, b"", 0), None, b"a")
    assert max(len(table._views), len(table._directions)) == 100
