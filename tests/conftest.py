import gc
import os
import signal
import uuid
from contextlib import nullcontext
from pathlib import Path

import pytest

import dist_gnn
from tests.support import graphs, servers
from tests.support import shop as shops
from tests.support.gloo import GlooGroup
from tests.support.runs import train
from tests.support.simulated_gpu import any_gpu

STARTUP = Path(__file__).parent / "support/startup"


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every command that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # the collector need not visit torch's objects again


def _starts_servers(item):
    return bool(item.get_closest_marker("ray") or item.get_closest_marker("server"))


def _group(item):
    """The name that tests share if they must run in one process."""
    # One test counts the whole host's packets, so no server may run beside it. That test is not slow.
    counts_packets = item.config.option.markexpr != "slow"
    if "shared_cluster" in item.fixturenames or (counts_packets and _starts_servers(item)):
        return "servers"
    return item.path.stem  # a file's fixtures are then made once


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3" in item.fixturenames:
            item.add_marker(pytest.mark.server)
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    # The longest groups start first, so that no process is left to finish one alone.
    items.sort(key=lambda item: (not item.get_closest_marker("ray"), not _starts_servers(item)))


@pytest.fixture(autouse=True)
def _gpu_where_marked(request):
    with any_gpu() if request.node.get_closest_marker("gpu") else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIST_GNN_SCRATCH", str(tmp_path_factory.mktemp("scratch")))
        for name, value in servers.S3_KEYS.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each process compiles the package
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def _empty_scratch(_environment, tmp_path_factory):
    """Each new entry sweeps its scratch folder, so one folder for all tests would slow them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DIST_GNN_SCRATCH", str(tmp_path_factory.getbasetemp() / "scratches" / uuid.uuid4().hex))
        yield


def _folder(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).absolute()


@pytest.fixture(scope="session")
def datasets():
    return _folder("DIST_GNN_DATASETS")


@pytest.fixture(scope="session")
def schemas():
    return _folder("DIST_GNN_SCHEMAS")


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """A stored graph with a hub, isolated nodes, weights and a part without training nodes."""
    tables = graphs.awkward()
    return tables.store(tmp_path_factory.mktemp("awkward") / "graph", assignment=graphs.assignment(tables))


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A stored graph of four types and seven relations."""
    return shops.shop().store(tmp_path_factory.mktemp("shop") / "graph", parts=3)


@pytest.fixture(scope="session")
def text_model():
    if not os.environ.get("DIST_GNN_TEXT_MODEL"):
        pytest.skip("DIST_GNN_TEXT_MODEL is not set")
    return os.environ["DIST_GNN_TEXT_MODEL"]


@pytest.fixture(scope="session")
def five(tmp_path_factory):
    return graphs.five().store(tmp_path_factory.mktemp("five") / "graph", parts=2)


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """A folder with the tables of a learnable graph, some later arrivals, and the stored `graph`."""
    folder = tmp_path_factory.mktemp("generated")
    dist_gnn.generate(3000, folder, features=16, classes=4, community_size=100, new_nodes=50)
    dist_gnn.partition(folder / "nodes.parquet", folder / "edges.parquet", folder / "graph", parts=3)
    return folder


@pytest.fixture(scope="session")
def trained(generated):
    """A finished run on the generated graph."""
    train(generated / "graph", generated / "run", {"train.batch_size": 256, "model.hidden": 16})
    return generated / "run"


@pytest.fixture(scope="session")
def _gloo_processes(tmp_path_factory):
    with GlooGroup(3, tmp_path_factory.mktemp("gloo")) as group:
        yield group


@pytest.fixture
def on_machines(_gloo_processes):
    """`with on_machines(2, 1):` runs jobs on two workers of one machine and one of another, without Ray."""
    _gloo_processes.empty_scratch()
    return _gloo_processes.standing_in


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as uri:
        yield uri
