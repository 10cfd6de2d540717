import subprocess

import pytest

import dist_gnn
from tests.support.manual import ROOT, snippets
from tests.support.processes import HUNG_SECONDS

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_the_ray_train_example_runs_as_a_job_on_two_machines(on_cluster, generated, tmp_path):
    blocks = snippets("docs/guides/from-pyg-or-dgl.md", "sh")
    (line,) = [block for block in blocks if block.startswith("ray job submit")]
    environment = on_cluster | {"GRAPH": str(generated / "graph"), "RUN": str(tmp_path / "run")}
    ended = subprocess.run(
        ["sh", "-c", line], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=HUNG_SECONDS
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    scores = dist_gnn.evaluate(tmp_path / "run")
    assert scores["accuracy"] > 0.6  # of four classes
    assert f"test accuracy {scores['accuracy']:.4f}" in ended.stdout
