"""What takes more than one process, or one of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import iwarp
import iwarp._sockets as sockets
from iwarp._blocking import service, waker
from iwarp._endpoint.cm import handshake
from iwarp._endpoint.engine import wire as engine_wire
from iwarp._endpoint.transport import transport
from tests import wire
from tests.peer import PeerListener, wait_until

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

ADDER = """
import sys, iwarp
with iwarp.connect("127.0.0.1", int(sys.argv[1])) as conn:
    counter = iwarp.RemoteBuffer.unpack(conn.negotiated.private_data)
    print(*(conn.fetch_add(counter, 1) for _ in range(500)))
"""


def python(program, *arguments, stdin=None):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)


@pytest.mark.rfc(7306, "5.3")
def test_eight_processes_add_to_one_counter():
    """Each has a region of its own over the counter, and is served by a thread of its own."""
    counter, interval = bytearray(8), sys.getswitchinterval()

    def serve(request):
        with iwarp.Connection() as conn:
            region = conn.register(counter, remote_atomic=True)
            list(conn.accept(request, private_data=region.remote.pack()))

    sys.setswitchinterval(1e-6)
    try:
        with iwarp.listen(timeout=60) as listener:
            adders = [python(ADDER, listener.address[1]) for _ in range(8)]
            servers = [
                threading.Thread(target=serve, args=[listener.next_request(60)]) for _ in adders
            ]
            for server in servers:
                server.start()
            seen = [int(word) for adder in adders for word in adder.communicate()[0].split()]
            for server in servers:
                server.join()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(seen) == list(range(4000))
    assert int.from_bytes(counter, sys.byteorder) == 4000


@posix_only
def test_an_ordinary_user_needs_no_device():
    program = """
import os, iwarp, encodings.idna  # the interpreter's files may be root's alone
if os.getuid() == 0:
    os.setgid(65534)
    os.setuid(65534)
with iwarp.listen(on_event=lambda e: e.request and e.request.accept().send(b"hi")) as listener:
    with iwarp.connect(*listener.address) as conn:
        print(os.getuid() != 0, conn.recv().data)
"""
    assert python(program).communicate()[0] == "True b'hi'\n"


@posix_only
def test_a_forked_child_has_connections_of_its_own_and_leaves_its_parents_alone():
    program = """
import os, sys, iwarp, warnings
warnings.simplefilter("ignore", DeprecationWarning)
with iwarp.listen() as listener, iwarp.connect(*listener.address, wait=False) as before:
    inherited = listener.next_request().accept()
    if os.fork() == 0:
        try:
            inherited.send(b"from the child")
        except iwarp.Error as error:
            with iwarp.connect(*listener.address) as own:
                own.send(str(error).encode())
        sys.exit()
    print(listener.next_request(20).accept().recv(20).data)
    os.wait()
    inherited.send(b"from the parent")
    print(before.recv(20).data)
"""
    said, heard = python(program).communicate()[0].splitlines()
    assert ("parent process" in said, heard) == (True, "b'from the parent'")


@posix_only
def test_a_forked_child_cannot_register_on_its_parents_connection():
    program = """
import os, iwarp, warnings
warnings.simplefilter("ignore", DeprecationWarning)
conn, pd = iwarp.Connection(), iwarp.ProtectionDomain()
region = conn.register(b"memory")
if os.fork() == 0:
    for call in lambda: conn.register(b""), lambda: conn.window(region, 0, 1):
        try:
            call()
        except iwarp.Error as error:
            print("parent process" in str(error))
    print(pd.register(b"its own copy").valid)
else:
    os.wait()
"""
    assert python(program).communicate()[0].split() == ["True"] * 3


@posix_only
def test_a_forked_child_is_told_why_it_cannot_wait_and_may_close():
    program = """
import os, iwarp, warnings
warnings.simplefilter("ignore", DeprecationWarning)
server = iwarp.serve(lambda conn: [conn.send(message.data) for message in conn])
conn, srq = iwarp.connect(*server.address), iwarp.SharedReceiveQueue(iwarp.CompletionQueue())
for _ in range(50):  # by when the RTR has been answered
    conn.send(b""), conn.recv(20)
