"""The analyser on frames as they crossed the guest's link. These are the siw files in pcaps/."""

import socket
from contextlib import contextmanager

import pytest

import iwarp
from iwarp._cli.ping import rping
from tests.capture.packets import Result, pcap
from tests.capture.scenarios import Scenario, check_and_keep
from tests.interop import machine, storage
from tests.interop.guest import PATIENCE
from tests.interop.witness import Witness, region_of

_ALL_PROTOCOLS, _SHELL_PORT = 0x0003, machine.SHELL_PORT.to_bytes(2)
_SO_TIMESTAMP, _SO_RCVBUFFORCE = 29, 33


@contextmanager
def captured(path):
    """The frames wait in the socket's buffer, which holds these short connections."""
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as sock:
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 16 << 20)
        sock.bind((machine.TAP, _ALL_PROTOCOLS))
        yield
        sock.settimeout(0.3)
        frames, times = [], []
        try:
            while True:
                frame, [(_, _, when)], _, _ = sock.recvmsg(1 << 17, 64)
                if frame[12:14] == b"\x08\x00" and _SHELL_PORT not in (frame[34:36], frame[36:38]):
                    seconds, microseconds = memoryview(when).cast("l")
                    frames.append(frame), times.append(seconds + microseconds / 1e6)
        except TimeoutError:
            path.write_bytes(pcap(frames, times=times))


def ping_siw(**options):
    def record(siw, path):
        port = siw.new_port()
        server = siw.serve(f"rping -s -q -a {siw.address} -p {port} -S 2000", port)
        with iwarp.connect(siw.address, port, pcap=path, **options) as conn:
            next(rping.client_rounds(conn, 2000, PATIENCE))
        server.finish()

    return record


def siw_pings(parameters, **options):
    def record(siw, path):
        siw.configure(**parameters)
        with iwarp.listen(siw.host, pcap=path, **options) as listener:
            client = siw.start(f"rping -c -C 1 -a {siw.host} -p {listener.address[1]} -S 2000")
            with listener.next_request(PATIENCE).accept() as conn:
                assert list(rping.server_rounds(conn, PATIENCE)) == [2000]
        client.finish()

    return record


def refused(act):
    def record(siw, path):
        witness = Witness.listen(siw)
        conn = iwarp.connect(*witness.address, pcap=path)
        conn.flush(PATIENCE)  # siw's kernel may crash if it is still accepting when it terminates
        with pytest.raises(iwarp.Terminated), conn:
            act(conn, region_of(conn))
            conn.recv(PATIENCE)
        witness.report()
        siw.kernel_log()  # it logs an opcode that it does not know

    return record


def markers(siw, path):
    witness = Witness.listen(siw)
    with pytest.raises(iwarp.Rejected):
        iwarp.connect(*witness.address, markers=True, pcap=path)


def write_elsewhere(conn, remote):
    conn.write(b"stray", iwarp.RemoteBuffer(remote.stag ^ 0x100, remote.offset, remote.length))


TERMINATED = {"end": "terminated", "ended_by": "responder"}
SIW = {
    "revision-1": Scenario(
        "rping from siw, with revision 1 and no CRC",
        {"revision": 1, "crc": False},
        [],
        siw_pings({"mpa_version": 1}, crc=False),
    ),
    "client-server": Scenario(
        "rping from a stock siw", {"revision": 2, "crc": True, "rtr": None}, [], siw_pings({})
    ),
    "rtr-write": Scenario(
        "rping to siw, with a Write as the RTR", {"rtr": "write"}, [], ping_siw()
    ),
    "rtr-read": Scenario(
        "rping from siw, with a Read as the RTR",
        {"rtr": "read"},
        [],
        siw_pings({"peer_to_peer": True}),
    ),
    "rejection": Scenario("siw rejects markers", {"end": "rejected"}, ["rejected"], markers),
    "terminate-write": Scenario(
        "A Write to an unknown STag: 1/1/0", TERMINATED, ["terminate"], refused(write_elsewhere)
    ),
    "terminate-atomic": Scenario(
        "siw has no atomics: 0/2/6, in its swapped layout",
        TERMINATED,
        ["terminate"],
        refused(lambda conn, remote: conn.fetch_add(remote, 1, timeout=PATIENCE)),
    ),
}


@pytest.mark.parametrize("name", SIW)
def test_record(emulated, siw, name, tmp_path):
    with captured(tmp_path / "link.pcap"):
        SIW[name].record(siw, tmp_path / "own.pcap")
    on_the_link = check_and_keep(f"siw-{name}", tmp_path / "link.pcap", SIW[name])
    assert Result(tmp_path / "own.pcap").ops == on_the_link.ops


def our_nvme_host(siw, folder):
    (file := folder / "file").write_bytes(PATTERN[:32768])
    with storage.kernel_target(siw) as port, captured(folder / "link.pcap"):
        how = "--port", port, "--io-size", 8192, "--length", 32768  # too large for the capsule
        storage.run("nvme_host", siw.address, storage.NQN, "write", file, *how)
        storage.run("nvme_host", siw.address, storage.NQN, "read", file, *how)


def our_nvme_target(siw, folder):
    (disk := folder / "disk").write_bytes(PATTERN)
    with (
        storage.our_target(disk, siw.host, siw.new_port()) as target,
        captured(folder / "link.pcap"),
        storage.kernel_host(siw, target.port) as device,
    ):
        for size in ("4k", "16k"):
            siw.run(f"dd if={device} of={device} bs={size} count=2 iflag=direct oflag=direct")
        siw.run(f"! nvme read {device} --start-block 999999 --data-size 512")


def our_nfs_client(siw, folder):
    (file := folder / "file").write_bytes(PATTERN[:20001])
    with storage.kernel_nfsd(siw), captured(folder / "link.pcap"):
        storage.run("nfs_client", siw.address, "put", file, "/file", "--io-size", 8192)
        storage.run("nfs_client", siw.address, "get", "/file", file, "--io-size", 8192)
        storage.run("nfs_client", siw.address, "ls", "/")


def the_kernels_iser(siw, folder):
    copy = "dd if=/dev/sda of=/dev/sda bs=16k count=2 iflag=direct oflag=direct"
    (folder / "link.pcap").write_bytes(storage.iser_between_the_kernels_own_ends(siw, copy))


PATTERN = bytes(range(256)) * 256
STORAGE = {
    "nvme-host": Scenario(
        "Our NVMe-oF host writes to the kernel's target, and reads it back",
        {"revision": 2},
        [],
        our_nvme_host,
        connections=4,
    ),
    "nvme-target": Scenario(
        "The kernel's NVMe-oF host uses our target, and reads once beyond its end",
        {"rtr": None, "ird": 128, "ord": 0},
        [],
        our_nvme_target,
        connections=2,
    ),
    "nfs": Scenario(
        "Our NFS client puts, gets and lists a file on the kernel's server",
        {"revision": 2},
        [],
        our_nfs_client,
        connections=3,
    ),
    "iser": Scenario(
        "The kernel's iSER initiator and target, on the guest's loopback link",
        {"revision": 2, "crc": False},
        [],
        the_kernels_iser,
    ),
}


@pytest.mark.parametrize("name", STORAGE)
def test_record_storage(emulated, siw, name, tmp_path):
    STORAGE[name].record(siw, tmp_path)
    print(*siw.kernel_log(), sep="\n")  # test_storage.py judges it
    check_and_keep(f"siw-{name}", tmp_path / "link.pcap", STORAGE[name])
