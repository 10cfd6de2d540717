"""Short runs, through the public functions."""

import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

import dist_gnn
from dist_gnn.config import AUTO_KEYS, DEFAULTS, parse_overrides
from dist_gnn.events import listening
from tests.support.processes import HUNG_SECONDS

PLAIN = {key: DEFAULTS[key] for key in AUTO_KEYS if key != "task"}  # leaves nothing to the recipe
SMALL = PLAIN | {"cluster.workers": 0, "cluster.gpus": 0, "model.hidden": 8, "train.epochs": 4}
EXACTLY = {"sampling.fanouts": -1, "model.dropout": 0, "train.batch_size": 10**6}
NOISILY = {
    "sampling.fanouts": 2,
    "model.dropout": 0.4,
    "train.batch_size": 8,
    "cluster.checkpoint_seconds": 0,
}


def train(graph, output, *layers, **options):
    settings = {"graph": str(graph), "output": str(output)} | SMALL
    for layer in layers:
        settings |= layer
    return dist_gnn.train(settings, **options)


def losses(result):
    return np.array([entry["loss"] for entry in result["epochs"]])


def weights(run):
    return safetensors.torch.load_file(run / "model.safetensors")


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def predicted(run, out, **options):
    dist_gnn.predict(run, out, **options)
    return pd.read_parquet(out)


def matrix(predictions, ids, column="scores"):
    return np.stack(predictions.set_index("id").loc[list(ids), column])


def command(*words, **options):
    line = [sys.executable, "-m", "dist_gnn", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, timeout=HUNG_SECONDS, **options)


class Crash(BaseException):
    pass


@contextmanager
def crashing_after(steps):
    """Training in this process dies once it has taken so many steps."""
    taken = iter(range(1, 10**6))

    def watch(event):
        if event.activity != "precomputing" and next(taken) == steps:
            raise Crash

    with listening(watch), pytest.raises(Crash):
        yield


def model_settings(name):
    """The settings of a name such as `gcn,norm=mean`."""
    first, *rest = name.split(",")
    given = parse_overrides(f"model.{word}" for word in [f"name={first}", *rest])
    return given | {"train.inductive": first != "spectral"}


def models(*names):
    """Runs a test once for each name, with the name's settings as `model`."""
    return pytest.mark.parametrize("model", [model_settings(name) for name in names], ids=names)


@contextmanager
def mistake(*words):
    """A `UserError` whose message has all these words."""
    with pytest.raises(dist_gnn.UserError) as caught:
        yield
    assert [word for word in map(str, words) if word not in str(caught.value)] == [], str(caught.value)
