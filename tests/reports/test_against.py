"""Comparing two runs on the same examples."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import dist_gnn
from dist_gnn.cli.console import show
from tests.support.runs import mistake, train

X, NOISE = np.random.default_rng(0).normal(size=(2, 300))
NODES = pd.DataFrame(
    {"id": range(300), "x": X, "label": 5 + 2 * X + NOISE, "split": ["train", "val", "test"] * 100}
)
EDGES = pd.DataFrame({"src": range(299), "dst": range(1, 300)})
REGRESSION = {
    "task": "node_regression",
    "train.metric": "mae",
    "train.epochs": 1,
    "train.lr": 1e-6,
    "train.inductive": False,
}


def run_on(folder, nodes, settings=None, parts=1):
    dist_gnn.partition(nodes, EDGES, folder / "graph", parts=parts)
    train(folder / "graph", folder / "run", REGRESSION, settings or {})
    return folder / "run"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return run_on(tmp_path_factory.mktemp("good"), NODES, {"train.epochs": 20, "train.lr": 0.05})


@pytest.fixture(scope="module")
def poor(tmp_path_factory):
    """An untrained run, with another metric, other parts and another scale of the labels."""
    nodes = NODES.assign(label=NODES.label.where(NODES.split != "train", 1.3 * NODES.label))
    return run_on(tmp_path_factory.mktemp("poor"), nodes, {"train.metric": "r2"}, parts=3)


def test_the_difference_gets_the_paired_t_interval_and_lower_errors_win(good, poor, capsys):
    test = NODES[NODES.split == "test"]
    errors = [
        np.abs(dist_gnn.load(run).predict(ids=list(test.id)).label - test.label.to_numpy())
        for run in (good, poor)
    ]
    expected = stats.ttest_rel(*errors).confidence_interval()
    scores = dist_gnn.evaluate(good, against=poor)
    found = scores["differences"]["against"]
    assert scores["against"] == pytest.approx(errors[1].mean(), abs=1e-4)
    assert_allclose(found["interval"], expected, atol=0.1 * np.ptp(expected))
    assert scores["beats_against"] is True
    assert f"beats {poor}" in scores["verdict"]
    assert json.loads(json.dumps(scores)) == scores
    show(scores)
    printed = capsys.readouterr().out
    assert all("{:.4f} to {:.4f}".format(*each["interval"]) in printed for each in (scores, found))


def test_a_run_loses_to_a_better_one_and_ties_with_itself(good, poor):
    assert f"loses to {good}" in dist_gnn.evaluate(poor, against=good)["verdict"]
    scores = dist_gnn.evaluate(good, against=good, baselines=True)
    assert (scores["beats_against"], scores["differences"]["against"]["interval"]) == (False, [0, 0])
    assert f"cannot be told apart from {good}" in scores["verdict"]
    assert list(scores["differences"]) == ["against", *scores["baselines"]]


def test_both_are_scored_on_the_nodes_that_both_held_out(good, tmp_path):
    inductive = dist_gnn.inspect(run_on(tmp_path, NODES, {"train.inductive": "auto"}))
    scores = dist_gnn.evaluate(good, against=tmp_path / "run")
    assert scores["count"] == inductive["scored"]["test"] < 100
    assert scores["against"] == pytest.approx(inductive["test"])


def test_a_lead_within_chance_is_no_win(tmp_path):
    """The model is right on all eight test nodes, and the commoner class on seven."""
    labels = np.arange(300) % 8 == 0
    nodes = NODES.assign(x=1.0 * labels, label=labels, split=["test"] * 8 + ["train"] * 292)
    settings = {"task": "node_classification", "train.metric": "accuracy"}
    sharp = run_on(tmp_path / "sharp", nodes, settings | {"train.epochs": 30, "train.lr": 0.05})
    blind = run_on(tmp_path / "blind", nodes.assign(x=X), settings | {"train.epochs": 5, "train.lr": 0.05})
    scores = dist_gnn.evaluate(sharp, against=blind)
    assert (scores["score"], scores["against"], scores["beats_against"]) == (1, 7 / 8, False)


@pytest.mark.parametrize(
    ("changes", "settings", "words"),
    [
        ({}, {"task": "link_prediction", "train.metric": "mrr"}, "tasks differ"),
        ({"split": ["train", "test", "val"] * 100}, {}, "other examples"),
        ({"label": NODES.label + 0.01 * (NODES.id == 2)}, {}, "other labels"),
    ],
)
def test_runs_that_answer_other_questions_are_refused(good, changes, settings, words, tmp_path):
    other = run_on(tmp_path, NODES.assign(**changes), settings)
    with mistake("cannot be compared", words):
        dist_gnn.evaluate(good, against=other)
