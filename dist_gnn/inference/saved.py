"""A run's model: `model.json`, which says how to build and feed it, and `model.safetensors`."""

import json
import logging
import os
import zlib
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from dist_gnn.config import Config
from dist_gnn.errors import Damaged, UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.successor import finish_promotion
from dist_gnn.inference.network import Network
from dist_gnn.models import build_model, layer_type
from dist_gnn.models.layer import Shape
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.shard import ShardSpec
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.tasks.task import Task

log = logging.getLogger("dist_gnn")

FORMAT = 1
CARD, WEIGHTS = "model.json", "model.safetensors"
_CHECKSUM = "crc32"  # in both files; the first release wrote none


def _content_checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _weights_checksum(weights: dict[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(weights.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)


class Card(BaseModel):
    format: int = FORMAT
    config: Config
    fingerprint: str  # of the graph that it was trained on
    labels: Labels
    encoder: Encoder
    edge_width: int  # of the edges' features, if the model or the task reads them

    @classmethod
    def read(cls, run: Location) -> "Card":
        if run.is_folder() and not (run / CARD).exists():
            finish_promotion(run)
        if not run.is_folder() or not (run / CARD).exists():
            raise UserError(
                f"There is no run at {run}: it has no {CARD}. Give the `output` of `dist-gnn train`."
            )
        try:
            content = json.loads((run / CARD).read())
            if content["format"] > FORMAT:
                raise UserError(f"{run} has the newer format {content['format']}. Upgrade dist-gnn.")
            if content.pop(_CHECKSUM, None) not in (None, _content_checksum(content)):
                raise ValueError("its checksum is wrong")
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{run / CARD} is damaged: {error}. Restore it, or train again.") from error

    def write(self, run: Location) -> None:
        content = json.loads(self.model_dump_json())
        (run / CARD).write(json.dumps(content | {_CHECKSUM: _content_checksum(content)}).encode())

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

    def shard_spec(self, stored: StoredGraph, predicting: bool = False) -> ShardSpec:
        """How to map this or another graph for the model. Its feature columns must be the model's."""
        wanted, found = (
            {f.stored_name.removeprefix("x_"): (f.kind, f.width) for f in features}
            for features in (self.encoder.features, stored.manifest.node_roles.features)
        )
        if differing := sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
            kinds = found.get(differing[0]), wanted.get(differing[0])
            told = [f"a {kind[0]} of width {kind[1]}" if kind else "missing" for kind in kinds]
            raise UserError(
                f"{stored.location} has other feature columns than the model: {listed(differing)}. "
                f"{differing[0]!r} is {told[0]} there and {told[1]} in the model. "
                "Partition it with the same columns."
            )
        if self.edge_width not in (0, stored.manifest.edge_width):
            raise UserError(
                f"The edges of {stored.location} need a `features` list of {self.edge_width} numbers. Add it."
            )
        edge_width = self.edge_width * layer_type(self.config.model.name).reads_edges
        return ShardSpec(stored, self.encoder, self.task().hidden(predicting), edge_width)


def read_weights(run: Location) -> dict[str, Tensor]:
    if not (run / WEIGHTS).exists():
        raise UserError(f"{run} has no model yet. Let `dist-gnn train` finish an epoch first.")
    data = (run / WEIGHTS).read()
    try:
        weights = safetensors.torch.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        if header.get("__metadata__", {}).get(_CHECKSUM) not in (None, _weights_checksum(weights)):
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise Damaged(f"{run / WEIGHTS} is damaged: {error}. Restore it, or train again.") from error
    return weights


def write_weights(run: Location, weights: dict[str, Tensor]) -> None:
    (run / WEIGHTS).write(safetensors.torch.save(weights, {_CHECKSUM: _weights_checksum(weights)}))


@dataclass(frozen=True)
class SavedModel:
    run: Location
    card: Card
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, run: Location) -> "SavedModel":
        card, weights = Card.read(run), read_weights(run)
        if Card.read(run) != card:
            raise UserError(f"{run} was replaced while it was being read. Try again.")
        return cls(run, card, weights)

    def network(self, device: torch.device) -> Network:
        network = self.card.build()
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:  # a user's class may have changed since
            raise UserError(f"{self.run / WEIGHTS} does not fit the model in {CARD}: {error}") from error
        return network.to(device).eval().requires_grad_(False)

    def metadata(self) -> dict[str, str]:
        """What a file of predictions says about itself."""
        return {"run": str(self.run), "classes": json.dumps(self.card.labels.classes)}

    def own_graph(self) -> StoredGraph:
        """The graph where it was, or else where it would be had it moved along with the run."""
        graph, output = Location(self.card.config.graph), Location(self.card.config.output)
        graph = graph.with_keys_of(self.run)
        if graph.is_local and output.is_local and self.run.is_local and not graph.exists():
            graph = self.run / os.path.relpath(graph.uri, output.uri)
        if not graph.exists():
            raise UserError(
                f"The run's graph is no longer at {self.card.config.graph}. Say where it is with --graph."
            )
        stored = StoredGraph(graph)
        if stored.manifest.fingerprint != self.card.fingerprint:
            log.warning("%s has changed since this run was trained on it.", graph)
        return stored
