"""Builds and boots the emulated machine, at the far end of a tap device."""

import socket
import subprocess
import time
from contextlib import closing, contextmanager
from pathlib import Path

from tests.interop.namespace import TIED, Namespace
from tests.interop.shell import PATIENCE, Process

HOST, GUEST, TAP = "192.0.2.1", "192.0.2.2", "tap0"
HOST6, GUEST6 = "2001:db8::1", "2001:db8::2"
SHELL_PORT = 2222

_BUILD = Path(__file__).parent / "image" / "build"
_BUILD_TIME, _BOOT_TIME = 1200, 180


def _run(*command, timeout=60):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run([*TIED, *command], stdin=subprocess.DEVNULL, timeout=timeout, **output)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}")


def ip(arguments):
    _run("ip", *arguments.split())


def build(folder):
    # In a PID namespace, the build's own children die with it.
    contained = "unshare", "--pid", "--fork", "--kill-child", "--mount-proc"
    _run(*contained, "bash", _BUILD, folder, timeout=_BUILD_TIME)


def _qemu(folder):
    # QEMU translates a program again at each new address, and copies strings an octet at a time.
    quick = "mitigations=off cryptomgr.notests norandmaps init_on_alloc=0"
    cpu = "max,-erms,-fsrm,-la57"
    # On a busy host, the kernel would log that its emulated clocks disagree.
    quiet = "console=ttyS0 quiet panic=-1 tsc=nowatchdog"
    kernel_line = f"{quiet} {quick} address={GUEST} address6={GUEST6}"
    return [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", cpu, "-m", "1024"),
        *("-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", folder / "vmlinuz", "-initrd", folder / "initrd", "-append", kernel_line),
        "-virtfs",
        "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        # Without vnet_hdr there are no offloads, so segments arrive as they would from a wire.
        *("-netdev", f"tap,id=net,ifname={TAP},script=no,downscript=no,vnet_hdr=off"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
    ]


@contextmanager
def _booted(namespace, folder):
    """Yields the file that the guest's console goes to, once the guest takes commands."""
    console = folder / "console"
    with namespace.entered(), console.open("wb") as output:
        ip("link set lo up")
        ip(f"tuntap add {TAP} mode tap")
        ip(f"address add {HOST}/24 dev {TAP}")
        ip(f"address add {HOST6}/64 dev {TAP} nodad")
        ip(f"link set {TAP} up")
        qemu = subprocess.Popen(
            [*TIED, *_qemu(folder)], stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + _BOOT_TIME
        while "guest-ready" not in (text := console.read_text(errors="replace")):
            if qemu.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the siw guest did not come up:\n{text}")
            time.sleep(0.1)
        yield console
    finally:
        qemu.kill()
        qemu.wait()


class Emulated:
    """The guest, to a thread that is in its namespace. `Remote` has the same members."""

    configurable = True
    mtu = 1500

    def __init__(self, namespace=None, console=None):
        self.namespace, self.console, self.broken_by = namespace, console, None
        self.addresses = {4: (HOST, GUEST), 6: (HOST6, GUEST6)}

    def entered(self):
        return self.namespace.entered()

    def shell(self):
        return socket.create_connection((GUEST, SHELL_PORT), PATIENCE)

    def set_mtu(self, mtu):
        ip(f"link set {TAP} mtu {mtu}")
        Process(self.shell(), f"ip link set eth0 mtu {mtu}").finish()

    def kernel_log(self):
        return Process(self.shell(), "exec dmesg --read-clear --notime").finish()

    def crash(self):
        """What the console shows of a crash, after which the shell may never answer."""
        text = self.console.read_text(errors="replace")
        return text if "Oops:" in text else None


@contextmanager
def emulated(folder):
    build(folder)
    with closing(Namespace()) as namespace, _booted(namespace, folder) as console:
        yield Emulated(namespace, console)
