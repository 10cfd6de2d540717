"""What `ray up cluster/aws.yaml` would start, on this host: its commands and Ray's real autoscaler.

Only the cloud is replaced, by Ray's own provider that starts nodes as local processes.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray.autoscaler._private.util import prepare_config

from tests.support.manual import ROOT
from tests.support.processes import HUNG_SECONDS, until
from tests.support.servers import free_ports

HEAD = "127.0.0.2"
HEAD_KIND = "ray.head.default"  # the local provider knows no other name
OBJECT_STORE = 200_000_000
MACHINES = {"cpu": {"CPU": 1}, "gpu": {"CPU": 2, "GPU": 2}}
SHARING_A_HOST = (
    f"--object-store-memory={OBJECT_STORE} --dashboard-agent-listen-port=0 "
    "--min-worker-port=0 --max-worker-port=0"
)


def stand_ins(folder, **scripts):
    """A PATH on which these shell scripts come first, and then this Python's programs."""
    (folder / "bin").mkdir()
    for name, script in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    return os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])


@contextmanager
def host():
    """A home folder, and an environment whose every process is killed at the end."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as name:
        home = Path(name)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks cloud metadata addresses
        own = {"HOME": name, "RAY_TMPDIR": name, "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1"}
        own |= {
            "RAY_worker_niceness": "0",
            "SPT_NOENV": "1",
        }  # the last keeps a worker's environment readable
        try:
            yield home, os.environ | own
        finally:
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get("RAY_TMPDIR") == name:
                        process.kill()


class LaunchedCluster:
    def __init__(self, home, environment):
        self._config = yaml.safe_load((ROOT / "cluster/aws.yaml").read_text())
        port, dashboard = free_ports(2)
        # `ray stop` would end every Ray on this host.
        ray = f"""[ "$1" = stop ] && exit
            exec {sys.executable} -m ray.scripts.scripts "${{@/6379/{port}}}" $HOST_OPTIONS"""
        options = self._config["docker"]["run_options"]
        variables = dict(o.removeprefix("--env=").split("=") for o in options if o.startswith("--env="))
        self._container = environment | variables | {"PATH": stand_ins(home, ray=ray)}
        (home / ".ray").mkdir()
        (home / ".ray/auth_token").write_text(secrets.token_hex(32))
        (home / "ray_bootstrap_config.yaml").write_text(json.dumps(self._on_local_provider(port)))
        self.environment = self._container | {
            "RAY_ADDRESS": f"{HEAD}:{port}",
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
        }
        launcher = {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID}
        local = {"RAY_FAKE_CLUSTER": "1", "RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID}
        local |= {"AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        head = f"--num-cpus=0 --node-ip-address={HEAD} --dashboard-port={dashboard}"
        self._start("head_start_ray_commands", head, launcher | local)

    def _on_local_provider(self, port):
        kinds = {
            name: {
                "resources": has | {"object_store_memory": OBJECT_STORE},
                "node_config": {},
                "max_workers": 3,
            }
            for name, has in MACHINES.items()
        }
        provider = {
            "type": "external",
            "module": f"{FakeMultiNodeProvider.__module__}.{FakeMultiNodeProvider.__name__}",
            "gcs_address": f"{HEAD}:{port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
        }
        switches = [
            "use_node_id_as_ip",
            "disable_node_updaters",
            "disable_launch_config_check",
            "launch_multiple",
        ]
        config = prepare_config(self._config)
        kinds[HEAD_KIND] = config["available_node_types"]["head"]
        return config | {
            "provider": provider | dict.fromkeys(switches, True),
            "available_node_types": kinds,
            "head_node_type": HEAD_KIND,
            "max_workers": 6,
            "file_mounts": {},
        }

    def _start(self, commands, options, variables):
        environment = self._container | variables | {"HOST_OPTIONS": f"{SHARING_A_HOST} {options}"}
        for line in self._config[commands]:
            subprocess.run(["bash", "-c", line], env=environment, check=True, stdout=subprocess.DEVNULL)

    def start_worker(self, options):
        """As the launcher does, on a machine that it has been given."""
        before = len(self.machines())
        self._start(
            "worker_start_ray_commands", f"--node-ip-address=127.0.0.3 {options}", {"RAY_HEAD_IP": HEAD}
        )
        until(lambda: len(self.machines()) > before)

    def python(self, code, **options):
        line = [sys.executable, "-c", code]
        return subprocess.check_output(line, env=self.environment, text=True, timeout=HUNG_SECONDS, **options)

    def printed_json(self, code):
        """The JSON that the code prints. Ray may print the autoscaler's messages before or after it."""
        (line,) = [line for line in self.python(code).splitlines() if line.startswith(("[{", "{"))]
        return json.loads(line)

    def machines(self):
        """The resources of each live one, apart from the head."""
        code = "import json, ray; ray.init(); print(json.dumps(ray.nodes()))"
        live = [node["Resources"] for node in self.printed_json(code) if node["Alive"]]
        return [has for has in live if "CPU" in has]


@contextmanager
def launched_cluster():
    with host() as (home, environment):
        yield LaunchedCluster(home, environment)
