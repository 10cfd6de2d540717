"""An update counts once, however often it is sent."""

import sqlite3
import subprocess
import sys

import pandas as pd
import pytest

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.store.reader import StoredGraph
from tests.support import graphs
from tests.support.runs import command, mistake, predicted, train


def edge(weight):
    return pd.DataFrame({"src": ["a"], "dst": ["b"], "weight": [weight]})


def weight_in(graph):
    return next(StoredGraph(Location(graph)).scan("edges", ["weight"]))["weight"][0].as_py()


@pytest.fixture
def summed(tmp_path):
    return graphs.Tables(graphs.five().nodes, edge(1)).store(tmp_path / "graph", merge="sum").path


def test_equal_tables_add_up_under_two_keys_and_are_refused_without(summed, tmp_path):
    dist_gnn.update(summed, edges=edge(5), key="monday")
    with mistake("--key", "version 2"):
        dist_gnn.update(summed, edges=edge(5))
    edge(5).to_csv(tmp_path / "edges.csv", index=False)
    assert command("update", summed, "--edges", tmp_path / "edges.csv", "--key", "tuesday").returncode == 0
    assert weight_in(summed) == 11


@pytest.mark.parametrize("compact", [False, True])
def test_a_late_retry_is_skipped_with_its_key_and_refused_without(summed, compact, caplog):
    dist_gnn.update(summed, edges=edge(5), key="A")
    dist_gnn.update(summed, edges=edge(2))
    version = dist_gnn.update(summed, edges=edge(3), compact=compact)["version"]
    retried = dist_gnn.update(summed, edges=edge(5), key="A")
    assert (retried["version"], retried["made_version"]) == (version, 2)
    assert "'A' made version 2" in caplog.text
    with mistake("--key", "version 3"):
        dist_gnn.update(summed, edges=edge(2))
    assert weight_in(summed) == 11


def test_a_key_is_refused_with_any_other_rows_than_it_had(summed, tmp_path):
    rows = pd.concat([edge(5), edge(2).assign(dst="c")])
    dist_gnn.update(summed, edges=rows, key="A")
    for other in ({"edges": rows[:1]}, {"edges": rows, "remove_nodes": {"id": ["e"]}}):
        with mistake("'A'", "version 2", "another --key"):
            dist_gnn.update(summed, **other, key="A")
    with mistake("positive"):
        dist_gnn.update(summed, edges=edge(-1), key="A")
    for retry in (rows[::-1], tmp_path / "archived.csv"):
        assert dist_gnn.update(summed, edges=retry, key="A")["version"] == 2


@pytest.mark.parametrize("columns", ["buyer, item", "buyer, item, total, day"])
def test_a_whole_table_without_a_key_is_refused_and_its_new_rows_are_taken(columns, tmp_path):
    database, graph = sqlite3.connect(tmp_path / "shop.sqlite"), tmp_path / "graph"

    def sell(numbers):
        rows = pd.DataFrame({"n": numbers})
        rows = rows.assign(buyer=rows.n % 7, item=rows.n % 11, total=rows.n / 2, day=rows.n // 10)
        rows.to_sql("sales", database, if_exists="append")

    def schema(where, **described):
        own = {"sql": f"SELECT {columns} FROM sales WHERE {where}", **described}
        return {"database": str(tmp_path / "shop.sqlite"), "nodes": {"sale": own}}

    sell(range(30))
    links, time = {"buyer": "user", "item": "item"}, "day" if "day" in columns else None
    whole = schema("true", id="@row", links=links, time=time)
    dist_gnn.partition(schema=whole | {"nodes": whole["nodes"] | {"user": {}, "item": {}}}, out=graph)
    sell(range(30, 70))
    for where in ("true", "n >= 8 ORDER BY n DESC"):
        with mistake("only the new rows", "sale"):
            dist_gnn.update(graph, schema=schema(where), key="tuesday")
    assert dist_gnn.update(graph, schema=schema("n >= 30"), key="tuesday")["nodes"] == 70 + 7 + 11


def test_a_whole_table_of_summed_edges_is_refused(summed):
    with mistake("only the new rows"):
        dist_gnn.update(summed, schema={"edges": {"edge": {"table": pd.concat([edge(0.5), edge(0.5)])}}})
    dist_gnn.update(summed, schema={"edges": {"edge": {"table": edge(5)}}})
    assert weight_in(summed) == 6


def test_a_copy_is_known_in_any_order_of_rows(summed):
    rows = pd.concat([edge(5), edge(2).assign(dst="c")])
    dist_gnn.update(summed, edges=rows)
    with mistake("--key"):
        dist_gnn.update(summed, edges=rows[::-1])


def test_a_copy_that_changes_nothing_is_skipped_only_if_it_is_of_the_last_update(summed):
    weights = [7, 7, 8, 7]
    versions = [dist_gnn.update(summed, edges=edge(w), remove_edges=edge(w))["version"] for w in weights]
    assert (versions, weight_in(summed)) == ([2, 2, 3, 4], 7)


def test_the_retry_of_a_compaction_that_was_killed_after_its_commit_erases(five, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_GNN_SCRATCH", str(tmp_path / "scratch"))
    nodes = five.nodes.replace({"id": {"c": "forget-me"}})
    graph = graphs.Tables(nodes, five.edges.replace("c", "forget-me")).store(tmp_path / "graph").path
    train(graph, tmp_path / "run")
    predicted(tmp_path / "run", tmp_path / "out.parquet", ids=["a"])
    dist_gnn.update(graph, remove_nodes=pd.DataFrame({"id": ["forget-me"]}))

    def holding_it(folder):
        return [path for path in folder.rglob("*") if path.is_file() and b"forget-me" in path.read_bytes()]

    code = (
        "import os, sys, dist_gnn\n"
        "sys.addaudithook(lambda event, args: event == 'os.remove' and str(args[0]).endswith('.parquet')"
        " and os.kill(os.getpid(), 9))\n"
        "dist_gnn.update(sys.argv[1], compact=True)"
    )
    assert subprocess.run([sys.executable, "-c", code, graph]).returncode == -9
    assert dist_gnn.inspect(graph)["version"] == 3
    assert holding_it(graph)
    assert dist_gnn.update(graph, compact=True)["version"] == 3
    assert not holding_it(graph)
    assert not holding_it(tmp_path / "scratch")
