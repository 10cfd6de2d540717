"""A type's features as they were known at some time.

A *late value* is one that became known only after its row, at the time in its `known_at` column.
A shard holds each node's first row, with all its late values. Each machine also maps the whole graph's
revisions and `known_at` columns, and lays them over the rows that a batch reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.files.arrays import Arrays, joined_arrays
from dist_gnn.files.scratch import digest
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.records import to_device
from dist_gnn.loader.clock import ByNode
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.store.as_of import index_revisions, look_up
from dist_gnn.store.history import first_known_at_times, has_revisions, revision_rows
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.schema.definition import Roles

_CHUNK_BYTES = 8 << 20  # of encoded rows


def _encoded_revisions(encoder: Encoder, roles: Roles, chunks: Iterable[pa.RecordBatch]) -> Iterator[Arrays]:
    """An index of these revisions, whose values are encoded rows of features."""
    step = max(1, _CHUNK_BYTES // encoder.row_format.stored_width)
    small_chunks = (chunk[start : start + step] for chunk in chunks for start in range(0, len(chunk), step))
    known_at_columns = [column.stored_name for column in roles.known_at_columns]
    return index_revisions(small_chunks, encoder.encode, encoder.blank(0), known_at_columns)


@dataclass(frozen=True)
class History:
    """The revisions and late values of one node type's features."""

    encoder: Encoder
    roles: Roles
    known_at_columns: Sequence[ByNode]  # for each `known_at` column, its time in each node's first row
    revisions: Sequence[Arrays]  # an index of the stored revisions, and then an index of a request's

    @classmethod
    def stored(cls, stored: TargetedGraph, node_type: int, encoder: Encoder) -> "History | None":
        """One type's stored history. None if it has none, and no request can bring one."""
        roles = stored.manifest.node_types[node_type].roles
        is_revised = has_revisions(stored, node_type)
        if not (roles.known_at_columns or is_revised or roles.time_kind):
            return None

        def chunks(stored: TargetedGraph) -> Iterator[Arrays]:
            columns = [feature.stored_name for feature in roles.features]
            return _encoded_revisions(encoder, roles, revision_rows(stored, node_type, columns))

        known_at_columns = [
            ByNode(first_known_at_times(stored, node_type, column.stored_name))
            for column in roles.known_at_columns
        ]
        revisions = []
        if is_revised:
            name = f"revised-features-{digest(node_type, encoder.model_dump_json())}"
            revisions.append(mapped_arrays(stored, name, chunks))
        return cls(encoder, roles, known_at_columns, revisions)

    def with_new_rows(
        self, known_at: Sequence[np.ndarray], new_revisions: pa.RecordBatch | None
    ) -> "History":
        """The history with a request's nodes.

        `known_at` has the new nodes' times in each of `known_at_columns`.
        """
        known_at_columns = [
            replace(column, new=times) for column, times in zip(self.known_at_columns, known_at, strict=True)
        ]
        revisions = list(self.revisions)
        if new_revisions is not None:
            revisions.append(joined_arrays(_encoded_revisions(self.encoder, self.roles, [new_revisions])))
        return replace(self, known_at_columns=known_at_columns, revisions=revisions)

    def _widened(self, rows: np.ndarray, device: torch.device) -> Tensor:
        return NarrowRows(to_device(torch.from_numpy(rows), device), self.encoder.row_format).widened()

    def as_of(self, features: Tensor, nodes: Tensor, at: Tensor) -> Tensor:
        """Change these nodes' first rows of features, in place, to what was known `at` each node's time."""
        if not (self.known_at_columns or self.revisions):
            return features
        device = features.device
        numbers = nodes.cpu().numpy()
        first_known_at = [column[numbers] for column in self.known_at_columns]
        as_of = look_up(numbers, at.cpu().numpy(), first_known_at, self.revisions)
        for places, rows in as_of.revised:
            features.index_copy_(0, to_device(torch.from_numpy(places), device), self._widened(rows, device))
        are_known = {
            column.stored_name: to_device(torch.from_numpy(is_known), device)
            for column, is_known in zip(self.roles.known_at_columns, as_of.are_known, strict=True)
        }
        for column, inputs in self.encoder.places():
            if known_at := column.feature.known_at:
                place = slice(inputs.start, inputs.stop)
                null = to_device(self._null_row[:, place], device)
                features[:, place] = torch.where(are_known[known_at][:, None], features[:, place], null)
        return features

    @cached_property
    def _null_row(self) -> Tensor:
        """The model's input for a row in which every feature is null."""
        row = pa.record_batch(
            {feature.stored_name: null_column(feature, 1) for feature in self.encoder.features}
        )
        return self._widened(self.encoder.encode(row), torch.device("cpu"))
