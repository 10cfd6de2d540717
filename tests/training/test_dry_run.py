import json
import os
import subprocess
import sys

import pytest

from dist_gnn.config import build_config
from dist_gnn.training.planning.footprint import Footprint
from tests.support.runs import train

WITHOUT_RAY = """
import json, sys
import dist_gnn
print(json.dumps(dist_gnn.train(*sys.argv[1:], dry_run=True)))
assert "ray" not in sys.modules
"""


def test_a_cluster_that_does_not_exist_is_estimated_without_ray_and_without_a_run(generated, tmp_path):
    settings = [f"graph={generated / 'graph'}", f"output={tmp_path / 'run'}", "cluster.workers=[16,64]"]
    settings += ["cluster.gpus=1", "cluster.cpus=512"]
    environment = os.environ | {"RAY_ADDRESS": "", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_RAY, *settings], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "no GPU" in done.stderr and list(tmp_path.iterdir()) == []
    found = json.loads(done.stdout)
    assert (found["workers"], found["machines"]) == (16, 16)
    assert [row["machines"] for row in found["layouts"]] == [16, 8, 4, 2, 1]
    assert "step_seconds" in found["measured"] and {"disk_bytes", "memory_bytes"} < set(found["estimated"])
    figures = found.keys() - {"workers", "machines", "measured", "estimated"}
    assert sorted(found["measured"] + found["estimated"]) == sorted(figures)


@pytest.mark.parametrize(
    "settings",
    [{}, {"sampling.exact_outer": True}, {"cluster.replicate_edges": False, "sampling.cache": 0.5}],
    ids=["sampled", "precomputed", "divided-edges"],
)
def test_the_estimated_disk_is_what_real_machines_fill(
    generated, on_machines, _gloo_processes, tmp_path, settings
):
    graph, run = generated / "graph", tmp_path / "run"
    found = train(graph, run, settings, {"cluster.workers": 6}, dry_run=True)
    (three_machines,) = (row for row in found["layouts"] if row["machines"] == 3)
    with on_machines(1, 1, 1):
        real = train(graph, run, settings, {"train.epochs": 1})
    filled = [
        sum(path.stat().st_size for path in machine.glob("*/ready/*"))
        for machine in _gloo_processes.folder.glob("machine-*")
    ]
    assert three_machines["disk_bytes"] == pytest.approx(max(filled), rel=0.1)
    assert found["steps"] == real["epochs"][0]["steps"]


def test_a_dry_run_on_the_runs_own_workers_estimates_nothing(five, tmp_path):
    found = train(five.path, tmp_path / "run", dry_run=True)
    assert {"train_seconds", "disk_bytes", "memory_bytes"} < set(found["measured"])
    assert "estimated" not in found


def test_the_busiest_machine_of_a_worked_example():
    config = build_config({"graph": "g", "output": "o", "sampling.cache": 0.5}, {})
    whole = Footprint(nodes=1000, examples=9, edge_bytes=700, table_bytes=8000, row_bytes=8, worker_bytes=50)
    # Four of ten workers own 400 nodes, and cache 200 more.
    assert whole.on_busiest_machine(config, workers=10, workers_each=4) == {
        "machines": 3,
        "disk_bytes": 700 + 600 * 8,
        "memory_bytes": 4 * (50 + 250_000_000),
        "edge_bytes": 700,
        "row_bytes": {"memory": 600 * 8, "disk": 0, "other_machines": 400 * 8},
    }
