"""Stray times, tables that lag, and labels that nothing can be learned from."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.run.spec import CHECKSUM
from tests.support.runs import mistake, predicted, train

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
LAPSES = "PREDICT COUNT(order.*, 0, 7, days) = 0 FOR EACH user WHERE COUNT(order.*, -14, 0, days) > 0"
SPENDS = "PREDICT SUM(order.total, 0, 7, days) FOR EACH user"
USERS = pd.DataFrame({"id": range(41), "country": ["Germany", "France"] * 20 + ["Peru"]})


def orders(days, first=0, user=None):
    random = np.random.default_rng(0)
    times = [each if isinstance(each, str) else str((START + int(each) * DAY).date()) for each in days]
    users = random.integers(40, size=len(times)) if user is None else user
    total = random.integers(1, 9, len(times)) / 2
    return pd.DataFrame({"id": first + np.arange(len(times)), "day": times, "user": users, "total": total})


ORDERS = orders(np.arange(600) % 120)


def store(path, rows=ORDERS, **others):
    nodes = {
        name: {"table": table, "time": "day", "links": {"user": "user"}}
        for name, table in ({"order": rows} | others).items()
    }
    dist_gnn.partition(schema={"nodes": {"user": {"table": USERS}} | nodes}, out=path, parts=1)
    return path


def labels(graph, query, **options):
    dist_gnn.labels(graph, query, graph.parent / "labels.parquet", **options)
    return pd.read_parquet(graph.parent / "labels.parquet").sort_values(["id", "time"], ignore_index=True)


def fitted(run):
    spec = json.loads((run / "model.json").read_text())
    found = {name: spec[name] for name in ("query_splits", "split_times", "fitted_until")}
    return (
        found,
        spec["labels"],
        spec["inputs"]["ages"],
        [windows["lengths"] for windows in spec["inputs"].get("windows", {"relations": []})["relations"]],
    )


def scores(rows):
    return np.stack(rows.sort_values("id").scores)


SETTINGS = {"query": LAPSES, "train.epochs": 1, "model.windows": "auto"}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    train(store(folder / "graph"), folder / "run", SETTINGS)
    return folder


@pytest.mark.parametrize(
    ("days", "by_update"),
    [(["1970-01-01"], False), (["2025-02-01"], True), (["1970-01-01", "2024-07-01", "9999-12-31"], False)],
)
def test_strays_are_named_and_decide_nothing(clean, days, by_update, tmp_path, caplog):
    strays = orders(days, 900, user=40)
    graph = store(tmp_path / "graph", ORDERS if by_update else pd.concat([ORDERS, strays]))
    if by_update:
        dist_gnn.update(graph, nodes={"order": strays})
    train(graph, tmp_path / "run", SETTINGS)
    assert all(f"id {900 + row} at {day}" in caplog.text for row, day in enumerate(days))
    assert fitted(tmp_path / "run") == fitted(clean / "run")
    pd.testing.assert_frame_equal(labels(graph, SPENDS), labels(clean / "graph", SPENDS))
    expected = predicted(clean / "run", tmp_path / "out.parquet", at="2024-04-29")
    caplog.clear()
    found = predicted(clean / "run", tmp_path / "out.parquet", graph=graph)
    assert_allclose(scores(found), scores(expected), atol=1e-6)
    assert ("stray" in caplog.text) == (days != ["1970-01-01"])
    asked = dist_gnn.load(clean / "run").predict({"order": strays}, ids=list(expected.id))
    assert_allclose(scores(asked), scores(expected), atol=1e-6)


def test_strays_among_the_examples_decide_neither_splits_nor_scales(tmp_path):
    def run(name, rows):
        graph = tmp_path / name
        edges = {"table": rows.assign(item=rows.id % 7).drop(columns=["id", "total"]), "time": "day"}
        edges |= {"src": {"user": "user"}, "dst": {"item": "item"}}
        nodes = {"user": {"table": USERS}, "item": {}}
        dist_gnn.partition(schema={"nodes": nodes, "edges": {"order": edges}}, out=graph, parts=1)
        train(graph, tmp_path / f"{name}-run", {"task": "link_prediction", "train.epochs": 1})
        found, own, *_ = fitted(tmp_path / f"{name}-run")
        return found, own["time_unit"]

    assert run("strays", pd.concat([ORDERS, orders(["1970-01-01", "2026-01-01"], 900)])) == run(
        "clean", ORDERS
    )


def test_a_long_quiet_gap_keeps_the_examples_on_both_sides(tmp_path):
    days = np.arange(600) % 120
    found = labels(store(tmp_path / "graph", orders(days + 700 * (days >= 60))), SPENDS)
    assert found.time.min() < START + 7 * DAY and found.time.max() == START + (819 - 7) * DAY
    assert (found.groupby("split").label.nunique() > 1).to_dict() == dict.fromkeys(
        ["train", "val", "test"], True
    )


@pytest.mark.parametrize("tickets", [[164], range(165)])
def test_the_default_time_follows_the_tables_that_the_query_reads(tickets, tmp_path, caplog):
    graph, run = store(tmp_path / "graph", ticket=orders(tickets)), tmp_path / "run"
    train(graph, run, SETTINGS)
    expected = predicted(run, tmp_path / "out.parquet", at="2024-04-29")
    assert set(expected.id) == set(ORDERS[ORDERS.day > "2024-04-15"].user)
    caplog.clear()
    assert_allclose(scores(predicted(run, tmp_path / "out.parquet")), scores(expected), atol=1e-6)
    named = "ticket has 1 stray" if len(tickets) == 1 else "order lags: it ends at 2024-04-29"
    assert named in caplog.text
    model = dist_gnn.load(run)
    assert_allclose(scores(model.predict(ids=list(expected.id))), scores(expected), atol=1e-6)
    new = {"order": orders([121], 900)}
    assert_allclose(scores(model.predict(new, ids=[1])), scores(model.predict(new, ids=[1], at="2024-05-01")))
    with mistake("has not closed", "2024-04-29"):
        dist_gnn.evaluate(run, at="2024-05-10")


def test_a_change_is_seen_although_all_entities_came_long_ago(tmp_path):
    users = {"table": USERS.assign(joined=START - DAY * (USERS.id + 1), age=USERS.id), "time": "joined"}
    nodes = {"user": users, "order": {"table": ORDERS, "time": "day", "links": {"user": "user"}}}
    graph, run = tmp_path / "graph", tmp_path / "run"
    dist_gnn.partition(schema={"nodes": nodes}, out=graph, parts=1)
    train(graph, run, SETTINGS)
    before = scores(dist_gnn.load(run).predict(ids=[1]))
    dist_gnn.update(graph, nodes={"user": pd.DataFrame({"id": [1], "age": [99]})})
    model = dist_gnn.load(run)
    assert_allclose(
        scores(model.predict(ids=[1])), scores(model.predict(ids=[1], at="2024-04-29T00:00:01")), atol=1e-5
    )
    assert not np.allclose(scores(model.predict(ids=[1])), before)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_split_whose_labels_are_all_equal_is_refused(split, clean, tmp_path):
    rows = pd.DataFrame({"id": range(39), "split": ["train", "val", "test"] * 13, "label": np.arange(39) % 2})
    rows.loc[rows.split == split, "label"] = 1
    rows.to_csv(tmp_path / "labels.csv", index=False)
    for task in ("node_classification", "node_regression"):
        with mistake(f"All 13 examples of the split {split!r} have the label 1"):
            settings = {"labels": tmp_path / "labels.csv", "target": "user", "task": task}
            train(clean / "graph", tmp_path / "run", settings)


def test_a_sum_of_no_rows_is_null(clean):
    found = labels(
        clean / "graph", "PREDICT SUM(order.total, 0, 7, days) IS NULL FOR EACH user", at="2024-02-01"
    )
    buyers = set(ORDERS[(ORDERS.day > "2024-02-01") & (ORDERS.day <= "2024-02-08")].user)
    assert set(found.id[~found.label]) == buyers and len(found) == len(USERS)
    with mistake("never empty"):
        labels(clean / "graph", "PREDICT COUNT(order.*, 0, 7, days) IS NULL FOR EACH user")


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("user.country = 'Germny'", "'Germny' as its country. The nearest value is 'Germany'"),
        ("user.country != 'PERU'", "nearest value is 'Peru'"),
        ("user.country IN ('Peru', 'Frence')", "nearest value is 'France'"),
        ("order.total = 4.2", "nearest value is 4."),
        ("order.user = 400", "nearest value is '40'"),
        ("order.day = '2024-06-01'", "nearest value is 2024-04-29"),
    ],
)
def test_a_value_that_no_row_has_is_refused_with_the_nearest(condition, words, clean, tmp_path):
    query = f"PREDICT COUNT(order.* WHERE {condition}, 0, 7, days) FOR EACH user"
    with mistake(words):
        labels(clean / "graph", query)
    with mistake(words):
        train(clean / "graph", tmp_path / "run", {"query": query})


def test_odd_queries_get_an_answer_or_a_message(clean):
    graph, query = clean / "graph", SPENDS + " WHERE {} country = 'Peru'"
    assert set(labels(graph, query.format("NOT " * 300)).id) == {40}
    assert set(labels(graph, query.format("NOT " * 301)).id) == set(range(40))
    nested = "NOT (id < 0 OR id >= 0 AND " * 48 + "id = 3" + ")" * 48
    assert set(labels(graph, f"{SPENDS} WHERE {nested}").id) == {3}
    for window in ("1e-320", "1e-9", "1e308"):
        with mistake():
            labels(graph, f"PREDICT COUNT(order.*, 0, {window}, days) FOR EACH user")
    with mistake("train.every"):
        labels(graph, SPENDS, every="9" * 400)


def test_windows_over_a_second_type_need_no_stored_graph(clean):
    new = {"user": USERS[:1].assign(id=77), "order": orders([1, 5, 9], 900, user=77)}
    alone, beside = (
        dist_gnn.load(clean / "run", graph=graph).predict(new, at="2024-01-11") for graph in ("none", None)
    )
    assert_allclose(scores(alone), scores(beside), atol=1e-6)


def test_ids_may_be_a_tensor(clean):
    model = dist_gnn.load(clean / "run")
    for ids in (torch.tensor([5, 2]), list(torch.tensor([5, 2]))):
        pd.testing.assert_frame_equal(model.predict(ids=ids), model.predict(ids=[5, 2]))
    for ids in (torch.tensor(5), torch.tensor([[5, 2]]), [5, "b"]):
        with mistake():
            model.predict(ids=ids)


def test_too_many_examples_are_refused_before_any_is_written(tmp_path):
    nodes = {"user": {"table": pd.DataFrame({"id": range(20_000)})}}
    nodes |= {"order": {"table": ORDERS, "time": "day", "links": {"user": "user"}}}
    dist_gnn.partition(schema={"nodes": nodes}, out=tmp_path / "graph", parts=1)
    with mistake("about 1,792,0", "GB of disk", "train.every"):  # 112 days × 800 a day × 20,000
        labels(tmp_path / "graph", SPENDS, every="0.03 hours")


def test_count_distinct_is_right_for_many_long_windows_of_one_entity(tmp_path):
    rows = pd.DataFrame({"id": range(50_000), "day": range(50_000), "user": 0}).eval("code = id * 1.5")
    query = "PREDICT COUNT_DISTINCT(order.code, 0, 49900) FOR EACH user WHERE id = 0"
    assert list(labels(store(tmp_path / "graph", rows), query, at=range(30)).label) == [49_900] * 30


def test_a_run_resumes_with_the_splits_that_it_stored(clean, tmp_path):
    """An earlier release may have chosen other default splits."""
    times = ["2024-02-20", "2024-03-20"]
    first = train(clean / "graph", tmp_path / "run", SETTINGS, {"train.split_times": times})
    assert first["scored"] != json.loads((clean / "run/result.json").read_text())["scored"]
    old = shutil.copytree(
        tmp_path / "run", tmp_path / "old", ignore=shutil.ignore_patterns("snap*", "files-*")
    )
    spec = json.loads((old / "model.json").read_text())
    del spec[CHECKSUM]
    spec["config"]["train"]["split_times"] = None
    spec["config"]["output"] = str(old)
    (old / "model.json").write_text(json.dumps(spec))
    resumed = train(clean / "graph", old, SETTINGS, {"train.epochs": 2})
    assert (resumed["scored"], resumed["epochs"][0]) == (first["scored"], first["epochs"][0])
