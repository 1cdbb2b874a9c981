"""The operations that the stock tools leave out, each in both directions."""

import random
import zlib

import pytest

import iwarp
from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.witness import digest, exchange, expose, join, noise, pair, region_of

SIZE = 5003  # several FPDUs


def sends(counts):
    return {op: count for op, count in counts.items() if op.startswith("send") and count}


@matrix.transfers("Send with Solicited Event")
def test_solicited_event(siw, role):
    """siw takes the flag, but tells its application nothing of it."""
    data, steps = noise(SIZE), ["await:2", f"send_se:0+{SIZE}", "send:1+7"]
    conn, witness = pair(siw, role, {"region": SIZE, "size": SIZE, "receives": 2, "steps": steps})
    with conn:
        conn.write(data, region_of(conn), timeout=PATIENCE)
        conn.send(data, solicited=True, timeout=PATIENCE)
        conn.send(b"plain", timeout=PATIENCE)
        answers = [conn.recv(PATIENCE) for _ in range(2)]
    assert [(each.data, each.solicited) for each in answers] == [(data, True), (data[1:8], False)]
    assert sends(conn.counters.messages_sent) == {"send_se": 1, "send": 1}
    assert witness.report()["messages"] == digest(data, b"plain")


solicited = pytest.mark.parametrize("solicited", [False, True], ids=["plain", "solicited"])


@matrix.transfers("Send with Invalidate, to siw")
@solicited
def test_we_invalidate(siw, role, solicited):
    """siw does not tell its application the STag, so the proof is a Write that now fails."""
    data = noise(SIZE)
    conn, witness = pair(siw, role, {"region": SIZE, "size": SIZE})
    with conn:
        remote = region_of(conn)
        conn.write(data, remote, timeout=PATIENCE)
        conn.send(data, invalidate=remote, solicited=solicited, timeout=PATIENCE)
        conn.flush(PATIENCE)
        with pytest.raises(iwarp.Terminated) as caught:
            conn.write(b"too late", remote, timeout=PATIENCE)
            conn.recv(PATIENCE)
    error, report = caught.value, witness.report()
    assert (error.sender, error.layer, error.etype, error.code) == ("peer", 1, 1, 0)
    assert (report["messages"], report["region"]) == (digest(data), zlib.crc32(data))


@matrix.transfers("Send with Invalidate, from siw")
@solicited
def test_siw_invalidates(siw, role, solicited):
    data, op = noise(SIZE), "send_se_inv" if solicited else "send_inv"
    memory, steps = bytearray(data), ["read:1", f"{op}:0+{SIZE}", "await:1", "write:1+8"]
    with iwarp.Connection() as conn:
        region = conn.register(memory, remote_read=True, remote_write=True)
        theirs = {"region": SIZE, "steps": steps}
        witness = join(siw, role, conn, theirs, private_data=region.remote.pack())
        message = conn.recv(PATIENCE)
        assert (message.data, message.solicited) == (data, solicited)
        assert (message.invalidated, region.valid) == (region.stag, False)
        with pytest.raises(iwarp.Terminated) as caught:
            conn.send(b"try it now", timeout=PATIENCE)
            conn.recv(PATIENCE)
    error = caught.value
    assert (error.sender, error.layer, error.etype, error.code) == ("local", 1, 1, 0)
    assert memory == data
    assert witness.report()["messages"] == digest(b"try it now")
    assert siw.kernel_log() == ["siw: got TERMINATE. layer 1, type 1, code 0"]


@matrix.transfers("Gather and scatter lists")
def test_gather_lists(siw, role):
    lengths = 1, 1441, 0, 3, 70_001, 2, 4096
    ours = [noise(length, seed) for seed, length in enumerate(lengths)]
    whole = b"".join(ours)
    spans = (60_000, 9001), (5, 1), (4095, 2), (0, 30_000), (100, 1437), (7, 3)  # siw's most
    theirs = b"".join(whole[start : start + length] for start, length in spans)
    pieces = ",".join(f"{start}+{length}" for start, length in spans)
    steps = ["await:1", f"write:{pieces}", f"send:{pieces}"]
    room = {"region": len(whole), "size": len(whole), "steps": steps}

    written = bytearray(len(theirs))
    received = [bytearray(length) for length in (3, 1500, len(theirs) - 1503)]
    read = [bytearray(length) for length in reversed(lengths)]
    with iwarp.Connection(receives="posted") as conn:
        conn.post_recv(received)
        witness = join(siw, role, conn, room, private_data=expose(conn, written))
        conn.write(ours, region_of(conn), timeout=PATIENCE)
        assert conn.read(region_of(conn), read, timeout=PATIENCE) == len(whole)
        conn.send(ours[::-1], timeout=PATIENCE)
        done = conn.cq.wait(PATIENCE)
    assert (done.op, done.length, done.error) == ("recv", len(theirs), None)
    assert digest(b"".join(read), written, b"".join(received)) == digest(whole, theirs, theirs)
    report = witness.report()
    assert report["messages"] == digest(b"".join(ours[::-1]))
    assert report["region"] == zlib.crc32(whole)


@matrix.transfers("A Send, a Write and a Read of 64 MiB, from each side")
def test_64_mib(siw, role):
    siw.widen_link()
    assert exchange(siw, role, 64 << 20).negotiated.crc


@matrix.transfers("5,000 odd-sized Sends back to back, each way, with CRC")
def test_thousands_of_odd_sends(siw, role):
    generator, count, largest = random.Random(0), 5000, 3001
    limits = generator.choices([41, 401, largest], [5, 4, 1], k=count)
    messages = [generator.randbytes(generator.randrange(1, limit + 1, 2)) for limit in limits]
    room = {"receives": count, "size": largest, "steps": [f"await:{count}", "echo"]}
    conn, witness = pair(siw, role, room)
    with conn:
        assert conn.negotiated.crc
        for message in messages:
            conn.send(message, timeout=PATIENCE)
        echoes = [conn.recv(PATIENCE).data for _ in messages]
    assert digest(*echoes) == witness.report()["messages"] == digest(*messages)


@matrix.transfers("Empty Sends")
def test_empty_sends(siw, role):
    conn, witness = pair(siw, role, {"receives": 2, "steps": ["await:2", "send:", "send:0+1"]})
    with conn:
        conn.send(b"", timeout=PATIENCE)
        conn.send(b"x", timeout=PATIENCE)
        assert [conn.recv(PATIENCE).data for _ in range(2)] == [b"", b"\0"]
    assert witness.report()["messages"] == digest(b"", b"x")
