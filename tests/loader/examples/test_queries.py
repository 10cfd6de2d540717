"""A query's labels, against plain pandas."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.runs import EXACTLY, NOISILY, losses, mistake, predicted, train

START = pd.Timestamp("2024-01-01")
DAY = pd.Timedelta(days=1)


def tables(seed, count=300):
    """Half of the rows have only a date, so they lie on the windows' ends. Some users never buy."""
    random = np.random.default_rng(seed)
    hours = 24 * random.integers(60, size=count) + random.integers(2, size=count) * random.integers(
        24, size=count
    )
    hours[0] = 24 * 60
    orders = {
        "user_id": random.integers(16, size=count),
        "item_id": random.integers(6, size=count),
        "at": START + pd.to_timedelta(hours, "h"),
        "total": np.where(random.random(count) < 0.2, np.nan, random.integers(-5, 30, count) / 10),
        "kind": random.choice(["web", "shop's", None], count),
    }
    users = pd.DataFrame(
        {"user_id": range(20), "age": random.integers(18, 60, 20), "plan": random.choice(["a", "b"], 20)}
    )
    return users, pd.DataFrame(orders)


def store(path, users, orders, direction=None):
    schema = {"nodes": {"user": {"table": users, "id": "user_id"}, "item": {}}}
    own = {"table": orders, "time": "at", "features": ["total", "kind"]}
    if direction:
        schema["edges"] = {
            "order": own | {"src": {"user_id": "user"}, "dst": {"item_id": "item"}, "direction": direction}
        }
    else:
        schema["nodes"]["order"] = own | {"id": "@row", "links": {"user_id": "user", "item_id": "item"}}
    dist_gnn.partition(schema=schema, out=path, parts=3)
    return path


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return store(tmp_path_factory.mktemp("queries") / "graph", *tables(0))


def labels(graph, query, **options):
    dist_gnn.labels(graph, query, graph.parent / "labels.parquet", **options)
    rows = pd.read_parquet(graph.parent / "labels.parquet")
    return rows.sort_values([name for name in ("id", "time") if name in rows], ignore_index=True)


# Each query's label and filter, from a user's row and a function that gives their orders in a window.
QUERIES = {
    "COUNT(order.*, 0, 7, days) = 0 FOR EACH user WHERE COUNT(order.*, -3, 0, days) > 0": (
        lambda user, rows: rows(0, 7).empty if len(rows(-3, 0)) else None
    ),
    "sum(Order.Total, 0, 1, weeks) for each user.user_id": lambda user, rows: rows(0, 7).total.sum(),
    "AVG(order.total, 2, 7, days) FOR EACH user WHERE user.age >= 30 OR NOT plan = 'a'": (
        lambda user, rows: rows(2, 7).total.mean() if user.age >= 30 or user.plan != "a" else None
    ),
    "MIN(order.total WHERE order.kind != 'web', 0, 168, hours) FOR EACH user": (
        lambda user, rows: rows(0, 7).pipe(lambda own: own[own.kind == "shop's"]).total.min()
    ),
    "MAX(order.total, 0, 7) > 1.5 FOR EACH user WHERE SUM(order.total, -INF, -1, days) >= 2.3": (
        lambda user, rows: (
            None
            if round(rows(-99, -1).total.sum(), 9) < 2.3 or rows(0, 7).total.isna().all()
            else rows(0, 7).total.max() > 1.5
        )
    ),
    "COUNT_DISTINCT(order.item_id WHERE order.kind IN ('shop''s') OR total IS NULL, 0, 7) FOR EACH user": (
        lambda user, rows: (
            rows(0, 7).pipe(lambda own: own[(own.kind == "shop's") | own.total.isna()]).item_id.nunique()
        )
    ),
    "COUNT(order.kind WHERE order.item_id > 2 AND user.plan = 'b', 0, 7, days) FOR EACH user": (
        lambda user, rows: rows(0, 7).pipe(lambda own: own[own.item_id > 2]).kind.count() * (user.plan == "b")
    ),
}


@pytest.mark.parametrize(("seed", "direction"), [(0, None), (2, "both"), (3, "forward")])
def test_labels_equal_those_from_pandas(seed, direction, tmp_path):
    users, orders = tables(seed)
    orders = orders.drop_duplicates(["user_id", "item_id", "at"])
    graph = store(tmp_path / "graph", users, orders[: 200 + 50 * seed], direction)
    if seed < 2:
        dist_gnn.update(graph, nodes={"order": orders[200 + 50 * seed :]})
    times = [START + days * DAY for days in (0, 11, 12, 40, 53)]
    by_user = {user: orders[orders.user_id == user] for user in users.user_id}
    for query, label in QUERIES.items():
        expected = []
        for user, time in product(users.itertuples(), times):

            def rows(start, stop, own=by_user[user.user_id], time=time):
                return own[(own["at"] > time + start * DAY) & (own["at"] <= time + stop * DAY)]

            expected.append((user.user_id, time, label(user, rows)))
        expected = pd.DataFrame(expected, columns=["id", "time", "label"]).dropna()
        found = labels(graph, f"PREDICT {query}", at=times)
        assert found[["id", "time"]].to_numpy().tolist() == expected[["id", "time"]].to_numpy().tolist(), (
            query
        )
        assert_allclose(found.label.astype(float), expected.label.astype(float), atol=1e-9, err_msg=query)


