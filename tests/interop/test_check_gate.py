"""`iwarp check` as a gate on siw, under rping and under the kernel's storage targets."""

import re
import struct
import subprocess

import pytest

from iwarp.check import _runner as runner
from iwarp.check._applications.nfs import Nfs
from iwarp.check._survey import Settings, SurveyedTarget
from iwarp.check._verdicts import SWAPPED
from tests.check.test_command import by_verdict
from tests.check.test_gate import SIW_RELEASED
from tests.cli.commands import records
from tests.interop import storage
from tests.interop.storage import EXPORT
from tests.interop.test_check import AS_RESPONDER, CHECK, FAILURES, REFUSALS

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.timeout(400, func_only=True)]

# What still skips behind either target, by words of the reason
SKIPS = {
    # siw
    "no atomics": {each.title for each in runner.CASES if each.spec == 7306}
    - {each.title for each in runner.CASES if "immediate" in each.title},
    "no Immediate Data": {each.title for each in runner.CASES if "immediate" in each.title},
    "markers": {each.title for each in runner.CASES if each.title.startswith("marker-")},
    "does not ask for CRCs": {"crc-one-sided"},
    "does not take the Send RTR": {"takes-send-rtr"},
    "the application's buffer is smaller": {"private-data-longest"},
    # A target shows no memory but the sink of a Read.
    "may not be read": {
        "pad-zero",
        "write-segments",
        "write-part",
        "read-part",
        "read-after-write",
    },
    "where its buffer ends": {"write-overruns", "read-overruns"},
    "no buffer that is closed to us": {"write-forbidden"},
    "": {"markers-several"},  # which needs both markers and a readable buffer
}
# With the swap waived, these are siw's failures behind either target.
OTHER_FAULTS = {
    *("quotes-length", "quotes-read", "cut-crc", "cut-trailer", "send-too-long", "read-too-long"),
    *("write-wraps", "response-unasked", "markers-sent", "ird-3fff", "ord-3fff"),
    *("reserved-flags-zero", "r-bit-ignored"),
}
TOLERATE = "--tolerate=swapped-terminate"
SERVICES = re.compile(r"(nvmet|nvmet_rdma|brd|NFSD|nfsd|RPC|svcrdma|svc): |Key type")
QUEUE_PAIRS = "rdma resource show qp | wc -l"
# If nfsd is the first to close, siw does not flush its outstanding Read, and so one region leaks.
LEAKED_REGION = re.compile(
    r"^-+\[ cut here \]-+\nWARNING: [^\n]* ib_destroy_qp_user\+"
    r".*?svc_rdma_free.*?end trace[^\n]*\n",
    re.DOTALL | re.MULTILINE,
)


def check(where, *options, status):
    done = subprocess.run([*CHECK, where, *options], capture_output=True, text=True, timeout=180)
    assert (done.stderr, done.returncode) == ("", status), differences(done.stdout)
    return done.stdout


def differences(output):
    changed = [each for each in records(output) if each.get("change", "same") != "same"]
    return {each["name"]: (each["baseline"], each["actual"]) for each in changed}


def assert_quiet(siw):
    lines = LEAKED_REGION.sub("", "".join(f"{line}\n" for line in siw.kernel_log())).splitlines()
    assert [line for line in lines if not (REFUSALS.match(line) or SERVICES.match(line))] == []


def assert_freed(siw, queue_pairs):
    """A queue that the target cannot free would keep it from ever being shut down."""
    siw.run(f"until [ $({QUEUE_PAIRS}) -le {queue_pairs} ]; do sleep 0.1; done")


def twice(where, tmp_path, *options):
    """The verdicts of two runs, which must not differ."""
    (path := tmp_path / "baseline").write_text(first := check(where, *options, status=1))
    assert differences(check(where, *options, "--baseline", path, status=0)) == {}
    return by_verdict(first)


