"""A scripted iWARP peer for test suites. It sends what it is told to, valid or not."""

from iwarp._pickles import publish as _publish
from iwarp.testing._peer import Peer
from iwarp.testing._segment import Segment

__all__ = ["Peer", "Segment"]

_publish(globals())
