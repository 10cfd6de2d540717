"""The registry of layers, and `build_model`. A new model is a file in `layers/` and a line in `LAYERS`."""

from importlib import import_module

from dist_gnn.config import Config, ModelConfig
from dist_gnn.errors import UserError, suggestion
from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.models.layer import Dense, Layer, Shape
from dist_gnn.models.stack import Model
from dist_gnn.tables.schema.definition import Metagraph

LAYERS = {
    "chebnet": "layers.chebnet.ChebNet",
    "dcnn": "layers.diffusion.DCNN",
    "dgc": "layers.diffusion.DGC",
    "fixed_point": "layers.fixed_point.FixedPoint",
    "gat": "layers.gat.GAT",
    "gcn": "layers.gcn.GCN",
    "gin": "layers.gin.GIN",
    "graphsage": "layers.graphsage.GraphSAGE",
    "monet": "layers.monet.MoNet",
    "mpnn": "layers.mpnn.MPNN",
    "nn4g": "layers.nn4g.NN4G",
    "polynomial": "layers.polynomial.Polynomial",
    "spatial": "layers.spatial.Spatial",
    "spectral": "layers.spectral.Spectral",
}


def layer_type(name: str) -> type[Layer]:
    """The layer class for a `model.name`, which is a key of `LAYERS` or a user's `module:Class`."""
    if name not in LAYERS and ":" not in name:
        hint = "Write a class of your own as module:Class." if "." in name else suggestion(name, LAYERS)
        raise UserError(f"Unknown model.name {name!r}. {hint}")
    module, _, class_name = LAYERS.get(name, "custom.UsersLayer").rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), class_name)


def model_hops(config: Config) -> int:
    """The number of hops that the model takes. A whole model takes as many as it is given fanouts."""
    if not config.model.format:
        return build_model(config.model, Shape(1, 1)).hops
    fanouts, layers = config.sampling.fanouts, config.model.args.get("num_layers")
    if isinstance(fanouts, list) and fanouts:
        return len(fanouts)
    if isinstance(layers, int) and layers > 0:
        return layers
    raise UserError(
        f"Give sampling.fanouts as a list, one for each hop of {config.model.name}, such as [15, 10]."
    )


def build_model(config: ModelConfig, shape: Shape) -> Model:
    """An untrained model, whose initial weights are drawn from torch's global generator.

    GraphSAGE tells relations apart. Other models see the union of all relations.
    """
    layer_class = layer_type(config.name)
    is_relational = config.name == "graphsage" and (shape.metagraph is not None or config.edge_inputs)
    if is_relational:
        layer_class = import_module(f"{__name__}.layers.relational").RelationalSAGE
    mapped_widths = _mapped_widths(config, shape, is_relational)
    if mapped_widths:
        shape = shape._replace(inputs=config.hidden, type_inputs=())
    id_embeddings = IdEmbeddings(shape.ids, config.embedding_width) if config.embeddings else None
    layers = _layers(layer_class, config, shape)
    aged_edge_types = len((shape.metagraph or Metagraph()).edge_types) if shape.is_timed else 0
    return Model(layers, config, mapped_widths, id_embeddings, shape.has_extras, aged_edge_types, shape.bins)


def _mapped_widths(config: ModelConfig, shape: Shape, is_relational: bool) -> tuple[int, ...]:
    """Each node type's input width, if the inputs must be mapped to the hidden width. Otherwise empty."""
    # `identity` adds the input as it is, and the map embeds the numbers, so even a single type needs it.
    if config.residual == "identity" or shape.bins:
        return shape.type_inputs or (shape.inputs,)
    adds_input = config.residual or config.gate
    if is_relational and not adds_input:  # the layer has weights for each type's width
        return ()
    return shape.type_inputs


def _layers(layer_class: type[Layer], config: ModelConfig, shape: Shape) -> list[Layer]:
    """The graph layers, followed by `model.dense_layers` dense ones."""
    if not config.dense_layers:
        return layer_class.stack(shape, config)
    layers = layer_class.stack(shape._replace(outputs=config.hidden, last=False), config)
    width = config.hidden
    if layers[-1].passes_input:
        width += layers[-1].shape.inputs
    for _ in range(config.dense_layers - 1):
        layers.append(Dense(Shape(width, config.hidden, last=False), config))
        width = config.hidden
    return [*layers, Dense(Shape(width, shape.outputs), config)]
