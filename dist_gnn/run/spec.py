"""`model.json`: how to build a run's model, and how to encode its inputs and labels."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from dist_gnn.config import Config, ModelConfig
from dist_gnn.errors import Damaged, UserError
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.queries.query import Query
from dist_gnn.loader.examples.queries.target import read_query
from dist_gnn.loader.examples.target import QueryLabels, Target, TargetedGraph, View
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.loader.features.quantiles import BinEdges, shifted
from dist_gnn.loader.formats.layout import Layout
from dist_gnn.loader.inputs import FittedInputs
from dist_gnn.loader.inputs.ids import Ids
from dist_gnn.loader.sampler import MiniBatch
from dist_gnn.loader.shard.spec import ShardSpec, relation_columns
from dist_gnn.models import build_model, layer_type, model_hops
from dist_gnn.models.base import NodeModel
from dist_gnn.models.layer import Shape
from dist_gnn.models.probe import Probe
from dist_gnn.models.whole import WholeModel, reads_edge_features
from dist_gnn.run.folder import MODEL_JSON, RunFiles
from dist_gnn.run.migration import migrate, numbers_by_part
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import (
    Metagraph,
    RelationShape,
    Schema,
    TimeKind,
    metagraph_of,
)
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task


class Network(nn.Module):
    """A model and its task's head: all that has weights."""

    def __init__(self, model: NodeModel, task: Task) -> None:
        super().__init__()
        self.model = model
        self.task = task

    def forward(self, batch: MiniBatch, examples: Examples) -> Tensor:
        """The examples' outputs, from the batch that was sampled for their nodes."""
        return self.task(self.model(batch).outputs, examples).float()

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in self.state_dict().items()}

    def for_graph(self, stored: TargetedGraph, model_spec: "ModelSpec") -> "Network":
        """Map nodes to rows of weights, in each layer that has a row of weights for each node.

        Only an updated graph needs this, because removed nodes leave gaps in its node numbers.
        """
        for layer in self.model.stack:
            if layer.tied_to_graph and stored.manifest.is_updated:
                numbers = numbers_by_part(stored) if model_spec.numbers_by_part else stored.dense_numbers()
                layer.rows = torch.from_numpy(numbers)
        return self


FORMAT = 4  # the version of the format of `model.json`
CALIBRATION = ("task.temperature", "task.threshold")  # the weights that are fitted on validation
CHECKSUM = "crc32"  # a key in `model.json` and in the weights' metadata; a file without it is not checked


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def messages_read_edges(config: ModelConfig) -> bool:
    if config.format:
        return config.edge_features and reads_edge_features(config)
    return config.edge_inputs or (config.edge_features and layer_type(config.name).reads_edges)


