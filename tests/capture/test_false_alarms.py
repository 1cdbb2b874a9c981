"""What sound storage peers do that looks like a fault, and the faults that must still show.

The messages are the model's. The kernel's own are in tests/interop/test_healthy_traffic.py.
"""

import struct
from random import Random

import pytest

from tests.capture import storage as model
from tests.capture.storage import (
    BASE,
    HOST,
    NVME_READ,
    NVME_WRITE,
    SMB_READ,
    SMB_WRITE,
    TARGET,
    Link,
    call,
    nvme,
    nvme_done,
    nvme_link,
    reply,
    rpc,
    scsi,
    scsi_done,
    smb2,
    smb_link,
    smbd,
    words,
)

ALL_MEMORY = 9


def still_checked(link):
    """The rules found, after a stray Write that must be one of them."""
    *rules, last = link.write(0x999).read().rules
    assert last == "outside-buffer"
    return rules


# Shared buffers


def sharing(*commands):
    link = nvme_link()
    for id, (opcode, length) in enumerate(commands):
        link.say(HOST, nvme(id, opcode, ALL_MEMORY, length, kind=0x40))
    return link


@pytest.mark.parametrize("seed", range(60))
def test_commands_that_name_one_page_may_be_served_in_any_order(seed):
    random = Random(seed)
    sizes = [1024] if seed % 2 else [512, 1024, 2048]
    commands = [(random.choice([NVME_READ, NVME_WRITE]), random.choice(sizes)) for _ in range(8)]
    link, asked = sharing(*commands), []
    pieces = {id: [*range(0, length, 512)] for id, (_, length) in enumerate(commands)}
    while pieces:
        id = random.choice(list(pieces))
        if asked and random.random() < 0.4:
            link.answer()
            asked.pop(0)
        elif pieces[id] and commands[id][0] == NVME_READ:
            link.write(ALL_MEMORY, at=pieces[id].pop(0))
        elif pieces[id] and len(asked) < 16:
            link.ask(ALL_MEMORY, at=pieces[id].pop(0))
            asked.append(id)
        elif not pieces[id] and id not in asked:
            link.say(TARGET, nvme_done(id))
            del pieces[id]
    result = link.read()
    assert result.errors == []
    moved = {each.id: (each.octets, each.transfers) for each in result.commands}
    assert moved == {id: (length, length // 512) for id, (_, length) in enumerate(commands)}


@pytest.mark.parametrize("opcode", [NVME_READ, NVME_WRITE])
def test_a_command_that_fails_leaves_the_transfer_to_another(opcode):
    link = sharing((opcode, 512), (opcode, 512))
    if opcode == NVME_READ:
        link.write(ALL_MEMORY).say(TARGET, nvme_done(0, 0x80))
    else:
        link.ask(ALL_MEMORY).say(TARGET, nvme_done(0, 0x80)).answer()
    result = link.say(TARGET, nvme_done(1)).read()
    assert ([each.octets for each in result.commands], result.errors) == ([0, 512], [])


def test_a_response_before_any_of_the_data_is_still_late():
    link = sharing((NVME_WRITE, 512), (NVME_WRITE, 512)).ask(ALL_MEMORY).ask(ALL_MEMORY)
    assert link.say(TARGET, nvme_done(1)).answer().answer().read().errors == ["late-transfer"]


# Commands that end without a response


def detaching():
    link = nvme_link(queue=0).say(HOST, nvme(3, 0x0C, 0, 0, kind=0x40))
    return link.say(HOST, nvme(3, 0x7F, 0, 0, kind=0x40, nsid=4))


@pytest.mark.parametrize("statuses", [[0], [0, 0], [0, 0x008], [0x008, 0]], ids=str)
def test_an_event_request_may_be_abandoned_and_then_answered(statuses):
    link = detaching()
    for status in statuses:
        link.say(TARGET, nvme_done(3, status))
    assert [(each.name, each.status) for each in link.read().commands] == [
        ("Asynchronous Event Request", None),
        ("Property Get", "Success"),
    ]
    assert still_checked(link) == []


def test_but_only_once():
    link = detaching()
    for _ in range(3):
        link.say(TARGET, nvme_done(3))
    assert link.read().rules == ["wrong-command-id"]


def test_an_event_request_that_is_aborted_has_not_failed():
    link = nvme_link(queue=0).say(HOST, nvme(3, 0x0C, 0, 0, kind=0x40))
    assert still_checked(link.say(TARGET, nvme_done(3, 0x008))) == []


def test_checks_go_on_after_iscsi_aborts_a_task():
    link = Link().say(HOST, scsi(2)).say(HOST, model.iser(model.iscsi(0x42, 9)))
    link.say(TARGET, scsi_done(9, opcode=0x22)).say(HOST, scsi(2))
    assert still_checked(link) == []
    assert link.say(HOST, scsi(2)).read().rules[-1] == "wrong-command-id"


def test_and_after_it_rejects_a_pdu():
    reject = model.iscsi(0x3F, 0xFFFFFFFF, words(0, 0, 0, 9), scsi(1)[28:], 4)
    link = Link().say(HOST, scsi(1)).say(TARGET, model.iser(reject)).say(TARGET, scsi_done(1))
    assert still_checked(link) == ["command-failed"]


# SMB


def signed_write(channel=2):
    transform = struct.pack("<HHIH6x", 40, 16, channel, 1) + struct.pack("<HH20x", 2, 16)
    fixed = struct.pack("<H30xIIHH4x", 49, 3, 512, 112, 56)
    return smb2(SMB_WRITE, 1, fixed + transform + struct.pack("<QII", BASE, 0x21, 512))


def test_a_signed_write_has_its_buffer_in_the_clear():
    link = smb_link().say(HOST, smbd(signed_write())).ask(0x21).answer()
    link.say(TARGET, smbd(model.smb_done(SMB_WRITE, 1)), 0x21)
    assert (link.read().command.octets, still_checked(link)) == (512, [])


def test_a_signed_reads_signature_is_not_data():
    link = smb_link().say(HOST, smbd(model.smb_io(SMB_READ, 1, [0x11]))).write(0x11)
    body = struct.pack("<HBxI4xI", 17, 80, 40, 1) + bytes(40)
    assert link.say(TARGET, smbd(smb2(SMB_READ, 1, body, 0))).read().command.octets == 512


@pytest.mark.parametrize(
    ("status", "failed"),
    [
        (0x0000010C, False),
        (0x80000005, False),
        (0x80000006, False),
        (0x8000002D, False),
        (0xC0000016, False),
        (0x80000011, True),
        (0x80000013, True),
        (0x80000099, True),
        (0xC0000120, True),  # nobody has cancelled it
    ],
)
def test_which_statuses_are_failures(status, failed):
    link = smb_link().say(HOST, smbd(smb2(17, 1))).say(TARGET, smbd(smb2(17, 1, status=status)))
    assert link.read().command.failed is failed


def with_async_id(message, async_id):
    return message[:16] + bytes([message[16] | 2]) + message[17:32] + async_id + message[40:]


@pytest.mark.parametrize("command", [10, 15], ids=["LOCK", "CHANGE_NOTIFY"])
@pytest.mark.parametrize("cancel", [smb2(12, 2), with_async_id(smb2(12, 0), b"second  ")])
def test_a_command_that_its_client_cancels_has_not_failed(command, cancel):
    link = smb_link()
    for id, async_id in (1, b"first   "), (2, b"second  "):
        link.say(HOST, smbd(smb2(command, id)))
        link.say(TARGET, smbd(with_async_id(smb2(command, id, status=0x103), async_id)))
    link.say(HOST, smbd(cancel))
    for id in 1, 2:
        link.say(TARGET, smbd(smb2(command, id, status=0xC0000120)))
    assert [each.failed for each in link.read().commands] == [True, False]


# iSER


@pytest.mark.parametrize("data_out", [0, 256])
@pytest.mark.parametrize(
    ("reads", "errors"),
    [
        ([(0, 512)], []),  # the buffer leaves out the unsolicited data, as Linux's does
        ([(0, 256), (256, 256)], []),
        ([(512, 512)], []),  # it holds all of the data
        ([(0, 513)], ["outside-buffer"]),
        ([(0, 512), (512, 512)], ["outside-buffer"]),
        ([(512, 513)], ["outside-buffer"]),
    ],
)
def test_unsolicited_data_is_not_read_again(data_out, reads, errors):
    link = Link().say(HOST, scsi(1, 0x2A, 1024, bytes(512 - data_out), write_stag=0x21))
    if data_out:
        link.say(HOST, model.iser(model.iscsi(5, 1, data=bytes(data_out))))
    for at, length in reads:
        link.ask(0x21, length, at)
    assert link.read().errors == errors


@pytest.mark.parametrize(("length", "errors"), [(100, []), (101, ["outside-buffer"])])
def test_a_command_that_writes_and_reads_has_two_lengths(length, errors):
    command = bytearray(scsi(1, 0x53, 512, write_stag=0x21, read_stag=0x11))
    command[32] = 2  # words of additional header
    link = Link().say(HOST, command + struct.pack(">HBxI", 5, 2, 100))
    assert link.write(0x11, bytes(length)).read().errors == errors


# RPC


@pytest.mark.parametrize(
    ("program", "procedure", "code", "wanted"),
    [
        (100227, 1, 0, ("NFSACL GETACL", "NFS3_OK", False)),
        (100227, 2, 10004, ("NFSACL SETACL", "NFS3ERR_NOTSUPP", True)),
        (400122, 1, 5, ("program 400122 version 3 procedure 1", None, False)),
    ],
)
def test_other_programs_than_nfs(program, procedure, code, wanted):
    link = Link().say(HOST, rpc(1, call(1, procedure, model.HANDLE, program=program)))
    command = link.say(TARGET, rpc(1, reply(1, words(code, 0)))).read().command
    assert (command.name, command.status, command.failed) == wanted


# Where checks have to stop, a note says so


def repeated_call():
    link = Link().say(HOST, rpc(1, call(1))).say(HOST, rpc(1, call(1)))
    return link.say(TARGET, rpc(1, reply(1))).say(TARGET, rpc(1, reply(1)))


@pytest.mark.parametrize(
    ("text", "link"),
    [
        ("sends NULL 0x1 of packet 6 again", repeated_call()),
        ("WRITE 0x1 uses an unknown channel", smb_link().say(HOST, smbd(signed_write(7)))),
        ("Read 0x1 cannot all be read", nvme_link().say(HOST, nvme(1, kind=0x20))),
        ("vendor's opcode", Link().say(HOST, scsi(1)).say(HOST, model.iser(model.iscsi(0x1C, 2)))),
        ("not recognised as NVMe-oF", Link().say(HOST, b"hello").say(HOST, nvme(1))),
    ],
)
def test_checks_never_stop_in_silence(text, link):
    finding = link.write(0x999).read().finding
    assert (finding.rule, finding.severity, text in finding.text) == ("unchecked", "note", True)


def in_tree(tree, pdu):
    return pdu[:36] + tree.to_bytes(4, "little") + pdu[40:]


def put_off(request, share_type):
    """The server says that it will answer the request later, and 20 s pass."""
    link = smb_link()
    if share_type:
        link.say(HOST, smbd(smb2(3, 1)))
        link.say(TARGET, smbd(in_tree(5, smb2(3, 1, bytes([16, 0, share_type]) + bytes(13), 0))))
    link.say(HOST, smbd(in_tree(5, request)))
    return link.say(TARGET, smbd(smb2(request[12], 2, status=0x103))).wait(20)


@pytest.mark.parametrize("share_type", [2, None], ids=["pipe", "unknown"])
@pytest.mark.parametrize(
    "request_", [model.smb_io(SMB_READ, 2), smb2(11, 2)], ids=["READ", "IOCTL"]
)
def test_an_smb_pipe_may_be_idle(request_, share_type):
    answered = put_off(request_, share_type).say(TARGET, smbd(model.smb_done(request_[12], 2)))
    for link in answered, put_off(request_, share_type).close():
        assert link.read().findings == []


@pytest.mark.parametrize(("stags", "share_type"), [([], 1), ([0x11], None)])
def test_a_file_that_is_slow_to_read_is_no_pipe(stags, share_type):
    link = put_off(model.smb_io(SMB_READ, 2, stags), share_type)
    link.say(TARGET, smbd(model.smb_done(SMB_READ, 2)))
    assert [(each.rule, each.sender) for each in link.read().findings] == [
        ("long-wait", "responder")
    ]
