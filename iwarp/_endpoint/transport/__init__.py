"""A connection's socket, from the handshake until it is closed."""
