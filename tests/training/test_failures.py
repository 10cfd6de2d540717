import os
import resource
import shutil
from contextlib import contextmanager

import pytest
import torch
from numpy.testing import assert_allclose

import dist_gnn
from dist_gnn.cli.console import show
from dist_gnn.files.scratch import IDLE_ENTRIES, Scratch
from tests.support import stored
from tests.support.runs import EXACTLY, NOISILY, crashing_after, logged, losses, mistake, train, weights


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def corrupt(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, corrupt])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(awkward, tmp_path, caplog, damage):
    train(awkward.path, tmp_path / "calm", NOISILY)
    with crashing_after(7):
        train(awkward.path, tmp_path / "run", NOISILY)
    damage(max((tmp_path / "run/checkpoints").iterdir()))
    train(awkward.path, tmp_path / "run", NOISILY)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "calm"), rtol=0, atol=0)
    assert [entry["epoch"] for entry in logged(tmp_path / "run")] == [1, 2, 3, 4]
    for path in (tmp_path / "run/checkpoints").iterdir():
        damage(path)
    with mistake("Every checkpoint", "--overwrite"):
        train(awkward.path, tmp_path / "run", NOISILY, {"train.epochs": 9})


@pytest.mark.parametrize("damage", [truncate, corrupt, os.remove])
@pytest.mark.parametrize("table", ["nodes", "edges"])
def test_a_damaged_partition_is_named(awkward, tmp_path, damage, table):
    shutil.copytree(awkward.path, tmp_path / "graph")
    damage(stored.file(tmp_path / "graph", f"part-00002/{table}.parquet"))
    with mistake(f"part-00002/{table}.parquet is damaged"):
        train(tmp_path / "graph", tmp_path / "run", {"cluster.scratch": str(tmp_path / "scratch")})


@contextmanager
def files_of_at_most(size):
    """Writes fail part-way, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_loses_nothing(generated, tmp_path):
    settings = {"cluster.scratch": str(tmp_path / "scratch"), "model.hidden": 512, "train.epochs": 1}
    with files_of_at_most(50_000), mistake("cluster.scratch"):
        train(generated / "graph", tmp_path / "run", settings)
    train(generated / "graph", tmp_path / "run", settings)
    with files_of_at_most(50_000), mistake("Cannot write", tmp_path / "run"):
        train(generated / "graph", tmp_path / "run", settings, {"train.epochs": 2})
    assert len(train(generated / "graph", tmp_path / "run", settings, {"train.epochs": 2})["epochs"]) == 2


def test_a_run_resumes_with_other_workers(awkward, on_machines, tmp_path):
    with on_machines(2, 1):
        train(awkward.path, tmp_path / "run", EXACTLY, {"train.epochs": 2})
    resumed = train(awkward.path, tmp_path / "run", EXACTLY)
    assert_allclose(losses(resumed), losses(train(awkward.path, tmp_path / "alone", EXACTLY)), atol=1e-4)


def test_the_cache_cuts_traffic_and_changes_nothing_else(generated, on_machines, tmp_path):
    with on_machines(1, 1):
        runs = [
            train(generated / "graph", tmp_path / str(share), {"sampling.cache": share})
            for share in (0, 0.2, 5)
        ]
    none, some, everything = (run["epochs"][0]["remote_bytes"] for run in runs)
    assert none > some > everything == 0  # edges are replicated
    assert_allclose([losses(run) for run in runs], [losses(runs[0])] * 3, atol=1e-5)


def test_shards_are_reused_and_only_idle_ones_are_evicted(tmp_path):
    scratch, built = Scratch(tmp_path), []

    def use(key):
        return scratch.kept(key, lambda folder: built.append(key), 0)

    with use("busy") as busy:
        for key in [*range(2 * IDLE_ENTRIES), 2 * IDLE_ENTRIES - 1]:
            with use(str(key)):
                pass
        assert busy.exists()
    assert len(built) == 2 * IDLE_ENTRIES + 1
    assert len(list(tmp_path.iterdir())) <= IDLE_ENTRIES + 2


def test_an_output_that_a_machine_cannot_reach_is_refused_at_the_start(
    awkward, on_machines, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with on_machines(1, 1), mistake("Not every machine can reach"):
        train(awkward.path, "/proc/self/cwd/run")  # another folder for each process
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_run_stops_when_another_takes_its_output_over(awkward, tmp_path):
    def rival(entry):
        train(awkward.path, tmp_path, {"train.epochs": 1}, overwrite=True)

    with mistake("has taken over"):
        train(awkward.path, tmp_path, NOISILY, on_epoch=rival)
    assert len(logged(tmp_path)) == 1


def test_a_kill_during_the_first_checkpoint_does_not_block_the_run(awkward, tmp_path):
    with crashing_after(1):
        train(awkward.path, tmp_path)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/.half-written.draft").touch()
    assert len(train(awkward.path, tmp_path)["epochs"]) == 4


def test_a_run_that_was_trimmed_to_its_model_keeps_it(awkward, tmp_path):
    train(awkward.path, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    before = weights(tmp_path)
    with mistake("train.init_from"):
        train(awkward.path, tmp_path, {"train.epochs": 9})
    assert dist_gnn.inspect(tmp_path)["status"] == "finished"
    torch.testing.assert_close(weights(tmp_path), before)


def test_the_error_that_ended_a_command_is_kept_and_becomes_the_cause_of_the_restart(five, tmp_path, capsys):
    def stumble(entry):
        if entry["epoch"] == 4:  # the last epoch always has a checkpoint
            raise KeyError("s3://me:hunter2@bucket")

    with pytest.raises(KeyError):
        train(five.path, tmp_path, on_epoch=stumble)
    stopped = dist_gnn.inspect(tmp_path)
    assert (stopped["status"], stopped["failure"]["cause"]) == ("interrupted", "KeyError: 's3://bucket'")
    assert train(five.path, tmp_path)["restart_causes"] == [stopped["failure"]]
    show(dist_gnn.inspect(tmp_path))
    printed = capsys.readouterr().out
    assert "restart 1, at" in printed and "in stumble" in printed and "hunter2" not in printed
