"""A connection's socket, and the two ways in which its octets move: Python's and the fast path."""
