"""Which views the arguments ask for."""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from iwarp._cli.dissect import views
from iwarp._cli.dissect.extraction import Extractor
from iwarp._cli.dissect.hiding import WithoutCommands

_CAPTURES = ".pcap", ".pcapng", ".cap", ".gz", ".xz", ".bz2", ".zst", ".lz4"


def needs_commands(arguments: argparse.Namespace) -> bool:
    """The summary and the page always show them; JSON and the timeline only when asked."""
    return bool(_asks_for_commands(arguments) or arguments.html or not _lists(arguments))


def hides_commands(arguments: argparse.Namespace) -> bool:
    """Whether they are decoded for the page alone, beside a listing that does not show them."""
    return bool(arguments.html and _lists(arguments) and not _asks_for_commands(arguments))


def needs_messages(arguments: argparse.Namespace) -> bool:
    """The summary and the list of commands count them from each connection's totals."""
    return bool(_lists(arguments) or arguments.html or arguments.extract)


def _asks_for_commands(arguments: argparse.Namespace) -> bool:
    return bool(arguments.commands or arguments.protocol)


def _lists(arguments: argparse.Namespace) -> bool:
    """Whether each message is printed."""
    return bool(arguments.json or arguments.timeline or (arguments.payloads and not arguments.html))


def choose(arguments: argparse.Namespace, passed_over: Counter[int]) -> Iterator[views.View]:
    if arguments.html:
        from iwarp._cli.dissect.html.page import Page

        if arguments.html == "-" and (arguments.json or arguments.timeline):
            raise ValueError("--html - takes stdout, so it cannot go with --json or --timeline")
        if Path(arguments.html).suffix.lower() in _CAPTURES:  # as after `--html *.pcap`
            raise ValueError(f"--html names the page to write, and {arguments.html} is not a page")
        yield Page(arguments.html, payloads=arguments.payloads)
    if arguments.extract:  # after the page has been checked, since this makes its folder
        inputs = [*arguments.files, *arguments.esp_keys]
        yield Extractor(Path(arguments.extract), inputs, passed_over)
    several = len(arguments.files) > 1 and not arguments.merge
    if _lists(arguments):
        view = (views.Json if arguments.json else views.Timeline)(
            several=several, payloads=arguments.payloads
        )
        yield WithoutCommands(view) if hides_commands(arguments) else view
    elif arguments.html != "-":
        yield (views.Commands if arguments.commands else views.Summary)(several=several)
