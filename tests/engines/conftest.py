import os
import shutil

import pytest


@pytest.fixture(scope="module")
def server() -> str:
    found = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
    assert found, "put llama.cpp's llama-server on PATH, or name it in LLAMA_SERVER"
    return os.path.abspath(found)
