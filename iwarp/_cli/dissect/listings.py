"""The timeline and the list of commands. Each prints as it goes, and ends with the summary."""

from iwarp._cli.dissect import wording
from iwarp._cli.dissect.summary import Part, Summary
from iwarp._cli.dissect.views import say, without_payload
from iwarp.capture import Command, Connection, Finding, Message, Startup
from iwarp.capture._rdmap.assembly import TITLES
from iwarp.capture._records import Closing, Event

_TITLE_WIDTH = max(map(len, TITLES.values()))


class _Listing(Summary):
    """Lines that begin with a packet, its time and its connection."""

    _heading: str
    _start = 0.0
    _headed = False
    _listed = False  # the last thing printed was such a line

    def begin(self, start: float) -> None:
        super().begin(start)
        self._start, self._headed = start, False

    def _line(self, record: Startup | Message | Command | Finding | Closing, text: str) -> None:
        if not self._headed:
            self._headed = True
            say(f"{'packet':>7} {'seconds':>11} conn  {self._heading}")
        self._listed = True
        say(f"{record.packet:>7} {record.time - self._start:>11.6f} {record.connection:>4}  {text}")

    def _print(self, lines: list[str]) -> None:
        super()._print(["", *lines] if self._listed else lines)
        self._listed = False


class Commands(_Listing):
    """A line for each command, in the order in which they end."""

    _heading = f"{'latency':>11} {'octets':>9}  command"

    def show(self, file: str, record: Event) -> None:
        super().show(file, record)
        if isinstance(record, Command):
            latency, outcome = "-", wording.outcome(record)
            if record.latency is not None:
                latency, outcome = wording.seconds(record.latency), outcome + wording.stall(record)
            what = f"{record.name} {record.id:#x}: {'FAILED, ' if record.failed else ''}{outcome}"
            self._line(record, f"{latency:>11} {record.octets:>9,}  {what}")


class Timeline(_Listing):
    """Each connection's story follows its last line. With `commands`, they have lines too."""

    _heading = "(-> is from the initiator)"

    def __init__(
        self, *, several: bool, payloads: bool, commands: bool, everything: bool, filters: str
    ) -> None:
        super().__init__(several=several, everything=everything, filters=filters)
        self._payloads, self._lists_commands = payloads, commands

    def show(self, file: str, record: Event) -> None:
        super().show(file, record)
        if isinstance(record, Connection) or record.connection is None:
            return
        if isinstance(record, Finding):
            self._line(record, f"!! {record.severity}: {wording.finding(record)}")
        elif isinstance(record, Closing):
            how = "reset TCP (RST)" if record.reset else "closed TCP (FIN)"
            self._line(record, f"-- the {record.sender} {how}")
        elif isinstance(record, Command):
            if self._lists_commands:
                self._line(record, f"== {record.name}: {wording.contents(record)}")
        else:
            shown = record if self._payloads else without_payload(record)
            arrow = "->" if shown.sender == "initiator" else "<-"
            title = wording.title(shown).ljust(_TITLE_WIDTH)
            self._line(shown, f"{arrow} {title} {wording.contents(shown)}")

    def _connection(self, connection: Connection) -> None:
        self._print([*self._story(connection), ""])

    def _connections(self, room: int) -> tuple[list[Part], bool]:
        return [], True
