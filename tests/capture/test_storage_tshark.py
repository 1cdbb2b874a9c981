"""tshark as a second reader of the upper layers: records and scapy layers, field by field."""

import functools
import re
import subprocess

import pytest
from scapy.sendrecv import sniff

from iwarp import scapy as layers
from iwarp.capture._ulp import nfs, scsi, smb2
from tests.capture import roce, storage
from tests.capture.packets import PCAPS, pcap
from tests.capture.storage import Commands
from tests.programs import require


class Row(dict):
    """Each field's values in one packet, as a list."""

    def one(self, *names):
        return next((self[name][0] for name in names if self[name]), None)


def value(text):
    text = {"True": "1", "False": "0", "7f": "0x7f"}.get(
        text, text
    )  # that opcode is shown as octets
    if re.fullmatch(r"0x[0-9a-f]+|\d+", text):
        return int(text, 16 if text.startswith("0x") else 10)
    return float(text) if re.fullmatch(r"\d+\.\d+", text) else text


def tshark(*arguments):
    command = [require("tshark"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def rows(path, wanted, fields):
    fields = list(dict.fromkeys(["frame.number", "_ws.col.Info", *fields]))
    options = "-n", "-otcp.try_heuristic_first:TRUE", "-Tfields", "-Eaggregator=~", "-Y", wanted
    lines = tshark("-r", path, *options, *(f"-e{name}" for name in fields)).splitlines()
    columns = (
        [[value(each) for each in cell.split("~") if each] for cell in line.split("\t")]
        for line in lines
    )
    return [Row(zip(fields, cells, strict=True)) for cells in columns]


def found(path, *kinds):
    packets = sniff(offline=str(path), session=layers.MPASession)
    return [packet[kind] for packet in packets for kind in kinds if kind in packet]


def letters(name):
    return re.sub("[^a-z0-9]", "", name.lower().replace("&", "and"))


@functools.cache
def names():
    """tshark's name for each value of a field."""
    known = {}
    for line in tshark("-G", "values").splitlines():
        if re.match(r"V\t(nfs|smb2|scsi_sbc|iscsi)\.", line):
            _, field, number, name = line.split("\t")
            known.setdefault(field, {})[int(number, 0)] = name
    return known


def over_roce(path, port, folder, wanted, fields):
    """Each Send with tshark's reading of it."""
    private, sends = roce.read(path)
    (folder / "roce.pcap").write_bytes(roce.carry(private, sends, port))
    read = rows(folder / "roce.pcap", f"({wanted}) && !infiniband.mad", fields)
    return {row.one("frame.number"): (send, row) for send, row in zip(sends, read, strict=True)}


def by_packet(path):
    return {(command.packet, command.id): command for command in Commands(path).commands}


NVME_COMMAND = {
    "opcode": ("nvme.cmd.opc", "nvme.fabrics.cmd.opc"),
    "cid": ("nvme.cmd.cid", "nvme.fabrics.cmd.cid"),
    "nsid": ("nvme.cmd.nsid", "nvme.fabrics.cmd.fctype"),
}
NVME_RESPONSE = {name: f"nvme.cqe.{name}" for name in ("sqhd", "sqid", "cid")}
NVME_RESPONSE |= {"dnr": "nvme.cqe.status.dnr", "more": "nvme.cqe.status.m"}
SGL = [
    f"nvme.cmd.{name}" for name in ("sgl1.addr", "sgl1.len", "sgl1.key", "sgl.type", "sgl.subtype")
]
NVME_PAIRING = (
    "nvme.cmd_pkt",
    "nvme.fabrics.cmd_pkt",
    "nvme.cmd_latency",
    "nvme.fabrics.cmd_latency",
)


@pytest.mark.parametrize("name", ["siw-nvme-host.pcap", "siw-nvme-target.pcap"])
def test_nvme(name, tmp_path):
    fields = [*sum(NVME_COMMAND.values(), ()), *NVME_RESPONSE.values(), *SGL, *NVME_PAIRING]
    fields += "nvme.cqe.status.sc", "nvme.cqe.status.sct"
    read = over_roce(PCAPS / name, 4420, tmp_path, "nvme-rdma", fields)
    commands, headers = (
        by_packet(PCAPS / name),
        found(PCAPS / name, layers.NVMeCommand, layers.NVMeResponse),
    )
    assert 2 * len(commands) == len(read) > 50
    for (send, row), header in zip(read.values(), headers, strict=True):
        if send.side:
            assert all(
                getattr(header, ours) == row.one(theirs) for ours, theirs in NVME_RESPONSE.items()
            )
            assert header.status == row.one("nvme.cqe.status.sct") << 8 | row.one(
                "nvme.cqe.status.sc"
            )
            command = commands[read[row.one(*NVME_PAIRING[:2])][0].packet, header.cid]
            assert (command.response_packet, command.failed) == (send.packet, header.status != 0)
            assert command.latency * 1e3 == pytest.approx(row.one(*NVME_PAIRING[2:]), abs=0.002)
            continue
        command = commands[send.packet, header.cid]
        for ours, theirs in NVME_COMMAND.items():
            assert getattr(header, ours) == row.one(*theirs), ours
        assert (command.id, command.connection) == (header.cid, send.connection)
        assert re.search(rf"\| NVMe(OF)? {command.name}\b", row.one("_ws.col.Info"))
        if row["nvme.cmd.sgl.type"]:
            address, length, key, kind, subtype = map(row.one, SGL)
            assert (header.address, header.length) == (address, length)
            assert (header.stag, header.sgl_type) == (key or 0, kind << 4 | subtype)
            assert command.stags == ((key,) if key else ())
            assert command.octets == (0 if command.failed else length)
        else:  # tshark shows no descriptor for a command that has no data
            assert (header.length, command.octets) == (0, 0)


ISER = {"wsv": "flags.wsv", "rsv": "flags.rsv", "opcode": "flags.opcode"}
ISER |= {"write_stag": "write_stag", "write_offset": "write_base_offset"}
ISER |= {"read_stag": "read_stag", "read_offset": "read_base_offset"}
ISCSI = "opcode initiatortasktag request_frame time scsicommand.expecteddatatransferlength"
ISCSI += " scsiresponse.status scsiresponse.residualcount"
SENSE = "scsi.sns.key", "scsi.sns.asc", "scsi.sns.ascq"


def test_iser(tmp_path):
    path = PCAPS / "siw-iser.pcap"
    fields = [
        *(f"iser.{each}" for each in ISER.values()),
        *(f"iscsi.{each}" for each in ISCSI.split()),
    ]
    read = over_roce(
        path, 3260, tmp_path, "iser", [*fields, *SENSE, "scsi_sbc.opcode", "scsi.spc.opcode"]
    )
    commands = by_packet(path)
    by_tag = {command.id: command for command in commands.values()}
    assert 2 * len(commands) == len(read) > 50
    for (send, row), header in zip(read.values(), found(path, layers.ISER), strict=True):
        assert all(
            getattr(header, ours) == row.one(f"iser.{theirs}") for ours, theirs in ISER.items()
        )
        command, opcode = by_tag[row.one("iscsi.initiatortasktag")], row.one("iscsi.opcode")
        assert send.packet == (command.response_packet if send.side else command.packet)
        if opcode == 0x01:
            assert command.stags == tuple(filter(None, (header.write_stag, header.read_stag)))
            assert command.octets <= row.one("iscsi.scsicommand.expecteddatatransferlength")
            theirs = letters(row.one("_ws.col.Info")).replace("opcodes", "operationcodes")
            assert letters(command.name) in theirs
            if command.name.startswith(("READ(", "WRITE(")):
                assert command.octets == row.one("iscsi.scsicommand.expecteddatatransferlength")
        elif opcode == 0x21:
            status = row.one("iscsi.scsiresponse.status")
            assert command.status.startswith(names()["iscsi.scsiresponse.status"][status].upper())
            assert (command.failed, command.packet) == (
                bool(status),
                read[row.one("iscsi.request_frame")][0].packet,
            )
            assert command.latency == pytest.approx(row.one("iscsi.time"), abs=2e-6)
            if status:
                key, *codes = map(row.one, SENSE)
                assert command.status.endswith(
                    f"{scsi.SENSE_KEYS[key]}, ASC/ASCQ {bytes(codes).hex('/')}"
                )
        else:
            assert row.one("_ws.col.Info").startswith(command.name)


RPC = {"xid": "xid", "vers": "version", "credit": "flow_control", "proc": "msg_type"}
SEGMENT = {"handle": "rdma_handle", "length": "rdma_length", "offset": "rdma_offset"}
NFS = "rpc.xid rpc.msgtyp nfs.procedure_v3 nfs.opcode nfs.status3 nfs.nfsstat4 nfs.count3"
NFS += " nfs.read.data_length nfs.write.data_length"
BOOKKEEPING = {"SEQUENCE", "PUTFH", "PUTROOTFH", "SAVEFH", "GETFH", "GETATTR", "ACCESS"}


def agree_on_rpc(path):
    """Returns the XIDs of the calls, and of the replies, in which tshark could reach NFS."""
    commands = {command.id: command for command in Commands(path).commands}
    fields = [f"rpcordma.{each}" for each in (*RPC.values(), *SEGMENT.values(), "position")]
    transport = rows(path, "rpcordma.xid", fields)
    assert len(transport) == 2 * len(commands)
    for row, header in zip(transport, found(path, layers.RPCoRDMA), strict=True):
        assert all(
            [getattr(header, ours)] == row[f"rpcordma.{theirs}"] for ours, theirs in RPC.items()
        )
        chunks = [*header.writes, *header.reply]
        segments = [*header.reads, *(each for chunk in chunks for each in chunk.segments)]
        for ours, theirs in SEGMENT.items():
            assert [getattr(each, ours) for each in segments] == row[f"rpcordma.{theirs}"]
        assert [each.position for each in header.reads] == row["rpcordma.position"]
        command, packet = commands[header.xid], row.one("frame.number")
        assert packet in (command.packet, command.response_packet)
        if packet == command.packet:
            assert list(command.stags) == row["rpcordma.rdma_handle"]
    calls, replies = set(), set()
    for row in rows(path, "nfs", NFS.split()):
        command = commands[row.one("rpc.xid")]
        (replies if row.one("rpc.msgtyp") else calls).add(command.id)
        if row.one("rpc.msgtyp"):
            field = "nfs.status3" if row["nfs.status3"] else "nfs.nfsstat4"
            assert (command.status, command.failed) == (
                names()[field][row.one(field)],
                row.one(field) > 0,
            )
        elif row["nfs.opcode"]:
            operations = [names()["nfs.opcode"][each] for each in row["nfs.opcode"]]
            chief = [each for each in operations if each not in BOOKKEEPING] or operations[-1:]
            assert command.name.split("+") == list(dict.fromkeys(chief))
        else:
            assert command.name == names()["nfs.procedure_v3"][row.one("nfs.procedure_v3")]
        size = row.one("nfs.read.data_length", "nfs.write.data_length")
        size = row.one("nfs.count3") if row.one("rpc.msgtyp") and row["nfs.count3"] else size
        assert size in (None, command.octets)
    return calls, replies


def test_nfs():
    calls, replies = agree_on_rpc(PCAPS / "siw-nfs.pcap")
    assert len(calls) == len(replies) == 13


def test_the_model_of_nfs_3_and_4_1(tmp_path):
    (tmp_path / "nfs.pcap").write_bytes(pcap(storage.nfs_talk().segments))
    assert agree_on_rpc(tmp_path / "nfs.pcap") == (set(range(1, 10)),) * 2


SMBD = {
    "min_version": "version.min",
    "max_version": "version.max",
    "negotiated_version": "version.negotiated",
    "credits_requested": "credits.requested",
    "credits_granted": "credits.granted",
    "remaining_data_length": "remaining_length",
}
SMBD |= {name: name for name in ("status", "flags", "data_offset", "data_length")}
SMBD |= {f"max_{name}_size": f"max_{name}_size" for name in ("read_write", "receive", "fragmented")}
SMB2 = "msg_id cmd flags.response nt_status time buffer_descriptor.token write_length olb.length"


def agree_on_smb(path):
    """Returns how many of the Sends, and how many responses, tshark could read."""
    kinds = layers.SMBDNegotiateRequest, layers.SMBDNegotiateResponse, layers.SMBDData
    packets = sniff(offline=str(path), session=layers.MPASession)
    headers = {}
    for packet in packets:
        headers.setdefault(float(packet.time), []).extend(
            packet[kind] for kind in kinds if kind in packet
        )
    fields = ["frame.time_epoch", *(f"smb_direct.{each}" for each in SMBD.values())]
    transport = rows(path, "smb_direct", fields)
    for row in transport:
        ours = headers[row.one("frame.time_epoch")]
        for name, theirs in SMBD.items():
            values = [each.fields[name] for each in ours if name in each.fields]
            assert values[:1] == row[f"smb_direct.{theirs}"], name  # of a packet's first FPDU
    commands, responses = {command.id: command for command in Commands(path).commands}, 0
    for row in rows(path, "smb2.msg_id", [f"smb2.{each}" for each in SMB2.split()]):
        for index, id in enumerate(row["smb2.msg_id"]):
            command = commands[id]
            assert command.name == smb2.COMMANDS[row["smb2.cmd"][index]]
            if row["smb2.flags.response"][index]:
                responses += 1
                assert command.status == names()["smb2.nt_status"][row["smb2.nt_status"][index]]
                assert command.response_packet == row.one("frame.number")
                if command.name == "READ" and not command.stags:
                    assert command.octets == row.one("smb2.olb.length")
            else:
                assert list(command.stags) == row["smb2.buffer_descriptor.token"]
                if command.name == "WRITE" and not command.stags:
                    assert command.octets == row.one("smb2.write_length")
    return len(transport), responses


def test_the_model_of_smb_direct(tmp_path):
    (tmp_path / "smb.pcap").write_bytes(pcap(storage.smb_talk().segments))
    assert agree_on_smb(tmp_path / "smb.pcap") == (13, 4)


def test_the_tables_of_names():
    """Where the two differ, tshark has a name of its own, and ours is the specification's."""

    def differences(ours, field, prefix=""):
        theirs = names()[field]
        return {
            name for n, name in ours.items() if letters(prefix + name) != letters(theirs.get(n, ""))
        }

    assert not differences(nfs.PROCEDURES, "nfs.procedure_v3")
    assert differences(nfs.OPERATIONS, "nfs.opcode") == {
        "GETDEVICEINFO",
        "GETDEVICELIST",
        "WANT_DELEGATION",
    }
    for version, field, own in (
        (3, "nfs.status3", set()),
        (4, "nfs.nfsstat4", {"NODEV", "RESTOREFH", "BACK_CHAN_BUSY"}),
    ):
        shared = {
            number: name for number, name in nfs.ERRORS[version].items() if number in names()[field]
        }
        assert len(shared) >= len(names()[field]) - 2
        assert differences(shared, field, f"NFS{version}ERR_") == own
    assert not differences(smb2.STATUSES, "smb2.nt_status")
    assert not differences(scsi.STATUSES, "iscsi.scsiresponse.status")
    assert differences(scsi.COMMANDS, "scsi_sbc.opcode") == {"COMPARE AND WRITE", "MAINTENANCE IN"}
