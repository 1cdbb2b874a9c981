"""Tools for test suites: a scripted iWARP peer, and a relay that puts faults between two peers."""

from iwarp._pickles import publish as _publish
from iwarp.testing._peer import Peer
from iwarp.testing._relay.relay import Relay
from iwarp.testing._relay.rules import Fpdu
from iwarp.testing._segment import Segment

__all__ = ["Fpdu", "Peer", "Relay", "Segment"]

_publish(globals())
