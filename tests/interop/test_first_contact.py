"""siw can miss the FPDUs that follow its Reply, and drops them at a FIN. Users never see that."""

import random

import pytest

import iwarp
from iwarp._cli.ping import rping
from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.witness import Witness, digest

STALL = 10  # nothing that siw has missed is read after this long

CLOSING_PATHS = {  # our options, and siw's IRD
    "write-rtr": ({"rtr": "write"}, 16),
    "read-rtr": ({"rtr": "read"}, 16),
    "no-rtr": ({"rtr": None}, 16),
    "revision-1": ({"revision": 1}, 16),
    "revision-1-ird-0": ({"revision": 1}, 0),
    "ord-0": ({"ord": 0}, 16),
}

# A stock siw misses first FPDUs by chance. One that pauses after its Reply always does.
PAUSE_MS = 30
LONG_PAUSE_MS = 400  # time enough to fill its TCP window to the last octet
RTRS = None, "write", "read"

IN_A_ROW = "200 connections in a row"
BEYOND_THE_WINDOW = "A first flight beyond siw's TCP window"


@matrix.first_contact(IN_A_ROW, role="initiator")
@pytest.mark.parametrize(("pause", "count"), [(0, 200), (PAUSE_MS, 5)], ids=["stock", "paused"])
def test_pings_in_a_row_do_not_stall(siw, pause, count):
    siw.configure(reply_pause_ms=pause)
    port = siw.new_port()
    server = siw.serve(f"stdbuf -oL rping -s -P -v -a {siw.address} -p {port}", port)
    for _ in range(count):
        with iwarp.connect(siw.address, port) as conn:
            next(rping.client_rounds(conn, 64, STALL))
        shown = next(line for line in iter(server.line, None) if "ping data" in line)
        assert shown.endswith(rping.pattern(0, 64)[:-1].decode())


@matrix.first_contact(IN_A_ROW, role="responder")
@pytest.mark.parametrize("peer_to_peer", [False, True], ids=["no-rtr", "rtr"])
def test_200_connections_from_siw_in_a_row(siw, peer_to_peer):
    siw.configure(peer_to_peer=peer_to_peer)
    data = random.Random(0).randbytes(4096)
    with iwarp.listen(siw.host) as listener:
        steps = ["read:1", "disconnect"]
        witness = Witness.connect(siw, listener, connections=200, region=len(data), steps=steps)
        for _ in range(200):
            with iwarp.Connection() as conn:
                source = conn.register(data, remote_read=True)
                conn.accept(listener.next_request(PATIENCE), private_data=source.remote.pack())
                with pytest.raises(iwarp.Closed):
                    conn.recv(STALL)
    ((_, whole),) = digest(data)
    assert [(each["reads"], each["region"]) for each in witness.reports()] == [(1, whole)] * 200


@matrix.first_contact("One Send and a prompt close, many times over", role="initiator")
@pytest.mark.parametrize(("pause", "count"), [(0, 200), (PAUSE_MS, 5)], ids=["stock", "paused"])
@pytest.mark.parametrize("path", CLOSING_PATHS)
def test_a_send_and_a_prompt_close_lose_nothing(siw, path, pause, count):
    options, ird = CLOSING_PATHS[path]
    if path == "ord-0":  # with no Read to prove delivery, each close takes a quarter of a second
        count = min(count, 40)
    siw.configure(reply_pause_ms=pause)
    messages = [b"message %d" % number for number in range(count)]
    witness = Witness.listen(siw, connections=count, ird=ird)
    for message in messages:
        with iwarp.connect(*witness.address, **options) as conn:
            conn.send(message, timeout=STALL)
        # The close ended on siw's answer to a Read, and not by giving up on it.
        assert conn.counters.fpdus_received == (1 if conn.negotiated.ord else 0)
    assert [each["messages"] for each in witness.reports()] == [digest(m) for m in messages]
    refusals = siw.kernel_log()  # of the closing Read, since revision 1 does not tell the IRD
    assert len(refusals) == (0 if ird else count)
    assert all("IRQ exceeded or null" in line for line in refusals)


@matrix.first_contact(BEYOND_THE_WINDOW, role="initiator")
@pytest.mark.parametrize(
    ("rtr", "pause", "count"),
    [("write", 0, 40), (None, 0, 40), *((rtr, LONG_PAUSE_MS, 2) for rtr in RTRS)],
)
def test_a_first_send_beyond_the_window_does_not_stall(siw, rtr, pause, count):
    siw.configure(reply_pause_ms=pause)
    body = random.Random(0).randbytes((1 << 20) - 4)
    messages = [number.to_bytes(4) + body for number in range(count)]
    witness = Witness.listen(siw, connections=len(messages), size=1 << 20)
    for message in messages:
        with iwarp.connect(*witness.address, rtr=rtr) as conn:
            conn.send(message, timeout=STALL)
            conn.flush(STALL)
    assert [each["messages"] for each in witness.reports()] == [digest(m) for m in messages]


@matrix.first_contact(BEYOND_THE_WINDOW, role="initiator")
@pytest.mark.parametrize("rtr", RTRS)
def test_small_sends_beyond_the_window_do_not_stall(siw, rtr):
    siw.configure(reply_pause_ms=LONG_PAUSE_MS)
    messages = [random.Random(number).randbytes(400) for number in range(1000)]
    witness = Witness.listen(siw, receives=len(messages), size=400)
    with iwarp.connect(*witness.address, rtr=rtr) as conn:
        for message in messages:
            conn.send(message, timeout=STALL)
    assert witness.report()["messages"] == digest(*messages)
