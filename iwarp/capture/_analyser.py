"""From frames to records. This needs no file."""

from collections.abc import Callable, Iterable, Iterator

from iwarp._addresses import Address
from iwarp.capture._detail import Detail
from iwarp.capture._mapper import PortMappers
from iwarp.capture._mpa.exchange import Exchange
from iwarp.capture._net import census as _census
from iwarp.capture._net.esp import Decryptor
from iwarp.capture._net.keys import Key
from iwarp.capture._net.links import Frame, unknown_link_type
from iwarp.capture._net.packets import Unwrapper
from iwarp.capture._rdmap.conversation import Conversation
from iwarp.capture._records import Event, Finding, Stamp, Unreadable
from iwarp.capture._rules import Fault, Rule
from iwarp.capture._tcp.extent import Extent
from iwarp.capture._tcp.reassembler import MAX_FLOWS, Reassembler

_FALLBACK_WITHIN = 10.0  # seconds
_MAX_SUSPENDED = 256


def _parties(exchange: Exchange) -> tuple[str, Address]:
    return exchange.address("initiator")[0], exchange.address("responder")


class Analyser:
    def __init__(self, *, detail: Detail, keys: Iterable[Key] = (), ids: int = 0) -> None:
        self._detail = detail
        self._unwrapper = Unwrapper(Decryptor(keys))
        self._reassembler = Reassembler(self._observe, prompt=False)
        self._records: list[Event] = []
        self._mappers = PortMappers(self._records.append)
        self._suspended: list[Conversation] = []  # hung up on, so a fallback may follow
        self.ids = ids  # the number of the latest connection
        self.on_connection: Callable[[int, Extent], object] | None = None
        self.last = Stamp(0, 0.0)

    def read(self, frames: Iterable[Frame], *, prompt: bool = False) -> Iterator[Event]:
        """With `prompt`, each record comes as soon as its last frame has, which is slower."""
        self._reassembler = Reassembler(self._observe, prompt=prompt)
        records, unwrap, add = self._records, self._unwrapper.segment, self._reassembler.add
        packet, time = 0, 0.0
        for packet, (link_type, data, length, time, vantage) in enumerate(frames, 1):
            if (segment := unwrap(link_type, data, length, vantage)) is not None:
                add(segment, packet, time)
                if records:
                    yield from records
                    records.clear()
            elif self._unwrapper.datagram:
                self._mappers.take(self._unwrapper.datagram, Stamp(packet, time))
                self._unwrapper.datagram = b""
        self.last = Stamp(packet, time)
        unknown = self._unwrapper.unknown_links
        if unknown and unknown.total() + self._unwrapper.notes == packet:
            raise Unreadable(unknown_link_type(next(iter(unknown))))
        for _ in self._reassembler.finish(time):
            yield from records
            records.clear()
        while self._suspended:
            self._resume(self._suspended[0])
        self._mappers.finish()
        yield from records
        for rule, text in self._faults():
            yield rule.finding(text, self.last)

    def contents(self) -> str:
        """What the frames held, once they have been read."""
        unwrapper = self._unwrapper
        packets = self.last.packet - unwrapper.notes
        tcp = packets - unwrapper.others.total() - unwrapper.unknown_links.total()
        return _census.describe(packets, unwrapper.others, tcp, self._reassembler.ports)

    def _faults(self) -> Iterator[Fault]:
        yield from self._unwrapper.faults()
        if count := self._reassembler.evicted:
            text = f"more than {MAX_FLOWS} connections were open at once, so the longest idle"
            yield Rule.LIMIT, f"{text} ({count} in all) were ended early, and may appear twice"

    def _observe(self, exchange: Exchange) -> Conversation:
        earlier = self._earlier(exchange)
        self.ids += not earlier
        id = earlier.id if earlier else self.ids
        mapping = self._follow_mapper(exchange, id)
        if self.on_connection:
            self.on_connection(id, exchange.extent)
        conversation = Conversation(
            id, exchange, self._detail, self._records.append, self._suspend, earlier
        )
        if mapping:
            conversation.add_earlier(mapping)
        return conversation

    def _follow_mapper(self, exchange: Exchange, id: int) -> Finding | None:
        """Notes the port that was asked for, and returns what there is to say of the query."""
        if self._mappers.is_idle:
            return None
        extent, responder = exchange.extent, exchange.address("responder")
        windows = (stream.window for stream in exchange.streams)  # either may have had no data
        began = min((each.stamp(0) for each in windows if each.stamps), default=Stamp(0, 0.0))
        queries = self._mappers.claim(exchange.address("initiator"), responder, began)
        known = self._mappers.mapping_of(responder)
        if known and known.asked_port != responder[1]:
            extent.asked_port = known.asked_port
        shown = queries or ([known] if known else [])
        extent.queries = tuple(packet for query in shown for packet in query.packets)
        answered = [query for query in queries if query.answer]
        return (answered or queries)[0].finding(id, began) if queries else None

    # A fallback to revision 1 is a second TCP connection (RFC 6581 section 10).

    def _suspend(self, conversation: Conversation) -> None:
        conversation.suspended = True
        self._suspended.append(conversation)
        if len(self._suspended) > _MAX_SUSPENDED:
            self._resume(self._suspended[0])

    def _resume(self, conversation: Conversation) -> None:
        self._suspended.remove(conversation)
        conversation.suspended = False
        if conversation.over:
            conversation.finish()

    def _earlier(self, exchange: Exchange) -> Conversation | None:
        if not (self._suspended and exchange.request):
            return None
        now = exchange.stream("initiator").window.stamp(0).time
        for each in list(self._suspended):
            assert each.ending
            if now - each.ending.stamp.time > _FALLBACK_WITHIN or each.exchange.reply:
                self._resume(each)
            elif exchange.request.revision == 1 and _parties(each.exchange) == _parties(exchange):
                self._suspended.remove(each)
                return each
        return None
