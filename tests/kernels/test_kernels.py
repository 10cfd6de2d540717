import itertools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from scipy.stats import chisquare

from dist_gnn.kernels.aggregate import aggregate
from dist_gnn.kernels.backend import import_dgl
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.dropout import relu_dropout
from dist_gnn.kernels.linear import linear
from dist_gnn.kernels.sampling import added_edges
from dist_gnn.kernels.sampling.neighbours import (
    Draw,
    draw_edges,
    draw_lowest_torch,
    draw_repeatably,
    draw_repeatably_torch,
)
from dist_gnn.kernels.sampling.relabel import relabel, relabel_torch
from dist_gnn.kernels.segments import offsets
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.sampler import Sampler
from tests.support import dense
from tests.support.batches import opened
from tests.support.runs import train


@pytest.fixture(params=["dgl", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setenv("DIST_GNN_KERNELS", request.param)


def test_dgl_samples_and_aggregates_by_default(generated, tmp_path):
    dgl = import_dgl()
    with (
        mock.patch.object(dgl.sampling, "sample_neighbors", wraps=dgl.sampling.sample_neighbors) as sampling,
        mock.patch.object(dgl.ops, "gspmm", wraps=dgl.ops.gspmm) as aggregating,
    ):
        steps = train(generated / "graph", tmp_path, {"train.epochs": 1})["epochs"][0]["steps"]
    assert min(sampling.call_count, aggregating.call_count) >= 2 * steps


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("how", "weighted"), [("sum", False), ("sum", True), ("max", False)])
def test_aggregation_equals_a_loop_over_rows(kernels, seed, how, weighted):
    torch.manual_seed(seed)
    counts = torch.randint(4 * seed + 1, (9,))
    indices, x = torch.randint(12, (int(counts.sum()),)).int(), torch.randn(12, 5 - seed, requires_grad=True)
    weights = torch.rand(len(indices)) if weighted else None
    messages = (x[indices] * weights[:, None] if weighted else x[indices]).split(counts.tolist())
    expected = torch.stack([rows.amax(0) if how == "max" and len(rows) else rows.sum(0) for rows in messages])
    found, slope = aggregate(offsets(counts).int(), indices, x, how, weights), torch.randn(9, 5 - seed)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, slope) for out in (found, expected)))
    torch.testing.assert_close(aggregate(offsets(counts).int(), indices, x.detach(), how, weights), expected)


@pytest.mark.parametrize(("width", "degree"), [(16, 50_000), (20_000, 40)])
@pytest.mark.parametrize("how", ["sum", "max"])
def test_aggregation_is_right_where_a_row_outgrows_the_cpu_cache(how, width, degree):
    torch.manual_seed(0)
    indices, x = torch.randint(200, (3, degree)), torch.randint(9, (200, width)).float()
    found = aggregate(torch.arange(4).int() * degree, indices.view(-1).int(), x, how)
    assert torch.equal(found, x[indices].sum(1) if how == "sum" else x[indices].amax(1))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_compiled_draw_makes_every_subset_equally_likely_whatever_the_row_or_seed(dtype):
    indptr, indices = offsets(torch.tensor([2, 0, 10])).to(dtype), torch.arange(12)
    rows = torch.tensor([2] * 60 + [1, 0]).int()
    draws = torch.stack(
        [draw_edges(indptr, indices, rows, Draw(3, seed, is_compiled=True))[0] for seed in [*range(200), 0]]
    )
    assert torch.equal(draws[0], draws[-1])
    assert draws[:, -2:].sort().values.unique(dim=0).tolist() == [[0, 1]]
    seen = Counter(map(tuple, draws[:-1, :-2].reshape(-1, 3).sort().values.tolist()))
    assert sorted(seen) == list(itertools.combinations(range(2, 12), 3))
    assert 0.001 < chisquare(list(seen.values())).pvalue < 0.999


