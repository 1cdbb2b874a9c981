"""A real machine that runs siw, reached by the user's ssh command. Its settings are left alone."""

import ipaddress
import json
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from tests.interop.namespace import TIED
from tests.interop.shell import Process

_WITNESS = Path(__file__).parent / "image" / "witness.c"
_NEEDED = "cc ip rdma dmesg stdbuf rping rdma_client rdma_server ucmatose ib_write_bw"
_LEAVING = 5
_STAMPED = re.compile(r"\[ *(\d+\.\d+)\] (.*)")
# Such a machine has other things to log.
_RELEVANT = re.compile(r"siw|rdma|iw_?cm|iwpm|infiniband|ib_core|BUG|WARNING:|Oops:")


class Unfit(Exception):
    """The machine cannot run the tests."""


class Remote:
    """It has the members of `Emulated`."""

    configurable = False

    def __init__(self, ssh):
        self._ssh = shlex.split(ssh)
        self._path = "$PATH:/usr/sbin:/sbin"
        self._logged_until = -1.0
        self._complaint = ""  # the last ssh's
        self.addresses, self.mtu, self.broken_by = {}, None, None

    def entered(self):
        return nullcontext()

    @contextmanager
    def shell(self):
        ours, theirs = socket.socketpair()
        with ours, tempfile.TemporaryFile("w+", errors="replace") as errors:
            with theirs:
                command = [*TIED, *self._ssh, "sh"]
                ssh = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=errors)
            try:
                ours.sendall(f"PATH={self._path}\n".encode())
                yield ours
            finally:
                _end(ssh, ours)
                errors.seek(0)
                self._complaint = errors.read()
                sys.stderr.write(self._complaint)

    def kernel_log(self):
        """The log is the machine's own, so it is read and never cleared."""
        stamped = filter(None, map(_STAMPED.fullmatch, self._run("dmesg")))
        new = [match for match in stamped if float(match[1]) > self._logged_until]
        self._logged_until = max((float(match[1]) for match in new), default=self._logged_until)
        return [match[2] for match in new if _RELEVANT.search(match[2])]

    def crash(self):
        return None  # there is no console, so only the log can tell

    def _run(self, line, failure="a command failed there"):
        try:
            process = Process(self.shell(), line)
        except (OSError, ValueError) as error:
            cause = self._complaint.strip() or error
            raise Unfit(f"`{shlex.join(self._ssh)}` gave no quiet shell: {cause}") from None
        lines = list(iter(process.line, None))
        if process.status:
            raise Unfit(f"{failure}: {' '.join(lines[-5:])}")
        return lines

    def _survey(self, addresses):
        find = 'command -v $each >/dev/null || missing="$missing $each"'
        self._run(
            f'for each in {_NEEDED}; do {find}; done; echo $missing; [ -z "$missing" ]',
            "it lacks these programs",
        )
        self._run("dmesg >/dev/null", "its kernel log cannot be read, so log in as root")
        addresses = addresses or self._run("echo $SSH_CONNECTION")[0].split()[2:3]
        if not addresses:
            raise Unfit("its address is unknown: name it with --siw-address")
        links = json.loads("".join(self._run("ip -json address")))
        devices = json.loads("".join(self._run("rdma -j link")) or "[]")
        with_rdma = [link for link in links if link["ifname"] in {d.get("netdev") for d in devices}]
        mtus = {
            ipaddress.ip_address(each["local"]): link["mtu"]
            for link in with_rdma
            for each in link["addr_info"]
        }
        for text in addresses:
            try:
                address = ipaddress.ip_address(text)
            except ValueError as error:
                raise Unfit(error) from None
            if address not in mtus:
                raise Unfit(f"{address} is on no link of its that has an RDMA device")
            self.addresses[address.version] = _our_address(address), str(address)
            self.mtu = mtus[address]
        self.addresses = dict(sorted(self.addresses.items()))

    @contextmanager
    def prepared(self, addresses):
        """Checks the machine, and keeps the witness in a temporary folder there."""
        self._survey(addresses)
        (folder,) = map(shlex.quote, self._run("mktemp -d", "it has no temporary folder"))
        try:
            source = shlex.quote(_WITNESS.read_text())
            self._run(
                f"printf %s {source} | cc -xc -o {folder}/witness - -lrdmacm -libverbs -lz",
                "the witness does not compile there, and needs librdmacm-dev and zlib1g-dev",
            )
            self._path = f"{folder}:{self._path}"
            yield self
        finally:
            self._run(f"rm -r {folder}")


def _end(ssh, sock):
    """It may leave by itself, since killing one can take the next on a shared connection too."""
    with suppress(OSError, subprocess.TimeoutExpired):
        sock.settimeout(_LEAVING)
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(1 << 16):
            pass
        ssh.wait(_LEAVING)
    ssh.kill()
    ssh.wait()


def _our_address(theirs):
    family = socket.AF_INET if theirs.version == 4 else socket.AF_INET6
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        try:
            sock.connect((str(theirs), 9))  # which picks a route, and sends nothing
        except OSError as error:
            raise Unfit(f"{theirs} cannot be reached from here: {error.strerror}") from None
        return sock.getsockname()[0]
