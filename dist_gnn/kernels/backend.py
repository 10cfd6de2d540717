"""The one import of DGL, and the choice between its kernels and their torch forms."""

import os
import sys
import warnings
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


@cache
def import_dgl() -> Any:
    """DGL without GraphBolt, whose binary loads only under the torch that it was built for."""
    if "dgl" not in sys.modules:
        os.environ["DGLBACKEND"] = "pytorch"
        sys.modules["dgl.graphbolt"] = ModuleType("dgl.graphbolt")
        warnings.filterwarnings("ignore", "invalid escape sequence", SyntaxWarning, r".*/dgl/")
    import dgl

    return dgl


@cache
def _dgl_runs_on(device_type: str) -> bool:
    if "dgl" not in sys.modules and find_spec("dgl") is None:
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
    if "dgl" not in sys.modules and find_spec("dgl") is None:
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
    edges = torch.arange(len(indices) * numbered, dtype=indices.dtype, device=indices.device)
    return import_dgl().heterograph_index.create_unitgraph_from_csr(
        2, sources, len(indptr) - 1, indptr, indices, edges, ["coo", "csr", "csc"], True
    )


def bipartite(
    indptr: Tensor, indices: Tensor, sources: int, numbered: bool = True, block: bool = False
) -> Any:
    index = graph_index(indptr, indices, sources, numbered)
    if block:
        return sys.modules["dgl.heterograph"].DGLBlock(index, (["_N"], ["_N"]), ["_E"])
    return import_dgl().DGLGraph(index, ["source", "destination"], ["edge"])
