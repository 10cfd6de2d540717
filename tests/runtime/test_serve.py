import shutil

import pytest
import yaml
from numpy.testing import assert_allclose
from ray.serve.schema import ServeDeploySchema

import dist_gnn
from dist_gnn.runtime.serve import application
from tests.support.manual import ROOT
from tests.support.processes import until
from tests.support.runs import matrix, mistake
from tests.support.servers import actors
from tests.support.service import request, serving


@pytest.mark.parametrize("name", ["service.yaml", "sharded-service.yaml"])
def test_the_rayservices_application_builds_only_with_a_token(monkeypatch, name):
    config = yaml.safe_load(
        yaml.safe_load((ROOT / "cluster/kuberay" / name).read_text())["spec"]["serveConfigV2"]
    )
    (app,) = ServeDeploySchema(**config).applications
    assert app.import_path == f"{application.__module__}:{application.__name__}"
    with mistake("DIST_GNN_TOKEN"):
        application(app.args)
    monkeypatch.setenv("DIST_GNN_TOKEN", "secret")
    assert application(app.args)._bound_deployment.name == app.deployments[0].name


@pytest.mark.ray
@pytest.mark.slow
def test_ray_serve_replaces_a_killed_replica_and_follows_its_graph(
    cluster, on_cluster, trained, generated, tmp_path
):
    graph = shutil.copytree(generated / "graph", tmp_path / "graph")
    body = request(generated)
    expected = dist_gnn.load(trained).predict(
        generated / "new_nodes.parquet", generated / "new_edges.parquet"
    )
    with serving(trained, "--workers=1", "--follow", f"--graph={graph}", env=on_cluster) as client:
        assert client.post("/predict", json={}).status_code == 422
        (replica,) = actors(cluster, "ServeReplica")
        replica.kill()
        until(lambda: client.post("/predict", json=body).status_code == 200)
        answer = client.post("/predict", json=body).json()
        dist_gnn.update(graph, nodes=generated / "new_nodes.parquet", edges=generated / "new_edges.parquet")
        until(lambda: client.get("/health").json()["graph_version"] == 2)
        stored = client.post("/predict", json={"ids": expected.id.tolist()}).json()
        assert "dist_gnn_requests_total" in client.get("/metrics").text
    assert_allclose(
        [row["scores"] for row in stored["predictions"]], matrix(expected, expected.id), atol=1e-5
    )
    assert_allclose(
        [row["scores"] for row in answer["predictions"]], matrix(expected, expected.id), atol=1e-6
    )


@pytest.mark.ray
@pytest.mark.slow
def test_two_shards_answer_as_predict_does_and_give_503_until_a_lost_one_is_replaced(
    cluster, on_cluster, trained, generated
):
    body = request(generated)
    expected = dist_gnn.load(trained).predict(
        generated / "new_nodes.parquet", generated / "new_edges.parquet"
    )

    def status():
        answer = client.post("/predict", json=body)
        if answer.status_code == 200:
            found = [row["scores"] for row in answer.json()["predictions"]]
            assert_allclose(found, matrix(expected, expected.id), atol=1e-5)
        return answer.status_code

    with serving(trained, "--shards=2", env=on_cluster) as client:
        assert {status() for _ in range(10)} == {200}
        replicas = actors(cluster, "ServeReplica")
        assert len({replica.ppid() for replica in replicas}) == 2
        replicas[0].kill()
        until(lambda: status() == 503)
        assert client.get("/health").status_code == 503
        until(lambda: status() == 200)
        assert {status() for _ in range(10)} == {200}
