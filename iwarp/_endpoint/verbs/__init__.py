"""How the application gives work to a connection: by posting it, or by a call that waits."""
