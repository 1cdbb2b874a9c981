"""The page of `--html`, in Chromium."""

import os
import re
import statistics

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from iwarp._cli import main
from iwarp._cli.dissect.html import page, series
from tests import wire
from tests.capture import storage
from tests.capture.packets import PCAPS, Talk, pcap
from tests.programs import require

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1400,900"
)


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def show(browser, tmp_path):
    def open_page(*sources):
        if isinstance(sources[0], Talk):
            (tmp_path / "<b>.pcap").write_bytes(pcap(sources[0].segments))
            sources = [tmp_path / "<b>.pcap"]
        main(["dissect", "--payloads", "--html", str(tmp_path / "page.html"), *map(str, sources)])
        browser.get((tmp_path / "page.html").as_uri())
        return browser

    yield open_page
    assert browser.get_log("browser") == []


def find(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def test_a_ladder_for_each_connection(show):
    browser = show(PCAPS / "self-atomics.pcap", PCAPS / "self-terminate-read.pcap")
    assert find(browser, "#heading").text == "Connection 2"  # the one with an error
    assert texts(browser, ".rung.in")[-1] == "Terminate"
    assert "base or bounds violation (0/1/1)" in find(browser, "#findings").text
    find(browser, "#connections button").click()
    assert texts(browser, ".rung")[:2] == ["MPA Request", "MPA Reply"]
    assert texts(browser, ".rung.out").count("Atomic Request") == 2
    assert "Read RTR" in find(browser, "#story").text
    find(browser, "#filter").send_keys("fetchADD")
    assert texts(browser, ".rung") == ["Atomic Request"]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_seconds_count_from_the_captures_first_packet(show):
    talk = Talk().start()
    talk.time = talk.segments[0].time + 2.5 - 0.001
    browser = show(talk.send(0, wire.send(1)))
    assert "2.500000" in texts(browser, "#rungs span")


def test_captured_octets_stay_text(show):
    markup = b"</script><img src=x onerror=alert(1)><!--{script}"
    talk = Talk().start(wire.request(0, 1, markup), wire.reply(wire.R, 1, markup))
    browser = show(talk.send(0, wire.send(1, markup)))
    for selector in "#story", "#findings", "#rungs":
        assert markup.decode() in texts(browser, selector)[0]
    assert (texts(browser, "img, h1 b"), len(texts(browser, "script"))) == ([], 2)


def test_a_large_capture(show, monkeypatch):
    monkeypatch.setattr(page, "FIRST_ROWS", 20_000)
    monkeypatch.setattr(page, "LAST_ROWS", 1_000)
    talk = Talk().start(wire.request(0, 1), wire.reply(0, 1))
    for first in range(1, 30_000, 100):
        talk.send(0, *(wire.send(msn + (msn > 25_000)) for msn in range(first, first + 100)))
    browser = show(talk)
    assert len(texts(browser, ".rung")) < 100
    find(browser, "#findings button").click()
    chosen, ladder = find(browser, ".chosen"), find(browser, "#ladder").rect
    assert "MSN 25002, and 25001 is due" in chosen.text
    assert ladder["y"] < chosen.rect["y"] < ladder["y"] + ladder["height"]
    assert [text.split()[0] for text in texts(browser, ".omitted:last-child")] == ["4,992", "4,000"]
    find(browser, "#packet").send_keys("106\n")
    assert texts(browser, ".chosen")[0].endswith("MSN 10001")


def test_findings_that_are_not_listed_are_counted(show):
    browser = show(Talk().start().send(0, *[wire.send(9)] * 250))
    assert texts(browser, "#connections .error") == ["250 errors"]


def test_messages_are_grouped_by_command(show):
    link = storage.nvme_link().say(0, storage.nvme(1)).say(0, storage.nvme(2, storage.NVME_WRITE))
    link.ask(0x102).write(0x101).answer().say(1, storage.nvme_done(2, 6), 0x102)
    browser = show(link.say(1, storage.nvme_done(1)).say(0, storage.nvme(3)))
    read = ["Read", "Send", "Write", "Send"]
    write = ["Write", "Send", "Read Request", "Read Response", "Send with Invalidate", "warning"]
    assert texts(browser, ".rung")[2:] == [*read, *write, "Read", "Send"]
    assert texts(browser, ".rung.failed, .rung.unanswered") == ["Write", "Read"]
    assert texts(browser, "#table tr:last-child td")[:5] == ["Write", "1", "1", "0", "512"]
    find(browser, "#notable button").click()
    assert "Internal Error" in find(browser, ".chosen").text
    find(browser, "#filter").send_keys("internal error after")
    assert texts(browser, ".rung") == write[:-1]
    find(browser, "#filter").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE)
    find(browser, "#group").click()
    assert texts(browser, ".rung")[2:6] == ["Send", "Send", "Read Request", "Write"]


def test_the_plots_lead_to_the_slowest_command(show, monkeypatch):
    monkeypatch.setattr(page, "FIRST_ROWS", 100)
    monkeypatch.setattr(page, "LAST_ROWS", 100)
    link = storage.nvme_link()
    for id in range(2000):
        link.say(0, storage.nvme(id)).wait(0.4 * (id == 1234)).write(0x100 + id)
        link.say(1, storage.nvme_done(id))
    browser = show(link)
    dots = browser.find_elements(By.CSS_SELECTOR, "#latency circle.worst")
    assert series.MAX_BINS // 3 < len(dots) <= series.MAX_BINS
    min(dots, key=lambda dot: dot.rect["y"]).click()
    assert "id 0x4d2, Success after 402.000 ms" in find(browser, ".chosen").text
    rates = [re.search(r"(\d+) kB/s", each) for each in texts(browser, "#throughput title")]
    assert statistics.median(int(each[1]) for each in rates if each) == pytest.approx(171, rel=0.05)


def test_a_connection_without_commands_has_no_plots(show):
    browser = show(PCAPS / "siw-iser.pcap", PCAPS / "self-atomics.pcap")
    assert find(browser, "#latency svg").is_displayed()
    find(browser, "#connections button:last-child").click()
    assert not find(browser, "#commands").is_displayed()
    assert find(browser, "#story").is_displayed()
