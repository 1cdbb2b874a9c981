"""The page of `--html`, in Chromium."""

import os
import re
import statistics
from datetime import date

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from iwarp import capture
from iwarp._cli import main
from iwarp._cli.dissect.html import page, series
from tests import wire
from tests.capture import storage
from tests.capture.packets import CLIENT, PCAPS, Talk, pcap, write
from tests.peer import wait_until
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
            sources = [tmp_path / "<b>.pcap", *sources[1:]]
        main(["dissect", "--payloads", "--html", str(tmp_path / "page.html"), *map(str, sources)])
        browser.get((tmp_path / "page.html").as_uri())
        return browser

    yield open_page
    browser.set_window_size(1400, 900)
    assert browser.get_log("browser") == []


def find(browser, selector):
    return browser.find_element(By.CSS_SELECTOR, selector)


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return browser.execute_script(script, selector)


def test_a_ladder_for_each_connection(show):
    browser = show(PCAPS / "self-atomics.pcap", PCAPS / "self-terminate-read.pcap")
    assert find(browser, "#heading").text == "Connection 2"  # the one with an error
    assert texts(browser, ".rung.in")[-2:] == ["Terminate", "TCP close"]
    assert "base or bounds violation (0/1/1)" in find(browser, "#causes").text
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
    for selector in "#causes", "#story", "#findings", "#rungs":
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
    find(browser, "#connections button").click()
    assert find(browser, "#latency svg").is_displayed()
    find(browser, "#connections button:last-child").click()
    assert not find(browser, "#commands").is_displayed()
    assert find(browser, "#story").is_displayed()


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def type_in(browser, selector, text):
    find(browser, selector).send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.DELETE, text)


def chosen(browser):
    return "".join(texts(browser, ".chosen"))


def scrolled(browser):
    return find(browser, "#ladder").get_property("scrollTop")


def sends(count):
    talk = Talk().start()
    for msn in range(1, count + 1):
        talk.send(0, wire.send(msn, b"text"))
    return talk


def together(*talks):
    first, *others = talks
    first.segments += [each for talk in others for each in talk.segments]
    first.segments.sort(key=lambda each: each.time)
    return first


def test_it_opens_on_the_summarys_answer_and_leads_from_there(show, capsys):
    browser = show(PCAPS / "siw-nvme-target.pcap")
    main(["dissect", str(PCAPS / "siw-nvme-target.pcap")])
    verdict, *lines = capsys.readouterr().out.rpartition("2 warnings in")[2].splitlines()
    assert find(browser, "#verdict").text == f"2 warnings in{verdict}"
    assert texts(browser, "#causes dd") == [line[13:] for line in lines[: lines.index("")]]
    links = browser.find_elements(By.CSS_SELECTOR, "#all-notable button")
    assert links[2].text == "Write 0x59 (connection 2, packet 130): 29.521 ms"
    links[2].click()
    assert (find(browser, "#heading").text, "id 0x59" in chosen(browser)) == ("Connection 2", True)
    assert not find(browser, "#answer").get_property("open")
    browser.refresh()  # its address names the row
    assert "id 0x59" in chosen(browser)
    find(browser, "#whole").click()
    find(browser, "#causes button").click()
    assert "Identify 0x9 of packet 43 failed" in chosen(browser)


def test_it_says_what_it_covers(show):
    talk = Talk(time=1_700_000_000).start().send(0, wire.write(0xDEAD, 0, b"data"))
    said = find(show(talk, "--stag", "57005", "--host", "192.0.2.2"), "#causes").text
    assert str(date.fromtimestamp(1_700_000_000)) in said
    assert "from 192.0.2.1 to 192.0.2.2:7471" in said
    assert "--host 192.0.2.2 --stag 0x0000dead" in said


def test_a_page_of_bare_records_counts_seconds_from_the_first(browser, tmp_path):
    """As `iwarp check` makes its ladders."""
    with page.Page(str(tmp_path / "page.html"), payloads=True) as ladder:
        for record in capture.dissect(PCAPS / "self-atomics.pcap"):
            ladder.show("a case", record)
    browser.get((tmp_path / "page.html").as_uri())
    seconds = [float(each) for each in texts(browser, "#rungs .row > :nth-child(2)")]
    assert seconds[0] == 0 < seconds[-1] < 1


def test_the_highest_dot_is_the_slowest_of_the_commands_in_a_packet(show):
    browser = show(PCAPS / "siw-nvme-host.pcap")
    find(browser, "#connections button:last-child").click()
    dots = browser.find_elements(By.CSS_SELECTOR, "#latency circle.worst")
    min(dots, key=lambda dot: dot.rect["y"]).click()
    assert "Readid 0x1c," in chosen(browser)


def test_a_red_dot_is_the_command_that_failed(show):
    link = storage.nvme_link().say(0, storage.nvme(1)).wait(0.5).say(0, storage.nvme(2))
    link.say(1, storage.nvme_done(2, 6)).say(1, storage.nvme_done(1)).wait(20)
    browser = show(storage.nvme_read(link, 3))
    find(browser, "#latency circle.failed").click()
    assert "id 0x2, Internal Error" in chosen(browser)
    find(browser, "#latency circle.worst").click()
    assert "id 0x1, Success" in chosen(browser)


