"""What every way of showing the records has in common, and the plainest of them: JSON."""

import json
from collections import Counter
from dataclasses import replace
from typing import Self, TypeVar, cast

from iwarp._cli.output import printable
from iwarp.capture import Command, Message, Startup
from iwarp.capture._records import Closing, Event

R = TypeVar("R", bound=Event)


class View:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def begin(self, start: float) -> None:
        """Takes the time of a capture's first packet, from which --since counts too."""

    def show(self, file: str, record: Event) -> None:
        raise NotImplementedError

    def end_of_file(self, tally: Counter[str | None]) -> None:
        """`tally` counts the records by type, and the findings by severity."""


def without_payload(record: R) -> R:
    """Payloads that were kept for --extract are still shown only when asked for."""
    if isinstance(record, Message) and record.payload is not None:
        return cast(R, replace(record, payload=None))
    return record


def say(text: str = "") -> None:
    print(text if text.isprintable() else printable(text))


class Json(View):
    """With `commands`, they have records too."""

    def __init__(self, *, several: bool, payloads: bool, commands: bool) -> None:
        self._several, self._payloads, self._commands = several, payloads, commands

    def show(self, file: str, record: Event) -> None:
        if isinstance(record, Startup | Closing):  # the connection's record tells of these
            return
        if self._commands or not isinstance(record, Command):
            fields = (record if self._payloads else without_payload(record)).as_dict()
            print(json.dumps(fields | {"file": file} if self._several else fields))
