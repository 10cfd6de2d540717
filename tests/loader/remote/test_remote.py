"""Rows and edges of other machines, over real sockets."""

import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.sampling.node_set import NodeSet
from dist_gnn.loader.prefetch import prefetched
from dist_gnn.loader.remote import server
from dist_gnn.loader.remote.client import Cache, Machines, RemoteRows
from dist_gnn.loader.remote.server import Address, Peer, ShardServer
from dist_gnn.loader.shard.builder import open_shard
from dist_gnn.loader.shard.local import LocalRows
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.loader.shard.region import Region
from dist_gnn.loader.sources import FEATURES, NodeTable
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up
from tests.support.batches import opened
from tests.support.runs import EXACTLY, NOISILY, SMALL, losses, train

OWNED = [
    Ranges.union([range(5, 15), range(40, 50)]),
    Ranges.union([range(5), range(50, 60)]),
    Ranges.between(15, 40),
]
ONE_NODE = np.zeros(1, np.int32)


@pytest.fixture(scope="module")
def three(awkward, tmp_path_factory):
    """All features, and the first machine's rows and the addresses of three machines."""
    scratch = Scratch(tmp_path_factory.mktemp("three"))
    with opened(awkward, {}) as (_, hosted, _, _), ExitStack() as stack:
        shards = [stack.enter_context(open_shard(hosted.shard_spec, nodes, scratch)) for nodes in OWNED]
        addresses = [ShardServer("127.0.0.1").open(shard, scratch) for shard in shards]
        yield hosted.local.values(FEATURES), LocalRows(shards[0], scratch), addresses


def test_a_closed_server_leaves_no_thread_behind():
    """One that outlived it could abort the process at its exit."""
    before = set(threading.enumerate())
    with closing(ShardServer("127.0.0.1")) as listening:
        connection = socket.create_connection(listening._address[:2])
        connection.sendall(listening._address.secret)
        server.send(connection, {}, {})
        assert "error" in server.receive(connection, {})[0]  # it has no shard yet
        assert len(started := set(threading.enumerate()) - before) == 2
    connection.close()
    assert not any(thread.is_alive() for thread in started)


def test_only_distinct_misses_are_fetched_and_reads_in_use_never_overlap(three, tmp_path):
    features, local, addresses = three
    cached = torch.tensor([1, 20, 59], dtype=torch.int32)
    features[cached].numpy().tofile(tmp_path / "cache")
    places = NodeSet.from_nodes(cached, 60)
    machines = Machines(
        0, OWNED, {machine: Peer(partial(addresses.__getitem__, machine)) for machine in (1, 2)}
    )
    rows = RemoteRows(local, machines, {FEATURES: Cache(tmp_path / "cache", cached, places)})
    dice = np.random.default_rng(0)
    asked = [torch.from_numpy(dice.integers(60, size=size, dtype=np.int32)) for size in range(100)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(partial(rows.read, FEATURES), asked))
    for nodes, answer in zip(asked, found, strict=True):
        assert torch.equal(answer.values(), features[nodes])
    near = {*range(5, 15), *range(40, 50), 1, 20, 59}
    misses = sum(len(set(nodes.tolist()) - near) for nodes in asked)
    assert machines.traffic.take() == misses * features[0].nbytes
    assert len({answer.table.data_ptr() for answer in found}) == 1
    for each in machines.peers.values():
        each.close()


@pytest.mark.parametrize("width", [1, 3, 185, 1024, 1433])
def test_a_region_holds_its_files_and_lends_rows_again_once_nothing_uses_them(tmp_path, width):
    contents = [torch.randn(rows, width) for rows in (1025, 0, 7)]
    for name, values in enumerate(contents):
        values.numpy().tofile(tmp_path / str(name))
    region = Region([tmp_path / str(name) for name in range(3)], width, 100)
    table, first = region.lend(60)
    table[first.start : first.stop] = 1
    for start, values in zip(region.starts, contents, strict=False):
        assert torch.equal(table[start : start + len(values)], values)
    part = table[:1]
    del table
    with pytest.raises(MemoryError):
        region.lend(60)
    del part
    assert region.lend(60)[1] == first


def test_a_server_answers_nobody_who_lacks_the_secret(three):
    with closing(Peer(lambda: three[2][1]._replace(secret=bytes(32)))) as stranger:
        into = np.zeros((1, three[0].shape[1]), np.float32)
        with pytest.raises(RuntimeError, match="gave no answer"):
            stranger.rows(FEATURES, ONE_NODE, into)()
    assert not into.any()


