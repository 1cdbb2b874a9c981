"""`iwarp check`: tests a peer that the user runs against the RFCs."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import iwarp._sockets as sockets
from iwarp._addresses import show
from iwarp._cli import arguments as common
from iwarp._cli.output import complain
from iwarp._cli.ping import rping
from iwarp._pcap.writer import recording

if TYPE_CHECKING:
    from iwarp._check.target import Role, Target

_DESCRIPTION = """\
Tests an iWARP peer against RFC 5040, 5041, 5044, 6581 and 7306, one connection for each case.

WARNING: this sends invalid frames on purpose, and Writes to the buffers that the peer names.
Use it only on a peer that you may disturb.

To test a responder, run `rping -s -P` or `iwarp ping --listen` there. To test an initiator,
give --listen, then run its client in a loop: `while :; do rping -c -a HOST; done`.
Against any other application, the cases that need rping's protocol are skipped."""
_EPILOG = """\
A PATTERN is an RFC (5044), a section (5044/7.1), a title (wrong-key) or a whole name, and may
hold * and ?. Exit status: 0 if no case failed, 1 if one did or the peer is gone, 2 a wrong call."""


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
        "target", nargs="?", metavar="HOST[:PORT]", help=f"a responder (default port: {rping.PORT})"
    )
    role.add_argument(
        "--listen",
        nargs="?",
        const=str(rping.PORT),
        metavar="[HOST:]PORT",
        help="test the initiator that connects here, on 127.0.0.1 unless a HOST is given",
    )
    add = parser.add_argument
    add("--list", action="store_true", help="list the cases and their rules, and send nothing")
    for name, text in (("--only", "run only these cases"), ("--skip", "leave these cases out")):
        add(name, action="extend", type=_patterns, default=[], metavar="PATTERN,…", help=text)
    add("--must", action="store_true", help="leave out the rules that are only a SHOULD")
    add("--json", action="store_true", help="print JSON Lines")
    add("--junit", metavar="FILE", help="also write the results as JUnit XML")
    add("--pcap", metavar="FILE", help="record the traffic, for iwarp dissect or Wireshark")
    for name, default, text in (
        ("--timeout", 5, "for each answer of the peer's"),
        ("--wait", 60, "with --listen, for each connection"),
    ):
        text += f" (default: {default})"
        add(name, type=common.seconds, default=default, metavar="SECONDS", help=text)
    parser.set_defaults(run=_run)


def _patterns(text: str) -> list[str]:
    return text.split(",")


def _run(arguments: argparse.Namespace) -> int:
    # Only here, since the other commands need not wait for the cases to load.
    from iwarp._check import runner
    from iwarp._check.verdicts import Gone
    from iwarp._cli.check import report as check_report

    listening = arguments.listen is not None
    role: Role = "initiator" if listening else "responder"
    cases = runner.choose(role, arguments.only, arguments.skip, must=arguments.must)
    report = check_report.Report(cases, as_json=arguments.json)
    if arguments.list:
        report.list_cases()
        return 0
    if not listening and arguments.target is None:
        raise ValueError("give the HOST[:PORT] of a responder, or --listen, or --list")
    gone, stopped = "", True

    def write_junit() -> None:
        if arguments.junit:
            early = f"the run was stopped after {len(report.results)} of {len(cases)} cases"
            xml = check_report.junit(report.results, role, gone or early * stopped)
            _write(arguments.junit, xml)

    write_junit()  # so that a bad path is refused now, and a killed run leaves no older verdict
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a CI job's time limit sends
    with _target(arguments) as target:
        try:
            target.survey()
            report.begin(target)
            for result in runner.run(target, cases):
                report.add(result)
            stopped = False
        except Gone as error:
            gone = str(error)
            if not listening and not report.count("pass"):
                gone += "; a stock rping server needs -P" * target.has_answered
        finally:  # an interrupted run keeps what it has found, even if its output is closed
            try:
                report.end()
            finally:
                write_junit()
    if gone:
        complain(gone)
    return 1 if gone or report.count("fail") else 0


@contextmanager
def _target(arguments: argparse.Namespace) -> Iterator["Target"]:
    from iwarp._check.target import Target

    recording(arguments.pcap)  # a path that cannot be written is refused before anything is sent
    options = {"timeout": arguments.timeout, "pcap": arguments.pcap}
    if arguments.listen is None:
        host, port = common.address(arguments.target, rping.PORT)
        yield Target(sockets.checked_address(host, port, lowest_port=1), **options)
        return
    host, port = common.listen_address(arguments.listen, rping.PORT)
    where = sockets.checked_address(host, port, lowest_port=0)
    with sockets.listening(where, sockets.look_up(*where)) as server:
        stream = sys.stderr if arguments.json else sys.stdout
        print(f"listening on {show(sockets.short(server.getsockname()))}", file=stream, flush=True)
        yield Target(server, wait=arguments.wait, **options)


def _write(path: str, data: bytes) -> None:
    try:
        Path(path).write_bytes(data)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {sockets.reason(error)}") from None
