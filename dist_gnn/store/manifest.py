"""`manifest.json`: what a stored graph holds. It is the pointer that commits the graph's files.

docs/formats.md describes the files.
"""

import hashlib
import json
import zlib
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, BinaryIO, Literal

import pyarrow as pa
from pydantic import BaseModel, Field, model_validator

from dist_gnn.tables.schema import EdgeType, Metagraph, Roles, TimeKind

FORMAT = 2
MAX_NODES = 2**31 - 2
MANIFEST = "manifest.json"
UNFINISHED = b'{"unfinished":'  # begins a manifest that stands in until the first graph is written
TYPE_INDEX = "index/types.parquet"
GRAPH_INDEX = "index/graphs.parquet"
HELD_OUT_INDEX = "index/held_out.parquet"
DATA_FOLDER = r"data-[0-9a-f]{16}"


def numbered(name: str, number: int) -> str:
    """The name of a node type's or edge type's file. The first type's has no number."""
    return f"{name}_{number}" if number else name


def part_file(part: int, table: str, of: int = 0) -> str:
    return f"part-{part:05d}/{numbered(table, of)}.parquet"


def change_file(table: str, of: int) -> str:
    return f"changes/{numbered(table, of)}.parquet"


def key_file(node_type: int) -> str:
    return f"index/{numbered('keys', node_type)}.parquet"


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
    has_table: bool = True
    adds_unknown: bool = False  # an id that only an edge names is a node too

    @property
    def arrow_key_type(self) -> pa.DataType:
        return pa.int64() if self.key_type == "integer" else pa.string()


class RelationShape(BaseModel):
    """All that a model knows of a relation."""

    name: str = "edge"
    src: str = "node"  # the types of its ends
    dst: str = "node"
    direction: Literal["undirected", "forward", "both"]

    def __str__(self) -> str:
        return f"{self.name} ({self.src} to {self.dst}, {self.direction})"


class Relation(RelationShape):
    merge: Literal["max", "sum"]
    roles: Roles
    is_link: bool = False  # a foreign key in the table of `src`


def metagraph_of(type_names: Sequence[str], relations: Sequence[RelationShape]) -> Metagraph:
    found = []
    for number, relation in enumerate(relations):
        src = type_names.index(relation.src)
        dst = type_names.index(relation.dst)
        found.append(EdgeType(number, src, dst))
        if relation.direction == "both":
            found.append(EdgeType(number, dst, src, is_reversed=True))
    return Metagraph(len(type_names), tuple(found))


class Part(BaseModel):
    nodes: int
    edges: int
    training_nodes: int


class Version(BaseModel):
    """The files that one command wrote. They never change, and a later version's lie in another folder.

    The counts are those of the whole graph at this version.
    """

    number: int = 1
    format: int = FORMAT  # of its files
    folder: str = Field(pattern=f"^({DATA_FOLDER})?$")  # format 1 has none
    parts: list[Part]
    cut_edges: int
    files: dict[str, Checksum]  # by their names in the folder
    dropped: dict[str, int]  # input rows that left no edge, by reason
    nodes_by_type: list[int] = []  # format 1 has only the parts' counts
    edges_by_type: list[int] = []
    changed_rows: int = 0  # in an update's files
    made_at: float | None = None  # in microseconds since 1970, if the graph's times are dates

    @property
    def bounds(self) -> list[int]:
        """Part p holds the nodes from bounds[p] up to bounds[p + 1]."""
        return [0, *accumulate(part.nodes for part in self.parts)]

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}" if self.folder else name


class AppliedUpdate(BaseModel):
    """What tells a retry from a new update. It outlives compaction."""

    version: int
    key: str | None = None  # from --key
    request: str | None = None  # a hash of its tables
    added: str | None = None  # a hash of the weights that it added up, in any order of rows


