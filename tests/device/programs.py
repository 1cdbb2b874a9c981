"""Stock programs: how each is called as a server and as a client, and what shows that it worked."""

import re
from collections.abc import Callable
from typing import NamedTuple


class Program(NamedTuple):
    server: str  # with {host} and {port} in it
    client: str
    check: Callable[[str, str], None]  # it is given the output of each
    on_siw: bool = False


def _rping(server, client):
    """It exits 0 even if nothing has moved. With -V, it compares what came back."""
    assert len(re.findall(r"^ping data: rdma-ping-\d+: ", client, re.M)) == 20
    assert len(re.findall(r"^server ping data: rdma-ping-\d+: ", server, re.M)) == 20


def _both_say(text):
    def check(server, client):
        assert text in server
        assert text in client
        assert "invalid data" not in server + client

    return check


def _perftest(size, count):
    def check(server, client):
        assert re.search(rf"^ *{size} +{count} ", client, re.M), client

    return check


def _perftests(flag, tests, on_siw):
    for name in tests:
        size = 8 if "atomic" in name else 3001
        options = f"{flag} -F -n 300 -p {{port}}" + f" -s {size}" * (size != 8)
        call = f"ib_{name} {options}"
        program = Program(call, f"{call} {{host}}", _perftest(size, 300), on_siw and size != 8)
        yield f"ib_{name} {flag}".strip(), program


def _fio(verb):
    def check(server, client):
        assert "err= 0" in client
        assert "io=4096KiB" in client

    job = "fio --name=job --ioengine=rdma --port={port} --bs=64k --size=4m --iodepth=4"
    client = f"{job} --rw=write --hostname={{host}} --verb={verb}"
    return Program(f"{job} --rw=read", client, check)


def _fi_pingpong(server, client):
    for output in (server, client):
        assert re.search(r"^4k +100 +=100 ", output, re.M), output


_RPING = "rping -a {host} -p {port} -C 20 -S 1000 -v -V"
_UCMATOSE = "ucmatose -p {port} -c 8 -C 10 -S 1001"
_RC, _SRQ = (f"ibv_{kind}_pingpong -p {{port}} -g 0 -n 200 -c" for kind in ("rc", "srq"))
_FI = "fi_pingpong -p verbs -e msg -S 4096 -I 100 -c"
_TESTS = [f"{op}_{kind}" for op in ("write", "read", "send", "atomic") for kind in ("bw", "lat")]

PROGRAMS = {
    "rping": Program(f"{_RPING} -s", f"{_RPING} -c", _rping, True),
    "ucmatose": Program(_UCMATOSE, f"{_UCMATOSE} -s {{host}}", _both_say("return status 0"), True),
    "rdma_server": Program(
        "rdma_server -s {host} -p {port}",
        "rdma_client -s {host} -p {port}",
        _both_say("end 0"),
        True,
    ),
    "ibv_rc_pingpong": Program(_RC, f"{_RC} {{host}}", _both_say("200 iters")),
    "ibv_rc_pingpong -e": Program(f"{_RC} -e", f"{_RC} -e {{host}}", _both_say("200 iters")),
    "ibv_srq_pingpong": Program(_SRQ, f"{_SRQ} {{host}}", _both_say("200 iters")),
    **dict(_perftests("-R", _TESTS, True)),
    **dict(_perftests("", _TESTS[:4], False)),
    **{f"fio {verb}": _fio(verb) for verb in ("write", "read", "send")},
    "fi_pingpong": Program(f"{_FI} -B {{port}}", f"{_FI} -P {{port}} {{host}}", _fi_pingpong),
}
