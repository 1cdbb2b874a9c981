"""`iwarp check`: runs the chosen cases against the peer, and writes the reports."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import iwarp._sockets as sockets
from iwarp._addresses import Address, show
from iwarp._cli import arguments as common
from iwarp._cli import destinations
from iwarp._cli.check import case_files, junit
from iwarp._cli.check.plan import Plan
from iwarp._cli.check.report import Report
from iwarp._cli.output import complain
from iwarp._mapper_answers import answering
from iwarp._outputs import JUNIT, PAGE, Output
from iwarp._pcap.writer import recording
from iwarp.check import _runner as runner
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import Gone

_Render = Callable[[Report, str, str], bytes]


def run(arguments: argparse.Namespace) -> int:
    listening = arguments.listen is not None
    plan = Plan(arguments, "initiator" if listening else "responder")
    cases, report = plan.cases, Report(plan, as_json=arguments.json)
    if arguments.list:
        report.list_cases()
        return 0
    _check_call(arguments)
    files = _report_files(arguments)
    gone, stopped = "", True

    def write_files(*, is_final: bool) -> None:
        early = f"the run was stopped after {len(report.results)} of {len(cases)} cases"
        for output, render in files:
            if is_final or not output.is_stream:  # a pipe cannot take back a first version
                destinations.write(output, [render(report, plan.role, gone or early * stopped)])

    report.run["peer"] = "" if listening else show(_address(arguments, plan))
    write_files(is_final=False)  # so that a killed run leaves no older verdict
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a CI job's time limit sends
    with _target(arguments, plan) as target:
        try:
            if plan.needs_survey:
                with case_files.contained():
                    runner.survey(target)
            report.begin(target)
            for result in _each_contained(runner.run(target, cases)):
                report.run["peer"] = target.name  # an initiator is known once it has connected
                report.add(result)
            stopped = False
        except Gone as error:
            gone = str(error)
            if target.is_rping and target.has_answered and not report.count("pass"):
                gone += "; a stock rping server needs -P"
        finally:  # an interrupted run keeps what it has found, even if its output is closed
            try:
                report.end()
            finally:
                write_files(is_final=True)
    if gone:
        complain(gone)
    return 1 if gone or any(map(report.is_fatal, report.results)) else 0


def _each_contained(results: Iterator[runner.Result]) -> Iterator[runner.Result]:
    while True:
        with case_files.contained():
            result = next(results, None)
        if not result:
            return
        yield result


def _check_call(arguments: argparse.Namespace) -> None:
    if arguments.listen is None and arguments.target is None:
        raise ValueError("give the HOST[:PORT] of a responder, or --listen, or --list")
    if arguments.html == "-":
        raise ValueError("--html needs a file, since the results go to standard output")
    outputs = [arguments.junit, arguments.html, arguments.pcap]
    own_application = (
        None if case_files.is_built_in(arguments.application) else arguments.application
    )
    destinations.keep_apart([arguments.baseline, *arguments.cases, own_application], outputs)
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


def _address(arguments: argparse.Namespace, plan: Plan) -> Address:
    if arguments.listen is None:
        return sockets.checked_address(*common.address(arguments.target, plan.port), lowest_port=1)
    host, port = common.listen_address(arguments.listen, plan.port)
    return sockets.checked_address(host, port, lowest_port=0)


@contextmanager
def _target(arguments: argparse.Namespace, plan: Plan) -> Iterator[SurveyedTarget]:
    where, keeps_traffic = _address(arguments, plan), bool(arguments.html)
    if arguments.listen is None:
        pcap = recording(arguments.pcap)
        yield SurveyedTarget(where, plan.settings, pcap=pcap, keeps_traffic=keeps_traffic)
        return
    with (
        sockets.listening(where, sockets.look_up(*where)) as server,
        answering(server) if plan.settings.port_mapper else nullcontext(),
    ):
        pcap = recording(arguments.pcap)  # only now, since whoever had the port may have it too
        stream = sys.stderr if arguments.json else sys.stdout
        print(f"listening on {show(sockets.short(server.getsockname()))}", file=stream, flush=True)
        yield SurveyedTarget(server, plan.settings, pcap=pcap, keeps_traffic=keeps_traffic)
