"""The 95% intervals of scores."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

import dist_gnn
from benchmarks.intervals import Simulation
from dist_gnn.loader.worker import Group
from dist_gnn.tasks.metrics import intervals
from dist_gnn.tasks.metrics.metric import SHARE, UNBOUNDED
from tests.support import graphs
from tests.support.runs import train


def mean_of(values, entities, bounds=UNBOUNDED):
    values, entities = torch.as_tensor(values).double(), torch.as_tensor(entities)
    return intervals.estimated(
        float(values.mean()), bounds, entities, [values], lambda drawn: float(drawn.mean()), Group()
    )


def test_intervals_cover_the_true_score_only_if_an_entitys_examples_stay_together():
    simulation = Simulation("r2")
    true = simulation.true_score(200_000)
    assert simulation.coverage(true, 600, 20, trials=60) > 0.88
    assert simulation.coverage(true, 600, 20, trials=20, together=False) < 0.8


@pytest.mark.parametrize(("sampled", "drawn"), [(10**6, 10**6), (10**6, 500), (6000, 500)])
def test_a_mean_gets_students_interval_whatever_is_sampled(sampled, drawn, monkeypatch):
    monkeypatch.setattr(intervals, "_SAMPLED_VALUES", sampled)
    monkeypatch.setattr(intervals, "_DRAWN_VALUES", drawn)
    values = np.random.default_rng(0).normal(size=6000)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    found = mean_of(np.tile(values, 3), np.tile(np.arange(6000), 3)).interval
    assert_allclose(found, expected, atol=0.07 * np.ptp(expected))


def test_a_perfect_score_is_uncertain_and_one_entity_has_no_interval():
    exact = stats.binomtest(30, 30).proportion_ci()
    assert mean_of(np.ones(30), range(30), SHARE).interval == pytest.approx(exact)
    assert mean_of([0, 1, 1], [7, 7, 7]).interval is None


def test_accuracy_gets_about_wilsons_interval(trained):
    scores = dist_gnn.evaluate(trained)
    right = round(scores["score"] * scores["count"])
    expected = stats.binomtest(right, scores["count"]).proportion_ci(method="wilson")
    assert_allclose(scores["interval"], expected, atol=0.1 * np.ptp(expected))


def test_a_node_at_ten_times_counts_once(tmp_path):
    random = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(80), "x": random.normal(size=80)})
    edges = pd.DataFrame({"src": range(79), "dst": range(1, 80), "time": 0})
    dist_gnn.partition(nodes, edges, tmp_path / "graph", edge_time_column="time")
    labels = nodes[["id"]].assign(label=random.normal(size=80), split=["train", "test"] * 40)
    labels.merge(pd.DataFrame({"time": range(1, 11)}), how="cross").to_csv(tmp_path / "y.csv", index=False)
    settings = {"labels": str(tmp_path / "y.csv"), "task": "node_regression", "train.metric": "mae"}
    train(tmp_path / "graph", tmp_path / "run", settings, {"train.epochs": 1})
    scores = dist_gnn.evaluate(tmp_path / "run")
    test = labels[labels.split == "test"]
    errors = dist_gnn.load(tmp_path / "run").predict(ids=list(test.id)).label - test.label.to_numpy()
    expected = stats.ttest_1samp(errors.abs(), 0).confidence_interval()
    assert scores["count"] == 400
    assert np.ptp(scores["interval"]) == pytest.approx(np.ptp(expected), rel=0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"train.metric": "sklearn.metrics:log_loss"},
        {"task": "link_prediction"},
        {"task": "link_prediction", "train.metric": "ndcg@5"},
        {"task": "graph_classification", "train.metric": "roc_auc"},
    ],
    ids=["own metric", "links", "ranked links", "graphs"],
)
def test_parts_and_workers_do_not_move_an_interval(settings, on_machines, tmp_path):
    tables, options = graphs.awkward(count=120), {}
    if settings.get("task") == "graph_classification":
        tables, options["graphs"] = graphs.molecules(count=80)
    train(tables.store(tmp_path / "one", **options).path, tmp_path / "run", settings, {"train.epochs": 1})
    shuffled = graphs.Tables(tables.nodes[::-1], tables.edges[::-1])
    shuffled.store(tmp_path / "three", parts=3, **options)
    alone = dist_gnn.evaluate(tmp_path / "run")
    with on_machines(2, 1):
        spread = dist_gnn.evaluate(tmp_path / "run", graph=tmp_path / "three", workers=3)
    assert alone["interval"][0] < alone["score"] < alone["interval"][1]
    assert spread["interval"] == pytest.approx(alone["interval"], abs=1e-5)


def test_new_nodes_get_the_interval_that_they_would_get_if_stored(tmp_path):
    tables = graphs.awkward(count=120)
    earlier, later = tables.without(tables.nodes.id[tables.nodes.split == "test"])
    train(earlier.store(tmp_path / "earlier").path, tmp_path / "run")
    new = dist_gnn.evaluate(tmp_path / "run", nodes=later.nodes, edges=later.edges)
    stored = dist_gnn.evaluate(tmp_path / "run", graph=tables.store(tmp_path / "all").path)
    assert new["interval"] == pytest.approx(stored["interval"])
    assert dist_gnn.evaluate(tmp_path / "run", nodes=later.nodes, graph="none")["interval"]
