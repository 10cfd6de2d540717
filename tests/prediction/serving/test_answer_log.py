"""`serve --log`, and `evaluate --log`."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from starlette.testclient import TestClient

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.prediction.serving.answer_log import LogSettings
from dist_gnn.prediction.serving.app import build_app
from dist_gnn.prediction.serving.live import Live
from tests.support.processes import until
from tests.support.runs import mistake, train
from tests.support.service import request, serving
from tests.support.timed import timed

ONCE = {"train.epochs": 1, "train.inductive": False}


def logging_to(folder, run, **settings):
    return TestClient(build_app(Live(run), None, log_to=LogSettings(Location(folder), **settings)))


def ask(client, **body):
    response = client.post("/predict", json=body)
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def counted(client, outcome):
    return float(re.search(rf'log_rows_total{{outcome="{outcome}".* (\S+)', client.get("/metrics").text)[1])


def small_graph(folder, node_labels=None):
    random = np.random.default_rng(0)
    nodes = pd.DataFrame(
        {"id": range(60), "x": random.normal(size=60), "split": ["train", "val", "test"] * 20}
    )
    edges = pd.DataFrame(
        {"src": range(60), "dst": np.roll(range(60), 1), "label": random.integers(2, size=60)}
    )
    if node_labels:
        nodes, edges = nodes.assign(label=node_labels(random)), edges.drop(columns="label")
    dist_gnn.partition(nodes, edges, folder / "graph", parts=1)
    return nodes, edges


def test_the_log_holds_what_was_answered_and_no_features(generated, trained, tmp_path):
    with logging_to(tmp_path, trained) as client:
        answers = ask(client, **request(generated), embeddings=True) + ask(client, ids=[3, 4])
        assert client.post("/predict", json={"ids": ["nobody"]}).status_code == 422
        assert client.post("/explain", json={"ids": [3]}).status_code == 200
        health = client.get("/health").json()
    rows = pd.read_parquet(tmp_path).sort_values("answered_at", kind="stable")
    assert " ".join(rows) == "id label scores answered_at model graph_version has_changes request"
    assert list(rows.id) == [str(answer["id"]) for answer in answers]
    assert list(rows.label) == [answer["label"] for answer in answers]
    np.testing.assert_array_equal(np.stack(rows.scores), [answer["scores"] for answer in answers])
    assert set(zip(rows.model, rows.graph_version, strict=True)) == {
        (health["model"], health["graph_version"])
    }
    assert list(rows.groupby("request", sort=False).size()) == [50, 2]
    assert (pd.Timestamp.now("UTC") - rows.answered_at).between(pd.Timedelta(0), pd.Timedelta("1h")).all()


def test_features_are_kept_on_request_once_for_each_body(generated, trained, tmp_path):
    bodies = [request(generated), {"ids": [3, 4]}]
    with logging_to(tmp_path, trained, with_features=True) as client:
        for body in bodies:
            ask(client, **body)
    assert list(map(json.loads, pd.read_parquet(tmp_path).sort_values("answered_at").body.dropna())) == bodies
    with mistake("--log-features", "--log"):
        dist_gnn.serve(trained, log_features=True)


def test_two_busy_servers_share_a_folder(trained, tmp_path):
    with (
        logging_to(tmp_path, trained, seconds=0.01) as one,
        logging_to(tmp_path, trained, seconds=0.01) as other,
        ThreadPoolExecutor(4) as pool,
    ):
        list(pool.map(lambda key: ask([one, other][key % 2], ids=[key]), range(60)))
    rows = pd.read_parquet(tmp_path)
    assert sorted(rows.id.astype(int)) == list(range(60))
    assert rows.request.is_unique


def test_an_unwritable_folder_fails_no_request_and_is_tried_again(trained, tmp_path, caplog):
    (tmp_path / "blocked").write_text("a file where the folder should be")
    with logging_to(tmp_path / "blocked/log", trained, seconds=0.01) as client:
        until(lambda: "answers are not logged" in caplog.text)
        ask(client, ids=[1, 2, 3])
        until(lambda: "has dropped 3 rows" in caplog.text)
        (tmp_path / "blocked").unlink()
        ask(client, ids=[4])
        until(lambda: counted(client, "written") == 1)
        assert counted(client, "dropped") == 3
    assert list(pd.read_parquet(tmp_path / "blocked/log").id) == ["4"]


def test_answers_beyond_the_room_are_dropped_and_counted(trained, tmp_path, caplog):
    client = logging_to(tmp_path, trained, room=20_000)  # not yet started, so nothing is written
    for key in range(10):
        ask(client, ids=[key])
    dropped = counted(client, "dropped")
    assert 0 < dropped < 10
    assert caplog.text.count("Answers come faster") == 1
    with client:
        until(lambda: counted(client, "written") == 10 - dropped)
    assert len(pd.read_parquet(tmp_path)) == 10 - dropped


def test_a_killed_server_leaves_all_but_its_last_answers(generated, trained, tmp_path):
    asked = []

    def has_written():
        asked.append(ask(client, ids=[len(asked)]))
        return counted(client, "written")

    with serving(trained, f"--log={tmp_path}") as client:
        written = until(has_written)
        ask(client, ids=[len(asked)])
        client.process.kill()
    keys = sorted(pd.read_parquet(tmp_path).id.astype(int))
    assert keys == list(range(len(keys))) and len(keys) >= written
    (tmp_path / ".0000.parquet.1234.draft").write_bytes(b"PAR1 what a kill in mid-write leaves")
    assert dist_gnn.evaluate(trained, log=tmp_path, labels=generated / "nodes.parquet")["count"] == len(keys)


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (lambda random: random.choice(["ant", "bee", "cat"], 60), {"train.calibrate": True}),
        (lambda random: random.random(60) < 0.4, {"train.threshold": 0.4, "train.metric": "roc_auc"}),
        (lambda random: [list(random.choice(list("abcd"), 2, replace=False)) for _ in range(60)], {}),
        (lambda random: random.normal(50, 9, 60), {"task": "node_regression"}),
    ],
    ids=["classes", "threshold", "several", "numbers"],
)
def test_logged_answers_score_as_the_same_split_does(tmp_path, labels, settings):
    nodes, _ = small_graph(tmp_path, labels)
    train(tmp_path / "graph", run := tmp_path / "run", ONCE, settings)
    with logging_to(tmp_path / "log", run) as client:
        ask(client, ids=list(range(60)))
    scores = dist_gnn.evaluate(run, log=tmp_path / "log", labels=nodes.query("split == 'test'")[::-1])
    expected = dist_gnn.evaluate(run)
    assert scores.keys() - expected.keys() == {"left_out", "unanswered_labels"}
    for name, value in expected.items():
        if name not in ("interval", "per_class", "top", "confusion"):
            assert scores[name] == pytest.approx(value, abs=1e-4), name
    assert scores.get("confusion") == expected.get("confusion")
    assert scores["interval"][0] <= scores["score"] <= scores["interval"][1]


def test_each_label_scores_its_first_answer_from_this_model(tmp_path):
    nodes, _ = small_graph(tmp_path, lambda random: random.normal(size=60))
    run, other, folder = tmp_path / "run", tmp_path / "other", tmp_path / "log"
    for seed, output in enumerate((run, other)):
        train(tmp_path / "graph", output, ONCE, {"task": "node_regression", "seed": seed})
    with logging_to(folder, other) as client:
        ask(client, ids=[1, 2, 3])
    labels = pd.DataFrame({"id": ["1", "2", "new", "3", "4"], "label": [1.0, 2, 3, 4, None]})
    with mistake("no answer of this run's model", "Give the run that was served"):
        dist_gnn.evaluate(run, log=folder, labels=labels)
    with logging_to(folder, run) as client:
        _, two = ask(client, ids=[1, 2], changed=[{"id": 1, "x": 9}, {"id": 2, "x": 9}])
        new, one, _, _ = ask(client, nodes=[{"id": "new", "x": 1}], ids=[1, 4, 5])
        ask(client, nodes=[{"id": "new", "x": -5}])
    scores = dist_gnn.evaluate(run, log=folder, labels=labels)
    errors = np.array([one["label"], two["label"], new["label"]]) - [1, 2, 3]
    assert scores["mae"] == pytest.approx(np.abs(errors).mean(), abs=1e-5)
    assert (scores["count"], scores["unanswered_labels"]) == (3, 1)
    assert scores["left_out"] == {"repeats": 2, "unlabelled": 2, "other_models": 3}

    with mistake("repeats a row", "one label for each id"):
        dist_gnn.evaluate(run, log=folder, labels=pd.concat([labels, labels]))
    with mistake("None of the 7 logged answers"):
        dist_gnn.evaluate(run, log=folder, labels=nodes[50:])
    with mistake("label"):
        dist_gnn.evaluate(run, log=folder, labels=nodes[["id"]])
    with mistake("has no answers"):
        dist_gnn.evaluate(run, log=tmp_path / "typo", labels=labels)
    with mistake("Give both"):
        dist_gnn.evaluate(run, log=folder)
    with mistake("Leave out --split, --against"):
        dist_gnn.evaluate(run, log=folder, labels=labels, split="val", against=other)
    shutil.copy(next((tmp_path / "graph").rglob("*.parquet")), folder / "stray.parquet")
    with mistake("did not write", "stray.parquet"):
        dist_gnn.evaluate(run, log=folder, labels=labels)


@pytest.mark.parametrize("day", [int, lambda day: f"2024-01-{int(day) + 1:02}"], ids=["numbers", "dates"])
def test_labels_with_times_match_the_answers_as_of_those_times(tmp_path, day):
    graph = timed("plain")
    labels = graph.labels().assign(time=lambda rows: rows.time.map(day))
    for name, column in {"user": "joined", "follows": "day"}.items():
        graph.tables[name][column] = graph.tables[name][column].map(day, na_action="ignore")
    labels.to_parquet(tmp_path / "labels.parquet")
    run = tmp_path / "run"
    train(graph.store(tmp_path / "graph").path, run, ONCE, {"labels": str(tmp_path / "labels.parquet")})
    with logging_to(tmp_path / "log", run) as client:
        ask(client, ids=[0, 1], at=day(10))
        answers = ask(client, ids=labels[["id", "time"]].to_dict("records"))
    scores = dist_gnn.evaluate(run, log=tmp_path / "log", labels=labels)
    assert (scores["count"], scores["left_out"]["unlabelled"]) == (len(labels), 2)
    expected = roc_auc_score(labels.label == "bee", [answer["scores"][1] for answer in answers])
    assert scores["roc_auc"] == pytest.approx(expected, abs=2e-3)


def test_pairs_are_scored_and_recommendations_are_only_kept(tmp_path):
    _, edges = small_graph(tmp_path)
    for task in ("edge_classification", "link_prediction"):
        train(tmp_path / "graph", tmp_path / task, ONCE, {"task": task})
    with logging_to(tmp_path / "pairs", tmp_path / "edge_classification") as client:
        answers = ask(client, pairs=edges[["src", "dst"]].to_dict("records"))
    turned = edges.rename(columns={"src": "dst", "dst": "src"})  # the graph is undirected
    scores = dist_gnn.evaluate(tmp_path / "edge_classification", log=tmp_path / "pairs", labels=turned)
    assert scores["accuracy"] == pytest.approx((edges.label == [row["label"] for row in answers]).mean())

    with logging_to(tmp_path / "top", tmp_path / "link_prediction") as client:
        answers = ask(client, ids=[1, 2], top=3)
    assert list(pd.read_parquet(tmp_path / "top").dst) == [str(row["dst"]) for row in answers]
    with mistake("classification and regression", "link_prediction"):
        dist_gnn.evaluate(tmp_path / "link_prediction", log=tmp_path / "top", labels=edges)
