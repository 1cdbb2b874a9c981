from tests.endpoint.conftest import api, faults, rig

__all__ = ["api", "faults", "rig"]
