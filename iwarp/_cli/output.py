"""What the commands print: lines of text, or JSON Lines."""

import dataclasses
import json
import sys
import threading

import iwarp
from iwarp._addresses import show

_printing = threading.Lock()


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def complain(problem: object) -> None:
    with _printing:
        print(f"iwarp: {printable(str(problem))}", file=sys.stderr, flush=True)


def summary(negotiated: iwarp.Negotiated) -> str:
    directions = negotiated.markers_in, negotiated.markers_out
    markers = {(True, True): "both ways", (True, False): "in", (False, True): "out"}
    parts = [
        f"MPA revision {negotiated.revision}{' (fell back from 2)' * negotiated.fell_back}",
        f"CRC {'on' if negotiated.crc else 'off'}",
        f"markers {markers.get(directions, 'off')}",
        f"{negotiated.rtr.title() if negotiated.rtr else 'no'} RTR",
        f"IRD {negotiated.ird}, ORD {negotiated.ord}",
    ]
    if negotiated.private_data:
        parts.append(f"private data {negotiated.private_data.hex()}")
    return ", ".join(parts)


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json

    def say(self, text: str, type: str | None = None, **fields: object) -> None:
        """Prints `text`; or with --json the record, if there is one."""
        if type or not self.as_json:
            line = json.dumps({"type": type, **fields}) if self.as_json else printable(text)
            with _printing:
                print(line, flush=True)

    def listening(self, listener: iwarp.Listener) -> None:
        stream = sys.stderr if self.as_json else sys.stdout
        print(f"listening on {show(listener.address)}", file=stream, flush=True)

    def connection(self, id: int, conn: iwarp.Connection, *, initiator: bool) -> None:
        assert conn.address
        assert conn.peer
        ours, theirs = show(conn.address), show(conn.peer)
        fields = dataclasses.asdict(conn.negotiated)
        self.say(
            f"{'connected to' if initiator else 'accepted'} {theirs}: {summary(conn.negotiated)}",
            "connection",
            id=id,
            initiator=ours if initiator else theirs,
            responder=theirs if initiator else ours,
            **fields | {"private_data": conn.negotiated.private_data.hex()},
        )
