"""MPA (RFC 5044 and 6581): the startup frames and their negotiation, then FPDUs and markers."""

from iwarp._pickles import publish as _publish
from iwarp.mpa._negotiation import Negotiated, Offer
from iwarp.mpa._startup import Enhanced, Rtr, StartupFrame

__all__ = ["Enhanced", "Negotiated", "Offer", "Rtr", "StartupFrame"]

_publish(globals())
