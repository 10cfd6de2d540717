"""A server that takes up new graphs and models, and its metrics."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families

import dist_gnn
from tests.support.processes import until
from tests.support.runs import train
from tests.support.service import in_process

ASKED = {"ids": ["a"], "embeddings": True}


@pytest.fixture
def run(five, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_GNN_SCRATCH", str(tmp_path / "scratch"))
    train(
        shutil.copytree(five.path, tmp_path / "graph"),
        tmp_path / "run",
        {"cluster.scratch": tmp_path / "other"},
    )
    return tmp_path / "run"


def change(graph, value, **options):
    dist_gnn.update(
        graph,
        nodes=pd.DataFrame({"id": ["b"], "features": [[value] * 3]}),
        scratch=graph.parent / "other",
        **options,
    )


def test_every_answer_is_that_of_a_live_pair_and_old_files_go(run, tmp_path):
    has_ended = Event()
    expected = {}

    def ask():
        answers = []
        while not has_ended.wait(0.02):
            answers.append(client.post("/predict", json=ASKED))
        return answers

    def note(is_next):
        until(lambda: is_next(client.get("/health").json()))
        health = client.get("/health").json()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DIST_GNN_SCRATCH", str(tmp_path / "other"))
            expected[str(health["graph_version"]), health["model"]] = list(
                dist_gnn.load(run).predict(ids=["a"]).scores[0]
            )
        return health

    with in_process(run, follow=True) as client, ThreadPoolExecutor(2) as pool:
        first = note(bool)
        entries = len(list((tmp_path / "scratch").glob("[!.]*")))
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            change(tmp_path / "graph", 5.0)
            note(lambda health: health["graph_version"] == 2)
            train(tmp_path / "graph", run, {"seed": 1, "cluster.scratch": tmp_path / "other"}, overwrite=True)
            note(lambda health: health["model"] != first["model"])
            change(tmp_path / "graph", -5.0)
            note(lambda health: health["graph_version"] == 3)
            dist_gnn.update(tmp_path / "graph", compact=True, scratch=tmp_path / "other")
            note(lambda health: health["graph_version"] == 4)
        finally:
            has_ended.set()
        answers = [answer for each in clients for answer in each.result()]
        until(lambda: len(list((tmp_path / "scratch").glob("[!.]*"))) == entries, 60)
    assert {answer.status_code for answer in answers} == {200}
    for answer in answers:
        versions = answer.headers["x-graph-version"], answer.headers["x-model"]
        assert answer.json()["predictions"][0]["scores"] == pytest.approx(expected[versions], abs=1e-6)
    assert len({tuple(scores) for scores in expected.values()}) >= 4


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (each.name, each.labels.get("status")): each.value for family in families for each in family.samples
    }


def test_a_damaged_successor_is_refused_aloud_and_a_sound_one_taken(run, tmp_path, caplog):
    with in_process(run, follow=True) as client:
        before = client.post("/predict", json=ASKED).json()
        weights = (run / "model.safetensors").read_bytes()
        (run / "model.safetensors").write_bytes(weights[:-4] + b"oops")
        until(lambda: "problem" in client.get("/health").json())
        assert client.post("/predict", json=ASKED).json() == before
        assert "model.safetensors is damaged" in caplog.text
        change(tmp_path / "graph", 5.0)
        until(lambda: client.get("/health").json()["graph_version"] == 2)
        (run / "model.safetensors").write_bytes(weights)
        until(lambda: "problem" not in client.get("/health").json())

        copy = shutil.copytree(tmp_path / "graph", tmp_path / "copy")
        change(copy, 7.0)
        (new,) = {each.name for each in copy.iterdir()} - {
            each.name for each in (tmp_path / "graph").iterdir()
        }
        file = shutil.copytree(copy / new, tmp_path / "graph" / new) / "changes/nodes.parquet"
        file.write_bytes(bytes(file.stat().st_size))
        shutil.copy(copy / "manifest.json", tmp_path / "graph")
        until(lambda: "nodes.parquet is damaged" in caplog.text)
        assert client.post("/predict", json=ASKED).headers["x-graph-version"] == "2"
        assert client.post("/predict", json={}).status_code == 422
        found = metrics(client)
    assert [found["dist_gnn_requests_total", status] for status in ("200", "422")] == [3, 1]
    names = "errors_total", "request_seconds_count", "graph_version", "follow_failing"
    assert [found[f"dist_gnn_{name}", None] for name in names] == [1, 4, 2, 1]
