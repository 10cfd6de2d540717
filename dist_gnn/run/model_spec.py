"""`model.json`: how to build a run's model, and how to encode its inputs and labels."""

import json
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from pydantic import BaseModel

from dist_gnn.columns import Feature
from dist_gnn.config import Config
from dist_gnn.errors import Damaged, UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.successor import finish_promotion
from dist_gnn.models import build_model, layer_type
from dist_gnn.models.layer import Shape
from dist_gnn.run.network import Network
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.shard_spec import ShardSpec
from dist_gnn.store.view import View
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task

FORMAT = 2
MODEL_JSON = "model.json"
CHECKSUM = "crc32"  # the key, here and in the weights' metadata; the first release wrote none


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _kinds(features: Iterable[Feature]) -> dict[str, str]:
    return {each.stored_name.removeprefix("x_"): f"a {each.kind} of width {each.width}" for each in features}


class ModelSpec(BaseModel):
    """Format 1 lacks some of the config's keys and the encoder's. Their defaults are what it did."""

    format: int = FORMAT
    config: Config
    fingerprint: str  # of the graph that it was trained on
    labels: Labels
    encoder: Encoder
    edge_width: int  # of the edges' features, if the model or the task reads them

    @classmethod
    def read(cls, run: Location) -> "ModelSpec":
        if run.is_folder() and not (run / MODEL_JSON).exists():
            finish_promotion(run)
        if not run.is_folder() or not (run / MODEL_JSON).exists():
            raise UserError(
                f"There is no run at {run}: it has no {MODEL_JSON}. Give the `output` of `dist-gnn train`."
            )
        try:
            content = json.loads((run / MODEL_JSON).read())
            if content["format"] > FORMAT:
                raise UserError(f"{run} has the newer format {content['format']}. Upgrade dist-gnn.")
            if content.pop(CHECKSUM, None) not in (None, _content_checksum(content)):
                raise ValueError("its checksum is wrong")
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{run / MODEL_JSON} is damaged: {error}. Restore it, or train again.") from error

    def write(self, run: Location) -> None:
        content = json.loads(self.model_dump_json())
        (run / MODEL_JSON).write(json.dumps(content | {CHECKSUM: _content_checksum(content)}).encode())

    def task(self) -> Task:
        return task_type(self.config.task)(self.config, self.labels, self.edge_width)

    def build(self) -> Network:
        """Untrained, and the same on every worker."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.config.seed)
            task = self.task()
            return Network(
                build_model(self.config.model, Shape(self.encoder.width, task.width, self.edge_width)), task
            )

    def shard_spec(self, stored: StoredGraph, view: View) -> ShardSpec:
        """How to map a graph for the model, with this view. Its feature columns must be the model's."""
        wanted = _kinds(self.encoder.features)
        found = _kinds(stored.manifest.node_roles.features)
        if differing := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
            name = differing[0]
            raise UserError(
                f"{stored.location} has other feature columns than the model: {listed(differing)}. "
                f"{name!r} is {found.get(name, 'missing')} there and {wanted.get(name, 'missing')} "
                "in the model. Partition it with the same columns."
            )
        if self.edge_width not in (0, stored.manifest.edge_width):
            raise UserError(
                f"The edges of {stored.location} need a `features` list of {self.edge_width} numbers. Add it."
            )
        edge_width = self.edge_width * layer_type(self.config.model.name).reads_edges
        task = self.task()
        if view == task.scoring_view:  # the shard that training left serves this view too
            view = task.training_view
        return ShardSpec(stored, self.encoder, view, edge_width)
