"""The GPU's paths: their logic on the CPU, and their results on a GPU, real or simulated."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.multiprocessing import reductions

from dist_gnn.loader.examples.target import View
from dist_gnn.loader.gpu.placement import Placement, divided
from dist_gnn.loader.sources import FEATURES
from dist_gnn.models import LAYERS
from tests.support import dense
from tests.support.batches import opened
from tests.support.covering import in_turn
from tests.support.runs import EXACTLY, NOISILY, crashing_after, losses, matrix, mistake, predicted, train

GPU = {"cluster.gpus": 1}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("spare", "share", "has_structure"), [(360, 0.25, True), (10**6, 1, True), (-1, 1, False)]
)
def test_the_split_follows_free_memory_and_reads_the_right_rows(
    awkward, monkeypatch, device, spare, share, has_structure
):
    with opened(awkward, {}) as (_, hosted, _, nodes):
        monkeypatch.setattr(
            "dist_gnn.loader.gpu.placement.room_on", lambda _: hosted.shard.edges.size + spare
        )
        worker = replace(hosted.worker, device=torch.device(device))
        placed = Placement.choose(
            worker, hosted.local, hosted.rows, FEATURES, nodes[:0], None, lambda: torch.rand(60)
        )
        graph, twice = replace(hosted, placement=placed).graph(View()), nodes.repeat(2).to(device)
    assert (bool(placed.edges), placed.replicated) == (has_structure, 60 * share)
    torch.testing.assert_close(
        graph.read(FEATURES, twice).values().cpu(), dense.features(awkward).repeat(2, 1)
    )
    torch.testing.assert_close(graph.degrees(twice).cpu(), dense.adjacency(awkward).sum(1).repeat(2))


@pytest.mark.parametrize("workers_per_machine", [(1,), (1, 1)], ids=str)
def test_the_share_on_the_device_changes_no_result(awkward, on_machines, tmp_path, workers_per_machine):
    with on_machines(*workers_per_machine):
        plain = train(awkward.path, tmp_path / "plain", NOISILY)
        for share in (0, 0.25, 1):
            placed = train(awkward.path, tmp_path / str(share), NOISILY, {"cluster.gpu_features": share})
            assert_allclose(losses(placed), losses(plain), atol=1e-5, err_msg=f"a share of {share}")


def test_running_out_of_gpu_memory_names_the_settings(awkward, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr("dist_gnn.models.stack.Model.forward", exhausted)
    with mistake("train.batch_size", "cluster.gpu_features"):
        train(awkward.path, tmp_path)


@pytest.mark.parametrize("gpus", [0, pytest.param(1, marks=[pytest.mark.gpu, pytest.mark.slow])])
@pytest.mark.parametrize("name", LAYERS)
def test_every_model_trains_in_bf16_with_labor(awkward, tmp_path, name, gpus):
    settings = {"model.name": name, "model.eigenvectors": 8, "train.inductive": False, "cluster.gpus": gpus}
    settings |= {"sampling.method": "labor", "sampling.fanouts": 3, "model.dropout": 0, "train.epochs": 2}
    full, halved = (
        train(awkward.path, tmp_path / p, settings, {"train.precision": p}) for p in ("fp32", "bf16")
    )
    assert_allclose(losses(halved), losses(full), rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "share"), in_turn(LAYERS, ["auto", 0.25]))
def test_a_gpu_trains_and_predicts_as_the_cpu_does(awkward, tmp_path, monkeypatch, name, share):
    settings = EXACTLY | {"model.name": name, "model.eigenvectors": 8, "train.inductive": name != "spectral"}
    on_gpu = train(awkward.path, tmp_path / "gpu", settings, GPU, {"cluster.gpu_features": share})
    actual = predicted(tmp_path / "gpu", tmp_path / "gpu.parquet")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_allclose(losses(on_gpu), losses(train(awkward.path, tmp_path / "cpu", settings)), atol=1e-3)
    expected = predicted(tmp_path / "gpu", tmp_path / "cpu.parquet")
    assert_allclose(matrix(actual, expected.id), np.stack(expected.scores), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "share"), in_turn(["graphsage", "gcn", "chebnet"], [0.25, "auto"]))
def test_gpus_on_several_machines_train_as_one_cpu_does(awkward, on_machines, tmp_path, name, share):
    settings = EXACTLY | {"model.name": name}
    with on_machines(2, 1, gpus=1):
        on_gpus = train(awkward.path, tmp_path / "gpus", settings, {"cluster.gpu_features": share})
    assert_allclose(losses(on_gpus), losses(train(awkward.path, tmp_path / "cpu", settings)), atol=1e-3)


@pytest.mark.gpu
def test_a_gpu_samples_when_the_edges_stay_on_the_host(awkward, tmp_path, monkeypatch):
    monkeypatch.setattr("dist_gnn.loader.gpu.placement.room_on", lambda _: 100)
    runs = [train(awkward.path, tmp_path / str(n), EXACTLY, {"cluster.gpus": n}) for n in (0, 1)]
    assert_allclose(*map(losses, runs), atol=1e-3)


def test_the_hottest_features_are_ranked_once_for_a_machine(awkward, tmp_path):
    settings = {"cluster.gpu_features": 0.25, "cluster.scratch": tmp_path / "scratch"}
    written = []
    for name in ("first", "second"):
        train(awkward.path, tmp_path / name, settings)
        (rates,) = (tmp_path / "scratch").glob("*/ready/rates")
        written.append(rates.stat().st_mtime_ns)
    assert written[0] == written[1]


@pytest.mark.gpu
def test_a_sampled_run_on_a_gpu_resumes_as_if_undisturbed(awkward, tmp_path):
    with crashing_after(5):
        train(awkward.path, tmp_path / "rough", NOISILY, GPU)
    runs = [train(awkward.path, tmp_path / name, NOISILY, GPU) for name in ("rough", "calm")]
    assert_allclose(*map(losses, runs), atol=1e-4)


def test_a_pool_holds_all_that_fits_and_repeats_as_much_as_then_has_room():
    assert divided(80, 100, 4) == (80, 0)
    assert divided(250, 100, 4) == (50, 200)
    assert divided(1000, 100, 4) == (5, 380)
    assert divided(1000, 100, 1) == (100, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("share", "on_each", "pooled"), [(0.4, 6, 54), (0.2, 0, 36)])
def test_the_gpus_of_a_machine_divide_its_rows_and_read_each_others(
    awkward, on_machines, tmp_path, share, on_each, pooled
):
    settings = EXACTLY | {"sampling.fanouts": 1000, "cluster.gpu_features": share}
    with on_machines(3, gpus=1):
        tiers = train(awkward.path, tmp_path / "gpus", settings, dry_run=True)["row_bytes"]
        on_gpus = train(awkward.path, tmp_path / "gpus", settings)
    rows = {"each_gpu": on_each, "pooled_gpus": pooled, "memory": 60 - on_each - pooled}
    assert tiers == {tier: 24 * count for tier, count in rows.items()} | {"disk": 0, "other_machines": 0}
    assert_allclose(losses(on_gpus), losses(train(awkward.path, tmp_path / "cpu", EXACTLY)), atol=1e-4)


def test_torch_still_names_the_device_of_a_shared_tensor_as_the_pool_expects():
    assert "storage_device" in inspect.signature(reductions.rebuild_cuda_tensor).parameters
