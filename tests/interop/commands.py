"""Our own commands, run beside siw's machine with `--json`."""

import json
import subprocess
import sys
from contextlib import contextmanager

from tests.interop.guest import PATIENCE
from tests.interop.namespace import TIED

_IWARP = [*TIED, sys.executable, "-m", "iwarp"]


def where(host, port):
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def run(*arguments, timeout=PATIENCE):
    command = [*_IWARP, *arguments, "--json"]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def records(*arguments, **options):
    """What a client prints, which is to succeed."""
    done = run(*arguments, **options)
    assert (done.stderr, done.returncode) == ("", 0)
    return [json.loads(line) for line in done.stdout.splitlines()]


@contextmanager
def listening(address, *arguments):
    """Yields an iterator of the listener's records, all of which the test must take."""
    command = [*_IWARP, *arguments, "--listen", address, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            assert server.stdout.readline() == f"listening on {address}\n"
            yield map(_record, server.stdout)
        finally:
            server.terminate()
            print(rest := server.stdout.read())  # for the report of a failure
        assert (rest, server.wait(PATIENCE)) == ("", 0)


def _record(line):
    assert line.startswith("{"), line
    return json.loads(line)
