import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iwarp.accel import _python
from tests import wire

DATA = random.Random(5041).randbytes(300_000)
phases = st.none() | st.integers(0, 127).map(lambda n: 4 * n) | st.sampled_from([0, 492, 504, 508])


def message(tagged, payload, room, last=True):
    """The ULPDUs of one message. The offsets are near a carry, which the header must take."""
    starts = range(0, len(payload) or 1, room)
    pieces = [(at, payload[at : at + room], last and at == starts[-1]) for at in starts]
    if tagged:
        return [wire.write(7, 2**32 - 300 + at, piece, last=end) for at, piece, end in pieces]
    return [wire.send(9, piece, mo=2**16 - 300 + at, last=end) for at, piece, end in pieces]


def template(tagged, last=True):
    return message(tagged, b"", 1, last)[0]


@pytest.mark.rfc(5044, "4.1", "4.2", "4.3", "4.4")
@pytest.mark.parametrize("vector", wire.vectors("mpa_fpdus"), ids=lambda v: v["name"])
def test_example_fpdus(backend, vector):
    ulpdu, fpdu = bytes.fromhex(vector["ulpdu_hex"]), bytes.fromhex(vector["fpdu_hex"])
    phase = vector["stream_offset"] if vector["markers"] else None
    size = 14 if ulpdu[0] & 0x80 else 18
    header, payload = ulpdu[:size], ulpdu[size:]
    assert wire.fpdu(ulpdu, position=phase) == fpdu  # the model is held to them too
    assert backend.frame(header, payload, 1000, phase, True) == fpdu
    assert backend.frame(b"", ulpdu, 1000, phase, True) == fpdu
    assert backend.scan(fpdu, 0, len(fpdu), phase, True) == (0, len(fpdu), header, len(payload), 1)
    assert backend.gather(fpdu, 0, len(fpdu), phase, len(payload)) == payload


