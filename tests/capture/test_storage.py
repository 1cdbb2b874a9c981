"""Commands: what is made of the kernel's traffic, and of a model that breaks each rule."""

import struct
from collections import Counter
from random import Random

import pytest

from iwarp import capture
from iwarp.capture._rules import UPPER_LAYER
from iwarp.capture._ulp import parties
from tests import wire
from tests.capture import mangling
from tests.capture import storage as model
from tests.capture.packets import PCAPS, Result, Talk, pcap, segments
from tests.capture.storage import (
    HOST,
    NVME_WRITE,
    SMB_CLOSE,
    SMB_CREATE,
    SMB_READ,
    TALKS,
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
    words,
)

UPPER = {rule.label for rule in UPPER_LAYER}
CHECK = "CHECK CONDITION, ILLEGAL REQUEST, ASC/ASCQ 24/00"
# The protocol, the commands by name, the octets of the I/O that was asked for, and the failures.
RECORDED = {
    "siw-nvme-host.pcap": (
        "nvme",
        {
            "Connect": 4,
            "Property Get": 4,
            "Property Set": 2,
            "Identify": 6,
            "Set Features": 2,
            "Write": 4,
            "Read": 4,
            "Flush": 1,
        },
        {"Write": 16384, "Read": 16384},
        [],
    ),
    "siw-nvme-target.pcap": (
        "nvme",
        {"Connect": 2, "Property Get": 5, "Property Set": 3, "Identify": 9, "Get Log Page": 1}
        | {"Set Features": 1, "Read": 8, "Write": 4},
        {"Write": 2 * 4096 + 2 * 16384},
        [("Identify", "Invalid Field in Command"), ("Read", "LBA Out of Range")],
    ),
    "siw-nfs.pcap": (
        "rpc",
        dict.fromkeys(["SETCLIENTID", "SETCLIENTID_CONFIRM", "OPEN", "OPEN_CONFIRM", "CLOSE"], 1)
        | {"WRITE": 3, "LOOKUP": 1, "READ": 3, "READDIR": 1},
        {"WRITE": 20001, "READ": 20001},
        [],
    ),
    "siw-iser.pcap": (
        "iser",
        {"Login": 1, "INQUIRY": 5, "TEST UNIT READY": 2, "REPORT LUNS": 1, "READ CAPACITY(16)": 2}
        | {"MODE SENSE(6)": 6, "MODE SENSE(10)": 2, "REPORT SUPPORTED OPERATION CODES": 6}
        | {"READ(10)": 5, "WRITE(10)": 2, "Logout": 1},
        {"WRITE(10)": 2 * 16384},
        [("MODE SENSE(10)", CHECK)] * 2,
    ),
}


def gist(result):
    return [(each.name, each.id, each.status, each.octets, each.stags) for each in result.commands]


def traffic(name):
    return segments(PCAPS / name) if name in RECORDED else TALKS[name]().segments


# Sound traffic


@pytest.mark.parametrize("name", RECORDED)
def test_the_kernels_commands(name):
    protocol, names, octets, failures = RECORDED[name]
    result = Commands(PCAPS / name)
    assert Counter(result.names) == names
    assert {(each.protocol, each.stall) for each in result.commands} == {(protocol, None)}
    assert all(each.latency > 0 and each.status for each in result.commands)
    for kind, total in octets.items():
        assert sum(each.octets for each in result.commands if each.name == kind) == total
    assert [(each.name, each.status) for each in result.commands if each.failed] == failures
    assert result.rules == ["command-failed"] * len(failures)
    owners = {(each.connection, each.packet, each.id) for each in result.commands}
    moving = [each for each in result.messages if each.length]
    assert {(each.connection, each.command_packet, each.command_id) for each in moving} == owners


@pytest.mark.parametrize("name", RECORDED)
def test_unless_asked_for_there_are_none(name):
    plain = Result(PCAPS / name, protocol="nvme")
    assert not plain.findings
    assert not any(isinstance(each, capture.Command) for each in plain.records)
    assert not any("command_id" in each.as_dict() for each in plain.messages)


def test_other_traffic_has_none():
    for path in PCAPS.glob("*.pcap"):
        if path.name not in RECORDED:
            assert Commands(path).records == Result(path).records
    link, random = Link(), Random(1)
    for size in [*range(1, 130), *[16, 20, 32, 64, 76] * 5]:
        link.say(HOST, random.randbytes(size)).say(TARGET, bytes(size))
    assert (link.read().commands, link.read().findings) == ([], [])


