"""The kernel's storage services in the guest, and the examples that talk to them."""

import base64
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.interop.guest import PATIENCE
from tests.interop.namespace import TIED

EXAMPLES = Path(__file__).parents[2] / "examples" / "storage"
NQN = "nqn.2026-01.org.example:disk"
NFS_PORT, EXPORT = 20049, "/run/export"
_HOST_ID = "0c8f5f7e-2a3c-4b1d-9e57-6d1f0a4b7c21"
_NVMET = "/sys/kernel/config/nvmet"


def command(name, *arguments):
    return [*TIED, sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]


def run(name, *arguments):
    """The lines that an example prints, which is to succeed."""
    done = subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=100)
    assert (done.stderr, done.returncode) == ("", 0)
    return done.stdout.splitlines()


@contextmanager
def our_target(disk, host, port):
    """Yields the process of examples/storage/nvme_target.py, which has its `port`."""
    arguments = command("nvme_target", disk, NQN, "--listen", host, "--port", port)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, **pipes) as target:
        try:
            line = target.stdout.readline()
            assert line.startswith("listening on"), line
            target.port = int(line.rpartition(":")[2])
            yield target
        finally:
            target.terminate()
            print(rest := target.stdout.read())  # for the report of a failure
    assert "Traceback" not in rest


@contextmanager
def logging_only(siw, *expected):
    """The services are talkative. What else the kernel logs is still a failure."""
    yield
    unexpected = [line for line in siw.kernel_log() if not line.startswith(expected)]
    assert not unexpected, unexpected


@contextmanager
def kernel_host(siw, port):
    """Connects the kernel to a target on our side, and yields the namespace's device."""
    siw.run("load nvme-rdma")
    ours = f"-a {siw.host} -s {port} -n {NQN} -I {_HOST_ID}"
    host = f"-q nqn.2014-08.org.nvmexpress:uuid:{_HOST_ID}"
    siw.run(f"nvme connect -t rdma {ours} {host} --reconnect-delay 1 --ctrl-loss-tmo {PATIENCE}")
    try:
        yield siw.run("until ls /dev/nvme*n1 2>/dev/null; do sleep 0.1; done")[0]
    finally:
        siw.run(f"nvme disconnect -n {NQN}")


def fio(device, *options):
    """A command line that writes blocks, each with a checksum and its offset, and checks them."""
    engine = "--direct=1 --ioengine=libaio --iodepth=64 --rw=randwrite --randseed=1 --thread"
    checks = "--verify=crc32 --verify_fatal=1 --verify_state_save=0"
    return f"fio --name=test --filename={device} {engine} {checks} {' '.join(options)}"


def _mount_configfs(siw):
    siw.run("mountpoint -q /sys/kernel/config || mount -t configfs - /sys/kernel/config")


@contextmanager
def kernel_target(siw):
    """Yields the port of a target in the guest, whose namespace is 16 MiB of /dev/ram0."""
    port, subsystem = siw.new_port(), f"{_NVMET}/subsystems/{NQN}"
    siw.run("load brd nvmet-rdma")
    _mount_configfs(siw)
    siw.run(
        f"mkdir {subsystem} {subsystem}/namespaces/1 {_NVMET}/ports/1 && cd {subsystem}"
        " && echo 1 >attr_allow_any_host && printf /dev/ram0 >namespaces/1/device_path"
        f" && echo 1 >namespaces/1/enable && cd {_NVMET}/ports/1 && echo rdma >addr_trtype"
        f" && echo ipv4 >addr_adrfam && echo {siw.address} >addr_traddr"
        f" && echo {port} >addr_trsvcid && ln -s {subsystem} subsystems/"
    )
    try:
        yield port
    finally:
        siw.run(
            f"rm {_NVMET}/ports/1/subsystems/{NQN}"
            f" && rmdir {_NVMET}/ports/1 {subsystem}/namespaces/1 {subsystem}"
        )


def iser_between_the_kernels_own_ends(siw, line):
    """Runs a shell line on a disk that iSER reaches. Returns a capture of the loopback link."""
    iqn, core = "iqn.2026-01.org.example:disk", "/sys/kernel/config/target/core/fileio_0/disk"
    group, port = f"/sys/kernel/config/target/iscsi/{iqn}/tpgt_1", siw.new_port()
    node = f"iscsiadm -m node -T {iqn} -p {siw.address}:{port} -I iser"
    siw.run("load ib_iser ib_isert target_core_file sd_mod")
    _mount_configfs(siw)
    # A portal listens on TCP too, and siw needs that port, so TCP's is left in another namespace.
    siw.run(
        f"mkdir -p {core} {group}/lun/lun_0 && cd {core}"
        " && printf fd_dev_name=/run/iser.img,fd_dev_size=1048576 >control && echo 1 >enable"
        f" && cd {group} && ln -s {core} lun/lun_0/disk && echo 0 >attrib/authentication"
        " && echo 1 >attrib/generate_node_acls && echo 0 >attrib/demo_mode_write_protect"
        f" && unshare --net mkdir np/0.0.0.0:{port} && echo 1 >np/0.0.0.0:{port}/iser"
        " && echo 1 >enable"
    )
    siw.run(
        "mount -t tmpfs - /etc/iscsi && mkdir -p /run/lock && cd /etc/iscsi && touch iscsid.conf"
        " && echo InitiatorName=iqn.2026-01.org.example:host >initiatorname.iscsi"
    )
    siw.start("iscsid --foreground")
    recorder = siw.start(f"tcpdump -Z root -U --immediate-mode -i lo -w /run/iser.pcap port {port}")
    siw.run("until [ -s /run/iser.pcap ] && iscsiadm -m session; [ $? = 21 ]; do sleep 0.2; done")
    siw.run(f"{node} -o new && {node} --login && until [ -b /dev/sda ]; do sleep 0.1; done")
    siw.run(f"{line} && {node} --logout && sleep 1 && kill {recorder.pid}")
    recorder.finish()
    return base64.b64decode("".join(siw.run("base64 /run/iser.pcap")))


@contextmanager
def kernel_nfsd(siw):
    """Exports an empty EXPORT. It fills the kernel's caches itself, in place of rpc.mountd."""
    forever, rpc = 2**31 - 1, "/proc/net/rpc"
    flags = 0x2000 | 0x400 | 0x2  # a fixed fsid, no subtree check, any port
    siw.run(f"load nfsd rpcrdma && mkdir {EXPORT} && mount -t tmpfs - {EXPORT}")
    siw.run(
        "mount -t nfsd - /proc/fs/nfsd && cd /proc/fs/nfsd && echo '-3 +4' >versions"
        f" && echo 10 >nfsv4gracetime && echo 'rdma {NFS_PORT}' >portlist && echo 2 >threads"
    )
    siw.run("until grep -q Y /proc/fs/nfsd/v4_end_grace; do sleep 0.5; done")
    siw.run(
        f"echo 'nfsd {siw.host} {forever} us' >{rpc}/auth.unix.ip/channel"
        f" && echo 'us {EXPORT} {forever} {flags} 0 0 0' >{rpc}/nfsd.export/channel"
        f" && printf '%s\\n' 'us 1 \\x00000000 {forever} {EXPORT}' >{rpc}/nfsd.fh/channel"
    )
    try:
        yield
    finally:
        siw.run("echo 0 >/proc/fs/nfsd/threads && umount /proc/fs/nfsd")
        siw.run(f"umount -l {EXPORT} && rmdir {EXPORT}")
