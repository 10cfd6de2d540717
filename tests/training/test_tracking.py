import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import dist_gnn
from tests.support import graphs
from tests.support.manual import snippets
from tests.support.runs import logged

HISTORY = """
history = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, "loss")
print(sorted((each.step, each.value) for each in history))
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mlflow"), reason="MLflow is not installed")
def test_the_mlflow_recipe_logs_each_epoch_as_a_step_even_without_validation(tmp_path):
    (recipe,) = [each for each in snippets("docs/guides/tracking.md", "python") if "mlflow" in each]
    tables = graphs.five()
    dist_gnn.partition(tables.nodes.assign(split="train"), tables.edges, tmp_path / "graph")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/gcn.yaml").write_text("{graph: graph, cluster: {workers: 0}}")
    own = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    printed = subprocess.check_output(
        [sys.executable, "-c", recipe + HISTORY],
        cwd=tmp_path,
        env=os.environ | own | {"MLFLOW_DISABLE_TELEMETRY": "true"},
        text=True,
    )
    losses = [entry["loss"] for entry in logged(tmp_path / "runs/tracked")]
    assert printed.splitlines()[-1] == str(list(zip([1, 2, 3], losses, strict=True)))
