import pytest

from tests.own_loop.worlds import KINDS, world


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    """A stored graph of each kind."""
    return {kind: world(kind).store(tmp_path_factory.mktemp("world")) for kind in KINDS}
