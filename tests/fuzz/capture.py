"""The capture reader, the analyser, and what `iwarp dissect` prints of their records."""

import contextlib
import gzip
import io
import json
import logging
import struct
from collections import Counter

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from iwarp import capture
from iwarp._cli.dissect import listings, summary
from iwarp._cli.dissect.html import page
from iwarp.capture._net import keys as _keys
from iwarp.capture._rules import UPPER_LAYER
from tests import wire
from tests.capture import packets, storage
from tests.capture import test_port_mapper as mapped
from tests.capture.test_files import LINKS, V4, block, section
from tests.fuzz import hostile
from tests.fuzz.choices import Choices

MAX_LENGTH = 2000
KEY = bytes(range(20))
KEYS = [
    f"1:aes-gcm:{KEY.hex()}",
    "2:null",
    f"3:aes-cbc:{KEY[:16].hex()}",
    f"4:aes-ctr:{KEY.hex()}",
    f"5:chacha20-poly1305:{bytes(36).hex()}",
]
ENDS = [(), (("2001:db8::1", 50000), ("2001:db8::2", 7471))]
TARGETS = [(0x100, 0, 64), (0x200, 2**64 - 65, 64), (7, 0, 0)]


def dissect(data, keys=(), protocol=None):
    """The records, once they have been checked and shown; or None for an unreadable file."""
    try:
        records = list(
            capture.dissect(
                io.BytesIO(data), esp_keys=keys, max_payload=4000, commands=True, protocol=protocol
            )
        )
    except capture.Unreadable:
        return None
    told, ended = set(), set()
    for record in records:
        json.dumps(record.as_dict(), allow_nan=False)
        number = record.id if isinstance(record, capture.Connection) else record.connection
        assert number not in ended, "a record follows its connection's own"
        (ended if isinstance(record, capture.Connection) else told).add(number)
    assert told - {None} <= ended, "a connection has no record of its own"
    show(records)
    return records


def show(records):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        ladder = page.Page("-", payloads=True)
        options = {"several": False, "everything": True, "filters": ""}
        timeline = listings.Timeline(payloads=True, commands=True, **options)
        for view in summary.Summary(several=False), listings.Commands(**options), timeline:
            for record in records:
                view.show("capture", record)
            view.end_of_file(Counter())
        for record in records:
            ladder.show("capture", record)
    assert out.getvalue().replace("\n", "").isprintable(), "a control character is printed"
    assert "<" not in "".join(ladder._data()), "the page's data could end its element"


def check_file(choices):
    dissect(choices.rest(), KEYS)


def check_gzip(choices):
    if not (data := choices.rest()).startswith(b"\x1f\x8b"):
        assert dissect(gzip.compress(data, 1)) == dissect(data), "gzip changes the records"


def check_keys(choices):
    with contextlib.suppress(ValueError):
        assert _keys.parse(choices.rest().decode(errors="replace"))


def check_talk(choices):
    """A connection with sound CRCs, in any wrapping. TCP may cut, lose and repeat it."""
    link, wrapping = choices.pick(list(LINKS.values())), choices.pick(WRAPPINGS)
    pcapng, v6, *_ = choices.flags()
    size = choices.pick([1448, 19, 100, 536])
    mishaps = [choices.take(3).ljust(3) for _ in range(choices.number() % 5)]
    whole = converse(choices, ENDS[v6])
    pieces = [
        each.part(at, at + size) if each.data else each
        for each in whole
        for at in range(0, len(each.data) or 1, size)
    ][:200]
    for kind, where, amount in mishaps:
        befall(pieces, kind % 8, where % len(pieces), amount)
    frames = [link[1](packet) for each in pieces for packet in wrapping(each)]
    for kind, where, amount in mishaps:
        frame = frames[where % len(frames)]
        if kind >= 0xC0:
            frames[where % len(frames)] = hostile.edit(Choices(bytes([amount, kind - 0xBF])), frame)
    if pcapng:
        data = section([link[0] & 0xFFFF], [(0, frame) for frame in frames])
    else:
        snap = 40 + mishaps[0][2] if mishaps and mishaps[0][0] >> 3 == 1 else 1 << 18
        data = packets.pcap(frames, link_type=link[0], snap=snap)
    records = dissect(data, KEYS[:2])
    assert records is not None
    if not mishaps and len(pieces) < 200:
        plain = dissect(packets.pcap(whole))
        if is_certain(records) and is_certain(plain):
            assert messages(records) == messages(plain), "wrapping or cutting changes the messages"


