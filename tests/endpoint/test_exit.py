"""A program that exits with no close still delivers, or says that it could not."""

import contextlib
import socket
import subprocess

import pytest

from tests import wire
from tests.endpoint.delivering import HUGE, MESSAGES, Program, linux_only, whole
from tests.endpoint.rig import Rig
from tests.peer import Peer

pytestmark = linux_only

# Each program defines what it does, and one of the endings runs that.
PRELUDE = f"""
import asyncio, multiprocessing, socket, sys, iwarp, iwarp.aio
from iwarp._endpoint.queues.cq import RecvStall
RecvStall.TIMEOUT = 0.02
MESSAGES = [bytes([number]) * 10_000 for number in range({len(MESSAGES)})]
options = dict(timeout=float(sys.argv[2]), handshake_timeout=30, max_unread=1)
sock = socket.socket(fileno=int(sys.argv[1]))
"""
INITIATOR = """
async def main():
    conn = await iwarp.aio.connect(sock=sock, rtr=None, **options)
    await conn.send(b"")
    await conn.recv()
    for message in MESSAGES:
        await conn.send(message)
    # more
    print("returned", flush=True)
    return conn
"""
RESPONDER = """
async def main():
    listener = await iwarp.aio.listen(sock=sock, **options)
    request = await listener.next_request()
    conn = await request.accept()
    for message in MESSAGES:
        await conn.send(message)
    print("returned", flush=True)
    return conn
"""
HANDLER = "options['on_event'] = lambda event: None\n"
FORK = "child = multiprocessing.get_context('fork').Process(target={}); child.start(); sock.close()"
ENDINGS = {
    "blocking, kept": "conn = main()",
    "blocking, dropped": "main()",
    "blocking, exception": "sys.excepthook = lambda *error: None; conn = main(); raise KeyError",
    "blocking, child": FORK.format("main"),
    "blocking, child's thread": """
import threading
def late():
    threading.main_thread().join()
    globals()["conn"] = main()
def spawn():
    listener = iwarp.listen()
    globals()["other"] = iwarp.connect(*listener.address, wait=False, on_event=print_nothing)
    listener.next_request().accept().close()
    listener.close()
    threading.Thread(target=late).start()
print_nothing = lambda event: None
"""
    + FORK.format("spawn"),
    "asyncio, kept": "conn = asyncio.run(main())",
    "asyncio, dropped": "async def drop(): await main()\nasyncio.run(drop())",
    "asyncio, stopped": "loop = asyncio.new_event_loop(); conn = loop.run_until_complete(main())",
    "asyncio, child": FORK.format("lambda: asyncio.run(main())"),
    "asyncio, thread": """
import threading
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
conn = asyncio.run_coroutine_threadsafe(main(), loop).result()""",
}
USUAL = ["blocking, kept", "asyncio, kept"]


@pytest.fixture
def start():
    """Runs a program, and gives the model at the narrow end of its socket."""

    def start(role, ending, *, timeout=30, more="", before="", first=""):
        with socket.create_server(("127.0.0.1", 0)) as port, socket.socket() as theirs:
            port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32_768)
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000)
            theirs.connect(port.getsockname())
            peer, main = rig.keep(Peer(port.accept()[0])), role.replace("# more", more)
            if ending.startswith("blocking"):
                main = main.replace("async ", "").replace("await ", "").replace(".aio", "")
            text, fd = first + PRELUDE + before + main + ENDINGS[ending], theirs.fileno()
            child = rig.keep(Program(text, fd, timeout, pass_fds=[fd]))
        if role is INITIATOR:
            peer.startup()
            peer.raw(wire.reply())
            assert peer.next().payload == b""
            peer.send(wire.send(1), wire.send(2, b"never read"))
        else:
            peer.raw(wire.request())
            peer.startup()
        assert child.stdout.readline() == "returned\n", child.result()
        return child, peer

    with contextlib.ExitStack() as stack:
        rig = Rig(None, stack)
        yield start


def stays(child):
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(0.1)
    return child.returncode is None


