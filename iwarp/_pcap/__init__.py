"""Recordings of a socket's traffic: `frames` makes the packets, and `writer` stores them."""
