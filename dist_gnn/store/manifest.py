"""`manifest.json`: what a stored graph holds. It is the pointer that commits the graph's files.

docs/reference/formats.md describes the files.
"""

import hashlib
import json
import zlib
from functools import cached_property
from itertools import accumulate
from typing import Any, BinaryIO

from pydantic import BaseModel, Field

from dist_gnn.tables.schema.definition import Schema

FORMAT = 4
MAX_NODES = 2**31 - 2
MANIFEST = "manifest.json"
UNFINISHED = b'{"unfinished":'  # the start of a placeholder manifest, used until the first graph is written
TYPE_INDEX = "index/types.parquet"
GRAPH_INDEX = "index/graphs.parquet"
HELD_OUT_INDEX = "index/held_out.parquet"
DATA_FOLDER = r"data-[0-9a-f]{16}"


def numbered(name: str, number: int) -> str:
    """The name of a node type's or edge type's file. The first type's has no number."""
    return f"{name}_{number}" if number else name


def part_file(part: int, table: str, type_index: int = 0) -> str:
    return f"part-{part:05d}/{numbered(table, type_index)}.parquet"


def change_file(table: str, type_index: int) -> str:
    return f"changes/{numbered(table, type_index)}.parquet"


def key_file(node_type: int) -> str:
    return f"index/{numbered('keys', node_type)}.parquet"


class Checksum(BaseModel):
    size: int
    crc32: int

    @classmethod
    def from_file(cls, file: BinaryIO) -> "Checksum":
        size = crc = 0
        while chunk := file.read(4 << 20):
            size = size + len(chunk)
            crc = zlib.crc32(chunk, crc)
        return cls(size=size, crc32=crc)


class Part(BaseModel):
    nodes: int
    edges: int
    training_nodes: int


class Version(BaseModel):
    """The files that one command wrote, and the counts of the whole graph after it.

    The files never change. A later version's files lie in another folder.
    """

    number: int = 1
    format: int = FORMAT  # the format of this version's files
    folder: str = Field(pattern=f"^({DATA_FOLDER})?$")
    files: dict[str, Checksum]  # by their names in the folder
    fingerprint: str = ""  # equal for graphs of equal content
    size: int  # how many node numbers are taken, including those of removed nodes
    nodes_by_type: list[int]
    edges_by_type: list[int]
    training_nodes: int
    dropped: dict[str, int]  # input rows that left no edge, by reason
    made_at: float | None = None  # in microseconds since 1970, if the graph's times are dates
    # Only a base has these:
    parts: list[Part] = []
    cut_edges: int = 0
    # Only an update has these:
    merged: int = 0  # the number of earlier versions whose changes were copied into this version's files
    changed_rows: int = 0  # the number of rows in this version's files

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


class AppliedUpdate(BaseModel):
    """The record of an update, by which a retry of it is recognised. It is kept through compaction."""

    version: int
    key: str | None = None  # from --key
    request: str | None = None  # a hash of the update's tables
    rows: str | None = None  # a hash of the tables that ignores the order of rows; only with a key
    added: str | None = None  # a hash of what a retry would add again: summed weights, and rows without ids


class Manifest(Schema):
    format: int = FORMAT
    needs: list[str] = []  # features of the format that a reader must support to open this graph
    versions: list[Version] = Field(min_length=1)  # the base, and then each update
    applied: list[AppliedUpdate] = []
    erased: list[str] = []  # fingerprints of the versions that compactions erased
    replaced_format_1: bool = False  # if so, files with format 1's names may be left over

    @property
    def base(self) -> Version:
        """The version that `partition` or `--compact` wrote."""
        return self.versions[0]

    @property
    def latest(self) -> Version:
        return self.versions[-1]

    @property
    def is_updated(self) -> bool:
        return len(self.versions) > 1

    @property
    def layers(self) -> list[Version]:
        """The updates whose files must be read, oldest first. Updates merged into a later one are skipped."""
        layers = []
        place = len(self.versions) - 1
        while place > 0:
            layers.append(self.versions[place])
            place -= 1 + self.versions[place].merged
        return layers[::-1]

    def with_versions(self, versions: list[Version], *applied: AppliedUpdate) -> "Manifest":
        """A copy of the manifest with these versions in place of its own, and with more `applied` updates."""
        fields: dict[str, Any] = {name: getattr(self, name) for name in Manifest.model_fields}
        fields |= {"versions": versions, "applied": [*self.applied, *applied]}
        return Manifest.model_construct(**fields)

    def at(self, number: int) -> "Manifest | None":
        """The manifest as it was at that version. None if the version is erased, or does not exist yet."""
        if not self.base.number <= number <= self.latest.number:
            return None
        return self.with_versions(self.versions[: number - self.base.number + 1])

    @property
    def directed(self) -> bool:
        """Whether some messages flow only one way."""
        return any(relation.direction == "forward" for relation in self.relations)

    @property
    def weighted(self) -> bool:
        return any("weight" in relation.roles.names for relation in self.relations)

    @property
    def paths(self) -> dict[str, Checksum]:
        """All versions' files, by their names in the graph's folder."""
        return {version.path(name): file for version in self.versions for name, file in version.files.items()}

    @cached_property
    def parts(self) -> list[range]:
        """The nodes of each part of the base."""
        bounds = list(accumulate((part.nodes for part in self.base.parts), initial=0))
        return list(map(range, bounds, bounds[1:]))

    @property
    def new_nodes(self) -> range:
        """The nodes that updates added. They belong to no part."""
        return range(self.base.size, self.size)

    @property
    def size(self) -> int:
        """Node numbers lie below this. A removed node's number stays unused."""
        return self.latest.size

    @property
    def nodes(self) -> int:
        return sum(self.nodes_by_type)

    @property
    def edges(self) -> int:
        return sum(self.edges_by_type)

    @property
    def nodes_by_type(self) -> list[int]:
        return self.latest.nodes_by_type

    @property
    def edges_by_type(self) -> list[int]:
        return self.latest.edges_by_type

    @property
    def fingerprint(self) -> str:
        return self.latest.fingerprint

    def content_hash(self) -> str:
        """What the latest version stores as its fingerprint."""
        content: dict[str, Any] = {"directed": self.directed, "merge": self.relations[0].merge}
        content |= self.base.model_dump(include={"files"})
        if not self.is_plain:
            content["relations"] = list(map(str, self.relations))
        if self.is_updated:
            content["updates"] = [version.model_dump(include={"files"}) for version in self.versions[1:]]
        if self.time:
            content["time"] = self.time
        return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:20]
