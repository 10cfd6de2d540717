"""The simulated GPU refuses what CUDA refuses, and counts how often a step makes the host wait."""

from collections import Counter

import pytest
import torch

from dist_gnn.config import build_config
from dist_gnn.graph.graph import Graph
from dist_gnn.graph.worker import Worker
from dist_gnn.kernels.block import Block
from dist_gnn.store.scratch import Scratch
from dist_gnn.training.plan import make_plan
from dist_gnn.training.setup import set_up
from tests.support.runs import train
from tests.support.simulated_gpu import simulated_gpu

GPU = {"cluster.gpus": 1}


@pytest.mark.parametrize(
    "mix_up",
    [
        lambda gpu, host: gpu + host,
        lambda gpu, host: torch.cat([gpu[1:], host]),
        lambda gpu, host: gpu.index_select(0, host),
        lambda gpu, host: host[gpu],
        lambda gpu, host: gpu.__setitem__(gpu.clone(), host),
        lambda gpu, host: (gpu * 2).view(2, 2).numpy(),
    ],
)
def test_it_refuses_what_cuda_refuses(mix_up):
    mix_up(torch.arange(4), torch.arange(4))
    with simulated_gpu(), pytest.raises((RuntimeError, TypeError), match=r"two devices|NumPy"):
        mix_up(torch.arange(4, device="cuda"), torch.arange(4))


@pytest.mark.parametrize(
    ("owner", "name", "planted"),
    [
        (Block, "destinations", property(lambda block: torch.repeat_interleave(block.counts.cpu()))),
        (
            Graph,
            "neighbours",
            lambda graph, nodes, draw: graph.edges.neighbours(nodes.cpu(), draw, None),
        ),
    ],
    ids=["in the step", "on the sampling thread"],
)
def test_it_catches_a_planted_mix_up_that_the_cpu_does_not(
    awkward, tmp_path, monkeypatch, owner, name, planted
):
    monkeypatch.setattr(owner, name, planted)
    train(awkward.path, tmp_path / "cpu", {"cluster.gpu_features": 1})
    with simulated_gpu(), pytest.raises(RuntimeError, match="two devices"):
        train(awkward.path, tmp_path / "gpu", GPU)


@pytest.mark.parametrize("name", ["graphsage", "gcn", "chebnet"])
def test_a_step_of_three_hops_waits_for_the_gpu_at_most_eight_times(generated, tmp_path, name):
    settings = {"model.name": name, "model.layers": 3, "model.order": 1, "train.batch_size": 256}
    config = build_config(settings, {"graph": generated / "graph", "output": tmp_path})
    plan = make_plan(config, overwrite=False)
    with simulated_gpu() as gpu, set_up(plan, Worker(Scratch(), gpu.device)) as parts:
        gpu.waits.clear()
        schedule, steps = parts.feed.epoch(1)
        for step in steps:
            parts.learner.step(step)
    assert schedule.steps > 4
    assert 0 < len(gpu.waits) / schedule.steps <= 8, Counter(gpu.waits)
