"""Thresholds, lift, explanations over HTTP, and inputs that survive real columns."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, precision_recall_curve

import dist_gnn
from tests.support.runs import predicted, train
from tests.support.service import in_process


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    """One node in eight is positive. One value of `spend` is a typo."""
    random = np.random.default_rng(0)
    spend = random.normal(50, 10, 1500)
    nodes = pd.DataFrame(
        {"id": range(1500), "spend": spend, "label": spend + random.normal(0, 10, 1500) > 66}
    )
    nodes.loc[0, "spend"] = 1e9
    nodes["split"] = np.resize(["train", "val", "test"], 1500)
    folder = tmp_path_factory.mktemp("rare")
    dist_gnn.partition(nodes, pd.DataFrame({"src": [1], "dst": [2]}), folder / "graph")
    settings = {
        "train.metric": "auto",
        "train.threshold": "auto",
        "train.calibrate": True,
        "train.epochs": 40,
    }
    result = train(folder / "graph", folder / "run", settings)
    rows = predicted(folder / "run", folder / "out.parquet").merge(nodes, on="id", suffixes=("_guess", ""))
    return folder / "run", result, rows.assign(chance=rows.scores.str[1])


def test_one_far_outlier_spoils_nothing_and_two_classes_are_scored_by_auc(rare):
    assert (rare[1]["metric"], rare[1]["test"] > 0.8) == ("roc_auc", True)


def test_the_fitted_threshold_has_the_best_f1_on_validation(rare):
    run, _, rows = rare
    val = rows[rows.split == "val"]
    precision, recall, _ = precision_recall_curve(val.label, val.chance)
    assert f1_score(val.label, val.label_guess) == pytest.approx(
        (2 * precision * recall / (precision + recall + 1e-12)).max()
    )
    assert list(rows.label_guess) == list(rows.chance >= dist_gnn.evaluate(run)["threshold"])


def test_lift_is_that_of_pandas(rare, tmp_path):
    run, _, rows = rare
    test = rows[rows.split == "test"].sort_values("chance", ascending=False)
    test = test.groupby("chance").label.transform("mean")  # ties share their positives
    for found, count in zip(dist_gnn.evaluate(run)["top"], (5, 25, 50), strict=True):
        expected = [
            count,
            test[:count].mean(),
            test[:count].sum() / test.sum(),
            test[:count].mean() / test.mean(),
        ]
        assert list(found.values())[1:] == pytest.approx(expected)
    dist_gnn.report(run, out=tmp_path / "page.html")
    assert "<th>lift</th>" in (tmp_path / "page.html").read_text()


def test_explain_answers_over_http_with_the_users_values(rare):
    client = in_process(rare[0])
    for spend in (71.25, 5000):
        found = client.post("/explain", json={"nodes": [{"id": 9999, "spend": spend}]}).json()
        assert [(each["column"], each["value"]) for each in found["columns"]] == [
            ("spend", pytest.approx(spend, rel=1e-4))
        ]
    assert client.post("/explain", json={"ids": [5]}).json() == dist_gnn.explain(rare[0], 5)
    assert client.post("/explain", json={"ids": [5], "top": 0}).status_code == 422


def test_a_date_gives_its_weekday(tmp_path):
    days = pd.date_range("2020-01-01", periods=700)
    nodes = pd.DataFrame({"id": range(700), "joined": days, "label": days.dayofweek >= 5})
    dist_gnn.partition(nodes, pd.DataFrame({"src": [1], "dst": [2]}), tmp_path / "graph")
    assert train(tmp_path / "graph", tmp_path / "run", {"train.epochs": 40, "train.lr": 0.05})["test"] == 1


def test_labels_propagate_along_a_chain_and_the_verdict_comes_first(tmp_path):
    """Two chains, each with one training label at its end.

    A vote of the neighbours reaches only one more node.
    """
    nodes = pd.DataFrame(
        {"id": range(40), "label": np.arange(40) // 20, "split": (["train"] + ["test"] * 19) * 2}
    )
    edges = pd.DataFrame({"src": range(39), "dst": range(1, 40)}).query("src != 19")
    dist_gnn.partition(nodes, edges, tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run", {"train.inductive": False})
    scores = dist_gnn.evaluate(tmp_path / "run", baselines=True)
    assert (scores["baselines"]["propagation"], scores["baselines"]["neighbours"]) == (
        1,
        pytest.approx(20 / 38),
    )
    assert "label propagation (1.0000)" in next(iter(scores.values()))


def test_one_huge_label_spoils_no_other_prediction(tmp_path):
    x = np.random.default_rng(0).normal(size=600)
    nodes = pd.DataFrame(
        {"id": range(600), "x": x, "label": 3 * x, "split": np.resize(["train", "val", "test"], 600)}
    )
    nodes.loc[0, "label"] = 1e9
    dist_gnn.partition(nodes, pd.DataFrame({"src": [1], "dst": [2]}), tmp_path / "graph")
    settings = {"task": "node_regression", "model.dropout": 0, "train.epochs": 40}
    assert train(tmp_path / "graph", tmp_path / "run", settings)["test"] > 0.6


def test_a_row_shows_the_weekday_and_hour_of_its_own_time(tmp_path):
    hours = np.random.default_rng(0).integers(24 * 70, size=900)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    nodes = pd.DataFrame({"id": range(900), "at": times, "label": (times.hour >= 12) & (times.weekday < 4)})
    dist_gnn.partition(nodes, pd.DataFrame({"src": [1], "dst": [2]}), tmp_path / "graph", time_column="at")
    settings = {"train.metric": "auto", "model.dropout": 0, "train.epochs": 40}
    assert train(tmp_path / "graph", tmp_path / "run", settings)["test"] > 0.95
    new = pd.DataFrame({"id": [1000, 1001], "at": pd.to_datetime(["2024-06-04 18:00", "2024-06-08 06:00"])})
    assert list(dist_gnn.load(tmp_path / "run").predict(nodes=new)["label"]) == [True, False]
