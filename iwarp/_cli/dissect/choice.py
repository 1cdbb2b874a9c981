"""Which views the arguments ask for."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from iwarp._cli.dissect.extraction import Extractor
from iwarp._cli.dissect.filters import Filter
from iwarp._cli.dissect.listings import Commands, Timeline
from iwarp._cli.dissect.several import Several
from iwarp._cli.dissect.summary import Summary
from iwarp._cli.dissect.views import Json, View

_CAPTURES = ".pcap", ".pcapng", ".cap", ".gz", ".xz", ".bz2", ".zst", ".lz4"


def needs_messages(arguments: argparse.Namespace) -> bool:
    """The summary and the list of commands count them from each connection's totals."""
    return bool(arguments.json or _is_timeline(arguments) or arguments.html or arguments.extract)


def _is_timeline(arguments: argparse.Namespace) -> bool:
    return bool(arguments.timeline or (arguments.payloads and not arguments.html))


def choose(arguments: argparse.Namespace, filter: Filter) -> Iterator[View]:
    payloads, everything, filters = arguments.payloads, arguments.all, filter.words
    if arguments.html:
        from iwarp._cli.dissect.html.page import Page

        if arguments.html == "-" and (arguments.json or arguments.timeline):
            raise ValueError("--html - takes stdout, so it cannot go with --json or --timeline")
        if Path(arguments.html).suffix.lower() in _CAPTURES:  # as after `--html *.pcap`
            raise ValueError(f"--html names the page to write, and {arguments.html} is not a page")
        yield Page(arguments.html, payloads=payloads, filters=filters)
    if arguments.extract:  # after the page has been checked, since this makes its folder
        inputs = [*arguments.files, *arguments.esp_keys]
        yield Extractor(Path(arguments.extract), inputs, filter.passed_over)
    several = len(arguments.files) > 1 and not arguments.merge
    commands = bool(arguments.commands or arguments.protocol)
    if arguments.json:
        yield Json(several=several, payloads=payloads, commands=commands)
    elif _is_timeline(arguments):
        yield Timeline(
            several=several,
            payloads=payloads,
            commands=commands,
            everything=everything,
            filters=filters,
        )
    elif arguments.html == "-":
        return
    elif several and not (everything or arguments.commands):
        yield Several(filters=filters)
    else:
        view = Commands if arguments.commands else Summary
        yield view(several=several, everything=everything, filters=filters)
