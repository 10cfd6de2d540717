"""Two machines of one core each: network namespaces, joined by veth, inside a namespace of our own."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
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


def _tunnel(name):
    set_interface, bare_ip_packets = 0x400454CA, 0x1001
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, set_interface, struct.pack("16sH22x", name.encode(), bare_ip_packets))
    return end


def _relay(ends, delay, done):
    held = deque()
    while not done.is_set():
        for end in select.select(ends, [], [], max(0, held[0][0] - time.monotonic()) if held else 0.1)[0]:
            held.append((time.monotonic() + delay, ends[end == ends[0]], os.read(end, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


class Machines:
    def __init__(self, folder, other):
        self.cluster = LocalCluster(folder, "10.77.0.1")
        self._inside = [[], ["nsenter", f"--net=/proc/{other}/ns/net"]]
        self._other = other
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

    def pinned(self, node, cpus=1):
        return ["taskset", "-c", ",".join(map(str, self._cores[node : node + cpus]))]

    def on(self, node, cpus=1):
        """The words that run a command on this machine."""
        return [*self._inside[node], *self.pinned(node, cpus)]

    def start(self, node, cpus=1):
        self.cluster.start_node(node, cpus, f"10.77.0.{node + 1}", self.on(node, cpus))

    @contextmanager
    def slow_link(self, rate, delay):
        """A second link, for what is routed there. A relay delays its packets: not every kernel has netem."""
        ends = [_tunnel(f"slow{node}") for node in (0, 1)]
        self.shell(0, f"ip link set slow1 netns {self._other}")
        for node in (0, 1):
            device = f"dev slow{node}"
            # Few packets, as the relay shares the machines' cores. A connection keeps its first size.
            self.shell(node, f"ip link set {device} mtu 65000 up; ip link set wire mtu 65000")
            self.shell(node, f"tc qdisc add {device} root tbf rate {rate} burst 128kb latency 50ms")
        done = threading.Event()
        relay = threading.Thread(target=_relay, args=(ends, delay, done))
        relay.start()
        try:
            yield
        finally:
            done.set()
            relay.join()
            for end in ends:
                os.close(end)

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
def machines(count, cpus=None):
    """Two machines, or one, which by default has both cores. Ray starts on `count` of them."""
    other = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    time.sleep(0.5)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        made = Machines(Path(folder), other.pid)
        try:
            for node in range(count):
                made.start(node, cpus or 2 // count)
            yield made
        finally:
            made.cluster.stop()
            made.shell(0, "ip link delete wire")
            other.kill()
