"""One huge value costs no other value its digits."""

import math

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.loader.examples.target import TargetedGraph, View
from dist_gnn.loader.inputs.windows.sums import RelationWindows, stored_prefix_sums, totals
from dist_gnn.loader.inputs.windows.terms import Summed
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.store.reader import StoredGraph
from tests.support.runs import EXACTLY, matrix, train


def store(path, purchases):
    users = pd.DataFrame({"id": range(24), "age": np.arange(24.0)})
    purchase = {"table": purchases, "time": "day", "links": {"buyer": "user"}}
    dist_gnn.partition(schema={"nodes": {"user": {"table": users}, "purchase": purchase}}, out=path, parts=1)
    return path


def daily(first_total):
    rows = pd.DataFrame({"id": range(960), "day": np.arange(960) // 24, "buyer": np.arange(960) % 24})
    return rows.assign(total=[first_total, *np.arange(959) % 7 + 0.25])


@pytest.mark.parametrize("sees_its_own_time", [True, False], ids=["nodes", "links"])
def test_window_sums_are_those_of_fsum_whatever_came_and_changed_before(sees_its_own_time, tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"id": random.integers(60, size=120), "day": random.integers(40, size=120)})
    rows = rows.drop_duplicates().sort_values("day").assign(buyer=lambda rows: rows.id % 4)
    sizes = random.choice([1, 1, 1, 1, 1, 1, 3e9, 9.2e18, 1e37], len(rows))
    rows["total"] = (random.normal(size=len(rows)) * sizes).astype(np.float32).astype(float)
    graph = TargetedGraph(StoredGraph(Location(store(tmp_path / "graph", rows))))
    names = graph.manifest.type_names
    user, purchase = names.index("user"), names.index("purchase")
    own = RelationWindows(
        edge_type=[each.dst for each in graph.manifest.edge_types].index(user),
        node_type=user,
        title="",
        lengths=[3, 8],
        columns=[Summed(feature=graph.manifest.node_types[purchase].roles.features[0], node_type=purchase)],
    )
    at = np.arange(50.0)
    until = at if sees_its_own_time else np.nextafter(at, -np.inf)
    for buyer in next(iter(graph.scan("nodes", ["id"], type_index=user))).to_pylist():
        if buyer["id"] >= 4:
            continue
        found = totals(own, [stored_prefix_sums(graph, View(), own)], np.full(50, buyer["node"]), at, until)
        for time, seen, sums in zip(at, until, found.sums[:, :, 1], strict=True):
            known = rows[(rows.buyer == buyer["id"]) & (rows.day <= time)].groupby("id")
            firsts, values = known.day.min(), known.total.last()
            expected = [math.fsum(values[(firsts > time - days) & (firsts <= seen)]) for days in (3, 8)]
            assert list(sums) == pytest.approx(expected, rel=1e-12, abs=1e-9)


def test_a_huge_value_long_ago_leaves_later_windows_and_their_scales_alone(tmp_path):
    labels = pd.DataFrame({"id": range(4), "time": 30, "label": [0, 1, 0, 1], "split": "train"})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    settings = {"model.windows": [5, 20], "target": "user", "labels": tmp_path / "labels.csv"}
    train(store(tmp_path / "graph", daily(9.2e18)), tmp_path / "run", EXACTLY, settings, {"train.epochs": 1})
    causes = dist_gnn.explain(tmp_path / "run", 0, at=39, top=1000)["columns"]
    values = {each["column"]: each["value"] for each in causes if each["of"] == "own"}
    assert values["purchase: sum of total in the last 5"] == daily(0).query("buyer == 0").total[-5:].sum()
    (windows,) = Predictor.open(tmp_path / "run").saved.model_spec.inputs["windows"].relations
    assert max(windows.spreads) < 100


def test_a_refund_cancels_a_huge_value_in_a_label(tmp_path):
    rows = daily(9.2e18)
    rows.loc[48, "total"] = -9.2e18
    query = "PREDICT SUM(purchase.total, 0, 5) FOR EACH user"
    dist_gnn.labels(store(tmp_path / "graph", rows), query, tmp_path / "labels.csv", at=[-1, 20])
    for row in pd.read_csv(tmp_path / "labels.csv").itertuples():
        assert row.label == math.fsum(
            rows.total[(rows.buyer == row.id) & (rows.day - row.time).between(1, 5)]
        )


def test_a_huge_weight_in_a_request_changes_no_other_nodes_degree(tmp_path):
    nodes = pd.DataFrame({"id": range(8), "size": np.arange(8.0), "label": [0, 1] * 4})
    edges = pd.DataFrame({"src": [0, 2], "dst": [1, 3], "weight": 1.5})
    dist_gnn.partition(nodes, edges, tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run", {"model.name": "gcn", "train.epochs": 1})
    new = pd.DataFrame({"id": [8, 9], "size": 1.0})
    found = [
        dist_gnn.load(tmp_path / "run").predict(
            new, pd.DataFrame({"src": [8, 9], "dst": [4, 5], "weight": [weight, 2.5]})
        )
        for weight in (1, 9.2e18)
    ]
    np.testing.assert_allclose(*(matrix(each, [9]) for each in found), atol=1e-6)
