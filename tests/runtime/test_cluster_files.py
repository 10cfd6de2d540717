import gzip
import re
import shlex

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.providers import _get_node_provider_cls
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.autoscaler.node_provider import NodeProvider
from ray.runtime_env import RuntimeEnv
from typer.main import get_command

from cluster.try_image import instructions
from dist_gnn.cli.main import app
from dist_gnn.runtime.capacity import GPUS_VARIABLE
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


@pytest.mark.parametrize("name", ["Dockerfile", "Dockerfile.cuda", "Dockerfile.torch"])
def test_images_copy_only_what_exists(name):
    copied = [
        line.split()[1:-1] for line in (FILES / name).read_text().splitlines() if line.startswith("COPY")
    ]
    assert copied
    assert all((ROOT / path).exists() for paths in copied for path in paths)


def steps(image, instruction):
    return " ".join(argument for name, argument in instructions(FILES / image) if name == instruction)


@pytest.mark.parametrize("image", ["Dockerfile", "Dockerfile.cuda", "Dockerfile.torch"])
def test_images_have_what_the_launcher_and_kuberay_use(image):
    run = steps(image, "RUN")
    assert {"wget", "rsync", "openssh-client"} <= set(run.split())  # probes; file mounts; starting workers
    assert "/opt/dist-gnn[cloud,delta,iceberg,index,postgres" in run
    # The launcher reads HOME from the image's variables, and falls back to /root.
    assert "HOME=/home/gnn" in steps(image, "ENV").split()
    assert "chown gnn /home/gnn/.ray" in run  # or Docker makes it for the token, as root


@pytest.mark.parametrize("image", ["Dockerfile.cuda", "Dockerfile.torch"])
def test_a_gpu_image_is_shown_the_gpus_and_finds_gkes_driver(image):
    assert {"NVIDIA_VISIBLE_DEVICES=all", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64"} <= set(
        steps(image, "ENV").split()
    )


def test_kuberays_resources_can_all_be_applied_together():
    names = [yaml.safe_load(path.read_text())["metadata"]["name"] for path in (FILES / "kuberay").iterdir()]
    assert len(set(names)) == len(names) > 1


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_the_cloud_extra_has_the_providers_modules(name):
    provider = load(name)["provider"]
    assert issubclass(_get_node_provider_cls(provider), NodeProvider)


@pytest.mark.parametrize(("name", "login"), [("aws.yaml", "docker login"), ("gcp.yaml", "configure-docker")])
def test_new_cloud_machines_log_in_to_the_registry_and_ask_for_gpus(name, login):
    config = load(name)
    for kind in config["available_node_types"].values():
        assert login in kind.get("initialization_commands", config["initialization_commands"])[0]
    assert f"--env={GPUS_VARIABLE}=1" in config["docker"]["run_options"]


def test_gcp_waits_for_the_driver():
    assert (
        "until nvidia-smi" in load("gcp.yaml")["available_node_types"]["gpu"]["initialization_commands"][-1]
    )


def test_the_aws_head_has_a_profile_where_its_workers_have_one():
    """Otherwise the launcher gives it a role that may pass only itself to new machines."""
    kinds = load("aws.yaml")["available_node_types"]
    assert all("IamInstanceProfile" in kind["node_config"] for kind in kinds.values())


@pytest.mark.parametrize("name", ["gcp.yaml", "own-machines.yaml"])
def test_launcher_configs_start_ray_as_the_one_that_the_tests_run(name):
    for key in ("head_start_ray_commands", "worker_start_ray_commands", "file_mounts"):
        assert load(name)[key] == load("aws.yaml")[key]


def test_no_secret_of_the_users_takes_the_name_in_which_kuberay_keeps_a_token():
    paths = list((FILES / "kuberay").iterdir())
    used = {name for path in paths for name in re.findall(r"secretRef: {name: ([\w-]+)", path.read_text())}
    assert used == set(re.findall(r"create secret generic (\S+)", (FILES / "README.md").read_text()))
    assert not used & {load(path)["metadata"]["name"] for path in paths}


def test_the_kuberay_head_asks_for_gpus_and_its_job_can_be_started_again():
    (head,) = load("kuberay/cluster.yaml")["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert {"name": GPUS_VARIABLE, "value": "1"} in head["env"]
    assert "kubectl replace --force -f cluster/kuberay/train-job.yaml" in (FILES / "README.md").read_text()


def test_the_kuberay_partition_job_asks_for_its_pods_cpus():
    spec = load("kuberay/partition-job.yaml")["spec"]
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    assert (
        f"--workers {group['replicas'] * int(container['resources']['limits']['cpu'])} " in spec["entrypoint"]
    )