def test_the_ladder_works_by_keyboard(show):
    browser = show(sends(200))
    find(browser, "#packet").click()
    press(browser, Keys.TAB, Keys.DOWN)
    assert "MPA Request" in chosen(browser)
    press(browser, Keys.DOWN * 3, Keys.UP)
    assert "MSN 1," in chosen(browser)
    press(browser, Keys.END)
    row, ladder = find(browser, ".chosen"), find(browser, "#ladder")
    assert "MSN 200," in find(browser, "#detail").text
    assert ladder.rect["y"] < row.rect["y"] < ladder.rect["y"] + ladder.rect["height"]
    assert ladder.get_attribute("aria-activedescendant") == row.get_attribute("id")


@pytest.mark.parametrize("plot", ["#latency svg", "#throughput svg"])
def test_the_plots_work_by_keyboard(show, plot):
    link = storage.nvme_link()
    for id in range(1, 6):
        storage.nvme_read(link, id)
    browser = show(link)
    find(browser, "#commands summary").send_keys(Keys.TAB * (1 if "latency" in plot else 2))
    assert browser.switch_to.active_element == find(browser, plot)
    press(browser, Keys.RIGHT, Keys.RIGHT)
    assert "id 0x2," in chosen(browser)
    press(browser, Keys.END, Keys.LEFT)
    assert "id 0x4," in chosen(browser)


def test_the_filter_finds_what_stag_and_op_find_in_any_connection(show):
    other = Talk((CLIENT[0], 50001), time=1).start().send(0, wire.write(0xDEAD, 0, b"data"))
    browser = show(together(sends(3), other.send(0, wire.read_request(1, 0x200, 0, 4))))
    for words, titles in [
        ("0xdead", ["Write"]),
        ("57005", ["Write"]),
        ("0x5151", ["Read Request"]),  # its sink, which no text shows
        ("read_request", ["Read Request"]),
        ("Read-Request", ["Read Request"]),
        ("0xdeae", []),
    ]:
        type_in(browser, "#filter", words)
        assert texts(browser, ".rung") == titles, words
    type_in(browser, "#filter", "mpa reply")
    assert find(browser, "#count").text.endswith("also found in 1 other connection")
    assert texts(browser, ".matches") == ["1 row found"] * 2


def test_going_to_a_packet(show):
    talk = Talk().start()
    for ulpdu in write(7, 0, bytes(3000)):
        talk.send(0, ulpdu)
    other = Talk((CLIENT[0], 50001), time=1).start().send(0, wire.send(1))
    browser = show(together(talk.raw(1).send(0, wire.send(1)), other))

    def go(packet):
        type_in(browser, "#packet", f"{packet}\n")
        titles = texts(browser, ".chosen .rung")
        return find(browser, "#heading").text[-1], titles, find(browser, "#detail").text

    assert go(8)[:2] == ("1", ["Write"])
    assert go(16)[:2] == ("2", ["Send"])
    _, titles, said = go(7)
    assert (titles, "lies within this message (packets 6 to 8)" in said) == (["Write"], True)
    for packet in 9, 99:
        _, titles, said = go(packet)
        assert (titles, said.startswith(f"No row has packet {packet}.")) == ([], True)


def test_the_count_says_what_the_filter_could_not_search(show, monkeypatch):
    monkeypatch.setattr(page, "FIRST_ROWS", 20)
    monkeypatch.setattr(page, "LAST_ROWS", 10)
    browser = show(sends(98))
    type_in(browser, "#filter", "send")
    assert find(browser, "#count").text == "28 of 30 rows; 70 more are left out of this page"


def test_clearing_the_filter_keeps_the_place(show):
    browser = show(sends(300))
    browser.execute_script("document.getElementById('ladder').scrollTop = 2800")
    type_in(browser, "#filter", "250,")
    assert scrolled(browser) == 0
    type_in(browser, "#filter", "")
    assert scrolled(browser) == 2800
    type_in(browser, "#filter", "250,")
    find(browser, "#rungs .row").click()
    type_in(browser, "#filter", "")
    assert "MSN 250," in chosen(browser)


def test_text_that_is_selected_in_a_row_stays_so(show):
    browser = show(sends(100))
    fields = find(browser, "#row-2 > :last-child")
    left = 2 - fields.rect["width"] // 2
    drag = ActionChains(browser).move_to_element_with_offset(fields, left, 0).click_and_hold()
    drag.move_by_offset(300, 0).release().perform()
    browser.execute_script("scrollLadder(28)")
    assert "octets, MSN 1, 'text'" in browser.execute_script("return String(getSelection())")


def test_a_narrow_window_can_be_read(show):
    browser = show(PCAPS / "siw-nvme-target.pcap")
    browser.set_window_size(960, 900)
    wait_until(lambda: browser.execute_script("return innerWidth") <= 960)
    assert texts(browser, ".ends b") == ["initiator", "responder"]
    width = "return document.querySelector('#rungs .row > :last-child').clientWidth"
    assert browser.execute_script(width) > 340
    cut = "return [...arguments].filter(each => each.scrollWidth > each.clientWidth)"
    assert browser.execute_script(cut, *browser.find_elements(By.CSS_SELECTOR, "#ends > *")) == []
