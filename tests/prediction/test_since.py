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
    differences = np.abs(matrix(before, both, column) - matrix(after, both, column)).max(1)
    return set(after.id) - set(np.array(both, object)[differences < 1e-6])


def small_updates(history):
    """The first row of each table of a random update. Each touches little, so most nodes do not move."""
    for flag, tables in history.next_update().items():
        for name, rows in tables.items():
            yield {flag: {name: rows[:1]}, "drop_unknown": True, "key": f"{flag} {name}"}


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        *zip(KINDS, [0, 1, 2, 1, 0], strict=True),
        *(pytest.param("timed", seed, marks=pytest.mark.slow) for seed in (1, 2)),
    ],
)
def test_after_any_update_every_node_whose_scores_moved_is_listed(kind, seed, tmp_path):
    history = History(kind, seed)
    history.tables["follows"] = history.tables["follows"][:35]
    graph = history.store(tmp_path / "graph", parts=2)
    run, out = tmp_path / "run", tmp_path / "out.parquet"
    train(graph, run, MODELS[seed], {"train.epochs": 1})
    versions = [predicted(run, out)]
    spared = caught = 0
    for update in small_updates(history):
        dist_gnn.update(graph, **update)
        versions.append(predicted(run, out))
        for since in {1, len(versions) - 1}:
            listed = predicted(run, out, since=since)
            assert moved(versions[since - 1], versions[-1]) <= set(listed.id)
            assert not len(listed) or not moved(versions[-1], listed)
            spared += len(versions[-1]) - len(listed)
            caught += len(listed)
    assert spared and caught


def street(times, direction, has_orders):
    """A schema of 16 users in a row, so that whatever travels one hop too far is missed."""
    random = np.random.default_rng(0)
    users = pd.DataFrame({"id": range(16), "size": random.normal(size=16), "label": np.arange(16) % 2})
    users["split"] = np.array(["train", "train", "train", "val", "val"])[users.id % 5]
    follows = pd.DataFrame({"src": range(15), "dst": range(1, 16), "stars": random.normal(size=15)})
    follows = pd.concat([follows.assign(day=day + follows.src % 3) for day in (3, 9, 16)])
    follows["label"] = follows.src % 2
    orders = pd.DataFrame({"id": range(48), "buyer": np.arange(48) % 16, "total": random.normal(size=48)})
    nodes = {"user": {"table": users, "features": ["size"]}}
    edges = {"table": follows, "src": "user", "dst": "user", "features": ["stars"], "direction": direction}
    if has_orders:
        nodes["order"] = {"table": orders, "links": {"buyer": "user"}, "features": ["total"]}
    if "edges" in times:
        edges["time"] = "day"
    if "users" in times:
        users["day"] = 10 + users.id % 9
        nodes["user"]["time"] = "day"
    if "orders" in times:
        orders["day"] = 2 + orders.id // 3
        nodes["order"]["time"] = "day"
    if "late" in times:
        users["rating"], users["rated"] = random.normal(size=16), np.where(users.id % 2, 5, np.nan)
        nodes["user"] |= {"features": ["size", "rating"], "known_at": {"rated": ["rating"]}}
    return {"nodes": nodes, "edges": {"follows": edges}}


def changes_of_one_row(times, has_orders):
    """Only the last ones move the graph's latest time, which would list nearly everybody."""

    def user(**row):
        return {"nodes": {"user": [row]}, "correct": bool(times)}

    edge = {"src": 2, "dst": 13} | ({"day": 11} if "edges" in times else {})
    yield user(id=7, size=9.0)
    yield user(id=5, label=0)
    yield {"edges": {"follows": [edge | {"stars": 4.0}]}}
    yield {"remove_edges": {"follows": [{"src": 9, "dst": 10}]}}
    if "users" in times:
        yield user(id=4, day=1)
    if has_orders:
        yield {"nodes": {"order": [{"id": 40, "total": 30.0}]}, "correct": bool(times)}
        yield {"nodes": {"order": [{"id": 43, "buyer": 1}]}}
    yield {"remove_nodes": {"user": [{"id": 12}]}}
    if "late" in times:
        yield {"nodes": {"user": [{"id": 6, "rating": 7.0, "rated": 19}]}}
    if times:
        yield {"nodes": {"user": [{"id": 3, "size": -9.0}]}}  # a later revision
    if "edges" in times:
        yield {"edges": {"follows": [edge | {"stars": 1.0, "day": 24}]}}


