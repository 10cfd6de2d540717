"""A plain graph's step and request run no code of the capabilities that they do not use."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.worker import Worker
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up
from tests.support.service import in_process, request

PACKAGE = f"{Path(dist_gnn.__file__).parent}/"
CAPABILITIES = re.compile(
    r"inputs/|queries/|recommend/|gpu/|history|revisions|interactions|clock|^(?!tables).*times\.py"
)


@pytest.fixture
def tracing():
    """`with tracing() as files:` gathers the package's files whose functions run, on any new thread."""
    open_sets = []

    def note(frame, event, _):
        if open_sets and event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            open_sets[0].add(frame.f_code.co_filename.removeprefix(PACKAGE))

    @contextmanager
    def traced():
        open_sets.append(files := set())
        sys.setprofile(note)
        yield files
        open_sets.clear()
        print(len(files), *sorted(files))

    threading.setprofile(note)
    yield traced
    sys.setprofile(None)
    threading.setprofile(None)


def test_a_step(generated, tmp_path, tracing):
    settings = {"model.name": "graphsage", "train.batch_size": 64}
    config = build_config({"graph": generated / "graph", "output": tmp_path}, settings)
    with set_up(make_plan(config, False), Worker(Scratch(), torch.device("cpu"))) as parts:
        _, steps = parts.feed.epoch(1, stop=8)
        parts.learner.step(next(steps))
        with tracing() as files:
            for step in steps:
                parts.learner.step(step)
    assert {"loader/sampler.py", "models/layers/graphsage.py"} <= files
    assert not list(filter(CAPABILITIES.search, files))


def test_a_request(generated, trained, tracing):
    with in_process(trained) as client:
        client.post("/predict", json=request(generated))
        with tracing() as files:
            assert client.post("/predict", json=request(generated)).status_code == 200
    assert {"prediction/serving/app.py", "models/layers/graphsage.py"} <= files
    assert not list(filter(CAPABILITIES.search, files))


def test_commands_import_only_what_they_use(generated, trained, tmp_path):
    code = f"""
import sys, dist_gnn
dist_gnn.inspect({str(generated / "graph")!r}), dist_gnn.inspect({str(trained)!r})
assert not {{"torch", "numba"}} & sys.modules.keys()
dist_gnn.train("graph={generated / "graph"}", "output={tmp_path}", "train.epochs=1", "cluster.workers=0")
assert not {{"torch._dynamo", "sympy", "ray", "sklearn", "duckdb"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
