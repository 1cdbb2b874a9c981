"""From TCP segments to each connection's octets, in order."""
