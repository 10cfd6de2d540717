import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.processes import HUNG_SECONDS, is_running, until
from tests.support.runs import command, logged

pytestmark = pytest.mark.ray


def unroutable_packets():
    """Where only loopback exists, any request to the outside adds to this count."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def test_a_private_ray_is_silent_stays_on_loopback_and_leaves_nothing_after_ctrl_c(generated, tmp_path):
    run, home = tmp_path / "run", tmp_path / "home"
    home.mkdir()
    packets = unroutable_packets()
    settings = [f"graph={generated / 'graph'}", f"output={run}", "train.epochs=9999", "train.patience=null"]
    process = psutil.Popen(
        [sys.executable, "-m", "dist_gnn", "train", "configs/graphsage.yaml", *settings],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"HOME": str(home)},
    )
    try:
        until(lambda: process.poll() is not None or ((run / "metrics.jsonl").exists() and logged(run)))
        family, addresses, files = [process, *process.children(recursive=True)], set(), set()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                addresses |= {
                    ipaddress.ip_address(socket.laddr.ip) for socket in member.net_connections("tcp")
                }
                files |= {file.path for file in [*member.open_files(), *member.memory_maps()]}
    finally:
        os.killpg(process.pid, signal.SIGINT)
    lines = process.communicate(timeout=HUNG_SECONDS)[1].splitlines()
    assert process.returncode == 130
    assert "2 worker(s)" in "".join(lines)
    ours = "Chose", "Training is", "Training with", "precomputing", "The first layer", "epoch", "Still"
    assert [line for line in lines if line and not line.startswith(ours)] == []
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)
    if set(psutil.net_if_addrs()) == {"lo"}:
        assert unroutable_packets() == packets
    until(lambda: not any(map(is_running, family)), 30)
    temporary = {Path(*Path(file).parts[:3]) for file in files if file.startswith("/tmp/dist-gnn-")}
    assert temporary
    assert not any(
        map(os.path.exists, [*temporary, *(file for file in files if file.startswith("/dev/shm/"))])
    )
    assert not (home / ".ray").exists()


@pytest.mark.slow
def test_more_workers_than_the_machine_can_give_are_refused(generated, tmp_path):
    ended = command(
        "train",
        "configs/gcn.yaml",
        f"graph={generated / 'graph'}",
        f"output={tmp_path}",
        "cluster.workers=5000",
    )
    assert ended.returncode == 2
    assert "Lower cluster.workers" in ended.stderr
    assert list(tmp_path.iterdir()) == []
