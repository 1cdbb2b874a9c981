"""The storage examples with each other and with models. tests/interop has them meet the kernel."""

import asyncio
import contextlib
import importlib
import os
import random
import socket
import struct
import subprocess
import sys
from unittest import mock

import pytest

import iwarp
from tests import wire
from tests.interop.storage import EXAMPLES, NQN
from tests.peer import Peer, wait_until

DISK = random.Random(1).randbytes(4 << 20)


def start(name, *arguments, stdin=None):
    command = [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]
    return subprocess.Popen(
        command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def run(name, *arguments):
    with start(name, *arguments) as process:
        return *process.communicate(timeout=60), process.returncode


def complaint(name, *arguments, status=1):
    output, errors, actual = run(name, *arguments)
    assert (output, errors.count("\n"), actual) == ("", 1, status), errors
    return errors


@pytest.fixture
def target(tmp_path):
    (disk := tmp_path / "disk").write_bytes(DISK)
    with start("nvme_target", disk, NQN, "--port", 0) as process:
        process.disk, process.port = disk, int(process.stdout.readline().rpartition(":")[2])
        yield process
        process.terminate()
        assert process.communicate()[1] == ""


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return [importlib.import_module(name) for name in ("nvme", "nvme_host")]


def host(target, *arguments, nqn=NQN):
    return "nvme_host", "127.0.0.1", nqn, *arguments, "--port", target.port


@pytest.mark.parametrize(
    ("queues", "depth", "size"), [(1, 1, 65536), (3, 127, 512 * 3), (20, 999, 1 << 22)]
)
def test_the_host_reads_and_writes_the_target(target, tmp_path, queues, depth, size):
    file, how = tmp_path / "file", ("--queues", queues, "--depth", depth, "--io-size", size)
    assert run(*host(target, "read", file, *how)) == (f"read: {len(DISK)} octets\n", "", 0)
    assert file.read_bytes() == DISK
    file.write_bytes(new := random.Random(2).randbytes(3 << 20))
    assert run(*host(target, "write", file, "--offset", 512, *how))[1:] == ("", 0)
    assert target.disk.read_bytes() == DISK[:512] + new + DISK[512 + len(new) :]


def test_a_write_takes_its_length_from_the_option_or_else_the_file(target, tmp_path):
    (file := tmp_path / "file").write_bytes(bytes(2048))
    done = run(*host(target, "write", "--length", 512, "--queues", 99999, file))
    assert done == ("write: 512 octets\n", "", 0)
    assert target.disk.read_bytes() == bytes(512) + DISK[512:]
    assert "only 2048 octets" in complaint(*host(target, "write", file, "--length", 4096))
    with start(*host(target, "write", "/dev/stdin"), stdin=subprocess.PIPE) as piped:
        assert "not seekable" in piped.communicate("x" * 512)[1]


def test_the_target_keeps_a_host_that_mixes_long_writes_with_short_reads(target, modules):
    nvme, nvme_host = modules
    with nvme_host.Controller(("127.0.0.1", target.port), NQN) as disk:
        [queue] = disk.open_queues(1, disk.max_depth)
        write, read = disk.io(nvme.WRITE, 0, DISK[: 1 << 20]), disk.io(nvme.READ, 0, bytearray(512))
        requests = ([write] * 60 + [read] * 340 + [write] * 126 + [read] * 400) * 2
        assert len(list(queue.run(requests))) == len(requests)


def test_the_target_forgets_a_host_that_leaves_during_set_up(modules, tmp_path):
    (disk := tmp_path / "disk").write_bytes(bytes(512))
    hello = wire.block(rtr=["write"]) + modules[0].QUEUE_REQUEST.pack(0, 0, 2, 1, 0)
    with disk.open("rb") as file:
        target = importlib.import_module("nvme_target").Target(file.fileno(), NQN)
    with target.listen("127.0.0.1", 0) as listener:
        peer = Peer.connect(listener.address)
        peer.raw(wire.request(data=hello))
        peer.startup()
        assert len(target.queues) == 1
        peer.reset()
        wait_until(lambda: not target.queues)


def test_identify(target):
    lines = run(*host(target, "identify"))[0].splitlines()
    assert lines[0].startswith("model 'iwarp example target'")
    assert lines[1] == f"namespace 1: {len(DISK)} octets in blocks of 512"


def test_each_mistake_gets_one_line(target, tmp_path):
    (odd := tmp_path / "odd").write_bytes(b"not a block")
    missing = tmp_path / "missing"
    assert "invalid choice: 'erase'" in complaint(*host(target, "erase"), status=2)
    assert "need a file" in complaint(*host(target, "read"), status=2)
    assert "invalid connect" in complaint(*host(target, "identify", nqn="nqn.other"))
    assert "multiples of the block" in complaint(*host(target, "write", odd))
    assert "namespace ends at" in complaint(*host(target, "read", odd, "--offset", len(DISK)))
    assert odd.read_bytes() == b"not a block"
    assert "No such file" in complaint(*host(target, "write", missing))
    assert "No such file" in complaint("nvme_target", missing, NQN)
    assert "smaller than one block" in complaint("nvme_target", odd, NQN)
    assert "in use" in complaint("nvme_target", target.disk, NQN, "--port", target.port)
    assert "two paths" in complaint("nfs_client", "127.0.0.1", "get", "/file", status=2)


CLIENTS = [("nvme_host", "127.0.0.1", NQN, "identify"), ("nfs_client", "127.0.0.1", "ls", "/")]
MODELS = {
    "reset": lambda conn: (conn.recv(), conn.disconnect(abrupt=True)),
    "closed": lambda conn: conn.recv(),
    "not answered in 1 s": list,
    "unpack requires|cut short": lambda conn: (conn.recv(), conn.send(b"?"), list(conn)),
    "not under way|not made": lambda conn: (conn.recv(), conn.send(b"\x7f" * 16), list(conn)),
}


@pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client[0])
@pytest.mark.parametrize("words", MODELS)
def test_a_peer_that_dies_or_talks_nonsense_gets_one_line(client, words):
    with iwarp.serve(MODELS[words]) as server:
        said = complaint(*client, "--port", server.address[1], "--timeout", 1)
    assert any(each in said for each in words.split("|")), said