class ModelSpec(BaseModel):
    """The content of `model.json`."""

    format: int = FORMAT
    config: Config
    fingerprint: str  # identifies the graph that the model was trained on
    graph_version: int = 1
    labels: Labels
    labels_fingerprint: str | None = None  # identifies the content of the config's `labels` table
    encoders: dict[str, Encoder]  # by the name of each node type, in the graph's order
    relations: list[RelationShape]
    edge_encoders: list[Encoder | None]  # by relation, if the model or the task reads its features
    target_type: int = 0
    target_relation: int = 0
    inputs: FittedInputs = {}  # the extra inputs, such as degrees, whose columns follow the features
    tables: Schema | None = None  # the graph's schema; a run that began in format 1 has none
    split_times: tuple[float, float] | None = None  # as in `Target`
    query_splits: tuple[float, float] | None = None  # where a query's `val` and `test` begin
    held_out_up_to: int | None = None  # as in `Target`
    fitted_until: float | None = None  # the latest time that training saw: see `last_training_time`
    warnings: list[str] = []  # what was found in the graph that spoils the scores
    # These two are for a user's model: see `provenance.py`.
    probe_answer: list[float] | None = None
    source: bytes | None = Field(default=None, exclude=True)  # a new run writes it to a file of its own
    # Only a migration sets these two.
    numbers_by_part: bool = False  # whether an updated graph's nodes are numbered as in format 2
    also_resumed_by: dict[str, list[Any]] = {}  # by setting: values that count as unchanged on a resume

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
            migrate(content)
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(
                f"{files.file(MODEL_JSON)} is damaged: {error}. Restore it, or train again."
            ) from error

    def encoded(self) -> bytes:
        """The bytes of `model.json`, with their checksum."""
        content = json.loads(self.model_dump_json())
        return json.dumps(content | {CHECKSUM: _content_checksum(content)}).encode()

    def changed(self, settings: Mapping[str, Any]) -> "ModelSpec":
        return self.model_copy(update={"config": self.config.changed(settings)})

    def before_refit(self) -> "ModelSpec":
        """The spec of the training that comes before any `train.refit`.

        That training's model is scored, so it must not see what is held out.
        """
        return self.changed({"train.refit": False})

    @property
    def metagraph(self) -> Metagraph:
        return metagraph_of(list(self.encoders), self.relations)

    @property
    def time(self) -> TimeKind | None:
        return self.tables.time if self.tables else None

    @property
    def embedded_ids(self) -> list[list[str] | None]:
        """For each node type with embeddings: its ids, in the order of their rows. Empty if none has any."""
        ids = self.inputs.get("ids")
        return ids.ids if isinstance(ids, Ids) else []

    @property
    def withholds_inputs(self) -> bool:
        """Whether each epoch hides some nodes' known labels or ids."""
        return any(fitted.is_withheld for fitted in self.inputs.values())

    @property
    def message_encoders(self) -> list[Encoder | None]:
        """By relation: the encoder of the edge features that the model's messages read."""
        return self.edge_encoders if messages_read_edges(self.config.model) else [None] * len(self.relations)

    @property
    def pair_encoder(self) -> Encoder | None:
        """The encoder of the edge that the task's head classifies, if the head reads its features."""
        reads = task_type(self.config.task).reads_edges and self.config.model.edge_features
        return self.edge_encoders[self.target_relation] if reads else None

    @property
    def layout(self) -> Layout:
        """The graph's types as a model of PyG's or DGL's gets them."""
        relations = self.tables.relations if self.tables else []
        is_weighted = ["weight" in relation.roles.names for relation in relations] or [False]
        return Layout(
            list(self.encoders), self.relations, is_weighted, relation_columns(self.message_encoders)
        )

    def task(self) -> Task:
        return task_type(self.config.task)(self.config, self.labels, self.pair_encoder)

    def has_labels_of(self, stored: TargetedGraph) -> bool:
        """Whether the `labels` that were read for the run's own graph are those that it was trained on."""
        labels = stored.target.labels
        if isinstance(labels, QueryLabels):  # they follow from the graph
            return True
        if labels and self.numbers_by_part and stored.manifest.is_updated:
            labels = labels.renumbered(numbers_by_part(stored))
        return self.labels_fingerprint == (labels and labels.fingerprint)

    def input_columns(self, node_type: int) -> list[tuple[str, int]]:
        """The name and the width of each group of a node type's input columns: features, then inputs."""
        encoder = list(self.encoders.values())[node_type]
        columns = [(column.feature.name, column.width) for column in encoder.columns if column.width]
        columns = columns or [("(constant)", 1)]
        for fitted in self.inputs.values():
            columns += fitted.names(node_type)
        return columns

    def _bins(self, node_type: int) -> BinEdges:
        encoder = list(self.encoders.values())[node_type]
        bins, start = encoder.bins, encoder.width
        for fitted in self.inputs.values():
            bins |= shifted(fitted.bins(node_type), start)
            start += sum(width for _, width in fitted.names(node_type))
        return bins

    def _shape(self, outputs: int) -> Shape:
        node_types = range(len(self.encoders))
        widths = tuple(sum(width for _, width in self.input_columns(node_type)) for node_type in node_types)
        columns = tuple(relation_columns(self.message_encoders))
        row_format = next(iter(self.encoders.values())).row_format
        bins = tuple(map(self._bins, node_types))
        return Shape(
            inputs=max(widths),
            outputs=outputs,
            edges=columns[-1].stop,
            metagraph=None if self.metagraph.is_plain else self.metagraph,
            type_inputs=widths if len(widths) > 1 else (),
            edge_columns=columns,
            ids=tuple(None if ids is None else len(ids) for ids in self.embedded_ids),
            has_extras=bool(self.inputs),
            is_timed=bool(self.time),
            row_format=row_format if row_format.is_narrow and len(widths) == 1 else None,
            bins=bins if any(bins) else (),
            edge_bins=tuple(encoder.bins if encoder else {} for encoder in self.message_encoders),
        )

    def build(self) -> Network:
        """The untrained network. Its weights follow from the seed, so every worker builds the same."""
        config = self.config
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)
            task = self.task()
            shape = self._shape(task.width)
            if not config.model.format:
                return Network(build_model(config.model, shape), task)
            network = Network(WholeModel(config.model, shape, self.layout, model_hops(config)), task)
            self.probe(network).try_call()
            return network

    def probe(self, network: Network) -> Probe:
        """A way to try a network from `build` on a synthetic graph with this graph's types and widths."""
        return Probe(
            network.model, self._shape(network.task.width), any(self.layout.is_weighted), self.target_type
        )

    def query(self, stored: StoredGraph) -> Query | None:
        return None if self.config.query is None else read_query(self.config.query, stored)

    def shard_spec(self, stored: TargetedGraph, view: View) -> ShardSpec:
        """What the loader needs to build a shard of this graph for the model, with this view."""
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
        # A shard that was built for training can serve the scoring view too, so scoring reuses it.
        built_for = task.training_view if view == task.scoring_view and knows_splits else view
        return ShardSpec(
            stored, list(self.encoders.values()), built_for, self.message_encoders, view.hides_nodes
        )