def check_storage(choices):
    """A storage protocol's messages, some of them edited, repeated or left out."""
    protocol, forced = choices.pick(list(STORAGE)), choices.pick([None, *STORAGE])
    snap, unseen = choices.pick([1 << 18, 96, 128, 200]), choices.number()
    link, edited = storage.Link(port=choices.pick([7471, 4420, 20049, 5445, 3260])), False
    for side, segment in STORAGE[protocol]:
        step = choices.number() % 8
        payload = hostile.edit(choices, segment.payload) if step == 1 else segment.payload
        edited |= step in (1, 2, 3)
        for _ in range({2: 0, 3: 2}.get(step, 1)):
            if wire.SEND <= segment.opcode <= wire.SEND_INV:
                link.say(side, payload, segment.stag or None)
            else:
                link.send(side, segment.ulpdu[: -len(segment.payload)] + payload)
            link.wait(choices.pick([0, 0, 0.3]))
        if step == 4:
            link.segments.pop()
    records = dissect(packets.pcap(link.segments[unseen % 32 :], snap=snap), protocol=forced)
    if not edited and forced in (None, protocol):
        rules = {each.rule for each in records if isinstance(each, capture.Finding)}
        assert not rules & UPPER_ERRORS, "what the capture lacks is blamed on a peer"


def storage_messages(talk):
    """Each packet after the startup frames holds one FPDU."""
    for each in talk().segments[5:]:
        yield each.source != packets.CLIENT, wire.segments(each.data)[0]


STORAGE = {name: list(storage_messages(talk)) for name, talk in storage.TALKS.items()}
UPPER_ERRORS = {rule.label for rule in UPPER_LAYER if rule.severity == "error"}


def is_certain(records):
    """Where it has to guess at FPDU boundaries, the analyser rightly takes TCP's as clues."""
    found = [each for each in records if isinstance(each, capture.Connection)]
    lost = {"inferred", "bad-startup", "bad-marker", "bad-crc"}
    return found and all(each.reply and not lost & set(each.findings) for each in found)


def messages(records):
    found = [each for each in records if isinstance(each, capture.Message)]
    return Counter((each.sender, each.op, each.length, each.stag, each.payload) for each in found)


def converse(choices, ends):
    talk, talkers = packets.Talk(*ends), [hostile.Talker(list(TARGETS)) for _ in range(2)]
    unseen, hung_up, private, *_ = choices.flags()
    earlier = []
    if hung_up:
        earlier = packets.Talk(*ends, isn=(9, 9)).raw(0, wire.request()).reset(1).segments
    frames = [hostile.startup_frame(choices, key) for key in (wire.REQUEST_KEY, wire.REPLY_KEY)]
    for side, frame in enumerate(frames) if private else ():
        data = frame[20:] + choices.take(choices.number() % 64)
        frames[side] = wire.startup(frame[:16], frame[16], frame[17], data)
    talk.start(*frames)
    if unseen:
        talk.segments.clear()
    while choices and len(talk.segments) < 30:
        side, step = divmod(choices.number() % 24, 12)
        if step < 8:
            ulpdus = hostile.Talker.KINDS[step](talkers[side], choices)
            talk.send(side, *ulpdus)
            if is_answerable(ulpdus[0]):
                talkers[1 - side].asked.append(wire.Segment(ulpdus[0]))
        elif step == 8:
            talk.raw(side, choices.take(choices.number() % 16 * 4))
        else:
            talk.raw(side, flags=[packets.ACK, packets.FIN | packets.ACK, packets.RST][step - 9])
    return earlier + talk.raw(0).segments


def is_answerable(ulpdu):
    read, atomic = wire.read_request(1, 0, 0, 0), wire.atomic_request(1, 0, 0, 0, 0)
    if (ulpdu[:10], len(ulpdu)) == (read[:10], len(read)):
        return int.from_bytes(ulpdu[30:34]) < 4000
    return (ulpdu[:10], len(ulpdu)) == (atomic[:10], len(atomic))


