"""The summary of several files that are read one by one, in the room that one file's has."""

from collections import Counter

from iwarp._cli.dissect.answer import Line
from iwarp._cli.dissect.summary import MAX_LINES, Part, Summary, item
from iwarp._cli.dissect.views import View, say
from iwarp._cli.dissect.wording import count
from iwarp.capture import Connection
from iwarp.capture._records import Event


class _Each(Summary):
    """Keeps its lines, for as long as they may fit."""

    def __init__(self, filters: str) -> None:
        super().__init__(several=True, filters=filters)
        self.lines: list[str] = []

    def _print(self, lines: list[str]) -> None:
        self.lines += lines


class _Together(Summary):
    """One answer, with a line for each file that says which connections are its own."""

    def __init__(self, filters: str) -> None:
        super().__init__(several=False, filters=filters)
        self._files: list[tuple[tuple[bool, bool], str]] = []  # those with errors sort first
        self._tally = Counter[str | None]()
        self._ids: tuple[int, ...] = ()  # the present file's lowest and highest

    def begin(self, start: float) -> None:
        self._answer.begin(start)
        self._ids = ()

    def show(self, file: str, record: Event) -> None:
        super().show(file, record)
        if isinstance(record, Connection):
            ids = *self._ids, record.id
            self._ids = min(ids), max(ids)

    def end_of_file(self, tally: Counter[str | None]) -> None:
        self._tally.update(tally)
        if not (self._ids or tally["error"] or tally["warning"]):
            return
        parts = [count(tally[noun], noun) for noun in ("error", "warning")]
        if self._ids:
            low, high = self._ids
            parts.insert(0, f"connections {low} to {high}" if low < high else f"connection {low}")
        rank = not tally["error"], not tally["warning"]
        self._files.append((rank, f"{self._file}: {', '.join(parts)}"))

    def finish(self) -> None:
        for severity, number in self._answer.severities.items():  # also of files with no iWARP
            self._tally[severity] = number
        super().end_of_file(self._tally)

    def _opening(self) -> list[Part]:
        files = sorted(self._files, key=lambda each: each[0])
        return [*super()._opening(), Part([item(Line("File", text)) for _, text in files], "file")]


class Several(View):
    """Each file has a summary of its own if all of them fit. Otherwise they share one."""

    def __init__(self, *, filters: str) -> None:
        self._each, self._together = _Each(filters), _Together(filters)
        self._views: list[Summary] = [self._each, self._together]

    def begin(self, start: float) -> None:
        for view in self._views:
            view.begin(start)

    def show(self, file: str, record: Event) -> None:
        for view in self._views:
            view.show(file, record)

    def end_of_file(self, tally: Counter[str | None]) -> None:
        for view in self._views:
            view.end_of_file(tally)
        if len(self._each.lines) > MAX_LINES:
            self._views = [self._together]

    def __exit__(self, *exception: object) -> None:
        if len(self._each.lines) > MAX_LINES:
            self._together.finish()
        else:
            for line in self._each.lines:
                say(line)
