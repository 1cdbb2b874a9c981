"""The storage examples against the kernel's NVMe over Fabrics and NFS."""

import hashlib
import random
import signal
import subprocess
import time

import pytest

from tests.interop import matrix, storage
from tests.interop.storage import EXPORT, NQN, fio, logging_only
from tests.peer import wait_until

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("emulated")


def digest_in(siw, command):
    return siw.run(f"{command} | md5sum")[0].split()[0]


def digest(data):
    return hashlib.md5(data).hexdigest()


def complaint(name, *arguments):
    done = subprocess.run(storage.command(name, *arguments), capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").write_bytes(bytes(16 * MIB))
    return path


@matrix.storage("Our NVMe-oF host, on one queue and on two", role="initiator")
@pytest.mark.parametrize(("queues", "io_size"), [(1, 4096), (2, 128 * 1024)])
def test_our_host(siw, tmp_path, queues, io_size):
    siw.widen_link()
    ours = random.Random(queues).randbytes(MIB + 512)
    (source := tmp_path / "source").write_bytes(ours)
    with logging_only(siw, "nvmet", "brd", "Key type"), storage.kernel_target(siw) as port:
        target = siw.address, NQN, "--port", port, "--queues", queues, "--io-size", io_size
        model, namespace = storage.run("nvme_host", *target[:2], "identify", *target[2:])
        assert model.startswith("model 'Linux'")
        assert namespace == f"namespace 1: {16 * MIB} octets in blocks of 512"

        storage.run("nvme_host", *target[:2], "write", source, *target[2:], "--offset", MIB)
        written = "dd if=/dev/ram0 bs=1M skip=1 count=2 iflag=direct status=none"
        assert digest_in(siw, f"{written} | head -c {len(ours)}") == digest(ours)

        siw.run("dd if=/dev/urandom of=/dev/ram0 bs=1M count=1 iflag=fullblock oflag=direct")
        theirs = digest_in(siw, "dd if=/dev/ram0 bs=1M count=1 iflag=direct status=none")
        storage.run("nvme_host", *target[:2], "read", source, *target[2:], "--length", MIB)
        assert digest(source.read_bytes()) == theirs
        assert "invalid connect parameters" in complaint(
            "nvme_host", siw.address, "nqn.other", "identify", "--port", port
        )


@matrix.storage("Our NVMe-oF target, with `fio --verify` at depth 64", role="responder")
def test_our_target(siw, disk):
    siw.widen_link()
    with (
        logging_only(siw, "Key type", "nvme "),
        storage.our_target(disk, siw.host, siw.new_port()) as target,
        storage.kernel_host(siw, target.port) as device,
    ):
        siw.run(fio(device, "--bsrange=512-256k", "--size=12m"))
        siw.run(fio(device, "--bs=4k", "--offset=12m", "--size=2m", "--fsync=100"))
        theirs = digest_in(siw, f"dd if={device} bs=1M iflag=direct status=none")
        controller = device.removesuffix("n1")
        siw.run(f"nvme set-feature {controller} --feature-id=6 --value=0")
        [cache, *_] = siw.run(f"nvme get-feature {controller} --feature-id=6")
        assert int(cache.rpartition(":")[2], 16) == 0
        siw.run(f"nvme reset {controller}")
        assert digest_in(siw, f"dd if={device} bs=1M iflag=direct status=none") == theirs
    assert theirs == digest(disk.read_bytes()) != digest(bytes(16 * MIB))


@matrix.storage("Our NVMe-oF target is killed in mid-I/O, and restarted", role="responder")
def test_no_acknowledged_write_is_lost_with_our_target(siw, disk):
    """Each block is written once, and the kernel sends again only what had no response."""
    siw.widen_link()
    port = siw.new_port()

    def blocks_written():
        data = disk.read_bytes()
        return sum(any(data[at : at + 2]) for at in range(0, len(data), 8192))

    with (
        logging_only(siw, "Key type", "nvme ", "siw: ", "block nvme"),
        storage.our_target(disk, siw.host, port) as first,
        storage.kernel_host(siw, port) as device,
    ):
        writing = siw.start(fio(device, "--bs=8k", "--size=16m"))
        wait_until(lambda: time.sleep(0.02) or blocks_written() > 200)
        # Linux fails a command that it posts just as the connection dies, where it would retry any
        # other. So the target is stopped until the whole queue waits for it, and then killed.
        first.send_signal(signal.SIGSTOP)
        siw.run("until grep -qw 64 /sys/block/nvme*n1/inflight; do sleep 0.1; done")
        first.kill()
        first.wait()
        assert blocks_written() < 2048
        with storage.our_target(disk, siw.host, port):
            writing.finish()
            assert any("Successfully reconnected" in line for line in siw.run("dmesg"))
            assert blocks_written() == 2048
            siw.run(f"nvme disconnect -n {NQN}")


@matrix.storage("Our NFS client: Read, Write and Reply chunks", role="initiator")
def test_our_nfs_client(siw, tmp_path):
    siw.widen_link()
    source, ours = tmp_path / "source", random.Random(1).randbytes(3 * MIB + 3)
    with logging_only(siw, "NFSD", "RPC", "nfsd", "svc"), storage.kernel_nfsd(siw):
        siw.run(f"cd {EXPORT} && mkdir many && head -c 2000001 /dev/urandom >theirs")
        siw.run(f"cd {EXPORT}/many && touch $(seq -f a-file-with-a-long-name-%g 900)")
        for data in (ours, b"shorter", b""):
            source.write_bytes(data)
            assert storage.run("nfs_client", siw.address, "put", source, "/ours") == [
                f"put: {len(data)} octets"
            ]
            assert digest_in(siw, f"cat {EXPORT}/ours") == digest(data)
        storage.run(
            "nfs_client", siw.address, "get", "/theirs", source, "--depth", 100, "--io-size", 9001
        )
        assert digest(source.read_bytes()) == digest_in(siw, f"cat {EXPORT}/theirs")
        names = {line.split()[1] for line in storage.run("nfs_client", siw.address, "ls", "/many")}
        assert names == {f"a-file-with-a-long-name-{n}" for n in range(1, 901)}
        assert "No such file" in complaint("nfs_client", siw.address, "get", "/missing", source)
