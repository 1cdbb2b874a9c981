"""The conformance checker. Each case tries one rule of the RFCs on a connection of its own."""
