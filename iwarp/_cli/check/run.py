"""`iwarp check`: runs the chosen cases against the peer, and writes the reports."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import iwarp._sockets as sockets
from iwarp._addresses import show
from iwarp._cli import arguments as common
from iwarp._cli import destinations
from iwarp._cli.check import case_files, junit
from iwarp._cli.check.baseline import Baseline
from iwarp._cli.check.report import Report
from iwarp._cli.output import complain
from iwarp._cli.ping import rping
from iwarp._outputs import JUNIT, PAGE, Output
from iwarp._pcap.writer import recording
from iwarp.check import _runner as runner
from iwarp.check._interfaces import Role
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import Gone

# With the enhanced block, these fill a Request, and the longest Reply that Linux siw survives.
_MAX_PRIVATE_DATA = {"responder": 508, "initiator": 252}

_Render = Callable[[Report, str, str], bytes]


def run(arguments: argparse.Namespace) -> int:
    listening = arguments.listen is not None
    role: Role = "initiator" if listening else "responder"
    own = case_files.load(arguments.cases)
    cases = runner.choose(role, arguments.only, arguments.skip, must=arguments.must, own=own)
    baseline = None if arguments.baseline is None else Baseline(arguments.baseline)
    report = Report(cases, as_json=arguments.json, baseline=baseline)
    if arguments.list:
        report.list_cases()
        return 0
    _check_call(arguments, role)
    files = _report_files(arguments)
    gone, stopped = "", True

    def write_files(*, is_final: bool) -> None:
        early = f"the run was stopped after {len(report.results)} of {len(cases)} cases"
        for output, render in files:
            if is_final or not output.is_stream:  # a pipe cannot take back a first version
                destinations.write(output, [render(report, role, gone or early * stopped)])

    write_files(is_final=False)  # so that a killed run leaves no older verdict
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a CI job's time limit sends
    with _target(arguments) as target:
        try:
            if any(case not in own for case in cases):  # only they need it, and it speaks rping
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
                write_files(is_final=True)
    if gone:
        complain(gone)
    return 1 if gone or any(map(report.is_fatal, report.results)) else 0


def _check_call(arguments: argparse.Namespace, role: Role) -> None:
    if arguments.listen is None and arguments.target is None:
        raise ValueError("give the HOST[:PORT] of a responder, or --listen, or --list")
    if (size := len(arguments.private_data)) > (most := _MAX_PRIVATE_DATA[role]):
        raise ValueError(f"--private-data has {size} octets, and at most {most} go to the {role}")
    if arguments.html == "-":
        raise ValueError("--html needs a file, since the results go to standard output")
    outputs = [arguments.junit, arguments.html, arguments.pcap]
    destinations.keep_apart([arguments.baseline, *arguments.cases], outputs)
    recording(arguments.pcap, begin=False)


def _report_files(arguments: argparse.Namespace) -> list[tuple[Output, _Render]]:
    """All are checked before any is replaced."""
    files: list[tuple[Output, _Render]] = []
    if arguments.junit:
        files.append((Output(arguments.junit, JUNIT, private=False), junit.render))
    if arguments.html:
        from iwarp._cli.check import page  # which loads the analyser

        files.append((Output(arguments.html, PAGE, private=True), page.render))
    for output, _ in files:
        destinations.check(output)
    return files


@contextmanager
def _target(arguments: argparse.Namespace) -> Iterator[SurveyedTarget]:
    options: dict[str, Any] = {
        "timeout": arguments.timeout,
        "private_data": arguments.private_data,
        "keeps_traffic": bool(arguments.html),
    }
    if arguments.listen is None:
        host, port = common.address(arguments.target, rping.PORT)
        where = sockets.checked_address(host, port, lowest_port=1)
        yield SurveyedTarget(where, pcap=recording(arguments.pcap), **options)
        return
    host, port = common.listen_address(arguments.listen, rping.PORT)
    where = sockets.checked_address(host, port, lowest_port=0)
    with sockets.listening(where, sockets.look_up(*where)) as server:
        pcap = recording(arguments.pcap)  # only now, since whoever had the port may have it too
        stream = sys.stderr if arguments.json else sys.stdout
        print(f"listening on {show(sockets.short(server.getsockname()))}", file=stream, flush=True)
        yield SurveyedTarget(server, wait=arguments.wait, pcap=pcap, **options)
