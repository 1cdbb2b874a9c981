"""A connection's socket, joined to its state machine."""
