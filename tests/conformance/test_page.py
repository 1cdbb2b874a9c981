"""Keeps docs/conformance.md and the tests' `rfc` markers in step."""

import ast
import functools
from pathlib import Path

ROOT = Path(__file__).parents[2]


def rows(heading):
    """The RFC, the section and the last cell of each row, once for each section that it lists."""
    page = (ROOT / "docs/conformance.md").read_text()
    lines = page.split(f"\n## {heading}\n")[1].split("\n## ")[0].splitlines()
    table = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ")][1:]
    return [(int(rfc), each, last) for rfc, some, *_, last in table for each in some.split(", ")]


def sections(heading, *standings):
    return {(rfc, each) for rfc, each, last in rows(heading) if not standings or last in standings}


@functools.cache
def named():
    """Read from the source, so that it does not depend on which tests were chosen to run."""
    found = set()
    for path in (ROOT / "tests").rglob("test_*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "rfc":
                rfc, *some = map(ast.literal_eval, node.args)
                assert some, f"{path}:{node.lineno} names no section"
                found |= {(rfc, each) for each in some}
    return found


def test_each_section_has_one_standing():
    assert len(rows("Standing")) == len(sections("Standing", "met", "departs", "n/a"))


def test_every_section_that_applies_has_a_test():
    assert sections("Standing", "met", "departs") - named() == set()


def test_every_section_that_a_test_names_is_one_that_applies():
    assert named() - sections("Standing", "met", "departs") == set()


def test_just_the_sections_that_depart_have_departures():
    assert sections("Standing", "departs") == sections("Departures")


def test_what_does_not_apply_has_its_reason():
    assert sections("Standing", "n/a") <= sections("What does not apply") <= sections("Standing")
