"""The one import of DGL, and the choice between DGL's kernels and their equivalents in torch."""

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from dist_gnn.errors import UserError

_importing = threading.Lock()


@contextmanager
def _restoring_variables(*names: str) -> Iterator[None]:
    """After this block, these environment variables are as they were before it."""
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@cache
def import_dgl() -> Any:
    """The `dgl` module, with torch as its backend. It imports even where its GraphBolt cannot load."""
    if not has_dgl():
        raise UserError("This needs DGL, which is not installed. DGL has builds for Python 3.11 and 3.12.")
    # Importing a later version of GraphBolt sets PYTORCH_CUDA_ALLOC_CONF, so that is restored too.
    with _importing, _restoring_variables("DGLBACKEND", "PYTORCH_CUDA_ALLOC_CONF"):
        os.environ["DGLBACKEND"] = "pytorch"  # without it, DGL prints a notice and writes ~/.dgl/config.json
        warnings.filterwarnings("ignore", "invalid escape sequence", SyntaxWarning, r".*/dgl/")
        import dgl

    return dgl


def has_dgl() -> bool:
    return sys.modules.get("dgl") is not None or find_spec("dgl") is not None


@cache
def _dgl_runs_on(device_type: str) -> bool:
    if not has_dgl():
        return False
    try:
        import_dgl().graph(([0], [0])).to(device_type)
    except import_dgl().DGLError:  # a CPU-only build beside a GPU
        return False
    return device_type == "cpu" or dgl_is_cuda_build()


def dgl_is_cuda_build() -> bool:
    """Whether DGL was built with CUDA, and for this torch. This works without a GPU.

    DGL's tensor adapter loads only under the torch that it was built for. Without it, DGL ignores torch's
    CUDA streams, and would race with the batches that are being prepared.
    """
    if not has_dgl():
        return False
    dgl = import_dgl()
    return "device_api.cuda" in dgl.list_global_func_names() and dgl._ffi.base.is_tensor_adaptor_enabled()


def uses_dgl(device: torch.device) -> bool:
    """Whether to use DGL's kernels: wherever they run, unless `DIST_GNN_KERNELS=torch`."""
    return os.environ.get("DIST_GNN_KERNELS") != "torch" and _dgl_runs_on(device.type)


def graph_index(indptr: Tensor, indices: Tensor, sources: int, numbered: bool = True) -> Any:
    """Wrap CSC arrays as a DGL graph index, without a copy.

    DGL's public constructors scan `indices`, which would read a whole shard from disk. Only sampling may turn
    `numbered` off: without edge ids, SpMM crashes on weights and on rows larger than the CPU's cache.
    """
    edges = torch.arange(len(indices) if numbered else 0, dtype=indices.dtype, device=indices.device)
    return import_dgl().heterograph_index.create_unitgraph_from_csr(
        2, sources, len(indptr) - 1, indptr, indices, edges, ["coo", "csr", "csc"], True
    )


def bipartite(
    indptr: Tensor, indices: Tensor, sources: int, numbered: bool = True, block: bool = False
) -> Any:
    """A DGL graph on CSC arrays, as in `graph_index`. With `block`, it is a `DGLBlock`."""
    index = graph_index(indptr, indices, sources, numbered)
    if block:
        return sys.modules["dgl.heterograph"].DGLBlock(index, (["_N"], ["_N"]), ["_E"])
    return import_dgl().DGLGraph(index, ["source", "destination"], ["edge"])
