import os
import shutil

import pytest


def require(name):
    """The path of a program that a test needs. CI installs them all, so there it may not skip."""
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
