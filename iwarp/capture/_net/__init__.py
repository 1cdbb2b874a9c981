"""From a file to the TCP segments in it."""