if os.fork() == 0:
    for call in lambda: conn.recv_into(bytearray(8)), server.serve_forever:
        try:
            call()
        except iwarp.Error as error:
            print("parent process" in str(error))
    srq.close(), srq.cq.close(), conn.close(), server.close()
else:
    os.wait()
"""
    assert python(program).communicate()[0].split() == ["True"] * 2


@posix_only
def test_a_child_that_closes_its_listener_leaves_a_shared_socket_listening():
    program = """
import os, socket, iwarp, warnings
warnings.simplefilter("ignore", DeprecationWarning)
shared = socket.create_server(("127.0.0.1", 0))
if os.fork() == 0:
    iwarp.listen(sock=shared).close()
    os._exit(0)
with iwarp.listen(sock=shared) as listener:
    os.wait()
    conn = iwarp.connect(*listener.address, wait=False, private_data=b"heard")
    print(listener.next_request(20).private_data)
    conn.close()
"""
    assert python(program).communicate()[0] == "b'heard'\n"


@posix_only
def test_ctrl_c_during_a_wait_leaves_the_connection_usable():
    program = """
import iwarp, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
with iwarp.connect("127.0.0.1", int(sys.argv[1])) as conn:
    conn.flush()
    try:
        print("waiting", flush=True)
        conn.recv()
    except KeyboardInterrupt:
        conn.send(b"interrupted")
"""
    with iwarp.listen() as listener, python(program, listener.address[1]) as child:
        with listener.next_request(20).accept() as conn:
            assert child.stdout.readline() == "waiting\n"
            time.sleep(0.1)
            child.send_signal(signal.SIGINT)
            assert conn.recv(20).data == b"interrupted"
        assert child.wait() == 0


@posix_only
def test_a_listener_serves_again_once_it_has_descriptors():
    program = """
import iwarp, os, resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with iwarp.listen() as listener:
    client, hoard = socket.socket(), []
    try:
        while True:
            hoard.append(os.dup(1))
    except OSError:
        client.connect(listener.address)
    client.sendall(b"MPA ID Req Frame\\0\\1\\0\\0")
    try:
        listener.next_request(0.3)
    except TimeoutError:
        os.close(hoard.pop())
        os.close(hoard.pop())  # one is for the wait below
    print(listener.next_request(20).revision)
"""
    assert python(program).communicate()[0] == "1\n"


def test_without_what_only_linux_has(monkeypatch):
    monkeypatch.setattr(sockets, "LINUX", False)
    monkeypatch.setattr(transport, "USES_C", False)
    for module in (sockets, handshake, engine_wire):
        monkeypatch.setattr(module, "SEND_FLAGS", 0)
    monkeypatch.delattr(os, "eventfd", raising=False)
    monkeypatch.delattr(waker.select, "poll")
    monkeypatch.setattr(waker, "_local", threading.local())
    monkeypatch.setattr(service.selectors, "DefaultSelector", service.selectors.SelectSelector)
    monkeypatch.setattr(service, "_service", None)
    # Or this second service thread would go on taking the C engine's news from later tests.
    monkeypatch.setattr(service, "HAS_ENGINE", False)
    data = os.urandom(5 << 20)
    with iwarp.listen() as listener, iwarp.connect(*listener.address, wait=False) as client:
        with listener.next_request(20).accept() as server:
            remote = server.register(
                bytearray(len(data)), remote_read=True, remote_write=True
            ).remote
            server.send(b"ready")
            client.recv(20)
            client.write(data, remote)
            assert client.read(remote) == data
        assert list(client) == []


def test_a_socket_may_close_just_as_select_begins(monkeypatch):
    doomed, other = socket.socketpair()
    fd, went_on = doomed.fileno(), threading.Event()

    class Racing(service.selectors.SelectSelector):
        def _select(self, readers, *rest):
            if fd in (readers := set(readers)):
                thread.watch(doomed, 0, print)
                doomed.close()
                thread.call_later(0, went_on.set)
            return super()._select(readers, *rest)

    monkeypatch.setattr(service.selectors, "DefaultSelector", Racing)
    thread = service.Service()
    with other:
        thread.watch(doomed, 1, print)
        assert went_on.wait(20)  # and the `faults` fixture saw nothing


def test_what_a_closed_socket_was_ready_for_is_not_told_to_the_next_with_its_number(monkeypatch):
    """A connect would take that for its result."""
    (old, ended), (new, silent) = socket.socketpair(), socket.socketpair()
    told, went_on = [], threading.Event()

    class Racing(service.selectors.SelectSelector):
        def _select(self, *arguments):
            ready = super()._select(*arguments)
            if not went_on.is_set() and old.fileno() in ready[0]:
                thread.watch(old, 0, print)
                os.dup2(new.fileno(), old.fileno())
                thread.watch(old, 1, told.append)
                thread.call_later(0, went_on.set)
            return ready

    monkeypatch.setattr(service.selectors, "DefaultSelector", Racing)
    thread = service.Service()
    with old, ended, new, silent:
        ended.send(b"x")
        thread.watch(old, 1, lambda events: None)
        assert went_on.wait(20)
        thread.watch(old, 0, print)
    assert told == []


SIGNALLED = """
import iwarp, signal, socket, sys

