"""What the options ask for: the cases, how to reach the peer, and how to judge the results."""

import argparse

from iwarp._cli.check import case_files
from iwarp._cli.check.baseline import Baseline
from iwarp._cli.output import printable
from iwarp.check import Application
from iwarp.check._quirks import QUIRKS
from iwarp.check._runner import Result, choose
from iwarp.check._session import Role
from iwarp.check._survey import Settings

# With the enhanced block, these fill a Request, and the longest Reply that Linux siw survives.
_MAX_PRIVATE_DATA = {"responder": 508, "initiator": 252}
_BEAR_ON_VERDICTS = "--listen", "--application", "--private-data", "--no-crc", "--tolerate"


class Plan:
    def __init__(self, arguments: argparse.Namespace, role: Role) -> None:
        self.role = role
        own = case_files.load(arguments.cases)
        self.cases = choose(role, arguments.only, arguments.skip, must=arguments.must, own=own)
        self.baseline = None if arguments.baseline is None else Baseline(arguments.baseline)
        self.settings = _settings(arguments, role)
        self.port = (self.settings.application or Application).port
        self.options = _options(arguments, self.settings, role)
        # A team's own cases may be for an application that rping's messages would upset.
        is_all_own = all(case in own for case in self.cases)
        self.needs_survey = self.settings.application is not None or not is_all_own

    def is_fatal(self, result: Result) -> bool:
        """Whether it fails the run."""
        if self.baseline:
            return self.baseline.change(result) == "worse"
        return result.verdict == "fail"

    def details(self, result: Result) -> dict[str, str]:
        case = result.case
        rule = f"{case.text} ({case.level}, {case.rule})"
        found = {"rule": rule, "expected": case.expected, "actual": result.actual}
        if result.tolerated:
            found["waived"] = ", ".join(result.tolerated)
        if self.baseline:
            found["baseline"] = self.baseline.words(result)
        return {label: printable(text) for label, text in found.items()}


def _settings(arguments: argparse.Namespace, role: Role) -> Settings:
    tolerate = frozenset(name.strip().lower() for name in arguments.tolerate)
    if unknown := sorted(tolerate - set(QUIRKS)):
        raise ValueError(f"--tolerate knows {', '.join(QUIRKS)}, and not {unknown[0]!r}")
    name, data = arguments.application, arguments.private_data
    application = None if name is None else case_files.application(name, role)
    size = len((application or Application).private_data if data is None else data)
    if size > (most := _MAX_PRIVATE_DATA[role]):
        what = f"the private_data of {name}" if data is None else "--private-data"
        raise ValueError(f"{what} has {size} octets, and at most {most} go to the {role}")
    return Settings(
        timeout=arguments.timeout,
        wait=arguments.wait,
        case_timeout=arguments.case_timeout,
        application=application,
        private_data=data,
        crc=not arguments.no_crc,
        tolerate=tolerate,
        port_mapper=arguments.port_mapper,
    )


def _options(arguments: argparse.Namespace, settings: Settings, role: Role) -> list[str]:
    """The options that bear on the results, in one order and one spelling."""
    flags = {"listen": role == "initiator", "must": arguments.must, "no-crc": not settings.crc}
    values = [
        ("application", arguments.application),
        ("private-data", (settings.private_data or b"").hex()),
        ("tolerate", ",".join(sorted(settings.tolerate))),
        ("only", ",".join(arguments.only)),
        ("skip", ",".join(arguments.skip)),
        *(("cases", path) for path in arguments.cases),
        ("baseline", arguments.baseline),
        ("timeout", f"{settings.timeout:g}"),
        ("case-timeout", settings.case_timeout and f"{settings.case_timeout:g}"),
    ]
    given = [f"--{name}={value}" for name, value in values if value]
    return [f"--{name}" for name, is_set in flags.items() if is_set] + given


def bearing_on_verdicts(options: object) -> list[str]:
    """`options` may be from a baseline, and so may be anything."""
    words = map(str, options) if isinstance(options, list) else ()
    return [word for word in words if word.startswith(_BEAR_ON_VERDICTS)]
