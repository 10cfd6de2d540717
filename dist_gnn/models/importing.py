"""Importing the class that `model.name` names as `package.module:Class`."""

from importlib import import_module
from importlib.util import find_spec

from torch import nn

from dist_gnn.errors import UserError
from dist_gnn.kernels.backend import import_dgl


def import_model_class(name: str) -> type[nn.Module]:
    """The named subclass of `torch.nn.Module`. Anything else is refused, and so never called."""
    module, colon, class_name = name.partition(":")
    if not colon:
        raise UserError(
            f"model.format is for a model of your own, but model.name is {name!r}. Give module:Class."
        )
    if module.endswith(".__main__"):  # importing it would run the package's program
        raise UserError(f"model.name {name!r} is in a package's __main__. Move the class to another module.")
    if not module.startswith("torch_geometric") and find_spec("dgl"):
        import_dgl()  # so that the user's own `import dgl` works
    try:
        model_class = getattr(import_module(module), class_name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot import model.name {name!r}: {error}. Install it, or run from its folder."
        ) from error
    if not (isinstance(model_class, type) and issubclass(model_class, nn.Module)):
        raise UserError(f"model.name {name!r} is not a subclass of torch.nn.Module. Name the model's class.")
    return model_class
