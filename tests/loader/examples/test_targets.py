"""`target`, `labels`, and the tables that are given by name."""

import logging

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.main import get_command

import dist_gnn
from dist_gnn.cli.main import app
from tests.support import graphs
from tests.support.runs import EXACTLY, losses, matrix, mistake, predicted, train
from tests.support.service import in_process


@pytest.fixture(scope="module")
def run(shop):
    train(shop.path, shop.path.parent / "run", {"model.edge_inputs": True})
    return shop.path.parent / "run"


@pytest.mark.parametrize("has_split", [True, False])
def test_a_table_of_labels_trains_as_if_it_were_stored(shop, on_machines, tmp_path, has_split):
    labels = pd.DataFrame({"id": range(2, 15), "label": np.arange(13) % 3})
    labels = labels.assign(split=np.resize(["train", "val", "train", "test"], 13)) if has_split else labels
    labels.to_csv(tmp_path / "labels.csv", index=False)
    products = shop.tables["product"].drop(columns="split").merge(labels, how="left")
    stored = shop.changed(product=products).store(tmp_path / "graph")
    expected = train(stored.path, tmp_path / "stored", EXACTLY, {"target": "product"})
    with on_machines(1, 1):
        given = train(
            shop.path, tmp_path / "given", EXACTLY, {"target": "product", "labels": tmp_path / "labels.csv"}
        )
    assert_allclose(losses(given), losses(expected), atol=1e-5)
    given, kept = (dist_gnn.evaluate(tmp_path / name, split="all") for name in ("given", "stored"))
    assert given.pop("calibration_error") == pytest.approx(kept.pop("calibration_error"))
    assert given == kept
    dist_gnn.report(tmp_path / "given", out=tmp_path / "report.html")
    assert "Last hidden layer of 15 nodes" in (tmp_path / "report.html").read_text()
    (tmp_path / "labels.csv").unlink()
    assert sorted(predicted(tmp_path / "given", tmp_path / "all.parquet").id) == list(range(15))


def test_other_splits_never_reuse_a_shard_or_resume_a_run(awkward, tmp_path):
    def trained(output, splits, graph=awkward.path):
        awkward.nodes[["id", "label"]].assign(split=splits).to_csv(tmp_path / "labels.csv", index=False)
        return losses(train(graph, tmp_path / output, EXACTLY, {"labels": tmp_path / "labels.csv"}))

    other = np.roll(awkward.nodes.split, 1)
    assert_allclose(
        trained("same", awkward.nodes.split), losses(train(awkward.path, tmp_path / "stored", EXACTLY))
    )
    moved = graphs.Tables(awkward.nodes.assign(split=other), awkward.edges).store(tmp_path / "graph")
    assert_allclose(
        trained("other", other), losses(train(moved.path, tmp_path / "moved", EXACTLY)), atol=1e-5
    )
    with mistake("`labels` have changed"):
        trained("same", other)


@pytest.mark.parametrize(
    ("settings", "labels", "words"),
    [
        ({"target": "users"}, None, ["'users'", "Did you mean 'user'"]),
        ({"target": "rated", "task": "node_classification"}, None, ["'rated'", "types"]),
        ({"target": "order"}, None, ["no training nodes", "labels=TABLE"]),
        ({"task": "link_prediction"}, None, ["several relations", "target=NAME"]),
        ({"task": "embedding", "target": "user"}, None, ["5 relations", "target=NAME"]),
        ({"model.name": "gcn", "model.edge_inputs": True}, None, ["edge_inputs", "gcn"]),
        ({"model.name": "spectral"}, None, ["one type"]),
        ({"target": "product"}, "id,label\n1,a\n77,b\n78,b\n", ["2 ids", "product", "'77'"]),
        ({}, "id,label\n1,a\n1,b\n", ["duplicate", "'1'"]),
        ({}, "id,class\n1,a\n", ["no column 'label'"]),
        ({"task": "edge_classification"}, "id,label\n1,a\n", ["tasks on nodes"]),
    ],
)
def test_a_wrong_target_or_table_of_labels_is_named(shop, tmp_path, settings, labels, words):
    (tmp_path / "labels.csv").write_text(labels or "")
    with mistake(*words):
        train(shop.path, tmp_path / "run", settings, {"labels": labels and tmp_path / "labels.csv"})


