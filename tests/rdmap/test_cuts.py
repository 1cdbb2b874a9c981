"""What a connection does with a message must not depend on where TCP cuts the stream."""

import pytest

import iwarp
from iwarp import rdmap
from tests import wire
from tests.rdmap.harness import established, responder

pytestmark = pytest.mark.parametrize("together", [True, False], ids=["one read", "two reads"])


def feed_in_two(machine, together, ulpdu, at):
    """Cuts the message into two segments, `at` octets into its payload."""
    size = 14 if ulpdu[0] & 0x80 else 18
    header, payload = ulpdu[:size], ulpdu[size:]
    first = bytes([header[0] & ~0x40]) + header[1:] + payload[:at]
    second = header[:-4] + at.to_bytes(4) + payload[at:]
    for ulpdus in [[first, second]] if together else [[first], [second]]:
        machine.feed(*ulpdus)
    return second


@pytest.mark.parametrize(("at", "error"), [(2, iwarp.ConnectionLost), (4, iwarp.Terminated)])
def test_a_terminate_is_read_from_its_first_segment(together, at, error):
    machine = established()
    feed_in_two(machine, together, wire.terminate("1101c000", b"\0\x20" + wire.write(7, 0)), at)
    assert type(machine.conn.error) is error
    assert "STag" not in str(machine.conn.error)
    assert machine.conn.counters.fpdus_received == 2


@pytest.mark.parametrize("kind", ["read", "atomic"])
def test_a_request_whose_region_goes_is_quoted_by_its_last_segment(together, kind):
    machine = established()
    region = machine.conn.register(bytearray(8), remote_read=True, remote_atomic=True)
    read, atomic = (
        wire.read_request(1, region.stag, 0, 8),
        wire.atomic_request(1, 0, region.stag, 0, 1),
    )
    last = feed_in_two(machine, together, read if kind == "read" else atomic, 21)
    region.close()
    assert machine.terminate().payload[4:24] == len(last).to_bytes(2) + last[:18]


RTRS = {"send": wire.send(1), "write": wire.write(1, 0), "read": wire.read_request(1, 1, 0, 0)}


@pytest.mark.parametrize("rtr", RTRS)
def test_an_rtr_is_one_segment(together, rtr):
    machine = responder(wire.request(data=wire.block(rtr=rtr)))
    feed_in_two(machine, together, RTRS[rtr], 0)
    assert not any(isinstance(event, rdmap.Established) for event in machine.conn.events)
    assert machine.terminate().code == (2, 0, 7)
