"""A model of the storage protocols' messages, written out again with none of iwarp's code."""

import struct

from iwarp import capture
from tests import wire
from tests.capture.packets import CLIENT, SERVER, Result, Talk, pcap, write

HOST, TARGET = 0, 1
BASE = 0x7000  # the offset of every buffer


class Commands(Result):
    def __init__(self, source, **options):
        super().__init__(source, commands=True, **options)
        self.commands = [each for each in self.records if isinstance(each, capture.Command)]
        self.names = [each.name for each in self.commands]

    @property
    def command(self):
        [only] = self.commands
        return only


class Link(Talk):
    """Numbers the messages. The first is in packet 6, and each takes a packet and 1 ms."""

    def __init__(self, private=b"", port=SERVER[1], ord=16, client=CLIENT):
        super().__init__(client, (SERVER[0], port))
        self.start(wire.request(data=wire.block() + private), wire.reply(data=wire.block(16, ord)))
        self.msns, self.reads = [0, 0], 0

    def say(self, side, payload, invalidate=None):
        self.msns[side] += 1
        opcode = wire.SEND if invalidate is None else wire.SEND_INV
        return self.send(side, wire.send(self.msns[side], payload, opcode, stag=invalidate or 0))

    def write(self, stag, data=bytes(512), at=0):
        return self.send(TARGET, *write(stag, BASE + at, data, room=8000))

    def ask(self, stag, length=512, at=0):
        self.reads += 1
        return self.send(TARGET, wire.read_request(self.reads, stag, BASE + at, length))

    def answer(self, data=bytes(512)):
        return self.send(HOST, *write(0x5151, 0x1000, data, 8000, wire.READ_RESPONSE))

    def wait(self, seconds):
        self.time += seconds
        return self

    def read(self, **options):
        return Commands(pcap(self.segments), **options)


# NVMe over Fabrics

NVME_WRITE, NVME_READ = 1, 2


def nvme_link(depth=128, queue=1, **options):
    return Link(struct.pack("<5H22x", 0, queue, depth, depth - 1, 1), **options)


def nvme(id, opcode=NVME_READ, stag=None, length=512, kind=0x4F, nsid=1, data=b"", address=BASE):
    stag = 0x100 + id if stag is None else stag
    sgl = struct.pack("<Q", address) + length.to_bytes(3, "little") + struct.pack("<IB", stag, kind)
    return struct.pack("<BBHI16x", opcode, 0x40, id, nsid) + sgl + bytes(24) + data


def nvme_inline(id, data, length=None):
    return nvme(id, NVME_WRITE, 0, len(data) if length is None else length, 1, data=data, address=0)


def nvme_done(id, status=0):
    return struct.pack("<12xHH", id, status << 1)


def nvme_read(link, id):
    link.say(HOST, nvme(id)).write(0x100 + id)
    return link.say(TARGET, nvme_done(id), 0x100 + id)


# RPC-over-RDMA, and NFS


def words(*numbers):
    return struct.pack(f">{len(numbers)}I", *numbers)


def opaque(data):
    return words(len(data)) + data + bytes(-len(data) % 4)


def rpc(xid, body=b"", credits=8, kind=0, reads=(), writes=(), reply=()):
    """A segment is an STag and a length, after a position in `reads`. `writes` is one chunk."""

    def chunk(segments):
        return words(1, len(segments)) + b"".join(words(*each, 0, BASE) for each in segments)

    lists = b"".join(words(1, *each, 0, BASE) for each in reads) + words(0)
    lists += (chunk(writes) if writes else b"") + words(0) + (chunk(reply) if reply else words(0))
    return words(xid, 1, credits, kind) + lists + body


def call(xid, procedure=0, arguments=b"", version=3, program=100003, credential=None):
    return (
        words(xid, 0, 2, program, version, procedure)
        + (credential or bytes(8))
        + bytes(8)
        + arguments
    )


def reply(xid, results=b"", accepted=0):
    return words(xid, 1, 0, 0, 0, accepted) + results


