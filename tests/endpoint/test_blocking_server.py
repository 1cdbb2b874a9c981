"""`iwarp.serve`."""

import signal
import threading

import pytest

import iwarp
from tests.peer import wait_until


def echo(conn):
    for message in conn:
        conn.send(message.data)


def test_clients_are_served_side_by_side_and_closed_when_the_server_is():
    with iwarp.serve(echo, private_data=b"hello") as server:
        clients = [iwarp.connect(*server.address) for _ in range(3)]
        for number, conn in reversed(list(enumerate(clients))):
            conn.send(b"%d" % number)
            assert (conn.recv(20).data, conn.negotiated.private_data) == (b"%d" % number, b"hello")
    assert not [each for each in threading.enumerate() if each.name == "iwarp-accept"]
    for conn in clients:
        with conn, pytest.raises(iwarp.Closed):
            conn.recv(20)
    with pytest.raises(iwarp.Unreachable):
        iwarp.connect(*server.address)


def test_a_handler_that_raises_is_logged_and_its_last_words_arrive(faults):
    def handler(conn):
        conn.send(b"last words")
        raise KeyError("a bug")

    with iwarp.serve(handler) as server, iwarp.connect(*server.address) as conn:
        assert conn.recv(20).data == b"last words"
        with pytest.raises(iwarp.Terminated):
            conn.recv(20)
    assert [record.exc_info[0] for record in faults] == [KeyError]
    faults.clear()


def test_a_client_that_resets_is_no_fault_of_the_handlers():
    ended = threading.Event()

    def handler(conn):
        try:
            echo(conn)
        finally:
            ended.set()

    with iwarp.serve(handler) as server:
        conn = iwarp.connect(*server.address)
        conn.send(b"x"), conn.recv(20)
        conn.disconnect(abrupt=True)
        assert ended.wait(20)


def test_two_handlers_may_close_the_server_at_once():
    both = threading.Barrier(2)

    def handler(conn):
        both.wait(20)
        server.close()

    server = iwarp.serve(handler)
    with server, iwarp.connect(*server.address) as one, iwarp.connect(*server.address) as other:
        server.serve_forever()
        assert [*one, *other] == []


def test_ctrl_c_closes_a_server_that_serves_for_ever():
    server, main = iwarp.serve(echo), threading.main_thread().ident
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with iwarp.connect(*server.address) as conn:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, signal.pthread_kill, [main, signal.SIGINT]).start()
                server.serve_forever()
            assert list(conn) == []
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_client_for_which_there_is_no_thread_does_not_stop_the_server(monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name == "iwarp-serve" and not refused:
            refused.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    refused = []
    monkeypatch.setattr(threading.Thread, "start", start)
    with iwarp.serve(echo) as server:
        with pytest.raises(iwarp.Error), iwarp.connect(*server.address) as conn:
            conn.recv(20)
        with iwarp.connect(*server.address) as conn:
            conn.send(b"next")
            assert conn.recv(20).data == b"next"


def test_on_event_hears_of_the_connections():
    kinds = []
    with iwarp.serve(echo, on_event=lambda event: kinds.append(event.kind)) as server:
        iwarp.connect(*server.address).close()
        wait_until(lambda: len(kinds) == 3)
    assert kinds == ["request", "established", "disconnected"]


async def coroutine(conn):
    pass


@pytest.mark.parametrize("handler", [None, coroutine])
def test_the_handler_must_be_a_plain_function(handler):
    with pytest.raises(TypeError, match="plain function"):
        iwarp.serve(handler)
