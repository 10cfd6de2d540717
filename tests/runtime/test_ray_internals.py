"""Each private name of Ray's that we use still does what we use it for."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray

import dist_gnn
from dist_gnn.runtime import ray_internals
from tests.support.processes import HUNG_SECONDS

SESSIONS = """
import os, ray
from dist_gnn.runtime import ray_internals
from dist_gnn.runtime.session import ray_session

before = dict(os.environ)
for _ in range(2):  # each has its own token
    with ray_session(1):
        print({
            "address": ray.util.get_node_ip_address(),
            "cpus": ray.cluster_resources()["CPU"],
            "in_worker": ray.get(ray.remote(ray_internals.session_folder).remote()),
            "has_logs": os.path.isdir(ray_internals.session_folder() + "/logs"),
            "in_driver": ray_internals.session_folder(),
        })
        notice = {"lines": ["a machine was lost"], "pid": "autoscaler", "ip": "127.0.0.1", "is_err": False}
        ray._private.worker.print_to_stdstream(notice | {"pid": 1}, False)
assert dict(os.environ) == before
"""


@pytest.mark.ray
@pytest.mark.slow
def test_two_private_rays_in_a_row_are_on_loopback_and_keep_notices_off_stdout():
    ended = subprocess.run(
        [sys.executable, "-c", SESSIONS], capture_output=True, text=True, timeout=HUNG_SECONDS
    )
    assert ended.returncode == 0, ended.stderr
    first, second = map(ast.literal_eval, ended.stdout.splitlines())
    assert first["address"] == "127.0.0.1"
    assert 1 <= first["cpus"] <= os.cpu_count()
    assert first["has_logs"]
    assert first["in_worker"] == first["in_driver"] != second["in_driver"]
    assert ended.stderr.count("a machine was lost") == 2


def test_ray_still_reads_the_names_that_we_replace():
    root = Path(ray.__file__).parent
    client = (
        root / "train/v2/_internal/execution/scaling_policy/autoscaling_coordinator_client.py"
    ).read_text()
    assert "expire_after_s=AUTOSCALING_REQUESTS_EXPIRE_TIME_S" in client
    assert "print_to_stdstream" in ray._private.worker.listen_error_messages.__code__.co_names


def test_usable_memory_is_at_most_the_machine_s():
    assert 1 << 28 < ray_internals.usable_memory() <= psutil.virtual_memory().total


def test_no_other_file_uses_a_private_name_of_ray():
    package = Path(dist_gnn.__file__).parent
    users = [
        path.name
        for path in package.rglob("*.py")
        if any(word in path.read_text() for word in ("ray._", "._internal.", "unittest"))
    ]
    assert users == [Path(ray_internals.__file__).name]
