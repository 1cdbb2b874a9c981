"""Our defaults connect to the models of cxgb4, irdma and qed, in both roles, and move data."""

from functools import partial

import pytest

import iwarp
from iwarp.mpa import Enhanced, Rtr, StartupFrame
from iwarp.testing import Peer
from tests.testing.adapters import Cxgb4, GaveUp, Irdma, Qed

PATIENCE = 20
MODELS = {
    "cxgb4": Cxgb4,
    "cxgb4-write-rtr": partial(Cxgb4, p2p_type=Rtr.WRITE),
    "cxgb4-revision-1": partial(Cxgb4, mpa_rev=1),
    "irdma": Irdma,
    "qed": Qed,
}
# The revisions of the Requests, and the RTR that we agree
DEFAULTS = {
    "cxgb4": ([2], "read"),
    "cxgb4-write-rtr": ([2], "write"),
    "irdma": ([2], "read"),
    "qed": ([2], "read"),
}


def move_data(conn, serving, memory):
    """Each side Sends, Writes and Reads."""
    with conn:
        theirs = iwarp.RemoteBuffer(0x100, 0, len(memory))
        ours = conn.register(bytearray(b"our own memory"), remote_read=True, remote_write=True)
        conn.send(ours.remote.pack(), timeout=PATIENCE)
        assert conn.recv(PATIENCE).data == b"modelwn memory"
        conn.write(b"iwarp", theirs[2:7], timeout=PATIENCE)
        assert conn.read(theirs, timeout=PATIENCE) == b"..iwarp..."
        conn.send(b"done", timeout=PATIENCE)
    serving.result()


def as_responder(model, server, background, **options):
    memory = bytearray(b"." * 10)
    serving = background(lambda: (model.accept(server), model.serve(memory)))
    conn = iwarp.connect(*server.getsockname(), private_data=b"from iwarp", **options)
    move_data(conn, serving, memory)
    assert (model.told, conn.negotiated.private_data) == (b"from iwarp", b"adapter")
    return conn.negotiated


def as_initiator(model, background, **options):
    memory = bytearray(b"." * 10)
    with iwarp.listen(private_data=b"from iwarp", **options) as listener:
        serving = background(lambda: (model.connect(listener.address), model.serve(memory)))
        conn = listener.next_request(PATIENCE).accept()
        move_data(conn, serving, memory)
    assert (model.told, conn.negotiated.private_data) == (b"from iwarp", b"adapter")
    return conn.negotiated


@pytest.mark.parametrize("name", MODELS)
def test_we_connect_to_it(server, background, name):
    negotiated = as_responder(model := MODELS[name](), server, background)
    assert (model.revisions, negotiated.rtr) == DEFAULTS.get(name, ([2, 1], None))
    assert (negotiated.crc, negotiated.fell_back) == (True, name not in DEFAULTS)


@pytest.mark.parametrize("depths", [(8, 8), (1, 1), (32, 32)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_it_connects_to_us(background, name, depths):
    model = MODELS[name](ird=depths[0], ord=depths[1])
    negotiated = as_initiator(model, background)
    assert (model.revisions, negotiated.rtr) == DEFAULTS.get(name, ([1], None))
    assert model.rtr == (negotiated.rtr or "read")  # in revision 1, a Read that nobody agreed


@pytest.mark.parametrize("model", [Cxgb4, Irdma, Qed])
def test_it_takes_our_revision_1(server, background, model):
    assert as_responder(model(), server, background, revision=1).revision == 1


@pytest.mark.parametrize("model", [Cxgb4, Irdma])
def test_it_falls_back_for_our_revision_1_listener(background, model):
    """RFC 6581 section 10."""
    negotiated = as_initiator(adapter := model(), background, revision=1)
    assert (adapter.revisions, negotiated.revision, adapter.rtr) == ([2, 1], 1, "read")


def test_qed_has_no_fallback():
    with iwarp.listen(revision=1) as listener, pytest.raises(GaveUp, match="reset"):
        Qed().connect(listener.address)


def test_we_fall_back_where_irdma_refuses_client_server(server, background):
    negotiated = as_responder(model := Irdma(), server, background, rtr=None)
    assert (model.revisions, negotiated.fell_back) == ([2, 1], True)


def reply(ird=1, ord=1, kinds=(Rtr.READ,), **fields):
    block = Enhanced(ird=ird, ord=ord, peer_to_peer=bool(kinds), rtr=frozenset(kinds))
    return StartupFrame(reply=True, revision=2, enhanced=block, **fields).pack()


@pytest.mark.parametrize(
    ("model", "answer", "cuts", "why"),
    [
        (Cxgb4, reply(kinds=[Rtr.WRITE, Rtr.READ]), (), "2/0/7"),
        (Cxgb4, reply(kinds=[]), (), "2/0/7"),
        (Cxgb4, reply(ord=0x3FFF), (), "2/0/6"),
        (Cxgb4, reply(private_data=bytes(253)), (), "too much"),
        (Cxgb4, reply() + bytes.fromhex("000ec140" + "00" * 12 + "a30572ab"), (), "behind"),
        (Cxgb4, b"", (), "closed"),
        (Irdma, reply(kinds=[Rtr.SEND]), (), "no Write or Read"),
        (Irdma, reply(ord=9), (), "depths"),
        (Irdma, reply(ird=0), (), "depths"),
        (Irdma, reply(), [10], "in pieces"),
        (Irdma, b"", (), "closed"),
    ],
)
def test_the_models_refuse_what_the_drivers_refuse(server, background, model, answer, cuts, why):
    connecting = background(model().connect, server.getsockname())
    with Peer.accept(server) as peer:
        peer.recv_startup()
        peer.send_startup(answer, cuts=cuts)
        if not answer:  # a FIN, after which they do not fall back
            peer.close()
        with pytest.raises(GaveUp, match=why):
            connecting.result()
