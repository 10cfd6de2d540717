"""Databases, lakes and JSON Lines give the graph that files give."""

import gzip
import json
import re
import shutil
import sqlite3
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import deltalake
import duckdb
import numpy as np
import pandas as pd
import psycopg
import pyarrow as pa
import pytest
import yaml
from numpy.testing import assert_allclose
from pyiceberg.catalog.sql import SqlCatalog

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.tables.formats.python_values import as_array
from dist_gnn.tables.source import Table
from tests.support import servers
from tests.support.history import content
from tests.support.processes import until
from tests.support.runs import matrix, mistake, predicted, train

PASSWORD = "open-sesame"
ACCOUNTS = pd.DataFrame({"tenant": ["a", "a", 'b"'], "account": [1, 2, 1], "seats": [1.5, 2.0, None]})
TICKETS = pd.DataFrame(
    {
        "id": range(4),
        "tenant": ["a", 'b"', "a", None],
        "account": [2, 1, 1, 1],
        "tags": [["x", "y z"], [], ["x"], None],
    }
)


def help_desk(accounts, tickets, **others):
    links = {"tenant,account": "account", "tags": "tag"}
    nodes = {
        "account": accounts | {"id": ["tenant", "account"]},
        "ticket": tickets | {"links": links},
        "tag": {},
    }
    return {"nodes": nodes} | others


def graph_of(path, schema):
    dist_gnn.partition(schema=schema, out=path, overwrite=True)
    return content(path)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return graph_of(tmp_path_factory.mktemp("desk"), help_desk({"table": ACCOUNTS}, {"table": TICKETS}))


@pytest.fixture(scope="module")
def postgresql():
    with servers.postgresql_server(PASSWORD) as url:
        yield url


def test_keys_of_several_columns_and_lists_of_keys_make_edges(tmp_path):
    summary = dist_gnn.partition(
        schema=help_desk({"table": ACCOUNTS}, {"table": TICKETS[:2]}), out=tmp_path / "graph"
    )
    assert {row["relation"]: row["edges"] for row in summary["relations"]} == {
        "ticket.tags": 4,
        "ticket.tenant,account": 4,
    }
    assert {row["type"]: row["features"] for row in summary["types"]} == {
        "account": 1,
        "tag": 0,
        "ticket": 0,
    }
    ACCOUNTS[["tenant", "account"]].assign(label=[0, 1, 0], split="train").to_csv(
        tmp_path / "labels.csv", index=False
    )
    train(tmp_path / "graph", tmp_path / "run", {"target": "account", "labels": tmp_path / "labels.csv"})
    rows = json.loads(TICKETS[2:].to_json(orient="records"))
    asked = dist_gnn.load(tmp_path / "run").predict(
        {"ticket": rows}, ids=[{"tenant": "a", "account": 1}, {"tenant": 'b"', "account": "1"}]
    )
    assert list(map(json.loads, asked.id)) == [["a", 1], ['b"', 1]]
    dist_gnn.update(tmp_path / "graph", nodes={"ticket": TICKETS[2:]})
    assert content(tmp_path / "graph") == graph_of(
        tmp_path / "whole", help_desk({"table": ACCOUNTS}, {"table": TICKETS})
    )
    stored = predicted(tmp_path / "run", tmp_path / "out.parquet")
    assert_allclose(np.stack(asked.scores), matrix(stored, asked.id), atol=1e-5)


def write(kind, path, rows):
    """A lake's table has had other rows before."""
    table = pa.Table.from_pandas(rows, preserve_index=False)
    if kind == "delta":
        for version in (table[:1], table):
            deltalake.write_deltalake(path, version, mode="overwrite")
        return path
    if kind == "iceberg":
        path.mkdir()
        iceberg_table = iceberg_catalog(path).create_table("shop.rows", table.schema)
        iceberg_table.append(table[:1])
        iceberg_table.overwrite(table)
        return iceberg_table.location().removeprefix("file://")
    path = path.with_suffix(f".{kind}")
    rows.to_csv(path, index=False) if kind == "csv" else rows.to_json(path, orient="records", lines=True)
    return path