@pytest.mark.parametrize(("every", "days"), [(None, 5), ("1 day", 1), ("48h", 2)])
def test_no_window_reaches_into_a_later_split(shop, every, days):
    found = labels(shop, "PREDICT COUNT(order.*, 0, 5, days) FOR EACH user", every=every)
    spans = found.groupby("split").time.agg(["min", "max"])
    assert spans["max"]["test"] == START + 55 * DAY
    assert found.time.drop_duplicates().sort_values().diff().min() == days * DAY
    assert spans["max"]["train"] + 5 * DAY <= spans["min"]["val"]
    assert spans["max"]["val"] + 5 * DAY <= spans["min"]["test"]
    assert_allclose(
        found.split.value_counts(normalize=True)[["train", "val", "test"]], [0.6, 0.2, 0.2], atol=0.08
    )


LAPSES = "PREDICT COUNT(order.*, 0, 3, days) = 0 FOR EACH user WHERE COUNT(order.*, -5, 0, days) > 0"


@pytest.mark.parametrize("query", [LAPSES, "PREDICT SUM(order.total, 0, 4, days) FOR EACH user"])
def test_training_from_a_query_is_training_from_its_table(shop, query, tmp_path, caplog):
    caplog.set_level("INFO", "dist_gnn")
    task = dist_gnn.labels(shop, query, tmp_path / "labels.parquet")["task"]
    asked = train(shop, tmp_path / "asked", NOISILY, {"query": query, "train.epochs": 2})
    given = {"labels": tmp_path / "labels.parquet", "task": task, "target": "user", "train.epochs": 2}
    given = train(shop, tmp_path / "given", NOISILY, given)
    assert_allclose([*losses(asked), asked["test"]], [*losses(given), given["test"]], atol=1e-6)
    assert caplog.messages[0].startswith(f"The query is {task.replace('_', ' ')} on user")
    assert (
        train(shop, tmp_path / "asked", NOISILY, {"query": query, "train.epochs": 3})["epochs"][:2]
        == asked["epochs"]
    )


def test_several_machines_compute_the_same_labels(shop, on_machines, tmp_path):
    alone = train(shop, tmp_path / "alone", EXACTLY, {"query": LAPSES})
    with on_machines(1, 1):
        spread = train(shop, tmp_path / "spread", EXACTLY, {"query": LAPSES})
    assert_allclose([*losses(spread), spread["test"]], [*losses(alone), alone["test"]], atol=1e-4)


def test_predict_covers_those_who_pass_and_evaluate_scores_any_closed_window(tmp_path):
    users, orders = tables(4)
    end = START + 50 * DAY
    graph, run = store(tmp_path / "graph", users, orders[orders["at"] <= end]), tmp_path / "run"
    train(graph, run, {"query": LAPSES})
    assert dist_gnn.evaluate(run, fanouts=[15, 10])["count"] == dist_gnn.inspect(run)["scored"]["test"]
    active = set(orders[(orders["at"] > end - 5 * DAY) & (orders["at"] <= end)].user_id)
    assert set(predicted(run, tmp_path / "out.parquet", at=end).id) == active
    with mistake("has not closed"):
        dist_gnn.evaluate(run, at=end)
    dist_gnn.update(graph, nodes={"order": orders[orders["at"] > end]})
    assert dist_gnn.evaluate(run, at=end)["count"] == len(active)
    assert set(predicted(run, tmp_path / "out.parquet").id) == set(
        orders[orders["at"] > START + 55 * DAY].user_id
    )


def test_where_sees_the_version_of_its_time(tmp_path):
    users, orders = tables(5)
    graph = store(tmp_path / "graph", users.assign(plan="a"), orders[orders["at"] <= START + 30 * DAY])
    dist_gnn.update(graph, nodes={"user": users[:4].assign(plan="b")}, at=START + 35 * DAY)
    dist_gnn.update(graph, nodes={"order": orders[orders["at"] > START + 30 * DAY]})
    found = labels(graph, "PREDICT COUNT(order.*, 0, 5, days) FOR EACH user WHERE user.plan = 'b'")
    assert (set(found.id), found.time.min()) == ({0, 1, 2, 3}, START + 35 * DAY)


@pytest.mark.parametrize("known_at", [{}, {"landed": ["delay"]}])
def test_a_predicted_column_never_reaches_its_own_example(known_at, tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"id": range(600), "day": range(600), "delay": random.normal(size=600), "plane": np.arange(600) % 9}
    )
    flight = {
        "table": rows.assign(landed=rows.day + 5 * (rows.id > 9)) if known_at else rows,
        "known_at": known_at,
    }
    nodes = {"flight": flight | {"time": "day", "links": {"plane": "plane"}}, "plane": {}}
    dist_gnn.partition(schema={"nodes": nodes}, out=tmp_path / "graph")
    query = "PREDICT flight.delay >= 0 FOR EACH flight"
    found = labels(tmp_path / "graph", query)
    assert list(found.label) == list(rows.delay[found.id] >= 0)
    assert len(found) == (
        580 + 2 if known_at else 600
    )  # ten are known at once, and eight only in a later split
    assert (
        train(tmp_path / "graph", tmp_path / "run", {"query": query, "train.epochs": 30, "train.lr": 0.05})[
            "test"
        ]
        < 0.65
    )
    assert len(dist_gnn.load(tmp_path / "run").predict([{"id": 900, "day": 600, "plane": 1}])) == 1


