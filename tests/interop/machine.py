"""Builds and boots the emulated machine, at the far end of a tap device."""

import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.interop.namespace import TIED

HOST, GUEST, TAP = "192.0.2.1", "192.0.2.2", "tap0"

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
    kernel_line = f"console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests address={GUEST}"
    return [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "1024"),
        *("-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"),
        *("-kernel", folder / "vmlinuz", "-initrd", folder / "initrd", "-append", kernel_line),
        "-virtfs",
        "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        # Without vnet_hdr there are no offloads, so segments arrive as they would from a wire.
        *("-netdev", f"tap,id=net,ifname={TAP},script=no,downscript=no,vnet_hdr=off"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
    ]


@contextmanager
def booted(namespace, folder):
    """Yields the file that the guest's console goes to, once the guest takes commands."""
    console = folder / "console"
    with namespace.entered(), console.open("wb") as output:
        ip("link set lo up")
        ip(f"tuntap add {TAP} mode tap")
        ip(f"address add {HOST}/24 dev {TAP}")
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
