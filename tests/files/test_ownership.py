"""We remove or replace only what we wrote, and only once its successor is whole."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import dist_gnn
from dist_gnn.files import Location
from dist_gnn.files.drafts import draft_in
from dist_gnn.files.successor import finish_promotion
from tests.support import graphs, stored
from tests.support.runs import NOISILY, crashing_after, mistake, train, weights

FIVE = graphs.five()


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def killed_at(event, count, code, word=".dist-gnn-next"):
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
    with mistake("is no run", "model.json"):
        train(five.path, tmp_path, overwrite=overwrite)
    assert set(contents(tmp_path)) == {"model.json", "checkpoints/step-5.pt"}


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


def test_a_kill_at_any_move_of_a_promotion_leaves_one_whole_set(tmp_path):
    new = {"head": b"new", "kept/a": b"new", "b": b"new"}
    code = f"""from dist_gnn.files import Location
from dist_gnn.files.successor import promote
promote(Location({str(tmp_path)!r}), "head", ["head", "kept/a", "stale/c"])"""
    for count in range(1, 5):
        shutil.rmtree(tmp_path)
        plant(tmp_path, "head", "kept/a", "stale/c")
        old = contents(tmp_path)
        for name, data in new.items():
            Location(tmp_path / ".dist-gnn-next" / name).write(data)
        assert killed_at("os.rename", count, code)
        finish_promotion(Location(tmp_path))
        visible = {name: data for name, data in contents(tmp_path).items() if not name.startswith(".")}
        assert visible == (old if count == 1 else new)


def test_a_run_stays_whole_until_its_successor_has_finished(awkward, tmp_path):
    train(awkward.path, tmp_path / "run")
    old = weights(tmp_path / "run")
    with crashing_after(7):
        train(awkward.path, tmp_path / "run", NOISILY, overwrite=True)
    torch.testing.assert_close(weights(tmp_path / "run"), old, rtol=0, atol=0)
    assert train(awkward.path, tmp_path / "run", NOISILY)["restarts"] == 1
    train(awkward.path, tmp_path / "calm", NOISILY)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "calm"), rtol=0, atol=0)


def test_the_draft_of_a_killed_writer_goes_and_a_live_one_stays(tmp_path):
    code = f"""import os, pathlib
from dist_gnn.files.drafts import draft_in
with draft_in(pathlib.Path({str(tmp_path)!r})):
    os.kill(os.getpid(), 9)"""
    with draft_in(tmp_path) as live:
        subprocess.run([sys.executable, "-c", code])
        assert len(os.listdir(tmp_path)) == 2
        Location(tmp_path / "out.csv").write(b"")
        assert set(os.listdir(tmp_path)) == {live.name, "out.csv"}