def test_a_category_of_an_entity_without_time_is_predicted_inductively(shop, tmp_path):
    result = train(
        shop, tmp_path / "run", {"query": "PREDICT user.plan FOR EACH user", "train.inductive": True}
    )
    assert (result["classes"], result["hidden"]) == (["a", "b"], "all held-out nodes")
    assert "x_plan" not in str(json.loads((tmp_path / "run/model.json").read_text())["encoders"])
    assert len(predicted(tmp_path / "run", tmp_path / "out.parquet")) == 20


@pytest.mark.parametrize(
    ("query", "word", "advice"),
    [
        ("PREDICT COUNT(ordrs.*, 0, 7, days) FOR EACH user", "ordrs", "Did you mean 'order'?"),
        ("PREDICT SUM(order.totl, 0, 7, days) FOR EACH user", "totl", "Did you mean 'total'?"),
        ("PREDICT SUM(order.kind, 0, 7, days) FOR EACH user", "kind", "needs numbers"),
        ("PREDICT SUMM(order.total, 0, 7, days) FOR EACH user", "SUMM", "'SUM'"),
        ("PREDICT COUNT(order.*, 0, 7, moons) FOR EACH user", "moons", "months"),
        ("PREDICT COUNT(order.*, -7, 7, days) FOR EACH user", "-7", "must lie ahead"),
        (
            "PREDICT COUNT(order.*, 0, 7, days) FOR EACH user WHERE COUNT(order.*, -1, 2, days) > 0",
            "2",
            "only at the past",
        ),
        ("PREDICT COUNT(order.*, 0, 7, days) EACH user", "EACH", "FOR"),
        ("PREDICT COUNT(order.*, 0, 7, days) FOR EACH users", "users", "Did you mean 'user'?"),
        ("PREDICT COUNT(item.*, 0, 7, days) FOR EACH user", "item", "no link"),
        ("PREDICT user.plan = a FOR EACH user", "a", "single quotes"),
        ("PREDICT user.age FOR EACH user; DROP TABLE user", ";", "cannot have"),
    ],
)
def test_an_error_points_at_the_word(shop, query, word, advice):
    with pytest.raises(dist_gnn.UserError) as caught:
        labels(shop, query)
    problem, line, marks = str(caught.value).splitlines()
    assert (line[marks.index("^") : len(marks)], advice in problem) == (word, True)


HOUSEHOLDS = "FOR EACH household WHERE COUNT(purchase.*, -28, 0, days) > 0"
PLAYERS = "FOR EACH player WHERE COUNT(batting.*, -1, 0) > 0"
SENTENCES = {
    "journey/household-lapses.parquet": f"COUNT(purchase.*, 0, 14, days) = 0 {HOUSEHOLDS}",
    "journey/household-spend.parquet": f"SUM(purchase.sales_value, 0, 14, days) {HOUSEHOLDS}",
    "baseball/player-retires.parquet": f"COUNT(batting.*, 0, 1) = 0 {PLAYERS}",
    "baseball/player-home-runs.parquet": f"SUM(batting.HR, 0, 1) {PLAYERS}",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["journey", "baseball"])
def test_one_sentence_gives_each_public_table_of_labels(name, datasets, tmp_path):
    dist_gnn.partition(schema=datasets / name / "graph.yaml", out=tmp_path / "graph", add_unknown=True)
    for file in (file for file in SENTENCES if file.startswith(name)):
        expected = pd.read_parquet(datasets / file).sort_values(["id", "time"], ignore_index=True)
        found = labels(tmp_path / "graph", f"PREDICT {SENTENCES[file]}", at=expected.time.unique())
        pd.testing.assert_frame_equal(found, expected.drop(columns="split"))


@pytest.mark.slow
def test_one_sentence_gives_f1s_labels(datasets, tmp_path):
    """MAX of no rows is empty, and so is `false OR empty`. That leaves out the drivers who will not race."""
    dist_gnn.partition(schema=datasets / "f1/graph.yaml", out=tmp_path / "graph")
    expected = pd.read_csv(datasets / "f1/driver-dnf.csv", parse_dates=["time"]).sort_values(["id", "time"])
    query = "PREDICT COUNT(result.* WHERE result.statusId != 1, 0, 30, days) > 0"
    query += " OR MAX(result.laps, 0, 30, days) < 0 FOR EACH driver"
    found = labels(tmp_path / "graph", query, at=expected.time.unique())
    assert found.to_numpy().tolist() == expected.drop(columns="split").to_numpy().tolist()
