"""What a test can do to the machine that runs siw, be it `Emulated` or `Remote`."""

import itertools

import pytest

from tests.interop.machine import Emulated
from tests.interop.shell import PATIENCE, Process

__all__ = ["LARGEST_MTU", "PATIENCE", "Guest"]

LARGEST_MTU = 65520

_PARAMETERS = "/sys/module/siw/parameters"
_STOCK = {
    "mpa_version": 2,
    "mpa_crc_required": False,
    "mpa_crc_strict": False,
    "peer_to_peer": False,
    "try_gso": False,
    "relaxed_ird_negotiation": True,
    "reply_pause_ms": 0,
}
_NO_PORT_MAPPER = "iwpm_register_pid: Unable to send"  # said once; siw needs no such daemon
_BUSY_HOST = "hrtimer: interrupt took"  # the emulator was kept waiting for a core

_ports = itertools.count(20000)


class Guest:
    """One test's use of the machine. `restore` undoes it."""

    def __init__(self, machine=None):
        self._machine = machine or Emulated()
        self.host, self.address = next(iter(self._machine.addresses.values()))  # ours, and siw's
        self._processes = []
        self._changed = set()
        self._mtu = self._machine.mtu

    def new_port(self):
        return next(_ports)

    def _spawn(self, line):
        self._processes.append(Process(self._machine.shell(), line))
        return self._processes[-1]

    def run(self, line):
        return self._spawn(line).finish()

    def start(self, command):
        """Starts one program, which is killed if it outlasts the test."""
        return self._spawn(f"exec {command}")

    def serve(self, command, port):
        """Starts a program, and waits until it listens on `port`."""
        server = self.start(command)
        listens = f"grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6"
        # The port shows before siw is ready to accept, so the call must have returned too.
        asleep = f"read _ _ state _ </proc/{server.pid}/stat && [ $state = S ]"
        self.run(f"until {listens} && {asleep}; do kill -0 {server.pid} || exit; done")
        return server

    def configure(self, **parameters):
        """Sets what a stock siw fixes at compile time, or skips the test."""
        changes = {
            name: value
            for name, value in parameters.items()
            if value != _STOCK[name] or name in self._changed
        }
        if changes and not self._machine.configurable:
            pytest.skip(f"needs the emulated guest, to set siw's {' and '.join(changes)}")
        self._changed |= changes.keys()
        if lines := [f"echo {value:d} >{_PARAMETERS}/{name}" for name, value in changes.items()]:
            self.run(" && ".join(lines))

    def set_mtu(self, mtu):
        """Gives the link this MTU, or skips the test."""
        if mtu == self._mtu:
            return
        if not self._machine.configurable:
            pytest.skip(f"needs an MTU of {mtu}, and the link's is {self._mtu}")
        self._mtu = mtu
        self._machine.set_mtu(mtu)

    def widen_link(self):
        """For bulk data, since each packet is dear to the emulated guest."""
        if self._machine.configurable:
            self.set_mtu(LARGEST_MTU)

    def use_ip(self, version):
        """Makes `host` and `address` those of IPv4 or IPv6, or skips the test."""
        if version not in self._machine.addresses:
            pytest.skip(f"needs an IPv{version} address: name one with --siw-address")
        self.host, self.address = self._machine.addresses[version]

    def may_crash(self):
        """Skips, except in the emulated guest."""
        if not self._machine.configurable:
            pytest.skip("needs the emulated guest, since a failure would crash the kernel")

    def kernel_log(self):
        """Takes the kernel's new messages. A test fails if it leaves any."""
        lines = self._machine.kernel_log()
        return [line for line in lines if not line.startswith((_NO_PORT_MAPPER, _BUSY_HOST))]

    def close(self):
        for process in self._processes:
            process.close()

    def restore(self):
        if running := [process for process in self._processes if process.status is None]:
            pids = " ".join(str(process.pid) for process in running)
            gone = "while kill -0 $pid; do :; done"
            self.run(f"for pid in {pids}; do kill -9 $pid; {gone}; done")
        self.configure(**{name: _STOCK[name] for name in self._changed})
        self.set_mtu(self._machine.mtu)
