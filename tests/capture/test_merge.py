"""Several files read as one capture."""

import gzip
import io
import resource
import subprocess
from random import Random

import pytest

from iwarp import capture
from tests import wire
from tests.capture import test_command
from tests.capture.packets import CLIENT, Talk, pcap
from tests.capture.test_files import Trickle
from tests.capture.test_formats import packed
from tests.capture.test_tcp import traffic
from tests.cli.commands import IWARP, complaint, records
from tests.programs import require

dissect = test_command.dissect
SEGMENTS = traffic(Random(1), wire.C, count=200)[0].segments
WHOLE = list(capture.dissect(io.BytesIO(pcap(SEGMENTS))))
OUT, BACK = ([each for each in SEGMENTS if (each.source == CLIENT) is way] for way in (True, False))


def saved(folder, *captures):
    paths = [folder / f"ring{number or ''}" for number in range(len(captures))]
    for path, data in zip(paths, captures, strict=True):
        path.write_bytes(data)
    return paths


def test_a_ring_of_hundreds_in_any_order_with_few_descriptors(tmp_path):
    (tmp_path / "whole").write_bytes(pcap(SEGMENTS))
    subprocess.run([require("editcap"), "-c", "1", "whole", "part"], cwd=tmp_path, check=True)
    parts = sorted(tmp_path.glob("part*"))
    Random(1).shuffle(parts)
    assert len(parts) > 300
    done = subprocess.run(
        [*IWARP, "dissect", "--json", "--merge", *parts],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20)),
        capture_output=True,
        check=True,
    )
    shown = [each.as_dict() for each in WHOLE if not isinstance(each, capture.Startup)]
    assert records(done.stdout) == shown


def test_one_file_for_each_direction_as_mergecap_joins_them(tmp_path):
    paths = saved(tmp_path, gzip.compress(pcap(BACK)), pcap(OUT, nano=True))
    subprocess.run([require("mergecap"), "-w", tmp_path / "joined", *paths], check=True)
    assert list(capture.dissect(paths)) == list(capture.dissect(tmp_path / "joined")) == WHOLE


def test_paths_and_pipes_together(tmp_path):
    paths = saved(tmp_path, packed("zstd", pcap(BACK[50:])), pcap(BACK[:50]))
    assert list(capture.dissect(iter([*paths, Trickle(pcap(OUT))]))) == WHOLE


def test_files_whose_packets_all_have_one_time_go_by_name(tmp_path):
    still = [each.but(time=0) for each in SEGMENTS]
    paths = saved(tmp_path, *(pcap(still[at : at + 2]) for at in range(0, len(still), 2)))
    assert list(capture.dissect(paths[::-1])) == list(capture.dissect(io.BytesIO(pcap(still))))


def test_clocks_that_disagree_cause_no_finding(tmp_path):
    late = [each.but(time=each.time + 0.3) for each in OUT]
    *_, connection = capture.dissect(saved(tmp_path, pcap(late), pcap(BACK)))
    assert connection.findings == {}
    assert connection.totals["initiator"].messages == WHOLE[-1].totals["initiator"].messages


def test_an_empty_or_cut_off_file_is_named_in_a_warning(tmp_path):
    paths = saved(tmp_path, pcap(SEGMENTS[:9]) + b"cut", pcap(SEGMENTS[9:]), pcap([]), b"")
    *found, cut, empty = capture.dissect(paths)
    assert found == WHOLE
    assert cut.text.startswith(f"{paths[0]} is cut off")
    assert empty.text.startswith(f"{paths[3]} is empty")


def test_a_wrong_file_is_named_before_anything_is_shown(dissect, tmp_path):
    paths = saved(tmp_path, pcap(SEGMENTS), b"notes")
    for wrong, words in (paths[1], "not a pcap"), (tmp_path / "missing", "no such file"):
        done = dissect("--merge", "--json", paths[0], wrong)
        assert (f"iwarp: {wrong}: {words}" in complaint(done, 2), done.stdout) == (True, "")


def test_files_that_overlap_have_a_limit(tmp_path):
    paths = saved(tmp_path, *[pcap(Talk().start().segments)] * 129)
    assert len(list(capture.dissect(paths[1:]))) == 3
    with pytest.raises(capture.Unreadable, match=r"more than 128 .* mergecap"):
        list(capture.dissect(paths))


def test_progress_covers_all_of_the_files(tmp_path):
    paths, calls = saved(tmp_path, pcap(OUT), pcap(BACK)), []
    list(capture.dissect(paths, progress=lambda *call: calls.append(call)))
    size = sum(path.stat().st_size for path in paths)
    assert (calls[-1], calls) == ((size, size), sorted(calls))


def test_a_wrong_list_raises_at_the_call():
    with pytest.raises(ValueError, match="at least one"):
        capture.dissect([])
    with pytest.raises(TypeError, match="not int"):
        capture.dissect(["a.pcap", 5])
