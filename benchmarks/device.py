"""perftest under `iwarp run`, beside qperf's TCP tests. It needs Debian's perftest and qperf.

uv run python -m benchmarks.device [--rounds N]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from time import perf_counter

from benchmarks.harness import compare, digits, ratio_of
from benchmarks.tools import run_pair

_RUN = f"{sys.executable} -m iwarp run --"
_COUNTS = {"bw": 20_000, "lat": 5000}


def _qperf(test: str, size: int) -> float:
    """In GB/s, or the microseconds of a round trip."""
    client = f"qperf 127.0.0.1 -lp {{port}} -t 1 -m {size} --unify_units {test}"
    output = run_pair("qperf -lp {port}", client, pinned=False)
    figure = float(re.findall(r"= +([\d.]+)", output)[0])
    return figure / 1e9 if test == "tcp_bw" else 2 * figure / 1e3


def _perftest(test: str, size: int, flag: str) -> float:
    """In GB/s, or the median microseconds of a round trip."""
    op, kind = test.split("_")
    call = f"{_RUN} ib_{test} {flag} -F --report_gbits -s {size} -n {_COUNTS[kind]} -p {{port}}"
    output = run_pair(call, f"{call} 127.0.0.1", pinned=False)
    row = next(line.split() for line in output.splitlines() if line.split()[:1] == [str(size)])
    return float(row[3]) / 8 if kind == "bw" else float(row[4]) * (1 if op == "read" else 2)


def _seconds(command: str) -> float:
    started = perf_counter()
    subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)
    return perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description="The device, beside TCP.", allow_abbrev=False)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rows = {}
    for test in ("write_bw", "read_bw", "send_bw", "read_lat", "send_lat"):
        size, unit, theirs = (65536, "GB/s", "tcp_bw") if "bw" in test else (64, "µs", "tcp_lat")
        for flag in ("-R", "") if test in ("write_bw", "read_lat") else ("-R",):
            ours, tcp = partial(_perftest, test, size, flag), partial(_qperf, theirs, size)
            rows[f"`{f'ib_{test} {flag}'.strip()}`, {unit}"] = ours, tcp
    bare = partial(_seconds, f"{sys.executable} -c pass")
    rows["`ibv_devinfo`, from start to exit, s"] = partial(_seconds, f"{_RUN} ibv_devinfo"), bare
    print("| Program | iwarp run | Peer | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        # As in an installed package, whatever this environment says about bytecode.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=folder)
        _seconds(f"{_RUN} ibv_devinfo")
        for name, (ours, peer) in rows.items():
            if not arguments.words or any(word in name for word in arguments.words):
                mine, peers = compare(ours, {"": peer}, arguments.rounds)
                shown = digits(mine, 3), digits(peers[""], 3)
                print(f"| {name} | {' | '.join(shown)} | {ratio_of(*shown)} |", flush=True)


if __name__ == "__main__":
    main()
