"""Finding some stored edges. It reads the row groups that may hold them: all, for edges by their source."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dist_gnn.pool import Threads
from dist_gnn.store.changes import Numbering, changed_edges, pairs_of
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.sorted_arrays import sorted_among, union

NONE = np.empty(0, np.int64)


def stored_edges(
    stored: StoredGraph,
    relation: int,
    columns: Sequence[str],
    pairs: np.ndarray = NONE,
    into: np.ndarray = NONE,
    out_of: np.ndarray = NONE,
) -> pa.RecordBatch:
    """Those of these `pairs`, and those that end or start at these nodes. All are sorted serials."""
    of = stored.manifest.metagraph.of_relation(relation)[0]
    is_source = np.bincount(out_of, minlength=len(Numbering.of(stored).nodes)) > 0 if len(out_of) else None
    touched, changed = changed_edges(stored, of, columns)

    near = union(pairs >> 32, into)

    def chosen(rows: pa.RecordBatch) -> pa.RecordBatch:
        if is_source is None:
            rows = rows.take(np.flatnonzero(sorted_among(rows["dst"].to_numpy(), near)))
        is_chosen = sorted_among(pairs_of(rows), pairs) | sorted_among(rows["dst"].to_numpy(), into)
        if is_source is not None:
            is_chosen |= is_source.take(rows["src"].to_numpy())
        return rows.take(np.flatnonzero(is_chosen))

    def of_part(part: int) -> list[pa.RecordBatch]:
        nodes = range(*stored.manifest.base.bounds[part : part + 2])
        found = map(
            chosen, stored.base_rows("edges", columns, of, part, nodes, None if len(out_of) else near)
        )
        return [rows.filter(~sorted_among(pairs_of(rows), touched)).cast(changed.schema) for rows in found]

    parts = range(len(stored.manifest.parts) if len(near) + len(out_of) else 0)
    found = [rows for batches in Threads(pa.cpu_count()).map(of_part, parts) for rows in batches]
    return pa.concat_batches([*found, chosen(changed.take(pairs_of(changed).argsort(kind="stable")))])
