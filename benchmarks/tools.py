"""The C programs that one would pick instead, from Debian: iperf3, ucx-utils and libfabric-bin."""

import json
import os
import socket
import subprocess
import time
from functools import partial
from pathlib import Path

from benchmarks.harness import MIB, pin

_UCX = {**os.environ, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port: int = sock.getsockname()[1]
        return port


def _listens(port: int) -> bool:
    lines = [line for name in ("tcp", "tcp6") for line in _table(name)]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in map(str.split, lines))


def _table(name: str) -> list[str]:
    path = Path("/proc/net", name)
    return path.read_text().splitlines()[1:] if path.exists() else []


def run_pair(server: str, client: str, *, pinned: bool = True) -> str:
    """Runs both with {port} filled in, and returns the client's output."""
    port = _free_port()
    with subprocess.Popen(
        server.format(port=port).split(),
        env=_UCX,
        stdout=subprocess.DEVNULL,
        preexec_fn=partial(pin, 0) if pinned else None,
    ) as process:
        try:
            while process.poll() is None and not _listens(port):
                time.sleep(0.01)
            command = client.format(port=port).split()
            pinning = partial(pin, 1) if pinned else None
            return subprocess.check_output(
                command, env=_UCX, text=True, timeout=120, preexec_fn=pinning
            )
        finally:
            process.kill()


def iperf3() -> float:
    """Octets a second."""
    output = run_pair(
        "iperf3 -s -1 -B 127.0.0.1 -p {port}", "iperf3 -c 127.0.0.1 -p {port} -t1 -l1M -J"
    )
    return float(json.loads(output)["end"]["sum_received"]["bits_per_second"]) / 8


def _ucx(test: str, size: int, count: int) -> list[float]:
    client = f"ucx_perftest 127.0.0.1 -p {{port}} -t {test} -s {size} -n {count} -w 20 -f -v"
    return list(map(float, run_pair("ucx_perftest -p {port}", client).splitlines()[-1].split(",")))


def ucx_bandwidth(test: str, count: int) -> float:
    return _ucx(test, MIB, count)[-1] * MIB


def ucx_message_rate() -> float:
    return _ucx("tag_bw", 64, 100_000)[-1]


def ucx_round_trip() -> float:
    """In microseconds. These tools report half of one."""
    return 2 * _ucx("tag_lat", 64, 20_000)[1]


def libfabric_round_trip() -> float:
    both = "fi_pingpong -p tcp -e msg -d lo -S 64 -I 20000"
    output = run_pair(both + " -B {port}", both + " -P {port} 127.0.0.1")
    return 2 * float(output.splitlines()[-1].split()[-2])
