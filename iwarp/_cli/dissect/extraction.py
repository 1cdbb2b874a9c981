"""--extract: each message's payload, in a file of its own."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from iwarp._cli import destinations
from iwarp._cli.dissect import wording
from iwarp._cli.dissect.views import View
from iwarp._cli.output import complain
from iwarp._outputs import Kind, Output, refusing
from iwarp.capture import Connection, Message
from iwarp.capture._records import Event

# A payload may hold anything, so only its name says that an earlier run wrote the file.
_PAYLOAD = Kind("a payload", re.compile(b""))
_NAME = re.compile(r"\d+-\d{6,}-(initiator|responder)-\w+(\.partial)?\.bin")


class Extractor(View):
    """A file is named by the connection, the message's place in it, its sender and operation."""

    def __init__(self, folder: Path, inputs: Iterable[str], passed_over: Counter[int]) -> None:
        """`passed_over` counts each connection's messages that the filters have hidden so far."""
        self._folder, self._passed_over = folder, passed_over
        self._numbers: Counter[int] = Counter()
        self._partial = 0
        with refusing(f"extract to {folder}"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _output(folder / "0-000000-initiator-send.bin").check()  # the folder takes new files
            earlier = [path for path in folder.iterdir() if _NAME.fullmatch(path.name)]
        # Which names the capture needs is known only at its end, so check them all now.
        for path in earlier:
            destinations.check(_output(path))
        destinations.keep_apart(inputs, map(str, earlier))

    def show(self, file: str, record: Event) -> None:
        if isinstance(record, Connection):
            del self._numbers[record.id]
        if not isinstance(record, Message):
            return
        self._numbers[record.connection] += 1
        if record.payload:
            partial = record.cut or len(record.payload) < record.length
            self._partial += partial
            place = self._numbers[record.connection] + self._passed_over[record.connection]
            number = f"{record.connection}-{place:06}"
            path = self._folder / f"{number}-{record.sender}-{record.op}{'.partial' * partial}.bin"
            destinations.write(_output(path), [record.payload])

    def __exit__(self, *exception: object) -> None:
        if self._partial:
            files = wording.count(self._partial, "payload")
            complain(f"{files} named .partial: cut in the capture, or beyond --max-payload")


def _output(path: Path) -> Output:
    """A link's name says nothing of the file behind it."""
    if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):
        raise ValueError(f"cannot write {path}: it is a link to a file that has another name")
    return Output(path, _PAYLOAD, private=True)
