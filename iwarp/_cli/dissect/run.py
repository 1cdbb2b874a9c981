"""`iwarp dissect`: reads each file, and hands its records to the views that were asked for."""

import argparse
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING

from iwarp._cli import destinations
from iwarp._cli.dissect import choice, views, wording
from iwarp._cli.dissect.filters import Filter
from iwarp._cli.output import complain, printable
from iwarp._cli.text_files import read_text
from iwarp.capture import Command, Connection, Finding, Message, Unreadable
from iwarp.capture._detail import Detail
from iwarp.capture._dissect import Dissection
from iwarp.capture._net import keys as _keys
from iwarp.capture._net.census import count
from iwarp.capture._net.files.merge import Input

if TYPE_CHECKING:
    from iwarp._cli.dissect.excerpt import Excerpt

_SHOWN = 64  # octets of payload in a line of text
_HINTS = 3  # findings that help to explain a capture with no iWARP
_PATIENCE = 1.0  # seconds before progress is shown


def run(arguments: argparse.Namespace) -> int:
    names: list[str] = arguments.files
    if arguments.merge and names.count("-") > 1:
        raise ValueError("standard input can be merged only once")
    outputs = [path for path in (arguments.html, arguments.write) if path != "-"]
    destinations.keep_apart([*names, *arguments.esp_keys], outputs)
    reading = _Reading(arguments)
    with ExitStack() as stack:
        if arguments.write is not None:
            from iwarp._cli.dissect.excerpt import Excerpt

            reading.excerpt = stack.enter_context(Excerpt(arguments.write, reading.keys))
        wanted = choice.choose(arguments, reading.filter)
        chosen = [stack.enter_context(view) for view in wanted]
        captures = [names] if arguments.merge else [[name] for name in names]
        status = max(reading.read(each, chosen) for each in captures)
    if status < 2 and reading.ids:
        if reading.ids < (arguments.connection or 0):
            last = f"the last is {reading.ids}"
            raise ValueError(f"there is no connection {arguments.connection}: {last}")
        if reading.filter.narrows and not reading.filter.matches:
            connections = count(reading.ids, "iWARP connection")
            complain(f"nothing passes the filters, in {connections}")
            return 1
    return status


class _Reading:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.keys = list(_esp_keys(arguments))
        self.filter = Filter(arguments)
        self.excerpt: Excerpt | None = None
        keep = _SHOWN if arguments.payloads else 0
        if arguments.extract or (arguments.payloads and arguments.json):
            keep = arguments.max_payload
        messages = choice.needs_messages(arguments) or self.filter.needs_messages
        self._detail = Detail(
            keep,
            True,
            arguments.protocol,
            messages,
            closings=messages,
            is_timely=self.filter.is_timely,
        )
        # A bar would be torn by lines that come while it is drawn, and they show progress anyway.
        self._busy = sys.stdout.isatty() and (arguments.json or arguments.timeline)
        self.ids = 0  # connections are numbered on through the files

    def read(self, names: list[str], chosen: list[views.View]) -> int:
        """Reads one capture, which may be in several files."""
        label = "standard input" if names[0] == "-" else names[0]
        if len(names) > 1:
            label += f" and {count(len(names) - 1, 'other file')}"
        try:
            with ExitStack() as stack:
                sources: list[Input] = [stack.enter_context(_source(name)) for name in names]
                if self.excerpt:
                    sources = [self.excerpt.repeatable(each) for each in sources]
                progress = stack.enter_context(_progress(label, hidden=self._busy))
                dissection = Dissection(sources, self.keys, self._detail, progress, ids=self.ids)
                tally, hints = self._show(dissection, label, chosen)
        except Unreadable as error:
            complain(error if len(names) > 1 else f"{label}: {error}")
            return 2
        except ModuleNotFoundError as error:
            package = str(error.name).partition(".")[0]
            complain(f"{label} needs {package}: pip install 'iwarp[capture]'")
            return 2
        analyser = dissection.analyser
        if self.excerpt:
            self.excerpt.add(sources, analyser.last.packet, self.filter)
        if not tally:
            complain("; ".join([f"{label}: the capture holds no iWARP", *hints]))
            return 1
        if self.filter.matches or not self.filter.narrows:
            for view in chosen:
                view.end_of_file(tally)
        return 1 if tally["error"] else 0

    def _show(
        self, dissection: Dissection, label: str, chosen: list[views.View]
    ) -> tuple[Counter[str | None], list[str]]:
        """Returns the tally, or if there was no iWARP an empty one and the reasons."""

        def begin(start: float) -> None:
            for view in chosen:
                view.begin(start)

        tally: Counter[str | None] = Counter()
        hints, messages, commands, base = [], 0, 0, self.ids
        shows = [view.show for view in chosen]
        if self.filter.active:
            records = self.filter.apply(dissection, begin)
        else:
            records = dissection.records(on_start=begin)
        try:
            for record in records:
                if type(record) is Message:
                    messages += 1
                elif type(record) is Command:
                    commands += 1
                else:
                    tally[type(record).__name__.lower()] += 1
                    if isinstance(record, Connection):
                        tally.update(wording.severities(record))
                        messages += 0 if self._detail.messages else _messages(record)
                    elif isinstance(record, Finding) and record.connection is None:
                        hints.append(
                            record.text + "; see --esp-key" * (record.rule == "esp-no-key")
                        )
                        tally[record.severity] += 1
                for show in shows:
                    show(label, record)
        finally:
            self.ids = dissection.analyser.ids
        if self.ids == base:
            return Counter(), [dissection.analyser.contents(), *hints[:_HINTS]]
        tally["message"], tally["command"] = messages, commands
        return tally, []


def _messages(connection: Connection) -> int:
    return sum(sum(totals.messages.values()) for totals in connection.totals.values())


def _esp_keys(arguments: argparse.Namespace) -> Iterator[_keys.Key]:
    texts = [("--esp-key", text) for text in arguments.esp_key]
    texts += [(name, read_text(name, max_mib=1)) for name in arguments.esp_keys]
    for where, text in texts:
        try:
            yield from _keys.parse(text)
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None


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
