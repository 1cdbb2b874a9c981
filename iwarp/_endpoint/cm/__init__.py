"""Connection management: from a name or a listener to a socket that is ready for MPA."""
