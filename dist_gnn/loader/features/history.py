"""A type's features as they were known at some time.

A shard holds each node's first version, with all its late values. Each machine also maps the whole graph's
later versions and guards, and lays them over the rows that a batch reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dist_gnn.files.scratch import Arrays, digest, joined_arrays
from dist_gnn.kernels.narrow import NarrowRows
from dist_gnn.kernels.records import to_device
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.inputs.clock import ByNode
from dist_gnn.store.history import first_known_at_times, has_versions, later_rows
from dist_gnn.store.indexes.node_arrays import mapped_arrays
from dist_gnn.store.sorted_arrays import NONE, latest_by, timed_keys
from dist_gnn.tables.cells.features import null_column
from dist_gnn.tables.cells.times import known_at_times
from dist_gnn.tables.schema.definition import Roles


def encoded_versions(encoder: Encoder, roles: Roles, batches: Iterable[pa.RecordBatch]) -> Iterator[Arrays]:
    """Later versions' `rows` and `guards`, and their sorted `keys` with each key's place among the rows."""
    keys = [timed_keys(NONE, 0)]
    yield {"rows": encoder.blank(0), "guards": np.empty((0, max(1, len(roles.known_at_columns))))}
    step = max(1, (8 << 20) // encoder.row_format.stored_width)
    for rows in (each[start : start + step] for each in batches for start in range(0, len(each), step)):
        keys.append(timed_keys(rows["node"].to_numpy(), rows["known_from"].to_numpy()))
        guards = [known_at_times(rows[each.stored_name]) for each in roles.known_at_columns]
        yield {"rows": encoder.encode(rows), "guards": np.column_stack(guards or [np.zeros(len(rows))])}
    order = np.concatenate(keys).argsort(kind="stable")
    yield {"keys": np.concatenate(keys)[order], "places": order}


@dataclass(frozen=True)
class History:
    encoder: Encoder
    roles: Roles
    known_at_columns: Sequence[ByNode]  # their times in the first versions
    versions: Sequence[Arrays]  # the stored ones, and then a request's

    @classmethod
    def stored(cls, stored: TargetedGraph, of: int, encoder: Encoder) -> "History | None":
        roles = stored.manifest.node_types[of].roles
        if not (
            roles.known_at_columns or has_versions(stored, of) or roles.time_kind
        ):  # a request may bring versions
            return None

        def pieces(stored: TargetedGraph) -> Iterator[Arrays]:
            return encoded_versions(
                encoder, roles, later_rows(stored, of, [each.stored_name for each in roles.features])
            )

        name = f"versions-{digest(of, encoder.model_dump_json())}"
        guards = [
            ByNode(first_known_at_times(stored, of, each.stored_name)) for each in roles.known_at_columns
        ]
        return cls(
            encoder, roles, guards, [mapped_arrays(stored, name, pieces)] if has_versions(stored, of) else []
        )

    def with_new_rows(self, guards: Sequence[np.ndarray], later: pa.RecordBatch | None) -> "History":
        """`guards` has the times of all new nodes."""
        versions = (
            [] if later is None else [joined_arrays(encoded_versions(self.encoder, self.roles, [later]))]
        )
        return replace(
            self,
            known_at_columns=[
                replace(own, new=new) for own, new in zip(self.known_at_columns, guards, strict=True)
            ],
            versions=[*self.versions, *versions],
        )

    def _widened(self, rows: np.ndarray, device: torch.device) -> Tensor:
        return NarrowRows(to_device(torch.from_numpy(rows), device), self.encoder.row_format).widened()

    def as_of(self, features: Tensor, nodes: Tensor, at: Tensor) -> Tensor:
        """Changes these nodes' first versions, in place, to what was known `at` each one's time."""
        if not (self.known_at_columns or self.versions):
            return features
        device = features.device
        own, times = nodes.cpu().numpy(), at.cpu().numpy()
        known = [guard[own] for guard in self.known_at_columns]
        for versions in self.versions:
            is_later, places = latest_by(versions["keys"], own, times)
            rows = versions["places"][places[is_later]]
            later = to_device(torch.from_numpy(np.flatnonzero(is_later)), device)
            features.index_copy_(0, later, self._widened(versions["rows"][rows], device))
            for number, guard_time in enumerate(known):
                guard_time[is_later] = versions["guards"][rows, number]
        are_late = {
            guard.stored_name: to_device(torch.from_numpy(guard_time > times), device)
            for guard, guard_time in zip(self.roles.known_at_columns, known, strict=True)
        }
        for column, inputs in self.encoder.places():
            if guard := column.feature.known_at:
                place = slice(inputs.start, inputs.stop)
                gap = to_device(self._gaps[:, place], device)
                features[:, place] = torch.where(are_late[guard][:, None], gap, features[:, place])
        return features

    @cached_property
    def _gaps(self) -> Tensor:
        row = pa.record_batch({each.stored_name: null_column(each, 1) for each in self.encoder.features})
        return self._widened(self.encoder.encode(row), torch.device("cpu"))
