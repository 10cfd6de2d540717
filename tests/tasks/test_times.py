"""Reading times, splitting by them, and refusing what would leak."""

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from tests.support import stored
from tests.support.graphs import molecules
from tests.support.runs import mistake, predicted, train
from tests.support.service import in_process
from tests.support.timed import timed

DAYS = pd.Series(pd.date_range("2024-01-05", periods=20))
NODES = pd.DataFrame({"id": range(20), "day": DAYS, "label": np.arange(20) % 2})
EDGES = pd.DataFrame({"src": range(1, 20), "dst": range(19), "day": DAYS[1:].values})
BOTH = {"time_column": "day", "edge_time_column": "day"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    dist_gnn.partition(NODES, EDGES, folder / "graph", **BOTH)
    train(folder / "graph", folder / "run")
    return folder / "run"


@pytest.mark.parametrize(
    "days",
    [
        DAYS.dt.date,
        DAYS.dt.strftime("%d/%m/%Y"),
        DAYS.dt.strftime("%b %d, %Y"),
        DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        DAYS.dt.strftime("%Y-%m-%dT02:00:00+02:00"),
    ],
    ids=range(5),
)
def test_every_spelling_gives_the_same_times(days, tmp_path):
    dist_gnn.partition(NODES.assign(day=days), EDGES, tmp_path, **BOTH)
    assert list(pd.to_datetime(stored.nodes(tmp_path).time.sort_index(), unit="us")) == list(DAYS)


def test_times_that_cannot_be_compared_are_refused(run, tmp_path):
    with mistake("dates", "numbers", "'day'"):
        dist_gnn.partition(NODES, EDGES.assign(day=1), tmp_path / "a", **BOTH)
    with mistake("row 20", "'7'", "compared"):
        dist_gnn.partition(NODES.assign(day=[*DAYS[:19].astype(str), "7"]), EDGES, tmp_path / "a", **BOTH)
    with mistake("too large"):
        dist_gnn.partition(NODES.assign(day=2**60), EDGES, tmp_path / "a", time_column="day")
    with mistake("--at", "compared"):
        dist_gnn.load(run).predict(ids=[1], at=7)
    with mistake("2024-01-06", "2024-01-08"):
        dist_gnn.load(run).predict(ids=[3], at="2024-01-06")
    dist_gnn.partition(NODES.drop(columns="day"), EDGES, tmp_path / "untimed")
    with mistake("no times", "dates"):
        dist_gnn.load(run, graph=tmp_path / "untimed")
    for value in (7, "x", "", 1e400, [], "9999-99-99"):
        assert (
            in_process(run)
            .post("/predict", json={"ids": [{"id": 1, "time": str(value)}], "at": str(value)})
            .status_code
            == 422
        )


def test_examples_are_split_in_time_order(run, tmp_path):
    graph = run.parent / "graph"
    spans = {
        row["split"]: (row["first"], row["last"])
        for row in dist_gnn.inspect(graph)["times"]
        if row["table"] == "node"
    }
    assert spans == {
        "all": ("2024-01-05", "2024-01-24"),
        "train": ("2024-01-05", "2024-01-16"),
        "val": ("2024-01-17", "2024-01-20"),
        "test": ("2024-01-21", "2024-01-24"),
    }
    dist_gnn.train(
        {"graph": graph, "output": tmp_path, "cluster.workers": 0},
        "train.split_times=[2024-01-10, 2024-01-12]",
    )
    assert [dist_gnn.evaluate(tmp_path, split=name)["count"] for name in ("train", "val", "test")] == [
        5,
        2,
        13,
    ]


def test_settings_that_would_leak_are_refused(run, awkward, tmp_path):
    for settings in ({"model.label_inputs": True}, {"model.name": "spectral"}):
        with mistake("leak"):
            train(run.parent / "graph", tmp_path / "run", settings)
    NODES.assign(time=DAYS - pd.Timedelta(hours=1)).to_csv(tmp_path / "early.csv")
    with mistake("row 1", "before that node exists"):
        train(run.parent / "graph", tmp_path / "run", {"labels": tmp_path / "early.csv"})
    for settings in ({"sampling.method": "latest"}, {"train.split_times": [1, 2]}):
        with mistake("--time-column"):
            train(awkward.path, tmp_path / "run", settings)


def test_suspected_leaks_are_pointed_out(tmp_path, caplog):
    schema = timed().schema
    schema["nodes"]["user"]["table"]["split"] = np.resize(["train", "val", "test"], 36)
    del schema["nodes"]["order"]["time"], schema["edges"]["rated"]["time"]
    dist_gnn.partition(schema=schema, out=tmp_path)
    assert "'day' looks like a time" in caplog.text
    warnings = " ".join(dist_gnn.inspect(tmp_path)["warnings"])
    assert "splits of user overlap" in warnings
    assert "'order' look like events" in warnings


def test_a_time_from_a_link_needs_a_timed_type(tmp_path):
    schema = timed().schema
    schema["nodes"]["order"]["time"] = "item"
    with mistake("nodes.order.time", "product"):
        dist_gnn.partition(schema=schema, out=tmp_path)


def test_a_timed_run_explains_reports_and_needs_no_graph(run, tmp_path):
    found = dist_gnn.explain(run, 5, at="2024-01-11")
    assert {row["id"] for row in found["neighbours"]} == {3, 4, 6}
    assert "(age)" in {row["column"] for row in found["columns"]}
    dist_gnn.report(run, out=tmp_path / "report.html")
    assert "baseline" in (tmp_path / "report.html").read_text()
    alone = predicted(run, tmp_path / "alone.parquet", graph="none", nodes=NODES, edges=EDGES)
    np.testing.assert_allclose(
        np.stack(alone.scores), np.stack(dist_gnn.load(run).predict(ids=range(20)).scores), atol=1e-5
    )


def test_embeddings_graphs_and_untimed_links_work_with_time(tmp_path, caplog):
    graph = timed().store(tmp_path / "shop").path
    train(
        graph,
        tmp_path / "embedding",
        {"task": "embedding", "target": "follows", "model.clusters": 2, "train.epochs": 1},
    )
    assert len(predicted(tmp_path / "embedding", tmp_path / "out.parquet")) == 36
    tables, labels = molecules()
    tables.store(tmp_path / "molecules", graphs=labels, time_column="mass")
    train(tmp_path / "molecules", tmp_path / "graphs", {"task": "graph_classification", "train.epochs": 1})
    assert len(predicted(tmp_path / "graphs", tmp_path / "out.parquet")) == len(labels)
    assert "have no times" in caplog.text
    schema = timed().schema
    del schema["nodes"]["user"]["time"], schema["edges"]["follows"]["time"], schema["edges"]["rated"]["time"]
    dist_gnn.partition(schema=schema, out=tmp_path / "mixed")
    links = {"task": "link_prediction", "target": "rated", "train.metric": "recall@5", "train.epochs": 1}
    train(tmp_path / "mixed", tmp_path / "links", links)
    assert len(dist_gnn.load(tmp_path / "links").predict(ids=[30], top=2)) == 2


def test_a_table_that_events_link_to_is_not_taken_for_events(tmp_path):
    products = pd.DataFrame({"id": range(4), "maker": 0, "shelf": 1})
    orders = pd.DataFrame({"id": range(8), "day": range(8), "product": np.arange(8) % 4})
    nodes = {
        "maker": {},
        "shelf": {},
        "order": {"table": orders, "time": "day", "links": {"product": "product"}},
    }
    nodes["product"] = {"table": products, "links": {"maker": "maker", "shelf": "shelf"}}
    dist_gnn.partition(schema={"nodes": nodes}, out=tmp_path)
    assert "look like events" not in " ".join(dist_gnn.inspect(tmp_path)["warnings"])
