"""A mini-batch as DGL's `DataLoader` gives it."""

from typing import Any

import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.kernels.backend import bipartite, import_dgl, uses_dgl
from dist_gnn.kernels.block import Block
from dist_gnn.kernels.records import TypedRows
from dist_gnn.loader.formats.layout import Layout, edge_types_in, typed_rows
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


def _typed_block(block: Block, nodes: Tensor, rows: TypedRows, layout: Layout) -> Any:
    """`rows` has each source's type, and its number within that type."""
    dgl = import_dgl()
    edge_types = edge_types_in(block)
    names = layout.edge_types
    edges = [(edge_types == number).nonzero()[:, 0] for number in range(len(names))]
    numbers = rows.index.long()
    ends = {
        name: (numbers[block.indices[chosen]], numbers[block.destinations[chosen]])
        for name, chosen in zip(names, edges, strict=True)
    }
    source_types, destination_types = rows.types[: len(nodes)], rows.types[: block.size]
    sources, destinations = {}, {}
    for node_type, name in enumerate(layout.node_types):
        sources[name] = nodes[source_types == node_type]
        destinations[name] = nodes[: block.size][destination_types == node_type]
    converted = dgl.create_block(
        ends,
        num_src_nodes={name: len(typed) for name, typed in sources.items()},
        num_dst_nodes={name: len(typed) for name, typed in destinations.items()},
    )
    for name in layout.node_types:
        converted.srcnodes[name].data[dgl.NID] = sources[name]
        converted.dstnodes[name].data[dgl.NID] = destinations[name]
    for edge_name, edge_type, chosen in zip(names, layout.metagraph.edge_types, edges, strict=True):
        converted.edges[edge_name].data.update(layout.edge_values(block, edge_type.relation, chosen))
    return converted


def dgl_blocks(batch: MiniBatch, features: Tensor | TypedRows, layout: Layout) -> list[Any]:
    """The batch's blocks, outermost first, with `features` as the first block's `srcdata["features"]`."""
    device = batch.seeds.device
    if device.type == "cuda" and not uses_dgl(device):
        raise UserError("DGL's blocks need a CUDA build of DGL on a GPU. Install one, or use the format pyg.")
    nodes = batch.sources.long()
    rows = typed_rows(features) if layout.is_typed else None
    blocks = []
    for block in batch.blocks:
        blocks.append(
            _typed_block(block, nodes, rows, layout)
            if rows is not None
            else _plain_block(block, nodes, layout)
        )
        nodes = nodes[: block.size]
    if rows is None:
        assert isinstance(features, torch.Tensor)
        blocks[0].srcdata["features"] = features
    else:
        for name, table in zip(layout.node_types, rows.tables, strict=True):
            blocks[0].srcnodes[name].data["features"] = table
    return blocks
