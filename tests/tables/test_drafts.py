"""A draft leaves out the columns that hold the future, and trusts what a database declares."""

import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest
import yaml

import dist_gnn
from tests.support import servers

START = pd.Timestamp("2023-01-01")
PASSWORD = "open-sesame"


def drafted(source, folder):
    """The draft's nodes, and its text."""
    dist_gnn.schema(str(source), folder / "graph.yaml")
    text = (folder / "graph.yaml").read_text()
    return yaml.safe_load(text)["nodes"], text


def partitioned(folder):
    """The number of nodes of each type, and of links of each relation."""
    summary = dist_gnn.partition(schema=folder / "graph.yaml", out=folder / "graph")
    counts = {row["type"]: row["nodes"] for row in summary["types"]}
    return counts | {row["relation"]: row["edges"] // 2 for row in summary["relations"]}


def as_sqlite(file, **tables):
    with closing(sqlite3.connect(file)) as connection:
        for name, rows in tables.items():
            rows.to_sql(name, connection, index=False)
    return file


def shop(count=300):
    """A customer's plan, age and discount do tell how much they buy, but were known from the start."""
    random = np.random.default_rng(0)
    plan, age = random.integers(3, size=count), random.integers(18, 80, count)
    buyers = np.arange(count).repeat(1 + random.poisson(1 + 6 * plan + age / 20))
    leaves = random.integers(100, 700, count)
    orders = pd.DataFrame({"order_id": range(len(buyers)), "customer_id": buyers})
    orders["ordered_at"] = START + pd.to_timedelta(random.integers(leaves[buyers]), "D")
    lines = pd.DataFrame({"order_id": orders.order_id.repeat(random.integers(1, 4, len(orders)))})
    lines["quantity"], lines["price"] = random.integers(1, 9, len(lines)), random.lognormal(size=len(lines))
    orders["total"] = (lines.quantity * lines.price).groupby(lines.order_id).sum().round(2)
    own = orders.groupby("customer_id")
    idle = (orders.ordered_at.max() - own.ordered_at.max()).dt.days
    honest = {
        "age": age,
        "plan": np.array(["free", "plus", "pro"])[plan],
        "discount": 5 * plan,
        "is_business": plan == 2,
        "marital_status": random.choice(["single", "married"], count),
    }
    leaking = {
        "is_churned": idle > 300,
        "segment": np.select([idle > 450, idle > 200], ["lost", "cold"], "warm"),
        "days_idle": idle,
        "n_orders": own.size(),
        "visits": own.size(),
        "total_spent": own.total.sum() * random.uniform(0.8, 1, count),  # less some refunds
        "units": lines.groupby(lines.order_id.map(orders.customer_id).to_numpy()).quantity.sum(),
    }
    customers = pd.DataFrame({"customer_id": range(count), "password": "secret"} | honest | leaking)
    return {"customers": customers, "orders": orders, "lines": lines}, list(leaking)


@pytest.mark.parametrize("kind", ["sqlite", "csv"])
def test_columns_that_hold_the_future_are_left_out_and_honest_ones_are_kept(kind, tmp_path):
    tables, leaking = shop()
    source = tmp_path / "shop"
    if kind == "sqlite":
        as_sqlite(source, **tables)
    else:
        source.mkdir()
        for name, rows in tables.items():
            rows.to_csv(source / f"{name}.csv", index=False)
    nodes, text = drafted(source, tmp_path)
    assert nodes["customers"]["exclude"] == ["password", *leaking]
    assert "exclude" not in nodes["orders"]  # an order's total came with its lines
    reasons = dict(line.strip("- ").split("  # guess: ") for line in text.splitlines() if "  - " in line)
    assert "the last time of orders" in reasons["is_churned"]
    assert "the count of orders" in reasons["n_orders"]
    assert "the sum of lines.quantity" in reasons["units"]


def test_a_year_of_birth_is_kept_though_it_follows_the_end_of_a_career(tmp_path):
    random = np.random.default_rng(0)
    born, length = random.integers(1850, 2000, 200), random.integers(1, 15, 200)
    first = born + random.integers(19, 27, 200)
    players = pd.DataFrame({"player_id": range(200), "cohort": born, "retired": first + length - 1})
    seasons = pd.DataFrame(
        [(player, first[player] + year) for player in range(200) for year in range(length[player])],
        columns=["player_id", "year"],
    )
    nodes, _ = drafted(as_sqlite(tmp_path / "league.db", players=players, seasons=seasons), tmp_path)
    assert nodes["players"]["exclude"] == ["retired"]


def test_the_time_is_the_events_own(tmp_path):
    days = START + pd.to_timedelta(np.arange(40), "D")
    sales = pd.DataFrame({"sale_id": range(40), "shop_id": np.arange(40) % 4, "_loaded_at": days[0]})
    sales = sales.assign(delivered_at=days.shift(3, "D"), date_of_sale=days.strftime("%Y%m%d").astype(int))
    shops = pd.DataFrame({"shop_id": range(4), "synced_at": days[-1]})
    nodes, _ = drafted(as_sqlite(tmp_path / "shop.db", shops=shops, sales=sales), tmp_path)
    assert (nodes["sales"]["time"], nodes["sales"]["dates"]) == ("date_of_sale", ["date_of_sale"])
    assert nodes["sales"]["exclude"] == ["_loaded_at", "delivered_at"]
    assert "time" not in nodes["shops"]


@pytest.fixture(scope="module")
def server():
    with servers.postgresql_server(PASSWORD) as url:
        yield url


@pytest.fixture
def postgresql(server, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    with psycopg.connect(server) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return server


def execute(library, address, script):
    with closing(library.connect(str(address))) as connection:
        for statement in script.split(";"):
            connection.execute(statement)
        connection.commit()
    return address


DECLARED = """
CREATE TABLE people (number INT PRIMARY KEY, email TEXT UNIQUE);
CREATE TABLE shops (shop_id INT PRIMARY KEY);
CREATE TABLE "or,d/ers" (
    id INT PRIMARY KEY, buyer INT REFERENCES people (number), gift_for TEXT REFERENCES people (email),
    shop_id INT, quantity INT
);
CREATE VIEW large AS SELECT * FROM "or,d/ers" WHERE quantity > 1;
INSERT INTO people VALUES (1, 'a@x'), (2, 'b@x');
INSERT INTO shops VALUES (1), (2);
INSERT INTO "or,d/ers" VALUES (1, 1, 'b@x', 1, 1), (2, 1, NULL, 2, 2), (3, 2, 'b@x', 2, 2)
"""


@pytest.mark.parametrize("kind", ["sqlite", "duckdb", pytest.param("postgresql", marks=pytest.mark.server)])
def test_declared_keys_are_followed_a_missing_one_is_guessed_and_views_are_named(kind, request, tmp_path):
    address = request.getfixturevalue(kind) if kind == "postgresql" else tmp_path / "shop.db"
    execute({"sqlite": sqlite3, "duckdb": duckdb, "postgresql": psycopg}[kind], address, DECLARED)
    _, text = drafted(address, tmp_path)
    assert "# Left out 'large': it is a view" in text
    assert partitioned(tmp_path) == {"people": 2, "shops": 2, "or,d/ers": 3} | {
        "or,d/ers.buyer": 3,
        "or,d/ers.gift_for_number": 2,
        "or,d/ers.shop_id": 3,
    }


def test_sqlites_own_join_decides_which_keys_match_and_a_broken_view_stops_nothing(tmp_path):
    script = """
    CREATE TABLE people (name TEXT COLLATE NOCASE PRIMARY KEY);
    CREATE TABLE visits (id INT PRIMARY KEY, person TEXT REFERENCES people);
    CREATE VIEW broken AS SELECT * FROM gone;
    INSERT INTO people VALUES ('Ann'), ('Bo');
    INSERT INTO visits VALUES (1, 'ann'), (2, 'ANN'), (3, 'Bo')
    """
    _, text = drafted(execute(sqlite3, tmp_path / "shop.db", script), tmp_path)
    assert "# Left out 'broken'" in text
    assert partitioned(tmp_path) == {"people": 2, "visits": 3, "visits.person": 3}


@pytest.mark.server
def test_postgresqls_partitions_and_own_types_are_read_as_the_database_means_them(postgresql, tmp_path):
    script = """
    CREATE TABLE people (code char(5) PRIMARY KEY);
    CREATE TABLE payments (id INT, payer varchar, amount money, paid_at timestamp) PARTITION BY RANGE (id);
    CREATE TABLE early PARTITION OF payments FOR VALUES FROM (0) TO (3);
    CREATE TABLE late PARTITION OF payments FOR VALUES FROM (3) TO (9);
    ALTER TABLE early ADD PRIMARY KEY (id), ADD FOREIGN KEY (payer) REFERENCES people;
    ALTER TABLE late ADD PRIMARY KEY (id), ADD FOREIGN KEY (payer) REFERENCES people;
    CREATE MATERIALIZED VIEW unfilled AS SELECT * FROM payments WITH NO DATA;
    INSERT INTO people VALUES ('ann'), ('bo');
    INSERT INTO payments VALUES (1, 'ann', 1234.5, '2024-01-02'), (2, 'bo', -0.25, '2024-01-03'),
        (3, 'ann', 2, '2024-01-04'), (4, 'bo', 64, 'infinity'), (5, 'bo', NULL, '2024-02-01')
    """
    _, text = drafted(execute(psycopg, postgresql, script), tmp_path)
    assert "# Left out 'unfilled'" in text
    assert PASSWORD not in text
    assert partitioned(tmp_path) == {"people": 2, "payments": 5, "payments.payer": 5}
    query = "PREDICT SUM(payments.amount, 0, 7, days) FOR EACH people"
    dist_gnn.labels(tmp_path / "graph", query, tmp_path / "labels.parquet", at=["2024-01-01"])
    found = pd.read_parquet(tmp_path / "labels.parquet")
    assert dict(zip(found.id, found.label, strict=True)) == {"ann": 1236.5, "bo": -0.25}


def test_every_file_of_a_folder_is_used_or_named(tmp_path):
    files = {
        "films.csv": "film_id,genres\n1,Comedy|Drama|War\n2,Drama\n",
        "users.json": '[{"user_id": 1}, {"user_id": 2}]',
        "views.2023.csv": "user_id,film_id,stars\n1,1,5\n",
        "views.2024.csv": "user_id,film_id,stars\n2,1,3\n2,2,4\n",
        "notes.docx": "",
    }
    (tmp_path / "export").mkdir()
    for name, content in files.items():
        (tmp_path / "export" / name).write_text(content)
    _, text = drafted(tmp_path / "export", tmp_path)
    assert "# Left out 'notes.docx'" in text
    assert partitioned(tmp_path) == {
        "films": 2,
        "users": 2,
        "views": 3,
        "views.user_id": 3,
        "views.film_id": 3,
    }
