import pytest

pytest.register_assert_rewrite("tests.interop.commands", "tests.interop.witness")
