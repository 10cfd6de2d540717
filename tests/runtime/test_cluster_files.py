import gzip
import shlex
import subprocess

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv
from typer.main import get_command

from dist_gnn.cli.main import app
from tests.support.manual import ROOT

FILES = ROOT / "cluster"


def load(name):
    return yaml.safe_load((FILES / name).read_text())


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml", "own-machines.yaml"])
def test_launcher_configs_fit_rays_schema_and_keep_the_dashboard_on_loopback(name):
    config = load(name)
    validate_config(prepare_config(config))
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "--env=RAY_AUTH_MODE=token" in config["docker"]["run_options"]


def strict(schema):
    """Kubernetes drops unknown fields in silence; here they fail."""
    if not isinstance(schema, dict):
        return schema
    closed = (
        {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    )
    return closed | {key: strict(value) for key, value in schema.items()}


def schema_of(schemas, kind):
    definition = yaml.load(
        gzip.decompress((schemas / f"ray.io_{kind.lower()}s.yaml.gz").read_bytes()), yaml.CSafeLoader
    )
    versions = {version["name"]: version for version in definition["spec"]["versions"]}
    return strict(versions["v1"]["schema"]["openAPIV3Schema"])


@pytest.mark.parametrize("path", sorted((FILES / "kuberay").iterdir()), ids=lambda path: path.name)
def test_kuberay_resources_fit_their_schema_and_open_nothing(schemas, path):
    resource = load(path)
    spec = resource["spec"]
    if resource["kind"] == "RayService":  # its cluster is checked here, and its application by Ray Serve
        resource = resource | {"kind": "RayCluster", "spec": spec["rayClusterConfig"]}
    jsonschema.Draft4Validator(schema_of(schemas, resource["kind"])).validate(resource)
    if "clusterSelector" not in spec:
        cluster = spec.get("rayClusterSpec", resource["spec"])
        assert (cluster["headGroupSpec"]["serviceType"], cluster["authOptions"]["mode"]) == (
            "ClusterIP",
            "token",
        )
        assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text()
    if "entrypoint" in spec:
        name, *words = shlex.split(spec["entrypoint"])[3:]
        get_command(app).commands[name].make_context(name, words)


def test_the_runtime_environment_is_one():
    assert set(load("runtime-env.yaml")) <= RuntimeEnv.known_fields
    assert RuntimeEnv(**load("runtime-env.yaml"))["working_dir"] == "."


def test_the_slurm_script_parses():
    assert subprocess.run(["bash", "-n", FILES / "slurm.sbatch"]).returncode == 0


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.cuda"])
def test_images_copy_only_what_exists(name):
    copied = [
        line.split()[1:-1] for line in (FILES / name).read_text().splitlines() if line.startswith("COPY")
    ]
    assert copied
    assert all((ROOT / path).exists() for paths in copied for path in paths)
