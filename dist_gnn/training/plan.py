"""Everything that can be checked before training starts."""

import logging
import uuid
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dist_gnn.columns import VAL
from dist_gnn.config import Config, build_config, fanouts_for, flatten
from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.inference.saved import CARD, WEIGHTS, Card, SavedModel
from dist_gnn.models import build_model
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.shard import Hidden, ShardSpec
from dist_gnn.tables.encoder import Encoder
from dist_gnn.tasks import task_type
from dist_gnn.training import run_folder as files
from dist_gnn.training.checkpoints import latest_checkpoint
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
    launch: str = field(default_factory=lambda: uuid.uuid4().hex)

    def finished_result(self) -> dict[str, Any] | None:
        """The run's result, if this config leaves nothing more to do."""
        result = self.folder.read(files.RESULT) if self.resumes else {}
        if not result or not (self.folder.location / WEIGHTS).exists():
            return None
        progress = Progress(epochs=result["epochs"], best_epoch=result["best_epoch"])
        return result if progress.is_finished(self.card.config.train) else None

    def open_folder(self) -> None:
        """The first change to the output."""
        if self.resumes and not latest_checkpoint(self.folder.checkpoints):
            raise UserError(
                f"{self.folder.checkpoints} is gone, so the run cannot go on. Use train.init_from."
            )
        for name in [files.RESULT] if self.resumes else _RUN_FILES:
            (self.folder.location / name).remove()
        (self.folder.location / CARD).write(self.card.model_dump_json().encode())
        self.folder.write_config(self.card.config)
        self.folder.write(files.STATUS, self.folder.read(files.STATUS) | {"launch": self.launch})

    def check_reachable(self) -> None:
        """On a worker: is this the folder that the driver wrote to?"""
        if self.folder.read(files.STATUS).get("launch") != self.launch:
            raise UserError(
                f"Not every machine can reach the output {self.folder.location}. "
                "Use a file system that they all share, or a URI such as s3://bucket/run."
            )


def _resolved(config: Config) -> Config:
    """With derived defaults, and with absolute paths, as workers have another working directory."""
    hops = build_model(config.model, 1, 1).hops
    settings = flatten(config.model_dump())
    for key in ("graph", "output", "train.init_from"):
        settings[key] = settings[key] and str(Location(settings[key]))
    if config.cluster.scratch and not config.cluster.scratch.startswith("~"):  # each machine has its own home
        settings["cluster.scratch"] = str(Location(config.cluster.scratch))
    for key in ["sampling.fanouts", *["sampling.eval_fanouts"] * (config.sampling.eval_fanouts is not None)]:
        settings[key] = fanouts_for(hops, settings[key], key)
    settings["train.metric"] = task_type(config.task)(config, []).metric
    return build_config(settings)


def _fit_encoder(stored: StoredGraph, hidden: Hidden) -> Encoder:
    features = stored.manifest.node_roles.features
    batches = stored.scan(
        "nodes", ["split", *(feature.stored_name for feature in features if not feature.as_is)]
    )
    if hidden == "nodes":
        batches = (batch.filter(split_codes(batch["split"]) < VAL) for batch in batches)
    return Encoder.fit(features, batches)


def _resumed_card(output: Location, config: Config, stored: StoredGraph) -> Card:
    card = Card.read(output)
    before, now = flatten(card.config.model_dump()), flatten(config.model_dump())
    remedy = "Choose another output, or replace the run with --overwrite."
    if changed := [key for key in now if now[key] != before[key] and not key.startswith(_MAY_CHANGE)]:
        changes = "; ".join(f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed)
        raise UserError(f"{output} holds a run with other settings: {changes}. {remedy}")
    if card.fingerprint != stored.manifest.fingerprint:
        raise UserError(f"The graph {stored.location} has changed since {output} was trained on it. {remedy}")
    return card.model_copy(update={"config": config})


def _inherited_weights(source: SavedModel, card: Card) -> dict[str, Tensor]:
    theirs, ours = (c.config.model.model_dump(exclude={"dropout"}) for c in (source.card, card))
    if differing := [f"model.{key}={theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        raise UserError(f"train.init_from needs the same model as {source.run}. Set {' '.join(differing)}.")
    if source.card.classes == card.classes:
        return source.weights
    log.warning("The classes differ from those of %s, so the last layer starts afresh.", source.run)
    last = f"layers.{card.config.model.layers - 1}."
    return {name: tensor for name, tensor in source.weights.items() if not name.startswith(last)}


def make_plan(config: Config, overwrite: bool) -> Plan:
    config = _resolved(config)
    stored, output = StoredGraph(Location(config.graph)), Location(config.output)
    if config.model.lambda_max == "auto" and stored.manifest.directed:
        raise UserError(
            f"model.lambda_max=auto needs an undirected graph, but {stored.location} is directed. Use 2."
        )
    if output.exists() and not output.is_folder():
        raise UserError(f"The output {output} is a file. Choose a folder.")
    present = [name for name in output.entries() if name in _RUN_FILES]
    if present and CARD not in present:
        raise UserError(
            f"{output} is no run, and training would replace its {listed(present)}. Choose another output."
        )
    # A run that never got as far as a checkpoint has nothing to lose: a mended config simply starts it.
    has_checkpoint = bool((output / files.CHECKPOINTS).entries())
    resumes = not overwrite and (has_checkpoint or files.RESULT in present)
    source = (
        SavedModel.read(Location(config.train.init_from)) if config.train.init_from and not resumes else None
    )
    if resumes:
        card = _resumed_card(output, config, stored)
    else:
        classes = task_type(config.task).survey(stored)
        hidden = task_type(config.task)(config, classes).hidden
        encoder = source.card.encoder if source else _fit_encoder(stored, hidden)
        card = Card(config=config, fingerprint=stored.manifest.fingerprint, classes=classes, encoder=encoder)
    weights = _inherited_weights(source, card) if source else {}
    return Plan(card, card.shard_spec(stored), RunFolder(output), resumes, weights)
