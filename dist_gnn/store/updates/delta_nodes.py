"""The nodes of a `Delta`: which ids are stored, new or removed, and the values that their rows bring."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dist_gnn.errors import UserError, listed
from dist_gnn.store.indexes.keys import key_index
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.row_checks import null_words_are_ids
from dist_gnn.store.sorted_arrays import NONE, among, last_of_each, union
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.cells.values import are_null_keys, as_integers, keys_like
from dist_gnn.tables.rows import Rows, find_loosely, null_word_warning, unlisted_keys
from dist_gnn.tables.schema.definition import Feature


class NodeIds:
    """Finds the node of each id. New nodes are numbered after the stored ones."""

    def __init__(self, stored: StoredGraph, drops_unknown: bool, is_request: bool) -> None:
        self._stored = stored
        self._drops_unknown = drops_unknown
        self._is_request = is_request
        self.types = list(stored.manifest.node_types)
        self.first_new = self.size = stored.manifest.size
        self.removed = [NONE] * len(self.types)
        self.new = [NONE] * len(self.types)
        self._by_key: list[dict[str, int]] = [{} for _ in self.types]  # the new nodes
        self.warnings = list[str]()

    def typed(self, node_type: int, keys: pa.Array) -> pa.Array:
        """The keys, cast to this node type's kind of id. A key that cannot be cast becomes null."""
        return keys_like(keys, self.types[node_type].arrow_key_type)

    def text(self, node_type: int, keys: pa.Array) -> pa.Array:
        """The keys as text. If the type's ids are integers, 7 and 7.0 give the same text."""
        typed = self.typed(node_type, keys)
        text = typed.cast(pa.string())
        return pc.coalesce(text, keys.cast(pa.string())) if typed.null_count else text

    def _words(self, node_type: int, keys: pa.Array) -> list[Any]:
        """The keys' `text`, as a list."""
        if keys.type == pa.int64() and not keys.null_count:
            return [str(key) for key in keys.to_pylist()]
        return self.text(node_type, keys).to_pylist()

    def new_keys(self, node_type: int) -> pa.Array:
        """The keys of the nodes in `new`, as text."""
        return pa.array(list(self._by_key[node_type]), pa.string())

    def find(self, node_type: int, keys: pa.Array) -> np.ndarray:
        """Each key's stored or new node, or -1."""
        index = key_index(self._stored, node_type)
        nodes = index.find(keys_like(keys, index.type))
        if len(self.removed[node_type]):
            nodes[among(nodes, self.removed[node_type])[0]] = -1
        if (new := self._by_key[node_type]) and len(missing := np.flatnonzero(nodes < 0)):
            words = self._words(node_type, keys if len(missing) == len(keys) else keys.take(missing))
            nodes[missing] = [new.get(word, -1) for word in words]
        return nodes

    def find_named(self, node_type: int, keys: pa.Array) -> np.ndarray:
        """Each key's node or -1, for the ids that edges or links name. Spaces around an id are forgiven."""
        return find_loosely(partial(self.find, node_type), keys)

    def _take_text_ids(self, node_type: int, keys: pa.Array) -> None:
        """Switch a type that has never had a node to text ids, if some of its first ids are not integers."""
        is_empty = not any(version.nodes_by_type[node_type] for version in self._stored.manifest.versions)
        if is_empty and self.typed(node_type, keys).null_count > keys.null_count:
            self.types[node_type] = self.types[node_type].model_copy(update={"key_type": "text"})

    def add(self, node_type: int, keys: pa.Array, table_name: str) -> np.ndarray:
        """New nodes for these distinct keys. They are numbered in the order of the keys."""
        self._take_text_ids(node_type, keys)
        typed = self.typed(node_type, keys)
        if typed.null_count and not self._is_request:  # a request stores nothing, so it may use any id
            raise UserError(
                f"{table_name} has the ids {listed(keys.filter(typed.is_null())[:6].to_pylist())}, "
                f"but those of {self.types[node_type].name} are integers. Mend them, or partition again."
            )
        nodes = np.full(len(keys), self.size)
        if len(keys) > 1:
            sortable = self.text(node_type, keys) if typed.null_count else typed
            nodes += pc.rank(sortable).to_numpy().astype(np.int64) - 1
        self._by_key[node_type].update(zip(self._words(node_type, keys), nodes.tolist(), strict=True))
        self.new[node_type] = np.append(self.new[node_type], nodes)
        self.size += len(keys)
        return nodes

    def remove(self, node_type: int, nodes: np.ndarray) -> None:
        self.removed[node_type] = union(self.removed[node_type], nodes[nodes >= 0])

    def next_row(self, node_type: int) -> int:
        """The id of the next row of a table with `id: "@row"`."""
        new = as_integers(self.new_keys(node_type)).fill_null(-1).to_numpy()
        return max(
            self.types[node_type].next_row,
            key_index(self._stored, node_type).largest + 1,
            int(new.max(initial=-1)) + 1,
        )

    def named(
        self, node_type: int, rows: Rows, role: str, may_add: bool, may_drop: bool = True
    ) -> np.ndarray:
        """The nodes that a column refers to. A null link gives -1, and so does a dropped unknown id."""
        keys = rows.columns[role]
        nodes = self.find_named(node_type, keys)
        if (nodes >= 0).all():
            return nodes
        is_unknown = (nodes < 0) & np.asarray(keys.is_valid())
        if role.startswith("link"):
            is_null = are_null_keys(keys)
            self._take_text_ids(node_type, keys.filter(~is_null))
            if not null_words_are_ids(
                self.types[node_type].has_table, self.types[node_type].key_type == "integer"
            ):
                is_unknown &= ~is_null
            elif words := keys.filter(is_unknown & is_null).unique().to_pylist():
                self.warnings.append(null_word_warning(words, self.types[node_type].name))
        if not is_unknown.any():
            return nodes
        unknown = self.text(node_type, keys.filter(is_unknown)).unique()
        if may_add:
            self.add(node_type, unlisted_keys(unknown, unknown[:0]), rows.name)
            return np.where(is_unknown, self.find_named(node_type, keys), nodes)
        examples = listed(unknown[:6].to_pylist())
        summary = f"{len(unknown):,} unknown ids of {self.types[node_type].name}: {examples}."
        if not (self._drops_unknown and may_drop):
            remedy = (
                "Mend or drop those rows."
                if self._is_request
                else "Mend them, or skip them with --drop-unknown."
            )
            rows.refuse(
                role,
                is_unknown,
                f"is an unknown id, neither stored nor new. The column has {summary} {remedy}",
            )
        self.warnings.append(f"{rows.name} has {summary} They are skipped.")
        return nodes


