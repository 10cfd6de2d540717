"""Writing a model from a user's own loop as an ordinary run."""

import json
import logging
from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from dist_gnn.config import Config, flatten
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.models.probe import agree
from dist_gnn.models.whole import EDGE_SETTINGS, WholeModel, edge_argument
from dist_gnn.own_loop.encoding import INPUT_SETTINGS, Encoding
from dist_gnn.own_loop.naming import importable
from dist_gnn.run.folder import RESULT, STATUS, WEIGHTS, RunFiles, RunFolder
from dist_gnn.run.provenance import with_provenance
from dist_gnn.run.saved import encoded_weights
from dist_gnn.run.spec import ModelSpec
from dist_gnn.training.planning.specs import resolved
from dist_gnn.training.recording.output import RunOutput

log = logging.getLogger("dist_gnn")

# These decided what the loader gave the model, so `save` cannot change them.
_SET_ON_OPENING = (
    *INPUT_SETTINGS,
    *("graph", "task", "target", "labels", "query", "model.embeddings", "sampling.method"),
    *("train.inductive", "train.split_times", "train.every", "train.refit", "train.init_from"),
)
_COMPILED = "_orig_mod"  # the attribute in which torch.compile keeps a module


def _unwrapped(model: nn.Module) -> nn.Module:
    """The module inside any DDP and torch.compile."""
    if not isinstance(model, nn.Module):
        raise UserError(f"save takes a torch.nn.Module and then the run, not a {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    inner = getattr(model, _COMPILED, None)
    return model if inner is None else _unwrapped(inner)


def _run_config(encoding: Encoding, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> Config:
    """The settings of `open_graph`, overridden by `defaults` and then by those of `save`."""
    config = encoding.config.changed(defaults).changed(settings)
    if not config.model.format:
        raise UserError("Say which batches the model takes: add {'model.format': 'pyg'}, or 'dgl'.")
    config = resolved(config)
    opened, now = flatten(encoding.model_spec.config.model_dump()), flatten(config.model_dump())
    for key in _SET_ON_OPENING:
        if key in settings and now[key] != opened[key]:
            raise UserError(
                f"The graph was opened with {key}={opened[key]!r}, which decided the model's inputs, "
                f"so `save` cannot make it {now[key]!r}. Give that setting to open_graph."
            )
    if config.train.calibrate or config.train.threshold == "auto":
        raise UserError(
            "train.calibrate and train.threshold=auto are fitted by `dist-gnn train`, and not by `save`. "
            "Set train.calibrate=false, and give train.threshold as a number or None."
        )
    return config


def _run_spec(encoding: Encoding, config: Config) -> ModelSpec:
    model_spec = encoding.model_spec.model_copy(update={"config": config})
    # A request need not bring the edge features that the model does not read.
    model_spec = model_spec.model_copy(update={"edge_encoders": model_spec.message_encoders})
    return with_provenance(model_spec.changed({"train.metric": model_spec.task().metric}))


def _run_weights(model_spec: ModelSpec, module: nn.Module) -> dict[str, Tensor]:
    """The weights to store. Refuses settings that would build another model than `module`."""
    network = model_spec.build()
    assert isinstance(network.model, WholeModel)
    settings = model_spec.config.model
    problem = f"{settings.name} with model.args={settings.args} is not the model that you gave"
    remedy = "Give all the arguments that you built it with, as model.args."
    state = {name.replace(f"{_COMPILED}.", ""): value for name, value in module.state_dict().items()}
    try:
        network.model.module.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{problem}. {remedy} {error}") from error
    weights = network.weights()
    rebuilt_answer = model_spec.probe(network).answer()
    network.model.module = deepcopy(module).cpu().float()
    if not agree(rebuilt_answer, model_spec.probe(network).answer()):
        raise UserError(f"{problem}: it takes the weights, but computes something else. {remedy}")
    return weights


def _note_edge_arguments(model_spec: ModelSpec) -> None:
    """Say what the run passes besides `x` and `edge_index`, as we cannot see what the user's loop passed."""
    config = model_spec.config.model
    has_values = {
        "edge_weight": any(model_spec.layout.is_weighted),
        "edge_attr": any(model_spec.message_encoders),
    }
    for attribute, setting in EDGE_SETTINGS.items():
        if has_values[attribute] and edge_argument(config, attribute):
            log.warning(
                "The run will pass %s to the model. If your loop did not, save it with {'model.%s': False}.",
                attribute,
                setting,
            )


def _write(run: Location, model_spec: ModelSpec, weights: dict[str, Tensor], overwrite: bool) -> None:
    folder = RunFolder(run)
    folder.check_usable()
    listing = folder.read(lambda listing: listing)
    has_work = RunFiles(run, listing.files).has_work
    if has_work and not overwrite:
        raise UserError(f"{run} already holds a run. Choose another folder, or add overwrite=True.")
    folder.check_store()
    result = {
        "metric": model_spec.config.train.metric,
        "val": None,
        "test": None,
        "best_epoch": 0,
        "stopped": "saved from your own loop; `evaluate` scores it",
        "classes": model_spec.labels.classes,
        "warnings": model_spec.warnings,
        "epochs": [],
    }
    contents = {STATUS: {"running": False}, RESULT: result}
    files = {name: json.dumps(content, indent=1).encode() for name, content in contents.items()}
    with RunOutput(run, listing, replaces=has_work, resumes=False).claimed(model_spec) as claimed:
        claimed.commit(files | {WEIGHTS: encoded_weights(weights)})


def save_run(
    encoding: Encoding,
    model: nn.Module,
    run: Location,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any],
    overwrite: bool,
) -> None:
    """Write the run. `defaults` has the settings that the training loader was made with."""
    if not encoding.has_labels:
        raise UserError(
            "A run predicts labels, and this graph has none for training. "
            "Give open_graph a table of them as {'labels': TABLE}, or keep the model with torch.save."
        )
    module = _unwrapped(model)
    settings = flatten(settings)
    given_name = settings.get("model.name")
    with nullcontext(given_name) if given_name else importable(type(module)) as name:
        config = _run_config(encoding, settings | {"model.name": name, "output": str(run)}, defaults)
        model_spec = _run_spec(encoding, config)
        weights = _run_weights(model_spec, module)
        _note_edge_arguments(model_spec)
    _write(run, model_spec, weights, overwrite)
