"""An example at time t sees exactly the graph made from the rows up to t."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.sampling.neighbours import Draw
from dist_gnn.kernels.segments import ends_until
from dist_gnn.loader.worker import Worker
from dist_gnn.prediction.predictor import Predictor
from tests.support import stored
from tests.support.runs import EXACTLY, NOISILY, crashing_after, losses, matrix, models, predicted, train
from tests.support.service import in_process
from tests.support.timed import Timed, timed

KINDS = pytest.mark.parametrize("kind", ["plain", "typed"])
LATEST = {"sampling.method": "latest", "sampling.fanouts": 2}
CORE = {name: {"model.name": name} for name in ("graphsage", "gcn")}
CORE["chebnet"] = {"model.name": "chebnet", "model.lambda_max": "auto"}
CORE["inputs"] = LATEST | {"model.degree_inputs": True, "model.embeddings": True, "model.edge_inputs": True}
EDGE_TASKS = {
    "links": {"task": "link_prediction", "target": "follows", "train.split_times": [7, 9]},
    "foreign keys": {"task": "link_prediction", "target": "order.basket", "train.split_times": [7, 9]},
    "edges": {"task": "edge_classification", "train.split_times": [7, 9]},
}


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """`graph(kind, time)` has only the rows up to then, and is in other parts."""

    @cache
    def made(kind, time=None):
        tables = timed(kind) if time is None else timed(kind).until(time)
        folder = tmp_path_factory.mktemp("timed")
        timed(kind).labels().query(f"time <= {time or 9}").to_csv(folder / "labels.csv", index=False)
        return tables.store(folder / "graph", parts=3 if time is None else 1)

    return made


def fit(graph, output, *settings):
    labels = {} if any("task" in each for each in settings) else {"labels": graph.path.parent / "labels.csv"}
    return train(graph.path, output, {"train.epochs": 2}, labels, *settings)


@KINDS
@pytest.mark.parametrize("settings", CORE.values(), ids=CORE)
def test_training_and_predicting_equal_those_on_a_graph_of_the_past(graph, kind, settings, tmp_path):
    asked = graph(kind).labels().query("time in (2, 6, 9)")[["id", "time"]]
    whole = fit(graph(kind), tmp_path / "run", EXACTLY, settings)
    mixed = predicted(tmp_path / "run", tmp_path / "mixed.parquet", ids=asked)
    everything = predicted(tmp_path / "run", tmp_path / "all.parquet", at=6)
    assert_allclose(
        losses(whole), losses(fit(graph(kind, 6), tmp_path / "past", EXACTLY, settings)), atol=1e-4
    )
    assert mixed[["id", "time"]].values.tolist() == asked.values.tolist()
    for time in (2, 9, 6):
        expected = predicted(
            tmp_path / "run", tmp_path / "then.parquet", graph=graph(kind, time).path, at=time
        )
        found = mixed[mixed.time == time]
        assert_allclose(np.stack(found.scores), matrix(expected, found.id), atol=1e-4)
    assert sorted(everything.id) == sorted(expected.id)
    assert_allclose(np.stack(everything.scores), matrix(expected, everything.id), atol=1e-4)


@pytest.mark.parametrize("settings", EDGE_TASKS.values(), ids=EDGE_TASKS)
def test_tasks_on_edges_train_as_on_a_graph_of_the_past(graph, on_machines, settings, tmp_path):
    past = fit(graph("typed", 6), tmp_path / "past", EXACTLY, settings)
    with on_machines(1, 1):
        whole = fit(graph("typed"), tmp_path / "run", EXACTLY, settings)
    assert_allclose(losses(whole), losses(past), atol=1e-4)
    assert dist_gnn.evaluate(tmp_path / "run", baselines=True)["score"] == pytest.approx(
        whole["test"], abs=1e-3
    )


@pytest.mark.parametrize("kernels", ["dgl", "torch"])
@pytest.mark.parametrize("method", ["neighbour", "repeatable", "labor", "latest"])
@pytest.mark.parametrize("task", ["node_classification", "link_prediction"])
def test_draws_and_degrees_come_from_exactly_the_past(graph, monkeypatch, kernels, method, task, tmp_path):
    monkeypatch.setenv("DIST_GNN_KERNELS", kernels)
    tables = graph("plain").tables
    train(
        graph("plain").path,
        tmp_path / "run",
        {"task": task, "train.epochs": 1},
        LATEST if method == "latest" else {},
    )
    nodes = stored.nodes(graph("plain").path).node
    joined = tables["user"].set_index("id").joined
    edges = pd.concat([tables["follows"], tables["follows"].rename(columns={"a": "b", "b": "a"})])
    edges = edges.query("a != b").groupby(["a", "b", "day"], dropna=False).weight.max().reset_index()
    edges["since"] = np.fmax(edges.day, np.fmax(edges.a.map(joined), edges.b.map(joined))).fillna(-np.inf)
    asked = [(key, time) for key in nodes.index for time in (0, 3, 4.5, 9)]
    with Predictor.open(tmp_path / "run").hosted(Worker(Scratch(), torch.device("cpu"))) as inference:
        then = inference.graph.as_of(torch.tensor([time for _, time in asked]).double())
        draw = Draw(3, labor=method == "labor", repeatable=method == "repeatable")
        found = then.neighbours(torch.tensor([nodes[key] for key, _ in asked]).int(), draw)
    drawn = zip(*(values.split(found.counts.tolist()) for values in (found.sources, found.ages)), strict=True)
    for (key, time), total, degree, (sources, ages) in zip(
        asked, found.totals, found.degrees, drawn, strict=True
    ):
        own = edges[edges.b == key]
        own = own[own.since < time] if task == "link_prediction" else own[own.since <= time]
        assert (total, len(sources), degree) == (len(own), min(3, len(own)), pytest.approx(own.weight.sum()))
        expected = np.where(own.since > -np.inf, (1 + np.log1p(time - own.since)) / 4, 0)
        for source, age in zip(sources.tolist(), ages.tolist(), strict=True):
            assert ((nodes[own.a].to_numpy() == source) & np.isclose(expected, age)).any()
        if method == "latest":
            assert_allclose(ages, expected[np.argsort(own.since.to_numpy())][-3:], rtol=1e-5)


def test_the_binary_search_agrees_with_numpy():
    random = np.random.default_rng(0)
    spans = [np.sort(random.integers(6, size=size)) for size in random.integers(40, size=200) ** 2 // 40]
    indptr = torch.tensor([0, *map(len, spans)]).cumsum(0).int()
    until = random.integers(-1, 7, size=len(spans))
    expected = [np.searchsorted(span, time, side="right") for span, time in zip(spans, until, strict=True)]
    times = torch.tensor(np.concatenate(spans)).double()
    ends = ends_until(times, indptr[:-1], indptr[1:], torch.tensor(until).double())
    assert (ends - indptr[:-1]).tolist() == expected


def test_labels_that_only_the_future_gives_away_stay_at_chance(tmp_path):
    labels = np.random.default_rng(0).integers(2, size=600)
    nodes = pd.DataFrame({"id": range(602), "sign": [0] * 600 + [-1, 1], "label": [*labels, None, None]})
    nodes["day"] = [*range(600), None, None]
    edges = pd.DataFrame({"src": range(600), "dst": 600 + labels, "day": np.arange(600) + 0.5})
    scores = {}
    for name, flags in {"with": {"time_column": "day", "edge_time_column": "day"}, "without": {}}.items():
        dist_gnn.partition(nodes, edges, tmp_path / name, features="sign", **flags)
        scores[name] = train(tmp_path / name, tmp_path / f"{name}-run", {"train.batch_size": 64})["test"]
    assert scores["with"] < 0.62
    assert scores["without"] > 0.98


@pytest.mark.parametrize("settings", [{}, EDGE_TASKS["links"]], ids=["nodes", "links"])
def test_a_resumed_run_equals_an_unbroken_one(graph, settings, tmp_path):
    settings = NOISILY | settings | {"train.batch_size": 32}
    whole = fit(graph("typed"), tmp_path / "whole", settings)
    with crashing_after(3):
        fit(graph("typed"), tmp_path / "broken", settings)
    assert_allclose(losses(fit(graph("typed"), tmp_path / "broken", settings)), losses(whole), rtol=1e-6)


@pytest.mark.gpu
@KINDS
@pytest.mark.parametrize("settings", [CORE["gcn"], CORE["inputs"], EDGE_TASKS["links"]], ids=str)
def test_a_gpu_trains_as_the_cpu(graph, kind, settings, tmp_path):
    on_cpu, on_gpu = (
        fit(graph(kind), tmp_path / str(n), EXACTLY, settings, {"cluster.gpus": n}) for n in (0, 1)
    )
    assert_allclose([*losses(on_gpu), on_gpu["test"]], [*losses(on_cpu), on_cpu["test"]], atol=1e-3)
    fit(graph(kind), tmp_path / "sampled", NOISILY, {"cluster.gpus": 1, "train.batch_size": 64})


@pytest.mark.parametrize("settings", CORE.values(), ids=CORE)
def test_new_rows_are_predicted_as_on_a_graph_that_contains_them(graph, settings, tmp_path):
    tables = graph("typed").tables
    users = [0, 2, 9, 20]
    is_new = {"user": tables["user"].id.isin(users), "product": tables["product"].id < 0}
    is_new["follows"] = tables["follows"][["a", "b"]].isin(users).any(axis=1)
    is_new["rated"] = tables["rated"].a.isin(users)
    is_new["basket"] = tables["basket"].owner.isin(users)
    is_new["order"] = tables["order"].basket.isin(tables["basket"].id[is_new["basket"]]) | (
        tables["order"].id < 9
    )
    rest = Timed({name: rows[~is_new[name]] for name, rows in tables.items()}).store(tmp_path / "rest")
    new = {name: rows[is_new[name]] for name, rows in tables.items()}
    edges = {name: new.pop(name) for name in ("follows", "rated")}
    train(rest.path, tmp_path / "run", settings, {"train.epochs": 1})
    old = graph("typed").labels().query("id not in @users")[["id", "time"]]
    predictor = dist_gnn.load(tmp_path / "run")
    found = predictor.predict(new, edges, ids=old)
    whole = dist_gnn.load(tmp_path / "run", graph=graph("typed").path)
    expected = whole.predict(ids=pd.concat([new["user"][["id"]], old]))
    assert_allclose(np.stack(found.scores), np.stack(expected.scores), atol=1e-4)

    def records(rows):
        return rows.astype(object).where(rows.notna(), None).to_dict("records")

    body = {"nodes": {name: records(rows) for name, rows in new.items()}, "ids": records(old)}
    body["edges"] = {name: records(rows) for name, rows in edges.items()}
    for at in (None, 8):
        answer = (
            in_process(tmp_path / "run")
            .post("/predict", json=body | {"at": at} | ({"ids": []} if at else {}))
            .json()
        )
        expected = whole.predict(ids=new["user"][["id"]], at=at) if at else expected
        assert_allclose(
            [row["scores"] for row in answer["predictions"]], np.stack(expected.scores), atol=1e-4
        )


def test_recommendations_and_pairs_equal_those_on_a_graph_of_the_past(graph, tmp_path):
    result = fit(graph("plain"), tmp_path / "run", EDGE_TASKS["links"], {"train.metric": "recall@5"})
    assert dist_gnn.evaluate(tmp_path / "run", fanouts=[15, 10], baselines=True)["score"] == result["test"]
    tops = [
        predicted(tmp_path / "run", tmp_path / "top.parquet", graph=each.path, top=3, at=2).sort_values(
            ["src", "rank"]
        )
        for each in (graph("plain"), graph("plain", 2))
    ]
    assert_allclose(tops[0][["src", "score"]], tops[1][["src", "score"]], atol=1e-4)
    pairs = tops[0][["src", "dst"]].assign(time=2)
    assert_allclose(dist_gnn.load(tmp_path / "run").predict(pairs=pairs).score, tops[0].score, atol=1e-4)


@models("gat", "mpnn", "gin", "dcnn", "fixed_point", "nn4g", "graphsage,layers=1,residual=true")
def test_other_models_agree_between_batches_and_a_pass(graph, model, tmp_path):
    fit(graph("plain"), tmp_path / "run", model, {"train.epochs": 1})
    mixed = predicted(tmp_path / "run", tmp_path / "own.parquet").set_index("id", drop=False)
    ids = graph("plain").tables["user"].query("joined == 1").id
    expected = predicted(tmp_path / "run", tmp_path / "all.parquet", at=1)
    assert_allclose(matrix(mixed, ids), matrix(expected, ids), atol=1e-4)
