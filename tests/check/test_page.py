"""The report of `iwarp check --html`, in Chromium."""

import subprocess
import sys

from iwarp._addresses import show
from iwarp.capture import Connection, dissect
from tests.capture.test_page import browser, find, texts
from tests.check.test_baseline import ONLY, RELEASED
from tests.check.test_command import model
from tests.check.test_own_cases import echo, write
from tests.cli.commands import iwarp
from tests.peer import wait_until

__all__ = ["browser", "echo", "write"]


def test_each_failure_has_its_rule_and_its_own_ladder(browser, tmp_path):
    files = "--html", tmp_path / "page.html", "--pcap", tmp_path / "all.pcap"
    with model("send-too-long") as peer:
        assert iwarp("check", show(peer.address), ONLY, *files).returncode == 1
    browser.get((tmp_path / "page.html").as_uri())
    assert texts(browser, "section h3") == ["5041/7.1/send-too-long"]
    assert texts(browser, "section dd") == [
        "A Send that is longer than the posted buffer is refused. (MUST, RFC 5041 section 7.1)",
        "Terminate: message too long for the buffer (1/2/5)",
        "Terminate: no buffer available (1/2/2)",
    ]
    assert texts(browser, "td:first-child") == ["pass", "skip", "fail"]
    browser.switch_to.frame(find(browser, "iframe"))
    assert len(texts(browser, "#connections button")) == 1
    assert texts(browser, ".rung.in")[-1] == "Terminate"
    assert browser.get_log("browser") == []
    assert sum(isinstance(each, Connection) for each in dissect(tmp_path / "all.pcap")) > 4


def test_a_later_ladder_opens_and_shows_each_of_its_connections(browser, tmp_path):
    only = "--only=send-too-long,write-foreign-stag"
    with model("wrong-code") as peer:
        iwarp("check", show(peer.address), only, "--html", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    find(browser, "details:not([open]) summary").click()
    frame = find(browser, "section:last-of-type iframe")
    browser.execute_script("arguments[0].scrollIntoView()", frame)  # or it is not drawn
    browser.switch_to.frame(frame)
    wait_until(lambda: "Terminate" in texts(browser, ".rung.in"))
    find(browser, "#connections button").click()
    wait_until(lambda: texts(browser, "#heading") == ["Connection 1"])
    assert texts(browser, ".rung.in")[-1] == "Read Response"
    assert browser.get_log("browser") == []


def test_a_peers_octets_stay_text_and_a_long_case_keeps_its_end(browser, write, echo, tmp_path):
    markup = '"></iframe></script><img src=x onerror=alert(1)>'
    path = write(f"""
        @case
        def long(target):
            session = opened(target)
            for data in [bytes(60_000)] * 50 + [b'{markup}']:
                session.send(Segment("send", data))
                last = session.recv()
            raise Failed(last.payload.decode())
        @case
        def silent(target): raise Failed("at once")
    """)
    options = "--cases", path, "--only=team", "--baseline", RELEASED
    assert not iwarp(
        "check", show(echo.address), *options, "--html", tmp_path / "a.html"
    ).returncode
    browser.get((tmp_path / "a.html").as_uri())
    assert texts(browser, "section dd")[2:4] == [markup, "fail, and not in the baseline"]
    assert "no ladder diagram" in texts(browser, "section")[1]
    assert texts(browser, "img") == []
    browser.switch_to.frame(find(browser, "iframe"))
    find(browser, "#filter").send_keys("onerror")
    assert (len(texts(browser, "#rungs .row")), texts(browser, "img")) == (2, [])
    assert browser.get_log("browser") == []


def test_the_ladders_need_no_scapy(tmp_path):
    program = "import sys; sys.modules['scapy'] = None; from iwarp._cli import main; exit(main())"
    with model("send-too-long") as peer:
        arguments = "check", show(peer.address), ONLY, "--html", tmp_path / "page.html"
        done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    page = (tmp_path / "page.html").read_text()
    assert (done.returncode, done.stderr) == (1, b"")
    assert "no buffer available" in page
    assert "MPA Request" in page.partition("<iframe")[2]


def test_a_run_that_does_not_finish_says_so(tmp_path):
    iwarp("check", "--listen", "0", "--wait", "0.1", "--html", tmp_path / "page.html")
    assert "Not finished: nobody connected" in (tmp_path / "page.html").read_text()
