"""The loader without the trainer."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import torch
from torch.testing import assert_close

import dist_gnn
from tests.loader import own_loop


def test_pyg_on_two_shards_gets_the_gradients_of_the_whole_graph_and_imports_no_client(tmp_path):
    random = np.random.default_rng(0)
    features = random.normal(size=(60, 3)).astype(np.float32)
    pairs = np.unique(np.sort(random.integers(60, size=(200, 2))), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    nodes = pd.DataFrame({"id": range(60), "features": list(features)})
    dist_gnn.partition(nodes, pd.DataFrame(pairs, columns=["src", "dst"]), tmp_path / "graph", parts=2)
    words = [sys.executable, own_loop.__file__, tmp_path / "graph", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen([*words, str(rank), "2"], env=environment) for rank in range(2)]
    assert [process.wait(300) for process in processes] == [0, 0]

    model = own_loop.Sage(3)
    edge_index = torch.from_numpy(np.vstack([pairs, pairs[:, ::-1]]).T)
    model(torch.from_numpy(features), [(edge_index, 60)] * 2).square().sum().backward()
    gradients, machines, packages, has_ray = torch.load(tmp_path / "0.pt")
    assert_close(gradients, [parameter.grad for parameter in model.parameters()], atol=1e-4, rtol=1e-4)
    assert (machines, has_ray) == (2, False)
    assert not {"tasks", "models", "run", "prediction", "training"} & set(packages)
