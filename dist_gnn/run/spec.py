"""`model.json`: how to build a run's model, and how to encode its inputs and labels."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from dist_gnn.config import Config, ModelConfig
from dist_gnn.errors import Damaged, UserError, listed
from dist_gnn.files.output_folder import FORMAT
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.queries.labels import read_query
from dist_gnn.loader.examples.queries.query import Query, model_inputs
from dist_gnn.loader.examples.target import QueryLabels, Target, TargetedGraph, View
from dist_gnn.loader.features.encoder import CYCLES, Encoder
from dist_gnn.loader.inputs.windows.sums import RelationWindows
from dist_gnn.loader.sampler import MiniBatch
from dist_gnn.loader.shard.spec import ShardSpec, relation_columns
from dist_gnn.models import build_model, layer_type
from dist_gnn.models.layer import Shape
from dist_gnn.models.stack import Model
from dist_gnn.run.folder import MODEL_JSON, RunFiles
from dist_gnn.run.migration import current_model_json, dense_numbers, numbered_by_part
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import (
    Feature,
    Metagraph,
    Relation,
    RelationShape,
    Schema,
    TimeKind,
    metagraph_of,
    plain,
)
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task


class Network(nn.Module):
    def __init__(self, model: Model, task: Task) -> None:
        super().__init__()
        self.model = model
        self.task = task

    def forward(self, batch: MiniBatch, examples: Examples) -> Tensor:
        """The examples' outputs, from the batch that was sampled for their nodes."""
        return self.task(self.model(batch).outputs, examples).float()

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.state_dict().items()}

    def for_graph(self, stored: TargetedGraph, run_format: int) -> "Network":
        """A layer that is tied to its graph has a row for each node, and none for a removed one."""
        for layer in self.model.stack:
            if layer.tied_to_graph and stored.manifest.is_updated:
                layer.rows = torch.from_numpy(dense_numbers(stored, run_format))
        return self


CALIBRATION = ("task.temperature", "task.threshold")  # the weights that are fitted on validation
CHECKSUM = "crc32"  # the key, here and in the weights' metadata; a file without it is taken as it is


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _kinds(features: Iterable[Feature]) -> dict[str, str]:
    def kind(each: Feature) -> str:
        model = f", from {each.text_model} at {each.revision}" * bool(each.text_model)
        return (
            f"a {each.kind} of width {each.width}{model}"
            + f", known at {(each.known_at or '')[2:]}" * bool(each.known_at)
        )

    return {plain(each.name): kind(each) for each in features}


def _check_columns(stored: StoredGraph, whose: str, encoder: Encoder, features: Iterable[Feature]) -> None:
    wanted = _kinds(encoder.features)
    found = _kinds(features)
    if differing := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        name = differing[0]
        raise UserError(
            f"{stored.location} has other feature columns{whose} than the model: {listed(differing)}. "
            f"{name!r} is {found.get(name, 'missing')} there and {wanted.get(name, 'missing')} "
            "in the model. Partition it with the same columns."
        )


def _timing(tables: Schema | None) -> str:
    if not tables or not tables.time:
        return "no times"
    own = [each for each in tables.tables if not (isinstance(each, Relation) and each.is_link)]
    names = [each.name for each in own if "time" in each.roles.names]
    return f"{tables.time}s as the times of {', '.join(names)}"


def _edge_rules(relation: Relation) -> dict[str, str]:
    return {
        "direction": relation.direction,
        "edge weights": "given" if "weight" in relation.roles.names else "none",
        "--merge": relation.merge,
    }


def check_edge_rules(trained_on: Schema, stored: StoredGraph) -> None:
    """Refuse a graph whose edges mean something else than those that the model learned from."""
    for ours, theirs in zip(trained_on.relations, stored.manifest.relations, strict=True):
        wanted, found = _edge_rules(ours), _edge_rules(theirs)
        differences = [
            f"{rule} is {found[rule]!r} there, and was {wanted[rule]!r} in training"
            for rule in wanted
            if wanted[rule] != found[rule]
        ]
        if differences:
            whose = "edges" if stored.manifest.is_plain else f"edges of {theirs.name}"
            raise UserError(
                f"The {whose} in {stored.location} were partitioned otherwise than the run's: "
                f"{'; '.join(differences)}. Partition it with the same flags, or train on it."
            )


