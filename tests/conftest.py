import os

from hypothesis import HealthCheck, settings

# Seeded, so that a run can be repeated. HYPOTHESIS_PROFILE=deep searches afresh, and for longer.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, **_COMMON)
settings.register_profile("deep", derandomize=False, max_examples=3000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also install into clean environments")
    parser.addoption("--siw", action="store_true", help="also test against Linux siw in a guest")