HANDLE = opaque(b"a handle")
SEQUENCE, PUTFH, GETATTR = words(53) + bytes(32), words(22) + HANDLE, words(9, 2, 0x10, 0)
SEQUENCED = words(53, 0) + bytes(36)


def compound(xid, *operations, **options):
    arguments = opaque(b"tag") + words(1, len(operations)) + b"".join(operations)
    return call(xid, 1, arguments, 4, **options)


def compound_reply(xid, status, *results):
    return reply(xid, words(status) + opaque(b"tag") + words(len(results)) + b"".join(results))


def nfs_talk():
    """Versions 3 and 4.1, with data in Sends and in every kind of chunk."""
    link, data = Link(port=20049), opaque(bytes(100))

    def exchange(xid, asking, answer):
        link.say(HOST, rpc(xid, asking)).say(TARGET, rpc(xid, answer))

    exchange(1, call(1, 3, HANDLE + opaque(b"missing")), reply(1, words(2, 0)))
    exchange(
        2, call(2, 7, HANDLE + words(0, 0, 100, 2) + data), reply(2, words(0, 0, 0, 100, 2, 0, 0))
    )
    attributes = words(1, 1) + bytes(80)
    exchange(
        3,
        call(3, 6, HANDLE + words(0, 0, 512)),
        reply(3, words(0) + attributes + words(100, 1) + data),
    )
    link.say(HOST, rpc(4, call(4, 6, HANDLE + words(0, 0, 512)), writes=[(0x41, 256), (0x42, 256)]))
    link.write(0x41, bytes(256)).write(0x42, bytes(44))
    link.say(
        TARGET, rpc(4, reply(4, words(0, 0, 300, 1, 300)), writes=[(0x41, 256), (0x42, 44)]), 0x42
    )
    done = SEQUENCED, words(22, 0)
    exchange(
        5,
        compound(5, SEQUENCE, PUTFH, words(25) + bytes(28)),
        compound_reply(5, 0, *done, words(25, 0, 1) + data),
    )
    writing = words(38) + bytes(28) + data
    exchange(
        6,
        compound(6, SEQUENCE, PUTFH, writing, GETATTR),
        compound_reply(6, 28, *done, words(38, 28)),
    )
    renaming = words(32), PUTFH, words(29) + opaque(b"old") + opaque(b"newer")
    exchange(7, compound(7, SEQUENCE, PUTFH, *renaming), compound_reply(7, 10008, words(53, 10008)))
    exchange(
        8, compound(8, SEQUENCE, PUTFH, GETATTR), compound_reply(8, 70, SEQUENCED, words(22, 70))
    )
    long = call(9, 12, HANDLE + opaque(b"a long name"))
    link.say(HOST, rpc(9, kind=1, reads=[(0, 0x91, len(long))], reply=[(0x92, 512)]))
    link.ask(0x91, len(long)).answer(long).write(0x92, reply(9, words(13, 0, 0)))
    return link.say(TARGET, rpc(9, kind=1, reply=[(0x92, 36)]), 0x91)


# SMB Direct, and SMB2

SMB_CREATE, SMB_CLOSE, SMB_READ, SMB_WRITE = 5, 6, 8, 9


def smb_link(credits=50):
    link = Link(port=5445).say(HOST, struct.pack("<4H3I", 256, 256, 0, 255, 1364, 8192, 1 << 20))
    sizes = 1 << 20, 1364, 8192, 1 << 20
    return link.say(TARGET, struct.pack("<6H5I", 256, 256, 256, 0, 255, credits, 0, *sizes))


def smbd(data=b"", granted=10, remaining=0):
    header = struct.pack("<4H3I", 255, granted, 0, 0, remaining, 24 if data else 0, len(data))
    return header + (bytes(4) + data if data else b"")


def smb2(command, id, body=bytes(8), status=None, more=False):
    """With a status it is a response, and with `more` another header follows it."""
    flags, next = status is not None, (64 + len(body)) * more
    return (
        struct.pack("<4sHHIHHIIQ32x", b"\xfeSMB", 64, 1, status or 0, command, 1, flags, next, id)
        + body
    )


