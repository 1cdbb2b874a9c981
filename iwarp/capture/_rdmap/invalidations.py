"""The STags that one side has invalidated at its peer (RFC 5040 section 5.3).

Their owner may register the same STag again, as storage protocols do all the time, and that does
not show on the wire. It then has to tell the user, but if the STag is a fixed one, any message will
do. So a use is a fault only if the capture shows that the owner has said nothing since.
"""

from collections import OrderedDict

from iwarp.capture._rdmap.assembly import TITLES
from iwarp.capture._records import Message
from iwarp.capture._rules import Fault, Rule

MAX_STAGS = 1024


class Invalidations:
    def __init__(self) -> None:
        self.stags: OrderedDict[int, tuple[int, int]] = OrderedDict()  # packet, and `heard` then
        self.heard = 0  # goes up whenever the owner says something, or may have
        self.deaf = True  # the capture may lack what it is saying now

    def packet(self, stag: int) -> int | None:
        """Where an STag was last invalidated."""
        return self.stags[stag][0] if stag in self.stags else None

    def use(self, message: Message, invalidates: bool) -> Fault | None:
        """Takes a message that names one of the owner's STags."""
        if (stag := message.stag) is None:
            return None
        if invalidates:
            self.stags[stag] = message.packet, self.heard
            self.stags.move_to_end(stag)
            if self.deaf:
                self.heard += 1
            if len(self.stags) > MAX_STAGS:
                self.stags.popitem(last=False)
        elif message.length and stag in self.stags:
            packet, heard = self.stags[stag]
            if heard == self.heard:
                text = f"the peer's {TITLES[message.op]} uses STag {stag:#010x}"
                return Rule.INVALIDATED_STAG, f"{text}, which it invalidated in packet {packet}"
        return None
