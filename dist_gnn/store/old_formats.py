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

_FILES_OF_FORMAT_1 = {
    r"part-\d{5,}/nodes\.parquet": ["node", "id", "label", "split"],
    r"part-\d{5,}/edges\.parquet": ["dst", "src"],
    r"index/keys\.parquet": ["id", "node"],
    r"index/graphs\.parquet": ["node", "nodes", "id", "label", "split"],
}

# Formats 1 and 2 read `4/23/61` as 2061, and the category `1,000` as 1. New rows must be read alike.
_OLD_READINGS = {
    "date": (r"^(\w+[-/. ]+\w+[-/., ]+)(3[6-9]|[45]\d|6[0-8])\b", r"\120\2"),
    "category": (r"^(0|-?[1-9]\d*)[.,]000$", r"\1"),
}


def keep_old_readings(schema: Json) -> None:
    for table in (*schema["node_types"], *schema["relations"]):
        for feature in table["roles"].get("features", ()):
            feature["rewrite"] = _OLD_READINGS.get(feature["kind"])


def current_manifest(content: Json, largest_node: Callable[[str], int] = lambda _: -1) -> Manifest:
    """Parse a manifest of any format. `largest_node` reads a file of changed nodes, given its path."""
    if content["format"] == FORMAT:
        return Manifest.model_validate(content)
    if content["format"] == 1:  # one type, one relation and one version, with its files beside the manifest
        direction = "forward" if content["directed"] else "undirected"
        content = {
            "node_types": [{"key_type": content["key_type"], "roles": content["node_roles"]}],
            "relations": [
                {"direction": direction, "merge": content["merge"], "roles": content["edge_roles"]}
            ],
            "versions": [content | {"folder": ""}],
        }
    keep_old_readings(content)
    versions = list[Json]()
    for old in content["versions"]:  # format 2 counted by part, and did not say how many numbers were in use
        nodes, edges, training = (
            sum(part[name] for part in old["parts"]) for name in ("nodes", "edges", "training_nodes")
        )
        changed = [
            largest_node(f"{old['folder']}/{name}") + 1
            for name in old["files"]
            if name.startswith("changes/nodes")
        ]
        counts = {
            "size": max([versions[-1]["size"], *changed]) if versions else nodes,
            "nodes_by_type": old.get("nodes_by_type") or [nodes],
            "edges_by_type": old.get("edges_by_type") or [edges],
            "training_nodes": training,
        }
        versions.append(old | counts | ({"parts": []} if versions else {}))
    applied = [
        {"version": each["number"], "request": each["request"]} for each in versions if each.get("request")
    ]
    manifest = Manifest.model_validate(
        {"applied": applied} | content | {"format": FORMAT, "versions": versions}
    )
    for count, version in enumerate(manifest.versions, 1):
        version.fingerprint = manifest.with_versions(manifest.versions[:count]).content_hash()
    return manifest


def old_column_names(manifest: Manifest, table: str) -> dict[str, str]:
    """The base's name for each column that is now called otherwise."""
    return {"x_features": "features"} if table == "edges" and manifest.base.format == 1 else {}


def is_file_of_format_1(folder: Location, name: str) -> bool:
    """That format gave its files ordinary names, so their columns tell them from a user's files."""
    for pattern, columns in _FILES_OF_FORMAT_1.items():
        if re.fullmatch(pattern, name):
            with suppress(OSError, pa.ArrowException, UserError), (folder / name).open() as file:
                return pq.read_schema(file).names[: len(columns)] == columns
    return False


def may_leave_format_1(old: Manifest | None, folder: Location) -> bool:
    """Whether a commit over the `old` manifest may leave files of format 1 to remove."""
    if old is None:
        return any(is_file_of_format_1(folder, name) for name in folder.files())
    return old.replaced_format_1 or old.base.format == 1


def hashed_splits_of_format_1(source_hashes: np.ndarray, destination_hashes: np.ndarray) -> np.ndarray:
    """Format 1 stores only the edge splits that a table gave. The others follow from the ends' hashes."""
    return np.array(EDGE_SPLITS, np.int8)[(source_hashes + destination_hashes) % 10]


def lacks_reverse_splits(manifest: Manifest) -> bool:
    return manifest.base.format == 1 and manifest.directed and "split" in manifest.relations[0].roles.names


def reverse_split_finder(
    edges: Iterable[tuple[np.ndarray, np.ndarray]],
) -> Callable[[np.ndarray], np.ndarray]:
    """Make a function that gives the column `reverse_split`, from all edges' pairs and splits."""
    found = [(reversed_pairs(pairs[splits >= VAL]), splits[splits >= VAL]) for pairs, splits in edges]
    pairs, splits = map(
        np.concatenate, zip((np.array([-1]), np.array([NO_SPLIT], np.int8)), *found, strict=True)
    )
    order = pairs.argsort()
    pairs, splits = pairs[order], splits[order]

    def find(wanted: np.ndarray) -> np.ndarray:
        is_there, places = among(wanted, pairs)
        return splits[places * is_there]

    return find