WINDOWS = {"model.windows": [4, 30]}
EXTRAS = {"model.degree_inputs": True, "model.edge_inputs": True, "model.embeddings": True}
INPUTS = {
    "windows": ("edges", "undirected", False, WINDOWS),
    "windows one way": ("edges", "forward", False, WINDOWS | {"model.name": "gcn"}),
    "windows of late values": ("edges late", "both", False, WINDOWS | EXTRAS),
    "windows and types": ("edges", "forward", True, WINDOWS | {"sampling.method": "latest"}),
    "ages of nodes": ("users", "undirected", False, {"model.name": "gcn"}),
    "ages of events": ("orders late", "forward", True, EXTRAS | WINDOWS),
    "ages of all": ("users edges orders", "both", True, EXTRAS | WINDOWS),
    "ages of edges": ("edges", "forward", False, EXTRAS),
    "known labels": ("", "forward", True, EXTRAS | {"model.label_inputs": True}),
    "examples on edges": ("edges", "forward", False, WINDOWS | {"task": "edge_classification"}),
}


def by_example(predictions):
    keys = [name for name in ("id", "src", "dst") if name in predictions] + ["time"] * ("src" in predictions)
    return dict(zip(predictions[keys].itertuples(index=False), predictions.scores, strict=True))


SLOW_INPUTS = ["windows of late values", "windows and types", "ages of events", "ages of all"]


@pytest.mark.parametrize(
    "inputs", [pytest.param(name, marks=pytest.mark.slow if name in SLOW_INPUTS else ()) for name in INPUTS]
)
def test_with_any_inputs_one_changed_row_lists_every_prediction_that_moved(inputs, tmp_path):
    times, direction, has_orders, settings = INPUTS[inputs]
    graph, run, out = tmp_path / "graph", tmp_path / "run", tmp_path / "out.parquet"
    dist_gnn.partition(schema=street(times, direction, has_orders), out=graph)
    train(graph, run, {"model.layers": 1, "train.epochs": 1}, settings)
    before = by_example(predicted(run, out))
    spared = caught = 0
    for version, change in enumerate(changes_of_one_row(times, has_orders), 1):
        dist_gnn.update(graph, **change)
        after, listed = (by_example(predicted(run, out, since=since)) for since in (None, version))
        differ = {key for key in after if np.abs(after[key] - before.get(key, np.inf)).max() > 1e-6}
        assert differ <= set(listed), change
        spared, caught, before = spared + len(after) - len(listed), caught + len(differ), after
    assert spared and caught


def test_an_entity_that_now_passes_the_querys_filter_is_listed(tmp_path):
    """The filter reads the shops, from which no message leads to a user."""
    graph, run, out = tmp_path / "graph", tmp_path / "run", tmp_path / "out.parquet"
    users = pd.DataFrame({"id": range(12), "size": range(12), "label": np.arange(12) % 2, "split": "train"})
    shops = pd.DataFrame({"id": [0, 1], "stars": [5, 1]})
    visits = pd.DataFrame({"src": range(12), "dst": [0] * 10 + [1] * 2, "day": 1})
    edges = {"table": visits, "src": "user", "dst": "shop", "time": "day", "direction": "forward"}
    nodes = {"user": {"table": users.assign(day=users.id // 3 + 1), "time": "day"}, "shop": {"table": shops}}
    dist_gnn.partition(schema={"nodes": nodes, "edges": {"visits": edges}}, out=graph)
    query = "PREDICT user.label FOR EACH user WHERE COUNT(visits.* WHERE shop.stars > 3, -9, 0) > 0"
    train(graph, run, {"query": query, "train.epochs": 1})
    dist_gnn.update(graph, nodes={"shop": [{"id": 1, "stars": 4}]}, correct=True)
    assert set(predicted(run, out, since=1).id) == {10, 11}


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
