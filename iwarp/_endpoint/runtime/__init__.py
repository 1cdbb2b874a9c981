"""How the shared code waits, is woken and calls handlers, whichever front end runs it."""
