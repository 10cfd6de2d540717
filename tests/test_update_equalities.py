"""A graph after any series of updates is the graph partitioned afresh from the resulting tables."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.history import KINDS, History, content
from tests.support.runs import EXACTLY, losses, matrix, predicted, train
from tests.support.ties import assert_same_ranking


def lived(kind, seed, folder, steps=6):
    """Each version's content is checked on the way. Returns the graph, and the one made afresh."""
    history = History(kind, seed)
    graph = history.store(folder / "graph", parts=3)
    for step in range(steps):
        dist_gnn.update(graph, **history.next_update(), correct=True, compact=history.random.random() < 0.2)
        if step % 3 == 2:
            fresh = history.store(folder / f"fresh-{step}", parts=1)
            assert content(graph) == content(fresh)
    return graph, fresh


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
def test_any_series_of_updates_equals_partitioning_afresh(kind, seed, tmp_path):
    graph, fresh = lived(kind, seed, tmp_path)
    links = {"task": "link_prediction", "target": "follows"}
    for name, settings in {"links": links, "nodes": {"model.name": ["gcn", "graphsage"][seed]}}.items():
        settings |= {"train.epochs": 2, "model.embeddings": True}
        ours, theirs = (
            train(each, tmp_path / f"{name}-{each.name}", EXACTLY, settings) for each in (graph, fresh)
        )
        assert_allclose(losses(ours), losses(theirs), atol=1e-4)
        if name == "links":
            runs = [tmp_path / f"links-{each.name}" for each in (graph, fresh)]
            assert_same_ranking(*runs, [ours["test"], theirs["test"]], "test")
        else:
            assert_allclose(ours["test"], theirs["test"], atol=1e-4)
    ours, theirs = (
        predicted(tmp_path / "nodes-graph", tmp_path / "out.parquet", graph=each) for each in (graph, fresh)
    )
    assert sorted(ours.id) == sorted(theirs.id)
    assert_allclose(np.stack(ours.scores), matrix(theirs, ours.id), atol=1e-4)


def test_it_holds_across_two_machines(on_machines, tmp_path):
    graph, fresh = lived("timed", 7, tmp_path, steps=3)
    assert dist_gnn.inspect(graph)["oldest_version"] < 4
    alone = train(fresh, tmp_path / "alone", EXACTLY)
    with on_machines(1, 1):
        spread = train(graph, tmp_path / "spread", EXACTLY, {"cluster.replicate_edges": False})
        ours = predicted(tmp_path / "spread", tmp_path / "out.parquet")
    assert_allclose(losses(spread), losses(alone), atol=1e-4)
    assert_allclose(
        np.stack(ours.scores),
        matrix(predicted(tmp_path / "alone", tmp_path / "out.parquet"), ours.id),
        atol=1e-4,
    )