@pytest.mark.parametrize("kind", ["csv", "jsonl", "jsonl.gz", "delta", "iceberg"])
def test_every_kind_of_file_gives_the_same_graph_and_the_same_update(kind, expected, tmp_path):
    accounts, tickets = (
        write(kind, tmp_path / name, rows) for name, rows in {"a": ACCOUNTS, "t": TICKETS}.items()
    )
    assert graph_of(tmp_path / "graph", help_desk({"table": accounts}, {"table": tickets})) == expected
    graph_of(tmp_path / "graph", help_desk({"table": accounts}, {"table": TICKETS[:1]}))
    dist_gnn.update(tmp_path / "graph", nodes={"ticket": tickets})
    assert content(tmp_path / "graph") == expected


def iceberg_catalog(folder, warehouse=None, **properties):
    catalog = SqlCatalog(
        "lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=warehouse or folder.as_uri(), **properties
    )
    catalog.create_namespace("shop")
    return catalog


def numbers(start, stop):
    return pa.table({"n": range(start, stop)})


def rows_of(source):
    return [n for chunk in Table(source, "", {}).chunks(["n"]) for n in chunk.columns["n"].to_pylist()]


def test_an_iceberg_folder_is_refused_while_its_current_metadata_is_in_doubt(tmp_path):
    catalog = iceberg_catalog(tmp_path)
    folder = tmp_path / "shop/rows"
    table = catalog.create_table(
        "shop.rows", numbers(0, 1).schema, properties={"write.metadata.previous-versions-max": 1}
    )
    for start in range(3):
        table.append(numbers(start, start + 1))
    assert rows_of(folder) == [0, 1, 2]
    catalog.drop_table("shop.rows")
    table = catalog.create_table("shop.rows", numbers(0, 1).schema)
    table.append(numbers(10, 11))
    with mistake("two tables", "metadata_location"):
        rows_of(folder)
    assert rows_of(table.metadata_location) == [10]
    for start in range(11, 14):
        table.append(numbers(start, start + 1))
    assert rows_of(folder) == [10, 11, 12, 13]
    shutil.copy(table.metadata_location.removeprefix("file://"), folder / "metadata/00004-lost.metadata.json")
    with mistake("00004-lost", "commit fails"):
        rows_of(folder)


def test_an_iceberg_table_is_counted_without_reading_its_data_files(tmp_path):
    table = iceberg_catalog(tmp_path).create_table("shop.rows", numbers(0, 1).schema)
    table.append(numbers(0, 3))
    table.append(numbers(3, 7))
    table.delete("n == 5")
    for file in tmp_path.rglob("*.parquet"):
        file.unlink()
    assert Table(tmp_path / "shop/rows", "", {}).rows == 6


def test_an_iceberg_table_is_read_a_file_at_a_time(tmp_path):
    table = iceberg_catalog(tmp_path).create_table("shop.rows", numbers(0, 1).schema)
    for _ in range(6):
        table.append(numbers(0, 100_000))
    before = pa.total_allocated_bytes()
    for _ in Table(tmp_path / "shop/rows", "", {}).chunks(["n"]):
        time.sleep(0.02)  # for any thread that reads ahead
        assert pa.total_allocated_bytes() - before < 4 * 800_000


@pytest.mark.slow
@pytest.mark.parametrize("has_keys", [True, False])
def test_a_lake_is_read_with_the_keys_and_the_endpoint_of_its_uri(has_keys, s3, tmp_path, monkeypatch):
    endpoint = "http://" + re.search(r"endpoint_override=([^&]+)", s3(""))[1]
    options = {"endpoint": endpoint, "region": "us-east-1"}
    folder = f"lakes-{has_keys}"
    deltalake.write_deltalake(tmp_path / "delta", numbers(0, 3))
    for name in Location(tmp_path / "delta").files():
        Location(s3(f"{folder}/delta/{name}")).write((tmp_path / "delta" / name).read_bytes())
    catalog = iceberg_catalog(
        tmp_path, f"s3://bucket/{folder}", **{f"s3.{key}": value for key, value in options.items()}
    )
    catalog.create_table("shop.rows", numbers(0, 1).schema).append(numbers(0, 3))
    if has_keys:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for name in ("delta", "shop/rows"):
        assert rows_of(s3(f"{folder}/{name}").replace("://", "://test:hunter2@" if has_keys else "://")) == [
            0,
            1,
            2,
        ]


