"""The loader and the kernels leave a user's process as they found it."""

import json
import os
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch

from dist_gnn.kernels.backend import import_dgl
from tests.support.batches import opened

# DGL does not show its generator's state, so the script compares the first draw after a seed.
USE_THE_LOADER = """
import ctypes, importlib, json, os, pickle, pkgutil, platform, random, sys
import numba, numpy as np, pyarrow as pa, torch

numba.set_num_threads(1)  # first, since starting numba's pool resets torch's count
torch.set_num_threads(3)
pa.set_cpu_count(5)

def maps_large_blocks():
    if platform.libc_ver()[0] != "glibc":
        return None
    block = np.empty(64 << 20, np.uint8)
    return bool(ctypes.c_size_t.from_address(block.ctypes.data - 8).value & 2)  # glibc's IS_MMAPPED

def state():
    return {
        "allocator": maps_large_blocks(),
        "torch's threads": [torch.get_num_threads(), torch.get_num_interop_threads()],
        "numba's threads": numba.get_num_threads(),
        "Arrow's threads": [pa.cpu_count(), pa.io_thread_count()],
        "torch's generator": hash(torch.get_rng_state().numpy().tobytes()),
        "NumPy's generator": hash(pickle.dumps(np.random.get_state())),
        "Python's generator": hash(random.getstate()),
        "variables": [os.environ.get(name) for name in ("DGLBACKEND", "PYTORCH_CUDA_ALLOC_CONF")],
    }

before = state()
for name in ("dist_gnn.kernels", "dist_gnn.loader"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)

from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels.backend import import_dgl
from dist_gnn.loader.hosting import host_shard
from dist_gnn.loader.prefetch import prefetched
from dist_gnn.loader.sampler import Sampler
from dist_gnn.loader.worker import Worker

dgl = import_dgl()
dgl.seed(1)
before["DGL's generator"] = dgl.random.choice(1000, 5).tolist()
dgl.seed(1)
spec, cpu = pickle.load(sys.stdin.buffer), torch.device("cpu")
with host_shard(spec, Worker(Scratch(sys.argv[1]), cpu)) as hosted:
    sampler = Sampler(hosted.graph(spec.view.with_all_nodes()), [2, 2], False)
    nodes = torch.arange(20).int()
    batches = prefetched(lambda seed: sampler.sample(nodes, seed), range(3), cpu, False, lambda _: 1)
    for batch in [*batches, sampler.sample(nodes, 3)]:
        batch.blocks[0].mean(batch.features)
with importlib.import_module("dist_gnn").open_graph(sys.argv[2], {"model.degree_inputs": True}) as graph:
    for seeds in ("train", "all", graph.ids([0, 1])):
        assert list(graph.loader(seeds, [2, 2], 8))
print(json.dumps([before, state() | {"DGL's generator": dgl.random.choice(1000, 5).tolist()}]))
"""


def test_importing_and_sampling_change_no_setting_and_no_generator(awkward, tmp_path):
    with opened(awkward, {}) as (_, hosted, _, _):
        spec = pickle.dumps(hosted.shard_spec)
    words = [sys.executable, "-c", USE_THE_LOADER, tmp_path, awkward.path]
    done = subprocess.run(words, input=spec, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    before, after = json.loads(done.stdout)
    assert after == before


@pytest.mark.parametrize(
    ("has_library", "last_line", "is_real"),
    [(True, "", True), (True, "import a_missing_package", False), (False, "", False)],
)
def test_graphbolt_is_replaced_only_where_it_cannot_load(
    tmp_path, monkeypatch, has_library, last_line, is_real
):
    folder = tmp_path / "dgl" / "graphbolt"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").write_text("from . import graphbolt")
    (folder / "__init__.py").write_text(
        f"import os\nos.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'\n{last_line}"
    )
    if has_library:
        (folder / f"libgraphbolt_pytorch_{torch.__version__.partition('+')[0]}.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    before = dict(os.environ), list(sys.meta_path)
    with mock.patch.dict(sys.modules):
        for name in ("dgl", "dgl.graphbolt"):
            sys.modules.pop(name, None)
        graphbolt = import_dgl.__wrapped__().graphbolt
    assert hasattr(graphbolt, "os") == is_real
    assert (dict(os.environ), sys.meta_path) == before
