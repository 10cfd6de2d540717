"""Parts that were made elsewhere."""

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from dist_gnn.errors import UserError, listed
from dist_gnn.ingest.nodes import Nodes
from dist_gnn.tables.source import Table
from dist_gnn.tables.spelling import refuse
from dist_gnn.tables.values import as_integers, as_keys, as_text, keys_like


def read_assignment(table: Table, database: DuckDBPyConnection, nodes: Nodes) -> np.ndarray:
    """Each rank's part, from a table of `id` and `part`."""
    parts = np.full(len(nodes), -1, np.int32)
    id_column, part_column = table.identity
    for chunk in table.chunks([]):
        with chunk.column(part_column) as column:
            given = as_integers(as_text(column)).fill_null(-1).to_numpy()
            refuse((given < 0) | (given >= len(nodes)), lambda _: "must be a part's number, counted from 0.")
        with chunk.column(id_column) as column:
            keys = keys_like(as_keys(column), nodes.key_type)
            database.register("assigned", pa.table({"key": keys, "place": np.arange(len(keys))}))
            query = "SELECT coalesce(rank, -1) rank FROM assigned LEFT JOIN keys USING (key) ORDER BY place"
            ranks = database.sql(query).fetchnumpy()["rank"]
            refuse(ranks < 0, lambda _: "is not in the node table. Remove that row.")
            before = parts[ranks]
            parts[ranks] = given
            torn = (parts[ranks] != given) | ((before >= 0) & (before != given))
            refuse(torn, lambda _: "is given two parts. Keep one.")
    if len(missing := np.flatnonzero(parts < 0)):
        keys = database.sql(
            "SELECT key FROM keys WHERE rank IN ? ORDER BY key", params=[missing[:6].tolist()]
        )
        examples = listed(key for (key,) in keys.fetchall())
        raise UserError(f"{table.name} gives no part to {len(missing):,} nodes: {examples}. Add them.")
    return parts
