"""How a model's first layer reads the stored features. The choice changes the speed, and not the result."""

from enum import Enum, auto

from dist_gnn.models.layer import Layer

_WIDEST_SUMMED = 1024  # one-hot inputs; beyond this, summing whole rows costs more than projecting each


class InputMode(Enum):
    """The form in which the first layer gets its rows."""

    STORED = auto()
    """The rows as the shard stores them, whether float32 or narrow. No copy needs to be made."""
    PROJECTED = auto()
    """Sparse rows, which the layer multiplies by its weights before it aggregates them."""
    WIDENED = auto()
    """A float32 copy of narrow rows, for a layer that cannot read them as they are stored."""
    TRANSFORMED = auto()
    """Rows that differ from the stored ones, through input dropout, extra inputs or a map for each type."""


def choose_input_mode(layer: Layer, is_transformed: bool, has_skip: bool) -> InputMode:
    """The cheapest form in which a first layer can take its rows.

    `is_transformed` says that the model changes the features before this layer.
    `has_skip` says that the layer's input is also added to its output, or passed on with it.
    """
    if is_transformed:
        return InputMode.TRANSFORMED
    row_format = layer.shape.row_format
    if row_format is None:  # the rows are stored as float32
        return InputMode.STORED
    if has_skip or not layer.takes_narrow_rows:
        return InputMode.WIDENED
    if not row_format.is_sparse or layer.hops == 0:
        return InputMode.STORED
    one_hot_inputs = sum(map(len, row_format.categories))
    if layer.reads_table and one_hot_inputs <= _WIDEST_SUMMED:
        return InputMode.STORED
    if layer.shape.outputs < row_format.width:
        return InputMode.PROJECTED
    return InputMode.STORED
