"""We remove or replace only what we wrote, and only once its successor is whole."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch

import dist_gnn
from dist_gnn.events import listening
from dist_gnn.files import Location
from tests.support import graphs, stored
from tests.support.runs import NOISILY, crashing_after, mistake, train, weights

FIVE = graphs.five()


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def killed_at(event, count, code, word):
    """Runs the code in a process that is killed just before its `count`-th such audit event with `word`."""
    watch = f"""import os, sys
seen = []
def watch(event, args):
    if event == {event!r} and {word!r} in str(args):
        seen.append(event)
        if len(seen) == {count}:
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
"""
    return subprocess.run([sys.executable, "-c", watch + code]).returncode == -signal.SIGKILL


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_tools_run_is_left_alone(five, tmp_path, overwrite):
    plant(tmp_path, "model.json", "checkpoints/step-5.pt")
    with mistake("is not a run", "model.json"):
        train(five.path, tmp_path, overwrite=overwrite)
    assert set(contents(tmp_path)) == {"model.json", "checkpoints/step-5.pt"}


def test_another_programs_snapshot_is_left_alone(five, tmp_path):
    (tmp_path / "snapshot.json").write_text('{"commit": "abc"}')
    plant(tmp_path, "result.json")
    before = contents(tmp_path)
    with mistake("snapshot.json", "another program's"):
        train(five.path, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize("has_graph", [False, True])
def test_killed_partitions_do_not_pile_up(tmp_path, has_graph):
    if has_graph:
        FIVE.store(tmp_path)
    code = f"from tests.support import graphs; graphs.five().store({str(tmp_path)!r}, overwrite=True)"
    for _ in range(2):
        assert killed_at("os.rename", 2, code, "/data-")
        assert len(list(tmp_path.glob("data-*"))) == 1 + has_graph
    with nullcontext() if has_graph else mistake("no complete graph"):
        assert dist_gnn.inspect(tmp_path)["nodes"] == 5
    FIVE.store(tmp_path, overwrite=has_graph)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_partition_that_is_taken_over_leaves_its_stages_to_the_other(generated, tmp_path):
    partition = partial(
        dist_gnn.partition, generated / "nodes.parquet", generated / "edges.parquet", tmp_path
    )
    has_begun, may_go_on = threading.Event(), threading.Event()

    def second():
        with listening(lambda _: (has_begun.set(), may_go_on.wait(60))):
            return partition()

    def start_second(event):
        if "merging" in event.activity and not rivals:
            rivals.append(pool.submit(second))
            has_begun.wait(60)

    rivals = []
    with ThreadPoolExecutor(1) as pool:
        with listening(start_second), mistake("taken it over"):
            partition()
        may_go_on.set()
        assert rivals[0].result()["nodes"] == 3000


def test_notes_in_a_run_outlive_its_replacement(five, tmp_path):
    train(five.path, tmp_path)
    notes = ["notes.md", "checkpoints/mine.pt", "tensorboard/mine"]
    plant(tmp_path, *notes)
    assert len(train(five.path, tmp_path, {"train.epochs": 1}, overwrite=True)["epochs"]) == 1
    assert set(notes) < set(contents(tmp_path))


def test_other_folders_in_scratch_are_left_alone(tmp_path):
    plant(tmp_path / "scratch", "temporary-exports/a", "kept-2024/b")
    FIVE.store(tmp_path / "graph", scratch=tmp_path / "scratch")
    assert set(contents(tmp_path / "scratch")) == {"temporary-exports/a", "kept-2024/b"}


@pytest.mark.parametrize("name", ["index/nodes.parquet", "part-00000/nodes.parquet"])
def test_partition_does_not_delete_its_input(tmp_path, name):
    Location(tmp_path / name).write(FIVE.nodes.to_parquet())
    with mistake("other files", name):
        dist_gnn.partition(tmp_path / name, FIVE.edges, tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {name}


def test_predictions_replace_no_stored_file_and_follow_a_link(tmp_path):
    train(FIVE.store(tmp_path / "graph").path, tmp_path / "run")
    (tmp_path / "link.parquet").symlink_to(stored.file(tmp_path / "graph", "index/keys.parquet"))
    before = contents(tmp_path)
    for name in (
        "run/model.safetensors",
        stored.file(tmp_path / "graph", "part-00000/nodes.parquet"),
        "link.parquet",
    ):
        with mistake("stored graph or run"):
            dist_gnn.predict(tmp_path / "run", tmp_path / name)
    assert contents(tmp_path) == before
    (tmp_path / "latest.csv").symlink_to(tmp_path / "today.csv")
    dist_gnn.predict(tmp_path / "run", tmp_path / "latest.csv")
    assert (tmp_path / "latest.csv").is_symlink()
    assert len((tmp_path / "today.csv").read_text().splitlines()) == 6


def test_a_killed_partition_leaves_the_old_graph_or_none_and_goes_on(generated, tmp_path, caplog):
    tables = [str(generated / f"{name}.parquet") for name in ("nodes", "edges")]
    code = f"import dist_gnn; dist_gnn.partition(*{tables}, {str(tmp_path)!r}, overwrite=True)"
    assert killed_at("os.rename", 3, code, "/data-")
    with mistake("neither a complete graph"):
        dist_gnn.inspect(tmp_path)
    FIVE.store(tmp_path)
    assert killed_at("os.rename", 1, code, "manifest.json")
    assert dist_gnn.inspect(tmp_path)["nodes"] == 5
    caplog.set_level("INFO", "dist_gnn")
    assert dist_gnn.partition(*tables, tmp_path, overwrite=True)["nodes"] == 3000
    assert caplog.text.count("was done before") == 6
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("moved", range(4))
def test_a_run_of_format_2_that_was_killed_while_it_replaced_another_opens_as_the_new_one(tmp_path, moved):
    sample = shutil.copytree(Path(__file__).parents[1] / "formats/format-2", tmp_path / "sample")
    run, successor = sample / "run", sample / "run/.dist-gnn-next"
    expected = dist_gnn.inspect(run), dist_gnn.evaluate(run, graph=sample / "graph")
    names = sorted(contents(run), key=lambda name: name == "model.json")
    for name in names[2 * moved :]:
        (successor / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).rename(successor / name)
    plant(run, *names[2 * moved : -1])  # the old run's
    (successor / ".moves.json").write_text(json.dumps({"new": names, "stale": []}))
    before = contents(run)
    assert (dist_gnn.inspect(run), dist_gnn.evaluate(run, graph=sample / "graph")) == expected
    assert contents(run) == before
    places = [f"graph={sample / 'graph'}", f"output={run}"]
    assert (
        len(
            dist_gnn.train(
                successor / "config.yaml" if "config.yaml" in names[2 * moved :] else run / "config.yaml",
                *places,
                "train.epochs=3",
            )["epochs"]
        )
        == 3
    )
    assert not (successor / ".moves.json").exists()


def test_a_run_stays_whole_until_its_successor_has_finished(awkward, tmp_path):
    train(awkward.path, tmp_path / "run")
    old = weights(tmp_path / "run")
    with crashing_after(7):
        train(awkward.path, tmp_path / "run", NOISILY, overwrite=True)
    torch.testing.assert_close(weights(tmp_path / "run"), old, rtol=0, atol=0)
    assert train(awkward.path, tmp_path / "run", NOISILY)["restarts"] == 1
    train(awkward.path, tmp_path / "calm", NOISILY)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "calm"), rtol=0, atol=0)


def test_the_draft_of_a_killed_writer_goes_with_the_next_write(tmp_path):
    code = f"from dist_gnn.files import Location; Location({str(tmp_path / 'out.csv')!r}).write(b'old')"
    assert killed_at("os.rename", 1, code, "out.csv")
    with Location(tmp_path / "other.csv").writing() as live:
        assert len(os.listdir(tmp_path)) == 2
        Location(tmp_path / "out.csv").write(b"new")
        assert set(os.listdir(tmp_path)) == {live.name, "out.csv"}


def test_of_two_commands_that_write_one_file_the_earlier_fails_and_spoils_nothing(tmp_path):
    with mistake("Another command"), Location(tmp_path / "out.csv").writing() as draft:
        Location(tmp_path / "out.csv").write(b"later")
        draft.write_bytes(b"the second half")
    assert contents(tmp_path) == {"out.csv": b"later"}
