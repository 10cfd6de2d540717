"""`manifest.json`: what a stored graph holds. It is written last, so it marks a graph as complete."""

import hashlib
import zlib
from functools import cached_property
from itertools import accumulate
from typing import BinaryIO, Literal

from pydantic import BaseModel

from dist_gnn.columns import Roles

FORMAT = 1
MANIFEST = "manifest.json"
KEY_INDEX = "index/keys.parquet"
GRAPH_INDEX = "index/graphs.parquet"


def part_file(part: int, table: str) -> str:
    return f"part-{part:05d}/{table}.parquet"


class Checksum(BaseModel):
    size: int
    crc32: int

    @classmethod
    def of(cls, file: BinaryIO) -> "Checksum":
        size = crc = 0
        while chunk := file.read(4 << 20):
            size = size + len(chunk)
            crc = zlib.crc32(chunk, crc)
        return cls(size=size, crc32=crc)


class Part(BaseModel):
    nodes: int
    edges: int
    training_nodes: int


class Manifest(BaseModel):
    format: int = FORMAT
    directed: bool
    merge: Literal["max", "sum"]
    key_type: Literal["integer", "text"]
    node_roles: Roles
    edge_roles: Roles
    parts: list[Part]
    cut_edges: int
    files: dict[str, Checksum]
    dropped: dict[str, int]  # input rows that left no edge, by reason

    @cached_property
    def bounds(self) -> list[int]:
        """Part p holds the nodes from bounds[p] up to bounds[p + 1]."""
        return [0, *accumulate(part.nodes for part in self.parts)]

    @property
    def nodes(self) -> int:
        return self.bounds[-1]

    @property
    def edges(self) -> int:
        return sum(part.edges for part in self.parts)

    @property
    def edge_width(self) -> int:
        return sum(feature.width for feature in self.edge_roles.features)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for graphs of equal content."""
        content = self.model_dump_json(include={"directed", "merge", "files"})
        return hashlib.sha256(content.encode()).hexdigest()[:20]
