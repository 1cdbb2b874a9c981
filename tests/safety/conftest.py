from tests.endpoint.conftest import api, faults, rig  # noqa: F401
