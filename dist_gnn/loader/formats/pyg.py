"""A mini-batch as PyG's `NeighborLoader` gives it. The batch must be sampled with `expands_once`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from dist_gnn.errors import optional
from dist_gnn.kernels.records import TypedRows
from dist_gnn.loader.formats.layout import Layout, edge_types_in, places_by_type, typed_edges, typed_rows
from dist_gnn.loader.sampler import MiniBatch

_EDGE_ATTRIBUTES = {"weight": "edge_weight", "features": "edge_attr", "age": "edge_age"}


def _data_module() -> Any:
    return optional("torch_geometric.data", "pyg", "The format pyg")


def _hop_bounds(batch: MiniBatch) -> list[int]:
    """Where the seeds, and the nodes that each hop added, start and end among the batch's nodes."""
    bounds = [0]
    for block in reversed(batch.blocks):
        bounds.append(bounds[-1] + block.size)
    return [*bounds, len(batch.sources)]


def _edge_store(
    sources: Sequence[Tensor], destinations: Sequence[Tensor], values: Sequence[dict[str, Tensor]]
) -> dict[str, Any]:
    """The attributes of one edge type, from each hop's ends of edges and its `Layout.edge_values`."""
    store = {_EDGE_ATTRIBUTES[name]: torch.cat([hop[name] for hop in values]) for name in values[0]}
    return store | {
        "edge_index": torch.cat([*sources, *destinations]).long().view(2, -1),
        "num_sampled_edges": list(map(len, sources)),
    }


def _plain_data(batch: MiniBatch, features: Tensor, layout: Layout) -> Any:
    hops, bounds = batch.blocks[::-1], _hop_bounds(batch)
    edges = _edge_store(
        [block.indices for block in hops],
        [block.destinations.int().add_(first) for block, first in zip(hops, bounds, strict=False)],
        [layout.edge_values(block, 0, slice(None)) for block in hops],
    )
    if hops[0].spans is not None:
        edges["edge_type"] = torch.cat([edge_types_in(block) for block in hops]).long()
    counts = [stop - start for start, stop in pairwise(bounds)]
    return _data_module().Data(x=features, n_id=batch.sources.long(), num_sampled_nodes=counts, **edges)


def _typed_data(batch: MiniBatch, rows: TypedRows, layout: Layout) -> Any:
    data = _data_module().HeteroData()
    hops, bounds = batch.blocks[::-1], _hop_bounds(batch)
    for name, table, places in zip(layout.node_types, rows.tables, places_by_type(rows), strict=True):
        data[name].x = table
        data[name].n_id = batch.sources.index_select(0, places).long()
        data[name].num_sampled_nodes = torch.searchsorted(places, places.new_tensor(bounds)).diff().tolist()
    for number, (edge_name, edge_type) in enumerate(
        zip(layout.edge_types, layout.metagraph.edge_types, strict=True)
    ):
        by_hop = [typed_edges(block, number, rows, first) for block, first in zip(hops, bounds, strict=False)]
        edges, sources, destinations = zip(*by_hop, strict=True)
        values = [
            layout.edge_values(block, edge_type.relation, chosen)
            for block, chosen in zip(hops, edges, strict=True)
        ]
        data[edge_name].update(_edge_store(sources, destinations, values))
    return data


def pyg_data(batch: MiniBatch, features: Tensor | TypedRows, layout: Layout) -> Any:
    """The batch as a `Data` or a `HeteroData`, with the seeds first. The caller adds `y` and `batch_size`."""
    if layout.is_typed:
        return _typed_data(batch, typed_rows(features), layout)
    assert isinstance(features, Tensor)
    return _plain_data(batch, features, layout)
