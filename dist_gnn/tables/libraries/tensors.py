"""Named tensors as a table's columns. A tensor's name gives its role."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, suggestion
from dist_gnn.tables.cells.values import SPLIT_WORDS, list_array
from dist_gnn.tables.schema.definition import SPLITS

log = logging.getLogger("dist_gnn")

_FEATURES = ("x", "feat", "features", "feature", "feats", "attr")
_TIMES = ("time", "timestamp", "timestamps", "t", "ts")
_INDICES = ("_idx", "_index", "_indices", "_ids", "_nid")
# By argument: the column, and the usual names of its tensor. The first that is there is read.
NODE_ROLES = {
    "features": ("features", (*_FEATURES, "node_feat", "node_attr", "node_features")),
    "label": ("label", ("y", "label", "labels", "node_label", "node_labels")),
    "time": ("time", ("node_time", *_TIMES)),
    "graph": ("graph", ("batch",)),
}
EDGE_ROLES = {
    "edge_features": ("features", (*_FEATURES, "edge_attr", "edge_feat", "edge_features", "msg")),
    "edge_label": ("label", ("y", "label", "labels", "edge_label", "edge_labels")),
    "edge_time": ("time", ("edge_time", *_TIMES)),
    "weight": ("weight", ("edge_weight", "weight", "edge_weights", "weights")),
    "relation": ("relation", ()),
}


def are_indices(name: str) -> bool:
    """Whether a tensor's name suggests that it lists rows, as `train_idx` does."""
    return name.endswith(_INDICES)


def as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu().to_dense()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    return np.atleast_1d(tensor)


def label_column(values: np.ndarray, name: str) -> pa.Array:
    """A tensor's labels. NaN means no label, and a row of zeros and ones means a list of classes."""
    if values.shape[1] == 1:
        return pa.array(values[:, 0], from_pandas=True)
    is_nan = values != values
    if not (np.isin(values, (0, 1)).all(axis=1) | is_nan.all(axis=1)).all():
        raise UserError(
            f"{name} has {values.shape[1]} columns that are not all 0 or 1. "
            f"A run has one regression target, so pick one: {name}[:, 0]."
        )
    rows = [
        None if is_missing else np.flatnonzero(row)
        for row, is_missing in zip(values, is_nan[:, 0], strict=True)
    ]
    return pa.array(rows, pa.list_(pa.int64()))


def _chosen_rows(values: np.ndarray, name: str, rows: int) -> np.ndarray:
    """The rows of a split, from flags or from their indices. Of several folds, the first is taken."""
    may_be_flags = values.dtype == bool or not are_indices(name)
    if may_be_flags and len(values) == rows and np.isin(values, (0, 1)).all():
        return np.flatnonzero(values.reshape(rows, -1)[:, 0])
    if values.ndim > 1 or values.dtype.kind not in "iu" or not ((values >= 0) & (values < rows)).all():
        raise UserError(f"{name} is neither a flag for each of the {rows:,} rows, nor their indices.")
    return values


def _by_row(values: np.ndarray, name: str, rows: int) -> np.ndarray:
    """A tensor as a matrix with this many rows. Another length is refused."""
    if len(values) != rows:
        raise UserError(
            f"{name} has {len(values):,} rows instead of {rows:,}. If it describes whole graphs, leave it "
            f"out with exclude={name!r}, and give it to `partition` as the table `graphs`, "
            "with `id` and `label`."
        )
    return values.reshape(rows, -1)


def _column(column: str, tensors: Mapping[str, np.ndarray], rows: int) -> Any:
    """One column of the table, from the tensors that have its role."""
    matrices = [_by_row(values, name, rows) for name, values in tensors.items()]
    if column == "features":
        return list_array(np.concatenate(matrices, axis=1, dtype=np.float32, casting="unsafe"))
    values, name = np.hstack(matrices), " with ".join(tensors)
    if column == "label":
        return label_column(values, name)
    if values.shape[1] > 1:
        raise UserError(f"{name} has {values.shape[1]} columns, but a row has one {column}. Pick one column.")
    return pa.array(values[:, 0], from_pandas=True)


class TensorReader:
    """Reads the tensors of one graph, and keeps track of those that it has not read.

    `given` has the user's names for each argument, for each split, and for `exclude`.
    """

    def __init__(self, given: Mapping[str, Sequence[str] | str | None]) -> None:
        self._given = {
            key: [names] if isinstance(names, str) else list(names or ()) for key, names in given.items()
        }
        self._seen = set[str]()
        self._left_over = list[str]()

    def is_named(self, name: str, arguments: Mapping[str, Any]) -> bool:
        """Whether the user gave this name to one of these arguments."""
        return any(name in self._given.get(argument, ()) for argument in arguments)

    def _find(self, argument: str, usual: Sequence[str], tensors: Mapping[str, Any]) -> list[str]:
        """The tensors for one argument: those that the user named, or else the first with a usual name."""
        if named := [name for name in self._given.get(argument, ()) if name in tensors]:
            return named
        return [name for name in usual if name in tensors and not self.is_named(name, self._given)][:1]

    def columns(
        self, tensors: Mapping[str, Any], rows: int, roles: Mapping[str, Any], place: str
    ) -> dict[str, Any]:
        """A table's columns, from the tensors that have a role.

        `roles` is `NODE_ROLES` or `EDGE_ROLES`. `place` says where the tensors are, for messages.
        """
        columns = {}
        read = set[str]()
        for argument, (column, usual) in roles.items():
            arrays = {name: as_numpy(tensors[name]) for name in self._find(argument, usual, tensors)}
            read.update(arrays)
            if any(values.size for values in arrays.values()):
                columns[column] = _column(column, arrays, rows)
        for code, split in reversed(list(enumerate(SPLITS))):
            words = [word for word, word_code in SPLIT_WORDS.items() if word_code == code]
            usual = [word + ending for ending in ("_mask", *_INDICES) for word in words]
            for name in self._find(split, usual, tensors):
                read.add(name)
                chosen = _chosen_rows(as_numpy(tensors[name]), name, rows)
                columns.setdefault("split", np.full(rows, "", object))[chosen] = split
        self._seen.update(read)
        self.leave({name: tensors[name] for name in tensors if name not in read}, place)
        return columns

    def leave(self, tensors: Mapping[str, Any], place: str) -> None:
        """Notes tensors that are not read, so that `finish` warns of them."""
        self._seen.update(tensors)
        self._left_over += [
            f"{name!r} of {place}"
            for name, value in tensors.items()
            if (hasattr(value, "shape") or isinstance(value, list)) and name not in self._given["exclude"]
        ]

    def finish(self) -> None:
        """Refuses a name that no tensor had, and warns of the tensors that were left out."""
        for argument, names in self._given.items():
            for name in names:
                if name not in self._seen:
                    hint = suggestion(name, sorted(self._seen))
                    raise UserError(f"{argument} names {name!r}, which the graph lacks. {hint}")
        if self._left_over:
            log.warning(
                f"These tensors are left out: {', '.join(self._left_over)}. Give each its role with an "
                "argument, such as features=, edge_features=, label= or time=, or name it in exclude=."
            )


@contextmanager
def reading_tensors(given: Mapping[str, Sequence[str] | str | None]) -> Iterator[TensorReader]:
    """Yields a reader of one graph's tensors, and afterwards reports what it did not read."""
    yield (reader := TensorReader(given))
    reader.finish()
