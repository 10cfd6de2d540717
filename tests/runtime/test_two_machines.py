import json
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
import yaml
from numpy.testing import assert_allclose

from dist_gnn.api import cluster_of
from dist_gnn.runtime.workers.supervisor import failure_config
from tests.support.manual import ROOT
from tests.support.processes import HUNG_SECONDS, until
from tests.support.runs import EXACTLY, NOISILY, SMALL, command, logged, losses, train, weights
from tests.support.servers import actors

pytestmark = [pytest.mark.ray, pytest.mark.slow]


class Driver:
    def __init__(self, environment, graph, output, settings):
        self.output, self._environment = output, environment
        config = {"graph": str(graph), "output": str(output)} | SMALL | settings
        output.with_suffix(".yaml").write_text(yaml.safe_dump(config))
        self.start()

    def start(self):
        words = [sys.executable, "-m", "dist_gnn", "train", self.output.with_suffix(".yaml"), "--json"]
        self.process = subprocess.Popen(words, env=self._environment, stdout=subprocess.PIPE)

    def wait_for_an_epoch(self, restarts):
        def restarted():
            assert self.process.poll() is None
            status = self.output / "status.json"
            return status.exists() and json.loads(status.read_text()).get("restarts") == restarts

        until(restarted)
        before = len(until(lambda: (self.output / "metrics.jsonl").exists() and logged(self.output)))
        until(lambda: restarted() and len(logged(self.output)) > before)

    def result(self):
        try:
            return json.loads(self.process.communicate(timeout=HUNG_SECONDS)[0])
        finally:
            self.process.kill()


def test_an_output_that_would_be_lost_with_the_job_is_refused(on_cluster, generated):
    job = ["python", "-m", "dist_gnn", "train", "configs/gcn.yaml", f"graph={generated / 'graph'}"]
    words = ["ray", "job", "submit", "--runtime-env", "cluster/runtime-env.yaml", "--", *job]
    ended = subprocess.run(
        words, cwd=ROOT, env=on_cluster, capture_output=True, text=True, timeout=HUNG_SECONDS
    )
    assert ended.returncode != 0
    assert "uploaded working directory" in ended.stdout


def test_gpus_that_the_cluster_lacks_are_refused(on_cluster, five, tmp_path):
    settings = [f"graph={five.path}", f"output={tmp_path}", "cluster.gpus=1"]
    ended = command("train", "configs/gcn.yaml", *settings, env=on_cluster)
    assert ended.returncode == 2
    assert "0 GPUs" in ended.stderr


def test_a_job_whose_cpus_another_holds_says_so_and_gives_up(on_cluster, trained, tmp_path):
    code = f"""if True:
        import subprocess, sys, ray
        ray.init()
        ray.get(ray.util.placement_group([{{"CPU": 1}}]).ready())
        words = ["predict", "{trained}", "--workers=2", "--wait=8", "--out={tmp_path}/labels.csv"]
        sys.exit(subprocess.run([sys.executable, "-m", "dist_gnn", *words]).returncode)"""
    ended = subprocess.run([sys.executable, "-c", code], env=on_cluster, capture_output=True, text=True)
    assert ended.returncode == 2
    *_, waiting, error = ended.stderr.splitlines()
    assert "Still waiting" in waiting
    assert "Gave up" in error and "other jobs leave room for 1" in error
    assert list(tmp_path.iterdir()) == []


def test_a_prediction_into_one_file_never_starts_again():
    settings = failure_config(cluster_of(2, None))
    assert (settings.max_failures, settings.max_preemption_failures) == (0, 0)


def test_a_preempted_prediction_into_a_folder_has_each_row_once(cluster, on_cluster, trained, tmp_path):
    """The job waits after it has written its files. It names its machines, so that one can be drained."""
    code = f"""if True:
        import os, time, ray, dist_gnn
        from dist_gnn.prediction import jobs

        def waiting(*arguments):
            from dist_gnn.prediction.jobs import predict_into

            files = predict_into(*arguments)
            arguments[-1].send(ray.util.get_node_ip_address() + " " + ray.get_runtime_context().get_node_id())
            while not os.path.exists("{tmp_path}/go"):
                time.sleep(0.1)
            return files

        jobs.predict_into = waiting
        dist_gnn.predict("{trained}", "{tmp_path}/out/", workers=2)"""
    words = [sys.executable, "-u", "-c", code]
    with subprocess.Popen(words, env=on_cluster, stdout=subprocess.PIPE, text=True) as driver:
        ids = dict(driver.stdout.readline().split() for _ in range(2))
        drain = ["ray", "drain-node", "--node-id", ids["127.0.0.3"], "--deadline-remaining-seconds=600"]
        drain += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
        subprocess.run(drain, env=on_cluster, check=True)
        time.sleep(7)  # Ray Train looks for draining machines every 5 s
        cluster.kill_node(1)
        cluster.start_node(1)
        assert driver.stdout.readline()
        assert not (tmp_path / "out/_SUCCESS").exists()
        (tmp_path / "go").touch()
        driver.communicate(timeout=HUNG_SECONDS)
    assert driver.returncode == 0
    assert sorted(pd.read_parquet(tmp_path / "out").id) == list(range(3000))
    assert (tmp_path / "out/_SUCCESS").exists()


def test_a_killed_worker_shard_server_and_driver_change_nothing(
    cluster, on_cluster, awkward, on_machines, tmp_path
):
    settings = NOISILY | {"train.epochs": 30, "cluster.workers": 2}
    driver = Driver(on_cluster, awkward.path, tmp_path / "rough", settings)
    for restarts, title in enumerate(["RayTrainWorker", "ShardActor"]):
        driver.wait_for_an_epoch(restarts)
        actors(cluster, title)[-1].kill()
    driver.wait_for_an_epoch(2)
    driver.process.kill()
    driver.start()
    rough = driver.result()
    with on_machines(1, 1):
        calm = train(awkward.path, tmp_path / "calm", settings)
    assert (rough["restarts"], rough["machines"]) == (3, 2)
    worker, server, killed = (each["cause"] for each in rough["restart_causes"])
    assert "was lost" in worker and "(worker " in server and "interrupted or killed" in killed
    assert logged(tmp_path / "rough") == rough["epochs"]
    assert_allclose(losses(rough), losses(calm), atol=1e-6)
    torch.testing.assert_close(weights(tmp_path / "rough"), weights(tmp_path / "calm"))


def test_elastic_training_outlives_a_machine_and_equals_one_process(cluster, on_cluster, awkward, tmp_path):
    settings = EXACTLY | {"train.epochs": 40, "model.name": "gcn"}
    driver = Driver(on_cluster, awkward.path, tmp_path / "elastic", settings | {"cluster.workers": [1, 2]})
    driver.wait_for_an_epoch(0)
    assert logged(tmp_path / "elastic")[0]["remote_bytes"] > 0
    cluster.kill_node(1)
    result = driver.result()
    assert (result["restarts"], result["machines"]) == (1, 1)
    assert_allclose(losses(result), losses(train(awkward.path, tmp_path / "alone", settings)), atol=1e-4)
