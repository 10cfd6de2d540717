"""Parts that were made elsewhere."""

import numpy as np

from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.codes import Ranks
from dist_gnn.ingest.nodes import Nodes
from dist_gnn.ingest.ranking import keys_of
from dist_gnn.ingest.spill import Spill
from dist_gnn.tables.source import Table
from dist_gnn.tables.spelling import refuse
from dist_gnn.tables.values import as_integers, as_keys, as_text, keys_like


def read_assignment(table: Table, spill: Spill, nodes: Nodes) -> np.ndarray:
    """Each rank's part, from a table of `id` and `part`."""
    parts = np.full(len(nodes), -1, np.int32)
    id_column, part_column = table.identity
    for chunk in table.chunks([]):
        with chunk.column(part_column) as column:
            given = as_integers(as_text(column)).fill_null(-1).to_numpy()
            refuse((given < 0) | (given >= len(nodes)), lambda _: "must be a part's number, counted from 0.")
        with chunk.column(id_column) as column:
            ranks = Ranks(spill).find(keys_like(as_keys(column), nodes.key_type))
            refuse(ranks < 0, lambda _: "is not in the node table. Remove that row.")
            before = parts[ranks]
            parts[ranks] = given
            torn = (parts[ranks] != given) | ((before >= 0) & (before != given))
            refuse(torn, lambda _: "is given two parts. Keep one.")
    if len(missing := np.flatnonzero(parts < 0)):
        examples = listed(sorted(keys_of(spill, [nodes], missing[:6])))
        raise UserError(f"{table.name} gives no part to {len(missing):,} nodes: {examples}. Add them.")
    return parts
