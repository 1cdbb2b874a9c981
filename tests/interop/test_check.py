"""What `iwarp check` finds in siw, under a stock rping in each role."""

import re
import subprocess
import sys

from iwarp.check import _runner as runner
from iwarp.check._verdicts import SWAPPED
from tests.check.test_command import by_verdict
from tests.interop.guest import PATIENCE
from tests.interop.namespace import TIED

CHECK = [*TIED, sys.executable, "-m", "iwarp", "check", "--json", "--timeout=10"]

FLAGS_MIRRORED = "the flags are at the wrong end"
FALSE_CRC_ERROR = "swapped is CRC error"
# Each failure, with words of what siw did
FAILURES = {
    "terminate-layout": "0x21: layer and type are swapped",
    "terminate-reserved": "0x0300",
    **dict.fromkeys(["quotes-untagged", "quotes-tagged"], FLAGS_MIRRORED),
    **dict.fromkeys(["quotes-length", "quotes-read"], FLAGS_MIRRORED),
    **dict.fromkeys(["crc-terminate", "untagged-version", "rdmap-version"], SWAPPED),
    **dict.fromkeys(["unknown-queue", "send-wrong-queue", "mo-outside"], SWAPPED),
    **dict.fromkeys(["msn-ahead", "msn-repeated", "read-msn", "tagged-send"], SWAPPED),
    **dict.fromkeys(["reserved-opcode", "invalidate-unknown-stag"], SWAPPED),
    **dict.fromkeys(["read-unknown-stag", "read-before", "read-beyond"], SWAPPED),
    "send-too-long": "swapped is no buffer available (1/2/2)",
    "cut-crc": FALSE_CRC_ERROR,
    "cut-trailer": FALSE_CRC_ERROR,
    "pad-zero": "the pad ff",
    "write-wraps": "local catastrophic error in DDP",
    "response-unasked": "local catastrophic error in DDP",
    "read-wraps": "no Terminate",
    "read-too-long": "no Terminate",
    "read-wrong-queue": "",  # it ignores the queue, and what follows depends on its timing
}
AS_RESPONDER = {
    "markers-sent": "a rejection",
    "ird-3fff": "ORD 128",
    "ord-3fff": "IRD 128",
    "reserved-flags-zero": "reserved bits 0x07",
    "r-bit-ignored": "R=1",
    "read-foreign-stag": SWAPPED,
}
AS_INITIATOR = {
    "markers-sent": "the connection was",
    "reply-ord-3fff": "insufficient IRD",
    "insufficient-ird": SWAPPED,
}
SKIPS = {
    *(case.title for case in runner.CASES if case.spec == 7306 or "marker" in case.title),
    *("crc-one-sided", "write-forbidden"),
} - {"markers-sent"}

# siw says what it refuses. Anything else in the log, such as a WARNING or a BUG, fails the test.
REFUSALS = re.compile(
    r"siw: (crc error|received (ddp version|rdmap version|unknown packet)|got TERMINATE"
    r"|siw_rx_umem: \[QP \d+\]: bogus addr|\[QP \d+\][:,] (invalid ddp qn|send msn|send mo"
    r"|rresp stag|rresp off|rreq with mpa len|ORQ empty|IRQ exceeded))"
)


def assert_verdicts(siw, output, cases, failures, skips):
    assert [line for line in siw.kernel_log() if not REFUSALS.match(line)] == []
    found, titles = by_verdict(output), {case.title for case in cases}
    failures, skips = {title: failures[title] for title in titles & failures.keys()}, skips & titles
    shown = {
        title: failures[title] if title in failures and failures[title] in actual else actual
        for title, actual in found["fail"].items()
    }
    assert shown == failures
    assert found["skip"].keys() == skips
    assert found["pass"].keys() == titles - failures.keys() - skips


def check_initiator(siw, *only):
    port = siw.new_port()
    command = [*CHECK, "--listen", f"{siw.host}:{port}", f"--wait={PATIENCE}"]
    command += "--only", ",".join(only)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as check:
        try:
            assert check.stderr.readline().startswith("listening on")
            # A client that finds nobody listening hangs, so the loop takes its last one with it.
            client = f"rping -c -a {siw.host} -p {port} >/dev/null 2>&1"
            script = f'trap "kill -9 \\$!; wait; exit 0" TERM; while :; do {client} & wait; done'
            loop = siw.start(f"sh -c '{script}'")
            output, errors = check.communicate(timeout=110)
        finally:
            check.kill()
    siw.run(f"kill {loop.pid}")
    loop.finish()
    assert (errors, check.returncode) == ("", 1)
    return output


def test_siw_as_responder(siw):
    port = siw.new_port()
    siw.serve(f"rping -s -P -a {siw.address} -p {port} >/dev/null 2>&1", port)
    command = [*CHECK, f"{siw.address}:{port}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert (done.stderr, done.returncode) == ("", 1)
    skips = SKIPS | {"takes-send-rtr", "write-overruns", "read-overruns", "read-forbidden"}
    skips |= {"private-data-longest"}
    assert_verdicts(siw, done.stdout, runner.choose("responder"), FAILURES | AS_RESPONDER, skips)


def test_siw_as_initiator(siw):
    """Each case starts a client in the guest, so few are run on which the role has no bearing."""
    only = "5044/7", "6581", "markers-sent", "cut-trailer", "send-too-long", "terminate-layout"
    only += "*-overruns", "write-forbidden", "*-invalidate", "round-trip", "fetch-add"
    failures = FAILURES | AS_INITIATOR | {"read-overruns": SWAPPED}
    rtrs = {"sends-send-rtr", "sends-write-rtr", "sends-read-rtr", "no-matching-rtr"}
    cases = runner.choose("initiator", only)
    assert_verdicts(siw, check_initiator(siw, *only), cases, failures, SKIPS | rtrs)


def test_siw_as_peer_to_peer_initiator(siw):
    siw.configure(peer_to_peer=True)
    output, cases = check_initiator(siw, "6581/9.2"), runner.choose("initiator", ["6581/9.2"])
    assert_verdicts(siw, output, cases, {"no-matching-rtr": SWAPPED}, {"sends-send-rtr"})