@pytest.mark.parametrize("client", CLIENTS, ids=lambda client: client[0])
def test_a_refused_connection_gets_one_line(client):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "refused" in complaint(*client, "--port", unused.getsockname()[1])


def test_the_target_gives_each_wrong_command_its_status(target, modules):
    nvme, nvme_host = modules
    Request, Status = nvme_host.Request, nvme.Status
    with nvme_host.Controller(("127.0.0.1", target.port), NQN) as disk:
        [queue] = disk.open_queues(1, 4)
        for request, status in [
            (disk.io(nvme.READ, len(DISK) - 512, bytearray(1024)), Status.LBA_OUT_OF_RANGE),
            (disk.io(nvme.WRITE, 0, bytes(2 << 20)), Status.INVALID_FIELD),
            (Request(nvme.WRITE, 1, (0, 0, 1), bytes(512)), Status.INVALID_DATA_LENGTH),
            (Request(nvme.READ, 1, (0, 0, 1), bytearray(512)), Status.INVALID_DATA_LENGTH),
            (Request(nvme.READ, 2, (), bytearray(512)), Status.INVALID_NAMESPACE),
            (Request(0x09, 1), Status.INVALID_OPCODE),
        ]:
            with pytest.raises(nvme.Failed) as raised:
                queue.call(request)
            assert raised.value.status == status
        assert queue.conn.counters.messages_received["send_inv"] == 1 + 4  # those with a region
    assert target.disk.read_bytes() == DISK


def test_the_target_outlives_hosts_that_break_the_rules(target, modules):
    nvme, address = modules[0], ("127.0.0.1", target.port)
    with pytest.raises(iwarp.Rejected):
        iwarp.connect(*address)
    read, hello = nvme.pack_command(nvme.READ, 1, 1, 0, 0), nvme.QUEUE_REQUEST.pack(0, 1, 2, 1, 0)
    with iwarp.connect(*address, private_data=hello) as conn:
        conn.send(read)
        assert struct.unpack("<14xH", conn.recv(20).data)[0] >> 1 & 0x7FF == 0xC  # before Connect
    connect = nvme.pack_command(nvme.FABRICS, 1, nvme.CONNECT, 0xBAD, 1024)
    for capsule in (b"short", bytes(5000), connect):
        conn = iwarp.connect(*address, private_data=hello)
        with pytest.raises(iwarp.Error) as raised, contextlib.closing(conn):
            conn.send(capsule)
            conn.recv(20)
        assert not isinstance(raised.value, iwarp.Timeout)
    assert run(*host(target, "identify"))[1:] == ("", 0)


@pytest.mark.parametrize("exists", [False, True])
def test_a_copy_is_private(target, tmp_path, exists):
    file = tmp_path / "file"
    if exists:
        file.write_bytes(bytes(2048))
        file.chmod(0o666)
    assert run(*host(target, "read", file, "--length", 512))[1:] == ("", 0)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (DISK[:512], 0o600)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_copy_goes_to_no_other_users_file(target, tmp_path):
    (file := tmp_path / "file").write_bytes(b"theirs")
    os.chown(file, 65534, 65534)
    assert "belongs to another user" in complaint(*host(target, "read", file))
    assert file.read_bytes() == b"theirs"


@pytest.mark.usefixtures("modules")
def test_a_put_fails_if_the_server_has_not_committed_it(tmp_path):
    (file := tmp_path / "file").write_bytes(b"data")
    nfs = importlib.import_module("nfs_client").Nfs(None, 512, 1, 10)
    rpc = importlib.import_module("rpc_rdma")
    nfs._create = mock.AsyncMock(return_value=([], bytes(16), 1))
    nfs._run = mock.AsyncMock(return_value=(rpc.Reader(rpc.words(4, 0)), 0))  # 0 is "unstable"
    with pytest.raises(rpc.RpcError, match="not committed"):
        asyncio.run(nfs.put(file, "/file"))
