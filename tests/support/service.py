import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pandas as pd
from starlette.testclient import TestClient

from dist_gnn.loader.remote.service import ShardRole
from dist_gnn.prediction.serving.app import build_app
from dist_gnn.prediction.serving.live import Live
from tests.support.processes import HUNG_SECONDS, until
from tests.support.servers import free_ports


@contextmanager
def serving(run, *words, env=None):
    """A client of `dist-gnn serve`."""
    (port,) = free_ports(1)
    process = subprocess.Popen(
        [sys.executable, "-m", "dist_gnn", "serve", run, f"--port={port}", *words], env=env
    )

    def healthy():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").status_code == 200

    try:
        limits = httpx.Limits(keepalive_expiry=1)  # the server closes idle connections after 5 s
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=HUNG_SECONDS, trust_env=False, limits=limits
        ) as client:
            until(healthy)
            client.process = process
            yield client
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)


def in_process(run, token=None, follow=False):
    return TestClient(build_app(Live(run), token, follow))


def request(generated):
    nodes, edges = (pd.read_parquet(generated / f"new_{name}.parquet") for name in ("nodes", "edges"))
    return {
        "nodes": nodes.assign(features=[row.tolist() for row in nodes.features]).to_dict("records"),
        "edges": edges.to_dict("records"),
    }


def role(number, count, directory):
    """Of one shard of a server. Its shards share the `directory`, a dict."""
    return ShardRole(number, count, "127.0.0.1", directory.__setitem__, directory.get)


def shard(run, number, count, directory, graph=None, follow=False):
    return TestClient(build_app(Live(run, graph, role=role(number, count, directory)), None, follow))
