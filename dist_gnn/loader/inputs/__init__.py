"""Input columns that come from the graph itself, and follow a node's features. `INPUTS` lists them."""

from collections.abc import Mapping
from importlib import import_module
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from dist_gnn.errors import UserError
from dist_gnn.loader.inputs.input import Input, TrainingData

INPUTS = {  # in the order of their columns
    "ages": "ages.Ages",
    "windows": "windows.input.Windows",
    "degrees": "degrees.Degrees",
    "known_labels": "known_labels.KnownLabels",
    "ids": "ids.Ids",  # stays last: the model replaces the last two columns by the id's embedding
}


def _input_type(name: str) -> type[Input]:
    module, _, class_name = INPUTS[name].rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), class_name)


def _parsed(inputs: Mapping[str, Any]) -> dict[str, Input]:
    if unknown := [name for name in inputs if name not in INPUTS]:
        raise UserError(f"The run has the input {unknown[0]!r}, which this release lacks. Upgrade dist-gnn.")
    return {name: _input_type(name).model_validate(inputs[name]) for name in INPUTS if name in inputs}


FittedInputs = Annotated[dict[str, SerializeAsAny[Input]], BeforeValidator(_parsed)]
"""A run's inputs by name, as a field that pydantic can write to JSON and read back."""


def fit_inputs(data: TrainingData, inherited: Mapping[str, Input] | None = None) -> dict[str, Input]:
    """Fit each input that applies. `inherited` has the inputs of the run that `train.init_from` names."""
    inputs = {}
    for name in INPUTS:
        input_type = _input_type(name)
        if inherited is not None and input_type.is_inherited:
            fitted = inherited.get(name)
        else:
            fitted = input_type.fit(data)
        if fitted is not None:
            inputs[name] = fitted
    return inputs
