"""A server in shards, without Ray: its shards are in this process, and talk over TCP."""

import gc
import shutil
from contextlib import ExitStack

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.prediction.serving.live import Live
from tests.support.processes import until
from tests.support.runs import mistake
from tests.support.service import in_process, request, role, shard


def scores(client, body):
    answer = client.post("/predict", json=body)
    assert answer.status_code == 200, answer.text
    return [row["scores"] for row in answer.json()["predictions"]]


def test_a_missing_shard_gives_503_and_then_any_shard_answers(trained, generated):
    body, directory = request(generated), {}
    first = shard(trained, 0, 2, directory)
    assert first.post("/predict", json=body).status_code == first.get("/health").status_code == 503
    second = shard(trained, 1, 2, directory)
    for client in (first, second):
        assert_allclose(scores(client, body), scores(in_process(trained), body), atol=1e-5)


def test_shards_answer_a_what_if_call_as_one_server_does(trained, generated):
    stored = pd.read_parquet(generated / "edges.parquet")[["src", "dst"]][:2].to_dict("records")
    changed = request(generated)["nodes"][0] | {"id": 1}
    body = {"edges": [*stored, {"src": 1, "dst": 2}], "changed": [changed], "ids": [1, 2, stored[0]["src"]]}
    directory = {}
    for client in [shard(trained, number, 2, directory) for number in range(2)]:
        assert_allclose(scores(client, body), scores(in_process(trained), body), atol=1e-5)


@pytest.mark.parametrize("follow", [True, False], ids=["following", "after a loss"])
def test_shards_move_to_a_new_version_together(trained, generated, tmp_path, follow):
    graph, directory = shutil.copytree(generated / "graph", tmp_path / "graph"), {}
    ids = {"ids": [row["id"] for row in request(generated)["nodes"]]}
    with ExitStack() as stack:
        first = stack.enter_context(shard(trained, 0, 2, directory, graph, follow))
        second = (
            shard(trained, 1, 2, directory, graph, True)
            if follow
            else Live(trained, graph, role=role(1, 2, directory))
        )
        dist_gnn.update(graph, nodes=generated / "new_nodes.parquet", edges=generated / "new_edges.parquet")
        assert first.get("/health").json()["graph_version"] == 1  # the second has not moved yet
        if not follow:
            del second
            gc.collect()
            second = shard(trained, 1, 2, directory, graph)
        stack.enter_context(second)
        for client in (first, second):
            until(lambda: client.get("/health").json().get("graph_version") == 2)  # noqa: B023
            assert_allclose(scores(client, ids), scores(in_process(trained), request(generated)), atol=1e-5)


def test_shards_and_replicas_are_not_mixed(trained):
    with mistake("--shards 2", "--workers"):
        dist_gnn.serve(trained, shards=2, workers=3)
