"""The column `weight` of `labels`."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.tasks.nodes import NodeTask
from tests.support import graphs, timed
from tests.support.runs import EXACTLY, losses, mistake, train, weights

NO_NEIGHBOURS = EXACTLY | {"model.name": "chebnet", "model.order": 0, "train.epochs": 3}
COUNT = 30


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A graph in which node i + COUNT has the features of node i."""
    features = list(np.random.default_rng(0).normal(size=(COUNT, 4)).astype(np.float32))
    nodes = pd.DataFrame({"id": range(2 * COUNT), "features": features * 2})
    edges = pd.DataFrame({"src": range(COUNT), "dst": range(1, COUNT + 1)})
    return graphs.Tables(nodes, edges).store(tmp_path_factory.mktemp("twins") / "graph", parts=2).path


def labels(kind="classes"):
    random = np.random.default_rng(1)
    values = {
        "classes": random.choice(["a", "b", "c"], COUNT),
        "numbers": random.normal(50, 10, COUNT),
        "several": [list(random.choice(["a", "b", "c"], 2, replace=False)) for _ in range(COUNT)],
    }
    splits = np.resize(["train", "train", "train", "val", "test"], COUNT)
    return pd.DataFrame({"id": range(COUNT), "label": values[kind], "split": splits})


def trained(graph, run, table, *settings):
    table.to_parquet(path := run.with_suffix(".parquet"))
    return train(graph, run, NO_NEIGHBOURS, {"labels": str(path)}, *settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("classes", {"train.class_weights": "balanced"}),
        ("several", {"train.class_weights": "balanced"}),
        ("numbers", {"task": "node_regression"}),
        ("classes", {"train.refit": True, "train.epochs": 1}),
    ],
)
def test_a_weight_of_two_is_the_example_twice_and_zero_leaves_it_out(twins, tmp_path, kind, settings):
    # Plain descent shows the scale of the gradients, which Adam would hide.
    settings = settings | {"train.optimizer": "torch.optim:SGD", "train.lr": 0.5}
    table, counts = labels(kind), np.resize([2, 1, 0, 2], COUNT)
    listed = pd.concat([table[counts > 0], table[counts == 2].assign(id=lambda rows: rows.id + COUNT)])
    expected = trained(twins, tmp_path / "listed", listed, settings)
    result = trained(twins, tmp_path / "weighed", table.assign(weight=counts), settings)
    assert_allclose(losses(result), losses(expected), rtol=1e-5)
    val_losses = ([entry["val_loss"] for entry in run["epochs"]] for run in (result, expected))
    assert_allclose(*val_losses, rtol=1e-5)
    if "train.refit" in settings:
        torch.testing.assert_close(weights(tmp_path / "weighed"), weights(tmp_path / "listed"))


def test_each_time_of_a_node_has_its_own_weight(tmp_path):
    graph = timed.timed("plain").store(tmp_path / "graph")
    table = graph.labels()
    is_kept = np.arange(len(table)) % 3 > 0
    expected = trained(graph.path, tmp_path / "listed", table[is_kept])
    result = trained(graph.path, tmp_path / "weighed", table.assign(weight=is_kept * 0.25))
    assert_allclose(losses(result), losses(expected), rtol=1e-5)


def test_equal_weights_change_nothing(twins, tmp_path):
    settings = {"train.batch_size": 5}
    trained(twins, tmp_path / "plain", labels(), settings)
    trained(twins, tmp_path / "equal", labels().assign(weight=1), settings)
    torch.testing.assert_close(weights(tmp_path / "equal"), weights(tmp_path / "plain"), rtol=0, atol=0)


@pytest.mark.parametrize("wrong", [-1, None, np.nan, np.inf])
def test_a_wrong_weight_is_refused_with_its_row(twins, tmp_path, wrong):
    with mistake("'weight'", "17"):
        trained(twins, tmp_path / "run", labels().assign(weight=[1] * 17 + [wrong] + [1] * 12))


def test_training_needs_some_weight(twins, tmp_path):
    with mistake("the weight 0"):
        trained(twins, tmp_path / "run", labels().assign(weight=lambda rows: (rows.split != "train") * 1))


def test_a_run_does_not_resume_with_other_weights(twins, tmp_path, caplog):
    trained(twins, tmp_path / "run", labels().assign(weight=range(COUNT)))
    dist_gnn.evaluate(tmp_path / "run")
    assert "has changed" not in caplog.text
    with mistake("`labels` have changed"):
        trained(twins, tmp_path / "run", labels().assign(weight=range(1, COUNT + 1)), {"train.epochs": 4})


def test_a_run_from_before_weights_were_read_goes_on_without_them(twins, tmp_path, monkeypatch, caplog):
    expected = trained(twins, tmp_path / "plain", labels())
    with monkeypatch.context() as patch:
        patch.delattr(NodeTask, "fitted_labels")  # so that `model.json` says nothing of weights
        trained(twins, tmp_path / "run", labels(), {"train.epochs": 1})
    result = trained(twins, tmp_path / "run", labels().assign(weight=range(-1, COUNT - 1)))
    assert_allclose(losses(result), losses(expected), rtol=1e-9)
    assert dist_gnn.evaluate(tmp_path / "run")["score"] == expected["test"]
    assert "has changed" not in caplog.text


def test_a_column_with_a_similar_name_is_named(twins, tmp_path, caplog):
    trained(twins, tmp_path / "run", labels().assign(sample_weight=2.0))
    assert "'sample_weight' is not read" in caplog.text
