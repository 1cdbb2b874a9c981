"""Captures of other stacks, which cannot ship with the project.

IWARP_CAPTURES names their folder. It holds siw/, public/, awkward/ and expected.json.
"""

import json
import os
from pathlib import Path
from random import Random

import pytest

from tests.capture import mangling
from tests.capture.packets import Result, pcap, segments
from tests.capture.storage import Commands
from tests.capture.test_storage_tshark import agree_on_smb

FOLDER = Path(os.environ.get("IWARP_CAPTURES") or Path(__file__).parents[3] / "shared/captures")
if not FOLDER.is_dir():
    pytest.skip("other stacks' captures are absent: set IWARP_CAPTURES", allow_module_level=True)

EXPECTED = json.loads((FOLDER / "expected.json").read_text())
ESP_KEY = "0x1001:000102030405060708090a0b0c0d0e0f10111213"
SMB_DIRECT = "public/smb-direct-man-in-the-middle-02-reassemble-frames9.pcap"
IN_CLEAR = [name for name in EXPECTED if name != "siw/esp.pcap"]


def read(name, **options):
    return Result(FOLDER / name, **options)


@pytest.mark.parametrize("name", EXPECTED)
def test_as_recorded(name):
    result = read(name, esp_keys=ESP_KEY)
    assert result.ops == EXPECTED[name]
    assert result.errors == ["terminate"] * result.ops.get("terminate", 0)
    assert result.connections
    assert not any(each.cut for each in result.messages)
    if name.startswith("siw"):
        assert not result.findings
    if name.startswith("public/iwarp") and result.ops:
        assert "responder-first" in result.rules


@pytest.mark.parametrize("name", [*IN_CLEAR, "siw/terminates.pcap", "awkward/bad-crc.pcap"])
def test_tcp_changes_nothing(name):
    def gist(result):
        fields = [(each.op, each.length, each.payload) for each in result.messages]
        return sorted(fields, key=repr), sorted(result.timeless), len(result.connections)

    original, wanted = segments(FOLDER / name), gist(read(name, max_payload=1 << 20))
    for mangle in mangling.HARMLESS:
        mangled = mangle(original, Random(name))
        assert gist(Result(mangled, max_payload=1 << 20)) == wanted, mangle.__name__


@pytest.mark.parametrize("name", IN_CLEAR)
@pytest.mark.parametrize("mangle", mangling.STRIPPING)
def test_without_the_handshake(name, mangle):
    result = Result(mangle(segments(FOLDER / name), Random(name)))
    assert result.ops == EXPECTED[name]
    assert result.errors == ["terminate"] * result.ops.get("terminate", 0)
    assert all(each.inferred for each in result.connections)


@pytest.mark.parametrize("name", ["siw/rping-v2-crc-p2p.pcap", "siw/nvmeof.pcap"])
def test_cut_to_128_octets(name):
    result = Result(pcap(segments(FOLDER / name), snap=128))
    assert (result.ops, result.errors) == (EXPECTED[name], [])
    assert all(
        each.cut for each in result.messages if each.length > 64 and "request" not in each.op
    )


def test_siw_terminates():
    result = read("siw/terminates.pcap")
    terminates = [each for each in result.messages if each.op == "terminate"]
    codes = [(each.layer, each.etype, each.code) for each in terminates]
    assert codes == [(2, 0, 2), (1, 1, 0), (1, 2, 3), (0, 1, 0)]
    assert all(each.swapped for each in terminates)
    assert [each.end for each in result.connections] == ["terminated"] * 4 + ["rejected"]
    assert [rule for rule in result.errors if rule != "terminate"] == ["bad-crc", "wrong-msn"]


def test_little_endian_markers():
    result = read("public/iwarp_rdma-read_write_long_run_mrkr.pcap")
    assert set(result.errors) == {"bad-marker"}
    text = next(each.text for each in result.findings if each.rule == "bad-marker")
    assert "little-endian" in text
    assert "drifted" in text


def test_smb_direct():
    result = read(SMB_DIRECT)
    assert sum(each.good_crcs for each in result.connection.totals.values()) == 26
    assert result.rules == ["gap", "inferred"]
    assert "20 octets" in result.findings[0].text
    assert result.connection.request.application.items() >= {"ird": 16, "ord": 0}.items()


def test_nvme():
    asked = [each.request.application for each in read("siw/nvmeof.pcap").connections]
    assert sorted((each["qid"], each["hrqsize"]) for each in asked) == [(0, 32), (1, 128)]


def test_the_awkward_ones():
    short = read("awkward/short-sends.pcap")
    assert ([each.length for each in short.messages], short.findings) == ([0, 4, 12, 16], [])
    request, response = read("awkward/atomic.pcap").messages
    assert (request.atomic, request.data, response.original) == ("fetch_add", 5, 9)
    assert read("awkward/immediate-data.pcap").messages[0].length == 8
    assert "(0/1/0) in a Read of" in read("awkward/terminate-readreq.pcap").finding.text
    bad = read("awkward/bad-crc.pcap").finding
    assert (bad.severity, bad.packet, bad.text.count("0x")) == ("error", 7, 2)
    for name in "split-in-length", "request-split", "no-handshake", "markers-coalesced":
        assert read(f"awkward/{name}.pcap").connection.totals["initiator"].good_crcs == 3


def test_smb_directs_commands():
    result = Commands(FOLDER / SMB_DIRECT)
    assert (len(result.commands), result.rules) == (12, ["gap", "inferred", "command-failed"])
    assert agree_on_smb(FOLDER / SMB_DIRECT) == (24, 12)


def test_the_commands_of_the_kernels_nvme_host_and_target():
    result = Commands(FOLDER / "siw/nvmeof.pcap")
    assert (len(result.commands), result.findings) == (30, [])
    assert [each.name for each in result.commands if each.status != "Success"] == [
        "Asynchronous Event Request"
    ]


@pytest.mark.parametrize(
    "name", [name for name in IN_CLEAR if "nvme" not in name and "smb" not in name]
)
def test_the_others_have_no_commands(name):
    assert Commands(FOLDER / name).records == read(name).records