def received(peer):
    """With a Send first, which would reset a socket that had been closed.

    Once our TCP has it all, the program may exit with that Send unread, which is a reset too.
    """
    segments = []
    peer.send(wire.send(3))
    with contextlib.suppress(EOFError, ConnectionResetError):
        while True:
            segments.append(peer.next())
    return whole(segments)


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_exit_waits_for_a_peer_that_is_slow_to_read(start, ending):
    child, peer = start(INITIATOR, ending)
    assert stays(child)
    assert received(peer) == MESSAGES
    assert child.result() == (int("exception" in ending), "", "")


@pytest.mark.parametrize("ending", [*USUAL, "asyncio, stopped"])
def test_a_handler_adds_nothing_to_standard_error(start, ending):
    child, peer = start(INITIATOR, ending, before=HANDLER)
    assert stays(child)
    peer.sock.shutdown(socket.SHUT_WR)
    assert whole(peer.until_end()) == MESSAGES
    assert child.result() == (0, "", "")


@pytest.mark.parametrize("ending", [*USUAL, "asyncio, dropped", "asyncio, stopped"])
def test_an_exit_waits_for_a_late_rtr(start, ending):
    child, peer = start(RESPONDER, ending)
    assert stays(child)
    peer.send(wire.write(1, 0))
    assert whole(peer.until_end()) == MESSAGES
    assert child.result() == (0, "", "")


@pytest.mark.parametrize("ending", USUAL)
def test_an_exit_finishes_a_stalled_send(start, ending):
    child, peer = start(INITIATOR, ending, more=f"await conn.send(bytes({HUGE}))")
    assert stays(child)
    assert received(peer) == [*MESSAGES, bytes(HUGE)]
    assert child.result() == (0, "", "")


@pytest.mark.parametrize("ending", USUAL)
@pytest.mark.parametrize("call", ["close(0)", f"send(bytes({HUGE}), timeout=0.05)"])
def test_an_exit_after_a_timeout_still_delivers(start, ending, call):
    more = f"try: await conn.{call}\n    except iwarp.Timeout: pass"
    child, peer = start(INITIATOR, ending, more=more)
    assert stays(child)
    assert received(peer) == MESSAGES
    assert child.result() == (0, "", "")


def one_line(child):
    status, _, errors = child.result()
    [line] = errors.splitlines()
    assert status == 0
    assert line.startswith("iwarp: at exit, not all may have reached 127.0.0.1:")
    return line


@pytest.mark.parametrize("ending", [*USUAL, "blocking, child"])
def test_the_wait_is_bounded_by_the_timeout(start, ending):
    child, _ = start(INITIATOR, ending, timeout=0.5)
    assert one_line(child).endswith("octets after 0.5 s")


@pytest.mark.parametrize("ending", USUAL)
@pytest.mark.parametrize("role", [INITIATOR, RESPONDER], ids=["initiator", "responder"])
def test_a_peer_that_dies_meanwhile_is_reported(start, role, ending):
    child, peer = start(role, ending)
    assert stays(child)
    peer.reset()
    assert "reset" in one_line(child)


@pytest.mark.parametrize("ending", USUAL)
def test_an_exit_does_not_wait_for_a_peer_that_has_it_all(start, ending):
    child, peer = start(INITIATOR, ending, timeout=600)
    segments = []
    while len(whole(segments)) < len(MESSAGES):
        segments.append(peer.next())
    assert child.result() == (0, "", "")  # though the model has not closed


def test_a_forked_childs_exit_leaves_its_parents_delivery_alone(start):
    more = "import os; os.fork() or sys.exit(); os.wait()"
    quiet = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)\n"
    child, peer = start(INITIATOR, "blocking, kept", more=more, before=quiet)
    assert stays(child)
    assert received(peer) == MESSAGES
    assert child.result() == (0, "", "")


@pytest.mark.parametrize("before", ["", "import multiprocessing.util\n"], ids=["plain", "util"])
def test_an_exit_handler_that_is_older_than_ours_can_still_send(start, before):
    first = "import atexit; atexit.register(lambda: conn.send(b'last'))\n"
    child, peer = start(INITIATOR, "blocking, kept", first=first, before=before)
    assert stays(child)
    assert received(peer) == [*MESSAGES, b"last"]
    assert child.result() == (0, "", "")
