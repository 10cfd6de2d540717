"""A what-if call gives what `predict` would after `update`, and stores nothing."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.history import History
from tests.support.runs import EXACTLY, matrix, mistake, predicted, train
from tests.support.service import in_process

IDS = [f"u{number}" for number in range(30)]
SUMMING = {"model.windows": [2, 9]}
CASES = {
    "plain": ("plain", {"model.name": "gcn"}),
    "plain, 8 bits": ("plain", {"model.edge_inputs": True, "model.feature_bits": 8}),
    "directed": ("directed", {"model.name": "chebnet"}),
    "summed": ("summed", {"model.edge_inputs": True, "model.degree_inputs": True}),
    "typed": ("typed", {"model.edge_inputs": True, "model.layers": 3}),
    "timed": ("timed", {"model.windows": [], "model.layers": 3}),
    "timed, windows": ("timed", SUMMING),
    "timed, a query": (
        "timed",
        {"query": "PREDICT COUNT(basket.*, 0, 1) FOR EACH user", "model.windows": []},
    ),
}


def trained(name, folder):
    kind, settings = CASES[name]
    history = History(kind, 0)
    history.store(folder / "graph", 2)
    train(folder / "graph", folder / "run", EXACTLY, {"train.epochs": 1}, settings)
    return history, folder / "run"


def random_call(history, changes_rows):
    """Edges among stored users, a third of which repeat a stored pair; a new user; and changed rows."""
    stored, has_time = history.tables["follows"], history.kind == "timed"
    edges = history._edges("follows", 9).drop(columns="share", errors="ignore")
    edges.loc[:2, ["a", "b"]] = stored.sample(3, random_state=history.random)[["a", "b"]].to_numpy()
    edges.loc[8, "a"] = "u99"
    edges = edges.assign(day=edges.day + 6) if has_time else edges
    call = {"nodes": {"user": history._rows("user", [99]).drop(columns="label")}, "edges": {"follows": edges}}
    if changes_rows:
        call["changed"] = {"user": history._rows("user", history.random.choice(30, 4, False))[["id", "size"]]}
        if "basket" in history.tables:
            baskets = history._rows("basket", history.random.choice(30, 4, False))
            call["changed"]["basket"] = baskets[["id", "vector"] + ["owner"] * (not has_time)]
    return call


def after_update(history, run, call, asked, folder):
    graph = shutil.copytree(run.parent / "graph", folder)
    edges = call["edges"]["follows"]
    if "share" in history.tables["follows"]:
        order = [2 * int(a[1:]) + int(b[1:]) for a, b in zip(edges.a, edges.b, strict=True)]
        edges = edges.assign(share=np.array(["train", "train", "train", "val", "test"])[np.array(order) % 5])
    changed = call.get("changed", {})
    nodes = [call["nodes"], changed]
    for number, tables in enumerate(nodes):
        for name, rows in tables.items():
            rows.to_parquet(folder.with_name(f"{folder.name}-{number}-{name}.parquet"))
    files = [f"{file.stem.split('-')[-1]}={file}" for file in sorted(folder.parent.glob(f"{folder.name}-*"))]
    dist_gnn.update(graph, nodes=files, edges={"follows": edges})
    return dist_gnn.load(run, graph=graph).predict(**asked)


def as_json(call):
    def records(rows):
        rows = rows.assign(vector=[row.tolist() for row in rows.vector]) if "vector" in rows else rows
        return rows.astype(object).where(rows.notna(), None).to_dict("records")

    return {key: {name: records(rows) for name, rows in tables.items()} for key, tables in call.items()}


@pytest.mark.parametrize("name", CASES)
def test_a_call_equals_an_update_through_predict_load_and_http(name, tmp_path):
    history, run = trained(name, tmp_path)
    model, column = dist_gnn.load(run), "label" if "query" in name else "scores"
    before = matrix(model.predict(ids=IDS), IDS, column)
    with in_process(run) as client:
        for number in range(3):
            call = random_call(history, changes_rows=number > 0 and "windows" not in name)
            has_at = history.kind == "timed" and number != 1  # by default, a user is seen at an early time
            asked = {"ids": IDS} | ({"at": 12} if has_at else {})
            updated = after_update(history, run, call, asked, tmp_path / f"updated{number}")
            expected = matrix(updated, IDS, column)
            answers = [
                predicted(run, tmp_path / "out.parquet", **asked, **call),
                model.predict(**asked, **call),
                pd.DataFrame(client.post("/predict", json=as_json(call) | asked).json()["predictions"]),
            ]
            for answer in answers:
                assert_allclose(matrix(answer[1:], IDS, column), expected, atol=1e-5)
            if has_at or history.kind != "timed":
                assert abs(expected - matrix(model.predict(**asked), IDS, column)).max() > 1e-4
    assert_allclose(matrix(model.predict(ids=IDS), IDS, column), before)
    assert dist_gnn.inspect(tmp_path / "graph")["version"] == 1


def test_concurrent_calls_never_see_each_others_rows(tmp_path):
    history, run = trained("typed", tmp_path)
    model, calls = dist_gnn.load(run), [random_call(history, True) for _ in range(4)]

    def ask(call):
        return matrix(model.predict(ids=IDS, **call), IDS)

    alone = list(map(ask, calls))
    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(ask, calls * 5)), alone * 5, atol=1e-6)


def test_with_time_what_a_call_cannot_do_is_refused(tmp_path):
    history, run = trained("timed, windows", tmp_path)
    model, basket = dist_gnn.load(run), history.tables["basket"].dropna()[:1]
    edge = history.tables["follows"].query("a != b")[:1]
    same = model.predict(ids=IDS, edges={"follows": edge}, changed={"basket": basket[["id", "owner"]]})
    assert_allclose(matrix(same, IDS), matrix(model.predict(ids=IDS), IDS), atol=1e-6)
    with mistake("follows", "update"):
        model.predict(ids=IDS, edges={"follows": edge.assign(weight=99.0)})
    with mistake("basket.owner", "update"):
        model.predict(ids=IDS, changed={"basket": basket[["id"]].assign(owner=None)})
    with mistake("'size'", "windows"):
        model.predict(ids=IDS, changed={"basket": basket[["id"]].assign(size=9.0)})


@pytest.mark.parametrize("kind", ["plain", "timed"])
def test_recommendations_follow_a_call_as_they_would_an_update(kind, tmp_path):
    history, run = History(kind, 1), tmp_path / "run"
    graph = history.store(tmp_path / "graph", 2)
    settings = {"task": "link_prediction", "target": "follows", "train.epochs": 1}
    train(graph, run, settings, {"model.windows": []} if kind == "timed" else {})
    model = dist_gnn.load(run)
    for number in range(2):
        call, asked = random_call(history, changes_rows=number > 0), {"ids": IDS, "top": 3}
        call |= {"nodes": {}, "edges": {"follows": call["edges"]["follows"][:8]}}  # without the new user
        expected = after_update(history, run, call, asked, tmp_path / f"updated{number}")
        assert_allclose(model.predict(**asked, **call).score, expected.score, atol=1e-5)
