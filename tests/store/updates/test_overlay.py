"""A shard belongs to the base. Updates are laid over it."""

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.files.location import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.loader.worker import Worker
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.store.indexes.keys import key_index, key_reader
from dist_gnn.store.reader import StoredGraph
from tests.support.history import History, content
from tests.support.runs import EXACTLY, NOISILY, losses, matrix, predicted, train


def star(folder):
    """Node 0 has the neighbours 1 to 12. An update removes 4 of them, and adds 13 to 18."""
    nodes = pd.DataFrame(
        {"id": range(19), "x": np.arange(19.0), "label": np.arange(19) % 2, "split": "train"}
    )
    edges = pd.DataFrame({"src": range(1, 19), "dst": 0, "weight": 10.0 ** np.linspace(-6, 11, 18)})
    dist_gnn.partition(nodes[:16], edges[:12], folder / "graph", parts=2)
    train(folder / "graph", folder / "run", {"train.epochs": 1})
    gone = edges[edges.src.isin([1, 5, 12])]
    dist_gnn.update(
        folder / "graph", nodes=nodes[16:], edges=edges[12:], remove_edges=gone, remove_nodes={"id": [6]}
    )
    return edges[~edges.src.isin([1, 5, 6, 12])]


@pytest.mark.parametrize("method", [{}, {"labor": True}, {"repeatable": True}], ids=str)
def test_a_draw_is_uniform_over_the_edges_that_exist_now(tmp_path, method):
    edges = star(tmp_path)
    predictor = Predictor.open(tmp_path / "run")
    keys = key_reader(predictor.stored)
    hub = torch.from_numpy(key_index(predictor.stored, 0).find(pa.array([0]))).int()
    counts = Counter()
    with predictor.hosted(Worker(Scratch(), torch.device("cpu"))) as inference:
        for seed in range(1400):
            found = inference.graph.neighbours(hub, Draw(5, seed * 7919, **method))
            drawn = keys(pa.array(found.sources.numpy())).to_pylist()
            assert len(set(drawn)) == 5
            counts.update(drawn)
    assert (int(found.totals), float(found.degrees)) == (14, pytest.approx(edges.weight.sum()))
    assert_allclose(found.weights, edges.set_index("src").weight[drawn], rtol=1e-6)
    assert sorted(counts) == list(edges.src)
    assert_allclose(list(counts.values()), 500, atol=75)


def test_a_degree_survives_the_removal_of_a_far_heavier_edge(tmp_path):
    edges = star(tmp_path)
    dist_gnn.update(tmp_path / "graph", remove_edges=edges[1:])
    predictor = Predictor.open(tmp_path / "run")
    hub = torch.from_numpy(key_index(predictor.stored, 0).find(pa.array([0]))).int()
    with predictor.hosted(Worker(Scratch(), torch.device("cpu"))) as inference:
        assert float(inference.graph.degrees(hub)) == pytest.approx(edges.weight.iloc[0])


@pytest.mark.parametrize("kind", ["plain", "timed"])
def test_no_update_builds_the_shard_again_or_fills_the_scratch_folder(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_GNN_SCRATCH", str(tmp_path / "scratch"))
    history = History(kind, 1)
    graph = history.store(tmp_path / "graph", parts=2)
    train(graph, tmp_path / "run")

    def files():
        return {file: file.stat().st_ino for file in (tmp_path / "scratch").rglob("ready/sources")}

    base = files()
    entries = []
    for _ in range(3):
        dist_gnn.update(graph, **history.next_update())
        predicted(tmp_path / "run", tmp_path / "out.parquet")
        assert {file: inode for file, inode in files().items() if "@" not in str(file)} == base
        entries.append(
            {
                key.partition("@")[2][:20]
                for key in Scratch().kept_keys()
                if key.startswith(("features-", "edges-"))
            }
        )
    assert [len(each) for each in entries] == [1, 1, 1]


def test_small_updates_merge_and_every_version_still_opens(tmp_path):
    history = History("typed", 2)
    graph = history.store(tmp_path / "graph", parts=2)
    contents = [content(graph)]
    for _ in range(8):
        dist_gnn.update(graph, **history.next_update())
        contents.append(content(graph))
    assert len(StoredGraph(Location(graph)).manifest.layers) <= 3  # of 8 updates
    assert contents[-1] == content(history.store(tmp_path / "fresh", parts=1))
    assert [content(f"{graph}@{number}") for number in range(1, 10)] == contents


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("plain", {"model.name": "chebnet", "model.lambda_max": "auto"}),
        ("plain", {"model.name": "spectral", "model.eigenvectors": 6, "train.inductive": False}),
        ("timed", {"sampling.method": "latest", "sampling.fanouts": 2}),
        pytest.param("typed", {"cluster.gpus": 1, "cluster.gpu_features": 0.5}, marks=pytest.mark.gpu),
        pytest.param(
            "timed",
            {"cluster.gpus": 1, "sampling.method": "latest", "sampling.fanouts": 2},
            marks=pytest.mark.gpu,
        ),
    ],
    ids=str,
)
def test_training_over_updates_equals_training_afresh(kind, settings, tmp_path):
    history = History(kind, 3)
    graph = history.store(tmp_path / "graph", parts=2)
    for _ in range(3):
        dist_gnn.update(graph, **history.next_update(), correct=True)
    fresh = history.store(tmp_path / "fresh", parts=1)
    ours, theirs = (train(each, tmp_path / f"{each.name}-run", EXACTLY, settings) for each in (graph, fresh))
    assert_allclose(losses(ours), losses(theirs), atol=1e-4)
    ours, theirs = (
        predicted(tmp_path / f"{each.name}-run", tmp_path / "out.parquet") for each in (graph, fresh)
    )
    assert_allclose(matrix(ours, theirs.id), matrix(theirs, theirs.id), atol=1e-3)


@pytest.mark.parametrize("kind", ["plain", pytest.param("typed", marks=pytest.mark.slow)])
def test_a_cache_holds_the_updated_rows_of_other_machines(kind, on_machines, tmp_path):
    history = History(kind, 4)
    graph = history.store(tmp_path / "graph", parts=2)
    with on_machines(1, 1):
        for day in range(2):
            cached, fetched = (
                train(graph, tmp_path / f"{day}-{share}", NOISILY, {"sampling.cache": share})
                for share in (1, 0)
            )
            assert_allclose(losses(cached), losses(fetched), atol=1e-5)
            dist_gnn.update(graph, **history.next_update())
