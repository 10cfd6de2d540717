import shutil
import subprocess
import sys

import pytest

import dist_gnn
from tests.support.manual import snippets
from tests.support.processes import HUNG_SECONDS

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_the_tune_example_finds_the_better_learning_rate(on_cluster, generated, tmp_path):
    (code,) = [each for each in snippets("docs/guides/tracking.md", "python") if "tune" in each]
    shutil.copytree(generated / "graph", tmp_path / "graphs/demo")
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=on_cluster, text=True, timeout=HUNG_SECONDS
    )
    (best,) = [line for line in printed.splitlines() if line.endswith(" {'train.lr': 0.01}")]
    assert (tmp_path / best.split()[0] / "result.json").is_relative_to(tmp_path / "runs")
    assert dist_gnn.inspect(best.split()[0])["status"] == "finished"