def assert_skips(found, more):
    reasons = {title: words for words, titles in (SKIPS | more).items() for title in titles}
    assert found["skip"].keys() == reasons.keys()
    assert {title: why for title, why in found["skip"].items() if reasons[title] not in why} == {}
    assert found["fail"].keys() == OTHER_FAULTS


def rping(siw):
    port = siw.new_port()
    siw.serve(f"rping -s -P -a {siw.address} -p {port} >/dev/null 2>&1", port)
    return f"{siw.address}:{port}"


def test_a_run_differs_in_nothing_from_one_that_the_release_stored(siw):
    output = check(rping(siw), "--baseline", SIW_RELEASED, status=0)
    assert (len(records(output)), differences(output)) == (140, {})
    assert_quiet(siw)


def test_the_swap_is_waived_without_crcs(siw):
    swapped = [title for title, words in (FAILURES | AS_RESPONDER).items() if words == SWAPPED]
    only = ",".join([*swapped, "terminate-*", "send-too-long", "cut-crc"])
    found = by_verdict(check(rping(siw), TOLERATE, "--no-crc", "--only", only, status=1))
    assert found["fail"] == {"send-too-long": "Terminate: no buffer available (1/2/2)"}
    assert found["skip"] == {"crc-terminate": "neither side asks for CRCs"}
    assert_quiet(siw)


def test_behind_the_kernels_nvme_target(siw, tmp_path):
    contents = "dd if=/dev/ram0 bs=1M iflag=direct status=none | md5sum"
    with storage.kernel_target(siw) as port:
        siw.run("dd if=/dev/urandom of=/dev/ram0 bs=1M count=2 iflag=fullblock oflag=direct")
        before, queue_pairs = siw.run(contents), siw.run(QUEUE_PAIRS)[0]
        found = twice(f"{siw.address}:{port}", tmp_path, "--application=nvme", TOLERATE)
        assert siw.run(contents) == before
        assert_freed(siw, queue_pairs)
        siw.run("dd if=/dev/zero of=/dev/ram0 bs=1M count=2 oflag=direct")  # for the next test
    controllers = [line for line in siw.run("dmesg --notime") if " for subsystem " in line]
    assert {line.split()[-4] for line in controllers} == {"nqn.2014-08.org.nvmexpress.discovery"}
    assert_quiet(siw)
    assert_skips(found, {"share a protection domain": {"write-foreign-stag"}})


def test_behind_the_kernels_nfs_server(siw, tmp_path):
    contents = f"cd {EXPORT} && stat -c '%n %s %a %x %y %z' . * && md5sum *"

    def operations():
        return [int(count) for count in siw.run("grep proc4ops /proc/net/rpc/nfsd")[0].split()[2:]]

    with storage.kernel_nfsd(siw):
        siw.run(f"cd {EXPORT} && head -c 100000 /dev/urandom >data && chmod a+w . data")
        siw.run(f"mount -o remount,noatime {EXPORT}")
        before, counts, queue_pairs = siw.run(contents), operations(), siw.run(QUEUE_PAIRS)[0]
        found = twice(siw.address, tmp_path, "--application=nfs", TOLERATE)
        assert siw.run(contents) == before
        assert_freed(siw, queue_pairs)
        used = [number for number, count in enumerate(operations()) if count != counts[number]]
        assert used == [15]  # LOOKUP
    assert_quiet(siw)
    assert_skips(found, {"application may refuse": {"revision-1", "unenhanced-reply"}})


def test_stale_data_in_a_doomed_read_would_store_nothing(siw):
    """The Read is answered here, as a faulty device might pretend that it was."""
    with storage.kernel_nfsd(siw):
        target = SurveyedTarget((siw.address, Nfs.port), Settings(timeout=30, application=Nfs))
        target.survey()
        dialogue = target.open_unbegun()
        read, data = dialogue.application.make_doomed_read()
        dialogue.link.send(read.response(data))
        reply = dialogue.link.expect("send").payload
        target.release()
    assert struct.unpack(">3I", reply[-12:]) == (1, 38, 10020)  # one WRITE: NFS4ERR_NOFILEHANDLE
    assert_quiet(siw)
