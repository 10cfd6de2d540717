"""The time of a prediction that names none, and times far from the data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.runs import mistake, predicted, train
from tests.support.service import in_process

USERS = pd.DataFrame({"id": range(20), "age": np.arange(20) % 7, "label": np.arange(20) % 2})


def orders(ids, days):
    return pd.DataFrame({"id": ids, "day": days, "user": np.array(ids) % 20, "total": 1.5})


@pytest.fixture
def run(tmp_path):
    days = pd.date_range("2024-01-01", periods=60).strftime("%Y-%m-%d")
    order = {"table": orders(range(60), days), "time": "day", "links": {"user": "user"}}
    dist_gnn.partition(schema={"nodes": {"user": {"table": USERS}, "order": order}}, out=tmp_path / "graph")
    train(tmp_path / "graph", tmp_path / "run")
    return tmp_path / "run"


def test_a_row_that_is_dated_ahead_moves_nobody(run, tmp_path):
    def scores(rows):
        return np.stack(rows.sort_values("id").scores)

    out, ahead = tmp_path / "out.parquet", {"order": orders([100], ["9999-12-31"])}
    before = scores(predicted(run, out))
    assert_allclose(scores(dist_gnn.load(run).predict(ahead, ids=range(20))), before, atol=1e-6)
    dist_gnn.update(tmp_path / "graph", nodes=ahead)
    assert_allclose(scores(predicted(run, out)), before, atol=1e-6)
    assert_allclose(scores(dist_gnn.load(run).predict(ids=range(20))), before, atol=1e-6)
    assert len(predicted(run, out, since=1)) == 1


def test_a_time_far_outside_the_data_is_pointed_out(run, tmp_path, caplog):
    client = in_process(run)
    predicted(run, tmp_path / "out.parquet", at="2024-03-01")
    assert "warnings" not in client.post("/predict", json={"ids": [1], "at": "2024-03-01"}).json()
    assert "outside the data" not in caplog.text
    words = "2026-03-01 is 731 days after the latest row, at 2024-02-29"
    predicted(run, tmp_path / "out.parquet", at="2026-03-01")
    dist_gnn.load(run).predict(ids=pd.DataFrame({"id": [1], "time": ["2026-03-01"]}))
    assert caplog.text.count(words) == 2
    assert words in client.post("/predict", json={"ids": [1], "at": "2026-03-01"}).json()["warnings"][0]
    dist_gnn.explain(run, 1, at="2023-01-01")
    assert "365 days before the first row" in caplog.text


def test_labels_with_times_are_refused_on_a_graph_without(five, tmp_path):
    five.nodes[["id", "label"]].assign(time="2024-01-01").to_csv(tmp_path / "labels.csv", index=False)
    with mistake("see its future", "--time-column"):
        train(five.path, tmp_path / "run", {"labels": str(tmp_path / "labels.csv")})
