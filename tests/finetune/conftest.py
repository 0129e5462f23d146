import pytest


@pytest.fixture(autouse=True)
def _own_folder(in_tmp_path):
    """The demo's model goes in the cache, and runs in the working folder."""
