"""The nodes of the next version, by their serials: the stored ones, less the removed, and the new."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.store.changes import Numbering
from dist_gnn.store.key_index import KeyIndex
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.scratch import Scratch
from dist_gnn.tables.values import are_gaps, keys_like

log = logging.getLogger("dist_gnn")


class Roster:
    def __init__(self, stored: StoredGraph, drops_unknown: bool) -> None:
        self.types = stored.manifest.node_types
        self.numbering = Numbering.of(stored)
        self.first_new = self.size = len(self.numbering.nodes)
        self.removed = [np.empty(0, np.int64) for _ in self.types]
        self.new_keys = [pa.array([], each.arrow_key_type) for each in self.types]
        self.new = [np.empty(0, np.int64) for _ in self.types]
        self._drops_unknown = drops_unknown
        self._indices = [KeyIndex(stored, stored.scratch or Scratch(), of) for of in range(len(self.types))]

    def typed(self, of: int, keys: pa.Array) -> pa.Array:
        return keys_like(keys, self.types[of].arrow_key_type)

    def find(self, of: int, keys: pa.Array) -> np.ndarray:
        """-1 for an id that no node has."""
        keys = self.typed(of, keys)
        nodes = self._indices[of].find(keys)
        serials = np.where(nodes < 0, -1, self.numbering.serials[nodes]).astype(np.int64)
        serials[np.isin(serials, self.removed[of])] = -1
        places = pc.index_in(keys, self.new_keys[of], skip_nulls=True).fill_null(-1).to_numpy()
        serials[places >= 0] = self.new[of][places[places >= 0]]
        return serials

    def add(self, of: int, keys: pa.Array, table_name: str) -> None:
        typed = self.typed(of, keys)
        if len(wrong := keys.filter(typed.is_null())):
            raise UserError(
                f"{table_name} has the ids {listed(wrong[:6].to_pylist())}, "
                f"but those of {self.types[of].name} are integers. Mend them, or partition again."
            )
        typed = typed.unique().sort()
        self.new_keys[of] = pa.concat_arrays([self.new_keys[of], typed])
        self.new[of] = np.append(self.new[of], self.size + np.arange(len(typed)))
        self.size += len(typed)

    def remove(self, of: int, serials: np.ndarray) -> None:
        self.removed[of] = np.union1d(self.removed[of], serials[serials >= 0])

    def named(
        self, of: int, keys: pa.Array, table_name: str, may_add: bool, is_link: bool = False
    ) -> np.ndarray:
        """The nodes that some rows name. A gap in a link is -1, as is an unknown id that may be dropped."""
        own = self.types[of]
        serials = self.find(of, keys)
        is_unknown = (serials < 0) & np.asarray(keys.is_valid())
        if is_link and (own.has_table or own.key_type == "integer"):  # otherwise, NA is a name
            is_unknown &= ~are_gaps(keys)
        if not len(unknown := keys.filter(is_unknown).unique()):
            return serials
        if may_add and own.adds_unknown:
            self.add(of, unknown, table_name)
            return self.find(of, keys)
        found = (
            f"{table_name} has {len(unknown):,} unknown ids of {own.name}: {listed(unknown[:6].to_pylist())}."
        )
        if not self._drops_unknown:
            raise UserError(f"{found} Mend them, or skip them with --drop-unknown.")
        log.warning("%s They are skipped.", found)
        return serials
