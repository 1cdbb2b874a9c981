"""tshark as a second reader of our own traffic, on one FPDU a packet, which it gets right."""

import subprocess

from tests.capture import scenarios
from tests.capture.packets import PCAPS, Result
from tests.programs import require

FIELDS = {
    "packet": "frame.number",
    "ip_sum": "ip.checksum.status",
    "tcp_sum": "tcp.checksum.status",
    "tcp_trouble": "tcp.analysis.flags",
    "revision": "iwarp_mpa.rev",
    "opcode": "iwarp_rdma.opcode",
    "last": "iwarp_ddp.last_flag",
    "ulpdu": "iwarp_mpa.ulpdulength",
    "stag": "iwarp_ddp.stag",
    "offset": "iwarp_ddp.tagged_offset",
    "msn": "iwarp_ddp.msn",
    "read_length": "iwarp_rdma.rdmardsz",
    "source": "iwarp_rdma.srcstag",
    "sink": "iwarp_rdma.sinkstag",
    "layer": "iwarp_rdma.term_layer",
}
# The ports are chance, and may be another protocol's. A payload is not to be guessed at either.
OPTIONS = "tcp.try_heuristic_first:TRUE", "ip.check_checksum:TRUE", "tcp.check_checksum:TRUE"


def tshark(path, *arguments):
    command = [require("tshark"), "-n", "-r", path, *(f"-o{each}" for each in OPTIONS), *arguments]
    command += "--disable-protocol", "rpcordma", "--disable-protocol", "smb_direct"
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def number(text):
    return {"": None, "True": 1, "False": 0}[text] if not text[:1].isdigit() else int(text, 0)


def agree(path):
    lines = tshark(path, "-Tfields", "-Eoccurrence=f", *(f"-e{name}" for name in FIELDS.values()))
    rows = [
        dict(zip(FIELDS, map(number, line.split("\t")), strict=True)) for line in lines.splitlines()
    ]
    assert {(row["ip_sum"], row["tcp_sum"], row["tcp_trouble"]) for row in rows} == {(1, 1, None)}
    result = Result(path)
    frames = [each for c in result.connections for each in (c.first_request, c.request, c.reply)]
    revisions = {each.packet: each.revision for each in frames if each}
    assert {row["packet"]: row["revision"] for row in rows if row["revision"]} == revisions
    ends = {row["packet"]: scenarios.OPS[row["opcode"]] for row in rows if row["last"]}
    assert ends == {each.last_packet: each.op for each in result.messages}
    for message in result.messages:
        first = rows[message.packet - 1]
        assert (first["msn"], first["layer"]) == (message.msn, message.layer)
        if message.op == "read_request":
            theirs = first["read_length"], first["source"], first["sink"]
            assert theirs == (message.length, message.stag, message.sink_stag)
        elif message.msn is None:
            assert (first["stag"], first["offset"]) == (message.stag, message.offset)
    ours = sum(each.length for each in result.messages if each.msn is None)
    assert sum(row["ulpdu"] - 14 for row in rows if row["stag"] is not None) == ours
    tree = tshark(path, "-Oiwarp_mpa")
    good = sum(side.good_crcs for each in result.connections for side in each.totals.values())
    assert (tree.count("Good CRC32"), tree.count("Bad CRC32")) == (good, 0)
    return result


def test_fresh_recordings(tmp_path):
    # With markers, whether tshark goes wrong depends on where a wake-up Write falls.
    names = scenarios.OURS.keys() - {"markers"}
    for name in sorted(names):
        scenarios.OURS[name].record(tmp_path / "all.pcap", 0)
    assert len(agree(tmp_path / "all.pcap").connections) == len(names)


def test_markers():
    assert agree(PCAPS / "self-markers.pcap").connection.markers_out
