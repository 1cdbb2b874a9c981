"""The analyser's records in words, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Iterator

from iwarp._causes import describe
from iwarp._cli.dissect import clock
from iwarp.capture import Command, Connection, Finding, Message, Startup, Totals
from iwarp.capture._rdmap.assembly import TITLES
from iwarp.capture._records import Closing
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import LONG
from iwarp.capture._ulp.parties import PATIENT
from iwarp.capture._ulp.upper import DECODERS

_SHOWN = 64  # octets of payload or private data
_NO_DATA = "read_request", "atomic_request", "atomic_response", "terminate"
_STALLS = {
    "retransmission": "held up by a TCP retransmission",
    "zero-window": "held up by a TCP zero window",
    "read-response": "held up by the client's late Read Response",
    "ord": "held up because the ORD was used up",
    "credits": "held up for want of credits",
}
_SEVERITIES = {rule.label: rule.severity for rule in Rule}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def seconds(value: float) -> str:
    if value >= 1:
        return f"{value:.3f} s"
    return f"{value * 1e3:.3f} ms" if value >= 1e-3 else f"{value * 1e6:.0f} us"


def octets(data: bytes, total: int = 0) -> str:
    """As quoted text if that is what they are, and otherwise in hex."""
    text = data[:_SHOWN].decode("latin-1")
    words = text.rstrip("\0")
    readable = len(words) > len(text) // 2 and words.isascii() and words.isprintable()
    more = "..." if max(total, len(data)) > len(text) else ""
    return (repr(text) if readable else data[:_SHOWN].hex()) + more


def title(record: Startup | Message | Command | Closing) -> str:
    if isinstance(record, Closing):
        return "TCP reset" if record.reset else "TCP close"
    if isinstance(record, Command):
        return record.name
    if isinstance(record, Message):
        return TITLES[record.op]
    return "MPA Request" if record.sender == "initiator" else "MPA Reply"


def contents(record: Startup | Message | Command | Closing) -> str:
    if isinstance(record, Closing):
        return "RST" if record.reset else "FIN"
    if isinstance(record, Command):
        return ", ".join(_command(record))
    parts = _startup(record) if isinstance(record, Startup) else _message(record)
    return ", ".join(parts)


def gist(record: Startup | Message) -> str:
    """Less than `contents`, for those who are new to iWARP."""
    if isinstance(record, Startup):
        return contents(record)
    what = octets(record.payload, record.length) if record.payload else None
    return _extent(record, what)


def _startup(frame: Startup) -> Iterator[str]:
    if frame.rejected:
        yield "rejected"
    yield f"revision {frame.revision}{' (erdma)' * (frame.revision == 129)}"
    yield from ["CRC"] * frame.crc + ["markers"] * frame.markers
    if frame.ird is not None:
        yield f"IRD {frame.ird}, ORD {frame.ord}"
    if frame.peer_to_peer:
        yield f"RTR {'/'.join(frame.rtr) or 'none'}"
    if frame.application:
        (_, protocol), *fields = frame.application.items()
        said = (_field(name, value) for name, value in fields if value is not False)
        yield f"{protocol} ({', '.join(said)})"
    elif frame.private_data:
        yield f"private data {octets(frame.private_data)}"


def _field(name: str, value: object) -> str:
    name = name.upper() if name in ("ird", "ord") else name.replace("_", " ")
    return name if value is True else f"{name} {value}"


def _place(message: Message) -> str:
    offset = message.offset or 0  # a large one is an address
    return f"STag {message.stag or 0:#010x} + {offset if offset < 1 << 20 else hex(offset)}"


def _extent(message: Message, what: str | None = None) -> str:
    if message.rtr:
        return "empty: the ready-to-receive signal"
    if not message.length:
        return "length unknown" if message.cut else "empty"
    what = what or count(message.length, "octet")
    way = "from" if message.op == "read_request" else "to"
    return what if message.offset is None else f"{what} {way} {_place(message)}"


def _message(message: Message) -> Iterator[str]:
    if message.op == "terminate":
        if message.layer is not None:
            yield describe((message.layer, message.etype or 0, message.code or 0))
    elif message.atomic == "fetch_add":
        yield f"FetchAdd of {message.data} at {_place(message)}"
    elif message.atomic == "cmp_swap":
        yield f"CmpSwap of {message.compare:#x} for {message.data:#x} at {_place(message)}"
    elif message.original is not None:
        yield f"original value {message.original}"
    else:
        yield _extent(message)
    if message.op.endswith("_inv"):
        yield f"invalidates STag {message.stag:#010x}"
    if message.msn is not None and message.op != "terminate":
        yield f"MSN {message.msn}"
    if message.fpdus > 1:
        yield count(message.fpdus, "FPDU")
    if message.request_packet:
        delay = "" if message.latency is None else f" after {seconds(message.latency)}"
        yield f"answers packet {message.request_packet}{delay}"
    if message.command_id is not None:
        yield f"for command {message.command_id:#x}"
    yield from ["cut"] * message.cut + ["damaged"] * message.damaged
    if message.payload:
        yield octets(message.payload, message.length)


def _command(command: Command) -> Iterator[str]:
    yield f"id {command.id:#x}"
    if command.latency is None:
        yield outcome(command)
    else:
        yield f"{outcome(command)} after {delay(command)}"
    if command.octets:
        yield count(command.octets, "octet")


def mention(command: Command) -> str:
    place = f"connection {command.connection}, packet {command.packet}"
    return f"{command.name} {command.id:#x} ({place})"


def outcome(command: Command) -> str:
    if command.latency is not None:
        return command.status or "answered, with a status that the capture does not show"
    if command.name in PATIENT:
        return "no response, which is normal until there is an event"
    return f"no response in the capture{stall(command)}"


def delay(command: Command) -> str:
    return seconds(command.latency or 0) + stall(command)


def stall(command: Command) -> str:
    return f", {_STALLS[command.stall]}" if command.stall else ""


def commands(protocol: str, total: int, failed: int, unanswered: int) -> str:
    parts = [count(total, f"{DECODERS[protocol].title} command")]
    parts += [f"{failed:,} failed"] * bool(failed) + [f"{unanswered:,} unanswered"] * bool(
        unanswered
    )
    return ", ".join(parts)


def finding(found: Finding) -> str:
    return f"{found.text} [{', '.join(filter(None, (found.rule, found.section)))}]"


def severities(connection: Connection) -> Counter[str]:
    """Its findings by severity, with those that were only counted."""
    found: Counter[str] = Counter()
    for rule, number in connection.findings.items():
        found[_SEVERITIES[rule]] += number
    return found


def heading(connection: Connection) -> str:
    return f"Connection {connection.id}: {connection.initiator} -> {connection.responder}"


def brief(connection: Connection) -> str:
    """One line in place of its story."""
    return "; ".join(
        filter(None, (f"{heading(connection)}, {end(connection)}", _rules(connection)))
    )


def story(connection: Connection, commands: str | None, start: float) -> Iterator[tuple[str, str]]:
    """Labels and lines. `start` is the time at which the capture begins."""
    if connection.asked_port:
        yield "Mapped", f"the port mapper gave this port for port {connection.asked_port}"
    if connection.first_request:
        yield "First try", f"{contents(connection.first_request)}; no Reply, so it fell back"
    for label, frame in ("Request", connection.request), ("Reply", connection.reply):
        absent = "none" if connection.end == "unanswered" else "not in the capture"
        yield label, contents(frame) if frame else absent
    if connection.end not in ("rejected", "unanswered"):
        label = "Agreed" if connection.request and connection.reply else "Inferred"
        yield label, agreed(connection)
    for sender, totals in connection.totals.items():
        for index, line in enumerate(_totals(totals)):
            yield "" if index else sender.title(), line
    if commands:
        yield "Commands", commands
    span = f"packets {connection.packet} to {connection.last_packet}"
    counts = tcp_counts(connection.retransmissions, connection.zero_windows)
    yield "TCP", f"{counts}, longest silence {silence(connection, start)}"
    yield "Ended", f"{end(connection)} ({span}, {seconds(connection.duration)})"
    if connection.findings:
        yield "Findings", _rules(connection)


def _rules(connection: Connection) -> str:
    return ", ".join(f"{number:,} x {rule}" for rule, number in connection.findings.items())


def tcp_counts(retransmissions: int, zero_windows: int) -> str:
    return f"{count(retransmissions, 'retransmission')}, {count(zero_windows, 'zero window')}"


def silence(connection: Connection, start: float) -> str:
    text = seconds(connection.longest_silence)
    if connection.longest_silence < LONG or connection.silence_time is None:
        return text
    text += f", from {clock.time_of_day(connection.silence_time, start)}"
    return f"{text} until the {connection.silence_ended_by}'s packet {connection.silence_packet}"


def agreed(connection: Connection) -> str:
    return ", ".join(_agreed(connection)) or "nothing"


def _agreed(connection: Connection) -> Iterator[str]:
    if connection.revision is not None:
        yield f"MPA revision {connection.revision}{' (fell back from 2)' * connection.fell_back}"
    if connection.crc is not None:
        yield f"CRC {'on' if connection.crc else 'off'}"
    inward, outward = connection.markers_in, connection.markers_out
    if inward and outward:
        yield "markers both ways"
    elif inward or outward:
        yield f"markers from the {'responder' if inward else 'initiator'}"
    elif False in (inward, outward):
        yield "markers off"
    if connection.rtr or connection.reply:
        yield f"{connection.rtr.title() if connection.rtr else 'no'} RTR"
    if connection.ird is not None:
        yield f"the initiator has IRD {connection.ird}, ORD {connection.ord}"


def _totals(totals: Totals) -> Iterator[str]:
    if not totals.fpdus:
        return
    carrying = Counter(totals.messages) - Counter(totals.empty)
    kinds = ", ".join(f"{number:,} x {TITLES[op]}" for op, number in carrying.items())
    empty = Counter(totals.empty) - Counter([totals.rtr] if totals.rtr else [])
    signals = ["the RTR"] * bool(totals.rtr)
    signals += [count(number, f"empty {TITLES[op]}") for op, number in empty.items()]
    yield "; also ".join(filter(None, (kinds, ", ".join(signals)))) or "no message"
    moved = sum(size for op, size in totals.octets.items() if op not in _NO_DATA)
    parts = [f"{count(moved, 'octet')} of data"] * bool(moved) + [count(totals.fpdus, "FPDU")]
    parts += [count(totals.good_crcs, "good CRC")] * bool(totals.good_crcs)
    parts += [f"{count(totals.cut, 'message')} cut"] * bool(totals.cut)
    yield ", ".join(parts)
    if totals.reads_timed:
        times = totals.min_read_latency, totals.mean_read_latency, totals.max_read_latency
        least, mean, most = (seconds(each or 0) for each in times)
        latency = f"latency {mean}" + f" ({least} to {most})" * (least != most)
        yield f"Reads: at most {totals.most_reads_outstanding} outstanding, {latency}"


def end(connection: Connection) -> str:
    if connection.end == "open":
        return "still open when the capture ends"
    if connection.end == "unanswered":
        return f"the {connection.ended_by} hung up before any Reply"
    return f"{connection.end} by the {connection.ended_by}"
