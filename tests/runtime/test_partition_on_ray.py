import subprocess
import sys

import pytest

import dist_gnn
from dist_gnn.files import Location
from tests.support.processes import HUNG_SECONDS, until
from tests.support.runs import command
from tests.support.servers import actors

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_workers_on_s3_outlive_a_task_a_driver_and_a_machine(cluster, on_cluster, generated, s3):
    for name in ("nodes", "edges"):
        Location(s3(f"spread/{name}")).write((generated / f"{name}.parquet").read_bytes())
    words = [sys.executable, "-m", "dist_gnn", "partition", "--parts=3", "--workers=2"]
    words += [f"--{flag}={s3(f'spread/{flag}')}" for flag in ("nodes", "edges", "out")]
    pipes = {"env": on_cluster, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **pipes) as first:
        until(lambda: actors(cluster, "TaskWorker.run"))[0].kill()
        assert any(line.startswith("[3/7]") for line in first.stderr)
        first.kill()
    with subprocess.Popen(words, **pipes) as second:
        assert any("merging edges was done before" in line for line in second.stderr)
        until(lambda: actors(cluster, "TaskWorker.run"))
        cluster.kill_node(1)
        printed, _ = second.communicate(timeout=HUNG_SECONDS)
    assert dist_gnn.inspect(generated / "graph")["fingerprint"] in printed
    assert not [name for name in Location(s3("spread/out")).files() if name.startswith(".")]


def test_a_tasks_mistake_is_the_commands_and_leaves_nothing(on_cluster, five, tmp_path):
    five.nodes.assign(split="trian").to_parquet(tmp_path / "nodes")
    five.edges.to_parquet(tmp_path / "edges")
    words = [f"--{flag}={tmp_path / flag}" for flag in ("nodes", "edges", "out")]
    ended = command("partition", *words, "--workers=2", env=on_cluster)
    assert (ended.returncode, "'trian'" in ended.stderr, "Traceback" in ended.stderr) == (2, True, False)
    assert not (tmp_path / "out").exists()
