"""The JSON of a request and of its answer."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import pyarrow as pa
import torch
from fastapi import HTTPException
from msgspec import Meta
from pydantic import BaseModel, Field

from dist_gnn.errors import UserError, shown, suggestion
from dist_gnn.loader.examples.target import TargetedGraph
from dist_gnn.prediction.explain import check_explainable, explain
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.requests import Question, Request
from dist_gnn.tables.formats.json_rows import JsonRows
from dist_gnn.tables.schema.definition import plain

MAX_NODES = 1000
MAX_EDGES = 100_000
MAX_CONTAINERS = 4 * MAX_EDGES
_MOST_NANS = 200_000
_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)', re.DOTALL)
_TEXT_OR_NAN = re.compile(_TEXT.pattern + b"|NaN", re.DOTALL)
Objects = list[dict[str, Any]]


class Asked(msgspec.Struct, forbid_unknown_fields=True):
    """A request. It is checked as it is decoded, so a bad one is refused at its first bad value."""

    nodes: Annotated[
        Objects | dict[str, Objects],
        Meta(
            description="New nodes: raw rows, keyed by column name. Or a list of them for each type's name.",
            examples=[[{"id": "new", "features": [0.5, 1.5]}]],
        ),
    ] = []
    edges: Annotated[
        Objects | dict[str, Objects],
        Meta(
            description="Their edges, to stored nodes and to each other. Or a list for each relation's name.",
            examples=[[{"src": "new", "dst": "stored"}]],
        ),
    ] = []
    ids: Annotated[
        list[int | str | dict[str, Any]],
        Meta(description="Stored nodes to predict, after the new ones. With time, also rows of id and time."),
    ] = []
    pairs: Annotated[Objects, Meta(description="For tasks on edges: the src and dst to score.")] = []
    top: Annotated[
        int | None, Meta(description="For link prediction: so many destinations for each node.")
    ] = None
    at: Annotated[int | float | str | None, Meta(description="In a graph with time: predict as of then.")] = (
        None
    )
    embeddings: Annotated[bool, Meta(description="Add each node's `embedding`.")] = False
    approximate: Annotated[bool, Meta(description="Find the `top` with an index, which may miss some.")] = (
        False
    )


REQUEST_SCHEMA = msgspec.json.schema(Asked)["$defs"]["Asked"]
_DECODER = msgspec.json.Decoder(Asked)


class Answer(BaseModel):
    classes: list[Any] = Field(description="In the order of `scores`.")
    predictions: Objects = Field(description="In the order of the request: `id`, `label` and `scores`.")
    warnings: list[str] = Field(default=[], description="Only if there are any.")


def _has_too_many_containers(body: bytes) -> bool:
    """Objects and lists are counted before any is built."""
    count = sum(map(body.count, b"{["))
    for text in _TEXT.finditer(body):
        if count <= MAX_CONTAINERS:
            break
        count -= sum(map(text[0].count, b"{["))
    return count > MAX_CONTAINERS


def _decoded(body: bytes) -> Asked:
    """NaN is not JSON, but Python's json writes a gap so."""
    try:
        return _DECODER.decode(body)
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError) or not 0 < body.count(b"NaN") <= _MOST_NANS:
            raise
    mended = bytearray()
    done = 0
    for found in _TEXT_OR_NAN.finditer(body):
        if found[0] == b"NaN":
            mended += body[done : found.start()] + b"null"
            done = found.end()
    return _DECODER.decode(mended + body[done:])


def _with_place_first(message: str) -> str:
    """Reword msgspec's message, "Expected `object`, got `int` - at `$.nodes[0]`", to begin with the place."""
    problem, _, place = message.partition(" - at `$.")
    return f"{place.strip('`')[:100] or 'body'}: {problem[:200]}"


