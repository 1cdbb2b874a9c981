"""The C framing and CRC against the Python twin, crcmod and tests/wire.py."""

import importlib
from array import array

from iwarp import accel
from iwarp.accel import _python
from tests import wire
from tests.fuzz.choices import Choices, stretched

MAX_LENGTH = 2048
native = importlib.import_module("iwarp.accel._native")
KERNELS = native.kernels()
twins_crc32c = _python.crc32c


def exact(data):
    """A copy with no spare octet after it, as bytes have, so that ASan sees the first overrun."""
    view = memoryview(array("B", [0]) * len(data))
    view[:] = data
    return view


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError:
        return ValueError


def both(name, *arguments):
    ours = outcome(getattr(native, name), *arguments)
    assert ours == outcome(getattr(_python, name), *arguments), f"the twins' {name} differ"
    return ours


def size_of(choices):
    """Mostly small; at times enough for every loop of the kernels, and to release the GIL."""
    scale, size = choices.number(), choices.number(2)
    return size * 3 + size % 3 if scale == 255 else size % 2048


def check_crc(choices, phase, crc):
    value, skew, size = choices.number(4), choices.number() % 64, size_of(choices)
    data = exact(stretched(choices.rest(), skew + size))[skew:]
    assert native.crc32c(data, value) == wire.crc32c(bytes(data), value)
    assert native.crc32c(data[:200], value=value) == twins_crc32c(data[:200], value)


def check_frame(choices, phase, crc):
    header = choices.take(choices.pick([14, 18, 0, 14, 18, 13, 19]))
    room, size = choices.number(2), size_of(choices)
    payload = exact(stretched(choices.rest(), min(size, 40 * room + 1)))
    stream = both("frame", header, payload, room, phase, crc)
    if stream is ValueError:
        return
    if len(stream) < 3000:
        pieces, at = [], 0
        while at < len(stream):
            position = None if phase is None else phase + at
            ulpdu, taken = wire.take_fpdu(stream[at:], crc=crc, position=position)
            pieces.append(ulpdu[len(header) :])
            at += taken
        assert b"".join(pieces) == payload
    read(exact(stream), 0, len(stream), phase, crc, room % 97, len(payload))


def check_octets(choices, phase, crc):
    start, short, skip, room = choices.number() % 8, choices.number(), *sizes(choices)
    data = exact(choices.rest())
    read(data, start, len(data) + 1 - short, phase, crc, skip, room)


def check_fpdus(choices, phase, crc):
    """Sound FPDUs whose headers nearly continue one another, then a little damage."""
    skip, room = sizes(choices)
    damage = [(choices.number(2), choices.number()) for _ in range(choices.number() % 3)]
    short, header, ulpdus = choices.number(), choices.take(choices.pick([14, 18])), []
    while choices and len(ulpdus) < 12:
        last, by_msn, edited, cut, *_ = choices.flags()
        sent = bytearray(header.ljust(14, b"\0"))
        sent[0] |= last << 6
        if edited:
            sent[choices.number() % len(sent)] ^= choices.number()
        payload = stretched(choices.take(3), choices.number(2) % 700)
        ulpdus.append(bytes(sent[: choices.number() % 18] if cut else sent + payload))
        number = int.from_bytes(header) + (1 << 32 if by_msn else len(payload))
        header = (number % 256 ** len(header)).to_bytes(len(header))
    data = exact(wire.stream(ulpdus, crc=crc, position=phase))
    for at, bits in damage if data else ():
        data[at % len(data)] ^= bits
    read(exact(data[: len(data) - short]), 0, None, phase, crc, skip, room)


def sizes(choices):
    return choices.number(2) % 1024, choices.number(2) % 4096


def read(data, start, stop, phase, crc, skip, room):
    stop = len(data) if stop is None else stop
    ours, twins = exact(b"\xee" * room), exact(b"\xee" * room)
    placed = outcome(native.place, data, start, stop, phase, ours, skip)
    assert placed == outcome(_python.place, data, start, stop, phase, twins, skip)
    assert bytes(ours) == bytes(twins)
    both("gather", data, start, stop, phase, room)
    for _ in range(8):
        scanned = both("scan", data, start, stop, phase, crc)
        if scanned in (None, ValueError):
            return
        _, end, _, length, _ = scanned
        assert len(both("gather", data, start, end, phase, length)) == length
        start, phase = end, None if phase is None else (phase + end - start) % 512


def check(data):
    choices = Choices(data)
    kind = choices.pick([check_crc, check_frame, check_octets, check_fpdus])
    crc, markers, *_ = choices.flags()
    phase = choices.number() % 128 * 4
    native.use(choices.pick(KERNELS))
    _python.crc32c = wire.crc32c  # far quicker, and `check_crc` holds the twin's own to it
    try:
        kind(choices, phase if markers else None, crc)
    finally:
        _python.crc32c = twins_crc32c
        native.use(accel.BACKEND.removeprefix("c-") if accel.BACKEND != "python" else KERNELS[0])


def seeds():
    opened = wire.write(7, 2**64 - 600, last=False), wire.send(2**32 - 2, last=False)
    for flags in range(4):
        common = bytes([flags, 125, flags])
        for scale in b"\0", b"\xff":
            yield b"\0" + common + bytes(5) + scale + b"\xc3\x51pattern"
            yield b"\1" + common + b"\0" + opened[0] + b"\x20\x00" + scale + b"\xc3\x51pattern"
        stream = wire.stream([wire.send(1, b"one"), wire.send(2, b"two")])
        yield b"\2" + common + b"\0\1\0\1\0\5" + stream
        for kind, header in enumerate(opened):
            start = b"\3" + common + b"\0\3\x08\0\0\0" + bytes([kind]) + header
            yield start + b"\0abc\1\1" * 3 + b"\1end\0\5"
            yield start + b"\3abc\0\x21" * 4