class NodeColumns:
    """The columns that some nodes of one type were given. Labels are text here, and splits are codes."""

    def __init__(self) -> None:
        self._given = dict[str, list[tuple[np.ndarray, pa.Array]]]()

    def set(self, nodes: np.ndarray, columns: Mapping[str, Any]) -> None:
        for name, values in columns.items():
            self._given.setdefault(name, []).append(
                (nodes, values if isinstance(values, pa.Array) else pa.array(values))
            )

    @property
    def nodes(self) -> np.ndarray:
        """The nodes that got any column, ascending."""
        return union(NONE, *(nodes for chunks in self._given.values() for nodes, _ in chunks))

    def get(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """The nodes that got this column, ascending, and their last values."""
        chunks = self._given.get(name, [(NONE, pa.nulls(0))])
        if len(chunks) == 1 and len(chunks[0][0]) < 2:
            return chunks[0]
        nodes, values = zip(*chunks, strict=True)
        rows = last_of_each(np.concatenate(nodes))
        return np.concatenate(nodes)[rows], pa.concat_arrays(values).take(rows)

    def fill_nulls(self, new: np.ndarray, features: Sequence[Feature]) -> None:
        """Give nulls to the `new` nodes for the features that they lack, as when only edges named them."""
        if not len(new):
            return
        for feature in features:
            given = self._given.get(feature.stored_name, ())
            if len(given) == 1 and np.array_equal(given[0][0], new):
                continue
            has_value, _ = among(new, self.get(feature.stored_name)[0])
            if len(bare := new[~has_value]):
                self.set(bare, {feature.stored_name: null_column(feature, len(bare))})
