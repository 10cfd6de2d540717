"""A run's best model: `model.safetensors`, read together with its `model.json`."""

import hashlib
import json
import logging
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from glob import glob

import safetensors.torch
import torch
from torch import Tensor

from dist_gnn.errors import Damaged, UserError
from dist_gnn.files import Location, PathLike
from dist_gnn.run.compatibility import check_edge_rules, check_graph
from dist_gnn.run.folder import DISTRIBUTIONS, MODEL_JSON, WEIGHTS, RunFiles, read_run
from dist_gnn.run.migration import guessed_schema
from dist_gnn.run.provenance import check_code
from dist_gnn.run.spec import CHECKSUM, ModelSpec, Network
from dist_gnn.store.blank import blank_graph
from dist_gnn.store.graph_files import split_version
from dist_gnn.store.reader import StoredGraph

log = logging.getLogger("dist_gnn")

NO_GRAPH = "none"


def _weights_checksum(weights: dict[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(weights.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return str(crc)


def _read_weights(files: RunFiles) -> dict[str, Tensor]:
    if WEIGHTS not in files:
        raise UserError(f"{files.run} has no model yet. Let `dist-gnn train` finish an epoch first.")
    data = files.read(WEIGHTS)
    try:
        weights = safetensors.torch.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        if header.get("__metadata__", {}).get(CHECKSUM) not in (None, _weights_checksum(weights)):
            raise ValueError("its checksum is wrong")
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise Damaged(f"{files.file(WEIGHTS)} is damaged: {error}. Restore it, or train again.") from error
    return weights


def encoded_weights(weights: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save(weights, {CHECKSUM: _weights_checksum(weights)})


@dataclass(frozen=True)
class SavedModel:
    run: Location
    model_spec: ModelSpec
    weights: dict[str, Tensor]
    distributions: bytes | None = None  # only a finished run has them, and no prediction needs them

    @classmethod
    def read(cls, run: Location) -> "SavedModel":
        return read_run(run, cls.from_files)

    @classmethod
    def from_files(cls, files: RunFiles) -> "SavedModel":
        distributions = files.file(DISTRIBUTIONS).read_if_there() if DISTRIBUTIONS in files else None
        return cls(files.run, ModelSpec.read(files), _read_weights(files), distributions)

    def network(self) -> Network:
        """The network with the saved weights, ready to predict."""
        check_code(self.model_spec, self.run)
        network = self.model_spec.build()
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:  # a user's class may have changed since
            raise UserError(
                f"{self.run / WEIGHTS} does not fit the model in {MODEL_JSON}: {error}"
            ) from error
        return network.eval().requires_grad_(False)

    @cached_property
    def name(self) -> str:
        """A short hash of the weights and the encoding, which tells this model from any other."""
        content = self.model_spec.model_dump_json(exclude={"config"}) + _weights_checksum(self.weights)
        return hashlib.sha256(content.encode()).hexdigest()[:12]

    def metadata(self) -> dict[str, str]:
        """What a file of predictions says about itself."""
        return {"run": str(self.run), "classes": json.dumps(self.model_spec.labels.classes)}

    def graph(self, given: PathLike | None) -> StoredGraph:
        """Open the graph that --graph names. The default is the latest version of the run's own graph."""
        if given == NO_GRAPH:
            encoders = next(iter(self.model_spec.encoders.values())), self.model_spec.edge_encoders[0]
            columns = (encoder.features if encoder else () for encoder in encoders)
            tables = self.model_spec.tables or guessed_schema(self.run, *columns)
            return blank_graph(tables)
        if given is not None:
            return StoredGraph(Location(given))
        stored = StoredGraph(self.graph_location())
        manifest = stored.manifest
        trained_version = manifest.at(self.model_spec.graph_version)
        # If the graph lacks that version and was never compacted, it has been partitioned anew.
        has_changed = (
            trained_version.fingerprint != self.model_spec.fingerprint
            if trained_version
            else manifest.base.number == 1
        )
        if has_changed:
            log.warning("%s has changed since this run was trained on it.", stored.location)
        return stored

    def check(self, stored: StoredGraph) -> None:
        """Refuse a graph on which the model's answers would be wrong."""
        tables = self.model_spec.tables
        if tables is None and not stored.is_blank:  # compare with the training graph, if it is there
            with suppress(UserError):
                trained_on = StoredGraph(
                    self.graph_location(), version=self.model_spec.graph_version
                ).manifest
                tables = trained_on if trained_on.fingerprint == self.model_spec.fingerprint else None
        if tables and len(tables.relations) == len(stored.manifest.relations):
            check_edge_rules(tables, stored)
        check_graph(self.model_spec, stored)

    def located(self, path: str) -> Location:
        """Where the run's graph or labels are: at `path`, or beside the run if they were moved with it."""
        location, _ = split_version(Location(path).with_keys_of(self.run))
        output = Location(self.model_spec.config.output)
        are_local = location.is_local and output.is_local and self.run.is_local
        if are_local and not (location.exists() or glob(location.uri)):
            return self.run.resolved() / os.path.relpath(location.uri, output.uri)
        return location

    def graph_location(self) -> Location:
        graph = self.located(self.model_spec.config.graph)
        if not graph.exists():
            raise UserError(
                f"The run's graph is no longer at {self.model_spec.config.graph}. "
                "Say where it is with --graph, "
                "or give --graph none and pass all the rows in --nodes and --edges."
            )
        return graph
