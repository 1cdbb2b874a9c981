import pytest

from iwarp import RemoteBuffer

REMOTE = RemoteBuffer(0x01020304, 1000, 100)


def test_packing():
    large = RemoteBuffer(0x01020304, 2**63, 2**40)
    assert large.pack().hex() == "01020304" + "8000000000000000" + "0000010000000000"
    assert RemoteBuffer.unpack(bytearray(large.pack())) == large
    with pytest.raises(ValueError, match="20 octets, not 16"):
        RemoteBuffer.unpack(bytes(16))


@pytest.mark.parametrize(
    ("part", "offset", "length"),
    [
        (slice(None), 1000, 100),
        (slice(10, 30), 1010, 20),
        (slice(100, None), 1100, 0),
        (slice(-8, None), 1092, 8),
        (slice(None, -1), 1000, 99),
    ],
)
def test_slices(part, offset, length):
    assert REMOTE[part] == RemoteBuffer(REMOTE.stag, offset, length)
    assert len(REMOTE[part]) == length


@pytest.mark.parametrize("part", [slice(0, 101), slice(101, None), slice(-101, 5), slice(5, 4)])
def test_a_slice_out_of_range_raises(part):
    with pytest.raises(ValueError, match="out of range"):
        REMOTE[part]


def test_only_plain_slices():
    with pytest.raises(TypeError, match="sliced"):
        REMOTE[3]
    with pytest.raises(ValueError, match="step"):
        REMOTE[::2]


@pytest.mark.parametrize("fields", [(2**32, 0, 0), (-1, 0, 0), (1, 2**64, 0), (1, 2**64 - 4, 5)])
def test_fields_must_fit_the_wire(fields):
    with pytest.raises(ValueError, match=r"must be from|64 bits"):
        RemoteBuffer(*fields)


def test_it_is_true_whatever_its_length():
    assert all([RemoteBuffer(1, 0, 0), RemoteBuffer(1, 0, 2**63)])
