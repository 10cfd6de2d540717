import json
import random
import shutil
import socket
from contextlib import ExitStack

import numpy as np
import pytest
from numpy.testing import assert_allclose
from starlette.testclient import TestClient

import dist_gnn
from dist_gnn.prediction.serving.app import MAX_BODY, MAX_QUEUE, build_app
from dist_gnn.prediction.serving.live import Live
from tests.support import graphs
from tests.support.processes import until
from tests.support.runs import mistake, predicted, train
from tests.support.service import in_process, request, serving

NODE = {"id": "new", "features": [0.5] * 16}


@pytest.fixture(scope="module")
def client(trained):
    with serving(trained) as client:
        yield client


def test_answers_equal_predicts(client, trained, generated, tmp_path):
    answer = client.post("/predict", json=request(generated)).json()
    new = {name: generated / f"new_{name}.parquet" for name in ("nodes", "edges")}
    expected = predicted(trained, tmp_path / "out.parquet", **new)
    assert answer["classes"] == [0, 1, 2, 3]
    assert [(row["id"], row["label"]) for row in answer["predictions"]] == list(
        zip(expected.id, expected.label, strict=True)
    )
    assert_allclose([row["scores"] for row in answer["predictions"]], np.stack(expected.scores), atol=1e-6)
    assert "nodes" in str(client.get("/openapi.json").json()["paths"]["/predict"])
    assert client.get("/docs").status_code == 200


def test_ids_of_mixed_types_come_back_as_sent(client):
    ids = ["new", 10**6, "007", 2**70]
    body = {"nodes": [NODE | {"id": key} for key in ids], "edges": [{"src": key, "dst": 5} for key in ids]}
    assert [row["id"] for row in client.post("/predict", json=body).json()["predictions"]] == ids


@pytest.mark.parametrize(
    ("body", "status", "word"),
    [
        ("{", 400, "JSON"),
        ('{"nodes": [{"id": ' + "[" * 100_000, 400, "JSON"),
        (" " * (MAX_BODY + 1), 413, "MiB"),
        ({}, 422, "nodes"),
        ({"nodes": [5]}, 422, "nodes[0]"),
        ({"nodes": [NODE], "edge": []}, 422, "edge"),
        ({"nodes": [NODE] * 1001}, 413, "nodes"),
        ({"nodes": [NODE, NODE]}, 422, "duplicate"),
        ({"nodes": [{"id": "new"}]}, 422, "features"),
        ({"nodes": [NODE | {"features": [1]}]}, 422, "instead of 16"),
        ({"nodes": [NODE | {"features": [float("nan")] * 16}]}, 422, "features"),
        ({"nodes": [NODE | {"id": 5}]}, 422, "already stored"),
        ({"nodes": [NODE, {"id": "bare"}]}, 422, "nodes[1] has no 'features'"),
        ({"nodes": [NODE | {"features": [[1] * 16]}]}, 422, "nested"),
        ({"nodes": [NODE | {"features": "x" * 10**6}]}, 422, "features"),
        ({"nodes": [NODE], "edges": [{}] * 500_000}, 413, "objects"),
        ({"nodes": [NODE], "edges": [{"src": "new", "dst": "lost"}]}, 422, "'dst'"),
        ({"nodes": [NODE], "edges": [{"src": "new", "dst": 5, "weight": -1}]}, 422, "weight"),
    ],
    ids=range(18),
)
def test_a_bad_request_names_its_field(client, body, status, word):
    answer = client.post("/predict", content=body if isinstance(body, str) else json.dumps(body))
    assert (answer.status_code, word in answer.json()["detail"]) == (status, True)
    assert len(answer.text) < 700
    assert " --" not in answer.text


def test_fields_that_the_model_does_not_read_are_ignored(client):
    edges = [{"src": "new", "dst": key} for key in range(2000)]
    plain, noted = (
        client.post("/predict", json={"nodes": [NODE], "edges": rows}).json()
        for rows in (edges, [edge | {"meta": {f"k{edge['dst']}": 1}} for edge in edges])
    )
    assert noted["predictions"] == plain["predictions"]


def test_a_server_needs_the_stored_graph_no_longer(trained, generated, tmp_path):
    graph = shutil.copytree(generated / "graph", tmp_path / "graph")
    client = TestClient(build_app(Live(trained, graph), None))
    shutil.rmtree(graph)
    body = {"nodes": [NODE], "edges": [{"src": "new", "dst": 5}], "ids": [7]}
    assert client.post("/predict", json=body).json() == in_process(trained).post("/predict", json=body).json()


def test_no_value_anywhere_causes_a_server_error_or_changes_later_answers(tmp_path):
    tables = graphs.five()
    row = {"id": "f", "size": 1.5, "kind": "u", "member": True, "day": "2024-01-31", "vector": [1, 2]}
    nodes = tables.nodes.drop(columns="features").assign(
        size=range(5), kind="u", member=True, day="2024-01-30", vector=[[1, 2]] * 5
    )
    train(graphs.Tables(nodes, tables.edges).store(tmp_path / "graph").path, tmp_path / "run")
    client, chance, edge = (
        in_process(tmp_path / "run"),
        random.Random(0),
        {"src": "f", "dst": "a", "weight": 1},
    )
    before = client.post("/predict", json={"nodes": [row], "edges": [edge]})
    odd = [
        None,
        True,
        -1,
        2**63,
        10**400,
        1e308,
        float("inf"),
        "",
        "x",
        "\0",
        "[",
        "1,5",
        "9999-99-99",
        [],
        [[]],
        [None, 1],
    ]
    odd += [["a", 1], [1e308, 1], [10**400, 1], [[1], [2]], [{}, {}], {}, {"a": []}, "[1, x]", "0001-01-01"]
    for value in odd:
        for name in [*row, *edge]:
            rows, edges = [row | {name: value}], [edge | {name: value}]
            if chance.random() < 0.5:
                rows, edges = [row | {"id": "g"}, *rows], [edge | {"src": "g"}, *edges]
            assert (
                client.post("/predict", content=json.dumps({"nodes": rows, "edges": edges})).status_code < 500
            )
    assert before.status_code == 200
    assert client.post("/predict", json={"nodes": [row], "edges": [edge]}).json() == before.json()


def test_a_full_queue_gets_503_and_drains(client):
    def status_after_stalling(count):
        for _ in range(count):
            stalled = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port)))
            stalled.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n")
        return client.post("/predict", json={"nodes": [NODE]}).status_code

    with ExitStack() as stack:
        assert status_after_stalling(MAX_QUEUE - 1) == 200
        until(lambda: status_after_stalling(1) == 503, 10)  # a whole request may overtake a stalled one
        assert client.get("/health").status_code == 200
    until(lambda: client.post("/predict", json={"nodes": [NODE]}).status_code == 200, 60)


def test_too_large_a_neighbourhood_gets_413(trained, generated, monkeypatch):
    monkeypatch.setattr("dist_gnn.prediction.batches.MAX_EDGES", 100)
    answer = in_process(trained).post("/predict", json=request(generated))
    assert (answer.status_code, "fewer nodes" in answer.text) == (413, True)


def test_an_open_address_needs_a_token_which_requests_must_carry(trained):
    with mistake("token"):
        dist_gnn.serve(trained, host="0.0.0.0")
    client = in_process(trained, "secret")
    headers = [{}, {"Authorization": "Bearer guess"}, {"Authorization": "Bearer secret"}]
    assert [client.post("/predict", json={"nodes": [NODE]}, headers=h).status_code for h in headers] == [
        401,
        401,
        200,
    ]
