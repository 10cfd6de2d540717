"""Two machines of one core each: network namespaces, joined by veth, inside a namespace of our own."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from workload import WORK

sys.path.append(str(Path(__file__).parents[1] / "cluster"))
from local import LocalCluster


def isolate():
    """Start this script again where nothing but loopback exists. It needs no root."""
    if os.environ.get("ISOLATED") != "1":
        words = ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv]
        os.execvpe("unshare", words, os.environ | {"ISOLATED": "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


class Machines:
    def __init__(self, folder, other):
        self.cluster = LocalCluster(folder, "10.77.0.1")
        self._inside = [[], ["nsenter", f"--net=/proc/{other}/ns/net"]]
        self._cores = sorted(os.sched_getaffinity(0))
        self.shell(0, f"ip link add wire type veth peer name wire netns {other}")
        for node in (0, 1):
            self.shell(
                node, f"ip link set lo up; ip addr add 10.77.0.{node + 1}/24 dev wire; ip link set wire up"
            )
            self.shell(node, f"ip route add default via 10.77.0.{2 - node}")  # Ray finds its address by this
            (WORK / f"machine-{node}").mkdir(parents=True, exist_ok=True)
            self.cluster.scratch(node).symlink_to(WORK / f"machine-{node}")

    def shell(self, node, line):
        subprocess.run([*self._inside[node], "sh", "-ec", line], check=True)

    def start(self, node, cpus=1):
        pinned = ["taskset", "-c", ",".join(map(str, self._cores[node : node + cpus]))]
        self.cluster.start_node(node, cpus, f"10.77.0.{node + 1}", [*self._inside[node], *pinned])

    def limit(self, rate):
        for node in (0, 1):
            self.shell(node, f"tc qdisc replace dev wire root tbf rate {rate} burst 1mb latency 50ms")

    def titled(self, title):
        found = []
        for process in (process for node in self.cluster.nodes() for process in self.cluster.processes(node)):
            with suppress(psutil.NoSuchProcess):
                found += [process] * " ".join(process.cmdline()).startswith(f"ray::{title}")
        return found

    @property
    def environment(self):
        return os.environ | self.cluster.environment()


@contextmanager
def machines(count):
    """Two machines, or one with both cores."""
    other = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    time.sleep(0.5)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        made = Machines(Path(folder), other.pid)
        try:
            for node in range(count):
                made.start(node, 2 // count)
            yield made
        finally:
            made.cluster.stop()
            made.shell(0, "ip link delete wire")
            other.kill()