def befall(pieces, kind, at, amount):
    piece = pieces[at]
    if kind == 0 and len(pieces) > 1:
        del pieces[at]
    elif kind == 1:
        pieces.insert(amount % len(pieces), pieces.pop(at))
    elif kind == 2:
        pieces.insert(amount % len(pieces), piece)
    elif kind == 3:
        pieces.insert(at, piece.but(seq=piece.seq + (amount - 128) ** 5 // 16))
    elif kind == 4:
        pieces[at] = piece.but(ack=piece.ack + (amount - 128) ** 5 // 16)
    elif kind == 5:
        pieces[at] = piece.but(flags=amount)
    elif kind == 6:
        pieces[at] = piece.but(data=hostile.edit(Choices(bytes([amount, 4])), piece.data))


def _ip(segment, protocol, payload, fragment=0):
    return packets.ip(segment.source[0], segment.sink[0], protocol, payload, fragment)


def _padded(payload, next_header):
    padding = bytes(range(1, 1 + -(len(payload) + 2) % 4))
    return payload + padding + bytes([len(padding), next_header])


def bare(segment):
    return [segment.ip()]


def in_gcm(segment):
    head = struct.pack(">II", 1, 1)
    sealed = AESGCM(KEY[:16]).encrypt(KEY[16:] + bytes(8), _padded(segment.tcp(), 6), head)
    return [_ip(segment, 50, head + bytes(8) + sealed)]


def in_udp_tunnel(segment):
    esp = struct.pack(">II", 2, 1) + _padded(segment.ip(), 4) + b"\xff" * 12
    return [_ip(segment, 17, struct.pack(">4H", 4500, 4500, 8 + len(esp), 0) + esp)]


def in_fragments(segment):
    tcp = segment.tcp()
    if ":" in segment.source[0]:
        parts = (1, tcp[:24]), (24, tcp[24:])
        return [_ip(segment, 44, struct.pack(">BxHI", 6, bits, 7) + part) for bits, part in parts]
    return [_ip(segment, 6, tcp[24:], 3), _ip(segment, 6, tcp[:24], 0x2000)]


WRAPPINGS = bare, in_gcm, in_udp_tunnel, in_fragments


def check(data):
    choices, logger = Choices(data), logging.getLogger("scapy.runtime")
    before, logger.disabled = logger.disabled, True
    try:
        choices.pick([check_file, check_gzip, check_keys, check_talk, check_storage])(choices)
    finally:
        logger.disabled = before


def seeds():
    for path in sorted(packets.PCAPS.glob("*.pcap")):
        yield b"\0" + path.read_bytes()[: MAX_LENGTH - 1]
    short = packets.Talk().start().send(0, wire.send(1, b"hello")).close().segments
    frames = [each.ethernet() for each in short]
    rare = block(3, struct.pack("<I", len(frames[0])) + frames[0])
    rare += block(2, struct.pack("<HH4I", 0, 0, 0, 0, len(frames[1]), len(frames[1])) + frames[1])
    rare += block(4, bytes(4)) + block(10, b"KSLT" + bytes(4)) + block(0x80000001, bytes(8))
    for order in "<>":
        yield b"\1" + section([1], [(0, frame) for frame in frames], order)
        yield b"\1" + packets.pcap(short, order=order, nano=True)
    yield b"\0" + section([1, 101], []) + rare
    yield b"\1" + mapped.capture(mapped.accepted(mapped.request()), storage.Link(port=mapped.REAL))
    yield b"\0" + gzip.compress(packets.pcap(V4), mtime=0)
    for spi in range(1, 7):
        esp = struct.pack(">II", spi, 1) + _padded(short[3].tcp(), 6) + bytes(16)
        yield b"\0" + packets.pcap([_ip(short[3], 50, esp)], link_type=101)
    yield b"\2" + "\n".join(KEYS).encode()
    yield b"\2" + f"proto esp spi 0x1 aead rfc4106(gcm(aes)) 0x{KEY.hex()} 128".encode()
    yield b"\2" + f'"IPv4","*","*","0x1","AES-GCM","0x{KEY.hex()}","NULL",""'.encode()
    script = bytes([0, 40, 1, 2, 1, 9, 3, 0, 0, 0, 0, 0, 200, 0, 17, 0, 1, 70])
    script += bytes([4, 0, 0, 8, 0, 1, 2, 3, 4, 0, 17, 0, 0, 14, 0, 0, 0, 230, 1, 2, 0])
    script += bytes([13, 0, 0, 5, 1, 2, 0, 6, 4, 0x11, 1, 0, 0, 0, 10, 22])
    for n in range(16):
        start = bytes([3, n, n // 2, n % 4, n // 4]) + (bytes([1, n, 7, 9]) if n % 2 else b"\0")
        yield start + bytes([n % 3, *[n % 4, 0, 0, n % 5] * 2]) + script
    for n in range(len(STORAGE)):
        yield bytes([4, n])
        yield bytes([4, n, n + 1, n, 0, n, 0, 2, 1, 9, 4, 0, 4, 0, 3, 0, 0, 0, 2])
