"""Baselines, explanations, and predicting without the graph."""

import shutil

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support import graphs
from tests.support.graphs import Tables
from tests.support.runs import matrix, mistake, predicted, train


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


def test_the_vote_is_that_of_pandas_and_a_loser_is_named(generated, tmp_path, caplog):
    train(generated / "graph", tmp_path / "run", {"train.epochs": 1, "train.lr": 1e-6})
    scores = dist_gnn.evaluate(tmp_path / "run", baselines=True)
    nodes = pd.read_parquet(generated / "nodes.parquet").set_index("id")
    edges = pd.read_parquet(generated / "edges.parquet")
    edges = pd.concat([edges, edges.rename(columns={"src": "dst", "dst": "src"})]).drop_duplicates()
    known = nodes.label[nodes.split == "train"]
    test = nodes[nodes.split == "test"]
    votes = pd.crosstab(edges.dst.to_numpy(), edges.src.map(known).to_numpy()).reindex(
        test.index, fill_value=0
    )
    votes += 1e-3 * known.value_counts(normalize=True)
    assert scores["baselines"]["neighbours"] == pytest.approx((votes.idxmax(axis=1) == test.label).mean())
    x = np.c_[np.stack(nodes.features[known.index]), np.ones(len(known))]
    fitted = np.linalg.lstsq(x, pd.get_dummies(known).to_numpy(float))[0]
    least_squares = (np.c_[np.stack(test.features), np.ones(len(test))] @ fitted).argmax(1) == test.label
    assert scores["baselines"]["linear"] == pytest.approx(least_squares.mean(), abs=0.03)
    assert scores["beats_baselines"] is False
    assert "does not beat a linear model" in caplog.text


def test_the_report_marks_the_best_run_and_shows_baselines_and_curves(generated, trained, tmp_path):
    for name in "ab":
        train(generated / "graph", tmp_path / name, {"train.epochs": 1, "train.lr": 1e-6})
    dist_gnn.report(tmp_path / "a", trained, tmp_path / "b", out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<mark>"), page.count("<th>run <mark>")) == (1, 1)
    assert page.count("does not beat a linear model") == 2
    assert [page.count(f"<figcaption>{title}<") for title in ("Calibration", "Precision and recall")] == [
        3,
        3,
    ]


@pytest.mark.parametrize(
    "task", ["edge_classification", "link_prediction", "graph_regression", "node_regression"]
)
def test_other_tasks_have_baselines(task, shop, tmp_path):
    graph = shop.path
    if task.endswith("regression"):
        tables, labels = graphs.molecules()
        tables = Tables(tables.nodes.assign(label=3 * tables.nodes.mass), tables.edges)
        graph = tables.store(tmp_path / "graph", graphs=labels).path
    train(graph, tmp_path / "run", {"task": task, "target": "rated" if graph == shop.path else None})
    found = dist_gnn.evaluate(tmp_path / "run", baselines=True)["baselines"]
    others = ["propagation", "trees"] * (task == "node_regression")
    assert list(found) == ["linear", "popularity" if task == "link_prediction" else "neighbours", *others]
    assert task != "node_regression" or found["linear"] > 0.99 > found["neighbours"]


@pytest.mark.parametrize("kind", ["plain", "typed"])
def test_a_run_alone_predicts_self_contained_tables(kind, awkward, shop, tmp_path):
    tables = {"plain": awkward, "typed": shop}[kind]
    shutil.copytree(tables.path, tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run", {"model.embeddings": True, "model.degree_inputs": True})
    expected = predicted(tmp_path / "run", tmp_path / "all.parquet")
    shutil.rmtree(tmp_path / "graph")
    everything = {name: shop.ids(name) for name in ("user", "product", "order")}
    nodes, edges = (awkward.nodes, awkward.edges) if kind == "plain" else shop.apart(**everything)[1:]
    dist_gnn.predict(tmp_path / "run", tmp_path / "out.csv", nodes=nodes, edges=edges, graph="none")
    found = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(
        found[["score_ant", "score_bee", "score_cat"]], matrix(expected, found.id), atol=1e-5
    )
    with mistake("--graph none", "--nodes"):
        dist_gnn.predict(tmp_path / "run", tmp_path / "out.csv", graph="none")