def test_train_says_when_the_model_ignores_the_edges_columns_and_learns_from_them_when_asked(
    tmp_path, caplog
):
    """A node's class is the product of two signs: its one neighbour's, and their edge's."""
    random = np.random.default_rng(0)
    signs, moods = random.choice([-1, 1], (2, 400))
    nodes = pd.DataFrame(
        {"id": range(800), "sign": [*[0] * 400, *signs], "label": [*map(str, signs * moods), *[None] * 400]}
    )
    edges = pd.DataFrame(
        {"src": range(400), "dst": range(400, 800), "mood": np.where(moods > 0, "likes", "hates")}
    )
    dist_gnn.partition(nodes, edges, tmp_path / "graph", edge_features="mood")
    settings = {"model.layers": 1, "train.epochs": 60, "model.hidden": 16}
    assert train(tmp_path / "graph", tmp_path / "seeing", settings, {"model.edge_inputs": True})["test"] == 1
    assert caplog.messages == []
    with caplog.at_level(logging.WARNING):
        assert train(tmp_path / "graph", tmp_path / "blind", settings)["test"] < 0.7
    assert "ignores the edges' columns 'mood'" in caplog.text


def test_a_stored_user_is_scored_given_new_orders_by_name_on_the_command_line(
    shop, run, tmp_path, monkeypatch
):
    orders = pd.DataFrame(
        {"id": [90, 91], "features": [[3.0, 1.0], [0.0, 2.0]], "buyer": [4, None], "item": 1}
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "day=1").mkdir()
    orders.to_parquet("day=1/orders.parquet")
    (tmp_path / "ids.csv").write_text("id\n4\n")
    words = ["predict", str(run), "--nodes", "order=day=1/", "--ids", "ids.csv", "--out", "out.parquet"]
    get_command(app).main(words, standalone_mode=False)
    grown = shop.changed(order=pd.concat([shop.tables["order"], orders])).store(tmp_path / "graph")
    expected = matrix(predicted(run, tmp_path / "all.parquet", graph=grown.path), [4])
    assert_allclose(np.stack(pd.read_parquet("out.parquet").scores), expected, atol=1e-5)
    assert not np.allclose(np.stack(dist_gnn.load(run).predict(ids=[4]).scores), expected, atol=1e-3)
    rows = orders.astype(object).where(orders.notna(), None).to_dict("records")
    answer = in_process(run).post("/predict", json={"nodes": {"order": rows}, "ids": [4]}).json()
    assert_allclose([row["scores"] for row in answer["predictions"]], expected, atol=1e-5)
    with mistake("day=1/", "'features'", "2 numbers instead of 5"):  # a path, and so the target's table
        dist_gnn.predict(run, "out.parquet", nodes="day=1/")
    with mistake("'orders'", "Did you mean 'order'"):
        dist_gnn.predict(run, "out.parquet", nodes="orders=day=1/")


USER = {"id": "new", "features": [0.0] * 5}
ORDER = {"id": "new", "features": [0.0, 1.0], "buyer": "new", "item": 1}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"nodes": [USER]}, 200, '"id":"new"'),
        (
            {
                "nodes": {"order": [ORDER], "user": [USER]},
                "edges": {"follows": [{"a": "new", "b": 1}], "rated": []},
            },
            200,
            '"id":"new"',
        ),
        ({"nodes": {"users": [USER]}}, 422, "Did you mean 'user'"),
        ({"nodes": [USER], "edges": [{"src": "new", "dst": 1}]}, 422, "which relation"),
        (
            {"nodes": [USER], "edges": {"rated": [{"user": "new", "product": 1}]}},
            422,
            "edges.rated has no column 'features'",
        ),
        ({"nodes": {"order": [ORDER | {"buyer": 1}]}}, 422, "predicts 'user'"),
        ({"nodes": {"order": [ORDER]}, "ids": [1]}, 422, "'buyer' is an unknown id"),
        ({"nodes": {"order": [ORDER] * 600, "user": [USER] * 600}}, 413, "1000"),
        ({"nodes": {"user": USER}}, 422, "nodes[...]: Expected `array`"),
    ],
)
def test_a_request_names_its_types_and_relations(run, body, status, words):
    answer = in_process(run).post("/predict", json=body)
    assert (answer.status_code, words in answer.text) == (status, True), answer.text


