import json
import subprocess
import sys

import pytest

import dist_gnn
from tests.support.launcher import launched_cluster
from tests.support.processes import HUNG_SECONDS
from tests.support.searches import CONFIG, FIXED, clubs

pytestmark = [pytest.mark.ray, pytest.mark.slow]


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
        [sys.executable, "-m", "dist_gnn", *words], cwd=tmp_path, env=on_cluster, timeout=HUNG_SECONDS
    )
    result = json.loads(printed)
    assert result["settings"] == {"model.label_inputs": True}
    assert [each["ended"] for each in result["trials"]] == ["finished"] * 2
    assert dist_gnn.evaluate(tmp_path / "run")["score"] == result["test"] > 0.9


def test_trials_on_an_empty_cluster_get_machines_to_run_at_once_and_a_failure_shows_its_traceback(tmp_path):
    """Each trial waits for the other, and a machine holds only one."""
    code = """if True:
        import os, time
        from dist_gnn.config import ClusterConfig
        from dist_gnn.runtime.tuning.ray_tune import run_trials

        class Job:
            def __init__(self, name):
                self.file = os.path.abspath(name)

            def run(self):
                open(self.file, "w").close()
                while len(os.listdir(os.path.dirname(self.file))) < 2:
                    time.sleep(0.2)
                return 1 / 0

        jobs = map(Job, "ab")
        try:
            run_trials(lambda: next(jobs, None), print, ClusterConfig(workers=0, cpus=2, gpus=0))
        except RuntimeError as error:
            print(error)"""
    with launched_cluster() as cluster:
        printed = cluster.python(code, cwd=tmp_path)
    assert "A trial failed. ZeroDivisionError" in printed and ", in run\n" in printed
