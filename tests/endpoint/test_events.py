"""Connection events and completion handlers.

Under asyncio a handler runs on the loop, so one that calls a waiting method returns its result,
to be awaited.
"""

import queue
import socket
import threading
import time

import pytest

import iwarp
from iwarp._blocking import handlers
from tests import wire
from tests.peer import wait_until


class Recorder:
    def __init__(self, action=lambda item: None):
        self.items, self._action = queue.Queue(), action

    def __call__(self, item):
        self.items.put(item)
        return self._action(item)

    def next(self):
        return self.items.get(timeout=20)

    def kinds(self, count):
        """The next events, after which there must be none."""
        found = [self.next().kind for _ in range(count)]
        time.sleep(0.05)
        assert self.items.empty()
        return found


def accept(event, **options):
    return event.request.accept(**options) if event.kind == "request" else None


@pytest.mark.parametrize("rtr", [None, "write"])
def test_a_connections_life(rig, api, rtr):
    passive, active = (
        Recorder(lambda event: accept(event, private_data=b"reply", ird=5)),
        Recorder(),
    )
    listener = rig.listen(on_event=passive)
    options = {"private_data": b"request", "ird": 3, "ord": 4, "rtr": rtr}
    client = rig.keep(api.connect(*listener.address, on_event=active, wait=False, **options))
    seen = [(e.kind, e.private_data, e.ird, e.ord) for e in (passive.next(), passive.next())]
    assert seen == [("request", b"request", 3, 4), ("established", b"request", 3, 4)]
    event = active.next()
    assert (event.kind, event.private_data, event.ird, event.ord) == ("established", b"reply", 5, 3)
    assert event.connection == client
    client.disconnect()
    assert active.kinds(1) == passive.kinds(1) == [iwarp.EventKind.DISCONNECTED]
    client.close()
    assert active.kinds(0) == []


def test_close_reports_the_disconnection_before_it_returns(rig):
    events = Recorder()
    client, _ = rig.pair(on_event=events)
    client.close()
    assert [event.kind for event in events.items.queue] == ["established", "disconnected"]


def test_rejected(rig, api):
    events = Recorder()
    listener = rig.listen(on_event=lambda event: event.request.reject(b"why", ird=1, ord=2))
    rig.keep(api.connect(*listener.address, on_event=events, wait=False))
    event = events.next()
    assert (event.kind, event.private_data, event.ird, event.ord) == ("rejected", b"why", 1, 2)
    assert events.kinds(0) == []


def test_unreachable(rig, api):
    events = Recorder()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        rig.keep(api.connect(*unused.getsockname(), on_event=events, wait=False))
        event = events.next()
    assert (event.kind, event.error.stage, events.kinds(0)) == ("unreachable", "connect", [])


def test_an_error_during_set_up(rig, api):
    events, model = Recorder(), rig.scripted_listener()
    rig.keep(api.connect(*model.address, on_event=events, wait=False))
    model.accept().raw(b"220 mail\r\n")
    assert events.kinds(1) == ["error"]


def test_an_abrupt_disconnect_is_an_error_at_the_peer(rig):
    active, passive = Recorder(), Recorder()
    client, _ = rig.pair({"on_event": passive}, on_event=active)
    client.flush()
    client.disconnect(abrupt=True)
    assert active.kinds(2) == ["established", "disconnected"]
    assert passive.kinds(3) == ["established", "error", "disconnected"]


def test_a_connect_given_up_half_way_closes_its_socket(rig, api):
    events, model = Recorder(), rig.scripted_listener()
    conn = api.connect(*model.address, on_event=events, wait=False)
    peer = model.accept()
    peer.startup()
    conn.close()
    assert (peer.until_end(), events.kinds(0), model.has_client(0.01)) == ([], [], False)


def test_a_connection_closed_in_its_own_handler(rig):
    events = Recorder(lambda event: event.connection.close())
    client, server = rig.pair(on_event=events)
    assert list(server) == []
    assert (events.kinds(1), client.closed) == (["established"], True)


def test_a_listener_closed_in_its_own_handler(rig, api):
    events = Recorder(lambda event: listener.close())
    listener = rig.listen(on_event=events)
    with pytest.raises(ValueError, match="handler"):
        listener.next_request(0)
    half_open = rig.scripted_client(listener, b"MPA")
    rig.scripted_client(listener)
    api.wrap(events.next().request).reject()
    assert (half_open.until_end(), listener.closed, events.kinds(0)) == ([], True, [])


