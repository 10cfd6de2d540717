"""Two public shops go from a database's address to predictions in it, with no edit to the draft."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import psycopg
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support import servers
from tests.support.runs import predicted, train

pytestmark = pytest.mark.slow

PASSWORD = "open-sesame"


@dataclass(frozen=True)
class Question:
    query: str
    sql: str  # the id, time and label of each example, from a table `times` with the column `t`


def northwind_orders(start, stop):
    return (
        "FROM orders o JOIN order_details d USING (order_id) WHERE o.customer_id = c.customer_id"
        f" AND order_date > t + interval '{start}' AND order_date <= t + interval '{stop}'"
    )


def chinook_invoices(start, stop):
    """SQLite's months run over a short month's end, so the end of that month limits them."""

    def after(length):
        if "months" not in length:
            return f"datetime(t, '{length}')"
        last_day = f"date(t, 'start of month', '{length}', '+1 month', '-1 day')"
        return f"min(datetime(t, '{length}'), {last_day} || ' ' || time(t))"

    return (
        "FROM Invoice i JOIN InvoiceLine l USING (InvoiceId) WHERE i.CustomerId = c.CustomerId"
        f" AND InvoiceDate > {after(start)} AND InvoiceDate <= {after(stop)}"
    )


QUESTIONS = {
    "northwind": {
        "lapse": Question(
            "COUNT(orders.*, 0, 60, days) = 0 FOR EACH customers WHERE COUNT(orders.*, -90, 0, days) > 0",
            f"SELECT customer_id, t, NOT EXISTS (SELECT 1 {northwind_orders('0 days', '60 days')})"
            f" FROM customers c, times WHERE EXISTS (SELECT 1 {northwind_orders('-90 days', '0 days')})",
        ),
        "spend": Question(
            "SUM(order_details.quantity * order_details.unit_price, 0, 3, months) FOR EACH customers",
            "SELECT customer_id, t, (SELECT coalesce(sum(quantity * unit_price), 0)"
            f" {northwind_orders('0 days', '3 months')}) FROM customers c, times",
        ),
        "buy": Question(
            "LIST_DISTINCT(order_details.product_id, 0, 30, days) RANK TOP 5 FOR EACH customers",
            "SELECT customer_id, t, (SELECT json_agg(DISTINCT product_id)::text"
            f" {northwind_orders('0 days', '30 days')}) FROM customers c, times",
        ),
    },
    "chinook": {
        "lapse": Question(
            "COUNT(Invoice.*, 0, 180, days) = 0 FOR EACH Customer WHERE COUNT(Invoice.*, -365, 0, days) > 0",
            f"SELECT CustomerId, t, NOT EXISTS (SELECT 1 {chinook_invoices('0 days', '180 days')})"
            f" FROM Customer c, times WHERE EXISTS (SELECT 1 {chinook_invoices('-365 days', '0 days')})",
        ),
        "spend": Question(
            "SUM(InvoiceLine.Quantity * InvoiceLine.UnitPrice, 0, 3, months) FOR EACH Customer",
            "SELECT CustomerId, t, (SELECT total(Quantity * UnitPrice)"
            f" {chinook_invoices('0 days', '3 months')}) FROM Customer c, times",
        ),
        "buy": Question(
            "LIST_DISTINCT(InvoiceLine.TrackId, 0, 90, days) RANK TOP 5 FOR EACH Customer",
            "SELECT CustomerId, t, (SELECT nullif(json_group_array(DISTINCT TrackId), '[]')"
            f" {chinook_invoices('0 days', '90 days')}) FROM Customer c, times",
        ),
    },
}


@dataclass(frozen=True)
class Store:
    name: str
    address: str
    folder: Path

    def select(self, sql):
        library = psycopg if self.name == "northwind" else sqlite3
        with closing(library.connect(self.address)) as connection:
            cursor = connection.execute(sql)
            return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])

    def labels(self, question, times):
        kind = "timestamp " if self.name == "northwind" else ""
        values = ", ".join(f"({kind}'{time}')" for time in times)
        rows = self.select(f"WITH times(t) AS (VALUES {values}) {question.sql}")
        rows = rows.set_axis(["id", "time", "label"], axis=1).dropna()
        return rows.assign(time=pd.to_datetime(rows.time)).sort_values(["id", "time"], ignore_index=True)


def partitioned(name, address, folder):
    dist_gnn.schema(address, folder / "graph.yaml")
    dist_gnn.partition(schema=folder / "graph.yaml", out=folder / "graph")
    return Store(name, address, folder)


@pytest.fixture(scope="module", params=[pytest.param("northwind", marks=pytest.mark.server), "chinook"])
def store(request, datasets, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "chinook":
        file = shutil.copyfile(datasets / "databases/chinook.sqlite", folder / "chinook.sqlite")
        yield partitioned("chinook", str(file), folder)
        return
    with servers.postgresql_server(PASSWORD) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PGPASSWORD", PASSWORD)  # as the draft asks
        with psycopg.connect(url) as connection:
            connection.execute((datasets / "databases/northwind.sql").read_text())
        yield partitioned("northwind", url, folder)


@pytest.mark.parametrize("name", ["lapse", "spend", "buy"])
@pytest.mark.parametrize("at_month_ends", [False, True])
def test_the_labels_equal_the_databases_own_sql(store, name, at_month_ends, tmp_path):
    question, times = QUESTIONS[store.name][name], None
    if at_month_ends:
        table, column = ("orders", "order_date") if store.name == "northwind" else ("Invoice", "InvoiceDate")
        first, last = store.select(f"SELECT min({column}), max({column}) FROM {table}").iloc[0]
        times = list(pd.date_range(first, last, freq="ME")[:-7])
    dist_gnn.labels(store.folder / "graph", f"PREDICT {question.query}", tmp_path / "out.parquet", at=times)
    found = pd.read_parquet(tmp_path / "out.parquet").sort_values(["id", "time"], ignore_index=True)
    expected = store.labels(question, times or found.time.unique())
    assert len(found) > 200
    assert found[["id", "time"]].to_numpy().tolist() == expected[["id", "time"]].to_numpy().tolist()
    if name == "buy":
        assert list(map(sorted, found.label)) == [sorted(json.loads(label)) for label in expected.label]
    else:
        assert_allclose(found.label.astype(float), expected.label.astype(float), rtol=1e-6)


@pytest.mark.parametrize("name", ["lapse", "spend", "buy"])
def test_the_predictions_arrive_in_a_table_of_the_database(store, name, tmp_path):
    settings = {"query": f"PREDICT {QUESTIONS[store.name][name].query}", "train.epochs": 1}
    train(store.folder / "graph", tmp_path / "run", settings, {"sampling.fanouts": 3})
    expected = predicted(tmp_path / "run", tmp_path / "out.parquet")
    assert dist_gnn.predict(tmp_path / "run", store.address, table=name) == len(expected) > 0
    customers = {"northwind": "customers ON customer_id", "chinook": "Customer ON CustomerId"}[store.name]
    key = "src" if name == "buy" else "id"
    found = store.select(f"SELECT p.* FROM {name} p JOIN {customers} = p.{key}")
    order, column = ([key, "rank"], "dst") if name == "buy" else ([key], "label")
    found, expected = (rows.sort_values(order) for rows in (found, expected))
    assert list(found[key]) == list(expected[key])
    assert_allclose(found[column].astype(float), expected[column].astype(float), rtol=1e-5)
    assert found.model.nunique() == found.graph_version.nunique() == 1
    last = {"northwind": "max(order_date) FROM orders", "chinook": "max(InvoiceDate) FROM Invoice"}
    assert set(pd.to_datetime(found.time)) == {
        pd.Timestamp(store.select(f"SELECT {last[store.name]}").iloc[0, 0])
    }
    files = (file for folder in (store.folder, tmp_path) for file in folder.rglob("*") if file.is_file())
    assert not any(PASSWORD.encode() in file.read_bytes() for file in files)
