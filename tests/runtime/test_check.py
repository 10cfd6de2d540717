import json
import shutil
import subprocess
import sys
import threading

import pytest
import torch

import dist_gnn
from dist_gnn.reports import readiness, trial
from dist_gnn.runtime.workers.process_group import connect_gpus
from tests.support.runs import command, mistake


@pytest.mark.ray
@pytest.mark.slow
def test_machines_are_listed_and_one_that_cannot_reach_the_graph_or_the_output_is_named(
    cluster, on_cluster, five, tmp_path
):
    shared = shutil.copytree(five.path, tmp_path / "graph").parent
    own_disk = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {shared} && exec "$@"', "-"]
    if subprocess.run([*own_disk, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    cluster.start_node(2, prefix=own_disk)
    try:
        ended = command(
            "check", "--graph", shared / "graph", "--output", shared / "run", "--json", env=on_cluster
        )
    finally:
        cluster.kill_node(2)
    assert ended.returncode == 2
    problems = [line for line in ended.stderr.splitlines() if line.startswith("- ")]
    assert [line.split()[1:4] for line in problems] == [
        ["127.0.0.4:", "The", "graph"],
        ["127.0.0.4:", "Not", "every"],
    ]
    found = json.loads(ended.stdout)
    assert [(each["address"], each["graph"], each["output"]) for each in found["machines"][:2]] == [
        ("127.0.0.2", "readable", "writable"),
        ("127.0.0.3", "readable", "writable"),
    ]
    assert (found["trial"]["machines"], found["trial"]["loss_difference"] < 1e-5) == (3, True)
    assert not (shared / "run").exists()


def test_without_workers_it_needs_no_ray():
    code = "import sys, dist_gnn; sys.modules['ray'] = None; assert not dist_gnn.check(workers=0)['problems']"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_graph_is_refused_before_anything_starts(tmp_path):
    with mistake("nowhere"):
        dist_gnn.check(graph=tmp_path / "nowhere")


@pytest.mark.parametrize("loss", [1.01, float("nan")])
def test_losses_that_differ_are_a_problem(loss):
    found = trial.differences({"GCN": [2.0, loss], "bf16": [1.01]}, {"GCN": [2.0, 1.0], "bf16": [1.0]})
    (problem,) = readiness.problems([], found)
    assert "training with GCN" in problem and "bf16" not in problem


@pytest.mark.gpu
def test_every_path_of_a_gpu_is_tried_and_timed():
    found = dist_gnn.check(workers=0)["trial"]
    assert (found["device"], found["wrong"], len(found["tried"])) == ("cuda", [], 4)
    assert min(found["rates"][name] for name in ("sampled_edges", "gathered_bytes", "uploaded_bytes")) > 0


@pytest.mark.gpu
def test_a_gpus_sampler_that_repeats_an_edge_is_found(monkeypatch):
    monkeypatch.setenv("DIST_GNN_KERNELS", "torch")
    monkeypatch.setattr(
        "dist_gnn.kernels.sampling.neighbours._draw_torch",
        lambda starts, totals, fanout, _: starts.repeat_interleave(totals.clamp(max=fanout)),
    )
    assert trial._wrong_kernels(torch.device("cuda", 0)) == ["uniform sampling"]


@pytest.mark.gpu
def test_gpus_that_never_connect_are_an_error():
    released = threading.Event()

    class Hanging:
        def sum(self, _tensor):
            released.wait()
            raise RuntimeError

    with mistake("NCCL", "0.1 s"):
        connect_gpus(Hanging(), torch.device("cuda", 0), 0.1)
    released.set()