@pytest.mark.parametrize(
    ("protocol", "wanted"),
    [
        (
            "nvme",
            [("Read", "Success", 512), ("Write", "Write Fault", 512), ("Write", "Success", 512)],
        ),
        (
            "rpc",
            [
                ("LOOKUP", "NFS3ERR_NOENT", 0),
                ("WRITE", "NFS3_OK", 100),
                ("READ", "NFS3_OK", 100),
                ("READ", "NFS3_OK", 300),
                ("READ", "NFS4_OK", 100),
                ("WRITE", "NFS4ERR_NOSPC", 100),
                ("RENAME", "NFS4ERR_DELAY", 0),
                ("GETATTR", "NFS4ERR_STALE", 0),
                ("REMOVE", "NFS3ERR_ACCES", 68 + 36),
            ],
        ),
        (
            "smbd",
            [
                ("READ", "STATUS_SUCCESS", 1024),
                ("WRITE", "STATUS_SUCCESS", 512),
                ("WRITE", "STATUS_DISK_FULL", 3000),
                ("READ", "STATUS_SUCCESS", 2000),
            ],
        ),
        (
            "iser",
            [
                ("READ(10)", "GOOD", 512),
                ("WRITE(10)", "GOOD", 1024),
                ("TEST UNIT READY", "CHECK CONDITION, MEDIUM ERROR, ASC/ASCQ 11/04", 0),
            ],
        ),
    ],
)
def test_the_models_commands(protocol, wanted):
    result = TALKS[protocol]().read()
    assert [(each.name, each.status, each.octets) for each in result.commands] == wanted
    assert {each.protocol for each in result.commands} == {protocol}
    assert result.rules == ["command-failed"] * sum(each.failed for each in result.commands) != []
    assert [each for each in result.messages if each.command_id is None and each.msn != 1] == []


def test_the_record():
    link = nvme_read(nvme_link(), 7).say(HOST, nvme(8))
    answered, unanswered = link.read().commands
    assert answered.as_dict() == {
        "type": "command",
        **{"connection": 1, "sender": "initiator", "packet": 6, "time": 0.006},
        **{"protocol": "nvme", "name": "Read", "id": 7, "status": "Success", "failed": False},
        **{"latency": 0.002, "octets": 512, "stags": [0x107], "transfers": 1},
        **{"response_packet": 8, "stall": None},
    }
    assert (unanswered.latency, unanswered.status, unanswered.failed) == (None, None, False)
    assert [type(each).__name__ for each in link.read().records[-4:]] == [
        "Command",
        "Message",
        "Command",
        "Connection",
    ]


def test_recognition_and_its_override():
    odd = bytes([0xC1, 0x80]) + nvme(1)[2:]  # a vendor's opcode, with another kind of metadata
    assert Link().say(HOST, odd).read().names == []
    for result in (
        Link(port=4420).say(HOST, odd).read(),
        nvme_link().say(HOST, odd).read(),
        Link().say(HOST, odd).read(protocol="nvme"),
    ):
        assert result.names == ["opcode 0xc1"]
    assert Link(port=4420).say(HOST, b"another program's").read().findings == []
    overridden = nvme_link().say(HOST, rpc(1, call(1))).read(protocol="rpc")
    assert (overridden.names, overridden.findings) == (["NULL"], [])


def test_an_nvme_opcode_depends_on_the_queue():
    log, read = nvme(1, nsid=0xFFFFFFFF), nvme(1)
    assert nvme_link(queue=0).say(HOST, read).read().names == ["Get Log Page"]
    assert [Link().say(HOST, each).read().names for each in (log, read)] == [
        ["Get Log Page"],
        ["Read"],
    ]
    refused = nvme_link().say(HOST, nvme(1, 0x7F, nsid=1)).say(TARGET, nvme_done(1, 0x182))
    assert refused.read().command.status == "Connect Invalid Parameters"


def test_commands_may_share_an_stag():
    link = nvme_link()
    for id in range(3):
        link.say(HOST, nvme(id, stag=9, kind=0x40, address=model.BASE + 512 * id))
    link.write(9, bytes(100), at=1024).write(9, at=0)
    assert [each.octets for each in link.read().commands] == [512, 0, 100]


