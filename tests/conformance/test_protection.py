"""What keeps a peer within what it was given (RFC 5042)."""

import mmap

import pytest

import iwarp
from iwarp import rdmap
from tests import wire
from tests.rdmap.harness import established

EVERY = {"remote_read": True, "remote_write": True, "remote_atomic": True}
ACCESSES = {
    "remote_write": lambda stag, offset: wire.write(stag, offset, b"12345678"),
    "remote_read": lambda stag, offset: wire.read_request(1, stag, offset, 8),
    "remote_atomic": lambda stag, offset: wire.atomic_request(1, 0, stag, offset, 1),
}


def outcome(machine, right, stag, offset=0):
    """The code of the Terminate that an access to 8 octets draws, or None."""
    machine.feed(ACCESSES[right](stag, offset))
    return machine.terminate().code if machine.conn.error else None


@pytest.mark.rfc(5042, "6.3.5")
@pytest.mark.rfc(5041, "8.3")
@pytest.mark.rfc(5040, "8.1.1")
@pytest.mark.rfc(7306, "9")
@pytest.mark.parametrize("granted", ACCESSES)
@pytest.mark.parametrize("used", ACCESSES)
def test_no_right_implies_another(granted, used):
    machine = established()
    stag = machine.conn.register(bytearray(8), **{granted: True}).stag
    assert outcome(machine, used, stag) == (None if used == granted else (0, 1, 2))


@pytest.mark.rfc(5042, "6.2.1")
@pytest.mark.rfc(5041, "8.3")
@pytest.mark.rfc(7306, "9")
@pytest.mark.parametrize("right", ACCESSES)
@pytest.mark.parametrize(("start", "length"), [(8, 8), (9, 8), (8, 7)])
def test_a_window_is_exact_to_the_octet(right, start, length):
    machine, memory = established(), bytearray(24)
    window = machine.conn.register(memory, **EVERY).window(start, length, **EVERY)
    code = outcome(machine, right, window.stag, 8)
    if (start, length) == (8, 8):
        machine.output()
        assert (code, any(memory[:8] + memory[16:])) == (None, False)
    else:
        assert (code, any(memory)) == ((right == "remote_write", 1, 1), False)


@pytest.mark.rfc(5042, "6.1.1")
@pytest.mark.rfc(5041, "8.2")
@pytest.mark.rfc(7306, "9")
@pytest.mark.parametrize("right", ACCESSES)
@pytest.mark.parametrize("scope", ["by default", "domain", "stream"])
def test_another_connections_stag_is_useless(right, scope):
    machine, memory = established(), bytearray(8)
    other = rdmap.Connection(pd=machine.conn.pd if scope == "stream" else None)
    stag = (other.pd if scope == "domain" else other).register(memory, **EVERY).stag
    code = (1, 1, 2) if right == "remote_write" else (0, 1, 3)
    assert (outcome(machine, right, stag), any(memory)) == (code, False)


@pytest.mark.rfc(7306, "9")
def test_an_atomic_that_wraps():
    machine = established()
    stag = machine.conn.register(bytearray(8), offset=2**64 - 9, **EVERY).stag
    assert outcome(machine, "remote_atomic", stag, 2**64 - 8) == (0, 1, 4)


@pytest.mark.rfc(5042, "6.2.2")
def test_an_atomic_that_was_waiting_does_not_outlive_its_region():
    machine, memory = established(), bytearray(8)
    with machine.conn.register(memory, remote_atomic=True) as region:
        machine.feed(wire.atomic_request(1, 0, region.stag, 0, 1))
    assert (machine.terminate().code, any(memory)) == ((0, 1, 0), False)


@pytest.mark.rfc(5042, "6.4.3.3")
def test_each_connection_of_a_domain_has_its_own_ird():
    with iwarp.ProtectionDomain() as pd:
        stag = pd.register(b"data", remote_read=True).stag
        greedy, modest = (established(pd=pd, offer={"ird": 2}) for _ in range(2))
        for msn in (1, 2):
            for machine in (greedy, modest):
                machine.feed(wire.read_request(msn, stag, 0, 4))
        greedy.feed(wire.read_request(3, stag, 0, 4))
        assert greedy.terminate().code == (1, 2, 2)
        assert [segment.payload for segment in modest.segments()] == [b"data"] * 2


@pytest.mark.rfc(5042, "7.3")
@pytest.mark.parametrize(
    "expose",
    [
        lambda conn, memory: conn.register(memory, remote_write=True),
        lambda conn, memory: conn.pd.register(memory, remote_atomic=True),
        lambda conn, memory: rdmap.Read(iwarp.RemoteBuffer(1, 0, 8), into=memory),
        lambda conn, memory: rdmap.Receive(into=[memory]),
    ],
    ids=["write", "atomic", "read sink", "receive"],
)
def test_read_only_memory_is_never_opened_to_change(expose):
    for memory in (bytes(8), mmap.mmap(-1, 8, access=mmap.ACCESS_READ)):
        with pytest.raises(TypeError, match="writable"):
            expose(rdmap.Connection(), memory)
