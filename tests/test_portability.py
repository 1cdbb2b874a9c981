"""A model of other systems: Linux with what only it has taken away. It is no run on one of them."""

import asyncio
import re
from asyncio.proactor_events import BaseProactorEventLoop
from unittest import mock

import pytest

from iwarp import aio
from tests.test_examples import ROOT, run

BARE = """
import os, select, signal, socket, sys

sys.platform = "elsewhere"
sys.modules["fcntl"] = sys.modules["termios"] = None
for module, pattern in [
    (os, "eventfd EFD_ register_at_fork fork pidfd"),
    (select, "poll epoll POLL EPOLL"),
    (signal, "SIGPIPE SIGHUP SIGUSR SIGALRM pthread_"),
    (socket, "MSG_EOR MSG_NOSIGNAL MSG_DONTWAIT SO_ACCEPTCONN SOCK_NONBLOCK IP_MTU TCP_"),
]:
    for name in dir(module):
        if name.startswith(tuple(pattern.split())) and name != "TCP_NODELAY":
            delattr(module, name)
del sys.modules["selectors"]  # `socket` imported it, and it chose epoll
"""


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_manuals_snippets_run(page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert run("-c", "\n".join([BARE, *snippets, "print('done')"])) == "done\n"


def test_the_demo_runs_and_records(tmp_path):
    main = "from iwarp._cli import main; sys.exit(main(['demo', '--pcap', sys.argv[1]]))"
    assert "read it back" in run("-c", BARE + main, tmp_path / "demo.pcap")
    assert b"hello, RDMA" in (tmp_path / "demo.pcap").read_bytes()


def test_a_listener_tells_a_connected_socket_from_a_listening_one():
    program = """
import iwarp
with socket.create_server(("127.0.0.1", 0)) as plain:
    client = iwarp.connect(*plain.getsockname(), wait=False, private_data=b"hello")
    print(iwarp.listen(sock=plain.accept()[0]).next_request(20).private_data)
"""
    assert run("-c", BARE + program) == "b'hello'\n"


def test_windows_default_event_loop_is_refused_in_words():
    asyncio._set_running_loop(mock.Mock(BaseProactorEventLoop))
    try:
        with pytest.raises(RuntimeError, match="SelectorEventLoop"):
            aio.Connection()
    finally:
        asyncio._set_running_loop(None)
