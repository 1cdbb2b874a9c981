"""The analyser finds no error in what the kernel's own two ends say to each other under load.

A clean result would also come from a recording that lacks the load, or from checks that have
stopped. So each test accounts for the load's octets, and allows no finding about the capture.
"""

import shlex
import subprocess

import pytest

from tests.capture.storage import Commands
from tests.interop import storage
from tests.interop.storage import NFS_PORT, PYTHON, fio, logging_only
from tests.programs import require

KIB, JOBS = 1024, 3
EACH = 512 * KIB  # what one job writes, and then reads
PAGES = 32
STOP_CHECKS = "gap", "cut-off", "snap-length", "inferred", "limit", "command-limit", "unchecked"
# One page is written to many blocks in one call, and many blocks are then read into it.
ONE_PAGE = f"""
import mmap, os, sys
device, pages = os.open(sys.argv[1], os.O_RDWR | os.O_DIRECT), [mmap.mmap(-1, 4096)] * {PAGES}
assert os.pwritev(device, pages, 8 << 20) == os.preadv(device, pages, 8 << 20) == {PAGES} * 4096
"""
pytestmark = pytest.mark.usefixtures("emulated")


def load(target, *options):
    """Random octets would make the recording slow to fetch, so a block repeats its offset."""
    jobs = f"--numjobs={JOBS} --size={EACH} --offset_increment={EACH} --iodepth_batch_submit=16"
    return fio(target, jobs, "--verify=pattern --verify_pattern=%o", *options)


def healthy(path):
    result = Commands(path)
    assert [each for each in result.findings if each.severity == "error"] == []
    assert [each for each in result.findings if each.rule in STOP_CHECKS] == []
    assert all(each.request and each.reply for each in result.connections)
    return result


def named(result, name):
    return [each for each in result.commands if each.name == name]


def most_open(commands):
    steps = [(each.packet, 1) for each in commands]
    steps += [(each.response_packet, -1) for each in commands]
    now = most = 0
    for _, step in sorted(steps):
        now += step
        most = max(most, now)
    return most


def tshark_values(path, field):
    command = [require("tshark"), "-n", "-r", path, "-Tfields", "-e", field]
    command += ["-otcp.try_heuristic_first:TRUE"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return set(shown.replace(",", " ").split())


def check_nfs(path, version):
    result = healthy(path)
    assert {each.protocol for each in result.commands} == {"rpc"}
    major, _, minor = version.partition(".")
    assert tshark_values(path, "nfs.minorversion") == ({minor} if minor else set())
    for name in "WRITE", "READ":
        # The client repeats those that cross another job's OPEN, and so get NFS4ERR_OLD_STATEID.
        commands = [each for each in named(result, name) if not each.failed]
        assert {each.status for each in commands} == {f"NFS{major}_OK"}
        assert sum(each.octets for each in commands) == JOBS * EACH
        assert {bool(each.transfers) for each in commands} == {False, True}  # inline, and chunks
    assert most_open(named(result, "WRITE")) > 1
    assert f"NFS{major}ERR_NOENT" in {each.status for each in result.commands if each.failed}
    [listing, *_] = named(result, "READDIR" if minor else "READDIRPLUS")
    assert listing.transfers  # a Reply chunk
    if not minor:
        assert {each.status for each in named(result, "NFSACL GETACL")} == {"NFS3_OK"}


@pytest.mark.timeout(400, func_only=True)
def test_the_kernels_nfs(siw, tmp_path):
    """The versions share one test, since the server takes ten seconds to start."""
    versions = "3", "4.0", "4.1", "4.2"
    talk = "NFS", "RPC", "nfs", "svc", "Key type", "FS-Cache", "netfs"
    with logging_only(siw, *talk), storage.kernel_nfsd(siw, version_3=True):
        siw.run(f"cd {storage.EXPORT} && touch $(seq -f a-file-with-a-long-name-%g 100)")
        for version in versions:
            siw.run(f"truncate -s {JOBS * EACH} {storage.EXPORT}/{version}")
            with (
                storage.recorded(siw, NFS_PORT, tmp_path / version),
                storage.kernel_nfs_client(siw, version) as folder,
            ):
                listing = siw.start(f"ls -l {folder}")
                siw.run(load(f"{folder}/{version}", "--bssplit=1k/50:32k/50"))
                siw.run(f"cd {folder} && mkdir new && mv new old && rmdir old && [ ! -e missing ]")
                assert len(listing.finish()) > 100
    for version in versions:
        check_nfs(tmp_path / version, version)


@pytest.mark.parametrize("always", [True, False], ids=["register_always=Y", "register_always=N"])
def test_the_kernels_nvme(siw, tmp_path, always):
    with (
        logging_only(siw, "nvme", "brd", "Key type"),
        storage.registering(siw, always=always),
        storage.kernel_target(siw, inline=KIB) as port,  # so that a page has to be read
        storage.recorded(siw, port, path := tmp_path / "nvme"),
        storage.kernel_host(siw, port, siw.address) as device,
    ):
        siw.run(load(device, "--bssplit=1k/50:32k/50"))
        siw.run(f"echo 4 >/sys/block/{device.removeprefix('/dev/')}/queue/max_sectors_kb")
        siw.run(f"{PYTHON} -c {shlex.quote(ONE_PAGE)} {device}")
    result = healthy(path)
    writes, reads = named(result, "Write"), named(result, "Read")
    assert {(each.protocol, each.status) for each in writes + reads} == {("nvme", "Success")}
    assert sum(each.octets for each in writes) == JOBS * EACH + PAGES * 4096
    assert sum(each.octets for each in reads) >= JOBS * EACH + PAGES * 4096  # and the partitions
    assert [each.octets for each in writes[-PAGES:] + reads[-PAGES:]] == [4096] * 2 * PAGES
    assert {bool(each.transfers) for each in writes} == {False, True}
    assert most_open(writes[-PAGES:] + reads[-PAGES:]) > 1
    # Without `register_always`, that page is one place in the STag of all memory.
    queue = reads[-1].connection
    on_queue = [each for each in result.messages if each.connection == queue]
    for op in "read_request", "write":
        moves = [each for each in on_queue if each.op == op][-PAGES:]
        assert len({(each.stag, each.offset) for each in moves}) == (PAGES if always else 1)