def test_a_list_of_descriptors_in_a_capsule():
    listed = b"".join(nvme(0, stag=stag, kind=0x40)[24:40] for stag in (1, 2))
    link = nvme_link().say(HOST, nvme(1, stag=0, length=32, kind=0x31, data=listed, address=0))
    result = link.write(1).write(2).say(TARGET, nvme_done(1)).read()
    assert (result.command.stags, result.command.octets, result.findings) == ((1, 2), 1024, [])


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (words(1, 1, 8, 4, 2), "ERR_CHUNK"),
        (rpc(1, reply(1, accepted=1)), "PROG_UNAVAIL"),
        (rpc(1, words(1, 1, 1, 1, 5)), "AUTH_ERROR"),
    ],
)
def test_rpcs_own_failures(answer, status):
    result = Link().say(HOST, rpc(1, call(1))).say(TARGET, answer).read()
    assert (result.command.status, result.rules) == (status, ["command-failed"])


@pytest.mark.parametrize(
    ("service", "wanted"), [(2, ("GETATTR", "NFS4ERR_STALE")), (3, ("COMPOUND", None))]
)
def test_rpcsec_gss(service, wanted):
    credential = words(6) + model.opaque(words(1, 0, 7, service, 0))
    arguments = words(60, 7) + model.compound(1, model.PUTFH, model.GETATTR)[40:]
    link = Link().say(HOST, rpc(1, call(1, 1, arguments, 4, credential=credential)))
    command = link.say(TARGET, rpc(1, reply(1, words(16, 7, 70, 0, 0)))).read().command
    assert (command.name, command.status) == wanted


def test_a_server_calls_back_with_an_xid_that_is_in_use():
    link = Link().say(HOST, rpc(1, call(1))).say(TARGET, rpc(1, call(1, 1, program=0x40000000)))
    result = link.say(HOST, rpc(1, reply(1, words(0)))).say(TARGET, rpc(1, reply(1))).read()
    assert [(each.sender, each.name) for each in result.commands] == [
        ("responder", "CB_COMPOUND"),
        ("initiator", "NULL"),
    ]
    assert not result.findings


@pytest.mark.parametrize("size", [1, 7, 63, 64, 72, 100, 1340])
def test_an_smb_compound_may_be_cut_anywhere(size):
    asking = smb2(SMB_CREATE, 1, more=True) + model.smb_io(SMB_READ, 2, [0x11])
    link = model.fragments(smb_link(500), HOST, asking, size).write(0x11)
    answer = smb2(SMB_CREATE, 1, status=0, more=True) + model.smb_done(SMB_READ, 2)
    result = model.fragments(link, TARGET, answer, size).read()
    assert [(each.name, each.octets) for each in result.commands] == [("CREATE", 0), ("READ", 512)]
    assert {each.response_packet for each in result.commands} == {len(link.segments)}
    assert not result.findings


def test_what_smb_sends_besides_requests_and_responses():
    link = smb_link().say(HOST, smbd(smb2(15, 1))).say(TARGET, smbd(smb2(15, 1, status=0x103)))
    link.say(TARGET, smbd(smb2(18, 2**64 - 1, status=0))).say(HOST, smbd()).say(
        HOST, smbd(smb2(12, 1))
    )
    result = link.say(TARGET, smbd(smb2(15, 1, status=0x10B))).read()
    assert (result.names, result.command.status, result.findings) == (
        ["CHANGE_NOTIFY"],
        "STATUS_NOTIFY_CLEANUP",
        [],
    )


def test_encrypted_smb_is_said_to_be_so():
    result = (
        smb_link()
        .say(HOST, smbd(b"\xfdSMB" + bytes(200)))
        .write(0x11)
        .say(TARGET, smbd(b"\xfdSMB" + bytes(99)))
        .read()
    )
    assert (result.commands, result.rules) == ([], ["encrypted"])


def test_iscsi_pings_rejections_and_aborts():
    ping = model.iser(model.iscsi(0x40, 0xFFFFFFFF))
    link = (
        Link()
        .say(HOST, scsi(1))
        .say(HOST, scsi(2))
        .say(TARGET, scsi_done(0xFFFFFFFE, opcode=0x32))
        .say(HOST, ping)
    )
    link.say(TARGET, model.iser(model.iscsi(0x3F, 0xFFFFFFFF, words(0, 0, 0, 9), scsi(1)[28:], 4)))
    link.say(HOST, model.iser(model.iscsi(0x42, 9))).say(TARGET, scsi_done(9, opcode=0x22))
    result = link.say(HOST, scsi(2)).read()
    assert [each.status for each in result.commands] == [
        "Reject, reason 0x04",
        "Success",
        None,
        None,
    ]
    assert result.rules == ["command-failed"]


