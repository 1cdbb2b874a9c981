"""`iwarp dissect`: its arguments. The work is in `run`, which other commands never load."""

import argparse
from functools import partial

from iwarp._cli import arguments as common
from iwarp._cli.dissect import terms


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "dissect",
        help="explain the iWARP in a capture",
        description="Says what went wrong, worst first, and then what the connections negotiated"
        " and did. The exit status is 1 if a finding is an error, or there is no iWARP to show.",
    )
    add, number = parser.add_argument, common.whole_number
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="pcap, pcapng or Network Monitor, compressed or not; - is stdin",
    )
    add("--merge", action="store_true", help="read the files as one capture, in time order")
    add("--all", action="store_true", help="show every connection and finding, past 80 lines")
    add("--commands", action="store_true", help="list each storage command and its status")
    add(
        "--protocol",
        choices=["nvme", "rpc", "smbd", "iser"],
        help="the protocol above RDMAP (default: recognise it for each connection)",
    )
    form = parser.add_mutually_exclusive_group().add_argument
    form("--timeline", action="store_true", help="print a line for each message")
    form("--json", action="store_true", help="print JSON Lines")
    add("--html", metavar="PAGE", help="also write a page of ladder diagrams; - is stdout")
    add(
        "--payloads",
        action="store_true",
        help="show payloads (with no --json or --html, a timeline)",
    )
    add("--extract", metavar="FOLDER", help="write each message's payload to a file there")
    add(
        "--max-payload",
        type=number(1, 1 << 32),
        default=64 << 20,
        metavar="OCTETS",
        help="the most of one message for --extract and --json (default: 64 MiB)",
    )
    add(
        "--esp-key",
        action="append",
        default=[],
        metavar="SPI:[ALGORITHM:]KEY",
        help="decrypt ESP; the key is in hex with its salt, and the algorithm is aes-gcm (default),"
        " aes-cbc, aes-ctr, chacha20-poly1305 or null",
    )
    add(
        "--esp-keys",
        action="append",
        default=[],
        metavar="FILE",
        help="such keys, one a line; or the output of ip xfrm state, or Wireshark's esp_sa",
    )
    _add_filters(parser)
    parser.set_defaults(run=_run)


def _add_filters(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "filters",
        "What is shown must pass every filter. Repeat --host, --port, --stag or --op to accept any"
        " of several values. A TIME is seconds after the capture's first packet, seconds since"
        " 1970, a time of day such as 14:03:22, or an ISO 8601 date and time. A time with no"
        " zone is local.",
    ).add_argument
    any_of = partial(add, action="append", default=[])
    number = common.whole_number
    add("--connection", type=number(1, 1 << 62), metavar="N", help="show only this connection")
    any_of(
        "--host",
        type=terms.network,
        metavar="ADDRESS",
        help="an address or CIDR network, at one end",
    )
    any_of("--port", type=number(0, 0xFFFF), help="a TCP port, at either end")
    any_of(
        "--stag",
        type=terms.stag,
        help="messages and commands that name it; hex with 0x, or decimal",
    )
    any_of(
        "--op",
        type=terms.op,
        help="messages of this kind, such as send, write, read or terminate, where read and atomic"
        " mean the request and the response; with --commands, also commands of this name",
    )
    add("--since", type=terms.moment, metavar="TIME", help="leave out what came earlier")
    add("--until", type=terms.moment, metavar="TIME", help="leave out what came later")
    add("--write", metavar="FILE", help="save the chosen connections' packets in a new pcap file")


def _run(arguments: argparse.Namespace) -> int:
    from iwarp._cli.dissect.run import run

    return run(arguments)
