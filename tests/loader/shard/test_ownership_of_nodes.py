"""Machines keep their nodes when others come and go, and nothing else depends on who owns what."""

import random
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.shard.builder import open_shard
from dist_gnn.loader.shard.local import nodes_in, rows_in
from dist_gnn.loader.shard.ranges import Ranges, best_places, even_shares, keeping_held
from dist_gnn.store.reader import StoredGraph
from tests.equalities.test_plain import CORE, models
from tests.support.batches import opened
from tests.support.runs import EXACTLY, NOISILY, crashing_after, losses, train


def scattered(dice, nodes=60):
    return Ranges.union(range(*sorted(dice.sample(range(nodes + 1), 2))) for _ in range(dice.randrange(4)))


def as_set(ranges):
    return set(nodes_in(ranges).tolist())


@pytest.mark.parametrize("seed", range(3))
def test_ranges_behave_as_sorted_sets(seed):
    dice = random.Random(seed)
    for _ in range(200):
        a, b, rows = scattered(dice), scattered(dice), slice(dice.randrange(40), dice.randrange(70))
        x, y = as_set(a), as_set(b)
        assert [as_set(found) for found in (a | b, a & b, a - b)] == [x | y, x & y, x - y]
        assert nodes_in(a[rows]).tolist() == sorted(x)[rows]
        assert rows_in(a, nodes_in(a)).tolist() == [a.row(node) for node in sorted(x)] == list(range(len(a)))
        assert (a - b) | (a & b) == a


@pytest.mark.parametrize("seed", range(20))
def test_only_what_was_lost_or_must_be_given_away_moves(seed):
    dice = random.Random(seed)
    nodes, held = 100_003, even_shares(range(100_003), [1] * 5)
    for _ in range(12):
        if len(held) > 2 and dice.random() < 0.5:
            held.pop(dice.randrange(len(held)))
        else:
            held.insert(dice.randrange(len(held)), Ranges())
        shares = even_shares(range(nodes), [1] * len(held))
        places = best_places(shares, held, [1] * len(held))
        held = [held[places.index(place)] for place in range(len(held))]
        owned = keeping_held(shares, held)
        assert Ranges.union(run for own in owned for run in own) == Ranges.between(0, nodes)
        for own, before, share in zip(owned, held, shares, strict=True):
            assert len(own) == len(share)
            assert len(own & before) == min(len(before), len(share))
        assert keeping_held(shares, owned) == owned
        held = owned


def test_a_replacement_takes_the_lost_machine_s_place_whatever_its_address():
    workers = [2, 1, 2]
    shares = even_shares(range(100), workers)
    assert best_places(shares, [shares[2], shares[1], Ranges()], workers) == [2, 1, 0]
    assert best_places(shares, [shares[1], shares[0], shares[2]], workers) == [0, 1, 2]  # they are not equals
    assert best_places(shares, [Ranges.between(0, 100)] * 3, workers) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(8))
def test_a_shard_made_from_earlier_ones_equals_a_fresh_one_and_reads_only_the_rest(
    awkward, shop, tmp_path, monkeypatch, seed
):
    with opened(shop if seed % 2 else awkward, {"model.name": "mpnn"}) as (_, hosted, _, _):
        spec = hosted.shard_spec
    dice, held, read, scan = random.Random(seed), Ranges(), [], StoredGraph.scan

    def noting(stored, table, columns, nodes=None, type_index=0):
        read.extend([nodes] * (nodes is not None))
        return scan(stored, table, columns, nodes, type_index)

    monkeypatch.setattr(StoredGraph, "scan", noting)
    monkeypatch.setattr("dist_gnn.files.scratch.IDLE_SHARE_OF_DISK", 0)  # as if every shard were huge
    for turn in range(4):
        nodes = scattered(dice)
        read.clear()
        with open_shard(spec, nodes, Scratch(tmp_path / "used")) as patched:
            assert Ranges.union(read) == nodes - held
        with open_shard(spec, nodes, Scratch(tmp_path / str(turn))) as fresh:
            np.testing.assert_equal(patched.features.arrays, fresh.features.arrays)
            np.testing.assert_equal(patched.edges.arrays, fresh.edges.arrays)
        held |= nodes


def _shards(folder):
    """The runs of nodes of each machine's latest features."""
    latest = (
        max(
            (path for path in machine.glob("*/ready/features") if path.with_name("ranges").exists()),
            key=lambda path: path.stat().st_mtime_ns,
        )
        for machine in sorted(folder.glob("machine-[01]"))
    )
    return [np.fromfile(path.with_name("ranges"), np.int64).reshape(-1, 2).tolist() for path in latest]


@pytest.fixture
def after_a_loss(_gloo_processes, on_machines, awkward, tmp_path):
    """Two machines that held the first and second of three shares. It gives their folder."""
    for machine in _gloo_processes.folder.glob("machine-*"):
        shutil.rmtree(machine)

    def lose(settings):
        with on_machines(1, 1, 1):
            train(awkward.path, tmp_path / "three", settings)
        return _gloo_processes.folder

    return lose


@models(*CORE, "gat")
@pytest.mark.parametrize("replicates", [True, False])
def test_a_run_on_scattered_nodes_equals_one_process(
    awkward, after_a_loss, on_machines, tmp_path, model, replicates
):
    settings = model | EXACTLY | {"cluster.replicate_edges": replicates, "train.batch_size": 8}
    alone = train(awkward.path, tmp_path / "alone", settings)
    folder = after_a_loss(settings)
    with crashing_after(2):
        train(awkward.path, tmp_path / "run", settings, {"cluster.checkpoint_seconds": 0})
    with on_machines(1, 1):
        resumed = train(awkward.path, tmp_path / "run", settings)
    assert _shards(folder) == [[[0, 20], [50, 60]], [[20, 50]]]
    assert_allclose(losses(resumed), losses(alone), atol=1e-4)
    assert (resumed["val"], resumed["test"]) == (alone["val"], alone["test"])


def test_a_new_run_repeats_its_seed_whatever_shards_are_left(awkward, after_a_loss, on_machines, tmp_path):
    with on_machines(1, 1):
        first = train(awkward.path, tmp_path / "first", NOISILY)
    folder = after_a_loss(NOISILY)
    for old, new in [(0, 9), (1, 0), (9, 1)]:
        (folder / f"machine-{old}").rename(folder / f"machine-{new}")
    with on_machines(1, 1):
        assert losses(train(awkward.path, tmp_path / "second", NOISILY)).tolist() == losses(first).tolist()
