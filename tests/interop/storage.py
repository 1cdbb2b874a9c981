"""The kernel's storage services in the guest, and the examples that talk to them."""

import base64
import gzip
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
_RPC_HELPERS = Path(__file__).parent / "image" / "rpc_helpers.py"
PYTHON = "/usr/bin/python3 -I -S"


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
def kernel_host(siw, port, address=None):
    """Connects the kernel to a target, by default on our side. Yields the namespace's device."""
    siw.run("load nvme-rdma")
    ours = f"-a {address or siw.host} -s {port} -n {NQN} -I {_HOST_ID}"
    host = f"-q nqn.2014-08.org.nvmexpress:uuid:{_HOST_ID}"
    siw.run(f"nvme connect -t rdma {ours} {host} --reconnect-delay 1 --ctrl-loss-tmo {PATIENCE}")
    try:
        yield siw.run("until ls /dev/nvme*n1 2>/dev/null; do sleep 0.1; done")[0]
    finally:
        siw.run(f"nvme disconnect -n {NQN}")


@contextmanager
def registering(siw, *, always):
    """Sets `register_always`, which the kernel's NVMe-oF host takes only when it is loaded."""
    setting = "Y" if always else "N"
    siw.run(
        f"echo options nvme_rdma register_always={setting} >/run/nvme.conf"
        " && { [ ! -d /sys/module/nvme_rdma ] || rmmod nvme_rdma; }"
        " && load -C /run/nvme.conf nvme-rdma"
    )
    try:
        yield
    finally:
        siw.run("until rmmod nvme_rdma; do sleep 0.1; done")


@contextmanager
def recorded(siw, port, path):
    """Saves what the kernel's two ends say to each other on that port, over the loopback link."""
    file, mark = "/run/recorded.pcap", "the-recording-ends-here"
    tcpdump = f"tcpdump -Z root -U -p -B 65536 -i lo -w {file} port {port}"
    recorder = siw.start(f"{tcpdump} 2>&1")
    while "listening on" not in (line := recorder.line()):
        print(line)
    yield
    # Once this datagram is in the file, so is all that came before it.
    siw.run(f"bash -c 'echo {mark} >/dev/udp/127.0.0.1/{port}'")
    siw.run(f"until tail -c 4096 {file} | grep -q {mark}; do sleep 0.1; done; kill {recorder.pid}")
    assert "0 packets dropped by kernel" in recorder.finish()
    packed = "".join(siw.run(f"gzip -1 <{file} | base64 && rm {file}"))
    path.write_bytes(gzip.decompress(base64.b64decode(packed)))


def fio(device, *options):
    """A command line that writes blocks, each with a checksum and its offset, and checks them."""
    engine = "--direct=1 --ioengine=libaio --iodepth=64 --rw=randwrite --randseed=1 --thread"
    checks = "--verify=crc32 --verify_fatal=1 --verify_state_save=0"
    return f"fio --name=test --filename={device} {engine} {checks} {' '.join(options)}"


def _mount_configfs(siw):
    siw.run("mountpoint -q /sys/kernel/config || mount -t configfs - /sys/kernel/config")


@contextmanager
def kernel_target(siw, inline=4096):
    """Yields the port of a target in the guest, whose namespace is 16 MiB of /dev/ram0.

    A command may bring `inline` octets of data with it, and Linux's default is a page.
    """
    port, subsystem = siw.new_port(), f"{_NVMET}/subsystems/{NQN}"
    siw.run("load brd nvmet-rdma")
    _mount_configfs(siw)
    siw.run(
        f"mkdir {subsystem} {subsystem}/namespaces/1 {_NVMET}/ports/1 && cd {subsystem}"
        " && echo 1 >attr_allow_any_host && printf /dev/ram0 >namespaces/1/device_path"
        f" && echo 1 >namespaces/1/enable && cd {_NVMET}/ports/1 && echo rdma >addr_trtype"
        f" && echo ipv4 >addr_adrfam && echo {siw.address} >addr_traddr"
        f" && echo {inline} >param_inline_data_size"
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
def kernel_nfsd(siw, *, version_3=False):
    """Exports an empty EXPORT. It fills the kernel's caches itself, in place of rpc.mountd."""
    forever, rpc = 2**31 - 1, "/proc/net/rpc"
    flags = 0x2000 | 0x400 | 0x2  # a fixed fsid, no subtree check, any port
    siw.run(f"load nfsd rpcrdma && mkdir {EXPORT} && mount -t tmpfs - {EXPORT}")
    if version_3:
        handle = "0100010000000000"  # of Linux's version 1, for the root of fsid 0
        assert siw.start(f"{PYTHON} {_RPC_HELPERS} {handle}").line() == "listening"
    versions = "+3 +4" if version_3 else "-3 +4"
    siw.run(
        f"mount -t nfsd - /proc/fs/nfsd && cd /proc/fs/nfsd && echo '{versions}' >versions"
        f" && echo 10 >nfsv4gracetime && echo 'rdma {NFS_PORT}' >portlist && echo 2 >threads"
    )
    siw.run("until grep -q Y /proc/fs/nfsd/v4_end_grace; do sleep 0.5; done")
    siw.run(
        f"echo 'nfsd {siw.host} {forever} us' >{rpc}/auth.unix.ip/channel"
        f" && echo 'nfsd {siw.address} {forever} us' >{rpc}/auth.unix.ip/channel"
        f" && echo 'us {EXPORT} {forever} {flags} 0 0 0' >{rpc}/nfsd.export/channel"
        f" && printf '%s\\n' 'us 1 \\x00000000 {forever} {EXPORT}' >{rpc}/nfsd.fh/channel"
    )
    try:
        yield
    finally:
        siw.run("echo 0 >/proc/fs/nfsd/threads && umount /proc/fs/nfsd")
        siw.run(f"umount -l {EXPORT} && rmdir {EXPORT}")


@contextmanager
def kernel_nfs_client(siw, version):
    """Mounts the guest's own export over RDMA, and yields the folder."""
    folder, options = "/run/mounted", f"vers={version},proto=rdma,port={NFS_PORT}"
    if version == "3":
        options += ",nolock,mountaddr=127.0.0.1,mountport=111,mountproto=tcp"
    else:
        options += f",clientaddr={siw.address}"
    siw.run(
        f"load nfsv3 nfsv4 && mkdir {folder}"
        f" && mount -i -t nfs -o {options},addr={siw.address} {siw.address}:/ {folder}"
    )
    try:
        yield folder
    finally:
        siw.run(f"umount -i {folder} && rmdir {folder}")
        siw.run(f"while ss -Htn state established | grep -q :{NFS_PORT}; do sleep 0.1; done")
