import contextlib
import socket

from iwarp.check import _runner as runner
from iwarp.check._survey import Settings, SurveyedTarget
from tests.check.stack import Model

ROLES = "responder", "initiator"


@contextlib.contextmanager
def modelled(role, fault=None, *, timeout=4, wait=20, settings=(), **options):
    """A model in that role, and the checker's target for it, surveyed."""
    settings = Settings(timeout=timeout, wait=wait, **dict(settings))
    with contextlib.ExitStack() as stack:
        if role == "responder":
            model = Model(fault, **options)
            target = SurveyedTarget(model.address, settings)
        else:
            server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            model = Model(fault, connect=server.getsockname(), **options)
            target = SurveyedTarget(server, settings)
        stack.callback(model.stop)
        target.survey()
        yield model, target


def results(target, cases):
    return {result.case.title: result for result in runner.run(target, cases)}


def verdicts(found, verdict):
    return {title: result.actual for title, result in found.items() if result.verdict == verdict}
