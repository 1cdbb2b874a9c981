"""A Terminate from each side. siw swaps their layer and type; we report what it meant."""

import zlib
from dataclasses import replace

import pytest

import iwarp
from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.witness import Witness, digest, join, noise, pair, region_of

SIZE = 4096


def unknown(remote):
    return replace(remote, stag=remote.stag ^ 0x100)


def far(remote):
    return replace(remote, offset=remote.offset + (1 << 30))


FAULTS = {  # what we do, what siw means, words of our message, and what its kernel logs
    "write-stag": (lambda c, r: c.write(b"x", unknown(r)), (1, 1, 0), "Write to STag", None),
    "write-range": (lambda c, r: c.write(b"x", far(r)), (1, 1, 1), "Write to STag", None),
    "read-stag": (lambda c, r: c.read(unknown(r)), (0, 1, 0), f"Read of {SIZE} octets", None),
    "read-range": (lambda c, r: c.read(far(r)), (0, 1, 1), f"Read of {SIZE} octets", None),
    "long-send": (lambda c, r: c.send(bytes(101)), (1, 2, 2), "too short", None),
    "fetch-add": (lambda c, r: c.fetch_add(r, 1), (0, 2, 6), "opcode", "packet type 10"),
    "cmp-swap": (lambda c, r: c.cmp_swap(r, 0, 1), (0, 2, 6), "opcode", "packet type 10"),
    "immediate": (lambda c, r: c.send_immediate(bytes(8)), (0, 2, 6), "opcode", "packet type 8"),
}


def ending(conn, action=None):
    """The Terminate that ends the connection, from whichever call meets it first."""

    def provoke():
        with conn:
            if action:
                action(conn, region_of(conn))
            conn.recv(PATIENCE)

    with pytest.raises(iwarp.Terminated) as caught:
        provoke()
    assert caught.value.sender == "peer", caught.value
    return caught.value


@matrix.endings("siw's Terminate: STag, range, length, atomics, Immediate Data")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_refused_operation(siw, role, fault):
    action, code, words, logged = FAULTS[fault]
    conn, witness = pair(siw, role, {"receives": 2, "size": 100, "region": SIZE})
    conn.send(b"before", timeout=PATIENCE)
    conn.flush(PATIENCE)
    error = ending(conn, action)
    assert (error.layer, error.etype, error.code) == code
    assert words in str(error)
    report = witness.report()
    assert (report["messages"], report["region"]) == (digest(b"before"), zlib.crc32(bytes(SIZE)))
    assert siw.kernel_log() == ([f"siw: received unknown {logged}"] if logged else [])


WRITE, READ, SEND = "write:0+8", "read:1", "send:0+101"
SIWS_FAULTS = {  # what siw does, to what buffer of ours with what rights, and our Terminate
    "write-stag": (WRITE, unknown, "remote_write", (1, 1, 0)),
    "write-range": (WRITE, far, "remote_write", (1, 1, 1)),
    "write-rights": (WRITE, replace, "remote_read", (0, 1, 2)),
    "read-stag": (READ, unknown, "remote_read", (0, 1, 0)),
    "read-range": (READ, far, "remote_read", (0, 1, 1)),
    "read-rights": (READ, replace, "remote_write", (0, 1, 2)),
    "long-send": (SEND, replace, "remote_read", (1, 2, 5)),
    "invalidate": ("send_inv:0+8", unknown, "remote_read", (0, 1, 9)),
}


@matrix.endings("Our Terminate: STag, range, rights, length, invalidation")
@pytest.mark.parametrize("fault", SIWS_FAULTS)
def test_we_refuse_an_operation(siw, role, fault):
    step, change, right, (layer, etype, code) = SIWS_FAULTS[fault]
    memory = bytearray(noise(SIZE))
    with iwarp.Connection(max_message=100) as conn:
        remote = change(conn.register(memory, **{right: True}).remote)
        theirs = {"region": SIZE, "receives": 2, "steps": ["await:1", "echo", "await:2", step]}
        witness = join(siw, role, conn, theirs, private_data=remote.pack())
        conn.send(b"before", timeout=PATIENCE)
        assert conn.recv(PATIENCE).data == b"before"
        with pytest.raises(iwarp.Terminated) as caught:
            conn.send(b"now", timeout=PATIENCE)
            conn.recv(PATIENCE)
    error, report = caught.value, witness.report()
    assert (error.sender, error.layer, error.etype, error.code) == ("local", layer, etype, code)
    assert (memory, report["region"]) == (noise(SIZE), zlib.crc32(bytes(SIZE)))
    assert siw.kernel_log() == [f"siw: got TERMINATE. layer {etype}, type {layer}, code {code}"]


@matrix.endings("siw's Terminate as its first FPDU", role="initiator")
def test_a_terminate_that_is_siws_first_fpdu_is_ambiguous(siw):
    conn, witness = pair(siw, "initiator", {}, rtr=None)
    error = ending(conn, lambda conn, remote: conn.fetch_add(remote, 1))
    assert {(error.layer, error.etype, error.code), error.alternative} == {(0, 2, 6), (2, 0, 6)}
    assert "ambiguous" in str(error)
    assert witness.report()["region"] == zlib.crc32(bytes(SIZE))
    assert siw.kernel_log() == ["siw: received unknown packet type 10"]


@matrix.endings("siw's Terminate for our Reply: 2/0/6 and 2/0/7", role="responder")
@pytest.mark.parametrize("crc", [True, False], ids=["crc", "no-crc"])
@pytest.mark.parametrize(
    ("parameters", "options", "code"),
    [
        ({"relaxed_ird_negotiation": False}, {"ird": 1}, (2, 0, 6)),
        ({"peer_to_peer": True}, {"rtr": "send"}, (2, 0, 7)),
    ],
    ids=["insufficient-ird", "no-matching-rtr"],
)
def test_a_refused_reply(siw, parameters, options, code, crc):
    siw.configure(**parameters)
    with iwarp.listen(siw.host, crc=crc, **options) as listener:
        witness = Witness.connect(siw, listener, ord=16)
        error = ending(listener.next_request(PATIENCE).accept())
    assert (error.layer, error.etype, error.code, error.alternative) == (*code, None)
    assert witness.report()["end"] == "CONNECT_ERROR"
