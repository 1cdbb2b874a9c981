"""`--junit`: the results as JUnit XML."""

from xml.etree import ElementTree

from iwarp._cli.check.report import Report
from iwarp._cli.output import printable


def render(report: Report, role: str, unfinished: str) -> bytes:
    """Why a run is `unfinished` is an error of its own, so that the file cannot show all green."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=f"iwarp check ({role})")
    suite.set("timestamp", report.run["date"].removesuffix("Z"))  # the schema allows no zone
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in report.tested().items():
        ElementTree.SubElement(properties, "property", name=name, value=value)
    for result in report.results:
        case, details = result.case, report.details(result)
        names = {
            "classname": f"rfc{case.spec}" if isinstance(case.spec, int) else case.spec,
            "name": case.name,
        }
        test = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        text = "\n".join(f"{label}: {text}" for label, text in details.items())
        message = "; ".join(details[label] for label in ("baseline", "actual") if label in details)
        if report.is_fatal(result):
            ElementTree.SubElement(test, "failure", type=case.level, message=message).text = text
        elif result.verdict == "pass":
            ElementTree.SubElement(test, "system-out").text = text
        else:  # which includes a failure that the baseline excuses
            ElementTree.SubElement(test, "skipped", message=message)
    if unfinished:
        test = ElementTree.SubElement(suite, "testcase", classname="run", name="finishes")
        ElementTree.SubElement(test, "error", message=printable(unfinished))
    totals = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for name, path in totals.items():
        suite.set(name, str(len(suite.findall(f"testcase{path}"))))
    suite.set("time", f"{sum(result.seconds for result in report.results):.3f}")
    ElementTree.indent(root)
    xml: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return xml + b"\n"
