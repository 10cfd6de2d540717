"""What keeps a worker's memory apart from the graph's size gives the answers of the plain form."""

import json
from functools import partial

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import average_precision_score, roc_auc_score

from dist_gnn.files import Location
from dist_gnn.kernels.sampling.node_set import NodeSet
from dist_gnn.loader.features import fitting
from dist_gnn.loader.schedule import Schedule, permuted
from dist_gnn.loader.shard.ranges import Ranges
from dist_gnn.store.indexes.keys import sample_of_nodes
from dist_gnn.store.indexes.node_arrays import node_hashes
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tasks.metrics import curves
from tests.support import graphs
from tests.support.runs import EXACTLY, NOISILY, losses, matrix, predicted, train


@pytest.mark.parametrize("total", [1, 2, 17, 1000, 4097])
def test_permuted_places_are_a_permutation(total):
    assert sorted(permuted(torch.arange(total), total, range(6)).tolist()) == list(range(total))


def test_a_machine_schedules_its_few_of_a_trillion_examples_evenly():
    def steps(own, epoch):
        batches = Schedule(10**12, own, 0, 1, 10**11, seed=0).epoch(epoch)
        return torch.cat([torch.full_like(rows, step) for step, rows in enumerate(batches)])[
            torch.cat(batches).argsort()
        ]

    found = steps(Ranges.between(5000, 25_000), 1)
    assert found.bincount().tolist() == pytest.approx([2000] * 10, rel=0.08)
    assert torch.equal(steps(Ranges.between(6000, 7000), 1), found[1000:2000])
    for other in (steps(Ranges.between(5000, 25_000), 2), found.roll(1)):
        assert float((other == found).float().mean()) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("count", [0, 300, 1000])
def test_a_node_set_finds_its_nodes_places(count):
    nodes = torch.from_numpy(np.sort(np.random.default_rng(0).permutation(1000)[:count])).int()
    expected = torch.full((1000,), -1, dtype=torch.int32)
    expected[nodes] = torch.arange(count, dtype=torch.int32)
    assert torch.equal(
        NodeSet.from_nodes(nodes, 1000).places(torch.arange(1000, dtype=torch.int32)), expected
    )


def test_a_sample_takes_the_lowest_hashes_however_many_are_scanned_at_once(awkward, monkeypatch):
    stored = StoredGraph(Location(awkward.path))
    monkeypatch.setattr("dist_gnn.store.indexes.keys._SCANNED", 7)
    for count in (1, 10, 99):
        assert sample_of_nodes(stored, 0, count).tolist() == node_hashes(stored).argsort()[:count].tolist()


