"""Refusing at once the settings that would only exhaust a worker's memory."""

from collections.abc import Callable
from contextlib import suppress

import torch

from dist_gnn.config import LIMITS, Config, flatten
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.models import LAYERS, build_model
from dist_gnn.models.layer import Shape
from dist_gnn.run.folder import read_run
from dist_gnn.run.spec import ModelSpec

MAX_PARAMETERS = 200_000_000  # with its gradient, Adam's state and a checkpoint, each takes about 50 bytes


def _limited_settings(config: Config) -> dict[str, int]:
    settings = flatten(config.model_dump())
    return {key: settings[key] for key in LIMITS}


def _too_many_parameters(config: Config, build: Callable[[], torch.nn.Module]) -> str | None:
    if config.model.name not in LAYERS:  # a user's layers are run as they are built, which needs real tensors
        return None
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count <= MAX_PARAMETERS:
        return None
    return f"The model has {count:,} parameters, and the limit is {MAX_PARAMETERS:,}. Lower model.hidden."


def _exceeded_limit(config: Config) -> str | None:
    for key, value in _limited_settings(config).items():
        if value > LIMITS[key]:
            return f"{key} is {value:,}, and the limit is {LIMITS[key]:,}. Lower it."
    return _too_many_parameters(config, lambda: build_model(config.model, Shape(1, 1)))


def check_limits(config: Config) -> None:
    """Refuse settings above the limits, unless the run at `output` was already trained with them."""
    if excess := _exceeded_limit(config):
        with suppress(UserError):
            trained = read_run(Location(config.output), ModelSpec.read).config
            if _limited_settings(trained) == _limited_settings(config):
                return
        raise UserError(excess)


def check_size(model_spec: ModelSpec) -> None:
    """Check the number of parameters again on the real graph, whose features and relations add weights."""
    if excess := _too_many_parameters(model_spec.config, model_spec.build):
        raise UserError(excess)