# The rules


def reading():
    return nvme_link().say(HOST, nvme(1))


def writing():
    return nvme_link().say(HOST, nvme(1, NVME_WRITE))


def calls(*xids, credits=2):
    link = Link().say(HOST, rpc(1, call(1))).say(TARGET, rpc(1, reply(1), credits))
    for xid in xids:
        link.say(HOST, rpc(xid, call(xid)))
    return link


def queued(count, depth=4):
    link = nvme_link(depth)
    for id in range(count):
        link.say(HOST, nvme(id))
    return link


def closing(link, *ids):
    for id in ids:
        link.say(HOST, smbd(smb2(SMB_CLOSE, id)))
    return link


BROKEN = [
    (
        "outside-buffer",
        "outside the 512 octets at 0x7000 that Read 0x1 of packet 6",
        reading().write(0x101, at=1),
    ),
    ("outside-buffer", "at 0x6fff is outside", reading().write(0x101, b"a", at=-1)),
    ("outside-buffer", "Read Request of 513 octets", writing().ask(0x101, 513)),
    ("outside-buffer", "advertised it to be written", reading().ask(0x101)),
    ("outside-buffer", "advertised it to be read", writing().write(0x101)),
    ("outside-buffer", "no buffer that an open command has advertised", reading().write(0x999)),
    (
        "outside-buffer",
        "outside the 256",
        Link().say(HOST, rpc(1, call(1), writes=[(5, 256)])).write(5),
    ),
    (
        "outside-buffer",
        "outside the 511",
        smb_link().say(HOST, smbd(model.smb_io(SMB_READ, 1, [5], 511))).write(5),
    ),
    ("outside-buffer", "outside the 36", Link().say(HOST, scsi(1, 0x12, 36, read_stag=5)).write(5)),
    (
        "late-transfer",
        "after its response to Read 0x1 of packet 6, in packet 7",
        reading().say(TARGET, nvme_done(1)).write(0x101),
    ),
    (
        "late-transfer",
        "before its Read of packet 7",
        writing().ask(0x101).say(TARGET, nvme_done(1)).answer(),
    ),
    (
        "wrong-invalidation",
        "belongs to Read 0x2 of packet 7",
        reading().say(HOST, nvme(2)).say(TARGET, nvme_done(1), 0x102),
    ),
    (
        "wrong-invalidation",
        "the command advertised none",
        calls(2).say(TARGET, rpc(2, reply(2)), 7),
    ),
    ("wrong-command-id", "Read 0x1 of packet 6, which is still open", reading().say(HOST, nvme(1))),
    ("wrong-command-id", "0x2, which is not open", reading().say(TARGET, nvme_done(2))),
    ("queue-depth-exceeded", "5 commands outstanding on a queue of 4", queued(5)),
    ("credits-exceeded", "3 calls outstanding, and its credits allow 2", calls(2, 3, 4)),
    (
        "credits-exceeded",
        "its credits allow 1",
        Link().say(HOST, rpc(1, call(1))).say(HOST, rpc(2, call(2))),
    ),
    ("credits-exceeded", "the initiator sends without a credit", closing(smb_link(2), 1, 2, 3)),
    (
        "credits-exceeded",
        "CmdSN 2, and the target's MaxCmdSN is 1",
        Link().say(HOST, scsi(1)).say(TARGET, scsi_done(1, 1)).say(HOST, scsi(2)),
    ),
    ("malformed-command", "NVMe-oF message has 63 octets", nvme_link().say(HOST, nvme(1)[:63])),
    ("malformed-command", "has 64 octets, and a response has 16", reading().say(TARGET, nvme(1))),
    (
        "malformed-command",
        "puts 9 octets at offset 0 of a capsule that holds 8",
        nvme_link().say(HOST, model.nvme_inline(1, bytes(8), 9)),
    ),
    ("malformed-command", "has version 2", calls().say(HOST, words(2, 2, 1, 0))),
    (
        "malformed-command",
        "ends inside a header",
        calls().say(HOST, words(2, 1, 1, 0, 0, 1, 0xFFFFFFFF)),
    ),
    ("malformed-command", "where 0 or 1 belongs", calls().say(HOST, words(2, 1, 1, 0, 7))),
    ("malformed-command", "the RPC message in it has 0x3", calls().say(HOST, rpc(2, call(3)))),
    ("malformed-command", "no chunk to hold", calls().say(HOST, rpc(2, kind=1))),
    ("malformed-command", "and has 95 in all", smb_link().say(HOST, smbd(smb2(6, 1))[:-1])),
    (
        "malformed-command",
        "where an SMB2 header should begin",
        smb_link().say(HOST, smbd(bytes(64))),
    ),
    (
        "malformed-command",
        "that NextCommand points to",
        smb_link().say(HOST, smbd(smb2(6, 1, more=True))),
    ),
    (
        "malformed-command",
        "where 9 were due",
        smb_link().say(HOST, smbd(smb2(6, 1), remaining=9)).say(HOST, smbd(b"a")),
    ),
    (
        "malformed-command",
        "unknown iSER opcode 7",
        Link().say(HOST, scsi(1)).say(HOST, b"\x70" + bytes(75)),
    ),
    (
        "malformed-command",
        "its header says 84",
        Link().say(HOST, scsi(1)).say(HOST, scsi(2, data=bytes(8))[:-4]),
    ),
]


