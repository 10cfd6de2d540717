"""The ids that a sync's tables name, looked up in the stored graph."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.row_checks import null_words_are_ids
from dist_gnn.store.updates.delta_nodes import NodeIds
from dist_gnn.tables.cells.values import are_null_keys
from dist_gnn.tables.formats.pieces import ROW_NUMBER


class SyncedIds(NodeIds):
    """Finds only stored nodes, and notes which of them a link or an edge has named."""

    def __init__(self, stored: StoredGraph, drops_unknown: bool) -> None:
        super().__init__(stored, drops_unknown, is_request=False)
        self.stored = stored
        self.drops_unknown = drops_unknown
        self.are_named = np.zeros(stored.manifest.size, bool)
        self.coming: Mapping[int, pa.Array] = {}  # by type: the tables' new keys as text, if `drops_unknown`

    def is_keyless(self, node_type: int) -> bool:
        """Whether the type's ids are only row numbers, which no other table names."""
        manifest = self.stored.manifest
        name = manifest.type_names[node_type]
        is_named = any(
            relation.dst == name or (relation.src == name and not relation.is_link)
            for relation in manifest.relations
        )
        return self.types[node_type].roles.names["id"] == ROW_NUMBER and not is_named

    def stored_ends(self, node_type: int, keys: pa.Array, is_link: bool) -> tuple[np.ndarray, np.ndarray]:
        """The stored nodes that these ends of edges name, or -1; and whether each end makes an edge."""
        definition = self.types[node_type]
        nodes = self.find_named(node_type, keys)
        self.are_named[nodes[nodes >= 0]] = True
        makes_edge = nodes >= 0
        if not makes_edge.all():
            unknown = keys.filter(~makes_edge)
            may_be_id = np.asarray(unknown.is_valid())
            if is_link and not null_words_are_ids(definition.has_table, definition.key_type == "integer"):
                may_be_id = ~are_null_keys(unknown)
            if self.drops_unknown and not definition.adds_unknown:
                coming = self.coming.get(node_type, pa.array([], pa.string()))
                may_be_id = np.asarray(pc.is_in(self.text(node_type, unknown), coming))
            makes_edge[~makes_edge] = may_be_id
        return nodes, makes_edge
