"""rdma_client, rdma_server and ucmatose. They check no data, so our side counts for both."""

from contextlib import ExitStack

import pytest

import iwarp
from tests.interop import matrix
from tests.interop.guest import PATIENCE

ONE_MESSAGE = "`rdma_server` and `rdma_client`"
MANY = "`ucmatose`: 32 connections, its server sends first"
# Its 37th fails by itself, when siw's library takes a queue's address for its mark of an error.
CONNECTIONS, COUNT, SIZE = 32, 10, 1001
UCMATOSE = f"ucmatose -c {CONNECTIONS} -C {COUNT} -S {SIZE}"

revisions = pytest.mark.parametrize("revision", [1, 2])


def assert_no_more(conn):
    with pytest.raises(iwarp.Closed):
        conn.recv(PATIENCE)


@matrix.tools(ONE_MESSAGE, role="initiator")
@revisions
def test_rdma_server(siw, revision):
    port = siw.new_port()
    server = siw.serve(f"rdma_server -s {siw.address} -p {port}", port)
    with iwarp.connect(siw.address, port, revision=revision) as conn:
        conn.send(b"sixteen octets..", timeout=PATIENCE)
        assert conn.recv(PATIENCE).data == bytes(16)  # which it sends only in answer
        assert conn.negotiated.revision == revision
    assert server.finish() == ["rdma_server: start", "rdma_server: end 0"]


@matrix.tools(ONE_MESSAGE, role="responder")
@revisions
def test_rdma_client(siw, revision):
    siw.configure(mpa_version=revision)
    with iwarp.listen(siw.host) as listener:
        client = siw.start(f"rdma_client -s {siw.host} -p {listener.address[1]}")
        with listener.next_request(PATIENCE).accept() as conn:
            assert conn.recv(PATIENCE).data == bytes(16)
            assert conn.negotiated.revision == revision
            conn.send(b"sixteen octets..", timeout=PATIENCE)
            assert_no_more(conn)  # it closes first, so it has had the answer
    assert client.finish() == ["rdma_client: start", "rdma_client: end 0"]


def send_all(connections):
    for conn in connections:
        for _ in range(COUNT):
            conn.send(bytes(SIZE), timeout=PATIENCE)


def receive_all(connections):
    sizes = [len(conn.recv(PATIENCE).data) for conn in connections for _ in range(COUNT)]
    assert sizes == [SIZE] * (CONNECTIONS * COUNT)


@matrix.tools(MANY, role="initiator")
@pytest.mark.parametrize("rtr", [None, "write", "read"])
def test_ucmatose_server(siw, rtr):
    port = siw.new_port()
    server = siw.serve(f"{UCMATOSE} -b {siw.address} -p {port}", port)
    with ExitStack() as stack:
        connections = [
            stack.enter_context(iwarp.connect(siw.address, port, rtr=rtr))
            for _ in range(CONNECTIONS)
        ]
        assert {conn.negotiated.rtr for conn in connections} == {rtr}
        receive_all(connections)
        send_all(connections)
        for conn in connections:  # it closes only when it has had every message
            assert_no_more(conn)
    assert {"data transfers complete", "return status 0"} <= set(server.finish())


@matrix.tools(MANY, role="responder")
@pytest.mark.parametrize("rtr", [None, "write", "read"])
def test_ucmatose_client(siw, rtr):
    siw.configure(peer_to_peer=bool(rtr))
    options = {"rtr": rtr} if rtr else {"send_first": True}
    with iwarp.listen(siw.host, **options) as listener, ExitStack() as stack:
        client = siw.start(f"{UCMATOSE} -s {siw.host} -p {listener.address[1]}")
        connections = []
        for _ in range(CONNECTIONS):
            connections.append(stack.enter_context(listener.next_request(PATIENCE).accept()))
            send_all(connections[-1:])
        receive_all(connections)  # it answers only when it has had every message
        assert {conn.negotiated.rtr for conn in connections} == {rtr}
    assert {"data transfers complete", "return status 0"} <= set(client.finish())
