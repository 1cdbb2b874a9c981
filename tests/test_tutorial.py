"""The tutorial, done as it says, and the storage page's excerpts."""

import re
import socket
import subprocess
import sys

import pytest

from tests.cli.commands import iwarp
from tests.test_examples import ROOT


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_both(folder, server_code, client_code):
    """Returns what each printed, on a port that is free."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": folder}
    commands = [[sys.executable, "-c", c.replace("7471", port)] for c in (server_code, client_code)]
    with subprocess.Popen(commands[0], **options) as server:
        try:
            waiting = server.stdout.readline()
            client = subprocess.run(commands[1], timeout=60, **options)
            return client.stdout, waiting + server.stdout.read()
        finally:
            server.kill()


def test_the_programs_print_what_the_tutorial_shows(tmp_path):
    printed = run_both(tmp_path, *blocks("tutorial.md", "python"))
    assert list(printed) == blocks("tutorial.md", "text")
    timeline = iwarp("dissect", "--timeline", tmp_path / "first.pcap").stdout
    assert re.search("MPA Request.*MPA Reply.*Read Request.*Send.*Write.*Send", timeline, re.DOTALL)


def test_breaking_a_rule_terminates_both(tmp_path):
    server, client = blocks("tutorial.md", "python")
    for printed in run_both(tmp_path, server.replace(", remote_write=True", ""), client):
        assert printed.splitlines()[-1].startswith("iwarp.Terminated")


@pytest.mark.parametrize("excerpt", blocks("storage.md", "python"), ids=lambda text: text[:12])
def test_the_storage_page_quotes_the_example(excerpt):
    source = (ROOT / "examples/storage/nvme_host.py").read_text()
    assert " ".join(excerpt.split()) in " ".join(source.split())
