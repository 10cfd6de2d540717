"""A Ray cluster and an S3 server, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from pyarrow import fs

from cluster.local import LocalCluster
from tests.support.manual import ROOT
from tests.support.processes import until

S3_KEYS = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "hunter2",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextmanager
def two_nodes(python=sys.executable):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        port, dashboard = free_ports(2)
        cluster = LocalCluster(Path(folder), port=port, dashboard_port=dashboard)
        script = [
            python,
            ROOT / "cluster/local.py",
            f"--folder={folder}",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
        ]
        try:
            assert f"export RAY_ADDRESS={cluster.head}:{port}" in subprocess.check_output(
                [*script, "start"], text=True
            )
            yield cluster
        finally:
            subprocess.run([*script, "stop"], check=True)
            until(lambda: not cluster.nodes(), 10)


def actors(cluster, title):
    matches = []
    for process in (process for node in cluster.nodes() for process in cluster.processes(node)):
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(f"ray::{title}"):
                matches.append(process)
    return matches


@contextmanager
def s3_server(folder):
    """Gives a function from a name to its URI."""
    if shutil.which("weed") is None:
        pytest.skip("SeaweedFS is not installed")
    names = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    words = [
        "weed",
        "server",
        "-s3",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.port.iceberg=0",
    ]
    words += [
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=16",
        "-volume.max=50",
        "-volume.minFreeSpace=0",
    ]
    words += [f"{name}={port}" for name, port in zip(names, ports, strict=True)]
    options = f"scheme=http&endpoint_override=127.0.0.1:{ports[0]}&region=us-east-1"

    def made_bucket():
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports[0])):
            system, _ = fs.FileSystem.from_uri(f"s3://bucket?{options}&allow_bucket_creation=true")
            system.create_dir("bucket/probe")
            return True

    server = subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        until(made_bucket)
        yield lambda name: f"s3://bucket/{name}?{options}"
    finally:
        server.kill()
        server.wait()


@contextmanager
def postgresql_server(password):
    """Yields the URL of an empty database on loopback."""
    if not shutil.which("initdb"):
        pytest.skip("PostgreSQL's `initdb` is not on PATH")
    # PostgreSQL refuses to run as root.
    as_user = ["unshare", "--user", "--map-user=65534"] if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
        probe.close()
        Path(folder, "password").write_text(password)
        words = [
            "initdb",
            "-D",
            f"{folder}/data",
            "-U",
            "shop",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run([*as_user, *words, f"--pwfile={folder}/password"], check=True, capture_output=True)
        words = ["postgres", "-D", f"{folder}/data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with subprocess.Popen([*as_user, *words], stderr=subprocess.DEVNULL) as server:
            try:
                until(
                    lambda: (
                        subprocess.call(["pg_isready", "-qh", "127.0.0.1", "-p", str(port), "-U", "shop"])
                        == 0
                    )
                )
                yield f"postgresql://shop:{password}@127.0.0.1:{port}/postgres"
            finally:
                server.send_signal(signal.SIGQUIT)
