"""`iwarp check`: its arguments. The work is in `run`."""

import argparse

from iwarp._cli import arguments as common

_DESCRIPTION = """\
Tests an iWARP peer against RFC 5040, 5041, 5044, 6581 and 7306, one connection for each case.

WARNING: this sends invalid frames on purpose, and Writes to the buffers that the peer names.
Use it only on a peer that you may disturb.

To test a responder, run `rping -s -P` or `iwarp ping --listen` there. To test an initiator,
give --listen, then run its client in a loop: `while :; do rping -c -a HOST; done`.
For an NVMe over Fabrics target or an NFS server, give --application."""
_EPILOG = """\
A PATTERN is an RFC (5044), a section (5044/7.1), a title (wrong-key) or a whole name, and may
hold * and ?. Exit status: 0 if no case failed, 1 if one did or the peer is gone, 2 a wrong call.
With --baseline, a case counts only if it has got worse, or fails in another way."""


def add_to(commands: common.Commands) -> None:
    parser = commands.add_parser(
        "check",
        help="test a peer against the RFCs; sends invalid frames",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument(
        "target",
        nargs="?",
        metavar="HOST[:PORT]",
        help="a responder (default port: the application's)",
    )
    role.add_argument(
        "--listen",
        nargs="?",
        const="127.0.0.1",
        metavar="[HOST:]PORT",
        help="test the initiator that connects here, on 127.0.0.1 unless a HOST is given",
    )
    add = parser.add_argument
    add("--list", action="store_true", help="list the cases and their rules, and send nothing")
    add_case_options(parser)
    add("--json", action="store_true", help="print JSON Lines")
    add("--junit", metavar="FILE", help="also write the results as JUnit XML")
    add("--html", metavar="PAGE", help="also write a report, with a diagram of each failure")
    add("--pcap", metavar="FILE", help="record the traffic, for iwarp dissect or Wireshark")
    parser.set_defaults(run=_run)


def add_case_options(parser: argparse.ArgumentParser) -> None:
    """Those that choose the cases and judge them, which pytest's marker takes too."""
    add = parser.add_argument
    for name, text in (("--only", "run only these cases"), ("--skip", "leave these cases out")):
        add(name, action="extend", type=_patterns, default=[], metavar="PATTERN,…", help=text)
    add("--must", action="store_true", help="leave out the rules that are only a SHOULD")
    add(
        "--cases", action="append", default=[], metavar="FILE.py", help="add the cases of this file"
    )
    add(
        "--application",
        metavar="NAME",
        help="what runs behind the device: rping (port 7174), nvme (4420), nfs (20049) or a"
        " FILE.py of your own (default: rping if it answers, or else empty Reads)",
    )
    add(
        "--private-data",
        type=common.hexadecimal,
        metavar="HEX",
        help="for the MPA Request or Reply, in place of the application's own",
    )
    add("--no-crc", action="store_true", help="do not ask for CRCs, for a peer that has none")
    add(
        "--tolerate",
        action="extend",
        type=_patterns,
        default=[],
        metavar="NAME,…",
        help="waive a quirk: swapped-terminate, bare-close or no-buffer-for-too-long",
    )
    common.add_port_mapper(add)
    add("--baseline", metavar="FILE", help="an earlier run's --json; fail only for what got worse")
    for name, default, text in (
        ("--timeout", 5, "for each answer of the peer's (default: 5)"),
        ("--wait", 60, "with --listen, for each connection (default: 60)"),
        ("--case-timeout", None, "for a whole case (default: 12 timeouts, and at least 60)"),
    ):
        add(name, type=common.seconds, default=default, metavar="SECONDS", help=text)


def _patterns(text: str) -> list[str]:
    return text.split(",")


def _run(arguments: argparse.Namespace) -> int:
    from iwarp._cli.check.run import run  # only here, so that other commands do not load the cases

    return run(arguments)
