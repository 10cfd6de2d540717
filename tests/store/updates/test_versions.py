"""Versions, retries, competing writers, kills and compaction."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dist_gnn
from dist_gnn.events import listening
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.store.reader import StoredGraph
from tests.support import graphs
from tests.support.history import History, content
from tests.support.runs import command, crashing_after, losses, mistake, predicted, train, weights

NEW = pd.DataFrame({"id": ["f"], "features": [[1.0, 2.0, 3.0]], "label": ["x"], "split": ["train"]})


def pairs(*words):
    return pd.DataFrame(map(list, words), columns=["src", "dst"])


def ids(*keys):
    return pd.DataFrame({"id": keys})


@pytest.fixture
def graph(five, tmp_path):
    return shutil.copytree(five.path, tmp_path / "graph")


def test_earlier_versions_stay_until_compacting_erases_them(graph, tmp_path):
    first = content(graph)
    pairs("fa").to_csv(tmp_path / "edges.csv", index=False)
    NEW.to_parquet(tmp_path / "nodes.parquet")
    assert (
        command(
            "update", graph, "--nodes", tmp_path / "nodes.parquet", "--edges", f"edge={tmp_path}/edges.csv"
        ).returncode
        == 0
    )
    dist_gnn.update(graph, remove_nodes=ids("c"))
    sizes = [
        [dist_gnn.inspect(f"{graph}{at}")[key] for key in ("version", "nodes", "edges")]
        for at in ("@1", "@2", "")
    ]
    assert sizes == [[1, 5, 16], [2, 6, 18], [3, 5, 14]]
    assert content(f"{graph}@1") == first
    assert "would pay" in dist_gnn.inspect(graph)["compacting"]
    opened = StoredGraph(Location(graph))
    last = content(graph)
    assert dist_gnn.update(graph, compact=True)["version"] == 4
    assert content(graph) == last
    for file in graph.rglob("*.parquet"):
        assert "c" not in list(pd.read_parquet(file).get("id", []))
    with mistake("@3", "--compact"):
        dist_gnn.inspect(f"{graph}@3")
    with mistake("@3", "--compact", "in use"):
        list(opened.scan("nodes", ["id"]))
    with mistake("@9", "does not exist"):
        dist_gnn.inspect(f"{graph}@9")


def test_a_path_with_an_at_sign_wins(graph, awkward, tmp_path):
    shutil.copytree(awkward.path, tmp_path / "graph@1")
    assert dist_gnn.inspect(tmp_path / "graph@1")["nodes"] == 60


def test_a_retry_is_skipped(graph, caplog):
    for _ in range(2):
        assert dist_gnn.update(graph, nodes=NEW, remove_nodes=ids("c"))["version"] == 2
    assert "skipped" in caplog.text
    for _ in range(2):
        assert dist_gnn.update(graph, remove_nodes=ids("d"), compact=True)["version"] == 4


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({}, ["--compact"]),
        ({"edges": pairs("az")}, ["'z'", "--drop-unknown"]),
        ({"remove_nodes": ids("z")}, ["'z'"]),
        ({"edges": pairs("fa"), "remove_nodes": ids("a"), "nodes": NEW}, ["'a'"]),
        ({"nodes": NEW.drop(columns="features")}, ["'f'", "'features'"]),
        ({"nodes": NEW.assign(features=[[1.0]])}, ["instead of 3"]),
        ({"nodes": pd.concat([NEW, NEW])}, ["duplicate"]),
        ({"nodes": {"nod": NEW}}, ["'node'"]),
        ({"edges": pairs("ac").assign(weight=2)}, ["weight"]),
        ({"remove_nodes": ids(*"abcde")}, ["0 nodes"]),
    ],
    ids=range(10),
)
def test_a_mistake_is_named_and_changes_nothing(graph, given, words):
    before = sorted(graph.rglob("*"))
    with mistake(*words):
        dist_gnn.update(graph, **given)
    assert sorted(graph.rglob("*")) == before


def test_an_edge_is_changed_by_removing_and_adding_it(tmp_path):
    graph = (
        graphs.Tables(graphs.five().nodes, pairs("ab", "bc").assign(label=1)).store(tmp_path / "graph").path
    )
    with mistake("another label", "--remove-edges"):
        dist_gnn.update(graph, edges=pairs("ba").assign(label=2))
    with mistake("'high'", "int64"):
        dist_gnn.update(graph, edges=pairs("ae").assign(label="high"))
    dist_gnn.update(graph, edges=pairs("ba").assign(label=2), remove_edges=pairs("ab"))
    assert sum("('label', 2)" in row for row in content(graph)) == 2


def test_inherited_times_outlive_their_row(tmp_path):
    history = History("timed", 0)
    graph = history.store(tmp_path / "graph", parts=2)
    orders = [row for row in content(graph) if "('node', 'order')" in row]
    dist_gnn.update(graph, remove_nodes={"basket": history.tables["basket"]}, compact=True)
    assert [row for row in content(graph) if "('node', 'order')" in row] == orders


def test_a_run_resumes_on_its_version_and_predicts_on_the_latest(graph, tmp_path):
    whole = train(graph, tmp_path / "whole")
    with crashing_after(2):
        train(graph, tmp_path / "run", {"cluster.checkpoint_seconds": 0, "train.batch_size": 1})
    dist_gnn.update(graph, nodes=NEW, edges=pairs("fa"))
    assert train(graph, tmp_path / "run", {"train.batch_size": 1})["epochs"][-1]["steps"] == 3
    dist_gnn.update(graph, remove_edges=pairs("cd"))
    found = [sorted(predicted(tmp_path / "run", tmp_path / "out.parquet", since=n).id) for n in (1, 2, 3)]
    assert found == [list("abcdef"), list("abcdef"), []]
    assert len(predicted(tmp_path / "run", tmp_path / "out.parquet")) == 6
    np.testing.assert_allclose(losses(train(f"{graph}@1", tmp_path / "first")), losses(whole))
    dist_gnn.update(graph, compact=True)
    with mistake("@1", "--compact", "init_from"):
        train(graph, tmp_path / "whole", {"train.epochs": 9})


def test_a_running_job_is_disturbed_by_neither_updates_nor_compacting(graph, tmp_path):
    calm = train(graph, tmp_path / "calm")

    def meddle(entry):
        dist_gnn.update(graph, nodes=NEW.assign(id=f"new{entry['epoch']}"), compact=entry["epoch"] > 1)

    busy = train(graph, tmp_path / "busy", on_epoch=meddle)
    assert [*losses(busy), busy["test"]] == [*losses(calm), calm["test"]]


@pytest.mark.parametrize(("task", "machines"), [("node_classification", 1), ("link_prediction", 2)])
def test_a_refit_is_not_disturbed_by_compacting(awkward, task, machines, tmp_path, on_machines):
    graph = shutil.copytree(awkward.path, tmp_path / "graph")
    settings = {"task": task, "train.refit": True, "train.epochs": 2, "cluster.workers": 2 * (machines - 1)}

    def erase(_):
        dist_gnn.update(graph, remove_nodes=awkward.nodes[:1][["id"]], compact=True, key="once")

    with on_machines(1, 1) if machines > 1 else nullcontext():
        train(graph, tmp_path / "busy", settings, on_epoch=erase)
        train(awkward.path, tmp_path / "calm", settings)
    assert dist_gnn.inspect(graph)["version"] == 3
    for name, values in weights(tmp_path / "calm").items():
        np.testing.assert_allclose(weights(tmp_path / "busy")[name], values, atol=1e-6)


def test_of_two_compactions_on_one_machine_the_first_wins_and_the_second_says_so(graph):
    dist_gnn.update(graph, nodes=NEW)
    refusals = []

    def rival(event):
        if "merging" in event.activity and not refusals:
            with pytest.raises(dist_gnn.UserError, match="Another command is compacting") as caught:
                dist_gnn.update(graph, remove_nodes=ids("a"), compact=True)
            refusals.append(caught)

    with listening(rival):
        result = dist_gnn.update(graph, compact=True)
    assert refusals and (result["version"], result["nodes"]) == (3, 6)


@pytest.mark.parametrize("is_in_use", [False, True])
def test_compacting_erases_all_that_scratch_has_of_earlier_versions(graph, is_in_use, tmp_path, monkeypatch):
    monkeypatch.setenv("DIST_GNN_SCRATCH", str(tmp_path / "scratch"))
    dist_gnn.update(graph, nodes=NEW)
    settings = {"sampling.exact_outer": True, "train.epochs": 2}

    def erase(_=None):
        dist_gnn.update(graph, remove_nodes=ids("c"), compact=True, key="c", scratch=tmp_path / "other")

    train(graph, tmp_path / "run", settings, on_epoch=erase if is_in_use else None)
    assert is_in_use or Scratch().kept_keys()
    if not is_in_use:
        erase()
    assert [file for _, _, files in os.walk(tmp_path / "scratch") for file in files] == []


@pytest.mark.parametrize("compact", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_update_killed_before_its_manifest_leaves_the_previous_version(graph, compact):
    before = content(graph)
    given = "compact=True" if compact else "remove_nodes={'id': ['c']}"
    code = (
        "import os, sys, dist_gnn\n"
        "sys.addaudithook(lambda event, args: event == 'os.rename' and str(args[1]).endswith('manifest.json')"
        " and os.kill(os.getpid(), 9))\n"
        f"dist_gnn.update(sys.argv[1], {given})"
    )
    assert subprocess.run([sys.executable, "-c", code, graph]).returncode == -9
    assert (len(list(graph.glob("data-*"))), content(graph)) == (2, before)
    assert dist_gnn.update(graph, nodes=NEW)["version"] == 2
    assert len(list(graph.glob("data-*"))) == 2


@pytest.mark.parametrize("name", ["format-1", "links-in-format-1"])
def test_a_graph_of_format_1_is_updated_and_compacted_with_its_splits(name, tmp_path):
    sample = shutil.copytree(Path(__file__).parents[2] / "formats" / name, tmp_path / "sample")
    graph = sample / "graph"
    before = content(graph)
    nodes = pd.read_parquet(graph / "part-00000/nodes.parquet").rename(
        columns=lambda name: name.removeprefix("x_")
    )
    key = "new" if isinstance(nodes.id[0], str) else 10**6
    edges = pd.DataFrame({"src": [key], "dst": nodes.id[:1], "features": [[0.5, 1.0]]})
    dist_gnn.update(graph, nodes=nodes[:1].assign(id=key), edges=edges)
    after = content(graph)
    assert (len(after), set(before) <= set(after)) == (len(before) + 3, True)
    score = dist_gnn.evaluate(sample / "run", graph=graph)["score"]
    dist_gnn.update(graph, compact=True)
    assert content(graph) == after
    assert dist_gnn.evaluate(sample / "run", graph=graph)["score"] == pytest.approx(score)
    assert not list(graph.glob("part-*"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_every_kind_of_column_is_read_from_text_as_at_first(dtype, tmp_path):
    rows = pd.DataFrame({"Key": range(30), "size": np.arange(30) / 4, "kind": "u", "member": True})
    rows = rows.assign(
        day=pd.date_range("2024-01-20", periods=30), vector="[1, 2]", title="red tea", label="[a, b]"
    )
    rows.loc[25, ["size", "kind", "day", "vector", "title", "label"]] = None
    for name, table in {"all": rows, "first": rows[:20], "later": rows[15:].iloc[:, ::-1]}.items():
        table.to_csv(tmp_path / f"{name}.csv", sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    edges = pd.DataFrame({"src": [1], "dst": [2]})
    for name in ("all", "first"):
        dist_gnn.partition(
            tmp_path / f"{name}.csv", edges, tmp_path / name, id_column="key", text="title", dtype=dtype
        )
    dist_gnn.update(tmp_path / "first", remove_nodes=ids(17))
    dist_gnn.update(tmp_path / "first", nodes=tmp_path / "later.csv")
    assert content(tmp_path / "first") == content(tmp_path / "all")
    assert dist_gnn.inspect(tmp_path / "first", spectrum=True)["isolated_nodes"] == 28
    dist_gnn.update(tmp_path / "first", compact=True, parts=2)
    assert content(tmp_path / "first") == content(tmp_path / "all")
