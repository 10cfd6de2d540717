"""`manifest.json`: what a stored graph holds. It is written last, so it marks a graph as complete.

docs/formats.md describes the files.
"""

import hashlib
import json
import zlib
from functools import cached_property
from itertools import accumulate
from typing import Any, BinaryIO, Literal

from pydantic import BaseModel, Field, model_validator

from dist_gnn.columns import Roles

FORMAT = 2
MANIFEST = "manifest.json"
KEY_INDEX = "index/keys.parquet"
GRAPH_INDEX = "index/graphs.parquet"
HELD_OUT_INDEX = "index/held_out.parquet"
DATA_FOLDER = r"data-[0-9a-f]{16}"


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


class NodeType(BaseModel):
    name: str = "node"
    key_type: Literal["integer", "text"]
    roles: Roles


class Relation(BaseModel):
    name: str = "edge"
    src: str = "node"  # the types of its ends
    dst: str = "node"
    direction: Literal["undirected", "forward", "both"]
    merge: Literal["max", "sum"]
    roles: Roles


class Part(BaseModel):
    nodes: int
    edges: int
    training_nodes: int


class Version(BaseModel):
    """The files that one command wrote. They never change, and a later version's lie in another folder."""

    number: int = 1
    format: int = FORMAT  # of its files
    folder: str = Field(pattern=f"^({DATA_FOLDER})?$")  # format 1 has none
    parts: list[Part]
    cut_edges: int
    files: dict[str, Checksum]  # by their names in the folder
    dropped: dict[str, int]  # input rows that left no edge, by reason

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


class Manifest(BaseModel):
    format: int = FORMAT
    node_types: list[NodeType] = Field(min_length=1)
    relations: list[Relation]
    time: Literal["date", "number"] | None = None  # what the `time` columns hold
    versions: list[Version] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, content: Any) -> Any:
        """It is one type, one relation and one version."""
        if not isinstance(content, dict) or content.get("format") != 1:
            return content
        direction = "forward" if content.get("directed") else "undirected"
        return {
            "node_types": [{"key_type": content.get("key_type"), "roles": content.get("node_roles")}],
            "relations": [
                {"direction": direction, "merge": content.get("merge"), "roles": content.get("edge_roles")}
            ],
            "versions": [content | {"folder": ""}],
        }

    @property
    def is_plain(self) -> bool:
        """One type, one relation and one version, without time."""
        return len(self.node_types) == len(self.relations) == len(self.versions) == 1 and self.time is None

    @property
    def base(self) -> Version:
        """The version that stands alone."""
        return self.versions[0]

    @property
    def node_roles(self) -> Roles:
        return self.node_types[0].roles

    @property
    def edge_roles(self) -> Roles:
        return self.relations[0].roles

    @property
    def directed(self) -> bool:
        return self.relations[0].direction != "undirected"

    @property
    def merge(self) -> str:
        return self.relations[0].merge

    @property
    def parts(self) -> list[Part]:
        return self.base.parts

    @property
    def files(self) -> dict[str, Checksum]:
        return self.base.files

    @property
    def paths(self) -> dict[str, Checksum]:
        """All versions' files, by their names in the graph's folder."""
        return {each.path(name): file for each in self.versions for name, file in each.files.items()}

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
        """Equal for graphs of equal content. Runs store it, so its formula must stay."""
        content = {"directed": self.directed, "merge": self.merge} | self.base.model_dump(include={"files"})
        return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:20]