def test_a_server_s_failure_reaches_the_worker_and_the_server_goes_on(three):
    features, _, addresses = three
    into = np.zeros((1, features.shape[1]), np.float32)
    with closing(Peer(lambda: addresses[1])) as asking:
        with pytest.raises(RuntimeError, match="FileNotFoundError"):
            asking.rows(NodeTable("gone", "key", 1), ONE_NODE, into)()
        asking.rows(FEATURES, ONE_NODE, into)()
    assert_allclose(into, features[:1])


def test_a_silent_server_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(RuntimeError, match="timed out"):
        Peer(lambda: Address(*silent.getsockname(), b""), 0.1).rows(FEATURES, ONE_NODE, np.zeros(1))()


def test_the_round_trips_of_two_batches_overlap():
    both = threading.Barrier(2, timeout=30)
    found = prefetched(lambda item: (both.wait(), item)[1], range(6), torch.device("cpu"), True, lambda _: 1)
    assert list(found) == list(range(6))


def _count_exchanges(plan, worker):
    """In each step of an epoch: this worker's questions to other machines, and its collectives."""
    counts, send, all_reduce = Counter(), server.send, torch.distributed.all_reduce
    with set_up(plan, worker) as parts, pytest.MonkeyPatch.context() as patch:
        schedule, steps = parts.feed.epoch(1)
        patch.setattr(server, "send", lambda *a: (counts.update(a[1].keys() & {"draw", "table"}), send(*a)))
        patch.setattr(
            torch.distributed, "all_reduce", lambda *a, **k: (counts.update(["sum"]), all_reduce(*a, **k))
        )
        votes = [
            parts.learner.step(step, vote=(n, worker.group.rank) == (1, 1)) for n, step in enumerate(steps)
        ]
        return {name: count / schedule.steps for name, count in counts.items()}, votes


@pytest.mark.parametrize(
    ("settings", "draws"),
    [
        ({}, 0),
        ({"model.name": "gcn"}, 0),
        ({"cluster.replicate_edges": False}, 2),
        ({"cluster.replicate_edges": False, "sampling.exact_outer": True}, 1),
    ],
)
@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_a_step_makes_one_collective_and_with_all_edges_one_round_trip(
    generated, _gloo_processes, on_machines, tmp_path, settings, draws, gpus
):
    where = {"graph": generated / "graph", "output": tmp_path}
    config = build_config(
        SMALL, where, {"model.layers": 3, "train.batch_size": 600, "sampling.cache": 0}, settings
    )
    counts, votes = _gloo_processes.run(
        (1, 1), gpus, partial(_count_exchanges, make_plan(config, False)), None
    )
    assert counts == {"sum": 1, "table": 1} | ({"draw": draws} if draws else {})  # the seeds are local
    assert votes == [step == (2 if gpus else 1) for step in range(4)]  # a GPU's arrive a step later


@pytest.mark.parametrize("name", ["graphsage", "gcn", "chebnet", "mpnn"])
@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_edges_that_are_not_replicated_train_as_one_process(awkward, on_machines, tmp_path, name, gpus):
    settings = EXACTLY | {"model.name": name, "model.layers": 3, "cluster.replicate_edges": False}
    with on_machines(2, 1, gpus=gpus):
        together = train(awkward.path, tmp_path / "together", settings)
    assert_allclose(losses(together), losses(train(awkward.path, tmp_path / "alone", settings)), atol=1e-3)


def _has_all_edges(plan, memory, worker):
    object.__setattr__(worker, "memory", memory if worker.group.rank else 1 << 30)
    with set_up(plan, worker) as parts:
        return worker.group.gather(parts.hosted.shard.has_all_edges)


def test_edges_are_replicated_only_if_they_fit_on_every_machine(
    awkward, _gloo_processes, on_machines, tmp_path
):
    plan = make_plan(build_config(SMALL, NOISILY, {"graph": awkward.path, "output": tmp_path}), False)
    size = plan.shard_spec.edges_size(plan.shard_spec.all_nodes)
    for memory, fits in [(4 * size, True), (3 * size, False)]:
        assert _gloo_processes.run((1, 1), 0, partial(_has_all_edges, plan, memory), None) == [fits, fits]


@pytest.mark.parametrize(("size", "ahead"), [(1, 3), (1 << 30, 2), (1 << 40, 1)])
def test_fewer_batches_are_under_way_if_they_are_large(monkeypatch, size, ahead):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 12)
    taken = []
    items = (taken.append(item) or item for item in range(20))
    found = prefetched(lambda item: item, items, torch.device("cpu"), False, lambda _: size)
    assert max(len(taken) - 1 - item for item in found) == ahead
