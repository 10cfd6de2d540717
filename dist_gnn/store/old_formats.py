"""Graphs of earlier formats, turned into today's records as they are opened.

docs/reference/formats.md says how each format differs.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.store.manifest import FORMAT, Manifest
from dist_gnn.store.sorted_arrays import among, reversed_pairs
from dist_gnn.tables.schema.definition import (
    EDGE_SPLITS,
    NO_SPLIT,
    VAL,
)

Json = dict[str, Any]
ReadColumn = Callable[[str, str], np.ndarray]
"""From a file's path in the graph's folder and a column's name, to the column's values."""

_FILES_OF_FORMAT_1 = {
    r"part-\d{5,}/nodes\.parquet": ["node", "id", "label", "split"],
    r"part-\d{5,}/edges\.parquet": ["dst", "src"],
    r"index/keys\.parquet": ["id", "node"],
    r"index/graphs\.parquet": ["node", "nodes", "id", "label", "split"],
}

# Formats 1 and 2 read `4/23/61` as 2061, and the category `1,000` as 1. New rows of those graphs must be read
# the same way, so these regular expressions rewrite them.
_OLD_READINGS = {
    "date": (r"^(\w+[-/. ]+\w+[-/., ]+)(3[6-9]|[45]\d|6[0-8])\b", r"\120\2"),
    "category": (r"^(0|-?[1-9]\d*)[.,]000$", r"\1"),
}


def keep_old_readings(schema: Json) -> None:
    """Give each feature of an old schema a rewrite, so that new rows are read as the old format read them."""
    for table in (*schema["node_types"], *schema["relations"]):
        for feature in table["roles"].get("features", ()):
            feature["rewrite"] = _OLD_READINGS.get(feature["kind"])


def _format_1_as_2(content: Json) -> Json:
    """Format 1 has one type, one relation and one version, whose files lie beside the manifest."""
    direction = "forward" if content["directed"] else "undirected"
    return {
        "node_types": [{"key_type": content["key_type"], "roles": content["node_roles"]}],
        "relations": [{"direction": direction, "merge": content["merge"], "roles": content["edge_roles"]}],
        "versions": [content | {"folder": ""}],
    }


def _total(version: Json, count: str) -> int:
    return sum(part[count] for part in version["parts"])


def _counted_versions(old_versions: list[Json], read_column: ReadColumn | None) -> list[Json]:
    """Add the totals that format 2 lacks. It counted by part, and did not store a version's `size`."""
    versions = list[Json]()
    size = _total(old_versions[0], "nodes") if old_versions else 0
    for old in old_versions:
        for name in old["files"]:
            if read_column and name.startswith("changes/nodes"):
                size = max(size, int(read_column(f"{old['folder']}/{name}", "node").max()) + 1)
        version = old | {
            "size": size,
            "nodes_by_type": old.get("nodes_by_type") or [_total(old, "nodes")],
            "edges_by_type": old.get("edges_by_type") or [_total(old, "edges")],
            "training_nodes": _total(old, "training_nodes"),
        }
        if versions:  # only a base has parts now
            version["parts"] = []
        versions.append(version)
    return versions


def current_manifest(content: Json, read_column: ReadColumn | None = None) -> Manifest:
    """Parse a manifest of any format. Without `read_column`, format 2's updates keep the base's `size`."""
    if content["format"] >= 3:  # format 3 only lacks the links' history, and so its links never end
        return Manifest.model_validate(content | {"format": FORMAT})
    if content["format"] == 1:
        content = _format_1_as_2(content)
    keep_old_readings(content)
    versions = _counted_versions(content["versions"], read_column)
    applied = [
        {"version": version["number"], "request": version["request"]}
        for version in versions
        if version.get("request")
    ]
    manifest = Manifest.model_validate(
        {"applied": applied} | content | {"format": FORMAT, "versions": versions}
    )
    for count, version in enumerate(manifest.versions, 1):
        version.fingerprint = manifest.with_versions(manifest.versions[:count]).content_hash()
    return manifest


def _renamed_columns(manifest: Manifest, table: str) -> dict[str, str]:
    """For each column that was renamed since the base was written: its name in the base, by today's name."""
    return {"x_features": "features"} if table == "edges" and manifest.base.format == 1 else {}


def names_in_base(manifest: Manifest, table: str, columns: Iterable[str]) -> list[str]:
    """The names that these columns have in the base's files."""
    renamed = _renamed_columns(manifest, table)
    return [renamed.get(name, name) for name in columns]


def current_schema(manifest: Manifest, table: str, schema: pa.Schema) -> pa.Schema:
    """The schema of a file of the base, with today's names for its columns."""
    names = {old: new for new, old in _renamed_columns(manifest, table).items()}
    return pa.schema(field.with_name(names.get(field.name, field.name)) for field in schema)


def _is_file_of_format_1(folder: Location, name: str) -> bool:
    """Format 1 gave its files ordinary names, so only their columns tell them from a user's files."""
    for pattern, columns in _FILES_OF_FORMAT_1.items():
        if re.fullmatch(pattern, name):
            with suppress(OSError, pa.ArrowException, UserError), (folder / name).open() as file:
                return pq.read_schema(file).names[: len(columns)] == columns
    return False


def is_left_over(manifest: Manifest | None, folder: Location, name: str) -> bool:
    """Whether a file that the manifest does not name was written by an earlier format, and may be removed."""
    return (manifest is None or manifest.replaced_format_1) and _is_file_of_format_1(folder, name)


def note_left_overs(manifest: Manifest, replaced: Manifest | None, folder: Location) -> None:
    """Record in a manifest, before its commit, whether files of an earlier format may be left to remove."""
    if replaced is None:
        manifest.replaced_format_1 = any(_is_file_of_format_1(folder, name) for name in folder.files())
    else:
        manifest.replaced_format_1 = replaced.replaced_format_1 or replaced.base.format == 1


def lacks_splits(edges: pa.RecordBatch) -> bool:
    """Format 1 stores only the edge splits that a table gave."""
    return "split" not in edges.schema.names


def derived_splits(edges: pa.RecordBatch, node_hashes: np.ndarray) -> np.ndarray:
    """The splits of edges that lack them, which follow from the ends' hashes."""
    sums = node_hashes[edges["src"].to_numpy()] + node_hashes[edges["dst"].to_numpy()]
    return np.array(EDGE_SPLITS, np.int8)[sums % 10]


def lacks_reverse_splits(manifest: Manifest) -> bool:
    """Format 1 does not store the split of a directed edge's reverse."""
    return manifest.base.format == 1 and manifest.directed and "split" in manifest.relations[0].roles.names


def reverse_split_finder(
    edges: Iterable[tuple[np.ndarray, np.ndarray]],
) -> Callable[[np.ndarray], np.ndarray]:
    """Make a function that gives the column `reverse_split`, from all edges' pairs and splits."""
    all_pairs = [np.array([-1])]  # it sorts first, and stands for every pair that is not held out
    all_splits = [np.array([NO_SPLIT], np.int8)]
    for pairs, splits in edges:
        is_held_out = splits >= VAL
        all_pairs.append(reversed_pairs(pairs[is_held_out]))
        all_splits.append(splits[is_held_out])
    pairs, splits = np.concatenate(all_pairs), np.concatenate(all_splits)
    order = pairs.argsort()
    pairs, splits = pairs[order], splits[order]

    def find(wanted: np.ndarray) -> np.ndarray:
        is_there, places = among(wanted, pairs)
        return splits[np.where(is_there, places, 0)]

    return find
