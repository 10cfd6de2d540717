"""The optimiser that `train.optimizer` names, and its state as the named tensors of a checkpoint."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from dist_gnn.config import TrainConfig
from dist_gnn.errors import UserError
from dist_gnn.tasks.users_code import imported
from dist_gnn.training.adam import Adam

_LAYOUT = "layout"  # the state as JSON, in which a name stands for each tensor
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")  # a run may resume on another kind of device


def _optimizer_type(name: str | None) -> Any:
    if name is None:
        return torch.optim.Adam
    optimizer_type = imported("train.optimizer", name)
    if not (isinstance(optimizer_type, type) and issubclass(optimizer_type, Optimizer)):
        raise UserError(
            f"train.optimizer is {name!r}, which is not a subclass of torch.optim.Optimizer. "
            "Name a class such as torch.optim:AdamW."
        )
    return optimizer_type


def build_optimizer(settings: TrainConfig, parameters: Sequence[Tensor], weight_decay: float) -> Optimizer:
    """The run's optimiser. With a `weight_decay` of 0, the optimiser keeps its own default."""
    optimizer_type = _optimizer_type(settings.optimizer)
    arguments: dict[str, Any] = {"lr": settings.lr}
    if weight_decay:
        arguments["weight_decay"] = weight_decay
    for name, value in settings.optimizer_args.items():
        if name in arguments:
            raise UserError(f"train.optimizer_args has {name!r}, which train.{name} sets. Give only that.")
        arguments[name] = tuple(value) if isinstance(value, list) else value
    if settings.optimizer is None and any(parameter.is_cuda for parameter in parameters):
        arguments.setdefault("fused", not arguments.get("foreach"))
    elif settings.optimizer is None and not settings.optimizer_args:
        optimizer_type = Adam
    try:
        return optimizer_type(parameters, **arguments)
    except Exception as error:
        shown = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        raise UserError(
            f"The optimiser was built as {optimizer_type.__name__}(parameters, {shown}). "
            f"It raised {type(error).__name__}: {error}. Check train.optimizer_args and train.weight_decay."
        ) from error


def _flattened(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The value as JSON can hold it. Copies of its tensors are added to `tensors`."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [_flattened(list(pair), tensors) for pair in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": _flattened(list(value), tensors)}
    if isinstance(value, list):
        return [_flattened(item, tensors) for item in value]
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise UserError(
        f"The state of train.optimizer holds a {type(value).__name__}, which a checkpoint cannot store. "
        "Its state_dict() may hold tensors, numbers, text and None, in lists, tuples and dicts."
    )


def _rebuilt(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The reverse of `_flattened`."""
    if isinstance(value, list):
        return [_rebuilt(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    items = _rebuilt(content, tensors)
    return dict(items) if kind == "dict" else tuple(items)


def optimizer_tensors(optimizer: Optimizer, steps: int) -> dict[str, Tensor]:
    """The optimiser's state and its number of steps, on the CPU."""
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_flattened([optimizer.state_dict(), steps], tensors))
    return tensors | {_LAYOUT: torch.frombuffer(bytearray(layout.encode()), dtype=torch.uint8)}


def restore_optimizer(optimizer: Optimizer, tensors: dict[str, Tensor], names: Sequence[str]) -> int:
    """Load what `optimizer_tensors` gave, and return the number of steps. `names` are the parameters'."""
    if _LAYOUT not in tensors:  # an earlier format, which has only Adam's tensors, as `parameter/kind`
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name, _, kind = key.rpartition("/")
            moments.setdefault(names.index(name), {})[kind] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return int(moments[0]["step"]) if moments else 0
    state, steps = _rebuilt(json.loads(tensors[_LAYOUT].numpy().tobytes()), tensors)
    state.setdefault("param_groups", optimizer.state_dict().get("param_groups", []))  # our `Adam` has none
    for saved, group in zip(state["param_groups"], optimizer.param_groups, strict=False):
        saved |= {name: group[name] for name in _DEVICE_OPTIONS if name in group}
    optimizer.load_state_dict(state)
    return steps