@pytest.mark.parametrize("kind", ["delta", pytest.param("postgresql", marks=pytest.mark.server)])
def test_rows_without_an_order_are_numbered_by_their_content(kind, request, tmp_path):
    def schema(source, **others):
        return {"nodes": {"visit": source | {"id": "@row", "links": {"page": "page"}}, "page": {}}} | others

    visits = pd.DataFrame({"page": ["a", "b", "c"], "at": pd.to_datetime([3, 1, 2], unit="D", utc=True)})
    expected = graph_of(tmp_path / "graph", schema({"table": visits}))
    if kind == "delta":
        source, others = {"table": tmp_path / "visits"}, {}
        for row in (1, 2, 0):
            deltalake.write_deltalake(
                source["table"], visits[row : row + 1].reset_index(drop=True), mode="append"
            )
    else:
        source, others = {"table": "visits"}, {"database": request.getfixturevalue(kind)}
        with psycopg.connect(others["database"]) as connection:
            connection.execute("CREATE TABLE visits (page TEXT, at TIMESTAMPTZ)")
            connection.cursor().executemany(
                "INSERT INTO visits VALUES (%s, %s)", visits.values[::-1].tolist()
            )
        windowed = {
            "sql": "SELECT page, max(at) OVER (PARTITION BY page ORDER BY at) AS at FROM visits; -- order by"
        }
        assert graph_of(tmp_path / "graph", schema(windowed, **others)) == expected
    assert graph_of(tmp_path / "graph", schema(source, **others)) == expected
    others["edges"] = {
        "next": {"table": pd.DataFrame({"src": [0], "dst": [1]}), "src": "visit", "dst": "visit"}
    }
    with mistake("no order", "edges.next"):
        graph_of(tmp_path / "graph", schema(source, **others))
    if kind == "postgresql":
        graph_of(tmp_path / "graph", schema({"sql": "SELECT * FROM visits ORDER BY at"}, **others))


