"""Everything that can be checked before training starts."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dist_gnn.config import Config, build_config, fanouts_for, flatten
from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.inference.saved import CARD, WEIGHTS, Card, SavedModel
from dist_gnn.models import build_model, layer_type
from dist_gnn.models.layer import Shape
from dist_gnn.store.reader import StoredGraph
from dist_gnn.store.shard import ShardSpec
from dist_gnn.store.splits import Hidden, held_out_nodes
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tasks import task_type
from dist_gnn.tasks.objectives.objective import Labels
from dist_gnn.training import run_folder as files
from dist_gnn.training.checkpoints import checkpoint_names, latest_checkpoint
from dist_gnn.training.progress import Progress
from dist_gnn.training.run_folder import RunFolder

log = logging.getLogger("dist_gnn")

# The graph is compared by content, and a copied run has another output.
_MAY_CHANGE = ("cluster.", "sampling.cache", "train.epochs", "train.patience", "graph", "output")
# The card goes last: without it, the rest would look like somebody else's files.
_RUN_FILES = (
    files.RESULT,
    files.CHECKPOINTS,
    WEIGHTS,
    files.METRICS,
    files.TENSORBOARD,
    files.STATUS,
    files.CONFIG,
    CARD,
)


@dataclass(frozen=True)
class Plan:
    card: Card
    spec: ShardSpec
    folder: RunFolder
    resumes: bool
    first_weights: dict[str, Tensor]  # from `train.init_from`
    launch: str = field(
        default_factory=lambda: files.LAUNCH + uuid.uuid4().hex
    )  # a file that workers look for

    def finished_result(self) -> dict[str, Any] | None:
        """The run's result, if this config leaves nothing more to do."""
        result = self.folder.read(files.RESULT) if self.resumes else {}
        if not result or not (self.folder.location / WEIGHTS).exists():
            return None
        progress = Progress(epochs=result["epochs"], best_epoch=result["best_epoch"])
        return result if progress.is_finished(self.card.config.train) else None

    def open_folder(self) -> None:
        """The first change to the output."""
        location = self.folder.location
        if self.resumes and not latest_checkpoint(self.folder.checkpoints):
            raise UserError(
                f"{self.folder.checkpoints} is gone, so the run cannot go on. "
                "Give it as train.init_from, with another output."
            )
        earlier = [
            name for name in location.entries() if name.startswith(files.LAUNCH) and name != self.launch
        ]
        for name in [*earlier, *([files.RESULT] if self.resumes else _RUN_FILES)]:
            (location / name).remove()
        (location / CARD).write(self.card.model_dump_json().encode())
        self.folder.write_config(self.card.config)

    @contextmanager
    def launched(self) -> Iterator[None]:
        location, is_new = self.folder.location, not self.folder.location.exists()
        (location / self.launch).write(b"")
        try:
            yield
        finally:
            with suppress(UserError):
                (location / self.launch).remove()
                if is_new and not location.entries():
                    location.remove()

    def check_reachable(self) -> None:
        """On a worker: is this the folder that the driver wrote to, and is it still ours?"""
        if not (self.folder.location / self.launch).exists():
            raise UserError(
                f"Not every machine can reach the output {self.folder.location}, or another `train` has "
                "taken it "
                "over. Give each run its own folder on a shared file system, or a URI such as "
                "s3://bucket/run."
            )


def _resolved(config: Config) -> Config:
    """With the default fanouts, and with absolute paths, as workers have another working directory."""
    hops = build_model(config.model, Shape(1, 1)).hops
    settings = flatten(config.model_dump())
    for key in ("graph", "output", "train.init_from"):
        settings[key] = settings[key] and str(Location(settings[key]))
    if config.cluster.scratch and not config.cluster.scratch.startswith("~"):  # each machine has its own home
        settings["cluster.scratch"] = str(Location(config.cluster.scratch))
    for key in ["sampling.fanouts", *["sampling.eval_fanouts"] * (config.sampling.eval_fanouts is not None)]:
        settings[key] = fanouts_for(hops, settings[key], key)
    return build_config(settings)