def _scores_in_rounds(scores, positive, worker):
    own = slice(*[0, 20, 200, 200][worker.group.rank :][:2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curves, "GATHERED_SCORES", 21)
        return curves.ranking_scores(scores[own], positive[own], worker.group)


def test_scores_that_are_gathered_in_rounds_are_exact(_gloo_processes, on_machines):
    random = np.random.default_rng(0)
    positive = random.random(200) < 0.4
    scores = (random.normal(size=200) + positive).round(1)
    job = partial(_scores_in_rounds, torch.tensor(scores), torch.tensor(positive))
    expected = roc_auc_score(positive, scores), average_precision_score(positive, scores)
    assert _gloo_processes.run((2, 1), 0, job, None) == pytest.approx(expected)


def test_an_encoder_that_is_fitted_in_many_tasks_has_pandas_figures(tmp_path, monkeypatch):
    tables = graphs.awkward()
    random = np.random.default_rng(0)
    nodes = tables.nodes.drop(columns="features").assign(
        size=random.normal(1e6, 3, 60), kind=list("abcdef") * 10
    )
    graph = graphs.Tables(nodes, tables.edges).store(tmp_path / "graph", parts=3).path
    monkeypatch.setattr(fitting, "TASK_VALUES", 14)
    train(graph, tmp_path / "run", {"train.epochs": 1})
    kind, size = json.loads((tmp_path / "run/model.json").read_text())["encoders"]["node"]["columns"]
    seen = nodes[~nodes.split.isin(["val", "test"])]
    assert kind["categories"] == sorted(set(seen.kind))
    assert_allclose(size["mean"] + size["spread"], [seen["size"].mean(), seen["size"].std(ddof=0)], rtol=1e-9)


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ({"sampling.fanouts": 60}, 0),
        ({"sampling.fanouts": 60, "model.name": "gcn"}, 0),
        ({}, 0),  # precomputed
        pytest.param({"sampling.fanouts": 60, "cluster.gpu_features": 0.5}, 1, marks=pytest.mark.gpu),
    ],
)
def test_float16_halves_shards_and_traffic(on_machines, tmp_path, settings, gpus):
    tables = graphs.awkward()
    nodes = tables.nodes.assign(
        features=[row.astype(np.float16).astype(np.float32) for row in tables.nodes.features]
    )
    results = {}
    for dtype in ("float32", "float16"):
        graph = graphs.Tables(nodes, tables.edges).store(tmp_path / dtype, parts=2, dtype=dtype).path
        with on_machines(1, 1, gpus=gpus):
            results[dtype] = train(graph, tmp_path / f"run-{dtype}", EXACTLY, settings)
    whole, halved = (result["epochs"][0]["remote_bytes"] for result in results.values())
    assert whole == 2 * halved > 0
    assert_allclose(*map(losses, results.values()), atol=1e-5 if settings else 2e-3)
    train(graph, tmp_path / "alone", {"cluster.scratch": tmp_path / "scratch"})
    assert [path.stat().st_size for path in tmp_path.glob("scratch/*/ready/features")] == [60 * 6 * 2]


def test_in_float16_new_nodes_are_rounded_as_stored_ones_and_large_sums_stay_finite(tmp_path):
    tables = graphs.awkward()
    whole = graphs.Tables(tables.nodes.assign(size=np.linspace(0, 1, 60) ** 3), tables.edges)
    rest, new = whole.without(whole.nodes.id[[0, 7]])
    options = {"dtype": "float16", "features": "features,size"}
    train(rest.store(tmp_path / "rest", **options).path, tmp_path / "run")
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", nodes=new.nodes, edges=new.edges)
    as_stored = predicted(
        tmp_path / "run", tmp_path / "all.parquet", graph=whole.store(tmp_path / "whole", **options).path
    )
    assert_allclose(matrix(as_new, new.nodes.id), matrix(as_stored, new.nodes.id), atol=1e-6)
    large = graphs.Tables(tables.nodes.assign(features=pd.Series([[30_000.0]] * 60)), tables.edges)
    graph = large.store(tmp_path / "large", dtype="float16").path
    summed = EXACTLY | {"model.name": "gcn", "model.norm": "none"}
    exact, sampled = (train(graph, tmp_path / str(k), summed, {"sampling.fanouts": k}) for k in (-1, 60))
    assert_allclose(losses(exact), losses(sampled), rtol=1e-3)


def test_where_rows_exceed_memory_the_hottest_are_cached_and_the_losses_stay(awkward, tmp_path, monkeypatch):
    plain = train(awkward.path, tmp_path / "plain", NOISILY)
    memory = psutil.virtual_memory()._replace(total=2 * 20 * 24)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    settings = NOISILY | {"cluster.scratch": tmp_path / "scratch"}
    tiers = train(awkward.path, tmp_path / "short", settings, dry_run=True)["row_bytes"]
    assert tiers == {"memory": 20 * 24, "disk": 40 * 24, "other_machines": 0}
    (cache,) = (tmp_path / "scratch").glob("kept-cache*/ready/features")
    assert (
        np.fromfile(cache, np.float32).reshape(20, 6)[:, 0].tolist().count(awkward.nodes.features[0][0]) == 1
    )
    assert_allclose(losses(train(awkward.path, tmp_path / "short", settings)), losses(plain), atol=1e-6)