@pytest.mark.parametrize(
    ("library", "sql"),
    [
        (sqlite3, "ATTACH 'made' AS other"),
        (sqlite3, "VACUUM INTO 'made'"),
        (duckdb, "ATTACH 'made' AS other"),
        (duckdb, "FROM enable_logging(storage = 'file', storage_path = 'made')"),
        (duckdb, "FROM query($$FROM enable_logging(storage = 'file', storage_path = 'made')$$)"),
        (duckdb, "FROM enable_profiling(format = 'json', save_location = 'made.json')"),
        (duckdb, "FROM read_duckdb('made')"),
    ],
)
def test_sql_makes_no_file(library, sql, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(library.connect("desk.db"), "?", False)
    with mistake("nodes.account.sql"):
        graph_of(tmp_path / "graph", help_desk({"sql": sql}, {"table": "tickets"}, database="desk.db"))
    assert not list(tmp_path.glob("made*"))


def test_a_backslash_that_starts_no_escape_stands_for_itself(tmp_path):
    cells = [r'["a\d"]', r'["\ud800", "\u00e9\ud83d\ude00"]', '["a\tb"]']
    nodes = tmp_path / "posts.csv"
    pd.DataFrame({"id": range(3), "tags": cells, "label": cells}).to_csv(nodes, index=False)
    graph_of(tmp_path / "graph", {"nodes": {"post": {"table": nodes, "links": {"tags": "tag"}}, "tag": {}}})
    items = [[r"a\d"], [r"\ud800", "é😀"], ["a\tb"]]
    stored = pd.concat(map(pd.read_parquet, tmp_path.rglob("nodes*.parquet")))
    assert {item for row in items for item in row} <= set(stored.id)
    assert sorted(map(list, stored.label.dropna())) == sorted(items)


@pytest.mark.parametrize("large", [2**53 + 1, 2**64])
def test_a_large_integer_among_fractions_is_a_number(large, tmp_path):
    (tmp_path / "n.jsonl").write_text(f'{{"n": 1.5}}\n{{"n": {large}}}\n')
    assert rows_of(tmp_path / "n.jsonl") == [1.5, float(large)]
    assert as_array([1.5, large], is_number=True).to_pylist() == [1.5, float(large)]


def test_a_line_of_json_is_refused_if_it_is_too_long_or_no_text(tmp_path):
    (tmp_path / "n.jsonl.gz").write_bytes(gzip.compress(b'{"n": 1}\n{"n": [' + b"0," * (32 << 20), 1))
    tracemalloc.start()
    try:
        with mistake("line 2 is over 16 MB"):
            rows_of(tmp_path / "n.jsonl.gz")
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()
    (tmp_path / "n.jsonl").write_text('{"n": "\\ud83d\\ude00"}\n{"n": "\\ud83d"}')
    with mistake("line 2", "surrogates"):
        rows_of(tmp_path / "n.jsonl")


def fill(connection, mark, lists):
    connection.execute('CREATE TABLE "the ""accounts" (tenant TEXT, account INT, seats NUMERIC)')
    connection.execute(
        f"CREATE TABLE tickets (id INT PRIMARY KEY, tenant TEXT, account INT, tags TEXT{'[]' * lists})"
    )
    tickets = TICKETS if lists else TICKETS.assign(tags=TICKETS.tags.map(json.dumps, na_action="ignore"))
    for name, rows in {'"the ""accounts"': ACCOUNTS, "tickets": tickets}.items():
        for row in json.loads(rows.to_json(orient="values")):
            connection.execute(f"INSERT INTO {name} VALUES ({', '.join([mark] * len(row))})", row)
    connection.commit()
    connection.close()


@pytest.mark.parametrize("kind", ["sqlite", "duckdb", pytest.param("postgresql", marks=pytest.mark.server)])
def test_a_database_gives_the_same_graph_and_is_never_written_to(kind, expected, request, tmp_path):
    database = request.getfixturevalue(kind) if kind == "postgresql" else str(tmp_path / "desk.db")
    library = {"sqlite": sqlite3, "duckdb": duckdb, "postgresql": psycopg}[kind]
    fill(library.connect(database), "%s" if kind == "postgresql" else "?", kind != "sqlite")
    accounts = {"table": 'the "accounts'}
    assert (
        graph_of(tmp_path / "graph", help_desk(accounts, {"table": "Tickets"}, database=database)) == expected
    )
    graph_of(
        tmp_path / "graph",
        help_desk(accounts, {"sql": "SELECT * FROM tickets WHERE id < 2"}, database=database),
    )
    with mistake("nodes.ticket.sql"):
        graph_of(
            tmp_path / "other",
            help_desk(accounts, {"sql": "DELETE FROM tickets RETURNING *"}, database=database),
        )
    with mistake("no table 'ticket'", "Did you mean 'tickets'?"):
        graph_of(tmp_path / "other", help_desk(accounts, {"table": "ticket"}, database=database))
    dist_gnn.update(
        tmp_path / "graph",
        schema={"database": database, "nodes": {"ticket": {"sql": "SELECT * FROM tickets WHERE id >= 2"}}},
    )
    assert content(tmp_path / "graph") == expected
    assert not any(PASSWORD.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.server
def test_all_tables_come_from_one_snapshot_and_no_error_shows_the_password(postgresql, tmp_path):
    with psycopg.connect(postgresql, autocommit=True) as writer:
        writer.execute("CREATE SCHEMA live; CREATE TABLE live.a (id INT); INSERT INTO live.a VALUES (1)")
        writer.execute("CREATE TABLE live.b (id INT, a INT); INSERT INTO live.b VALUES (1, 1)")
        writer.execute("SELECT pg_advisory_lock(1)")  # holds the reader up in its first table
        nodes = {
            "a": {"sql": "SELECT id FROM live.a, pg_advisory_lock(1)"},
            "b": {"table": "live.b", "links": {"a": "a"}},
        }
        with ThreadPoolExecutor() as pool:
            reading = pool.submit(
                dist_gnn.partition, schema={"database": postgresql, "nodes": nodes}, out=tmp_path / "graph"
            )
            until(lambda: writer.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
            writer.execute(
                "INSERT INTO live.a VALUES (2); INSERT INTO live.b VALUES (2, 2); SELECT "
                "pg_advisory_unlock(1)"
            )
            assert reading.result()["nodes"] == 2
        writer.execute("DROP SCHEMA live CASCADE")
    for url in (
        postgresql.replace(PASSWORD, "s3cret%@/x"),
        f"{postgresql.replace(':' + PASSWORD, '')}?password=s3cret",
    ):
        with pytest.raises(dist_gnn.UserError, match="PGPASSWORD") as caught:
            dist_gnn.schema(url, tmp_path / "graph.yaml")
        assert "s3cret" not in str(caught.value)


def test_sql_without_a_database_reads_files_beside_the_schema(expected, tmp_path):
    ACCOUNTS.to_parquet(tmp_path / "accounts.parquet")
    TICKETS.to_parquet(tmp_path / "tickets.parquet")
    schema = help_desk({"sql": "SELECT * FROM 'accounts.parquet'"}, {"table": "tickets.parquet"})
    (tmp_path / "desk.yaml").write_text(yaml.safe_dump(schema))
    assert graph_of(tmp_path / "graph", tmp_path / "desk.yaml") == expected


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with mistake("pip install 'dist-gnn[postgres]'"):
        dist_gnn.schema("postgresql://127.0.0.1/shop", tmp_path / "graph.yaml")


def test_each_value_of_a_relation_column_is_a_relation(tmp_path):
    nodes = pd.DataFrame({"id": range(6), "x": np.arange(6.0), "label": [0, 1] * 3, "split": "train"})
    edges = pd.DataFrame(
        {"src": [0, 1, 2, 3, 5], "dst": [1, 2, 3, 4, 0], "how": ["=", "likes", "=", "edge", "likes"]}
    )
    summary = dist_gnn.partition(nodes[:5], edges[:4], tmp_path / "graph", relation_column="how")
    assert {row["relation"]: row["edges"] for row in summary["relations"]} == {
        "=": 4,
        "likes": 2,
        "edge.edge": 2,
    }
    train(tmp_path / "graph", tmp_path / "run")
    asked = dist_gnn.load(tmp_path / "run").predict(nodes[5:], edges[4:].to_dict("records"))
    with mistake("row 1", "hates", "no relation"):
        dist_gnn.update(tmp_path / "graph", edges=edges[:1].assign(how="hates"))
    dist_gnn.update(tmp_path / "graph", nodes=nodes[5:], edges=edges[4:])
    dist_gnn.partition(nodes, edges, tmp_path / "whole", relation_column="how")
    assert content(tmp_path / "graph") == content(tmp_path / "whole")
    assert_allclose(
        np.stack(asked.scores), matrix(predicted(tmp_path / "run", tmp_path / "out.parquet"), [5]), atol=1e-5
    )


F1_KEYS = {"circuitId": "circuits", "constructorId": "constructors", "driverId": "drivers", "raceId": "races"}
F1 = [*F1_KEYS.values(), "results", "qualifying", "driver_standings", "constructor_standings"]


def load_f1(connection, mark, folder):
    for name in F1:
        rows = pd.read_csv(folder / f"{name}.csv", na_values=[r"\N"], keep_default_na=False).convert_dtypes()
        types = {"Int64": "BIGINT", "Float64": "NUMERIC"}
        columns = [
            f'"{column}" {"DATE" if column.endswith(("date", "dob")) else types.get(str(kind), "TEXT")}'
            + (" PRIMARY KEY" if not place else f" REFERENCES {F1_KEYS[column]}" if column in F1_KEYS else "")
            for place, (column, kind) in enumerate(rows.dtypes.items())
        ]
        connection.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
        values = json.loads(rows.to_json(orient="values"))
        connection.cursor().executemany(
            f"INSERT INTO {name} VALUES ({', '.join([mark] * len(columns))})", values
        )
    connection.commit()
    connection.close()


@pytest.fixture(scope="module")
def f1_from_files(datasets, tmp_path_factory):
    folder = tmp_path_factory.mktemp("f1")
    dist_gnn.schema(datasets / "f1", folder / "graph.yaml")
    return dist_gnn.partition(schema=folder / "graph.yaml", out=folder / "graph")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgresql", marks=pytest.mark.server)])
def test_f1_goes_from_a_database_to_a_model_with_no_edit(
    kind, datasets, f1_from_files, request, tmp_path, monkeypatch
):
    database = str(tmp_path / "f1.db")
    if kind == "postgresql":
        with psycopg.connect(request.getfixturevalue(kind), autocommit=True) as server:
            server.execute("CREATE DATABASE f1")
        database = request.getfixturevalue(kind).removesuffix("postgres") + "f1"
    load_f1(
        (sqlite3 if kind == "sqlite" else psycopg).connect(database),
        "?" if kind == "sqlite" else "%s",
        datasets / "f1",
    )
    dist_gnn.schema(database, tmp_path / "graph.yaml")
    assert PASSWORD not in (tmp_path / "graph.yaml").read_text()
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    summary = dist_gnn.partition(schema=tmp_path / "graph.yaml", out=tmp_path / "graph")
    assert summary == f1_from_files  # with the fingerprint
    query = "PREDICT COUNT(results.* WHERE results.statusId != 1, 0, 30, days) > 0 FOR EACH drivers"
    query += " WHERE COUNT(results.*, -365, 0, days) > 0"
    settings = {"query": query, "train.every": "300 days", "train.epochs": 1, "sampling.fanouts": [3, 1]}
    assert train(tmp_path / "graph", tmp_path / "run", settings)["classes"] == [False, True]