def _fit_encoder(stored: StoredGraph, hidden: Hidden) -> Encoder:
    features, held_out = stored.manifest.node_roles.features, held_out_nodes(stored, hidden)
    batches = stored.scan("nodes", [feature.stored_name for feature in features if not feature.as_is])
    return Encoder.fit(features, (batch.filter(~held_out[batch["node"].to_numpy()]) for batch in batches))


def _with_metric(config: Config, labels: Labels) -> Config:
    metric = task_type(config.task)(config, labels, 0).metric
    return build_config(config.model_dump(), {"train.metric": metric})


def _new_card(config: Config, stored: StoredGraph, source: SavedModel | None) -> Card:
    task, layer = task_type(config.task), layer_type(config.model.name)
    labels = task.survey(stored)
    hidden = task(config, labels, 0).hidden()
    if layer.tied_to_graph and (hidden != "nothing" or source):
        raise UserError(
            f"{config.model.name} is built from the whole graph's eigenvectors, so nothing can be hidden "
            "from it "
            "or carried over. Set train.inductive=false and leave train.init_from out, or use chebnet."
        )
    return Card(
        config=_with_metric(config, labels),
        fingerprint=stored.manifest.fingerprint,
        labels=labels,
        encoder=source.card.encoder if source else _fit_encoder(stored, hidden),
        edge_width=stored.manifest.edge_width
        * (config.model.edge_features and (layer.reads_edges or task.reads_edges)),
    )


def _resumed_card(output: Location, config: Config, stored: StoredGraph) -> Card:
    card = Card.read(output)
    config = _with_metric(config, card.labels)
    before, now = flatten(card.config.model_dump()), flatten(config.model_dump())
    remedy = "Choose another output, or replace the run with --overwrite."
    if changed := [key for key in now if now[key] != before[key] and not key.startswith(_MAY_CHANGE)]:
        changes = "; ".join(f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed)
        raise UserError(f"{output} holds a run with other settings: {changes}. {remedy}")
    if card.fingerprint != stored.manifest.fingerprint:
        raise UserError(f"The graph {stored.location} has changed since {output} was trained on it. {remedy}")
    return card.model_copy(update={"config": config})


def _inherited_weights(source: SavedModel, card: Card) -> dict[str, Tensor]:
    theirs, ours = (
        c.config.model.model_dump(exclude={"dropout", "input_dropout"}) for c in (source.card, card)
    )
    if differing := [f"model.{key}={theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        raise UserError(f"train.init_from needs the same model as {source.run}. Set {' '.join(differing)}.")
    if (source.card.config.task, source.card.labels.classes, source.card.edge_width) == (
        card.config.task,
        card.labels.classes,
        card.edge_width,
    ):
        return source.weights
    log.warning(
        "The task or the classes differ from those of %s, so the last layer starts afresh.", source.run
    )
    network = card.build()
    last, fresh = len(network.model.stack) - 1, network.state_dict()
    return {
        name: tensor
        for name, tensor in source.weights.items()
        if not name.startswith(("task.", f"model.layers.{last}.", f"model.joints.{last}."))
        if name in fresh and tensor.shape == fresh[name].shape
    }


def make_plan(config: Config, overwrite: bool) -> Plan:
    config = _resolved(config)
    stored, output = StoredGraph(Location(config.graph)), Location(config.output)
    for layer in build_model(config.model, Shape(1, 1)).stack:
        layer.check(stored.manifest)
    if output.exists() and not output.is_folder():
        raise UserError(f"The output {output} is a file. Choose a folder.")
    present = [name for name in output.entries() if name in _RUN_FILES]
    if present and CARD not in present:
        raise UserError(
            f"{output} is no run, and training would replace its {listed(present)}. Choose another output."
        )
    # A run that never got as far as a checkpoint has nothing to lose: a mended config simply starts it.
    has_work = checkpoint_names(output / files.CHECKPOINTS) or {files.RESULT, WEIGHTS} & set(present)
    resumes = not overwrite and bool(has_work)
    source = (
        SavedModel.read(Location(config.train.init_from)) if config.train.init_from and not resumes else None
    )
    card = _resumed_card(output, config, stored) if resumes else _new_card(config, stored, source)
    weights = _inherited_weights(source, card) if source else {}
    return Plan(card, card.shard_spec(stored), RunFolder(output), resumes, weights)