def smb_io(command, id, stags=(), length=512, data=b""):
    descriptors = b"".join(struct.pack("<QII", BASE, stag, length) for stag in stags)
    channel = struct.pack("<IIHH", 2 * bool(stags), 0, 112 * bool(stags), len(descriptors))
    if command == SMB_READ:
        return smb2(
            command, id, struct.pack("<H2xI28x", 49, length) + channel + descriptors + b"\0"
        )
    start = struct.pack("<HHI24x", 49, 112 * bool(data), len(data))
    return smb2(command, id, start + channel + bytes(4) + descriptors + data)


def smb_done(command, id, data=b"", status=0):
    return smb2(command, id, struct.pack("<HBxI8x", 17, 80, len(data)) + data, status)


def fragments(link, side, message, size):
    for at in range(0, len(message), size):
        link.say(side, smbd(message[at : at + size], remaining=max(0, len(message) - at - size)))
    return link


def smb_talk():
    link = smb_link().say(HOST, smbd(smb_io(SMB_READ, 1, [0x11, 0x12]))).write(0x11).write(0x12)
    link.say(TARGET, smbd(smb_done(SMB_READ, 1)), 0x11)
    link.say(HOST, smbd(smb_io(SMB_WRITE, 2, [0x21]))).ask(0x21).answer()
    link.say(TARGET, smbd(smb_done(SMB_WRITE, 2)), 0x21)
    fragments(link, HOST, smb_io(SMB_WRITE, 3, data=bytes(3000)), 1340)
    link.say(TARGET, smbd(smb2(SMB_WRITE, 3, b"\x09" + bytes(8), 0xC000007F)))
    link.say(HOST, smbd(smb_io(SMB_READ, 4, length=2000)))
    return fragments(link, TARGET, smb_done(SMB_READ, 4, bytes(2000)), 1340)


# iSER, and SCSI


def iser(pdu, write_stag=0, read_stag=0):
    flags = 0x10 | 8 * bool(write_stag) | 4 * bool(read_stag)
    return struct.pack(">B3xIQIQ", flags, write_stag, BASE, read_stag, BASE) + pdu


def iscsi(opcode, tag, rest=b"", data=b"", response=0, status=0):
    start = struct.pack(">4BI8xI", opcode, 0x80, response, status, len(data), tag)
    return (start + rest).ljust(48, b"\0") + data + bytes(-len(data) % 4)


def scsi(tag, opcode=0x28, length=512, data=b"", **stags):
    """Its CmdSN is its tag."""
    return iser(iscsi(1, tag, words(length, tag, 0) + bytes([opcode]), data), **stags)


def scsi_done(tag, most=100, status=0, sense=b"", opcode=0x21, response=0):
    data = struct.pack(">H", len(sense)) + sense if sense else b""
    return iser(iscsi(opcode, tag, words(0, 0, tag + 1, most), data, response, status))


def iser_talk():
    link = Link().say(HOST, scsi(1, read_stag=0x11)).write(0x11).say(TARGET, scsi_done(1), 0x11)
    link.say(HOST, scsi(2, 0x2A, 1024, bytes(256), write_stag=0x21))
    link.say(HOST, iser(iscsi(5, 2, data=bytes(256)))).ask(0x21, at=512).answer()
    link.say(TARGET, scsi_done(2), 0x21).say(HOST, scsi(3, 0, 0))
    return link.say(TARGET, scsi_done(3, status=2, sense=bytes([0x72, 3, 0x11, 4, 0, 0, 0, 0])))


def nvme_talk():
    link = (
        nvme_read(nvme_link(), 1)
        .say(HOST, nvme(2, NVME_WRITE))
        .say(HOST, nvme_inline(3, bytes(512)))
    )
    link.ask(0x102).answer().say(TARGET, nvme_done(3, 0x280))
    return link.say(TARGET, nvme_done(2), 0x102)


TALKS = {"nvme": nvme_talk, "rpc": nfs_talk, "smbd": smb_talk, "iser": iser_talk}
