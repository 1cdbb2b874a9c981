"""Progress while a test runs, and its results."""

import sys
from time import monotonic
from typing import Self

from iwarp._cli.output import Output
from iwarp._cli.perf.plan import Plan, Result

_REFRESH = 0.2


class Display:
    """It draws only when called, since a thread of its own would disturb what is measured."""

    def __init__(self, output: Output, plan: Plan, connection: int) -> None:
        from rich.console import Console  # only here, since it is slow to import
        from rich.progress import Progress

        self._output, self._plan, self._connection = output, plan, connection
        self._each_size = plan.count * plan.connections
        self._results: list[Result] = []
        self._bar = Progress(
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task(plan.title, total=self._each_size * len(plan.sizes))
        self._drawn = 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def progress(self, messages: int) -> None:
        if not self._bar.disable and monotonic() > self._drawn + _REFRESH:
            self._drawn, finished = monotonic(), len(self._results)
            text = f"{self._plan.title}, {self._plan.sizes[finished]:,} octets"
            done = finished * self._each_size + messages
            self._bar.update(self._task, description=text, completed=done, refresh=True)

    def add(self, result: Result) -> None:
        self._results.append(result)
        if self._output.as_json:
            latency = {"round_trip_us": result.median_us, "round_trip_p99_us": result.p99_us}
            self._output.say(
                "",
                "result",
                connection=self._connection,
                connections=self._plan.connections,
                op=self._plan.op,
                size=result.size,
                count=result.count,
                bytes_per_second=result.bytes_per_second,
                messages_per_second=result.messages_per_second,
                **latency if self._plan.latency else {},
            )

    def __exit__(self, *exception: object) -> None:
        """A test that fails part-way still shows the sizes that it finished."""
        if not self._bar.disable:
            self._bar.stop()
        if self._results and not self._output.as_json:
            self._draw_table()

    def _draw_table(self) -> None:
        from rich import box
        from rich.console import Console
        from rich.table import Table

        latency = self._plan.latency
        figures = ("median, us", "p99, us") if latency else ("MB/s", "messages/s")
        title = self._plan.title + " (round trip)" * latency
        table = Table("octets", "messages", *figures, box=box.SIMPLE_HEAD, title=title)
        for column in table.columns:
            column.justify = "right"
        for each in self._results:
            rates = f"{each.bytes_per_second / 1e6:,.2f}", f"{each.messages_per_second:,.0f}"
            cells = (f"{each.median_us:,.1f}", f"{each.p99_us:,.1f}") if latency else rates
            table.add_row(f"{each.size:,}", f"{each.count:,}", *cells)
        Console(highlight=False).print(table)