def messages_read_edges(config: ModelConfig) -> bool:
    return config.edge_inputs or (config.edge_features and layer_type(config.name).reads_edges)


class ModelSpec(BaseModel):
    format: int = FORMAT
    config: Config
    fingerprint: str  # of the graph that it was trained on
    graph_version: int = 1
    labels: Labels
    labels_fingerprint: str | None = None  # of the config's `labels`
    encoders: dict[str, Encoder]  # by the name of each node type, in the graph's order
    relations: list[RelationShape]
    edge_encoders: list[Encoder | None]  # by relation, if the model or the task reads its features
    target_type: int = 0
    target_relation: int = 0
    has_direction_inputs: bool = False  # degrees, which tell a directed link's ends apart in any model
    embedded_ids: list[list[str] | None] = []  # by node type, as text, in the order of their vectors
    windows: list[RelationWindows] = []
    time_cycles: dict[int, list[float]] = {}  # by node type: the periods, such as a week, of its rows' times
    tables: Schema | None = None  # the graph's, if the run has stored it
    split_times: tuple[float, float] | None = None  # as in `Target`
    query_splits: tuple[float, float] | None = None  # where a query's `val` and `test` begin
    held_out_up_to: int | None = None  # as in `Target`
    fitted_until: float | None = None  # the last training example's time; if they have none, that of all
    warnings: list[str] = []  # what was found in the graph that spoils the scores

    @classmethod
    def read(cls, files: RunFiles) -> "ModelSpec":
        run = files.run
        if MODEL_JSON not in files:
            raise UserError(
                f"There is no run at {run}: it has no {MODEL_JSON}. Give the `output` of `dist-gnn train`."
            )
        try:
            content = json.loads(files.read(MODEL_JSON))
            if content["format"] > FORMAT:
                raise UserError(f"{run} has the newer format {content['format']}. Upgrade dist-gnn.")
            if content.pop(CHECKSUM, None) not in (None, _content_checksum(content)):
                raise ValueError("its checksum is wrong")
            return cls.model_validate(current_model_json(content))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(
                f"{files.file(MODEL_JSON)} is damaged: {error}. Restore it, or train again."
            ) from error

    def encoded(self) -> bytes:
        content = json.loads(self.model_dump_json())
        return json.dumps(content | {CHECKSUM: _content_checksum(content)}).encode()

    def changed(self, settings: Mapping[str, Any]) -> "ModelSpec":
        return self.model_copy(update={"config": self.config.changed(settings)})

    def before_refit(self) -> "ModelSpec":
        """That of the model which is scored, and so must not see what is held out."""
        return self.changed({"train.refit": False})

    @property
    def metagraph(self) -> Metagraph:
        return metagraph_of(list(self.encoders), self.relations)

    @property
    def timed_types(self) -> list[bool]:
        return self.tables.timed_types if self.tables else [False]

    @property
    def time(self) -> TimeKind | None:
        return self.tables.time if self.tables else None

    @property
    def has_extra_inputs(self) -> bool:
        return self.config.model.has_extra_inputs or self.has_degree_inputs or bool(self.time)

    @property
    def has_degree_inputs(self) -> bool:
        return self.config.model.degree_inputs or self.has_direction_inputs

    @property
    def message_encoders(self) -> list[Encoder | None]:
        return [each if messages_read_edges(self.config.model) else None for each in self.edge_encoders]

    @property
    def pair_encoder(self) -> Encoder | None:
        """The encoder of the edge that the task's head classifies, if the head reads its features."""
        reads = task_type(self.config.task).reads_edges and self.config.model.edge_features
        return self.edge_encoders[self.target_relation] if reads else None

    def task(self) -> Task:
        return task_type(self.config.task)(self.config, self.labels, self.pair_encoder)

    def has_labels_of(self, stored: TargetedGraph) -> bool:
        """Whether the `labels` that were read for the run's own graph are those that it was trained on."""
        labels = stored.target.labels
        if isinstance(labels, QueryLabels):  # they follow from the graph
            return True
        if labels and numbered_by_part(self.format, stored.manifest):
            labels = labels.renumbered(dense_numbers(stored, self.format))
        return self.labels_fingerprint == (labels and labels.fingerprint)

    def input_columns(self, node_type: int) -> list[tuple[str, int]]:
        """The name and width of each of a type's inputs, in the order of `ExtraInputs`."""
        model = self.config.model
        encoder = list(self.encoders.values())[node_type]
        columns = [(each.feature.name, each.width) for each in encoder.columns if each.width]
        columns = columns or [("(constant)", 1)]
        if self.time and self.timed_types[node_type]:
            columns.append(("(age)", 1))
        columns += [(f"({CYCLES[period]})", 2) for period in self.time_cycles.get(node_type, ())]
        columns += [
            (title, 1)
            for own in self.windows
            if own.node_type == node_type
            for title in own.titles(self.time)
        ]
        if self.has_degree_inputs:
            columns.append(("(degree)", len(self.metagraph.incoming[node_type])))
        if model.label_inputs and node_type == self.target_type:
            columns.append(("(known label)", self.labels.input_width))
        if model.embeddings and self.embedded_ids[node_type] is not None:
            columns.append(("(id)", model.embedding_width))
        return columns

    def build(self) -> Network:
        """Untrained, and the same on every worker."""
        widths = tuple(sum(width for _, width in self.input_columns(of)) for of in range(len(self.encoders)))
        columns = tuple(relation_columns(self.message_encoders))
        stored = next(iter(self.encoders.values()))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.config.seed)
            task = self.task()
            shape = Shape(
                inputs=max(widths),
                outputs=task.width,
                edges=columns[-1].stop,
                metagraph=None if self.metagraph.is_plain else self.metagraph,
                type_inputs=widths if len(widths) > 1 else (),
                edge_columns=columns,
                ids=tuple(None if ids is None else len(ids) for ids in self.embedded_ids),
                has_extras=self.has_extra_inputs,
                is_timed=bool(self.time),
                row_format=stored.row_format if stored.row_format.is_narrow and len(widths) == 1 else None,
            )
            return Network(build_model(self.config.model, shape), task)

    def query(self, stored: StoredGraph) -> Query | None:
        return None if self.config.query is None else read_query(self.config.query, stored)

    def check(self, stored: StoredGraph) -> None:
        """Refuse a graph whose types, relations or feature columns are not the model's."""
        manifest = stored.manifest
        ours = {*self.encoders, *map(str, self.relations)}
        theirs = {*manifest.type_names, *map(str, manifest.relations)}
        if ours != theirs and not (manifest.is_plain and self.metagraph.is_plain):
            raise UserError(
                f"{stored.location} has other types or relations than the model. Only the model has "
                f"{listed(sorted(ours - theirs)) or 'none'}, and only the graph "
                f"{listed(sorted(theirs - ours)) or 'none'}. Partition it with the same schema."
            )
        if _timing(self.tables) != _timing(manifest):
            raise UserError(
                f"{stored.location} has {_timing(manifest)}, but the model's graph had "
                f"{_timing(self.tables)}. Partition it with the same columns of times."
            )
        query = self.query(stored)
        for of, (encoder, own) in enumerate(zip(self.encoders.values(), manifest.node_types, strict=True)):
            features = model_inputs(manifest, of, query)
            _check_columns(stored, f" for {own.name}" * (not manifest.is_plain), encoder, features)
        for edge_encoder, relation in zip(self.edge_encoders, manifest.relations, strict=True):
            if edge_encoder:
                _check_columns(
                    stored,
                    " for edges" if manifest.is_plain else f" for {relation.name}",
                    edge_encoder,
                    relation.roles.features,
                )

    def shard_spec(self, stored: TargetedGraph, view: View) -> ShardSpec:
        """How to map a graph for the model, with this view."""
        self.check(stored)
        labels = stored.target.labels
        if isinstance(labels, QueryLabels):  # a run keeps its splits, whatever the defaults would give now
            labels = replace(labels, split_times=self.query_splits)
        target = Target(
            self.target_type,
            self.target_relation,
            labels,
            self.split_times,
            None if self.config.train.refit else self.held_out_up_to,
            self.query(stored),
        )
        stored = TargetedGraph(stored, target)
        task = self.task()
        knows_splits = not (self.config.labels or self.config.query) or stored.target.labels is not None
        # The shard that training left serves the scoring view too.
        built_for = task.training_view if view == task.scoring_view and knows_splits else view
        return ShardSpec(
            stored, list(self.encoders.values()), built_for, self.message_encoders, view.hides_nodes
        )
