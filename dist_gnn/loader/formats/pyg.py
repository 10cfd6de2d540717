"""A mini-batch as PyG's `NeighborLoader` gives it. The batch must be sampled with `expands_once`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import TypedRows
from dist_gnn.loader.formats.layout import Layout, edge_types_in, typed_rows
from dist_gnn.loader.sampler import MiniBatch

_EDGE_ATTRIBUTES = {"weight": "edge_weight", "features": "edge_attr", "age": "edge_age"}


def _data_module() -> Any:
    try:
        import torch_geometric.data
    except ImportError as error:
        raise UserError("The format pyg needs PyG. Run `pip install 'dist-gnn[pyg]'`.") from error
    return torch_geometric.data


def _hops(batch: MiniBatch) -> Iterator[tuple[Block, Tensor]]:
    """From the seeds outward: each hop's block, and its edges as numbers of the batch's nodes."""
    first_destination = 0
    for block in reversed(batch.blocks):
        yield block, torch.stack([block.indices.long(), block.destinations.long() + first_destination])
        first_destination += block.size


def _hop_bounds(batch: MiniBatch) -> list[int]:
    """Where the seeds, and the nodes that each hop added, start and end among the batch's nodes."""
    bounds = [0]
    for block in reversed(batch.blocks):
        bounds.append(bounds[-1] + block.size)
    return [*bounds, len(batch.sources)]


def _edge_store(edge_indices: Sequence[Tensor], values: Sequence[dict[str, Tensor]]) -> dict[str, Any]:
    """The attributes of one edge type, from the edges and the `Layout.edge_values` of each hop."""
    store = {_EDGE_ATTRIBUTES[name]: torch.cat([hop[name] for hop in values]) for name in values[0]}
    return store | {
        "edge_index": torch.cat(list(edge_indices), 1),
        "num_sampled_edges": [edge_index.shape[1] for edge_index in edge_indices],
    }


def _plain_data(batch: MiniBatch, features: Tensor, layout: Layout) -> Any:
    blocks, edge_indices = zip(*_hops(batch), strict=True)
    edges = _edge_store(edge_indices, [layout.edge_values(block, 0, slice(None)) for block in blocks])
    if blocks[0].spans is not None:
        edges["edge_type"] = torch.cat([edge_types_in(block) for block in blocks]).long()
    counts = [stop - start for start, stop in pairwise(_hop_bounds(batch))]
    return _data_module().Data(x=features, n_id=batch.sources.long(), num_sampled_nodes=counts, **edges)


def _typed_data(batch: MiniBatch, rows: TypedRows, layout: Layout) -> Any:
    data = _data_module().HeteroData()
    bounds = _hop_bounds(batch)
    for node_type, (name, table) in enumerate(zip(layout.node_types, rows.tables, strict=True)):
        has_type = rows.types == node_type
        data[name].x = table
        data[name].n_id = batch.sources[has_type].long()
        data[name].num_sampled_nodes = [int(has_type[start:stop].sum()) for start, stop in pairwise(bounds)]
    numbers = rows.index.long()  # each node's number within its type
    hops = [(block, edge_index, edge_types_in(block)) for block, edge_index in _hops(batch)]
    for number, (edge_name, edge_type) in enumerate(
        zip(layout.edge_types, layout.metagraph.edge_types, strict=True)
    ):
        edge_indices, values = [], []
        for block, edge_index, edge_types in hops:
            chosen = (edge_types == number).nonzero()[:, 0]
            edge_indices.append(numbers[edge_index[:, chosen]])
            values.append(layout.edge_values(block, edge_type.relation, chosen))
        data[edge_name].update(_edge_store(edge_indices, values))
    return data


def pyg_data(batch: MiniBatch, features: Tensor | TypedRows, layout: Layout) -> Any:
    """The batch as a `Data` or a `HeteroData`, with the seeds first. The caller adds `y` and `batch_size`."""
    if layout.is_typed:
        return _typed_data(batch, typed_rows(features), layout)
    assert isinstance(features, Tensor)
    return _plain_data(batch, features, layout)
