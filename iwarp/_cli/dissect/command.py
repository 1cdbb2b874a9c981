"""`iwarp dissect`: its arguments. The work is in `dissecting`, which other commands never load."""

import argparse

from iwarp._cli import arguments as common


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "dissect",
        help="explain the iWARP in a capture",
        description="Says what each connection negotiated, what happened, and who broke which"
        " rule. The exit status is 1 if a finding is an error, or if there is no iWARP.",
    )
    add, number = parser.add_argument, common.whole_number
    add("files", nargs="+", metavar="FILE", help="pcap or pcapng, gzipped or not; - is stdin")
    add("--connection", type=number(1, 1 << 62), metavar="N", help="show only this connection")
    add("--merge", action="store_true", help="read the files as one capture, in time order")
    add("--commands", action="store_true", help="show each storage command and its status")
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
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from iwarp._cli.dissect.run import run

    return run(arguments)
