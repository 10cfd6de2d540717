import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import dist_gnn
from examples import shop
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


REGISTRY = """
client = mlflow.MlflowClient()
registered = client.get_model_version_by_alias("churn", "live")
history = client.get_metric_history(registered.run_id, "loss")
tracked = client.get_run(registered.run_id).data
print(json.dumps([int(registered.version), len(history), tracked.metrics["test"], tracked.params["graph"]]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("mlflow"), reason="MLflow is not installed")
def test_a_run_fetched_from_mlflows_registry_predicts_as_the_run_that_was_registered(tmp_path):
    register, fetch = [each for each in snippets("docs/guides/production.md", "python") if "mlflow" in each]
    shop.write(tmp_path, user_count=100)
    tables = tmp_path / "users.csv", tmp_path / "follows.csv"
    dist_gnn.partition(*tables, tmp_path / "graphs/users", id_column="user", label_column="churned")
    register = register.replace('"runs/v3"', '"runs/v3", "train.epochs": 3')
    again = register.replace('"runs/v3"', '"runs/v4", "seed": 1')
    own = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    printed = subprocess.check_output(
        [sys.executable, "-c", "import json\n" + register + again + fetch + REGISTRY],
        cwd=tmp_path,
        env=os.environ | own | {"MLFLOW_DISABLE_TELEMETRY": "true"},
        text=True,
    )
    second = (tmp_path / "runs/v4").rename(tmp_path / "runs/moved")  # the fetched copy must stand alone
    assert json.loads(printed.splitlines()[-1]) == [2, 3, dist_gnn.inspect(second)["test"], "graphs/users"]
    first, second, fetched = (
        list(dist_gnn.load(run).predict(ids=["user-7"]).scores[0])
        for run in (tmp_path / "runs/v3", second, tmp_path / "runs/churn-2")
    )
    assert fetched == second != first
