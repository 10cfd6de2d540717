import json
import subprocess
import sys

import pytest

import dist_gnn
from tests.support.searches import CONFIG, FIXED, clubs

pytestmark = pytest.mark.ray


def test_a_search_on_a_cluster_leaves_its_best_trial_as_the_run(on_cluster, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps(CONFIG))
    clubs(tmp_path / "graph")
    words = [
        "tune",
        "config.yaml",
        "graph=graph",
        "output=run",
        *FIXED,
        "model.degree_inputs=false",
        "--minutes=9",
        "--json",
    ]
    printed = subprocess.check_output(
        [sys.executable, "-m", "dist_gnn", *words], cwd=tmp_path, env=on_cluster, timeout=300
    )
    result = json.loads(printed)
    assert result["settings"] == {"model.label_inputs": True}
    assert [each["ended"] for each in result["trials"]] == ["finished"] * 2
    assert dist_gnn.evaluate(tmp_path / "run")["score"] == result["test"] > 0.9
