"""Runs iwarp and its peers in turn on loopback, and prints medians and ratios.

uv run --group bench python -m benchmarks.run [--rounds N] [--plot FILE] [WORD ...]
"""

import argparse
import os
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import iwarp
from benchmarks import checksum, ours, plain, tools
from benchmarks.harness import DEPTH, MIB, Trial, compare, digits, measure, ratio_of

OPS = "write", "read", "send"
_SCALES = {"GB/s": 1e9, "MB/s": 1e6, "us": 1, "k/s": 1e3}


class Row(NamedTuple):
    work: str
    unit: str
    trial: Trial
    peers: dict[str, Trial]


def _stream(op: str, **options: Any) -> Trial:
    return partial(measure, ours.target, ours.stream, op=op, size=MIB, **options)


def _twin() -> float:
    with mock.patch.dict(os.environ, IWARP_ACCEL="python"):
        return measure(ours.target, ours.stream, op="write", size=1 << 14)


def _rows() -> list[Row]:
    socket: dict[str, Trial] = {"socket": partial(measure, plain.sink, plain.source)}
    loop: dict[str, Trial] = {"asyncio": partial(measure, plain.asyncio_sink, plain.asyncio_source)}
    ping: dict[str, Trial] = {"socket": partial(measure, plain.echo, plain.ping)}
    others: dict[str, dict[str, Trial]] = {
        "write": {
            "iperf3": tools.iperf3,
            "UCX put": partial(tools.ucx_bandwidth, "ucp_put_bw", 300),
        },
        "read": {"UCX get": partial(tools.ucx_bandwidth, "ucp_get", 300)},
        "send": {"UCX tag": partial(tools.ucx_bandwidth, "tag_bw", 2000)},
    }
    rows = []
    for size in (65536, 1460, 64):
        sums: dict[str, Trial] = {
            name: partial(checksum.rate, name, size) for name in checksum.PEERS
        }
        rows.append(Row(f"CRC32c of {size:,}", "GB/s", partial(checksum.rate, "iwarp", size), sums))
    for op in OPS:
        name, awaited = f"1 MiB {op.title()}", (ours.asyncio_target, ours.asyncio_stream)
        rows += [
            Row(name, "GB/s", _stream(op), socket | others[op]),
            Row(f"{name}, MULPDU 1,442", "GB/s", _stream(op, mulpdu=1442), socket),
            Row(f"{name}, markers", "GB/s", _stream(op, markers=True), socket),
            Row(f"{name}, asyncio", "GB/s", partial(measure, *awaited, op=op), loop),
        ]
    small = partial(measure, ours.target, size=64)
    libraries = {"UCX": tools.ucx_round_trip, "libfabric": tools.libfabric_round_trip}
    batches = partial(small, ours.batches, op="send")
    return [
        *rows,
        Row(
            "64-octet Send and answer",
            "us",
            partial(measure, ours.echo, ours.ping),
            ping | libraries,
        ),
        Row(
            "64-octet Send and answer, busy polling",
            "us",
            partial(measure, ours.echo, ours.ping, busy_poll=0.001),
            ping | libraries,
        ),
        Row("64-octet Write and flush", "us", partial(small, ours.one_at_a_time, op="write"), ping),
        Row("64-octet Read", "us", partial(small, ours.one_at_a_time, op="read"), ping),
        Row(
            "64-octet Read, target busy",
            "us",
            partial(small, ours.one_at_a_time, op="read", busy=True),
            ping,
        ),
        Row(
            "FetchAdd, target busy",
            "us",
            partial(small, ours.one_at_a_time, op="fetch_add", busy=True),
            ping,
        ),
        Row("64-octet post_read and cq.wait", "us", partial(small, ours.posted, op="read"), ping),
        Row(
            "64-octet Send and answer, asyncio",
            "us",
            partial(measure, ours.asyncio_echo, ours.asyncio_ping),
            {"asyncio": partial(measure, plain.asyncio_echo, plain.asyncio_ping)},
        ),
        Row("64-octet Sends in batches", "k/s", batches, {"UCX tag": tools.ucx_message_rate}),
        Row(
            f"4 KiB Reads at depth {DEPTH}",
            "k/s",
            partial(measure, ours.target, partial(ours.posted, depth=DEPTH), op="read", size=4096),
            {"socket": partial(measure, plain.store, plain.pipeline, size=4096)},
        ),
        Row(
            "Connect, one exchange, close",
            "us",
            partial(measure, ours.doorman, ours.visitor),
            {"socket": partial(measure, plain.doorman, plain.visitor)},
        ),
        Row("16 KiB Write, Python twin", "MB/s", _twin, {}),
    ]


def _plot(ratios: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.2f", padding=3)
    axes.axvline(1, color="gray", linestyle="--")
    axes.invert_yaxis()
    axes.set_xlabel("iwarp's rate, as a fraction of a plain socket's or asyncio's")
    figure.savefig(path, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Compares iwarp with its peers on loopback.", allow_abbrev=False
    )
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="PNG")
    arguments = parser.parse_args()
    print(
        f"Backend {iwarp.accel.BACKEND}\n\n| Work | iwarp | Peers, and iwarp's figure over theirs |"
    )
    print("|---|---|---|")
    ratios = {}
    for row in _rows():
        if arguments.words and not any(word in row.work for word in arguments.words):
            continue
        mine, peers = compare(row.trial, row.peers, arguments.rounds)
        scale = _SCALES[row.unit]
        ours_shown = digits(mine / scale, 3)
        shown = {name: digits(figure / scale, 3) for name, figure in peers.items()}
        cells = [f"{name} {its}: {ratio_of(ours_shown, its)}x" for name, its in shown.items()]
        print(f"| {row.work} | {ours_shown} {row.unit} | {'; '.join(cells)} |", flush=True)
        if "MiB" in row.work:
            ratios[row.work] = mine / next(iter(peers.values()))
    if arguments.plot:
        _plot(ratios, arguments.plot)


if __name__ == "__main__":
    main()
