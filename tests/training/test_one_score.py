"""The score that `train` reports is the one that `evaluate` gives."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, precision_recall_curve

import dist_gnn
from tests.support.runs import matrix, predicted, train


@pytest.mark.parametrize(
    ("is_timed", "sampling"),
    [
        (True, {}),
        (True, {"sampling.method": "labor"}),
        (True, {"sampling.method": "latest", "sampling.eval_fanouts": 5}),
        (False, {"sampling.eval_fanouts": 1}),
    ],
)
def test_the_scores_and_the_threshold_are_those_of_the_predictions(tmp_path, is_timed, sampling):
    random = np.random.default_rng(0)
    nodes = pd.DataFrame({"id": range(200), "x": random.normal(size=200)})
    edges = pd.DataFrame(random.integers(200, size=(1500, 2)), columns=["src", "dst"])
    of_neighbours = nodes.x[edges.src].groupby(edges.dst.to_numpy()).mean().reindex(nodes.id)
    nodes = nodes.assign(label=of_neighbours > 0.1, split=np.resize(["train", "train", "val", "test"], 200))
    times = {"edge_time_column": "day"} if is_timed else {}
    dist_gnn.partition(
        nodes, edges.assign(day=edges.index) if is_timed else edges, tmp_path / "graph", **times
    )
    settings = {"sampling.fanouts": 1, "train.metric": "roc_auc", "train.inductive": False}
    settings |= {"train.threshold": "auto", "train.calibrate": True}
    result = train(tmp_path / "graph", run := tmp_path / "run", settings, sampling)
    for split in ("val", "test"):
        assert result[split] == pytest.approx(dist_gnn.evaluate(run, split=split)["score"])
    val, found = nodes[nodes.split == "val"], predicted(run, tmp_path / "out.parquet")
    precision, recall, _ = precision_recall_curve(val.label, matrix(found, val.id)[:, 1])
    best = np.max(2 * precision * recall / (precision + recall + 1e-12))
    assert f1_score(val.label, found.set_index("id").label[val.id]) == pytest.approx(best)
