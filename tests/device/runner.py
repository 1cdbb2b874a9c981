"""Runs `iwarp run` as a user with no privileges. Root's tests become `nobody` for that."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import iwarp
from tests.peer import wait_until

NOBODY = 65534
PATIENCE = 100


class Runner:
    def __init__(self, folder):
        """`folder` is for whatever the user must be able to reach."""
        self.folder, self.python, self._who = folder, sys.executable, {}
        self.environment = {**os.environ, "TMPDIR": str(folder), "HOME": str(folder)}
        if not os.geteuid():  # whose Python and checkout others may not be able to read
            self.python, self._who = "/usr/bin/python3", {"user": NOBODY, "group": NOBODY}
            self._who["extra_groups"] = []
            self._copy_the_package()
            os.chown(folder, NOBODY, NOBODY)

    def _copy_the_package(self):
        site = self.folder / "site"
        for module in (iwarp, iwarp.accel, iwarp.mpa, iwarp.ddp, iwarp.rdmap):
            target = site / module.__name__.replace(".", "/")
            ignore = shutil.ignore_patterns("__pycache__", "accel", "mpa", "ddp", "rdmap")
            shutil.copytree(Path(module.__file__).parent, target, ignore=ignore)
        self.environment["PYTHONPATH"] = str(site)
        self.environment.pop("PYTHONPYCACHEPREFIX", None)  # a folder that only root can enter
        compiling = [self.python, "-m", "compileall", "-q", site]
        subprocess.run(compiling, env=self.environment, check=True)

    def start(self, *command, options=(), **how):
        line = [self.python, "-m", "iwarp", "run", *options, "--", *command]
        return self.start_plainly(*line, **how)

    def start_plainly(self, *line, env=(), **how):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            list(map(str, line)),
            env={**self.environment, **dict(env)},
            **{"cwd": self.folder, "text": True, **pipes, **self._who, **how},
        )

    def run(self, *command, input=None, **how):
        return finish(self.start(*command, **how), input)

    def pair(self, server, client, port, *, options=(), **how):
        """Runs two programs, each with a device of its own, and returns both results."""
        with self.start(*server.split(), options=options, **how) as serving:
            try:
                wait_until(lambda: is_listening(port) or serving.poll() is not None)
                asked = self.run(*client.split(), options=options, **how)
                assert asked.returncode == 0, asked
                return finish(serving), asked
            finally:
                serving.kill()


def finish(process, input=None):
    with process:
        try:
            out, err = process.communicate(input, PATIENCE)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def listening():
    """The host, as /proc writes it, the port and the inode of each socket that listens."""
    tables = (Path("/proc/thread-self/net", name).read_text() for name in ("tcp", "tcp6"))
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    ends = [(*row[1].split(":"), row[9]) for row in rows if row[3] == "0A"]
    return [(host, int(port, 16), inode) for host, port, inode in ends]


def is_listening(port):
    return any(port == each[1] for each in listening())


_ports = iter(range(10000 + os.getpid() % 40 * 500, 32000))  # below those that TCP chooses


def free_port():
    for port in _ports:
        with socket.socket(socket.AF_INET6) as probe:
            try:
                probe.bind(("::", port))
            except OSError:
                continue
            return port
    raise AssertionError("no port is free")