def test_a_graph_of_edges_alone_predicts_the_nodes_that_new_edges_name(awkward, tmp_path):
    rest, new = awkward.without(awkward.nodes.id[[2, 8]])
    known = rest.nodes[rest.nodes.id.isin([*rest.edges.src, *rest.edges.dst])]
    known[["id", "label"]].to_parquet(tmp_path / "labels.parquet")
    for name, edges in {"rest": rest.edges, "whole": awkward.edges}.items():
        dist_gnn.partition(edges=edges, out=tmp_path / name)
    train(tmp_path / "rest", tmp_path / "run", {"labels": tmp_path / "labels.parquet", "model.name": "gcn"})
    as_new = predicted(tmp_path / "run", tmp_path / "new.parquet", edges=new.edges)
    as_stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=tmp_path / "whole")
    assert set(as_new.id) == set(as_stored.id) - set(known.id)
    assert_allclose(np.stack(as_new.scores), matrix(as_stored, as_new.id), atol=1e-4)


def test_a_graph_with_other_relations_is_refused_by_name(run, awkward):
    with mistake("other types or relations", "follows (user to user, undirected)"):
        dist_gnn.load(run, graph=awkward.path)


def test_inspect_describes_each_type_and_relation(shop):
    facts = dist_gnn.inspect(shop.path)
    assert [(each["type"], each["nodes"]) for each in facts["types"]] == [
        (name, len(shop.ids(name))) for name in ("order", "product", "tag", "user")
    ]
    assert facts["edges"] == sum(int((a > 0).sum()) for _, _, _, a, _ in shop.edge_types())
    assert facts["splits"] == shop.tables["user"].split.value_counts().to_dict()


@pytest.mark.slow
def test_movies_left_out_of_the_graph_are_classified_over_http_from_their_raw_rows(datasets, tmp_path):
    movies = pd.read_csv(datasets / "imdb/movies.csv")
    test = movies[movies.split == "test"]
    movies.drop(test.index).to_csv(tmp_path / "movies.csv", index=False)
    (tmp_path / "graph.yaml").write_bytes((datasets / "imdb/graph.yaml").read_bytes())
    dist_gnn.partition(schema=tmp_path / "graph.yaml", out=tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run", {"train.epochs": 6, "model.hidden": 32})
    rows = test.drop(columns=["genre", "split"]).astype(object).where(test.notna(), None).to_dict("records")
    answer = in_process(tmp_path / "run").post("/predict", json={"nodes": rows}).json()["predictions"]
    people = movies.drop(test.index).filter(like="_name").stack()
    assert (~test.actor_1_name.isin(people)).sum() > 100
    assert np.mean([row["label"] for row in answer] == test.genre) > 0.55  # the commonest genre has 0.37
    dist_gnn.partition(schema=datasets / "imdb/graph.yaml", out=tmp_path / "whole")
    as_stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=tmp_path / "whole")
    assert_allclose([row["scores"] for row in answer], matrix(as_stored, test.id), atol=1e-4)


def test_spaces_that_a_text_file_lost_make_no_difference_in_a_request(tmp_path):
    rows = [f"{n},{[' red', 'blue '][n % 2]}, p{n % 5},{n % 2}" for n in range(40)]
    (tmp_path / "items.csv").write_text("\n".join(["id,colour,maker,label", *rows]))
    items = {"table": tmp_path / "items.csv", "links": {"maker": "maker"}}
    dist_gnn.partition(schema={"nodes": {"item": items, "maker": {}}}, out=tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run")
    raw, clean = (
        in_process(tmp_path / "run").post("/predict", json={"nodes": [{"id": 99} | row]}).json()
        for row in ({"colour": " red", "maker": " p1"}, {"colour": "red", "maker": "p1"})
    )
    assert raw["predictions"] == clean["predictions"]
