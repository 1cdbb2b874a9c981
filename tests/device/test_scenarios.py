"""The verbs' behaviour, as the stock libraries show it to scenarios.c."""

import os
import re
import subprocess

import pytest

ACCESS = "a Read got IBV_WC_REM_ACCESS_ERR"
# For each scenario, what it must put on standard error: a pattern for each line, in any order.
EITHER = {
    "transfers": [],
    "lists_and_inline_data": [],
    "immediate_data": [],
    "atomics": [],
    "nothing_overtakes_a_send_that_waits": [],
    "completion_events": [],
    "a_full_queue_is_refused": [],
    "a_wrong_lkey": ["a Write got IBV_WC_LOC_PROT_ERR, since lkey 0x.* is not registered"],
    "a_read_with_a_wrong_rkey": [ACCESS, "names rkey 0x.*, which is not registered"],
    "a_write_past_the_region": ["Write names rkey .* 16 octets past its end", "bounds violation"],
    "a_region_that_has_gone": ["which is not registered", "peer terminated"],
    "memory_that_has_gone": [ACCESS, "was withdrawn during the peer's Read"],
    "too_long_a_send": ["we terminated.*too long", "peer terminated.*too long"],
    "a_receive_with_a_wrong_lkey": ["goes 4 octets past the region of lkey", "peer terminated"],
    "a_window_has_bounds": [ACCESS, "1 octets past its end"],
    "a_peer_invalidates_a_window": [ACCESS, "no longer valid"],
    "a_window_is_invalidated_locally": [ACCESS, "no longer valid"],
}
DIRECT = {
    "a_completion_means_that_the_peer_has_it": [],
    "a_send_that_waits_holds_up_nothing_else": [],
    "a_peer_that_is_late": [],
    "a_queue_pair_that_is_its_own_peer": [],
    "draining": [],
    "the_first_thread_has_exited": [],
    "a_shared_receive_queue": [],
    "the_guilty_work_is_blamed": ["a Write got IBV_WC_REM_ACCESS_ERR", "8 octets past its end"],
    "a_receiver_that_is_never_ready": ["a Send got IBV_WC_RNR_RETRY_EXC_ERR"],
    "access_flags": ["a Write got IBV_WC_REM_ACCESS_ERR", "allows no such access"],
    "a_wrong_psn": ["IBV_WC_RETRY_EXC_ERR, .* our sq_psn is not that queue pair's rq_psn"],
    "a_destroyed_queue_pair_lets_nothing_in": ["a Write got IBV_WC_RETRY_EXC_ERR"],
    "a_send_waits_for_a_queue_pair_that_is_destroyed": ["RETRY_EXC_ERR, .* has been destroyed"],
    "a_completion_queue_is_resized_and_overrun": ["a completion queue of 7 entries has overrun"],
    "what_is_refused": ["has no datagrams", "has no multicast", "INIT without IBV_QP_ACCESS_FLAGS"],
    "unreachable_memory": ["cannot be reached through /proc.*PR_SET_DUMPABLE"],
}
MANAGED = {
    "completions_come_before_the_disconnection": [],
    "the_server_speaks_first": [],
    "a_process_dies": [],
    "waits_can_be_broken": [],
    "early_work_fails": ["a Send got IBV_WC_LOC_PROT_ERR"],
    "the_server_fails_before_the_client_is_ready": ["a Send got IBV_WC_LOC_PROT_ERR"],
    "a_send_with_no_receive": ["a Send found no receive posted within 1 s", "peer terminated"],
    "rejection_and_refusal": ["connection refused", "rejected", "rejected"],
}
# A failure has two sides, and the program may have gone before the second has learned of it.
LATE = {"peer terminated", "bounds violation", "peer terminated.*too long"}

CASES = [(name, (), said) for name, said in {**EITHER, **DIRECT}.items()]
CASES += [(name, ("127.0.0.1",), said) for name, said in {**EITHER, **MANAGED}.items()]


def check_lines(stderr, patterns):
    lines = stderr.splitlines()
    for pattern in patterns:
        line = next((line for line in lines if re.match(f"iwarp: .*{pattern}", line)), None)
        assert line or pattern in LATE, stderr
        if line:
            lines.remove(line)
    assert not lines


@pytest.mark.parametrize("engine", ["c", "python"])
@pytest.mark.parametrize(
    ("name", "host", "said"), CASES, ids=[name + "-cm" * len(host) for name, host, _ in CASES]
)
def test_a_scenario(runner, scenarios, engine, name, host, said):
    options = ["--pcap", f"{os.getpid()}.pcap"] if engine == "python" else []
    result = runner.run(scenarios, name, *host, options=options)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    check_lines(result.stderr, said)


@pytest.mark.parametrize("host", [(), ("::1",)], ids=["direct", "cm"])
@pytest.mark.parametrize(
    "options",
    [
        "--address ::1",
        "--markers --mulpdu 1000",
        "--revision 1 --no-crc",
        "--rtr send",
        "--rtr none",
    ],
)
@pytest.mark.parametrize("name", ["transfers", "a_receive_with_a_wrong_lkey"])
def test_the_options_of_the_wire(runner, scenarios, name, options, host):
    result = runner.run(scenarios, name, *host, options=options.split())
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    check_lines(result.stderr, EITHER[name])


def test_a_destroyed_queue_pair_of_the_connection_managers(runner, scenarios):
    result = runner.run(scenarios, "a_destroyed_queue_pair_lets_nothing_in", "127.0.0.1")
    assert (result.returncode, result.stdout) == (0, "")


def test_a_send_that_was_flushed_is_never_confirmed(runner, scenarios):
    result = runner.run(scenarios, "a_send_races_a_failure")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_a_library_finds_the_device_in_its_constructor(runner):
    source = """
        #include <infiniband/verbs.h>
        static int count;
        __attribute__((constructor)) static void look(void) { ibv_get_device_list(&count); }
        int main(void) { return count != 1; }
    """
    library, program = runner.folder / "libearly.so", runner.folder / "early"
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-libverbs", "-o", library]
    subprocess.run(build, input=source, text=True, check=True)
    subprocess.run(["gcc", library, "-o", program], check=True)
    assert runner.run(program).returncode == 0


def test_a_program_that_scribbles_on_its_rings_harms_only_itself(runner, scenarios):
    result = runner.run(scenarios, "a_scribbler_harms_only_itself")
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert all(line.startswith("iwarp: ") for line in result.stderr.splitlines()), result.stderr
