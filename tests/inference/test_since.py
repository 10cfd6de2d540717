"""`predict --since N` lists every prediction that moved."""

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support.history import KINDS, History
from tests.support.runs import matrix, predicted, train

MODELS = [
    {"model.name": "gcn", "model.layers": 1},
    {"model.name": "graphsage", "model.degree_inputs": True, "model.edge_inputs": True},
    {"model.name": "chebnet", "model.layers": 1, "model.embeddings": True},
]


def moved(before, after, column="scores"):
    """New nodes count too."""
    both = sorted(set(before.id) & set(after.id))
    gaps = np.abs(matrix(before, both, column) - matrix(after, both, column)).max(1)
    return set(after.id) - set(np.array(both, object)[gaps < 1e-6])


def small_updates(history):
    """The first row of each table of a random update. Each touches little, so most nodes do not move."""
    for flag, tables in history.next_update().items():
        for name, rows in tables.items():
            yield {flag: {name: rows[:1]}, "drop_unknown": True, "key": f"{flag} {name}"}


@pytest.mark.parametrize(
    ("kind", "seed"), [*zip(KINDS, [0, 1, 2, 1, 0], strict=True), ("timed", 1), ("timed", 2)]
)
def test_after_any_update_every_node_whose_scores_moved_is_listed(kind, seed, tmp_path):
    history = History(kind, seed)
    history.tables["follows"] = history.tables["follows"][:35]
    graph = history.store(tmp_path / "graph", parts=2)
    run, out = tmp_path / "run", tmp_path / "out.parquet"
    train(graph, run, MODELS[seed], {"train.epochs": 1})
    versions = [predicted(run, out)]
    spared = found = 0
    for update in small_updates(history):
        dist_gnn.update(graph, **update)
        versions.append(predicted(run, out))
        for since in {1, len(versions) - 1}:
            listed = predicted(run, out, since=since)
            assert moved(versions[since - 1], versions[-1]) <= set(listed.id)
            assert not len(listed) or not moved(versions[-1], listed)
            spared += len(versions[-1]) - len(listed)
            found += len(listed)
    assert spared and found


@pytest.fixture
def chain(tmp_path):
    """Users 0 to 11 in a row. Only the edges among the first six have times."""
    nodes = pd.DataFrame(
        {"id": range(12), "size": np.arange(12) % 5, "label": np.arange(12) % 2, "split": "train"}
    )
    edges = pd.DataFrame({"src": range(11), "dst": range(1, 12), "day": [1, 2, 3, 4, 5, *[None] * 6]})
    dist_gnn.partition(nodes, edges, tmp_path / "graph", edge_time_column="day", parts=2)
    train(tmp_path / "graph", tmp_path / "run", {"model.layers": 1})
    return tmp_path / "graph", tmp_path / "run", tmp_path / "out.parquet"


def test_nodes_that_have_aged_are_listed_unless_the_time_is_fixed(chain, on_machines):
    graph, run, out = chain
    before = predicted(run, out)
    dist_gnn.update(graph, edges=pd.DataFrame({"src": [0], "dst": [1], "day": [50]}))
    assert moved(before, predicted(run, out)) == set(range(6))
    assert set(predicted(run, out, since=1).id) == set(range(7))
    assert set(predicted(run, out, since=1, at=50).id) == {0, 1, 2}
    with on_machines(1, 2):
        assert set(predicted(run, out, since=1, workers=3).id) == set(range(7))


def test_it_covers_all_rankings(awkward, tmp_path):
    graph = awkward.store(tmp_path / "graph", parts=2).path
    run, out = tmp_path / "run", tmp_path / "out.parquet"
    train(graph, run, {"task": "link_prediction"})
    dist_gnn.update(graph, remove_nodes=awkward.nodes[-1:][["id"]])  # it is isolated
    pd.testing.assert_frame_equal(predicted(run, out, since=1, top=3), predicted(run, out, top=3))
    assert not len(predicted(run, out, since=2, top=3))


def test_an_update_moves_no_sampled_answer_outside_its_reach(awkward, tmp_path):
    graph = awkward.store(tmp_path / "graph", parts=2).path
    run, out = tmp_path / "run", tmp_path / "out.parquet"
    train(graph, run, {"model.layers": 1})
    before = predicted(run, out, fanouts=2)
    dist_gnn.update(
        graph, remove_edges=awkward.edges[-1:][["src", "dst"]], remove_nodes=awkward.nodes[-1:][["id"]]
    )
    after = predicted(run, out, fanouts=2)
    others = after.id[~after.id.isin(predicted(run, out, since=1, fanouts=2).id)]
    assert 0 < len(others) < len(after)
    np.testing.assert_allclose(matrix(after, others), matrix(before, others), atol=1e-6)
