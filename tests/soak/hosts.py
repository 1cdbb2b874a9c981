"""Two hosts, each a network namespace, joined by a link that loses packets. It needs root.

The namespaces have no names, and their processes die with this one, however it ends. So nothing is
ever left to remove, and nothing outside them is changed.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from tests.interop.namespace import TIED

PROGRAMS = "ip", "nft", "nsenter", "setpriv", "unshare"
_ROOT = Path(__file__).parents[2]
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
_RULES = """
flush ruleset
table ip link {{
    chain in {{
        type filter hook input priority 0
        counter
        numgen random mod 1000 <= {last} counter drop
    }}
}}
"""


class Host:
    def __init__(self, stack, address):
        self._stack, self.address = stack, address
        holder = self._start("unshare", "--net", "sh", "-c", "echo made && exec cat")
        if holder.stdout.readline() != "made\n":
            raise OSError("cannot make a network namespace")
        self.pid = holder.pid
        self._enter = "nsenter", f"--net=/proc/{self.pid}/ns/net"

    def _start(self, *command):
        process = subprocess.Popen([*TIED, *command], cwd=_ROOT, **_PIPES)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def python(self, *arguments):
        return self._start(*self._enter, sys.executable, *map(str, arguments))

    def run(self, line, input=None):
        command = [*self._enter, *line.split()]
        return subprocess.check_output(command, input=input, text=True)

    def lose(self, share):
        """Drops that share of the packets that arrive, at random."""
        self.run("nft -f -", _RULES.format(last=round(share * 1000) - 1))

    def packets(self):
        """How many have arrived, and how many of those were dropped."""
        items = json.loads(self.run("nft --json list ruleset"))["nftables"]
        parts = [part for item in items if "rule" in item for part in item["rule"]["expr"]]
        return [part["counter"]["packets"] for part in parts if "counter" in part]


@contextlib.contextmanager
def joined():
    with contextlib.ExitStack() as stack:
        one, other = Host(stack, "192.0.2.1"), Host(stack, "192.0.2.2")
        one.run(f"ip link add wire type veth peer name wire netns {other.pid}")
        for host in (one, other):
            host.run(f"ip address add {host.address}/30 dev wire")
            host.run("ip link set wire gso_max_segs 1 up")  # so that a packet is one segment
        yield one, other
