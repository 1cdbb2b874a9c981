"""The blocking front end: callers wait in their own threads, and one thread does the rest."""
