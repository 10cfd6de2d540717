"""Starts or stops a Ray cluster of several nodes on this host, each with a scratch folder of its own.

python cluster/local.py start --nodes 2
python cluster/local.py stop
"""

import argparse
import json
import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class LocalCluster:
    folder: Path  # keep it short: Ray's sockets live in it
    head: str = "127.0.0.2"  # Ray would swap 127.0.0.1 for an outward address
    port: int = 6379
    dashboard_port: int = 8265

    def environment(self) -> dict[str, str]:
        """What a command needs to use the cluster."""
        return {
            "RAY_ADDRESS": f"{self.head}:{self.port}",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
        }

    def start_node(self, node: int, cpus: int = 1, address: str = "", prefix: Sequence[str] = ()) -> None:
        """Node 0 is the head. `prefix` is a command to run the node under, such as `taskset`."""
        words = [
            *prefix,
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            "--block",
            "--disable-usage-stats",
        ]
        words += [f"--num-cpus={cpus}", f"--node-ip-address={address or f'127.0.0.{node + 2}'}"]
        words += ["--object-store-memory=500000000", "--dashboard-agent-listen-port=0"]
        words += ["--min-worker-port=0", "--max-worker-port=0"]
        if node:
            words += [f"--address={self.head}:{self.port}"]
        else:
            words += ["--head", f"--port={self.port}", f"--temp-dir={self.folder / 'ray'}"]
            words += ["--dashboard-host=127.0.0.1", f"--dashboard-port={self.dashboard_port}"]
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.folder / "token").write_text(secrets.token_hex(32))
            (self.folder / "ray_bootstrap_config.yaml").write_text(
                "{}"
            )  # or Ray asks cloud metadata addresses
        own = {
            "HOME": str(self.folder),
            "DIST_GNN_SCRATCH": str(self.scratch(node)),
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # one report is sent even when they are off
            "RAY_worker_niceness": "0",
            "PYTHONUNBUFFERED": "1",
        }
        log = self.folder / f"node-{node}.log"
        with log.open("w") as output:
            process = psutil.Popen(
                words,
                env=os.environ | self.environment() | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        (self.folder / f"node-{node}.pid").write_text(json.dumps([process.pid, process.create_time()]))
        while "Ray runtime started" not in log.read_text():
            if process.poll() is not None:
                self.stop()
                sys.exit(f"Node {node} did not start:\n{log.read_text()}")
            time.sleep(0.2)

    def scratch(self, node: int) -> Path:
        return self.folder / f"scratch-{node}"

    def nodes(self) -> list[int]:
        """Those that are running."""
        started = (int(path.stem.removeprefix("node-")) for path in self.folder.glob("node-*.pid"))
        return sorted(node for node in started if self.processes(node))

    def processes(self, node: int) -> list[psutil.Process]:
        pid, born = json.loads((self.folder / f"node-{node}.pid").read_text())
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            if abs(root.create_time() - born) < 2 and root.status() != psutil.STATUS_ZOMBIE:  # ids are reused
                return [root, *root.children(recursive=True)]
        return []

    def kill_node(self, node: int) -> None:
        for process in self.processes(node):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def stop(self) -> None:
        """Unlike `ray stop`, this leaves other clusters on the host alone."""
        for node in reversed(self.nodes()):
            self.kill_node(node)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--cpus", type=int, default=1, help="of each node")
    parser.add_argument("--folder", type=Path, default=Path("~/.cache/gnn-ray"), help="for logs and shards")
    parser.add_argument("--port", type=int, default=6379)
    parser.add_argument("--dashboard-port", type=int, default=8265)
    given = parser.parse_args()
    folder = given.folder.expanduser().absolute()
    cluster = LocalCluster(folder, port=given.port, dashboard_port=given.dashboard_port)
    if given.action == "stop":
        cluster.stop()
        return
    if cluster.nodes():
        sys.exit(f"A cluster is already running from {cluster.folder}. Stop it first.")
    for node in range(given.nodes):
        cluster.start_node(node, given.cpus)
    for name, value in cluster.environment().items():
        print(f"export {name}={shlex.quote(value)}")


if __name__ == "__main__":
    main()
