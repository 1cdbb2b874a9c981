"""A connection's open commands, each paired with its response.

A rule is applied only where the capture has all that the rule needs. MSNs show whether it lacks a
Send, and a Send that cannot be read counts as lacking.
"""

from iwarp.capture._records import PEER, Command, Message, Sender, Stamp
from iwarp.capture._rules import Rule
from iwarp.capture._tcp.delays import Delays
from iwarp.capture._ulp import sharing as _sharing
from iwarp.capture._ulp.parties import (
    MAX_BUFFERS,
    MAX_CLOSED,
    MAX_CLOSED_BUFFERS,
    MAX_OPEN,
    Buffer,
    Entry,
    Party,
)
from iwarp.capture._ulp.stalls import Stalls

Result = Command | tuple[Sender, Stamp, Rule, str] | tuple[Sender, Stamp, Rule, str, float]
_new = object.__new__


def title(command: Command) -> str:
    return f"{command.name} {command.id:#x} of packet {command.packet}"


class Table:
    def __init__(self, connection: int, delays: dict[Sender, Delays]) -> None:
        self._connection = connection
        self.parties = {sender: Party(sender) for sender in PEER}
        for sender, party in self.parties.items():
            party.peer = self.parties[PEER[sender]]
        self.results: list[Result] = []  # these follow the message that gave rise to them
        self.stalls = Stalls(delays, lambda *finding: self.results.append(finding))
        self.protocol = ""
        self.repeats_ids = False  # a request may be sent again while it is open
        self.reuses_ids = True  # an identifier comes round again soon after its response
        self.ended = 0.0  # when the message at hand did
        self._serial = 0
        self._doubt_at = -1  # the serial number of the latest command when something was missed

    # What the capture has

    def doubt(self) -> None:
        """Something that was said is not known."""
        self._doubt_at = self._serial

    def stop_checking(self, message: Message, why: str) -> None:
        """As `doubt`, where the capture has the message and so no other finding tells the user."""
        if self.has_all(self.parties[message.sender]) and not message.cut:
            text = f"{why}, so identifiers, credits and unknown STags are not checked from here on"
            self.report(message, Rule.UNCHECKED, text)
        self.doubt()

    def gap(self, party: Party) -> None:
        """The capture lacks Sends of the party's."""
        self._doubt_at = party.gap_at = self._serial

    def has_all(self, party: Party) -> bool:
        """Whether every Send of the connection has been read."""
        return self._doubt_at < 0 and not (party.deaf or party.peer.deaf)

    def has_all_since(self, party: Party, entry: Entry) -> bool:
        return self._doubt_at < entry.serial and not (party.deaf or party.peer.deaf)

    def report(self, message: Message, rule: Rule, text: str) -> None:
        self.results.append((message.sender, Stamp(message.packet, message.time), rule, text))

    # What decoders find

    def request(
        self, party: Party, message: Message, id: int, name: str, buffers: list[Buffer], octets: int
    ) -> Entry:
        """`octets` is the data that travels in the Send itself."""
        if len(buffers) == 1:
            stags: tuple[int, ...] = (buffers[0][0],)
        else:
            stags = tuple(dict.fromkeys([buffer[0] for buffer in buffers]))
        command = _new(Command)  # this is four times as fast as passing its fields by keyword
        command.connection, command.protocol = self._connection, self.protocol
        command.sender, command.packet, command.time = party.sender, message.packet, message.time
        command.name, command.id, command.stags = name, id, stags
        command.octets, command.transfers, command.failed = octets, 0, False
        command.status = command.latency = command.response_packet = command.stall = None
        self._serial += 1
        entry = Entry(command, buffers, self._serial)
        if id in party.open:
            self._displace(party, party.open[id], message)
        party.add(entry)
        if party.is_overfull():
            self._shed(party, message)
        if message.command_id is None:
            message.command_packet, message.command_id = message.packet, id
        if (reads := party.peer.reads).since or reads.total:
            entry.ord_mark = reads.until(message.time)
        if party.credits.last:
            self.stalls.resumed(party, command, message)
        return entry

    def more(self, requester: Party, message: Message, id: int, octets: int = 0) -> None:
        """Takes a Send that belongs to a command, and neither begins nor ends it."""
        if entry := requester.open.get(id):
            entry.command.octets += octets
            message.command_packet, message.command_id = entry.command.packet, id

    def respond(
        self,
        party: Party,
        message: Message,
        id: int,
        status: str | None,
        failed: bool = False,
        octets: int = 0,
        *,
        alone: bool = True,
    ) -> None:
        """Unless it is `alone` in its Send, the invalidation may be for another command."""
        requester = party.peer
        entry = requester.open.get(id)
        if entry and party.gap_at >= entry.serial and self._is_stale(requester, entry, message):
            self._give_up(requester, entry)
            entry = None
        if not entry:
            self._stray(party, message, id, status if failed else None)
            return
        command = entry.command
        requester.remove(entry)
        if entry.buffers and requester.by_stag and not entry.exclusive:
            _sharing.settle(requester, entry, failed=failed)
        if 0 < len(entry.buffers) <= MAX_CLOSED_BUFFERS:
            requester.closed.append(entry)
            if len(requester.closed) > MAX_CLOSED:
                del requester.closed[0]
        command.status, command.failed, command.response_packet = status, failed, message.packet
        command.octets += octets
        if message.command_id is None:
            message.command_packet, message.command_id = command.packet, id
        self.results.append(command)
        if party.credits.last:
            self.stalls.resumed(party, command, message)
        self.stalls.answered(entry, party, message, self.ended)
        if failed:
            self.report(message, Rule.COMMAND_FAILED, f"{title(command)} failed: {status}")
        if message.stag is not None and message.stag not in command.stags and alone:
            self._check_invalidation(requester, entry, message)

    def credit(self, party: Party, message: Message, left: int) -> None:
        """Takes how many more the party may send, after a message of either party's."""
        if left > 0:
            if party.credits.since:
                party.credits.end(Stamp(message.packet, message.time))
        elif not self.has_all(party):
            party.credits.since = None
        elif not party.credits.since:
            party.credits.since = Stamp(message.packet, message.time)

    def finish(self, last: Stamp) -> None:
        parties = list(self.parties.values())
        for party in parties:
            if not self.has_all(party):
                party.credits.since = None
        last = self.stalls.finish(parties, last)
        for party in parties:
            for entry in party.open.values():
                self.results.append(entry.command)
                # Otherwise it may have been answered, or given up, long ago.
                if self.has_all_since(party, entry) and not entry.may_lapse:
                    self.stalls.unanswered(entry, party.peer, last)

    # The unusual

    def _give_up(self, party: Party, entry: Entry) -> None:
        party.remove(entry)
        self.results.append(entry.command)
        self.doubt()

    def _displace(self, party: Party, old: Entry, message: Message) -> None:
        if old.may_lapse:
            party.remove(old)
            party.lapse(old.command.id)
            self.results.append(old.command)
            return
        if self.repeats_ids:
            self.stop_checking(message, f"the peer sends {title(old.command)} again")
        elif self.has_all(party):
            text = f"the peer uses the identifier of {title(old.command)}, which is still open"
            self.report(message, Rule.WRONG_COMMAND_ID, text)
        self._give_up(party, old)

    def _shed(self, party: Party, message: Message) -> None:
        if self.has_all(party):  # otherwise it is the responses that the capture lacks
            text = f"the peer has more than {MAX_OPEN:,} commands or {MAX_BUFFERS:,} buffers open,"
            text += " so the oldest commands are listed as unanswered"
            self.report(message, Rule.COMMAND_LIMIT, text)
        while party.is_overfull():
            self._give_up(party, next(iter(party.open.values())))

    def _is_stale(self, requester: Party, entry: Entry, response: Message) -> bool:
        """With Sends lacking both ways, the response may be to a later command of the same id."""
        both = requester.deaf or requester.gap_at >= entry.serial
        return both and self.reuses_ids and response.stag not in entry.command.stags

    def _stray(self, party: Party, message: Message, id: int, failure: str | None) -> None:
        if id in party.peer.lapsed:
            party.peer.lapsed.remove(id)
            return
        if not self.has_all(party):
            self.doubt()
        elif not self.repeats_ids:
            text = f"the peer responds to command {id:#x}, which is not open"
            self.report(message, Rule.WRONG_COMMAND_ID, text)
        if failure:
            text = f"command {id:#x}, whose request is not in the capture, failed: {failure}"
            self.report(message, Rule.COMMAND_FAILED, text)

    def _check_invalidation(self, requester: Party, entry: Entry, response: Message) -> None:
        if not self.has_all_since(requester, entry):
            return
        command, stag = entry.command, response.stag or 0
        text = f"the peer's response to {title(command)} invalidates STag {stag:#010x}"
        if owners := requester.by_stag.get(stag):
            text += f", which belongs to {title(owners[0].command)}"
        own = ", ".join(f"{each:#010x}" for each in command.stags[:4]) or "none"
        self.report(response, Rule.WRONG_INVALIDATION, f"{text}; the command advertised {own}")
