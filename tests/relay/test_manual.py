"""The examples of docs/relay.md."""

import re
import signal

from tests.cli.commands import complaint, iwarp, listening, records
from tests.test_examples import ROOT, run

MANUAL = (ROOT / "docs/relay.md").read_text()


def test_the_commands_print_what_the_manual_shows():
    def steady(line):
        return re.sub(r"(?<=[.:])\d{3,}|(?<=FPDU )\d+|\d+(?= from)", "N", line)

    [fault] = re.findall(r"^iwarp relay .* --fault (\S+)", MANUAL, re.MULTILINE)
    with (
        listening("ping", "--listen", "0") as server,
        listening("relay", "--listen", "0", server.where, "--fault", fault) as relay,
    ):
        assert "CRC error" in complaint(iwarp("ping", relay.where), 1)
        relay.send_signal(signal.SIGINT)
        lines = [f"connection 1: {each['text']}" for each in records(relay.communicate()[0])]
    shown = re.findall(r"^connection 1: .*", MANUAL, re.MULTILINE)
    assert sorted(map(steady, lines)) == sorted(map(steady, shown))  # either may close first


def test_the_snippet_runs():
    [snippet] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    assert run("-c", f"{snippet}print('done')") == "done\n"
