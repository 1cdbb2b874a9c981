"""The option `pcap`, judged by the tests' model of the wire."""

import asyncio
import errno
import shutil
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import iwarp
import iwarp.aio
from iwarp._pcap import writer as recording
from tests import wire
from tests.capture import scenarios
from tests.capture.packets import FIN, RST, Result, earlier_capture, segments
from tests.capture.scenarios import connected, transfers
from tests.peer import PATIENCE, Peer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "link.pcap"


@pytest.mark.parametrize("name", scenarios.OURS)
@pytest.mark.parametrize("side", [1, 0], ids=["responder", "initiator"])
def test_record(name, side, path):
    scenarios.OURS[name].record(path, side)
    scenarios.check_and_keep(f"self-{name}", path, scenarios.OURS[name])


def test_the_octets_are_those_that_passed(path):
    sent = (
        wire.request() + wire.stream([wire.send(1, b"a"), wire.send(2, bytes(65500))]) + b"\0\x40?"
    )
    with iwarp.listen(pcap=path) as listener:
        peer = Peer.connect(listener.address)
        peer.raw(sent[:9]), peer.raw(sent[9:24])
        with listener.next_request(PATIENCE).accept() as conn:
            reply = peer.startup()
            peer.raw(sent[24:])
            conn.recv(PATIENCE), conn.recv(PATIENCE)
            peer.reset()
            with pytest.raises(iwarp.ConnectionLost):
                conn.recv(PATIENCE)
    found = segments(path)
    assert b"".join(each.data for each in found if each.sink == listener.address) == sent
    assert b"".join(each.data for each in found if each.source == listener.address) == reply
    assert (found[-1].flags & RST, found[-1].sink) == (RST, listener.address)
    assert recording.recording(path).connections == set()  # so the file is closed


def test_a_client_that_is_not_iwarp(path):
    with iwarp.listen(pcap=path) as listener, socket.create_connection(listener.address) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert sock.recv(1) == b""
    assert [each.data for each in segments(path) if each.data] == [b"GET / HTTP/1.1\r\n\r\n"]
    assert segments(path)[-1].flags & FIN


def test_connections_share_a_file_that_is_replaced_once(path):
    path.write_bytes(earlier_capture())
    for _ in range(2):
        with connected({"pcap": path}, {"pcap": str(path)}) as ends:
            transfers(*ends)
    result = Result(path)
    assert (len(result.connections), result.ops["send_se"], result.timeless) == (2, 2, [])


def test_accept_can_record_elsewhere_than_its_listener(path, tmp_path):
    with iwarp.listen(pcap=path) as listener, ThreadPoolExecutor() as pool:
        accepting = pool.submit(lambda: listener.next_request(PATIENCE).accept(pcap=tmp_path / "b"))
        with iwarp.connect(*listener.address) as client, accepting.result() as server:
            transfers(client, server)
    assert Result(path).ops == Result(tmp_path / "b").ops != {}
    assert Result(tmp_path / "b").connection.request.revision == 2
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_ipv6(path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with connected({"pcap": path}, {"host": "::1"}) as ends:
        transfers(*ends)
    assert Result(path).connection.responder == f"[::1]:{ends[1].address[1]}"


def test_a_socket_that_is_not_tcp(path):
    ours, theirs = socket.socketpair()
    with iwarp.listen(sock=theirs) as listener, ThreadPoolExecutor() as pool:
        accepting = pool.submit(lambda: listener.next_request(PATIENCE).accept())
        with iwarp.connect(sock=ours, pcap=path) as client, accepting.result() as server:
            transfers(client, server)
    assert (Result(path).connection.responder, Result(path).timeless) == ("127.0.0.1:7471", [])


def test_asyncio(path):
    async def main(address):
        async with await iwarp.aio.connect(*address, pcap=path) as conn:
            await conn.send(b"hello")

    with iwarp.listen() as listener, ThreadPoolExecutor() as pool:
        sending = pool.submit(asyncio.run, main(listener.address))
        with listener.next_request(PATIENCE).accept() as server:
            assert [each.data for each in server] == [b"hello"]
        sending.result()
    assert b"hello" in [each.payload for each in Result(path, max_payload=9).messages]


@pytest.mark.parametrize("name", ["missing/file", "."])
def test_a_path_that_cannot_be_written_raises_at_the_call(tmp_path, name):
    with pytest.raises(ValueError, match="cannot record to"):
        iwarp.listen(pcap=tmp_path / name)
    with pytest.raises(TypeError, match="pcap must be a path"):
        iwarp.listen(pcap=True)


@pytest.mark.parametrize("api", ["blocking", "asyncio"])
def test_a_listener_replaces_the_file_only_once_it_has_its_port(path, api):
    async def listen_once(*address):
        async with iwarp.aio.listen(*address, pcap=path):
            pass

    def listen(*address):
        if api == "asyncio":
            asyncio.run(listen_once(*address))
        else:
            iwarp.listen(*address, pcap=path).close()

    path.write_bytes(theirs := earlier_capture())
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(iwarp.ListenError):
        listen(*taken.getsockname())
    assert path.read_bytes() == theirs
    listen("127.0.0.1", 0)
    assert recording.is_empty(path)


@pytest.mark.parametrize("api", ["blocking", "asyncio"])
@pytest.mark.parametrize("wrong", [{"port": 99999}, {"private_data": bytes(600)}, {"ird": "peer"}])
def test_a_connect_replaces_the_file_only_once_its_arguments_have_passed(path, api, wrong):
    async def connect_once(**options):
        await iwarp.aio.connect(**options)

    def connect(**options):
        options |= {"host": "127.0.0.1", "pcap": path}
        asyncio.run(connect_once(**options)) if api == "asyncio" else iwarp.connect(**options)

    path.write_bytes(earlier := earlier_capture())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        right = {"port": deaf.getsockname()[1]}
        with pytest.raises(ValueError, match=r"port|private|peer"):
            connect(**right | wrong)
        assert path.read_bytes() == earlier
        with pytest.raises(iwarp.Unreachable):
            connect(**right)
    assert recording.is_empty(path)


def test_an_accept_replaces_the_file_only_once_its_arguments_have_passed(path):
    path.write_bytes(earlier := earlier_capture())
    with iwarp.listen() as listener, iwarp.connect(*listener.address, wait=False):
        request = listener.next_request(10)
        with pytest.raises(ValueError, match="private"):
            request.accept(pcap=path, private_data=bytes(600))
        assert path.read_bytes() == earlier
        request.accept(pcap=path).close()
    assert earlier not in path.read_bytes()
    assert not recording.is_empty(path)


def test_a_file_that_goes_away_after_its_check_ends_only_the_recording(tmp_path, caplog):
    (folder := tmp_path / "gone").mkdir()
    client = iwarp.Connection(pcap=folder / "link.pcap")
    shutil.rmtree(folder)
    with iwarp.listen() as listener, client.connect(*listener.address, wait=False):
        server = listener.next_request(10).accept()
        server.send(b"all is well")
        assert client.recv(10).data == b"all is well"
        server.close()
    assert caplog.text.count("stopped recording") == 1


def test_a_full_disk_ends_the_recording_and_not_the_connection(path, caplog):
    class Full:
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

        def close(self):
            pass

    recording.recording(path)._file = Full()
    with connected({"pcap": path}, {}) as ends:
        transfers(*ends)
    assert [each.message for each in caplog.records if each.name == "iwarp.fault"] == [
        f"stopped recording to {path}: no space left on device"
    ]
