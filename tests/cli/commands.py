import contextlib
import json
import signal
import subprocess
import sys

IWARP = [sys.executable, "-m", "iwarp"]


def iwarp(*arguments, **options):
    command = [*IWARP, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def complaint(done, status):
    """The one line that a failed command printed."""
    [line] = done.stderr.splitlines()
    assert (done.returncode, line[:7], line.isprintable()) == (status, "iwarp: ", True)
    return line


@contextlib.contextmanager
def listening(*arguments, status=0):
    """A command that prints where it listens, and that Ctrl-C ends with that status."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*IWARP, *arguments, "--json"], **pipes) as process:
        try:
            process.where = process.stderr.readline().split()[-1]
            yield process
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == status
        finally:
            process.kill()
