"""SIGKILL, for the process at either end."""

import subprocess
import sys
import zlib

import pytest

import iwarp
from tests.interop import matrix
from tests.interop.guest import PATIENCE
from tests.interop.namespace import TIED
from tests.interop.witness import GREETING, Witness, digest, pair, region_of

KILLED = 128 + 9
ENDINGS = iwarp.Closed, iwarp.ConnectionLost  # siw's kernel closes, or resets if data is unread

VICTIM = f"""
import sys, iwarp
role, host, port = sys.argv[1:]
if role == "initiator":
    conn = iwarp.connect(host, int(port))
else:
    listener = iwarp.listen(host, int(port))
    print("listening", flush=True)
    conn = listener.next_request({PATIENCE}).accept()
conn.send(b"last words")
conn.recv({PATIENCE})
region = iwarp.RemoteBuffer.unpack(conn.negotiated.private_data)
data = b"x" * region.length
conn.write(data, region)
conn.flush({PATIENCE})
print("writing", flush=True)
while True:
    conn.write(data, region)
"""


@matrix.endings("siw's process is killed, idle or in mid-transfer")
@pytest.mark.parametrize("reads", [0, 1000], ids=["idle", "busy"])
def test_siws_process_is_killed(siw, role, reads):
    size, inbox = 16 << 20, bytearray(5)
    theirs = {"region": size, "steps": ["await:1", "echo"]}
    conn, witness = pair(siw, role, theirs, receives="posted")
    with conn:
        conn.post_recv(inbox)
        conn.post_recv(bytearray(5), id="unused")
        conn.send(b"hello", timeout=PATIENCE)
        assert (conn.cq.wait(PATIENCE).error, inbox) == (None, b"hello")
        sink = bytearray(size)
        for number in range(reads):  # far more than it can answer before it dies
            conn.post_read(region_of(conn), sink, id=number)
        siw.run(f"kill -9 {witness.pid}")
        done = {each.id: each for each in (conn.cq.wait(PATIENCE) for _ in range(reads + 1))}
        assert done.keys() == {"unused", *range(reads)}
        assert isinstance(conn.error, ENDINGS)
        statuses = [done[id].status for id in (*range(reads), "unused")]
        answered = statuses.count("done")
        assert statuses == ["done"] * answered + ["flushed"] * (reads + 1 - answered)
        assert answered < reads or not reads
        with pytest.raises(ENDINGS):
            conn.send(b"anyone?", timeout=PATIENCE)
    assert witness.reports(KILLED) == []


@matrix.endings("Our process is killed in mid-transfer")
def test_our_process_is_killed(siw, role):
    theirs = {"region": 1 << 20, "receives": 2, "steps": ["await:1", "echo", "await:2"]}
    if role == "initiator":
        witness = Witness.listen(siw, **theirs)
        address = witness.address
    else:
        address = siw.host, siw.new_port()
    command = [*TIED, sys.executable, "-c", VICTIM, role, *map(str, address)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as victim:
        try:
            if role == "responder":
                assert victim.stdout.readline() == "listening\n"
                theirs["steps"].insert(0, GREETING)
                witness = Witness(siw, "connect", address, theirs)
            assert victim.stdout.readline() == "writing\n"
        finally:
            victim.kill()
    report = witness.report()
    assert (report["end"], report["messages"]) == ("DISCONNECTED", digest(b"last words"))
    assert report["region"] == zlib.crc32(b"x" * theirs["region"])
    assert report["steps"] == len(theirs["steps"]) - 1  # its last receive was flushed