class Interrupted(socket.socket):
    def send(self, data, flags):
        if b"now" in bytes(data):
            signal.raise_signal(signal.SIGALRM)  # with the connection's lock held
        return super().send(data, flags)

sock = Interrupted()
sock.connect(("127.0.0.1", int(sys.argv[1])))
conn = iwarp.connect(sock=sock)
conn.flush()

def handler(*_):
    {handler}

signal.signal(signal.SIGALRM, handler)
try:
    {call}
    conn.recv()
except Exception as error:
    print(type(error).__name__, error)
"""


@posix_only
@pytest.mark.parametrize(
    ("call", "handler", "printed"),
    [
        ('conn.send(b"now")', "conn.close()", "Closed"),
        ('conn.send(b"now")', "conn.disconnect()", "Closed"),
        ('conn.send(b"now")', "conn.flush()", "RuntimeError a signal handler"),
        ('conn.send(b"now")', "raise TimeoutError('my alarm')", "TimeoutError my alarm"),
        ("signal.setitimer(signal.ITIMER_REAL, 0.1)", "conn.flush(20); conn.close()", "Closed"),
    ],
)
def test_signal_handlers(call, handler, printed):
    with iwarp.listen() as listener:
        child = python(SIGNALLED.format(call=call, handler=handler), listener.address[1])
        with listener.next_request(20).accept():
            assert child.communicate(timeout=30)[0].startswith(printed)


def test_an_exit_with_no_close_still_has_its_first_send_read():
    program = (
        "import iwarp, sys; iwarp.connect('127.0.0.1', int(sys.argv[1]), rtr=None).send(b'once')"
    )
    with contextlib.closing(PeerListener()) as model:
        child, peer = python(program, model.address[1]), model.accept()
        peer.startup()
        peer.raw(wire.reply())
        assert peer.next().payload == b"once"
        assert peer.next().opcode == wire.READ_REQUEST
    assert (child.communicate()[0], child.returncode) == ("", 0)


def test_cancelled_timers_do_not_pile_up_behind_one_that_is_far_off():
    thread, turned = service.Service(), threading.Event()
    thread.call_later(1000, print)
    for _ in range(5000):
        thread.call_later(2000, print).cancel()
    thread.call_later(0, turned.set)
    assert turned.wait(20)
    wait_until(lambda: len(thread._timers) < 1100)


@posix_only
def test_a_reset_is_told_as_such_when_no_descriptor_is_left():
    program = """
import iwarp, resource, sys
conn = iwarp.connect("127.0.0.1", int(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))
conn.send(b"reset me")
try:
    conn.recv(20)
except iwarp.Error as error:
    print(error)
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))  # the interpreter's exit may load a library
"""
    with iwarp.listen() as listener, python(program, listener.address[1]) as child:
        with listener.next_request(20).accept() as conn:
            conn.recv(20)
            conn.disconnect(abrupt=True)
        assert child.communicate()[0] == "the peer reset the connection\n"