def test_a_queue_closed_in_its_own_handler(rig, api):
    completions = Recorder(lambda completion: cq.close())
    cq = api.CompletionQueue(handler=completions)
    client, _ = rig.pair(cq=cq)
    with pytest.raises(ValueError, match="handler"):
        cq.poll()
    with client.batch() as batch:
        for n in range(3):
            batch.post_send(b"", id=n)
    assert completions.next().id == 0
    wait_until(lambda: cq.closed)
    assert (completions.kinds(0), [completion.id for completion in cq.poll()]) == ([], [1, 2])


def test_a_connection_closed_in_a_completion_handler(rig, api):
    completions = Recorder(lambda completion: completion.connection.close())
    cq = rig.keep(api.CompletionQueue(handler=completions))
    client, server = rig.pair({"cq": cq, "receives": "posted"})
    for _ in range(2):
        server.post_recv(bytearray(1))
    client.send(b"x")
    assert [completions.next().status for _ in range(2)] == ["done", "flushed"]


def test_no_handler_runs_once_another_thread_has_closed_its_queue(rig, api):
    calls = []

    def handler(completion):
        calls.append("in")
        time.sleep(0.002)
        calls.append("out")

    cq = api.CompletionQueue(handler=handler)
    client, _ = rig.pair(cq=cq)
    with client.batch() as batch:
        for _ in range(500):
            batch.post_send(b"")
    wait_until(lambda: calls)
    cq.close()
    at_close = calls[:]
    time.sleep(0.05)
    assert (calls, calls[-1]) == (at_close, "out")
    assert len(calls) // 2 + len(cq.poll()) == 500


def test_one_queues_handlers_never_overlap_nor_run_on_the_service_thread(rig, api):
    trace, threads = [], set()

    def handler(completion):
        trace.append(completion.id)
        threads.add(threading.current_thread().name)
        time.sleep(0.0002)
        trace.append(completion.id)

    cq = rig.keep(api.CompletionQueue(handler=handler))

    def post(n):
        client, _ = rig.pair(cq=cq)
        for turn in range(50):
            client.post_send(b"", id=(n, turn))

    for posting in [rig.later(post, n) for n in range(4)]:
        posting.result()
    wait_until(lambda: len(trace) == 400)
    assert trace[::2] == trace[1::2]
    assert sorted(trace[::2], key=lambda id: id[0]) == [(n, t) for n in range(4) for t in range(50)]
    assert "iwarp-service" not in threads


def test_a_handler_that_raises_harms_nothing(rig, api, faults):
    events, completions = Recorder(lambda event: 1 / 0), Recorder(lambda completion: 1 / 0)
    client, server = rig.pair(
        on_event=events, cq=rig.keep(api.CompletionQueue(handler=completions))
    )
    for n in range(2):
        client.post_send(b"x", id=n)
    assert [(completions.next().id, server.recv(20).data) for _ in range(2)] == [
        (0, b"x"),
        (1, b"x"),
    ]
    client.close()
    assert events.kinds(2) == ["established", "disconnected"]
    assert [record.exc_info[0] for record in faults] == [ZeroDivisionError] * 4
    faults.clear()


def test_a_request_handler_that_raises_rejects(rig, faults):
    listener = rig.listen(on_event=lambda event: 1 / 0, timeout=None)
    assert rig.scripted_client(listener).startup()[16] & wire.R
    assert len(faults) == 1
    faults.clear()


def test_a_connection_made_beforehand_inherits_the_listeners_handler(rig, api):
    conn = rig.keep(api.Connection(receives="posted"))
    events = Recorder(lambda event: event.request and conn.accept(event.request))
    api.connect(*rig.listen(on_event=events).address).close()
    assert events.kinds(3) == ["request", "established", "disconnected"]


def test_the_blocking_front_end_refuses_an_async_handler():
    async def handler(item):
        pass

    for make, name in ((iwarp.CompletionQueue, "handler"), (iwarp.listen, "on_event")):
        with pytest.raises(TypeError, match="async handler"):
            make(**{name: handler})


@pytest.mark.parametrize("api", ["blocking"], indirect=True)
def test_requests_that_wait_for_a_handlers_thread_are_bounded(rig, monkeypatch, caplog):
    """Even once they have timed out. That no thread can be had is logged once."""

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    listener = rig.listen(on_event=print, backlog=2, timeout=0.5)
    monkeypatch.setattr(listener._requests._loop, "_handlers", handlers.HandlerPool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    for count in (2, 1):
        for peer in [rig.scripted_client(listener) for _ in range(count)]:
            assert peer.startup()[16] & wire.R
    words = ["cannot start a thread", "no answer", "no answer", "2 requests are waiting"]
    assert all(word in line for word, line in zip(words, caplog.messages, strict=True))