def _parsed(body: bytes) -> Asked:
    if _has_too_many_containers(body):
        raise HTTPException(413, f"The body has over {MAX_CONTAINERS:,} objects and lists. Send fewer rows.")
    try:
        asked = _decoded(body)
    except msgspec.ValidationError as error:
        raise HTTPException(422, _with_place_first(str(error))) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"body: Invalid JSON: {str(error)[:200]}") from None
    for field in ("ids", "pairs"):
        if len(getattr(asked, field)) > MAX_NODES:
            raise HTTPException(413, f"{field}: there may be at most {MAX_NODES}. Send fewer at a time.")
    return asked


def _tables(given: Objects | dict[str, Objects], field: str, limit: int, names: Sequence[str]) -> Any:
    """A request's rows as `predict` takes them. Empty lists are left out."""
    if sum(map(len, given.values() if isinstance(given, dict) else [given])) > limit:
        raise HTTPException(413, f"{field}: there may be at most {limit} rows. Send fewer at a time.")
    if not isinstance(given, dict):
        return JsonRows(field, given) if given else None
    if unknown := [name for name in given if name not in names]:
        raise UserError(
            f"{field} has the unknown name {shown(unknown[0])}. {suggestion(unknown[0][:100], names)}"
        )
    return {name: JsonRows(f"{field}.{name}", rows) for name, rows in given.items() if rows}


def _sent_numbers(asked: Asked, stored: TargetedGraph) -> dict[str, dict[str, int]]:
    """By column of the answer: the ids that were sent as numbers, by their text."""
    names = stored.target_type.roles.names | stored.target_relation.roles.names
    nodes = asked.nodes.get(stored.target_type.name, []) if isinstance(asked.nodes, dict) else asked.nodes
    ids = [each if isinstance(each, dict) else {"id": each} for each in asked.ids]
    return {
        role: {
            str(value): value
            for row in rows
            for name, value in row.items()
            if type(value) is int and plain(name) in (role, plain(names[role]))
        }
        for role, rows in {"id": [*nodes, *ids], "src": asked.pairs, "dst": asked.pairs}.items()
    }


def _question(predictor: Predictor, asked: Asked, top: int | None) -> Question:
    stored = predictor.stored
    nodes = _tables(asked.nodes, "nodes", MAX_NODES, stored.manifest.type_names)
    shared = [own.shared_table[0] for own in stored.manifest.relations if own.shared_table]
    edges = _tables(asked.edges, "edges", MAX_EDGES, [*stored.manifest.relation_names, *shared])
    if not (nodes or asked.pairs or asked.ids or (edges and not stored.target_type.has_table)):
        raise UserError("nodes is empty, and so are ids and pairs. Send at least one row.")
    ids = (
        JsonRows("ids", [each if isinstance(each, dict) else {"id": each} for each in asked.ids])
        if asked.ids
        else None
    )
    pairs = JsonRows("pairs", asked.pairs) if asked.pairs else None
    request = Request(
        nodes, edges, ids, pairs, asked.embeddings, top, asked.at, approximate=asked.approximate
    )
    return predictor.reader().read(request)


def explanation(predictor: Predictor, body: bytes) -> str:
    """Explains the last node that the body asks about. Its `top` is the number of causes."""
    asked = _parsed(body)
    count = 10 if asked.top is None else asked.top
    check_explainable(predictor.saved.model_spec, count)
    question = _question(predictor, asked, None)
    found = explain(predictor.asking(question), predictor.saved.model_spec, question, count)
    return msgspec.json.encode(found).decode()


@torch.inference_mode()
def answer(predictor: Predictor, body: bytes) -> str:
    """From a request's body to its answer's."""
    asked = _parsed(body)
    stored = predictor.stored
    question = _question(predictor, asked, asked.top)
    table = predictor.answer(question, is_bounded=True)
    rows = table.to_pylist()
    if question.top is None and pa.string() in table.schema.types[:2]:  # 7 stays a number beside "a"
        for name, numbers in _sent_numbers(asked, stored).items():
            for row in rows if numbers and name in table.schema.names else ():
                row[name] = numbers.get(row[name], row[name])
    reply = Answer.model_construct(
        classes=predictor.saved.model_spec.labels.classes, predictions=rows, warnings=list(question.warnings)
    )
    return reply.model_dump_json(exclude_defaults=True)
