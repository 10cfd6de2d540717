"""`predict --table` writes to a database in one transaction, and replaces only its own tables."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import dist_gnn
from dist_gnn.cli.main import app
from tests.support import servers
from tests.support.runs import matrix, mistake, predicted, train

PASSWORD = "open-sesame"
IDS = [
    "plain",
    "o'clock",
    'say "hi"',
    "tab\there",
    "back\\slash",
    "line\nbreak",
    "\\N",
    "é😀",
    "a,b",
    "100%s",
]
CLASSES = ['a "b"); --', "it's 100%?"]


@dataclass(frozen=True)
class Database:
    kind: str
    address: str

    def run(self, *statements):
        """The rows of the last statement."""
        library = {"sqlite": sqlite3, "duckdb": duckdb, "postgresql": psycopg}[self.kind]
        with closing(library.connect(self.address)) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            names = [column[0] for column in cursor.description or ()]
            rows = pd.DataFrame(cursor.fetchall(), columns=names) if names else None
            connection.commit()
        return rows

    def rows(self, table):
        return self.run('SELECT * FROM "{}"'.format(table.replace('"', '""')))


@pytest.fixture(scope="module")
def postgresql():
    with servers.postgresql_server(PASSWORD) as url:
        yield url


@pytest.fixture(params=["sqlite", "duckdb", pytest.param("postgresql", marks=pytest.mark.server)])
def database(request, tmp_path):
    if request.param != "postgresql":
        return Database(request.param, str(tmp_path / f"shop.{request.param}"))
    server = Database("postgresql", request.getfixturevalue("postgresql"))
    server.run("DROP SCHEMA public CASCADE", "CREATE SCHEMA public")
    return server


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    nodes = pd.DataFrame({"id": IDS, "x": np.arange(10.0), "label": CLASSES * 5, "split": "train"})
    dist_gnn.partition(nodes, pd.DataFrame({"src": IDS[1:], "dst": IDS[:-1]}), folder / "graph")
    train(folder / "graph", folder / "run", {"train.epochs": 1})
    return folder / "run"


def some(count):
    return pd.DataFrame({"id": IDS[:count]})


def test_awkward_names_and_values_arrive_as_they_are(database, run, tmp_path):
    expected = predicted(run, tmp_path / "out.parquet").set_index("id").loc[IDS]
    database.run("CREATE TABLE kept (n INT)", "INSERT INTO kept VALUES (1)")
    for table in ["select", 'x"; DROP TABLE kept; --', "Ünï 100%s ?", "no.schema", "a (/* b */"]:
        for _ in range(2):  # the second time, it must know the table as its own
            assert dist_gnn.predict(run, database.address, table=table) == len(IDS)
        found = database.rows(table)
        assert sorted(found.id) == sorted(IDS)
        found = found.set_index("id").loc[IDS]
        assert list(found.label) == list(expected.label)
        scores = matrix(expected.reset_index(), IDS)
        assert_allclose(found[[f"score_{name}" for name in CLASSES]], scores, rtol=1e-6)
        listed = map(json.loads, found.scores) if database.kind == "sqlite" else found.scores
        assert_allclose(list(listed), scores, rtol=1e-6)
        assert found.model.nunique() == found.graph_version.nunique() == 1
        assert "time" not in found
    assert len(database.rows("kept")) == 1


def test_a_table_that_dist_gnn_did_not_write_is_never_replaced(database, run):
    dist_gnn.predict(run, database.address, table="scores")
    database.run("CREATE TABLE copied AS SELECT * FROM scores", "CREATE VIEW seen AS SELECT * FROM copied")
    schema = {"postgresql": ["public.copied"], "duckdb": ["main.copied"], "sqlite": []}[database.kind]
    for table in ["copied", "COPIED", "seen", *schema]:
        with mistake("did not write", "--table"):
            dist_gnn.predict(run, database.address, table=table, ids=some(2))
    database.run("DROP TABLE scores", "CREATE TABLE scores AS SELECT * FROM copied")
    with mistake("did not write"):
        dist_gnn.predict(run, database.address, table="scores", ids=some(2))
    assert len(database.rows("copied")) == len(database.rows("scores")) == len(IDS)


def test_tables_with_like_names_are_kept_apart(database, run):
    names = ["top_1_0", "top_10", "top 10", "top-10"]
    for count, table in enumerate(names, 1):
        dist_gnn.predict(run, database.address, table=table, ids=some(count))
    assert [len(database.rows(table)) for table in names] == [1, 2, 3, 4]


def test_writing_again_keeps_views_and_takes_new_columns(database, run):
    dist_gnn.predict(run, database.address, table="scores")
    database.run("CREATE VIEW seen AS SELECT id FROM scores")
    dist_gnn.predict(run, database.address, table="scores", ids=some(3))
    assert sorted(database.rows("seen").id) == sorted(IDS[:3])
    database.run("DROP VIEW seen")
    dist_gnn.predict(run, database.address, table="scores", ids=some(2), embeddings=True)
    assert list(database.rows("scores").embedding.notna()) == [True, True]


def test_a_failure_leaves_the_old_table(database, run):
    dist_gnn.predict(run, database.address, table="scores", ids=some(1))
    before = database.rows("scores")
    with mistake("nobody"):
        dist_gnn.predict(run, database.address, table="scores", ids=pd.DataFrame({"id": ["nobody"]}))
    database.run("CREATE UNIQUE INDEX one_each ON scores (model)")  # fails the second row, after the DELETE
    with pytest.raises(dist_gnn.UserError, match=r"(?i)unique|duplicate") as caught:
        dist_gnn.predict(run, database.address, table="scores")
    assert PASSWORD not in str(caught.value)
    pd.testing.assert_frame_equal(database.rows("scores"), before)


def test_a_draft_leaves_out_the_predictions(database, run, tmp_path):
    database.run(
        "CREATE TABLE people (id TEXT PRIMARY KEY)",
        "CREATE TABLE visits (id INT PRIMARY KEY, person TEXT REFERENCES people (id))",
        "INSERT INTO people VALUES ('plain')",
        "INSERT INTO visits VALUES (1, 'plain')",
    )
    dist_gnn.predict(run, database.address, table="scores")
    assert dist_gnn.schema(database.address, tmp_path / "graph.yaml")["left_out"] == ["scores"]


def test_a_file_is_not_mistaken_for_a_database_nor_a_database_for_a_file(run, tmp_path):
    (tmp_path / "notes.db").write_text("my notes")
    with mistake("neither a SQLite nor a DuckDB file"):
        dist_gnn.predict(run, tmp_path / "notes.db", table="scores")
    with mistake("--table"):
        dist_gnn.predict(run, tmp_path / "notes.db")
    assert (tmp_path / "notes.db").read_text() == "my notes"
    for table in ("", "é" * 32):
        with mistake("1 to 63 bytes"):
            dist_gnn.predict(run, tmp_path / "new.db", table=table)
    with mistake("--table", "out.parquet"):
        dist_gnn.predict(run, tmp_path / "out.parquet", table="scores")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.db"]


@pytest.mark.server
def test_a_table_goes_into_the_schema_that_its_name_begins_with(postgresql, run):
    server = Database("postgresql", postgresql)
    server.run('CREATE SCHEMA "My Models"')
    for count in (3, 2):
        dist_gnn.predict(run, postgresql, table="My Models.churn", ids=some(count))
    assert len(server.run('SELECT * FROM "My Models".churn')) == 2


@pytest.mark.server
def test_no_password_is_stored_or_printed(postgresql, run, caplog):
    caplog.set_level("DEBUG", "dist_gnn")
    server = Database("postgresql", postgresql)
    server.run("CREATE TABLE theirs (n INT)")
    in_query = f"{postgresql.replace(':' + PASSWORD, '')}?password={PASSWORD}"
    wrong = postgresql.replace(PASSWORD, f"{PASSWORD}%@/x")
    for url, words, succeeds in [
        (postgresql, ["--table", "mine"], True),
        (in_query, ["--table", "mine"], True),
        (postgresql, ["--table", "theirs"], False),
        (postgresql, [], False),
        (wrong, ["--table", "mine"], False),
        (postgresql.replace("postgresql:", "postgre:"), ["--table", "mine"], False),
    ]:
        result = CliRunner().invoke(app, ["predict", str(run), "--out", url, "--workers", "0", *words])
        assert (result.exit_code == 0) == succeeds, (result.output, result.exception)
        assert PASSWORD not in f"{result.output} {result.exception} {caplog.text}"
    assert PASSWORD not in server.rows("mine").to_csv()
    assert not any(PASSWORD.encode() in file.read_bytes() for file in run.parent.rglob("*") if file.is_file())
