import socket
from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        yield sock


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit
