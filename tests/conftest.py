import os

import pytest

from .support import data
from .support.server import FileServer

for name in ("RANK", "WORLD_SIZE"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def gpt2():
    return data.pretrained("openai-community/gpt2")


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path` on loopback."""
    with FileServer(tmp_path) as running:
        yield running