@pytest.mark.parametrize("labor", [False, True])
def test_draws_are_uniform_distinct_in_row_order_and_repeatable(kernels, labor):
    indptr, indices = offsets(torch.tensor([2, 0, 10, 3])).int(), torch.arange(15).int()
    rows, seen = torch.tensor([3, 2, 1, 0]).int(), Counter()
    for seed in range(600):
        edges = draw_edges(indptr, indices, rows, Draw(3, seed, labor))[0].tolist()
        assert (sorted(edges[:3]), len(set(edges[3:6])), sorted(edges[6:])) == ([12, 13, 14], 3, [0, 1])
        seen.update(edges[3:6])
    assert edges == draw_edges(indptr, indices, rows, Draw(3, seed, labor))[0].tolist()
    assert sorted(seen) == list(range(2, 12))
    assert all(abs(count - 180) < 45 for count in seen.values())  # four standard deviations


def test_a_sampled_sum_is_the_exact_one_in_expectation(kernels, awkward):
    with opened(awkward, {}) as (_, hosted, _, nodes):
        sampler, total = Sampler(hosted.graph(View()), [3], False), 0
        for seed in range(500):
            batch = sampler.sample(nodes, seed)
            total += batch.blocks[0].sum(batch.features.abs()) / 500
    torch.testing.assert_close(
        total, dense.adjacency(awkward) @ dense.features(awkward).abs(), rtol=0.1, atol=1e-4
    )


@pytest.mark.parametrize("form", [relabel, relabel_torch])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [500, 2**31 - 1, 2**45])  # few nodes need no hashing, and times need 64 bits
def test_relabelling_numbers_nodes_in_order_of_appearance(form, seed, size):
    torch.manual_seed(seed)
    pool = torch.randint(size, (300,)).unique().to(torch.int32 if size < 2**31 else torch.int64)
    first, rest = pool[torch.randperm(len(pool))[: 10 * seed]], pool[torch.randint(len(pool), (200 * seed,))]
    nodes, places = form(first, rest)
    assert nodes.tolist() == list(dict.fromkeys(first.tolist() + rest.tolist()))
    assert nodes[places].tolist() == rest.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_dropout_drops_independently_at_its_rate_and_has_the_right_gradient(dtype):
    torch.manual_seed(0)
    x = torch.randn(2000, 64, dtype=dtype, requires_grad=True)
    out = relu_dropout(x.clone(), 0.25)
    kept = out != 0
    assert not kept[x <= 0].any()
    assert float(kept[x > 0].float().mean()) == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(out, x * kept / 0.75)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], (kept / 0.75).to(dtype))
    masks = torch.cat([relu_dropout(torch.ones(2000, 64, dtype=dtype), 0.5).float() for _ in range(2)], 1)
    assert (masks.T.corrcoef() - torch.eye(128)).abs().max() < 0.12


@pytest.mark.parametrize("seed", range(3))
def test_labor_is_the_same_in_both_forms_and_reads_fewer_nodes(seed):
    torch.manual_seed(seed)
    totals = torch.randint(40, (50,))
    indptr, rows = offsets(totals).int(), torch.arange(50).int()
    indices = torch.cat([torch.randperm(100)[:total] for total in totals]).int()
    plain, labor = (draw_edges(indptr, indices, rows, Draw(3, seed, flag))[0] for flag in (False, True))
    assert labor.tolist() == draw_lowest_torch(indptr[:-1], totals, indices, 3, seed).tolist()
    assert len(labor) == len(plain)
    assert len(indices[labor].unique()) < 0.7 * len(indices[plain].unique())


