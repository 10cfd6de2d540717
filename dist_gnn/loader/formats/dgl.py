"""A mini-batch as DGL's `DataLoader` gives it."""

from typing import Any

import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.kernels.backend import bipartite, import_dgl, uses_dgl
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import TypedRows
from dist_gnn.loader.formats.layout import Layout, edge_types_in, places_by_type, typed_edges, typed_rows
from dist_gnn.loader.sampler import MiniBatch


def _plain_block(block: Block, nodes: Tensor, layout: Layout) -> Any:
    """`nodes` has the block's sources. Its destinations are the first of them."""
    dgl = import_dgl()
    converted = bipartite(block.indptr, block.indices, len(nodes), block=True)
    converted.srcdata[dgl.NID] = nodes
    converted.dstdata[dgl.NID] = nodes[: block.size]
    converted.edata.update(layout.edge_values(block, 0, slice(None)))
    if block.spans is not None:
        converted.edata[dgl.ETYPE] = edge_types_in(block)
    return converted


def _typed_block(
    block: Block, sources: dict[str, Tensor], destinations: dict[str, Tensor], rows: TypedRows, layout: Layout
) -> Any:
    """`sources` and `destinations` have the block's nodes, by type."""
    dgl = import_dgl()
    edges = {name: typed_edges(block, number, rows) for number, name in enumerate(layout.edge_types)}
    converted = dgl.create_block(
        {name: tuple(ends) for name, (_, *ends) in edges.items()},
        num_src_nodes={name: len(typed) for name, typed in sources.items()},
        num_dst_nodes={name: len(typed) for name, typed in destinations.items()},
    )
    for name in layout.node_types:
        converted.srcnodes[name].data[dgl.NID] = sources[name]
        converted.dstnodes[name].data[dgl.NID] = destinations[name]
    for (edge_name, (chosen, *_)), edge_type in zip(edges.items(), layout.metagraph.edge_types, strict=True):
        converted.edges[edge_name].data.update(layout.edge_values(block, edge_type.relation, chosen))
    return converted


def _typed_blocks(batch: MiniBatch, rows: TypedRows, layout: Layout) -> list[Any]:
    places = dict(zip(layout.node_types, places_by_type(rows), strict=True))
    sources = {name: batch.sources.index_select(0, places[name]).long() for name in places}
    blocks = []
    for block in batch.blocks:
        destinations = {
            name: nodes[: int(torch.searchsorted(places[name], block.size))]
            for name, nodes in sources.items()
        }
        blocks.append(_typed_block(block, sources, destinations, rows, layout))
        sources = destinations
    for name, table in zip(layout.node_types, rows.tables, strict=True):
        blocks[0].srcnodes[name].data["features"] = table
    return blocks


def dgl_blocks(batch: MiniBatch, features: Tensor | TypedRows, layout: Layout) -> list[Any]:
    """The batch's blocks, outermost first, with `features` as the first block's `srcdata["features"]`."""
    device = batch.seeds.device
    if device.type == "cuda" and not uses_dgl(device):
        raise UserError("DGL's blocks need a CUDA build of DGL on a GPU. Install one, or use the format pyg.")
    if layout.is_typed:
        return _typed_blocks(batch, typed_rows(features), layout)
    nodes = batch.sources.long()
    blocks = []
    for block in batch.blocks:
        blocks.append(_plain_block(block, nodes, layout))
        nodes = nodes[: block.size]
    blocks[0].srcdata["features"] = features
    return blocks
