"""A row has one parent at a time, by whichever way its move arrived. Paths of two links follow the moves."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.history import content
from tests.support.runs import EXACTLY, matrix, predicted, train

USERS = pd.DataFrame({"id": range(6), "age": np.arange(6.0)})
RANDOM = np.random.default_rng(0)
ORDERS = pd.DataFrame({"id": range(30), "day": np.arange(30) // 3, "user": RANDOM.integers(6, size=30)})
MOVED = ORDERS[::4].assign(day=12, user=(ORDERS.user + 1) % 6)
LINES = pd.DataFrame({"id": range(70), "order": RANDOM.integers(30, size=70), "price": RANDOM.random(70)})


def store(path, orders=ORDERS, lines=LINES):
    nodes = {
        "user": {"table": USERS},
        "order": {"table": orders, "time": "day", "links": {"user": "user"}},
        "line": {"table": lines, "time": "order", "links": {"order": "order"}},
    }
    dist_gnn.partition(schema={"nodes": nodes}, out=path, parts=2)
    return path


def fitted(graph, run, windows):
    labels = USERS[["id"]].merge(pd.DataFrame({"time": [4, 8]}), how="cross")
    labels.assign(label=np.arange(12) % 2, split="train").to_csv(run.with_suffix(".csv"), index=False)
    train(
        graph, run, EXACTLY, {"target": "user", "labels": run.with_suffix(".csv"), "model.windows": windows}
    )
    return run


def scores(run, graph, at, **request):
    return matrix(dist_gnn.load(run, graph=graph).predict(ids=list(range(6)), at=at, **request), range(6))


@pytest.fixture(scope="module")
def still(tmp_path_factory):
    return store(tmp_path_factory.mktemp("still") / "graph")


@pytest.fixture(scope="module")
def windowed(still):
    return fitted(still, still.parent / "windowed", [3, 20])


@pytest.fixture(params=["partition", "update", "compaction"])
def moved(request, tmp_path):
    if request.param == "partition":
        return store(tmp_path / "graph", pd.concat([ORDERS, MOVED]))
    graph = store(tmp_path / "graph")
    dist_gnn.update(graph, nodes={"order": MOVED}, compact=request.param == "compaction")
    return graph


def test_an_example_sees_the_parent_of_its_own_time(moved, still, windowed, tmp_path):
    assert_allclose(scores(windowed, moved, 11), scores(windowed, still, 11), atol=1e-5)
    always = store(tmp_path / "always", ORDERS.assign(user=MOVED.user.combine_first(ORDERS.user).astype(int)))
    run = fitted(still, tmp_path / "run", [])
    assert_allclose(scores(run, moved, 12), scores(run, always, 12), atol=1e-5)
    assert not np.allclose(scores(run, moved, 12), scores(run, still, 12), atol=1e-4)
    revised = store(tmp_path / "revised", pd.concat([ORDERS, MOVED]))
    assert_allclose(scores(windowed, moved, 13), scores(windowed, revised, 13), atol=1e-5)


def test_a_later_move_changes_no_earlier_label(moved, tmp_path):
    query = "PREDICT SUM(line.price, 0, 3) FOR EACH user"
    dist_gnn.labels(moved, query, tmp_path / "labels.csv", at=4)
    found = pd.read_csv(tmp_path / "labels.csv").set_index("id").label.sort_index()
    rows = LINES.merge(ORDERS, left_on="order", right_on="id").query("4 < day <= 7")
    assert_allclose(found, rows.groupby("user").price.sum().reindex(range(6), fill_value=0), atol=1e-5)


def test_a_correction_leaves_no_history(still, tmp_path):
    graph = store(tmp_path / "graph")
    dist_gnn.update(graph, nodes={"order": MOVED[["id", "user"]]})
    dist_gnn.update(graph, nodes={"order": ORDERS[["id", "user"]]}, correct=True)
    assert content(graph) == content(still)


def test_lines_count_in_their_users_windows_by_request_update_and_partition(still, windowed, tmp_path):
    is_late, is_new_line = ORDERS.day >= 8, (LINES.order >= 24) | (LINES.id % 9 == 0)
    graph = store(tmp_path / "graph", ORDERS[~is_late], LINES[~is_new_line])
    new = {"order": ORDERS[is_late], "line": LINES[is_new_line]}
    expected = scores(windowed, still, 9)
    assert_allclose(scores(windowed, graph, 9, nodes=new), expected, atol=1e-5)
    before = scores(windowed, graph, 9)
    dist_gnn.update(graph, nodes=new)
    assert_allclose(scores(windowed, graph, 9), expected, atol=1e-5)
    changed = np.flatnonzero(abs(before - expected).max(axis=1) > 1e-6)
    again = predicted(windowed, tmp_path / "since.parquet", graph=graph, since=1, at=9)
    assert set(again.id) >= set(changed) != set()