@pytest.mark.rfc(5044, "3", "4.1", "4.3", "4.4")
@pytest.mark.rfc(5041, "5.2")
@given(
    st.booleans(), st.integers(0, 2500), st.integers(30, 1300), phases, st.booleans(), st.booleans()
)
def test_a_message_there_and_back(backend, tagged, size, room, phase, crc, last):
    payload, header = DATA[:size], template(tagged, last)
    ulpdus = message(tagged, payload, room, last)
    stream = wire.stream(ulpdus, crc=crc, position=phase)
    assert backend.frame(header, payload, room, phase, crc) == stream

    data = b"junk" + stream
    assert backend.scan(data, 4, len(data), phase, crc) == (0, len(data), header, size, len(ulpdus))
    skip, out = size // 3, bytearray(b"\xee" * (size // 2 + 2))
    assert backend.place(data, 4, len(data), phase, memoryview(out)[1:-1], skip) == size // 2
    assert out == b"\xee" + payload[skip : skip + size // 2] + b"\xee"


@pytest.mark.parametrize("phase", [None, 0, 260])
@pytest.mark.parametrize("room", [64754, 65521])
def test_large_fpdus(backend, room, phase):
    """The largest has markers whose pointers no longer fit their 16 bits."""
    payload = DATA[:140_001]
    stream = wire.stream(message(True, payload, room), position=phase)
    assert backend.frame(template(True), payload, room, phase, True) == stream
    assert backend.scan(stream, 0, len(stream), phase, True)[::3] == (0, len(payload))
    assert backend.gather(stream, 0, len(stream), phase, len(payload)) == payload


def test_copying_sums_the_same_at_every_length(backend):
    for size in range(0, 1300, 37 if backend is _python else 1):
        payload = memoryview(DATA)[size % 32 : size % 32 + size]
        assert backend.frame(b"", payload, 2000, None, True) == wire.fpdu(bytes(payload))


@pytest.mark.rfc(5044, "6")
@pytest.mark.parametrize("phase", [None, 0, 500])
def test_an_unfinished_fpdu_is_not_reported(backend, phase):
    fpdu = wire.fpdu(wire.send(1, b"abcde"), position=phase)
    assert all(backend.scan(fpdu, 0, stop, phase, True) is None for stop in range(len(fpdu)))


@pytest.mark.parametrize(
    "second",
    [
        wire.write(8, 104, b"efgh"),
        wire.write(7, 105, b"efgh"),
        wire.write(7, 100, b"efgh"),
        wire.write(7, 104, b"efgh", ddp=2),
        wire.tagged(wire.READ_RESPONSE, 7, 104, b"efgh"),
        wire.send(1, b"efgh", mo=104),
        wire.write(7, 104)[:-1],
        b"",
    ],
)
def test_a_run_ends_where_the_message_does_not_go_on(backend, second):
    first = wire.write(7, 100, b"abcd", last=False)
    stream = wire.stream([first, second])
    assert backend.scan(stream, 0, len(stream), None, True) == (0, 24, first[:14], 4, 1)


@pytest.mark.parametrize(
    "ulpdus",
    [
        [wire.write(7, 0, b"abcd"), wire.write(7, 4, b"efgh")],
        [wire.write(7, 2**64 - 4, b"abcd", last=False), wire.write(7, 0, b"efgh")],
        [wire.send(1, b"abcd", mo=2**32 - 4, last=False), wire.send(1, b"efgh", mo=0)],
    ],
    ids=["last flag", "TO wrap", "MO wrap"],
)
def test_a_run_does_not_cross(backend, ulpdus):
    stream = wire.stream(ulpdus)
    assert backend.scan(stream, 0, len(stream), None, True)[3:] == (4, 1)


@pytest.mark.rfc(5044, "4.4")
def test_any_flipped_bit_is_a_crc_fault_after_the_sound_fpdus(backend):
    stream = wire.stream(message(True, DATA[:21], 10), position=480)
    first = len(wire.fpdu(message(True, DATA[:21], 10)[0], position=480))
    for at in range(first + 6, 2 * first):
        bad = bytearray(stream)
        bad[at] ^= 1 << at % 8
        assert backend.scan(bad, 0, len(bad), 480, True)[:2] == (0, first)
        assert backend.scan(bad, first, len(bad), 0, True)[0] == 2


@pytest.mark.rfc(5044, "4.2", "8")
@pytest.mark.parametrize(
    ("marker", "fault"),
    [("00000014", 0), ("ffff0014", 0), ("00000017", 0), ("00000018", 3), ("00001400", 3)],
)
def test_markers_are_checked_but_not_their_reserved_bits(backend, marker, fault):
    """RFC 5044 section 4.2, and erratum 1427"""
    body = bytearray(wire.fpdu(wire.send(2, bytes(24)), position=492)[:-4])
    body[20:24] = bytes.fromhex(marker)
    fpdu = bytes(body) + wire.crc32c(bytes(body)).to_bytes(4, "little")
    assert backend.scan(fpdu, 0, len(fpdu), 492, True)[0] == fault


@pytest.mark.rfc(5044, "4.1")
def test_pad_is_summed_but_not_judged(backend):
    fpdu = wire.fpdu(wire.send(1, b"a"), pad=b"xyz")
    assert backend.scan(fpdu, 0, len(fpdu), None, True)[0] == 0


@pytest.mark.rfc(5044, "4.1")
def test_with_crc_off_its_field_is_not_checked(backend):
    fpdu = wire.fpdu(wire.send(1, b"a"))[:-4] + b"junk"
    assert backend.scan(fpdu, 0, len(fpdu), None, False)[0] == 0


@given(st.data(), phases, st.booleans())
def test_the_twin_reads_damaged_streams_alike(backend, data, phase, crc):
    ulpdus = message(data.draw(st.booleans()), DATA[:700], data.draw(st.integers(20, 300)))
    stream = bytearray(wire.stream(ulpdus, crc=crc, position=phase))
    for at, octet in data.draw(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)))):
        stream[at] = octet
    arguments = stream, 0, data.draw(st.integers(0, len(stream))), phase
    assert backend.scan(*arguments, crc) == _python.scan(*arguments, crc)
    ours, twins = memoryview(bytearray(800)), memoryview(bytearray(800))
    assert backend.place(*arguments, ours, 3) == _python.place(*arguments, twins, 3)
    assert ours == twins


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("frame", (bytes(13), b"", 100, None, True)),
        ("frame", (b"", bytes(101), 100, None, True)),
        ("frame", (bytes(14), b"", 0, None, True)),
        ("frame", (bytes(14), b"", 65522, None, True)),
        ("frame", (bytes(14), b"", 100, 2, True)),
        ("frame", (bytes(14), b"", 100, 512, True)),
        ("scan", (bytes(8), 0, 9, None, True)),
        ("scan", (bytes(8), 5, 4, None, True)),
        ("scan", (bytes(8), -1, 4, None, True)),
        ("place", (bytes(8), 0, 8, None, memoryview(bytearray(8)), -1)),
        ("gather", (wire.fpdu(wire.send(1, b"abcd")), 0, 28, None, 5)),
    ],
)
def test_arguments_that_would_leave_a_buffer_are_refused(backend, function, arguments):
    with pytest.raises(ValueError, match=r"header|room|phase|outside|negative|less"):
        getattr(backend, function)(*arguments)
