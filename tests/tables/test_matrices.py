"""A matrix of features beside a table of ids."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import dist_gnn
from dist_gnn.cli.main import app
from dist_gnn.tables.beside import Beside
from dist_gnn.tables.source import Table
from tests.support import stored

IDS = [f"n{number * 7 % 30}" for number in range(30)]
X = np.arange(30 * 6, dtype=np.float32).reshape(30, 6)
NODES = pd.DataFrame({"id": IDS, "label": np.arange(30) % 2, "age": np.arange(30) + 0.5})
EDGES = pd.DataFrame({"src": IDS[:-1], "dst": IDS[1:]})


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.setattr("dist_gnn.tables.formats.matrices.BATCH_BYTES", 8 * 6 * 4)
    monkeypatch.chdir(tmp_path)
    NODES.to_csv("ids.csv", index=False)
    EDGES.to_csv("edges.csv", index=False)
    np.save("x.npy", X)


def features_of(graph):
    return np.stack(stored.nodes(Path(graph)).loc[IDS].x_features)


def test_flags_python_and_a_schema_give_the_same_graph_as_a_column_of_lists(tmp_path, monkeypatch):
    flags = ["--nodes", "ids.csv", "--edges", "edges.csv", "--features", "x.npy", "--out", "flags"]
    get_command(app).main(["partition", *flags], standalone_mode=False)
    dist_gnn.partition(NODES, EDGES, "array", features=np.load("x.npy", mmap_mode="r"))
    dist_gnn.partition(NODES.assign(features=list(X)), EDGES, "lists")
    (tmp_path / "graph.yaml").write_text(
        "nodes: {node: {table: ids.csv, features: x.npy}}\nedges: {edge: {table: edges.csv}}"
    )
    monkeypatch.chdir(tmp_path.parent)  # the schema's paths are relative to the schema
    dist_gnn.partition(schema=tmp_path / "graph.yaml", out=tmp_path / "schema")
    for name in ("flags", "array", "schema", "lists"):
        assert (features_of(tmp_path / name) == X).all()


def test_other_columns_and_the_edges_matrix_come_along(tmp_path):
    np.save("e.npy", X[:-1, :2])
    dist_gnn.partition(
        "ids.csv", "edges.csv", "graph", features="x.npy,age", edge_features=tmp_path / "e.npy"
    )
    assert list(stored.nodes(Path("graph")).loc[IDS].x_age) == list(NODES.age)
    assert (features_of("graph") == X).all()
    assert {tuple(row) for row in stored.table(Path("graph"), "edges").x_features} == set(
        map(tuple, X[:-1, :2])
    )


def test_an_updates_schema_takes_a_matrix():
    dist_gnn.partition("ids.csv", "edges.csv", "graph", features="x.npy")
    np.save("later.npy", -X)
    dist_gnn.update("graph", schema={"nodes": {"node": {"table": "ids.csv", "features": "later.npy"}}})
    dist_gnn.update("graph", compact=True)
    assert (features_of("graph") == -X).all()


@pytest.mark.parametrize("matrix", [X, np.asfortranarray(X), X.astype(">f8"), X.astype(np.int16), X[:, 0]])
def test_rows_stay_together_over_files_tasks_and_batches(tmp_path, matrix):
    (tmp_path / "ids").mkdir()
    NODES[:9].to_csv("ids/a.csv", index=False)
    NODES[9:].to_parquet("ids/b.parquet", row_group_size=5, index=False)
    np.save("x.npy", matrix)
    tables = Table(Beside("ids", "x.npy"), "", {"id": ""}).subtables(["features"], 7)
    chunks = [chunk.columns for table in tables for chunk in table.chunks(["features"])]
    assert len(tables) > 2 and (len(chunks) > len(tables) or matrix.ndim == 1)
    assert [key for chunk in chunks for key in chunk["id"].to_pylist()] == IDS
    assert [row for chunk in chunks for row in chunk["features"].to_pylist()] == matrix.reshape(
        30, -1
    ).tolist()


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (X[:-1], r"x.npy has 29 rows, but ids.csv has 30"),
        (X.astype(object), "values of type object"),
        (X.reshape(30, 2, 3), r"the shape \(30, 2, 3\)"),
        (np.where(X == 13, np.nan, X), r"x.npy, row 3 \(id 'n14'\)"),
    ],
)
def test_a_bad_matrix_is_refused(matrix, message):
    np.save("x.npy", matrix)
    with pytest.raises(dist_gnn.UserError, match=message):
        dist_gnn.partition("ids.csv", "edges.csv", "graph", features="x.npy")


def test_a_matrix_in_the_wrong_place_is_refused(tmp_path):
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-4])
    for nodes, features, message in [
        ("ids.csv", "short.npy", "too short"),
        ("ids.csv", "none.npy", "does not exist"),
        ("ids.csv", "x.npy,short.npy", "one matrix"),
        ("x.npy", None, "as --features"),
        (NODES.assign(features=1), "x.npy", "has a column 'features'"),
    ]:
        with pytest.raises(dist_gnn.UserError, match=message):
            dist_gnn.partition(nodes, "edges.csv", "graph", features=features)


def test_a_databases_table_needs_an_order():
    with closing(sqlite3.connect("shop.sqlite")) as database:
        NODES.to_sql("users", database, index=False)

    def partition(**table):
        nodes = {"node": {"features": "x.npy", **table}}
        schema = {"database": "shop.sqlite", "nodes": nodes, "edges": {"edge": {"table": EDGES}}}
        dist_gnn.partition(schema=schema, out="graph")

    with pytest.raises(dist_gnn.UserError, match="no order of rows"):
        partition(table="users")
    partition(sql="SELECT * FROM users ORDER BY age DESC")
    assert (features_of("graph") == X[::-1]).all()
