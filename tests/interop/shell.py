"""Runs one line on siw's machine, through a socket whose far end is a shell's input and output."""

import shlex
from contextlib import ExitStack

PATIENCE = 30

_EXIT = "guest-exit "

# Errors come after the output, or they would land in the middle of its lines.
_SCRIPT = """{{
    errors=$(exec 2>&1 >&3 3>&- </dev/null; read pid _ </proc/self/stat; echo $pid; eval {line})
    status=$?
    [ -z "$errors" ] || printf '%s\\n' "$errors"
    echo "{exit}$status"
    exit
}} 3>&1 2>/dev/null
"""


class Process:
    """A shell line that is running there. `shell` is a context manager that yields the socket."""

    def __init__(self, shell, command):
        self.command, self.status = command, None
        self._stack = ExitStack()
        try:
            sock = self._stack.enter_context(shell)
            sock.settimeout(PATIENCE)
            sock.sendall(_SCRIPT.format(line=shlex.quote(command), exit=_EXIT).encode())
            self._output = self._stack.enter_context(sock.makefile(errors="replace"))
            self.pid = int(self.line())
        except BaseException:
            self.close()
            raise

    def line(self):
        """The next line of output, or None at its end."""
        if self.status is not None:
            return None
        line = self._output.readline()
        if not line:
            raise ConnectionError(f"the shell hung up on `{self.command}`")
        text, ended, status = line.rstrip("\n").partition(_EXIT)
        if not ended:
            return text
        self.status = int(status)
        self.close()
        return text or None

    def finish(self, status=0):
        """The remaining lines of a command that is to end with this status."""
        lines = list(iter(self.line, None))
        assert self.status == status, f"`{self.command}` ended with {self.status}: {lines}"
        return lines

    def close(self):
        self._stack.close()
