"""What a test can do to the machine that runs siw. All of it goes through shell lines."""

import itertools
import socket

from tests.interop import machine

PATIENCE = 30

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
_STOCK_MTU = 1500
_NO_PORT_MAPPER = "iwpm_register_pid: Unable to send"  # said once; siw needs no such daemon
_EXIT = "guest-exit "

_ports = itertools.count(20000)


class Process:
    """A shell line that is running in the guest, whose standard error follows its output."""

    def __init__(self, command):
        self.command, self.status = command, None
        with socket.create_connection((machine.GUEST, 2222), PATIENCE) as sock:
            sock.sendall(f"{command}\n".encode())
            self._output = sock.makefile(errors="replace")
        try:
            self.pid = int(self.line())
        except BaseException:
            self.close()
            raise

    def line(self):
        """The next line of output, or None at its end."""
        if self.status is not None:
            return None
        line = self._output.readline()
        assert line, f"the guest hung up on `{self.command}`"
        text, ended, status = line.rstrip("\n").partition(_EXIT)
        if not ended:
            return text
        self.status = int(status)
        self.close()
        return text or None

    def finish(self):
        """The remaining lines of a command that is to succeed."""
        lines = list(iter(self.line, None))
        assert self.status == 0, f"`{self.command}` ended with {self.status}: {lines}"
        return lines

    def close(self):
        self._output.close()


class Guest:
    """One test's use of the guest. `restore` undoes it."""

    address = machine.GUEST
    host = machine.HOST  # our own address, as the guest sees it

    def __init__(self):
        self._processes = []
        self._changed = set()
        self._mtu = _STOCK_MTU

    def new_port(self):
        return next(_ports)

    def _spawn(self, line):
        self._processes.append(Process(line))
        return self._processes[-1]

    def run(self, line):
        return self._spawn(line).finish()

    def start(self, command):
        """Starts one program, which is killed if it outlasts the test."""
        return self._spawn(f"exec {command}")

    def serve(self, command, port):
        """Starts a program, and waits until it listens on `port`."""
        server = self.start(command)
        listens = f"grep -q ':{port:04X} 0*:0000 0A' /proc/net/tcp"
        self.run(f"until {listens}; do kill -0 {server.pid} || exit; done")
        return server

    def configure(self, **parameters):
        """Sets what a stock siw fixes at compile time."""
        self._changed |= parameters.keys()
        lines = (f"echo {value:d} >{_PARAMETERS}/{name}" for name, value in parameters.items())
        self.run(" && ".join(lines))

    def set_mtu(self, mtu):
        self._mtu = mtu
        machine.ip(f"link set {machine.TAP} mtu {mtu}")
        self.run(f"ip link set eth0 mtu {mtu}")

    def kernel_log(self):
        """Takes the kernel's new messages. A test fails if it leaves any."""
        lines = self.run("dmesg --read-clear --notime")
        return [line for line in lines if not line.startswith(_NO_PORT_MAPPER)]

    def close(self):
        for process in self._processes:
            process.close()

    def restore(self):
        if running := [process for process in self._processes if process.status is None]:
            pids = " ".join(str(process.pid) for process in running)
            gone = "while kill -0 $pid; do :; done"
            self.run(f"for pid in {pids}; do kill -9 $pid; {gone}; done")
        if self._changed:
            self.configure(**{name: _STOCK[name] for name in self._changed})
        if self._mtu != _STOCK_MTU:
            self.set_mtu(_STOCK_MTU)
