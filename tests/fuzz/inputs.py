"""The ways in which a capture arrives: compressed, in tunnels, as Network Monitor's, in pieces."""

import bz2
import io
import lzma

import lz4.frame
import zstandard

from iwarp import capture
from iwarp.capture._net.files import writing
from tests.capture import packets
from tests.capture.test_files import V4, V6
from tests.capture.test_formats import erf, netmon, with_options
from tests.capture.test_tunnels import TUNNELS, UNANNOUNCED, wrapped
from tests.fuzz.capture import dissect
from tests.fuzz.choices import Choices

MAX_LENGTH = 3000
PACKERS = [
    lambda data: lzma.compress(data, preset=0),
    lambda data: bz2.compress(data, 1),
    lz4.frame.compress,
    zstandard.compress,
]
SHORT = [each for each in V4 if len(each.data) < 100]
FRAMES = [(1, each.ethernet(), len(each.ethernet()), each.time, None) for each in V4]


def check_file(choices):
    dissect(choices.rest())


def check_streams(choices):
    cut, first, second = choices.number(), choices.pick(PACKERS), choices.pick(PACKERS)
    data = packets.pcap([])[:4] + choices.rest()
    assert dissect(first(data[:cut]) + second(data[cut:])) == dissect(data), "packing changes it"


def check_frame(choices):
    frame = choices.rest() or b"\0"
    assert dissect(packets.pcap([frame, frame[:-1] or frame])) is not None


def check_merge(choices):
    """Files that the analyser's own writer makes, with each frame in any one of them."""
    files = [[] for _ in range(4)]
    for frame in FRAMES:
        choices.pick(files).append(frame)
    forms = [choices.pick([writing.as_pcap, writing.as_pcapng]) for _ in files]
    pieces = [b"".join(form(each)) for form, each in zip(forms, files, strict=True) if each]
    merged = capture.dissect(map(io.BytesIO, pieces))
    assert list(merged) == packets.Result(V4).records, "merging changes the records"


def check(data):
    choices = Choices(data)
    choices.pick([check_file, check_streams, check_frame, check_merge])(choices)


def seeds():
    frames = [each.ethernet() for each in SHORT]
    for minor in range(4):
        yield b"\0" + netmon(minor, [(1, frame) for frame in frames])
    yield b"\0" + with_options({9: b"\x8a", 13: b"\4", 14: bytes(8)}, frames, flags=b"\2\0\4\0" * 2)
    yield b"\0" + erf()[:600]
    for number, pack in enumerate(PACKERS):
        yield b"\0" + pack(packets.pcap(SHORT)) + b"\x50\x2a\x4d\x18" + bytes(8)
        yield bytes([1, 30, number, number + 1]) + packets.pcap(SHORT)[4:]
    for name in TUNNELS | UNANNOUNCED:
        yield b"\2" + wrapped(name, V6[3:4])[0]
    yield bytes([3, *range(14)])
