import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.sources import FEATURES
from tests.support import graphs
from tests.support.batches import opened
from tests.support.runs import matrix, predicted, train

NODES = graphs.five().nodes.drop(columns="features")  # a, b and d are for training
EDGES = graphs.five().edges


def encoded(folder, **columns):
    tables = graphs.Tables(NODES.assign(**columns), EDGES).store(folder / "graph")
    with opened(tables, {}) as (_, hosted, _, nodes):
        return hosted.graph(View()).read(FEATURES, nodes).values().numpy()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 3, 100, None, None], [[-1, 0], [1, 0], [5 + np.log1p(98 - 5), 0], [0, 1], [0, 1]]),
        (["u", "v", "w", "u", None], [[1, 0], [0, 1], [0, 0], [1, 0], [0, 0]]),
        ([True, False, True, None, False], [[1, 0], [-1, 0], [1, 0], [0, 1], [-1, 0]]),
        (
            pd.to_datetime(["2024-01-01", "2024-01-03", "2024-01-05", None, None]),
            [[-1, 0], [1, 0], [3, 0], [0, 1], [0, 1]],
        ),
        ([[0, 2], [2, 6], [3, 4], None, None], [[-1, -1, 0], [1, 1, 0], [2, 0, 0], [0, 0, 1], [0, 0, 1]]),
    ],
    ids=["number", "category", "boolean", "date", "list"],
)
def test_columns_are_encoded_by_what_training_sees(tmp_path, values, expected):
    assert_allclose(encoded(tmp_path, column=values), expected, atol=1e-6)


def test_nodes_without_features_get_a_constant_one(tmp_path, caplog):
    assert encoded(tmp_path, time=range(5), type="user").tolist() == [[1]] * 5
    assert "constant feature" in caplog.text


def test_a_column_of_names_is_left_out_and_flags_pick_columns(tmp_path, caplog):
    nodes = pd.DataFrame(
        {"id": range(50), "name": [f"user {i}" for i in range(50)], "a": 1.0, "b": 2.0, "time": 3}
    )
    edges = pd.DataFrame({"src": [0], "dst": [1]})
    for options, width in [({}, 2), ({"exclude": "a"}, 1), ({"features": "a,b,time"}, 3)]:
        assert dist_gnn.partition(nodes, edges, tmp_path, overwrite=True, **options)["features"] == width
    assert "'name' has nearly a value per row" in caplog.text


def test_new_rows_are_encoded_as_stored_ones_in_any_column_order_and_from_csv(tmp_path):
    nodes = NODES.assign(
        size=[1.5, 2, None, 4, 5], kind=list("uvuuw"), day=pd.date_range("2024-01-30", periods=5)
    )
    whole = graphs.Tables(nodes, EDGES).store(tmp_path / "whole")
    rest, new = whole.without(["c", "e"])
    train(rest.store(tmp_path / "rest").path, tmp_path / "run")
    new.nodes.iloc[:, ::-1].rename(columns=str.upper).to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    as_new = predicted(
        tmp_path / "run", tmp_path / "new.parquet", nodes=tmp_path / "new.csv", edges=new.edges
    )
    as_stored = predicted(tmp_path / "run", tmp_path / "all.parquet", graph=whole.path)
    assert np.allclose(matrix(as_new, "ce"), matrix(as_stored, "ce"), atol=1e-5)