@pytest.mark.parametrize(("rule", "text", "link"), BROKEN, ids=[each[1] for each in BROKEN])
def test_each_rule(rule, text, link):
    finding = link.read().finding
    assert (finding.rule, finding.severity, finding.packet) == (rule, "error", len(link.segments))
    assert text in finding.text
    assert not Result(link.segments).findings


@pytest.mark.parametrize(
    "link",
    [
        queued(4),
        calls(2, 3),
        calls(2, 3).say(TARGET, rpc(2, reply(2), credits=1)).say(HOST, rpc(4, call(4))),
        closing(smb_link(2), 1, 2).say(TARGET, smbd(granted=1)).say(HOST, smbd()),
        reading().write(0x101, b"a", at=511).write(0, b"").ask(0, 0).answer(b""),
    ],
)
def test_right_up_to_each_rule(link):
    assert not link.read().findings


def test_a_rule_still_holds_after_a_gap_in_data():
    link = (
        writing().ask(0x101).answer().say(TARGET, nvme_done(1), 0x101).say(HOST, nvme(2)).write(7)
    )
    del link.segments[7]
    assert [rule for rule in link.read().rules if rule in UPPER] == ["outside-buffer"]


def test_an_stag_of_one_command_alone_is_checked_in_mid_connection():
    link = nvme_link()
    for id in range(9):
        nvme_read(link, id)
    link.say(HOST, nvme(9)).write(0x109, at=8).say(TARGET, nvme_done(9), 0x108)
    result = Commands(link.segments[12:])
    assert result.errors == ["outside-buffer", "wrong-invalidation"]


def test_the_table_has_a_limit():
    link = Link()
    for id in range(parties.MAX_OPEN + 10):
        link.say(HOST, nvme(id))
    result = link.say(TARGET, nvme_done(0)).read()
    assert (result.rules, len(result.commands)) == (["command-limit"], parties.MAX_OPEN + 10)
    assert result.records.index(result.commands[9]) < len(result.records) - parties.MAX_OPEN


def test_so_have_its_buffers():
    link = calls(credits=99)
    for xid in range(2, 11):
        link.say(HOST, rpc(xid, call(xid), writes=[(xid << 16 | n, 1) for n in range(2048)]))
    assert link.read().finding.text.startswith(
        "the initiator has more than 4,096 commands or 16,384"
    )


# Captures that lack something


def has_no_false_finding(source, clean):
    """Returns the commands, each of which is one of the clean capture's."""
    result = Commands(source)
    assert {rule for rule in result.rules if rule in UPPER} <= {"command-failed"}
    assert result.rules.count("command-failed") <= clean.rules.count("command-failed")
    for command in result.commands:  # the sense data of a status may have been cut off
        statuses = (each.status for each in clean.commands if each.id == command.id)
        assert any(each.startswith(command.status or "") for each in statuses)
    return result.commands


@pytest.mark.parametrize("name", [*RECORDED, *TALKS])
def test_tcp_changes_nothing(name):
    clean = Commands(traffic(name))
    for mangle in *mangling.HARMLESS, *mangling.STRIPPING:
        result = Commands(mangle(traffic(name), Random(name)))
        assert sorted(gist(result)) == sorted(gist(clean)), mangle.__name__
        assert not result.errors, mangle.__name__


