import shutil
import subprocess
import sys

import pytest

import dist_gnn
from tests.support.manual import ROOT, snippets

pytestmark = pytest.mark.ray


def test_the_tune_example_finds_the_better_learning_rate(on_cluster, generated, tmp_path):
    (code,) = snippets("docs/clusters.md", "python")
    shutil.copytree(generated / "graph", tmp_path / "graphs/demo")
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=on_cluster, text=True, timeout=240
    )
    (best,) = [line for line in printed.splitlines() if line.endswith(" {'train.lr': 0.01}")]
    assert (tmp_path / best.split()[0] / "result.json").is_relative_to(tmp_path / "runs")
    assert dist_gnn.inspect(best.split()[0])["status"] == "finished"


def test_a_users_own_layers_travel_with_a_submitted_job(on_cluster, generated, tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "job")
    (tmp_path / "job/my_layers.py").write_text(*snippets("docs/models.md", "python"))
    job = ["dist-gnn", "train", "graphsage.yaml", "model.name=my_layers:Attention", "train.epochs=3"]
    job += [f"graph={generated / 'graph'}", f"output={tmp_path / 'run'}"]
    subprocess.run(
        ["ray", "job", "submit", "--working-dir", tmp_path / "job", "--", *job],
        env=on_cluster,
        check=True,
        timeout=240,
    )
    result = dist_gnn.inspect(tmp_path / "run")
    assert (result["machines"], result["test"] > 0.9) == (2, True)
