"""`--html`: one page that needs nothing else. A ladder is `iwarp dissect`'s page, in a frame."""

import io
import tempfile
from collections.abc import Iterator
from html import escape
from importlib import resources
from pathlib import Path

from iwarp._cli.check.report import Report
from iwarp._cli.dissect.html.page import Page
from iwarp._cli.output import printable
from iwarp.capture import dissect
from iwarp.check._runner import Result

# A frame inherits this policy, and adds its own, which admits only its one script.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_SHOWN = 64  # octets of each payload


def render(report: Report, role: str, unfinished: str) -> bytes:
    return "\n".join(_lines(report, role, unfinished)).encode()


def _text(text: str) -> str:
    return escape(printable(text))


def _lines(report: Report, role: str, unfinished: str) -> Iterator[str]:
    style = resources.files("iwarp._cli.check").joinpath("page.css").read_text("utf-8")
    yield '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    yield f"<title>iwarp check ({role})</title>\n<style>{style}</style>\n</head>\n<body>"
    yield f"<h1>iwarp check</h1>\n<p>{_text(report.about)}</p>"
    yield '<dl id="tested">'
    for label, text in report.tested().items():
        yield f"<dt>{label}</dt><dd>{escape(text)}</dd>"
    yield "</dl>"
    if unfinished:
        yield f'<p class="fail" role="alert">Not finished: {_text(unfinished)}</p>'
    yield from (f'<p class="totals">{_text(line)}</p>' for line in report.totals())

    shown = [each for each in report.results if each.verdict == "fail" or report.is_fatal(each)]
    shown.sort(key=lambda result: not report.is_fatal(result))
    yield "<h2>Failures</h2>" * bool(shown)
    for result in shown:
        yield from _failure(report, result, is_open=result is shown[0])

    yield "<h2>All cases</h2>\n<table>"
    columns = ["Verdict", "Level", "Case", "Actual", *["Baseline"] * bool(report.baseline)]
    yield f"<tr>{''.join(f'<th>{column}</th>' for column in columns)}</tr>"
    for result in report.results:
        name = _text(result.case.name)
        link = f'<a href="#{name}">{name}</a>' if result in shown else name
        cells = [result.case.level, link, _text(result.actual)]
        if result.tolerated:
            cells[-1] += f" [tolerated: {', '.join(result.tolerated)}]"
        cells += [report.baseline.change(result)] if report.baseline else []
        first = f'<td class="{result.verdict}">{result.verdict}</td>'
        row = first + "".join(f"<td>{cell}</td>" for cell in cells)
        yield f'<tr title="{_text(result.case.text)}">{row}</tr>'
    yield "</table>\n</body>\n</html>\n"


def _failure(report: Report, result: Result, *, is_open: bool) -> Iterator[str]:
    name, kind = _text(result.case.name), "fatal" if report.is_fatal(result) else "excused"
    yield f'<section id="{name}" class="{kind}">\n<h3>{name}</h3>\n<dl>'
    for label, text in report.details(result).items():
        yield f"<dt>{label}</dt><dd>{escape(text)}</dd>"
    yield "</dl>"
    if ladder := _ladder(result):
        yield f"<details{' open' * is_open}><summary>Ladder diagram</summary>"
        frame = f'title="{name}" sandbox="allow-scripts" srcdoc="{escape(ladder)}"'
        yield f"<iframe {frame}></iframe></details>"
    else:
        yield "<p>No iWARP passed in this case, so it has no ladder diagram.</p>"
    yield "</section>"


def _ladder(result: Result) -> str:
    if not result.pcap:
        return ""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ladder.html")
        with Page(str(path), payloads=True) as page:
            for record in dissect(io.BytesIO(result.pcap), max_payload=_SHOWN):
                page.show(result.case.title, record)
        return path.read_text("utf-8") if path.exists() else ""
