import os
import sys
from pathlib import Path

import pytest

from tests.support.servers import two_nodes


@pytest.fixture(scope="package")
def shared_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        with two_nodes() as cluster:
            yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Two Ray nodes of one CPU each."""
    if 1 not in shared_cluster.nodes():
        shared_cluster.start_node(1)
    return shared_cluster


@pytest.fixture
def on_cluster(cluster):
    """The environment of a command that uses it."""
    return os.environ | cluster.environment()
