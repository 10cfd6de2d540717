"""The tiled product and the sums' own gradient, against torch's plain forms."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dist_gnn
from dist_gnn.config import build_config
from dist_gnn.files.scratch import Scratch
from dist_gnn.kernels import buffers, linear, product, tiles
from dist_gnn.kernels.aggregate import sums
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.dropout import relu_dropout
from dist_gnn.kernels.segments import offsets, owners
from dist_gnn.loader.worker import Worker
from dist_gnn.training.planning.plan import make_plan
from dist_gnn.training.setup import set_up


@pytest.fixture(params=[1, 3])
def small_tiles(request, monkeypatch):
    """Every product is tiled, and every result is a lent buffer."""
    monkeypatch.setattr(tiles, "TILE_ROWS", 8)
    monkeypatch.setattr(linear, "_LARGE", 1)
    monkeypatch.setattr(buffers, "_LARGE_VALUES", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("rows", [5, 203])
@pytest.mark.parametrize("dropout", [None, 0, 0.4])
@pytest.mark.parametrize("slow_mkl", [False, True])
def test_a_tiled_product_equals_the_plain_one(small_tiles, monkeypatch, rows, dropout, slow_mkl):
    monkeypatch.setattr(product, "has_slow_mkl", lambda: slow_mkl)
    module = linear.Linear(10, 7)
    parts = [torch.randn(rows, 3), torch.randn(rows, 14, requires_grad=True)]
    leaves, gradient = [parts[1], *module.parameters()], torch.randn(7, rows).T
    parts[1] = parts[1][:, ::2]
    torch.manual_seed(1)
    found = linear.linear_of_parts(module, parts, dropout)
    torch.manual_seed(1)
    expected = torch.cat(parts, 1) @ module.weight.T + module.bias
    expected = expected if dropout is None else relu_dropout(expected, dropout)
    assert type(found.grad_fn).__name__ == "TiledLinearBackward"
    assert_close(found, expected)
    gradients = (torch.autograd.grad(out, leaves, gradient, retain_graph=True) for out in (found, expected))
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    with torch.inference_mode():
        assert_close(module(torch.cat(parts, 1)), torch.cat(parts, 1) @ module.weight.T + module.bias)


def test_tiles_are_collected_in_order_and_an_error_reaches_the_caller(small_tiles):
    collected, threads = [], set()
    meeting = threading.Barrier(torch.get_num_threads(), timeout=60)

    def work(tile):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            meeting.wait()
        return range(100)[tile]

    tiles.for_tiles(work, 100, collected.extend)
    assert collected == list(range(100))
    assert len(threads) == torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        tiles.for_tiles(lambda tile: 1 / (tile.start - 40), 100)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_gradient_of_sums_is_the_dense_matrix_transposed(small_tiles, weighted):
    indptr = offsets(torch.randint(5, (40,))).int()
    indices = torch.randint(90, (int(indptr[-1]),), dtype=torch.int32)
    weights = torch.rand(len(indices)) if weighted else None
    x, factors, gradient = torch.randn(100, 6, requires_grad=True), torch.rand(40), torch.randn(40, 6)
    entries = owners(indptr, len(indices)), indices.long()
    values = weights if weighted else torch.ones(len(indices))
    matrix = factors[:, None] * torch.zeros(40, 100).index_put_(entries, values, accumulate=True)
    out = sums(indptr, indices, x, weights, factors)
    assert_close(out, matrix @ x)
    assert_close(torch.autograd.grad(out, x, gradient)[0], matrix.T @ gradient)


@pytest.mark.parametrize(
    "model",
    [
        {"name": "graphsage"},
        {"name": "graphsage", "residual": True},
        {"name": "gcn"},
        {"name": "chebnet", "order": 1},
        {"name": "chebnet", "order": 2, "lambda_max": 1.5},
    ],
)
def test_the_fast_paths_leave_a_models_gradients_as_they_are(
    generated, tmp_path, small_tiles, monkeypatch, model
):
    settings = {"model": model | {"hidden": 40}, "train.batch_size": 8, "sampling.exact_outer": False}
    config = build_config({"graph": generated / "graph", "output": tmp_path}, settings)
    with set_up(make_plan(config, False), Worker(Scratch(), torch.device("cpu"))) as parts:
        (step,) = parts.feed.epoch(1, stop=1)[1]

        def gradients():
            torch.manual_seed(0)
            loss = parts.network.model(step.batch).outputs.square().sum()
            return torch.autograd.grad(loss, list(parts.network.model.parameters()))

        fast = gradients()
        monkeypatch.setattr(linear, "_LARGE", 1 << 62)
        monkeypatch.setattr(Block, "pairs_pay", lambda *_: False)
        assert_close(fast, gradients(), atol=1e-4, rtol=1e-3)


def test_an_uploaded_copy_of_the_package_finds_the_kernels_of_an_image(tmp_path):
    code = (
        "from dist_gnn.tables.cells import text; from dist_gnn.store.indexes import hashes;"
        "print(*(kernel._cache.cache_path for module in (text, hashes)"
        " for kernel in vars(module).values() if getattr(getattr(kernel, '_cache', 0), 'cache_path', 0)))"
    )
    package = Path(dist_gnn.__file__).parent
    shutil.copytree(package, tmp_path / "dist_gnn", ignore=shutil.ignore_patterns("*.nb?"))
    (setting,) = (
        line.split()[1]
        for line in (package.parent / "cluster/Dockerfile").read_text().splitlines()
        if "LOCATOR" in line
    )
    variables = os.environ | dict([setting.split("=")]) | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    installed, uploaded = (
        subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=variables, text=True)
        for folder in (package.parent, tmp_path)
    )
    assert installed == uploaded
    assert installed.startswith(str(tmp_path / "cache/dist_gnn"))