@pytest.mark.parametrize("name", [*RECORDED, *TALKS])
def test_starting_or_stopping_anywhere(name):
    whole, clean = traffic(name), Commands(traffic(name))
    seen = [len(has_no_false_finding(whole[at:], clean)) for at in range(0, len(whole), 2)]
    assert seen[len(seen) // 2] > 0
    for at in range(0, len(whole), 7):
        has_no_false_finding(whole[:at], clean)


@pytest.mark.parametrize("name", [*RECORDED, *TALKS])
def test_losing_packets(name):
    whole, clean, random = traffic(name), Commands(traffic(name)), Random(name)
    for _ in range(40):
        at, size = random.randrange(len(whole)), random.choice([1, 1, 2, 5, 20])
        has_no_false_finding(whole[:at] + whole[at + size :], clean)
        has_no_false_finding([each for each in whole if random.random() > 0.15], clean)


@pytest.mark.parametrize("name", [*RECORDED, *TALKS])
def test_a_short_snap_length(name):
    whole, clean = traffic(name), Commands(traffic(name))
    for snap in range(80, 256, 6):
        has_no_false_finding(pcap(whole, snap=snap), clean)
    seen = has_no_false_finding(pcap(whole, snap=256), clean)
    assert {each.packet for each in seen} == {each.packet for each in clean.commands}


@pytest.mark.parametrize("name", [*RECORDED, *TALKS])
def test_one_direction(name):
    whole, clean = traffic(name), Commands(traffic(name))
    server = whole[0].sink
    asked = has_no_false_finding([each for each in whole if each.sink == server], clean)
    assert [each.latency for each in asked] == [None] * len(clean.commands)
    assert has_no_false_finding([each for each in whole if each.source == server], clean) == []


def test_a_response_is_not_paired_across_a_gap_in_both_directions():
    link = nvme_link()
    for _ in range(3):
        link.say(HOST, model.nvme_inline(1, b"data")).say(TARGET, nvme_done(1)).wait(1)
    del link.segments[6:8]
    assert [each.latency for each in link.read().commands] == [None, 0.001]


def test_any_octets_give_findings_and_no_crash():
    random = Random(1)
    for protocol, talk in TALKS.items():
        sends = [
            each for each in Result(talk().segments, max_payload=9999).messages if each.op[0] == "s"
        ]
        rules = set()
        for _ in range(150):
            link = Link()
            for send in sends:
                data = bytearray(
                    send.payload[: random.choice([9999] * 9 + [random.randrange(1, 120)])]
                )
                data[random.randrange(min(len(data), 140))] = random.choice(
                    [0, 1, 255, random.randrange(256)]
                )
                link.say(send.sender == "responder", bytes(data))
            rules.update(link.read(protocol=protocol).rules)
        assert "malformed-command" in rules


# Private data


@pytest.mark.parametrize(
    ("port", "data", "depths"),
    [
        (7471, struct.pack("<Q", 4096), None),
        (7471, struct.pack("<Q", 64), None),
        (7471, struct.pack(">II", 1, 2), None),
        (7471, struct.pack("<QQ", 16, 7), None),
        (7471, struct.pack(">II", 16, 0) + bytes(48), (16, 0)),
        (5445, struct.pack(">II", 32, 8) + bytes(48), (32, 8)),
        (445, struct.pack("<Q", 4096), (4096, 0)),
        (5445, b"something else", None),
    ],
)
def test_smb_directs_private_data(port, data, depths):
    talk = Talk(server=("192.0.2.2", port)).start(wire.request(0, 1, data), wire.reply(0, 1))
    said = talk.read().connection.request.application
    assert (said and (said["ird"], said["ord"])) == depths


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">16I", 0, 1, *[0] * 14),  # like an RPC-over-RDMA header, with no call after it
        struct.pack(">16I", 0, 1, 16, *[0] * 13),
        struct.pack("<6I", 1, 0, 4096, 24, 0, 0),  # like an SMB Direct fragment, with no data
        struct.pack("<19I", 16, *[0] * 6, 1, *[0] * 11),  # like iSER, with no flag in its PDU
    ],
)
def test_a_programs_own_small_numbers_are_not_taken_for_storage(data):
    talk = Talk(("192.0.2.1", 50000), ("192.0.2.2", 7471)).start()
    talk.send(0, wire.send(1, data), wire.send(2, b"more"))
    assert Result(talk.segments, commands=True).findings == []
