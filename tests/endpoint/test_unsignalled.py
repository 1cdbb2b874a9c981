"""Unsignalled work is only counted, so a miscount would lose a place or a completion in silence."""

import contextlib
import gc
import random

import pytest

import iwarp
from tests.peer import wait_until

DEPTH, COUNT = 64, 600


def post_one(conn, remote, buffer, kind, **how):
    match kind:
        case "send":
            conn.post_send(buffer, **how)
        case "write":
            conn.post_write(buffer, remote, **how)
        case "read":
            conn.post_read(remote[: len(buffer)], buffer, **how)
        case "list":
            conn.post_write([buffer], remote, **how)
        case "atomic":
            conn.post_fetch_add(remote, 1, **how)


@pytest.mark.parametrize("ending", ["close", "our reset", "their reset"])
def test_every_place_and_buffer_comes_back_however_the_connection_ends(rig, ending):
    chance, cq = random.Random(ending), rig.keep(rig.api.CompletionQueue(depth=DEPTH))
    conn, server = rig.pair({"recv_size": 65536}, cq=cq, send_depth=DEPTH, ord=2)
    rights = {"remote_read": True, "remote_write": True, "remote_atomic": True}
    remote = server.register(bytearray(65536), **rights).remote
    buffers = [bytearray(chance.choice([0, 8, 5000, 65000])) for _ in range(COUNT)]
    signalled, taken = [id for id in range(COUNT) if chance.random() < 0.2], []

    def posted(id, kind):
        with contextlib.suppress(iwarp.QueueFull):
            post_one(conn, remote, buffers[id], kind, id=id, signalled=id in signalled)
            return True
        with contextlib.suppress(iwarp.Timeout):
            taken.extend(cq.wait_many(0.002))
        return False

    for id in range(COUNT):
        kind = chance.choice(["send", "write", "read"] * 10 + ["list", "atomic"])
        while not posted(id, kind):
            pass
    if ending == "their reset":
        server.disconnect(abrupt=True)
        wait_until(lambda: conn.error)
    conn.disconnect(abrupt=ending == "our reset")
    with contextlib.suppress(iwarp.ConnectionLost):
        conn.close()

    taken += cq.poll()
    ids = [each.id for each in taken]
    assert ids == sorted(set(ids))
    assert [each.id for each in taken if each.id in signalled or not each.error] == signalled
    gc.collect()
    for buffer in buffers:
        buffer.append(0)  # it is no longer pinned
    other, _ = rig.against_model(cq=cq)
    for _ in range(DEPTH):
        other.post_send(b"")
    with pytest.raises(iwarp.QueueFull):
        other.post_send(b"")
