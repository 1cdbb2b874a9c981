"""`iwarp dissect`: reads each file, and hands its records to the views that were asked for."""

import argparse
import logging
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from iwarp._cli.dissect import choice, views, wording
from iwarp._cli.output import complain, printable
from iwarp.capture import Connection, Finding, Unreadable, dissect
from iwarp.capture._net import keys as _keys
from iwarp.capture._records import Record

_SHOWN = 64  # octets of payload in a line of text
_MAX_KEY_FILE = 1 << 20
_PATIENCE = 1.0  # seconds before progress is shown


def run(arguments: argparse.Namespace) -> int:
    logging.getLogger("scapy.runtime").disabled = True  # we say what is wrong with a file
    reading = _Reading(arguments)
    with ExitStack() as stack:
        chosen = [stack.enter_context(view) for view in choice.choose(arguments)]
        status = max(reading.read(name, chosen) for name in arguments.files)
    if arguments.connection and status < 2 and 0 < reading.ids < arguments.connection:
        raise ValueError(
            f"there is no connection {arguments.connection}: the last is {reading.ids}"
        )
    return status


class _Reading:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._keys = list(_esp_keys(arguments))
        self._only: int | None = arguments.connection
        self._keep = _SHOWN if arguments.payloads else 0
        if arguments.extract or (arguments.payloads and arguments.json):
            self._keep = arguments.max_payload
        # A bar would be torn by lines that come while it is drawn, and they show progress anyway.
        self._busy = sys.stdout.isatty() and (arguments.json or arguments.timeline)
        self._commands = choice.needs_commands(arguments)
        self._protocol: str | None = arguments.protocol
        self.ids = 0  # connections are numbered on through the files

    def read(self, name: str, chosen: list[views.View]) -> int:
        label = "standard input" if name == "-" else name
        try:
            return self._read(name, label, chosen)
        except Unreadable as error:
            complain(f"{label}: {error}")
        except ModuleNotFoundError as error:
            package = str(error.name).partition(".")[0]
            complain(f"dissect needs {package}: pip install 'iwarp[capture]'")
        return 2

    def _read(self, name: str, label: str, chosen: list[views.View]) -> int:
        tally: Counter[str | None] = Counter()
        base, hints = self.ids, []
        with _source(name) as source, _progress(label, hidden=self._busy) as progress:
            records = dissect(
                source,
                esp_keys=self._keys,
                max_payload=self._keep,
                progress=progress,
                commands=self._commands,
                protocol=self._protocol,
            )
            for record in records:
                id = _renumber(record, base)
                self.ids = max(self.ids, id or 0)
                if id is None and isinstance(record, Finding):
                    hints.append(record.text + "; see --esp-key" * (record.rule == "esp-no-key"))
                    tally[record.severity] += 1
                elif self._only and id != self._only:
                    continue
                if isinstance(record, Connection):
                    tally.update(wording.severities(record))
                tally[type(record).__name__.lower()] += 1
                for view in chosen:
                    view.show(label, record)
        if self.ids == base:
            complain("; ".join([f"{label}: the capture holds no iWARP", *hints[:2]]))
            return 1
        for view in chosen:
            view.end_of_file(tally)
        return 1 if tally["error"] else 0


def _renumber(record: Record, base: int) -> int | None:
    if isinstance(record, Connection):
        record.id += base
        return record.id
    if record.connection is not None:
        record.connection += base
    return record.connection


def _esp_keys(arguments: argparse.Namespace) -> Iterator[str]:
    texts = [("--esp-key", text) for text in arguments.esp_key]
    for name in arguments.esp_keys:
        try:
            with open(name, "rb") as file:
                data = file.read(_MAX_KEY_FILE + 1)
        except OSError as error:
            raise ValueError(f"{name}: {str(error.strerror).lower()}") from None
        if len(data) > _MAX_KEY_FILE:
            raise ValueError(f"{name}: over 1 MiB is too much for a key file")
        texts.append((name, _keys.decode(data)))
    for where, text in texts:
        try:
            _keys.parse(text)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        yield text


@contextmanager
def _source(name: str) -> Iterator[str | IO[bytes]]:
    """Ctrl-C is how a live capture ends, so on standard input the first is taken as its end."""
    if name != "-":
        yield name
        return
    if sys.stdin is None:
        raise Unreadable("it is closed")
    if sys.stdin.isatty():
        raise Unreadable("it is a terminal; pipe a capture in, as from tcpdump -U -w -")

    def end_input(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), sys.stdin.fileno())

    previous = signal.signal(signal.SIGINT, end_input)
    try:
        yield sys.stdin.buffer
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def _progress(label: str, *, hidden: bool) -> Iterator[Callable[[int, int | None], None]]:
    """Is called before each read of the file, which is where a pipe keeps us waiting."""
    due, shown = time.monotonic() + _PATIENCE, sys.stderr.isatty() and not hidden
    with ExitStack() as stack:
        update: Callable[[int], None] | None = None

        def progress(done: int, total: int | None) -> None:
            nonlocal update
            sys.stdout.flush()
            if shown and not update and time.monotonic() > due:
                update = stack.enter_context(_bar(printable(label), total))
            if update:
                update(done)

        yield progress


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.DownloadColumn(),
        rich.TimeRemainingColumn(),
    )
    # rich moves what is printed to stderr, above the bar, which is right only on one terminal.
    console, redirect = Console(stderr=True), sys.stdout.isatty()
    with rich.Progress(*columns, console=console, transient=True, redirect_stdout=redirect) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