@pytest.mark.parametrize("with_bias", [False, True])
def test_the_fast_linear_equals_torchs(with_bias):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [(3000, 200), (128, 400), (128,)])
    leaves = [x, weight, bias][: 2 + with_bias]
    found, expected = (form(x, weight[:, 200:], *leaves[2:]) for form in (linear, torch.nn.functional.linear))
    assert type(found.grad_fn) is not type(expected.grad_fn) or not torch.backends.mkldnn.is_available()
    results = [(out, *torch.autograd.grad(out, leaves, expected.detach().sin())) for out in (found, expected)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("weights", [None, torch.ones(3000)])
def test_a_hubs_sum_survives_bf16(kernels, weights):
    x = torch.ones(3000, 4, dtype=torch.bfloat16, requires_grad=True)
    total = aggregate(torch.tensor([0, 3000]).int(), torch.arange(3000).int(), x, "sum", weights)
    assert total.tolist() == [pytest.approx([3000] * 4, rel=0.01)]


def test_a_steady_draw_is_uniform_and_ignores_the_other_rows():
    indptr, indices, rows = torch.tensor([0, 7, 16]).int(), torch.arange(16).int(), torch.arange(2).int()
    seen = Counter()
    for seed in range(2000):
        both, _ = draw_edges(indptr, indices, rows, Draw(3, seed, repeatable=True), rows)
        alone, _ = draw_edges(indptr, indices, rows[1:], Draw(3, seed, repeatable=True), rows[1:])
        assert both[3:].tolist() == alone.tolist()
        assert len(both.unique()) == 6
        seen.update(both.tolist())
    assert [seen[edge] / 2000 for edge in range(16)] == pytest.approx([3 / 7] * 7 + [3 / 9] * 9, abs=0.04)


@pytest.mark.parametrize(
    "draw", [Draw(-1), Draw(0), Draw(3, 5), Draw(3, 2**32 - 1), Draw(3, latest=True)], ids=str
)
def test_the_compiled_draws_over_added_edges_equal_their_torch_forms(draw):
    random = torch.Generator().manual_seed(0)
    nodes = torch.randint(40, (200,), generator=random).int()
    edge_types = torch.randint(2, (200,), generator=random).int()
    numbers = torch.cat([(nodes.long() << 16 | edge_types)[:30].unique(), torch.tensor([2**62])])
    indptr = offsets(torch.randint(1, 7, numbers.shape, generator=random))
    spans = added_edges.added_spans(numbers, indptr, nodes, edge_types)
    torch.testing.assert_close(spans, added_edges.added_spans_torch(numbers, indptr, nodes, edge_types))
    totals = torch.randint(7, (200,), generator=random).int()
    given = draw.counts(totals), totals, *spans, nodes, 30, draw
    torch.testing.assert_close(added_edges.mixed_draw(*given), added_edges.mixed_draw_torch(*given))
    given = spans[0], totals, nodes, 3, draw.seed
    torch.testing.assert_close(draw_repeatably(*given), draw_repeatably_torch(*given))


def test_few_and_many_rows_get_the_same_own_and_mean():
    random = torch.Generator().manual_seed(0)
    counts = torch.randint(4, (100,), generator=random)
    indices = torch.randint(120, (int(counts.sum()),), generator=random).int()
    block = Block(
        offsets(counts).int(), indices, counts, counts.float(), torch.rand(len(indices), generator=random)
    )
    x = torch.randn(120, 3, generator=random)
    torch.testing.assert_close(block.own_and_mean(x), torch.cat([x[:100], block.mean(x)], 1))


def test_draws_are_the_same_on_any_number_of_threads():
    indptr = torch.arange(0, 40 * 5001, 40).int()
    indices, rows = torch.zeros(int(indptr[-1])).int(), torch.arange(5000).int()

    def draws(threads):
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda seed: draw_edges(indptr, indices, rows, Draw(5, seed))[0], range(70)))

    alone = draws(1)
    assert all(map(torch.equal, alone, draws(6)))
    assert len({tuple(each[:20].tolist()) for each in alone}) == 70


@pytest.mark.parametrize(("how", "dtype"), [("max", torch.float32), ("sum", torch.bfloat16)])
def test_torchs_aggregation_makes_no_row_for_each_edge(monkeypatch, how, dtype):
    monkeypatch.setenv("DIST_GNN_KERNELS", "torch")
    x = torch.randn(50, 256, dtype=dtype, requires_grad=True)
    indices = torch.randint(50, (5000,)).int()
    with torch.profiler.profile(profile_memory=True) as profile:
        aggregate(torch.arange(0, 5001, 100).int(), indices, x, how).sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < len(indices) * x[0].nbytes / 4


def test_the_gradient_of_a_hubs_row_survives_bf16(monkeypatch):
    monkeypatch.setenv("DIST_GNN_KERNELS", "torch")
    x = torch.ones(1, 4, dtype=torch.bfloat16, requires_grad=True)
    aggregate(torch.arange(3001).int(), torch.zeros(3000).int(), x, "sum").sum().backward()
    assert x.grad.tolist() == [pytest.approx([3000] * 4, rel=0.01)]
