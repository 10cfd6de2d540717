"""Formulas, months and paths of two links in a query, against DuckDB's SQL."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.runs import mistake

START = pd.Timestamp("2023-10-01")
# Two days that months turn into one, with their times of day in the other order; a leap day; and plain days.
TIMES = pd.to_datetime(
    ["2023-11-30", "2024-01-15 06:30", "2024-01-30 18:00", "2024-01-31 06:00", "2024-02-29", "2024-03-31"],
    format="ISO8601",
)


@pytest.fixture(scope="module")
def tables():
    random = np.random.default_rng(0)
    users = pd.DataFrame({"id": range(8), "budget": 4.0 * np.arange(8), "city": list("abababab")})
    ends = pd.date_range(START, periods=14, freq="ME").repeat(24) + pd.to_timedelta(
        np.tile(np.arange(24), 14), "h"
    )
    near = TIMES.repeat(20) + pd.to_timedelta(15 * random.integers(-2, 8, 120), "min")
    at = np.concatenate([ends, near, START + pd.to_timedelta(random.integers(440, size=100), "D")])
    orders = pd.DataFrame({"id": range(len(at)), "at": at})
    orders["buyer"], orders["payer"] = random.integers(7, size=(2, len(at)))
    lines = pd.DataFrame(
        {
            "id": range(900),
            "order_id": random.integers(len(at), size=900),
            "item": random.integers(9, size=900),
            "quantity": random.integers(4, size=900),
            "price": np.where(random.random(900) < 0.1, np.nan, random.integers(1, 40, 900) / 4),
            "packed": random.choice(["a", "b", None], 900),
            "sent": random.choice(["b", "a", "c"], 900),
        }
    )
    return {"users": users, "orders": orders, "lines": lines}


def stored(tables, folder, *links):
    nodes = {name: {"table": rows} for name, rows in tables.items()} | {"items": {}}
    nodes["orders"] |= {"time": "at", "links": dict.fromkeys(links, "users")}
    nodes["lines"] |= {"time": "order_id", "links": {"order_id": "orders", "item": "items"}}
    dist_gnn.partition(schema={"nodes": nodes}, out=folder / "graph", parts=2)
    return folder / "graph"


@pytest.fixture(scope="module")
def graph(tables, tmp_path_factory):
    return stored(tables, tmp_path_factory.mktemp("formulas"), "buyer")


def labels(graph, query, **options):
    dist_gnn.labels(graph, f"PREDICT {query}", graph.parent / "labels.parquet", **options)
    return pd.read_parquet(graph.parent / "labels.parquet").sort_values(["id", "time"])


def over(value, start, stop, where="true", link="buyer"):
    return (
        f"(SELECT {value} FROM lines JOIN orders o ON order_id = o.id WHERE {link} = users.id AND ({where})"
        f" AND o.at > t + INTERVAL '{start}' AND o.at <= t + INTERVAL '{stop}')"
    )


def total(value, stop="1 month", where="true", start="0 days", link="buyer"):
    return over(f"coalesce(sum({value}), 0)", start, stop, where, link)


def assert_equals_sql(found, tables, label, where="true"):
    with duckdb.connect() as connection:
        for name, rows in (tables | {"times": pd.DataFrame({"t": TIMES})}).items():
            connection.register(name, rows)
        sql = f"SELECT id, t, {label} AS label FROM users, times WHERE {where} ORDER BY id, t"
        expected = connection.sql(sql).df().dropna()
    assert expected.label.nunique() > 1
    assert found[["id", "time"]].to_numpy().tolist() == expected[["id", "t"]].to_numpy().tolist()
    assert_allclose(found.label.astype(float), expected.label.astype(float), atol=1e-9)


LABELS = {
    "SUM(lines.quantity * lines.price, 0, 1, months)": total("quantity * price"),
    "SUM(lines.price - quantity - 1 + 2 * quantity, 0, 1, month)": total("price - 1 + quantity"),
    "SUM(quantity + lines.price, 0, 1, months)": total("quantity + price"),
    "SUM(lines.price-1, 0, 1, months)": total("price - 1"),
    "SUM(2 * (1 -lines.price) / 4 * -quantity, 0, 1, months)": total("(price - 1) / 2 * quantity"),
    "AVG(lines.price / lines.quantity, 0, 1, months)": over(
        "avg(price / nullif(quantity, 0))", "0 days", "1 month"
    ),
    "COUNT(lines.* WHERE lines.price >= 2 * lines.quantity, 0, 1, months)": total(
        1, where="price >= 2 * quantity"
    ),
    "COUNT(lines.* WHERE price = quantity, 0, 1, months)": total(1, where="price = quantity"),
    "COUNT(lines.* WHERE packed = sent, 0, 1, months)": total(1, where="packed = sent"),
    "COUNT(lines.* WHERE lines.packed != lines.sent, 0, 1, months)": total(1, where="packed != sent"),
    "COUNT(lines.* WHERE 5 < price, 0, 1, months)": total(1, where="price > 5"),
    "COUNT(lines.* WHERE orders.payer > quantity, 0, 1, months)": total(1, where="payer > quantity"),
    "SUM(lines.price, 0, 1, months) / COUNT(lines.*, 0, 30, minutes)": (
        f"{total('price')} / nullif({total(1, '30 minutes')}, 0)"
    ),
    "COUNT(lines.*, 0, 1, months) > COUNT(lines.*, 1, 2, months)": (
        f"{total(1)} > {total(1, '2 months', start='1 month')}"
    ),
    "COUNT(lines.*, 15, 90, minutes)": total(1, "90 minutes", start="15 minutes"),
    **{f"COUNT(lines.*, 0, {count}, months)": total(1, f"{count} months") for count in (1, 3, 5, 7)},
    "COUNT(lines.*, 1, 3, months)": total(1, "3 months", start="1 month"),
}


@pytest.mark.parametrize("label", LABELS)
def test_a_label_equals_sql(label, graph, tables):
    assert_equals_sql(labels(graph, f"{label} FOR EACH users", at=list(TIMES)), tables, LABELS[label])


def test_where_compares_a_past_window_with_a_column(graph, tables):
    query = "COUNT(lines.*, 0, 1, months) FOR EACH users WHERE SUM(lines.price, -1, 0, months) > 4 * budget"
    where = f"{total('price', '0 days', start='-1 month')} > 4 * budget"
    assert_equals_sql(labels(graph, query, at=list(TIMES)), tables, total(1), where)


def test_monthly_examples_keep_their_day_and_no_window_reaches_into_a_later_split(graph, tables):
    found = labels(graph, "COUNT(orders.*, 0, 1, months) FOR EACH users")
    times = found.time.drop_duplicates().sort_values()
    assert set(np.diff(12 * times.dt.year + times.dt.month)) == {1}
    assert times.max() + pd.DateOffset(months=1) == tables["orders"]["at"].max()
    spans = found.groupby("split").time.agg(["min", "max"])
    assert spans["max"]["train"] + pd.DateOffset(months=1) <= spans["min"]["val"]
    assert spans["max"]["val"] + pd.DateOffset(months=1) <= spans["min"]["test"]


def test_several_paths_are_listed_and_one_can_be_named(tables, tmp_path):
    graph = stored(tables, tmp_path, "buyer", "payer")
    with pytest.raises(dist_gnn.UserError, match="several paths") as caught:
        labels(graph, "SUM(lines.price, 0, 1, months) FOR EACH users")
    paths = str(caught.value).splitlines()[0].split('"')[1::2]
    for path, link in zip(paths, ["buyer", "payer"], strict=True):
        assert link in path
        for value in (f'"{path}".price * quantity', f'"{path}".price * "{path}".quantity'):
            found = labels(graph, f"SUM({value}, 0, 1, months) FOR EACH users", at=list(TIMES))
            assert_equals_sql(found, tables, total("price * quantity", link=link))
        found = labels(graph, f'LIST_DISTINCT("{path}".item, 0, 1, months) FOR EACH users', at=list(TIMES))
        items = over("sum(DISTINCT 2 ** item)", "0 days", "1 month", link=link)
        assert_equals_sql(found.assign(label=[sum(2**item) for item in found.label]), tables, items)


@pytest.mark.parametrize(
    ("label", "advice"),
    [
        ("SUM(lines.price * lines.sent, 0, 1, days)", "needs numbers"),
        ("SUM(lines.price * 'a', 0, 1, days)", "number is needed"),
        ("SUM(2, 0, 1, days)", "table"),
        ("SUM(lines.price * lines.*, 0, 1, days)", "no column"),
        ("SUM(lines.price * COUNT(lines.*, 0, 1), 0, 1)", "inside another"),
        ("SUM(COUNT(lines.*, 0, 1), 0, 1)", "inside another"),
        ("SUM((lines.price > 1), 0, 1)", "number is needed"),
        ("COUNT(lines.* WHERE price > sent, 0, 1)", "cannot compare"),
        ("LIST_DISTINCT(lines.item, 0, 1) + 1", "needs numbers"),
        ("LIST_DISTINCT(lines.price * 2, 0, 1)", "needs a link"),
        ("1 + 2", "same for every example"),
        ("COUNT(lines.*, 0, 1e30, months)", "window"),
    ],
)
def test_a_wrong_formula_is_refused(graph, label, advice):
    with mistake(advice):
        labels(graph, f"{label} FOR EACH users")
