"""Importing and calling the loss, the metric and the optimiser that a config names as `module:name`.

Nothing is imported until it is needed, so a run loads and predicts without them.
"""

from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from dist_gnn.errors import UserError


def imported(setting: str, name: str) -> Any:
    """The function or class that this setting names."""
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise UserError(f"{setting} is {name!r}. Write it as module:name, with a colon after the module.")
    try:
        return attrgetter(attribute)(import_module(module))
    except Exception as error:  # the module's own code may raise anything
        raise UserError(
            f"Cannot import {setting} {name!r}: {type(error).__name__}: {error}. "
            "Check the name. Install the module, or run from the folder that holds it."
        ) from error


def described(value: object) -> str:
    """An argument or a result, for a message. An array is given by its type and shape."""
    if isinstance(value, Tensor | np.ndarray):
        kind = "tensor" if isinstance(value, Tensor) else "array"
        return f"{str(value.dtype).removeprefix('torch.')} {kind} of shape {tuple(value.shape)}"
    return repr(value)[:80]


class Call:
    """One call of a user's function, with positional arguments that messages show by name."""

    def __init__(self, setting: str, name: str, contract: str, **arguments: object) -> None:
        """`contract` is a sentence that says what the function must do."""
        self._setting = setting
        self._name = name
        self._contract = contract
        self._arguments = arguments

    def result(self) -> Any:
        function = imported(self._setting, self._name)
        try:
            return function(*self._arguments.values())
        except Exception as error:
            raise self.mistake(f"raised {type(error).__name__}: {str(error).rstrip('.')}") from error

    def mistake(self, outcome: str) -> UserError:
        """An error that shows the call. `outcome` completes the sentence "It ..."."""
        arguments = ", ".join(f"{name}: {described(value)}" for name, value in self._arguments.items())
        return UserError(
            f"{self._setting} was called as {self._name}({arguments}). It {outcome}. {self._contract}"
        )
