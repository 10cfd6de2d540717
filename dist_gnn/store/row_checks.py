"""The rules for rows, shared so that `partition` and a `Delta` accept and drop the same rows.

The rules are functions on arrays. `repeats.py` has the rule for repeated edges.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dist_gnn.errors import UserError, listed
from dist_gnn.tables.cells.outliers import Magnitudes
from dist_gnn.tables.cells.values import are_null_keys
from dist_gnn.tables.rows import check_revisions
from dist_gnn.tables.schema.definition import Roles


class SharedIds(NamedTuple):
    """Node rows sorted by id and time. Both masks are in that order."""

    order: np.ndarray
    is_revision: np.ndarray  # the row before has the same id and an earlier time
    is_duplicate: np.ndarray  # the row before has the same id and the same time


def find_revisions(
    table_name: str, roles: Roles, ids: np.ndarray, times: np.ndarray, labels: np.ndarray | None
) -> SharedIds:
    """Find the revisions and duplicates among rows that share an id.

    Refuses a revision that changes its node's label. `ids` has the shape (rows, k), because a text id's hash
    takes more than one number. `labels` has one number for each row, which is equal for equal labels.
    """
    order = np.lexsort([times, *ids.T])
    ids, times = ids[order], times[order]
    is_same_id = (ids[1:] == ids[:-1]).all(axis=1)
    is_revision = is_same_id & (times[1:] > times[:-1])
    if labels is not None:
        check_revisions(table_name, roles, is_revision, labels[order])
    return SharedIds(order, np.append(False, is_revision), np.append(False, is_same_id & ~is_revision))


def duplicate_ids_error(
    table_name: str, roles: Roles, count: int, examples: Iterable[int | str], has_times: bool
) -> UserError:
    """The error for `count` ids that have several rows. With `has_times`, those rows share a timestamp."""
    remedy = "Keep one row per node and time." if has_times else "Keep one row per node."
    return UserError(
        f"{table_name} has {count:,} duplicate ids in column {roles.names['id']!r}: "
        f"{listed(sorted(examples))}. {remedy}"
    )


def magnitude_checks(roles: Roles) -> list[Magnitudes]:
    """A collector for each feature whose values may get a warning about their size."""
    return [Magnitudes(feature) for feature in roles.inputs if feature.kind == "number"]


def null_words_are_ids(has_table: bool, has_integer_ids: bool) -> bool:
    """Whether an unknown word such as NA in a link column is a new id, and not a null.

    The arguments describe the node type that the link points to.
    """
    return not (has_table or has_integer_ids)


class CheckedEnds(NamedTuple):
    """Which rows of an edge table or of a link make an edge, and why the others do not."""

    is_kept: np.ndarray
    is_null: np.ndarray  # a link that names no node. Such a row is neither kept nor counted as dropped
    self_loops: int
    unknown: int  # the number of rows with an unknown id


def check_ends(src: np.ndarray, dst: np.ndarray, link_keys: pa.Array | None = None) -> CheckedEnds:
    """Decide which rows make an edge, from their ends' numbers. An unknown id has the number -1.

    For a link, pass its column as `link_keys`, so that a null is not counted as an unknown id.
    """
    is_known = np.minimum(src, dst) >= 0
    is_kept = is_known & (src != dst)
    known = int(np.count_nonzero(is_known))
    is_null = np.zeros(len(dst), bool)
    if link_keys is not None and known < len(dst):
        is_null = (dst < 0) & are_null_keys(link_keys)
    self_loops = known - int(np.count_nonzero(is_kept))
    return CheckedEnds(is_kept, is_null, self_loops, len(dst) - known - int(np.count_nonzero(is_null)))


def inheritance_order(node_types: Iterable[int], time_from: Mapping[int, int]) -> list[int]:
    """The node types, each after the type that it takes its times from."""

    def steps_to_times(node_type: int) -> int:
        return 1 + steps_to_times(time_from[node_type]) if node_type in time_from else 0

    return sorted(node_types, key=steps_to_times)
