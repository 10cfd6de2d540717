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
from dist_gnn.prediction.requests import RawRequest, Request
from dist_gnn.prediction.serving.answer_log import AnswerLog
from dist_gnn.tables.formats.json_rows import JsonRows
from dist_gnn.tables.schema.definition import plain
from dist_gnn.tasks import task_type

MAX_NODES = 1000
MAX_EDGES = 100_000
MAX_CONTAINERS = 4 * MAX_EDGES
_MOST_NANS = 200_000
_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)', re.DOTALL)
_TEXT_OR_NAN = re.compile(_TEXT.pattern + b"|NaN", re.DOTALL)
Objects = list[dict[str, Any]]


class RequestBody(msgspec.Struct, forbid_unknown_fields=True):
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
            description="New edges, among new and stored nodes. Or a list for each relation's name.",
            examples=[[{"src": "new", "dst": "stored"}]],
        ),
    ] = []
    changed: Annotated[
        Objects | dict[str, Objects],
        Meta(
            description="What if stored rows had these values: ids and some columns. Or a list for each type."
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


REQUEST_SCHEMA = msgspec.json.schema(RequestBody)["$defs"]["RequestBody"]
_DECODER = msgspec.json.Decoder(RequestBody)


class Answer(BaseModel):
    classes: list[Any] = Field(description="In the order of `scores`.")
    predictions: Objects = Field(description="In the order of the request: `id`, `label` and `scores`.")
    warnings: list[str] = Field(default=[], description="Only if there are any.")


def _has_too_many_containers(body: bytes) -> bool:
    """Whether the JSON has over `MAX_CONTAINERS` objects and lists, counted without decoding it."""
    count = sum(map(body.count, b"{["))
    for text in _TEXT.finditer(body):
        if count <= MAX_CONTAINERS:
            break
        count -= sum(map(text[0].count, b"{["))
    return count > MAX_CONTAINERS


def _decoded(body: bytes) -> RequestBody:
    """The decoded body. A bare NaN is read as null: it is not JSON, but Python's json writes it."""
    try:
        return _DECODER.decode(body)
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError) or not 0 < body.count(b"NaN") <= _MOST_NANS:
            raise
    mended = bytearray()
    done = 0
    for match in _TEXT_OR_NAN.finditer(body):
        if match[0] == b"NaN":
            mended += body[done : match.start()] + b"null"
            done = match.end()
    return _DECODER.decode(mended + body[done:])


def _with_place_first(message: str) -> str:
    """Reword msgspec's message, "Expected `object`, got `int` - at `$.nodes[0]`", to begin with the place."""
    problem, _, place = message.partition(" - at `$.")
    return f"{place.strip('`')[:100] or 'body'}: {problem[:200]}"


def _parsed(body: bytes) -> RequestBody:
    """The body's fields. A body that is too large or malformed raises an `HTTPException`."""
    if _has_too_many_containers(body):
        raise HTTPException(413, f"The body has over {MAX_CONTAINERS:,} objects and lists. Send fewer rows.")
    try:
        fields = _decoded(body)
    except msgspec.ValidationError as error:
        raise HTTPException(422, _with_place_first(str(error))) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(400, f"body: Invalid JSON: {str(error)[:200]}") from None
    for field in ("ids", "pairs"):
        if len(getattr(fields, field)) > MAX_NODES:
            raise HTTPException(413, f"{field}: there may be at most {MAX_NODES}. Send fewer at a time.")
    return fields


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


def _id_rows(fields: RequestBody) -> Objects:
    """The request's `ids` as rows, whether they were sent as rows or as bare ids."""
    return [entry if isinstance(entry, dict) else {"id": entry} for entry in fields.ids]


def _sent_numbers(fields: RequestBody, stored: TargetedGraph) -> dict[str, dict[str, int]]:
    """For each id column of the answer, the ids that the request sent as numbers, keyed by their text."""
    names = stored.target_type.roles.names | stored.target_relation.roles.names
    nodes = fields.nodes.get(stored.target_type.name, []) if isinstance(fields.nodes, dict) else fields.nodes
    rows_by_role = {"id": [*nodes, *_id_rows(fields)], "src": fields.pairs, "dst": fields.pairs}
    numbers: dict[str, dict[str, int]] = {role: {} for role in rows_by_role}
    for role, rows in rows_by_role.items():
        for row in rows:
            for name, value in row.items():
                if type(value) is int and plain(name) in (role, plain(names[role])):
                    numbers[role][str(value)] = value
    return numbers


def _read_request(predictor: Predictor, fields: RequestBody, top: int | None) -> Request:
    stored = predictor.stored
    nodes = _tables(fields.nodes, "nodes", MAX_NODES, stored.manifest.type_names)
    shared = [relation.shared_table[0] for relation in stored.manifest.relations if relation.shared_table]
    edges = _tables(fields.edges, "edges", MAX_EDGES, [*stored.manifest.relation_names, *shared])
    if not (nodes or fields.pairs or fields.ids or (edges and not stored.target_type.has_table)):
        raise UserError("nodes is empty, and so are ids and pairs. Send at least one row.")
    changed = _tables(fields.changed, "changed", MAX_NODES, stored.manifest.type_names)
    ids = JsonRows("ids", _id_rows(fields)) if fields.ids else None
    pairs = JsonRows("pairs", fields.pairs) if fields.pairs else None
    raw_request = RawRequest(
        nodes,
        edges,
        ids,
        pairs,
        fields.embeddings,
        top,
        fields.at,
        approximate=fields.approximate,
        changed=changed,
    )
    return predictor.reader().read(raw_request)


def explanation(predictor: Predictor, body: bytes) -> str:
    """The JSON that explains the last node that the body asks about. `top` is the number of causes."""
    fields = _parsed(body)
    count = 10 if fields.top is None else fields.top
    model_spec = predictor.saved.model_spec
    check_explainable(model_spec, count)
    recommends = task_type(model_spec.config.task).recommends
    request = _read_request(predictor, fields, 1 if recommends else None)
    inference = predictor.for_request(request)
    if recommends:
        from dist_gnn.prediction.explain_pair import explain_pair

        causes = explain_pair(inference, model_spec, request, None, count)
    else:
        causes = explain(inference, model_spec, request, count)
    return msgspec.json.encode(causes).decode()


@torch.inference_mode()
def answer(predictor: Predictor, body: bytes, answer_log: AnswerLog | None = None) -> str:
    """The JSON of the predictions that a request's body asks for."""
    fields = _parsed(body)
    stored = predictor.stored
    request = _read_request(predictor, fields, fields.top)
    table = predictor.answer(request, is_bounded=True)
    if answer_log:
        answer_log.add(predictor, request, table, body, has_changes=bool(fields.changed))
    if predictor.reference:
        predictor.unmeasured.add(request, table, len(body))
    rows = table.to_pylist()
    if request.top is None and pa.string() in table.schema.types[:2]:  # return ids as they were sent
        for name, numbers in _sent_numbers(fields, stored).items():
            if numbers and name in table.schema.names:
                for row in rows:
                    row[name] = numbers.get(row[name], row[name])
    reply = Answer.model_construct(
        classes=predictor.saved.model_spec.labels.classes, predictions=rows, warnings=list(request.warnings)
    )
    return reply.model_dump_json(exclude_defaults=True)
