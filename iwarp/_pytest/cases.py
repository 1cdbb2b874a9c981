"""The fixture `iwarp_case`: each case of `iwarp check` as a test."""

import os
import shlex
import socket
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import NoReturn

import pytest

import iwarp._sockets as sockets
from iwarp._addresses import Address
from iwarp._cli.arguments import Parser
from iwarp._cli.check.command import add_case_options
from iwarp._cli.check.plan import Plan
from iwarp._mapper_answers import answering
from iwarp._pcap.writer import recording
from iwarp.check import _runner as runner
from iwarp.check._case import Case
from iwarp.check._survey import SurveyedTarget
from iwarp.check._verdicts import Gone


class _MarkerParser(Parser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def parametrize(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("iwarp_check")
    parser = _MarkerParser(add_help=False)
    parser.add_argument("--listen", action="store_true")
    add_case_options(parser)
    words = [str(each) for each in marker.args] if marker else []
    try:
        if marker and marker.kwargs:
            raise ValueError('give each option as a string, such as "--application=nvme"')
        arguments = parser.parse_args(words)
        with chdir(metafunc.definition.path.parent):
            suite = Suite(Plan(arguments, "initiator" if arguments.listen else "responder"))
    except ValueError as error:
        problem = f"iwarp_check({shlex.join(words)}): {error}"
    else:
        cases = [pytest.param((suite, case), id=case.name) for case in suite.plan.cases]
        metafunc.parametrize("iwarp_case", cases, indirect=True)
        return
    pytest.fail(problem, pytrace=False)


class Suite:
    """The cases of one test function. They share what the first found out about the peer."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._targets: dict[Address | socket.socket, SurveyedTarget] = {}

    def run(
        self, case: Case, pcap: Path, host: str | socket.socket, port: int | None = None
    ) -> None:
        where, results, gone = self._where(host, port), [], ""
        try:
            with ExitStack() as stack:
                stack.enter_context(chdir(os.curdir))  # since a team's case may move
                if isinstance(where, socket.socket) and self.plan.settings.port_mapper:
                    stack.enter_context(answering(where))
                for result in runner.run(self._target(where, pcap), [case]):
                    results.append(result)
        except Gone as error:
            self._targets.pop(where, None)
            gone = results[0].actual if results else str(error)
        if gone:
            pytest.fail(gone, pytrace=False)
        self._judge(results[0])

    def _where(self, host: object, port: int | None) -> Address | socket.socket:
        if self.plan.role == "initiator" and isinstance(host, socket.socket):
            return host
        if self.plan.role == "responder" and isinstance(host, str):
            port = self.plan.port if port is None else port
            return sockets.checked_address(host, port, lowest_port=1)
        raise TypeError("iwarp_case takes a host and a port, or with --listen a listening socket")

    def _target(self, where: Address | socket.socket, pcap: Path) -> SurveyedTarget:
        if where not in self._targets:
            self._targets[where] = target = SurveyedTarget(where, self.plan.settings)
            if self.plan.needs_survey:
                try:
                    runner.survey(target)
                except BaseException:
                    del self._targets[where]
                    raise
        self._targets[where].pcap = recording(pcap)
        return self._targets[where]

    def _judge(self, result: runner.Result) -> None:
        details = self.plan.details(result)
        if self.plan.is_fatal(result):
            lines = [f"{label + ':':10}{text}" for label, text in details.items()]
            pytest.fail("\n".join(lines), pytrace=False)
        if result.verdict == "fail":
            pytest.xfail(f"{details['baseline']}; {details['actual']}")
        if result.verdict == "skip":
            pytest.skip(details["actual"])
