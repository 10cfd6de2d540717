"""A user's DDP loop under Ray Train, on two nodes."""

import os
import pickle
import subprocess
import sys

import pytest
from torch.testing import assert_close

from tests.own_loop import ddp
from tests.own_loop.worlds import world
from tests.support.manual import ROOT
from tests.support.processes import HUNG_SECONDS

pytestmark = [pytest.mark.ray, pytest.mark.slow]

DRIVER = """
import os, pickle, sys
from pathlib import Path
import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

folder = Path(sys.argv[1])

def loop():
    from tests.own_loop.ddp import fit_all

    results = os.environ["DIST_GNN_SCRATCH"], fit_all(pickle.loads((folder / "worlds").read_bytes()))
    (folder / f"{ray.train.get_context().get_world_rank()}.pickle").write_bytes(pickle.dumps(results))

ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"], "GLOO_SOCKET_IFNAME": "lo"}})
TorchTrainer(
    loop,
    torch_config=TorchConfig(backend="gloo"),
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=str(folder / "ray")),
).fit()
"""


def test_a_ddp_loop_under_ray_train_is_that_loop_in_one_process(on_cluster, tmp_path):
    worlds = {}
    for kind in ("plain", "typed and timed"):
        (tmp_path / kind).mkdir()
        worlds[kind] = world(kind).store(tmp_path / kind)
    (tmp_path / "worlds").write_bytes(pickle.dumps(worlds))
    environment = on_cluster | {"PYTHONPATH": f"{ROOT}{os.pathsep}{on_cluster['PYTHONPATH']}"}
    subprocess.run(
        [sys.executable, "-c", DRIVER, tmp_path], env=environment, check=True, timeout=HUNG_SECONDS
    )
    scratches, results = zip(
        *(pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)), strict=True
    )
    assert len(set(scratches)) == 2
    for case, (weights, _) in ddp.fit_all(worlds).items():
        for fitted in results:
            assert_close(fitted[case][0], weights, atol=1e-4, rtol=1e-4)