class TableRoles(BaseModel):
    """How a graph's tables were read."""

    node_types: list[NodeType] = Field(min_length=1)
    relations: list[Relation] = Field(min_length=1)
    time: TimeKind | None = None  # what the `time` columns hold

    @property
    def type_names(self) -> list[str]:
        return [each.name for each in self.node_types]

    @property
    def relation_names(self) -> list[str]:
        return [each.name for each in self.relations]

    @cached_property
    def metagraph(self) -> Metagraph:
        return metagraph_of(self.type_names, self.relations)

    @property
    def edge_types(self) -> tuple[EdgeType, ...]:
        return self.metagraph.edge_types

    @property
    def is_plain(self) -> bool:
        return self.metagraph.is_plain

    @property
    def tables(self) -> list[NodeType | Relation]:
        return [*self.node_types, *self.relations]

    @property
    def only_relation(self) -> int | None:
        """Links count only if there is nothing else."""
        found = [
            number
            for number, each in enumerate(self.relations)
            if not each.is_link or len(self.relations) == 1
        ]
        return found[0] if len(found) == 1 else None

    def ends(self, relation: int) -> tuple[int, int]:
        """The types of its sources and destinations."""
        own = self.relations[relation]
        return self.type_names.index(own.src), self.type_names.index(own.dst)

    def links(self, node_type: int) -> dict[int, str]:
        """The relations that are foreign keys of this type, and their columns."""
        name = self.node_types[node_type].name
        relations = enumerate(self.relations)
        return {
            number: own.roles.names["dst"] for number, own in relations if own.is_link and own.src == name
        }

    @property
    def timed_types(self) -> list[bool]:
        return ["time" in each.roles.names for each in self.node_types]

    def is_timed(self, relation: int) -> bool:
        """Whether its edges have times: their own, or their ends'."""
        has_own = "time" in self.relations[relation].roles.names
        return has_own or any(self.timed_types[end] for end in self.ends(relation))

    def gives_time(self, relation: int) -> bool:
        """Whether it is the link from which its rows take their time."""
        own = self.relations[relation]
        roles = self.node_types[self.type_names.index(own.src)].roles
        return own.is_link and roles.names.get("time") == own.roles.names["dst"]


class Manifest(TableRoles):
    format: int = FORMAT
    drops_unknown: bool = False  # as --drop-unknown
    versions: list[Version] = Field(min_length=1)  # the base, and then each update
    applied: list[AppliedUpdate] = []
    erased: list[str] = []  # fingerprints of the versions that the last compaction erased
    replaced_format_1: bool = False  # so files with that format's names may be left over

    @model_validator(mode="before")
    @classmethod
    def _from_format_2(cls, content: Any) -> Any:
        """Its release kept a hash of an update's tables in the version that the update made."""
        if not isinstance(content, dict) or "applied" in content:
            return content
        versions = [each for each in content.get("versions", ()) if isinstance(each, dict)]
        applied = [
            {"version": v.get("number"), "request": v["request"]} for v in versions if v.get("request")
        ]
        return content | {"applied": applied}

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
    def base(self) -> Version:
        """The version that stands alone."""
        return self.versions[0]

    @property
    def latest(self) -> Version:
        return self.versions[-1]

    @property
    def is_updated(self) -> bool:
        return len(self.versions) > 1

    def with_versions(self, versions: list[Version], *applied: AppliedUpdate) -> "Manifest":
        fields = {name: getattr(self, name) for name in Manifest.model_fields}
        return Manifest.model_validate(fields | {"versions": versions, "applied": [*self.applied, *applied]})

    def at(self, number: int) -> "Manifest | None":
        """As it was at that version, unless that is gone or has not come."""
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
    def parts(self) -> list[Part]:
        return self.latest.parts

    @property
    def paths(self) -> dict[str, Checksum]:
        """All versions' files, by their names in the graph's folder."""
        return {each.path(name): file for each in self.versions for name, file in each.files.items()}

    @cached_property
    def bounds(self) -> list[int]:
        return self.latest.bounds

    @property
    def nodes(self) -> int:
        return self.bounds[-1]

    @property
    def edges(self) -> int:
        return sum(part.edges for part in self.parts)

    @property
    def nodes_by_type(self) -> list[int]:
        return self.latest.nodes_by_type or [self.nodes]

    @property
    def edges_by_type(self) -> list[int]:
        return self.latest.edges_by_type or [self.edges]

    @cached_property
    def fingerprint(self) -> str:
        """Equal for graphs of equal content. Runs store it, so its formula must stay."""
        content: dict[str, Any] = {"directed": self.directed, "merge": self.relations[0].merge}
        content |= self.base.model_dump(include={"files"})
        if not self.is_plain:
            content["relations"] = list(map(str, self.relations))
        if self.is_updated:
            content["updates"] = [each.model_dump(include={"files"}) for each in self.versions[1:]]
        if self.time:
            content["time"] = self.time
        return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:20]
