"""A peer's Read, Write or atomic belongs to the registration in which it began."""

import pytest

import iwarp
from tests import wire
from tests.endpoint.delivering import HUGE, against_narrow_model
from tests.peer import wait_until

STAG = 0x1234
RIGHTS = {"remote_read": True, "remote_write": True, "remote_atomic": True}


@pytest.fixture(params=["close", "invalidate", "shared", "window", "same buffer"])
def reused(request, rig):
    """A model, a region, and a function that ends it and opens other memory under its STag."""
    conn, peer = against_narrow_model(rig)
    owner = conn.pd if request.param == "shared" else conn
    old = bytearray(b"A" * HUGE)
    new = old if request.param == "same buffer" else bytearray(HUGE)
    region = owner.register(old, stag=STAG, **RIGHTS)
    stag = conn.window(region, 0, HUGE, **RIGHTS).stag if request.param == "window" else STAG

    def replace():
        region.invalidate() if request.param == "invalidate" else region.close()
        new[:] = b"B" * HUGE
        owner.register(new, stag=stag, **RIGHTS)
        return new

    return conn, peer, stag, replace


def arrive(conn, peer, *ulpdus):
    before = conn.counters.fpdus_received
    peer.send(*ulpdus)
    wait_until(lambda: conn.counters.fpdus_received == before + len(ulpdus))


def test_a_read_does_not_go_on_in_the_next_region(reused):
    conn, peer, stag, replace = reused
    arrive(conn, peer, wire.read_request(1, stag, 0, HUGE))
    first = peer.next()
    replace()
    *responses, terminate = first, *peer.until_end()
    assert not any(each.last or each.payload.strip(b"A") for each in responses)
    assert terminate.code == (0, 1, 0)
    with pytest.raises(iwarp.Terminated, match="withdrawn"):
        conn.recv(20)


def test_a_write_does_not_go_on_in_the_next_region(reused):
    conn, peer, stag, replace = reused
    arrive(conn, peer, wire.write(stag, 0, b"first", last=False))
    new = replace()
    peer.send(wire.write(stag, 5, b"second"))
    assert [each.code for each in peer.until_end()] == [(1, 1, 0)]
    assert new[:16] == b"B" * 16


@pytest.mark.parametrize("kind", ["read", "fetch_add", "cmp_swap"])
def test_a_request_that_waits_its_turn_does_not_reach_the_next_region(reused, kind):
    conn, peer, stag, replace = reused
    other = conn.register(bytes(HUGE), remote_read=True).stag
    waiting = {
        "read": wire.read_request(2, stag, 0, 8),
        "fetch_add": wire.atomic_request(2, 0, stag, 0, 1),
        "cmp_swap": wire.atomic_request(2, 2, stag, 0, 1, 2**64 - 1, compare_mask=0),
    }
    arrive(conn, peer, wire.read_request(1, other, 0, HUGE), waiting[kind])
    new = replace()
    *responses, terminate = peer.until_end()
    assert not any(each.payload.strip(b"\0") for each in responses)
    assert (terminate.code, new[:8]) == ((0, 1, 0), b"B" * 8)


def test_a_later_transfer_reaches_the_next_region(reused):
    conn, peer, stag, replace = reused
    arrive(conn, peer, wire.write(stag, 0, b"old", last=False), wire.write(stag, 3, b"old"))
    replace()
    peer.send(wire.write(stag, 0, b"new"), wire.read_request(1, stag, 0, 6))
    assert peer.next().payload == b"newBBB"
