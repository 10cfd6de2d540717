"""The simulated GPU refuses what CUDA refuses, and counts how often a step makes the host wait."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.block import Block
from dist_gnn.loader.graph import Graph
from dist_gnn.loader.worker import Worker
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up
from tests.support import graphs
from tests.support.runs import train
from tests.support.simulated_gpu import simulated_gpu
from tests.support.timed import timed

CONFIGS = Path(dist_gnn.__file__).with_name("configs")
GPU = {"cluster.gpus": 1}
NO_BINS = {"model.number_bins": False}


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


def check_steps(graph, output, *settings):
    """Returns the launches of a step."""
    config = build_config(*settings, {"graph": graph, "output": output, "cluster.workers": 0})
    plan = make_plan(config, overwrite=False)
    with simulated_gpu() as gpu, set_up(plan, Worker(Scratch(), gpu.device)) as parts:
        for epoch in (1, 2):  # the first one uploads constants
            gpu.waits.clear()
            gpu.launches.clear()
            taken = len([parts.learner.step(step) for step in parts.feed.epoch(epoch, stop=2)[1]])
    assert [wait for wait in gpu.waits if not wait.is_prefetched] == []
    assert len(gpu.waits) / taken <= 2 * len(parts.feed.training.fanouts) + 2, Counter(gpu.waits)
    assert any(not launch.is_prefetched for launch in gpu.launches)
    return len(gpu.launches) / taken


def example(name):
    return yaml.safe_load((CONFIGS / name).read_text())


@pytest.mark.parametrize("name", dist_gnn.examples())
def test_no_step_of_an_example_waits_and_its_batch_waits_twice_a_hop(tmp_path, name):
    tables, labels = graphs.molecules()
    classes = np.arange(len(tables.nodes)) % 3
    nodes = tables.nodes.assign(label=list(classes[:, None]) if "several" in name else classes)
    edges = tables.edges.assign(label=tables.edges.index % 2)
    times = {"time_column": "mass"} if name == "temporal.yaml" else {}
    dist_gnn.partition(nodes, edges, tmp_path / "graph", graphs=labels, **times)
    check_steps(tmp_path / "graph", tmp_path / "run", example(name))


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"model.name": name, "model.layers": 3, "model.order": 1}
            for name in ("graphsage", "gcn", "chebnet")
        ),
        *({"model.aggregator": name} for name in ("max", "pool", "lstm")),
        {"model.feature_bits": 8, "train.precision": "bf16"},
        {"model.label_inputs": True, "model.embeddings": True, "model.degree_inputs": True},
        {"model.name": "graphsage", "sampling.fanouts": [15, 10], "cluster.gpu_features": 0.25},
    ],
    ids=str,
)
def test_no_step_on_a_plain_graph_waits(generated, tmp_path, settings):
    check_steps(generated / "graph", tmp_path, settings, {"train.batch_size": 256})


@pytest.fixture(scope="module")
def typed_and_timed(tmp_path_factory):
    return timed().store(tmp_path_factory.mktemp("timed") / "graph")


@pytest.mark.parametrize(
    ("name", "settings", "most"),
    [
        ("relational.yaml", NO_BINS, 200),
        ("relational.yaml", NO_BINS | {"model.aggregator": "pool", "model.edge_inputs": True}, 600),
        ("relational.yaml", {"model.aggregator": "lstm"}, 600),
        ("temporal.yaml", NO_BINS, 200),
        ("temporal.yaml", {}, 400),  # each node type has bins of its own
        ("recommendation.yaml", {"target": "rated"}, 300),
    ],
)
def test_types_and_time_take_no_wait_and_few_launches(typed_and_timed, tmp_path, name, settings, most):
    assert check_steps(typed_and_timed.path, tmp_path, example(name), {"target": "user"}, settings) <= most


@pytest.mark.parametrize("gpus", [0, 1])
def test_only_a_gpus_steps_use_tf32(awkward, tmp_path, gpus):
    seen = set()

    def note(module, _):
        seen.add((module.training, torch.backends.cuda.matmul.allow_tf32))

    with simulated_gpu(), torch.nn.modules.module.register_module_forward_pre_hook(note):
        train(awkward.path, tmp_path, {"cluster.gpus": gpus, "train.epochs": 1})
    assert seen == {(True, gpus == 1), (False, False)}
