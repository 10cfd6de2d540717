"""`explain` names the neighbours and columns that moved a prediction."""

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support.graphs import Tables
from tests.support.runs import mistake, predicted, train


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Each case has five neighbours. Only its witness has a `signal`, whose sign is the label."""
    folder = tmp_path_factory.mktemp("planted")
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], 300)
    cases = [f"case {n}" for n in range(300)]
    others = [f"{kind} {n}" for kind in ("witness", "a", "b", "c", "d") for n in range(300)]
    nodes = pd.DataFrame({"id": cases + others, "noise": random.normal(size=1800)})
    nodes["signal"] = np.concatenate([np.zeros(300), signs, np.zeros(1200)])
    nodes["label"] = [*np.where(signs > 0, "yes", "no"), *[None] * 1500]
    tables = Tables(nodes, pd.DataFrame({"src": cases * 5, "dst": others})).store(folder / "graph")
    train(tables.path, folder / "run", {"train.epochs": 30, "train.batch_size": 32, "model.hidden": 16})
    return tables, folder / "run"


def test_explain_ranks_the_planted_neighbour_and_its_column_first(planted):
    model = dist_gnn.load(planted[1])
    found = [model.explain(f"case {n}") for n in range(30)]
    assert sum(each["neighbours"][0]["id"] == f"witness {n}" for n, each in enumerate(found)) >= 27
    assert (
        sum(
            (each["columns"][0]["column"], each["columns"][0]["of"]) == ("signal", "neighbours")
            for each in found
        )
        >= 27
    )
    assert {row["hops"] for row in found[0]["neighbours"]} == {1}


def test_a_new_node_is_explained_as_a_stored_one(planted, tmp_path):
    tables, run = planted
    rest, new = tables.without(["case 7", "witness 7"])
    found = dist_gnn.explain(
        run, "case 7", nodes=new.nodes, edges=new.edges, graph=rest.store(tmp_path / "g").path
    )
    expected = dist_gnn.explain(run, "case 7")
    pd.testing.assert_frame_equal(
        *(pd.DataFrame(each["neighbours"]) for each in (found, expected)), atol=1e-4
    )
    with mistake("nobody", "not in the graph"):
        dist_gnn.explain(run, "nobody")


def test_the_effects_on_a_typed_graph_name_real_rows_and_add_up(shop, tmp_path):
    train(shop.path, tmp_path / "run", {"model.embeddings": ["tag"], "model.degree_inputs": True})
    found = dist_gnn.explain(tmp_path / "run", shop.ids("user")[0], top=1000)
    assert all(row["id"] in shop.ids(row["type"]) for row in found["neighbours"])
    of_nodes = found["own_effect"] + sum(row["effect"] for row in found["neighbours"])
    assert of_nodes == pytest.approx(sum(row["effect"] for row in found["columns"]), abs=1e-4)
    assert {"features[0]", "(degree)", "(id)"} <= {row["column"] for row in found["columns"]}


def test_a_destination_is_only_for_a_model_that_recommends(planted):
    with mistake("--destination", "recommends"):
        dist_gnn.explain(planted[1], "case 7", destination="witness 7")


@pytest.fixture(scope="module", params=["a query over two links", "timed edges", "edges without time"])
def recommender(request, tmp_path_factory):
    """Each user keeps buying one favourite item, among some others. Gives the run and the purchases."""
    folder, random = tmp_path_factory.mktemp("recommender"), np.random.default_rng(0)
    bought = pd.DataFrame(
        {"id": range(600), "user": random.integers(20, size=600), "day": np.arange(600) // 6}
    )
    favourites = np.where(random.random(600) < 0.7, bought.user % 12, random.integers(12, size=600))
    bought["item"] = [f"item {number}" for number in favourites]
    bought = bought.drop_duplicates(["user", "item", "day"])
    nodes = {
        "user": {"table": pd.DataFrame({"id": range(20), "age": random.normal(size=20)})},
        "item": {"table": pd.DataFrame({"id": bought.item.unique(), "price": random.normal(size=12)})},
    }
    if request.param == "a query over two links":
        nodes["order"] = {"table": bought[["id", "user", "day"]], "time": "day", "links": {"user": "user"}}
        lines = bought[["id", "item"]].assign(order=bought.id)
        nodes["line"] = {"table": lines, "time": "order", "links": {"order": "order", "item": "item"}}
        schema = {"nodes": nodes}
        settings = {"query": "PREDICT LIST_DISTINCT(line.item, 0, 10) RANK TOP 3 FOR EACH user"}
    else:
        edges = {"table": bought, "src": {"user": "user"}, "dst": {"item": "item"}, "features": []}
        schema = {"nodes": nodes, "edges": {"bought": edges | {"time": "day"}}}
        settings = {"task": "link_prediction", "target": "bought"}
        if request.param == "edges without time":
            schema["edges"]["bought"] = edges | {"table": bought[:150]}
            bought = None
    dist_gnn.partition(schema=schema, out=folder / "graph")
    train(folder / "graph", folder / "run", settings, {"train.epochs": 3, "train.lr": 0.05})
    return folder / "run", bought


def test_an_explained_recommendation_has_the_rank_and_score_of_predict(recommender, tmp_path):
    run, bought = recommender
    model = dist_gnn.load(run)
    for at in [None] if bought is None else [None, 50]:
        ranked = predicted(run, tmp_path / "out.parquet", ids=pd.DataFrame({"id": [3]}), top=4, at=at)
        assert model.explain(3, at=at)["destination"] == ranked.dst[0]
        for rank, row in enumerate(ranked.itertuples(), 1):
            found = model.explain(3, destination=row.dst, at=at, top=1000)
            assert (found["id"], found["destination"], found["rank"]) == (3, row.dst, rank)
            assert found["score"] == pytest.approx(row.score, abs=1e-4)
            of_nodes = found["own_effect"] + sum(row["effect"] for row in found["neighbours"])
            assert of_nodes == pytest.approx(sum(row["effect"] for row in found["columns"]), abs=1e-3)
    with mistake("item 99", "not in the graph"):
        dist_gnn.explain(run, 3, destination="item 99")


def test_an_explained_recommendation_tells_the_pairs_history_so_far(recommender):
    run, bought = recommender
    model = dist_gnn.load(run)
    if bought is None:
        assert "history" not in model.explain(3)
        return
    own = bought[bought.user == 3]
    at = int(own.day[own.item == "item 3"].iloc[5])  # a purchase at the time itself counts
    for item in [*bought.item.unique()[:4], "item 3"]:
        days = own.day[(own.item == item) & (own.day <= at)]
        ends = {"first": str(days.min()), "last": str(days.max())} if len(days) else {}
        assert model.explain(3, destination=item, at=at)["history"] == {"count": len(days)} | ends
