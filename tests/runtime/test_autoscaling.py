"""One cluster that starts with no workers. Each test asks for more than it has so far."""

import shutil
import subprocess

import pandas as pd
import pytest
from numpy.testing import assert_allclose

import dist_gnn
from tests.support.launcher import launched_cluster
from tests.support.manual import ROOT, snippets
from tests.support.processes import HUNG_SECONDS
from tests.support.runs import command, matrix, predicted
from tests.support.service import request, serving

pytestmark = [pytest.mark.ray, pytest.mark.slow]

ON_CPUS = {"DIST_GNN_GPUS": ""}  # the config's own is 1


@pytest.fixture(scope="module")
def launched():
    with launched_cluster() as cluster:
        assert cluster.machines() == []
        yield cluster


def count(cluster, resource):
    return int(sum(machine.get(resource, 0) for machine in cluster.machines()))


def test_a_submitted_train_starts_machines_and_brings_the_users_own_layers(launched, generated, tmp_path):
    workers = count(launched, "CPU") + 1
    shutil.copytree(ROOT / "configs", tmp_path / "job")
    (tmp_path / "job/my_layers.py").write_text(*snippets("docs/guides/own-layers.md", "python"))
    job = ["python", "-m", "dist_gnn", "train", "graphsage.yaml", "model.name=my_layers:Attention"]
    job += ["train.epochs=3", "cluster.gpus=0", f"cluster.workers={workers}"]
    job += [f"graph={generated / 'graph'}", f"output={tmp_path / 'run'}"]
    words = ["ray", "job", "submit", "--working-dir", tmp_path / "job", "--", *job]
    subprocess.run(words, env=launched.environment, check=True, timeout=HUNG_SECONDS)
    result = dist_gnn.inspect(tmp_path / "run")
    assert (result["workers"], result["test"] > 0.9) == (workers, True)


def test_predict_starts_machines_that_answer_as_one_process(launched, trained, tmp_path):
    words = [f"--workers={count(launched, 'CPU') + 1}", "--out", tmp_path / "labels.parquet"]
    ended = command("predict", trained, *words, env=launched.environment | ON_CPUS)
    assert ended.returncode == 0, ended.stderr
    shared, lone = pd.read_parquet(tmp_path / "labels.parquet"), predicted(trained, tmp_path / "lone.parquet")
    assert list(shared.id) == list(lone.id)
    assert_allclose(matrix(shared, lone.id), matrix(lone, lone.id), atol=1e-5)


def test_serve_starts_machines(launched, trained, generated):
    replicas = count(launched, "CPU") + 1
    with serving(trained, f"--workers={replicas}", env=launched.environment | ON_CPUS) as client:
        assert len(client.post("/predict", json=request(generated)).json()["predictions"]) == 50
        assert count(launched, "CPU") >= replicas


def test_a_job_that_no_machine_fits_says_so_and_gives_up(launched, five, tmp_path):
    settings = [f"graph={five.path}", f"output={tmp_path}", "cluster.cpus=64", "cluster.wait_seconds=9"]
    ended = command("train", "configs/gcn.yaml", *settings, env=launched.environment)
    assert ended.returncode == 2
    _, _, waiting, *_, error = ended.stderr.splitlines()  # first come the choices, and what training sees
    assert waiting.startswith("Still waiting")
    for line in (waiting, error):
        assert "2 worker(s) with 64 CPU and 1 GPU each are wanted, but the cluster has room for 0" in line
    assert "cluster.wait_seconds" in error


def test_the_config_starts_gpu_machines_and_a_gpu_that_torch_cannot_see_is_an_error(launched):
    ended = command("check", "--workers=1", env=launched.environment | {"CUDA_VISIBLE_DEVICES": ""})
    assert ended.returncode == 2
    assert "Ray gave a GPU to a worker" in ended.stderr
    assert "Ray counts 2 GPU(s), but torch sees 0" in ended.stderr


def test_gpu_workers_share_one_machine_where_they_fit(launched):
    while count(launched, "GPU") < 4:
        launched.start_worker("--num-cpus=2 --num-gpus=2")
    code = f"""if True:
        import json, os, ray, dist_gnn
        del os.environ["DIST_GNN_GPUS"]  # the live machines decide
        hook = "tests.support.gpu_workers.simulate"
        path = os.pathsep.join(["{ROOT}", os.environ["PYTHONPATH"]])
        ray.init(runtime_env={{"worker_process_setup_hook": hook, "env_vars": {{"PYTHONPATH": path}}}})
        print(json.dumps(dist_gnn.check(workers=2)))"""
    report = launched.printed_json(code)
    assert report["problems"] == []
    assert [report["trial"][name] for name in ("device", "workers", "machines")] == ["cuda", 2, 1]
