"""The baselines that a run is compared with."""

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support import graphs
from tests.support.graphs import Tables
from tests.support.runs import train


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
    assert "loses to a linear model" in caplog.text


@pytest.mark.slow
def test_the_report_marks_the_best_run_and_shows_baselines_and_curves(generated, trained, tmp_path):
    for name in "ab":
        train(generated / "graph", tmp_path / name, {"train.epochs": 1, "train.lr": 1e-6})
    dist_gnn.report(tmp_path / "a", trained, tmp_path / "b", out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<mark>"), page.count("<th>run <mark>")) == (1, 1)
    assert page.count("loses to a linear model") == 2
    assert page.count("<th>95% interval</th>") == 3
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
    others = ["propagation", "trees"] if task == "node_regression" else []
    assert list(found) == ["linear", "popularity" if task == "link_prediction" else "neighbours", *others]
    assert task != "node_regression" or found["linear"] > 0.99 > found["neighbours"]


def test_trees_find_a_threshold_beside_a_wide_vector(tmp_path):
    random = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(600), "size": random.random(600)})
    nodes = nodes.assign(label=(nodes["size"] - 0.5).abs() < 0.25, noise=list(random.normal(size=(600, 200))))
    dist_gnn.partition(nodes, pd.DataFrame({"src": range(599), "dst": range(1, 600)}), tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run", {"train.epochs": 1})
    assert dist_gnn.evaluate(tmp_path / "run", baselines=True)["baselines"]["trees"] > 0.95
