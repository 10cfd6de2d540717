"""A graph that is synced each day equals one partitioned afresh, and its past stays as it was."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.changing import KEPT, KEYLESS, PRUNED, ChangingShop
from tests.support.history import content
from tests.support.processes import until
from tests.support.runs import EXACTLY, matrix, train
from tests.support.service import in_process

DAYS = 20


def stored(shop, path):
    dist_gnn.partition(schema=shop.schema, out=path, parts=2)
    return path


def fitted(shop, graph, run, windows):
    labels = pd.DataFrame({"id": shop.customers(KEPT)}).merge(pd.DataFrame({"time": [3, 5]}), how="cross")
    labels.assign(label=np.arange(len(labels)) % 2, split="train").to_csv(
        run.with_suffix(".csv"), index=False
    )
    settings = {"target": "customer", "labels": run.with_suffix(".csv"), "model.windows": windows}
    train(graph, run, EXACTLY, settings, {"train.epochs": 1, "model.layers": 3})
    return run


def scores(model, ids, at):
    return matrix(model.predict(ids=ids, at=at), ids)


@pytest.mark.parametrize("has_time", [False, True], ids=["no time", "corrected"])
def test_a_synced_graph_holds_what_a_fresh_one_does(has_time, tmp_path):
    shop = ChangingShop(1, has_time)
    graph = stored(shop, tmp_path / "graph")
    for day in range(1, DAYS + 1):
        shop.next_day()
        dist_gnn.update(graph, schema=shop.schema, sync=True, correct=has_time, compact=day == 9)
        if day % 5 == 0:
            assert content(graph, KEYLESS) == content(stored(shop, tmp_path / f"fresh-{day}"), KEYLESS)
    again = dist_gnn.update(graph, schema=shop.schema, sync=True, correct=has_time)
    assert (again["version"], "made_version" in again) == (DAYS + 2, False)


def test_the_present_follows_the_tables_and_only_deletions_move_the_past(tmp_path):
    shop = ChangingShop(2)
    graph = stored(shop, tmp_path / "graph")
    plain, windowed = (fitted(shop, graph, tmp_path / f"run-{len(each)}", each) for each in ([], [2, 9]))
    first_pruned = shop.customers(PRUNED)
    pruned_then = dist_gnn.load(windowed).predict(ids=first_pruned, at=5).set_index("id").scores
    kept, past, has_ended = shop.customers(KEPT), {}, Event()

    def ask():
        answers = []
        while not has_ended.wait(0.05):
            answers.append(client.post("/predict", json={"ids": kept, "at": 5}))
        return answers

    with in_process(windowed, follow=True) as client, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            for day in range(1, DAYS + 1):
                if day % 3 == 1:
                    past[shop.day] = scores(dist_gnn.load(windowed), kept, shop.day)
                shop.next_day()
                result = dist_gnn.update(graph, schema=shop.schema, sync=True, at=shop.day, compact=day == 12)
                if day in (6, 13, DAYS):
                    model, ids = dist_gnn.load(windowed), shop.customers(KEPT) + shop.customers(PRUNED)
                    for time, expected in past.items():
                        assert_allclose(scores(model, kept, time), expected, atol=1e-5)
                    fresh = dist_gnn.load(plain, graph=stored(shop, tmp_path / f"fresh-{day}"))
                    assert_allclose(
                        scores(dist_gnn.load(plain), ids, shop.day), scores(fresh, ids, shop.day), atol=1e-5
                    )
            until(lambda: client.get("/health").json()["graph_version"] == result["version"])
        finally:
            has_ended.set()
    answers = asking.result()
    assert {answer.status_code for answer in answers} == {200}
    assert len({answer.headers["x-graph-version"] for answer in answers}) > 1
    for answer in answers:
        assert_allclose([row["scores"] for row in answer.json()["predictions"]], past[5], atol=1e-5)
    left = sorted(set(first_pruned) & set(shop.customers(PRUNED)))
    assert not np.allclose(scores(model, left, 5), np.stack(pruned_then[left]), atol=1e-5)
    assert "made_version" not in dist_gnn.update(graph, schema=shop.schema, sync=True)
